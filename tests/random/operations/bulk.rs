//! Making all of a function's sites at once, and attaching them in one block.

use std::rc::Rc;

use picache::{Attachment, Code, Error, InlineSlot, SiteOptions, SlotOptions};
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
    /// Attaches its call, and its slot if it has one.
    fn attach(&self, code: &Code) -> Result<(Attachment, Option<InlineSlot>), Error> {
        let site = &self.handle.site;
        let call = site.attach(code, self.start + self.branch)?;
        let Some((SlotPlace { range, fallback, .. }, options)) = &self.slot else {
            return Ok((call, None));
        };
        let range = self.start + range.start..self.start + range.end;
        Ok((call, Some(site.attach_slot_with(code, range, self.start + fallback, options)?)))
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
    add_callers(vm, handles.into_iter().map(|handle| (handle, vm.dice.pick(&ways))).collect())?;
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
fn add_callers(vm: &Vm, wanted: Vec<(Rc<Handle>, Way)>) -> Option<()> {
    let (bytes, parts) = assemble(vm, wanted);
    if parts.is_empty() {
        return None;
    }
    let code = Rc::new(vm.granted(asm::install(&vm.engine(), &bytes))?);
    let attached: Vec<_> = vm.granted(parts.iter().map(|part| part.attach(&code)).collect())?;
    code.publish().unwrap();

    for (part, (attachment, inline)) in parts.iter().zip(attached) {
        let Part { handle, way, start, branch, .. } = part;
        let function = code.start().as_ptr().wrapping_add(*start).into();
        let place = part.slot.as_ref().map(|(place, _)| place.clone());
        let slot = place
            .clone()
            .map(|place| Slot::new(inline.unwrap(), &handle.record, function, place, false));
        if let Some(slot) = &slot {
            new_slots::check_place(vm, handle, slot, function);
            let is_armed = slot.check(vm, handle, Moment::Attached).is_armed;
            coverage::note_if(is_armed, Seen::SlotArmedInBulk);
        }
        let caller = Caller::new(handle, *way, function, (*branch, place), attachment);
        caller.slot.replace(slot);
        caller.code.replace(Some(Rc::clone(&code)));
        vm.callers.add(caller);
    }
    Some(())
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
