//! A set of an arena's pages, as a bitmap.
#![forbid(unsafe_code)]

use std::ops::Range;

const PAGES_PER_CHUNK: usize = u64::BITS as usize;

/// A set of pages. Every range that it takes or gives is of addresses, and is made of whole pages.
pub struct PageSet {
    /// The address of the page that the first bit stands for.
    base: u64,
    /// The logarithm of the page size.
    page_shift: u32,
    /// A bit for each page. It grows only as far as the highest page that was ever in the set.
    chunks: Vec<u64>,
    /// How many bits are set.
    count: u64,
}

impl PageSet {
    /// An empty set, for pages at `base` and above.
    pub fn new(base: u64, page_size: u64) -> PageSet {
        PageSet { base, page_shift: page_size.ilog2(), chunks: Vec::new(), count: 0 }
    }

    /// The total size of the pages in the set.
    pub fn bytes(&self) -> u64 {
        self.count << self.page_shift
    }

    pub fn insert(&mut self, pages: Range<u64>) {
        for index in self.indices(pages) {
            if self.chunks.len() <= index / PAGES_PER_CHUNK {
                self.chunks.resize(index / PAGES_PER_CHUNK + 1, 0);
            }
            let chunk = &mut self.chunks[index / PAGES_PER_CHUNK];
            let bit = 1 << (index % PAGES_PER_CHUNK);
            if *chunk & bit == 0 {
                *chunk |= bit;
                self.count += 1;
            }
        }
    }

    pub fn remove(&mut self, pages: Range<u64>) {
        for index in self.indices(pages) {
            let Some(chunk) = self.chunks.get_mut(index / PAGES_PER_CHUNK) else { return };
            let bit = 1 << (index % PAGES_PER_CHUNK);
            if *chunk & bit != 0 {
                *chunk &= !bit;
                self.count -= 1;
            }
        }
    }

    /// The stretches of `pages` that are in the set, in order of address.
    pub fn present_among(&self, pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.stretches(pages, true)
    }

    /// The stretches of `pages` that are not in the set, in order of address.
    pub fn missing_among(&self, pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.stretches(pages, false)
    }

    /// The longest stretches of `pages` whose bits all equal `bit`.
    fn stretches(&self, pages: Range<u64>, bit: bool) -> impl Iterator<Item = Range<u64>> {
        let mut rest = self.indices(pages);
        std::iter::from_fn(move || {
            let start = self.find(rest.clone(), bit)?;
            let end = self.find(start..rest.end, !bit).unwrap_or(rest.end);
            rest.start = end;
            Some(self.address(start)..self.address(end))
        })
    }

    /// The first of `indices` whose bit equals `bit`. It tests a whole chunk at a time.
    fn find(&self, indices: Range<usize>, bit: bool) -> Option<usize> {
        let mut index = indices.start;
        while index < indices.end {
            let chunk = self.chunks.get(index / PAGES_PER_CHUNK).copied().unwrap_or(0);
            let matching = if bit { chunk } else { !chunk };
            let ahead = matching >> (index % PAGES_PER_CHUNK);
            if ahead != 0 {
                let found = index + ahead.trailing_zeros() as usize;
                return if found < indices.end { Some(found) } else { None };
            }
            index = (index + 1).next_multiple_of(PAGES_PER_CHUNK);
        }
        None
    }

    fn indices(&self, pages: Range<u64>) -> Range<usize> {
        let index = |address: u64| ((address - self.base) >> self.page_shift) as usize;
        index(pages.start)..index(pages.end)
    }

    fn address(&self, index: usize) -> u64 {
        self.base + ((index as u64) << self.page_shift)
    }
}
