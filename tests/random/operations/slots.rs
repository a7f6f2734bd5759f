//! Inline slots: when they must be armed, when they must not, and which calls they serve.

use std::cell::Cell;
use std::rc::Rc;

use picache::{Action, Code, CodePtr, InlineSlot, SiteState};
use picache_testkit::asm::{CALL, NOP};

use super::{calls, changes, links, reclaiming};
use crate::call::{self, Mischief, Way};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::gated::{self, SlotPlace};
use crate::handlers::Work;
use crate::oracle::{CLASSES, Table};
use crate::vm::{Caller, Handle, Record, Vm};

const LONGEST: usize = 256;
/// In a crowded program, a reclaim is checked at this many slots.
const CHECKED: usize = 16;

/// A site's only case. A binding has no class.
type Body = (Option<usize>, Action);

pub struct Slot {
    pub inline: InlineSlot,
    record: Rc<Record>,
    len: usize,
    /// What it was last seen armed with, and how many epochs there had been.
    last: Cell<Option<(Body, u64)>>,
    was_seen_closed: Cell<bool>,
    is_attached: Cell<bool>,
}

impl Slot {
    /// It no longer keeps its site alive.
    pub fn note_detached(&self) {
        if self.is_attached.replace(false) {
            self.record.slots.update(|count| count - 1);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.note_detached();
    }
}

/// Often just enough for a case that the site is likely to have, or just too little.
pub fn any_len(vm: &Vm, handle: &Handle) -> usize {
    let (record, table) = (&handle.record, &handle.record.table);
    let class = record.any_class(&vm.dice);
    let ((key, second), action) = (table.keys(class), table.method(record.selector, class).action);
    let exact =
        handle.site.family().slot_len(key, second, action).unwrap_or(CALL.len() + NOP.len());
    vm.dice.pick(&[exact, exact, exact - NOP.len(), 64, 128, LONGEST])
}

pub fn attach(
    vm: &Vm,
    handle: &Handle,
    (code, function): (Option<&Code>, CodePtr),
    SlotPlace { range, fallback }: SlotPlace,
) -> Slot {
    let (site, start, len) = (&handle.site, function.as_ptr(), range.len());
    let inline = match code {
        Some(code) => {
            site.attach_slot(code, range.clone(), fallback).inspect(|_| _ = code.publish().unwrap())
        }
        // SAFETY: the function has that part of the foreign memory, which outlives every slot.
        None => unsafe {
            let (gate, writer) = (start.add(range.start), gated::foreign_writer(vm));
            (site.attach_slot_foreign(gate, len, start.add(fallback), &writer))
                .inspect(|_| vm.engine().publish(gate, len).unwrap())
        },
    };
    let inline = inline.unwrap();
    let found = vm.engine().faulting_slot(function.addr() + range.start + vm.dice.below(len));
    assert_eq!(
        found.map(|it| (it.site, it.user_word, it.fallback.addr())),
        Some((handle.record.id, handle.record.user_word.get(), function.addr() + fallback))
    );
    handle.record.slots.update(|count| count + 1);
    let (record, is_attached) = (Rc::clone(&handle.record), Cell::new(true));
    let (last, was_seen_closed) = Default::default();
    let slot = Slot { inline, record, len, last, was_seen_closed, is_attached };
    check(vm, &slot, handle, code.is_none(), true);
    slot
}

/// Returns what the slot is armed with. `is_settled` says that no old body can be in the way.
fn check(
    vm: &Vm,
    slot: &Slot,
    handle: &Handle,
    is_foreign: bool,
    is_settled: bool,
) -> Option<Body> {
    let (profile, is_armed) = (checks::profile(vm, handle), slot.inline.is_armed());
    let (table, is_bound) = (&slot.record.table, profile.state == SiteState::Bound);
    let has_one = is_bound || profile.state == SiteState::Monomorphic;
    let was_closed = slot.was_seen_closed.replace(!is_armed);
    let Some(case) = profile.cases.first().filter(|_| has_one && !slot.record.is_counting.get())
    else {
        assert!(!is_armed, "a slot is armed for {profile:x?}");
        coverage::note_if(slot.last.get().is_some(), Seen::SlotClosed { is_foreign });
        return None;
    };
    let body = ((!is_bound).then(|| table.class_of(case)), case.action);
    let needed = handle.site.family().slot_len(case.key, case.second_key, case.action);
    let jumps = table.codes_of(case.action)[0].is_some();
    assert_eq!(needed.is_none(), jumps, "{case:x?}");
    let fits = needed.is_some_and(|needed| needed <= slot.len);
    // That length allows for other numbers, so a case may be armed in less.
    assert!(!is_armed || !jumps, "{case:x?} is in a slot");
    coverage::note_if(!fits && !jumps && !is_armed, Seen::SlotTooShort);

    let mut is_due = is_settled;
    if let Some((old, epochs)) = slot.last.get() {
        // Until a later epoch has been reclaimed, a thread could be inside the old body.
        let is_kept = vm.latest_reclaimed.get() <= epochs;
        assert!(!(is_kept && is_armed && old != body), "{old:x?} became {body:x?} too soon");
        is_due |= is_kept && old == body;
        coverage::note_if(is_kept && fits && old != body, Seen::SlotAwaitedReclaim);
        coverage::note_if(is_kept && is_armed && was_closed, Seen::SlotReopened);
        coverage::note_if(is_armed && old != body, Seen::SlotRearmed { is_foreign });
    }
    assert!(is_armed || !(is_due && fits), "a slot of {} is closed to {profile:x?}", slot.len);
    is_armed.then(|| slot.last.set(Some((body, vm.epochs_taken.get()))))?;
    Some(body)
}

fn check_caller(vm: &Vm, caller: &Caller, is_settled: bool) -> Option<Option<Body>> {
    let (slot, handle) = (caller.slot.borrow(), caller.record.handle.upgrade()?);
    let slot = slot.as_ref().filter(|slot| slot.is_attached.get())?;
    Some(check(vm, slot, &handle, caller.way == Way::ForeignSlot, is_settled))
}

/// Every closing has had its grace period, so each slot that can be armed is.
pub fn check_after_reclaim(vm: &Vm) {
    let callers = vm.callers.all();
    callers.iter().filter_map(|it| check_caller(vm, it, true)).take(CHECKED).for_each(drop);
}

/// With the world stopped no old body is in the way, so each slot that can be armed is.
pub fn check_after_relocation(vm: &Vm, table: &Rc<Table>) {
    let mut checked = 0;
    for caller in vm.callers.all().iter().filter(|it| Rc::ptr_eq(&it.record.table, table)) {
        let Some(old) = caller.slot.borrow().as_ref().map(|slot| slot.last.take()) else {
            continue;
        };
        let Some(new) = (checked < CHECKED).then(|| check_caller(vm, caller, true)).flatten()
        else {
            continue;
        };
        checked += 1;
        if let Some((function, place)) = caller.function.get().zip(caller.place.as_ref()) {
            let found = vm.engine().faulting_slot(function.addr() + place.range.start);
            assert_eq!(found.map(|it| it.user_word), Some(caller.record.user_word.get()));
        }
        if new.is_some() {
            coverage::note_if(old.is_some(), Seen::RelocatedSlot);
            call_through(vm, caller);
        }
    }
}

/// Often one that was armed when it was last seen, since few are.
fn any_with_slot(vm: &Vm) -> Option<Rc<Caller>> {
    let has_slot = |it: &Rc<Caller>| it.slot.borrow().is_some() && it.function.get().is_some();
    let was_armed =
        |it: &&Rc<Caller>| it.slot.borrow().as_ref().is_some_and(|it| !it.was_seen_closed.get());
    let found = Vec::from_iter((0..24).filter_map(|_| vm.any_caller()).filter(has_slot));
    found.iter().find(was_armed).filter(|_| !vm.dice.one_in(4)).or(found.first()).cloned()
}

/// An armed slot serves its own case, and any other call goes to the fallback.
pub fn call(vm: &Vm) -> Option<()> {
    call_through(vm, &*any_with_slot(vm)?)
}

fn call_through(vm: &Vm, caller: &Caller) -> Option<()> {
    let (record, target) = (&caller.record, calls::target_of(caller)?);
    for _ in 0..2 {
        let body = check_caller(vm, caller, false)?;
        let class = match body {
            // A neighbour may differ in just one word.
            Some((Some(own), _)) => (own + vm.dice.pick(&[0, 0, 0, 0, 1, 3])) % CLASSES,
            _ => record.any_class(&vm.dice),
        };
        vm.fallback_mark.set(0);
        call::perform(vm, &target, caller.way, class, Mischief::none());
        let applies = body.is_some_and(|(own, _)| own.is_none_or(|own| own == class));
        assert_eq!(vm.fallback_mark.get() == 0, applies, "class {class} at a slot with {body:x?}");
        if let Some((_, action)) = body {
            let (guard, is_foreign) = (record.table.guard, caller.way == Way::ForeignSlot);
            coverage::note(Seen::SlotGuard { guard, applies });
            let recipe = record.table.recipe_of(action).filter(|_| applies);
            for &work in recipe.iter().flat_map(|recipe| recipe.work()) {
                coverage::note(Seen::HandlerInSlot { work, is_foreign });
            }
        }
    }
    check_caller(vm, caller, false).map(drop)
}

/// Left to chance, few slots are armed, and fewer twice.
pub fn relink(vm: &Vm) -> Option<()> {
    let caller = any_with_slot(vm)?;
    let (record, old) = (&caller.record, check_caller(vm, &caller, false)?);
    changes::reset_site(vm, record.handle.upgrade()?);
    check_caller(vm, &caller, false);
    let has_inline_handler = |&class: &usize| {
        let recipe = record.table.recipe_of(record.table.method(record.selector, class).action);
        recipe.is_some_and(|recipe| !recipe.work().contains(&Work::Jumps))
    };
    let class = (old.and_then(|(class, _)| class).filter(|_| vm.dice.one_in(3)))
        .or_else(|| (0..4).map(|_| vm.dice.below(CLASSES)).find(has_inline_handler))
        .unwrap_or_else(|| record.any_class(&vm.dice));
    call::perform(vm, &calls::target_of(&caller)?, caller.way, class, Mischief::none());
    if check_caller(vm, &caller, false)?.is_none() && vm.dice.one_in(2) {
        reclaiming::reclaim_now(vm);
    }
    call_through(vm, &caller)
}

/// Attaches one to a site that can arm it at once.
pub fn attach_armed(vm: &Vm) -> Option<()> {
    let mut sites = (0..8).filter_map(|_| vm.any_site());
    let handle =
        sites.find(|it| !it.record.is_counting.get() && it.site.profile().cases.len() == 1)?;
    let is_foreign = !vm.plan.direct_calls_only && vm.dice.one_in(2);
    links::attach_to(vm, &handle, if is_foreign { Way::ForeignSlot } else { Way::Slot })
}

pub fn drop_code(vm: &Vm) -> Option<()> {
    links::drop_code_of(&*any_with_slot(vm)?)
}

/// The function goes on working, through its fallback.
pub fn drop_slot(vm: &Vm) -> Option<()> {
    let caller = any_with_slot(vm)?;
    let (slot, is_foreign) = (caller.slot.take()?, caller.way == Way::ForeignSlot);
    let class = slot.last.get().and_then(|((class, _), _)| class);
    coverage::note_if(slot.inline.is_armed(), Seen::ArmedSlotDropped { is_foreign });
    drop(slot);
    let class = class.unwrap_or_else(|| caller.record.any_class(&vm.dice));
    vm.fallback_mark.set(0);
    call::perform(vm, &calls::target_of(&caller)?, caller.way, class, Mischief::none());
    assert_ne!(vm.fallback_mark.get(), 0, "a dropped slot is open");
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
