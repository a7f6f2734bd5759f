//! Whether the process uses aarch64's branch target identification (BTI).
//!
//! Linux has no switch for a whole process: BTI is a protection of pages. A program asks for it
//! with a property note, which the linker writes only if all of its code has landing pads. The
//! kernel acts on that note for a static program, and glibc's loader for a dynamic one. This reads
//! the same note, in memory.

use libc::{Elf64_Ehdr, Elf64_Phdr, PT_INTERP, PT_LOAD, PT_PHDR};

const PT_GNU_PROPERTY: u32 = 0x6474_e553;
const NT_GNU_PROPERTY_TYPE_0: u32 = 5;
const GNU_PROPERTY_AARCH64_FEATURE_1_AND: u32 = 0xc000_0000;
const GNU_PROPERTY_AARCH64_FEATURE_1_BTI: u32 = 1;
/// The smallest page size of any system.
const PAGE_BYTES: u64 = 4096;

/// Whether the program's own code runs with BTI enforced, on a processor that has it.
pub fn is_used_by_program() -> bool {
    let headers = program_headers();
    // musl's loader ignores the note.
    let is_dynamic = headers.iter().any(|header| header.p_type == PT_INTERP);
    let is_note_heeded = cfg!(target_env = "gnu") || !is_dynamic;
    is_note_heeded && property_note(headers).is_some_and(asks_for_bti)
}

/// The program's ELF program headers. They come from the kernel and not from `dl_iterate_phdr`,
/// whose lock a forked child may inherit held.
fn program_headers() -> &'static [Elf64_Phdr] {
    // SAFETY: the call takes no pointer and changes no memory.
    let auxiliary = |kind| unsafe { libc::getauxval(kind) };
    let start = auxiliary(libc::AT_PHDR);
    let count = auxiliary(libc::AT_PHNUM);
    if start == 0 {
        return &[];
    }
    // SAFETY: that many headers are there, and stay for the life of the process.
    unsafe { std::slice::from_raw_parts(start as *const Elf64_Phdr, count as usize) }
}

/// The bytes of the program's property note, if it has one that is in memory.
fn property_note(headers: &'static [Elf64_Phdr]) -> Option<&'static [u8]> {
    let note = headers.iter().find(|header| header.p_type == PT_GNU_PROPERTY)?;
    let end = note.p_vaddr.checked_add(note.p_memsz)?;
    let is_loaded = headers.iter().any(|segment| {
        let is_readable = segment.p_type == PT_LOAD && segment.p_flags & libc::PF_R != 0;
        is_readable && segment.p_vaddr <= note.p_vaddr && end - segment.p_vaddr <= segment.p_memsz
    });
    if !is_loaded {
        return None;
    }
    let start = load_bias(headers)?.wrapping_add(note.p_vaddr);
    // SAFETY: the bytes are in a readable segment of the program, and nothing writes to a note.
    Some(unsafe { std::slice::from_raw_parts(start as *const u8, note.p_memsz as usize) })
}

/// What to add to an address in the program's headers, to get the address in memory.
fn load_bias(headers: &'static [Elf64_Phdr]) -> Option<u64> {
    let address = headers.as_ptr() as u64;
    if let Some(own) = headers.iter().find(|header| header.p_type == PT_PHDR) {
        return Some(address.wrapping_sub(own.p_vaddr));
    }
    // A static program may have no such entry. Its headers then follow the header of its file,
    // which starts the page.
    let file_start = address - address % PAGE_BYTES;
    // SAFETY: the page is readable, since the program's headers are in it.
    let file = unsafe { &*(file_start as *const Elf64_Ehdr) };
    if !file.e_ident.starts_with(b"\x7fELF") || file.e_phoff != address - file_start {
        return None;
    }
    let first = headers.iter().find(|header| header.p_type == PT_LOAD && header.p_offset == 0)?;
    Some(file_start.wrapping_sub(first.p_vaddr))
}

/// Whether a property note has the BTI bit set.
///
/// A note starts with four fields of 32 bits: the length of its name, the length of its contents,
/// its type, and the name. The contents are a list of properties. Each has a type, a length, and
/// that many bytes, padded to a multiple of eight.
fn asks_for_bti(note: &[u8]) -> bool {
    let field = |offset: usize| Some(u32::from_ne_bytes(*note.get(offset..)?.first_chunk()?));
    let gnu = u32::from_ne_bytes(*b"GNU\0");
    if field(0) != Some(4) || field(8) != Some(NT_GNU_PROPERTY_TYPE_0) || field(12) != Some(gnu) {
        return false;
    }
    let mut offset = 16;
    let end = offset + field(4).unwrap_or(0) as usize;
    while offset < end
        && let (Some(kind), Some(len)) = (field(offset), field(offset + 4))
    {
        if kind == GNU_PROPERTY_AARCH64_FEATURE_1_AND {
            let features = field(offset + 8).unwrap_or(0);
            return len == 4 && features & GNU_PROPERTY_AARCH64_FEATURE_1_BTI != 0;
        }
        offset += 8 + (len as usize).next_multiple_of(8);
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    const FEATURES: u32 = GNU_PROPERTY_AARCH64_FEATURE_1_AND;

    fn note(properties: &[u32]) -> Vec<u8> {
        let header = [4, 4 * properties.len() as u32, 5, u32::from_ne_bytes(*b"GNU\0")];
        header.iter().chain(properties).flat_map(|field| field.to_ne_bytes()).collect()
    }

    #[test]
    fn only_the_bti_bit_of_the_aarch64_property_counts() {
        assert!(asks_for_bti(&note(&[FEATURES, 4, 1, 0])));
        assert!(asks_for_bti(&note(&[0xb000_8000, 4, 0, 0, FEATURES, 4, 3, 0])));
        // Only pointer authentication; x86's property for landing pads; a length that is wrong.
        assert!(!asks_for_bti(&note(&[FEATURES, 4, 2, 0])));
        assert!(!asks_for_bti(&note(&[0xc000_0002, 4, 1, 0])));
        assert!(!asks_for_bti(&note(&[FEATURES, 8, 1, 0])));
    }

    #[test]
    fn a_note_that_is_cut_short_or_of_another_kind_asks_for_nothing() {
        let whole = note(&[FEATURES, 4, 1, 0]);
        assert!((0..28).all(|len| !asks_for_bti(&whole[..len])));
        for header_byte in [0, 8, 12] {
            let mut other = whole.clone();
            other[header_byte] ^= 1;
            assert!(!asks_for_bti(&other));
        }
        assert!(!asks_for_bti(&note(&[1, u32::MAX, FEATURES, 4, 1, 0])));
    }
}
