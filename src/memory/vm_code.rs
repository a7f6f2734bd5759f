//! The layout of a block of the VM's code, and the making and freeing of the prefix in front of it.
//!
//! A block and the guard in its prefix have different owners, and either may be freed first. The
//! prefix's memory is free only once both have gone.

use std::ops::Range;

use super::arena_space::ArenaSpace;
use super::prefixes::{BlockPrefix, PrefixState};
use super::scope::WriteScope;
use super::{Block, GRANULE, LINE};
use crate::address::ExecAddr;

/// How a block and the prefix in front of it are laid out.
#[derive(Clone, Copy)]
pub struct Spacing {
    /// The length of the prefix. The block's length is rounded up to a multiple of it.
    prefix_len: u8,
    /// The alignment of the prefix's start.
    pub(super) alignment: u64,
}

impl Spacing {
    /// Any guard that is worth having fits, and shares a cache line with the callee's start.
    pub const ROOMY: Spacing = Spacing { prefix_len: 32, alignment: LINE };
    /// Blocks take the least memory, and only the shortest guards fit.
    pub const PACKED: Spacing = Spacing { prefix_len: 16, alignment: GRANULE };

    /// The bytes that a block of `len` takes in an arena, with its prefix.
    pub(super) fn footprint(self, len: u64) -> u64 {
        let prefix_len = u64::from(self.prefix_len);
        prefix_len + len.next_multiple_of(prefix_len)
    }
}

/// Makes an empty prefix at the start of `whole`, which has just been taken. Returns the rest.
pub fn split_off_prefix(space: &mut ArenaSpace, whole: Block, spacing: Spacing) -> Block {
    let callee = whole.start + spacing.prefix_len.into();
    if let Some(unwinding) = &mut space.unwinding {
        unwinding.register_prefix(whole.start..callee);
    }
    BlockPrefix::create(&space.arena.granules, callee, spacing.prefix_len);
    Block { start: callee, len: whole.len - u32::from(spacing.prefix_len), arena: whole.arena }
}

/// Frees the prefix of the block at `callee`, which is being freed, or else leaves it to its guard.
/// Returns the prefix's length, which is zero for a block that was split off another.
pub fn give_up_prefix(space: &mut ArenaSpace, callee: ExecAddr) -> u64 {
    let Some(prefix) = space.arena.prefix_of(callee) else { return 0 };
    let range = prefix.range();
    // A miss may claim an empty prefix at any moment. But only the holder of the code heap's lock
    // empties one, so if this fails the prefix stays guarded.
    if prefix.change(PrefixState::Empty, PrefixState::Freed) {
        free_prefix(space, range.clone());
    } else if let PrefixState::Guarded { guard_len } = prefix.state() {
        prefix.change(PrefixState::Guarded { guard_len }, PrefixState::Orphaned { guard_len });
    }
    range.end - range.start
}

/// Replaces a guard with traps. Its prefix becomes empty again, or is freed if its block has gone.
///
/// # Safety
/// The caller hands over the guard, which no thread can be running or about to run.
pub unsafe fn free_guard(space: &mut ArenaSpace, guard: Range<ExecAddr>) {
    let prefix = space.arena.prefix_of(guard.end).expect("a guard is in a prefix");
    let range = prefix.range();
    // SAFETY: the prefix belongs to the guard's owner until its state changes.
    unsafe { WriteScope::new(&space.arena, range.clone()) }.fill_with_traps();

    let guard_len = (guard.end - guard.start) as u8;
    if !prefix.change(PrefixState::Guarded { guard_len }, PrefixState::Empty) {
        prefix.change(PrefixState::Orphaned { guard_len }, PrefixState::Freed);
        free_prefix(space, range);
    }
}

/// Makes a prefix's memory free again. It is full of traps already.
fn free_prefix(space: &mut ArenaSpace, prefix: Range<ExecAddr>) {
    if let Some(unwinding) = &mut space.unwinding {
        unwinding.withdraw_prefix(prefix.end);
    }
    space.give_back(prefix);
}
