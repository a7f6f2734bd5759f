//! Which answers an invalidation names, and the latest that a family has had.

mod index;

pub use index::{Index, Term};

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::stubs::action::{Action, OPERANDS, Role};
use crate::stubs::key::{Keys, SecondWord};

/// An answer that took longer than this many invalidations is assumed to be overtaken.
const REMEMBERED: usize = 256;

/// A set of cached answers.
#[derive(Clone, Debug)]
pub enum Selection {
    All,
    Key(u64),
    Selector(u64),
    Pair {
        selector: u64,
        key: u64,
    },
    /// Exits with this code among their operands.
    Target(u64),
    Action(Action),
    Token(u64),
    /// Pairs of selector and key.
    Pairs(Arc<FxHashSet<(u64, Keys)>>),
}

/// What an answer is to.
#[derive(Clone, Copy)]
pub struct Subject {
    pub selector: u64,
    pub key: Keys,
    pub second_word: SecondWord,
}

impl Subject {
    #[inline]
    fn has(self, role: SecondWord, wanted: u64) -> bool {
        let own = if role == SecondWord::Key { self.key.first } else { self.selector };
        own == wanted || (self.second_word, self.key.second) == (role, wanted)
    }
}

impl Selection {
    #[inline(always)]
    pub fn matches(
        &self,
        of: Subject,
        action: Action,
        mut tokens: impl Iterator<Item = u64>,
    ) -> bool {
        match *self {
            Selection::All => true,
            Selection::Key(key) => of.has(SecondWord::Key, key),
            Selection::Selector(selector) => of.has(SecondWord::Selector, selector),
            Selection::Pair { selector, key } => {
                of.has(SecondWord::Selector, selector) && of.has(SecondWord::Key, key)
            }
            Selection::Target(code) => action.codes().any(|it| it == code),
            Selection::Action(wanted) => action == wanted,
            Selection::Token(wanted) => tokens.any(|token| token == wanted),
            Selection::Pairs(ref pairs) => pairs.contains(&(of.selector, of.key)),
        }
    }

    /// Whether it could select an answer because of what a retarget made it.
    pub fn may_name(&self, replacement: Replacement) -> bool {
        match (self, replacement) {
            (Selection::All, _) => true,
            (&Selection::Target(code), Replacement::Code { new, .. }) => code == new,
            (&Selection::Target(code), Replacement::Action(action))
            | (&Selection::Action(action), Replacement::Code { new: code, .. }) => {
                action.codes().any(|it| it == code)
            }
            (&Selection::Action(action), Replacement::Action(new)) => action == new,
            _ => false,
        }
    }
}

/// A family's latest invalidations, so that an unrelated one does not keep an answer uncached.
#[derive(Default)]
pub struct History {
    latest: VecDeque<Selection>,
    count: u64,
}

impl History {
    /// Returns how many there have been.
    pub fn record(&mut self, selection: &Selection) -> u64 {
        self.latest.truncate(REMEMBERED - 1);
        // A set of pairs may be large, and follows a visit, which has overtaken everything.
        let selection =
            if matches!(selection, Selection::Pairs(_)) { &Selection::All } else { selection };
        self.latest.push_front(selection.clone());
        self.count += 1;
        self.count
    }

    /// Whether an invalidation after the first `seen` would have removed an answer, had it been cached.
    #[inline]
    pub fn overtook(&self, seen: u64, removes: impl FnMut(&Selection) -> bool) -> bool {
        // A stamp comes from the VM, and may be from the future.
        let since = self.count.wrapping_sub(seen);
        since > 0
            && (since > self.latest.len() as u64
                || self.latest.iter().take(since as usize).any(removes))
    }
}

/// What the actions that a retarget selects become.
#[derive(Clone, Copy)]
pub enum Replacement {
    /// The same action, with `new` for each operand that is the code `old`.
    Code {
        old: u64,
        new: u64,
    },
    Action(Action),
}

impl Replacement {
    pub fn of(self, action: Action) -> Action {
        match self {
            Replacement::Action(new) => new,
            Replacement::Code { old, new } => OPERANDS.into_iter().fold(action, |action, it| {
                let is_old = (action.handler.role(it), action.get(it)) == (Role::Code, old);
                if is_old { action.with(it, new) } else { action }
            }),
        }
    }
}
