//! Which addresses of one arena are free, and which of those are paid for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::absent::Absent;

/// Blocks start and end on multiples of this.
pub const GRANULE: u64 = 16;
/// A cache line.
pub const LINE: u64 = 64;
/// A hole that is long enough may be misaligned; after this many, try those that surely fit.
const TIGHT_FITS: usize = 4;

/// Lengths and starts.
type ByLen = BTreeSet<(u64, u64)>;

/// Best fit among what is paid for, then among holes with absent pages, or else from the top.
pub struct FreeList {
    range: Range<u64>,
    page: u64,
    /// Everything from here on is free, and no hole touches it.
    top: u64,
    by_start: BTreeMap<u64, u64>,
    /// The holes with no absent page, and the two ends of each of the others.
    paid: ByLen,
    /// Those others.
    unpaid: ByLen,
    /// The starts of the holes that have a whole page which is paid for. Only those can give any back.
    with_idle_pages: BTreeSet<u64>,
    /// Each lies wholly in a hole, or above the top.
    absent: Absent,
    /// The bytes of the whole pages in holes, absent or not.
    in_whole_pages: u64,
}

impl FreeList {
    pub fn new(range: Range<u64>, page: u64) -> FreeList {
        let (by_start, paid, unpaid, with_idle_pages, in_whole_pages) = Default::default();
        let (top, absent) = (range.start, Absent::new(range.clone()));
        FreeList {
            range,
            page,
            top,
            by_start,
            paid,
            unpaid,
            with_idle_pages,
            absent,
            in_whole_pages,
        }
    }

    pub fn top(&self) -> u64 {
        self.top
    }

    pub fn end(&self) -> u64 {
        self.range.end
    }

    fn room_at_top(&self) -> u64 {
        self.range.end - self.top
    }

    /// The pages that hold traps or code, and count against the budget.
    pub fn paid_pages(&self) -> Vec<Range<u64>> {
        self.absent.others(self.range.clone())
    }

    /// The bytes of those that are wholly free.
    pub fn idle_bytes(&self) -> u64 {
        let at_top = self.range.end - self.top.next_multiple_of(self.page);
        self.in_whole_pages + at_top - self.absent.bytes()
    }

    /// Free memory that is paid for: the shortest that is worth having, so that long holes stay
    /// whole for the VM's code, or else what is at the top.
    pub fn stretch(&self) -> Range<u64> {
        let hole = self.paid.range((2 * LINE, 0)..).next();
        hole.map_or_else(|| self.paid_at_top(), |&(len, start)| start..start + len)
    }

    fn paid_at_top(&self) -> Range<u64> {
        let absent = self.absent.span_in(self.top..self.range.end);
        self.top..absent.map_or(self.range.end, |absent| absent.start)
    }

    /// Where a block of `len` bytes, a multiple of the granule, would go if it must end by `limit`.
    #[inline]
    pub fn find(&self, len: u64, alignment: u64, limit: u64) -> Option<u64> {
        let fit = |&(room, start): &(u64, u64)| {
            let aligned = start.next_multiple_of(alignment);
            (aligned + len <= limit.min(start + room)).then_some(aligned)
        };
        let at_top = fit(&(self.room_at_top(), self.top));
        if self.by_start.is_empty() {
            return at_top;
        }
        let best = |holes: &ByLen| {
            let from = |len| holes.range((len, 0)..).take(TIGHT_FITS).find_map(fit);
            // If those are all out of bounds, the longest may not be.
            from(len).or_else(|| from(len + alignment - GRANULE)).or_else(|| fit(holes.last()?))
        };
        best(&self.paid)
            .or_else(|| at_top.filter(|start| start + len <= self.paid_at_top().end))
            .or_else(|| best(&self.unpaid))
            .or(at_top)
    }

    /// The pages that must be paid for if the block is taken.
    #[inline]
    pub fn absent_under(&self, start: u64, len: u64) -> impl Iterator<Item = Range<u64>> {
        self.absent.among(self.pages_under(start..start + len))
    }

    /// Takes free memory, whose pages are now paid for.
    #[inline]
    pub fn take(&mut self, start: u64, len: u64) {
        let end = start + len;
        let (before, after) = if start >= self.top {
            (std::mem::replace(&mut self.top, end)..start, end..end)
        } else {
            let hole = self.hole_at_or_before(start).expect("free memory");
            self.remove_hole(&hole);
            (hole.start..start, end..hole.end)
        };
        self.absent.remove(self.pages_under(start..end));
        self.add_hole(before);
        self.add_hole(after);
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

    /// Offers `discard` the whole pages of each free stretch that has idle ones, until it refuses.
    /// Returns how many bytes are no longer paid for.
    pub fn release(&mut self, mut discard: impl FnMut(Range<u64>) -> bool) -> u64 {
        let before = self.absent.bytes();
        let holes =
            Vec::from_iter(self.with_idle_pages.iter().map(|&start| start..self.by_start[&start]));
        for free in holes.into_iter().chain(Some(self.top..self.range.end)) {
            let pages = self.pages_in(&free);
            // Only the top, which comes last, may have none.
            if !self.has_idle_page(&free) || !discard(pages.clone()) {
                break;
            }
            if free.start == self.top {
                self.absent.insert(pages);
            } else {
                self.remove_hole(&free);
                self.absent.insert(pages);
                self.add_hole(free);
            }
        }
        self.absent.bytes() - before
    }

    #[inline]
    fn pages_under(&self, Range { start, end }: Range<u64>) -> Range<u64> {
        start & !(self.page - 1)..(end + self.page - 1) & !(self.page - 1)
    }

    #[inline]
    fn pages_in(&self, free: &Range<u64>) -> Range<u64> {
        let start = (free.start + self.page - 1) & !(self.page - 1);
        start..start.max(free.end & !(self.page - 1))
    }

    /// Whether some whole page of this free stretch is paid for.
    #[inline]
    fn has_idle_page(&self, free: &Range<u64>) -> bool {
        let pages = self.pages_in(free);
        !pages.is_empty() && !self.absent.has_all(pages)
    }

    fn hole_at_or_before(&self, address: u64) -> Option<Range<u64>> {
        self.by_start.range(..=address).next_back().map(|(&start, &end)| start..end)
    }

    fn add_hole(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.by_start.insert(hole.start, hole.end);
            self.in_whole_pages += self.index(&hole, ByLen::insert);
            if self.has_idle_page(&hole) {
                self.with_idle_pages.insert(hole.start);
            }
        }
    }

    fn remove_hole(&mut self, hole: &Range<u64>) {
        self.by_start.remove(&hole.start);
        self.with_idle_pages.remove(&hole.start);
        self.in_whole_pages -= self.index(hole, |holes, entry| holes.remove(&entry));
    }

    /// Applies `edit` to each of the hole's entries by length. Returns the bytes of its whole pages.
    #[inline]
    fn index(&mut self, hole: &Range<u64>, edit: impl Fn(&mut ByLen, (u64, u64)) -> bool) -> u64 {
        let entry = |Range { start, end }| (end - start, start);
        let pages = self.pages_in(hole);
        match (!pages.is_empty()).then(|| self.absent.span_in(hole.clone())).flatten() {
            None => _ = edit(&mut self.paid, entry(hole.clone())),
            Some(absent) => {
                edit(&mut self.unpaid, entry(hole.clone()));
                let ends = [hole.start..absent.start, absent.end..hole.end];
                for end in ends.into_iter().filter(|end| !end.is_empty()) {
                    edit(&mut self.paid, entry(end));
                }
            }
        }
        pages.end - pages.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: u64 = 128;

    fn pages(ranges: impl IntoIterator<Item = Range<u64>>) -> BTreeSet<u64> {
        ranges.into_iter().flat_map(|it| it.start / PAGE..it.end.div_ceil(PAGE)).collect()
    }

    #[test]
    fn blocks_never_overlap_and_everything_merges_again() {
        let range = 0x1000..0x9000;
        let mut random = fastrand::Rng::with_seed(7);
        let mut list = FreeList::new(range.clone(), PAGE);
        let mut blocks: Vec<(u64, u64)> = Vec::new();
        let mut paid = BTreeSet::new();
        for step in 0..20_000 {
            let len = GRANULE * random.u64(1..12);
            let alignment = if random.bool() { GRANULE } else { LINE };
            let odds = if step / 2000 % 2 == 0 { 6 } else { 4 };
            match list.find(len, alignment, range.end).filter(|_| random.u8(..10) < odds) {
                Some(start) => {
                    assert!(range.start <= start && start + len <= range.end);
                    assert!(start % alignment == 0);
                    assert!(blocks.iter().all(|&(at, n)| at + n <= start || start + len <= at));
                    let under = pages(Some(start..start + len));
                    assert!(
                        pages(list.absent_under(start, len)).iter().eq(under.difference(&paid))
                    );
                    paid.extend(under);
                    list.take(start, len);
                    blocks.push((start, len));
                }
                None if blocks.is_empty() => {}
                None => {
                    let (start, len) = blocks.swap_remove(random.usize(..blocks.len()));
                    list.give_back(start, len);
                }
            }
            if step % 100 == 0 {
                let used = pages(blocks.iter().map(|&(start, len)| start..start + len));
                assert_eq!(pages(list.paid_pages()), paid);
                assert!(pages(Some(list.stretch())).is_subset(&paid));
                let idle = (paid.len() - used.len()) as u64 * PAGE;
                assert_eq!((list.release(|_| false), list.idle_bytes()), (0, idle));
                assert_eq!(list.release(|free| pages(Some(free)).is_disjoint(&used)), idle);
                assert!(list.with_idle_pages.is_empty(), "the next release has no hole to visit");
                paid = used;
            }
        }
        blocks.into_iter().for_each(|(start, len)| list.give_back(start, len));
        assert_eq!(list.room_at_top(), range.end - range.start);
        assert!(list.by_start.is_empty() && list.paid.is_empty() && list.unpaid.is_empty());
    }
}
