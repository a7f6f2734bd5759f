//! Calling inline slots, changing their sites, and dropping them.

use std::rc::Rc;

use picache::SiteState;

use super::{calls, changes, links, reclaiming, warming};
use crate::collection::Collection;
use crate::coverage::{self, Seen};
use crate::oracle::{CLASSES, Table};
use crate::recovery;
use crate::served;
use crate::slot::{self, Moment};
use crate::vm::{Caller, Vm};

/// In a crowded program, a reclaim or a relocation is checked at this many slots.
const CHECKED: usize = 16;

/// Every closing has had its grace period, so each slot that can be armed is.
pub fn check_after_reclaim(vm: &Vm) {
    let callers = vm.callers.all();
    let latest_first = callers.iter().rev();
    latest_first
        .filter_map(|it| slot::check(vm, it, Moment::Reclaimed))
        .take(CHECKED)
        .for_each(drop);
}

/// Forgets the old bodies of the family's slots, which a relocation may replace at once.
pub fn note_relocated(vm: &Vm, table: &Rc<Table>) {
    for caller in vm.callers.all().iter().filter(|it| Rc::ptr_eq(&it.record.table, table)) {
        if let Some(slot) = &*caller.slot.borrow() {
            slot.note_relocated();
        }
    }
}

/// With the world stopped no old body is in the way, so each slot that can be armed is. A minor
/// collection may pass over a site that has only old words.
pub fn check_after_relocation(vm: &Vm, table: &Rc<Table>, collection: &Collection) {
    let mut armed = Vec::new();
    let mut checked = 0;
    for caller in vm.callers.all().into_iter().filter(|it| Rc::ptr_eq(&it.record.table, table)) {
        let had_body = caller.slot.borrow().as_ref().is_some_and(|slot| slot.note_relocated());
        if checked == CHECKED {
            continue;
        }
        let moment =
            if collection.reaches(&caller.record) { Moment::Relocated } else { Moment::Any };
        let Some(standing) = slot::check(vm, &caller, moment) else { continue };
        checked += 1;
        if let Some((function, place)) = caller.function.get().zip(caller.place.as_ref()) {
            let found = vm.engine().faulting_slot(function.addr() + place.range.start);
            assert_eq!(found.map(|it| it.user_word), Some(caller.record.user_word.get()));
        }
        if standing.is_armed {
            coverage::note_if(had_body, Seen::RelocatedSlot(standing.profile.state));
            armed.push(caller);
        }
    }
    // These calls may change a site, and so come after every check.
    for caller in armed {
        survey(vm, &caller, Moment::Any);
    }
}

/// Often one that was armed when it was last seen, since few are.
pub fn any_with_slot(vm: &Vm) -> Option<Rc<Caller>> {
    let has_slot = |it: &Rc<Caller>| it.slot.borrow().is_some() && it.function.get().is_some();
    let was_armed =
        |it: &&Rc<Caller>| it.slot.borrow().as_ref().is_some_and(|it| !it.was_seen_closed.get());
    let found = Vec::from_iter((0..24).filter_map(|_| vm.any_caller()).filter(has_slot));
    found.iter().find(was_armed).filter(|_| !vm.dice.one_in(4)).or(found.first()).cloned()
}

pub fn call(vm: &Vm) -> Option<()> {
    call_through(vm, &*any_with_slot(vm)?, Moment::Any)
}

fn survey(vm: &Vm, caller: &Caller, moment: Moment) -> Option<Vec<usize>> {
    let target = calls::target_of(caller)?;
    let standing = slot::check(vm, caller, moment)?;
    Some(served::survey(vm, caller, &target, &standing))
}

/// An armed slot serves some of its site's cases, and any other call goes to the fallback.
pub fn call_through(vm: &Vm, caller: &Caller, moment: Moment) -> Option<()> {
    let served = survey(vm, caller, moment)?;
    let standing = slot::check(vm, caller, Moment::Any)?;
    let table = &caller.record.table;
    let has_guard =
        matches!(standing.profile.state, SiteState::Monomorphic | SiteState::Polymorphic);
    if let Some(own) = served.first().filter(|_| has_guard && vm.dice.one_in(2)) {
        // A neighbour may differ in just one word.
        let class = (own + vm.dice.pick(&[1, 3])) % CLASSES;
        let is_served = served::is_served(vm, caller, &calls::target_of(caller)?, class);
        assert_eq!(is_served, served.contains(&class), "class {class} at {:x?}", standing.profile);
        let is_probe = served.len() > 1;
        coverage::note_if(!is_served, Seen::TurnedAway { guard: table.guard, is_probe });
        slot::check(vm, caller, Moment::Any);
    }
    Some(())
}

/// Resets the site of a slot, and gives it a case again. That is often the one that it had.
pub fn relink(vm: &Vm) -> Option<()> {
    let caller = any_with_slot(vm)?;
    let record = &caller.record;
    slot::check(vm, &caller, Moment::Any)?;
    changes::reset_site(vm, record.handle.upgrade()?);
    slot::check(vm, &caller, Moment::Any);
    let old = caller.slot.borrow().as_ref()?.last_class().filter(|_| vm.dice.one_in(2));
    let class = old.unwrap_or_else(|| record.any_class(&vm.dice));
    served::is_served(vm, &caller, &calls::target_of(&caller)?, class);
    if !slot::check(vm, &caller, Moment::Any)?.is_armed && vm.dice.one_in(2) {
        reclaiming::reclaim_now(vm);
    }
    call_through(vm, &caller, Moment::Any)
}

/// Gives the site of a slot more cases or other ones, and then lets the slot follow.
pub fn improve(vm: &Vm) -> Option<()> {
    let caller = any_with_slot(vm)?;
    let handle = caller.record.handle.upgrade()?;
    let form = &caller.place.as_ref()?.form;
    slot::check(vm, &caller, Moment::Any)?;
    if vm.dice.one_in(2) {
        warming::warm(vm, &handle, form);
    } else {
        warming::rewarm(vm, &handle, form);
    }
    survey(vm, &caller, Moment::Any);
    reclaiming::reclaim_now(vm)?;
    let before = slot::check(vm, &caller, Moment::Reclaimed)?;
    if before.is_armed {
        reclaiming::take_epoch(vm);
        let is_armed = slot::check(vm, &caller, Moment::Any)?.is_armed;
        let is_reviewed = recovery::is_on_trial(&handle) || handle.site.profile() != before.profile;
        assert!(is_armed || is_reviewed, "an epoch closed a slot whose site had not changed");
        if is_reviewed {
            return call_through(vm, &caller, Moment::Any);
        }
    }
    call_through(vm, &caller, Moment::Reclaimed)
}

pub fn drop_code(vm: &Vm) -> Option<()> {
    links::drop_code_of(&*any_with_slot(vm)?)
}

/// The function goes on working, through its fallback.
pub fn drop_slot(vm: &Vm) -> Option<()> {
    let caller = any_with_slot(vm)?;
    let slot = caller.slot.take()?;
    let class = slot.last_class().unwrap_or_else(|| caller.record.any_class(&vm.dice));
    let end = caller.function.get()?.addr() + slot.place.range.end;
    let is_foreign = slot.is_foreign;
    coverage::note_if(slot.inline.is_armed(), Seen::ArmedSlotDropped { is_foreign });
    drop(slot);
    if let Some(handle) = caller.record.handle.upgrade() {
        let is_listed = handle.site.return_addresses().iter().any(|it| it.addr() == end);
        assert!(!is_listed, "a dropped slot has a return address");
    }
    let is_served = served::is_served(vm, &caller, &calls::target_of(&caller)?, class);
    assert!(!is_served, "a dropped slot is open");
    Some(())
}

/// The slot's handle outlives its code, and must do no harm when it goes.
pub fn note_code_dropped(caller: &Caller) {
    if let Some(slot) = &*caller.slot.borrow() {
        assert!(!slot.inline.is_armed(), "a slot is armed in code that has been dropped");
        coverage::note_if(!slot.was_seen_closed.get(), Seen::SlotDroppedWithItsCode);
        slot.note_detached();
    }
}
