//! Fixups: the places in a function or a data object that need an address, and filling them in.
//!
//! Many instructions reach only so far. Each target of such an instruction gets a *far entry* after the
//! function: a jump, and the target's address. A branch that falls short goes to that jump, and an
//! instruction that would compute the address loads it from there instead.

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::LibCall;
use cranelift_module::{DataId, FuncId, ModuleReloc, ModuleRelocTarget};

use crate::isa::{self, IS_X86_64, JUMP_THROUGH_NEXT_WORD, read32, write32};

/// The namespaces of Cranelift's user names. The first two are `cranelift-module`'s.
pub const FUNCTIONS: u32 = 0;
const DATA: u32 = 1;
pub const SENDS: u32 = u32::from_be_bytes(*b"send");
pub const PADDING: u32 = u32::from_be_bytes(*b"padd");

pub const FAR_ENTRY_BYTES: usize = 16;
/// How far from a block's start an address may be, for any instruction in the block to compute it.
const NEAR: usize = (1 << 31) - (1 << 27);

/// One place that needs an address.
#[derive(Clone, Copy)]
pub struct Fixup {
    /// For a branch, the offset of the instruction. Otherwise that of the bytes to change.
    pub offset: usize,
    pub form: Form,
    pub target: Target,
    /// What to add to the target's address.
    pub addend: i64,
}

/// What a fixup refers to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Target {
    Function(FuncId),
    Data(DataId),
    LibCall(LibCall),
    /// An offset in the function that has the fixup.
    Own(u32),
    /// The send that was declared with this number.
    Send(u32),
    /// Nothing: the fixup is of a call that only reserves some bytes. See `padding.rs`.
    Padding,
}

/// How an address is put into the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Absolute64,
    Absolute32,
    Call,
    Jump,
    /// x86-64: the distance in a `lea`, which becomes a load if the target is far.
    Lea,
    /// x86-64: the distance in any other instruction, which must reach.
    Relative,
    /// x86-64: the distance to a word that holds the address.
    RelativeToWord,
    /// aarch64: an `adrp`. With `of_word`, or if the target is far, it gives the page of a word that
    /// holds the address.
    Page {
        of_word: bool,
    },
    /// aarch64: the `add` or the load that follows that `adrp`.
    InPage {
        of_word: bool,
    },
}

impl Form {
    pub fn is_branch(self) -> bool {
        matches!(self, Form::Call | Form::Jump)
    }

    pub fn may_need_far_entry(self) -> bool {
        !matches!(self, Form::Absolute64 | Form::Absolute32 | Form::Relative)
    }
}

impl Target {
    /// The target of a relocation in the function `owner`, or in a data object. An error is the reason
    /// why it is not supported.
    pub fn new(name: &ModuleRelocTarget, owner: Option<FuncId>) -> Result<Target, String> {
        Ok(match *name {
            ModuleRelocTarget::User { namespace: FUNCTIONS, index } => {
                Target::Function(FuncId::from_u32(index))
            }
            ModuleRelocTarget::User { namespace: DATA, index } => {
                Target::Data(DataId::from_u32(index))
            }
            ModuleRelocTarget::User { namespace: SENDS, index } => Target::Send(index),
            ModuleRelocTarget::User { namespace: PADDING, .. } => Target::Padding,
            ModuleRelocTarget::LibCall(libcall) => Target::LibCall(libcall),
            ModuleRelocTarget::FunctionOffset(id, offset) if Some(id) == owner => {
                Target::Own(offset)
            }
            _ => return Err(format!("it refers to {name}, which is not a name of the module's")),
        })
    }
}

impl Fixup {
    /// The fixup for a relocation in `bytes`, which are those of the function `owner` or of a data
    /// object. An error is the reason why it is not supported.
    pub fn new(reloc: &ModuleReloc, bytes: &[u8], owner: Option<FuncId>) -> Result<Fixup, String> {
        let mut offset = reloc.offset as usize;
        let mut addend = reloc.addend;
        let len = if reloc.kind == Reloc::Abs8 { 8 } else { 4 };
        if offset + len > bytes.len() {
            return Err(format!("it has a relocation at offset {offset}, which is past its end"));
        }
        let form = match reloc.kind {
            Reloc::Abs8 => Some(Form::Absolute64),
            Reloc::Abs4 => Some(Form::Absolute32),
            kind if IS_X86_64 => {
                // Cranelift counts a distance from its own first byte, and the processor from its end.
                addend = addend.wrapping_add(4);
                x86_64_form(kind, &bytes[..offset])
            }
            kind => aarch64_form(kind, read32(bytes, offset)),
        };
        let form =
            form.ok_or_else(|| format!("the relocation {:?} is not supported", reloc.kind))?;
        if IS_X86_64 && form.is_branch() {
            offset -= 1;
        }
        let target = Target::new(&reloc.name, owner)?;
        if matches!(target, Target::Send(_) | Target::Padding) && !(form.is_branch() && addend == 0)
        {
            return Err("a send can only be called, and has no address".into());
        }
        Ok(Fixup { offset, form, target, addend })
    }

    /// Puts `address` in `bytes`, which will be at `start`. `far_entry` is the offset of the target's
    /// far entry, if the form may need one. Returns false if the address does not fit.
    pub fn apply(
        &self,
        bytes: &mut [u8],
        start: usize,
        address: usize,
        far_entry: Option<usize>,
    ) -> bool {
        let offset = self.offset;
        let here = start + offset;
        let is_near = address.abs_diff(start) < NEAR;
        // Fills in the far entry, and gives the address of its word.
        let word = |bytes: &mut [u8]| {
            let entry = far_entry.expect("a far entry for each form that may need one");
            bytes[entry..entry + 8].copy_from_slice(&JUMP_THROUGH_NEXT_WORD);
            bytes[entry + 8..entry + 16].copy_from_slice(&address.to_le_bytes());
            start + entry + 8
        };
        match self.form {
            Form::Absolute64 => bytes[offset..offset + 8].copy_from_slice(&address.to_le_bytes()),
            Form::Absolute32 => match u32::try_from(address) {
                Ok(short) => write32(bytes, offset, short),
                Err(_) => return false,
            },
            Form::Call | Form::Jump => {
                if !isa::aim_branch(bytes, offset, distance(here, address)) {
                    let jump = word(bytes) - JUMP_THROUGH_NEXT_WORD.len();
                    return isa::aim_branch(bytes, offset, distance(here, jump));
                }
            }
            Form::Relative => return write_distance(bytes, offset, distance(here, address)),
            Form::Lea if is_near => return write_distance(bytes, offset, distance(here, address)),
            Form::Lea | Form::RelativeToWord => {
                if self.form == Form::Lea {
                    bytes[offset - 2] = X86_64_LOAD;
                }
                let word = word(bytes);
                return write_distance(bytes, offset, distance(here, word));
            }
            Form::Page { of_word } => {
                let place = if of_word || !is_near { word(bytes) } else { address };
                let pages = distance(here >> 12, place >> 12) as u32;
                let adrp = read32(bytes, offset) & 0x9f00_001f;
                write32(bytes, offset, adrp | (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5);
            }
            Form::InPage { of_word } => {
                let registers = read32(bytes, offset) & 0x3ff;
                let instruction = if of_word || !is_near {
                    AARCH64_LOAD | (word(bytes) as u32 & 0xfff) >> 3 << 10
                } else {
                    AARCH64_ADD | (address as u32 & 0xfff) << 10
                };
                write32(bytes, offset, instruction | registers);
            }
        }
        true
    }
}

/// The opcodes of `lea` and of the `mov` that loads.
const X86_64_LEA: u8 = 0x8d;
const X86_64_LOAD: u8 = 0x8b;
/// `add xd, xn, #0` and `ldr xd, [xn]`, with both registers zero.
const AARCH64_ADD: u32 = 0x9100_0000;
const AARCH64_LOAD: u32 = 0xf940_0000;

/// The form of a relocation that comes after the bytes `before`. Cranelift has one kind for calls,
/// jumps and `lea`, so only the opcode tells those apart.
fn x86_64_form(kind: Reloc, before: &[u8]) -> Option<Form> {
    Some(match (kind, before) {
        (Reloc::X86CallPCRel4 | Reloc::X86CallPLTRel4, [.., 0xe8]) => Form::Call,
        (Reloc::X86CallPCRel4 | Reloc::X86CallPLTRel4, [.., 0xe9]) => Form::Jump,
        (Reloc::X86CallPCRel4, [.., X86_64_LEA, _]) => Form::Lea,
        (Reloc::X86CallPCRel4 | Reloc::X86PCRel4, _) => Form::Relative,
        (Reloc::X86GOTPCRel4, _) => Form::RelativeToWord,
        _ => return None,
    })
}

fn aarch64_form(kind: Reloc, instruction: u32) -> Option<Form> {
    let links = instruction >> 31 == 1;
    Some(match kind {
        Reloc::Arm64Call if links => Form::Call,
        Reloc::Arm64Call => Form::Jump,
        Reloc::Aarch64AdrPrelPgHi21 => Form::Page { of_word: false },
        Reloc::Aarch64AddAbsLo12Nc => Form::InPage { of_word: false },
        Reloc::Aarch64AdrGotPage21 => Form::Page { of_word: true },
        Reloc::Aarch64Ld64GotLo12Nc => Form::InPage { of_word: true },
        _ => return None,
    })
}

pub fn distance(from: usize, to: usize) -> i64 {
    to.wrapping_sub(from) as i64
}

/// Writes an x86-64 instruction's distance at `offset`. `from_field` counts from there, and not from
/// the instruction's end. Returns false if it does not fit.
fn write_distance(bytes: &mut [u8], offset: usize, from_field: i64) -> bool {
    let Ok(from_end) = i32::try_from(from_field.wrapping_sub(4)) else { return false };
    write32(bytes, offset, from_end.cast_unsigned());
    true
}
