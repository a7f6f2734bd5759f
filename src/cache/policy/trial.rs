//! Trials: how a polymorphic or megamorphic site finds out that its receivers have changed.
//!
//! A hit leaves no trace, so the only way to learn which receivers a site still meets is to have
//! each miss once more. A site that is *on trial* keeps all of its cases, and goes on gaining and
//! losing them as ever. But it compares only the receivers that it has *seen* since the trial
//! began. The first call of each misses, and is nearly always answered from the site's own cases
//! or from the hashed table.
//!
//! ```text
//! resting ──a review──▶ on trial ──sees all of its cases, or more than it can compare──▶ resting
//!                          │
//!                          └──a review, once it has stopped seeing new receivers──▶ the verdict
//! ```
//!
//! At the *verdict* the site forgets what it has not seen. A site that is not called stays on
//! trial, and costs nothing. Each trial doubles the rest before the next, so a site whose receivers
//! do not change spends next to no time on trial.
//!
//! # Rule `trials`
//!
//! **A site forgets a case only by moving to another case set**, under its shard's lock, as it does
//! for an invalidation.
//!
//! - A trial starts in an `epoch`, before the barrier. The site has seen nothing yet, so its patch
//!   points go to their miss entry and its slots close. It keeps the cases that it does not
//!   compare, so a sweep and a collector still find them.
//! - An answer that the site sees comes from its own cases, from the hashed table or from the
//!   resolver, as for any miss. If a site with a vtable or an itable gets an answer that it cannot
//!   cache, the trial ends, since that table may serve the receiver.
//! - A site forgets cases at the verdict. A site that counts its calls may also forget a rare case,
//!   to make room for a common one. Either way no patch point or slot is left with a case that the
//!   site lacks, even if code memory is full.
//! - If the VM has ever read the site's profile, it may have built upon a forgotten case. So that
//!   case joins the watches' conditions before the shard is unlocked, and a sweep that selects it
//!   there reports the site.
//! - `Family::visit` waits for a barrier once it has listed the answers, since a stale branch could
//!   still lead to a rare case that has just been forgotten. A verdict needs no such wait: what it
//!   forgets has been out of reach since the epoch in which the trial began.

use super::SiteInPolicy;
use crate::answer::Answer;
use crate::cache::case_set::{Cases, SetKind};
use crate::cache::draft::Draft;
use crate::observe::Reason;
use crate::stubs::dispatch::Route;
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;

/// The rounds before a site's first trial. Fewer would try sites that are still warming up.
const FIRST_REST: u32 = 4;
/// How often the rest doubles. It ends at 1,024 rounds, so that even an old site recovers in time.
const MOST_DOUBLINGS: u8 = 8;
/// The verdict comes after this many rounds with no new receiver. With fewer, a site whose
/// receivers take turns slowly would forget each in turn.
const QUIET_ROUNDS: u32 = 4;

/// When a site is next to be reviewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextReview {
    Unchanged,
    Never,
    /// After this many rounds.
    After(u32),
}

impl SiteInPolicy<'_> {
    /// Starts a trial, or gives the verdict on one.
    pub(super) fn review(&mut self, draft: &mut Draft) {
        self.start(draft);
        if self.cases.is_on_trial() {
            // A site that has left its table has changed for good, and may well change again.
            if self.cases.kind() == SetKind::Megamorphic {
                self.state.doublings = 0;
            }
            return give_verdict(draft);
        }

        self.state.doublings = (self.state.doublings + 1).min(MOST_DOUBLINGS);
        // A site that was bound until a storm wants no guards at all, so it simply starts again.
        let would_bind =
            self.rules.binds || (self.state.has_been_bound && self.has_stopped_relinking());
        if would_bind {
            draft.clear();
        } else {
            draft.extras.seen = Some(Vec::new());
        }
        if self.cases.kind() == SetKind::Megamorphic {
            self.state.times_invalidated = 0;
        }
    }

    /// Adds to `draft`, which is on trial, a receiver that the site has not seen before.
    pub(super) fn see(&self, key: Keys, answer: &Answer, draft: &mut Draft) -> Reason {
        let seen = draft.extras.seen.as_mut().expect("a draft that is on trial");
        if seen.len() >= self.rules.limit.into() {
            abandon(draft);
            return Reason::Relearn;
        }
        // A chain's own case comes before the resolver's word, since the site must have only one
        // answer for a key.
        let own = self.cases.action_for(key).filter(|_| self.cases.kind() == SetKind::Chain);
        let case = CachedCase { key, action: own.unwrap_or(answer.action), counter: None };
        seen.insert(seen.partition_point(|other| other.key < key), case);
        draft.add_tokens(key, &answer.tokens);
        Reason::Miss
    }

    /// Ends the trial of a site that has a vtable or an itable, after an answer that it cannot
    /// cache. That table may serve the receiver, which on trial would miss at every call.
    pub(super) fn give_up_trial(&self, draft: &mut Draft) -> Option<Reason> {
        let has_own_table = self.cases.kind() == SetKind::Megamorphic
            && matches!(self.rules.route, Route::Vtable { .. } | Route::Itable { .. });
        if !has_own_table || !self.cases.is_on_trial() {
            return None;
        }
        self.start(draft);
        abandon(draft);
        Some(Reason::Relearn)
    }

    /// When to review the site, now that it has changed into `draft` for `reason`. `was_counting`
    /// is from before the change.
    #[inline]
    pub(super) fn next_review(
        &self,
        draft: Cases<'_>,
        reason: Reason,
        was_counting: bool,
    ) -> NextReview {
        if draft.is_on_trial() {
            return match reason {
                Reason::Miss => NextReview::After(QUIET_ROUNDS),
                _ if self.cases.is_on_trial() => NextReview::Unchanged,
                // The trial has just begun, and waits for a call.
                _ => NextReview::Never,
            };
        }
        let was_resting = !self.cases.is_on_trial() && self.could_learn(self.cases, was_counting);
        match (was_resting, self.could_learn(draft, self.state.counting)) {
            (false, true) => NextReview::After(FIRST_REST << self.state.doublings),
            (true, true) => NextReview::Unchanged,
            (false, false) if !self.cases.is_on_trial() => NextReview::Unchanged,
            (_, false) => NextReview::Never,
        }
    }

    /// Whether a trial could make a site with these cases quicker. One that `is_counting` has none,
    /// since it would lose the counts of the cases that it forgot.
    #[inline]
    fn could_learn(&self, cases: Cases<'_>, is_counting: bool) -> bool {
        let has_several_receivers = match cases.kind() {
            SetKind::Chain => cases.list.len() > 1,
            SetKind::Bound { .. } => false,
            SetKind::Megamorphic => true,
        };
        has_several_receivers && self.family.recovers && !is_counting
    }
}

/// Ends any trial, and leaves the site with all of its cases.
pub(super) fn abandon(draft: &mut Draft) {
    if draft.extras.seen.take().is_some() {
        draft.drop_unused_tokens();
    }
}

/// Ends the trial of a chain that has seen all of its cases, and so has nothing to forget.
#[inline]
pub(super) fn end_if_all_seen(draft: &mut Draft) {
    let has_seen_all = |seen: &mut Vec<CachedCase>| seen.len() == draft.list.len();
    if draft.extras.kind == SetKind::Chain {
        draft.extras.seen.take_if(has_seen_all);
    }
}

/// Makes the site a chain of the receivers that it has seen.
fn give_verdict(draft: &mut Draft) {
    let seen = draft.extras.seen.clone().expect("a draft that is on trial");
    draft.keep_cases(|case| seen.contains(case));
    for case in seen {
        if !draft.list.contains(&case) {
            draft.add_case(case.key, case.action);
        }
    }
    draft.extras.seen = None;
    draft.extras.kind = SetKind::Chain;
}
