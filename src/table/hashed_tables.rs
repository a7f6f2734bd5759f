//! All of one family's hashed tables, as their one writer has them.

use std::collections::hash_map::Entry;
use std::num::NonZeroU64;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::admission::{self, Admission};
use super::ages::Ages;
use super::directory::{Directory, DirectoryReader};
use super::garbage::TableGarbage;
use super::lookup_table::{TableAnswer, TableAnswers};
use super::room::Room;
use super::selector_table::SelectorTable;
use super::stub_table::StubTable;
use crate::id::{AnswerId, SiteId};
use crate::observe::{Case, Stats};
use crate::selection::{AnswerIndex, Replacement, Selection, Subject, Term};
use crate::stubs::action::Action;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::{CachedCase, Layout};
use crate::sync::{Garbage, Retired, Round, Tick};
use crate::util::shrink::{room_for, shrink_map};
use crate::words::{WordMapper, WordRole, YoungWords, list_words};

/// What the tables say to a miss.
pub enum TableSearch<'a> {
    Found(&'a TableAnswer),
    /// They lack the answer, and want it.
    Wanted,
    /// They lack the answer, and it is [not worth](super::admission) adding yet.
    Unwanted,
}

/// A table for each selector, and what finds their answers for an invalidation.
pub struct HashedTables {
    by_selector: FxHashMap<u64, SelectorTable>,
    directory: Directory,
    /// The answers of all the tables, and those that wait in `removed`.
    answers: TableAnswers,
    /// Answers that have left their table, and that a lookup may still be reading.
    removed: Retired<AnswerId>,
    /// If keys have one word, an answer is not indexed by its selector: the selector's own table
    /// finds the answers for a selector or a pair.
    index: AnswerIndex<AnswerId>,
    room: Room,
    ages: Ages,
    /// `None` until a table has been wary.
    admission: Option<Box<Admission>>,
    young: YoungWords<AnswerId>,
    /// The number of answers that have been evicted.
    evictions: u64,
    garbage: TableGarbage,
    /// The selectors whose stub tables may be much larger than they need be.
    oversized: FxHashSet<u64>,
    /// The last relocation found garbage over its limit. While that lasts, no stub gets a new
    /// generation, since the next relocation would make that garbage too.
    withholds_generations: bool,
    second_word: SecondWord,
    layout: Arc<Layout>,
}

/// Finding and adding answers.
impl HashedTables {
    /// They hold up to `most_answers`, and no more bytes than the limit on `garbage`.
    pub fn new(
        layout: Arc<Layout>,
        second_word: SecondWord,
        most_answers: usize,
        garbage: Arc<Garbage>,
    ) -> HashedTables {
        HashedTables {
            by_selector: FxHashMap::default(),
            directory: Directory::new(),
            answers: TableAnswers::default(),
            removed: Retired::default(),
            index: AnswerIndex::default(),
            ages: Ages::default(),
            admission: None,
            room: Room::new(most_answers, garbage.limit()),
            young: YoungWords::default(),
            evictions: 0,
            garbage: TableGarbage::new(garbage),
            oversized: FxHashSet::default(),
            withholds_generations: false,
            second_word,
            layout,
        }
    }

    pub fn directory(&self) -> DirectoryReader {
        self.directory.reader()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.hashed_answers += self.room.answers() as u64;
        stats.hashed_bytes += self.room.bytes() as u64;
        stats.evictions += self.evictions;
    }

    /// The answer for a selector and a key, even if it is hidden.
    pub fn get(&self, selector: u64, key: Keys) -> Option<&TableAnswer> {
        let id = self.by_selector.get(&selector)?.for_lookups.get(key, &self.answers)?;
        Some(&self.answers[id])
    }

    /// Looks for the answer that a miss at `site` needs. If that is hidden, it is so no longer.
    #[inline]
    pub fn search(&mut self, site: Option<SiteId>, selector: u64, key: Keys) -> TableSearch<'_> {
        let mut is_wary = !self.room.fits(0);
        if let Some(table) = self.by_selector.get_mut(&selector) {
            if let Some(id) = table.for_lookups.get(key, &self.answers) {
                if table.show(id, &self.answers, &mut self.garbage) {
                    self.ages.note_used(id, self.garbage.engine.round());
                }
                return TableSearch::Found(&self.answers[id]);
            }
            is_wary |= admission::is_wary(table);
        }
        if is_wary && !self.admission.get_or_insert_default().admits(site, selector, key) {
            return TableSearch::Unwanted;
        }
        TableSearch::Wanted
    }

    /// Counts a site that starts to probe the selector's table, and returns the address of its
    /// cell.
    pub fn acquire(&mut self, selector: u64) -> NonZeroU64 {
        let table = open(&mut self.by_selector, selector, &mut self.directory, &mut self.garbage);
        table.users += 1;
        table.address()
    }

    /// Counts a site that has stopped probing the selector's table.
    pub fn release(&mut self, selector: u64) {
        self.by_selector.get_mut(&selector).expect("a table that was acquired").users -= 1;
        self.close_if_unused(selector);
    }

    /// The generation of the selector's stub table that a new stub should probe. `None` if the
    /// selector has had no answer, or if the generation is withheld.
    pub fn stub_table(&mut self, selector: u64) -> Option<Arc<StubTable>> {
        let table = self.by_selector.get_mut(&selector)?;
        if self.withholds_generations
            && self.garbage.engine.is_over_limit()
            && !table.for_stubs.as_ref().is_some_and(|writer| writer.has_stubs())
        {
            return None;
        }
        table.stub_table(&self.layout, &self.answers, &mut self.garbage)
    }

    /// Notes that a stub now exists for `generation`, so that an older one can be emptied.
    pub fn note_stub_for(&mut self, selector: u64, generation: &Arc<StubTable>) {
        if let Some(SelectorTable { for_stubs: Some(writer), .. }) =
            self.by_selector.get_mut(&selector)
        {
            writer.note_stub_for(generation, &mut self.garbage);
        }
    }

    /// Adds an answer, unless there is one for this selector and key already, or no room can be
    /// made.
    pub fn add(&mut self, selector: u64, key: Keys, action: Action, tokens: &[u64]) {
        if self.get(selector, key).is_some() || !self.make_room(tokens.len()) {
            return;
        }
        let case = CachedCase { key, action, counter: None };
        let id = self.answers.insert(TableAnswer { case, selector, tokens: tokens.into() });
        let table = open(&mut self.by_selector, selector, &mut self.directory, &mut self.garbage);
        self.room.take(&self.answers[id], table.for_lookups.is_empty());
        table.insert(id, &self.answers, &mut self.garbage);
        self.ages.add(id, self.garbage.engine.round());
        self.add_to_index(id);
        self.note_young(id);
    }

    fn add_to_index(&mut self, id: AnswerId) {
        let TableAnswer { case, selector, tokens } = &self.answers[id];
        self.index.open(id);
        if self.second_word != SecondWord::Absent {
            self.index.add(id, Term::selector(*selector));
        }
        self.index.add_answer(id, case.key, self.second_word, case.action);
        for &token in tokens {
            self.index.add(id, Term::token(token));
        }
    }
}

/// Removing answers. Their records last until a reclaim.
impl HashedTables {
    /// Takes out the answers in `selection`, and returns their ids.
    pub fn remove(&mut self, selection: &Selection) -> Vec<AnswerId> {
        let mut ids = self.candidates(selection);
        ids.retain(|&id| {
            let TableAnswer { case, selector, tokens } = &self.answers[id];
            let subject =
                Subject { selector: *selector, key: case.key, second_word: self.second_word };
            selection.matches(subject, case.action, tokens.iter().copied())
        });
        if let Selection::Key(key) = *selection {
            if let Some(admission) = &mut self.admission {
                admission.note_death(key);
            }
            for &id in &ids {
                table_of(&mut self.by_selector, &self.answers[id]).deaths += 1;
            }
        }
        for &id in &ids {
            self.take_out(id);
        }
        self.removed.extend(ids.iter().copied(), size_of::<TableAnswer>(), &self.garbage.engine);
        ids
    }

    /// Gives the answers in `selection` their new actions. An answer never changes while a lookup
    /// may read it, so each is removed and added again.
    pub fn retarget(&mut self, selection: &Selection, replacement: Replacement) {
        for id in self.remove(selection) {
            let TableAnswer { case, selector, tokens } = self.answers[id].clone();
            self.add(selector, case.key, replacement.apply(case.action), &tokens);
        }
    }

    /// Each answer that may be in `selection`, once.
    fn candidates(&mut self, selection: &Selection) -> Vec<AnswerId> {
        let table_for = |selector| Some(&self.by_selector.get(&selector)?.for_lookups);
        match (selection, self.second_word) {
            (&Selection::Pair { selector, key }, SecondWord::Absent) => Vec::from_iter(
                table_for(selector).and_then(|table| table.get(key.into(), &self.answers)),
            ),
            (&Selection::Selector(selector), SecondWord::Absent) => {
                table_for(selector).map_or_else(Vec::new, |table| table.ids().collect())
            }
            _ => self.index.holders(selection),
        }
    }

    /// Takes one answer out of its table, and out of all that keeps track of it.
    fn take_out(&mut self, id: AnswerId) {
        let answer = &self.answers[id];
        let selector = answer.selector;
        self.index.remove(id);
        self.ages.remove(id);
        self.young.remove(id);
        let table = table_of(&mut self.by_selector, answer);
        table.remove(id, &self.answers, &mut self.garbage);
        self.room.give_back(answer, table.for_lookups.is_empty());
        if table.for_stubs.as_ref().is_some_and(|writer| writer.is_mostly_empty()) {
            self.oversized.insert(selector);
        }
        if table.users == 0 {
            self.close_if_unused(selector);
        }
    }

    fn close_if_unused(&mut self, selector: u64) {
        if let Entry::Occupied(table) = self.by_selector.entry(selector)
            && table.get().users == 0
            && table.get().for_lookups.is_empty()
        {
            self.directory.remove(selector, &mut self.garbage);
            table.remove().for_lookups.close(&mut self.garbage);
        }
    }

    /// Evicts answers until one with this many tokens fits. Returns whether it then does.
    #[inline]
    fn make_room(&mut self, tokens: usize) -> bool {
        while !self.room.fits(tokens) {
            // An evicted answer is garbage, of which a VM that does not reclaim has enough.
            let may_evict = self.room.could_fit(tokens) && self.garbage.engine.has_room_to_spare();
            match self.ages.least_wanted() {
                Some(id) if may_evict => self.evict(id),
                _ => return false,
            }
        }
        true
    }

    /// Removes an answer that is still right (rule `eviction`).
    fn evict(&mut self, id: AnswerId) {
        mutant!("stubs-keep-evicted-answer", {
            table_of(&mut self.by_selector, &self.answers[id]).for_stubs = None;
        });
        self.take_out(id);
        self.evictions += 1;
        mutant!("evicted-answer-freed-at-once", { return drop(self.answers.remove(id)) });
        self.removed.push(id, size_of::<TableAnswer>(), &self.garbage.engine);
    }

    /// Hides the answers that have rested long enough, and evicts those that no call has needed
    /// since they were hidden.
    pub fn review(&mut self) {
        let now = self.garbage.engine.round();
        for id in self.ages.due(now) {
            let table = table_of(&mut self.by_selector, &self.answers[id]);
            if table.hide(id, &self.answers, &mut self.garbage) {
                self.ages.note_hidden(id, now);
                mutant!("hidden-answer-not-swept", { self.index.remove(id) });
            } else {
                self.evict(id);
            }
        }
    }

    /// The round in which an answer is next due for [review](Self::review).
    pub fn next_review(&self) -> Option<Round> {
        self.ages.next_round()
    }
}

/// Collections. If a mapper changes any word, no lookup or stub may be in progress (rule
/// `stopped-world`). Each table keeps its cell, which its sites point to.
impl HashedTables {
    /// Adds to `list` every answer that a table has.
    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        for id in self.index.holders(&Selection::All) {
            let TableAnswer { case, selector, .. } = self.answers[id];
            list.push(Case::of(selector, case.key, case.action));
        }
    }

    /// Replaces each of the VM's words by what `mapper` gives. A table in which a case changes is
    /// made again.
    pub fn map_words(&mut self, mapper: &mut WordMapper<'_>) {
        let selectors = Vec::from_iter(self.by_selector.keys().copied());
        for selector in &selectors {
            let table = self.by_selector.get_mut(selector).expect("a selector that has a table");
            let mut has_changed_a_case = false;
            let replaced = table.for_lookups.rewrite(&mut self.answers, &mut self.garbage, |old| {
                let new = old.mapped(mapper);
                has_changed_a_case |= new.case != old.case;
                new
            });
            // The next stub that needs the table gets a new copy.
            if has_changed_a_case && let Some(writer) = table.for_stubs.take() {
                writer.abandon(&mut self.garbage);
            }
            for id in replaced {
                self.index.remove(id);
                self.add_to_index(id);
            }
        }
        self.map_selectors(&selectors, mapper);
    }

    /// As [`map_words`](Self::map_words), for the answers that have a young word and the tables of
    /// these selectors. The tables are edited in place, since most of their answers are old.
    pub fn map_young_words(&mut self, selectors: &[u64], mapper: &mut WordMapper<'_>) {
        // All are taken out before any is put back, since two keys may swap.
        let mut changed = Vec::new();
        for id in self.young.holders() {
            let old = &self.answers[id];
            let new = old.mapped(mapper);
            if new != *old {
                let table = table_of(&mut self.by_selector, old);
                let is_hidden = table.for_lookups.is_hidden(id, &self.answers);
                table.remove(id, &self.answers, &mut self.garbage);
                self.index.remove(id);
                changed.push((id, new, is_hidden));
            }
        }
        self.map_selectors(selectors, mapper);
        for (id, new, is_hidden) in changed {
            let table = table_of(&mut self.by_selector, &new);
            self.answers[id] = new;
            table.insert(id, &self.answers, &mut self.garbage);
            // A move is no use of the answer.
            if is_hidden {
                table.hide(id, &self.answers, &mut self.garbage);
            }
            self.add_to_index(id);
        }
    }

    /// Moves the table of each of `selectors` that has one to what `mapper` makes of that selector.
    fn map_selectors(&mut self, selectors: &[u64], mapper: &mut WordMapper<'_>) {
        // All are taken out before any is put back, since two selectors may swap.
        let mut moved = Vec::new();
        for &old in selectors {
            let new = mapper.word(WordRole::Selector, old);
            if new != old
                && let Some(table) = self.by_selector.remove(&old)
            {
                self.directory.remove(old, &mut self.garbage);
                moved.push((new, table, self.oversized.remove(&old)));
            }
        }
        for (selector, table, is_oversized) in moved {
            self.directory.insert(selector, table.address(), &mut self.garbage);
            self.by_selector.insert(selector, table);
            if is_oversized {
                self.oversized.insert(selector);
            }
        }
    }

    /// Frees the buckets that a relocation has replaced. A relocation cannot be put off as caching
    /// can, so otherwise a VM that never reclaims would gain garbage without limit.
    pub fn end_relocation(&mut self) {
        self.garbage.free_parts_now();
        self.directory.reclaim(Tick::LAST, &self.garbage.engine);
        self.withholds_generations = self.garbage.engine.is_over_limit();
    }

    /// Notes that a collection has moved keys, or found them dead.
    pub fn note_changed_keys(&mut self) {
        if let Some(admission) = &mut self.admission {
            admission.note_collection();
        }
    }

    /// Starts keeping track of young words. All that the tables have now count as young.
    pub fn start_young_words(&mut self) {
        self.young.start();
        for id in self.index.holders(&Selection::All) {
            self.note_young(id);
        }
    }

    pub fn young_words(&mut self) -> &mut YoungWords<AnswerId> {
        &mut self.young
    }

    #[inline]
    fn note_young(&mut self, id: AnswerId) {
        let show = |mapper: &mut WordMapper<'_>| drop(self.answers[id].mapped(mapper));
        self.young.add(id, || list_words(self.second_word, show));
    }
}

/// Reclaiming.
impl HashedTables {
    /// Whether anything waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        !self.garbage.is_empty()
            || !self.removed.is_empty()
            || !self.oversized.is_empty()
            || self.directory.has_garbage()
    }

    /// Frees what was removed before `epoch` was taken, and gives back the room that a peak left.
    /// Returns the selectors whose stub tables have shrunk, since their sites still probe the large
    /// generation.
    pub fn reclaim(&mut self, epoch: Tick) -> Vec<u64> {
        self.free_garbage(epoch);
        self.index.shrink();
        if self.answers.shrink() {
            self.index.trim_ids();
        }
        shrink_map(&mut self.by_selector);
        self.shrink_stub_tables()
    }

    fn free_garbage(&mut self, epoch: Tick) {
        self.garbage.reclaim(epoch);
        self.directory.reclaim(epoch, &self.garbage.engine);
        for id in self.removed.reclaim(epoch, &self.garbage.engine) {
            self.answers.remove(id);
        }
    }

    /// Starts a smaller generation for each oversized stub table, and returns those selectors.
    fn shrink_stub_tables(&mut self) -> Vec<u64> {
        let mut shrunk = Vec::new();
        self.oversized.retain(|selector| {
            let Some(SelectorTable { for_stubs: Some(writer), .. }) =
                self.by_selector.get_mut(selector)
            else {
                return false;
            };
            if writer.is_mostly_empty() {
                writer.shrink(&mut self.garbage);
                shrunk.push(*selector);
            }
            // The selector stays on the list until the large generation has gone.
            writer.free_outgrown_if_unused();
            writer.has_outgrown()
        });
        self.oversized.shrink_to(room_for(self.oversized.len()));
        shrunk
    }
}

/// A retired family's answers go on being reviewed until it is freed. So its tables may end with
/// garbage that no reclaim has come to, which must no longer count against the engine's limit.
impl Drop for HashedTables {
    fn drop(&mut self) {
        self.free_garbage(Tick::LAST);
    }
}

/// The selector's table, which is made if it has none.
fn open<'a>(
    tables: &'a mut FxHashMap<u64, SelectorTable>,
    selector: u64,
    directory: &mut Directory,
    garbage: &mut TableGarbage,
) -> &'a mut SelectorTable {
    tables.entry(selector).or_insert_with(|| {
        let table = SelectorTable::new();
        directory.insert(selector, table.address(), garbage);
        table
    })
}

/// The table that has `answer`, or is about to.
#[inline]
fn table_of<'a>(
    tables: &'a mut FxHashMap<u64, SelectorTable>,
    answer: &TableAnswer,
) -> &'a mut SelectorTable {
    tables.get_mut(&answer.selector).expect("an answer's table")
}
