//! Functions with an inline slot of any form, whose fallback is out of line.

use picache::{Register, SlotOptions};

use super::{
    ARGUMENTS, Assembler, FEWEST_SCRATCH, JUMP, NOP, RESULT, SlotCode, VENEER_SCRATCH, VOLATILE,
};

/// The length of the longest inline slot.
pub const LONGEST_SLOT: usize = 256;
/// What a register holds in a slot that has given it no role. It is no valid address.
const POISON: u64 = 0xdead_0000_0000_0bad;

/// The registers that a register allocator might give one slot. A callee may destroy them all, so
/// the function need not save any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnRegisters {
    pub arguments: [u8; 3],
    pub result: u8,
    pub scratch: Vec<u8>,
}

impl OwnRegisters {
    /// Chooses registers at random. `below` returns a random number that is less than its argument.
    pub fn choose(mut below: impl FnMut(usize) -> usize) -> OwnRegisters {
        let result = VOLATILE[below(VOLATILE.len())];
        let scratch_count = FEWEST_SCRATCH + below(3);
        let mut free = VOLATILE.to_vec();
        let mut take = || free.swap_remove(below(free.len()));
        let arguments = [take(), take(), take()];
        let mut scratch = VENEER_SCRATCH.to_vec();
        scratch.resize_with(scratch_count, take);
        OwnRegisters { arguments, result, scratch }
    }

    /// Gives `argument` the receiver's register, as for `object.field = object`. The function then
    /// takes the receiver for that argument, whatever it was passed.
    pub fn sharing_receiver_with(mut self, argument: usize) -> OwnRegisters {
        self.arguments[argument] = self.arguments[0];
        self
    }
}

/// What a slot may do, and which registers it has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    /// It makes no call, and has its family's registers.
    Plain,
    Calling,
    Own(OwnRegisters),
}

impl Form {
    pub fn options(&self) -> SlotOptions {
        match self {
            Form::Plain => SlotOptions::new(),
            Form::Calling => SlotOptions::new().may_call(true),
            Form::Own(own) => SlotOptions::new()
                .arguments(&own.arguments.map(Register::new))
                .result_in(Register::new(own.result))
                .scratch(&Vec::from_iter(own.scratch.iter().copied().map(Register::new))),
        }
    }

    /// Whether the receiver and a later argument are in one register.
    pub fn shares_a_register(&self) -> bool {
        matches!(self, Form::Own(own) if own.arguments[1..].contains(&own.arguments[0]))
    }
}

/// The description of a function that passes three arguments to a slot, and returns the result.
#[derive(Clone, Debug)]
pub struct SlotFunction {
    pub form: Form,
    pub len: usize,
    /// The remainder by 8 of the slot's address. With `None`, the slot is where picache asks for it.
    pub remainder: Option<usize>,
    /// The argument and the offset that the fallback [stores through](Assembler::mark_through). The
    /// result alone cannot show whether the slot or the call ran.
    pub mark: (usize, u32),
}

impl SlotFunction {
    /// A function whose fallback stores through argument 1, which a [`World`](crate::world::World)'s
    /// methods do not use.
    pub fn new(form: Form, len: usize) -> SlotFunction {
        SlotFunction { form, len, remainder: None, mark: (1, 0) }
    }

    pub fn assemble(&self) -> SlotCode {
        let mut asm = Assembler::function();
        asm.enter();
        if let Form::Own(own) = &self.form {
            asm.move_arguments(ARGUMENTS, own.arguments);
        }
        let gate = match self.remainder {
            None => asm.slot(self.len),
            Some(remainder) => {
                while asm.offset() % 8 != remainder {
                    asm.bytes(NOP);
                }
                asm.bare_slot(self.len)
            }
        };
        let end = asm.label();
        asm.bind(end);
        if let Form::Own(own) = &self.form {
            asm.copy_register(RESULT, own.result);
        }
        asm.leave();

        let fallback = asm.offset();
        if let Form::Own(own) = &self.form {
            asm.move_arguments(own.arguments, ARGUMENTS);
        }
        asm.mark_through(self.mark.0, self.mark.1);
        let branch = asm.patchable_call();
        if let Form::Own(own) = &self.form {
            asm.copy_register(own.result, RESULT);
        }
        asm.jump_to_label(end);
        SlotCode { bytes: asm.finish(), slot: gate..gate + self.len, fallback, branch }
    }
}

impl Assembler {
    /// Emits an inline slot of `len` bytes with no padding, and returns the offset at which it starts.
    pub fn bare_slot(&mut self, len: usize) -> usize {
        let start = self.offset();
        self.bytes(JUMP);
        while self.offset() < start + len {
            self.trap();
        }
        start
    }

    /// Moves three arguments at once, and poisons the registers that they leave. The receiver comes
    /// last, so it wins a register that is shared.
    fn move_arguments(&mut self, from: [u8; 3], to: [u8; 3]) {
        for (vector, register) in (0..).zip(from) {
            self.copy_to_vector(vector, register);
        }
        for register in from {
            self.set_register(register, POISON);
        }
        for (vector, register) in (0..3).zip(to).rev() {
            self.copy_from_vector(register, vector);
        }
    }
}
