//! Epochs and reclamation. With one thread, any operation is at a safepoint, even in a resolver.

use std::rc::Rc;

use picache::{Epoch, Reason};

use super::{sites, slots};
use crate::call::{self, Mischief, Target, Way};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::CLASSES;
use crate::recovery::BeforeReview;
use crate::vm::Vm;

/// Under a tight budget, caching stops at this much garbage.
const GARBAGE_LIMIT: u64 = 1 << 20;

/// An epoch reviews at least this many of the sites that are due.
pub const REVIEWS_PER_EPOCH: usize = 256;

pub fn take_epoch(vm: &Vm) -> Option<()> {
    vm.epochs.borrow_mut().push(numbered_epoch(vm));
    Some(())
}

/// Takes an epoch, and checks what its reviews do to some sites.
fn numbered_epoch(vm: &Vm) -> (u64, Epoch) {
    let mut watched = Vec::from_iter((0..2).filter_map(|_| vm.any_site()));
    watched.dedup_by_key(|handle| handle.record.id);
    let watched = Vec::from_iter(watched.into_iter().map(|handle| BeforeReview::of(vm, handle)));
    let epoch = unchecked_epoch(vm);
    for site in watched {
        site.check(vm);
    }
    epoch
}

fn unchecked_epoch(vm: &Vm) -> (u64, Epoch) {
    vm.epochs_taken.update(|count| count + 1);
    let epoch = vm.engine().epoch().unwrap();
    checks::reasons(vm, &[Reason::Relearn]);
    (vm.epochs_taken.get(), epoch)
}

/// Lets `rounds` pass. To save time, it checks only the last few epochs, and no slots.
pub fn reclaim_often(vm: &Vm, rounds: usize) {
    for left in (0..rounds).rev() {
        reclaim(vm, if left < 2 { numbered_epoch(vm) } else { unchecked_epoch(vm) });
    }
}

/// Any waiting epoch, so not always the oldest.
pub fn reclaim_later(vm: &Vm) -> Option<()> {
    let waiting = Some(vm.epochs.borrow().len()).filter(|&count| count > 0 && !hoards(vm))?;
    let epoch = vm.epochs.borrow_mut().swap_remove(vm.dice.below(waiting));
    reclaim(vm, epoch);
    coverage::note(Seen::LateReclaim);
    Some(())
}

pub fn reclaim_now(vm: &Vm) -> Option<()> {
    (!hoards(vm)).then(|| reclaim_everything(vm))
}

pub fn reclaim_everything(vm: &Vm) {
    reclaim(vm, numbered_epoch(vm));
    slots::check_after_reclaim(vm);
    assert_eq!(vm.engine().stats().garbage_bytes, 0);
    assert!(!vm.engine().wants_reclaim(), "a reclaim left another worth its cost");
}

/// A hoarder relents at last, to show that the engine recovers.
fn hoards(vm: &Vm) -> bool {
    vm.plan.hoards && !vm.dice.one_in(20)
}

fn reclaim(vm: &Vm, (number, epoch): (u64, Epoch)) {
    vm.latest_reclaimed.update(|latest| latest.max(number));
    for caller in vm.callers.all().iter().filter(|caller| !caller.is_attached.get()) {
        caller.function.set(None);
    }
    // SAFETY: the only thread is at a safepoint, and makes no more calls that are detached. A call
    // under way keeps the code that it returns to, and the code of its answer.
    unsafe { vm.engine().reclaim(epoch) }.unwrap();
}

/// Makes garbage until caching stops, so that the operations that follow find it stopped.
pub fn flood(vm: &Vm) -> Option<()> {
    if !vm.plan.hoards || vm.is_flooded.get() {
        return None;
    }
    for _ in 0..10_000 {
        let handle = sites::add_site(vm)?;
        let target = Target::Site(Rc::clone(&handle));
        for _ in 0..handle.record.limit {
            call::perform(vm, &target, Way::Lookup, vm.dice.below(CLASSES), Mischief::none());
        }
        vm.sites.remove(&handle);
        if vm.engine().stats().garbage_bytes > GARBAGE_LIMIT {
            vm.is_flooded.set(true);
            return Some(());
        }
    }
    None
}
