//! The decisions about a chain of guards that are the same on every ISA.
#![forbid(unsafe_code)]

use crate::stubs::action::Exit;
use crate::stubs::dispatch::Route;
use crate::stubs::key::{Step, is_narrow};
use crate::stubs::plan::{Counter, Guard, Otherwise, Plan};
use crate::stubs::table::Probe;

/// Where a branch leads. Equal outcomes of one stub share their code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Exit(Exit, Option<Counter>),
    /// Goes on with this key and no class: to the hashed table, or to the trampoline.
    Key(u64),
    Miss,
}

impl Outcome {
    pub fn of_guard(guard: &Guard) -> Outcome {
        Outcome::Exit(guard.exit, guard.counter)
    }

    /// What `plan` does with an immediate, whose key is known when the stub is made.
    pub fn of_immediate(plan: Plan<'_>, key: u64) -> Outcome {
        match (plan.guards.iter().find(|guard| guard.key == key), plan.otherwise) {
            (Some(guard), _) => Outcome::of_guard(guard),
            (None, Otherwise::Miss) => Outcome::Miss,
            (None, Otherwise::Exit(exit)) => Outcome::Exit(exit, plan.remainder),
            (None, Otherwise::Megamorphic(Route::FixedKey(fixed))) => Outcome::Key(fixed),
            (None, Otherwise::Megamorphic(_)) => Outcome::Key(key),
        }
    }

    /// The address that a bare branch could go to, given that of the miss entry.
    pub fn address(self, miss: u64) -> Option<u64> {
        match self {
            Outcome::Exit(Exit::Call { code }, None) => Some(code),
            Outcome::Miss => Some(miss),
            Outcome::Exit(..) | Outcome::Key(_) => None,
        }
    }
}

/// Outcomes that have been branched to, and whose code will follow the main path.
pub struct Deferred<Label>(Vec<(Outcome, Label)>);

impl<Label> Default for Deferred<Label> {
    fn default() -> Self {
        Deferred(Vec::new())
    }
}

impl<Label: Copy> Deferred<Label> {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The label of `outcome`, which `fresh` makes at the first branch to it.
    pub fn label(&mut self, outcome: Outcome, fresh: impl FnOnce() -> Label) -> Label {
        let index = self.position(outcome).unwrap_or_else(|| {
            self.0.push((outcome, fresh()));
            self.0.len() - 1
        });
        self.0[index].1
    }

    pub fn first(&self) -> Option<Outcome> {
        self.0.first().map(|&(outcome, _)| outcome)
    }

    /// Forgets `outcome`, whose code is about to be emitted.
    pub fn take(&mut self, outcome: Outcome) -> Option<Label> {
        self.position(outcome).map(|index| self.0.remove(index).1)
    }

    fn position(&self, outcome: Outcome) -> Option<usize> {
        self.0.iter().position(|(known, _)| *known == outcome)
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

/// One test of the word that a [`Chain`] compares.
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
pub struct Compared {
    /// How many of the key's steps give it.
    steps: usize,
    /// It has 32 bits, so that checks may work modulo 2³².
    narrow: bool,
    shift: u8,
    addend: u64,
}

impl Compared {
    pub fn new(mut steps: &[Step]) -> Compared {
        let (mut shift, mut addend) = (0, 0u64);
        while let [rest @ .., Step::Add(last)] = steps {
            (steps, addend) = (rest, addend.wrapping_add(*last));
        }
        if let [rest @ .., Step::ShiftLeft(bits @ ..=32)] = steps
            && is_narrow(rest)
        {
            (steps, shift) = (rest, *bits);
        }
        Compared { steps: steps.len(), narrow: is_narrow(steps), shift, addend }
    }

    /// The word that gives `key`, unless only an immediate can have that key.
    #[inline]
    pub fn word(&self, key: u64) -> Option<u64> {
        let shifted = key.wrapping_sub(self.addend);
        let word = shifted >> self.shift;
        (word << self.shift == shifted && (!self.narrow || word <= u32::MAX.into())).then_some(word)
    }
}

/// Turns guards into checks, in order, of the [`Compared`] word that [`Chain::steps`] gives.
#[derive(Clone, Debug)]
pub struct Chain<'a> {
    pub steps: &'a [Step],
    compared: Compared,
    guards: &'a [Guard],
    /// What earlier checks have subtracted.
    base: u64,
}

impl<'a> Chain<'a> {
    pub fn new(steps: &'a [Step], guards: &'a [Guard]) -> Self {
        let compared = Compared::new(steps);
        let mut chain = Chain { steps: &steps[..compared.steps], compared, guards, base: 0 };
        chain.advance(0);
        chain
    }

    pub fn is_narrow(&self) -> bool {
        self.compared.narrow
    }

    pub fn is_finished(&self) -> bool {
        self.guards.is_empty()
    }

    /// Drops `count` guards, and then any that no word matches.
    fn advance(&mut self, count: usize) {
        let rest = &self.guards[count..];
        let dead = rest.iter().take_while(|guard| self.compared.word(guard.key).is_none()).count();
        self.guards = &rest[dead..];
    }

    /// The most leading guards that one range test can stand for: their lowest word, and how many.
    fn run(&self) -> Option<(u64, usize)> {
        let (first, rest) = self.guards.split_first()?;
        let word = self.compared.word(first.key)?;
        let (mut low, mut high, mut best) = (word, word, (word, 1));
        let alike = rest.iter().take_while(|guard| {
            guard.exit == first.exit && guard.counter.is_none() && first.counter.is_none()
        });
        for (count, word) in (2..).zip(alike.map_while(|guard| self.compared.word(guard.key))) {
            (low, high) = (low.min(word), high.max(word));
            // Keys are distinct, so there is no gap.
            if high - low == count as u64 - 1 {
                best = (low, count);
            }
        }
        Some(best)
    }
}

impl Iterator for Chain<'_> {
    type Item = (Check, Outcome);

    fn next(&mut self) -> Option<(Check, Outcome)> {
        let (low, count) = self.run()?;
        let outcome = Outcome::of_guard(&self.guards[0]);
        self.advance(count);
        let by = low.wrapping_sub(self.base);
        let shortens_later_checks = !self.is_narrow()
            && small(by).is_none()
            && (self.guards.iter().filter_map(|guard| self.compared.word(guard.key)))
                .any(|word| small(word.wrapping_sub(low)).is_some());
        if count == 1 && !shortens_later_checks {
            return Some((Check::Equal(by), outcome));
        }
        self.base = low;
        Some((Check::Rebase { by, span: count as u64 - 1 }, outcome))
    }
}

/// `value` as a 32-bit immediate that sign-extends to it.
pub fn small(value: u64) -> Option<i32> {
    i32::try_from(value as i64).ok()
}
