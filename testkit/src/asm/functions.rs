//! The small functions that tests call, as bytes with the offsets at which to attach them.

use std::ops::Range;

use picache::{Code, Engine, Error, Family, Sequence};

use super::{Assembler, NOP};

/// Puts `bytes` in a published block of their own.
pub fn install(engine: &Engine, bytes: &[u8]) -> Result<Code, Error> {
    let mut code = engine.allocate(bytes.len())?;
    code.write(0, bytes)?;
    code.publish()?;
    Ok(code)
}

/// A function that returns `value`.
pub fn returning(value: u32) -> Vec<u8> {
    let mut asm = Assembler::function();
    asm.set_result(value);
    asm.ret();
    asm.finish()
}

/// A function that passes its register arguments to one branch and returns the result.
pub struct Forwarder {
    pub bytes: Vec<u8>,
    /// The offset of the branch, which is yet to be attached.
    pub branch: usize,
}

impl Forwarder {
    /// A forwarder with the call that picache asks for.
    pub fn aligned() -> Forwarder {
        let mut asm = Assembler::function();
        asm.enter();
        let branch = asm.patchable_call();
        asm.leave();
        Forwarder { bytes: asm.finish(), branch }
    }

    /// A forwarder with a bare call, as a compiler would emit it, after this many no-ops.
    pub fn padded(nops: usize) -> Forwarder {
        let mut asm = Assembler::function();
        asm.enter();
        asm.nops(nops);
        let branch = asm.bare_call();
        asm.leave();
        Forwarder { bytes: asm.finish(), branch }
    }

    /// A forwarder with a call whose word, on x86-64, straddles two aligned words.
    pub fn unaligned() -> Forwarder {
        Forwarder::padded(if cfg!(windows) { 5 } else { 0 })
    }

    /// A forwarder with a bare jump, which is aligned as a patchable call would be. A tail call passes
    /// stack arguments on too, and needs no unwind information.
    pub fn tail() -> Forwarder {
        let mut asm = Assembler::function();
        let padding = Sequence::call(asm.offset()).branch_offset();
        asm.nops(padding / NOP.len());
        let branch = asm.bare_jump();
        Forwarder { bytes: asm.finish(), branch }
    }

    /// A forwarder with a tail call that is patched in place.
    pub fn tail_for(family: &Family) -> Forwarder {
        let mut asm = Assembler::function();
        let branch = asm.patchable_tail_call(family);
        Forwarder { bytes: asm.finish(), branch }
    }
}

/// Where a slot's call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Next,
    OutOfLine,
}

/// A function that passes its register arguments to a slot, or else to a call, and returns the result.
pub struct SlotCode {
    pub bytes: Vec<u8>,
    pub slot: Range<usize>,
    /// The offset that the slot goes to when it is closed or its guard fails.
    pub fallback: usize,
    /// The offset of the call.
    pub branch: usize,
}

impl SlotCode {
    /// A function with a slot of at least `len` bytes.
    pub fn new(len: usize, place: Call) -> SlotCode {
        let mut code = SlotCode::with_fallback(len, place, |_| {});
        if place == Call::Next {
            // The slot takes in the call's padding, so that it ends at the call.
            code.slot.end = code.branch;
            code.fallback = code.branch;
        }
        code
    }

    /// A function whose fallback [stores through an argument](Assembler::mark_through) before it
    /// calls. The result alone cannot show whether the slot or the call ran.
    pub fn marking(len: usize, argument: usize, offset: u32) -> SlotCode {
        SlotCode::with_fallback(len, Call::OutOfLine, |asm| asm.mark_through(argument, offset))
    }

    fn with_fallback(
        len: usize,
        place: Call,
        before_call: impl FnOnce(&mut Assembler),
    ) -> SlotCode {
        let mut asm = Assembler::function();
        asm.enter();
        let gate = asm.slot(len);
        if place == Call::OutOfLine {
            asm.leave();
        }
        let fallback = asm.offset();
        before_call(&mut asm);
        let branch = asm.patchable_call();
        asm.leave();
        SlotCode { bytes: asm.finish(), slot: gate..gate + len, fallback, branch }
    }
}

/// A function that starts with a watchpoint's gate.
pub struct GateCode {
    pub bytes: Vec<u8>,
    /// The offset of the gate.
    pub gate: usize,
    /// The offset that the gate leads to once it is closed.
    pub target: usize,
}

impl GateCode {
    /// A function with this many no-ops, the gate, and the code for each of the gate's two states.
    pub fn new(
        nops: usize,
        when_open: impl FnOnce(&mut Assembler),
        when_closed: impl FnOnce(&mut Assembler),
    ) -> GateCode {
        let mut asm = Assembler::function();
        asm.nops(nops);
        let gate = asm.gate();
        when_open(&mut asm);
        let target = asm.offset();
        when_closed(&mut asm);
        GateCode { bytes: asm.finish(), gate, target }
    }

    /// A function that returns 1 while its gate is open, and 0 once it is closed.
    pub fn probe(nops: usize) -> GateCode {
        let returns = |value| {
            move |asm: &mut Assembler| {
                asm.set_result(value);
                asm.ret();
            }
        };
        GateCode::new(nops, returns(1), returns(0))
    }
}
