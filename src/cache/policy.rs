//! A site's state machine, as one pure function: [`decide`].
//!
//! | from | on | to |
//! |---|---|---|
//! | unlinked | an answer | a chain of one case, or bound if the site or the answer says so |
//! | a chain | an answer for a new key | a longer chain, or megamorphic past the site's limit |
//! | a chain, or bound | an invalidation | a shorter chain or unlinked, or megamorphic in a storm |
//! | megamorphic | an answer, or an invalidation | megamorphic |
//! | a longer chain, or megamorphic | a review, and then another | a chain of the receivers that it met in between |
//! | any | a reset | unlinked |
//!
//! A *chain* compares the key with each of its cases. A *bound* site gives its first answer to
//! every receiver, with no guard. A *megamorphic* site finds its answers in a table. A *storm* is
//! when a site's cases are invalidated so soon, and so often, that linking it again is not worth
//! the cost. *Reviews* are how a site recovers when its receivers change: see `policy/trial.rs`.
//!
//! The policy changes nothing but a draft. All that must happen as a result is in the [`Decision`]
//! that it returns.

mod trial;

pub use trial::NextReview;

use std::num::NonZeroU8;

use super::case_set::{Cases, SetKind};
use super::counters::{CallCounts, Sample};
use super::draft::Draft;
use crate::answer::Answer;
use crate::observe::{Cause, Reason};
use crate::selection::{Replacement, Selection, Subject};
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::Otherwise;
use crate::sync::Round;

/// A megamorphic site keeps a guard for a receiver that had at least one call in this many.
const HOT_SHARE: u64 = 4;
/// In the profile of a counting site, a receiver takes the place of a case if it seems to have had
/// this many times the calls. A sample is rough, and receivers that are about equal must not keep
/// changing places.
const COMMONER_BY: u64 = 2;

/// What is the same for all of a family's sites.
#[derive(Clone, Copy)]
pub struct FamilyRules {
    /// The number of invalidations that make a storm, if there is such a limit.
    pub relink_limit: Option<u8>,
    /// Its sites are reviewed, and its tables drop answers that are not in use.
    pub recovers: bool,
    pub second_word: SecondWord,
}

/// What the VM chose for a site when it made it.
#[derive(Clone, Copy)]
pub struct SiteRules {
    pub selector: u64,
    /// The most cases that the site compares.
    pub limit: u8,
    /// The site's first answer serves every receiver.
    pub binds: bool,
    /// How the site finds an answer once it is megamorphic.
    pub route: Route,
}

impl SiteRules {
    /// The key that the resolver is asked about whatever the receiver, if the site has one.
    pub fn fixed_key(&self) -> Option<u64> {
        if let Route::FixedKey(key) = self.route { Some(key) } else { None }
    }
}

/// What the policy remembers of a site, besides its cases.
#[derive(Clone, Copy)]
pub struct PolicyState {
    /// The site counts its calls by receiver.
    pub counting: bool,
    /// The site has been bound at some time, and so may have had cases that were copies of a
    /// binding.
    pub has_been_bound: bool,
    /// How many times in a row the site has gained a case and been invalidated within one round.
    times_invalidated: u8,
    /// The round in which the site last gained a case, [in brief](Round::in_brief), if it has gained
    /// one since its last invalidation.
    gained_in: Option<NonZeroU8>,
    /// How often the rest between its trials has doubled.
    doublings: u8,
}

impl PolicyState {
    pub fn new(counting: bool) -> PolicyState {
        PolicyState {
            counting,
            has_been_bound: false,
            times_invalidated: 0,
            gained_in: None,
            doublings: 0,
        }
    }
}

/// What can happen to a site.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// A receiver with `key` missed, and this is its answer. A counting site has a `sample` if that
    /// receiver is common among those that its profile does not name.
    Answer {
        key: Keys,
        answer: &'a Answer,
        sample: Option<&'a Sample>,
    },
    /// A receiver missed, and its answer is not to be cached.
    Uncached,
    /// The time has come that the last [`Decision`] named.
    Review,
    /// The selected answers are no longer right.
    Invalidate(&'a Selection, Cause),
    /// The selected answers get other actions. With no replacement they are removed instead, and
    /// the resolver gives the new ones.
    Retarget(&'a Selection, Option<Replacement>),
    /// The cases are to be ordered by these counts.
    Reorder(&'a CallCounts),
    SetCounting(bool),
    Reset,
}

/// What an [`Input`] does to a site. It goes with the shard's one draft, so it must be
/// committed before the next decision is made.
#[must_use]
pub struct Decision {
    pub(super) state: PolicyState,
    /// `None` if the site keeps its cases. Otherwise its next cases are in the draft.
    pub(super) reason: Option<Reason>,
    /// The key under which the answer must be added to the selector's hashed table, if it must.
    pub add_to_table: Option<Keys>,
    pub table_use: TableUse,
    pub(super) next_review: NextReview,
}

impl Decision {
    /// Whether the site may lose cases that no invalidation has named.
    pub fn may_forget(&self) -> bool {
        self.reason == Some(Reason::Relearn)
    }
}

/// Whether a site starts or stops probing its selector's hashed table. A table stays allocated
/// while any site probes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TableUse {
    Unchanged,
    Starts,
    Stops,
}

/// A site, as the policy sees it.
pub struct SiteInPolicy<'a> {
    pub family: FamilyRules,
    pub rules: &'a SiteRules,
    pub state: PolicyState,
    pub cases: Cases<'a>,
    pub now: Round,
}

/// Decides what `input` does to `site`. If its cases change, they are left in `draft`, with no
/// counters.
#[inline]
pub fn decide(mut site: SiteInPolicy<'_>, input: Input<'_>, draft: &mut Draft) -> Decision {
    let was_counting = site.state.counting;
    let mut add_to_table = None;
    let reason = match input {
        Input::Answer { key, answer, sample } => {
            if site.belongs_in_table(key) {
                add_to_table = Some(site.asked_key(key));
            }
            site.answer(key, answer, sample, draft)
        }
        Input::Uncached => site.give_up_trial(draft),
        Input::Review => {
            site.review(draft);
            Some(Reason::Relearn)
        }
        Input::Invalidate(selection, cause) => site.invalidate(selection, cause, draft),
        Input::Retarget(selection, Some(replacement)) => {
            site.retarget(selection, replacement, draft)
        }
        Input::Retarget(selection, None) => {
            site.remove(selection, draft).then_some(Reason::Retarget)
        }
        Input::Reorder(counts) => site.reorder(counts, draft),
        Input::SetCounting(on) => {
            site.state.counting = on;
            site.start(draft);
            if on {
                trial::abandon(draft);
            }
            Some(Reason::Counting)
        }
        Input::Reset => {
            site.state.times_invalidated = 0;
            site.state.doublings = 0;
            site.start(draft);
            draft.clear();
            Some(Reason::Reset)
        }
    };
    let mut table_use = TableUse::Unchanged;
    let mut next_review = NextReview::Unchanged;
    if let Some(reason) = reason {
        trial::end_if_all_seen(draft);
        table_use = site.choose_dispatch(draft);
        next_review = site.next_review(draft.cases(), reason, was_counting);
    }
    Decision { state: site.state, reason, add_to_table, table_use, next_review }
}

/// Makes `draft` what the site would be if it were not on trial, but for the address of its table.
pub fn without_trial(site: SiteInPolicy<'_>, draft: &mut Draft) {
    site.start(draft);
    trial::abandon(draft);
    site.choose_dispatch(draft);
}

/// Each method for an input returns why the site changes, or `None` if it does not.
impl SiteInPolicy<'_> {
    /// Makes `draft` a copy of the site's cases, to be edited.
    fn start(&self, draft: &mut Draft) {
        draft.start_from(self.rules.selector, self.cases);
    }

    /// The key that the resolver is asked about for a receiver with `key`.
    fn asked_key(&self, key: Keys) -> Keys {
        self.rules.fixed_key().map_or(key, Keys::from)
    }

    /// Whether the site has been invalidated so often that it is not worth linking again.
    fn has_stopped_relinking(&self) -> bool {
        self.family.relink_limit.is_some_and(|limit| self.state.times_invalidated >= limit)
    }

    /// Whether a bound or megamorphic site with this many cases wants another. It has no use for
    /// one but to count that receiver's calls.
    fn wants_receivers(&self, cases: usize) -> bool {
        self.state.counting && cases < self.rules.limit.into() && !self.has_stopped_relinking()
    }

    /// Whether the site would take `key` as a new case, just to count it.
    fn wants_to_count(&self, key: Keys) -> bool {
        self.wants_receivers(self.cases.list.len()) && self.cases.action_for(key).is_none()
    }

    /// Whether `key` is one receiver too many for a chain.
    fn overflows_with(&self, key: Keys) -> bool {
        self.cases.list.len() >= self.rules.limit.into() && self.cases.action_for(key).is_none()
    }

    /// Whether the site will look for the answer for `key` in the hashed table, and not in a guard.
    fn belongs_in_table(&self, key: Keys) -> bool {
        match self.cases.kind() {
            SetKind::Chain => !self.rules.binds && self.overflows_with(key),
            SetKind::Bound { .. } => false,
            SetKind::Megamorphic => !self.wants_to_count(key) && !self.cases.compares(key),
        }
    }

    fn answer(
        &mut self,
        key: Keys,
        answer: &Answer,
        sample: Option<&Sample>,
        draft: &mut Draft,
    ) -> Option<Reason> {
        let has_gained = self.gain(key, answer, draft);
        let reason = if self.cases.is_on_trial() && !self.cases.compares(key) {
            if !has_gained {
                self.start(draft);
            }
            self.see(key, answer, draft)
        } else if has_gained {
            Reason::Miss
        } else {
            self.displace(key, answer, sample?, draft)?
        };
        self.state.gained_in = Some(self.now.in_brief());
        Some(reason)
    }

    /// Makes `draft` the site's cases with the answer for `key`, unless the site has no use for
    /// that. Returns whether it did.
    fn gain(&mut self, key: Keys, answer: &Answer, draft: &mut Draft) -> bool {
        let &Answer { action, ref tokens, is_for_every_receiver, .. } = answer;
        // An answer for every receiver says nothing of a second word.
        let binds = self.rules.binds
            || (is_for_every_receiver
                && self.cases.list.is_empty()
                && self.family.second_word == SecondWord::Absent);
        match self.cases.kind() {
            SetKind::Chain if binds => {
                self.state.has_been_bound = true;
                self.start(draft);
                draft.extras.kind = SetKind::Bound { key: self.asked_key(key), action };
                draft.add_tokens(self.asked_key(key), tokens);
                if self.wants_to_count(key) {
                    draft.add_case(key, action);
                }
            }
            SetKind::Chain if self.overflows_with(key) => {
                self.start(draft);
                draft.make_megamorphic();
            }
            SetKind::Chain if self.cases.action_for(key).is_none() => {
                self.start(draft);
                draft.add_case(key, action);
                draft.add_tokens(key, tokens);
            }
            SetKind::Bound { action: binding, .. } if self.wants_to_count(key) => {
                self.start(draft);
                draft.add_case(key, binding);
            }
            // A site with a fixed key is megamorphic only after a storm, and then never wants to
            // count. So here `key` is the one that the resolver was asked about.
            SetKind::Megamorphic if self.wants_to_count(key) => {
                self.start(draft);
                draft.add_case(key, action);
                draft.add_tokens(key, tokens);
            }
            _ => return false,
        }
        true
    }

    /// Gives a common receiver the place of the case with the fewest calls, in a counting site that
    /// has no room for another.
    fn displace(
        &self,
        key: Keys,
        answer: &Answer,
        sample: &Sample,
        draft: &mut Draft,
    ) -> Option<Reason> {
        let is_sampling = self.family.recovers && self.cases.plan().remainder.is_some();
        if !is_sampling || self.has_stopped_relinking() {
            return None;
        }
        let counted = sample.counts.by_case.iter().zip(self.cases.list);
        let (&fewest, rarest) = counted.min_by_key(|&(calls, _)| calls)?;
        if sample.calls <= fewest.saturating_mul(COMMONER_BY) {
            return None;
        }
        self.start(draft);
        draft.keep_cases(|case| case.key != rarest.key);
        match self.cases.binding() {
            Some((_, binding)) => draft.add_case(key, binding),
            None => {
                draft.add_case(key, answer.action);
                draft.add_tokens(key, &answer.tokens);
            }
        }
        Some(Reason::Relearn)
    }

    fn invalidate(
        &mut self,
        selection: &Selection,
        cause: Cause,
        draft: &mut Draft,
    ) -> Option<Reason> {
        if !self.remove(selection, draft) {
            return None;
        }
        // A site that is still bound has lost only a receiver that it was counting.
        if draft.cases().binding().is_some() {
            return Some(Reason::Invalidated(cause));
        }
        // A site whose latest case has outlived a reclaim was worth linking, which ends a storm. In
        // brief, an old round can look like this one. At worst that starts a storm, which a trial ends.
        if let Some(round) = self.state.gained_in.take() {
            let is_short_lived = round == self.now.in_brief();
            let times = &mut self.state.times_invalidated;
            *times = if is_short_lived { times.saturating_add(1) } else { 0 };
        }
        if self.has_stopped_relinking() {
            trial::abandon(draft);
            if self.cases.kind() != SetKind::Megamorphic {
                draft.make_megamorphic();
                return Some(Reason::Storm);
            }
        }
        Some(Reason::Invalidated(cause))
    }

    /// Makes `draft` the site's cases without the selected answers. Returns whether there were any.
    fn remove(&self, selection: &Selection, draft: &mut Draft) -> bool {
        self.start(draft);
        let mut has_removed = false;
        for (key, action) in self.cases.answers() {
            if self.is_selected(selection, key, action) {
                draft.remove(key);
                has_removed = true;
            }
        }
        has_removed
    }

    fn retarget(
        &self,
        selection: &Selection,
        replacement: Replacement,
        draft: &mut Draft,
    ) -> Option<Reason> {
        // A retarget selects by action alone, so any key will do.
        let is_selected = |action| self.is_selected(selection, Keys::default(), action);
        if !self.cases.answers().any(|(_, action)| is_selected(action)) {
            return None;
        }
        self.start(draft);
        draft.map_actions(|old| if is_selected(old) { replacement.apply(old) } else { old });
        Some(Reason::Retarget)
    }

    fn reorder(&self, counts: &CallCounts, draft: &mut Draft) -> Option<Reason> {
        if self.cases.binding().is_some() {
            return None;
        }
        self.start(draft);
        let mut counted = Vec::from_iter(counts.by_case.iter().copied().zip(draft.list.drain(..)));
        // The sort is stable, so cases with equal counts keep their order.
        counted.sort_by_key(|&(calls, _)| std::cmp::Reverse(calls));
        draft.list.extend(counted.iter().map(|&(_, case)| case));

        // A chain compares all of its cases anyway. A megamorphic site compares only the hot ones.
        let least = match self.cases.kind() {
            SetKind::Chain => 0,
            _ => counts.total().div_ceil(HOT_SHARE).max(1),
        };
        draft.set_hot(counted.partition_point(|&(calls, _)| calls >= least));
        Some(Reason::Reorder)
    }

    fn is_selected(&self, selection: &Selection, key: Keys, action: Action) -> bool {
        let subject =
            Subject { selector: self.rules.selector, key, second_word: self.family.second_word };
        selection.matches(subject, action, self.cases.tokens_of(key))
    }

    /// Says in `draft` which of its cases a stub compares, and what happens to any other receiver.
    fn choose_dispatch(&self, draft: &mut Draft) -> TableUse {
        let len = draft.list.len();
        let extras = &mut draft.extras;
        let is_on_trial = extras.seen.is_some();
        let compares_all = self.state.counting || extras.kind == SetKind::Chain;
        extras.profile_only = if compares_all { 0 } else { len as u8 - extras.hot };
        extras.otherwise = match extras.kind {
            SetKind::Chain => Otherwise::Miss,
            _ if is_on_trial => Otherwise::Miss,
            // A new receiver must miss, to be given a counter.
            _ if self.wants_receivers(len) => Otherwise::Miss,
            SetKind::Bound { action, .. } => Otherwise::Action(action),
            SetKind::Megamorphic => Otherwise::Megamorphic(self.rules.route),
        };

        let needs_table = matches!(extras.otherwise, Otherwise::Megamorphic(_));
        extras.table = if needs_table { self.cases.table() } else { None };
        match (self.cases.table().is_some(), needs_table) {
            (false, true) => TableUse::Starts,
            (true, false) => TableUse::Stops,
            _ => TableUse::Unchanged,
        }
    }
}
