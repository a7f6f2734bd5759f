//! Functions with an inline slot or a watchpoint in them.

use std::ops::Range;

use picache::{Attachment, Code, CodePtr, InlineSlot, Sequence, Site, Watch, Watchpoint};

use super::asm::{self, ENTER, LEAVE, RETURN};
use super::foreign::ForeignCode;
use super::port::Method;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Ours,
    Foreign,
}

pub const MEMORIES: [Memory; 2] = [Memory::Ours, Memory::Foreign];

/// Where a slot's call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Next,
    OutOfLine,
}

pub type Setting = (Memory, Call);

pub const SETTINGS: [Setting; 4] = [
    (Memory::Ours, Call::OutOfLine),
    (Memory::Ours, Call::Next),
    (Memory::Foreign, Call::OutOfLine),
    (Memory::Foreign, Call::Next),
];

/// A function that passes its register arguments to a slot, or else to a call, and returns the result.
pub struct SlotCode {
    pub bytes: Vec<u8>,
    pub slot: Range<usize>,
    pub fallback: usize,
    pub branch: usize,
}

impl SlotCode {
    pub fn new(len: usize, place: Call) -> SlotCode {
        let head = [Code::landing_pad(), ENTER].concat();
        let sequence = Sequence::slot(head.len(), len).unwrap();
        let slot = head.len() + sequence.branch_offset()..head.len() + sequence.bytes().len();
        let exit = if place == Call::Next { Vec::new() } else { [LEAVE, RETURN].concat() };
        let hot = [&head, sequence.bytes(), &exit].concat();
        let call = Sequence::call(hot.len());
        let bytes = [&hot, call.bytes(), LEAVE, RETURN].concat();
        let branch = hot.len() + call.branch_offset();
        match place {
            Call::Next => SlotCode { bytes, slot: slot.start..branch, fallback: branch, branch },
            Call::OutOfLine => SlotCode { bytes, slot, fallback: hot.len(), branch },
        }
    }
}

/// A [`SlotCode`] that is ready to run. Fields drop in order, so the memory goes last.
pub struct Inlined {
    pub slot: Option<InlineSlot>,
    _call: Attachment,
    pub start: CodePtr,
    pub layout: SlotCode,
    pub code: Option<Code>,
    _foreign: Option<ForeignCode>,
}

impl Inlined {
    pub fn new(site: &Site, len: usize, setting: Setting) -> Inlined {
        Inlined::with_fallback(site, site, len, setting)
    }

    /// The call goes through `other`, so that its answer shows that the slot was not used.
    pub fn with_fallback(
        site: &Site,
        other: &Site,
        len: usize,
        (memory, call): Setting,
    ) -> Inlined {
        let (engine, layout) = (site.family().engine(), SlotCode::new(len, call));
        let SlotCode { ref bytes, ref slot, fallback, branch } = layout;
        if memory == Memory::Ours {
            let code = asm::install(engine, bytes).unwrap();
            let slot = site.attach_slot(&code, slot.clone(), fallback).unwrap();
            let (_call, start) = (other.attach(&code, branch).unwrap(), code.publish().unwrap());
            return Inlined {
                slot: Some(slot),
                _call,
                start,
                layout,
                code: Some(code),
                _foreign: None,
            };
        }
        // So that the slot spans two pages.
        let (foreign, base) = (ForeignCode::new(8192), 4096 - 16);
        foreign.write(engine, base, bytes);
        let (at, writer) = (|offset| foreign.address(base + offset), foreign.writer());
        // SAFETY: both are dropped before the memory, which has yet to run.
        let (slot, _call) = unsafe {
            let slot = site.attach_slot_foreign(at(slot.start), slot.len(), at(fallback), &writer);
            let call = other.attach_foreign(at(branch), &writer);
            engine.publish(at(0), bytes.len()).unwrap();
            (slot.unwrap(), call.unwrap())
        };
        Inlined {
            slot: Some(slot),
            _call,
            start: at(0).into(),
            layout,
            code: None,
            _foreign: Some(foreign),
        }
    }

    pub fn is_armed(&self) -> bool {
        self.slot.as_ref().is_some_and(InlineSlot::is_armed)
    }

    /// # Safety
    /// The arguments suit the family, and its actions suit a [`Method`].
    pub unsafe fn call(&self, receiver: u64, argument: u64) -> u64 {
        // SAFETY: the caller's promise is the same.
        unsafe { self.start.cast::<Method>()(receiver, argument) }
    }
}

/// A function that returns 1 while its gate is open, and 0 once it is closed.
pub struct Gated {
    pub watchpoint: Option<Watchpoint>,
    pub start: CodePtr,
    pub code: Option<Code>,
    _foreign: Option<ForeignCode>,
}

impl Gated {
    /// The bytes, and the offsets of the gate and of its target.
    pub fn layout() -> (Vec<u8>, usize, usize) {
        let (pad, gate) = (Code::landing_pad(), Sequence::gate(Code::landing_pad().len()));
        let open = [pad, gate.bytes(), &asm::set_result(1), RETURN].concat();
        (
            [&open[..], &asm::set_result(0), RETURN].concat(),
            pad.len() + gate.branch_offset(),
            open.len(),
        )
    }

    pub fn new(engine: &picache::Engine, watch: &Watch, memory: Memory) -> Gated {
        let (bytes, gate, target) = Gated::layout();
        if memory == Memory::Ours {
            let code = asm::install(engine, &bytes).unwrap();
            let watchpoint = watch.attach(&code, gate, code.start().as_ptr().wrapping_add(target));
            let start = code.publish().unwrap();
            return Gated {
                watchpoint: Some(watchpoint.unwrap()),
                start,
                code: Some(code),
                _foreign: None,
            };
        }
        let foreign = ForeignCode::new(bytes.len());
        foreign.write(engine, 0, &bytes);
        // SAFETY: it is dropped before the memory, which has yet to run.
        let watchpoint = unsafe {
            let watchpoint = watch.attach_foreign(
                foreign.address(gate),
                foreign.address(target),
                &foreign.writer(),
            );
            engine.publish(foreign.address(0), bytes.len()).unwrap();
            Some(watchpoint.unwrap())
        };
        Gated { watchpoint, start: foreign.address(0).into(), code: None, _foreign: Some(foreign) }
    }

    pub fn is_open(&self) -> bool {
        // SAFETY: it takes no argument, and returns a number.
        unsafe { self.start.cast::<extern "C" fn() -> u32>()() == 1 }
    }
}
