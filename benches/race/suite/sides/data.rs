//! The ways and tables that one side reads, packed in one block near the base.

use std::collections::{BTreeMap, BTreeSet};

use picache::Code;
use rustc_hash::FxHashMap;

use super::hash::Hash;
use crate::suite::isa::LINE;
use crate::suite::vm::world::{Target, World};
use crate::suite::workload::Site;

const WORD_BYTES: usize = size_of::<u64>();

/// The form of an entry, which is a way or a bucket. Each starts with a 32-bit class word.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Width {
    /// 8 bytes. The upper half is a field's offset, or a callee's distance from the base.
    Narrow,
    /// 16 bytes, for calls only. The second word is the callee's address.
    Wide,
}

impl Width {
    pub fn bytes(self) -> usize {
        match self {
            Width::Narrow => 8,
            Width::Wide => 16,
        }
    }

    /// The words of the entry that gives `target` to `class`.
    pub fn entry(self, world: &World, class: usize, target: Target) -> Vec<u64> {
        let class_word = u64::from(world.heap.class_word(class));
        let narrow = |operand: u32| vec![u64::from(operand) << 32 | class_word];
        match (self, target) {
            (Width::Wide, Target::Call(callee)) => vec![class_word, callee],
            (Width::Narrow, Target::Call(callee)) => narrow(world.distance(callee) as u32),
            (Width::Narrow, Target::Load(offset) | Target::Store(offset)) => narrow(offset),
            (Width::Wide, _) => unreachable!("a field needs no wide entry"),
        }
    }
}

/// A collision-free table.
#[derive(Clone, Copy)]
pub struct Table {
    pub hash: Hash,
    /// The offset of the first bucket in the data.
    pub offset: usize,
}

/// The address of some data, in the two forms that instructions take.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    pub from_base: i32,
}

/// Data that has no address yet.
#[derive(Default)]
pub struct Draft {
    words: Vec<u64>,
    /// The tables so far, by their keys and entries.
    tables: FxHashMap<Vec<(u32, Vec<u64>)>, Table>,
}

impl Draft {
    /// Adds a power of two of words, aligned to touch the fewest cache lines. Returns their offset.
    pub fn add(&mut self, words: &[u64]) -> usize {
        let start = self.words.len().next_multiple_of(words.len().min(LINE / WORD_BYTES));
        self.words.resize(start, 0);
        self.words.extend(words);
        start * WORD_BYTES
    }

    /// Adds a table of `entries`, each given with the key that it is hashed by. Empty buckets hold
    /// `empty`. Equal tables are shared.
    pub fn add_table(&mut self, mut entries: Vec<(u32, Vec<u64>)>, empty: u64) -> Table {
        entries.sort_unstable();
        if let Some(&table) = self.tables.get(&entries) {
            return table;
        }
        let keys: Vec<_> = entries.iter().map(|&(key, _)| key).collect();
        let hash = Hash::perfect(&keys);
        let entry_words = entries[0].1.len();
        let mut words = vec![empty; entry_words << hash.bits];
        for (key, entry) in &entries {
            words[hash.bucket(*key) * entry_words..][..entry_words].copy_from_slice(entry);
        }
        let table = Table { hash, offset: self.add(&words) };
        self.tables.insert(entries, table);
        table
    }

    /// Adds a table for each selector that `sites` have, with every class that they see. Returns
    /// the tables by selector. `entry` is given a selector and a class.
    pub fn add_selector_tables<'a>(
        &mut self,
        world: &World,
        sites: impl Iterator<Item = &'a Site>,
        entry: impl Fn(usize, usize) -> Vec<u64>,
    ) -> FxHashMap<usize, Table> {
        let mut classes = BTreeMap::<_, BTreeSet<_>>::new();
        for site in sites {
            classes.entry(site.selector).or_default().extend(site.classes.iter().copied());
        }
        let mut tables = FxHashMap::default();
        for (selector, classes) in classes {
            let keyed_entry = |class| (world.heap.class_word(class), entry(selector, class));
            tables.insert(
                selector,
                self.add_table(classes.into_iter().map(keyed_entry).collect(), 0),
            );
        }
        tables
    }

    /// Adds a header, which describes `table` to code that has no constants for it: a 32-bit
    /// multiplier, a 32-bit shift, and the 64-bit distance from the header to the table. Returns
    /// the header's offset.
    pub fn add_header(&mut self, table: Table) -> usize {
        let hash = u64::from(table.hash.shift()) << 32 | u64::from(table.hash.multiplier);
        let header = self.add(&[hash, 0]);
        self.words[header / WORD_BYTES + 1] = table.offset.wrapping_sub(header) as u64;
        header
    }

    pub fn finish(self, world: &World) -> Data {
        let bytes: Vec<_> = self.words.into_iter().flat_map(u64::to_ne_bytes).collect();
        let mut block = world.engine.allocate(LINE + bytes.len()).expect("code memory");
        let start = block.start().addr().next_multiple_of(LINE);
        block.write(start - block.start().addr(), &bytes).expect("enough capacity");
        Data {
            block,
            start: Place { address: start as u64, from_base: world.distance(start as u64) },
        }
    }
}

pub struct Data {
    pub block: Code,
    start: Place,
}

impl Data {
    /// The place of an offset that the draft gave.
    pub fn place(&self, offset: usize) -> Place {
        let Place { address, from_base } = self.start;
        Place { address: address + offset as u64, from_base: from_base + offset as i32 }
    }
}
