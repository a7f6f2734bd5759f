//! The one writer of a selector's stub table, which stubs probe with no lock.
//!
//! # Rule `table-generations`
//!
//! **A stub has in its code one *generation* of a table**: its address, its hash, and what its
//! actions have in common. The stub keeps its tables allocated. Only a selector's table ever
//! changes, and a polymorphic stub's own tables do not.
//!
//! A reader first finds its key in a bucket, and then loads the value. The writer edits a
//! generation in place, in an order that suits that:
//!
//! - To add an answer, it stores the value and then the key.
//! - To remove one, it replaces the key with a tombstone and leaves the value. That is an edit,
//!   which an invalidation waits for (rule `invalidation-completes`).
//! - It may give the bucket to the same key again at once. Another key must wait for a grace period
//!   (rule `grace-period`), since a reader may have found the old key and have yet to load the
//!   value.
//! - A key of two words is folded into one word, which no other live key shares. The bucket keeps
//!   the second word too, and that is stored and loaded as the value is.
//! - An action that does not fit a bucket is in a record. A record never changes, and is freed only
//!   after a grace period.
//!
//! So a reader that races with an edit can at worst miss: any value that it loads is one that its
//! own key has had.
//!
//! When an answer does not suit the current generation, the writer starts another. The old one is
//! then *outgrown*: it gains no more keys, so its stubs miss on the new ones, and that miss relinks
//! them.
//!
//! - The newest generation that has a stub or a slot keeps its keys, since code memory may be too
//!   full for another stub. A key is removed both from that generation and from the current one.
//! - Any older generation is emptied. A patch point that leads there misses and is relinked, so no
//!   invalidation need know of that generation. Its bytes count as garbage until the next reclaim.
//! - Once most keys have gone, `reclaim` starts a smaller generation, and relinks the patch points
//!   that led to the old one.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::garbage::TableGarbage;
use super::stub_table::StubTable;
use crate::stubs::action::Action;
use crate::stubs::arrange::{MOST_KEYS_APART, Needs};
use crate::stubs::key::Keys;
use crate::stubs::plan::Layout;
use crate::stubs::record::ActionRecord;
use crate::stubs::table::{Hash, Payload};
use crate::sync::Tick;

/// The fewest *homes* that a table has: buckets at which a probe can start.
const FEWEST_HOMES: usize = 8;
/// The same for a table that has stubs. Their sites have seen many keys and will see more, and each
/// generation costs them a stub.
const FEWEST_HOMES_FOR_STUBS: usize = 32;
/// A table whose keys come and go grows up to this many homes, so that tombstones fill it less
/// often.
const CHURNING_HOMES: usize = 256;
/// How many generations may be started just to avoid a collision, each time that the keys double. A
/// collision costs a mispredicted branch for good, and a generation costs each site one more miss.
const RESEEDS: u8 = 6;
/// In a large table, a probe this long counts as a collision.
const LONG_PROBE: usize = 24;
/// This many keys with one action are taken as a sign that the next will have it too. The table
/// then holds only keys.
const FEWEST_IN_SET: usize = 4;
/// Fewer tombstones than this are not worth a smaller generation, which costs each site a patch.
const FEWEST_TOMBSTONES_TO_SHRINK: usize = 256;

/// What is left in a bucket whose key has been removed.
#[derive(Clone, Copy)]
struct Tombstone {
    key: Keys,
    removed: Tick,
}

/// The generations of one selector's stub table, and what the writer knows of their history.
pub struct StubTableWriter {
    /// The generation that gains keys. `None` until there has been an answer.
    current: Option<Arc<StubTable>>,
    /// The newest generation that has a stub, unless that is `current`. It loses keys and gains
    /// none.
    outgrown: Option<Arc<StubTable>>,
    /// The number of answers.
    len: usize,
    /// The tombstones of the current generation, by bucket.
    tombstones: FxHashMap<usize, Tombstone>,
    /// The actions that do not fit a bucket, by key. The bucket points to the record, which stays
    /// until its key is removed, since an older generation may need it.
    records: FxHashMap<Keys, Arc<ActionRecord>>,
    /// The table's actions have differed at some time, so it will never again hold only keys.
    has_varied: bool,
    /// How many more generations may be started to avoid a collision.
    reseeds: u8,
    /// The number of keys at which `reseeds` is filled up again.
    next_doubling: usize,
    layout: Arc<Layout>,
}

impl StubTableWriter {
    pub fn new(layout: Arc<Layout>) -> StubTableWriter {
        StubTableWriter {
            current: None,
            outgrown: None,
            len: 0,
            tombstones: FxHashMap::default(),
            records: FxHashMap::default(),
            has_varied: false,
            reseeds: 0,
            next_doubling: 0,
            layout,
        }
    }

    /// The generation that a new stub should probe.
    pub fn generation(&self) -> Option<&Arc<StubTable>> {
        self.current.as_ref()
    }

    /// Whether a stub or an inline slot has the current generation. Each holds a reference to it.
    pub fn has_stubs(&self) -> bool {
        self.current.as_ref().is_some_and(|current| Arc::strong_count(current) > 1)
    }

    /// Adds a key that the table does not have. A key of two words is left out if no hash tells it
    /// from another; its calls then miss, and find the answer in the lookup table.
    pub fn insert(&mut self, key: Keys, action: Action, garbage: &mut TableGarbage) {
        self.len += 1;
        if self.len >= self.next_doubling {
            self.reseeds = RESEEDS;
            self.next_doubling = 2 * self.len;
        }
        if self.insert_in_place(key, action, garbage.reclaimed) {
            return;
        }
        let mut answers = self.answers();
        answers.push((key, action));
        if !self.start_generation(answers, garbage) {
            self.len -= 1;
            self.records.remove(&key);
        }
    }

    /// Adds the key to the current generation, if it suits that. Returns whether it did.
    fn insert_in_place(&mut self, key: Keys, action: Action, reclaimed: Tick) -> bool {
        let Some(table) = self.current.clone() else { return false };
        let probe = table.probe();
        let Some((home, bucket)) = self.free_bucket(&table, key, reclaimed) else { return false };
        if let Hash::Multiply { bits, .. } = probe.hash {
            // Tombstones lengthen probes as keys do.
            let tombstone = self.tombstones.get(&bucket);
            let taken = self.len + self.tombstones.len() - usize::from(tombstone.is_some());
            if 2 * taken > 1 << bits {
                return false;
            }
            let collides =
                bucket - home >= if self.len <= MOST_KEYS_APART { 1 } else { LONG_PROBE };
            let was_there_before = tombstone.is_some_and(|tombstone| tombstone.key == key);
            if collides && !was_there_before && self.reseeds > 0 {
                self.reseeds -= 1;
                return false;
            }
        }
        let value = self.value_of(probe.payload, key, action);
        let Some(words) = value.and_then(|value| probe.encode(key, value)) else { return false };
        table.fill(bucket, words);
        self.tombstones.remove(&bucket);
        true
    }

    /// The key's home in `table`, and the first bucket from there that it may have.
    fn free_bucket(&self, table: &StubTable, key: Keys, reclaimed: Tick) -> Option<(usize, usize)> {
        let probe = table.probe();
        // A key of two words is folded into one, which no other key in the table may share.
        let folded = probe.fold(key);
        if probe.pairing.is_some() && table.has_folded_key(folded) {
            return None;
        }
        let is_free = |&bucket: &usize| match self.tombstones.get(&bucket) {
            // A stub may have found the old key and have yet to load its value. So another key must
            // wait for a grace period.
            Some(old) => {
                old.key == key
                    || safeguard!("bucket-reused-at-once", old.removed <= reclaimed, mutant = true)
            }
            None => !table.has_answer(bucket),
        };
        let home = probe.home(folded)?;
        // The last bucket stays empty, to end every probe. The key zero looks like an empty bucket,
        // so it can be found only at home.
        let end = if probe.may_collide && folded != 0 { table.len() - 1 } else { home + 1 };
        Some((home, (home..end).find(is_free)?))
    }

    /// The answers of the current generation.
    fn answers(&self) -> Vec<(Keys, Action)> {
        let Some(table) = &self.current else { return Vec::new() };
        // SAFETY: each record that the current generation points to is in `records`.
        (0..table.len()).filter_map(|bucket| unsafe { table.answer_in(bucket) }).collect()
    }

    /// Starts a generation with `answers`. Returns false if there are none, or no hash suits their
    /// keys.
    fn start_generation(
        &mut self,
        answers: Vec<(Keys, Action)>,
        garbage: &mut TableGarbage,
    ) -> bool {
        let Some(payload) = self.choose_payload(&answers) else { return false };
        let with_value = |(key, action)| {
            (key, self.value_of(payload, key, action).expect("a payload that suits all"))
        };
        let entries = Vec::from_iter(answers.into_iter().map(with_value));

        let has_stubs = self.has_stubs();
        let fewest_homes = if has_stubs { FEWEST_HOMES_FOR_STUBS } else { FEWEST_HOMES };
        let homes_for_churn = (8 * self.tombstones.len()).min(CHURNING_HOMES);
        let room = Some(fewest_homes.max(homes_for_churn));
        let needs = Needs { room, ..Needs::fixed(&self.layout, payload) };
        let Some(new) = StubTable::new(&entries, needs) else { return false };
        self.tombstones = FxHashMap::default();

        // The newest generation that has a stub keeps its keys, since code memory may be too full
        // for another stub. Any other is emptied, so that no invalidation need know of it.
        let old = self.current.replace(Arc::new(new));
        let superfluous = if has_stubs { std::mem::replace(&mut self.outgrown, old) } else { old };
        if let Some(superfluous) = superfluous {
            superfluous.remove_all();
            garbage.retire_generation(superfluous);
        }
        true
    }

    /// What the buckets of a generation with these answers hold. `None` if there are no answers.
    fn choose_payload(&mut self, answers: &[(Keys, Action)]) -> Option<Payload> {
        let &(_, newest) = answers.last()?;
        let old = self.current.as_ref().map(|table| table.probe().payload);
        self.has_varied |= answers.iter().any(|&(_, action)| action != newest)
            || matches!(old, Some(Payload::Same(action)) if action != newest);
        if !self.has_varied && answers.len() >= FEWEST_IN_SET {
            return Some(Payload::Same(newest));
        }
        Some(Payload::of(answers.iter().map(|&(_, action)| action)))
    }

    /// The word that stands for `action` in a table with this payload. It may lead to a record,
    /// which is made if need be. `None` if the action does not suit.
    fn value_of(&mut self, payload: Payload, key: Keys, action: Action) -> Option<u64> {
        if !payload.needs_record(action) {
            return payload.value(action);
        }
        let record = self
            .records
            .entry(key)
            .or_insert_with(|| Arc::new(ActionRecord::new(action, &self.layout.handlers)));
        Some(payload.value_of_record(Arc::as_ptr(record) as u64))
    }

    /// Removes the key from both generations. Stubs see that only after the next barrier.
    pub fn remove(&mut self, key: Keys, garbage: &mut TableGarbage) {
        if let Some(outgrown) = &self.outgrown {
            safeguard!("key-left-in-outgrown-table", outgrown.remove(key));
        }
        let Some(bucket) = self.current.as_ref().and_then(|table| table.remove(key)) else {
            return;
        };
        self.len -= 1;
        if self.len == 0 {
            self.next_doubling = 0;
        }
        self.tombstones
            .insert(bucket, Tombstone { key, removed: garbage.engine.clock.note_edit() });
        if let Some(record) = self.records.remove(&key) {
            garbage.retire(record, 0);
        }
    }

    /// Notes that a stub now exists for `generation`. If that is the current one, the outgrown one
    /// is emptied: its stubs then miss, and their patch points are relinked to the new stub.
    pub fn note_stub_for(&mut self, generation: &Arc<StubTable>, garbage: &mut TableGarbage) {
        let is_current =
            self.current.as_ref().is_some_and(|current| Arc::ptr_eq(current, generation));
        if is_current && let Some(outgrown) = self.outgrown.take() {
            safeguard!("outgrown-table-not-emptied", outgrown.remove_all());
            garbage.retire_generation(outgrown);
        }
    }

    /// Whether most of the keys that the current generation was made for have gone.
    pub fn is_mostly_empty(&self) -> bool {
        self.tombstones.len() >= 4 * self.len + FEWEST_TOMBSTONES_TO_SHRINK
    }

    /// Starts a generation that fits the keys. Stubs keep the old one until they are relinked.
    pub fn shrink(&mut self, garbage: &mut TableGarbage) {
        if self.len == 0 {
            let empty = StubTableWriter::new(Arc::clone(&self.layout));
            *self = StubTableWriter { has_varied: self.has_varied, ..empty };
        } else {
            self.next_doubling = 0;
            self.start_generation(self.answers(), garbage);
            self.records.shrink_to_fit();
        }
    }

    pub fn has_outgrown(&self) -> bool {
        self.outgrown.is_some()
    }

    /// Frees the outgrown generation if its last stub has been freed.
    pub fn free_outgrown_if_unused(&mut self) {
        self.outgrown.take_if(|outgrown| Arc::strong_count(outgrown) == 1);
    }

    /// Empties both generations, so that every stub which has one misses. It is for a relocation,
    /// when no thread is in a stub, so the records need not wait for a grace period.
    pub fn abandon(self, garbage: &mut TableGarbage) {
        for table in [self.current, self.outgrown].into_iter().flatten() {
            table.remove_all();
            garbage.retire_generation(table);
        }
    }
}

#[cfg(test)]
mod tests;
