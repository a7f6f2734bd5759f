//! Which of a site's cases a stub compares one by one, and which it finds in tables.
//!
//! A chain of compares mispredicts whenever the key does, even if what it then does is the same.
//! So a table is used wherever it leaves no branch, or one, that depends on the key.

use super::action::Exit;
use super::key::KeyLayout;
use super::plan::{Guard, Otherwise, Plan};
use super::table::Payload;

/// Beside other cases, fewer keys than this with one exit are as quick in the chain.
const FEWEST_IN_SET: usize = 3;
const MOST_SETS: usize = 2;

/// The cases for each table. The rest stay in `chain`.
pub fn tables_for(
    key: &KeyLayout,
    plan: Plan<'_>,
    chain: &mut Vec<Guard>,
) -> Vec<(Payload, Vec<Guard>)> {
    chain.extend_from_slice(plan.guards);
    if plan.otherwise != Otherwise::Miss || chain.iter().any(|guard| guard.counter.is_some()) {
        return Vec::new();
    }
    // An immediate's exit is known when the stub is made, so it needs no test at all.
    let is_class = |guard: &Guard| key.immediates.iter().all(|it| it.key != guard.key);
    let classes: Vec<Guard> = chain.iter().copied().filter(is_class).collect();
    let with_exit =
        |exit: Exit| Vec::from_iter(classes.iter().copied().filter(|it| it.exit == exit));

    let mut sets: Vec<_> = classes.iter().map(|guard| with_exit(guard.exit)).collect();
    sets.sort_by_key(|set| (std::cmp::Reverse(set.len()), set[0].key));
    sets.dedup();
    let tables = match Payload::of(classes.iter().map(|guard| guard.exit)) {
        payload @ (Payload::Data { .. } | Payload::Constant | Payload::Field(_))
            if sets.len() > 1 =>
        {
            vec![(payload, classes)]
        }
        _ => {
            let fewest = if sets.len() == 1 { 2 } else { FEWEST_IN_SET };
            sets.retain(|set| set.len() >= fewest && !is_range(set));
            sets.into_iter().take(MOST_SETS).map(|set| (Payload::Same(set[0].exit), set)).collect()
        }
    };
    chain.retain(|guard| !tables.iter().any(|(_, cases)| cases.contains(guard)));
    tables
}

/// The chain tests for such keys with one subtraction.
fn is_range(set: &[Guard]) -> bool {
    set.windows(2).all(|pair| pair[0].key.wrapping_add(1) == pair[1].key)
}
