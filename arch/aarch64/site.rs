//! Patch points: the branches that the engine rewrites while other threads run them.
//!
//! A patch point is a `BL` or a `B`. Its *origin* is the address just past it. A *patch* is the
//! four bytes that one store puts into it, which here are the whole instruction (rule `one-store`).
#![forbid(unsafe_code)]

use super::encode::instruction::{self, BRANCH_OPCODE};
use crate::arch::Branch;

/// The length of a patch point, and of a gate.
pub const BRANCH_BYTES: usize = 4;
/// The length of an [`origin_load`].
pub const ORIGIN_LOAD_BYTES: usize = 4;
/// How far from a stub's start, in both directions, a branch anywhere in the stub can reach.
pub const REACH: u64 = (1 << 27) - (1 << 16);
/// The patch that opens a watchpoint. A `NOP` will do, since the code after it never changes, and
/// the architecture lets a `NOP` become a `B` while it runs.
pub const OPEN_WATCHPOINT: u32 = instruction::NOP;
/// The most bytes of no-ops that are quicker to run through than to jump over. Here an open gate is
/// a jump already, so none are.
pub const LONGEST_NO_OP_BODY: usize = 0;
/// How far from an inline slot's gate a guard anywhere in the slot can reach.
pub const GUARD_REACH: u64 = (1 << 20) - (1 << 10);
/// The byte that fills unused code memory. Four of them are `udf #0`.
pub const TRAP_BYTE: u8 = 0;
/// The instruction with which the target of an indirect branch must start: `bti c`.
pub const LANDING_PAD: [u8; 4] = instruction::LANDING_PAD.to_le_bytes();
pub const THUNK_BYTES: usize = 16;
/// The offset of a thunk's origin from its start.
pub const THUNK_ORIGIN: usize = 12;

/// The branch that `bytes` hold, if they hold exactly one that can be attached.
pub fn decode(bytes: &[u8]) -> Option<Branch> {
    let opcode = u32::from_le_bytes(bytes.try_into().ok()?) & BRANCH_OPCODE;
    [Branch::Call, Branch::Jump]
        .into_iter()
        .find(|&branch| instruction::branch(branch, 0) == Some(opcode))
}

/// Whether an instruction can start at `address`.
pub fn is_aligned(address: u64) -> bool {
    address.is_multiple_of(4)
}

/// The patch that sends the branch which ends at `origin` to `target`, if it reaches.
pub fn patch_for(branch: Branch, origin: u64, target: u64) -> Option<u32> {
    if !is_aligned(origin) {
        return None;
    }
    let distance = target.wrapping_sub(origin.wrapping_sub(BRANCH_BYTES as u64));
    instruction::branch(branch, distance as i64)
}

/// Where the branch that ends at `origin` goes while it holds `patch`.
#[cfg_attr(not(picache_loom), allow(dead_code, reason = "only the model follows a branch"))]
pub fn target(patch: u32, origin: u64) -> u64 {
    // The low 26 bits are a signed count of instructions.
    let distance = (patch << 6).cast_signed() >> 4;
    origin.wrapping_sub(BRANCH_BYTES as u64).wrapping_add_signed(distance.into())
}

/// Whether the branch that ends at `origin` may be patched while other threads run it. The
/// architecture allows that for every `B` and `BL`.
pub fn is_patchable(_origin: u64) -> bool {
    true
}

/// The instruction that goes before a patchable jump, and puts that jump's origin in `register`.
pub fn origin_load(register: u8) -> Vec<u8> {
    instruction::address(register, 8).expect("two instructions ahead").to_le_bytes().to_vec()
}

/// The code for a gate at the address `at`: a jump to itself.
pub fn gate(at: u64) -> Vec<u8> {
    sequence(&[], Branch::Jump, at)
}

/// The code for an inline slot's gate, which is like any other.
pub fn slot_gate(at: u64) -> Vec<u8> {
    gate(at)
}

/// The code for a patch point: the instructions in `before`, and a branch to itself.
pub fn sequence(before: &[u8], branch: Branch, _at: u64) -> Vec<u8> {
    [before, &instruction::branch(branch, 0).expect("a branch reaches itself").to_le_bytes()]
        .concat()
}

/// The bytes of a closed gate at `at`, if a jump from there reaches `target`. They are the patch
/// that closes it.
pub fn closed_gate(at: u64, target: u64) -> Option<[u8; BRANCH_BYTES]> {
    patch_for(Branch::Jump, at + BRANCH_BYTES as u64, target).map(u32::to_le_bytes)
}
