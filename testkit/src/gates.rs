//! Functions with an inline slot or a watchpoint in them, attached and ready to run.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use picache::{
    Attachment, CodePtr, Engine, Error, InlineSlot, Site, SlotOptions, Watch, Watchpoint,
};

use crate::asm::{Call, Form, GateCode, JUMP, SlotCode, SlotFunction};
use crate::block::{Arena, Block, Memory};
use crate::foreign::ForeignCode;
use crate::port::Method;

const PAGE_BYTES: usize = 4096;

/// Where a slot's function is, and where its call is.
pub type Setting = (Memory, Call);

pub const SETTINGS: [Setting; 4] = [
    (Memory::Ours, Call::OutOfLine),
    (Memory::Ours, Call::Next),
    (Memory::Foreign, Call::OutOfLine),
    (Memory::Foreign, Call::Next),
];

/// A [`SlotCode`] that is ready to run. Fields drop in order, so the memory goes last.
pub struct Inlined {
    /// The slot, until a test drops it.
    pub slot: Option<InlineSlot>,
    _call: Attachment,
    pub start: CodePtr,
    pub layout: SlotCode,
    /// The memory, until a test drops it. Only a block of the engine's may go before the slot.
    pub code: Option<Block>,
}

impl Inlined {
    pub fn new(site: &Site, len: usize, setting: Setting) -> Inlined {
        Inlined::with_fallback(site, site, len, setting)
    }

    /// The call goes through `other`, so that its answer shows that the slot was not used.
    pub fn with_fallback(site: &Site, other: &Site, len: usize, setting: Setting) -> Inlined {
        let (memory, call) = setting;
        let engine = site.family().engine();
        let layout = SlotCode::new(len, call);
        let block = match memory {
            Memory::Ours => Block::install(engine, memory, &layout.bytes).unwrap(),
            Memory::Foreign => {
                // The function starts just before the end of a page, so that its slot spans two.
                let arena = Arena::new(2 * PAGE_BYTES).split_off(PAGE_BYTES - 16);
                arena.allocate(engine, layout.bytes.len()).holding(&layout.bytes)
            }
        };
        Inlined::attach(site, other, layout, block, &SlotOptions::new()).unwrap()
    }

    /// Installs any `layout`, and attaches both its slot and its call to `site`.
    pub fn install(site: &Site, layout: SlotCode, memory: Memory) -> Result<Inlined, Error> {
        let block = Block::install(site.family().engine(), memory, &layout.bytes)?;
        Inlined::attach(site, site, layout, block, &SlotOptions::new())
    }

    /// As [`install`](Self::install), for a slot in the engine's memory that may call.
    pub fn calling(site: &Site, layout: SlotCode) -> Result<Inlined, Error> {
        let block = Block::install(site.family().engine(), Memory::Ours, &layout.bytes)?;
        Inlined::attach(site, site, layout, block, &Form::Calling.options())
    }

    /// As [`install`](Self::install), for a slot of any form.
    pub fn of(site: &Site, function: &SlotFunction, memory: Memory) -> Result<Inlined, Error> {
        let layout = function.assemble();
        let block = Block::install(site.family().engine(), memory, &layout.bytes)?;
        Inlined::attach(site, site, layout, block, &function.form.options())
    }

    /// A [`SlotFunction::new`] whose slot is just long enough for the site as it is now. It panics
    /// unless that arms the slot.
    pub fn fitted(site: &Site, form: Form, memory: Memory) -> Inlined {
        let mut options = form.options();
        // A thread's foreign mappings are all near each other.
        let nearby = (memory == Memory::Foreign).then(|| ForeignCode::new(PAGE_BYTES));
        if let Some(nearby) = &nearby {
            options = options.near(nearby.address(0));
        }
        let len = site.slot_len(&options).unwrap().expect("a site that a slot can serve");
        let inlined = Inlined::of(site, &SlotFunction::new(form, len), memory).unwrap();
        assert!(inlined.is_armed(), "{}", site.dump());
        inlined
    }

    fn attach(
        site: &Site,
        other: &Site,
        layout: SlotCode,
        block: Block,
        options: &SlotOptions,
    ) -> Result<Inlined, Error> {
        // SAFETY: the block holds `layout` and has yet to run, and the slot is dropped before it.
        let slot =
            unsafe { block.attach_slot_with(site, layout.slot.clone(), layout.fallback, options) }?;
        // SAFETY: the same is true of the call.
        let call = unsafe { block.attach(other, layout.branch) }?;
        let start = block.publish()?;
        Ok(Inlined { slot: Some(slot), _call: call, start, layout, code: Some(block) })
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

    /// Calls a function from [`SlotFunction::new`]. Returns its result, and whether the slot served it.
    ///
    /// # Safety
    /// As for [`call`](Self::call). The family and its actions ignore argument 1.
    pub unsafe fn call_and_tell(&self, receiver: u64) -> (u64, bool) {
        let mut mark = 0_u64;
        // SAFETY: the fallback stores only to the mark, and the caller promises the rest.
        let result = unsafe { self.call(receiver, &raw mut mark as u64) };
        (result, mark == 0)
    }

    /// The slot's bytes after its gate.
    pub fn body(&self) -> Vec<u8> {
        assert!(self.code.is_some(), "the memory has been dropped");
        // SAFETY: the slot is in that memory.
        unsafe { slot_body(self.start, &self.layout.slot) }
    }
}

/// The bytes after the gate, in the slot at the offsets `slot` in `function`. Closing and opening the
/// slot leave them alone, so they change only when it is rewritten.
///
/// # Safety
/// The function is mapped.
pub unsafe fn slot_body(function: CodePtr, slot: &Range<usize>) -> Vec<u8> {
    // SAFETY: the byte is mapped. Another thread may be writing it, so the load is atomic.
    let read = |offset| unsafe { &*function.as_ptr().add(offset).cast::<AtomicU8>() };
    (slot.start + JUMP.len()..slot.end).map(|offset| read(offset).load(Ordering::Relaxed)).collect()
}

/// A [`GateCode`] that is ready to run. Fields drop in order, so the memory goes last.
pub struct Gated {
    /// The watchpoint, until a test drops it.
    pub watchpoint: Option<Watchpoint>,
    pub start: CodePtr,
    pub layout: GateCode,
    /// The memory, until a test drops it. Only a block of the engine's may go before the watchpoint.
    pub code: Option<Block>,
}

impl Gated {
    /// A [probe](GateCode::probe), which tells whether its gate [is open](Self::is_open).
    pub fn new(engine: &Engine, watch: &Watch, memory: Memory) -> Gated {
        Gated::install(engine, watch, GateCode::probe(0), memory).unwrap()
    }

    /// Installs any `layout`, and attaches its gate to `watch`.
    pub fn install(
        engine: &Engine,
        watch: &Watch,
        layout: GateCode,
        memory: Memory,
    ) -> Result<Gated, Error> {
        let block = Block::install(engine, memory, &layout.bytes)?;
        // SAFETY: the block holds `layout` and has yet to run, and the watchpoint is dropped before it.
        let watchpoint = unsafe { block.attach_gate(watch, layout.gate, layout.target) }?;
        let start = block.publish()?;
        Ok(Gated { watchpoint: Some(watchpoint), start, layout, code: Some(block) })
    }

    /// Runs the function, which must be from [`new`](Self::new).
    pub fn is_open(&self) -> bool {
        // SAFETY: a probe takes no argument, and returns a number.
        unsafe { self.start.cast::<extern "C" fn() -> u32>()() == 1 }
    }
}
