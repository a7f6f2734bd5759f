//! Questions about all of one shard's sites: which have an answer, and what they add up to.

use super::SiteCache;
use crate::cache::case_set::Cases;
use crate::id::SiteIndex;
use crate::observe::{Case, Stats};
use crate::selection::{Selection, Subject};

impl SiteCache {
    /// The sites that may have an answer in `selection`. The policy makes the exact test.
    pub fn sites_with(&mut self, selection: &Selection) -> Vec<SiteIndex> {
        let second_word = self.family.second_word;
        self.sites_of_sets(selection, |cases| {
            // The index also gives a selector's sets that have no answer, and for a pair it knows
            // only one half. One such set can have any number of sites, so those are left out here.
            let mut answers = cases.answers();
            match selection {
                Selection::Pair { .. } => answers.any(|(key, action)| {
                    selection.matches(
                        Subject { selector: cases.selector, key, second_word },
                        action,
                        std::iter::empty(),
                    )
                }),
                _ => answers.next().is_some(),
            }
        })
    }

    /// The sites that probe the hashed table of `selector`.
    pub fn sites_probing(&mut self, selector: u64) -> Vec<SiteIndex> {
        let probes = |cases: Cases<'_>| cases.selector == selector && cases.table().is_some();
        self.sites_of_sets(&Selection::Selector(selector), probes)
    }

    /// The sites of each case set that the index has for `selection`, and that `is_wanted` accepts.
    fn sites_of_sets(
        &mut self,
        selection: &Selection,
        is_wanted: impl Fn(Cases<'_>) -> bool,
    ) -> Vec<SiteIndex> {
        let mut sites = Vec::new();
        for (cases, first_site) in self.sets.find(selection) {
            if is_wanted(cases) {
                sites.extend(self.sites.list(first_site));
            }
        }
        sites
    }

    /// Adds to `list` every answer that a site has.
    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        for (cases, _) in self.sets.find(&Selection::All) {
            list.extend(cases.answers().map(|(key, action)| Case::of(cases.selector, key, action)));
        }
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        for (total, own) in stats.sites.iter_mut().zip(self.by_state) {
            *total += own;
        }
        stats.storms += self.storms;
        stats.trials += self.trials;
    }
}
