//! Functions that have an inline slot, and the memory that functions go in.

use std::ops::Range;

use picache::{Code, CodePtr, CodeWriter};
use picache_testkit::asm::{self, Forwarder, SlotCode};
use picache_testkit::block::Arena;

use crate::vm::Vm;

const FOREIGN_BYTES: usize = 2 << 20;

/// Where a function's inline slot is.
#[derive(Clone)]
pub struct SlotPlace {
    pub range: Range<usize>,
    pub fallback: usize,
}

/// A forwarder whose call is the fallback of a slot. It stores through its third argument on the
/// way there, since the result cannot show which of the two ran.
pub fn with_slot(len: usize) -> (Forwarder, SlotPlace) {
    let SlotCode { bytes, slot, fallback, branch } = SlotCode::marking(len, 2, 0);
    (Forwarder { bytes, branch }, SlotPlace { range: slot, fallback })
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
    let arena = vm.foreign.get_or_init(|| Arena::new(FOREIGN_BYTES));
    let block = arena.allocate(&engine, bytes.len()).holding(bytes);
    Some((None, block.address(0).into()))
}

pub fn foreign_writer(vm: &Vm) -> CodeWriter {
    vm.foreign.get().expect("it is mapped").writer().clone()
}
