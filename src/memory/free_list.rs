//! Which addresses in a part of an arena are free, and which of its pages are resident.
//!
//! ```text
//! |block|  hole  |block|block|    hole    |block|          the top          |
//! ```
//!
//! A *resident* page holds code or traps, and counts against the budget. Any other page was never
//! used or has been given back to the system, and reads as zeros. An *idle* page is resident but
//! wholly free, so it could be given back. This file only keeps the accounts, and touches no
//! memory.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::page_set::PageSet;
use super::{GRANULE, LINE};

/// How many holes of about the right length are tried. Such a hole may still be too short once the
/// block is aligned, so after this many the search skips to holes that fit at any alignment.
const TIGHT_FITS: usize = 4;

/// The room that a block needs.
#[derive(Clone, Copy)]
pub struct Request {
    /// The block's length, which is a multiple of the granule.
    pub len: u64,
    pub alignment: u64,
    /// The address at or below which the block must end.
    pub limit: u64,
}

impl Request {
    /// Where the block would start in the `free` addresses, if it fits there.
    #[inline]
    fn fit(self, free: Range<u64>) -> Option<u64> {
        let start = free.start.next_multiple_of(self.alignment);
        if start + self.len <= free.end.min(self.limit) { Some(start) } else { None }
    }
}

/// A free stretch below the top. Holes sort by length, and then by address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Hole {
    len: u64,
    start: u64,
}

impl Hole {
    fn range(self) -> Range<u64> {
        self.start..self.start + self.len
    }
}

/// A best-fit allocator for a range of whole pages. Free neighbours are always merged.
pub struct FreeList {
    range: Range<u64>,
    page_size: u64,
    /// The address from which everything is free. No hole touches it.
    top: u64,
    holes_by_start: BTreeMap<u64, Hole>,
    holes_by_len: BTreeSet<Hole>,
    resident: PageSet,
    /// The resident pages in which no byte is taken.
    idle: PageSet,
}

impl FreeList {
    /// A list in which all of `range` is free, and no page is resident.
    pub fn new(range: Range<u64>, page_size: u64) -> FreeList {
        FreeList {
            page_size,
            top: range.start,
            holes_by_start: BTreeMap::new(),
            holes_by_len: BTreeSet::new(),
            resident: PageSet::new(range.start, page_size),
            idle: PageSet::new(range.start, page_size),
            range,
        }
    }

    /// The free addresses above the highest block.
    pub fn top(&self) -> Range<u64> {
        self.top..self.range.end
    }

    pub fn end(&self) -> u64 {
        self.range.end
    }

    pub fn resident_pages(&self) -> impl Iterator<Item = Range<u64>> {
        self.resident.present_among(self.range.clone())
    }

    pub fn idle_bytes(&self) -> u64 {
        self.idle.bytes()
    }

    /// The pages that must become resident before `block` can be taken.
    pub fn missing_pages(&self, block: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.resident.missing_among(self.pages_touching(block))
    }

    /// The best place for a block, resident or not: the shortest hole that fits, or else the top.
    pub fn find(&self, request: Request) -> Option<u64> {
        let tight = self.holes_from(request.len).take(TIGHT_FITS);
        let roomy = self.holes_from(request.len + request.alignment - GRANULE).take(TIGHT_FITS);
        // If all of those lie past the request's limit, the longest hole may not.
        let longest = self.holes_by_len.last().map(|hole| hole.range());
        tight.chain(roomy).chain(longest).chain([self.top()]).find_map(|free| request.fit(free))
    }

    /// A place for a block that needs no new page. Unlike [`find`](Self::find) this may visit every
    /// hole that is long enough, so it is only for when the budget cannot afford the best place.
    pub fn find_resident(&self, request: Request) -> Option<u64> {
        let candidates = self.holes_from(request.len).chain([self.top()]);
        candidates.flat_map(|free| self.resident_parts(free)).find_map(|part| request.fit(part))
    }

    /// Free and resident memory from which to cut a run. It comes from the shortest hole that is
    /// worth having, so that long holes stay whole for the VM's code, or else from the top.
    pub fn find_for_run(&self) -> Option<Range<u64>> {
        let free = self.holes_from(2 * LINE).next().unwrap_or(self.top());
        self.resident_parts(free).next()
    }

    /// Takes the free addresses `block`. From now on its pages count as resident.
    pub fn take(&mut self, block: Range<u64>) {
        if block.start >= self.top {
            self.add_hole(self.top..block.start);
            self.top = block.end;
        } else {
            let free = self.free_stretch_at(block.start);
            self.remove_hole(free.start);
            self.add_hole(free.start..block.start);
            self.add_hole(block.end..free.end);
        }
        let pages = self.pages_touching(block);
        self.resident.insert(pages.clone());
        self.idle.remove(pages);
    }

    /// Makes `block` free again. Its pages stay resident.
    pub fn give_back(&mut self, block: Range<u64>) {
        let mut free = block.clone();
        if let Some(before) = self.hole_at_or_before(block.start)
            && before.range().end == block.start
        {
            self.remove_hole(before.start);
            free.start = before.start;
        }
        if let Some(after) = self.remove_hole(block.end) {
            free.end = after.range().end;
        }
        if free.end == self.top {
            self.top = free.start;
            free.end = self.range.end;
        } else {
            self.add_hole(free.clone());
        }
        self.idle.insert(overlap(self.pages_touching(block), self.pages_inside(free)));
    }

    /// Offers the idle pages to `discard`, until it returns false. Returns how many bytes are no
    /// longer resident.
    ///
    /// Each offer has all the whole pages of one free stretch, some of which may not be resident.
    /// So a stretch costs one system call, however its idle pages are scattered.
    pub fn release_idle_pages(&mut self, mut discard: impl FnMut(Range<u64>) -> bool) -> u64 {
        let before = self.resident.bytes();
        let mut unvisited = self.range.clone();
        loop {
            let Some(idle) = self.idle.present_among(unvisited.clone()).next() else { break };
            let pages = self.pages_inside(self.free_stretch_at(idle.start));
            if !discard(pages.clone()) {
                break;
            }
            unvisited.start = pages.end;
            self.resident.remove(pages.clone());
            self.idle.remove(pages);
        }
        before - self.resident.bytes()
    }

    /// The pages that have any byte of `addresses`.
    fn pages_touching(&self, addresses: Range<u64>) -> Range<u64> {
        self.page_floor(addresses.start)..self.page_ceiling(addresses.end)
    }

    /// The pages that lie wholly inside `addresses`. If there are none, the range may be reversed.
    fn pages_inside(&self, addresses: Range<u64>) -> Range<u64> {
        self.page_ceiling(addresses.start)..self.page_floor(addresses.end)
    }

    fn page_floor(&self, address: u64) -> u64 {
        address & !(self.page_size - 1)
    }

    fn page_ceiling(&self, address: u64) -> u64 {
        self.page_floor(address + self.page_size - 1)
    }

    /// The parts of the `free` addresses that are in resident pages.
    fn resident_parts(&self, free: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let resident = self.resident.present_among(self.pages_touching(free.clone()));
        resident.map(move |pages| overlap(pages, free.clone()))
    }

    /// The holes that have at least `len` bytes, the shortest first.
    fn holes_from(&self, len: u64) -> impl Iterator<Item = Range<u64>> {
        self.holes_by_len.range(Hole { len, start: 0 }..).map(|hole| hole.range())
    }

    /// The hole, or the top, that has the free byte at `address`.
    fn free_stretch_at(&self, address: u64) -> Range<u64> {
        if address >= self.top {
            return self.top();
        }
        self.hole_at_or_before(address).expect("free memory").range()
    }

    fn hole_at_or_before(&self, address: u64) -> Option<Hole> {
        let (_, &hole) = self.holes_by_start.range(..=address).next_back()?;
        Some(hole)
    }

    /// Records a hole, unless `free` is empty.
    fn add_hole(&mut self, free: Range<u64>) {
        if !free.is_empty() {
            let hole = Hole { len: free.end - free.start, start: free.start };
            self.holes_by_start.insert(hole.start, hole);
            self.holes_by_len.insert(hole);
        }
    }

    /// Removes the hole that starts at `start`, if there is one.
    fn remove_hole(&mut self, start: u64) -> Option<Hole> {
        let hole = self.holes_by_start.remove(&start)?;
        self.holes_by_len.remove(&hole);
        Some(hole)
    }
}

/// The addresses that are in both ranges.
fn overlap(first: Range<u64>, second: Range<u64>) -> Range<u64> {
    first.start.max(second.start)..first.end.min(second.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: u64 = 128;
    const RANGE: Range<u64> = 0x1000..0x9000;

    /// The numbers of the pages that any of `ranges` touches.
    fn pages(ranges: impl IntoIterator<Item = Range<u64>>) -> BTreeSet<u64> {
        ranges.into_iter().flat_map(|range| range.start / PAGE..range.end.div_ceil(PAGE)).collect()
    }

    /// Whether the block fits anywhere that is free and resident, by trying every address.
    fn has_resident_room(
        request: Request,
        blocks: &[Range<u64>],
        resident: &BTreeSet<u64>,
    ) -> bool {
        let taken: BTreeSet<u64> =
            blocks.iter().flat_map(|block| block.clone().step_by(GRANULE as usize)).collect();
        let is_usable = |at: u64| resident.contains(&(at / PAGE)) && !taken.contains(&at);
        let mut starts = RANGE.step_by(request.alignment as usize);
        starts.any(|start| (start..start + request.len).step_by(GRANULE as usize).all(is_usable))
    }

    #[test]
    fn blocks_never_overlap_and_everything_merges_again() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut list = FreeList::new(RANGE, PAGE);
        let mut blocks: Vec<Range<u64>> = Vec::new();
        let mut resident = BTreeSet::new();
        for step in 0..20_000 {
            let len = GRANULE * random.u64(1..12);
            let alignment = if random.bool() { GRANULE } else { LINE };
            let request = Request { len, alignment, limit: RANGE.end };
            if step % 50 == 1 {
                let has_room = has_resident_room(request, &blocks, &resident);
                assert_eq!(list.find_resident(request).is_some(), has_room);
            }

            // The list fills and drains by turns.
            let odds_of_taking = if step / 2000 % 2 == 0 { 6 } else { 4 };
            let must_be_resident = random.u8(..10) == 0;
            let found =
                if must_be_resident { list.find_resident(request) } else { list.find(request) };
            if let Some(start) = found
                && random.u8(..10) < odds_of_taking
            {
                let block = start..start + len;
                assert!(RANGE.start <= block.start && block.end <= RANGE.end);
                assert!(start % alignment == 0);
                assert!(
                    blocks.iter().all(|other| overlap(other.clone(), block.clone()).is_empty())
                );
                let under = pages([block.clone()]);
                let missing = pages(list.missing_pages(block.clone()));
                assert!(missing.iter().eq(under.difference(&resident)));
                assert!(missing.is_empty() || !must_be_resident);
                resident.extend(under);
                list.take(block.clone());
                blocks.push(block);
            } else if !blocks.is_empty() {
                list.give_back(blocks.swap_remove(random.usize(..blocks.len())));
            }

            if step % 100 == 0 {
                let used = pages(blocks.clone());
                assert_eq!(pages(list.resident_pages()), resident);
                assert!(pages(list.find_for_run()).is_subset(&resident));
                let idle_bytes = (resident.len() - used.len()) as u64 * PAGE;
                assert_eq!(list.release_idle_pages(|_| false), 0);
                assert_eq!(list.idle_bytes(), idle_bytes);
                let released = list.release_idle_pages(|free| pages([free]).is_disjoint(&used));
                assert_eq!(released, idle_bytes);
                list.release_idle_pages(|_| panic!("the next release has no hole to visit"));
                resident = used;
            }
        }
        for block in blocks {
            list.give_back(block);
        }
        assert_eq!(list.top(), RANGE);
        assert!(list.holes_by_start.is_empty() && list.holes_by_len.is_empty());
    }
}
