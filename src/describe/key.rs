//! From a call's arguments to its key.

use std::ops::RangeInclusive;

use crate::error::Error;
use crate::stubs::key::{Immediate, KeyLayout, Path, Step, Test, Width};

const MAX_IMMEDIATES: u64 = 8;
const MAX_STEPS: u64 = 8;
const MAX_LOADS: u64 = 2;

/// How a stub gets from a call's receiver to its key: usually the receiver's class.
///
/// Tests for immediates come first, and the first that passes gives a fixed key. For any other
/// receiver the steps that follow are applied in order. With no steps the argument is the key.
///
/// A key has at most 8 tests and 8 steps, 2 of them loads. It may have as many steps again before a
/// [`require`](Self::require), which counts as a test.
/// [`FamilyBuilder::build`](crate::FamilyBuilder::build) refuses an impossible one.
///
/// ```
/// # use picache::Key;
/// # const INTEGER: u64 = 1; const NIL: u64 = 2; const DOUBLE: u64 = 3;
/// // Odd words are integers, zero is nil, and objects have a class pointer at +8.
/// let tagged = Key::arg(0).immediate(1, 1, INTEGER).null(NIL).load64(8);
/// // Doubles, or a pointer in a NaN box to an object with a 20-bit class id in its header.
/// let boxed = Key::arg(1)
///     .immediate_range(0..=0xfff8 << 48, DOUBLE)
///     .mask((1 << 48) - 1)
///     .load32(0)
///     .shift_right(12);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Key {
    layout: KeyLayout,
    /// Why the VM's tests and steps are in an impossible order, if they are. That is reported when
    /// the key is checked.
    misordered: Option<&'static str>,
}

impl Key {
    /// The receiver is the integer argument at `index`, counting from 0.
    ///
    /// On Linux only integer and pointer arguments count. On Windows every argument does, and
    /// machine code needs one of the first four. On x86-64 the hidden pointer of a struct return is
    /// argument 0.
    pub fn arg(index: usize) -> Key {
        let path = Path { argument: index, steps: Vec::new() };
        Key { layout: KeyLayout::of_objects(path), misordered: None }
    }

    /// Receivers with `receiver & mask == value` have `key`.
    pub fn immediate(self, mask: u64, value: u64, key: u64) -> Key {
        self.test(Test::Equal { mask, value }, key)
    }

    /// Receivers with `receiver & mask != value` have `key`.
    pub fn immediate_unless(self, mask: u64, value: u64, key: u64) -> Key {
        self.test(Test::NotEqual { mask, value }, key)
    }

    /// Receivers in `range`, compared as unsigned, have `key`.
    pub fn immediate_range(self, range: RangeInclusive<u64>, key: u64) -> Key {
        self.test(Test::Range { low: *range.start(), high: *range.end() }, key)
    }

    /// The zero receiver has `key`.
    pub fn null(self, key: u64) -> Key {
        self.immediate(u64::MAX, 0, key)
    }

    /// Keeps the bits in `mask`.
    pub fn mask(self, mask: u64) -> Key {
        self.step(Step::And(mask))
    }

    /// Adds `offset`, wrapping.
    pub fn offset(self, offset: i64) -> Key {
        self.step(Step::Add(offset as u64))
    }

    /// Shifts right by fewer than 64 `bits`, filling with zeros.
    pub fn shift_right(self, bits: u32) -> Key {
        self.step(Step::ShiftRight(u8::try_from(bits).unwrap_or(u8::MAX)))
    }

    /// Loads 32 bits from `offset` bytes past the word so far, and zero-extends them.
    pub fn load32(self, offset: i32) -> Key {
        self.step(Step::Load { width: Width::Bits32, offset })
    }

    /// Loads 64 bits from `offset` bytes past the word so far.
    pub fn load64(self, offset: i32) -> Key {
        self.step(Step::Load { width: Width::Bits64, offset })
    }

    /// The steps so far give the object's *kind*, and objects of any kind but `kind` have
    /// `key_of_others`. For the rest, the steps that follow start again from the receiver. So those
    /// may load a field that only this kind has, such as the code of a closure.
    ///
    /// The default [field base](crate::FamilyBuilder::field_base) comes from those later steps, so
    /// take any tag off again there.
    ///
    /// An object's kind must not change while another thread can reach it. `kind` is a constant,
    /// which [`relocate`](crate::Family::relocate) does not move.
    ///
    /// ```
    /// # use picache::Key;
    /// # const CLOSURE: u64 = 1; const NOT_CALLABLE: u64 = 2;
    /// // Odd words are integers. Objects have their kind at +0, and closures their code at +8.
    /// let kind = Key::arg(0).immediate(1, 1, NOT_CALLABLE).load32(0);
    /// let code = kind.require(CLOSURE, NOT_CALLABLE).load64(8);
    /// ```
    pub fn require(mut self, kind: u64, key_of_others: u64) -> Key {
        if self.has_kind_test() {
            self.misordered = Some("it requires a kind more than once");
        }
        self.layout.kind_steps = std::mem::take(&mut self.layout.path.steps);
        let test = Test::Kind { kind, is_equal: false };
        self.layout.immediates.push(Immediate { test, key: key_of_others });
        self
    }

    fn has_kind_test(&self) -> bool {
        self.layout.immediates.iter().any(|immediate| matches!(immediate.test, Test::Kind { .. }))
    }

    fn test(mut self, test: Test, key: u64) -> Key {
        if !self.layout.path.steps.is_empty() || self.has_kind_test() {
            self.misordered = Some("tests for immediates must come before other steps");
        }
        self.layout.immediates.push(Immediate { test, key });
        self
    }

    fn step(mut self, step: Step) -> Key {
        self.layout.path.steps.push(step);
        self
    }

    /// Checks the key for a convention with this many arguments, and gives it in the form that
    /// stubs are made from.
    pub(super) fn layout(&self, arguments: usize) -> Result<KeyLayout, Error> {
        let KeyLayout { immediates, kind_steps, path } = &self.layout;
        if path.argument >= arguments {
            return Err(Error::InvalidKey { why: "its argument is not passed in a register" });
        }
        if let Some(why) = self.misordered {
            return Err(Error::InvalidKey { why });
        }
        Error::check_range("a key's number of tests", immediates.len() as u64, 0..=MAX_IMMEDIATES)?;
        check_steps(kind_steps)?;
        check_steps(&path.steps)?;
        if let Some(why) = immediates.iter().find_map(|immediate| test_fault(immediate.test)) {
            return Err(Error::InvalidKey { why });
        }
        Ok(self.layout.clone())
    }

    /// The key as a field base, which has no immediates.
    pub(super) fn plain_path(&self, arguments: usize) -> Result<Path, Error> {
        if !self.layout.immediates.is_empty() {
            return Err(Error::InvalidKey {
                why: "a field base cannot test for immediates, or require a kind",
            });
        }
        Ok(self.layout(arguments)?.path)
    }

    /// The steps before the first load. They take the tag off a receiver, and give its address.
    pub(super) fn untagged(&self) -> Path {
        let path = &self.layout.path;
        let steps = path.steps.iter().copied().take_while(|step| !is_load(step)).collect();
        Path { argument: path.argument, steps }
    }
}

fn check_steps(steps: &[Step]) -> Result<(), Error> {
    let loads = steps.iter().filter(|step| is_load(step)).count();
    Error::check_range("a key's number of steps", steps.len() as u64, 0..=MAX_STEPS)?;
    Error::check_range("a key's number of loads", loads as u64, 0..=MAX_LOADS)?;
    match steps.iter().find_map(|&step| step_fault(step)) {
        Some(why) => Err(Error::InvalidKey { why }),
        None => Ok(()),
    }
}

fn is_load(step: &Step) -> bool {
    matches!(step, Step::Load { .. })
}

fn test_fault(test: Test) -> Option<&'static str> {
    match test {
        Test::Equal { mask: 0, .. } | Test::NotEqual { mask: 0, .. } => {
            Some("an immediate's mask is zero")
        }
        Test::Equal { mask, value } | Test::NotEqual { mask, value } if value & !mask != 0 => {
            Some("an immediate's value has bits outside its mask")
        }
        Test::Range { low, high } if low > high => Some("an immediate's range is empty"),
        _ => None,
    }
}

fn step_fault(step: Step) -> Option<&'static str> {
    match step {
        Step::And(0) => Some("a mask of zero leaves nothing of the key"),
        Step::ShiftRight(64..) => Some("a shift must be below 64"),
        _ => None,
    }
}
