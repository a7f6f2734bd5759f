//! The pages of an arena that the system has: they were never used, or were given back. They cost
//! nothing, and hold zeros where other free memory holds traps.

use std::collections::BTreeMap;
use std::ops::Range;

pub struct Absent {
    /// From start to end. No two touch.
    ranges: BTreeMap<u64, u64>,
    bytes: u64,
}

impl Absent {
    pub fn new(Range { start, end }: Range<u64>) -> Absent {
        Absent { ranges: [(start, end)].into(), bytes: end - start }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Those among `pages`, from the highest down.
    #[inline]
    pub fn among(&self, pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let below = self.ranges.range(..pages.end).rev();
        below
            .map(move |(&start, &end)| start.max(pages.start)..end.min(pages.end))
            .take_while(|part| !part.is_empty())
    }

    /// Whether every one of `pages` is absent. Since no two ranges touch, one then has them all.
    pub fn has_all(&self, pages: Range<u64>) -> bool {
        self.among(pages.clone()).next() == Some(pages)
    }

    /// From the first to the last of those in a whole stretch of free memory.
    pub fn span_in(&self, free: Range<u64>) -> Option<Range<u64>> {
        let mut inside = self.ranges.range(free);
        let first = inside.next()?;
        Some(*first.0..*inside.next_back().unwrap_or(first).1)
    }

    /// The rest of `all`, in order.
    pub fn others(&self, all: Range<u64>) -> Vec<Range<u64>> {
        let starts = [all.start].into_iter().chain(self.ranges.values().copied());
        let ends = self.ranges.keys().copied().chain([all.end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|it| !it.is_empty()).collect()
    }

    /// `pages` are all the whole ones in a stretch of free memory, so they touch no others.
    pub fn insert(&mut self, pages: Range<u64>) {
        self.remove(pages.clone());
        self.add(pages);
    }

    pub fn remove(&mut self, pages: Range<u64>) {
        while let Some((&start, &end)) =
            self.ranges.range(..pages.end).next_back().filter(|(_, end)| **end > pages.start)
        {
            self.ranges.remove(&start);
            self.bytes -= end - start;
            self.add(start..pages.start);
            self.add(pages.end..end);
        }
    }

    fn add(&mut self, pages: Range<u64>) {
        if !pages.is_empty() {
            self.ranges.insert(pages.start, pages.end);
            self.bytes += pages.end - pages.start;
        }
    }
}
