//! A family's hashed tables.
//!
//! Each selector has its own, so that a probe compares one word and a multiplier can be chosen to
//! suit one set of keys. A directory, of the same kind, leads from a selector to its table.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::filter::Filter;
use super::hashed::{Table, Unlinked};
use super::index::{Index, Term};
use crate::stubs::action::Exit;
use crate::stubs::eval::Memory;
use crate::sync::{Garbage, Retired, Tick};
use crate::types::action::Action;
use crate::types::id::{AnswerId, Id};
use crate::types::profile::Case;
use crate::types::slab::Slab;

#[derive(Clone)]
pub struct TableAnswer {
    pub selector: u64,
    pub key: u64,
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
    index: Index<AnswerId>,
    unlinked: Retired<Box<dyn Send>>,
    garbage: Arc<Garbage>,
}

/// The way to a family's tables for a reader with no lock.
#[derive(Clone, Copy)]
pub struct Directory(u64);

impl Directory {
    #[inline]
    pub fn lookup(self, selector: u64, key: u64, memory: &impl Memory) -> Option<Exit> {
        match memory.probe(self.0, selector)? {
            Exit::Constant { value: table } => memory.probe(table, key),
            _ => None,
        }
    }
}

impl Tables {
    pub fn new(garbage: Arc<Garbage>) -> Tables {
        let (by_selector, answers, index, unlinked) = Default::default();
        Tables { directory: Table::new(), by_selector, answers, index, unlinked, garbage }
    }

    pub fn directory(&self) -> Directory {
        Directory(self.directory.address())
    }

    pub fn len(&self) -> usize {
        self.answers.len()
    }

    fn id(&self, selector: u64, key: u64) -> Option<AnswerId> {
        Some(AnswerId::at(self.by_selector.get(&selector)?.table.get(key)?.tag as usize))
    }

    pub fn get(&self, selector: u64, key: u64) -> Option<&TableAnswer> {
        Some(&self.answers[self.id(selector, key)?])
    }

    /// The address of the selector's table, which lasts until it is [released](Self::release).
    pub fn acquire(&mut self, selector: u64) -> u64 {
        let open = self.open(selector);
        open.users += 1;
        open.table.address()
    }

    /// Neither a site's cell nor its words lead to the table any more.
    pub fn release(&mut self, selector: u64) {
        self.open(selector).users -= 1;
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
        self.index.add_answer(id, key, exit);
        self.index.add(id, Term::selector(selector));
        answer.tokens.iter().for_each(|&token| self.index.add(id, Term::token(token)));
        self.answers.insert(answer);
        let replaced = self.open(selector).table.insert(key, exit, id.index() as u32);
        self.retire(replaced);
    }

    /// Takes out the answers in `filter`. Retiring their records is an edit that a barrier orders.
    pub fn remove(&mut self, filter: &Filter) -> Vec<TableAnswer> {
        let ids = match *filter {
            Filter::Pair { selector, key } => Vec::from_iter(self.id(selector, key)),
            _ => self.index.holders(filter),
        };
        let mut removed = Vec::new();
        for id in ids {
            let TableAnswer { selector, key, exit, ref tokens } = self.answers[id];
            if filter.matches(selector, key, exit, tokens.iter().copied()) {
                self.index.remove(id);
                removed.push(self.answers.remove(id));
                let record = self.open(selector).table.remove(key);
                self.retire(record);
                self.close_if_idle(selector);
            }
        }
        removed
    }

    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        list.extend(self.index.holders(&Filter::All).into_iter().map(|id| {
            let TableAnswer { selector, key, exit, .. } = self.answers[id];
            Case { selector, key, action: Action(exit), calls: None }
        }));
    }

    pub fn reclaim(&mut self, epoch: Tick) {
        self.unlinked.reclaim(epoch, &self.garbage);
    }

    fn open(&mut self, selector: u64) -> &mut OfSelector {
        if !self.by_selector.contains_key(&selector) {
            let table = Table::new();
            let replaced =
                self.directory.insert(selector, Exit::Constant { value: table.address() }, 0);
            self.retire(replaced);
            self.by_selector.insert(selector, OfSelector { table, users: 0 });
        }
        self.by_selector.get_mut(&selector).expect("it was just opened")
    }

    fn close_if_idle(&mut self, selector: u64) {
        if let Entry::Occupied(open) = self.by_selector.entry(selector)
            && open.get().users == 0
            && open.get().table.is_empty()
        {
            let (table, record) = (open.remove().table, self.directory.remove(selector));
            self.retire(record);
            let bytes = table.bytes();
            self.unlinked.push(Box::new(table), bytes, &self.garbage);
        }
    }

    fn retire(&mut self, part: Option<Unlinked>) {
        if let Some(part) = part {
            let bytes = part.bytes();
            self.unlinked.push(Box::new(part), bytes, &self.garbage);
        }
    }
}
