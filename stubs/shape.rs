//! Chooses which of a site's cases a stub compares one by one, and which it finds in tables.
//!
//! A *chain* of compares mispredicts whenever the key does, even if every key then leads to the
//! same code. So a table is used wherever it leaves at most one branch that depends on the key.
//! That is so for a *set test*, whose keys all have the same action, and for an *operand table*,
//! whose actions differ in one operand only.

use std::cmp::Reverse;

use super::action::Action;
use super::plan::{CachedCase, Layout, Otherwise, Plan};
use super::table::Payload;

/// The fewest keys that are worth a table when the stub has other cases too, or when its keys have
/// two words. Fewer are as quick in the chain.
const FEWEST_IN_SET: usize = 3;
/// The most tables that one stub probes.
const MOST_TABLES: usize = 2;

/// The cases that one table is to hold.
#[derive(PartialEq)]
pub struct TableCases {
    /// What their actions have in common.
    pub payload: Payload,
    pub cases: Vec<CachedCase>,
}

/// Divides the cases of `plan`. Returns those that go into tables, and puts the rest in `chain`.
pub fn tables_for(layout: &Layout, plan: Plan<'_>, chain: &mut Vec<CachedCase>) -> Vec<TableCases> {
    chain.extend_from_slice(plan.cases);
    if plan.otherwise != Otherwise::Miss || plan.counts() {
        return Vec::new();
    }
    let tables = if layout.second_key.is_some() {
        tables_for_two_words(chain)
    } else {
        // An immediate's action is known when the stub is made, so its key is never compared.
        let immediates = &layout.key.immediates;
        let is_class =
            |case: &CachedCase| immediates.iter().all(|immediate| immediate.key != case.key.first);
        let classes: Vec<_> = chain.iter().copied().filter(is_class).collect();
        tables_for_classes(&classes)
    };
    chain.retain(|case| !tables.iter().any(|table| table.cases.contains(case)));
    tables
}

/// One table for all the cases, or none. A probe for two words overwrites the keys, so the stub
/// could not go on to another table.
fn tables_for_two_words(cases: &[CachedCase]) -> Vec<TableCases> {
    if cases.len() < FEWEST_IN_SET {
        return Vec::new();
    }
    Vec::from_iter(one_table_for(cases))
}

/// One table for all of `classes` if there can be one, and otherwise tables for the largest groups.
fn tables_for_classes(classes: &[CachedCase]) -> Vec<TableCases> {
    if let Some(table) = one_table_for(classes) {
        return if beats_the_chain(&table) { vec![table] } else { Vec::new() };
    }
    let mut tables: Vec<_> =
        classes.iter().filter_map(|case| table_around(case.action, classes)).collect();
    tables.retain(|table| table.cases.len() >= FEWEST_IN_SET);
    tables.retain(beats_the_chain);
    // Each member of a group has found the same table.
    tables.sort_by_key(|table| (Reverse(table.cases.len()), table.cases[0].key));
    tables.dedup();
    tables.truncate(MOST_TABLES);
    tables
}

/// A table for all the cases that have the handler of `action`, or failing that, for those that
/// have this very action.
fn table_around(action: Action, cases: &[CachedCase]) -> Option<TableCases> {
    let mut group = cases.to_vec();
    group.retain(|case| case.action.handler == action.handler);
    if let Some(table) = one_table_for(&group) {
        return Some(table);
    }
    group.retain(|case| case.action == action);
    one_table_for(&group)
}

/// A set test or an operand table, if one can hold all of `cases`.
fn one_table_for(cases: &[CachedCase]) -> Option<TableCases> {
    let payload = Payload::of_fixed(cases);
    let is_worth_it = matches!(payload, Payload::Same(_)) || payload.is_operand_table();
    is_worth_it.then(|| TableCases { payload, cases: cases.into() })
}

/// Whether a probe is quicker than compares. It is not for one key, nor for consecutive keys with
/// one action, which the chain tests with one subtraction.
fn beats_the_chain(table: &TableCases) -> bool {
    match table.payload {
        Payload::Same(_) => table.cases.len() > 1 && !has_consecutive_keys(&table.cases),
        _ => true,
    }
}

fn has_consecutive_keys(cases: &[CachedCase]) -> bool {
    cases.windows(2).all(|pair| pair[0].key.first.wrapping_add(1) == pair[1].key.first)
}
