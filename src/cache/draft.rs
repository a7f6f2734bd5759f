//! A case set while it is being edited.

use super::case_set::{Cases, Extras, PLAIN, SetKind};
use crate::stubs::action::Action;
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::words::{WordRole, Words};

/// The fields are those of [`Cases`]. One draft is used again and again, so that moving to a set
/// that exists allocates nothing.
pub struct Draft {
    pub selector: u64,
    pub list: Vec<CachedCase>,
    pub extras: Extras,
}

impl Default for Draft {
    fn default() -> Draft {
        Draft { selector: 0, list: Vec::new(), extras: PLAIN.clone() }
    }
}

impl Draft {
    #[inline]
    pub fn cases(&self) -> Cases<'_> {
        let Draft { selector, ref list, ref extras } = *self;
        // The other extras of a chain follow from these.
        let is_plain =
            matches!(extras.kind, SetKind::Chain) && extras.hot == 0 && extras.tokens.is_empty();
        Cases { selector, list, extras: (!is_plain).then_some(extras) }
    }

    /// Takes what `cases` has learnt. What follows from that is left to be worked out again.
    #[inline(always)]
    pub fn start_from(&mut self, selector: u64, cases: Cases<'_>) {
        self.selector = selector;
        self.clear();
        self.list.extend(cases.list.iter().map(|&case| CachedCase { counter: None, ..case }));
        (self.extras.remainder, self.extras.table) = (None, 0);
        if let Some(extras) = cases.extras {
            (self.extras.kind, self.extras.hot) = (extras.kind, extras.hot);
            self.extras.tokens.extend_from_slice(&extras.tokens);
        }
    }

    /// Becomes all of `cases`, with each word moved. Returns whether it differs from them.
    #[inline]
    pub fn relocate(&mut self, cases: Cases<'_>, words: &mut Words) -> bool {
        self.selector = words.moved(WordRole::Selector, cases.selector);
        self.clear();
        self.list.extend(cases.list.iter().map(|&case| words.guard(case)));
        if let Some(old) = cases.extras {
            let token = |&(key, token)| (words.keys(key), words.moved(WordRole::Token, token));
            let mut tokens = Vec::from_iter(old.tokens.iter().map(token));
            tokens.sort_unstable();
            tokens.dedup();
            let kind = match old.kind {
                SetKind::Bound { key, action } => {
                    SetKind::Bound { key: words.keys(key), action: words.action(action) }
                }
                other => other,
            };
            let otherwise = words.otherwise(old.otherwise);
            self.extras = Extras { kind, tokens, otherwise, slots: Vec::new(), ..*old };
        }
        self.set_hot(self.extras.hot.into());
        self.cases() != cases
    }

    #[inline(always)]
    pub fn add_case(&mut self, key: Keys, action: Action) {
        self.insert(CachedCase { key, action, counter: None });
    }

    #[inline(always)]
    fn insert(&mut self, new: CachedCase) {
        if self.list.is_empty() {
            return self.list.push(new);
        }
        let hot = usize::from(self.extras.hot);
        let index = hot + self.list[hot..].partition_point(|case| case.key < new.key);
        self.list.insert(index, new);
    }

    #[inline]
    pub fn add_tokens(&mut self, key: Keys, tokens: &[u64]) {
        if !tokens.is_empty() {
            let all = &mut self.extras.tokens;
            all.extend(tokens.iter().map(|&token| (key, token)));
            all.sort_unstable();
            all.dedup();
        }
    }

    /// Makes the first `hot` cases the ones whose order is kept.
    pub fn set_hot(&mut self, hot: usize) {
        self.extras.hot = hot as u8;
        // They are few, and a sort of their own would be 5 KB of code.
        for case in self.list.split_off(hot) {
            self.insert(case);
        }
    }

    pub fn make_megamorphic(&mut self) {
        self.extras.kind = SetKind::Megamorphic;
        self.set_hot(0);
    }

    /// Removes the answer for `key`. Without its binding, a bound set has nothing left.
    pub fn remove(&mut self, key: Keys) {
        if self.cases().binding().is_some_and(|(bound, _)| bound == key) {
            return self.clear();
        }
        if let Some(index) = self.list.iter().position(|case| case.key == key) {
            self.list.remove(index);
            self.extras.hot -= u8::from(index < self.extras.hot.into());
            self.extras.tokens.retain(|&(of, _)| of != key);
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.list.clear();
        self.extras.tokens.clear();
        (self.extras.kind, self.extras.hot) = (SetKind::Chain, 0);
    }

    pub fn map_actions(&mut self, map: impl Fn(Action) -> Action) {
        if let SetKind::Bound { action, .. } = &mut self.extras.kind {
            *action = map(*action);
        }
        self.list.iter_mut().for_each(|case| case.action = map(case.action));
    }
}
