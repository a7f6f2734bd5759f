//! Twins: sites that are made alike and get the same calls, each by another way in.

use std::rc::Rc;

use picache::Profile;

use super::sites::{self, Blueprint};
use super::{bulk, calls, links, reclaiming};
use crate::call::{self, Mischief, Target, Way};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::CLASSES;
use crate::recovery;
use crate::vm::{Handle, Vm};

const PHASES: usize = 3;
/// Enough for a trial to begin, or for one to come to its verdict.
const RECLAIMS_BETWEEN_PHASES: usize = 5;
/// A site that counts needs more calls, to take a sample.
const CALLS_IN_A_PHASE: usize = 12;
const CALLS_IN_A_COUNTED_PHASE: usize = 40;

/// Their profiles agree through growth, sampling, trials and verdicts.
pub fn agree(vm: &Vm) -> Option<()> {
    // An engine that tidies could end a round between one twin's call and the next's.
    if !vm.plan.is_roomy() || vm.plan.tidies {
        return None;
    }
    let table = vm.tables.any(&vm.dice)?;
    let blueprint = Blueprint::any(vm, &table);
    let handles = bulk::make_sites(vm, &table, &[blueprint; 3])?;
    let ways = ways_into(vm, &handles);

    let count = if blueprint.is_counting { CALLS_IN_A_COUNTED_PHASE } else { CALLS_IN_A_PHASE };
    let first = vm.dice.below(CLASSES);
    for phase in 0..PHASES {
        let spread = if phase == 0 { blueprint.limit + vm.dice.below(3) } else { 2 };
        let first = first + phase * vm.dice.below(3);
        for _ in 0..count {
            let class = (first + vm.dice.below(spread)) % CLASSES;
            for (target, way) in &ways {
                call::perform(vm, target, *way, class, Mischief::none());
            }
        }
        let before = agreed_profile(vm, &handles, &ways);
        if !blueprint.is_counting {
            reclaiming::reclaim_often(vm, RECLAIMS_BETWEEN_PHASES);
        }
        let after = agreed_profile(vm, &handles, &ways);
        coverage::note_if(after.cases != before.cases, Seen::TwinsForgot);
    }
    sites::discard(vm, &table, |record| handles.iter().any(|it| it.record.id == record.id));
    Some(())
}

/// The first twin is looked up, and the others run machine code if the engine has any.
fn ways_into(vm: &Vm, handles: &[Rc<Handle>]) -> Vec<(Target, Way)> {
    let mut ways = Vec::new();
    for (handle, lookup) in handles.iter().zip(calls::LOOKUPS) {
        let caller =
            if ways.is_empty() { None } else { links::add(vm, handle, links::any_way(vm)) };
        ways.push(match caller {
            Some(caller) => (calls::target_of(&caller).expect("a new caller"), caller.way),
            None => (Target::Site(Rc::clone(handle)), lookup),
        });
    }
    ways
}

fn agreed_profile(vm: &Vm, handles: &[Rc<Handle>], ways: &[(Target, Way)]) -> Profile {
    let profile = checks::profile(vm, &handles[0]);
    let seen = |handle| recovery::trial_of(handle, &profile).map(|trial| trial.count);
    for (handle, (_, way)) in handles.iter().zip(ways).skip(1) {
        let other = checks::profile(vm, handle);
        assert_eq!(other, profile, "{way:?} and a lookup disagree");
        assert_eq!(seen(handle), seen(&handles[0]), "{way:?} at {other:x?}");
    }
    profile
}
