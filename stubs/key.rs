//! How a stub computes a key from an argument.
//!
//! A *key* is the word that says which case applies, such as the address of the receiver's class.
//! An object's key is found by following a [`Path`] from the argument. An [`Immediate`], such as a
//! tagged integer, has no class to load: it is recognised by its own bits, and has a fixed key.
//!
//! If only one *kind* of object has a key to load, such as a closure with its code, the last test
//! reads the object's kind. Objects of other kinds then count as immediates in every way.

/// The one or two words that a guard compares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct Keys {
    pub first: u64,
    /// This is zero in a family whose guards have only one word.
    pub second: u64,
}

impl From<u64> for Keys {
    #[inline]
    fn from(first: u64) -> Keys {
        Keys { first, second: 0 }
    }
}

/// What the second word of a family's guards stands for. An invalidation needs to know, to tell
/// which cases it matches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SecondWord {
    /// The family's guards have one word.
    #[default]
    Absent,
    /// The word is another key, such as the class of an operator's right operand.
    Key,
    /// The word is a selector that the call passes, such as the name in `object[name]`.
    Selector,
}

/// The size of a load. A 32-bit load is zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    Bits32,
    Bits64,
}

/// One operation of a [`Path`], on the word so far. Arithmetic wraps. Shifts are logical, and by
/// fewer than 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    And(u64),
    Add(u64),
    ShiftLeft(u8),
    ShiftRight(u8),
    Load { width: Width, offset: i32 },
}

/// A way to compute a word from one of the call's arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// The argument to start from, as an index into
    /// [`Registers::arguments`](super::plan::Registers::arguments).
    pub argument: usize,
    pub steps: Vec<Step>,
}

impl Path {
    pub fn has_load(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Load { .. }))
    }
}

/// A test of the receiver's own bits, or of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// Accepts if `receiver & mask == value`.
    Equal { mask: u64, value: u64 },
    /// Accepts if `receiver & mask != value`.
    NotEqual { mask: u64, value: u64 },
    /// Accepts if `low <= receiver <= high`, unsigned. The range is never empty.
    Range { low: u64, high: u64 },
    /// With `is_equal`, accepts the objects of this `kind`, and otherwise those of any other.
    /// [`KeyLayout::kind_steps`] lead to an object's kind. This test comes after all others, since
    /// only an object has a kind to load.
    Kind { kind: u64, is_equal: bool },
}

impl Test {
    /// `kind_of` loads the receiver's kind, and is called only by a test of that.
    pub fn accepts(self, receiver: u64, kind_of: impl FnOnce() -> u64) -> bool {
        match self {
            Test::Equal { mask, value } => receiver & mask == value,
            Test::NotEqual { mask, value } => receiver & mask != value,
            Test::Range { low, high } => (low..=high).contains(&receiver),
            Test::Kind { kind, is_equal } => (kind_of() == kind) == is_equal,
        }
    }

    /// As [`accepts`](Self::accepts), for a test that is not of the kind.
    pub fn accepts_bits(self, receiver: u64) -> bool {
        self.accepts(receiver, || unreachable!("a test of the receiver's own bits"))
    }
}

/// Receivers that have no key to load. All that pass `test` have the same `key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Immediate {
    pub test: Test,
    pub key: u64,
}

/// The whole way from an argument to its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyLayout {
    /// These are tried in order, and the first that accepts the receiver gives the key.
    pub immediates: Vec<Immediate>,
    /// These lead from the argument to an object's kind, if there is a [`Test::Kind`].
    pub kind_steps: Vec<Step>,
    /// This gives the key of a receiver that is not an immediate.
    pub path: Path,
}

impl KeyLayout {
    /// The layout in which every receiver is an object, whose key is at the end of `path`.
    pub fn of_objects(path: Path) -> KeyLayout {
        KeyLayout { immediates: Vec::new(), kind_steps: Vec::new(), path }
    }

    /// Whether the key is the argument itself.
    pub fn is_bare(&self) -> bool {
        self.immediates.is_empty() && self.path.steps.is_empty()
    }

    /// Whether some immediates have `key`.
    pub fn is_immediates(&self, key: u64) -> bool {
        self.immediates.iter().any(|immediate| immediate.key == key)
    }

    /// Whether every key fits in 32 bits.
    pub fn is_narrow(&self) -> bool {
        is_narrow(&self.path.steps)
            && self.immediates.iter().all(|immediate| immediate.key <= u32::MAX.into())
    }
}

/// Whether the result of `steps` always fits in 32 bits.
pub fn is_narrow(steps: &[Step]) -> bool {
    match steps {
        [.., Step::Load { width, .. }] => *width == Width::Bits32,
        [rest @ .., Step::And(mask)] => *mask <= u32::MAX.into() || is_narrow(rest),
        [rest @ .., Step::ShiftRight(bits)] => *bits >= 32 || is_narrow(rest),
        _ => false,
    }
}
