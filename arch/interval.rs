//! Ranges of constants, for measuring code before its constants are known.
//!
//! The handler compiler folds constants as intervals. In code that will run, each interval has one
//! word, and this is ordinary arithmetic. Wider intervals arise only when
//! [`slot_len`](super::slot_len) measures an inline slot, and are then encoded as their
//! [costliest](Interval::costliest) word.
#![forbid(unsafe_code)]

use crate::stubs::operator::Operator;

/// Bits with no pattern that an instruction could make use of. No byte is all zeros or all ones,
/// and nothing repeats. It is odd, so as an offset it is unaligned.
const IRREGULAR: u64 = 0x5a69_96a5_6c93_3955;
/// The fewest bits in a costliest word. On both ISAs, no number with fewer needs longer code.
const FEWEST_BITS: u32 = 7;

/// The words from `low` to `high`, read as signed.
///
/// An operation on intervals gives an interval with every result of that operation on their words,
/// and perhaps with more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    low: i64,
    high: i64,
}

impl Interval {
    const ALL: Interval = Interval { low: i64::MIN, high: i64::MAX };
    pub const SIGNED_32: Interval = Interval { low: i32::MIN as i64, high: i32::MAX as i64 };
    pub const UNSIGNED_32: Interval = Interval { low: 0, high: u32::MAX as i64 };

    /// The interval that has only `word`.
    pub fn of(word: u64) -> Interval {
        Interval { low: word as i64, high: word as i64 }
    }

    /// The words that have no more bits than `word`.
    pub fn up_to(word: u64) -> Interval {
        match word.leading_zeros() {
            0 => Interval::ALL,
            zeros => Interval { low: 0, high: i64::MAX >> (zeros - 1) },
        }
    }

    /// The offsets of either sign that need no more bits than `offset`.
    pub fn up_to_signed(offset: i32) -> Interval {
        let magnitude = if offset < 0 { !offset } else { offset };
        let high = Interval::up_to(magnitude as u64).high;
        if offset == 0 { Interval::of(0) } else { Interval { low: !high, high } }
    }

    /// The interval's word, if it has only one.
    pub fn exact(self) -> Option<u64> {
        (self.low == self.high).then_some(self.low as u64)
    }

    pub fn contains(self, word: u64) -> bool {
        (self.low..=self.high).contains(&(word as i64))
    }

    /// The words that are in both, if there are any.
    pub fn intersection(self, other: Interval) -> Option<Interval> {
        let low = self.low.max(other.low);
        let high = self.high.min(other.high);
        (low <= high).then_some(Interval { low, high })
    }

    /// The results of `self operator other`. A shift is by a known amount.
    pub fn apply(self, operator: Operator, other: Interval) -> Interval {
        if let (Some(left), Some(right)) = (self.exact(), other.exact()) {
            return Interval::of(operator.apply(left, right));
        }
        let bits = || other.exact().expect("a shift by a known amount") as u8;
        match operator {
            Operator::Add => self.plus(other),
            Operator::Subtract => self.plus(other.negated()),
            Operator::And => self.and(other),
            Operator::Or | Operator::Xor => self.with_bits_of(other),
            Operator::ShiftLeft => self.shift_left(bits()),
            Operator::ShiftRight => self.shift_right(bits()),
            Operator::ShiftRightSigned => {
                Interval { low: self.low >> bits(), high: self.high >> bits() }
            }
        }
    }

    pub fn negated(self) -> Interval {
        let low = self.high.wrapping_neg();
        let high = self.low.wrapping_neg();
        // The lowest word is its own negation.
        if self.low == i64::MIN && low != high { Interval::ALL } else { Interval { low, high } }
    }

    pub fn plus(self, other: Interval) -> Interval {
        let (low, low_wraps) = self.low.overflowing_add(other.low);
        let (high, high_wraps) = self.high.overflowing_add(other.high);
        if low_wraps == high_wraps && low <= high { Interval { low, high } } else { Interval::ALL }
    }

    pub fn and(self, other: Interval) -> Interval {
        // An input that is never negative limits the result to between zero and its own highest.
        let limits =
            [self, other].into_iter().filter(|input| input.low >= 0).map(|input| input.high);
        limits.min().map_or(Interval::ALL, |high| Interval { low: 0, high })
    }

    /// The words that need no more bits than those of either interval, and are negative only if one
    /// of those is.
    fn with_bits_of(self, other: Interval) -> Interval {
        let lowest = self.low.min(other.low);
        let magnitude = self.high.max(other.high).max(0) | !lowest.min(-1);
        let high = Interval::up_to(magnitude as u64).high;
        Interval { low: if lowest < 0 { !high } else { 0 }, high }
    }

    fn shift_left(self, bits: u8) -> Interval {
        let low = self.low << bits;
        let high = self.high << bits;
        let loses_nothing = low >> bits == self.low && high >> bits == self.high;
        if loses_nothing { Interval { low, high } } else { Interval::ALL }
    }

    /// A logical shift to the right.
    pub fn shift_right(self, bits: u8) -> Interval {
        let shifted = |word: i64| (word as u64 >> bits) as i64;
        if bits == 0 || (self.low < 0) == (self.high < 0) {
            Interval { low: shifted(self.low), high: shifted(self.high) }
        } else {
            Interval { low: 0, high: shifted(-1) }
        }
    }

    /// A word that takes as much code as any word of the interval, in any instruction of either
    /// ISA.
    ///
    /// It has as many bits as the longest of them, in no regular pattern, and is negative if any of
    /// them is. It need not be in the interval, unless the interval has only one word.
    pub fn costliest(self) -> u64 {
        if let Some(word) = self.exact() {
            return word;
        }
        let magnitude = (self.high.max(0) | !self.low.min(-1)) as u64;
        let bits = (u64::BITS - magnitude.leading_zeros()).max(FEWEST_BITS);
        let top = 1 << (bits - 1);
        let word = top | IRREGULAR & (top - 1);
        if self.low < 0 { word.wrapping_neg() } else { word }
    }
}
