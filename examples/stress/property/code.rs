//! Accessors in machine code: with an inline slot, or optimised behind a watchpoint.

use picache::{
    Attachment, Code, CodePtr, Engine, Error, InlineSlot, Sequence, Site, Watch, Watchpoint,
};

use super::access::{self, Stamp};
use crate::method::set_second_argument;
use crate::support::asm::{self, ENTER, LEAVE, RETURN};
use crate::support::foreign::ForeignCode;

/// `mov [rcx + 8], rcx`, `mov [rdi + 8], rdi`, or `str x0, [x0, #8]`
const MARK_FALLBACK: &[u8] = if cfg!(windows) {
    &[0x48, 0x89, 0x49, 0x08]
} else if cfg!(target_arch = "x86_64") {
    &[0x48, 0x89, 0x7f, 0x08]
} else {
    &0xf900_0400_u32.to_le_bytes()
};

enum Memory {
    Block(Code),
    Foreign(ForeignCode),
}

impl Memory {
    fn new(engine: &Engine, bytes: &[u8], is_foreign: bool) -> Result<Memory, Error> {
        if !is_foreign {
            return asm::install(engine, bytes).map(Memory::Block);
        }
        let memory = ForeignCode::new(bytes.len());
        memory.write(engine, 0, bytes);
        Ok(Memory::Foreign(memory))
    }

    /// `len` is that of the bytes that it was made with.
    fn publish(&self, engine: &Engine, len: usize) -> Result<CodePtr, Error> {
        match self {
            Memory::Block(code) => code.publish(),
            Memory::Foreign(memory) => {
                // SAFETY: that much is mapped.
                unsafe { engine.publish(memory.address(0), len)? };
                Ok(memory.address(0).into())
            }
        }
    }
}

/// Fields drop in order, so what is attached goes before its memory.
pub struct Function<Attached> {
    pub start: CodePtr,
    _attached: Attached,
    _memory: Memory,
}

pub type Slotted = Function<(InlineSlot, Attachment)>;
pub type Optimised = Function<Watchpoint>;

/// A slot of `len` bytes, whose fallback marks the object and calls the site.
pub fn slotted(site: &Site, len: usize, is_foreign: bool) -> Result<Slotted, Error> {
    let mut bytes = [Code::landing_pad(), ENTER].concat();
    let slot = Sequence::slot(bytes.len(), len)?;
    let gate = bytes.len() + slot.branch_offset();
    bytes.extend([slot.bytes(), LEAVE, RETURN].concat());
    let fallback = bytes.len();
    bytes.extend(MARK_FALLBACK);
    let call = Sequence::call(bytes.len());
    let branch = bytes.len() + call.branch_offset();
    bytes.extend([call.bytes(), LEAVE, RETURN].concat());

    let engine = site.family().engine();
    let memory = Memory::new(engine, &bytes, is_foreign)?;
    let attached = match &memory {
        Memory::Block(code) => {
            (site.attach_slot(code, gate..gate + len, fallback)?, site.attach(code, branch)?)
        }
        // SAFETY: the function drops both before the memory, which has yet to run.
        Memory::Foreign(code) => unsafe {
            let (writer, fallback) = (code.writer(), code.address(fallback));
            let slot = site.attach_slot_foreign(code.address(gate), len, fallback, &writer)?;
            (slot, site.attach_foreign(code.address(branch), &writer)?)
        },
    };
    let start = memory.publish(engine, bytes.len())?;
    Ok(Function { start, _attached: attached, _memory: memory })
}

/// It takes `stamp` for granted until the watch fires, and then goes to `baseline`.
pub fn optimised(
    engine: &Engine,
    watch: &Watch,
    stamp: Stamp,
    baseline: CodePtr,
    is_foreign: bool,
) -> Result<Optimised, Error> {
    let mut bytes = Code::landing_pad().to_vec();
    let sequence = Sequence::gate(bytes.len());
    let gate = bytes.len() + sequence.branch_offset();
    let rest = asm::jump_to(access::optimised as *const () as u64);
    bytes.extend([sequence.bytes(), &set_second_argument(stamp.0), &rest].concat());
    // The baseline may be out of a gate's range.
    let exit = bytes.len();
    bytes.extend(asm::jump_to(baseline.addr() as u64));

    let memory = Memory::new(engine, &bytes, is_foreign)?;
    let watchpoint = match &memory {
        Memory::Block(code) => {
            watch.attach(code, gate, code.start().as_ptr().wrapping_add(exit))?
        }
        // SAFETY: the function drops the watchpoint before the memory, which has yet to run.
        Memory::Foreign(code) => unsafe {
            watch.attach_foreign(code.address(gate), code.address(exit), &code.writer())?
        },
    };
    let start = memory.publish(engine, bytes.len())?;
    Ok(Function { start, _attached: watchpoint, _memory: memory })
}
