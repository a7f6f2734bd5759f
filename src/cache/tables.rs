//! A family's hashed tables.
//!
//! Each selector has its own, so that a probe compares one word and a multiplier can be chosen to
//! suit one set of keys. A directory, of the same kind, leads from a selector to its table.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::filter::{Filter, Subject};
use super::hashed::{Table, Unlinked};
use super::host_memory::HostMemory;
use super::index::{Index, Term};
use crate::published::Slots;
use crate::stubs::action::{Exit, Operand};
use crate::stubs::arrange::KeyKind;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::Layout;
use crate::sync::{Garbage, Tick};
use crate::types::id::AnswerId;
use crate::types::profile::Case;
use crate::types::slab::Slab;

#[derive(Clone)]
pub struct TableAnswer {
    pub selector: u64,
    pub key: Keys,
    pub exit: Exit,
    pub tokens: Box<[u64]>,
}

struct OfSelector {
    table: Table,
    /// The sites that probe it.
    users: usize,
}

pub struct Tables {
    directory: Table,
    by_selector: FxHashMap<u64, OfSelector>,
    answers: Slab<AnswerId, TableAnswer>,
    by_pair: FxHashMap<(u64, Keys), AnswerId>,
    index: Index<AnswerId>,
    unlinked: Unlinked,
    keys: KeyKind,
    second_word: SecondWord,
}

/// The way to a family's tables for a reader with no lock.
#[derive(Clone, Copy)]
pub struct Directory(u64);

impl Directory {
    #[inline]
    pub fn lookup(self, selector: u64, key: Keys, memory: &HostMemory) -> Option<Exit> {
        let table = memory.generation(self.0)?.find(selector.into(), memory)?.get(Operand::Second);
        memory.generation(table)?.find(key, memory)
    }
}

impl Tables {
    pub fn new(layout: &Layout, second_word: SecondWord, garbage: Arc<Garbage>) -> Tables {
        let (by_selector, answers, by_pair, index) = Default::default();
        let (directory, unlinked) =
            (Table::new(KeyKind::Wide), Unlinked::new(garbage, Arc::clone(&layout.handlers)));
        let keys = KeyKind::of(layout);
        Tables { directory, by_selector, answers, by_pair, index, unlinked, keys, second_word }
    }

    pub fn directory(&self) -> Directory {
        Directory(self.directory.address())
    }

    pub fn len(&self) -> usize {
        self.answers.len()
    }

    fn id(&self, selector: u64, key: Keys) -> Option<AnswerId> {
        self.by_pair.get(&(selector, key)).copied()
    }

    pub fn get(&self, selector: u64, key: Keys) -> Option<&TableAnswer> {
        Some(&self.answers[self.id(selector, key)?])
    }

    /// The address of the selector's table, which lasts until it is [released](Self::release).
    pub fn acquire(&mut self, selector: u64) -> u64 {
        let (open, _) = self.open(selector);
        open.users += 1;
        open.table.address()
    }

    /// What a stub for `selector` should bake in now.
    pub fn generation(&self, selector: u64) -> Option<Arc<Slots>> {
        self.by_selector.get(&selector)?.table.generation().cloned()
    }

    pub fn note_stub_for(&mut self, selector: u64, generation: &Arc<Slots>) {
        self.open(selector).0.table.note_stub_for(generation);
    }

    /// A site's cell no longer leads to the table.
    pub fn release(&mut self, selector: u64) {
        self.open(selector).0.users -= 1;
        self.close_if_idle(selector);
    }

    /// Adds an answer, unless there is one for the pair.
    pub fn add(&mut self, answer: TableAnswer) {
        let TableAnswer { selector, key, exit, .. } = answer;
        if self.id(selector, key).is_some() {
            return;
        }
        let id = self.answers.next_id();
        self.index.open(id);
        self.index.add_answer(id, key, self.second_word, exit);
        self.index.add(id, Term::selector(selector));
        answer.tokens.iter().for_each(|&token| self.index.add(id, Term::token(token)));
        self.answers.insert(answer);
        self.by_pair.insert((selector, key), id);
        let (open, unlinked) = self.open(selector);
        open.table.insert(key, exit, unlinked);
    }

    /// Takes out the answers in `filter`.
    pub fn remove(&mut self, filter: &Filter) -> Vec<TableAnswer> {
        let ids = match *filter {
            Filter::Pair { selector, key } if self.second_word == SecondWord::Absent => {
                Vec::from_iter(self.id(selector, key.into()))
            }
            _ => self.index.holders(filter),
        };
        let mut removed = Vec::new();
        for id in ids {
            let TableAnswer { selector, key, exit, ref tokens } = self.answers[id];
            let subject = Subject { selector, key, second_word: self.second_word };
            if filter.matches(subject, exit, tokens.iter().copied()) {
                self.index.remove(id);
                removed.push(self.answers.remove(id));
                self.by_pair.remove(&(selector, key));
                let (open, unlinked) = self.open(selector);
                open.table.remove(key, unlinked);
                self.close_if_idle(selector);
            }
        }
        removed
    }

    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        list.extend(self.index.holders(&Filter::All).into_iter().map(|id| {
            let TableAnswer { selector, key, exit, .. } = self.answers[id];
            Case::of(selector, key, exit)
        }));
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.unlinked.reclaim(epoch);
    }

    fn open(&mut self, selector: u64) -> (&mut OfSelector, &mut Unlinked) {
        let open = self.by_selector.entry(selector).or_insert_with(|| {
            let table = Table::new(self.keys);
            self.directory.insert(
                selector.into(),
                Exit::constant(table.address()),
                &mut self.unlinked,
            );
            OfSelector { table, users: 0 }
        });
        (open, &mut self.unlinked)
    }

    fn close_if_idle(&mut self, selector: u64) {
        if let Entry::Occupied(open) = self.by_selector.entry(selector)
            && open.get().users == 0
            && open.get().table.is_empty()
        {
            self.directory.remove(selector.into(), &mut self.unlinked);
            open.remove().table.close(&mut self.unlinked);
        }
    }
}
