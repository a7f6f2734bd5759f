//! DWARF call frame information for code that has no frame, which all generated code is (rule `immutable-stubs`).
#![forbid(unsafe_code)]

use std::ops::Range;

/// Where the entry for the code starts, after the common entry with the rules.
pub const FDE_WORD: usize = 3;

const DEF_CFA: u8 = 0x0c;
const OFFSET: u8 = 0x80;
const SAME_VALUE: u8 = 0x08;
/// As a signed LEB128.
const MINUS_EIGHT: u8 = 0x78;

/// The return address's column, and the rules that hold at a function's first instruction.
const LEAF: (u8, [u8; 5]) = if cfg!(target_arch = "x86_64") {
    const RSP: u8 = 7;
    const RIP: u8 = 16;
    (RIP, [DEF_CFA, RSP, 8, OFFSET | RIP, 1])
} else {
    const LINK: u8 = 30;
    const SP: u8 = 31;
    (LINK, [DEF_CFA, SP, 0, SAME_VALUE, LINK])
};

/// A whole `.eh_frame` section, in little-endian words.
pub fn for_leaves(Range { start, end }: Range<u64>) -> [u64; 7] {
    // An entry starts with its length, and the distance back to its common entry. Neither counts
    // the four bytes of the length.
    let head = |back: u64| 20 | back << 32;
    let (column, [a, b, c, d, e]) = LEAF;
    // Version 1, no augmentation, code in bytes, data in words down the stack.
    let first = u64::from_le_bytes([1, 0, 1, MINUS_EIGHT, column, a, b, c]);
    let padded = u64::from_le_bytes([d, e, 0, 0, 0, 0, 0, 0]);
    [head(0), first, padded, head(8 * FDE_WORD as u64 + 4), start, end - start, 0]
}
