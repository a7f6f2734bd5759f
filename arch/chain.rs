//! Chooses the *chain* of compares that tells a stub's keys apart, which is the same on every ISA.
//!
//! The plain way is one compare for each key. Three things make a chain shorter:
//!
//! - The last steps of the key's path are undone on the constants instead: see [`ComparedWord`].
//! - Consecutive keys with one outcome take a single range test.
//! - Wide keys that lie close together take one wide subtraction, and then narrow compares.
//!
//! ```text
//! keys 6, 7 and 8 call a; 20 calls b        three class pointers, from c on
//!   word -= 6                                 word -= c
//!   if word <= 2     goto a                   if word == 0       goto ...
//!   if word == 14    goto b                   if word == 0x100   goto ...
//! ```
#![forbid(unsafe_code)]

use super::interval::Interval;
use super::outcome::{Arm, Outcome};
use crate::stubs::key::{Step, is_narrow};

/// One test in a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// Passes if the word has this value.
    Equal(u64),
    /// Subtracts `by` from the word, and passes if at most `span` is left. Later checks see the
    /// word as this one leaves it.
    Rebase { by: u64, span: u64 },
}

/// The word that a chain compares, which is related to the key by `key = (word << shift) + addend`.
///
/// If a key's path ends with a shift and an addition, as that of a compressed pointer does, the
/// stub skips those steps. They are undone on each case's key when the stub is made.
#[derive(Clone, Copy, Debug)]
pub struct ComparedWord {
    /// How many steps of the key's path give the word.
    steps: usize,
    /// Whether the word fits in 32 bits, so that checks may work modulo 2³².
    narrow: bool,
    shift: u8,
    addend: u64,
}

impl ComparedWord {
    /// The word to compare for a key whose path has these `steps`.
    pub fn new(mut steps: &[Step]) -> ComparedWord {
        let mut addend = 0_u64;
        while let [rest @ .., Step::Add(last)] = steps {
            addend = addend.wrapping_add(*last);
            steps = rest;
        }
        // A shift can be undone only if it loses no bits.
        let mut shift = 0;
        if let [rest @ .., Step::ShiftLeft(bits @ ..=32)] = steps
            && is_narrow(rest)
        {
            shift = *bits;
            steps = rest;
        }
        ComparedWord { steps: steps.len(), narrow: is_narrow(steps), shift, addend }
    }

    /// The word that gives `key`. It is `None` if no word does, so that only an immediate can have
    /// that key.
    #[inline]
    pub fn word(&self, key: u64) -> Option<u64> {
        let shifted = key.wrapping_sub(self.addend);
        let word = shifted >> self.shift;
        let is_exact = word << self.shift == shifted;
        let fits = !self.narrow || word <= u32::MAX.into();
        (is_exact && fits).then_some(word)
    }

    /// The key that `word` gives.
    pub fn key(&self, word: u64) -> u64 {
        (word << self.shift).wrapping_add(self.addend)
    }

    /// A word whose compare takes as many bytes as the compare for any of `keys`.
    pub fn costliest_word(&self, keys: Interval) -> u64 {
        let words = keys.plus(Interval::of(self.addend.wrapping_neg())).shift_right(self.shift);
        let possible = if self.narrow { words.and(Interval::UNSIGNED_32) } else { words };
        possible.costliest()
    }
}

/// An iterator over the checks of a chain, each with the outcome that follows if it passes.
#[derive(Clone, Debug)]
pub struct Checks<'a> {
    /// The steps that compute the word which the checks test.
    pub steps: &'a [Step],
    compared: ComparedWord,
    /// The arms that no check has covered yet.
    arms: &'a [Arm],
    /// The sum that earlier checks have subtracted from the word.
    base: u64,
}

impl<'a> Checks<'a> {
    /// The checks for `arms`, on a key whose path has these `steps`.
    pub fn new(steps: &'a [Step], arms: &'a [Arm]) -> Self {
        let compared = ComparedWord::new(steps);
        let mut chain = Checks { steps: &steps[..compared.steps], compared, arms, base: 0 };
        chain.advance(0);
        chain
    }

    /// Whether the word fits in 32 bits.
    pub fn is_narrow(&self) -> bool {
        self.compared.narrow
    }

    /// Whether the last check has been returned.
    pub fn is_finished(&self) -> bool {
        self.arms.is_empty()
    }

    /// Drops `count` arms, and then any next ones whose keys no word can give.
    fn advance(&mut self, count: usize) {
        let rest = &self.arms[count..];
        let dead = rest.iter().take_while(|arm| self.compared.word(arm.key).is_none()).count();
        self.arms = &rest[dead..];
    }

    /// The longest run of next arms that one range test can stand for: they have one outcome, and
    /// their words, in any order, leave no gap.
    fn next_run(&self) -> Option<ArmRun> {
        let (first, rest) = self.arms.split_first()?;
        let mut low = self.compared.word(first.key)?;
        let mut high = low;
        let mut longest = ArmRun { low, count: 1, outcome: first.outcome };
        for (count, arm) in (2..).zip(rest) {
            if arm.outcome != first.outcome {
                break;
            }
            let Some(word) = self.compared.word(arm.key) else { break };
            low = low.min(word);
            high = high.max(word);
            // Keys are distinct, so this many of them fill the range.
            if high - low == count as u64 - 1 {
                longest = ArmRun { low, count, ..longest };
            }
        }
        Some(longest)
    }

    /// Whether some remaining arm's word is within a 32-bit immediate of `word`.
    fn has_arm_near(&self, word: u64) -> bool {
        self.arms
            .iter()
            .filter_map(|arm| self.compared.word(arm.key))
            .any(|other| as_i32(other.wrapping_sub(word)).is_some())
    }
}

/// Arms whose words are the `count` consecutive numbers from `low` on, and which have one outcome.
struct ArmRun {
    low: u64,
    count: usize,
    outcome: Outcome,
}

impl Iterator for Checks<'_> {
    type Item = (Check, Outcome);

    fn next(&mut self) -> Option<(Check, Outcome)> {
        let ArmRun { low, count, outcome } = self.next_run()?;
        self.advance(count);
        let by = low.wrapping_sub(self.base);
        // A wide constant must be built in any case. Subtracting it may spare later checks theirs.
        let shortens_later_checks =
            !self.is_narrow() && as_i32(by).is_none() && self.has_arm_near(low);
        if count == 1 && !shortens_later_checks {
            return Some((Check::Equal(by), outcome));
        }
        self.base = low;
        Some((Check::Rebase { by, span: count as u64 - 1 }, outcome))
    }
}

/// The 32-bit immediate that sign-extends to `value`, if there is one.
pub fn as_i32(value: u64) -> Option<i32> {
    i32::try_from(value as i64).ok()
}
