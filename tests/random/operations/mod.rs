//! Everything that a program can do, and how often it does.
//!
//! An operation picks what to work on, does it, tells the oracle, and checks what came back. It
//! returns `None` if it found nothing to do. It may be running inside a resolver or a callee.

mod calls;
mod changes;
mod defining;
pub mod ending;
mod links;
mod new_slots;
mod observing;
mod reclaiming;
mod refusals;
mod relocating;
mod retiring;
mod rewriting;
pub mod sites;
mod slots;
mod warming;
mod watches;
mod watchpoints;

pub use relocating::collect;
pub use rewriting::{Meddler, rewrite};
pub use watches::Reading;
pub use watchpoints::Point;

use crate::coverage::{self, Seen};
use crate::vm::Vm;
use crate::{blame, checks};

pub struct Operation {
    pub weight: usize,
    pub name: &'static str,
    run: fn(&Vm) -> Option<()>,
}

macro_rules! weighted {
    ($($weight:literal $run:path,)*) => {
        &[$(Operation { weight: $weight, name: stringify!($run), run: $run }),*]
    };
}

pub const OPERATIONS: &[Operation] = weighted! {
    60 calls::site_lookup,
    25 calls::family_lookup,
    40 calls::entry,
    160 calls::attached,
    15 calls::burst,
    3 calls::sweep,
    2 sites::new_family,
    2 sites::drop_family,
    25 sites::new_site,
    3 sites::plain_site,
    20 sites::drop_site,
    3 sites::drop_in_resolver,
    40 links::attach,
    5 links::attach_again,
    15 links::drop_attachment,
    10 links::drop_callers_code,
    15 links::drop_caller,
    25 slots::call,
    15 slots::relink,
    15 slots::improve,
    35 new_slots::fitted,
    12 new_slots::megamorphic,
    6 new_slots::too_short,
    12 new_slots::cold,
    25 rewriting::under_callee,
    15 rewriting::under_resolver,
    4 slots::drop_code,
    8 slots::drop_slot,
    3 defining::handler,
    3 watches::new_watch,
    6 watches::drop_watch,
    4 watches::add_token,
    15 watches::read_case,
    15 watches::add_case_now,
    15 watches::add_case_later,
    3 watches::add_case_after_relinking,
    12 watchpoints::attach,
    3 watchpoints::drop_watchpoint,
    2 watchpoints::drop_code,
    40 changes::redefine,
    10 changes::retarget,
    10 changes::replace,
    10 changes::reset,
    10 changes::batch,
    10 changes::compile_method,
    5 changes::free_method,
    14 relocating::relocate,
    2 retiring::retire,
    10 observing::set_counting,
    10 observing::reorder,
    10 observing::profile,
    3 observing::dump,
    5 observing::visit,
    10 observing::stats,
    10 reclaiming::take_epoch,
    10 reclaiming::reclaim_later,
    10 reclaiming::reclaim_now,
    3 reclaiming::flood,
    3 refusals::wrong_owner,
    3 refusals::over_an_attached_call,
};

pub fn any(vm: &Vm) {
    let mut left = vm.dice.below(OPERATIONS.iter().map(|operation| operation.weight).sum());
    let mut operations = OPERATIONS.iter();
    let operation = loop {
        let operation = operations.next().expect("the roll is below the total");
        match left.checked_sub(operation.weight) {
            Some(rest) => left = rest,
            None => break operation,
        }
    };
    let outer = blame::operation(operation.name);
    if (operation.run)(vm).is_some() {
        coverage::note(Seen::Operation(operation.name));
        coverage::note_if(vm.depth() > 0, Seen::InResolver(operation.name));
    }
    checks::reasons(vm, &[]);
    blame::operation(outer);
}
