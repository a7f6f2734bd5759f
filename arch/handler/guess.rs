//! The compiler's questions about constants, on which the shape of the code depends.
//!
//! One such question is whether an offset fits in an address. In code that will run, every constant
//! is known, so each question has one answer and nothing is guessed.
//!
//! In code that is only measured, a constant is an [`Interval`], and the answer may be "yes" for
//! some of its words and "no" for others. Neither always gives the longer code: a small offset is
//! repeated in each address, say, where a large one is added once. So the compiler *guesses* as it
//! is told to, and [`slot_len`](crate::arch::slot_len) tries every combination of guesses.

use super::{ConstantUse, Resources};
use crate::arch::interval::Interval;

/// The guesses of one compilation.
#[derive(Default)]
pub struct Guesses {
    /// What to guess: a bit for each guess, from the lowest, which is set for "yes".
    choices: u32,
    made: u32,
}

impl Guesses {
    pub fn new(choices: u32) -> Guesses {
        Guesses { choices, made: 0 }
    }

    /// How many guesses have been made so far.
    pub fn made(&self) -> u32 {
        self.made
    }

    /// Makes the next guess. Any past the last of the choices is "no".
    fn guess(&mut self) -> bool {
        let answer = self.choices.checked_shr(self.made).unwrap_or(0) & 1 == 1;
        self.made += 1;
        answer
    }

    /// Asks whether `constant` lies in `range`. If so, returns the words that it may then be.
    pub fn within(&mut self, constant: Interval, range: Interval) -> Option<Interval> {
        let inside = constant.intersection(range)?;
        let is_certain = inside == constant;
        if is_certain || self.guess() { Some(inside) } else { None }
    }

    /// Asks whether `constant` can be an immediate for `purpose`, and so needs no register. If so,
    /// returns that immediate.
    pub fn immediate(
        &mut self,
        constant: Interval,
        purpose: ConstantUse,
        resources: &Resources,
    ) -> Option<u64> {
        let fits = |word: u64| (resources.is_immediate)(purpose, word);
        if fits(constant.costliest()) {
            return Some(constant.costliest());
        }
        // A part of the interval may still fit. Every backend's immediates are made up of these
        // ranges, of which the costliest comes first.
        for range in [Interval::SIGNED_32, Interval::UNSIGNED_32, Interval::of(0)] {
            if let Some(inside) = constant.intersection(range)
                && fits(inside.costliest())
            {
                return if self.guess() { Some(inside.costliest()) } else { None };
            }
        }
        None
    }
}
