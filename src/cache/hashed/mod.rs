//! A hashed table that stubs and lookups read with no lock, and one writer edits (rule 7).
//!
//! Stubs bake in one *generation*: its address, its hash and what its exits have in common. An
//! answer that does not suit it starts another, and the old one is emptied once that has a stub.

use std::sync::Arc;

use memoffset::offset_of;
use rustc_hash::FxHashMap;

use super::host_memory::HostMemory;
use crate::published::Slots;
use crate::stubs::action::{Exit, ExitKind};
use crate::stubs::arrange::{MOST_KEYS_APART, Needs};
use crate::stubs::table::{Hash, Payload, RECORD_CODE, RECORD_KIND, RECORD_OPERAND, RECORD_TAG};
use crate::sync::{AtomicPtr, Garbage, Ordering, Retired, Tick};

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
/// So many keys with one exit are taken for a sign that the next will have it too.
const FEWEST_IN_SET: usize = 4;

/// An exit that does not fit a slot. It never changes.
#[repr(C, align(8))]
pub struct Record {
    code: u64,
    operand: u64,
    kind: ExitKind,
}

const _: () = assert!(
    offset_of!(Record, code) == RECORD_CODE as usize
        && offset_of!(Record, operand) == RECORD_OPERAND as usize
        && offset_of!(Record, kind) == RECORD_KIND as usize
);

impl Record {
    #[inline]
    pub fn exit(&self) -> Exit {
        Exit::from_parts(self.kind, self.code, self.operand)
    }
}

/// What a family's tables have unlinked.
pub struct Unlinked {
    parts: Retired<Arc<dyn Send + Sync>>,
    /// The latest epoch whose grace period is over.
    reclaimed: Tick,
    garbage: Arc<Garbage>,
}

impl Unlinked {
    pub fn new(garbage: Arc<Garbage>) -> Unlinked {
        Unlinked { parts: Retired::default(), reclaimed: Tick::default(), garbage }
    }

    fn retire<T: Send + Sync + 'static>(&mut self, part: Arc<T>, more_bytes: usize) {
        self.parts.push(part, size_of::<T>() + more_bytes, &self.garbage);
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.reclaimed = self.reclaimed.max(epoch);
        self.parts.reclaim(epoch, &self.garbage);
    }
}

pub struct Table {
    /// Leads lookups to `current`, and is null until there is one.
    cell: Arc<AtomicPtr<Slots>>,
    current: Option<Arc<Slots>>,
    /// The newest generation that stubs have, unless that is `current`. It loses keys and gains none.
    outgrown: Option<Arc<Slots>>,
    len: usize,
    /// By slot: the key that was removed from it, and when.
    tombstones: FxHashMap<usize, (u64, Tick)>,
    /// By key.
    records: FxHashMap<u64, Arc<Record>>,
    has_narrow_keys: bool,
    /// Its exits have differed, so it is never again a set test.
    has_varied: bool,
    reseeds: u8,
    /// The number of keys at which it gets more reseeds.
    next_doubling: usize,
}

impl Table {
    /// With `has_narrow_keys`, no stub probes it for a key of more than 32 bits.
    pub fn new(has_narrow_keys: bool) -> Table {
        let (current, len, tombstones, records, has_varied, reseeds, next_doubling) =
            Default::default();
        let cell = AtomicPtr::new(std::ptr::null_mut()).into();
        Table {
            cell,
            current,
            outgrown: None,
            len,
            tombstones,
            records,
            has_narrow_keys,
            has_varied,
            reseeds,
            next_doubling,
        }
    }

    /// The address of the cell, which lasts as long as the table.
    pub fn address(&self) -> u64 {
        Arc::as_ptr(&self.cell) as u64
    }

    pub fn generation(&self) -> Option<&Arc<Slots>> {
        self.current.as_ref()
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds `key`, which is absent.
    pub fn insert(&mut self, key: u64, exit: Exit, unlinked: &mut Unlinked) {
        self.len += 1;
        if self.len >= self.next_doubling {
            (self.reseeds, self.next_doubling) = (RESEEDS, 2 * self.len);
        }
        if self.insert_in_place(key, exit, unlinked.reclaimed).is_none() {
            self.supersede(key, exit, unlinked);
        }
    }

    fn insert_in_place(&mut self, key: u64, exit: Exit, reclaimed: Tick) -> Option<()> {
        let slots = self.current.as_ref()?;
        let (probe, home) = (slots.probe(), slots.probe().home(key)?);
        let is_free = |&slot: &usize| match self.tombstones.get(&slot) {
            // A reader may have found the old key, and have yet to load its value.
            Some(&(old_key, removed)) => old_key == key || removed <= reclaimed,
            None => !slots.has_answer(slot),
        };
        // The last slot ends every probe, and the key zero cannot be anywhere but at home.
        let limit = if probe.may_collide && key != 0 { slots.len() - 1 } else { home + 1 };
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
        let value = value_of(probe.payload, key, exit, &mut self.records)?;
        slots.fill(slot, probe.encode(key, value)?);
        self.tombstones.remove(&slot);
        Some(())
    }

    /// Starts a generation that has `key` too.
    fn supersede(&mut self, key: u64, exit: Exit, unlinked: &mut Unlinked) {
        let old = self.current.take();
        let in_old =
            old.iter().flat_map(|old| (0..old.len()).filter_map(|slot| answer_in(old, slot)));
        let mut answers: Vec<_> = in_old.collect();
        answers.push((key, exit));

        let was = old.as_ref().map(|old| old.probe().payload);
        self.has_varied |= answers.iter().any(|&(_, other)| other != exit)
            || matches!(was, Some(Payload::Same(same)) if same != exit);
        let payload = match was {
            // Its records may be in use.
            Some(Payload::Mixed) => Payload::Mixed,
            _ if !self.has_varied && answers.len() >= FEWEST_IN_SET => Payload::Same(exit),
            _ => Payload::of(answers.iter().map(|&(_, exit)| exit)),
        };
        let with_value = |(key, exit)| {
            (
                key,
                value_of(payload, key, exit, &mut self.records).expect("a payload that suits all"),
            )
        };
        let entries: Vec<_> = answers.into_iter().map(with_value).collect();
        let churned = (8 * std::mem::take(&mut self.tombstones).len()).min(CHURNING_HOMES);
        let has_stubs = old.as_ref().is_some_and(|old| Arc::strong_count(old) > 1);
        let homes = if has_stubs { FEWEST_HOMES_FOR_STUBS } else { FEWEST_HOMES };
        let room = Some(homes.max(churned));
        let new =
            Slots::new(&entries, Needs { payload, has_narrow_keys: self.has_narrow_keys, room });
        let new = self.current.insert(Arc::new(new));
        self.cell.store(Arc::as_ptr(new).cast_mut(), Ordering::Release);

        if let Some(old) = old {
            let spare =
                if has_stubs { self.outgrown.replace(old.clone()) } else { Some(old.clone()) };
            spare.inspect(|it| it.bury_all());
            let bytes = old.heap_bytes();
            unlinked.retire(old, bytes);
        }
    }

    /// Words that lead to an older generation can now be relinked, so are made to miss.
    pub fn note_stub_for(&mut self, generation: &Arc<Slots>) {
        let is_current = self.current.as_ref() == Some(generation);
        self.outgrown.take_if(|_| is_current).inspect(|it| it.bury_all());
    }

    /// Removing is an edit, which a barrier orders.
    pub fn remove(&mut self, key: u64, unlinked: &mut Unlinked) {
        let bury = |slots: &Arc<Slots>| {
            // SAFETY: only our own slots are read.
            let (slot, _) = slots.probe().locate(key, &unsafe { HostMemory::new() })?;
            slots.bury(slot);
            Some(slot)
        };
        self.outgrown.as_ref().and_then(bury);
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

    /// It is empty, and neither a site nor the directory leads to it.
    pub fn close(self, unlinked: &mut Unlinked) {
        unlinked.retire(self.cell, 0);
        if let Some(slots) = self.current {
            let bytes = slots.heap_bytes();
            unlinked.retire(slots, bytes);
        }
    }
}

/// For the writer, who owns the slots and their records.
fn answer_in(slots: &Slots, slot: usize) -> Option<(u64, Exit)> {
    let (probe, word) = (slots.probe(), slots.first_word(slot));
    // SAFETY: a slot with an answer has a live record, if it needs one.
    slots
        .has_answer(slot)
        .then(|| (probe.key(word), probe.exit(slot, word, &unsafe { HostMemory::new() })))
}

fn value_of(
    payload: Payload,
    key: u64,
    exit: Exit,
    records: &mut FxHashMap<u64, Arc<Record>>,
) -> Option<u64> {
    let in_record = || {
        let (kind, code, operand) = exit.to_parts();
        let record = records.entry(key).or_insert_with(|| Arc::new(Record { code, operand, kind }));
        Arc::as_ptr(record) as u64 >> 1 | RECORD_TAG
    };
    payload.value(exit).or_else(|| (payload == Payload::Mixed).then(in_record))
}

#[cfg(test)]
mod tests;
