//! Rewriting an inline slot while a call that went through it is under way.

use std::rc::Rc;

use picache::ActionKind;
use picache_testkit::asm::Form;

use super::{calls, changes, reclaiming, relocating, slots, warming};
use crate::call::{self, Call, Mischief};
use crate::coverage::{self, Seen};
use crate::oracle::CLASSES;
use crate::served::{self, body_of};
use crate::slot::{self, Moment};
use crate::vm::{Caller, Vm};

/// The code of the VM's that is running while the slot is rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Meddler {
    /// It returns to the slot's end.
    Callee,
    Resolver,
}

pub fn under_callee(vm: &Vm) -> Option<()> {
    let may_call = |it: &Rc<Caller>| it.place.as_ref().is_some_and(|it| it.form == Form::Calling);
    let caller = (0..4).filter_map(|_| slots::any_with_slot(vm)).find(may_call)?;
    let record = Rc::clone(&caller.record);
    if !slot::check(vm, &caller, Moment::Any)?.is_armed {
        warming::rewarm(vm, &record.handle.upgrade()?, &Form::Calling);
        reclaiming::reclaim_now(vm);
    }
    let standing = slot::check(vm, &caller, Moment::Any)?;
    let target = calls::target_of(&caller)?;
    // A compiled method runs none of the test's code.
    let is_native = |&class: &usize| {
        let action = record.table.method(record.selector, class).action;
        let is_compiled = record.table.code_of(action).is_some();
        matches!(action.kind(), ActionKind::Call(_) | ActionKind::CallWith(..)) && !is_compiled
    };
    let class = served::survey(vm, &caller, &target, &standing).into_iter().find(is_native)?;
    // The survey's later calls may have evicted the answer.
    if !served::is_served(vm, &caller, &target, class) {
        assert!(
            standing.profile.state.is_megamorphic(),
            "a slot has stopped serving class {class}"
        );
        return None;
    }
    call_and_meddle(vm, caller, class, Meddler::Callee)
}

pub fn under_resolver(vm: &Vm) -> Option<()> {
    let caller = slots::any_with_slot(vm)?;
    call_and_meddle(vm, caller, vm.dice.below(CLASSES), Meddler::Resolver)
}

fn call_and_meddle(vm: &Vm, caller: Rc<Caller>, class: usize, meddler: Meddler) -> Option<()> {
    let target = calls::target_of(&caller)?;
    let way = caller.way;
    // The meddler may drop anything but code that the call will return to.
    let _returned_to = caller.code.borrow().clone();
    let survivor = Rc::downgrade(&caller);
    drop(caller);
    call::perform(vm, &target, way, class, Mischief::rewriting(vm, meddler, survivor.clone()));
    slots::call_through(vm, &*survivor.upgrade()?, Moment::Any)
}

/// What the meddler does. It relocates the family, or else gives the site other cases and reclaims.
pub fn rewrite(vm: &Vm, call: &Call, caller: &Caller, meddler: Meddler) -> Option<()> {
    let before = body_of(caller);
    let handle = caller.record.handle.upgrade()?;
    let is_by_relocation = vm.dice.one_in(3);
    if is_by_relocation {
        relocating::relocate_peacefully(vm, &call.table, call.selector, call.asked_class())?;
    } else {
        let form = &caller.place.as_ref()?.form;
        if vm.dice.one_in(2) {
            changes::redefine(vm);
            warming::warm(vm, &handle, form);
        } else {
            warming::rewarm(vm, &handle, form);
        }
        reclaiming::reclaim_now(vm)?;
    }
    if before? != body_of(caller)? {
        coverage::note(Seen::RewrittenUnder { meddler, is_foreign: caller.way.is_foreign() });
        coverage::note_if(is_by_relocation, Seen::RelocatedUnder(meddler));
    }
    Some(())
}
