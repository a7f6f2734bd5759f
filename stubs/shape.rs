//! Which of a site's cases a stub compares one by one, and which it finds in tables.
//!
//! A chain of compares mispredicts whenever the key does, even if what it then does is the same.
//! So a table is used wherever it leaves no branch, or one, that depends on the key.

use super::action::Action;
use super::plan::{CachedCase, Layout, Otherwise, Plan};
use super::table::Payload;

/// Beside other cases, fewer keys than this are as quick in the chain.
const FEWEST_IN_SET: usize = 3;
const MOST_TABLES: usize = 2;

type TableCases = (Payload, Vec<CachedCase>);

/// The cases for each table. The rest stay in `chain`.
pub fn tables_for(layout: &Layout, plan: Plan<'_>, chain: &mut Vec<CachedCase>) -> Vec<TableCases> {
    chain.extend_from_slice(plan.guards);
    if plan.otherwise != Otherwise::Miss || plan.counts() {
        return Vec::new();
    }
    let tables = match layout.second_key {
        // Its probe uses up the keys, so a stub has one table at most.
        Some(_) => Vec::from_iter(for_all(chain).filter(|_| chain.len() >= FEWEST_IN_SET)),
        None => {
            // An immediate's action is known when the stub is made, so it needs no test at all.
            let immediates = &layout.key.immediates;
            let is_class =
                |guard: &CachedCase| immediates.iter().all(|it| it.key != guard.key.first);
            for_classes(chain.iter().copied().filter(is_class).collect())
        }
    };
    chain.retain(|guard| !tables.iter().any(|(_, cases)| cases.contains(guard)));
    tables
}

/// A set test or an operand table, if one can hold all of `cases`.
fn for_all(cases: &[CachedCase]) -> Option<TableCases> {
    let (action, payload) = (cases.first()?.action, Payload::of(cases.iter().map(|it| it.action)));
    match cases.iter().all(|case| case.action == action) {
        true => Some((Payload::Same(action), cases.into())),
        false => payload.is_operand_table().then(|| (payload, cases.into())),
    }
}

fn for_classes(classes: Vec<CachedCase>) -> Vec<TableCases> {
    let is_worthwhile = |(payload, cases): &TableCases| match payload {
        Payload::Same(_) => cases.len() > 1 && !is_range(cases),
        _ => true,
    };
    if let Some(table) = for_all(&classes) {
        return Vec::from_iter(Some(table).filter(is_worthwhile));
    }
    let those = |is_alike: &dyn Fn(Action) -> bool| {
        Vec::from_iter(classes.iter().copied().filter(|it| is_alike(it.action)))
    };
    let around = |&CachedCase { action, .. }: &CachedCase| {
        for_all(&those(&|it| it.handler == action.handler))
            .or_else(|| for_all(&those(&|it| it == action)))
    };
    let mut tables: Vec<_> = classes.iter().filter_map(around).collect();
    tables.retain(|table| table.1.len() >= FEWEST_IN_SET && is_worthwhile(table));
    tables.sort_by_key(|(_, cases)| (std::cmp::Reverse(cases.len()), cases[0].key));
    tables.dedup();
    tables.truncate(MOST_TABLES);
    tables
}

/// The chain tests for such keys with one subtraction.
fn is_range(set: &[CachedCase]) -> bool {
    set.windows(2).all(|pair| pair[0].key.first.wrapping_add(1) == pair[1].key.first)
}
