//! A *sweep*: going through all the places where a family keeps answers, to remove or change some.
//!
//! A sweep takes a family's locks in turn, and never all at once. So misses go on meanwhile, and
//! move answers from one place to another. The sweep still finds every answer, because an answer
//! only ever moves to the right here, though it may skip a place. The sweep visits the places in
//! the same order (rule `invalidation-completes`):
//!
//! ```text
//! a resolver ──▶ the hashed tables ──▶ the sites, shard by shard ──▶ the watches
//! ```
//!
//! | an answer that races with the sweep | why it does not survive |
//! |---|---|
//! | is still in a resolver | The sweep first adds itself to the *history*, which a miss reads before it caches anything. |
//! | is being copied from a table to a site | The miss holds the site's shard throughout, so the sweep finds it in the table or in the site. |
//! | is being copied from a site to a watch | The watches come last, and a watch reads the history too. |
//! | is being forgotten by a site that has shown it | It joins the watches' conditions while the site's shard is held. |
//!
//! Removing a case is enough to stop calls to it, because no patch point leads to a stub with a
//! case that its site lacks: see `link/relink.rs`.

use crate::cache::{Input, SiteCell, SiteRules};
use crate::family::{FamilyCore, Shard};
use crate::id::{SiteId, SiteIndex, SiteRef};
use crate::observe::{Affected, Case, Cause, Event};
use crate::os::{Host, Os};
use crate::selection::{Replacement, Selection};
use crate::watch::Assumer;
use crate::words::Extent;

/// The most sites that a sweep changes before it lets go of their shard, so that a large
/// invalidation does not hold up misses for long.
const SITES_PER_STEP: usize = if Host::IS_MODEL { 1 } else { 128 };

/// The changes that a [`Batch`](super::Batch) makes to one family. The batch then waits for a
/// barrier.
pub struct Sweep<'a> {
    family: &'a FamilyCore,
    /// An event for each change of a site.
    pub(super) events: Vec<Event>,
    /// The user word of each watch that has fired.
    pub(super) fired: Vec<u64>,
    /// The sites that had forgotten a selected answer, after showing it in their profiles.
    forgetful: Vec<SiteRef>,
}

/// What a sweep does to the answers that it selects in sites.
#[derive(Clone, Copy)]
enum Edit {
    Invalidate(Cause),
    /// `invalidations_seen` is the family's count of invalidations, this one included.
    Retarget {
        replacement: Option<Replacement>,
        invalidations_seen: u64,
    },
}

impl<'a> Sweep<'a> {
    pub(super) fn new(family: &'a FamilyCore) -> Sweep<'a> {
        Sweep { family, events: Vec::new(), fired: Vec::new(), forgetful: Vec::new() }
    }

    /// The sites to report. One may come twice.
    pub(super) fn affected(&self) -> Vec<Affected> {
        let changed = |event: &Event| Affected { site: event.site, user_word: event.user_word };
        let mut affected = Vec::from_iter(self.events.iter().map(changed));
        for &site in &self.forgetful {
            let shard = self.family.lock_shard(site.shard);
            if let Some(index) = shard.cache.find(site) {
                let user_word = shard.cache.miss_site(index).user_word;
                affected.push(Affected { site: site.id, user_word });
            }
        }
        affected
    }

    pub fn family(&self) -> &'a FamilyCore {
        self.family
    }

    /// Removes the answers in `selection`.
    pub fn invalidate(&mut self, selection: &Selection, cause: Cause) {
        let edit = Edit::Invalidate(cause);
        mutant!("shards-counted-unlocked", {
            let shard_count = self.family.shard_count();
            self.invalidate_tables(selection, cause);
            return self.sweep_sites_and_watches(shard_count, selection, edit);
        });
        let shard_count = self.invalidate_tables(selection, cause);
        self.sweep_sites_and_watches(shard_count, selection, edit);
        mutant!("tables-swept-last", {
            self.family.lock().tables.remove(selection);
        });
    }

    /// The part of an invalidation that is done under the family's lock: the resolvers, and then
    /// the tables. Returns the number of shards to sweep. A shard that is made later can have only
    /// answers that are newer than the invalidation.
    fn invalidate_tables(&self, selection: &Selection, cause: Cause) -> u8 {
        let family = self.family;
        let mut state = family.lock();
        family.add_to_history(&mut state, selection);
        state.by_cause[cause as usize] += 1;
        safeguard!("tables-swept-last", state.tables.remove(selection));
        family.shard_count()
    }

    /// Gives the answers in `selection` other actions, and keeps their cases. The selection is a
    /// target or an action.
    pub fn retarget(&mut self, selection: &Selection, replacement: Replacement) {
        let family = self.family;
        // Each changed answer leaves garbage. If there is no room for more, the answers are removed
        // instead.
        let replacement =
            if family.shared().garbage.is_over_limit() { None } else { Some(replacement) };

        let mut state = family.lock();
        let invalidations_seen = family.add_to_history(&mut state, selection);
        state.retargets += 1;
        match replacement {
            Some(replacement) => state.tables.retarget(selection, replacement),
            None => drop(state.tables.remove(selection)),
        }
        let shard_count = family.shard_count();
        drop(state);

        let edit = Edit::Retarget { replacement, invalidations_seen };
        self.sweep_sites_and_watches(shard_count, selection, edit);
    }

    fn sweep_sites_and_watches(&mut self, shard_count: u8, selection: &Selection, edit: Edit) {
        mutant!("watches-swept-first", {
            self.end_conditions(selection, None);
            return self.sweep_sites(shard_count, selection, edit);
        });
        self.sweep_sites(shard_count, selection, edit);
        self.end_conditions(selection, None);
    }

    /// Takes one step in each shard in turn, so that a miss finds its own shard unlocked most of
    /// the time.
    fn sweep_sites(&mut self, shard_count: u8, selection: &Selection, edit: Edit) {
        let family = self.family;
        let mut unfinished = Vec::new();
        for number in 0..shard_count {
            let mut shard = family.lock_shard(number);
            let mut sites = shard.cache.sites_with(selection);
            if !sites.is_empty() {
                self.step(&mut shard, &mut sites, selection, edit);
            }
            if !sites.is_empty() {
                unfinished.push((number, sites));
            }
        }
        while !unfinished.is_empty() {
            for (number, sites) in &mut unfinished {
                family.give_way(*number);
                self.step(&mut family.lock_shard(*number), sites, selection, edit);
            }
            unfinished.retain(|(_, sites)| !sites.is_empty());
        }
    }

    /// Edits some of `sites`, and takes those off the list. Each site that changes is relinked at
    /// once, so that its patch points and slots no longer lead to a removed answer.
    fn step(
        &mut self,
        shard: &mut Shard,
        sites: &mut Vec<SiteIndex>,
        selection: &Selection,
        edit: Edit,
    ) {
        let input = match edit {
            Edit::Invalidate(cause) => Input::Invalidate(selection, cause),
            Edit::Retarget { replacement, invalidations_seen } => Input::Retarget(
                selection,
                replacement.filter(|&replacement| {
                    !self.is_retarget_superseded(replacement, invalidations_seen)
                }),
            ),
        };
        for site in sites.drain(sites.len().saturating_sub(SITES_PER_STEP)..) {
            // Since the list was made, the site may have been freed, or its index given to another.
            // The policy tests the answers of whichever site is there now.
            if safeguard!("sweep-trusts-its-list", shard.cache.is_live(site), mutant = true) {
                self.events.extend(shard.change(self.family, site, input));
            }
        }
    }

    /// Whether an invalidation after the first `invalidations_seen` could select the actions that a
    /// retarget is about to put in a shard. That sweep may be past the shard already, and would not
    /// see them arrive.
    fn is_retarget_superseded(&self, replacement: Replacement, invalidations_seen: u64) -> bool {
        mutant!("retarget-ignores-later-sweeps", { return false });
        if self.family.invalidations() == invalidations_seen {
            return false;
        }
        let history = &self.family.lock().history;
        history.any_since(invalidations_seen, |later| later.may_select_result_of(replacement))
    }

    /// Fires the watches that hold something in `selection` (rule `watches`), and notes the sites
    /// that have forgotten something in it: all of them, or only `one_site`.
    fn end_conditions(&mut self, selection: &Selection, one_site: Option<SiteId>) {
        // The family's lock is held until their watchpoints are closed. Otherwise a second
        // invalidation of the same answer would find no watch left, and could return while a
        // watchpoint was still open.
        let mut state = self.family.lock();
        let assumers = state.conditions.take_matching(selection, one_site);
        mutant!("watches-fired-unlocked", { drop(state) });
        for assumer in assumers {
            match assumer {
                Assumer::Watch(watch) => {
                    if self.family.linker().fire(&watch) {
                        self.fired.push(watch.user_word);
                    }
                }
                Assumer::Site(site) => self.forgetful.push(site),
            }
        }
    }

    /// Removes all of one site's cases, and all that it could find in the hashed table.
    pub fn invalidate_site(&mut self, cell: &SiteCell) {
        let family = self.family;
        // The shard is locked throughout, so the site cannot gain an answer and the order does not
        // matter.
        let mut shard = family.lock_shard(cell.shard());
        let selection = all_answers_for(shard.cache.rules(cell.index()));
        self.invalidate_tables(&selection, Cause::Site);
        self.end_conditions(&selection, Some(cell.id()));
        self.events.extend(shard.change(
            family,
            cell.index(),
            Input::Invalidate(&Selection::All, Cause::Site),
        ));
    }

    /// Makes one site unlinked, with no counts and no forgotten cases. The hashed table and the
    /// watches keep their answers.
    pub fn reset(&mut self, cell: &SiteCell) {
        let family = self.family;
        let mut shard = family.lock_shard(cell.shard());
        // An answer that is being resolved must not link the site again after the reset has
        // returned.
        let selection = all_answers_for(shard.cache.rules(cell.index()));
        family.add_to_history(&mut family.lock(), &selection);
        self.events.extend(shard.change(family, cell.index(), Input::Reset));
        shard.cache.clear_counts(cell.index());
        family.lock().conditions.remove_forgotten(cell.id());
    }
}

/// What only a relocation does. The world is stopped then, so these need not mind the order of a
/// sweep.
impl Sweep<'_> {
    /// Keeps every answer that is being resolved from being cached.
    pub fn overtake_everything(&mut self) {
        self.family.add_to_history(&mut self.family.lock(), &Selection::All);
    }

    /// Makes unlinked each site in `extent` for whose [`SiteRules`] `is_wanted` returns true.
    pub fn reset_sites(&mut self, extent: Extent, is_wanted: impl Fn(&SiteRules) -> bool) {
        for number in 0..self.family.shard_count() {
            let mut shard = self.family.lock_shard(number);
            for site in shard.cache.sites_in(extent) {
                if is_wanted(shard.cache.rules(site)) {
                    self.events.extend(shard.change(self.family, site, Input::Reset));
                }
            }
        }
    }

    /// Replaces the user word in each event so far.
    pub fn map_user_words(&mut self, map: impl Fn(u64) -> u64) {
        for event in &mut self.events {
            event.user_word = map(event.user_word);
        }
    }
}

/// Every answer that a site with these rules could ever be given.
fn all_answers_for(site: &SiteRules) -> Selection {
    match site.fixed_key() {
        Some(key) => Selection::Pair { selector: site.selector, key },
        None => Selection::Selector(site.selector),
    }
}

/// Every distinct answer that the family has cached or watched, found in the order of a sweep. It
/// removes none, but it does keep some from being cached.
///
/// An answer that is being resolved meanwhile is not in the list, and may hold words that the
/// caller is about to move or free. So this overtakes all of those, as an invalidation of
/// everything would.
pub(super) fn list_answers(family: &FamilyCore) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut state = family.lock();
    let stamp = family.add_to_history(&mut state, &Selection::All);
    safeguard!("tables-listed-last", state.tables.list_answers(&mut cases));
    let shard_count = family.shard_count();
    drop(state);

    for number in 0..shard_count {
        family.lock_shard(number).cache.list_answers(&mut cases);
    }
    let mut state = family.lock();
    state.conditions.list_answers(&mut cases);
    mutant!("tables-listed-last", { state.tables.list_answers(&mut cases) });
    drop(state);

    cases.sort_unstable_by_key(|case| (case.selector, case.keys(), case.action.sort_key()));
    cases.dedup();
    for case in &mut cases {
        case.stamp = stamp;
    }
    cases
}
