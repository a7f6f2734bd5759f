//! A *case set*: all that a site knows, as one immutable value.
//!
//! A site changes by moving to another set. So a lookup can read a site's set with no lock, sites
//! that know the same can share one, and a stub can be made from a set and stay right for it.

use std::hash::BuildHasher;
use std::mem::ManuallyDrop;
use std::num::NonZeroU64;

use rustc_hash::FxBuildHasher;

use super::shared_view::SharedView;
use super::view;
use super::view::View;
use crate::stubs::action::{Action, MIXER};
use crate::stubs::dispatch::Route;
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Counter, Otherwise, Plan};
use crate::util::digest::Digest;
use crate::words::{WordMapper, WordRole};

/// How a site uses its cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetKind {
    /// Each case is compared in turn, and any other receiver misses. With no cases the site is
    /// unlinked.
    Chain,
    /// `action`, which was the answer for `key`, serves every receiver. Any cases are receivers
    /// that are being counted.
    Bound { key: Keys, action: Action },
    /// The site uses a table. Its cases are those that it saw on its way here, and are compared
    /// first only if they are being counted or are hot.
    Megamorphic,
}

/// The parts of a set other than its cases. Most sets have [`Extras::PLAIN`], and then store none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extras {
    pub kind: SetKind,
    /// This many cases come first, in the order of their counts when the VM last reordered the
    /// site. The rest are sorted by key, so that sites share a set whatever order they met their
    /// receivers in.
    pub hot: u8,
    /// This many cases come last, and are only for the site's profile: no stub or lookup compares
    /// them.
    pub profile_only: u8,
    /// If the site is on [trial](super::policy), the answers for the receivers that it has seen
    /// since that began, sorted by key. They are then all that a stub or a lookup compares.
    pub seen: Option<Vec<CachedCase>>,
    /// Each token that an answer depends on, after that answer's key. They are sorted.
    pub tokens: Vec<(Keys, u64)>,
    /// What happens to a receiver that no compared case matches.
    pub otherwise: Otherwise,
    /// The counter of the calls that `otherwise` serves, if the site is counting.
    pub remainder: Option<Counter>,
    /// The address of the selector's [`TableCell`](crate::table::TableCell), if `otherwise` ends in
    /// the hashed table.
    pub table: Option<NonZeroU64>,
}

impl Extras {
    /// A chain with no tokens, in order of key.
    pub const PLAIN: Extras = Extras {
        kind: SetKind::Chain,
        hot: 0,
        profile_only: 0,
        seen: None,
        tokens: Vec::new(),
        otherwise: Otherwise::Miss,
        remainder: None,
        table: None,
    };
}

/// The content of a [`CaseSet`] or of a [`Draft`](super::Draft), borrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cases<'a> {
    pub selector: u64,
    pub list: &'a [CachedCase],
    /// `None` for [`Extras::PLAIN`].
    pub extras: Option<&'a Extras>,
}

/// The hashes by which a set, and its stub, are found.
#[derive(Clone, Copy)]
pub struct Digests {
    /// The hash of the plan alone. Sets of different selectors can have the same plan, and so one
    /// stub.
    pub plan: Digest,
    pub whole: Digest,
}

impl<'a> Cases<'a> {
    pub const UNLINKED: Cases<'static> = Cases { selector: 0, list: &[], extras: None };

    #[inline]
    pub fn kind(self) -> SetKind {
        self.extras.map_or(SetKind::Chain, |extras| extras.kind)
    }

    #[inline]
    pub fn is_unlinked(self) -> bool {
        self.list.is_empty() && self.extras.is_none()
    }

    /// What the site has seen since its trial began. `None` unless it is on trial.
    #[inline]
    pub fn seen(self) -> Option<&'a [CachedCase]> {
        self.extras?.seen.as_deref()
    }

    #[inline]
    pub fn is_on_trial(self) -> bool {
        self.seen().is_some()
    }

    /// Whether a site that has just gained one of these cases is *cold*: likely to gain another, so
    /// that nothing costly should be made for them yet. One on trial is so even with one case.
    #[inline]
    pub fn are_growing(self) -> bool {
        let plan = self.plan();
        plan.only_compares() && (plan.cases.len() > 1 || self.is_on_trial())
    }

    /// What a stub for these cases does.
    #[inline]
    pub fn plan(self) -> Plan<'a> {
        match self.extras {
            None => Plan { cases: self.list, otherwise: Otherwise::Miss, remainder: None },
            Some(extras) => Plan {
                cases: match &extras.seen {
                    Some(seen) => seen,
                    None => &self.list[..self.list.len() - usize::from(extras.profile_only)],
                },
                otherwise: extras.otherwise,
                remainder: extras.remainder,
            },
        }
    }

    /// The address of the hashed table that the plan ends in, if it ends in one.
    #[inline]
    pub fn table(self) -> Option<NonZeroU64> {
        self.extras?.table
    }

    /// The action of the case for `key`, whether or not that case is compared.
    #[inline]
    pub fn action_for(self, key: Keys) -> Option<Action> {
        self.list.iter().find(|case| case.key == key).map(|case| case.action)
    }

    /// The action of the guard that a stub for these cases has for `key`, if it has one.
    #[inline]
    pub fn guarded_action(self, key: Keys) -> Option<Action> {
        self.plan().cases.iter().find(|case| case.key == key).map(|case| case.action)
    }

    /// Whether a stub for these cases has a guard for `key`.
    pub fn compares(self, key: Keys) -> bool {
        self.guarded_action(key).is_some()
    }

    /// The answer that serves every receiver, if the site is bound.
    #[inline]
    pub fn binding(self) -> Option<(Keys, Action)> {
        match self.kind() {
            SetKind::Bound { key, action } => Some((key, action)),
            SetKind::Chain | SetKind::Megamorphic => None,
        }
    }

    /// Every answer that the set holds: its binding, its cases, and what it has seen on trial. One
    /// answer may come twice.
    pub fn answers(self) -> impl Iterator<Item = (Keys, Action)> + use<'a> {
        let seen = safeguard!("seen-answer-not-swept", self.seen());
        let cases = self.list.iter().chain(seen.unwrap_or_default());
        self.binding().into_iter().chain(cases.map(|case| (case.key, case.action)))
    }

    /// Shows `mapper` the words of every answer, and ignores what it gives back.
    pub fn show_words(self, mapper: &mut WordMapper<'_>) {
        for (key, action) in self.answers() {
            mapper.keys(key);
            mapper.action(action);
        }
        for &(_, token) in self.tokens() {
            mapper.word(WordRole::Token, token);
        }
    }

    /// Each token of each answer, after that answer's key.
    #[inline]
    pub fn tokens(self) -> &'a [(Keys, u64)] {
        self.extras.map_or(&[], |extras| &extras.tokens)
    }

    /// The tokens that the answer for `key` depends on.
    pub fn tokens_of(self, key: Keys) -> impl Iterator<Item = u64> + use<'a> {
        self.tokens().iter().filter(move |&&(owner, _)| owner == key).map(|&(_, token)| token)
    }

    #[inline]
    pub fn digests(self) -> Digests {
        let Plan { cases: guarded, otherwise, remainder } = self.plan();
        let mut plan = with_cases(Digest::default(), guarded);
        if otherwise != Otherwise::Miss {
            plan = plan.with(FxBuildHasher.hash_one((otherwise, remainder)));
        }
        let mut whole = plan.with(self.selector);
        if self.extras.is_some() {
            let binding_key = self.binding().map(|(key, _)| key);
            whole = with_cases(whole, self.list);
            whole = whole.with(FxBuildHasher.hash_one((binding_key, self.tokens())));
        }
        Digests { plan, whole }
    }
}

/// The digest of some content followed by `cases`.
fn with_cases(mut digest: Digest, cases: &[CachedCase]) -> Digest {
    for &CachedCase { key, action, counter } in cases {
        let rest =
            action.digest() ^ counter.map_or(0, Counter::get) ^ key.second.wrapping_mul(MIXER);
        digest = digest.with(key.first).with(rest);
    }
    digest
}

/// What a set has besides its view.
struct SetHeader {
    digests: Digests,
    selector: u64,
    extras: Option<Box<StoredExtras>>,
}

/// What only some sets have.
struct StoredExtras {
    extras: Extras,
    /// The list of a set that is on trial. Its view has what it has seen instead, so that a peek
    /// is as quick there as at a site that has only those cases.
    list_on_trial: Option<Box<[CachedCase]>>,
}

/// A counted reference to a case set. The set is one allocation, which includes its [`View`].
#[derive(Clone)]
pub struct CaseSet(SharedView<SetHeader>);

impl CaseSet {
    /// Copies `cases`, whose digests the caller has already computed in order to search for them.
    #[inline]
    pub fn new(cases: Cases<'_>, digests: Digests) -> CaseSet {
        let store = |extras: &Extras| {
            let list_on_trial = cases.is_on_trial().then(|| cases.list.into());
            Box::new(StoredExtras { extras: extras.clone(), list_on_trial })
        };
        let header =
            SetHeader { digests, selector: cases.selector, extras: cases.extras.map(store) };
        let plan = cases.plan();
        let in_view = cases.seen().unwrap_or(cases.list);
        let has_one_word = in_view.iter().all(|case| case.key.second == 0);
        // What a peek must read first, unless it can simply go through the cases.
        let markers: &[CachedCase] = match plan.otherwise {
            // A peek makes no store, so it cannot count.
            _ if plan.counts() => &[view::NO_PEEKING],
            Otherwise::Miss if !in_view.is_empty() && has_one_word => &[],
            Otherwise::Action(action) => &view::bound_markers(action),
            // The table must be probed for the fixed key, and a peek knows only the receiver's.
            Otherwise::Megamorphic(Route::FixedKey(_)) => &[view::NO_PEEKING],
            _ => &[view::search_marker(plan.cases.len(), cases.table())],
        };
        CaseSet(SharedView::new(header, markers, in_view))
    }

    #[inline]
    pub fn digests(&self) -> Digests {
        self.0.data().digests
    }

    #[inline]
    pub fn cases(&self) -> Cases<'_> {
        let header = self.0.data();
        let stored = header.extras.as_deref();
        let list = match stored.and_then(|stored| stored.list_on_trial.as_deref()) {
            Some(list) => list,
            None => view::without_markers(self.0.cases()),
        };
        Cases { selector: header.selector, list, extras: stored.map(|stored| &stored.extras) }
    }

    pub fn heap_bytes(&self) -> usize {
        let Some(stored) = self.0.data().extras.as_deref() else { return self.0.heap_bytes() };
        self.0.heap_bytes()
            + size_of_val(stored)
            + size_of_val(&stored.extras.tokens[..])
            + stored.extras.seen.as_deref().map_or(0, size_of_val)
            + stored.list_on_trial.as_deref().map_or(0, size_of_val)
    }

    /// The set as a peek reads it.
    #[inline]
    pub(super) fn view(&self) -> View {
        self.0.view()
    }

    /// The set that `view` belongs to. Its count of references is left alone.
    ///
    /// # Safety
    /// `view` is a site's, and its set is not reclaimed while the result is in use.
    #[inline]
    pub unsafe fn borrow(view: View) -> ManuallyDrop<CaseSet> {
        // SAFETY: every site's view is part of a case set, and the result is never dropped.
        let shared = ManuallyDrop::into_inner(unsafe { SharedView::borrow(view) });
        ManuallyDrop::new(CaseSet(shared))
    }
}
