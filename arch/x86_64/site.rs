//! The patched instruction: a `call` or `jmp` with a rel32.
#![forbid(unsafe_code)]

use iced_x86::{Code, Encoder, Instruction, MemoryOperand, Register};

use super::nops::nops;
use crate::arch::Branch;

/// The first byte of `call rel32`.
const CALL_OPCODE: u8 = 0xe8;
/// The first byte of `jmp rel32`.
const JUMP_OPCODE: u8 = 0xe9;

pub const BRANCH_BYTES: usize = 5;
/// The length of an [`origin_load`].
pub const ORIGIN_LOAD_BYTES: usize = 7;
/// A branch anywhere in a stub reaches this far from the stub's start, in both directions.
pub const REACH: u64 = (1 << 31) - (1 << 16);
/// A gate's word while it is open: `nop [rax + rax + disp8]`, whatever the fifth byte is.
pub const OPEN_GATE: u32 = u32::from_le_bytes([0x0f, 0x1f, 0x44, 0x00]);
pub const OPEN_WATCHPOINT: u32 = OPEN_GATE;
/// An open gate and this many bytes of no-ops are quicker than a jump, which takes a place in the predictor.
pub const LONGEST_NO_OP_BODY: usize = 48;
/// A guard anywhere in an inline slot reaches this far from its gate.
pub const GUARD_REACH: u64 = REACH;
/// `int3`
pub const TRAP_BYTE: u8 = 0xcc;
/// `endbr64`
pub const LANDING_PAD: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
pub const THUNK_BYTES: usize = 16;
/// The offset of a thunk's origin from its start.
pub const THUNK_ORIGIN: usize = 16;

/// The branch that `bytes` hold, if they hold exactly one that can be attached.
pub fn decode(bytes: &[u8]) -> Option<Branch> {
    match bytes {
        [CALL_OPCODE, _, _, _, _] => Some(Branch::Call),
        [JUMP_OPCODE, _, _, _, _] => Some(Branch::Jump),
        _ => None,
    }
}

/// Whether an instruction can start at `address`.
pub fn is_aligned(_address: u64) -> bool {
    true
}

/// The word that sends the branch ending at `origin` to `target`, if it reaches.
pub fn patch_for(_branch: Branch, origin: u64, target: u64) -> Option<u32> {
    i32::try_from(target.wrapping_sub(origin) as i64).ok().map(i32::cast_unsigned)
}

/// Where the branch ending at `origin` goes while it holds `patch`.
#[cfg_attr(not(picache_loom), allow(dead_code, reason = "only the model follows a branch"))]
pub fn target(patch: u32, origin: u64) -> u64 {
    origin.wrapping_add_signed(patch.cast_signed().into())
}

/// Whether the word before `origin` may change while other threads run it: it must lie within one
/// aligned 8-byte word.
pub fn is_patchable(origin: u64) -> bool {
    origin.wrapping_sub(4) % 8 <= 4
}

/// The instruction that puts in `register` the origin of a jump that follows it.
pub fn origin_load(register: u8) -> Vec<u8> {
    let next =
        MemoryOperand::with_base_displ(Register::RIP, (ORIGIN_LOAD_BYTES + BRANCH_BYTES) as i64);
    let (lea, mut encoder) = (
        Instruction::with2(Code::Lea_r64_m, Register::RAX + u32::from(register), next),
        Encoder::new(64),
    );
    lea.and_then(|lea| encoder.encode(&lea, 0)).expect("a register that exists");
    encoder.take_buffer()
}

/// Code for address `at` that ends in a gate, which is a jump to itself.
pub fn gate(at: u64) -> Vec<u8> {
    // Its word ends one byte before a branch's would.
    sequence(&[], Branch::Jump, at.wrapping_sub(1))
}

/// Code for address `at` that ends in `before` and a patchable branch to itself.
pub fn sequence(before: &[u8], branch: Branch, at: u64) -> Vec<u8> {
    let end = at.wrapping_add((before.len() + BRANCH_BYTES) as u64);
    let padding = (0..8).find(|&more| is_patchable(end.wrapping_add(more))).unwrap_or(0);
    let padding = nops(padding as usize);
    let opcode = match branch {
        Branch::Call => CALL_OPCODE,
        Branch::Jump => JUMP_OPCODE,
    };
    [&padding, before, &[opcode], &(-(BRANCH_BYTES as i32)).to_le_bytes()].concat()
}

/// Bytes that do nothing, to fill `len` of an inline slot.
pub fn filler(len: usize) -> Vec<u8> {
    if len <= LONGEST_NO_OP_BODY {
        return nops(len);
    }
    let skipped = len - BRANCH_BYTES;
    [&[JUMP_OPCODE], &(skipped as u32).to_le_bytes()[..], &vec![TRAP_BYTE; skipped]].concat()
}

/// The bytes of a closed gate at `at`, if a jump from there reaches `target`. Its word is the first four.
pub fn closed_gate(at: u64, target: u64) -> Option<[u8; BRANCH_BYTES]> {
    let [a, b, c, d] = patch_for(Branch::Jump, at + BRANCH_BYTES as u64, target)?.to_le_bytes();
    Some([JUMP_OPCODE, a, b, c, d])
}
