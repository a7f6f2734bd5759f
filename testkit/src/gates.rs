//! Functions with an inline slot or a watchpoint in them, attached and ready to run.

use picache::{Attachment, CodePtr, Engine, Error, InlineSlot, Site, Watch, Watchpoint};

use crate::asm::{Call, GateCode, SlotCode};
use crate::block::{Arena, Block, Memory};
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
        Inlined::attach(site, other, layout, block).unwrap()
    }

    /// Installs any `layout`, and attaches both its slot and its call to `site`.
    pub fn install(site: &Site, layout: SlotCode, memory: Memory) -> Result<Inlined, Error> {
        let block = Block::install(site.family().engine(), memory, &layout.bytes)?;
        Inlined::attach(site, site, layout, block)
    }

    fn attach(site: &Site, other: &Site, layout: SlotCode, block: Block) -> Result<Inlined, Error> {
        // SAFETY: the block holds `layout` and has yet to run, and the slot is dropped before it.
        let slot = unsafe { block.attach_slot(site, layout.slot.clone(), layout.fallback) }?;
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
