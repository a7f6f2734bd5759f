//! Collision-free tables, which machine code probes with one compare.

use picache_testkit::block::Block;
use rustc_hash::FxHashMap;

use super::hash_table::Hash;
use super::isa::LINE;
use super::world::World;

/// What a slot holds after its 32-bit class word, which is zero if the slot is empty.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Slots {
    /// Nothing.
    Keys,
    /// A field's offset, in 32 bits.
    Offsets,
    /// The callee's distance from the start of all the tables, in 32 bits.
    Distances,
    /// Padding, and the callee's address.
    Addresses,
}

impl Slots {
    pub fn bytes(self) -> u32 {
        match self {
            Slots::Keys => 4,
            Slots::Offsets | Slots::Distances => 8,
            Slots::Addresses => 16,
        }
    }
}

#[derive(Clone, Copy)]
pub struct PerfectTable {
    pub slots: Slots,
    pub hash: Hash,
    /// From the start of all the tables.
    pub offset: u32,
}

/// A class word, and a callee's address or a field's offset.
pub type Entry = (u32, u64);

/// Lays tables out one after another, sharing those that are equal.
#[derive(Default)]
pub struct PerfectTables {
    hashes: FxHashMap<Vec<u32>, Hash>,
    tables: FxHashMap<(Slots, Vec<Entry>), PerfectTable>,
    len: usize,
}

impl PerfectTables {
    /// Leaves the first `len` bytes to the caller.
    pub fn after(len: usize) -> PerfectTables {
        PerfectTables { len, ..PerfectTables::default() }
    }

    pub fn add(&mut self, slots: Slots, mut entries: Vec<Entry>) -> PerfectTable {
        entries.sort_unstable();
        *self.tables.entry((slots, entries)).or_insert_with_key(|(_, entries)| {
            let keys = entries.iter().map(|&(key, _)| key).collect();
            let hash = *self.hashes.entry(keys).or_insert_with_key(|keys| Hash::perfect(keys));
            let size = (slots.bytes() as usize) << hash.bits;
            let offset = self.len.next_multiple_of(size.min(LINE));
            self.len = offset + size;
            PerfectTable { slots, hash, offset: offset as u32 }
        })
    }

    /// A block that holds `head` and the tables.
    pub fn place(&self, world: &World, head: &[u8]) -> Block {
        let mut bytes = head.to_vec();
        bytes.resize(self.len.max(1), 0);
        let block = world.peer_data(bytes.len());
        for ((slots, entries), table) in &self.tables {
            for &(key, value) in entries {
                let at = table.offset as usize + table.hash.home(key) * slots.bytes() as usize;
                let slot = &mut bytes[at..at + slots.bytes() as usize];
                slot[..4].copy_from_slice(&key.to_ne_bytes());
                let narrow =
                    |value: u64| i32::try_from(value as i64).expect("32 bits").to_ne_bytes();
                match slots {
                    Slots::Keys => {}
                    Slots::Offsets => slot[4..].copy_from_slice(&narrow(value)),
                    Slots::Distances => {
                        slot[4..].copy_from_slice(&narrow(value.wrapping_sub(block.start())));
                    }
                    Slots::Addresses => slot[8..].copy_from_slice(&value.to_ne_bytes()),
                }
            }
        }
        block.holding(&bytes)
    }
}
