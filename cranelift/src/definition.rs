//! One definition of a function, in code memory, and what a VM may ask about an address in it.

use std::fmt;

use cranelift_codegen::ir::{SourceLoc, TrapCode, UserStackMap};
use cranelift_codegen::{
    CompiledCode, Final, FinalizedMachCallSite, FinalizedMachExceptionHandler, MachSrcLoc, MachTrap,
};
use cranelift_module::FuncId;
use picache::{Attachment, Code};

/// The code of a function, from one `define_function`. A function that has been redefined has several,
/// until the old ones are [reclaimed](crate::JITModule::reclaim).
///
/// Each offset that Cranelift gives, here or in the `Context`, counts from [`start`](Self::start). A
/// definition from `define_function_bytes` has no stack maps, traps, handlers or source locations.
pub struct Definition {
    pub(crate) function: FuncId,
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) tables: Tables,
    /// The module's functions that it calls or has the address of, and its own.
    pub(crate) uses: Vec<FuncId>,
    pub(crate) calls: Vec<Attachment>,
    /// Its block, but for any parts that the function's pointer keeps.
    pub(crate) code: Code,
}

impl Definition {
    /// The function that it defines, or defined.
    pub fn function(&self) -> FuncId {
        self.function
    }

    /// The address of its first instruction, from which its offsets count. To call the function, use
    /// [its pointer](crate::JITModule::get_finalized_function) instead.
    pub fn start(&self) -> *const u8 {
        self.start as *const u8
    }

    /// The length of its code and constants, in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether `pc` is in it.
    pub fn contains(&self, pc: usize) -> bool {
        self.offset_of(pc) < self.len
    }

    /// The stack map of the call that returns to `return_address`, if that has one.
    pub fn stack_map(&self, return_address: usize) -> Option<&UserStackMap> {
        self.tables.stack_map(self.offset_of(return_address))
    }

    /// Why the instruction at `pc` traps, if it may.
    pub fn trap(&self, pc: usize) -> Option<TrapCode> {
        self.tables.trap(self.offset_of(pc))
    }

    /// The handlers of the `try_call` that returns to `return_address`, if one with any does.
    pub fn try_call(&self, return_address: usize) -> Option<FinalizedMachCallSite<'_>> {
        let calls = &self.tables.try_calls;
        let offset = self.offset_of(return_address);
        let index = calls.binary_search_by_key(&offset, |call| call.end as usize).ok()?;
        let TryCall { end, frame_offset, handlers } = &calls[index];
        Some(FinalizedMachCallSite {
            ret_addr: *end,
            frame_offset: *frame_offset,
            exception_handlers: handlers,
        })
    }

    /// The source location of the instruction at `pc`, if it was given one. For a call, ask about the
    /// byte before its return address.
    pub fn source_location(&self, pc: usize) -> Option<SourceLoc> {
        let offset = self.offset_of(pc);
        let sources = &self.tables.sources;
        let source =
            sources.get(sources.partition_point(|source| source.end as usize <= offset))?;
        (source.start as usize <= offset).then_some(source.loc)
    }

    fn offset_of(&self, pc: usize) -> usize {
        pc.wrapping_sub(self.start)
    }
}

impl fmt::Debug for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Definition")
            .field("function", &self.function)
            .field("start", &self.start())
            .field("size", &self.len)
            .finish_non_exhaustive()
    }
}

/// What Cranelift has said about a function's instructions. Each table is in order of offset.
#[derive(Default)]
pub(crate) struct Tables {
    stack_maps: Box<[(u32, UserStackMap)]>,
    traps: Box<[MachTrap]>,
    try_calls: Box<[TryCall]>,
    sources: Box<[MachSrcLoc<Final>]>,
    #[cfg(feature = "wasmtime-unwinder")]
    pub for_wasmtime: Vec<u8>,
}

struct TryCall {
    /// The offset that the callee returns to.
    end: u32,
    frame_offset: Option<u32>,
    handlers: Box<[FinalizedMachExceptionHandler]>,
}

impl Tables {
    pub fn of(compiled: &CompiledCode) -> Tables {
        let buffer = &compiled.buffer;
        let try_calls = buffer.call_sites().filter(|call| !call.exception_handlers.is_empty());
        let try_calls = try_calls.map(|call| TryCall {
            end: call.ret_addr,
            frame_offset: call.frame_offset,
            handlers: call.exception_handlers.into(),
        });
        let stack_maps = buffer.user_stack_maps().iter().map(|(end, _, map)| (*end, map.clone()));
        let sources = buffer.get_srclocs_sorted().iter().filter(|source| !source.loc.is_default());
        Tables {
            stack_maps: stack_maps.collect(),
            traps: buffer.traps().into(),
            try_calls: try_calls.collect(),
            sources: sources.cloned().collect(),
            #[cfg(feature = "wasmtime-unwinder")]
            for_wasmtime: Tables::encode_for_wasmtime(compiled),
        }
    }

    /// The stack map of the call that ends at `offset`.
    pub fn stack_map(&self, offset: usize) -> Option<&UserStackMap> {
        let index = self.stack_maps.binary_search_by_key(&offset, |(end, _)| *end as usize).ok()?;
        Some(&self.stack_maps[index].1)
    }

    pub fn trap(&self, offset: usize) -> Option<TrapCode> {
        let index = self.traps.binary_search_by_key(&offset, |trap| trap.offset as usize).ok()?;
        Some(self.traps[index].code)
    }
}
