//! A byte for each granule of an arena, which says with no lock what generated code is there.
//!
//! | bits 0 and 1 | bit 2 | bits 3 to 7 | the granule |
//! |---|---|---|---|
//! | zero | zero | zero | is free, the VM's, or the first of a prefix's two |
//! | zero | zero | 1 to 16 | starts with that many bytes of a routine |
//! | a [prefix](super::prefixes)'s state | it has two granules | its guard's length, less one | ends a prefix |
//!
//! A byte is written only by the owner of its granule, so a miss marks its stub with plain stores.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use super::GRANULE;
use crate::address::ExecAddr;
use crate::error::Error;
use crate::os::{Data, DataMapping};

/// The bytes are mapped this many at a time, which describe 1 MiB of the arena.
const CHUNK: usize = 64 << 10;
pub const STATE: u8 = 3;
pub const COUNT_SHIFT: u32 = 3;

pub struct Granules {
    start: ExecAddr,
    /// A signal handler may be reading a chunk at any time, so none is unmapped before the arena is.
    /// Only its pages are given back.
    chunks: Box<[OnceLock<Data>]>,
}

impl Granules {
    pub fn new(Range { start, end }: Range<ExecAddr>) -> Granules {
        let count = (end - start).div_ceil(GRANULE * CHUNK as u64);
        Granules { start, chunks: (0..count).map(|_| OnceLock::new()).collect() }
    }

    #[inline]
    fn index(&self, at: ExecAddr) -> usize {
        (at.get().wrapping_sub(self.start.get()) / GRANULE) as usize
    }

    /// `None` outside the arena, and far from any page that it has had.
    #[inline]
    pub fn byte(&self, at: ExecAddr) -> Option<&AtomicU8> {
        let index = self.index(at);
        self.chunks.get(index / CHUNK)?.get()?.bytes().get(index % CHUNK)
    }

    /// Maps the bytes for pages that are about to be used. Only the holder of the linker's lock does so.
    pub fn cover(&self, pages: Range<ExecAddr>) -> Result<(), Error> {
        let numbers = self.index(pages.start) / CHUNK..=self.index(pages.end - 1) / CHUNK;
        for chunk in &self.chunks[numbers] {
            if chunk.get().is_none() {
                let zeros = Data::zeroed(CHUNK)?;
                chunk.get_or_init(|| zeros);
            }
        }
        Ok(())
    }

    /// Lets the system have the memory that describes `pages`.
    ///
    /// # Safety
    /// They are free, and stay so meanwhile.
    pub unsafe fn release(&self, pages: Range<ExecAddr>) {
        let (first, end) = (self.index(pages.start), self.index(pages.end));
        for number in first / CHUNK..end.div_ceil(CHUNK) {
            let Some(chunk) = self.chunks[number].get() else { continue };
            let base = number * CHUNK;
            // SAFETY: a free granule's byte is zero, and has no owner to change it.
            unsafe { chunk.release(first.saturating_sub(base)..CHUNK.min(end - base)) };
        }
    }

    /// Notes a routine that starts a granule.
    #[inline]
    pub fn mark(&self, code: Range<ExecAddr>) {
        self.fill(code, |left| (left.min(GRANULE) as u8) << COUNT_SHIFT);
    }

    pub fn unmark(&self, code: Range<ExecAddr>) {
        self.fill(code, |_| 0);
    }

    #[inline]
    fn fill(&self, Range { start: mut at, end }: Range<ExecAddr>, value: impl Fn(u64) -> u8) {
        while at < end {
            self.byte(at).expect("a page in use").store(value(end - at), Ordering::Relaxed);
            at = at + GRANULE;
        }
    }

    pub fn is_generated(&self, at: ExecAddr) -> bool {
        let byte = self.byte(at).map_or(0, |byte| byte.load(Ordering::Relaxed));
        let in_routine = byte & STATE == 0 && at.get() % GRANULE < u64::from(byte >> COUNT_SHIFT);
        in_routine || self.is_in_guard(at)
    }
}
