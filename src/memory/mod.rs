//! Code memory: arenas within branch range of their users, under one budget.

mod free_list;
mod generate;
mod patch_check;
mod pc_map;

use std::ops::Range;
use std::sync::Arc;

use free_list::{FreeList, GRANULE, LINE};
pub use generate::Generated;
pub use pc_map::Atlas;

use crate::Error;
use crate::arch::PREFIX_BYTES;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::{REACH, TRAP_BYTE};
use crate::os::{Host, Mapping, PerfMap, Placement};

pub const MAX_ARENAS: usize = 256;
/// Any two addresses in an arena are within branch range of each other, on every ISA.
pub const MAX_CODE_BYTES: u64 = 64 << 20;
const ARENA_BYTES: u64 = 32 << 20;
/// The end of each arena, which the VM's own code leaves to stubs. With only ±128 MiB of reach, its
/// next blocks may take all the address space that another arena could have had.
pub const STUB_RESERVE: u64 = 8 << 20;
/// More than any stub needs, together with the miss entries of a new arena.
pub const STUB_ROOM: u64 = 4096;
/// Less free memory than this at the top of an arena is not worth a system call.
const TRIM_BYTES: u64 = 1 << 20;
const PREFIX: u64 = PREFIX_BYTES as u64;

pub type ArenaId = u8;

/// Memory taken from an arena.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub start: u64,
    pub len: u32,
    pub arena: ArenaId,
}

impl Block {
    pub fn range(self) -> Range<u64> {
        self.start..self.start + u64::from(self.len)
    }
}

struct Arena {
    mapping: Mapping,
    free: FreeList,
    /// The pages below this address count against the budget.
    touched: u64,
    /// A stub did not fit and nothing was freed since, so encoding another would be wasted.
    starved: bool,
    /// By cache line, since each of the VM's blocks starts one. A miss reads this, so it is dense.
    porches: Vec<Porch>,
}

impl Arena {
    fn porch_index(&self, callee: u64) -> usize {
        ((callee - self.mapping.range().start) / LINE) as usize
    }

    fn porch(&self, callee: u64) -> Porch {
        let porch = self.porches.get(self.porch_index(callee)).filter(|_| callee % LINE == PREFIX);
        porch.copied().unwrap_or(Porch::Absent)
    }

    fn set_porch(&mut self, callee: u64, porch: Porch) -> Porch {
        let index = self.porch_index(callee);
        if index >= self.porches.len() {
            self.porches.resize(index + 1, Porch::Absent);
        }
        std::mem::replace(&mut self.porches[index], porch)
    }
}

/// The bytes in front of one of the VM's blocks, where a guard can fall through into it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Porch {
    Absent,
    Empty,
    Guarded,
    /// The VM's block is gone, and the guard is the last to leave.
    Orphaned,
}

pub struct Space {
    host: Result<Host, Error>,
    arenas: Vec<Arena>,
    atlas: Arc<Atlas>,

    lowering: Lowering,
    pub perf_map: Option<PerfMap>,
    budget: usize,
    pub touched_bytes: u64,
    pub vm_bytes: u64,
    pub generated_bytes: u64,
    /// Counts the changes that another core may not have seen. A barrier covers a prefix of them.
    pub edits: u64,
}

impl Space {
    /// Maps the first arena and proves that patches work. If not, `usable` says why.
    pub fn new(host: Result<Host, Error>, budget: usize, atlas: Arc<Atlas>) -> Space {
        let mut space = Space {
            host,
            arenas: Vec::new(),
            atlas,

            lowering: Lowering::default(),
            perf_map: None,
            budget,
            touched_bytes: 0,
            vm_bytes: 0,
            generated_bytes: 0,
            edits: 0,
        };
        if let Err(error) = space.grow(None, 1, 0).and_then(|arena| space.check_patching(arena)) {
            space.disable(error);
        }
        space
    }

    pub fn usable(&self) -> Result<Host, Error> {
        self.host.clone()
    }

    pub fn disable(&mut self, why: Error) {
        self.host = Err(why);
    }

    pub fn budget(&self) -> usize {
        self.budget
    }

    pub fn exhausted(&self) -> Error {
        Error::BudgetExhausted { budget: self.budget }
    }

    pub fn arena_count(&self) -> usize {
        self.arenas.len()
    }

    /// Each mapping, with the number of bytes at its start that were ever used.
    #[allow(dead_code, reason = "only a machine that can fork asks")]
    pub fn mappings(&mut self) -> impl Iterator<Item = (&mut Mapping, u64)> {
        self.arenas.iter_mut().map(|arena| {
            let used = arena.touched - arena.mapping.range().start;
            (&mut arena.mapping, used)
        })
    }

    pub fn arena_of(&self, address: u64) -> Option<ArenaId> {
        let holds = |arena: &Arena| arena.mapping.range().contains(&address);
        self.arenas.iter().position(holds).map(|index| index as ArenaId)
    }

    /// Whether a branch at `origin` can go anywhere in `arena`. With no origin, any arena will do.
    pub fn reaches(&self, origin: Option<u64>, arena: ArenaId) -> bool {
        let range = self.arenas[usize::from(arena)].mapping.range();
        origin.is_none_or(|at| at.abs_diff(range.start).max(at.abs_diff(range.end)) <= REACH)
    }

    /// Adds an arena for `len` bytes, with `spare` after them, that did not fit any in reach.
    pub fn grow(&mut self, origin: Option<u64>, len: u64, spare: u64) -> Result<ArenaId, Error> {
        let host = self.usable()?;
        let pages = |bytes: u64| bytes.next_multiple_of(host.page_size());
        // If an arena in reach still has room, it was the budget that said no.
        let has_room = |(id, arena): (usize, &Arena)| {
            self.reaches(origin, id as ArenaId) && arena.free.room_at_top() >= len + spare + GRANULE
        };
        if self.touched_bytes + pages(len) > self.budget as u64
            || self.arenas.iter().enumerate().any(has_room)
        {
            return Err(self.exhausted());
        }
        let id = self.arenas.len();
        Error::check_range("the number of arenas", id as u64 + 1, 0..=MAX_ARENAS as u64)?;
        let placement = origin.map_or(Placement::Anywhere, Placement::Near);
        // Two sizes only, so that an arena that has emptied fits what comes next.
        let (needed, largest) = (pages(len + spare), Space::vm_footprint(MAX_CODE_BYTES) + spare);
        let wanted = if needed <= ARENA_BYTES { ARENA_BYTES } else { pages(largest) };
        let mapping = host.map(needed, wanted, placement)?;
        let range = mapping.range();
        self.atlas.add_arena(id, range.clone());
        let touched = range.start;
        self.arenas.push(Arena {
            mapping,
            free: FreeList::new(range),
            touched,
            starved: false,
            porches: Vec::new(),
        });
        Ok(id as ArenaId)
    }

    /// Takes at least `len` bytes, full of traps.
    fn take(&mut self, id: ArenaId, len: u64) -> Option<Block> {
        let page = self.host.as_ref().ok()?.page_size();
        let arena = &mut self.arenas[usize::from(id)];
        let len = len.next_multiple_of(GRANULE);
        let start = arena.free.find(len)?;
        if start + len > arena.touched {
            let fresh = (start + len - arena.touched).next_multiple_of(page);
            if self.touched_bytes + fresh > self.budget as u64 {
                return None;
            }
            arena.mapping.fill(arena.touched, fresh, TRAP_BYTE);
            arena.touched += fresh;
            self.touched_bytes += fresh;
        }
        arena.free.take(start, len);
        Some(Block { start, len: len as u32, arena: id })
    }

    /// Frees a block that no thread can be running or about to run.
    fn give_back(&mut self, block: Block) {
        self.wipe(block);
        let arena = &mut self.arenas[usize::from(block.arena)];
        arena.free.give_back(block.start, block.len.into());
        arena.starved = false;
    }

    /// Returns long free runs at the tops of arenas to the system, and to the budget.
    pub fn trim(&mut self) {
        let Ok(host) = &self.host else { return };
        for arena in &mut self.arenas {
            let top = arena.mapping.range().end - arena.free.room_at_top();
            let spare = (arena.touched - top) / host.page_size() * host.page_size();
            if spare >= TRIM_BYTES && arena.mapping.discard(arena.touched - spare, spare) {
                arena.touched -= spare;
                self.touched_bytes -= spare;
            }
        }
        // The budget may now have room for any of them.
        self.arenas.iter_mut().for_each(|arena| arena.starved = false);
    }

    fn wipe(&mut self, block: Block) {
        let mapping = self.mapping(block.arena);
        mapping.fill(block.start, block.len.into(), TRAP_BYTE);
        mapping.flush(block.start, block.len.into());
    }

    fn mapping(&mut self, arena: ArenaId) -> &mut Mapping {
        &mut self.arenas[usize::from(arena)].mapping
    }

    /// The bytes that `take_for_vm` needs in an arena.
    pub fn vm_footprint(len: u64) -> u64 {
        (PREFIX + len).next_multiple_of(GRANULE)
    }

    /// Takes a block for the VM's own code, with an empty porch in front of it.
    pub fn take_for_vm(&mut self, arena: ArenaId, len: u64) -> Option<Block> {
        let (home, footprint) = (&self.arenas[usize::from(arena)], Space::vm_footprint(len));
        if home.free.find(footprint)? + footprint + STUB_RESERVE > home.mapping.range().end {
            return None;
        }
        let whole = self.take(arena, footprint)?;
        let block = Block { start: whole.start + PREFIX, len: whole.len - PREFIX as u32, arena };
        self.arenas[usize::from(arena)].set_porch(block.start, Porch::Empty);
        self.atlas.mark_vm_code(block.range(), true);
        self.vm_bytes += u64::from(whole.len);
        Some(block)
    }

    pub fn free_vm_code(&mut self, block: Block) {
        self.atlas.mark_vm_code(block.range(), false);
        self.vm_bytes -= PREFIX + u64::from(block.len);
        let arena = &mut self.arenas[usize::from(block.arena)];
        if arena.set_porch(block.start, Porch::Absent) == Porch::Guarded {
            arena.set_porch(block.start, Porch::Orphaned);
        } else {
            self.give_back(porch_of(block.start, block.arena));
        }
        self.give_back(block);
    }

    pub fn read(&self, arena: ArenaId, address: u64, bytes: &mut [u8]) {
        self.arenas[usize::from(arena)].mapping.read(address, bytes);
    }

    pub fn write(&mut self, arena: ArenaId, address: u64, bytes: &[u8]) {
        let mapping = self.mapping(arena);
        mapping.write(address, bytes);
        mapping.flush(address, bytes.len() as u64);
        self.edits += 1;
    }

    /// The second half of rule 3: store the word, then flush it.
    pub fn patch(&mut self, arena: ArenaId, address: u64, word: u32) {
        let mapping = self.mapping(arena);
        mapping.store_word(address, word);
        mapping.flush(address, 4);
        self.edits += 1;
    }
}

fn porch_of(callee: u64, arena: ArenaId) -> Block {
    Block { start: callee - PREFIX, len: PREFIX as u32, arena }
}
