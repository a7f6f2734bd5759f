//! Templates: stubs with one guard, which are encoded once and then copied with other constants.
//!
//! Most misses make such a stub. Choosing and encoding its instructions is slow: without templates,
//! a miss takes 35 to 45% longer.
//!
//! A template is not written by hand. It is a stub that was assembled in the ordinary way, with a
//! *hole* wherever one of its [`TemplateWords`] was found:
//!
//! ```text
//! cmp  dword [rdi + 4], <compared>
//! je   <callee>
//! jmp  <miss>
//! ```
//!
//! It can serve any later stub of the family that has the same [`Form`].
#![forbid(unsafe_code)]

use super::encode::{Assembler, EncodedConstant};
use crate::stubs::action::{Action, Handler};
use crate::stubs::plan::OriginSource;

/// The length of the longest stub that is kept as a template.
const MAX_BYTES: usize = 64;
const MAX_HOLES: usize = 12;
/// The most templates that are kept for a family. Its stubs take few forms, unless they load fields
/// at many offsets.
const KEPT: usize = 8;

/// The words that differ between the stubs of one template.
#[derive(Clone, Copy, Default)]
pub struct TemplateWords {
    /// The word that the guard compares with.
    compared: u64,
    /// The action's second operand: the data word of a call, or a constant to return.
    operand: u64,
    callee: u64,
    miss: u64,
}

/// Everything but the [`TemplateWords`] on which the instructions of a stub depend, within one
/// family. It is packed into one word, so that finding a template is quick:
///
/// ```text
/// | offset: 32 | prefix's room: 16 | operand's encodings: 5 | compared word's encodings: 3 |
/// | handler: 6 | origin: 1 | 0 |
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Form(u64);

impl Form {
    /// The form and the words of the stub that compares with `compared`, and takes `action` or
    /// jumps to `miss`. `prefix_room` is zero unless the stub is a prefix.
    ///
    /// The caller has checked that nothing else shapes the code. So `compared` is not zero, which
    /// has a test of its own; both addresses are near; and the handler is a built-in one, which
    /// does no arithmetic on its words.
    #[inline]
    pub fn of(
        compared: u64,
        action: Action,
        miss: u64,
        origin: OriginSource,
        prefix_room: u8,
    ) -> (Form, TemplateWords) {
        let Action { handler, offset, words: [callee, operand] } = action;
        // The offset is added to other offsets in the code, so it cannot be a hole.
        let bits = u64::from(offset as u32) << 32
            | u64::from(prefix_room) << 16
            | encodings(operand) << 11
            | encodings(compared) << 8
            | (handler.index() as u64) << 2
            | (origin as u64) << 1;
        (Form(bits), TemplateWords { compared, operand, callee, miss })
    }

    /// Whether the handler uses the action's second operand.
    fn has_operand(self) -> bool {
        let handler_index = (self.0 >> 2 & 0x3f) as usize;
        handler_index == Handler::CALL_WITH.index() || handler_index == Handler::CONSTANT.index()
    }
}

/// A bit for each kind of short immediate that can hold `word`.
#[inline]
fn encodings(word: u64) -> u64 {
    u64::from(i8::try_from(word as i32).is_ok())
        | u64::from(u32::try_from(word).is_ok()) << 1
        | u64::from(i32::try_from(word as i64).is_ok()) << 2
}

/// Which of the [`TemplateWords`] goes into a hole.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HoleKind {
    Compared,
    Operand,
    Callee,
    Miss,
}

/// The bytes of a template that one word is written to.
#[derive(Clone, Copy)]
struct Hole {
    kind: HoleKind,
    /// The offset just past the hole.
    end: u8,
    /// The length of the hole.
    bytes: u8,
}

/// The code of one stub, and where its holes are.
pub struct Template {
    form: Form,
    /// The first `len` bytes are the stub, as it was last filled in.
    code: [u8; MAX_BYTES],
    len: u8,
    holes: [Hole; MAX_HOLES],
    hole_count: u8,
}

impl Template {
    /// Makes a template of the stub with `words` that `assembler` has just fixed up.
    ///
    /// The holes are found by their values. So the result is `None` if a word happens to equal
    /// another constant in the code, or cannot be found, as when it is in a literal.
    fn cut(form: Form, words: TemplateWords, assembler: &Assembler) -> Option<Template> {
        if assembler.has_literals() {
            return None;
        }
        let mut holes = Vec::new();
        for (end, constant) in assembler.constants() {
            let (kind, bytes) = match constant {
                EncodedConstant::Address(_) if words.callee == words.miss => return None,
                EncodedConstant::Address(to) if to == words.callee => (HoleKind::Callee, 4),
                EncodedConstant::Address(to) if to == words.miss => (HoleKind::Miss, 4),
                EncodedConstant::Address(_) => return None,
                EncodedConstant::Immediate { value, bytes } => {
                    let is_low_part_of = |word: u64| (word ^ value) << (64 - 8 * bytes) == 0;
                    let is_compared = is_low_part_of(words.compared);
                    let is_operand = form.has_operand() && is_low_part_of(words.operand);
                    if is_compared && is_operand {
                        return None;
                    } else if is_compared {
                        (HoleKind::Compared, bytes)
                    } else if is_operand {
                        (HoleKind::Operand, bytes)
                    } else {
                        continue;
                    }
                }
            };
            holes.push(Hole { kind, end: end.try_into().ok()?, bytes });
        }
        let count = |kind| holes.iter().filter(|hole| hole.kind == kind).count();
        if count(HoleKind::Compared) != 1
            || count(HoleKind::Operand) != usize::from(form.has_operand())
        {
            return None;
        }
        Template::new(form, assembler.bytes(), &holes)
    }

    /// A template with a copy of `code` and of one or more `holes`, if they fit.
    fn new(form: Form, code: &[u8], holes: &[Hole]) -> Option<Template> {
        let mut template = Template {
            form,
            code: [0; MAX_BYTES],
            len: code.len() as u8,
            holes: [holes[0]; MAX_HOLES],
            hole_count: holes.len() as u8,
        };
        template.code.get_mut(..code.len())?.copy_from_slice(code);
        template.holes.get_mut(..holes.len())?.copy_from_slice(holes);
        Some(template)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.code[..self.len.into()]
    }

    /// Turns the template's code into the stub with `words`, for the address `at`. Returns whether
    /// its branches reach.
    #[inline]
    pub fn fill(&mut self, words: &TemplateWords, at: u64) -> bool {
        let mut all_reach = true;
        for &Hole { kind, end, bytes } in &self.holes[..self.hole_count.into()] {
            let mut relative = |target: u64| {
                let distance = target.wrapping_sub(at).wrapping_sub(end.into());
                all_reach &= i32::try_from(distance as i64).is_ok();
                distance
            };
            let value = match kind {
                HoleKind::Compared => words.compared,
                HoleKind::Operand => words.operand,
                HoleKind::Callee => relative(words.callee),
                HoleKind::Miss => relative(words.miss),
            };
            let before = &mut self.code[..end.into()];
            match bytes {
                4 => *before.last_chunk_mut().expect("a hole") = (value as u32).to_le_bytes(),
                8 => *before.last_chunk_mut().expect("a hole") = value.to_le_bytes(),
                _ => *before.last_mut().expect("a hole") = value as u8,
            }
        }
        all_reach
    }
}

/// The templates of one family.
#[derive(Default)]
pub struct Templates {
    all: Vec<Template>,
    /// The index of the template that was replaced last. When the list is full, each is replaced in
    /// turn.
    replaced: usize,
}

impl Templates {
    /// The index of the template for `form`, if there is one.
    #[inline]
    pub fn find(&self, form: Form) -> Option<usize> {
        self.all.iter().position(|template| template.form == form)
    }

    #[inline]
    pub fn get(&self, index: usize) -> &Template {
        &self.all[index]
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> &mut Template {
        &mut self.all[index]
    }

    /// Keeps the stub that `assembler` has just fixed up, if it can serve as a template.
    pub fn learn(&mut self, form: Form, words: TemplateWords, assembler: &Assembler) {
        let Some(template) = Template::cut(form, words, assembler) else { return };
        if self.all.len() < KEPT {
            self.all.reserve_exact(1);
            self.all.push(template);
        } else {
            self.replaced = (self.replaced + 1) % KEPT;
            self.all[self.replaced] = template;
        }
    }
}
