//! What watches assume of one family. The family's lock guards it.

use std::sync::Arc;

use crate::id::ConditionId;
use crate::link::WatchState;
use crate::observe::Case;
use crate::selection::{AnswerIndex, Selection, Subject, Term};
use crate::stubs::action::Action;
use crate::util::slab::Slab;
use crate::words::{WordMapper, WordRole};

/// One thing that optimised code relies on: an answer with its tokens, or tokens alone.
#[derive(PartialEq)]
pub struct Assumption {
    pub answer: Option<(Subject, Action)>,
    pub tokens: Box<[u64]>,
}

impl Assumption {
    /// Whether an invalidation of `selection` ends it.
    pub fn is_in(&self, selection: &Selection) -> bool {
        match (self.answer, selection) {
            (Some((subject, action)), _) => {
                selection.matches(subject, action, self.tokens.iter().copied())
            }
            (None, Selection::Token(token)) => self.tokens.contains(token),
            (None, _) => matches!(selection, Selection::All),
        }
    }

    fn add_to(&self, index: &mut AnswerIndex<ConditionId>, id: ConditionId) {
        index.open(id);
        if let Some((Subject { selector, key, second_word }, action)) = self.answer {
            index.add(id, Term::selector(selector));
            index.add_answer(id, key, second_word, action);
        }
        for &token in &self.tokens {
            index.add(id, Term::token(token));
        }
    }

    fn mapped(&self, mapper: &mut WordMapper<'_>) -> Assumption {
        let answer = self.answer.map(|(subject, action)| {
            let selector = mapper.word(WordRole::Selector, subject.selector);
            (Subject { selector, key: mapper.keys(subject.key), ..subject }, mapper.action(action))
        });
        Assumption { answer, tokens: mapper.tokens(&self.tokens) }
    }
}

/// An assumption, and the watch to fire when it ends.
struct Condition {
    watch: Arc<WatchState>,
    /// `None` once it has ended, and left the index.
    assumption: Option<Assumption>,
}

/// All the conditions that watches have in one family.
#[derive(Default)]
pub struct Conditions {
    all: Slab<ConditionId, Condition>,
    index: AnswerIndex<ConditionId>,
}

impl Conditions {
    /// Adds a condition. Its id stays in use until the watch [removes](Self::remove) it, even after
    /// it has ended.
    pub(super) fn add(&mut self, watch: &Arc<WatchState>, assumption: Assumption) -> ConditionId {
        assumption.add_to(&mut self.index, self.all.next_id());
        self.all.insert(Condition { watch: Arc::clone(watch), assumption: Some(assumption) })
    }

    pub(super) fn remove(&mut self, id: ConditionId) {
        if self.all.remove(id).assumption.is_some() {
            self.index.remove(id);
        }
    }

    /// Gives back the room that a peak left.
    pub fn shrink(&mut self) {
        self.index.shrink();
        if self.all.shrink() {
            self.index.trim_ids();
        }
    }

    /// Ends each condition that is in `selection`, and returns its watch, to be fired.
    pub fn take_matching(&mut self, selection: &Selection) -> Vec<Arc<WatchState>> {
        let mut watches = Vec::new();
        for id in self.index.holders(selection) {
            let condition = &mut self.all[id];
            if condition.assumption.take_if(|assumption| assumption.is_in(selection)).is_some() {
                self.index.remove(id);
                watches.push(Arc::clone(&condition.watch));
            }
        }
        watches
    }

    /// Replaces each of the VM's words by what `mapper` gives.
    pub fn map_words(&mut self, mapper: &mut WordMapper<'_>) {
        for (id, condition) in self.all.iter_mut() {
            let Some(assumption) = &mut condition.assumption else { continue };
            // The VM need not keep alive what a fired watch assumed, so those words are not shown
            // to it.
            if condition.watch.has_fired() {
                condition.assumption = None;
                self.index.remove(id);
                continue;
            }
            let mapped = assumption.mapped(mapper);
            if mapped != *assumption {
                self.index.remove(id);
                mapped.add_to(&mut self.index, id);
                *assumption = mapped;
            }
        }
    }

    /// Adds to `list` the answers that watches which have not fired assume.
    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        for id in self.index.holders(&Selection::All) {
            let Condition { watch, assumption } = &self.all[id];
            if let Some(Assumption { answer: Some((subject, action)), .. }) = assumption
                && !watch.has_fired()
            {
                list.push(Case::of(subject.selector, subject.key, *action));
            }
        }
    }
}
