//! The macro-assembler for x86-64. It keeps `r11` for itself.

// `dynasm!` converts each operand, whatever its type.
#![allow(clippy::useless_conversion)]

use dynasmrt::{DynasmApi, DynasmLabelApi, dynasm};

use super::{Condition, FloatOp, FloatTest, Label, Masm, Mem, Register};

pub(super) type Relocation = dynasmrt::x64::X64Relocation;

pub const RECEIVER: Register = Register::RDI;
pub const ARGUMENT: Register = Register::RSI;
pub const DATA: Register = Register::RDX;
pub const TEMP: Register = Register::RCX;
pub const RESULT: Register = Register::RAX;
pub const SPARE: Register = Register::R8;
pub const FRAME: Register = Register::RBX;
pub const VM: Register = Register::RBP;
pub const NUMBER_TAG: Register = Register::R14;
pub const NOT_OBJECT: Register = Register::R15;
pub const STUB_SCRATCH: [Register; 4] = [TEMP, RESULT, Register::R10, Register::R11];

/// The most bytecode instructions in a compiled function, which keeps it within one block of code.
pub const MAX_INSTRUCTIONS: usize = 100_000;
/// The offsets that cost nothing extra.
pub(super) const REACH: usize = 1 << 30;

macro_rules! asm {
    ($masm:ident $($code:tt)*) => { dynasm!($masm.ops ; .arch x64 $($code)*) };
}

/// Picks the short form of an offset, which `dynasm!` does only for a literal.
macro_rules! with_memory {
    ($masm:ident, $place:ident; ($($before:tt)*) ($($after:tt)*)) => {
        match (i8::try_from($place.1), $place.0) {
            (Ok(short), base) => asm!($masm; $($before)* [BYTE Rq(base) + short] $($after)*),
            (Err(_), base) => asm!($masm; $($before)* [Rq(base) + $place.1] $($after)*),
        }
    };
}

impl Masm {
    /// Linux does not enforce them here.
    pub(super) fn landing_pad(&mut self) {}

    pub fn copy(&mut self, to: Register, from: Register) {
        asm!(self; mov Rq(to), Rq(from));
    }

    pub fn constant(&mut self, to: Register, value: u64) {
        match u32::try_from(value) {
            Ok(short) => asm!(self; mov Rd(to), short as i32),
            Err(_) => asm!(self; mov Rq(to), QWORD value as i64),
        }
    }

    pub fn load(&mut self, to: Register, from: Mem) {
        with_memory!(self, from; (mov Rq(to),) ());
    }

    pub fn load32(&mut self, to: Register, from: Mem) {
        with_memory!(self, from; (mov Rd(to),) ());
    }

    pub fn load_indexed(&mut self, to: Register, base: Register, offset: Register) {
        asm!(self; mov Rq(to), [Rq(base) + Rq(offset)]);
    }

    pub fn load_address(&mut self, to: Register, of: Mem) {
        with_memory!(self, of; (lea Rq(to),) ());
    }

    pub fn store(&mut self, to: Mem, from: Register) {
        with_memory!(self, to; (mov) (, Rq(from)));
    }

    pub fn store32(&mut self, to: Mem, from: Register) {
        with_memory!(self, to; (mov) (, Rd(from)));
    }

    pub fn store_indexed(&mut self, base: Register, offset: Register, from: Register) {
        asm!(self; mov [Rq(base) + Rq(offset)], Rq(from));
    }

    pub fn add(&mut self, to: Register, other: Register) {
        asm!(self; add Rq(to), Rq(other));
    }

    pub fn and(&mut self, to: Register, other: Register) {
        asm!(self; and Rq(to), Rq(other));
    }

    pub fn shift_left(&mut self, register: Register, bits: u32) {
        asm!(self; shl Rq(register), BYTE bits as i8);
    }

    /// Moves the low half of `whole` to `low`, and leaves it its high half.
    pub fn split(&mut self, low: Register, whole: Register) {
        asm!(self; mov Rd(low), Rd(whole); shr Rq(whole), 32);
    }

    /// Sets float register 0 or 1 to the number in `value`, which it destroys.
    pub fn unbox(&mut self, float: u8, value: Register) {
        asm!(self; add Rq(value), Rq(NUMBER_TAG); movq Rx(float), Rq(value));
    }

    /// Combines the two float registers, and boxes the result in `RESULT`.
    pub fn arithmetic(&mut self, op: FloatOp) {
        match op {
            FloatOp::Add => asm!(self; addsd xmm0, xmm1),
            FloatOp::Subtract => asm!(self; subsd xmm0, xmm1),
            FloatOp::Multiply => asm!(self; mulsd xmm0, xmm1),
            FloatOp::Divide => asm!(self; divsd xmm0, xmm1),
        }
        asm!(self; movq rax, xmm0; sub rax, Rq(NUMBER_TAG));
    }

    /// Compares the two float registers.
    pub fn jump_if_floats(&mut self, test: FloatTest, when: bool, Label(to): Label) {
        asm!(self; ucomisd xmm1, xmm0);
        match (test, when) {
            (FloatTest::Less, true) => asm!(self; ja =>to),
            (FloatTest::Less, false) => asm!(self; jbe =>to),
            (FloatTest::LessEqual, true) => asm!(self; jae =>to),
            (FloatTest::LessEqual, false) => asm!(self; jb =>to),
            (FloatTest::Equal, true) => asm!(self; jp BYTE >unordered; je =>to; unordered:),
            (FloatTest::Equal, false) => asm!(self; jp =>to; jne =>to),
        }
    }

    fn branch(&mut self, condition: Condition, Label(to): Label) {
        match condition {
            Condition::Equal => asm!(self; je =>to),
            Condition::NotEqual => asm!(self; jne =>to),
            Condition::Above => asm!(self; ja =>to),
            Condition::NotAbove => asm!(self; jbe =>to),
        }
    }

    pub fn jump_if(&mut self, left: Register, condition: Condition, right: Mem, to: Label) {
        with_memory!(self, right; (cmp Rq(left),) ());
        self.branch(condition, to);
    }

    /// `right` is below 4096.
    pub fn jump_if_small(&mut self, left: Register, condition: Condition, right: u64, to: Label) {
        asm!(self; cmp Rq(left), right as i32);
        self.branch(condition, to);
    }

    pub fn jump_unless_equal32(&mut self, left: Register, right: Mem, to: Label) {
        with_memory!(self, right; (cmp Rd(left),) ());
        self.branch(Condition::NotEqual, to);
    }

    /// Tests whether `value` has any of the bits in `mask`.
    pub fn jump_if_any(&mut self, when: bool, value: Register, mask: Register, to: Label) {
        asm!(self; test Rq(value), Rq(mask));
        self.branch(if when { Condition::NotEqual } else { Condition::Equal }, to);
    }

    pub fn jump(&mut self, Label(to): Label) {
        asm!(self; jmp =>to);
    }

    pub fn jump_far(&mut self, to: usize) {
        asm!(self; mov r11, QWORD to as i64; jmp r11);
    }

    pub fn jump_through(&mut self, pointer: Mem) {
        with_memory!(self, pointer; (jmp QWORD) ());
    }

    pub fn call(&mut self, code: usize) {
        asm!(self; mov r11, QWORD code as i64; call r11);
    }

    pub fn call_through(&mut self, pointer: Mem) {
        with_memory!(self, pointer; (call QWORD) ());
    }

    /// Calls a C function, whose result ends up in `RESULT`.
    pub fn call_rust(&mut self, function: *const ()) {
        self.call(function as usize);
    }

    /// Only before `push_frame`.
    pub fn return_address(&mut self, to: Register) {
        asm!(self; mov Rq(to), [rsp]);
    }

    /// Saves `FRAME`, after which calls can be made.
    pub fn push_frame(&mut self) {
        asm!(self; push rbx);
    }

    pub fn pop_frame(&mut self) {
        asm!(self; pop rbx);
    }

    pub fn push_pair(&mut self, first: Register, second: Register) {
        asm!(self; push Rq(first); push Rq(second));
    }

    pub fn pop_pair(&mut self, first: Register, second: Register) {
        asm!(self; pop Rq(second); pop Rq(first));
    }

    pub fn ret(&mut self) {
        asm!(self; ret);
    }

    pub fn call_register(&mut self, code: Register) {
        asm!(self; call Rq(code));
    }

    /// Returns `RESULT` to a C function.
    pub fn return_to_rust(&mut self) {
        self.ret();
    }
}
