//! A copy of a selector's table that stubs read with no lock, and one writer edits (rule `table-generations`).
//!
//! Stubs bake in one *generation*: its address, its hash and what its actions have in common. An
//! answer that does not suit it starts another, and the old one is emptied once that has a stub.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::stub_table::StubTable;
use crate::host_memory::HostMemory;
use crate::stubs::action::Action;
use crate::stubs::arrange::{KeyKind, MOST_KEYS_APART, Needs};
use crate::stubs::handlers::Handlers;
use crate::stubs::key::Keys;
use crate::stubs::record::Record;
use crate::stubs::table::{Hash, Payload, RECORD_TAG};
use crate::sync::{Garbage, Retired, Tick};

const FEWEST_HOMES: usize = 8;
/// A site is megamorphic because it has seen many keys, and each generation costs it a stub.
const FEWEST_HOMES_FOR_STUBS: usize = 32;
/// A table whose keys come and go grows up to this, so that its tombstones fill it less often.
const CHURNING_HOMES: usize = 256;
/// Generations that only a collision starts, for each doubling of the keys. A collision costs a
/// mispredicted branch for good, and a generation costs each site one more miss.
const RESEEDS: u8 = 6;
/// In a large table, a probe this long counts as a collision.
const LONG_PROBE: usize = 24;
/// So many keys with one action are taken for a sign that the next will have it too.
const FEWEST_IN_SET: usize = 4;
/// Fewer are not worth a generation, which costs each site a patch.
const FEWEST_TOMBSTONES_TO_SHRINK: usize = 256;

/// What a family's tables have unlinked, and the handlers that their records lead to.
pub struct TableGarbage {
    parts: Retired<Arc<dyn Send + Sync>>,
    /// The latest epoch whose grace period is over.
    reclaimed: Tick,
    pub garbage: Arc<Garbage>,
    handlers: Arc<Handlers>,
}

impl TableGarbage {
    pub fn new(garbage: Arc<Garbage>, handlers: Arc<Handlers>) -> TableGarbage {
        TableGarbage { parts: Retired::default(), reclaimed: Tick::default(), garbage, handlers }
    }

    pub fn retire<T: Send + Sync + 'static>(&mut self, part: Arc<T>, more_bytes: usize) {
        self.parts.push(part, size_of::<T>() + more_bytes, &self.garbage);
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.reclaimed = self.reclaimed.max(epoch);
        self.parts.reclaim(epoch, &self.garbage);
    }
}

type Arrange = fn(&[(Keys, u64)], Needs) -> Option<StubTable>;

pub struct StubTableWriter {
    current: Option<Arc<StubTable>>,
    /// The newest generation that stubs have, unless that is `current`. It loses keys and gains none.
    outgrown: Option<Arc<StubTable>>,
    len: usize,
    /// By slot: the key that was removed from it, and when.
    tombstones: FxHashMap<usize, (Keys, Tick)>,
    /// By key.
    records: FxHashMap<Keys, Arc<Record>>,
    keys: KeyKind,
    /// Its actions have differed, so it is never again a set test.
    has_varied: bool,
    reseeds: u8,
    /// The number of keys at which it gets more reseeds.
    next_doubling: usize,
    /// [`StubTable::new`], by a pointer, so that only a program which makes such a table links it.
    arrange: Arrange,
}

impl StubTableWriter {
    pub fn new(keys: KeyKind) -> StubTableWriter {
        StubTableWriter::empty(keys, StubTable::new)
    }

    fn empty(keys: KeyKind, arrange: Arrange) -> StubTableWriter {
        let (current, len, tombstones, records, has_varied, reseeds, next_doubling) =
            Default::default();
        StubTableWriter {
            current,
            outgrown: None,
            len,
            tombstones,
            records,
            keys,
            has_varied,
            reseeds,
            next_doubling,
            arrange,
        }
    }

    pub fn generation(&self) -> Option<&Arc<StubTable>> {
        self.current.as_ref()
    }

    /// Adds `key`, which is absent. One of two words that no pairing tells from another is left out.
    pub fn insert(&mut self, key: Keys, action: Action, unlinked: &TableGarbage) {
        self.len += 1;
        if self.len >= self.next_doubling {
            (self.reseeds, self.next_doubling) = (RESEEDS, 2 * self.len);
        }
        if self.insert_in_place(key, action, unlinked).is_none()
            && self.supersede(Some((key, action)), unlinked).is_none()
        {
            self.len -= 1;
            self.records.remove(&key);
        }
    }

    fn insert_in_place(
        &mut self,
        key: Keys,
        action: Action,
        unlinked: &TableGarbage,
    ) -> Option<()> {
        let (slots, reclaimed) = (self.current.as_ref()?, unlinked.reclaimed);
        let (probe, folded) = (slots.probe(), slots.probe().fold(key));
        // SAFETY: only our own slots are read.
        let memory = unsafe { HostMemory::new() };
        if probe.pairing.is_some() && probe.locate_folded(folded, &memory).is_some() {
            return None;
        }
        let home = probe.home(folded)?;
        let is_free = |&slot: &usize| match self.tombstones.get(&slot) {
            // A reader may have found the old key, and have yet to load its value.
            Some(&(old_key, removed)) => {
                old_key == key || removed <= reclaimed || mutant!("bucket-reused-at-once")
            }
            None => !slots.has_answer(slot),
        };
        // The last slot ends every probe, and the key zero cannot be anywhere but at home.
        let limit = if probe.may_collide && folded != 0 { slots.len() - 1 } else { home + 1 };
        let slot = (home..limit).find(is_free)?;
        if let Hash::Multiply { bits, .. } = probe.hash {
            let taken =
                self.len + self.tombstones.len() - usize::from(self.tombstones.contains_key(&slot));
            let is_far = slot - home >= if self.len <= MOST_KEYS_APART { 1 } else { LONG_PROBE };
            let is_returning =
                self.tombstones.get(&slot).is_some_and(|&(old_key, _)| old_key == key);
            if 2 * taken > 1 << bits {
                return None;
            } else if is_far && !is_returning && self.reseeds > 0 {
                self.reseeds -= 1;
                return None;
            }
        }
        let value = value_of(probe.payload, key, action, &mut self.records, unlinked)?;
        slots.fill(slot, probe.encode(key, value)?);
        self.tombstones.remove(&slot);
        Some(())
    }

    /// Starts a generation with this one's answers and `added`, which are not none together.
    fn supersede(&mut self, added: Option<(Keys, Action)>, unlinked: &TableGarbage) -> Option<()> {
        let old = self.current.as_ref();
        let in_old =
            old.iter().flat_map(|old| (0..old.len()).filter_map(|slot| answer_in(old, slot)));
        let mut answers: Vec<_> = in_old.collect();
        answers.extend(added);
        let &(_, action) = answers.last()?;

        let was = old.map(|old| old.probe().payload);
        self.has_varied |= answers.iter().any(|&(_, other)| other != action)
            || matches!(was, Some(Payload::Same(same)) if same != action);
        let payload = match was {
            // Its records may be in use.
            Some(Payload::Mixed) => Payload::Mixed,
            _ if !self.has_varied && answers.len() >= FEWEST_IN_SET => Payload::Same(action),
            _ => Payload::of(answers.iter().map(|&(_, action)| action)),
        };
        let with_value = |(key, action)| {
            (
                key,
                value_of(payload, key, action, &mut self.records, unlinked)
                    .expect("a payload that suits all"),
            )
        };
        let entries: Vec<_> = answers.into_iter().map(with_value).collect();
        let churned = (8 * self.tombstones.len()).min(CHURNING_HOMES);
        let has_stubs = old.is_some_and(|old| Arc::strong_count(old) > 1);
        let homes = if has_stubs { FEWEST_HOMES_FOR_STUBS } else { FEWEST_HOMES };
        let room = Some(homes.max(churned));
        let new = Arc::new((self.arrange)(&entries, Needs { payload, keys: self.keys, room })?);
        self.tombstones = FxHashMap::default();

        if let Some(old) = self.current.replace(new) {
            // Only stubs read it, and each keeps its own.
            let spare = if has_stubs { self.outgrown.replace(old) } else { Some(old) };
            spare.inspect(|it| it.bury_all());
        }
        Some(())
    }

    /// Whether most of the keys that this generation was made for have gone.
    pub fn is_mostly_empty(&self) -> bool {
        self.tombstones.len() >= 4 * self.len + FEWEST_TOMBSTONES_TO_SHRINK
    }

    /// Starts a generation that fits the keys. Stubs keep the old one until they are relinked.
    pub fn shrink(&mut self, unlinked: &TableGarbage) {
        if self.len == 0 {
            *self = StubTableWriter {
                has_varied: self.has_varied,
                ..StubTableWriter::empty(self.keys, self.arrange)
            };
        } else {
            self.next_doubling = 0;
            self.supersede(None, unlinked);
            self.records.shrink_to_fit();
        }
    }

    /// Frees the outgrown generation if no stub has it. Returns whether there still is one.
    pub fn keeps_outgrown(&mut self) -> bool {
        self.outgrown.take_if(|it| Arc::strong_count(it) == 1);
        self.outgrown.is_some()
    }

    /// Words that lead to an older generation can now be relinked, so are made to miss.
    pub fn note_stub_for(&mut self, generation: &Arc<StubTable>) {
        let is_current = self.current.as_ref() == Some(generation);
        if let Some(outgrown) = self.outgrown.take_if(|_| is_current)
            && !mutant!("outgrown-table-not-emptied")
        {
            outgrown.bury_all();
        }
    }

    /// Makes every stub that has it miss. No thread is in one, so its records need not wait.
    pub fn abandon(self) {
        [self.current, self.outgrown].iter().flatten().for_each(|slots| slots.bury_all());
    }

    /// Removing is an edit, which a barrier orders.
    pub fn remove(&mut self, key: Keys, unlinked: &mut TableGarbage) {
        let bury = |slots: &Arc<StubTable>| {
            // SAFETY: only our own slots are read.
            let (slot, _) = slots.probe().locate(key, &unsafe { HostMemory::new() })?;
            slots.bury(slot);
            Some(slot)
        };
        if !mutant!("key-left-in-outgrown-table") {
            self.outgrown.as_ref().and_then(bury);
        }
        let Some(slot) = self.current.as_ref().and_then(bury) else { return };
        self.len -= 1;
        if self.len == 0 {
            self.next_doubling = 0;
        }
        self.tombstones.insert(slot, (key, unlinked.garbage.clock.note_edit()));
        if let Some(record) = self.records.remove(&key) {
            unlinked.retire(record, 0);
        }
    }
}

/// For the writer, who owns the slots and their records.
fn answer_in(slots: &StubTable, slot: usize) -> Option<(Keys, Action)> {
    let (probe, word) = (slots.probe(), slots.first_word(slot));
    // SAFETY: a slot with an answer has a live record, if it needs one.
    let memory = unsafe { HostMemory::new() };
    slots
        .has_answer(slot)
        .then(|| (probe.unfold(slot, word, &memory), probe.action(slot, word, &memory)))
}

fn value_of(
    payload: Payload,
    key: Keys,
    action: Action,
    records: &mut FxHashMap<Keys, Arc<Record>>,
    unlinked: &TableGarbage,
) -> Option<u64> {
    let in_record = || {
        let record =
            records.entry(key).or_insert_with(|| Arc::new(Record::new(action, &unlinked.handlers)));
        Arc::as_ptr(record) as u64 >> 1 | RECORD_TAG
    };
    payload.value(action).or_else(|| (payload == Payload::Mixed).then(in_record))
}

#[cfg(test)]
mod tests;
