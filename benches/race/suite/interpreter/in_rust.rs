//! Races the send instruction in Rust.

use picache::{Engine, Site};

use super::peers::{Global, OneEntry, Ways};
use super::vm::{Heap, Method, Program};
use crate::suite::timing::{Effort, interleave};
use crate::suite::workload::Workload;

#[inline(always)]
fn peek(site: &Site, class: u32) -> Method {
    match site.peek(class.into()) {
        // SAFETY: the family answers only with methods.
        Some(action) => unsafe { Method::from_action(action) },
        None => miss(site, class),
    }
}

/// Out of line and cold, as the peers' misses are.
#[cold]
#[inline(never)]
fn miss(site: &Site, class: u32) -> Method {
    // SAFETY: the family answers only with methods.
    unsafe { Method::from_action(site.lookup(class.into())) }
}

/// Our time, then each peer's.
pub fn race(effort: &Effort, workload: &Workload, seed: u64) -> Vec<f64> {
    let heap = Heap::new(seed);
    let program = Program::new(&heap, workload);
    let engine = Engine::for_lookups().expect("an engine");
    let (family, resolve) = (heap.family(&engine), heap.resolver());
    let ours = program.side(|selector| family.site(selector.into()), peek);
    if workload.degree() == 1 {
        let peer = program.side(OneEntry::new, |cache, class| cache.find(class, &resolve));
        return interleave(effort.rounds, &[&ours, &peer]);
    }
    let global = Global::new(&resolve);
    let kept = program.side(Ways::<false>::new, |ways, class| ways.find(class, &global));
    let skipped = program.side(Ways::<true>::new, |ways, class| ways.find(class, &global));
    interleave(effort.rounds, &[&ours, &kept, &skipped])
}
