//! Patch points: the branches that the engine rewrites while other threads run them.
//!
//! A patch point is a `call` or a `jmp` with a 32-bit distance. Its *origin* is the address just
//! past it, and a *patch* is the four bytes that one store puts into it (rule `one-store`):
//!
//! ```text
//! call   e8 [ rel32 ]        closed gate       [ e9 r0 r1 r2 ] r3      a jump
//! jmp    e9 [ rel32 ]        open watchpoint   [ 0f 1f 44 00 ] r3      a no-op
//! ```
//!
//! An inline slot's gate opens onto any five bytes, if they lie in one aligned word (rule `gates`).
#![forbid(unsafe_code)]

use iced_x86::{Code, Encoder, Instruction, MemoryOperand, Register};

use super::nops::nops;
use crate::arch::Branch;

/// The first byte of `call rel32`.
const CALL_OPCODE: u8 = 0xe8;
/// The first byte of `jmp rel32`.
const JUMP_OPCODE: u8 = 0xe9;

/// The length of a patch point, and of a gate.
pub const BRANCH_BYTES: usize = 5;
/// The length of an [`origin_load`].
pub const ORIGIN_LOAD_BYTES: usize = 7;
/// How far from a stub's start, in both directions, a branch anywhere in the stub can reach.
pub const REACH: u64 = (1 << 31) - (1 << 16);
/// The patch that opens a watchpoint. It makes `nop [rax + rax + disp8]`, whatever the fifth byte
/// is.
pub const OPEN_WATCHPOINT: u32 = u32::from_le_bytes([0x0f, 0x1f, 0x44, 0x00]);
/// The most bytes of no-ops that are quicker to run through than to jump over. A jump takes up an
/// entry in the branch predictor.
pub const LONGEST_NO_OP_BODY: usize = 48;
/// How far from an inline slot's gate a guard anywhere in the slot can reach.
pub const GUARD_REACH: u64 = REACH;
/// The byte that fills unused code memory: `int3`.
pub const TRAP_BYTE: u8 = 0xcc;
/// The instruction with which the target of an indirect branch must start: `endbr64`.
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

/// The patch that sends the branch which ends at `origin` to `target`, if it reaches.
pub fn patch_for(_branch: Branch, origin: u64, target: u64) -> Option<u32> {
    i32::try_from(target.wrapping_sub(origin) as i64).ok().map(i32::cast_unsigned)
}

/// Where the branch that ends at `origin` goes while it holds `patch`.
#[cfg_attr(not(picache_loom), allow(dead_code, reason = "only the model follows a branch"))]
pub fn target(patch: u32, origin: u64) -> u64 {
    origin.wrapping_add_signed(patch.cast_signed().into())
}

/// Whether the branch that ends at `origin` may be patched while other threads run it. For that,
/// the patch must lie within eight aligned bytes (rule `no-tearing`).
pub fn is_patchable(origin: u64) -> bool {
    origin.wrapping_sub(4) % 8 <= 4
}

/// The instruction that goes before a patchable jump, and puts that jump's origin in `register`.
pub fn origin_load(register: u8) -> Vec<u8> {
    let distance = (ORIGIN_LOAD_BYTES + BRANCH_BYTES) as i64;
    let origin = MemoryOperand::with_base_displ(Register::RIP, distance);
    let mut encoder = Encoder::new(64);
    Instruction::with2(Code::Lea_r64_m, Register::RAX + u32::from(register), origin)
        .and_then(|lea| encoder.encode(&lea, 0))
        .expect("a register that exists");
    encoder.take_buffer()
}

/// The code for a gate at the address `at`: any padding that aligns it, and a jump to itself.
pub fn gate(at: u64) -> Vec<u8> {
    // A gate's patch is its first four bytes, and so lies one byte earlier than a branch's.
    sequence(&[], Branch::Jump, at.wrapping_sub(1))
}

/// The code for an inline slot's gate at the address `at`: any padding that puts all of it in one
/// aligned word, and a jump to itself.
pub fn slot_gate(at: u64) -> Vec<u8> {
    let in_word = (at % 8) as usize;
    let padding = if in_word + BRANCH_BYTES <= 8 { 0 } else { 8 - in_word };
    [nops(padding), gate(0)].concat()
}

/// The code for a patch point at the address `at`: any padding that aligns it, the instructions in
/// `before`, and a branch to itself.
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

/// The bytes of a closed gate at `at`, if a jump from there reaches `target`. The first four are
/// the patch that closes it.
pub fn closed_gate(at: u64, target: u64) -> Option<[u8; BRANCH_BYTES]> {
    let [a, b, c, d] = patch_for(Branch::Jump, at + BRANCH_BYTES as u64, target)?.to_le_bytes();
    Some([JUMP_OPCODE, a, b, c, d])
}
