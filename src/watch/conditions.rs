//! What the VM assumes of one family. The family's lock guards it.
//!
//! Most conditions are a watch's. The others are cases that a site showed in its profile, and has
//! since forgotten. The VM may have inlined one, and is promised a report when it is invalidated.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::id::{ConditionId, SiteId, SiteRef};
use crate::link::WatchState;
use crate::observe::Case;
use crate::selection::{AnswerIndex, Selection, Subject, Term};
use crate::stubs::action::Action;
use crate::stubs::key::SecondWord;
use crate::util::shrink::shrink_map;
use crate::util::slab::Slab;
use crate::words::{Extent, WordMapper, WordRole, YoungWords, list_words};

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

/// Who is to be told when an assumption ends.
#[derive(Clone)]
pub enum Assumer {
    /// The watch is fired.
    Watch(Arc<WatchState>),
    /// The site, which has forgotten the answer, is reported.
    Site(SiteRef),
}

struct Condition {
    assumer: Assumer,
    /// `None` once it has ended, and left the index.
    assumption: Option<Assumption>,
}

impl Condition {
    /// Whether it is a fired watch's. The VM need not keep alive what that assumed, so those words
    /// are not shown to it.
    fn has_fired(&self) -> bool {
        matches!(&self.assumer, Assumer::Watch(watch) if watch.has_fired())
    }
}

/// All the conditions in one family.
pub struct Conditions {
    all: Slab<ConditionId, Condition>,
    index: AnswerIndex<ConditionId>,
    /// The conditions of each site that has any.
    forgotten: FxHashMap<SiteId, Vec<ConditionId>>,
    young: YoungWords<ConditionId>,
    second_word: SecondWord,
}

impl Conditions {
    pub fn new(second_word: SecondWord) -> Conditions {
        Conditions {
            all: Slab::default(),
            index: AnswerIndex::default(),
            forgotten: FxHashMap::default(),
            young: YoungWords::default(),
            second_word,
        }
    }

    /// Adds a condition. Its id stays in use until it is [removed](Self::remove), even after it has
    /// ended.
    pub(super) fn add(&mut self, assumer: Assumer, assumption: Assumption) -> ConditionId {
        assumption.add_to(&mut self.index, self.all.next_id());
        let id = self.all.insert(Condition { assumer, assumption: Some(assumption) });
        self.note_young(id);
        id
    }

    pub(super) fn remove(&mut self, id: ConditionId) {
        self.end(id);
        self.all.remove(id);
    }

    fn end(&mut self, id: ConditionId) {
        if self.all[id].assumption.take().is_some() {
            self.index.remove(id);
            self.young.remove(id);
        }
    }

    /// Adds an answer that `site` has forgotten, unless it has forgotten the same before.
    pub fn add_forgotten(
        &mut self,
        site: SiteRef,
        subject: Subject,
        action: Action,
        tokens: Box<[u64]>,
    ) {
        let assumption = Assumption { answer: Some((subject, action)), tokens };
        let mut earlier = self.forgotten.get(&site.id).into_iter().flatten();
        if !earlier.any(|&id| self.all[id].assumption.as_ref() == Some(&assumption)) {
            let id = self.add(Assumer::Site(site), assumption);
            self.forgotten.entry(site.id).or_default().push(id);
        }
    }

    /// Removes all that a site has forgotten.
    pub fn remove_forgotten(&mut self, site: SiteId) {
        for id in self.forgotten.remove(&site).unwrap_or_default() {
            self.remove(id);
        }
    }

    /// Gives back the room that a peak left.
    pub fn shrink(&mut self) {
        shrink_map(&mut self.forgotten);
        self.index.shrink();
        if self.all.shrink() {
            self.index.trim_ids();
        }
    }

    /// Ends each condition that is in `selection`, and returns who is to be told. An invalidation
    /// of `one_site` leaves alone what other sites have forgotten, as it does their cases.
    pub fn take_matching(
        &mut self,
        selection: &Selection,
        one_site: Option<SiteId>,
    ) -> Vec<Assumer> {
        let mut assumers = Vec::new();
        for id in self.index.holders(selection) {
            let Condition { assumer, assumption } = &self.all[id];
            if !assumption.as_ref().is_some_and(|assumption| assumption.is_in(selection)) {
                continue;
            }
            let assumer = assumer.clone();
            match assumer {
                Assumer::Watch(_) => self.end(id),
                Assumer::Site(site) if one_site.is_some_and(|one| one != site.id) => continue,
                Assumer::Site(site) => self.remove_one_forgotten(site.id, id),
            }
            assumers.push(assumer);
        }
        assumers
    }

    fn remove_one_forgotten(&mut self, site: SiteId, id: ConditionId) {
        let ids = self.forgotten.get_mut(&site).expect("a site that has forgotten a case");
        ids.retain(|&other| other != id);
        if ids.is_empty() {
            self.forgotten.remove(&site);
        }
        self.remove(id);
    }
}

/// Collections.
impl Conditions {
    /// Adds to `list` the answers that are assumed.
    pub fn list_answers(&mut self, list: &mut Vec<Case>) {
        for id in self.in_force(Extent::All) {
            if let Some(Assumption { answer: Some((subject, action)), .. }) =
                self.all[id].assumption
            {
                list.push(Case::of(subject.selector, subject.key, action));
            }
        }
    }

    /// Replaces each of the VM's words by what `mapper` gives.
    pub fn map_words(&mut self, extent: Extent, mapper: &mut WordMapper<'_>) {
        for id in self.in_force(extent) {
            let Some(assumption) = &mut self.all[id].assumption else { continue };
            let mapped = assumption.mapped(mapper);
            if mapped != *assumption {
                self.index.remove(id);
                mapped.add_to(&mut self.index, id);
                *assumption = mapped;
            }
        }
    }

    /// Starts keeping track of young words. All that is assumed now counts as young.
    pub fn start_young_words(&mut self) {
        self.young.start();
        for id in self.in_force(Extent::All) {
            self.note_young(id);
        }
    }

    /// The young words of the conditions that are in force. Those of fired watches end first.
    pub fn young_words(&mut self) -> &mut YoungWords<ConditionId> {
        self.in_force(Extent::Young);
        &mut self.young
    }

    /// The conditions in `extent` that have not ended. Those of fired watches end here.
    fn in_force(&mut self, extent: Extent) -> Vec<ConditionId> {
        let mut ids = match extent {
            Extent::All => self.index.holders(&Selection::All),
            Extent::Young => self.young.holders(),
        };
        for fired in Vec::from_iter(ids.extract_if(.., |id| self.all[*id].has_fired())) {
            self.end(fired);
        }
        ids
    }

    fn note_young(&mut self, id: ConditionId) {
        let Some(assumption) = &self.all[id].assumption else { return };
        let show = |mapper: &mut WordMapper<'_>| drop(assumption.mapped(mapper));
        self.young.add(id, || list_words(self.second_word, show));
    }
}
