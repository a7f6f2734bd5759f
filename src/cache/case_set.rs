//! What a site knows, as one immutable value. The cache decides it, lookups read it with no lock,
//! and the linker makes a stub from its plan.

use std::hash::BuildHasher;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::shared_view::SharedView;
use super::view;
use super::view::View;
use crate::stubs::action::{Action, Handler, MIXER};
use crate::stubs::dispatch::Route;
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Counter, Otherwise, Plan};
use crate::table::StubTable;
use crate::util::interner::Digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetKind {
    /// Every case is a guard, and anything else misses.
    Chain,
    /// `action`, the answer for `key`, serves every receiver. Cases are receivers being counted.
    Bound { key: Keys, action: Action },
    /// Cases are what the site saw on its way here. They are guards only if counted or hot.
    Megamorphic,
}

/// The parts that most sets leave as they are in [`PLAIN`], and then do not store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extras {
    pub kind: SetKind,
    /// This many cases come first, in the order that the VM asked for. The rest are sorted by key,
    /// so that sites share a stub whatever order they met their receivers in.
    pub hot: u8,
    /// This many cases come last, and the stub does not compare them.
    pub unguarded: u8,
    /// Pairs of key and dependency token, sorted.
    pub tokens: Vec<(Keys, u64)>,
    pub otherwise: Otherwise,
    pub remainder: Option<Counter>,
    /// Zero, or the address of the selector's table: for a site its cell, for a stub one generation.
    pub table: u64,
    /// The tables that a stub has baked in. A site has none.
    pub slots: Vec<Arc<StubTable>>,
}

pub static PLAIN: Extras = Extras {
    kind: SetKind::Chain,
    hot: 0,
    unguarded: 0,
    tokens: Vec::new(),
    otherwise: Otherwise::Miss,
    remainder: None,
    table: 0,
    slots: Vec::new(),
};

/// A view of a [`CaseSet`], or of a draft of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cases<'a> {
    pub selector: u64,
    pub list: &'a [CachedCase],
    /// `None` for [`PLAIN`].
    pub extras: Option<&'a Extras>,
}

impl<'a> Cases<'a> {
    pub const UNLINKED: Cases<'static> = Cases { selector: 0, list: &[], extras: None };

    #[inline]
    pub fn kind(self) -> SetKind {
        if let Some(extras) = self.extras { extras.kind } else { SetKind::Chain }
    }

    #[inline]
    pub fn tokens(self) -> &'a [(Keys, u64)] {
        self.extras.map_or(&[], |extras| &extras.tokens)
    }

    #[inline]
    pub fn is_unlinked(self) -> bool {
        self.list.is_empty() && self.extras.is_none()
    }

    #[inline(always)]
    pub fn plan(self) -> Plan<'a> {
        let Some(&Extras { unguarded, otherwise, remainder, .. }) = self.extras else {
            return Plan { guards: self.list, otherwise: Otherwise::Miss, remainder: None };
        };
        Plan {
            guards: &self.list[..self.list.len() - usize::from(unguarded)],
            otherwise,
            remainder,
        }
    }

    /// The address of the hashed table that the plan ends in.
    #[inline]
    pub fn table(self) -> Option<u64> {
        Some(self.extras?.table).filter(|&table| table != 0)
    }

    /// What must come before the cases in a view, unless a peek can simply go through them all.
    #[inline(always)]
    fn leads(self) -> [Option<CachedCase>; 2] {
        let plan = self.plan();
        let has_one_word = || self.list.iter().all(|it| it.key.second == 0);
        let lead = match plan.otherwise {
            _ if plan.counts() => Some(view::lead(0, 0)),
            Otherwise::Miss if !self.list.is_empty() && has_one_word() => None,
            Otherwise::Action(action) => {
                return [view::BOUND, CachedCase { action, ..view::BOUND }].map(Some);
            }
            Otherwise::Megamorphic(Route::FixedKey(_)) => Some(view::lead(0, 0)),
            _ => Some(view::lead(plan.guards.len(), self.table().unwrap_or(0))),
        };
        [lead, None]
    }

    /// The digests of the plan, and of the whole set.
    #[inline(always)]
    pub fn digests(self) -> [Digest; 2] {
        #[inline(always)]
        fn with_cases(mut digest: Digest, cases: &[CachedCase]) -> Digest {
            for &CachedCase { key, action, counter } in cases {
                let rest = action.digest() ^ counter.map_or(0, Counter::get);
                digest = digest.with(key.first).with(rest ^ key.second.wrapping_mul(MIXER));
            }
            digest
        }
        let Some(extras) = self.extras else {
            let of_plan = with_cases(Digest::default(), self.list);
            return [of_plan, of_plan.with(self.selector)];
        };
        let Plan { guards, otherwise, remainder } = self.plan();
        let mut of_plan = with_cases(Digest::default(), guards);
        if otherwise != Otherwise::Miss {
            of_plan = of_plan.with(FxBuildHasher.hash_one((otherwise, remainder)));
        }
        let of_set = with_cases(of_plan.with(self.selector), &self.list[guards.len()..]);
        let binding = self.binding().map(|(key, _)| key);
        [of_plan, of_set.with(FxBuildHasher.hash_one((binding, &extras.tokens)))]
    }

    #[inline]
    pub fn action_for(self, key: Keys) -> Option<Action> {
        self.list.iter().find(|case| case.key == key).map(|case| case.action)
    }

    /// Whether the stub compares `key`.
    pub fn guards(self, key: Keys) -> bool {
        self.plan().guards.iter().any(|guard| guard.key == key)
    }

    #[inline]
    pub fn binding(self) -> Option<(Keys, Action)> {
        match self.extras?.kind {
            SetKind::Bound { key, action } => Some((key, action)),
            SetKind::Chain | SetKind::Megamorphic => None,
        }
    }

    /// Every key and action that the set holds on to.
    pub fn answers(self) -> impl Iterator<Item = (Keys, Action)> + use<'a> {
        self.binding().into_iter().chain(self.list.iter().map(|case| (case.key, case.action)))
    }

    /// The same, as a plain loop.
    #[inline(always)]
    pub fn for_each_answer(self, mut visit: impl FnMut(Keys, Action)) {
        if let Some((key, action)) = self.binding() {
            visit(key, action);
        }
        for case in self.list {
            visit(case.key, case.action);
        }
    }

    #[inline]
    pub fn tokens_of(self, key: Keys) -> impl Iterator<Item = u64> + use<'a> {
        self.tokens().iter().filter(move |&&(of, _)| of == key).map(|&(_, token)| token)
    }
}

struct Header {
    digests: [Digest; 2],
    selector: u64,
    extras: Option<Box<Extras>>,
}

/// One allocation behind one pointer, shared by the sites and the stubs that have these cases.
#[derive(Clone)]
pub struct CaseSet(SharedView<Header>);

impl CaseSet {
    pub fn new(cases: Cases<'_>, digests: [Digest; 2]) -> CaseSet {
        let extras = cases.extras.cloned().map(Box::new);
        let header = Header { digests, selector: cases.selector, extras };
        let leads: &[CachedCase] = match cases.leads() {
            [Some(first), Some(second)] => &[first, second],
            [Some(only), None] => &[only],
            [None, _] => &[],
        };
        CaseSet(SharedView::new(header, leads, cases.list))
    }

    #[inline]
    pub fn plan_digest(&self) -> Digest {
        self.0.data().digests[0]
    }

    #[inline]
    pub fn digest(&self) -> Digest {
        self.0.data().digests[1]
    }

    #[inline]
    pub fn cases(&self) -> Cases<'_> {
        let Header { selector, ref extras, .. } = *self.0.data();
        let all = self.0.cases();
        let Action { handler, offset, .. } = all[0].action;
        let leads = if handler == Handler::NONE { 1 + usize::from(offset < 0) } else { 0 };
        Cases { selector, list: &all[leads..], extras: extras.as_deref() }
    }

    pub fn heap_bytes(&self) -> usize {
        let extras = self.0.data().extras.as_deref();
        let extras = extras.map_or(0, |it| {
            let own_tables = it.slots.iter().filter(|_| it.table == 0).map(|it| it.heap_bytes());
            size_of_val(it) + size_of_val(&it.tokens[..]) + own_tables.sum::<usize>()
        });
        self.0.heap_bytes() + extras
    }

    /// Only a site's set may be peeked at, since a stub's has another kind of table.
    #[inline]
    pub fn view(&self) -> View {
        self.0.view()
    }

    /// # Safety
    /// `view` is from [`view`](Self::view), and that set outlives the result.
    #[inline]
    pub unsafe fn borrow(view: View) -> ManuallyDrop<CaseSet> {
        // SAFETY: the caller vouches for the view, and the result is never dropped.
        let shared = ManuallyDrop::into_inner(unsafe { SharedView::borrow(view) });
        ManuallyDrop::new(CaseSet(shared))
    }
}
