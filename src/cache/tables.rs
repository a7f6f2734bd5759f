//! A family's hashed tables.
//!
//! Each selector has its own, so that a probe compares one word and a multiplier can be chosen to
//! suit one set of keys. A directory, of the same kind, leads from a selector to its table. Once a
//! stub needs a table, that gets a copy in a form that suits machine code.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::filter::{Filter, Subject};
use super::hashed::{Table, Unlinked};
use super::index::{Index, Term};
use super::lookup_table::LookupTable;
use crate::published::{Slots, TableCell};
use crate::stubs::action::{Exit, Operand};
use crate::stubs::arrange::KeyKind;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::{Guard, Layout};
use crate::sync::{Garbage, Tick};
use crate::types::id::AnswerId;
use crate::types::profile::Case;
use crate::types::slab::Slab;

/// It never changes.
pub struct TableAnswer {
    pub case: Guard,
    pub selector: u64,
    pub tokens: Box<[u64]>,
    id: AnswerId,
}

impl AsRef<Guard> for TableAnswer {
    fn as_ref(&self) -> &Guard {
        &self.case
    }
}

struct OfSelector {
    answers: LookupTable<TableAnswer>,
    for_stubs: Option<Box<Table>>,
    /// The sites that probe it.
    users: usize,
}

pub struct Tables {
    /// Each answer is the address of a table's cell, as a constant.
    directory: LookupTable<Guard>,
    by_selector: FxHashMap<u64, OfSelector>,
    all: Slab<AnswerId, Arc<TableAnswer>>,
    index: Index<AnswerId>,
    unlinked: Unlinked,
    keys: KeyKind,
    second_word: SecondWord,
}

/// The way to a family's tables for a reader with no lock.
#[derive(Clone, Copy)]
pub struct Directory(u64);

impl Directory {
    /// # Safety
    /// The family is alive, and nothing is reclaimed meanwhile.
    #[inline(always)]
    pub unsafe fn lookup(self, selector: u64, key: Keys) -> Option<Exit> {
        // SAFETY: both addresses are of cells, which the caller keeps allocated.
        let find = |cell: u64, key| unsafe { (*(cell as *const TableCell)).find(key) };
        find(find(self.0, selector.into())?.get(Operand::Second), key)
    }
}

impl Tables {
    pub fn new(layout: &Layout, second_word: SecondWord, garbage: Arc<Garbage>) -> Tables {
        let ((by_selector, all, index), keys) = (Default::default(), KeyKind::of(layout));
        let unlinked = Unlinked::new(garbage, Arc::clone(&layout.handlers));
        Tables {
            directory: LookupTable::new(),
            by_selector,
            all,
            index,
            unlinked,
            keys,
            second_word,
        }
    }

    pub fn directory(&self) -> Directory {
        Directory(self.directory.address())
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn get(&self, selector: u64, key: Keys) -> Option<&TableAnswer> {
        Some(self.by_selector.get(&selector)?.answers.get(key)?)
    }

    /// The address of the selector's table, which lasts until it is [released](Self::release).
    pub fn acquire(&mut self, selector: u64) -> u64 {
        let (open, _) = self.open(selector);
        open.users += 1;
        open.answers.address()
    }

    /// What a stub for `selector` should bake in now.
    pub fn generation(&mut self, selector: u64) -> Option<Arc<Slots>> {
        let OfSelector { answers, for_stubs, .. } = self.by_selector.get_mut(&selector)?;
        let copy = for_stubs.get_or_insert_with(|| {
            let mut copy = Box::new(Table::new(self.keys));
            answers.iter().for_each(|it| copy.insert(it.case.key, it.case.exit, &self.unlinked));
            copy
        });
        copy.generation().cloned()
    }

    pub fn note_stub_for(&mut self, selector: u64, generation: &Arc<Slots>) {
        self.open(selector).0.for_stubs.iter_mut().for_each(|copy| copy.note_stub_for(generation));
    }

    /// A site's cell no longer leads to the table.
    pub fn release(&mut self, selector: u64) {
        self.open(selector).0.users -= 1;
        self.close_if_idle(selector);
    }

    /// Adds an answer, unless there is one for the pair.
    pub fn add(&mut self, selector: u64, key: Keys, exit: Exit, tokens: &[u64]) {
        let (id, (open, unlinked)) = (self.all.next_id(), self.open(selector));
        if open.answers.get(key).is_some() {
            return;
        }
        let case = Guard { key, exit, counter: None };
        let answer = Arc::new(TableAnswer { case, selector, tokens: tokens.into(), id });
        open.answers.insert(Arc::clone(&answer), unlinked);
        open.for_stubs.iter_mut().for_each(|copy| copy.insert(key, exit, unlinked));
        self.all.insert(answer);
        self.index.open(id);
        self.index.add_answer(id, key, self.second_word, exit);
        self.index.add(id, Term::selector(selector));
        tokens.iter().for_each(|&token| self.index.add(id, Term::token(token)));
    }

    /// Takes out the answers in `filter`, and shows each to `removed`.
    pub fn remove(&mut self, filter: &Filter, mut removed: impl FnMut(Arc<TableAnswer>)) {
        let ids = match *filter {
            Filter::Pair { selector, key } if self.second_word == SecondWord::Absent => {
                Vec::from_iter(self.get(selector, key.into()).map(|answer| answer.id))
            }
            _ => self.index.holders(filter),
        };
        for id in ids {
            let TableAnswer { case: Guard { key, exit, .. }, selector, ref tokens, .. } =
                *self.all[id];
            let subject = Subject { selector, key, second_word: self.second_word };
            if filter.matches(subject, exit, tokens.iter().copied()) {
                self.index.remove(id);
                removed(self.all.remove(id));
                let (open, unlinked) = self.open(selector);
                open.answers.remove(key, unlinked);
                open.for_stubs.iter_mut().for_each(|copy| copy.remove(key, unlinked));
                if open.users == 0 {
                    self.close_if_idle(selector);
                }
            }
        }
    }

    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        let all = self.index.holders(&Filter::All).into_iter().map(|id| &self.all[id]);
        list.extend(all.map(|it| Case::of(it.selector, it.case.key, it.case.exit)));
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.unlinked.reclaim(epoch);
    }

    fn open(&mut self, selector: u64) -> (&mut OfSelector, &mut Unlinked) {
        let open = self.by_selector.entry(selector).or_insert_with(|| {
            let answers = LookupTable::new();
            let (key, exit) = (selector.into(), Exit::constant(answers.address()));
            self.directory.insert(Arc::new(Guard { key, exit, counter: None }), &mut self.unlinked);
            OfSelector { answers, for_stubs: None, users: 0 }
        });
        (open, &mut self.unlinked)
    }

    fn close_if_idle(&mut self, selector: u64) {
        if let Entry::Occupied(open) = self.by_selector.entry(selector)
            && open.get().users == 0
            && open.get().answers.is_empty()
        {
            self.directory.remove(selector.into(), &mut self.unlinked);
            open.remove().answers.close(&mut self.unlinked);
        }
    }
}
