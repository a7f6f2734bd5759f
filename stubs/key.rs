//! How a stub gets from an argument to a key.

/// What a guard compares. The second word is zero in a family that has only one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct Keys {
    pub first: u64,
    pub second: u64,
}

impl From<u64> for Keys {
    #[inline]
    fn from(first: u64) -> Keys {
        Keys { first, second: 0 }
    }
}

/// What a family's second word is, to an invalidation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SecondWord {
    #[default]
    Absent,
    Key,
    Selector,
}

/// The size of a load. A 32-bit load is zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    Bits32,
    Bits64,
}

/// One operation on a word. Arithmetic wraps, shifts are logical and below 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    And(u64),
    Add(u64),
    ShiftLeft(u8),
    ShiftRight(u8),
    Load { width: Width, offset: i32 },
}

/// A word derived from an argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// An index into [`Registers::arguments`](super::plan::Registers::arguments).
    pub argument: usize,
    pub steps: Vec<Step>,
}

impl Path {
    pub fn has_load(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Load { .. }))
    }
}

/// A test of the receiver's own bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Equal {
        mask: u64,
        value: u64,
    },
    NotEqual {
        mask: u64,
        value: u64,
    },
    /// Unsigned and inclusive, with `low <= high`.
    Range {
        low: u64,
        high: u64,
    },
}

impl Test {
    pub fn accepts(self, receiver: u64) -> bool {
        match self {
            Test::Equal { mask, value } => receiver & mask == value,
            Test::NotEqual { mask, value } => receiver & mask != value,
            Test::Range { low, high } => (low..=high).contains(&receiver),
        }
    }
}

/// Receivers that pass `test` have the fixed `key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Immediate {
    pub test: Test,
    pub key: u64,
}

/// The first immediate that accepts the receiver gives the key; otherwise `path` does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyLayout {
    pub immediates: Vec<Immediate>,
    pub path: Path,
}

impl KeyLayout {
    /// Whether the key is the argument itself.
    pub fn is_bare(&self) -> bool {
        self.immediates.is_empty() && self.path.steps.is_empty()
    }

    /// Whether every key has 32 bits.
    pub fn is_narrow(&self) -> bool {
        is_narrow(&self.path.steps) && self.immediates.iter().all(|it| it.key <= u32::MAX.into())
    }
}

/// Whether the word that `steps` give has 32 bits.
pub fn is_narrow(steps: &[Step]) -> bool {
    match steps {
        [.., Step::Load { width, .. }] => *width == Width::Bits32,
        [rest @ .., Step::And(mask)] => *mask <= u32::MAX.into() || is_narrow(rest),
        [rest @ .., Step::ShiftRight(bits)] => *bits >= 32 || is_narrow(rest),
        _ => false,
    }
}
