//! The smallest object file from which a debugger gets a routine's name and its caller.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::eh_frame;

pub const MACHINE: u16 =
    if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 };

const HEADER_BYTES: u16 = 64;
const SECTION_BYTES: u16 = 64;
const SYMBOL_BYTES: usize = 24;
/// Section numbers. One table has the sections' names, and then the symbol's.
const TEXT: u16 = 1;
const STRINGS: u16 = 4;
const SECTION_NAMES: [&str; 5] = ["", ".text", ".eh_frame", ".symtab", ".strtab"];

const PROGBITS: u32 = 1;
const SYMTAB: u32 = 2;
const STRTAB: u32 = 3;
const NOBITS: u32 = 8;
const ALLOC: u64 = 2;
const EXECINSTR: u64 = 4;
const GLOBAL_FUNCTION: u8 = 0x12;

/// Appends integers of any widths, as little-endian bytes.
macro_rules! put {
    ($bytes:expr, $($field:expr),+) => {{
        $($bytes.extend($field.to_le_bytes());)+
    }};
}
pub(super) use put;

#[derive(Default)]
struct Section<'a> {
    kind: u32,
    flags: u64,
    /// Of one that is only in memory.
    addresses: Range<u64>,
    contents: &'a [u8],
}

/// The code is not in it, since the debugger reads that from memory.
pub fn describing(code: Range<u64>, name: &str) -> Vec<u8> {
    let strings = format!("{}\0{name}\0", SECTION_NAMES.join("\0"));
    let frames = eh_frame::for_leaves(code.clone()).map(u64::to_le_bytes);
    let mut symbols = vec![0; SYMBOL_BYTES];
    let name_at = (strings.len() - name.len() - 1) as u32;
    put!(symbols, name_at, GLOBAL_FUNCTION, 0_u8, TEXT, 0_u64, code.end - code.start);
    let section = |kind, flags, contents| Section { kind, flags, contents, addresses: 0..0 };
    object([
        Section::default(),
        Section { addresses: code, ..section(NOBITS, ALLOC | EXECINSTR, &[]) },
        section(PROGBITS, ALLOC, frames.as_flattened()),
        section(SYMTAB, 0, &symbols),
        section(STRTAB, 0, strings.as_bytes()),
    ])
}

/// An object with nothing in it.
pub fn empty() -> Vec<u8> {
    describing(0..0, "")
}

fn object(sections: [Section<'_>; SECTION_NAMES.len()]) -> Vec<u8> {
    let count = sections.len() as u16;
    // 64 bits, little-endian, version 1.
    let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    let (version, entry, segments_at, flags) = (1_u32, 0_u64, 0_u64, 0_u32);
    put!(bytes, libc::ET_REL, MACHINE, version, entry, segments_at, u64::from(HEADER_BYTES), flags);
    put!(bytes, HEADER_BYTES, 0_u16, 0_u16, SECTION_BYTES, count, STRINGS);

    let (mut name_at, mut offset) = (0_u32, u64::from(HEADER_BYTES + count * SECTION_BYTES));
    for (section, name) in sections.iter().zip(SECTION_NAMES) {
        let &Section { kind, flags, addresses: Range { start, end }, contents } = section;
        let len = end - start + contents.len() as u64;
        let (link, first_global, entry_bytes) = match kind {
            SYMTAB => (u32::from(STRINGS), 1_u32, SYMBOL_BYTES as u64),
            _ => (0, 0, 0),
        };
        let (at, alignment) = if name.is_empty() { (0, 0) } else { (offset, 1_u64) };
        put!(
            bytes,
            name_at,
            kind,
            flags,
            start,
            at,
            len,
            link,
            first_global,
            alignment,
            entry_bytes
        );
        name_at += name.len() as u32 + 1;
        offset += contents.len() as u64;
    }
    sections.iter().for_each(|section| bytes.extend(section.contents));
    bytes.shrink_to_fit();
    bytes
}
