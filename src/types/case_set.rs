//! A site's cases, as one immutable value.

use crate::runtime::state::FamilyId;
use crate::stubs::action::Exit;
use crate::stubs::plan::{Counter, Guard, Otherwise, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Every case is a guard, and anything else misses.
    Chain,
    /// `exit`, the answer for `key`, serves every receiver. Cases are receivers being counted.
    Bound { key: u64, exit: Exit },
    /// Cases are what the site saw on its way here. They are guards only if counted or hot.
    Megamorphic,
}

/// Edited as a draft, then published and shared by every site that has the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub family: FamilyId,
    pub selector: u64,
    pub kind: Kind,
    /// The first `hot` are in the order that the VM asked for. The rest are sorted by key, so that
    /// sites share a stub whatever order they met their receivers in.
    pub cases: Vec<Guard>,
    pub hot: u8,
    /// Pairs of key and dependency token, sorted.
    pub tokens: Vec<(u64, u64)>,
    /// How many of the cases the stub compares.
    pub guarded: u8,
    pub otherwise: Otherwise,
    pub remainder: Option<Counter>,
}

impl Default for Shape {
    fn default() -> Shape {
        Shape::UNLINKED
    }
}

impl Shape {
    pub const UNLINKED: Shape = Shape {
        family: 0,
        selector: 0,
        kind: Kind::Chain,
        cases: Vec::new(),
        hot: 0,
        tokens: Vec::new(),
        guarded: 0,
        otherwise: Otherwise::Miss,
        remainder: None,
    };

    pub fn is_unlinked(&self) -> bool {
        self.kind == Kind::Chain && self.cases.is_empty()
    }

    #[inline]
    pub fn plan(&self) -> Plan<'_> {
        let guards = &self.cases[..usize::from(self.guarded)];
        Plan { guards, otherwise: self.otherwise, remainder: self.remainder }
    }

    pub fn case(&self, key: u64) -> Option<Exit> {
        self.cases.iter().find(|case| case.key == key).map(|case| case.exit)
    }

    /// Whether the stub compares `key`.
    pub fn guards(&self, key: u64) -> bool {
        self.plan().guards.iter().any(|guard| guard.key == key)
    }

    pub fn binding(&self) -> Option<(u64, Exit)> {
        match self.kind {
            Kind::Bound { key, exit } => Some((key, exit)),
            Kind::Chain | Kind::Megamorphic => None,
        }
    }

    /// Every key and exit that the shape holds on to.
    pub fn answers(&self) -> impl Iterator<Item = (u64, Exit)> + Clone {
        self.binding().into_iter().chain(self.cases.iter().map(|case| (case.key, case.exit)))
    }

    pub fn tokens_of(&self, key: u64) -> impl Iterator<Item = u64> + Clone {
        self.tokens.iter().filter(move |&&(of, _)| of == key).map(|&(_, token)| token)
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Shape>() + size_of_val(&self.cases[..]) + size_of_val(&self.tokens[..])
    }

    /// As `clone_from`, which when derived would allocate.
    pub fn copy_from(&mut self, other: &Shape) {
        let (mut cases, mut tokens) =
            (std::mem::take(&mut self.cases), std::mem::take(&mut self.tokens));
        cases.clone_from(&other.cases);
        tokens.clone_from(&other.tokens);
        *self = Shape { cases, tokens, ..*other };
    }

    pub fn add_case(&mut self, key: u64, exit: Exit) {
        let hot = usize::from(self.hot);
        let index = hot + self.cases[hot..].partition_point(|case| case.key < key);
        self.cases.insert(index, Guard { key, exit, counter: None });
    }

    pub fn add_tokens(&mut self, key: u64, tokens: &[u64]) {
        if !tokens.is_empty() {
            self.tokens.extend(tokens.iter().map(|&token| (key, token)));
            self.tokens.sort_unstable();
            self.tokens.dedup();
        }
    }

    /// Makes the first `hot` cases the ones whose order is kept.
    pub fn set_hot(&mut self, hot: usize) {
        self.hot = hot as u8;
        self.cases[hot..].sort_unstable_by_key(|case| case.key);
    }

    /// Removes the answer for `key`. Without its binding, a bound shape has nothing left.
    pub fn remove(&mut self, key: u64) {
        if self.binding().is_some_and(|(bound, _)| bound == key) {
            return self.clear();
        }
        if let Some(index) = self.cases.iter().position(|case| case.key == key) {
            self.cases.remove(index);
            self.hot -= u8::from(index < self.hot.into());
            self.tokens.retain(|&(of, _)| of != key);
        }
    }

    pub fn clear(&mut self) {
        self.cases.clear();
        self.tokens.clear();
        (self.kind, self.hot) = (Kind::Chain, 0);
    }

    pub fn map_exits(&mut self, map: impl Fn(Exit) -> Exit) {
        if let Kind::Bound { exit, .. } = &mut self.kind {
            *exit = map(*exit);
        }
        self.cases.iter_mut().for_each(|case| case.exit = map(case.exit));
    }
}
