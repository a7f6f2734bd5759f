//! Functions that have an inline slot, and the memory that functions go in.

use std::ops::Range;

use picache::{Code, CodePtr, CodeWriter};
use picache_testkit::asm::{self, Form, Forwarder, JUMP, SlotCode, SlotFunction};
use picache_testkit::block::Arena;

use crate::vm::Vm;

const FOREIGN_BYTES: usize = 2 << 20;

/// A [`Form`], with no regard to which registers it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FormKind {
    Plain,
    Calling,
    Own,
}

impl FormKind {
    pub const ALL: [FormKind; 3] = [FormKind::Plain, FormKind::Calling, FormKind::Own];

    pub fn of(form: &Form) -> FormKind {
        match form {
            Form::Plain => FormKind::Plain,
            Form::Calling => FormKind::Calling,
            Form::Own(_) => FormKind::Own,
        }
    }
}

/// The kind of gate that a slot has, which follows from its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    /// It lies in one aligned word.
    InOneWord,
    /// It straddles two, and the engine has only one thread.
    InTwoWords,
    /// It straddles two, so it opens to a no-op that takes bytes from the body.
    NoOp,
}

impl Gate {
    /// Those that the host's ISA has.
    pub const ALL: &[Gate] = if cfg!(target_arch = "x86_64") {
        &[Gate::InOneWord, Gate::InTwoWords, Gate::NoOp]
    } else {
        &[Gate::InOneWord]
    };

    /// The gate of a slot at this offset in a function.
    pub fn at(vm: &Vm, offset: usize) -> Gate {
        if offset % 8 + JUMP.len() <= 8 {
            Gate::InOneWord
        } else if vm.plan.single_threaded {
            Gate::InTwoWords
        } else {
            Gate::NoOp
        }
    }

    /// The bytes that it adds to the length that the engine gives.
    pub fn idle_bytes(self) -> usize {
        if self == Gate::NoOp { JUMP.len() } else { 0 }
    }
}

/// Where a function's inline slot is, and what kind of slot it is.
#[derive(Clone, Debug)]
pub struct SlotPlace {
    pub range: Range<usize>,
    pub fallback: usize,
    pub form: Form,
    pub gate: Gate,
}

/// A forwarder whose call is the fallback of a slot.
pub fn with_slot(vm: &Vm, function: &SlotFunction) -> (Forwarder, SlotPlace) {
    let SlotCode { bytes, slot, fallback, branch } = function.assemble();
    let gate = Gate::at(vm, slot.start);
    let place = SlotPlace { range: slot, fallback, form: function.form.clone(), gate };
    (Forwarder { bytes, branch }, place)
}

fn foreign_arena(vm: &Vm) -> &Arena {
    vm.foreign.get_or_init(|| Arena::new(FOREIGN_BYTES))
}

/// Where the next function in the VM's own memory will be.
pub fn foreign_address(vm: &Vm) -> CodePtr {
    foreign_arena(vm).allocate(&vm.engine(), 0).address(0).into()
}

/// Puts a function in the VM's own memory, or else in a block, which it returns too.
pub fn install(vm: &Vm, bytes: &[u8], is_foreign: bool) -> Option<(Option<Code>, CodePtr)> {
    let engine = vm.engine();
    if !is_foreign {
        let code = vm.granted(asm::install(&engine, bytes))?;
        let start = code.start();
        return Some((Some(code), start));
    }
    engine.patching().ok()?;
    // The arena keeps the memory mapped after the block has gone.
    let block = foreign_arena(vm).allocate(&engine, bytes.len()).holding(bytes);
    Some((None, block.address(0).into()))
}

/// Where a function starts in its block, which may have several.
pub fn offset_in(code: &Code, function: CodePtr) -> usize {
    function.addr() - code.start().addr()
}

pub fn foreign_writer(vm: &Vm) -> CodeWriter {
    vm.foreign.get().expect("it is mapped").writer().clone()
}
