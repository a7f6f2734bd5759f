//! From an address in an inline slot to its site, for a signal handler.
//!
//! A reader may be stopped anywhere for any time, so nothing here is freed or moved. A node that
//! falls vacant is used again in its own chain. The holder of the linker's lock is the one writer.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::arch::host::site::{self, BRANCH_BYTES};
use crate::os::{Host, Os};
use crate::types::address::ExecAddr;
use crate::types::error::Error;
use crate::types::id::SiteId;
use crate::types::interner::Digest;

/// With its gate. A slot so starts in the stretch of any address in it, or in the one before.
pub const MAX_SLOT_BYTES: u64 = 256;
const CHAINS: usize = if Host::IS_MODEL { 1 } else { 4096 };

pub fn check_slot_len(len: u64) -> Result<(), Error> {
    Error::check_range("the length of an inline slot", len, BRANCH_BYTES as u64..=MAX_SLOT_BYTES)?;
    let why = "it ends inside an instruction";
    site::is_aligned(len).then_some(()).ok_or(Error::InvalidGate { why })
}

#[derive(Clone, Copy)]
pub struct SlotRecord {
    pub site: SiteId,
    pub user_word: u64,
    pub fallback: ExecAddr,
}

#[derive(Default)]
struct Node {
    /// The start, then in 8 bits the length less one. Zero while vacant. The other words do not
    /// change while a thread can be in the slot.
    extent: AtomicU64,
    words: [AtomicU64; 3],
    serial: AtomicU64,
    next: OnceLock<Box<Node>>,
}

impl Node {
    fn range(&self) -> Range<u64> {
        let extent = self.extent.load(Ordering::Acquire);
        let start = extent / MAX_SLOT_BYTES;
        start..start + extent % MAX_SLOT_BYTES + u64::from(extent != 0)
    }
}

/// One at a time, since a chain may be too long to recurse through.
impl Drop for Node {
    fn drop(&mut self) {
        let mut next = self.next.take();
        while let Some(mut node) = next {
            next = node.next.take();
        }
    }
}

#[derive(Default)]
pub struct SlotMap(OnceLock<Box<[OnceLock<Box<Node>>]>>);

fn chain_of(address: u64) -> usize {
    Digest::default().with(address / MAX_SLOT_BYTES).bucket(CHAINS)
}

impl SlotMap {
    fn nodes(&self, address: u64) -> impl Iterator<Item = &Node> {
        let first = self.0.get().and_then(|chains| chains[chain_of(address)].get());
        std::iter::successors(first, |node| node.next.get()).map(|node| &**node)
    }

    /// `range` is no longer than a slot.
    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = &Node> {
        let stretches = [range.start, range.start.wrapping_sub(MAX_SLOT_BYTES), range.end - 1];
        let nodes = stretches.into_iter().flat_map(|address| self.nodes(address));
        nodes.filter(move |node| {
            let own = node.range();
            own.start < range.end && range.start < own.end
        })
    }

    /// It takes no lock and allocates nothing.
    pub fn find(&self, pc: u64) -> Option<SlotRecord> {
        let node = self.overlapping(pc..pc.checked_add(1)?).next()?;
        let [site, user_word, fallback] =
            node.words.each_ref().map(|it| it.load(Ordering::Relaxed));
        Some(SlotRecord { site: SiteId(site), user_word, fallback: ExecAddr::new(fallback) })
    }

    /// Any slot that was there has been detached, and no thread is running those bytes.
    pub fn insert(&self, range: Range<ExecAddr>, serial: u64, record: SlotRecord) {
        let (start, len) = (range.start.get(), range.end - range.start);
        self.overlapping(start..start + len).for_each(|old| old.extent.store(0, Ordering::Relaxed));
        let chains = self.0.get_or_init(|| (0..CHAINS).map(|_| OnceLock::new()).collect());
        let mut node = chains[chain_of(start)].get_or_init(Box::default);
        while !node.range().is_empty() {
            node = node.next.get_or_init(Box::default);
        }
        let words = [record.site.0, record.user_word, record.fallback.get()];
        node.words.iter().zip(words).for_each(|(word, new)| word.store(new, Ordering::Relaxed));
        node.serial.store(serial, Ordering::Relaxed);
        node.extent.store(start * MAX_SLOT_BYTES + len - 1, Ordering::Release);
    }

    fn own(&self, start: ExecAddr, serial: u64) -> impl Iterator<Item = &Node> {
        self.nodes(start.get()).filter(move |it| it.serial.load(Ordering::Relaxed) == serial)
    }

    /// No thread can be in the slot.
    pub fn set_user_word(&self, start: ExecAddr, serial: u64, user_word: u64) {
        self.own(start, serial).for_each(|node| node.words[1].store(user_word, Ordering::Relaxed));
    }

    /// No thread can be in the slot.
    pub fn remove(&self, start: ExecAddr, serial: u64) {
        self.own(start, serial).for_each(|node| node.extent.store(0, Ordering::Relaxed));
    }
}
