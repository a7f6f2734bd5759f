//! The macro-assembler for aarch64. It keeps `x16` for itself. `x86_64.rs` describes the methods.

// `dynasm!` converts each operand, whatever its type.
#![allow(clippy::useless_conversion)]

use dynasmrt::{DynasmApi, DynasmLabelApi, dynasm};

use super::{Condition, FloatOp, FloatTest, Label, Masm, Mem, Register};

pub(super) type Relocation = dynasmrt::aarch64::Aarch64Relocation;

pub const RECEIVER: Register = Register::X0;
pub const ARGUMENT: Register = Register::X1;
pub const DATA: Register = Register::X2;
pub const TEMP: Register = Register::X3;
pub const RESULT: Register = Register::X4;
pub const SPARE: Register = Register::X5;
pub const FRAME: Register = Register::X19;
pub const VM: Register = Register::X20;
pub const NUMBER_TAG: Register = Register::X21;
pub const NOT_OBJECT: Register = Register::X22;
pub const STUB_SCRATCH: [Register; 9] = [
    Register::X9,
    Register::X10,
    Register::X11,
    Register::X12,
    Register::X13,
    Register::X14,
    Register::X15,
    Register::X16,
    Register::X17,
];
const OWN: Register = Register::X16;
/// The register in which a call leaves its return address.
const LINK: Register = Register::X30;

/// None takes 680 bytes, counting its code out of line. So a function stays within the 1 MiB that a
/// conditional branch reaches, and each slot within 1,000 KiB of its fallback at the end.
pub const MAX_INSTRUCTIONS: usize = 1500;
pub(super) const REACH: usize = 1 << 14;

macro_rules! asm {
    ($masm:ident $($code:tt)*) => { dynasm!($masm.ops ; .arch aarch64 $($code)*) };
}

impl Masm {
    pub(super) fn landing_pad(&mut self) {
        self.bytes(picache::Code::landing_pad());
    }

    /// A base and an offset that fit in a load or a store.
    fn near(&mut self, place: Mem) -> (Register, u32) {
        if (0..REACH as i32).contains(&place.1) {
            return (place.0, place.1 as u32);
        }
        self.load_address(OWN, place);
        (OWN, 0)
    }

    pub fn copy(&mut self, to: Register, from: Register) {
        asm!(self; mov X(to), X(from));
    }

    pub fn constant(&mut self, to: Register, value: u64) {
        let part = |shift: u32| u32::from((value >> shift) as u16);
        let lowest = value.trailing_zeros() % 64 / 16 * 16;
        asm!(self; movz X(to), part(lowest), lsl lowest);
        for shift in (lowest + 16..64).step_by(16).filter(|&shift| part(shift) != 0) {
            asm!(self; movk X(to), part(shift), lsl shift);
        }
    }

    pub fn load(&mut self, to: Register, from: Mem) {
        let (base, offset) = self.near(from);
        asm!(self; ldr X(to), [XSP(base), offset]);
    }

    pub fn load32(&mut self, to: Register, from: Mem) {
        let (base, offset) = self.near(from);
        asm!(self; ldr W(to), [XSP(base), offset]);
    }

    pub fn load_indexed(&mut self, to: Register, base: Register, offset: Register) {
        asm!(self; ldr X(to), [XSP(base), X(offset)]);
    }

    pub fn load_address(&mut self, to: Register, Mem(base, offset): Mem) {
        if (0..4096).contains(&offset) {
            return asm!(self; add XSP(to), XSP(base), offset as u32);
        }
        self.constant(OWN, offset.unsigned_abs().into());
        match offset < 0 {
            true => asm!(self; sub X(to), X(base), x16),
            false => asm!(self; add X(to), X(base), x16),
        }
    }

    pub fn store(&mut self, to: Mem, from: Register) {
        let (base, offset) = self.near(to);
        asm!(self; str X(from), [XSP(base), offset]);
    }

    pub fn store32(&mut self, to: Mem, from: Register) {
        let (base, offset) = self.near(to);
        asm!(self; str W(from), [XSP(base), offset]);
    }

    pub fn store_indexed(&mut self, base: Register, offset: Register, from: Register) {
        asm!(self; str X(from), [XSP(base), X(offset)]);
    }

    pub fn add(&mut self, to: Register, other: Register) {
        asm!(self; add X(to), X(to), X(other));
    }

    pub fn and(&mut self, to: Register, other: Register) {
        asm!(self; and X(to), X(to), X(other));
    }

    pub fn shift_left(&mut self, register: Register, bits: u32) {
        asm!(self; lsl X(register), X(register), bits);
    }

    pub fn split(&mut self, low: Register, whole: Register) {
        asm!(self; mov W(low), W(whole); lsr X(whole), X(whole), 32);
    }

    pub fn unbox(&mut self, float: u8, value: Register) {
        self.add(value, NUMBER_TAG);
        asm!(self; fmov D(float), X(value));
    }

    pub fn arithmetic(&mut self, op: FloatOp) {
        match op {
            FloatOp::Add => asm!(self; fadd d0, d0, d1),
            FloatOp::Subtract => asm!(self; fsub d0, d0, d1),
            FloatOp::Multiply => asm!(self; fmul d0, d0, d1),
            FloatOp::Divide => asm!(self; fdiv d0, d0, d1),
        }
        asm!(self; fmov X(RESULT), d0; sub X(RESULT), X(RESULT), X(NUMBER_TAG));
    }

    pub fn jump_if_floats(&mut self, test: FloatTest, when: bool, Label(to): Label) {
        asm!(self; fcmp d0, d1);
        match (test, when) {
            (FloatTest::Less, true) => asm!(self; b.mi =>to),
            (FloatTest::Less, false) => asm!(self; b.pl =>to),
            (FloatTest::LessEqual, true) => asm!(self; b.ls =>to),
            (FloatTest::LessEqual, false) => asm!(self; b.hi =>to),
            (FloatTest::Equal, true) => asm!(self; b.eq =>to),
            (FloatTest::Equal, false) => asm!(self; b.ne =>to),
        }
    }

    fn branch(&mut self, condition: Condition, Label(to): Label) {
        match condition {
            Condition::Equal => asm!(self; b.eq =>to),
            Condition::NotEqual => asm!(self; b.ne =>to),
            Condition::Above => asm!(self; b.hi =>to),
            Condition::NotAbove => asm!(self; b.ls =>to),
        }
    }

    pub fn jump_if(&mut self, left: Register, condition: Condition, right: Mem, to: Label) {
        self.load(OWN, right);
        asm!(self; cmp X(left), x16);
        self.branch(condition, to);
    }

    pub fn jump_if_small(&mut self, left: Register, condition: Condition, right: u64, to: Label) {
        asm!(self; cmp XSP(left), right as u32);
        self.branch(condition, to);
    }

    pub fn jump_unless_equal32(&mut self, left: Register, right: Mem, to: Label) {
        self.load32(OWN, right);
        asm!(self; cmp W(left), w16);
        self.branch(Condition::NotEqual, to);
    }

    pub fn jump_if_any(&mut self, when: bool, value: Register, mask: Register, to: Label) {
        asm!(self; tst X(value), X(mask));
        self.branch(if when { Condition::NotEqual } else { Condition::Equal }, to);
    }

    pub fn jump(&mut self, Label(to): Label) {
        asm!(self; b =>to);
    }

    pub fn jump_far(&mut self, to: usize) {
        self.constant(OWN, to as u64);
        asm!(self; br x16);
    }

    pub fn jump_through(&mut self, pointer: Mem) {
        self.load(OWN, pointer);
        asm!(self; br x16);
    }

    pub fn call(&mut self, code: usize) {
        self.constant(OWN, code as u64);
        self.call_register(OWN);
    }

    pub fn call_through(&mut self, pointer: Mem) {
        self.load(OWN, pointer);
        self.call_register(OWN);
    }

    pub fn call_rust(&mut self, function: *const ()) {
        self.call(function as usize);
        self.copy(RESULT, Register::X0);
    }

    pub fn return_address(&mut self, to: Register) {
        self.copy(to, LINK);
    }

    pub fn push_frame(&mut self) {
        self.push_pair(FRAME, LINK);
    }

    pub fn pop_frame(&mut self) {
        self.pop_pair(FRAME, LINK);
    }

    pub fn push_pair(&mut self, first: Register, second: Register) {
        asm!(self; stp X(first), X(second), [sp, -16]!);
    }

    pub fn pop_pair(&mut self, first: Register, second: Register) {
        asm!(self; ldp X(first), X(second), [sp], 16);
    }

    pub fn ret(&mut self) {
        asm!(self; ret);
    }

    pub fn call_register(&mut self, code: Register) {
        asm!(self; blr X(code));
    }

    pub fn return_to_rust(&mut self) {
        self.copy(Register::X0, RESULT);
        self.ret();
    }
}
