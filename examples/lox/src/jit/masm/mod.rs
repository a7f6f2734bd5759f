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
pub use picache::Register;
use picache::{BuiltCode, CodeBuilder, Error};
use rustc_hash::FxHashMap;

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
    /// Records the sites in the code, and installs it.
    pub builder: CodeBuilder<'static>,
    vm: usize,
    cold: Vec<(Label, usize, ColdCode)>,
    offsets: Vec<usize>,
    returns: FxHashMap<usize, usize>,
}

/// Code that is ready to run. It lasts as long as this does.
pub struct Installed {
    code: BuiltCode,
    /// The instruction of each call that was noted, by the offset of that call's end.
    returns: FxHashMap<usize, usize>,
    /// The offset of each label.
    offsets: Vec<usize>,
}

impl Installed {
    pub fn address(&self, label: Label) -> usize {
        self.code.start().addr() + self.offsets[label.0.get_id()]
    }

    /// Each address that the runtime may be called from, with its instruction. The builder adds
    /// those of the fallbacks that it has made.
    pub fn return_addresses(&self) -> impl Iterator<Item = (usize, usize)> {
        let start = self.code.start().addr();
        let noted = self.returns.iter().map(move |(end, &instruction)| (start + end, instruction));
        let of_sites = self.code.return_addresses();
        noted.chain(of_sites.map(|(address, end)| (address.addr(), self.returns[&end])))
    }
}

impl Masm {
    /// `vm` is the address that the register `VM` will have.
    pub fn new(vm: usize, builder: CodeBuilder<'static>) -> Masm {
        Masm {
            instruction: 0,
            ops: VecAssembler::new(0),
            builder,
            vm,
            cold: Vec::new(),
            offsets: Vec::new(),
            returns: FxHashMap::default(),
        }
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
        self.returns.insert(self.offset(), self.instruction);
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

    /// Emits the code that was put off, and makes it all runnable.
    pub fn install(mut self) -> Result<Installed, Error> {
        for (label, instruction, emit) in std::mem::take(&mut self.cold) {
            self.instruction = instruction;
            self.bind(label);
            emit(&mut self);
        }
        let bytes = self.ops.finalize().expect("labels that are bound, and within reach");
        Ok(Installed {
            code: self.builder.finish(&bytes)?,
            returns: self.returns,
            offsets: self.offsets,
        })
    }
}
