//! A block of code with one interface, whether it is in the engine's memory or in the VM's own.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use picache::{
    Attachment, Code, CodePtr, CodeWriter, Engine, Error, InlineSlot, Site, SlotOptions, Watch,
    Watchpoint,
};

use crate::asm::{self, Assembler};
use crate::foreign::ForeignCode;

/// The alignment of the blocks in an arena: a cache line, which is no less than a [`Code`] has.
const ALIGNMENT: usize = 64;

/// Who maps a block's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The engine.
    Ours,
    /// The VM.
    Foreign,
}

pub const MEMORIES: [Memory; 2] = [Memory::Ours, Memory::Foreign];

/// Foreign memory, and the writer that all its attachments share.
struct Mapping {
    code: ForeignCode,
    writer: CodeWriter,
}

/// Foreign memory that is handed out in rising order and never reused. It stays mapped until the
/// arena and all its blocks have been dropped.
pub struct Arena {
    mapping: Arc<Mapping>,
    free: Mutex<Range<usize>>,
}

impl Arena {
    pub fn new(len: usize) -> Arena {
        let code = ForeignCode::new(len);
        let writer = code.writer();
        Arena { mapping: Arc::new(Mapping { code, writer }), free: Mutex::new(0..len) }
    }

    /// Gives the memory from `offset` on to a new arena.
    pub fn split_off(&mut self, offset: usize) -> Arena {
        let free = self.free.get_mut().expect("no earlier panic");
        assert!(free.contains(&offset), "the memory is not free");
        let rest = offset..free.end;
        free.end = offset;
        Arena { mapping: Arc::clone(&self.mapping), free: Mutex::new(rest) }
    }

    /// A block of `len` bytes, which `engine` will publish.
    pub fn allocate(&self, engine: &Engine, len: usize) -> Block {
        let mut free = self.free.lock().expect("no earlier panic");
        let range = free.start..free.start + len;
        assert!(range.end <= free.end, "the arena is full");
        free.start = range.end.next_multiple_of(ALIGNMENT);
        let mapping = Arc::clone(&self.mapping);
        Block::Foreign(ForeignBlock { engine: engine.clone(), mapping, range })
    }

    pub fn writer(&self) -> &CodeWriter {
        &self.mapping.writer
    }
}

/// A part of an [`Arena`].
pub struct ForeignBlock {
    engine: Engine,
    mapping: Arc<Mapping>,
    range: Range<usize>,
}

pub enum Block {
    Ours(Code),
    Foreign(ForeignBlock),
}

impl Block {
    /// An empty block in the engine's memory. It panics if there is no room.
    pub fn in_engine(engine: &Engine, len: usize) -> Block {
        Block::Ours(engine.allocate(len).expect("code memory"))
    }

    /// Puts `bytes` in a published block. A foreign one has a mapping to itself.
    pub fn install(engine: &Engine, memory: Memory, bytes: &[u8]) -> Result<Block, Error> {
        match memory {
            Memory::Ours => Ok(Block::Ours(asm::install(engine, bytes)?)),
            Memory::Foreign => {
                engine.patching()?;
                Ok(Arena::new(bytes.len()).allocate(engine, bytes.len()).holding(bytes))
            }
        }
    }

    pub fn address(&self, offset: usize) -> *const u8 {
        match self {
            Block::Ours(code) => code.start().as_ptr().wrapping_add(offset),
            Block::Foreign(block) => block.mapping.code.address(block.range.start + offset),
        }
    }

    /// The address of the first byte, as the assembler takes addresses.
    pub fn start(&self) -> u64 {
        self.address(0) as u64
    }

    /// An assembler for the code that this block will hold.
    pub fn assembler(&self) -> Assembler {
        Assembler::at(self.start())
    }

    /// Writes `bytes` at the start of the block.
    pub fn holding(mut self, bytes: &[u8]) -> Block {
        match &mut self {
            Block::Ours(code) => code.write(0, bytes).expect("enough capacity"),
            Block::Foreign(block) => {
                assert!(bytes.len() <= block.range.len(), "too little capacity");
                block.mapping.code.write(&block.engine, block.range.start, bytes);
            }
        }
        self
    }

    /// Makes the block safe to run on any thread, and returns its start.
    pub fn publish(&self) -> Result<CodePtr, Error> {
        match self {
            Block::Ours(code) => code.publish(),
            Block::Foreign(block) => {
                // SAFETY: the range is in the mapping, which the block keeps.
                unsafe { block.engine.publish(self.address(0), block.range.len()) }?;
                Ok(self.address(0).into())
            }
        }
    }

    /// Attaches the call or jump at `offset` to `site`.
    ///
    /// # Safety
    /// The offset is in the block, and no thread is running the block. The attachment is dropped
    /// before the block is. If the block is foreign, no child process uses it.
    pub unsafe fn attach(&self, site: &Site, offset: usize) -> Result<Attachment, Error> {
        match self {
            Block::Ours(code) => site.attach(code, offset),
            // SAFETY: the block keeps the mapping, and the caller promises the rest.
            Block::Foreign(block) => unsafe {
                site.attach_foreign(self.address(offset), &block.mapping.writer)
            },
        }
    }

    /// Attaches the inline slot at the offsets `slot` to `site`.
    ///
    /// # Safety
    /// As for [`attach`](Self::attach).
    pub unsafe fn attach_slot(
        &self,
        site: &Site,
        slot: Range<usize>,
        fallback: usize,
    ) -> Result<InlineSlot, Error> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.attach_slot_with(site, slot, fallback, &SlotOptions::new()) }
    }

    /// As [`attach_slot`](Self::attach_slot), for a slot that may call or has its own registers.
    ///
    /// # Safety
    /// As for [`attach`](Self::attach).
    pub unsafe fn attach_slot_with(
        &self,
        site: &Site,
        slot: Range<usize>,
        fallback: usize,
        options: &SlotOptions,
    ) -> Result<InlineSlot, Error> {
        match self {
            Block::Ours(code) => site.attach_slot_with(code, slot, fallback, options),
            Block::Foreign(block) => {
                let gate = self.address(slot.start);
                let fallback = self.address(fallback);
                let writer = &block.mapping.writer;
                // SAFETY: the block keeps the mapping, and the caller promises the rest.
                unsafe {
                    site.attach_slot_foreign_with(gate, slot.len(), fallback, writer, options)
                }
            }
        }
    }

    /// Attaches the gate at the offset `gate` to `watch`. Once closed it leads to the offset `target`.
    ///
    /// # Safety
    /// As for [`attach`](Self::attach).
    pub unsafe fn attach_gate(
        &self,
        watch: &Watch,
        gate: usize,
        target: usize,
    ) -> Result<Watchpoint, Error> {
        match self {
            Block::Ours(code) => watch.attach(code, gate, target),
            // SAFETY: the block keeps the mapping, and the caller promises the rest.
            Block::Foreign(block) => unsafe {
                watch.attach_foreign(
                    self.address(gate),
                    self.address(target),
                    &block.mapping.writer,
                )
            },
        }
    }
}
