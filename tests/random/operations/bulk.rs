//! Making and attaching all of a function's sites at once.

use std::rc::Rc;

use picache::{Code, Error, SiteOptions, SitePlace, SlotOptions};
use picache_testkit::asm::{self, Forwarder};

use super::sites::{self, Blueprint};
use super::{links, new_slots, warming};
use crate::call::Way;
use crate::coverage::{self, Seen};
use crate::gated::{self, SlotPlace};
use crate::oracle::Table;
use crate::slot::{Moment, Slot};
use crate::vm::{Caller, Handle, Vm};

/// Each part of a block starts at a multiple of this, and so is aligned as a block of its own is.
const PART_ALIGNMENT: usize = 16;

/// One call in a block that has several. It can be run as a function of its own.
struct Part {
    handle: Rc<Handle>,
    way: Way,
    /// Its offset in the block. The other offsets count from here.
    start: usize,
    branch: usize,
    slot: Option<(SlotPlace, SlotOptions)>,
}

impl Part {
    fn place(&self) -> SitePlace<'_> {
        let call = SitePlace::call(&self.handle.site, self.start + self.branch);
        let Some((SlotPlace { range, fallback, .. }, options)) = &self.slot else { return call };
        let range = self.start + range.start..self.start + range.end;
        call.with_slot(range, self.start + fallback, options)
    }
}

/// Compiles a function that has some new sites, and calls an old one too, perhaps of another family.
pub fn function(vm: &Vm) -> Option<()> {
    let table = vm.tables.any(&vm.dice)?;
    let blueprints = Vec::from_iter((0..vm.dice.below(4)).map(|_| Blueprint::any(vm, &table)));
    let mut handles = make_sites(vm, &table, &blueprints)?;
    handles.extend(warming::any_site(vm));
    vm.dice.shuffle(&mut handles);
    let is_mixed = handles.iter().any(|handle| !Rc::ptr_eq(&handle.record.table, &table));

    let mut ways = vec![Way::Aligned, Way::Slot];
    if !vm.plan.direct_calls_only {
        ways.extend([Way::Unaligned, Way::Tail]);
    }
    attach_all(vm, handles.into_iter().map(|handle| (handle, vm.dice.pick(&ways))).collect())?;
    coverage::note_if(is_mixed && !blueprints.is_empty(), Seen::FamiliesAttachedTogether);
    Some(())
}

pub fn make_sites(vm: &Vm, table: &Rc<Table>, blueprints: &[Blueprint]) -> Option<Vec<Rc<Handle>>> {
    let family = table.family()?;
    let first = vm.records.len() as u64;
    let wanted = blueprints.iter().zip(first..).map(|(blueprint, user_word)| {
        (table.selector_word(blueprint.selector), blueprint.options.user_word(user_word))
    });
    if vm.dice.one_in(4) {
        let before = vm.engine().stats();
        let refusal = family.sites(wanted.clone().chain([(0, SiteOptions::new().limit(0))]));
        assert_eq!(
            refusal.unwrap_err(),
            family.site_with(0, SiteOptions::new().limit(0)).unwrap_err()
        );
        assert_eq!(vm.engine().stats(), before, "a refusal left a site behind");
        coverage::note(Seen::SitesRefused);
    }
    let made = family.sites(wanted).unwrap();
    assert_eq!(made.len(), blueprints.len());
    let adopt = |(site, blueprint)| sites::adopt(vm, table, site, blueprint);
    Some(made.into_iter().zip(blueprints).map(adopt).collect())
}

/// Gives each site a caller of that way, all in one block.
pub fn attach_all(vm: &Vm, wanted: Vec<(Rc<Handle>, Way)>) -> Option<Vec<Rc<Caller>>> {
    let (bytes, parts) = assemble(vm, wanted);
    let last = parts.last()?;
    let code = Rc::new(vm.granted(asm::install(&vm.engine(), &bytes))?);
    let places = Vec::from_iter(parts.iter().map(Part::place));
    if vm.dice.one_in(4) {
        check_refusal(vm, &code, &[&places[..], &[last.place()]].concat());
    }
    let attached = vm.granted(code.attach_all(&places))?;
    code.publish().unwrap();
    let slots_wanted = parts.iter().filter(|part| part.slot.is_some()).count();
    assert_eq!((attached.calls.len(), attached.slots.len()), (parts.len(), slots_wanted));

    let mut slots = attached.slots.into_iter();
    let mut callers = Vec::new();
    for (part, attachment) in parts.iter().zip(attached.calls) {
        let Part { handle, way, start, branch, .. } = part;
        let function = code.start().as_ptr().wrapping_add(*start).into();
        let place = part.slot.as_ref().map(|(place, _)| place.clone());
        let slot = place
            .clone()
            .map(|place| Slot::new(slots.next().unwrap(), &handle.record, function, place, false));
        if let Some(slot) = &slot {
            new_slots::check_place(vm, handle, slot, function);
            let is_armed = slot.check(vm, handle, Moment::Attached).is_armed;
            coverage::note_if(is_armed, Seen::SlotArmedInBulk);
        }
        let caller = Caller::new(handle, *way, function, (*branch, place), attachment);
        caller.slot.replace(slot);
        caller.code.replace(Some(Rc::clone(&code)));
        callers.push(vm.callers.add(caller));
    }
    Some(callers)
}

fn assemble(vm: &Vm, wanted: Vec<(Rc<Handle>, Way)>) -> (Vec<u8>, Vec<Part>) {
    let mut block = Vec::new();
    let mut parts = Vec::new();
    for (handle, way) in wanted {
        let (Forwarder { bytes, branch }, place) = if way == Way::Slot {
            let (forwarder, place) =
                gated::with_slot(vm, &new_slots::any_function(vm, &handle, way));
            (forwarder, Some(place))
        } else {
            (links::forwarder(vm, &handle, way), None)
        };
        block.resize(block.len().next_multiple_of(PART_ALIGNMENT), 0);
        let slot = place.map(|place| (place.clone(), place.form.options()));
        parts.push(Part { handle, way, start: block.len(), branch, slot });
        block.extend(bytes);
    }
    (block, parts)
}

/// The last of `places` repeats an earlier one, so none may stay attached.
fn check_refusal(vm: &Vm, code: &Code, places: &[SitePlace<'_>]) {
    let links = vm.engine().stats().links;
    match code.attach_all(places) {
        Err(Error::AlreadyAttached { .. }) => coverage::note(Seen::AttachingAllRefused),
        other => assert!(vm.granted(other).is_none(), "a call was attached twice"),
    }
    assert_eq!(vm.engine().stats().links, links, "a refusal left a call attached");
}
