//! Random hashed tables, in the memory of a [`Space`].

use std::collections::BTreeMap;

use fastrand::Rng;

use super::random::pick;
use super::space::Space;
use crate::stubs::action::{Action, OPERANDS};
use crate::stubs::arrange::{MOST_KEYS_APART, Needs, arrange};
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Layout, Plan};
use crate::stubs::shape::{self, TableCases};
use crate::stubs::table::{Payload, Probe, RECORD_ENTRY, RECORD_OPERANDS};

/// A stub's tables, and the answers that they should give.
#[derive(Debug, Default)]
pub struct RandomTables {
    pub probes: Vec<Probe>,
    pub answers: BTreeMap<Keys, Action>,
    /// The actions that are in action records, by the address of the record.
    pub records: BTreeMap<u64, Action>,
}

impl RandomTables {
    /// Moves cases of `plan` into tables, as the engine does. Returns the cases that are left.
    pub fn shape(
        &mut self,
        rng: &mut Rng,
        space: &Space,
        layout: &Layout,
        plan: Plan<'_>,
    ) -> Vec<CachedCase> {
        let mut chain = Vec::new();
        for TableCases { payload, cases } in shape::tables_for(layout, plan, &mut chain) {
            let answers = Vec::from_iter(cases.iter().map(|case| (case.key, case.action)));
            self.add(rng, space, layout, &answers, Needs::fixed(layout, payload), 0);
        }
        chain
    }

    /// Adds one table for all of `cases`, as an inline slot has.
    pub fn add_fixed(
        &mut self,
        rng: &mut Rng,
        space: &Space,
        layout: &Layout,
        cases: &[CachedCase],
    ) -> Probe {
        let answers = Vec::from_iter(cases.iter().map(|case| (case.key, case.action)));
        self.add(rng, space, layout, &answers, Needs::fixed(layout, Payload::of_fixed(cases)), 0);
        self.probes[self.probes.len() - 1]
    }

    /// Adds the table of a megamorphic site's selector, with a quarter of `answers` removed again.
    pub fn add_generation(
        &mut self,
        rng: &mut Rng,
        space: &Space,
        layout: &Layout,
        mut answers: Vec<(Keys, Action)>,
    ) {
        let Some(&(first_key, first_action)) = answers.first() else { return };
        // Keys collide only if there are too many to keep apart.
        for _ in 0..pick(rng, &[0, 0, 2 * MOST_KEYS_APART]) {
            let other = Keys { first: first_key.first ^ u64::from(rng.u32(..)), ..first_key };
            if answers.iter().all(|&(key, _)| key != other) {
                answers.insert(rng.usize(..answers.len()), (other, first_action));
            }
        }
        let common = Payload::of(answers.iter().map(|&(_, action)| action));
        let payload = if answers.iter().all(|&(_, action)| action == first_action) {
            pick(rng, &[Payload::Same(first_action), common])
        } else {
            common
        };
        let needs = Needs { room: Some(8), ..Needs::fixed(layout, payload) };
        self.add(rng, space, layout, &answers, needs, answers.len() / 4);
    }

    /// Adds a table with `answers`, of which `removed` are then replaced by tombstones.
    fn add(
        &mut self,
        rng: &mut Rng,
        space: &Space,
        layout: &Layout,
        answers: &[(Keys, Action)],
        needs: Needs,
        removed: usize,
    ) {
        let mut value = |action| {
            let payload = needs.payload;
            let by_record = || payload.value_of_record(self.record(space, layout, action));
            payload.value(action).unwrap_or_else(by_record)
        };
        let entries = Vec::from_iter(answers.iter().map(|&(key, action)| (key, value(action))));
        let (probe, mut words) = arrange(&entries, needs).unwrap();
        self.answers.extend(answers.iter().copied());
        for (key, _) in rng.choose_multiple(answers.iter(), removed) {
            remove(&probe, &mut words, *key);
            self.answers.remove(key);
        }
        self.probes.push(Probe { buckets: space.words(&words, rng.bool()), ..probe });
    }

    /// Adds an action record, and returns its address.
    pub fn record(&mut self, space: &Space, layout: &Layout, action: Action) -> u64 {
        let mut words = [0; 4];
        for (operand, offset) in OPERANDS.into_iter().zip(RECORD_OPERANDS) {
            words[offset as usize / 8] = action.get(operand);
        }
        let (_, code) = layout.handlers.get(action.handler);
        words[RECORD_ENTRY as usize / 8] = code.for_records();
        let address = space.words(&words, false);
        self.records.insert(address, action);
        address
    }
}

/// Replaces `key` with a tombstone, in the `words` of a table.
fn remove(probe: &Probe, words: &mut [u64], key: Keys) {
    let folded = probe.fold(key);
    for (bucket, head) in words.iter_mut().step_by(probe.bucket_words()).enumerate() {
        let tombstone = probe.tombstone(bucket);
        // A bucket's own tombstone may look like the key.
        if probe.key(*head) == folded && tombstone != folded {
            *head ^= folded ^ tombstone;
            return;
        }
    }
    panic!("{key:x?} is not in the table");
}
