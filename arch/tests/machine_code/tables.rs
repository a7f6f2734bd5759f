//! Random tables, in the memory of a [`Space`].

use std::collections::BTreeMap;

use fastrand::Rng;

use super::random::pick;
use super::space::Space;
use crate::stubs::action::{Action, OPERANDS};
use crate::stubs::arrange::{KeyKind, MOST_KEYS_APART, Needs, arrange};
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Layout, Plan};
use crate::stubs::shape;
use crate::stubs::table::{Payload, Probe, RECORD_ENTRY, RECORD_OPERANDS, RECORD_TAG};

/// A stub's tables, and the answers that they should give.
#[derive(Debug, Default)]
pub struct RandomTables {
    pub probes: Vec<Probe>,
    pub answers: BTreeMap<Keys, Action>,
    /// By address.
    pub records: BTreeMap<u64, Action>,
}

impl RandomTables {
    /// Moves guards into tables as the engine does, and returns those that are left.
    pub fn shape(
        &mut self,
        rng: &mut Rng,
        space: &Space,
        layout: &Layout,
        plan: Plan<'_>,
    ) -> Vec<CachedCase> {
        let mut chain = Vec::new();
        for (payload, cases) in shape::tables_for(layout, plan, &mut chain) {
            let answers = Vec::from_iter(cases.iter().map(|case| (case.key, case.action)));
            let needs = Needs { payload, keys: KeyKind::of(layout), room: None };
            self.add(rng, space, layout, &answers, needs, 0);
        }
        chain
    }

    /// Adds a selector's table, in which some of `answers` have been removed.
    pub fn add_generation(
        &mut self,
        rng: &mut Rng,
        space: &Space,
        layout: &Layout,
        mut answers: Vec<(Keys, Action)>,
    ) {
        let Some(&(first_key, first_action)) = answers.first() else { return };
        // Only so many keys make some collide.
        for _ in 0..pick(rng, &[0, 0, 2 * MOST_KEYS_APART]) {
            let other = Keys { first: first_key.first ^ u64::from(rng.u32(..)), ..first_key };
            if answers.iter().all(|it| it.0 != other) {
                answers.insert(rng.usize(..answers.len()), (other, first_action));
            }
        }
        let common = Payload::of(answers.iter().map(|it| it.1));
        let payload = match answers.iter().all(|it| it.1 == first_action) {
            true => pick(rng, &[Payload::Same(first_action), common]),
            false => common,
        };
        let needs = Needs { payload, keys: KeyKind::of(layout), room: Some(8) };
        self.add(rng, space, layout, &answers, needs, answers.len() / 4);
    }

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
            needs.payload.value(action).unwrap_or_else(|| self.record(space, layout, action))
        };
        let entries = Vec::from_iter(answers.iter().map(|&(key, action)| (key, value(action))));
        let (probe, mut words) = arrange(&entries, needs).unwrap();
        self.answers.extend(answers.iter().copied());
        for (key, _) in rng.choose_multiple(answers.iter(), removed) {
            let folded = probe.fold(*key);
            let mut firsts = words.iter_mut().step_by(probe.slot_words()).enumerate();
            // A tombstone may look like the key.
            let has_key = |(slot, word): &(usize, &mut u64)| {
                probe.key(**word) == folded && probe.tombstone(*slot) != folded
            };
            let (slot, word) = firsts.find(has_key).unwrap();
            *word ^= folded ^ probe.tombstone(slot);
            self.answers.remove(key);
        }
        self.probes.push(Probe { slots: space.words(&words, rng.bool()), ..probe });
    }

    fn record(&mut self, space: &Space, layout: &Layout, action: Action) -> u64 {
        let mut words = [0; 4];
        OPERANDS
            .into_iter()
            .for_each(|it| words[RECORD_OPERANDS[it as usize] as usize / 8] = action.get(it));
        words[RECORD_ENTRY as usize / 8] = layout.handlers.get(action.handler).1.for_records();
        let address = space.words(&words, false);
        self.records.insert(address, action);
        address >> 1 | RECORD_TAG
    }
}
