//! Everything that a program can do, and how often it does.
//!
//! An operation picks what to work on, does it, tells the oracle, and checks what came back. It
//! returns `None` if it found nothing to do. It may be running inside a resolver or a callee.

mod bulk;
mod calls;
mod changes;
mod defining;
pub mod ending;
mod heating;
mod links;
mod new_slots;
mod observing;
mod reclaiming;
mod recovering;
mod refusals;
mod relocating;
mod retiring;
mod rewriting;
pub mod sites;
mod slots;
mod twins;
mod warming;
mod watches;
mod watchpoints;
mod young;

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
    4 heating::make_hot,
    1 heating::long_run,
    3 heating::sample,
    2 twins::agree,
    2 sites::new_family,
    2 sites::drop_family,
    18 sites::new_site,
    5 bulk::function,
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
    10 relocating::relocate,
    6 relocating::relocate_young,
    2 young::after_a_few_calls,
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
    8 recovering::meddle_with_trial,
    4 recovering::change_phase,
    3 recovering::storm,
    2 recovering::age_answer,
    2 recovering::meddle_with_hidden_answers,
    3 refusals::wrong_owner,
    3 refusals::over_an_attached_call,
};

/// What is done to a site while it is on trial, or while its answers are hidden.
pub const MEDDLING: &[Operation] = weighted! {
    2 calls::site_lookup,
    4 calls::attached,
    2 links::attach,
    3 slots::call,
    2 watches::add_case_now,
    3 changes::redefine,
    2 changes::retarget,
    2 changes::replace,
    1 changes::batch,
    1 relocating::relocate,
    2 relocating::relocate_young,
    1 observing::set_counting,
    1 observing::reorder,
    1 observing::visit,
};

pub fn any(vm: &Vm) {
    any_of(vm, OPERATIONS);
}

/// Runs one of `operations`. Returns its name, if it found something to do.
fn any_of(vm: &Vm, operations: &[Operation]) -> Option<&'static str> {
    let mut left = vm.dice.below(operations.iter().map(|operation| operation.weight).sum());
    let mut operations = operations.iter();
    let operation = loop {
        let operation = operations.next().expect("the roll is below the total");
        match left.checked_sub(operation.weight) {
            Some(rest) => left = rest,
            None => break operation,
        }
    };
    let outer = blame::operation(operation.name);
    let outcome = (operation.run)(vm);
    if outcome.is_some() {
        coverage::note(Seen::Operation(operation.name));
        coverage::note_if(vm.depth() > 0, Seen::InResolver(operation.name));
    }
    checks::reasons(vm, &[]);
    blame::operation(outer);
    outcome.map(|()| operation.name)
}
