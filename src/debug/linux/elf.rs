//! The smallest object file from which a debugger gets a routine's name and its caller.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::eh_frame;

/// ELF's number for this ISA.
pub const MACHINE: u16 =
    if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 };

// The sizes of the file's header, of a section's header and of a symbol.
const HEADER_BYTES: u16 = 64;
const SECTION_BYTES: u16 = 64;
const SYMBOL_BYTES: usize = 24;

/// The sections, in order. ELF requires the first to be empty.
const SECTION_NAMES: [&str; 5] = ["", ".text", ".eh_frame", ".symtab", ".strtab"];
/// The index of `.text`.
const TEXT: u16 = 1;
/// The index of `.strtab`, which has the sections' names and then the symbol's.
const STRINGS: u16 = 4;

// ELF's section types (`SHT_*`), its section flags (`SHF_*`), and the kind of our one symbol.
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

/// One section of the object file.
#[derive(Default)]
struct Section<'a> {
    kind: u32,
    flags: u64,
    /// Where the section is in memory. Only `.text` has addresses, and it has no contents in the
    /// file.
    addresses: Range<u64>,
    contents: &'a [u8],
}

/// An object file which says that `code` is a leaf function called `name`. The instructions are not
/// in the file, since the debugger reads those from memory.
pub fn describing(code: Range<u64>, name: &str) -> Vec<u8> {
    let strings = format!("{}\0{name}\0", SECTION_NAMES.join("\0"));
    let frames = eh_frame::for_leaves(code.clone()).map(u64::to_le_bytes);

    // ELF requires the first symbol to be all zeros.
    let mut symbols = vec![0; SYMBOL_BYTES];
    let name_at = (strings.len() - name.len() - 1) as u32;
    let visibility = 0_u8;
    let offset_in_text = 0_u64;
    put!(
        symbols,
        name_at,
        GLOBAL_FUNCTION,
        visibility,
        TEXT,
        offset_in_text,
        code.end - code.start
    );

    let section = |kind, flags, contents| Section { kind, flags, contents, addresses: 0..0 };
    object([
        Section::default(),
        Section { addresses: code, ..section(NOBITS, ALLOC | EXECINSTR, &[]) },
        section(PROGBITS, ALLOC, frames.as_flattened()),
        section(SYMTAB, 0, &symbols),
        section(STRTAB, 0, strings.as_bytes()),
    ])
}

/// An object file that describes no code.
pub fn empty() -> Vec<u8> {
    describing(0..0, "")
}

/// Lays out a file: its header, then each section's header, then each section's contents.
fn object(sections: [Section<'_>; SECTION_NAMES.len()]) -> Vec<u8> {
    let count = sections.len() as u16;
    let mut bytes = file_header(count);

    let mut name_at = 0;
    let mut contents_at = u64::from(HEADER_BYTES + count * SECTION_BYTES);
    for (section, name) in sections.iter().zip(SECTION_NAMES) {
        if name.is_empty() {
            bytes.extend([0; SECTION_BYTES as usize]);
        } else {
            section.put_header(&mut bytes, name_at, contents_at);
        }
        name_at += name.len() as u32 + 1;
        contents_at += section.contents.len() as u64;
    }
    for section in &sections {
        bytes.extend(section.contents);
    }
    bytes.shrink_to_fit();
    bytes
}

/// The `Elf64_Ehdr` of a relocatable file with no segments, whose section headers follow at once.
fn file_header(section_count: u16) -> Vec<u8> {
    // The identification says: 64 bits, little-endian, version 1.
    let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    put!(bytes, libc::ET_REL, MACHINE, 1_u32); // e_type, e_machine, e_version
    put!(bytes, 0_u64, 0_u64, u64::from(HEADER_BYTES)); // e_entry, e_phoff, e_shoff
    put!(bytes, 0_u32, HEADER_BYTES); // e_flags, e_ehsize
    put!(bytes, 0_u16, 0_u16); // e_phentsize, e_phnum
    put!(bytes, SECTION_BYTES, section_count, STRINGS); // e_shentsize, e_shnum, e_shstrndx
    bytes
}

impl Section<'_> {
    /// Appends the section's `Elf64_Shdr`. `name_at` is an offset in the table of strings, and
    /// `contents_at` is an offset in the file.
    fn put_header(&self, bytes: &mut Vec<u8>, name_at: u32, contents_at: u64) {
        let len = self.addresses.end - self.addresses.start + self.contents.len() as u64;
        put!(bytes, name_at, self.kind, self.flags, self.addresses.start, contents_at, len);
        let alignment = 1_u64;
        if self.kind == SYMTAB {
            let first_global = 1_u32;
            put!(bytes, u32::from(STRINGS), first_global, alignment, SYMBOL_BYTES as u64);
        } else {
            put!(bytes, 0_u32, 0_u32, alignment, 0_u64);
        }
    }
}
