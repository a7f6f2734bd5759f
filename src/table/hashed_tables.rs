//! All of one family's hashed tables, as their one writer has them.

use std::collections::hash_map::Entry;
use std::num::NonZeroU64;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::directory::{Directory, DirectoryReader};
use super::garbage::TableGarbage;
use super::lookup_table::{LookupTable, TableAnswer, TableAnswers};
use super::stub_table::StubTable;
use super::stub_table_writer::StubTableWriter;
use crate::id::AnswerId;
use crate::observe::Case;
use crate::selection::{AnswerIndex, Replacement, Selection, Subject, Term};
use crate::stubs::action::Action;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::{CachedCase, Layout};
use crate::sync::{Garbage, Retired, Tick};
use crate::util::shrink::{room_for, shrink_map};
use crate::words::{WordMapper, WordRole};

/// The table of one selector. It exists while it has an answer or a user.
struct SelectorTable {
    for_lookups: LookupTable,
    /// The same answers in the form that machine code reads, once a stub has needed that.
    for_stubs: Option<Box<StubTableWriter>>,
    /// The number of sites that probe it.
    users: usize,
}

/// A table for each selector, and what finds their answers for an invalidation.
pub struct HashedTables {
    by_selector: FxHashMap<u64, SelectorTable>,
    directory: Directory,
    /// The answers of all the tables, and those that wait in `removed`.
    answers: TableAnswers,
    /// Answers that have left their table, and that a lookup may still be reading.
    removed: Retired<AnswerId>,
    /// The number of answers in the tables.
    len: usize,
    /// The most answers that the tables may hold.
    limit: usize,
    /// If keys have one word, an answer is not indexed by its selector: the selector's own table
    /// finds the answers for a selector or a pair.
    index: AnswerIndex<AnswerId>,
    garbage: TableGarbage,
    /// The selectors whose stub tables may be much larger than they need be.
    oversized: FxHashSet<u64>,
    second_word: SecondWord,
    layout: Arc<Layout>,
}

impl HashedTables {
    pub fn new(
        layout: Arc<Layout>,
        second_word: SecondWord,
        limit: usize,
        garbage: Arc<Garbage>,
    ) -> HashedTables {
        HashedTables {
            by_selector: FxHashMap::default(),
            directory: Directory::new(),
            answers: TableAnswers::default(),
            removed: Retired::default(),
            len: 0,
            limit,
            index: AnswerIndex::default(),
            garbage: TableGarbage::new(garbage),
            oversized: FxHashSet::default(),
            second_word,
            layout,
        }
    }

    pub fn directory(&self) -> DirectoryReader {
        self.directory.reader()
    }

    /// The number of answers in all the tables.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, selector: u64, key: Keys) -> Option<&TableAnswer> {
        let id = self.by_selector.get(&selector)?.for_lookups.get(key, &self.answers)?;
        Some(&self.answers[id])
    }

    /// Counts a site that starts to probe the selector's table, and returns the address of its
    /// cell.
    pub fn acquire(&mut self, selector: u64) -> NonZeroU64 {
        let table = open(&mut self.by_selector, selector, &mut self.directory, &mut self.garbage);
        table.users += 1;
        table.for_lookups.address()
    }

    /// Counts a site that has stopped probing the selector's table.
    pub fn release(&mut self, selector: u64) {
        self.by_selector.get_mut(&selector).expect("a table that was acquired").users -= 1;
        self.close_if_unused(selector);
    }

    /// The generation of the selector's stub table that a new stub should probe. `None` if the
    /// selector has had no answer.
    pub fn stub_table(&mut self, selector: u64) -> Option<Arc<StubTable>> {
        let table = self.by_selector.get_mut(&selector)?;
        let writer = table.for_stubs.get_or_insert_with(|| {
            let mut writer = Box::new(StubTableWriter::new(Arc::clone(&self.layout)));
            for id in table.for_lookups.ids() {
                let case = self.answers[id].case;
                writer.insert(case.key, case.action, &self.garbage);
            }
            writer
        });
        writer.generation().cloned()
    }

    /// Notes that a stub now exists for `generation`, so that an older one can be emptied.
    pub fn note_stub_for(&mut self, selector: u64, generation: &Arc<StubTable>) {
        if let Some(SelectorTable { for_stubs: Some(writer), .. }) =
            self.by_selector.get_mut(&selector)
        {
            writer.note_stub_for(generation);
        }
    }

    /// Adds an answer, unless there is one for this selector and key already, or the tables are
    /// full.
    pub fn add(&mut self, selector: u64, key: Keys, action: Action, tokens: &[u64]) {
        if self.len >= self.limit {
            return;
        }
        let table = open(&mut self.by_selector, selector, &mut self.directory, &mut self.garbage);
        if table.for_lookups.get(key, &self.answers).is_some() {
            return;
        }
        let case = CachedCase { key, action, counter: None };
        let id = self.answers.insert(TableAnswer { case, selector, tokens: tokens.into() });
        table.for_lookups.insert(id, &self.answers, &mut self.garbage);
        if let Some(writer) = &mut table.for_stubs {
            writer.insert(key, action, &self.garbage);
        }
        self.len += 1;
        self.add_to_index(id);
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

    /// Takes out the answers in `selection`, and returns their ids. Their records last until a
    /// reclaim.
    pub fn remove(&mut self, selection: &Selection) -> Vec<AnswerId> {
        let mut ids = self.candidates(selection);
        ids.retain(|&id| {
            let TableAnswer { case, selector, tokens } = &self.answers[id];
            let subject =
                Subject { selector: *selector, key: case.key, second_word: self.second_word };
            selection.matches(subject, case.action, tokens.iter().copied())
        });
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
        let table_of = |selector| Some(&self.by_selector.get(&selector)?.for_lookups);
        match (selection, self.second_word) {
            (&Selection::Pair { selector, key }, SecondWord::Absent) => Vec::from_iter(
                table_of(selector).and_then(|table| table.get(key.into(), &self.answers)),
            ),
            (&Selection::Selector(selector), SecondWord::Absent) => {
                table_of(selector).map_or_else(Vec::new, |table| table.ids().collect())
            }
            _ => self.index.holders(selection),
        }
    }

    /// Takes one answer out of the index, and out of both forms of its table.
    fn take_out(&mut self, id: AnswerId) {
        let TableAnswer { case, selector, .. } = self.answers[id];
        self.index.remove(id);
        self.len -= 1;
        let table = self.by_selector.get_mut(&selector).expect("an answer's table");
        table.for_lookups.remove(id, &self.answers, &mut self.garbage);
        if let Some(writer) = &mut table.for_stubs {
            writer.remove(case.key, &mut self.garbage);
            if writer.is_mostly_empty() {
                self.oversized.insert(selector);
            }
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

    /// Adds to `list` every answer that a table has.
    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        for id in self.index.holders(&Selection::All) {
            let TableAnswer { case, selector, .. } = self.answers[id];
            list.push(Case::of(selector, case.key, case.action));
        }
    }

    /// Replaces each of the VM's words by what `mapper` gives. If it changes any, no lookup or stub
    /// may be in progress (rule `stopped-world`). Each table keeps its cell, which its sites point
    /// to.
    pub fn map_words(&mut self, mapper: &mut WordMapper<'_>) {
        let was_oversized = std::mem::take(&mut self.oversized);
        // All tables are taken out before any is put back, since two selectors may swap.
        for (old_selector, mut table) in std::mem::take(&mut self.by_selector) {
            let selector = mapper.word(WordRole::Selector, old_selector);
            let mut has_changed_a_case = false;
            let replaced = table.for_lookups.rewrite(&mut self.answers, &mut self.garbage, |old| {
                let case = mapper.case(old.case);
                has_changed_a_case |= case != old.case;
                TableAnswer { case, selector, tokens: mapper.tokens(&old.tokens) }
            });
            for id in replaced {
                self.index.remove(id);
                self.add_to_index(id);
            }
            // The next stub that needs the table gets a new copy.
            if has_changed_a_case && let Some(writer) = table.for_stubs.take() {
                writer.abandon();
            }
            if was_oversized.contains(&old_selector) {
                self.oversized.insert(selector);
            }
            self.by_selector.insert(selector, table);
        }
        self.directory.map_words(mapper, &mut self.garbage);
    }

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
        self.garbage.reclaim(epoch);
        self.directory.reclaim(epoch, &self.garbage.engine);
        for id in self.removed.reclaim(epoch, &self.garbage.engine) {
            self.answers.remove(id);
        }
        self.index.shrink();
        if self.answers.shrink() {
            self.index.trim_ids();
        }
        shrink_map(&mut self.by_selector);
        self.shrink_stub_tables()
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
                writer.shrink();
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

/// The selector's table, which is made if it has none.
fn open<'a>(
    tables: &'a mut FxHashMap<u64, SelectorTable>,
    selector: u64,
    directory: &mut Directory,
    garbage: &mut TableGarbage,
) -> &'a mut SelectorTable {
    tables.entry(selector).or_insert_with(|| {
        let for_lookups = LookupTable::new();
        directory.insert(selector, for_lookups.address(), garbage);
        SelectorTable { for_lookups, for_stubs: None, users: 0 }
    })
}
