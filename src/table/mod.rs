//! A family's hashed tables.
//!
//! Each selector has its own, so that a probe compares one word and a multiplier can be chosen to
//! suit one set of keys. A directory, of the same kind, leads from a selector to its table. Once a
//! stub needs a table, that gets a copy in a form that suits machine code.

mod buckets;
mod lookup_table;
mod spread;
mod stub_table;
mod stub_table_writer;

pub use buckets::TableCell;
pub use stub_table::StubTable;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::id::AnswerId;
use crate::observe::Case;
use crate::selection::{Index, Selection, Subject, Term};
use crate::stubs::action::{Action, Operand};
use crate::stubs::arrange::KeyKind;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::{CachedCase, Layout};
use crate::sync::{Garbage, Retired, Tick};
use crate::util::shrink::{room_for, shrink_map};
use crate::words::{WordRole, Words};
use lookup_table::{Answers, LookupTable, TableAnswer};
use stub_table_writer::{StubTableWriter, TableGarbage};

struct OfSelector {
    answers: LookupTable,
    for_stubs: Option<Box<StubTableWriter>>,
    /// The sites that probe it.
    users: usize,
}

pub struct HashedTables {
    /// Each answer is the address of a table's cell, as a constant.
    directory: LookupTable,
    by_selector: FxHashMap<u64, OfSelector>,
    /// Those of the directory too, and those that have been removed but not yet reclaimed.
    all: Answers,
    removed: Retired<AnswerId>,
    len: usize,
    /// The most answers that it holds.
    limit: usize,
    /// In a family with one word, an answer's selector is not in it: the selector's table finds the
    /// answers for a selector or a pair.
    index: Index<AnswerId>,
    unlinked: TableGarbage,
    /// Selectors whose copies for stubs may be larger than they need be.
    oversized: FxHashSet<u64>,
    keys: KeyKind,
    second_word: SecondWord,
}

/// The way to a family's tables for a reader with no lock.
#[derive(Clone, Copy)]
pub struct Directory(u64);

impl Directory {
    /// # Safety
    /// The family is alive, and nothing is reclaimed while the result is in use.
    #[inline(always)]
    pub unsafe fn lookup<'a>(self, selector: u64, key: Keys) -> Option<&'a CachedCase> {
        // SAFETY: both addresses are of cells, which the caller keeps allocated.
        let find = |cell: u64, key| unsafe { (*(cell as *const TableCell)).find(key) };
        find(find(self.0, selector.into())?.action.get(Operand::Second), key)
    }
}

impl HashedTables {
    pub fn new(
        layout: &Layout,
        second_word: SecondWord,
        limit: usize,
        garbage: Arc<Garbage>,
    ) -> HashedTables {
        let ((by_selector, all, removed, len, index), keys) =
            (Default::default(), KeyKind::of(layout));
        let unlinked = TableGarbage::new(garbage, Arc::clone(&layout.handlers));
        HashedTables {
            directory: LookupTable::new(),
            by_selector,
            all,
            removed,
            len,
            limit,
            index,
            unlinked,
            oversized: FxHashSet::default(),
            keys,
            second_word,
        }
    }

    pub fn directory(&self) -> Directory {
        Directory(self.directory.address())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, selector: u64, key: Keys) -> Option<&TableAnswer> {
        Some(&self.all[self.by_selector.get(&selector)?.answers.get(key, &self.all)?])
    }

    /// The address of the selector's table, which lasts until it is [released](Self::release).
    pub fn acquire(&mut self, selector: u64) -> u64 {
        let (open, ..) = self.open(selector);
        open.users += 1;
        open.answers.address()
    }

    /// What a stub for `selector` should bake in now.
    pub fn generation(&mut self, selector: u64) -> Option<Arc<StubTable>> {
        let OfSelector { answers, for_stubs, .. } = self.by_selector.get_mut(&selector)?;
        let copy = for_stubs.get_or_insert_with(|| {
            let mut copy = Box::new(StubTableWriter::new(self.keys));
            let cases = answers.ids().map(|id| self.all[id].case);
            cases.for_each(|case| copy.insert(case.key, case.action, &self.unlinked));
            copy
        });
        copy.generation().cloned()
    }

    pub fn note_stub_for(&mut self, selector: u64, generation: &Arc<StubTable>) {
        self.open(selector).0.for_stubs.iter_mut().for_each(|copy| copy.note_stub_for(generation));
    }

    /// A site's cell no longer leads to the table.
    pub fn release(&mut self, selector: u64) {
        self.open(selector).0.users -= 1;
        self.close_if_idle(selector);
    }

    /// Adds an answer, unless there is one for the pair or the tables are full.
    pub fn add(&mut self, selector: u64, key: Keys, action: Action, tokens: &[u64]) {
        if self.len >= self.limit {
            return;
        }
        let (open, all, unlinked) = self.open(selector);
        if open.answers.get(key, all).is_some() {
            return;
        }
        let case = CachedCase { key, action, counter: None };
        let id = all.insert(TableAnswer { case, selector, tokens: tokens.into() });
        open.answers.insert(id, all, unlinked);
        if let Some(copy) = &mut open.for_stubs {
            copy.insert(key, action, unlinked);
        }
        self.len += 1;
        self.add_to_index(id);
    }

    #[inline(always)]
    fn add_to_index(&mut self, id: AnswerId) {
        let TableAnswer { case, selector, tokens } = &self.all[id];
        self.index.open(id);
        if self.second_word != SecondWord::Absent {
            self.index.add(id, Term::selector(*selector));
        }
        self.index.add_answer(id, case.key, self.second_word, case.action);
        tokens.iter().for_each(|&token| self.index.add(id, Term::token(token)));
    }

    /// Tables keep their cells, which sites point to. No lookup or stub may be in progress, if any
    /// word moves (rule `stopped-world`).
    pub fn relocate(&mut self, words: &mut Words) {
        let mut has_renamed = false;
        for (old_selector, mut open) in std::mem::take(&mut self.by_selector) {
            let selector = words.moved(WordRole::Selector, old_selector);
            let mut has_moved_case = false;
            let replaced = open.answers.rewrite(&mut self.all, &mut self.unlinked, |old| {
                let case = words.guard(old.case);
                let mut tokens = old.tokens.clone();
                words.tokens(&mut tokens);
                has_moved_case |= case != old.case;
                let new = TableAnswer { case, selector, tokens };
                (new != *old).then_some(new)
            });
            for id in replaced {
                self.index.remove(id);
                self.add_to_index(id);
            }
            if let Some(copy) = open.for_stubs.take_if(|_| has_moved_case) {
                copy.abandon();
            }
            has_renamed |= selector != old_selector;
            self.by_selector.insert(selector, open);
        }
        if has_renamed {
            self.oversized =
                self.oversized.iter().map(|&it| words.moved(WordRole::Selector, it)).collect();
            self.directory.rewrite(&mut self.all, &mut self.unlinked, |old| {
                let selector = words.moved(WordRole::Selector, old.selector);
                let case = CachedCase { key: selector.into(), ..old.case };
                Some(TableAnswer { case, selector, tokens: [].into() })
            });
        }
    }

    /// Each answer that may be in `selection`, once.
    fn candidates(&mut self, selection: &Selection) -> Vec<AnswerId> {
        let of = |selector| self.by_selector.get(&selector).map(|it| &it.answers);
        match (selection, self.second_word) {
            (&Selection::Pair { selector, key }, SecondWord::Absent) => {
                Vec::from_iter(of(selector).and_then(|it| it.get(key.into(), &self.all)))
            }
            (&Selection::Selector(selector), SecondWord::Absent) => {
                Vec::from_iter(of(selector).into_iter().flat_map(LookupTable::ids))
            }
            _ => self.index.holders(selection),
        }
    }

    /// Takes out the answers in `selection`, and shows each to `removed`.
    pub fn remove(&mut self, selection: &Selection, mut removed: impl FnMut(&TableAnswer)) {
        let mut ids = self.candidates(selection);
        ids.retain(|&id| {
            let TableAnswer { case: CachedCase { key, action, .. }, selector, ref tokens } =
                self.all[id];
            let subject = Subject { selector, key, second_word: self.second_word };
            if !selection.matches(subject, action, tokens.iter().copied()) {
                return false;
            }
            removed(&self.all[id]);
            self.index.remove(id);
            let open = self.by_selector.get_mut(&selector).expect("an answer's table");
            let unlinked = &mut self.unlinked;
            open.answers.remove(id, &self.all, unlinked);
            let is_oversized = open.for_stubs.as_mut().is_some_and(|copy| {
                copy.remove(key, unlinked);
                copy.is_mostly_empty()
            });
            if open.users == 0 {
                self.close_if_idle(selector);
            }
            if is_oversized {
                self.oversized.insert(selector);
            }
            true
        });
        self.len -= ids.len();
        self.removed.extend(ids.into_iter(), size_of::<TableAnswer>(), &self.unlinked.garbage);
    }

    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        let all = self.index.holders(&Selection::All).into_iter().map(|id| &self.all[id]);
        list.extend(all.map(|it| Case::of(it.selector, it.case.key, it.case.action)));
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.unlinked.reclaim(epoch);
        for id in self.removed.reclaim(epoch, &self.unlinked.garbage) {
            self.all.remove(id);
        }
    }

    /// Whether anything waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        !(self.unlinked.is_empty() && self.removed.is_empty() && self.oversized.is_empty())
    }

    /// Gives back what a peak left. Returns the selectors whose stubs now have too large a generation.
    pub fn shrink(&mut self) -> Vec<u64> {
        self.index.shrink();
        if self.all.shrink() {
            self.index.trim_ids();
        }
        shrink_map(&mut self.by_selector);
        let mut shrunk = Vec::new();
        self.oversized.retain(|selector| {
            let copy = self.by_selector.get_mut(selector).and_then(|it| it.for_stubs.as_mut());
            let Some(copy) = copy else { return false };
            if copy.is_mostly_empty() {
                copy.shrink(&self.unlinked);
                shrunk.push(*selector);
            }
            copy.keeps_outgrown()
        });
        self.oversized.shrink_to(room_for(self.oversized.len()));
        shrunk
    }

    #[inline(always)]
    fn open(&mut self, selector: u64) -> (&mut OfSelector, &mut Answers, &mut TableGarbage) {
        let HashedTables { directory, by_selector, all, unlinked, .. } = self;
        let open = by_selector.entry(selector).or_insert_with(|| {
            let answers = LookupTable::new();
            let case = CachedCase {
                key: selector.into(),
                action: Action::constant(answers.address()),
                counter: None,
            };
            directory.insert(
                all.insert(TableAnswer { case, selector, tokens: [].into() }),
                all,
                unlinked,
            );
            OfSelector { answers, for_stubs: None, users: 0 }
        });
        (open, all, unlinked)
    }

    fn close_if_idle(&mut self, selector: u64) {
        if let Entry::Occupied(open) = self.by_selector.entry(selector)
            && open.get().users == 0
            && open.get().answers.is_empty()
        {
            let id = self.directory.get(selector.into(), &self.all).expect("an open table's entry");
            self.directory.remove(id, &self.all, &mut self.unlinked);
            self.removed.push(id, size_of::<TableAnswer>(), &self.unlinked.garbage);
            open.remove().answers.close(&mut self.unlinked);
        }
    }
}
