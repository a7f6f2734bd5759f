//! DWARF call frame information for code that has no frame. All generated code is such a leaf
//! (rule `immutable-stubs`), so one set of rules serves for every instruction.
#![forbid(unsafe_code)]

use std::ops::Range;

/// A whole `.eh_frame` section, in little-endian units of eight bytes:
///
/// | units | contents |
/// |---|---|
/// | 0 to 2 | the common information entry (CIE), which has the rules |
/// | 3 to 5 | one frame description entry (FDE), which has the addresses of the code |
/// | 6 | the zero that ends the section |
pub type EhFrame = [u64; 7];

/// Where the FDE starts in an [`EhFrame`].
pub const FDE_INDEX: usize = 3;

/// The length that each of the two entries gives for itself, which leaves out the length field.
const ENTRY_BYTES: u64 = 20;
const LENGTH_FIELD_BYTES: u64 = 4;

// DWARF's `DW_CFA_*` instructions.
const DEF_CFA: u8 = 0x0c;
const OFFSET: u8 = 0x80;
const SAME_VALUE: u8 = 0x08;
/// The number -8, as a signed LEB128.
const MINUS_EIGHT: u8 = 0x78;

/// DWARF's number for the register that stands for the return address: `rip`, or the link register.
const RETURN_ADDRESS: u8 = if cfg!(target_arch = "x86_64") { 16 } else { 30 };
/// DWARF's number for the stack pointer.
const STACK_POINTER: u8 = if cfg!(target_arch = "x86_64") { 7 } else { 31 };

/// The rules that hold at a function's first instruction, and so anywhere in a leaf.
const LEAF_RULES: [u8; 5] = if cfg!(target_arch = "x86_64") {
    // The call has pushed the return address.
    [DEF_CFA, STACK_POINTER, 8, OFFSET | RETURN_ADDRESS, 1]
} else {
    // The return address is still in the link register.
    [DEF_CFA, STACK_POINTER, 0, SAME_VALUE, RETURN_ADDRESS]
};

/// The section that describes all of `code` as leaves.
pub fn for_leaves(code: Range<u64>) -> EhFrame {
    // An entry starts with two fields of 32 bits. The first is its length. The second is zero in a
    // CIE, and in an FDE is the distance from that field back to the CIE.
    let cie_head = ENTRY_BYTES;
    let distance_to_cie = 8 * FDE_INDEX as u64 + LENGTH_FIELD_BYTES;
    let fde_head = ENTRY_BYTES | distance_to_cie << 32;

    // The CIE goes on: version 1, no augmentation, code counted in bytes, the stack counted in
    // steps of eight bytes downwards, the return address, the rules, and padding.
    let [a, b, c, d, e] = LEAF_RULES;
    let cie_middle = u64::from_le_bytes([1, 0, 1, MINUS_EIGHT, RETURN_ADDRESS, a, b, c]);
    let cie_end = u64::from_le_bytes([d, e, 0, 0, 0, 0, 0, 0]);

    [cie_head, cie_middle, cie_end, fde_head, code.start, code.end - code.start, 0]
}
