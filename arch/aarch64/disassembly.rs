//! Machine code as text.
#![forbid(unsafe_code)]

use std::fmt::Write;

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Operand};

use super::site::LANDING_PAD;

/// The assembly for `bytes` at the address `at`, with a line for each instruction.
pub fn disassemble(bytes: &[u8], at: u64) -> String {
    let mut text = String::new();
    for (offset, encoded) in (0..).step_by(4).zip(bytes.chunks(4)) {
        let address = at.wrapping_add(offset);
        let _ = writeln!(text, "{address:#x}  {}", instruction(encoded, address));
    }
    text
}

/// The assembly for one instruction. Where yaxpeax prints a distance, this has the address.
fn instruction(encoded: &[u8], address: u64) -> String {
    // yaxpeax knows the landing pad only as a numbered hint.
    if encoded == LANDING_PAD {
        return "bti c".to_owned();
    }
    let Ok(instruction) = InstDecoder::default().decode(&mut U8Reader::new(encoded)) else {
        return format!("(bad) {encoded:02x?}");
    };
    let text = instruction.to_string();
    let distance = instruction.operands.iter().find_map(|operand| match operand {
        Operand::PCOffset(distance) => Some(*distance),
        _ => None,
    });
    match (distance, text.split_once('$')) {
        (Some(distance), Some((start, _))) => {
            let page = if start.starts_with("adrp") { !0xfff } else { !0 };
            format!("{start}{:#x}", (address & page).wrapping_add_signed(distance))
        }
        _ => text,
    }
}
