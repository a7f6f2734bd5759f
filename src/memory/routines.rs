//! Puts routines into code memory: the first half of rule `flush-before-patch`, write the stub and then flush it.

use std::num::NonZeroU8;
use std::ops::Range;

use super::arena::{Arena, Arenas};
use super::prefixes::Prefix;
use super::{Block, CodeMemory, Shortage};
use super::{GRANULE, LINE};
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::{THUNK_BYTES, TRAP_BYTE};
use crate::id::ArenaId;
use crate::stubs::plan::Routine;

/// This close to the budget no run is given out, since others would be refused what it left unused.
const NEARLY_FULL: u64 = 64 << 10;
/// A routine takes half a cache line or else whole ones, so that it spans as few as it can.
const HALF_LINE: u64 = LINE / 2;

#[inline]
fn footprint(len: usize) -> u64 {
    if len as u64 <= HALF_LINE { HALF_LINE } else { (len as u64).next_multiple_of(LINE) }
}

/// A routine in code memory, flushed and ready to be branched to. Every stub has one, so it is packed.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub struct Generated {
    start: ExecAddr,
    len: u16,
    arena: ArenaId,
    /// For a guard in a prefix: the bytes from its entry to its end, where the callee starts.
    before_callee: Option<NonZeroU8>,
}

impl Generated {
    #[inline]
    pub fn range(self) -> Range<ExecAddr> {
        self.start..self.start + self.len.into()
    }

    #[inline]
    pub fn entry(self) -> ExecAddr {
        self.before_callee.map_or(self.start, |bytes| self.range().end - u64::from(bytes.get()))
    }

    pub fn arena(self) -> ArenaId {
        self.arena
    }

    pub fn is_in_prefix(self) -> bool {
        self.before_callee.is_some()
    }

    /// The memory that it takes. A prefix counts as its callee's.
    #[inline]
    pub fn footprint(self) -> u64 {
        if self.is_in_prefix() { 0 } else { footprint(self.len.into()) }
    }

    /// # Safety
    /// The caller owns the memory.
    #[inline(always)]
    unsafe fn install(self, arena: &Arena, bytes: &[u8], routine: &Routine<'_>) -> Generated {
        // A guard is known by the claim on its prefix.
        if !self.is_in_prefix() {
            arena.granules.mark(self.range());
        }
        // SAFETY: the caller's promise is the same.
        let mut scope = unsafe { arena.edit(self.range()) };
        scope.install(self.start, bytes, self.entry(), routine);
        if mutant!("stub-not-flushed") && matches!(routine, Routine::Stub { .. }) {
            std::mem::forget(scope);
        }
        self
    }
}

/// Free memory that one shard has to itself, and so can fill with no other lock. It starts a
/// cache line. Long routines come from that end, and short ones from the other.
pub struct Run(Block);

impl Run {
    #[inline]
    pub fn next_address(&self, arena: ArenaId) -> Option<ExecAddr> {
        (self.0.arena == arena).then_some(self.0.start)
    }

    /// Installs `routine`, of which `lowering` has assembled `len` bytes, if it fits and links here.
    #[inline]
    pub fn place(
        &mut self,
        arenas: &Arenas,
        lowering: &mut Lowering,
        len: usize,
        routine: &Routine<'_>,
    ) -> Option<Generated> {
        let Block { start, len: room, arena } = self.0;
        let left = room.checked_sub(footprint(len) as u32)?;
        let (start, rest) = match footprint(len) {
            HALF_LINE => (start + left.into(), start),
            lines => (start, start + lines),
        };
        lowering.fix_up(start.get()).then(|| self.0 = Block { start: rest, len: left, arena })?;
        let code = Generated { start, len: len as u16, arena, before_callee: None };
        // SAFETY: the memory was this run's.
        Some(unsafe { code.install(arenas.get(arena), lowering.bytes(), routine) })
    }
}

impl Arena {
    /// Writes and flushes the body of an inline slot.
    ///
    /// # Safety
    /// The caller owns the bytes, and no thread can be running them.
    pub unsafe fn install_body(&self, at: ExecAddr, bytes: &[u8], routine: &Routine<'_>) {
        // SAFETY: the caller's promise is the same.
        let mut scope = unsafe { self.edit(at..at + bytes.len() as u64) };
        scope.install(at, bytes, at, routine);
        if mutant!("slot-body-not-flushed") {
            std::mem::forget(scope);
        }
    }

    /// Whether `callee` starts one of the VM's blocks, and has no guard yet.
    #[inline]
    pub fn has_empty_prefix(&self, callee: ExecAddr) -> bool {
        self.granules.prefix(callee).0 == Prefix::Empty
    }

    /// Puts a stub with one guard in the empty prefix of its callee, so that a hit takes no jump.
    #[inline(always)]
    pub fn generate_in_prefix(
        &self,
        lowering: &mut Lowering,
        routine: &Routine<'_>,
    ) -> Option<Generated> {
        let (code, bytes, room) = self.lower_prefix(lowering, routine, |it| it == Prefix::Empty)?;
        let (callee, guarded) = (code.range().end, Prefix::Guarded(code.len as u8));
        let is_claimed = self.granules.change_prefix(callee, room, Prefix::Empty, guarded);
        // SAFETY: the claim makes the prefix ours.
        (is_claimed || mutant!("prefix-not-claimed"))
            .then(|| unsafe { code.install(self, bytes, routine) })
    }

    /// Where the stub would go in its callee's prefix, its bytes, and the prefix's length.
    #[inline(always)]
    fn lower_prefix<'a>(
        &self,
        lowering: &'a mut Lowering,
        routine: &Routine<'_>,
        is_suitable: impl Fn(Prefix) -> bool,
    ) -> Option<(Generated, &'a [u8], u8)> {
        let Routine::Stub { ref plan, tables: [], origin, miss } = *routine else { return None };
        let (key, callee) = plan.sole_guard()?;
        let (state, room) = self.granules.prefix(ExecAddr::new(callee));
        is_suitable(state).then_some(())?;
        let prefix = lowering.lower_prefix(key, origin, miss, callee, room.into())?;
        let (callee, len) = (ExecAddr::new(callee), prefix.bytes.len());
        let before_callee = Some(NonZeroU8::new((len - prefix.entry) as u8)?);
        let code = Generated {
            start: callee - len as u64,
            len: len as u16,
            arena: self.id(),
            before_callee,
        };
        Some((code, prefix.bytes, room))
    }

    /// Puts `routine` in the place of `old`, unless it would not fit or would be entered elsewhere.
    ///
    /// # Safety
    /// The caller owns `old`. No thread is in it, or enters it before the next barrier.
    pub unsafe fn rewrite(
        &self,
        old: Generated,
        lowering: &mut Lowering,
        routine: &Routine<'_>,
    ) -> Option<Generated> {
        if old.is_in_prefix() {
            let (new, bytes, _) =
                self.lower_prefix(lowering, routine, |it| matches!(it, Prefix::Guarded(_)))?;
            let is_in_place = (new.entry(), new.range()) == (old.entry(), old.range());
            // SAFETY: the prefix is that of `old`, so is the caller's.
            return is_in_place.then(|| unsafe { new.install(self, bytes, routine) });
        }
        let (start, room) = (old.start.get(), old.footprint() as usize);
        (lowering.assemble(routine, start) <= room && lowering.fix_up(start)).then_some(())?;
        // It is no shorter, since its length tells how much to free.
        let mut bytes = lowering.bytes().to_vec();
        bytes.resize(bytes.len().max(old.len.into()), TRAP_BYTE);
        // SAFETY: it has the footprint of `old`, which is the caller's.
        Some(unsafe { Generated { len: bytes.len() as u16, ..old }.install(self, &bytes, routine) })
    }
}

impl CodeMemory {
    pub fn is_full(&self, arena: ArenaId) -> bool {
        self.heap(arena).is_full
    }

    /// About where the arena's next routine will go.
    pub fn next_address(&self, arena: ArenaId) -> ExecAddr {
        ExecAddr::new(self.heap(arena).free.top().start)
    }

    /// Up to `most` bytes that are already paid for.
    pub fn take_run(&mut self, arena: ArenaId, most: u64) -> Option<Run> {
        if self.committed_bytes + NEARLY_FULL > self.budget as u64 {
            return None;
        }
        let heap = self.heap_mut(arena);
        let free = heap.free.find_for_run()?;
        let start = free.start.next_multiple_of(LINE);
        let len = most.min(free.end.saturating_sub(start)) / HALF_LINE * HALF_LINE;
        (len > 0).then(|| {
            heap.free.take(start..start + len);
            Run(Block { start: ExecAddr::new(start), len: len as u32, arena })
        })
    }

    pub fn return_run(&mut self, Run(unused): Run) {
        if unused.len > 0 {
            self.heap_mut(unused.arena).give_back(unused);
        }
    }

    /// Makes a routine that lasts as long as its family.
    pub fn generate_for_good(
        &mut self,
        arena: ArenaId,
        lowering: &mut Lowering,
        routine: &Routine<'_>,
    ) -> Option<ExecAddr> {
        let code = self.generate(arena, lowering, routine)?;
        if let Some(unwinding) = &mut self.heap_mut(arena).unwinding {
            unwinding.register_stubs();
        }
        self.lasting_bytes += code.footprint();
        self.name_routine(code.range(), routine);
        Some(code.entry())
    }

    pub fn generate(
        &mut self,
        arena: ArenaId,
        lowering: &mut Lowering,
        routine: &Routine<'_>,
    ) -> Option<Generated> {
        let len = lowering.assemble(routine, self.next_address(arena).get());
        self.place(arena, lowering, len, routine)
    }

    /// Installs `routine`, of which `lowering` has assembled `len` bytes for some address nearby.
    pub fn place(
        &mut self,
        arena: ArenaId,
        lowering: &mut Lowering,
        mut len: usize,
        routine: &Routine<'_>,
    ) -> Option<Generated> {
        loop {
            let block = match self.take(arena, footprint(len), footprint(len).min(LINE)) {
                Ok(block) => block,
                Err(shortage) => {
                    self.heap_mut(arena).is_full |= shortage == Shortage::Full;
                    return None;
                }
            };
            let start = block.start;
            if !lowering.fix_up(start.get()) {
                // A branch does not reach from here. Code that does may be longer.
                len = lowering.assemble(routine, start.get());
                if len > block.len as usize {
                    self.heap_mut(arena).give_back(block);
                    continue;
                }
                assert!(lowering.fix_up(start.get()), "code reaches from where it was made for");
            }
            // If it came out shorter it is padded, since its length tells how much to free.
            let mut bytes = lowering.bytes().to_vec();
            bytes.resize(len.max(block.len as usize - HALF_LINE as usize + 4), TRAP_BYTE);
            let code = Generated { start, len: bytes.len() as u16, arena, before_callee: None };
            // SAFETY: the block has just been taken.
            return Some(unsafe { code.install(self.arenas.get(arena), &bytes, routine) });
        }
    }

    /// Makes `count` thunks that go to `miss`, and returns their addresses.
    pub fn generate_thunks(
        &mut self,
        arena: ArenaId,
        lowering: &mut Lowering,
        miss: ExecAddr,
        count: usize,
    ) -> Option<impl DoubleEndedIterator<Item = ExecAddr> + use<>> {
        let block = self.take(arena, (count * THUNK_BYTES) as u64, GRANULE).ok()?;
        let thunks = (0..count).map(move |index| block.start + (index * THUNK_BYTES) as u64);
        let routine = Routine::Thunk { miss: miss.get() };
        // SAFETY: the block has just been taken.
        let mut scope = unsafe { self.arenas.get(arena).edit(block.range()) };
        for thunk in thunks.clone() {
            scope.install(thunk, lowering.lower(routine, thunk.get()), thunk, &routine);
        }
        drop(scope);
        self.arenas.get(arena).granules.mark(block.range());
        self.name_routine(block.range(), &routine);
        self.lasting_bytes += u64::from(block.len);
        Some(thunks)
    }

    /// # Safety
    /// No thread can be running the routine or about to, and it is freed only once.
    pub unsafe fn free_generated(&mut self, code: Generated) {
        let Generated { start, arena, .. } = code;
        self.tools.remove(start);
        // SAFETY: the caller hands over the routine's memory.
        unsafe {
            match code.is_in_prefix() {
                true => self.free_guard(arena, code.range().end, code.len as u8),
                false => {
                    self.arenas.get(arena).granules.unmark(code.range());
                    self.free(Block { start, len: code.footprint() as u32, arena })
                }
            }
        }
    }
}
