//! The arithmetic and the comparisons that a handler's program is made of, and what they mean.

/// An operation on two words. Arithmetic wraps, and a shift is by fewer than 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    Add,
    Subtract,
    And,
    Or,
    Xor,
    ShiftLeft,
    /// Fills with zeros.
    ShiftRight,
    /// Fills with copies of the top bit.
    ShiftRightSigned,
}

impl Operator {
    #[inline]
    pub fn apply(self, left: u64, right: u64) -> u64 {
        match self {
            Operator::Add => left.wrapping_add(right),
            Operator::Subtract => left.wrapping_sub(right),
            Operator::And => left & right,
            Operator::Or => left | right,
            Operator::Xor => left ^ right,
            Operator::ShiftLeft => left << right,
            Operator::ShiftRight => left >> right,
            Operator::ShiftRightSigned => (left.cast_signed() >> right).cast_unsigned(),
        }
    }
}

/// How one word may stand to another. Both are read as unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Relation {
    Equal,
    NotEqual,
    Below,
    AtLeast,
    Above,
    AtMost,
}

impl Relation {
    #[inline]
    pub fn holds(self, left: u64, right: u64) -> bool {
        match self {
            Relation::Equal => left == right,
            Relation::NotEqual => left != right,
            Relation::Below => left < right,
            Relation::AtLeast => left >= right,
            Relation::Above => left > right,
            Relation::AtMost => left <= right,
        }
    }

    /// The relation that holds exactly when this one does not.
    pub fn inverted(self) -> Relation {
        match self {
            Relation::Equal => Relation::NotEqual,
            Relation::NotEqual => Relation::Equal,
            Relation::Below => Relation::AtLeast,
            Relation::AtLeast => Relation::Below,
            Relation::Above => Relation::AtMost,
            Relation::AtMost => Relation::Above,
        }
    }

    /// The relation that says the same of the two words in the other order.
    pub fn swapped(self) -> Relation {
        match self {
            Relation::Equal | Relation::NotEqual => self,
            Relation::Below => Relation::Above,
            Relation::Above => Relation::Below,
            Relation::AtLeast => Relation::AtMost,
            Relation::AtMost => Relation::AtLeast,
        }
    }
}
