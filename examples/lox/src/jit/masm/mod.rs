//! A thin macro-assembler, with the same methods for each ISA.
//!
//! | register | holds |
//! |---|---|
//! | `RECEIVER` | what a site is keyed on |
//! | `ARGUMENT` | the value that a site stores, or the frame of its callee |
//! | `DATA` | a callee's closure, if it needs one |
//! | `RESULT` | what a site or a function gives |
//! | `TEMP`, `SPARE` | anything, until the next call |
//! | `FRAME` | the running function's frame, which a callee saves |
//! | `VM`, `NUMBER_TAG`, `NOT_OBJECT` | the same in all compiled code |
//!
//! `RECEIVER`, `ARGUMENT`, `DATA` and `TEMP` are also the first four arguments of a C function.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod isa;

use dynasmrt::{DynamicLabel, DynasmApi, DynasmLabelApi, VecAssembler};
pub use isa::*;

pub type Register = u8;

/// A base and an offset.
#[derive(Clone, Copy)]
pub struct Mem(pub Register, pub i32);

#[derive(Clone, Copy)]
pub struct Label(DynamicLabel);

/// For unsigned integers.
#[derive(Clone, Copy)]
pub enum Condition {
    Equal,
    NotEqual,
    Above,
    NotAbove,
}

#[derive(Clone, Copy)]
pub enum FloatOp {
    Add,
    Subtract,
    Multiply,
    Divide,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FloatTest {
    Equal,
    Less,
    LessEqual,
}

type ColdCode = Box<dyn FnOnce(&mut Masm)>;

pub struct Masm {
    /// The index of the bytecode instruction that is being compiled.
    pub instruction: usize,
    ops: VecAssembler<Relocation>,
    vm: usize,
    cold: Vec<(Label, usize, ColdCode)>,
    offsets: Vec<usize>,
    returns: Vec<(usize, usize)>,
}

pub struct Assembled {
    pub bytes: Vec<u8>,
    /// The offset of each return address that was noted, with its instruction.
    pub returns: Vec<(usize, usize)>,
    offsets: Vec<usize>,
}

impl Assembled {
    pub fn offset(&self, label: Label) -> usize {
        self.offsets[label.0.get_id()]
    }
}

impl Masm {
    /// `vm` is the address that the register `VM` will have.
    pub fn new(vm: usize) -> Masm {
        let ops = VecAssembler::new(0);
        Masm { instruction: 0, ops, vm, cold: vec![], offsets: vec![], returns: vec![] }
    }

    pub fn offset(&self) -> usize {
        self.ops.offset().0
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.ops.extend(bytes);
    }

    pub fn label(&mut self) -> Label {
        self.offsets.push(0);
        Label(self.ops.new_dynamic_label())
    }

    pub fn bind(&mut self, label: Label) {
        self.offsets[label.0.get_id()] = self.offset();
        self.ops.dynamic_label(label.0);
    }

    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    /// A place that can be called through a pointer.
    pub fn entry(&mut self) -> Label {
        let label = self.here();
        self.landing_pad();
        label
    }

    /// Puts off `emit` until the end, out of the way. Gives the label of what it will emit.
    pub fn cold(&mut self, emit: impl FnOnce(&mut Masm) + 'static) -> Label {
        let label = self.label();
        self.cold.push((label, self.instruction, Box::new(emit)));
        label
    }

    /// Follows a call that may reach the runtime, which knows the instruction by its return address.
    pub fn note_return(&mut self) {
        self.returns.push((self.offset(), self.instruction));
    }

    /// Something that never moves: relative to `VM` if it is near, and otherwise through `spare`.
    pub fn address<T>(&mut self, place: *const T, spare: Register) -> Mem {
        let distance = (place as usize).wrapping_sub(self.vm) as isize;
        if distance.unsigned_abs() < REACH {
            return Mem(VM, distance as i32);
        }
        self.constant(spare, place as u64);
        Mem(spare, 0)
    }

    pub fn finish(mut self) -> Assembled {
        for (label, instruction, emit) in std::mem::take(&mut self.cold) {
            self.instruction = instruction;
            self.bind(label);
            emit(&mut self);
        }
        let bytes = self.ops.finalize().expect("labels that are bound, and within reach");
        Assembled { bytes, returns: self.returns, offsets: self.offsets }
    }
}
