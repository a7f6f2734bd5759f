//! Instructions that do nothing, for filling space that execution runs through.
#![forbid(unsafe_code)]

/// One no-op of each length up to 8, as Intel recommends them.
const BY_LENGTH: [&[u8]; 9] = [
    &[],
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0x00],
    &[0x0f, 0x1f, 0x40, 0x00],
    &[0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
    &[0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
];

/// Returns `len` bytes of no-ops: as many of the longest as fit, and one for the rest.
pub fn nops(len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    for _ in 0..len / 8 {
        bytes.extend_from_slice(BY_LENGTH[8]);
    }
    bytes.extend_from_slice(BY_LENGTH[len % 8]);
    bytes
}
