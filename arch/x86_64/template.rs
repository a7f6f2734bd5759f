//! Stubs with one guard, encoded once for each form and then filled in.
//!
//! Most misses make such a stub, and choosing and encoding its instructions would be a third of
//! their time. Two stubs have the same instructions if their words take the same encodings.
#![forbid(unsafe_code)]

use super::encode::{Assembler, EncodedConstant};
use crate::stubs::action::{Action, Handler};
use crate::stubs::plan::Origin;

const MAX_BYTES: usize = 64;
const MAX_HOLES: usize = 12;
/// A family's stubs take few forms, but for the offsets of their fields.
const KEPT: usize = 8;

/// The words that differ between the stubs of one template.
#[derive(Clone, Copy, Default)]
pub struct TemplateWords {
    /// What the guard compares with.
    compared: u64,
    /// A data word or a constant.
    operand: u64,
    callee: u64,
    miss: u64,
}

/// Where a stub goes.
pub struct Setting {
    pub origin: Origin,
    /// Zero unless it is a prefix.
    pub prefix_room: u8,
}

/// Everything else that the instructions depend on, within one family.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Form(u64);

impl Form {
    /// `compared` is not zero, which is tested in another way, and both addresses are near. The handler
    /// is built in, and so does no arithmetic on its words.
    #[inline]
    pub fn of(
        compared: u64,
        action: Action,
        miss: u64,
        Setting { origin, prefix_room }: Setting,
    ) -> (Form, TemplateWords) {
        let Action { handler, offset, words: [callee, operand] } = action;
        // An offset is added to others, and is no word of its own.
        let rest = encodings(compared) << 8
            | encodings(operand) << 11
            | (handler.index() as u32) << 2
            | (origin as u32) << 1
            | u32::from(prefix_room) << 16;
        (
            Form(u64::from(offset as u32) << 32 | u64::from(rest)),
            TemplateWords { compared, operand, callee, miss },
        )
    }

    fn has_operand(self) -> bool {
        [Handler::CALL_WITH, Handler::CONSTANT]
            .map(|it| it.index() as u64)
            .contains(&(self.0 >> 2 & 7))
    }
}

/// Which of the short immediates can hold `word`.
#[inline]
fn encodings(word: u64) -> u32 {
    u32::from(i8::try_from(word as i32).is_ok())
        | u32::from(u32::try_from(word).is_ok()) << 1
        | u32::from(i32::try_from(word as i64).is_ok()) << 2
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HoleKind {
    Compared,
    Operand,
    Callee,
    Miss,
}

#[derive(Clone, Copy)]
struct Hole {
    word: HoleKind,
    end: u8,
    bytes: u8,
}

pub struct Template {
    form: Form,
    code: [u8; MAX_BYTES],
    len: u8,
    holes: [Hole; MAX_HOLES],
    hole_count: u8,
}

impl Template {
    /// From code that has just been linked. `None` unless each word can be told from all else in it.
    fn cut(form: Form, words: TemplateWords, assembler: &Assembler) -> Option<Template> {
        let mut holes = Vec::new();
        for (end, field) in assembler.constants()? {
            let holds = |word: u64, value: u64, bytes: u8| (word ^ value) << (64 - 8 * bytes) == 0;
            let (bytes, candidates) = match field {
                EncodedConstant::Address(to) => (
                    4,
                    [(HoleKind::Callee, to == words.callee), (HoleKind::Miss, to == words.miss)],
                ),
                EncodedConstant::Immediate { value, bytes } => (
                    bytes,
                    [
                        (HoleKind::Compared, holds(words.compared, value, bytes)),
                        (
                            HoleKind::Operand,
                            form.has_operand() && holds(words.operand, value, bytes),
                        ),
                    ],
                ),
            };
            match (candidates, field) {
                ([(word, true), (_, false)] | [(_, false), (word, true)], _) => {
                    holes.push(Hole { word, end: end.try_into().ok()?, bytes });
                }
                ([(_, false), (_, false)], EncodedConstant::Immediate { .. }) => {}
                _ => return None,
            }
        }
        let count = |word| holes.iter().filter(|hole| hole.word == word).count();
        if (count(HoleKind::Compared), count(HoleKind::Operand)) != (1, form.has_operand().into()) {
            return None;
        }
        let (bytes, first) = (assembler.bytes(), holes[0]);
        let (len, hole_count) = (bytes.len() as u8, holes.len() as u8);
        let mut template = Template { form, code: [0; _], len, holes: [first; _], hole_count };
        template.code.get_mut(..bytes.len())?.copy_from_slice(bytes);
        template.holes.get_mut(..holes.len())?.copy_from_slice(&holes);
        Some(template)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.code[..self.len.into()]
    }

    /// Makes this the stub with `words`, for address `at`. Returns whether its branches reach.
    #[inline]
    pub fn fill(&mut self, words: &TemplateWords, at: u64) -> bool {
        let mut all_reach = true;
        for &Hole { word, end, bytes } in &self.holes[..self.hole_count.into()] {
            let mut relative = |target: u64| {
                let distance = target.wrapping_sub(at).wrapping_sub(end.into());
                all_reach &= i32::try_from(distance as i64).is_ok();
                distance
            };
            let value = match word {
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

#[derive(Default)]
pub struct Templates {
    all: Vec<Template>,
    replaced: usize,
}

impl Templates {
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

    /// Keeps the stub that `assembler` has just linked, if it can serve as a template.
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
