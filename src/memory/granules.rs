//! A byte for each *granule*, or 16 bytes, of an arena, which says what generated code is there.
//! Reading one takes no lock, so a signal handler can.
//!
//! | the granule | bits 0 and 1 | bit 2 | bits 3 to 7 |
//! |---|---|---|---|
//! | is free, is the VM's, or is the first of a prefix's two | zero | zero | zero |
//! | starts with bytes of a routine | zero | zero | how many, from 1 to 16 |
//! | is the last of a [prefix](super::prefixes) | the prefix's state | set if the prefix has two granules | its guard's length, less one |
//!
//! # Rule `granule-bytes`
//!
//! **Only the owner of a granule writes its byte**, so a miss marks its stub with plain stores. The
//! owner writes the byte before the routine can be reached, and clears it when the routine is freed
//! (rule `grace-period`).
//!
//! The bytes are in pages that the engine maps itself, and those stay mapped. So a reader needs no
//! grace period.
//!
//! The holder of the code heap's lock may give free pages of code back to the system, and also
//! pages of their bytes, which are all zero. A page of code that was given back reads as zeros. So
//! it is filled with traps before any of it is handed out, no shard's run includes it, and `fork`
//! does not touch it.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use super::GRANULE;
use crate::address::ExecAddr;
use crate::error::Error;
use crate::os::{Data, DataMapping};

/// Bits 0 and 1 of a granule's byte.
pub const PREFIX_STATE: u8 = 0b011;
/// Bit 2 of a granule's byte.
pub const LONG_PREFIX: u8 = 0b100;
/// Where the count in bits 3 to 7 starts.
pub const COUNT_SHIFT: u32 = 3;

/// How many granule bytes are mapped at a time. They describe 1 MiB of the arena.
const CHUNK: usize = 64 << 10;

/// The granule bytes of one arena.
pub struct Granules {
    /// The start of the arena.
    start: ExecAddr,
    /// The bytes, in chunks that are each mapped when first needed. A signal handler may be reading
    /// a chunk at any time, so none is unmapped before the arena is. Only its pages are given back.
    chunks: Box<[OnceLock<Data>]>,
}

impl Granules {
    pub fn new(arena: Range<ExecAddr>) -> Granules {
        let count = (arena.end - arena.start).div_ceil(GRANULE * CHUNK as u64);
        Granules { start: arena.start, chunks: (0..count).map(|_| OnceLock::new()).collect() }
    }

    /// The number of the granule that has `at`. For an address below the arena it is too large to
    /// be any.
    #[inline]
    fn index(&self, at: ExecAddr) -> usize {
        (at.get().wrapping_sub(self.start.get()) / GRANULE) as usize
    }

    /// The byte of the granule that has `at`. Returns `None` if no mapped chunk has it, which is
    /// never so for a page that has been resident.
    #[inline]
    pub fn byte(&self, at: ExecAddr) -> Option<&AtomicU8> {
        let index = self.index(at);
        let chunk = self.chunks.get(index / CHUNK)?.get()?;
        chunk.bytes().get(index % CHUNK)
    }

    /// Maps the bytes for `pages`, which are about to be used. Only the holder of the code heap's
    /// lock calls this.
    pub fn map_bytes_for(&self, pages: Range<ExecAddr>) -> Result<(), Error> {
        let numbers = self.index(pages.start) / CHUNK..=self.index(pages.end - 1) / CHUNK;
        for chunk in &self.chunks[numbers] {
            if chunk.get().is_none() {
                let zeros = Data::zeroed(CHUNK)?;
                chunk.get_or_init(|| zeros);
            }
        }
        Ok(())
    }

    /// Lets the system have the memory of the bytes for `pages`. They still read as zeros.
    ///
    /// # Safety
    /// The pages are free, and stay so during the call.
    pub unsafe fn release_bytes_for(&self, pages: Range<ExecAddr>) {
        let indices = self.index(pages.start)..self.index(pages.end);
        for number in indices.start / CHUNK..indices.end.div_ceil(CHUNK) {
            let Some(chunk) = self.chunks[number].get() else { continue };
            let base = number * CHUNK;
            let in_chunk = indices.start.saturating_sub(base)..CHUNK.min(indices.end - base);
            // SAFETY: a free granule's byte is zero, and has no owner to change it.
            unsafe { chunk.release(in_chunk) };
        }
    }

    /// Records that `code`, which starts a granule, is a routine.
    #[inline]
    pub fn mark(&self, code: Range<ExecAddr>) {
        let mut at = code.start;
        while at < code.end {
            let bytes_of_routine = GRANULE.min(code.end - at) as u8;
            self.set(at, bytes_of_routine << COUNT_SHIFT);
            at = at + GRANULE;
        }
    }

    /// Records that `block` no longer has a routine.
    pub fn unmark(&self, block: Range<ExecAddr>) {
        let mut at = block.start;
        while at < block.end {
            self.set(at, 0);
            at = at + GRANULE;
        }
    }

    #[inline]
    fn set(&self, at: ExecAddr, bits: u8) {
        self.byte(at).expect("a resident page").store(bits, Ordering::Relaxed);
    }

    /// Whether `at` is in a routine that has been [marked](Self::mark).
    pub fn is_in_routine(&self, at: ExecAddr) -> bool {
        let Some(byte) = self.byte(at) else { return false };
        let bits = byte.load(Ordering::Relaxed);
        bits & PREFIX_STATE == 0 && at.get() % GRANULE < u64::from(bits >> COUNT_SHIFT)
    }
}
