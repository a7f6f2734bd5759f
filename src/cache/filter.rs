//! Which answers an invalidation names, and the latest that a family has had.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::policy::Replacement;
use crate::stubs::action::Exit;

/// An answer that took longer than this many invalidations is assumed to be overtaken.
const REMEMBERED: usize = 256;

/// A set of cached answers.
#[derive(Clone, Debug)]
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
    /// Pairs of selector and key.
    Pairs(Arc<FxHashSet<(u64, u64)>>),
}

impl Filter {
    pub fn matches(
        &self,
        selector: u64,
        key: u64,
        exit: Exit,
        mut tokens: impl Iterator<Item = u64>,
    ) -> bool {
        match *self {
            Filter::All => true,
            Filter::Key(wanted) => key == wanted,
            Filter::Selector(wanted) => selector == wanted,
            Filter::Pair { selector: of, key: wanted } => (selector, key) == (of, wanted),
            Filter::Target(code) => exit.code() == Some(code),
            Filter::Exit(wanted) => exit == wanted,
            Filter::Token(wanted) => tokens.any(|token| token == wanted),
            Filter::Pairs(ref pairs) => pairs.contains(&(selector, key)),
        }
    }

    /// Whether it could select an answer because of what a retarget made it.
    pub fn may_name(&self, new: Replacement) -> bool {
        match *self {
            Filter::All => true,
            Filter::Target(code) => new.of(Exit::Call { code }).code() == Some(code),
            Filter::Exit(exit) => new.of(exit) == exit,
            _ => false,
        }
    }
}

/// A family's latest invalidations, so that an unrelated one does not keep an answer uncached.
#[derive(Default)]
pub struct History {
    latest: VecDeque<Filter>,
    count: u64,
}

impl History {
    /// Returns how many there have been.
    pub fn record(&mut self, filter: &Filter) -> u64 {
        self.latest.truncate(REMEMBERED - 1);
        // A set of pairs may be large, and follows a visit, which has overtaken everything.
        let filter = if matches!(filter, Filter::Pairs(_)) { &Filter::All } else { filter };
        self.latest.push_front(filter.clone());
        self.count += 1;
        self.count
    }

    /// Whether an invalidation after the first `seen` would have removed an answer, had it been cached.
    pub fn overtook(&self, seen: u64, removes: impl FnMut(&Filter) -> bool) -> bool {
        let since = self.count - seen;
        since > self.latest.len() as u64 || self.latest.iter().take(since as usize).any(removes)
    }
}
