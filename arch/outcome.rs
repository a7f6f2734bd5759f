//! Where the branches of a stub lead, which is the same on every ISA.
//!
//! A backend emits a stub's *main path* first: the tests and compares, in a straight line. Each
//! test branches to an [`Outcome`]. If that is a plain call or a miss, the branch goes straight
//! there. Any other outcome is [`Deferred`], and its code follows the main path.
#![forbid(unsafe_code)]

use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::stubs::plan::{CachedCase, Counter, Otherwise, Plan};
use crate::stubs::table::Probe;

/// What a stub does after a branch. Equal outcomes in one stub share their code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Adds to the counter, if there is one, and carries out the action.
    Action(Action, Option<Counter>),
    /// Goes on to the hashed table, or to the trampoline, with this key. This is the way of an
    /// immediate, which has no class to load.
    Key(u64),
    /// Compares the second word of the key, for the cases that have this first word.
    Second(u64),
    /// Does what the stub would do if it had no cases: tries its tables.
    Unguarded,
    /// Jumps to the miss entry.
    Miss,
}

/// One arm of a switch on a key.
#[derive(Clone, Copy, Debug)]
pub struct Arm {
    /// One word of a case's key.
    pub key: u64,
    pub outcome: Outcome,
}

impl Outcome {
    fn of_case(case: &CachedCase) -> Outcome {
        Outcome::Action(case.action, case.counter)
    }

    /// The outcome of a call that matches none of the cases of `plan`.
    pub fn after_guards(plan: Plan<'_>, tables: &[Probe]) -> Outcome {
        match plan.otherwise {
            Otherwise::Miss if tables.is_empty() => Outcome::Miss,
            Otherwise::Action(action) => Outcome::Action(action, plan.remainder),
            Otherwise::Miss | Otherwise::Megamorphic(_) => Outcome::Unguarded,
        }
    }

    /// The outcome for an immediate with `key`, in a `plan` whose keys have one word. It is known
    /// when the stub is made, so no key is compared at run time.
    pub fn of_immediate(plan: Plan<'_>, key: u64) -> Outcome {
        if let Some(case) = plan.cases.iter().find(|case| case.key.first == key) {
            return Outcome::of_case(case);
        }
        match plan.otherwise {
            Otherwise::Miss => Outcome::Miss,
            Otherwise::Action(action) => Outcome::Action(action, plan.remainder),
            Otherwise::Megamorphic(Route::FixedKey(fixed)) => Outcome::Key(fixed),
            Otherwise::Megamorphic(_) => Outcome::Key(key),
        }
    }

    /// The outcome of the arm for `key`, if there is one.
    pub fn among(arms: &[Arm], key: u64) -> Option<Outcome> {
        arms.iter().find(|arm| arm.key == key).map(|arm| arm.outcome)
    }

    /// The address to branch to, if a branch is all that the outcome needs. `miss` is the address
    /// of the miss entry.
    pub fn address(self, miss: u64) -> Option<u64> {
        match self {
            Outcome::Action(action, None) => action.callee(),
            Outcome::Miss => Some(miss),
            _ => None,
        }
    }
}

/// The arms for cases whose keys have one word.
pub fn arms(cases: &[CachedCase]) -> Vec<Arm> {
    cases.iter().map(|case| Arm { key: case.key.first, outcome: Outcome::of_case(case) }).collect()
}

/// The arms on the first word, for cases whose keys have two. Such guards form a tree: each
/// distinct first word leads to a switch on the second.
pub fn first_arms(cases: &[CachedCase]) -> Vec<Arm> {
    let mut arms = Vec::new();
    for case in cases {
        let key = case.key.first;
        if Outcome::among(&arms, key).is_none() {
            arms.push(Arm { key, outcome: Outcome::Second(key) });
        }
    }
    arms
}

/// The arms on the second word, for those of `cases` whose first word is `first`.
pub fn second_arms(cases: &[CachedCase], first: u64) -> Vec<Arm> {
    cases
        .iter()
        .filter(|case| case.key.first == first)
        .map(|case| Arm { key: case.key.second, outcome: Outcome::of_case(case) })
        .collect()
}

/// The outcomes that a stub has branched to, and whose code has yet to be emitted. `Label` is the
/// label type of a backend's assembler.
pub struct Deferred<Label> {
    /// The outcomes with their labels, in the order of the first branch to each.
    waiting: Vec<(Outcome, Label)>,
    /// The label of [`Outcome::Unguarded`], once its code has been emitted. Other outcomes may be
    /// emitted twice, but that one binds a label of the whole stub.
    pub unguarded: Option<Label>,
}

impl<Label> Default for Deferred<Label> {
    fn default() -> Self {
        Deferred { waiting: Vec::new(), unguarded: None }
    }
}

impl<Label: Copy> Deferred<Label> {
    pub fn clear(&mut self) {
        self.waiting.clear();
        self.unguarded = None;
    }

    /// The label to branch to for `outcome`. The first branch to an outcome calls `new_label`.
    pub fn label(&mut self, outcome: Outcome, new_label: impl FnOnce() -> Label) -> Label {
        if let (Outcome::Unguarded, Some(label)) = (outcome, self.unguarded) {
            return label;
        }
        if let Some(&(_, label)) = self.waiting.iter().find(|&&(known, _)| known == outcome) {
            return label;
        }
        let label = new_label();
        self.waiting.push((outcome, label));
        label
    }

    /// The outcome that has waited longest.
    pub fn first(&self) -> Option<Outcome> {
        self.waiting.first().map(|&(outcome, _)| outcome)
    }

    /// Removes `outcome`, whose code is about to be emitted. Returns the label to bind there, if
    /// any branch is waiting for it.
    pub fn take(&mut self, outcome: Outcome) -> Option<Label> {
        let index = self.waiting.iter().position(|&(known, _)| known == outcome)?;
        let (_, label) = self.waiting.remove(index);
        Some(label)
    }
}

/// Whether the stub's choice of action depends on the receiver at all.
pub fn reads_receiver(plan: Plan<'_>, tables: &[Probe]) -> bool {
    if !plan.cases.is_empty() {
        return true;
    }
    match plan.otherwise {
        Otherwise::Miss => !tables.is_empty(),
        Otherwise::Action(_) | Otherwise::Megamorphic(Route::FixedKey(_)) => false,
        Otherwise::Megamorphic(_) => true,
    }
}

/// The tables that a megamorphic stub must probe. It can skip one that its fixed key cannot be in.
pub fn probed(route: Route, tables: &[Probe]) -> impl Iterator<Item = &Probe> {
    tables.iter().filter(move |table| match route {
        Route::FixedKey(key) => table.home(key).is_some(),
        _ => true,
    })
}
