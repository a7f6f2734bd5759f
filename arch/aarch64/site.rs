//! The patched instruction: a `BL` or a `B`.
#![forbid(unsafe_code)]

use super::encode::instruction::{self, BRANCH_OPCODE};
use crate::arch::Branch;

pub const BRANCH_BYTES: usize = 4;
/// The length of an [`origin_load`].
pub const ORIGIN_LOAD_BYTES: usize = 4;
/// A branch anywhere in a stub reaches this far from the stub's start, in both directions.
pub const REACH: u64 = (1 << 27) - (1 << 16);
/// A slot's gate while it is open: a `B` to the next instruction, which is so fetched afterwards.
pub const OPEN_GATE: u32 = 0x1400_0001;
/// Nothing behind this one changes, and the architecture lets a `NOP` become a `B` as it runs.
pub const OPEN_WATCHPOINT: u32 = instruction::NOP;
/// An open gate is a jump already, so no run of no-ops behind it is quicker than a closed one.
pub const LONGEST_NO_OP_BODY: usize = 0;
/// A guard anywhere in an inline slot reaches this far from its gate.
pub const GUARD_REACH: u64 = (1 << 20) - (1 << 10);
/// Four of these are `udf #0`.
pub const TRAP_BYTE: u8 = 0;
/// `bti c`
pub const LANDING_PAD: [u8; 4] = instruction::LANDING_PAD.to_le_bytes();
pub const THUNK_BYTES: usize = 16;
/// The offset of a thunk's origin from its start.
pub const THUNK_ORIGIN: usize = 12;

/// The branch that `bytes` hold, if they hold exactly one that can be attached.
pub fn decode(bytes: &[u8]) -> Option<Branch> {
    let opcode = u32::from_le_bytes(bytes.try_into().ok()?) & BRANCH_OPCODE;
    [Branch::Call, Branch::Jump].into_iter().find(|&it| instruction::branch(it, 0) == Some(opcode))
}

/// Whether an instruction can start at `address`.
pub fn is_aligned(address: u64) -> bool {
    address.is_multiple_of(4)
}

/// The word that sends the branch ending at `origin` to `target`, if it reaches.
pub fn patch_for(branch: Branch, origin: u64, target: u64) -> Option<u32> {
    let distance = target.wrapping_sub(origin.wrapping_sub(BRANCH_BYTES as u64));
    instruction::branch(branch, distance as i64).filter(|_| is_aligned(origin))
}

/// Where the branch ending at `origin` goes while it holds `patch`.
pub fn target(patch: u32, origin: u64) -> u64 {
    let distance = (patch << 6).cast_signed() >> 4;
    origin.wrapping_sub(BRANCH_BYTES as u64).wrapping_add_signed(distance.into())
}

/// Whether the word before `origin` may change while other threads run it. The architecture allows
/// that for every `B` and `BL`.
pub fn is_patchable(_origin: u64) -> bool {
    true
}

/// The instruction that puts in `register` the origin of a jump that follows it.
pub fn origin_load(register: u8) -> Vec<u8> {
    instruction::address(register, 8).expect("two instructions ahead").to_le_bytes().to_vec()
}

/// Code for address `at` that ends in a gate, which is a jump to itself.
pub fn gate(at: u64) -> Vec<u8> {
    sequence(&[], Branch::Jump, at)
}

/// Code for address `at` that ends in `before` and a patchable branch to itself.
pub fn sequence(before: &[u8], branch: Branch, _at: u64) -> Vec<u8> {
    [before, &instruction::branch(branch, 0).expect("a branch reaches itself").to_le_bytes()]
        .concat()
}

/// Bytes that do nothing, to fill `len`, a multiple of 4, of an inline slot.
pub fn filler(len: usize) -> Vec<u8> {
    // Past three no-ops a jump is quicker.
    match instruction::branch(Branch::Jump, len as i64).filter(|_| len > 12) {
        Some(jump) => [&jump.to_le_bytes()[..], &vec![TRAP_BYTE; len - 4]].concat(),
        None => instruction::NOP.to_le_bytes().repeat(len / 4),
    }
}

/// The bytes of a closed gate at `at`, if a jump from there reaches `target`. They are its word.
pub fn closed_gate(at: u64, target: u64) -> Option<[u8; BRANCH_BYTES]> {
    patch_for(Branch::Jump, at + BRANCH_BYTES as u64, target).map(u32::to_le_bytes)
}
