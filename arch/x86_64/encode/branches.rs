//! The part of the assembler that deals with distances: it chooses the lengths of branches, and
//! fills in where they go.

use super::{Assembler, EncodedConstant, JumpCondition, JumpTarget, MachineOperand};
use crate::arch::x86_64::site::TRAP_BYTE;

/// How a [`Reference`] is encoded. A branch with no condition is a `jmp`.
#[derive(Clone, Copy)]
enum Encoding {
    /// A branch with an 8-bit distance.
    Short(Option<JumpCondition>),
    /// A branch with a 32-bit distance.
    Long(Option<JumpCondition>),
    /// A call, which has a 32-bit distance.
    Call,
    /// The last four bytes of an instruction that is already in the buffer.
    Displacement,
}

impl Encoding {
    /// How many bytes the reference adds to those in the buffer.
    fn len(self) -> usize {
        match self {
            Encoding::Short(_) => 2,
            Encoding::Long(None) | Encoding::Call => 5,
            Encoding::Long(Some(_)) => 6,
            Encoding::Displacement => 0,
        }
    }
}

/// A branch, or an operand that is relative to `rip`, whose distance has yet to be filled in.
#[derive(Clone, Copy)]
pub(super) struct Reference {
    /// Where it belongs in the encoder's buffer, which has no branches.
    position: usize,
    encoding: Encoding,
    target: JumpTarget,
    /// The total length of the branches up to and including this one. [`Assembler::relax`] sets it.
    inserted: usize,
}

impl Reference {
    /// The offset of its end in the finished code, from which its distance counts.
    fn end(self) -> usize {
        self.position + self.inserted
    }
}

/// A place in the code, in a form that stays right as branches change their lengths.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    /// The offset in the encoder's buffer.
    position: usize,
    /// How many references come before the place.
    references: usize,
}

impl Assembler {
    pub fn jump(&mut self, target: JumpTarget) {
        self.branch(None, target);
    }

    pub fn jump_if(&mut self, condition: JumpCondition, target: JumpTarget) {
        self.branch(Some(condition), target);
    }

    /// Calls `address`, which must be within 2 GiB.
    pub fn call(&mut self, address: u64) {
        self.refer(Encoding::Call, JumpTarget::Address(address));
    }

    /// Notes a branch. One to a label starts out short. One to an address is always long, so that
    /// the length of the code does not depend on where it is placed.
    fn branch(&mut self, condition: Option<JumpCondition>, target: JumpTarget) {
        let encoding = match target {
            JumpTarget::Label(_) => Encoding::Short(condition),
            JumpTarget::Address(_) | JumpTarget::Literal(_) => Encoding::Long(condition),
        };
        self.refer(encoding, target);
    }

    /// Notes an operand of the latest instruction, if it is relative to `rip`.
    pub(super) fn note_if_relative(&mut self, operand: MachineOperand) {
        if let MachineOperand::Relative(target) = operand {
            self.refer(Encoding::Displacement, target);
        }
    }

    fn refer(&mut self, encoding: Encoding, target: JumpTarget) {
        self.references.push(Reference { position: self.position, encoding, target, inserted: 0 });
    }

    /// Gives every branch its shortest encoding, and returns the length of the code with its
    /// literals.
    pub fn relax(&mut self) -> usize {
        // Lengthening one branch can put another out of reach, so this repeats until none changes.
        loop {
            let mut inserted = 0;
            for reference in &mut self.references {
                inserted += reference.encoding.len();
                reference.inserted = inserted;
            }
            if !self.lengthen_far_branches() {
                break;
            }
        }
        if self.has_literals() {
            self.literal_offset(self.literals.len())
        } else {
            self.offset(self.mark())
        }
    }

    /// The length of the first instruction, once [`relax`](Self::relax) has run. It is zero if
    /// there is none.
    pub fn first_instruction_len(&self) -> usize {
        match self.references.first() {
            Some(branch) if branch.position == 0 => branch.encoding.len(),
            _ => self.first_len,
        }
    }

    /// Makes long each short branch that does not reach. Returns whether there was one.
    fn lengthen_far_branches(&mut self) -> bool {
        let mut has_changed = false;
        for index in 0..self.references.len() {
            let reference = self.references[index];
            if let Encoding::Short(condition) = reference.encoding
                && i8::try_from(self.distance(reference, 0)).is_err()
            {
                self.references[index].encoding = Encoding::Long(condition);
                has_changed = true;
            }
        }
        has_changed
    }

    /// Finishes the code for the address `at`, once [`relax`](Self::relax) has run. Returns whether
    /// every reference reaches its target.
    #[must_use]
    pub fn fix_up(&mut self, at: u64) -> bool {
        let mut all_reach = true;
        let buffer = self.encoder.take_buffer();
        let mut copied = 0;
        self.finished.clear();
        for &reference in &self.references {
            self.finished.extend_from_slice(&buffer[copied..reference.position]);
            copied = reference.position;
            let distance = self.distance(reference, at);
            all_reach &= i32::try_from(distance).is_ok();
            append_reference(&mut self.finished, reference.encoding, distance as i32);
        }
        self.finished.extend_from_slice(&buffer[copied..]);
        self.encoder.set_buffer(buffer);
        for literal in &self.literals {
            self.finished.resize(self.finished.len().next_multiple_of(8), TRAP_BYTE);
            self.finished.extend_from_slice(&literal.to_le_bytes());
        }
        all_reach
    }

    /// The immediates and the addresses in the finished code, each after the offset of its end.
    /// Literals are not among them.
    pub fn constants(&self) -> impl Iterator<Item = (usize, EncodedConstant)> {
        let immediates =
            self.immediates.iter().map(|&(end, immediate)| (self.offset(end), immediate));
        let addresses = self.references.iter().filter_map(|reference| match reference.target {
            JumpTarget::Address(address) => {
                Some((reference.end(), EncodedConstant::Address(address)))
            }
            JumpTarget::Label(_) | JumpTarget::Literal(_) => None,
        });
        immediates.chain(addresses)
    }

    /// The place of the next instruction.
    pub(super) fn mark(&self) -> Mark {
        Mark { position: self.position, references: self.references.len() }
    }

    /// The offset of `mark` in the finished code.
    fn offset(&self, mark: Mark) -> usize {
        mark.position + self.references[..mark.references].last().map_or(0, |last| last.inserted)
    }

    /// The offset of a literal in the finished code.
    fn literal_offset(&self, index: usize) -> usize {
        self.offset(self.mark()).next_multiple_of(8) + 8 * index
    }

    /// The distance from the end of `reference` to its target, if the code is at the address `at`.
    fn distance(&self, reference: Reference, at: u64) -> i64 {
        let offset = match reference.target {
            JumpTarget::Label(label) => {
                self.offset(self.labels[label.0].expect("a bound label")) as u64
            }
            JumpTarget::Address(address) => address.wrapping_sub(at),
            JumpTarget::Literal(index) => self.literal_offset(index) as u64,
        };
        offset.wrapping_sub(reference.end() as u64) as i64
    }
}

/// Appends a branch to `code`, or fills in the distance with which `code` ends.
fn append_reference(code: &mut Vec<u8>, encoding: Encoding, distance: i32) {
    let [a, b, c, d] = distance.to_le_bytes();
    match encoding {
        Encoding::Short(None) => code.extend([0xeb, a]),
        Encoding::Short(Some(JumpCondition(bits))) => code.extend([0x70 | bits, a]),
        Encoding::Long(None) => code.extend([0xe9, a, b, c, d]),
        Encoding::Long(Some(JumpCondition(bits))) => code.extend([0x0f, 0x80 | bits, a, b, c, d]),
        Encoding::Call => code.extend([0xe8, a, b, c, d]),
        Encoding::Displacement => *code.last_chunk_mut().expect("an instruction") = [a, b, c, d],
    }
}
