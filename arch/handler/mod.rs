//! From a handler's program to instructions that each backend can encode one by one.
//!
//! `fold` specialises the program for what is known of its operands, and `allocate` finds a place
//! for each value. No register but a scratch one is written until nothing more can fault.
#![forbid(unsafe_code)]

mod allocate;
mod fold;
mod guess;

use allocate::Allocator;
use fold::{Folded, Folder};
use guess::Guesses;

use super::interval::Interval;
use crate::stubs::action::{Action, OPERANDS, Operand};
use crate::stubs::plan::Layout;
use crate::stubs::program::{CheckedProgram, Size};

/// What a backend leaves to a handler.
pub struct Resources {
    pub scratch: Vec<u8>,
    /// How many values can be parked in memory.
    pub spill_words: u8,
    /// Whether the backend needs no register of ours for this constant in such an instruction.
    pub is_immediate: fn(Purpose, u64) -> bool,
}

/// What a constant is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Arithmetic(Operator),
    Store(Size),
}

/// Where an operand is as the handler starts.
#[derive(Clone, Copy)]
pub enum OperandPlace {
    /// It is baked in. It has more than one value only in code that is compiled to be measured.
    Known(Interval),
    /// A scratch register.
    Register(u8),
    Spilled(u8),
    /// In the record that this scratch register points to.
    Record(u8),
}

/// What a handler starts with, besides the call's own registers.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub operands: [OperandPlace; 3],
    /// A scratch register in which a guard has left the field base.
    pub field_base: Option<u8>,
    /// The answers to the compiler's [guesses](guess), which it makes only for intervals.
    pub choices: u32,
}

impl Inputs {
    pub fn new(operands: [OperandPlace; 3]) -> Inputs {
        Inputs { operands, field_base: None, choices: 0 }
    }

    pub fn of(action: Action) -> Inputs {
        Inputs::new(OPERANDS.map(|operand| OperandPlace::Known(Interval::of(action.get(operand)))))
    }

    /// Any operands with no more bits than those of `action`. The code is not meant to be run. It is
    /// as long as that for any such operands that give the same `choices`.
    pub fn up_to(action: Action, choices: u32) -> Inputs {
        let [first, second] = action.words.map(Interval::up_to);
        let operands =
            [first, second, Interval::up_to_signed(action.offset)].map(OperandPlace::Known);
        Inputs { choices, ..Inputs::new(operands) }
    }

    /// With one operand in a register, as a table's probe leaves it.
    pub fn with(mut self, operand: Operand, register: u8) -> Inputs {
        self.operands[operand as usize] = OperandPlace::Register(register);
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    And,
    ShiftLeft,
    ShiftRight,
}

#[derive(Clone, Copy, Debug)]
pub enum RegOrImm {
    Register(u8),
    Immediate(u64),
}

/// The sum of its parts.
#[derive(Clone, Copy, Debug)]
pub struct Address<T> {
    pub base: T,
    pub index: Option<T>,
    pub offset: i32,
}

/// Each reads all its registers before it writes one.
#[derive(Clone, Copy, Debug)]
pub enum Instruction {
    Move {
        to: u8,
        from: RegOrImm,
    },
    /// A shift is always by an immediate.
    Arithmetic {
        operator: Operator,
        to: u8,
        left: u8,
        right: RegOrImm,
    },
    Load {
        size: Size,
        to: u8,
        address: Address<u8>,
    },
    Store {
        size: Size,
        address: Address<u8>,
        value: RegOrImm,
    },
    Spill {
        word: u8,
        from: u8,
    },
    Reload {
        to: u8,
        word: u8,
    },
    /// Other threads see earlier stores before later ones.
    OrderStores,
    Jump(RegOrImm),
    Return,
}

/// The handler holds more values at once than there are places for.
#[derive(Debug)]
pub struct NoRoom;

/// Compiles one family's handlers, reusing its buffers.
pub struct Compiler {
    resources: Resources,
    folded: Folded,
    allocator: Allocator,
    guesses: Guesses,
}

impl Compiler {
    pub fn new(resources: Resources) -> Compiler {
        let (folded, allocator, guesses) = Default::default();
        Compiler { resources, folded, allocator, guesses }
    }

    /// `program` has passed [`check`](Self::check) for such inputs.
    pub fn compile(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        inputs: Inputs,
    ) -> &[Instruction] {
        self.guesses = Guesses::new(inputs.choices);
        // Folding saves registers nearly always. If it does not, the checked way will do.
        self.attempt(layout, program, inputs, true)
            .or_else(|NoRoom| self.attempt(layout, program, Inputs::new(inputs.operands), false))
            .expect("a handler that was checked when it was built");
        self.allocator.instructions()
    }

    /// How many guesses the latest [`compile`](Self::compile) made.
    pub fn guesses_made(&self) -> u32 {
        self.guesses.made()
    }

    /// Whether `program` compiles whatever its operands are, and wherever a stub may have them.
    pub fn check(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        by_miss: Inputs,
    ) -> Result<(), NoRoom> {
        let baked = Inputs::new([OperandPlace::Known(Interval::of(0)); 3]);
        let mut ways = vec![baked, by_miss];
        for &register in &self.resources.scratch {
            ways.extend(OPERANDS.map(|operand| baked.with(operand, register)));
            ways.push(Inputs::new([OperandPlace::Record(register); 3]));
        }
        ways.into_iter().try_for_each(|inputs| self.attempt(layout, program, inputs, false))
    }

    /// Unless it `folds_operands`, their values make no difference to where anything goes.
    fn attempt(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        inputs: Inputs,
        folds_operands: bool,
    ) -> Result<(), NoRoom> {
        let Compiler { resources, folded, allocator, guesses } = self;
        Folder { folded, guesses }.fold(layout, program, resources, inputs, folds_operands);
        allocator.allocate(folded, resources, guesses)
    }
}
