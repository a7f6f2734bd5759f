//! From what an invalidation names to the shapes and table entries that hold it.

use std::collections::BTreeSet;

use crate::runtime::state::{FamilyId, State};
use crate::stubs::action::Exit;
use crate::types::slab::NONE;

/// Something that holds cached answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Shape(u32),
    /// One record in a hashed table.
    Entry(u32),
}

/// A set of cached answers.
#[derive(Clone, Copy, Debug)]
pub enum Filter {
    All,
    Key(u64),
    Selector(u64),
    Pair {
        selector: u64,
        key: u64,
    },
    /// Calls to this code, with any data word or none.
    Target(u64),
    Exit(Exit),
    Token(u64),
}

impl Filter {
    pub fn matches(
        self,
        selector: u64,
        key: u64,
        exit: Exit,
        mut tokens: impl Iterator<Item = u64>,
    ) -> bool {
        match self {
            Filter::All => true,
            Filter::Key(wanted) => key == wanted,
            Filter::Selector(wanted) => selector == wanted,
            Filter::Pair { selector: of, key: wanted } => (selector, key) == (of, wanted),
            Filter::Target(code) => exit.code() == Some(code),
            Filter::Exit(wanted) => exit == wanted,
            Filter::Token(wanted) => tokens.any(|token| token == wanted),
        }
    }
}

/// An ordered set, in which the holders of a word, or of a pair of words, are one range.
///
/// A member is one integer, for speed on the miss path: the first word, 31 bits of a hash of the
/// second, and the holder. So asking for a pair may give a few holders that do not have it.
#[derive(Default)]
struct Postings(BTreeSet<u128>);

impl Postings {
    const HOLDER_BITS: u32 = 33;

    fn prefix(first: u64, second: u64) -> u128 {
        let hash = second.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> Self::HOLDER_BITS;
        u128::from(first) << 64 | u128::from(hash << Self::HOLDER_BITS)
    }

    fn set(&mut self, present: bool, first: u64, second: u64, holder: Holder) {
        let member = Self::prefix(first, second)
            | match holder {
                Holder::Shape(id) => u128::from(id),
                Holder::Entry(id) => u128::from(id) | 1 << 32,
            };
        if present {
            self.0.insert(member)
        } else {
            self.0.remove(&member)
        };
    }

    fn holders(&self, first: u64, second: Option<u64>) -> Vec<Holder> {
        let low = Self::prefix(first, second.unwrap_or(0));
        let free_bits = if second.is_some() { Self::HOLDER_BITS } else { 64 };
        let holder = |&member: &u128| match member >> 32 & 1 {
            0 => Holder::Shape(member as u32),
            _ => Holder::Entry(member as u32),
        };
        self.0.range(low..=low | ((1 << free_bits) - 1)).map(holder).collect()
    }
}

/// A selector needs no index: its shapes are in a list, and its entries in a table.
#[derive(Default)]
pub struct Index {
    by_key_and_selector: Postings,
    by_code_and_operand: Postings,
    by_token: Postings,
}

impl Index {
    /// Adds or removes all that `holder` holds.
    pub fn set(
        &mut self,
        present: bool,
        holder: Holder,
        selector: u64,
        answers: impl Iterator<Item = (u64, Exit)>,
        tokens: impl Iterator<Item = u64>,
    ) {
        for (key, exit) in answers {
            let (_, code, operand) = exit.to_parts();
            self.by_key_and_selector.set(present, key, selector, holder);
            self.by_code_and_operand.set(present, code, operand, holder);
        }
        tokens.for_each(|token| self.by_token.set(present, token, 0, holder));
    }
}

impl State {
    /// Each holder that may have an answer in `filter`, once.
    pub(crate) fn holders(&self, family: FamilyId, filter: Filter) -> Vec<Holder> {
        let family = self.family(family);
        let (index, tables) = (&family.index, &family.tables);
        let shapes = |first| self.shapes.all.list(first).map(Holder::Shape);
        let mut holders = match filter {
            Filter::All => {
                let shapes = family.first_shapes.values().flat_map(|&first| shapes(first));
                shapes.chain(tables.all_entries().map(Holder::Entry)).collect()
            }
            Filter::Selector(selector) => {
                let first = family.first_shapes.get(&selector).copied().unwrap_or(NONE);
                shapes(first).chain(tables.entries_of(selector).map(Holder::Entry)).collect()
            }
            Filter::Token(token) => index.by_token.holders(token, None),
            Filter::Key(key) => index.by_key_and_selector.holders(key, None),
            Filter::Pair { selector, key } => {
                index.by_key_and_selector.holders(key, Some(selector))
            }
            Filter::Target(code) => index.by_code_and_operand.holders(code, None),
            Filter::Exit(exit) => {
                let (_, code, operand) = exit.to_parts();
                index.by_code_and_operand.holders(code, Some(operand))
            }
        };
        holders.sort_unstable();
        holders.dedup();
        holders
    }
}
