//! Functions that have a gate, and the memory that functions go in.

use std::ops::Range;

use picache::{Code, CodePtr, CodeWriter, Sequence};

use crate::support::asm::{self, ENTER, Forwarder, LEAVE, RETURN};
use crate::support::foreign::ForeignCode;
use crate::vm::Vm;

const FOREIGN_BYTES: usize = 2 << 20;
/// As a block of code is aligned, or more.
const FOREIGN_ALIGNMENT: usize = 64;

/// `mov [r8], r8`, `mov [rdx], rdx`, or `str x2, [x2]`
const MARK_THIRD_ARGUMENT: &[u8] = if cfg!(windows) {
    &[0x4d, 0x89, 0x00]
} else if cfg!(target_arch = "x86_64") {
    &[0x48, 0x89, 0x12]
} else {
    &0xf900_0042_u32.to_le_bytes()
};

/// Where a function's inline slot is.
#[derive(Clone)]
pub struct SlotPlace {
    pub range: Range<usize>,
    pub fallback: usize,
}

/// A forwarder whose call is the fallback of a slot. It stores through its third argument on the
/// way there, since the result cannot show which of the two ran.
pub fn with_slot(len: usize) -> (Forwarder, SlotPlace) {
    let mut bytes = [Code::landing_pad(), ENTER].concat();
    let slot = Sequence::slot(bytes.len(), len).unwrap();
    let gate = bytes.len() + slot.branch_offset();
    bytes.extend([slot.bytes(), LEAVE, RETURN].concat());
    let place = SlotPlace { range: gate..gate + len, fallback: bytes.len() };
    bytes.extend(MARK_THIRD_ARGUMENT);
    let call = Sequence::call(bytes.len());
    let branch = bytes.len() + call.branch_offset();
    bytes.extend([call.bytes(), LEAVE, RETURN].concat());
    (Forwarder { bytes, branch }, place)
}

/// A function that returns whether its gate is closed.
pub struct Probe {
    pub bytes: Vec<u8>,
    pub gate: usize,
    pub target: usize,
}

impl Probe {
    pub fn after(nops: usize) -> Probe {
        let mut bytes = [Code::landing_pad(), &asm::NOP.repeat(nops)].concat();
        let sequence = Sequence::gate(bytes.len());
        let gate = bytes.len() + sequence.branch_offset();
        bytes.extend([sequence.bytes(), &asm::set_result(0), RETURN].concat());
        let target = bytes.len();
        bytes.extend([&asm::set_result(1), RETURN].concat());
        Probe { bytes, gate, target }
    }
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
    let memory = vm.foreign.get_or_init(|| ForeignCode::new(FOREIGN_BYTES));
    let offset = vm.foreign_used.get();
    vm.foreign_used.set(offset + bytes.len().next_multiple_of(FOREIGN_ALIGNMENT));
    memory.write(&engine, offset, bytes);
    Some((None, memory.address(offset).into()))
}

pub fn foreign_writer(vm: &Vm) -> CodeWriter {
    vm.foreign.get().expect("it is mapped").writer()
}
