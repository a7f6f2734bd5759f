//! The locked part of an invalidation: editing records and words (rule 6).

use std::collections::VecDeque;
use std::sync::Arc;

use crate::cache::index::{Filter, Holder};
use crate::cache::tables::Entry;
use crate::runtime::state::{FamilyId, State};
use crate::stubs::action::Exit;
use crate::types::case_set::{Kind, Shape};
use crate::{Action, Affected, Case, Cause, Reason};

/// An answer that took longer than this many invalidations is assumed to be overtaken.
const REMEMBERED: usize = 256;

/// A family's latest invalidations, so that an unrelated one does not keep an answer uncached.
#[derive(Default)]
pub struct History {
    latest: VecDeque<Filter>,
    count: u64,
}

impl History {
    pub fn stamp(&self) -> u64 {
        self.count
    }

    pub fn record(&mut self, filter: Filter) {
        self.latest.truncate(REMEMBERED - 1);
        self.latest.push_front(filter);
        self.count += 1;
    }

    /// Whether an invalidation since `stamp` would have removed the answer, had it been cached.
    pub fn overtook(
        &self,
        stamp: u64,
        selector: u64,
        key: u64,
        exit: Exit,
        tokens: &[u64],
    ) -> bool {
        let since = self.count - stamp;
        let removes = |filter: &Filter| filter.matches(selector, key, exit, tokens.iter().copied());
        since > self.latest.len() as u64 || self.latest.iter().take(since as usize).any(removes)
    }
}

/// What matched a filter.
struct Matches {
    entries: Vec<u32>,
    /// Each site, with the keys of its answers that matched.
    sites: Vec<(u32, Arc<[u64]>)>,
}

fn matching_keys(shape: &Shape, filter: Filter) -> Arc<[u64]> {
    let matches = |&(key, exit): &(u64, Exit)| {
        filter.matches(shape.selector, key, exit, shape.tokens_of(key))
    };
    shape.answers().filter(matches).map(|(key, _)| key).collect()
}

impl State {
    /// Finds the answers in `filter`, and keeps those being resolved from being cached.
    fn claim(&mut self, family: FamilyId, filter: Filter) -> Matches {
        self.family_mut(family).history.record(filter);
        let tables = &self.family(family).tables;
        let mut matches = Matches { entries: Vec::new(), sites: Vec::new() };
        for holder in self.holders(family, filter) {
            match holder {
                Holder::Entry(id) => {
                    let Entry { selector, key, exit, ref tokens } = tables.entries[id];
                    if filter.matches(selector, key, exit, tokens.iter().copied()) {
                        matches.entries.push(id);
                    }
                }
                Holder::Shape(id) => {
                    let interned = &self.shapes.all[id];
                    let keys = matching_keys(&interned.shape, filter);
                    if !keys.is_empty() {
                        let sites = self.sites.records.list(interned.first_site);
                        matches.sites.extend(sites.map(|site| (site, Arc::clone(&keys))));
                    }
                }
            }
        }
        matches
    }

    /// Removes the answers in all of `filters`, as one invalidation of each site that has any.
    pub fn invalidate(
        &mut self,
        family: FamilyId,
        filters: &[Filter],
        cause: Cause,
        affected: &mut Vec<Affected>,
    ) {
        self.stats.invalidations[cause as usize] += 1;
        let mut sites = Vec::new();
        for &filter in filters {
            let matches = self.claim(family, filter);
            for entry in matches.entries {
                self.remove_entry(family, entry);
            }
            sites.extend(matches.sites);
        }
        sites.sort_unstable_by_key(|&(site, _)| site);
        for of_site in sites.chunk_by(|a, b| a.0 == b.0) {
            let keys = of_site.iter().flat_map(|(_, keys)| keys.iter().copied());
            affected.push(self.strike(of_site[0].0, keys, cause));
        }
    }

    /// Keeps answers that are being resolved for `site` from being cached. Returns their filter.
    pub(crate) fn overtake(&mut self, site: u32) -> Filter {
        let record = &self.sites.records[site];
        let (family, selector) = (record.family, record.selector);
        let filter = match record.fixed_key() {
            Some(key) => Filter::Pair { selector, key },
            None => Filter::Selector(selector),
        };
        self.family_mut(family).history.record(filter);
        filter
    }

    /// Removes the site's cases, and all that it could find in the hashed table, now or later.
    pub fn invalidate_site(&mut self, site: u32, affected: &mut Vec<Affected>) {
        self.stats.invalidations[Cause::Site as usize] += 1;
        let (family, filter) = (self.sites.records[site].family, self.overtake(site));
        for holder in self.holders(family, filter) {
            if let Holder::Entry(entry) = holder {
                self.remove_entry(family, entry);
            }
        }
        let keys = matching_keys(self.shape_of(site), Filter::All);
        if !keys.is_empty() {
            affected.push(self.strike(site, keys.iter().copied(), Cause::Site));
        }
    }

    /// Removes `keys` from a site. One that has had to relink too often goes megamorphic.
    fn strike(
        &mut self,
        site: u32,
        keys: impl Iterator<Item = u64> + Clone,
        cause: Cause,
    ) -> Affected {
        let kind = self.shape_of(site).kind;
        // The other cases of a bound site are only being counted.
        let loses_answer = match kind {
            Kind::Bound { key: bound, .. } => keys.clone().any(|key| key == bound),
            Kind::Chain | Kind::Megamorphic => true,
        };
        let record = &mut self.sites.records[site];
        if loses_answer && std::mem::take(&mut record.has_relinked) {
            record.strikes = record.strikes.saturating_add(1);
        }
        let storm = loses_answer && kind != Kind::Megamorphic && self.is_struck_out(site);
        self.stats.storms += u64::from(storm);
        let reason = if storm { Reason::Storm } else { Reason::Invalidated(cause) };
        self.reshape(site, reason, |draft| {
            keys.for_each(|key| draft.remove(key));
            if storm {
                draft.kind = Kind::Megamorphic;
                draft.set_hot(0);
            }
        });
        self.affected(site)
    }

    /// Replaces the exits in `filter`, which is a target or an exit, and keeps the cases.
    pub fn retarget(
        &mut self,
        family: FamilyId,
        filter: Filter,
        replacement: impl Fn(Exit) -> Exit,
        affected: &mut Vec<Affected>,
    ) {
        self.stats.retargets += 1;
        let matches = self.claim(family, filter);
        // With no room for more garbage, the answers go, and the resolver gives the new ones.
        let keep = !self.is_choked();
        for id in matches.entries {
            let entry = self.remove_entry(family, id);
            if keep {
                self.add_entry(family, Entry { exit: replacement(entry.exit), ..entry });
            }
        }
        let map = |exit| match filter.matches(0, 0, exit, std::iter::empty()) {
            true => replacement(exit),
            false => exit,
        };
        for (site, keys) in matches.sites {
            let edit = |draft: &mut Shape| match keep {
                true => draft.map_exits(map),
                false => keys.iter().for_each(|&key| draft.remove(key)),
            };
            if self.reshape(site, Reason::Retarget, edit) {
                affected.push(self.affected(site));
            }
        }
    }

    pub fn affected(&self, site: u32) -> Affected {
        Affected { site: self.sites.cell(site).id(), user_word: self.sites.records[site].user_word }
    }

    /// Every distinct cached answer. Those being resolved are not among them, and may hold words
    /// that the caller is about to move or free, so they will not be cached.
    pub fn snapshot(&mut self, family: FamilyId) -> Vec<Case> {
        self.family_mut(family).history.record(Filter::All);
        let mut cases = Vec::new();
        let mut add = |selector, (key, exit)| {
            cases.push(Case { selector, key, action: Action(exit), calls: None });
        };
        for holder in self.holders(family, Filter::All) {
            match holder {
                Holder::Entry(id) => {
                    let entry = &self.family(family).tables.entries[id];
                    add(entry.selector, (entry.key, entry.exit));
                }
                Holder::Shape(id) => {
                    let shape = self.shapes.get(id);
                    shape.answers().for_each(|answer| add(shape.selector, answer));
                }
            }
        }
        cases.sort_unstable_by_key(|case| {
            let (kind, code, operand) = case.action.0.to_parts();
            (case.selector, case.key, kind as u32, code, operand)
        });
        cases.dedup();
        cases
    }
}
