//! The memory of the tables that inline slots probe.
//!
//! Most such tables have 16 to 128 bytes. From the general heap, each would lie among other records
//! and often across two cache lines, which makes a large program up to a tenth slower. So they are
//! packed side by side, in *chunks* that each hold tables of one size.

use std::collections::{BTreeMap, BTreeSet};

use crate::os::{Host, Os};
use crate::sync::{AtomicU64, Ordering};

const WORDS_PER_LINE: usize = 8;
/// A chunk has about this many words, but no more cells than [`Chunk::free`] has bits. The model's
/// atomics are dear, so there a chunk has one cell.
const CHUNK_WORDS: usize = if Host::IS_MODEL { 1 } else { 1024 };

/// One cache line.
#[repr(align(64))]
struct Line([AtomicU64; WORDS_PER_LINE]);

/// A row of *cells*, each of which has room for one table.
struct Chunk {
    lines: Box<[Line]>,
    cell_words: usize,
    /// A bit for each cell, which is set if the cell is free.
    free: u64,
}

impl Chunk {
    fn new(cell_words: usize) -> Chunk {
        let words = cell_words * Chunk::cells(cell_words);
        let line = |_| Line(std::array::from_fn(|_| AtomicU64::new(0)));
        let lines = (0..words.div_ceil(WORDS_PER_LINE)).map(line).collect();
        Chunk { lines, cell_words, free: Chunk::all_cells(cell_words) }
    }

    fn cells(cell_words: usize) -> usize {
        (CHUNK_WORDS / cell_words).clamp(1, u64::BITS as usize)
    }

    /// The value of [`free`](Self::free) in an empty chunk.
    fn all_cells(cell_words: usize) -> u64 {
        u64::MAX >> (u64::BITS as usize - Chunk::cells(cell_words))
    }

    fn address(&self) -> u64 {
        self.lines.as_ptr() as u64
    }

    fn cell_bytes(&self) -> u64 {
        (self.cell_words * size_of::<AtomicU64>()) as u64
    }
}

/// Chunks, and which of them have room.
#[derive(Default)]
pub struct TablePool {
    by_address: BTreeMap<u64, Chunk>,
    /// The size of cell and the address of each chunk that has a free cell. The lowest is filled
    /// first, so that the others can empty.
    with_room: BTreeSet<(usize, u64)>,
}

impl TablePool {
    /// Copies `words` into a free cell, and returns its address.
    pub fn store(&mut self, words: &[u64]) -> u64 {
        let cell_words = words.len().next_power_of_two();
        let address = self.chunk_with_room(cell_words);
        let chunk = self.by_address.get_mut(&address).expect("a chunk that has room");
        let cell = chunk.free.trailing_zeros() as usize;
        chunk.free &= !(1 << cell);
        if chunk.free == 0 {
            self.with_room.remove(&(cell_words, address));
        }
        for (index, &word) in (cell * cell_words..).zip(words) {
            let Line(line) = &chunk.lines[index / WORDS_PER_LINE];
            line[index % WORDS_PER_LINE].store(word, Ordering::Relaxed);
        }
        address + cell as u64 * chunk.cell_bytes()
    }

    fn chunk_with_room(&mut self, cell_words: usize) -> u64 {
        let of_this_size = (cell_words, 0)..=(cell_words, u64::MAX);
        if let Some(&(_, address)) = self.with_room.range(of_this_size).next() {
            return address;
        }
        let chunk = Chunk::new(cell_words);
        let address = chunk.address();
        self.by_address.insert(address, chunk);
        self.with_room.insert((cell_words, address));
        address
    }

    /// Frees the cell at `table`, which no thread can be reading, and its chunk if that is then
    /// empty.
    pub fn free(&mut self, table: u64) {
        let (&address, chunk) =
            self.by_address.range_mut(..=table).next_back().expect("a table in the pool");
        chunk.free |= 1 << ((table - address) / chunk.cell_bytes());
        let cell_words = chunk.cell_words;
        if chunk.free == Chunk::all_cells(cell_words) {
            self.with_room.remove(&(cell_words, address));
            self.by_address.remove(&address);
        } else {
            self.with_room.insert((cell_words, address));
        }
    }
}

#[cfg(all(test, not(picache_loom)))]
mod tests {
    use super::*;

    #[test]
    fn tables_keep_their_words_stay_within_lines_and_leave_nothing_behind() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut pool = TablePool::default();
        let mut stored = Vec::new();
        for step in 0..4000 {
            if step < 2000 && random.u8(..3) > 0 {
                let len: u64 = [2, 3, 4, 8, 24, 400][random.usize(..6)];
                let words = Vec::from_iter((0..len).map(|_| random.u64(..)));
                let address = pool.store(&words);
                assert!(address.is_multiple_of(8 * len.next_power_of_two().min(8)));
                stored.push((address, words));
            } else if !stored.is_empty() {
                let (address, words) = stored.swap_remove(random.usize(..stored.len()));
                // SAFETY: the table has not been freed, and nothing else uses the pool.
                let found =
                    unsafe { std::slice::from_raw_parts(address as *const u64, words.len()) };
                assert_eq!(found, words);
                pool.free(address);
            }
        }
        assert!(stored.is_empty() && pool.by_address.is_empty() && pool.with_room.is_empty());
    }
}
