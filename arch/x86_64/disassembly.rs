//! Machine code as text.
#![forbid(unsafe_code)]

use std::fmt::Write;

use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter, Mnemonic};

use super::encode::SWALLOW_CALL;

/// The assembly for `bytes` at the address `at`, with a line for each instruction or literal.
pub fn disassemble(bytes: &[u8], at: u64) -> String {
    let mut formatter = formatter();

    let mut text = String::new();
    let mut decoder = Decoder::with_ip(64, bytes, at, DecoderOptions::NONE);
    // Literals follow the code, and start at the first address that the code reads.
    let mut literals = bytes.len();
    while decoder.position() < literals {
        let start = decoder.position();
        let instruction = decoder.decode();
        if instruction.is_ip_rel_memory_operand() && instruction.mnemonic() != Mnemonic::Lea {
            let offset = instruction.ip_rel_memory_address().wrapping_sub(at);
            if (decoder.position() as u64..literals as u64).contains(&offset) {
                literals = offset as usize;
            }
        }
        let _ = write!(text, "{:#x}  ", instruction.ip());
        // On a 32-bit host, iced takes a number for small by its low half alone.
        let widest = instruction.try_immediate(1).unwrap_or(instruction.near_branch_target());
        let is_wide = widest > u32::MAX.into() && widest as u32 <= 9;
        formatter.options_mut().set_small_hex_numbers_in_decimal(!is_wide);
        if bytes[start..] == SWALLOW_CALL {
            text.push_str("nop, with the call that follows as its operand");
        } else {
            formatter.format(&instruction, &mut text);
        }
        text.push('\n');
    }
    for (offset, literal) in (literals as u64..).step_by(8).zip(bytes[literals..].chunks(8)) {
        let value = literal.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        let _ = writeln!(text, "{:#x}  dq {value:#x}", at.wrapping_add(offset));
    }
    text
}

/// A formatter for Intel's syntax, with numbers written as in Rust.
fn formatter() -> IntelFormatter {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    formatter
}
