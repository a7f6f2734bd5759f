//! The compiler's questions about constants, whose answers change the shape of the code.
//!
//! Code that will run has known constants, so each question has one answer. Code that is only
//! measured has intervals, for which a question may have both. Neither answer always gives the
//! longer code: a small offset is repeated in each address, say, where a large one is added once.
//! So the compiler *guesses*, and whoever measures tries every combination of guesses.

use super::{Purpose, Resources};
use crate::arch::interval::Interval;

/// The guesses of one compilation.
#[derive(Default)]
pub struct Guesses {
    /// A bit for each guess, from the lowest, which is set for "yes".
    choices: u32,
    made: u32,
}

impl Guesses {
    pub fn new(choices: u32) -> Guesses {
        Guesses { choices, made: 0 }
    }

    /// How many have been made so far.
    pub fn made(&self) -> u32 {
        self.made
    }

    fn guess(&mut self) -> bool {
        let answer = self.choices.checked_shr(self.made).unwrap_or(0) & 1 == 1;
        self.made += 1;
        answer
    }

    /// Asks whether `constant` is in `class`. If so, returns what it may then be.
    pub fn within(&mut self, constant: Interval, class: Interval) -> Option<Interval> {
        constant.intersection(class).filter(|&part| part == constant || self.guess())
    }

    /// Asks whether `constant` needs no register for `purpose`. If so, returns the immediate.
    pub fn immediate(
        &mut self,
        constant: Interval,
        purpose: Purpose,
        resources: &Resources,
    ) -> Option<u64> {
        let fits = |word: &u64| (resources.is_immediate)(purpose, *word);
        if let Some(word) = Some(constant.costliest()).filter(fits) {
            return Some(word);
        }
        // Every backend's immediates are made up of these classes. The dearest comes first.
        let classes = [Interval::SIGNED_32, Interval::UNSIGNED_32, Interval::of(0)];
        let parts = classes.into_iter().filter_map(|class| constant.intersection(class));
        parts.map(Interval::costliest).find(fits).filter(|_| self.guess())
    }
}
