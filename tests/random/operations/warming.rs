//! Taking a site to a chosen state. Left to chance, few sites have cases that suit each kind of probe.

use std::rc::Rc;

use picache::{Action, ActionKind};
use picache_testkit::asm::Form;

use super::{changes, observing};
use crate::call::{self, Mischief, Target, Way};
use crate::oracle::CLASSES;
use crate::served::have_one_handler;
use crate::vm::{Handle, Vm};

/// Usually a site that may have several cases.
pub fn any_site(vm: &Vm) -> Option<Rc<Handle>> {
    let first = vm.any_site()?;
    if first.record.limit > 1 { Some(first) } else { vm.any_site() }
}

/// Resets the site, and stops its counting.
pub fn restart(vm: &Vm, handle: &Rc<Handle>) {
    if handle.record.is_counting.get() {
        observing::set_counting_at(vm, handle, false);
    }
    changes::reset_site(vm, Rc::clone(handle));
}

pub fn rewarm(vm: &Vm, handle: &Rc<Handle>, form: &Form) {
    restart(vm, handle);
    warm(vm, handle, form);
}

/// Looks up some classes, whose actions are often alike and usually suit a slot of this form.
pub fn warm(vm: &Vm, handle: &Rc<Handle>, form: &Form) {
    let dice = &vm.dice;
    let record = &handle.record;
    let action = |class| record.table.method(record.selector, class).action;
    let mut classes = Vec::from_iter(0..CLASSES);
    dice.shuffle(&mut classes);
    let suits = |it: &Action| *form == Form::Calling || it.code().is_none();
    let like = classes.iter().map(|&class| action(class)).find(suits).unwrap_or(action(0));

    let mut count = record.limit.min(2 + dice.below(CLASSES));
    match dice.below(10) {
        0 => count = 1,
        1 => classes.retain(|&class| action(class) == like),
        2 if *form == Form::Calling => {
            classes.retain(|&class| matches!(action(class).kind(), ActionKind::Call(_)));
        }
        3 if *form == Form::Calling => classes.retain(|&class| action(class).code().is_some()),
        2..=5 => classes.retain(|&class| have_one_handler(&record.table, action(class), like)),
        6 => {}
        _ => count = CLASSES,
    }
    look_up(vm, handle, classes.into_iter().take(count));
}

pub fn look_up(vm: &Vm, handle: &Rc<Handle>, classes: impl Iterator<Item = usize>) {
    let target = Target::Site(Rc::clone(handle));
    for class in classes {
        call::perform(vm, &target, Way::Lookup, class, Mischief::none());
    }
}
