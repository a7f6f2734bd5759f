//! What watches hold of one family's answers and tokens (rule `watches`).

use std::sync::Arc;

use crate::id::ConditionId;
use crate::link::WatchState;
use crate::observe::Case;
use crate::selection::{Index, Selection, Subject, Term};
use crate::stubs::action::Action;
use crate::util::slab::Slab;
use crate::words::{WordRole, Words};

/// An answer with its tokens, or tokens alone.
pub struct Watched {
    pub answer: Option<(Subject, Action)>,
    pub tokens: Box<[u64]>,
}

impl Watched {
    fn add_to(&self, index: &mut Index<ConditionId>, id: ConditionId) {
        index.open(id);
        if let Some((Subject { selector, key, second_word }, action)) = self.answer {
            index.add(id, Term::selector(selector));
            index.add_answer(id, key, second_word, action);
        }
        self.tokens.iter().for_each(|&token| index.add(id, Term::token(token)));
    }

    pub fn is_in(&self, selection: &Selection) -> bool {
        match (self.answer, selection) {
            (Some((subject, action)), _) => {
                selection.matches(subject, action, self.tokens.iter().copied())
            }
            (None, Selection::Token(token)) => self.tokens.contains(token),
            (None, _) => matches!(selection, Selection::All),
        }
    }
}

struct Condition {
    watch: Arc<WatchState>,
    /// `None` once an invalidation has matched it, and it has left the index.
    watched: Option<Watched>,
}

#[derive(Default)]
pub struct Watches {
    all: Slab<ConditionId, Condition>,
    index: Index<ConditionId>,
}

impl Watches {
    /// It stays until it is [removed](Self::remove).
    pub fn add(&mut self, watch: &Arc<WatchState>, watched: Watched) -> ConditionId {
        let id = self.all.next_id();
        watched.add_to(&mut self.index, id);
        self.all.insert(Condition { watch: Arc::clone(watch), watched: Some(watched) })
    }

    pub fn remove(&mut self, id: ConditionId) {
        if self.all.remove(id).watched.is_some() {
            self.index.remove(id);
        }
    }

    pub fn shrink(&mut self) {
        self.index.shrink();
        if self.all.shrink() {
            self.index.trim_ids();
        }
    }

    /// The watches that hold something in `selection`, which they then no longer do.
    pub fn take_matching(&mut self, selection: &Selection) -> Vec<Arc<WatchState>> {
        let mut found = Vec::new();
        for id in self.index.holders(selection) {
            let Condition { watch, watched } = &mut self.all[id];
            if watched.take_if(|it| it.is_in(selection)).is_some() {
                found.push(Arc::clone(watch));
                self.index.remove(id);
            }
        }
        found
    }

    /// What a watch that has fired still holds may be dead, and is forgotten.
    pub fn relocate(&mut self, words: &mut Words) {
        self.index = Index::default();
        self.all.for_each_mut(|id, Condition { watch, watched }| {
            watched.take_if(|_| watch.has_fired());
            let Some(watched) = watched else { return };
            if let Some((of, action)) = &mut watched.answer {
                of.selector = words.moved(WordRole::Selector, of.selector);
                (of.key, *action) = (words.keys(of.key), words.action(*action));
            }
            words.tokens(&mut watched.tokens);
            watched.add_to(&mut self.index, id);
        });
    }

    /// Adds the answers of the watches that have not fired.
    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        let all = self.index.holders(&Selection::All).into_iter().map(|id| &self.all[id]);
        let answers =
            all.filter(|it| !it.watch.has_fired()).filter_map(|it| it.watched.as_ref()?.answer);
        list.extend(answers.map(|(of, action)| Case::of(of.selector, of.key, action)));
    }
}
