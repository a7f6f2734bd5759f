//! A site's state machine, as one pure function.
//!
//! ```text
//! unlinked ──answer──▶ chain of 1..=limit ──answer──▶ megamorphic ──reset──▶ unlinked
//!     │                        │                           ▲
//!     └──answer──▶ bound ──────┴──invalidated too often────┘
//! ```

use super::case_set::{Cases, SetKind};
use super::draft::Draft;
use crate::observe::{Cause, Reason};
use crate::selection::{Replacement, Selection, Subject};
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::Otherwise;

/// A megamorphic site keeps a guard for a receiver that had at least one call in this many.
const HOT_SHARE: u64 = 4;

/// What is fixed for a site's life.
#[derive(Clone, Copy)]
pub struct SiteRules {
    pub selector: u64,
    pub limit: u8,
    pub binds: bool,
    pub route: Route,
    pub rules: FamilyRules,
}

/// What is the same for all of a family's sites.
#[derive(Clone, Copy)]
pub struct FamilyRules {
    pub relink_limit: Option<u8>,
    pub second_word: SecondWord,
}

/// What a site remembers besides its cases.
#[derive(Clone, Copy, Default)]
pub struct PolicyState {
    pub counting: bool,
    /// Invalidations that undid a link, since the site was made or reset.
    undone_links: u8,
    /// It has gained a case since the last of those.
    has_relinked: bool,
}

/// What can happen to a site.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// A receiver with `key` missed, and this is its current answer.
    Answer {
        key: Keys,
        action: Action,
        tokens: &'a [u64],
    },
    Invalidate(&'a Selection, Cause),
    /// With no replacement the answers go, and the resolver gives the new ones.
    Retarget(&'a Selection, Option<Replacement>),
    /// The calls of each case, and those of other receivers.
    Reorder(&'a [u64], u64),
    SetCounting(bool),
    Reset,
}

#[derive(Clone, Copy)]
pub struct Transition {
    pub policy_state: PolicyState,
    /// If there is one, the draft holds the site's next cases, which may yet be the same.
    pub reason: Option<Reason>,
    /// The answer belongs in the family's hashed table, under this key.
    pub table_key: Option<Keys>,
}

impl SiteRules {
    pub fn fixed_key(&self) -> Option<u64> {
        if let Route::FixedKey(key) = self.route { Some(key) } else { None }
    }

    fn has_stopped_relinking(&self, policy_state: PolicyState) -> bool {
        self.rules.relink_limit.is_some_and(|limit| policy_state.undone_links >= limit)
    }

    /// Whether a bound or megamorphic site should miss on a new receiver, so as to count it.
    fn learns_receivers(&self, policy_state: PolicyState, cases: usize) -> bool {
        policy_state.counting
            && cases < self.limit.into()
            && !self.has_stopped_relinking(policy_state)
    }
}

/// What `input` does to a site. The draft is left with no counters and no table.
#[inline(always)]
pub fn transition(
    options: &SiteRules,
    mut policy_state: PolicyState,
    cases: Cases<'_>,
    input: Input<'_>,
    draft: &mut Draft,
) -> Transition {
    let selected = |selection: &'_ Selection, (key, action)| {
        let (selector, second_word) = (options.selector, options.rules.second_word);
        selection.matches(Subject { selector, key, second_word }, action, cases.tokens_of(key))
    };
    // Most of what a megamorphic site is told leaves it as it is, which needs no draft.
    if let (Input::Answer { key, .. }, SetKind::Megamorphic) = (input, cases.kind())
        && !(cases.action_for(key).is_none()
            && options.learns_receivers(policy_state, cases.list.len()))
    {
        let table_key =
            Some(options.fixed_key().map_or(key, Keys::from)).filter(|_| !cases.guards(key));
        return Transition { policy_state, reason: None, table_key };
    }
    // Returns whether there were any.
    let remove = |selection, draft: &mut Draft| {
        let mut has_removed = false;
        cases.for_each_answer(
            #[inline(always)]
            |key, action| {
                if selected(selection, (key, action)) {
                    draft.remove(key);
                    has_removed = true;
                }
            },
        );
        has_removed
    };
    let mut table_key = None;
    draft.start_from(options.selector, cases);

    let reason = match input {
        Input::Answer { key, action, tokens } => {
            let asked = options.fixed_key().map_or(key, Keys::from);
            let is_new = cases.action_for(key).is_none();
            let learns = is_new && options.learns_receivers(policy_state, cases.list.len());
            let changes = match cases.kind() {
                SetKind::Chain if options.binds => {
                    draft.extras.kind = SetKind::Bound { key: asked, action };
                    draft.add_tokens(asked, tokens);
                    if learns {
                        draft.add_case(key, action);
                    }
                    true
                }
                SetKind::Bound { action, .. } if learns => {
                    draft.add_case(key, action);
                    true
                }
                SetKind::Bound { .. } => false,
                SetKind::Chain if !is_new => false,
                SetKind::Chain if cases.list.len() >= options.limit.into() => {
                    table_key = Some(asked);
                    draft.make_megamorphic();
                    true
                }
                // A site with a fixed key is megamorphic only once it has stopped relinking, so it
                // never learns here.
                SetKind::Chain | SetKind::Megamorphic => {
                    draft.add_case(key, action);
                    draft.add_tokens(key, tokens);
                    true
                }
            };
            policy_state.has_relinked |= changes;
            changes.then_some(Reason::Miss)
        }
        Input::Invalidate(selection, _) if !remove(selection, draft) => None,
        Input::Invalidate(_, cause) => {
            // The other cases of a bound site are only being counted.
            let loses_answer = draft.cases().binding().is_none();
            if loses_answer && std::mem::take(&mut policy_state.has_relinked) {
                policy_state.undone_links = policy_state.undone_links.saturating_add(1);
            }
            let could_relink = loses_answer && cases.kind() != SetKind::Megamorphic;
            if could_relink && options.has_stopped_relinking(policy_state) {
                draft.make_megamorphic();
                Some(Reason::Storm)
            } else {
                Some(Reason::Invalidated(cause))
            }
        }
        Input::Retarget(selection, None) => remove(selection, draft).then_some(Reason::Retarget),
        Input::Retarget(selection, _) if !cases.answers().any(|it| selected(selection, it)) => None,
        Input::Retarget(selection, Some(new)) => {
            // The selection is a target or an action, so the key makes no difference.
            draft.map_actions(|old| {
                if selected(selection, (Keys::default(), old)) { new.of(old) } else { old }
            });
            Some(Reason::Retarget)
        }
        Input::Reorder(..) if cases.binding().is_some() => None,
        Input::Reorder(calls, other_calls) => {
            // The most called first, and otherwise in the order that they had.
            let mut counted = Vec::new();
            for (&calls, case) in calls.iter().zip(draft.list.drain(..)) {
                counted
                    .insert(counted.partition_point(|&(other, _)| other >= calls), (calls, case));
            }
            let total = calls.iter().copied().fold(other_calls, u64::saturating_add);
            let least =
                if cases.kind() == SetKind::Chain { 0 } else { total.div_ceil(HOT_SHARE).max(1) };
            draft.list.extend(counted.iter().map(|&(_, case)| case));
            draft.set_hot(counted.partition_point(|&(calls, _)| calls >= least));
            Some(Reason::Reorder)
        }
        Input::SetCounting(on) => {
            policy_state.counting = on;
            Some(Reason::Counting)
        }
        Input::Reset => {
            policy_state.undone_links = 0;
            draft.clear();
            Some(Reason::Reset)
        }
    };

    let (kind, len) = (draft.extras.kind, draft.list.len());
    let compares_all = policy_state.counting || matches!(kind, SetKind::Chain);
    draft.extras.unguarded = if compares_all { 0 } else { len as u8 - draft.extras.hot };
    draft.extras.otherwise = match kind {
        SetKind::Chain => Otherwise::Miss,
        _ if options.learns_receivers(policy_state, len) => Otherwise::Miss,
        SetKind::Bound { action, .. } => Otherwise::Action(action),
        SetKind::Megamorphic => Otherwise::Megamorphic(options.route),
    };
    Transition { policy_state, reason, table_key }
}
