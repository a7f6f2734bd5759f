//! Accessors in machine code: with an inline slot, or optimised behind a watchpoint.

use memoffset::offset_of;
use picache::{CodePtr, Engine, Error, Site, Watch};
use picache_testkit::asm::{Assembler, Form, GateCode, SlotFunction};
use picache_testkit::block::Memory;
use picache_testkit::gates::{Gated, Inlined};

use super::access::{self, Object, Stamp};

/// An accessor with a slot of `len` bytes, whose fallback marks the object and calls the site.
pub fn slotted(site: &Site, form: Form, len: usize, memory: Memory) -> Result<Inlined, Error> {
    let mark = (0, offset_of!(Object, fell_back) as u32);
    Inlined::of(site, &SlotFunction { form, len, remainder: None, mark }, memory)
}

/// An accessor that takes `stamp` for granted until the watch fires, and then goes to `baseline`.
pub fn optimised(
    engine: &Engine,
    watch: &Watch,
    stamp: Stamp,
    baseline: CodePtr,
    memory: Memory,
) -> Result<Gated, Error> {
    let when_open = |asm: &mut Assembler| {
        asm.set_argument(1, stamp.0);
        asm.jump_far(access::optimised as *const () as u64);
    };
    // The baseline may be out of a gate's range, so the gate leads to a longer jump.
    let when_closed = |asm: &mut Assembler| asm.jump_far(baseline.addr() as u64);
    Gated::install(engine, watch, GateCode::new(0, when_open, when_closed), memory)
}
