//! The calling threads' gets and sets, each checked against its property's versions.

use std::sync::atomic::Ordering;

use fastrand::Rng;
use picache::{CodePtr, Ending};
use picache_testkit::asm::Form;

use super::Properties;
use super::access::{Accessor, Object, Operation};
use super::family::{Guard, Property, UNCACHED};
use super::site::{Compiled, PropertySite, Slot};
use crate::forms::{SlotKind, Tallies};
use crate::method;

/// A burst through inline slots shares these evenly among all those of its site.
const ACCESSES_PER_BURST: u64 = 240;
const STRANGER_ODDS: u8 = 32;
/// An access that is given this value stores the address of its own object.
const ITSELF: u64 = u64::MAX;

impl Properties {
    pub fn burst(&self, tallies: &Tallies, random: &mut Rng) {
        let site = self.any_site(random);
        let counts = &self.counts;
        let compiled = site.compiled.lock().unwrap().clone();
        match (random.u8(..8), compiled) {
            (0, _) => self.interpreted(site, random),
            (1..=3, Some(compiled)) => self.optimised(site, &compiled, random),
            _ => {
                for slot in &site.slots {
                    self.inline(site, slot, tallies, random);
                }
            }
        }
        match site.properties()[0].operation {
            Operation::Get => counts.gets.add(ACCESSES_PER_BURST),
            Operation::Set => counts.sets.add(ACCESSES_PER_BURST),
        }
        match site.definitions.guard {
            Guard::Shape => {}
            Guard::TwoShapes => counts.with_second_key.add(ACCESSES_PER_BURST),
            Guard::ShapeAndName => counts.with_second_selector.add(ACCESSES_PER_BURST),
        }
    }

    fn inline(&self, site: &PropertySite, slot: &Slot, tallies: &Tallies, random: &mut Rng) {
        let mut served = Vec::new();
        for _ in 0..ACCESSES_PER_BURST / site.slots.len() as u64 {
            let (property, value) = match random.u8(..STRANGER_ODDS) {
                _ if slot.form.shares_a_register() => (site.usual_property(random), ITSELF),
                0 => (&site.properties()[random.usize(..site.properties().len())], UNCACHED),
                _ => (site.usual_property(random), any_value(random)),
            };
            let Some(object) = call(site, property, value, slot.function.start) else { return };
            if object.has_jumped {
                self.counts.jumps.add(1);
            }
            if object.fell_back == 0 {
                served.push(property.number);
            }
        }

        let Some(first) = served.first() else { return };
        let is_probe = served.iter().any(|property| property != first);
        let body = match (is_probe, site.definitions.guard) {
            (false, _) => SlotKind::PropertyCase,
            (true, Guard::Shape) => SlotKind::PropertyProbe,
            (true, _) => SlotKind::TwoWordProbe,
        };
        let registers = match slot.form {
            Form::Own(_) if slot.form.shares_a_register() => Some(SlotKind::SharedRegister),
            Form::Own(_) => Some(SlotKind::OwnRegisters),
            Form::Plain | Form::Calling => None,
        };
        let is_rewritten = slot.last_body.is_replaced_by(&slot.function.body());
        for kind in registers.into_iter().chain([body]) {
            tallies.note_served(kind, served.len() as u64);
            if is_rewritten {
                tallies.note_rewritten(kind);
            }
        }
    }

    fn optimised(&self, site: &PropertySite, compiled: &Compiled, random: &mut Rng) {
        let property = &site.properties()[compiled.property];
        let start = compiled.function.start;
        let mut passed = 0;
        for _ in 0..ACCESSES_PER_BURST {
            // The site may have moved on, and this would make it polymorphic again.
            let is_usual = std::ptr::eq(property, site.usual_property(random));
            let value = if is_usual { any_value(random) } else { UNCACHED };
            let Some(object) = call(site, property, value, start) else { return };
            passed += u64::from(object.is_optimised);
        }
        self.counts.optimised.add(passed);
        self.counts.deoptimised.add(ACCESSES_PER_BURST - passed);
    }

    fn interpreted(&self, site: &PropertySite, random: &mut Rng) {
        for _ in 0..ACCESSES_PER_BURST {
            let property = site.usual_property(random);
            let value = any_value(random);
            // SAFETY: the arguments suit the family, its handlers touch only the object's fields,
            // and the one that jumps goes to an accessor.
            access(site, property, value, |object, other, value| unsafe {
                let action = site.site.dispatch2(object as u64, other);
                let mut arguments = [object as u64, other, value];
                match site.site.family().run(action, &mut arguments, &[]) {
                    Ok(Ending::Return(result)) => result.unwrap_or(0),
                    Ok(Ending::Jump(code, _)) => {
                        code.cast::<Accessor>()(object, arguments[1], value)
                    }
                    other => unreachable!("{action:?} ended with {other:?}"),
                }
            });
        }
    }
}

fn any_value(random: &mut Rng) -> u64 {
    random.u64(UNCACHED + 1..1 << 32)
}

fn call(site: &PropertySite, property: &Property, value: u64, code: CodePtr) -> Option<Object> {
    // SAFETY: the code is one of the site's accessors, and the arguments suit its family.
    access(site, property, value, |object, other, value| unsafe {
        code.cast::<Accessor>()(object, other, value)
    })
}

/// Makes one access with `run`, which takes the three arguments. `None` if it was wrong.
#[inline]
fn access(
    site: &PropertySite,
    property: &Property,
    value: u64,
    run: impl FnOnce(*mut Object, u64, u64) -> u64,
) -> Option<Object> {
    let (shape, second) = property.keys();
    let mut object = Object::new(shape, property.operation);
    // An object's shape is its first word, and the guard reads no more.
    let other = match site.definitions.guard {
        Guard::TwoShapes => std::ptr::from_ref(&property.second) as u64,
        Guard::Shape | Guard::ShapeAndName => second,
    };
    let oldest = property.oldest.load(Ordering::Acquire);
    let value = if value == ITSELF { &raw mut object as u64 } else { value };
    let result = run(&raw mut object, other, value);
    let versions = oldest..=property.version.load(Ordering::Acquire);
    match object.stamp(value, result) {
        Some(stamp)
            if stamp.property() == property.number && versions.contains(&stamp.version()) =>
        {
            Some(object)
        }
        stamp => {
            let found = stamp.map(|stamp| (stamp.property(), stamp.version()));
            method::wrong(&(property, versions), &(found, object));
            None
        }
    }
}
