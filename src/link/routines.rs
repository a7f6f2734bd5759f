//! Putting a routine into code memory: finding it a place, fixing up its addresses for that place,
//! and writing and flushing it. That is the first half of rule `flush-before-patch`.
//!
//! | the place | by | lock |
//! |---|---|---|
//! | the prefix of the stub's callee | [`generate_in_prefix`] | none: the prefix is claimed atomically |
//! | the shard's run | [`place_in_run`] | the shard's |
//! | a new block | [`generate`], [`place`] | the code heap's |
//! | where an older stub is | [`rewrite`] | the world is stopped |
//! | an inline slot | [`install_slot_body`] | the shard's |

use std::num::NonZeroU8;
use std::ops::Range;

use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::TRAP_BYTE;
use crate::id::ArenaId;
use crate::memory::{
    Arena, Arenas, Block, BlockPrefix, CodeMemory, HALF_LINE, PrefixState, Run, WriteScope,
    routine_footprint,
};
use crate::stubs::plan::Routine;

/// A routine in code memory, flushed and ready to be branched to. Every stub has one, so it is
/// packed.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub struct Generated {
    start: ExecAddr,
    /// The length of the code. The length of its block is not kept, and is worked out from this.
    len: u16,
    arena: ArenaId,
    /// For a guard in a prefix, the distance from its entry to its end, where the callee starts.
    /// Such a guard need not be entered at its first byte. For any other routine this is `None`.
    entry_to_callee: Option<NonZeroU8>,
}

impl Generated {
    /// A routine of `len` bytes at the start of `block`.
    #[inline]
    fn in_block(block: Block, len: usize) -> Generated {
        Generated { start: block.start, len: len as u16, arena: block.arena, entry_to_callee: None }
    }

    /// The addresses of the code.
    #[inline]
    pub fn range(self) -> Range<ExecAddr> {
        self.start..self.start + self.len.into()
    }

    /// The address to branch to.
    #[inline]
    pub fn entry(self) -> ExecAddr {
        match self.entry_to_callee {
            Some(distance) => self.range().end - u64::from(distance.get()),
            None => self.start,
        }
    }

    pub fn arena(self) -> ArenaId {
        self.arena
    }

    pub fn is_in_prefix(self) -> bool {
        self.entry_to_callee.is_some()
    }

    /// The memory that the routine takes. A guard in a prefix takes none, since the prefix counts
    /// as part of its callee's block.
    #[inline]
    pub fn footprint(self) -> u64 {
        if self.is_in_prefix() { 0 } else { routine_footprint(self.len.into()) }
    }

    /// The block of a routine that is not in a prefix.
    pub(super) fn block(self) -> Block {
        Block { start: self.start, len: self.footprint() as u32, arena: self.arena }
    }

    /// Gives the routine's memory back.
    ///
    /// # Safety
    /// No thread can be running the routine or about to, and it is freed only once.
    pub unsafe fn free(self, memory: &mut CodeMemory) {
        // SAFETY: the routine is the only owner of its guard or block, and no thread can run it.
        unsafe {
            if self.is_in_prefix() {
                memory.free_guard(self.arena, self.range());
            } else {
                memory.free_routine(self.block());
            }
        }
    }

    /// Writes and flushes the routine's `bytes`.
    ///
    /// # Safety
    /// The caller owns the memory at [`range`](Self::range), and no thread can be running it.
    #[inline]
    unsafe fn install(self, arena: &Arena, bytes: &[u8], routine: &Routine<'_>) {
        // A guard needs no mark, since the state of its prefix says where it is.
        if !self.is_in_prefix() {
            arena.mark_generated(self.range());
        }
        // SAFETY: the caller owns the range, so no other thread uses it.
        let mut scope = unsafe { WriteScope::new(arena, self.range()) };
        scope.install(self.start, bytes, self.entry(), routine);
        mutant!("stub-not-flushed", {
            if let Routine::Stub { .. } = routine {
                std::mem::forget(scope);
            }
        });
    }
}

/// Assembles `routine` and puts it in a new block of `arena`. Returns `None` if there is no room.
pub fn generate(
    memory: &mut CodeMemory,
    arena: ArenaId,
    lowering: &mut Lowering,
    routine: &Routine<'_>,
) -> Option<Generated> {
    let len = lowering.assemble(routine, memory.next_address(arena).get());
    place(memory, arena, lowering, len, routine)
}

/// Puts `routine` in a new block of `arena`. `lowering` has assembled it already, as `len` bytes
/// for some address nearby. Returns `None` if there is no room.
pub fn place(
    memory: &mut CodeMemory,
    arena: ArenaId,
    lowering: &mut Lowering,
    mut len: usize,
    routine: &Routine<'_>,
) -> Option<Generated> {
    let block = loop {
        let block = memory.take_for_routine(arena, routine_footprint(len))?;
        let start = block.start.get();
        if lowering.fix_up(start) {
            break block;
        }
        // Some branch does not reach from here. Code that is assembled for this very address does,
        // but may be too long for the block.
        len = lowering.assemble(routine, start);
        if len <= block.len as usize {
            assert!(lowering.fix_up(start), "code reaches from where it was made for");
            break block;
        }
        memory.return_unused(block);
    };

    // The length of the code must tell the length of its block. So code that came out shorter is
    // padded until it reaches one instruction into the block's last half line.
    let shortest = block.len as usize - HALF_LINE as usize + 4;
    let bytes = padded(lowering.bytes(), shortest);
    let code = Generated::in_block(block, bytes.len());
    // SAFETY: the block has just been taken.
    unsafe { code.install(memory.arenas().get(arena), &bytes, routine) };
    Some(code)
}

/// Puts `routine` in a shard's run. `lowering` has assembled it already, as `len` bytes. Returns
/// `None` if it does not fit, or if one of its branches would not reach from there.
#[inline]
pub fn place_in_run(
    run: &mut Run,
    arenas: &Arenas,
    lowering: &mut Lowering,
    len: usize,
    routine: &Routine<'_>,
) -> Option<Generated> {
    let block = run.take_if(routine_footprint(len), |start| lowering.fix_up(start.get()))?;
    let code = Generated::in_block(block, len);
    // SAFETY: the block has just been taken from the run, which no other thread has.
    unsafe { code.install(arenas.get(block.arena), lowering.bytes(), routine) };
    Some(code)
}

/// Whether `callee` starts one of the VM's blocks, and that block has no guard yet.
#[inline]
pub fn has_empty_prefix(arena: &Arena, callee: ExecAddr) -> bool {
    arena.prefix_of(callee).is_some_and(|prefix| prefix.state() == PrefixState::Empty)
}

/// Puts a stub with one guard in the prefix of its callee, so that a hit takes no jump. Returns
/// `None` if the stub does not suit a prefix, or if the prefix is taken.
#[inline]
pub fn generate_in_prefix(
    arena: &Arena,
    lowering: &mut Lowering,
    routine: &Routine<'_>,
) -> Option<Generated> {
    let guard = PrefixGuard::lower(arena, lowering, routine, |state| state == PrefixState::Empty)?;
    let guarded = PrefixState::Guarded { guard_len: guard.bytes.len() as u8 };
    let is_claimed = guard.prefix.change(PrefixState::Empty, guarded);
    if safeguard!("prefix-not-claimed", !is_claimed) {
        return None;
    }
    // SAFETY: the claim makes the prefix ours, and nothing leads into an empty prefix.
    unsafe { guard.code.install(arena, guard.bytes, routine) };
    Some(guard.code)
}

/// Puts `routine` in the place of `old`, unless it would not fit or would be entered elsewhere.
///
/// # Safety
/// The caller owns `old`. No thread is in it, or enters it before the next barrier.
pub unsafe fn rewrite(
    arena: &Arena,
    old: Generated,
    lowering: &mut Lowering,
    routine: &Routine<'_>,
) -> Option<Generated> {
    if old.is_in_prefix() {
        let is_guarded = |state| matches!(state, PrefixState::Guarded { .. });
        let new = PrefixGuard::lower(arena, lowering, routine, is_guarded)?;
        if new.code.entry() != old.entry() || new.code.range() != old.range() {
            return None;
        }
        // SAFETY: the new guard has just the bytes of `old`, which are the caller's and are not
        // running.
        unsafe { new.code.install(arena, new.bytes, routine) };
        return Some(new.code);
    }

    let block = old.block();
    let len = lowering.assemble(routine, block.start.get());
    if len > block.len as usize || !lowering.fix_up(block.start.get()) {
        return None;
    }
    // The length of the code must still tell the length of its block, so it is made no shorter.
    let bytes = padded(lowering.bytes(), old.len.into());
    let new = Generated::in_block(block, bytes.len());
    // SAFETY: the new code is inside the block of `old`, which is the caller's and is not running.
    unsafe { new.install(arena, &bytes, routine) };
    Some(new)
}

/// Writes and flushes the body of an inline slot (rule `slot-bodies`).
///
/// # Safety
/// The caller owns the bytes at `at`, and no thread can be running them.
pub unsafe fn install_slot_body(arena: &Arena, at: ExecAddr, bytes: &[u8], routine: &Routine<'_>) {
    // SAFETY: the caller owns the range, so no other thread uses it.
    let mut scope = unsafe { WriteScope::new(arena, at..at + bytes.len() as u64) };
    scope.install(at, bytes, at, routine);
    mutant!("slot-body-not-flushed", { std::mem::forget(scope) });
}

/// A copy of `code`, with traps added if it is shorter than `shortest`.
fn padded(code: &[u8], shortest: usize) -> Vec<u8> {
    let mut bytes = code.to_vec();
    bytes.resize(code.len().max(shortest), TRAP_BYTE);
    bytes
}

/// A stub that has been encoded for the prefix of its callee, and is not yet written there.
struct PrefixGuard<'a> {
    prefix: BlockPrefix<'a>,
    /// Where the guard will be.
    code: Generated,
    bytes: &'a [u8],
}

impl<'a> PrefixGuard<'a> {
    /// Encodes `routine` if it is a stub with one guard and no table, its callee has a prefix whose
    /// state `is_suitable`, and the guard fits there.
    #[inline]
    fn lower(
        arena: &'a Arena,
        lowering: &'a mut Lowering,
        routine: &Routine<'_>,
        is_suitable: impl Fn(PrefixState) -> bool,
    ) -> Option<PrefixGuard<'a>> {
        let Routine::Stub { ref plan, tables: [], origin, miss } = *routine else { return None };
        let (key, callee) = plan.sole_guard()?;
        let prefix = arena.prefix_of(ExecAddr::new(callee))?;
        if !is_suitable(prefix.state()) {
            return None;
        }
        let room = prefix.range();
        let lowered =
            lowering.lower_prefix(key, origin, miss, callee, (room.end - room.start) as usize)?;
        let len = lowered.bytes.len();
        let code = Generated {
            start: room.end - len as u64,
            len: len as u16,
            arena: arena.id(),
            entry_to_callee: Some(NonZeroU8::new((len - lowered.entry) as u8)?),
        };
        Some(PrefixGuard { prefix, code, bytes: lowered.bytes })
    }
}
