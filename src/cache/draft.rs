//! A case set while it is being edited.

use super::case_set::{Cases, Extras, SetKind};
use crate::stubs::action::Action;
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::words::{WordMapper, WordRole};

/// The parts of a [`CaseSet`](super::CaseSet), in a form that can change. Each shard uses one draft
/// again and again, so that moving a site to a set that already exists allocates nothing.
pub struct Draft {
    pub(super) selector: u64,
    pub(super) list: Vec<CachedCase>,
    pub(super) extras: Extras,
}

impl Default for Draft {
    fn default() -> Draft {
        Draft { selector: 0, list: Vec::new(), extras: Extras::PLAIN }
    }
}

impl Draft {
    #[inline]
    pub fn cases(&self) -> Cases<'_> {
        let extras = &self.extras;
        // The other extras of a chain follow from these.
        let is_plain = matches!(extras.kind, SetKind::Chain)
            && extras.hot == 0
            && extras.seen.is_none()
            && extras.tokens.is_empty();
        Cases {
            selector: self.selector,
            list: &self.list,
            extras: if is_plain { None } else { Some(extras) },
        }
    }

    /// Becomes a copy of what `cases` has learnt: its answers, their tokens and their order. The
    /// policy then chooses its dispatch afresh, and the site's counters are put back.
    #[inline]
    pub(super) fn start_from(&mut self, selector: u64, cases: Cases<'_>) {
        self.selector = selector;
        self.clear();
        self.list.extend(cases.list.iter().map(|&case| CachedCase { counter: None, ..case }));
        self.extras.remainder = None;
        if let Some(extras) = cases.extras {
            self.extras.kind = extras.kind;
            self.extras.hot = extras.hot;
            self.extras.seen.clone_from(&extras.seen);
            self.extras.tokens.extend_from_slice(&extras.tokens);
        }
    }

    /// Becomes a whole copy of `cases`, with each of the VM's words as `mapper` gives it.
    pub fn start_from_mapped(&mut self, cases: Cases<'_>, mapper: &mut WordMapper<'_>) {
        self.selector = mapper.word(WordRole::Selector, cases.selector);
        self.clear();
        self.list.extend(cases.list.iter().map(|&case| mapper.case(case)));
        if let Some(old) = cases.extras {
            let map_token = |&(key, token)| (mapper.keys(key), mapper.word(WordRole::Token, token));
            let mut tokens = Vec::from_iter(old.tokens.iter().map(map_token));
            tokens.sort_unstable();
            tokens.dedup();
            let kind = match old.kind {
                SetKind::Bound { key, action } => {
                    SetKind::Bound { key: mapper.keys(key), action: mapper.action(action) }
                }
                other => other,
            };
            let seen = old.seen.as_ref().map(|seen| {
                let mut mapped = Vec::from_iter(seen.iter().map(|&case| mapper.case(case)));
                mapped.sort_unstable_by_key(|case| case.key);
                mapped
            });
            self.extras =
                Extras { kind, seen, tokens, otherwise: mapper.otherwise(old.otherwise), ..*old };
        }
        // The new keys may be in another order.
        self.set_hot(self.extras.hot.into());
    }

    /// Adds a case for a key that has none, in its place among the sorted cases.
    #[inline]
    pub(super) fn add_case(&mut self, key: Keys, action: Action) {
        let hot = usize::from(self.extras.hot);
        let index = hot + self.list[hot..].partition_point(|case| case.key < key);
        self.list.insert(index, CachedCase { key, action, counter: None });
    }

    /// Notes that the answer for `key` depends on `tokens`.
    #[inline]
    pub(super) fn add_tokens(&mut self, key: Keys, tokens: &[u64]) {
        if !tokens.is_empty() {
            let all = &mut self.extras.tokens;
            all.extend(tokens.iter().map(|&token| (key, token)));
            all.sort_unstable();
            all.dedup();
        }
    }

    /// Keeps the first `hot` cases in the order that they have, and sorts the rest by key.
    pub(super) fn set_hot(&mut self, hot: usize) {
        self.extras.hot = hot as u8;
        self.list[hot..].sort_unstable_by_key(|case| case.key);
    }

    pub(super) fn make_megamorphic(&mut self) {
        self.extras.kind = SetKind::Megamorphic;
        self.set_hot(0);
    }

    /// Removes the answer for `key`. If that is a bound set's binding, nothing is left.
    pub(super) fn remove(&mut self, key: Keys) {
        if self.cases().binding().is_some_and(|(bound, _)| bound == key) {
            return self.clear();
        }
        if let Some(seen) = &mut self.extras.seen {
            seen.retain(|case| case.key != key);
        }
        self.keep_cases(|case| case.key != key);
    }

    /// Removes each case that `is_kept` refuses. The others keep their order.
    pub(super) fn keep_cases(&mut self, is_kept: impl Fn(&CachedCase) -> bool) {
        let hot = &self.list[..self.extras.hot.into()];
        self.extras.hot = hot.iter().filter(|case| is_kept(case)).count() as u8;
        self.list.retain(is_kept);
        self.drop_unused_tokens();
    }

    /// Removes the tokens of answers that have gone.
    pub(super) fn drop_unused_tokens(&mut self) {
        let mut tokens = std::mem::take(&mut self.extras.tokens);
        let cases = Cases { selector: self.selector, list: &self.list, extras: Some(&self.extras) };
        tokens.retain(|&(owner, _)| cases.answers().any(|(key, _)| key == owner));
        self.extras.tokens = tokens;
    }

    /// Makes it the draft of an unlinked site.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.list.clear();
        self.extras.tokens.clear();
        self.extras.kind = SetKind::Chain;
        self.extras.hot = 0;
        self.extras.seen = None;
    }

    pub(super) fn map_actions(&mut self, map: impl Fn(Action) -> Action) {
        if let SetKind::Bound { action, .. } = &mut self.extras.kind {
            *action = map(*action);
        }
        for case in self.list.iter_mut().chain(self.extras.seen.iter_mut().flatten()) {
            case.action = map(case.action);
        }
    }
}
