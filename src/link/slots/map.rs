//! From an address in an inline slot to its site, for a signal handler.
//!
//! The map is a hash table of chains. A node that falls vacant is used again in its own chain. The
//! holder of the code heap's lock is the one writer.
//!
//! # Rule `lasting-slot-map`
//!
//! **Nothing in the map is freed or moved while its engine lasts.** A signal handler takes no lock,
//! and may be stopped anywhere in the map for any time.
//!
//! - A node's extent, which is its slot's range of addresses, is written after its other fields. So
//!   a reader that finds the extent finds the rest.
//! - When the chains get long, the slots are copied to a larger table, which is published once it
//!   is complete.
//! - The old table never changes again. A reader that is still in it finds every slot that a thread
//!   could be in when that reader began.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::address::{CodePtr, ExecAddr};
use crate::arch::host::site::{self, BRANCH_BYTES};
use crate::error::Error;
use crate::id::SiteId;
use crate::os::{Host, Os};
use crate::util::digest::Digest;

/// The length of the longest inline slot, counting its gate. The map hashes addresses in blocks of
/// this size, so a slot that contains an address starts in that address's block or in the one
/// before.
pub const MAX_SLOT_BYTES: u64 = 256;
const FEWEST_CHAINS: usize = if Host::IS_MODEL { 1 } else { 256 };
/// A table is replaced once it has this many slots for each chain.
const SLOTS_PER_CHAIN: usize = if Host::IS_MODEL { 1 } else { 2 };
/// Each table has this many times the chains of the one before. All the old ones together then have
/// a third of the room of the newest.
const GROWTH: usize = 4;

/// Fails unless a slot can have `len` bytes, counting its gate.
pub fn check_slot_len(len: u64) -> Result<(), Error> {
    Error::check_range("the length of an inline slot", len, BRANCH_BYTES as u64..=MAX_SLOT_BYTES)?;
    if !site::is_aligned(len) {
        return Err(Error::InvalidGate { why: "it ends inside an instruction" });
    }
    Ok(())
}

/// The inline slot that a program counter is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotFault {
    /// Its site's [`Site::id`](crate::Site::id).
    pub site: SiteId,
    /// Its site's [user word](crate::SiteOptions::user_word).
    pub user_word: u64,
    /// Where it goes when it does not apply. A thread that faulted on its receiver can be sent
    /// there.
    pub fallback: CodePtr,
}

/// One slot, or a vacant place for one.
#[derive(Default)]
struct MapNode {
    /// The slot's start, then in 8 bits its length less one, so that one store publishes both. Zero
    /// while the node is vacant. The other fields do not change while a thread can be in the slot.
    extent: AtomicU64,
    site: AtomicU64,
    user_word: AtomicU64,
    fallback: AtomicU64,
    serial: AtomicU64,
    next: NodeChain,
}

/// The first node of a chain. A chain only ever grows at its end.
type NodeChain = OnceLock<Box<MapNode>>;

impl MapNode {
    /// The slot's bytes, which are none if the node is vacant.
    fn range(&self) -> Range<u64> {
        let extent = self.extent.load(Ordering::Acquire);
        let start = extent / MAX_SLOT_BYTES;
        start..start + extent % MAX_SLOT_BYTES + u64::from(extent != 0)
    }

    fn fault(&self) -> SlotFault {
        SlotFault {
            site: SiteId(self.site.load(Ordering::Relaxed)),
            user_word: self.user_word.load(Ordering::Relaxed),
            fallback: CodePtr(self.fallback.load(Ordering::Relaxed)),
        }
    }
}

/// Drops a chain one node at a time, since it may be too long to recurse through.
impl Drop for MapNode {
    fn drop(&mut self) {
        let mut next = self.next.take();
        while let Some(mut node) = next {
            next = node.next.take();
        }
    }
}

fn nodes_of(chain: &NodeChain) -> impl Iterator<Item = &MapNode> {
    std::iter::successors(chain.get(), |node| node.next.get()).map(|node| &**node)
}

/// One hash table of the map. Only the newest is ever changed.
struct MapTable {
    chains: Box<[NodeChain]>,
    /// The number of nodes that are not vacant.
    len: AtomicUsize,
    /// The table that has replaced this one. This one then never changes again.
    successor: OnceLock<Box<MapTable>>,
}

impl MapTable {
    fn new(chains: usize) -> Box<MapTable> {
        let chains = (0..chains).map(|_| NodeChain::new()).collect();
        Box::new(MapTable { chains, len: AtomicUsize::new(0), successor: OnceLock::new() })
    }

    /// The chain of the slots that start in this block of addresses.
    fn chain(&self, block: u64) -> &NodeChain {
        &self.chains[Digest::default().with(block).bucket(self.chains.len())]
    }

    /// The slots with a byte in `range`, which is not empty.
    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = &MapNode> {
        let first_block = (range.start / MAX_SLOT_BYTES).saturating_sub(1);
        let blocks = first_block..=(range.end - 1) / MAX_SLOT_BYTES;
        blocks.flat_map(|block| nodes_of(self.chain(block))).filter(move |node| {
            let own = node.range();
            own.start < range.end && range.start < own.end
        })
    }

    fn get(&self, start: ExecAddr, serial: u64) -> Option<&MapNode> {
        nodes_of(self.chain(start.get() / MAX_SLOT_BYTES))
            .find(|node| node.serial.load(Ordering::Relaxed) == serial && !node.range().is_empty())
    }

    fn insert(&self, range: Range<u64>, serial: u64, fault: SlotFault) {
        let mut node = self.chain(range.start / MAX_SLOT_BYTES).get_or_init(Box::default);
        while !node.range().is_empty() {
            node = node.next.get_or_init(Box::default);
        }
        node.site.store(fault.site.0, Ordering::Relaxed);
        node.user_word.store(fault.user_word, Ordering::Relaxed);
        node.fallback.store(fault.fallback.0, Ordering::Relaxed);
        node.serial.store(serial, Ordering::Relaxed);
        let len = range.end - range.start;
        node.extent.store(range.start * MAX_SLOT_BYTES + len - 1, Ordering::Release);
        self.len.fetch_add(1, Ordering::Relaxed);
    }

    fn remove(&self, node: &MapNode) {
        node.extent.store(0, Ordering::Relaxed);
        self.len.fetch_sub(1, Ordering::Relaxed);
    }

    fn is_full(&self) -> bool {
        self.len.load(Ordering::Relaxed) >= SLOTS_PER_CHAIN * self.chains.len()
    }

    /// Makes the successor. Readers see it only once it has every slot.
    #[cold]
    fn grow(&self) -> &MapTable {
        let larger = MapTable::new(GROWTH * self.chains.len());
        mutant!("slot-map-published-empty", {
            let published = self.successor.get_or_init(|| larger);
            self.copy_into(published);
            return published;
        });
        self.copy_into(&larger);
        self.successor.get_or_init(|| larger)
    }

    fn copy_into(&self, larger: &MapTable) {
        for node in self.chains.iter().flat_map(nodes_of) {
            // The model may run a reader in the middle of the copying.
            Host::let_model_switch();
            if !node.range().is_empty() {
                larger.insert(node.range(), node.serial.load(Ordering::Relaxed), node.fault());
            }
        }
    }
}

/// The map. It holds the first table, which is made with the first slot and leads to the others.
#[derive(Default)]
pub struct SlotMap(OnceLock<Box<MapTable>>);

impl SlotMap {
    fn newest(&self) -> Option<&MapTable> {
        Some(std::iter::successors(self.0.get(), |table| table.successor.get()).last()?)
    }

    /// The slot that contains `pc`. It takes no lock and allocates nothing.
    pub fn find(&self, pc: u64) -> Option<SlotFault> {
        // The model may run a writer before the table is chosen, and after.
        Host::let_model_switch();
        let table = self.newest()?;
        Host::let_model_switch();
        table.overlapping(pc..pc.checked_add(1)?).next().map(MapNode::fault)
    }

    /// Adds a slot. Any that overlaps it has been detached, and no thread is running those bytes.
    pub fn insert(&self, range: Range<ExecAddr>, serial: u64, fault: SlotFault) {
        let range = range.start.get()..range.end.get();
        let mut table = match self.newest() {
            Some(table) => table,
            None => self.0.get_or_init(|| MapTable::new(FEWEST_CHAINS)),
        };
        for detached in table.overlapping(range.clone()) {
            table.remove(detached);
        }
        if table.is_full() {
            table = table.grow();
        }
        table.insert(range, serial, fault);
    }

    /// Gives a slot its site's new user word, during a relocation, when no thread is in the slot.
    pub fn set_user_word(&self, start: ExecAddr, serial: u64, user_word: u64) {
        if let Some(node) = self.newest().and_then(|table| table.get(start, serial)) {
            node.user_word.store(user_word, Ordering::Relaxed);
        }
    }

    /// Forgets a slot that no thread can be in, unless a later one has taken its bytes.
    pub fn remove(&self, start: ExecAddr, serial: u64) {
        if let Some(table) = self.newest()
            && let Some(node) = table.get(start, serial)
        {
            table.remove(node);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_is_found_in_a_short_chain_however_many_there_are() {
        const SLOTS: u64 = 40_000;
        let map = SlotMap::default();
        let start = |serial: u64| ExecAddr::new(0x7f00_0000_0000 + 100 * serial);
        for serial in 1..=SLOTS {
            let fault = SlotFault { site: SiteId(serial), user_word: 0, fallback: CodePtr(0) };
            map.insert(start(serial)..start(serial) + 60, serial, fault);
            if serial % 3 == 0 {
                map.remove(start(serial), serial);
            }
        }
        for serial in 1..=SLOTS {
            let site_at = |offset| map.find(start(serial).get() + offset).map(|fault| fault.site);
            let expected = (serial % 3 != 0).then_some(SiteId(serial));
            assert_eq!([0, 59, 60].map(site_at), [expected, expected, None]);
        }
        let chains = &map.newest().unwrap().chains;
        let longest = chains.iter().map(|chain| nodes_of(chain).count()).max().unwrap();
        assert!(longest <= 16, "a chain has {longest} nodes");
    }
}
