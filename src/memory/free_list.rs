//! Which addresses of one arena are free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Blocks start and end on multiples of this.
pub const GRANULE: u64 = 16;
/// A cache line.
pub const LINE: u64 = 64;
/// A hole that is long enough may be misaligned; after this many, try those that surely fit.
const TIGHT_FITS: usize = 4;

/// Best fit among the holes, or else from the top.
pub struct FreeList {
    /// Everything from here to `end` is free, and no hole touches it.
    top: u64,
    end: u64,
    by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
}

impl FreeList {
    pub fn new(range: Range<u64>) -> FreeList {
        let (by_start, by_len) = Default::default();
        FreeList { top: range.start, end: range.end, by_start, by_len }
    }

    pub fn top(&self) -> u64 {
        self.top
    }

    /// The shortest hole that is worth having, so that long ones stay whole for the VM's code, or
    /// else what is free from the top to `limit`.
    pub fn stretch(&self, limit: u64) -> Range<u64> {
        let hole = self.by_len.range((2 * LINE, 0)..).next();
        hole.map_or(self.top..limit, |&(len, start)| start..start + len)
    }

    pub fn room_at_top(&self) -> u64 {
        self.end - self.top
    }

    /// Where a block of `len` bytes, a multiple of the granule, would go.
    #[inline]
    pub fn find(&self, len: u64, alignment: u64) -> Option<u64> {
        let fit = |&(room, start): &(u64, u64)| {
            let aligned = start.next_multiple_of(alignment);
            (aligned + len <= start + room).then_some(aligned)
        };
        if self.by_len.is_empty() {
            return fit(&(self.room_at_top(), self.top));
        }
        (self.by_len.range((len, 0)..).take(TIGHT_FITS).find_map(fit))
            .or_else(|| self.by_len.range((len + alignment - GRANULE, 0)..).next().and_then(fit))
            .or_else(|| fit(&(self.room_at_top(), self.top)))
    }

    /// Takes the block that `find` offered.
    #[inline]
    pub fn take(&mut self, start: u64, len: u64) {
        let end = start + len;
        if start == self.top {
            self.top = end;
        } else if start > self.top {
            self.add_hole(self.top..start);
            self.top = end;
        } else if let Some(hole) = self.hole_at_or_before(start) {
            self.remove_hole(&hole);
            self.add_hole(hole.start..start);
            self.add_hole(end..hole.end);
        }
    }

    pub fn give_back(&mut self, start: u64, len: u64) {
        let mut free = start..start + len;
        if let Some(before) = self.hole_at_or_before(start).filter(|hole| hole.end == start) {
            self.remove_hole(&before);
            free.start = before.start;
        }
        if let Some(&end) = self.by_start.get(&free.end) {
            self.remove_hole(&(free.end..end));
            free.end = end;
        }
        if free.end == self.top {
            self.top = free.start;
        } else {
            self.add_hole(free);
        }
    }

    fn hole_at_or_before(&self, address: u64) -> Option<Range<u64>> {
        self.by_start.range(..=address).next_back().map(|(&start, &end)| start..end)
    }

    fn add_hole(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.by_start.insert(hole.start, hole.end);
            self.by_len.insert((hole.end - hole.start, hole.start));
        }
    }

    fn remove_hole(&mut self, hole: &Range<u64>) {
        self.by_start.remove(&hole.start);
        self.by_len.remove(&(hole.end - hole.start, hole.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_everything_merges_again() {
        let range = 0x1000..0x9000;
        let mut random = fastrand::Rng::with_seed(7);
        let mut list = FreeList::new(range.clone());
        let mut blocks: Vec<(u64, u64)> = Vec::new();
        for _ in 0..20_000 {
            let len = GRANULE * random.u64(1..12);
            let alignment = if random.bool() { GRANULE } else { LINE };
            match list.find(len, alignment).filter(|_| random.u8(..10) < 6) {
                Some(start) => {
                    assert!(range.start <= start && start + len <= range.end);
                    assert!(start % alignment == 0);
                    assert!(blocks.iter().all(|&(at, n)| at + n <= start || start + len <= at));
                    list.take(start, len);
                    blocks.push((start, len));
                }
                None if blocks.is_empty() => {}
                None => {
                    let (start, len) = blocks.swap_remove(random.usize(..blocks.len()));
                    list.give_back(start, len);
                }
            }
        }
        blocks.into_iter().for_each(|(start, len)| list.give_back(start, len));
        assert_eq!(list.room_at_top(), range.end - range.start);
        assert!(list.by_start.is_empty() && list.by_len.is_empty());
    }
}
