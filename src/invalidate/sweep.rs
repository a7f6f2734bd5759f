//! Sweeps: editing or listing all of a family's answers that a selection selects (rule `invalidation-completes`).
//!
//! Each goes through the history, then the hashed tables, then the shards, then the watches. An
//! answer moves only forwards in that order, so none can get behind a sweep.

use crate::cache::{Input, SiteCell};
use crate::engine::EngineCore;
use crate::family::{Editor, FamilyCore};
use crate::id::SiteIndex;
use crate::observe::{Affected, Case, Cause, Event};
use crate::os::{Host, Os};
use crate::selection::{Replacement, Selection};
use crate::sync::Ordering;

/// The most sites that a sweep edits before it lets go of their shard.
const SITES_PER_STEP: usize = if Host::IS_MODEL { 1 } else { 128 };

/// An edit of one family's answers. The caller then settles the engine's clock.
pub struct Sweep<'a> {
    pub engine: &'a EngineCore,
    pub family: &'a FamilyCore,
    pub swept: &'a mut Swept,
}

/// What sweeps have changed.
#[derive(Debug, Default)]
pub struct Swept {
    /// Each site whose cases changed, perhaps more than once.
    pub sites: Vec<Affected>,
    /// The user word of each watch that fired.
    pub watches: Vec<u64>,
    /// If there is a list, the sweep is part of a larger edit, and leaves its events here.
    pub held_events: Option<Vec<Event>>,
}

pub fn affected(Event { site, user_word, .. }: Event) -> Affected {
    Affected { site, user_word }
}

impl Sweep<'_> {
    pub fn invalidate(self, selection: &Selection, cause: Cause) {
        let family = self.family;
        let counted_early =
            mutant!("shards-counted-unlocked").then(|| family.shards().count() as u8);
        let mut state = family.state.lock();
        family.overtake(&mut state, selection);
        state.by_cause[cause as usize] += 1;
        if !mutant!("tables-swept-last") {
            state.tables.remove(selection, |_| ());
        }
        let shards = counted_early.unwrap_or(state.shard_count);
        drop(state);
        self.edit_sites(shards, selection, || Input::Invalidate(selection, cause));
        if mutant!("tables-swept-last") {
            family.state.lock().tables.remove(selection, |_| ());
        }
    }

    /// Replaces the actions in `selection`, which is a target or an action, and keeps the cases.
    pub fn retarget(self, selection: &Selection, new: Replacement) {
        // With no room for more garbage, the answers go instead.
        let new = Some(new).filter(|_| !self.engine.garbage.is_over_limit());
        let mut state = self.family.state.lock();
        let (family, seen) = (self.family, self.family.overtake(&mut state, selection));
        state.retargets += 1;
        let mut removed = Vec::new();
        state.tables.remove(selection, |old| {
            removed.extend(new.map(|new| {
                (old.selector, old.case.key, new.of(old.case.action), old.tokens.clone())
            }));
        });
        for (selector, key, action, tokens) in removed {
            state.tables.add(selector, key, action, &tokens);
        }
        let shards = state.shard_count;
        drop(state);
        // A later sweep may be past this shard already, and would not see the new action arrive.
        let is_overtaken = |&new: &Replacement| {
            !mutant!("retarget-ignores-later-sweeps")
                && family.invalidations.load(Ordering::Acquire) != seen
                && family.state.lock().history.overtook(seen, |later| later.may_name(new))
        };
        self.edit_sites(shards, selection, || {
            Input::Retarget(selection, new.filter(|it| !is_overtaken(it)))
        });
    }

    /// Takes a step in each shard in turn, so that a miss finds its own unlocked most of the time.
    /// `input` is asked for each step, with its shard locked. The watches come last.
    fn edit_sites<'f>(self, shards: u8, selection: &Selection, input: impl Fn() -> Input<'f>) {
        let Sweep { engine, family, swept: Swept { sites: list, watches, held_events } } = self;
        let mut step = |editor: &mut Editor<'_>, sites: &mut Vec<SiteIndex>| {
            let input = input();
            for site in sites.drain(sites.len().saturating_sub(SITES_PER_STEP)..) {
                // Since the last step it may have changed, or gone and left its slot to another.
                if (editor.shard.cache.is_live(site) || mutant!("sweep-trusts-its-list"))
                    && let Some(event) = &editor.apply(site, input)
                {
                    list.push(Affected { site: event.site, user_word: event.user_word });
                }
            }
            !sites.is_empty()
        };
        engine.with_events(|events| {
            if mutant!("watches-swept-first") {
                family.state.lock().fire_watches(engine, selection, watches);
            }
            let mut unfinished = Vec::new();
            for shard in 0..shards {
                let mut editor = Editor::lock(engine, family, shard, events);
                let mut sites = editor.shard.cache.sites_with(selection);
                if !sites.is_empty() && step(&mut editor, &mut sites) {
                    unfinished.push((shard, sites));
                }
            }
            while !unfinished.is_empty() {
                unfinished.retain_mut(|(shard, sites)| {
                    family.shard(*shard).unlisted().give_way();
                    engine.linker.give_way();
                    step(&mut Editor::lock(engine, family, *shard, events), sites)
                });
            }
            if mutant!("watches-fired-unlocked") {
                let found = family.state.lock().watches.take_matching(selection);
                watches.extend(
                    found.iter().filter(|it| engine.linker.lock().fire(it)).map(|it| it.user_word),
                );
            } else if !mutant!("watches-swept-first") {
                family.state.lock().fire_watches(engine, selection, watches);
            }
            if let (Some(held), Some(events)) = (held_events, events) {
                held.append(events);
            }
        });
    }

    /// Removes the site's cases, and all that it could find in the hashed table, now or later.
    pub fn invalidate_site(self, site: &SiteCell) {
        self.family.edit(self.engine, site.shard(), |editor| {
            let (selection, mut state) = (editor.reach_of(site.slot()), self.family.state.lock());
            self.family.overtake(&mut state, &selection);
            state.by_cause[Cause::Site as usize] += 1;
            state.tables.remove(&selection, |_| ());
            state.fire_watches(self.engine, &selection, &mut self.swept.watches);
            drop(state);
            let applied =
                editor.apply(site.slot(), Input::Invalidate(&Selection::All, Cause::Site));
            self.swept.sites.extend(applied.map(affected));
        });
    }

    pub fn reset(self, site: &SiteCell) {
        self.family.edit(self.engine, site.shard(), |editor| {
            self.family.overtake(&mut self.family.state.lock(), &editor.reach_of(site.slot()));
            self.swept.sites.extend(editor.apply(site.slot(), Input::Reset).map(affected));
            editor.shard.cache.clear_counts(site.slot());
        });
    }
}

impl Editor<'_> {
    /// The answers that the site could ever be given.
    fn reach_of(&self, site: SiteIndex) -> Selection {
        let miss_site = self.shard.cache.miss_site(site);
        let selector = miss_site.selector;
        miss_site
            .fixed_key
            .map_or(Selection::Selector(selector), |key| Selection::Pair { selector, key })
    }
}

impl FamilyCore {
    /// Every distinct cached or watched answer. Those being resolved are not among them, and may hold words
    /// that the caller is about to move or free, so they will not be cached.
    pub fn answers(&self) -> Vec<Case> {
        let (mut cases, mut state) = (Vec::new(), self.state.lock());
        let stamp = self.overtake(&mut state, &Selection::All);
        if !mutant!("tables-listed-last") {
            state.tables.list_answers(&mut cases);
        }
        let shards = state.shard_count;
        drop(state);
        (0..shards).for_each(|shard| self.shard(shard).lock().cache.list_answers(&mut cases));
        if mutant!("tables-listed-last") {
            self.state.lock().tables.list_answers(&mut cases);
        }
        self.state.lock().watches.list_answers(&mut cases);
        cases.sort_unstable_by_key(|case| (case.selector, case.keys(), case.action.sort_key()));
        cases.dedup();
        cases.iter_mut().for_each(|case| case.stamp = stamp);
        cases
    }
}
