//! The few instructions that the module writes itself, or changes in Cranelift's code.
//!
//! Both ISAs are compiled on every host, and [`IS_X86_64`] chooses.

use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::Configurable;

/// Whether the host is x86-64. If not, it is aarch64, or else its engine refuses to hold any code.
pub const IS_X86_64: bool = cfg!(target_arch = "x86_64");

/// Cranelift's name for the host's ISA.
pub const NAME: &str = if IS_X86_64 { "x64" } else { "aarch64" };

/// A no-op that is as long as a direct call or jump.
pub const NO_OP: &[u8] =
    if IS_X86_64 { &[0x0f, 0x1f, 0x44, 0x00, 0x00] } else { &0xd503_201f_u32.to_le_bytes() };

/// The length of a direct call or jump.
pub const BRANCH_BYTES: usize = NO_OP.len();

/// What a function starts with, since it may be called through a pointer. On aarch64 it is `bti jc`:
/// Cranelift's own `bti c` would refuse Cranelift's indirect tail calls. Cranelift has no landing pads
/// on x86-64, where no system enforces them.
pub const LANDING_PAD: &[u8] = if IS_X86_64 { &[] } else { &0xd503_24df_u32.to_le_bytes() };

/// A byte that traps, for the gaps in a block.
pub const TRAP_BYTE: u8 = if IS_X86_64 { 0xcc } else { 0 };

/// A jump to the address in the eight bytes that follow these. It changes no register that Cranelift
/// allocates.
pub const JUMP_THROUGH_NEXT_WORD: [u8; 8] = if IS_X86_64 {
    // jmp [rip + 2]
    [0xff, 0x25, 2, 0, 0, 0, TRAP_BYTE, TRAP_BYTE]
} else {
    // ldr x16, 8; br x16
    0xd61f_0200_5800_0050_u64.to_le_bytes()
};

/// The same ISA, but sure to give its code landing pads. They do nothing unless the engine's memory
/// enforces them.
pub fn with_landing_pads(given: OwnedTargetIsa) -> OwnedTargetIsa {
    if given.name() != "aarch64" {
        return given;
    }
    let mut builder = isa::Builder::from_target_isa(&*given);
    builder.enable("use_bti").expect("a flag of aarch64");
    builder.finish(given.flags().clone()).expect("flags that have made an ISA before")
}

/// Whether a function starts by signing its return address, in place of a landing pad.
pub fn signs_return_addresses(isa: &dyn TargetIsa) -> bool {
    let is_on =
        |name| isa.isa_flags().iter().any(|it| it.name == name && it.as_bool() == Some(true));
    !IS_X86_64 && is_on("sign_return_address")
}

/// The four bytes at `offset`, as an aarch64 instruction or an x86-64 distance.
pub fn read32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(*bytes[offset..].first_chunk().expect("four bytes"))
}

pub fn write32(bytes: &mut [u8], offset: usize, value: u32) {
    bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
}

/// Points the direct call or jump at `offset` at the place `distance` bytes from its start. Returns
/// false, and changes nothing, if that is out of its range.
pub fn aim_branch(bytes: &mut [u8], offset: usize, distance: i64) -> bool {
    if IS_X86_64 {
        let Ok(from_end) = i32::try_from(distance.wrapping_sub(BRANCH_BYTES as i64)) else {
            return false;
        };
        write32(bytes, offset + 1, from_end.cast_unsigned());
    } else {
        if !(-1 << 27..1 << 27).contains(&distance) {
            return false;
        }
        let opcode = read32(bytes, offset) & 0xfc00_0000;
        write32(bytes, offset, opcode | (distance >> 2) as u32 & 0x03ff_ffff);
    }
    true
}

/// If the instruction at `offset` is the branch of a prologue's check of the stack limit, the offset
/// that it goes to. Other bytes may look like one, so the caller checks that a trap is there.
pub fn stack_check_target(bytes: &[u8], offset: usize) -> Option<usize> {
    if IS_X86_64 {
        // ja rel32
        let [0x0f, 0x87, _, _, _, _, ..] = bytes[offset..] else { return None };
        Some(offset + 6 + read32(bytes, offset + 2) as usize)
    } else {
        // b.lo
        let instruction = u32::from_le_bytes(*bytes[offset..].first_chunk()?);
        let is_branch = offset.is_multiple_of(4) && instruction & 0xff00_001f == 0x5400_0003;
        is_branch.then(|| offset + 4 * (instruction >> 5 & 0x7_ffff) as usize)
    }
}

/// Shortens the branch of a check of the stack limit, which is about to move `distance` bytes on.
pub fn shorten_stack_check(bytes: &mut [u8], offset: usize, distance: usize) {
    if IS_X86_64 {
        write32(bytes, offset + 2, read32(bytes, offset + 2) - distance as u32);
    } else {
        write32(bytes, offset, read32(bytes, offset) - ((distance as u32 / 4) << 5));
    }
}
