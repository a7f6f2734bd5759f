//! The decisions about a chain of guards that are the same on every ISA.
#![forbid(unsafe_code)]

use super::interval::Interval;
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::stubs::key::{Step, is_narrow};
use crate::stubs::plan::{CachedCase, Counter, Otherwise, Plan};
use crate::stubs::table::Probe;

/// Where a branch leads. Equal outcomes of one stub share their code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Action(Action, Option<Counter>),
    /// Goes on with this key and no class: to the hashed table, or to the trampoline.
    Key(u64),
    /// Compares the second word, for the guards that have this first one.
    Second(u64),
    /// Does what the stub would do if it had no guards.
    Unguarded,
    Miss,
}

/// A word that a chain compares with, and where it leads.
pub type Arm = (u64, Outcome);

impl Outcome {
    fn of_guard(guard: &CachedCase) -> Outcome {
        Outcome::Action(guard.action, guard.counter)
    }

    /// What follows the guards of two words in a stub for `plan`.
    pub fn after_guards(plan: Plan<'_>, tables: &[Probe]) -> Outcome {
        match plan.otherwise {
            Otherwise::Miss if tables.is_empty() => Outcome::Miss,
            Otherwise::Action(action) => Outcome::Action(action, plan.remainder),
            Otherwise::Miss | Otherwise::Megamorphic(_) => Outcome::Unguarded,
        }
    }

    /// What a one-word `plan` does with an immediate, whose key is known when the stub is made.
    pub fn of_immediate(plan: Plan<'_>, key: u64) -> Outcome {
        match (plan.guards.iter().find(|guard| guard.key.first == key), plan.otherwise) {
            (Some(guard), _) => Outcome::of_guard(guard),
            (None, Otherwise::Miss) => Outcome::Miss,
            (None, Otherwise::Action(action)) => Outcome::Action(action, plan.remainder),
            (None, Otherwise::Megamorphic(Route::FixedKey(fixed))) => Outcome::Key(fixed),
            (None, Otherwise::Megamorphic(_)) => Outcome::Key(key),
        }
    }

    pub fn among(arms: &[Arm], key: u64) -> Option<Outcome> {
        arms.iter().find(|arm| arm.0 == key).map(|arm| arm.1)
    }

    /// The address that a bare branch could go to, given that of the miss entry.
    pub fn address(self, miss: u64) -> Option<u64> {
        match self {
            Outcome::Action(action, None) => action.callee(),
            Outcome::Miss => Some(miss),
            _ => None,
        }
    }
}

/// Of guards that have one word.
pub fn arms(guards: &[CachedCase]) -> Vec<Arm> {
    guards.iter().map(|guard| (guard.key.first, Outcome::of_guard(guard))).collect()
}

/// Guards of two words are a tree: each distinct first word leads to a chain on the second.
pub fn first_arms(guards: &[CachedCase]) -> Vec<Arm> {
    let mut arms = Vec::new();
    for first in guards.iter().map(|guard| guard.key.first) {
        arms.extend(
            Outcome::among(&arms, first).is_none().then_some((first, Outcome::Second(first))),
        );
    }
    arms
}

pub fn second_arms(guards: &[CachedCase], first: u64) -> Vec<Arm> {
    let those = guards.iter().filter(|guard| guard.key.first == first);
    those.map(|guard| (guard.key.second, Outcome::of_guard(guard))).collect()
}

/// Outcomes that have been branched to, and whose code will follow the main path.
pub struct Deferred<Label> {
    waiting: Vec<(Outcome, Label)>,
    /// Where [`Outcome::Unguarded`] is, once it has been emitted. That can be done only once.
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

    /// The label of `outcome`, which `fresh` makes at the first branch to it.
    pub fn label(&mut self, outcome: Outcome, fresh: impl FnOnce() -> Label) -> Label {
        if let (Outcome::Unguarded, Some(label)) = (outcome, self.unguarded) {
            return label;
        }
        let index = self.position(outcome).unwrap_or_else(|| {
            self.waiting.push((outcome, fresh()));
            self.waiting.len() - 1
        });
        self.waiting[index].1
    }

    pub fn first(&self) -> Option<Outcome> {
        self.waiting.first().map(|&(outcome, _)| outcome)
    }

    /// Forgets `outcome`, whose code is about to be emitted.
    pub fn take(&mut self, outcome: Outcome) -> Option<Label> {
        self.position(outcome).map(|index| self.waiting.remove(index).1)
    }

    fn position(&self, outcome: Outcome) -> Option<usize> {
        self.waiting.iter().position(|(known, _)| *known == outcome)
    }
}

/// Whether the way out depends on the receiver at all.
pub fn reads_receiver(plan: Plan<'_>, tables: &[Probe]) -> bool {
    !plan.guards.is_empty()
        || (plan.otherwise == Otherwise::Miss && !tables.is_empty())
        || matches!(plan.otherwise, Otherwise::Megamorphic(route)
            if !matches!(route, Route::FixedKey(_)))
}

/// The tables that a stub must probe. A fixed key is known to be absent from one that it does not fit.
pub fn probed(route: Route, tables: &[Probe]) -> impl Iterator<Item = &Probe> {
    tables.iter().filter(move |it| !matches!(route, Route::FixedKey(key) if it.home(key).is_none()))
}

/// One test of the word that a [`Checks`] compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Equal(u64),
    /// Subtracts `by` from the word for good, and passes if at most `span` is left.
    Rebase {
        by: u64,
        span: u64,
    },
}

/// The word that guards compare. It is the key before any final steps that can be undone on the
/// guards' keys instead, such as the shift and base of a compressed pointer.
#[derive(Clone, Copy, Debug)]
pub struct ComparedWord {
    /// How many of the key's steps give it.
    steps: usize,
    /// It has 32 bits, so that checks may work modulo 2³².
    narrow: bool,
    shift: u8,
    addend: u64,
}

impl ComparedWord {
    pub fn new(mut steps: &[Step]) -> ComparedWord {
        let (mut shift, mut addend) = (0, 0u64);
        while let [rest @ .., Step::Add(last)] = steps {
            (steps, addend) = (rest, addend.wrapping_add(*last));
        }
        if let [rest @ .., Step::ShiftLeft(bits @ ..=32)] = steps
            && is_narrow(rest)
        {
            (steps, shift) = (rest, *bits);
        }
        ComparedWord { steps: steps.len(), narrow: is_narrow(steps), shift, addend }
    }

    /// The word that gives `key`, unless only an immediate can have that key.
    #[inline]
    pub fn word(&self, key: u64) -> Option<u64> {
        let shifted = key.wrapping_sub(self.addend);
        let word = shifted >> self.shift;
        (word << self.shift == shifted && (!self.narrow || word <= u32::MAX.into())).then_some(word)
    }

    /// The key that `word` gives.
    pub fn key(&self, word: u64) -> u64 {
        (word << self.shift).wrapping_add(self.addend)
    }

    /// A word whose compare is as long as that for any of `keys`.
    pub fn costliest_word(&self, keys: Interval) -> u64 {
        let words = keys.plus(Interval::of(self.addend.wrapping_neg())).shift_right(self.shift);
        let possible = if self.narrow { words.and(Interval::UNSIGNED_32) } else { words };
        possible.costliest()
    }
}

/// Turns arms into checks, in order, of the [`ComparedWord`] word that [`Checks::steps`] gives.
#[derive(Clone, Debug)]
pub struct Checks<'a> {
    pub steps: &'a [Step],
    compared: ComparedWord,
    arms: &'a [Arm],
    /// What earlier checks have subtracted.
    base: u64,
}

impl<'a> Checks<'a> {
    pub fn new(steps: &'a [Step], arms: &'a [Arm]) -> Self {
        let compared = ComparedWord::new(steps);
        let mut chain = Checks { steps: &steps[..compared.steps], compared, arms, base: 0 };
        chain.advance(0);
        chain
    }

    pub fn is_narrow(&self) -> bool {
        self.compared.narrow
    }

    pub fn is_finished(&self) -> bool {
        self.arms.is_empty()
    }

    /// Drops `count` arms, and then any that no word matches.
    fn advance(&mut self, count: usize) {
        let rest = &self.arms[count..];
        let dead = rest.iter().take_while(|arm| self.compared.word(arm.0).is_none()).count();
        self.arms = &rest[dead..];
    }

    /// The most leading arms that one range test can stand for: their lowest word, and how many.
    fn run(&self) -> Option<(u64, usize)> {
        let (first, rest) = self.arms.split_first()?;
        let word = self.compared.word(first.0)?;
        let (mut low, mut high, mut best) = (word, word, (word, 1));
        let alike = rest.iter().take_while(|arm| arm.1 == first.1);
        for (count, word) in (2..).zip(alike.map_while(|arm| self.compared.word(arm.0))) {
            (low, high) = (low.min(word), high.max(word));
            // Keys are distinct, so there is no gap.
            if high - low == count as u64 - 1 {
                best = (low, count);
            }
        }
        Some(best)
    }
}

impl Iterator for Checks<'_> {
    type Item = (Check, Outcome);

    fn next(&mut self) -> Option<(Check, Outcome)> {
        let (low, count) = self.run()?;
        let outcome = self.arms[0].1;
        self.advance(count);
        let by = low.wrapping_sub(self.base);
        let shortens_later_checks = !self.is_narrow()
            && as_i32(by).is_none()
            && (self.arms.iter().filter_map(|arm| self.compared.word(arm.0)))
                .any(|word| as_i32(word.wrapping_sub(low)).is_some());
        if count == 1 && !shortens_later_checks {
            return Some((Check::Equal(by), outcome));
        }
        self.base = low;
        Some((Check::Rebase { by, span: count as u64 - 1 }, outcome))
    }
}

/// `value` as a 32-bit immediate that sign-extends to it.
pub fn as_i32(value: u64) -> Option<i32> {
    i32::try_from(value as i64).ok()
}
