//! One shard's sites, and the carrying out of what the policy decides for them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::case_set::{CaseSet, Cases, SetKind};
use super::case_sets::CaseSets;
use super::counters::Counters;
use super::draft::Draft;
use super::policy::{self, FamilyRules, Input, Transition};
use super::sites::{SiteCell, SiteCells, SiteRecord, SiteSpec};
use crate::id::{CaseSetId, MissSite, ShardId, SiteIndex, SiteRef};
use crate::observe::{Case, Event, Profile, Reason, STATES, SiteState, Stats};
use crate::os::{Host, Os};
use crate::selection::{Selection, Subject};
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::stubs::key::Keys;
use crate::stubs::plan::Otherwise;
use crate::sync::{Garbage, Retired, Tick};
use crate::util::shrink::shrink_map;
use crate::util::slab::Slab;
use crate::words::Words;

/// Sites that are made together are run together, by one thread as often as not. So a shard takes
/// this many before the next has its turn, and two threads seldom want the same lock or cache lines.
const SITES_PER_TURN: usize = if Host::IS_MODEL { 1 } else { 256 };

/// What a site that missed knows already.
pub enum Recalled {
    /// Its word was behind its cases, another thread got there first, or it only wanted to count
    /// a new receiver.
    Action(Action),
    /// The family's hashed table may have the answer.
    AskTable,
    Nothing,
}

/// What [`SiteCache::apply`] did.
pub struct Applied {
    /// If the site's cases changed.
    pub event: Option<Event>,
    /// It has stopped probing its selector's table.
    pub left_table: bool,
    /// The answer belongs in the hashed table, under this key.
    pub table_key: Option<Keys>,
}

pub struct SiteCache {
    sites: Slab<SiteIndex, SiteRecord>,
    cells: SiteCells,
    sets: CaseSets,
    counters: FxHashMap<SiteIndex, Counters>,
    dropped_counters: Retired<Counters>,
    draft: Draft,
    by_state: [u64; STATES],
    storms: u64,
    shard: ShardId,
    rules: FamilyRules,
    garbage: Arc<Garbage>,
}

impl SiteCache {
    pub fn new(shard: ShardId, rules: FamilyRules, garbage: Arc<Garbage>) -> SiteCache {
        let (sites, cells, counters, dropped_counters, draft, by_state) = Default::default();
        let (sets, storms) = (CaseSets::new(), 0);
        SiteCache {
            sites,
            cells,
            sets,
            counters,
            dropped_counters,
            draft,
            by_state,
            storms,
            shard,
            rules,
            garbage,
        }
    }

    /// `serial` is the engine's count of sites.
    pub fn create(&mut self, spec: &SiteSpec, serial: u64) -> &SiteCell {
        let slot = self.sites.insert(SiteRecord::new(spec));
        self.by_state[SiteState::Unlinked as usize] += 1;
        let cell = self.cells.get_or_make(slot, self.sets.get(None));
        cell.occupy(serial, self.shard.number);
        cell
    }

    /// Whether the family's next site should go to another shard.
    pub fn has_had_its_turn(&self) -> bool {
        self.sites.has_no_gaps() && self.sites.len().is_multiple_of(SITES_PER_TURN)
    }

    pub fn has_handle(&self, site: SiteIndex) -> bool {
        self.sites[site].has_handle
    }

    pub fn binds(&self, site: SiteIndex) -> bool {
        self.sites[site].options(self.rules).binds
    }

    pub fn drop_handle(&mut self, site: SiteIndex) {
        self.sites[site].has_handle = false;
    }

    /// Nothing waits for a grace period here: a lookup needs a handle, machine code never reads a
    /// record, and a miss finds its site again by id.
    pub fn free(&mut self, site: SiteIndex) {
        self.by_state[self.state(site) as usize] -= 1;
        self.move_site(site, self.sites[site].set, None, false);
        if let Some(counters) = self.counters.remove(&site).filter(Counters::is_shared) {
            let bytes = counters.heap_bytes();
            self.dropped_counters.push(counters, bytes, &self.garbage);
        }
        self.cells.get(site).vacate();
        self.sites.remove(site);
    }

    pub fn is_live(&self, site: SiteIndex) -> bool {
        self.sites.get(site).is_some()
    }

    /// The site's slot, unless it has been freed.
    #[inline]
    pub fn find(&self, site: SiteRef) -> Option<SiteIndex> {
        (self.cells.find(site.slot)?.id() == site.id).then_some(site.slot)
    }

    #[inline(always)]
    pub fn miss_site(&self, slot: SiteIndex) -> MissSite {
        let record = &self.sites[slot];
        let options = record.options(self.rules);
        MissSite {
            site: Some(SiteRef { shard: self.shard, slot, id: self.cells.get(slot).id() }),
            selector: options.selector,
            user_word: record.user_word,
            fixed_key: options.fixed_key(),
        }
    }

    #[inline]
    pub fn case_set(&self, site: SiteIndex) -> &CaseSet {
        self.sets.get(self.sites[site].set)
    }

    fn state(&self, site: SiteIndex) -> SiteState {
        state(self.case_set(site).cases(), self.sites[site].options(self.rules).route)
    }

    #[inline(always)]
    pub fn recall(&self, site: SiteIndex, key: Keys) -> Recalled {
        let cases = self.sites[site].set.map(|id| self.sets.get(Some(id)).cases());
        let Some(cases) = cases else {
            self.cells.get(site).count_miss();
            return Recalled::Nothing;
        };
        match (cases.kind(), cases.action_for(key)) {
            (SetKind::Bound { action, .. }, _) | (SetKind::Chain, Some(action)) => {
                Recalled::Action(action)
            }
            (SetKind::Chain, None) => {
                self.cells.get(site).count_miss();
                Recalled::Nothing
            }
            // A case that is not a guard is only history. Copied to the shared table, it could
            // undo the invalidation of another site.
            (SetKind::Megamorphic, Some(action)) if cases.guards(key) => Recalled::Action(action),
            (SetKind::Megamorphic, _) => Recalled::AskTable,
        }
    }

    /// Whether the site is megamorphic, and has nothing more to learn of its receivers.
    #[inline(always)]
    pub fn relies_on_table(&self, site: SiteIndex) -> bool {
        let SiteRecord { policy_state, set, .. } = self.sites[site];
        !policy_state.counting && set.is_some() && self.sets.get(set).cases().table().is_some()
    }

    /// Counts a call that missed.
    #[inline]
    pub fn count(&mut self, site: SiteIndex, key: Keys) {
        if self.sites[site].policy_state.counting {
            self.counters.entry(site).or_default().count(key);
        }
    }

    /// The calls of each case, and those of other receivers, if the site has counted any.
    pub fn calls(&self, site: SiteIndex) -> Option<(Vec<u64>, u64)> {
        let counters = self.counters.get(&site)?;
        let cases = self.case_set(site).cases().list.iter();
        Some((cases.map(|case| counters.calls(Some(case.key))).collect(), counters.calls(None)))
    }

    pub fn clear_counts(&mut self, site: SiteIndex) {
        self.counters.get(&site).into_iter().for_each(Counters::clear);
    }

    /// Moves the site to wherever the policy says that `input` leads. If it starts to probe its
    /// selector's table, `acquire_table` is asked for that.
    #[inline(always)]
    pub fn apply(
        &mut self,
        site: SiteIndex,
        input: Input<'_>,
        acquire_table: impl FnOnce(u64) -> u64,
    ) -> Applied {
        // Most misses are at unlinked sites, for which the compiler can leave out most of the work.
        match (self.sites[site].set, input) {
            (None, Input::Answer { .. }) => self.apply_to(site, None, input, acquire_table),
            (set, _) => self.apply_to(site, set, input, acquire_table),
        }
    }

    #[inline(always)]
    fn apply_to(
        &mut self,
        site: SiteIndex,
        old_set: Option<CaseSetId>,
        input: Input<'_>,
        acquire_table: impl FnOnce(u64) -> u64,
    ) -> Applied {
        let (record, draft) = (&mut self.sites[site], &mut self.draft);
        let options = record.options(self.rules);
        let old = old_set.map_or(Cases::UNLINKED, |id| self.sets.get(Some(id)).cases());
        let Transition { policy_state, reason, table_key } =
            policy::transition(&options, record.policy_state, old, input, draft);
        record.policy_state = policy_state;
        let unchanged = Applied { event: None, left_table: false, table_key };
        let Some(reason) = reason else { return unchanged };

        if let Otherwise::Megamorphic(_) = draft.extras.otherwise {
            draft.extras.table = old.table().unwrap_or_else(|| acquire_table(options.selector));
        }
        if policy_state.counting {
            self.counters.entry(site).or_default().count_in(draft);
        } else if let Some(paused) = self.counters.get_mut(&site) {
            paused.follow(draft.cases());
        }
        let new = draft.cases();
        // Two unlinked sets can differ, since a draft has a selector and the shared one has none.
        if reason != Reason::Miss && (old == new || (old.is_unlinked() && new.is_unlinked())) {
            return unchanged;
        }
        let (from, to) = (state(old, options.route), state(new, options.route));
        self.by_state[from as usize] -= 1;
        self.by_state[to as usize] += 1;
        self.storms += u64::from(reason == Reason::Storm);
        record.patches = record.patches.saturating_add((old.plan() != new.plan()).into());
        let left_table = old.table().is_some() && new.table().is_none();

        record.set = (!new.is_unlinked())
            .then(|| self.sets.intern(new, self.rules.second_word, &self.garbage));
        let (new_set, user_word, selector) = (record.set, record.user_word, options.selector);
        let site = self.move_site(site, old_set, new_set, reason == Reason::Miss).id();
        Applied {
            event: Some(Event { site, user_word, selector, from, to, reason }),
            left_table,
            table_key,
        }
    }

    #[inline(always)]
    fn move_site(
        &mut self,
        site: SiteIndex,
        old: Option<CaseSetId>,
        new: Option<CaseSetId>,
        may_return: bool,
    ) -> &SiteCell {
        let cell = self.cells.get(site);
        cell.publish(self.sets.get(new));
        if let Some(old) = old {
            self.sets.leave(old, &mut self.sites, site, may_return, &self.garbage);
        }
        if let Some(new) = new {
            self.sets.join(new, &mut self.sites, site);
        }
        cell
    }

    /// The sites that may have an answer in `selection`.
    pub fn sites_with(&mut self, selection: &Selection) -> Vec<SiteIndex> {
        let second_word = self.rules.second_word;
        // The index knows only one half of a pair, and has a selector's sets even if they have no
        // answer. Other tests are left to the sweep, which is in steps.
        self.sites_of_sets(selection, |cases| {
            cases.answers().any(|(key, action)| {
                let subject = Subject { selector: cases.selector, key, second_word };
                !matches!(selection, Selection::Pair { .. })
                    || selection.matches(subject, action, [].into_iter())
            })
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
        for (cases, first) in self.sets.find(selection) {
            if is_wanted(cases) {
                sites.extend(self.sites.list(first));
            }
        }
        sites
    }

    /// The sites that `is_wanted` accepts by their selector and route.
    pub fn sites_made_for(&mut self, is_wanted: impl Fn(u64, Route) -> bool) -> Vec<SiteIndex> {
        let mut found = Vec::new();
        self.sites.for_each_mut(|slot, site| {
            let options = site.options(self.rules);
            found.extend(is_wanted(options.selector, options.route).then_some(slot));
        });
        found
    }

    /// No lookup may be in progress, if any word moves (rule `stopped-world`).
    pub fn relocate(&mut self, words: &mut Words) {
        let has_new_sets = self.sets.relocate(words, &mut self.draft);
        self.sites.for_each_mut(|slot, site| {
            site.relocate(self.rules, words);
            if has_new_sets {
                self.cells.get(slot).publish(self.sets.get(site.set));
            }
        });
        self.counters.values_mut().for_each(|counters| counters.relocate(words));
    }

    /// Adds every answer that a site has.
    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        for (cases, _) in self.sets.find(&Selection::All) {
            list.extend(cases.answers().map(|(key, action)| Case::of(cases.selector, key, action)));
        }
    }

    pub fn profile(&self, site: SiteIndex, stamp: u64) -> Profile {
        let (record, cases) = (&self.sites[site], self.case_set(site).cases());
        let counters = self.counters.get(&site);
        let calls =
            |key| counters.map(|it| it.calls(key)).or(record.policy_state.counting.then_some(0));
        let case =
            |key, action, calls| Case { calls, stamp, ..Case::of(cases.selector, key, action) };
        Profile {
            state: self.state(site),
            cases: match (cases.binding(), cases.list) {
                (Some((key, action)), []) => vec![case(key, action, calls(None).and(Some(0)))],
                (_, list) => {
                    list.iter().map(|it| case(it.key, it.action, calls(Some(it.key)))).collect()
                }
            },
            other_calls: calls(None),
            misses: self.cells.get(site).misses().into(),
            patches: record.patches.into(),
        }
    }

    /// Returns whether the records of sites have shrunk, which is when lists by site are worth
    /// shrinking too.
    pub fn reclaim(&mut self, epoch: Tick) -> bool {
        self.sets.reclaim(epoch, &self.garbage);
        self.dropped_counters.reclaim(epoch, &self.garbage);
        shrink_map(&mut self.counters);
        let has_shrunk = self.sites.shrink();
        if has_shrunk {
            self.cells.shrink();
        }
        has_shrunk
    }

    /// Whether anything waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        self.sets.has_garbage() || !self.dropped_counters.is_empty()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.sites.iter_mut().zip(self.by_state).for_each(|(total, own)| *total += own);
        stats.storms += self.storms;
    }
}

#[inline(always)]
fn state(cases: Cases<'_>, route: Route) -> SiteState {
    match (cases.kind(), cases.list.len(), route) {
        (SetKind::Chain, 0, _) => SiteState::Unlinked,
        (SetKind::Chain, 1, _) => SiteState::Monomorphic,
        (SetKind::Chain, _, _) => SiteState::Polymorphic,
        (SetKind::Bound { .. }, _, _) => SiteState::Bound,
        (SetKind::Megamorphic, _, Route::Vtable { .. }) => SiteState::Vtable,
        (SetKind::Megamorphic, _, Route::Itable { .. }) => SiteState::Itable,
        (SetKind::Megamorphic, _, _) => SiteState::Hashed,
    }
}
