//! What a relocation does to one shard's sites, and which of their words are young.

use rustc_hash::FxHashSet;

use super::SiteCache;
use crate::id::SiteIndex;
use crate::words::{Extent, Word, WordMapper, YoungWords, list_words};

impl SiteCache {
    /// The sites that a relocation goes through.
    pub fn sites_in(&self, extent: Extent) -> Vec<SiteIndex> {
        match extent {
            Extent::All => self.sites.iter().map(|(site, _)| site).collect(),
            Extent::Young => self.young.holders(),
        }
    }

    /// Replaces each of the VM's words, in the sites of `extent`, by what `mapper` gives. If it
    /// changes any, no lookup may be in progress (rule `stopped-world`).
    pub fn map_words(&mut self, extent: Extent, mapper: &mut WordMapper<'_>) {
        let mut mapped_sets = FxHashSet::default();
        for site in self.sites_in(extent) {
            let record = &mut self.sites[site];
            record.map_words(mapper);
            if let Some(counters) = self.counters.get_mut(&site) {
                counters.map_words(mapper);
            }
            if let Some(set) = record.set
                && mapped_sets.insert(set)
                && self.sets.map_words(set, mapper, &mut self.draft)
            {
                for sharer in self.sites.list(self.sets.first_site(set)) {
                    self.cells.get(sharer).publish(self.sets.get_to_publish(Some(set)));
                }
            }
        }
    }

    /// Starts keeping track of young words. All that the sites have now count as young.
    pub fn start_young_words(&mut self) {
        self.young.start();
        for site in self.sites_in(Extent::All) {
            let words = self.words_of(site);
            self.young.add(site, || words);
        }
    }

    pub fn young_words(&mut self) -> &mut YoungWords<SiteIndex> {
        &mut self.young
    }

    /// All the VM's words that the site has, in order. There are none to list unless young words
    /// are being kept.
    #[inline]
    pub(super) fn words_of(&self, site: SiteIndex) -> Vec<Word> {
        if !self.young.is_started() {
            return Vec::new();
        }
        list_words(self.family.second_word, |mapper| {
            self.sites[site].clone().map_words(mapper);
            self.case_set(site).cases().show_words(mapper);
        })
    }
}
