//! Where the race's machine code lives: in the engine's memory, or in a mapping of the VM's own.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../../tests/support/foreign.rs"]
mod foreign;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use foreign::ForeignCode;
use picache::{Attachment, Code, CodeWriter, Engine, Site};

use super::isa::{Assembler, LINE};

/// The alignment that a compiler gives to functions.
pub const PACKING: usize = 16;

/// Well within the reach of aarch64's branches.
const CODE_BYTES: usize = 64 << 20;
/// Only the pages that are written take memory.
const DATA_BYTES: usize = 448 << 20;

/// Code and then constant data, each handed out in rising order.
pub struct VmMemory {
    engine: Engine,
    mapping: ForeignCode,
    writer: CodeWriter,
    free_code: Mutex<Range<usize>>,
    free_data: Mutex<Range<usize>>,
}

impl VmMemory {
    pub fn new(engine: &Engine) -> Arc<VmMemory> {
        let mapping = ForeignCode::new(CODE_BYTES + DATA_BYTES);
        Arc::new(VmMemory {
            engine: engine.clone(),
            writer: mapping.writer(),
            mapping,
            free_code: Mutex::new(0..CODE_BYTES),
            free_data: Mutex::new(CODE_BYTES..CODE_BYTES + DATA_BYTES),
        })
    }

    pub fn code(self: &Arc<Self>, len: usize) -> Block {
        self.take(&self.free_code, len)
    }

    pub fn data(self: &Arc<Self>, len: usize) -> Block {
        self.take(&self.free_data, len)
    }

    fn take(self: &Arc<Self>, free: &Mutex<Range<usize>>, len: usize) -> Block {
        let mut free = free.lock().expect("no earlier panic");
        let range = free.start..free.start + len;
        assert!(range.end <= free.end, "the VM's memory is full");
        free.start = range.end.next_multiple_of(LINE);
        Block::Vm(Arc::clone(self), range)
    }
}

pub enum Block {
    Engine(Code),
    Vm(Arc<VmMemory>, Range<usize>),
}

impl Block {
    pub fn in_engine(engine: &Engine, len: usize) -> Block {
        Block::Engine(engine.allocate(len).expect("code memory"))
    }

    pub fn start(&self) -> u64 {
        match self {
            Block::Engine(code) => code.start().addr() as u64,
            Block::Vm(memory, range) => memory.mapping.address(range.start) as u64,
        }
    }

    pub fn assembler(&self) -> Assembler {
        Assembler::at(self.start())
    }

    pub fn holding(mut self, bytes: &[u8]) -> Block {
        match &mut self {
            Block::Engine(code) => code.write(0, bytes).expect("enough capacity"),
            Block::Vm(memory, range) => {
                assert!(bytes.len() <= range.len(), "too little capacity");
                memory.mapping.write(&memory.engine, range.start, bytes);
            }
        }
        self
    }

    /// # Safety
    /// The branch at `offset` is not running, and the attachment is dropped before the block is.
    pub unsafe fn attach(&self, site: &Site, offset: usize) -> Attachment {
        let attachment = match self {
            Block::Engine(code) => site.attach(code, offset),
            // SAFETY: the block keeps the mapping, which nothing else writes here and no fork uses.
            Block::Vm(memory, range) => unsafe {
                site.attach_foreign(memory.mapping.address(range.start + offset), &memory.writer)
            },
        };
        attachment.expect("an attachment")
    }

    pub fn publish(&self) {
        let published = match self {
            Block::Engine(code) => code.publish().map(drop),
            // SAFETY: the range is in the mapping, which the block keeps.
            Block::Vm(memory, range) => unsafe {
                memory.engine.publish(memory.mapping.address(range.start), range.len())
            },
        };
        published.expect("a barrier");
    }
}
