//! Which answers an invalidation names.
//!
//! A [`Selection`] is the test. An [`AnswerIndex`] finds the records that may pass it, without
//! going through the others. The [`History`] remembers the latest selections, for answers that were
//! still being resolved when those came.

mod history;
mod index;

pub use history::History;
pub use index::{AnswerIndex, Term};

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::stubs::action::{Action, OPERANDS, Role};
use crate::stubs::key::{Keys, SecondWord};

/// A set of a family's answers. It is what a public `Scope` comes to.
#[derive(Clone, Debug)]
pub enum Selection {
    All,
    Key(u64),
    Selector(u64),
    /// The answers that both the selector and the key select.
    Pair {
        selector: u64,
        key: u64,
    },
    /// The answers whose action has this code among its operands.
    Target(u64),
    /// The answers with exactly this action.
    Action(Action),
    /// The answers that depend on this token.
    Token(u64),
    /// The answers for exactly these selectors and keys.
    Pairs(Arc<FxHashSet<(u64, Keys)>>),
}

/// The question that an answer answers: a selector, and a key of one or two words.
#[derive(Clone, Copy, PartialEq)]
pub struct Subject {
    pub selector: u64,
    pub key: Keys,
    /// Whether the key's second word counts as a key, as a selector, or not at all.
    pub second_word: SecondWord,
}

impl Subject {
    fn has_key(self, key: u64) -> bool {
        self.key.first == key || (self.second_word == SecondWord::Key && self.key.second == key)
    }

    fn has_selector(self, selector: u64) -> bool {
        self.selector == selector
            || (self.second_word == SecondWord::Selector && self.key.second == selector)
    }
}

impl Selection {
    /// Whether it selects the answer to `subject` that has this action and depends on these tokens.
    #[inline]
    pub fn matches(
        &self,
        subject: Subject,
        action: Action,
        mut tokens: impl Iterator<Item = u64>,
    ) -> bool {
        match *self {
            Selection::All => true,
            Selection::Key(key) => subject.has_key(key),
            Selection::Selector(selector) => subject.has_selector(selector),
            Selection::Pair { selector, key } => {
                subject.has_selector(selector) && subject.has_key(key)
            }
            Selection::Target(wanted) => action.codes().any(|code| code == wanted),
            Selection::Action(wanted) => action == wanted,
            Selection::Token(wanted) => tokens.any(|token| token == wanted),
            Selection::Pairs(ref pairs) => pairs.contains(&(subject.selector, subject.key)),
        }
    }

    /// Whether this selection could match an action that `replacement` produces.
    pub fn may_select_result_of(&self, replacement: Replacement) -> bool {
        let calls = |action: Action, wanted| action.codes().any(|code| code == wanted);
        match (self, replacement) {
            (Selection::All, _) => true,
            (&Selection::Target(code), Replacement::Code { new, .. }) => code == new,
            (&Selection::Target(code), Replacement::Action(new)) => calls(new, code),
            (&Selection::Action(action), Replacement::Code { new, .. }) => calls(action, new),
            (&Selection::Action(action), Replacement::Action(new)) => action == new,
            _ => false,
        }
    }
}

/// What a retarget makes of each action that it selects.
#[derive(Clone, Copy)]
pub enum Replacement {
    /// The same action, with `new` for each operand that is the code `old`.
    Code { old: u64, new: u64 },
    /// Another action altogether.
    Action(Action),
}

impl Replacement {
    pub fn apply(self, mut action: Action) -> Action {
        match self {
            Replacement::Action(new) => new,
            Replacement::Code { old, new } => {
                for operand in OPERANDS {
                    if action.handler.role(operand) == Role::Code && action.get(operand) == old {
                        action = action.with(operand, new);
                    }
                }
                action
            }
        }
    }
}
