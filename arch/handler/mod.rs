//! Compiles a handler's program to simple instructions, which each backend encodes one by one.
//!
//! There are two passes. [`fold`] specialises the program for what is known of its operands, and
//! [`allocate`](mod@allocate) finds a register for each value. For the handler that returns a
//! field, with an offset of 16 baked in:
//!
//! ```text
//! program                     folded                     instructions
//! 0  FieldBase                the receiver's register
//! 1  Operand(Offset)
//! 2  Arithmetic(Add, 0, 1)
//! 3  Load(2)                  Load(receiver + 16)        Load { to: result, receiver + 16 }
//!    Result = 3                                          Return
//! ```
//!
//! The second pass keeps track of its registers in [`places`], and [`exits`] has its branches.
//!
//! The code writes only scratch registers until nothing more can fault, so a fault finds the call's
//! arguments intact.
#![forbid(unsafe_code)]

mod allocate;
mod exits;
mod fold;
mod folded;
mod guess;
mod instruction;
mod places;

use allocate::allocate;
use fold::Folder;
use folded::{Baked, Folded};
use guess::Guesses;
pub use instruction::{
    Address, Destination, Instruction, Question, RegOrImm, RegOrMem, label_count,
};

use super::interval::Interval;
use crate::stubs::action::{Action, OPERANDS, Operand};
use crate::stubs::operator::Operator;
use crate::stubs::plan::Layout;
use crate::stubs::program::{CheckedProgram, Size};

/// The most instructions for a program with exits, apart from labels and the traffic of spills.
///
/// Each exit repeats the stores before it, so the limits of a program do not keep its code short.
/// This one keeps a stub that has such a handler for every case under 32 KiB, which is as far as
/// some branches reach.
const MOST_INSTRUCTIONS: usize = 64;

/// What a backend lets a handler's code use.
pub struct Resources {
    /// The scratch registers, in the order of preference.
    pub scratch: Vec<u8>,
    /// How many words of memory there are to spill values to.
    pub spill_words: u8,
    /// Whether the backend can use a constant for this purpose without one of the scratch
    /// registers.
    pub is_immediate: fn(ConstantUse, u64) -> bool,
    /// Whether a branch can test a word in memory, with no load of its own.
    pub can_test_memory: bool,
}

/// What a constant is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConstantUse {
    Arithmetic(Operator),
    Store(Size),
    /// It is the right operand of a branch.
    Test,
}

/// Where a handler's code is, which decides what an exit does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// It is in a stub, or stands alone. The code of each exit follows the handler's own.
    Stub,
    /// It is in an inline slot. An exit goes to the slot's fallback, where the handler starts
    /// again.
    Slot,
}

/// Where an operand is as the handler starts.
#[derive(Clone, Copy)]
pub enum OperandPlace {
    /// The operand is baked into the code. The interval has more than one word only in code that is
    /// compiled to be measured.
    Known(Interval),
    /// The operand is in this scratch register.
    Register(u8),
    /// The operand is in the spill word with this index.
    Spilled(u8),
    /// The operand is in the action record that this scratch register points to.
    Record(u8),
}

/// What a handler starts with, besides the call's own registers.
#[derive(Clone, Copy)]
pub struct Inputs {
    /// Where each operand is, indexed by [`Operand`].
    pub operands: [OperandPlace; 3],
    /// A scratch register in which a guard has left the field base.
    pub field_base: Option<u8>,
    /// What the compiler is to [guess], which it does only in code that is compiled to be measured.
    pub choices: u32,
}

impl Inputs {
    pub fn new(operands: [OperandPlace; 3]) -> Inputs {
        Inputs { operands, field_base: None, choices: 0 }
    }

    /// The inputs with all the operands of `action` baked in.
    pub fn of(action: Action) -> Inputs {
        Inputs::new(OPERANDS.map(|operand| OperandPlace::Known(Interval::of(action.get(operand)))))
    }

    /// The inputs for measuring: any operands with no more bits than those of `action`. The code is
    /// not meant to be run. It is as long as that for any such operands for which the guesses in
    /// `choices` are right.
    pub fn up_to(action: Action, choices: u32) -> Inputs {
        let [first, second] = action.words.map(Interval::up_to);
        let operands =
            [first, second, Interval::up_to_signed(action.offset)].map(OperandPlace::Known);
        Inputs { choices, ..Inputs::new(operands) }
    }

    /// The same inputs with one operand in a register, where the probe of a table leaves it.
    pub fn with(mut self, operand: Operand, register: u8) -> Inputs {
        self.operands[operand as usize] = OperandPlace::Register(register);
        self
    }
}

/// Why a program cannot be compiled.
#[derive(Debug, PartialEq, Eq)]
pub enum Unfit {
    /// It holds more values at once than there are places for.
    NoRoom,
    /// It needs more than [`MOST_INSTRUCTIONS`].
    TooLong,
}

/// Compiles the handlers of one family, and reuses its buffers from one to the next.
pub struct Compiler {
    resources: Resources,
    folded: Folded,
    instructions: Vec<Instruction>,
    guesses: Guesses,
}

impl Compiler {
    pub fn new(resources: Resources) -> Compiler {
        Compiler {
            resources,
            folded: Folded::default(),
            instructions: Vec::new(),
            guesses: Guesses::default(),
        }
    }

    /// Returns the instructions for `program`, which must have passed [`check`](Self::check).
    pub fn compile(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        inputs: Inputs,
        placement: Placement,
    ) -> &[Instruction] {
        self.guesses = Guesses::new(inputs.choices);
        // Folding the operands nearly always saves registers. If it needs too many instead, the
        // program is compiled in the way that `check` has tried.
        if self.attempt(layout, program, inputs, placement, Baked::Folded).is_err() {
            self.attempt(layout, program, Inputs::new(inputs.operands), placement, Baked::Opaque)
                .expect("a handler that was checked when it was built");
        }
        &self.instructions
    }

    /// How many guesses the latest [`compile`](Self::compile) made.
    pub fn guesses_made(&self) -> u32 {
        self.guesses.made()
    }

    /// Checks that `program` compiles whatever its operands are, and wherever a stub may have them.
    /// `by_miss` says where a miss leaves them.
    pub fn check(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        by_miss: Inputs,
        placement: Placement,
    ) -> Result<(), Unfit> {
        let baked = Inputs::new([OperandPlace::Known(Interval::of(0)); 3]);
        let mut ways = vec![baked, by_miss];
        for &register in &self.resources.scratch {
            ways.extend(OPERANDS.map(|operand| baked.with(operand, register)));
            ways.push(Inputs::new([OperandPlace::Record(register); 3]));
        }
        for inputs in ways {
            self.attempt(layout, program, inputs, placement, Baked::Opaque)?;
        }
        Ok(())
    }

    /// Runs both passes, and leaves the result in `self.instructions`.
    fn attempt(
        &mut self,
        layout: &Layout,
        program: &CheckedProgram,
        inputs: Inputs,
        placement: Placement,
        baked: Baked,
    ) -> Result<(), Unfit> {
        let Compiler { resources, folded, instructions, guesses } = self;
        // An address that an exit has tested is held until the finish, and so is better as one
        // term.
        let uses_indexes = baked == Baked::Folded || program.exits.is_empty();
        Folder { layout, resources, uses_indexes, folded, guesses }
            .fold(program, inputs, placement, baked);
        allocate(folded, resources, guesses, instructions)?;

        let is_counted = |instruction: &&Instruction| {
            use Instruction::{Label, Reload, Spill};
            !matches!(instruction, Label(_) | Spill { .. } | Reload { .. })
        };
        let len = instructions.iter().filter(is_counted).count();
        if !program.exits.is_empty() && len > MOST_INSTRUCTIONS {
            return Err(Unfit::TooLong);
        }
        Ok(())
    }
}
