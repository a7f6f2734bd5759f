//! What machine code does about what sites know. It is told a site's case set, and nothing of how
//! that came about.
//!
//! Each shard has its own [`PatchPoints`]. [`Stubs`] and [`Origins`] are divided into stripes that belong
//! to the whole engine, and so does the one [`CodeHeap`], which most misses do not need.

mod gates;
mod generator;
mod handler_code;
mod inline_slots;
mod miss_entries;
mod origins;
mod patch_points;
mod shaped_stub;
mod slot_map;
mod stubs;
mod watch_state;

use std::ops::DerefMut;
use std::sync::Arc;

pub use gates::{Gate, GateOwner, Gates};
pub use generator::{Generator, StubPlace, Wanted};
pub use inline_slots::{InlineSlots, SlotView};
use miss_entries::MissEntries;
pub use origins::{ORIGIN_STRIPES, Origins, PatchPointRef};
pub use patch_points::{Destination, PatchPointKind, PatchPointView, PatchPoints, Step, Target};
pub use shaped_stub::ShapedStub;
pub use slot_map::{SlotMap, SlotRecord, check_slot_len};
pub use stubs::{Content, Relocated, STUB_STRIPES, StubRef, StubView, Stubs};
pub use watch_state::WatchState;

use crate::address::ExecAddr;
use crate::arch::host::abi;
use crate::arch::host::site::{self, REACH};
use crate::debug::Names;
use crate::error::Error;
use crate::id::FamilyId;
use crate::memory::{Arenas, Block, CodeMemory, Generated};
use crate::os::{Host, Os};
use crate::stubs::plan::{Layout, Routine};
use crate::sync::{Garbage, Retired, Tick};

/// What all of a family's machine code is made from.
pub struct FamilyCode {
    id: FamilyId,
    layout: Arc<Layout>,
    /// What its miss entries hand to the trampoline.
    context: u64,
    arenas: Arc<Arenas>,
    /// Each stub must be named.
    is_profiled: bool,
}

impl FamilyCode {
    pub fn new(
        id: FamilyId,
        layout: Layout,
        context: u64,
        arenas: Arc<Arenas>,
        is_profiled: bool,
    ) -> FamilyCode {
        FamilyCode { id, layout: layout.into(), context, arenas, is_profiled }
    }

    pub fn id(&self) -> FamilyId {
        self.id
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Stubs reach only registers, so a family that names an argument on the stack has lookups only.
    pub fn check_arguments(&self) -> Result<(), Error> {
        let Layout { key, second_key, field_base, registers, .. } = self.layout();
        let mut paths = second_key.iter().chain([key]).map(|it| &it.path).chain([field_base]);
        if paths.any(|path| Host::ABI.is_on_stack(registers.arguments[path.argument])) {
            let why = "its argument is not passed in a register here, so only lookups can use it";
            return Err(Error::InvalidKey { why });
        }
        if Host::ABI.is_on_stack(registers.data) {
            let why = "the data word's argument is not passed in a register here, \
                       so only lookups can use it";
            return Err(Error::InvalidConvention { why });
        }
        Ok(())
    }

    /// What a jump must follow if it is to be patched in place.
    pub fn origin_load(&self) -> Vec<u8> {
        site::origin_load(abi::origin_register(&self.layout.registers))
    }
}

/// The runtime's way to lock the linker, for work that only sometimes needs it.
pub trait LockLinker: Fn() -> Self::Locked + Copy {
    type Locked: DerefMut<Target = CodeHeap>;
}

impl<G: DerefMut<Target = CodeHeap>, F: Fn() -> G + Copy> LockLinker for F {
    type Locked = G;
}

/// Free code memory, gates, names, and the routines that last as long as their family.
pub struct CodeHeap {
    memory: CodeMemory,
    miss_entries: MissEntries,
    gates: Gates,
    names: Names,
    dropped_code: Retired<Block>,
    /// Calls near which no arena could be mapped since the last reclaim, so that slow calls do not
    /// ask the operating system again and again.
    no_room_near: Vec<ExecAddr>,
    garbage: Arc<Garbage>,
}

impl CodeHeap {
    pub fn new(memory: CodeMemory, garbage: Arc<Garbage>) -> CodeHeap {
        let (miss_entries, gates, names, dropped_code, no_room_near) = Default::default();
        CodeHeap { memory, miss_entries, gates, names, dropped_code, no_room_near, garbage }
    }

    pub fn memory(&mut self) -> &mut CodeMemory {
        &mut self.memory
    }

    pub fn gates(&mut self) -> &mut Gates {
        &mut self.gates
    }

    pub fn names(&mut self) -> &mut Names {
        &mut self.names
    }

    /// For a link whose own arena is full.
    fn generate_anywhere(
        &mut self,
        family: &FamilyCode,
        codegen: &mut Generator,
        &Wanted { plan, tables, place: StubPlace { origin, from, .. } }: &Wanted<'_>,
    ) -> Option<Generated> {
        let generate = |memory: &mut CodeMemory, arena| {
            if memory.is_full(arena) {
                return None;
            }
            let miss = self.miss_entries.get_or_make(memory, family, codegen, arena, origin)?.get();
            memory.generate(
                arena,
                &mut codegen.lowering,
                &Routine::Stub { plan: *plan, tables, origin, miss },
            )
        };
        if self.no_room_near.iter().any(|near| near.distance(from) < REACH / 2) {
            return self.memory.in_existing_arenas(Some(from), generate);
        }
        let code = self.memory.in_reach(Some(from), generate).ok();
        self.no_room_near.extend(code.is_none().then_some(from));
        code
    }

    /// Frees a block of the VM's at the next reclaim. No call in it is still attached.
    pub fn retire_code(&mut self, block: Block) {
        self.dropped_code.push(block, 0, &self.garbage);
    }

    /// # Safety
    /// The family was retired before an epoch that has been reclaimed (rule `retiring-families`).
    pub unsafe fn free_family(&mut self, family: FamilyId) {
        // SAFETY: no call is in its code, and the stubs that led there have been freed.
        unsafe { self.miss_entries.forget(family).free(&mut self.memory) };
    }

    /// # Safety
    /// The barrier and the grace period of `epoch` are over.
    pub unsafe fn reclaim(&mut self, epoch: Tick) {
        self.miss_entries.reclaim(epoch, &self.garbage);
        for block in self.dropped_code.reclaim(epoch, &self.garbage) {
            // SAFETY: it was dropped before the epoch.
            unsafe { self.memory.free_vm_code(block) };
        }
        self.memory.trim();
        self.no_room_near.clear();
    }
}
