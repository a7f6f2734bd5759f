//! A family's hashed tables.
//!
//! Each selector has its own, so that a probe compares one word and a multiplier can be chosen to
//! suit one set of keys. A directory, of the same kind, leads from a selector to its table.

use rustc_hash::FxHashMap;

use crate::cache::hashed::{Table, Unlinked};
use crate::cache::index::Holder;
use crate::runtime::reclaim::{Garbage, Item};
use crate::runtime::state::{FamilyId, State};
use crate::stubs::action::Exit;
use crate::stubs::eval::Memory;
use crate::types::slab::Slab;

/// What the writer knows of a record.
pub struct Entry {
    pub selector: u64,
    pub key: u64,
    pub exit: Exit,
    pub tokens: Box<[u64]>,
}

struct OfSelector {
    table: Table,
    /// The shapes in use that probe it.
    users: usize,
}

pub struct Tables {
    directory: Table,
    by_selector: FxHashMap<u64, OfSelector>,
    pub entries: Slab<Entry>,
}

/// Finds an answer with no lock, given [`Tables::directory`].
#[inline]
pub fn lookup(directory: u64, selector: u64, key: u64, memory: &impl Memory) -> Option<Exit> {
    match memory.probe(directory, selector)? {
        Exit::Constant { value: table } => memory.probe(table, key),
        _ => None,
    }
}

fn retire(unlinked: Option<Unlinked>, garbage: &mut Garbage) {
    if let Some(unlinked) = unlinked {
        let bytes = unlinked.bytes();
        garbage.retire(Item::Memory(Box::new(unlinked)), bytes);
    }
}

impl Tables {
    pub fn new() -> Tables {
        let (by_selector, entries) = Default::default();
        Tables { directory: Table::new(), by_selector, entries }
    }

    pub fn directory(&self) -> u64 {
        self.directory.address()
    }

    pub fn get(&self, selector: u64, key: u64) -> Option<&Entry> {
        Some(&self.entries[self.by_selector.get(&selector)?.table.get(key)?.tag])
    }

    pub fn all_entries(&self) -> impl Iterator<Item = u32> {
        self.by_selector.values().flat_map(|open| open.table.tags())
    }

    pub fn entries_of(&self, selector: u64) -> impl Iterator<Item = u32> {
        self.by_selector.get(&selector).into_iter().flat_map(|open| open.table.tags())
    }

    /// The address of the selector's table, for a shape that is about to be put in use.
    pub fn address(&mut self, selector: u64, garbage: &mut Garbage) -> u64 {
        self.open(selector, garbage).table.address()
    }

    pub fn set_used(&mut self, selector: u64, used: bool, garbage: &mut Garbage) {
        let users = &mut self.open(selector, garbage).users;
        *users = if used { *users + 1 } else { *users - 1 };
        self.close_if_idle(selector, garbage);
    }

    fn open(&mut self, selector: u64, garbage: &mut Garbage) -> &mut OfSelector {
        self.by_selector.entry(selector).or_insert_with(|| {
            let table = Table::new();
            let address = Exit::Constant { value: table.address() };
            retire(self.directory.insert(selector, address, 0), garbage);
            OfSelector { table, users: 0 }
        })
    }

    fn close_if_idle(&mut self, selector: u64, garbage: &mut Garbage) {
        if let std::collections::hash_map::Entry::Occupied(open) = self.by_selector.entry(selector)
            && open.get().users == 0
            && open.get().table.is_empty()
        {
            retire(self.directory.remove(selector), garbage);
            let table = open.remove().table;
            let bytes = table.bytes();
            garbage.retire(Item::Memory(Box::new(table)), bytes);
        }
    }
}

impl State {
    /// Adds an answer to the hashed table, unless it has one for the pair.
    pub fn add_entry(&mut self, family: FamilyId, entry: Entry) {
        let family = &mut self.families[usize::from(family)];
        let Entry { selector, key, exit, .. } = entry;
        if family.tables.get(selector, key).is_some() {
            return;
        }
        let id = family.tables.entries.insert(entry);
        let tokens = family.tables.entries[id].tokens.iter().copied();
        family.index.set(true, Holder::Entry(id), selector, [(key, exit)].into_iter(), tokens);
        let table = &mut family.tables.open(selector, &mut self.garbage).table;
        retire(table.insert(key, exit, id), &mut self.garbage);
    }

    pub fn remove_entry(&mut self, family: FamilyId, id: u32) -> Entry {
        let family = &mut self.families[usize::from(family)];
        let entry = family.tables.entries.remove(id);
        let Entry { selector, key, exit, .. } = entry;
        let tokens = entry.tokens.iter().copied();
        family.index.set(false, Holder::Entry(id), selector, [(key, exit)].into_iter(), tokens);
        let table = &mut family.tables.open(selector, &mut self.garbage).table;
        retire(table.remove(key), &mut self.garbage);
        family.tables.close_if_idle(selector, &mut self.garbage);
        // Stubs read the slot with plain loads, which only a barrier orders.
        self.space.edits += 1;
        entry
    }
}
