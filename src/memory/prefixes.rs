//! The bytes in front of each of the VM's blocks, where a guard can fall through into it. HotSpot
//! calls such a guard an unverified entry.
//!
//! ```text
//! absent ──allocate──▶ empty ──a miss claims it──▶ guarded ──the block is freed──▶ orphaned
//!    ◀──the block is freed──┘  ◀──the guard is freed──┘        absent ◀──the guard is freed──┘
//! ```

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use super::free_list::GRANULE;
use crate::os::{Host, Os};
use crate::types::address::ExecAddr;

const CHUNK: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefix {
    Absent,
    Empty,
    Guarded,
    Orphaned,
}

/// One arena's: a byte for each granule at which a callee may start, with the prefix's state in its
/// low two bits and its length above them. Only claiming is done without the linker's lock.
pub struct Prefixes {
    start: ExecAddr,
    chunks: Box<[OnceLock<Box<[AtomicU8; CHUNK]>>]>,
}

impl Prefixes {
    const STATE: u8 = 3;

    pub fn new(Range { start, end }: Range<ExecAddr>) -> Prefixes {
        let count = (end - start).div_ceil(GRANULE * CHUNK as u64);
        Prefixes { start, chunks: (0..count).map(|_| OnceLock::new()).collect() }
    }

    #[inline]
    fn byte(&self, callee: ExecAddr) -> Option<&AtomicU8> {
        let (granule, is_aligned) =
            (((callee - self.start) / GRANULE) as usize, callee.get().is_multiple_of(GRANULE));
        Some(&self.chunks[granule / CHUNK].get().filter(|_| is_aligned)?[granule % CHUNK])
    }

    /// Makes an empty one of `len` bytes, a multiple of the granule.
    pub fn add(&self, callee: ExecAddr, len: u8) {
        let granule = ((callee - self.start) / GRANULE) as usize;
        let chunk = self.chunks[granule / CHUNK]
            .get_or_init(|| Box::new([const { AtomicU8::new(0) }; CHUNK]));
        chunk[granule % CHUNK].store(len | Prefix::Empty as u8, Ordering::Release);
    }

    /// Its length, if it is in that state.
    #[inline]
    pub fn len_if(&self, callee: ExecAddr, state: Prefix) -> Option<u8> {
        let byte = self.byte(callee)?.load(Ordering::Relaxed);
        (byte & Self::STATE == state as u8).then_some(byte & !Self::STATE)
    }

    /// If it has `len` bytes and was in the state `from`, they have a new owner.
    #[inline]
    pub fn change(&self, callee: ExecAddr, len: u8, from: Prefix, to: Prefix) -> bool {
        // Loom could not afford so many atomics of its own.
        Host::step();
        let (from, to) = (len | from as u8, len | to as u8);
        let swap =
            |byte: &AtomicU8| byte.compare_exchange(from, to, Ordering::AcqRel, Ordering::Relaxed);
        self.byte(callee).is_some_and(|byte| swap(byte).is_ok())
    }

    /// The length of one that is not absent.
    pub fn len(&self, callee: ExecAddr) -> u8 {
        self.byte(callee).map_or(0, |byte| byte.load(Ordering::Relaxed) & !Self::STATE)
    }
}
