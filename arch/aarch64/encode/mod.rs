//! A small assembler, with labels, and with sequences of instructions for operands of any size.
//!
//! A branch is emitted as a placeholder, which [`Assembler::fix_up`] fills in for a given address.
#![forbid(unsafe_code)]

pub mod instruction;

pub use instruction::{JumpCondition, Op, Transfer};
use instruction::{Move, ZERO};

use crate::arch::Branch;
use crate::stubs::key::Width;
use crate::stubs::program::Size;

/// A register's hardware number.
pub type Reg = u8;

/// A place in the code. Branches can name it before it is [bound](Assembler::bind).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(usize);

/// Where a branch goes: to a place in the code, or to an address outside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JumpTarget {
    Label(Label),
    Address(u64),
}

/// A branch that has yet to be filled in.
struct Reference {
    position: usize,
    kind: BranchKind,
    target: JumpTarget,
}

#[derive(Clone, Copy)]
enum BranchKind {
    /// A jump, with or without a condition.
    Jump(Option<JumpCondition>),
    Call,
}

/// Assembles one routine at a time, and reuses its buffers for the next.
#[derive(Default)]
pub struct Assembler {
    bytes: Vec<u8>,
    references: Vec<Reference>,
    /// The offset at which each label has been bound.
    labels: Vec<Option<usize>>,
}

impl Assembler {
    /// Starts a new routine.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.references.clear();
        self.labels.clear();
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Makes a label that is not yet bound.
    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// Puts `label` at the next instruction.
    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some(self.bytes.len());
    }

    /// Appends one instruction.
    pub fn emit(&mut self, encoded: u32) {
        self.bytes.extend_from_slice(&encoded.to_le_bytes());
    }

    /// Emits a move, unless it would do nothing.
    pub fn mov(&mut self, to: Reg, from: Reg) {
        if to != from {
            self.emit(instruction::registers(Op::Orr, to, ZERO, from, 0));
        }
    }

    /// Moves `value` into a register, in one to four instructions.
    ///
    /// The first move sets 16 bits, and fills the rest with zeros or with ones. Each other 16 bits
    /// that differ from that filler take one more move.
    pub fn constant(&mut self, to: Reg, value: u64) {
        let half = |index: u8| (value >> (16 * index)) as u16;
        let differing_from = |filler: u16| (0..4).filter(move |&index| half(index) != filler);
        let (first_move, filler) = if differing_from(u16::MAX).count() < differing_from(0).count() {
            (Move::Inverted, u16::MAX)
        } else {
            (Move::Zeroing, 0)
        };
        if differing_from(filler).count() > 1
            && let Some(as_bitmask) = instruction::immediate(Op::Orr, to, ZERO, value)
        {
            return self.emit(as_bitmask);
        }
        let mut indexes = differing_from(filler);
        let first = indexes.next().unwrap_or(0);
        self.emit(instruction::move_half(first_move, to, half(first) ^ filler, first));
        for index in indexes {
            self.emit(instruction::move_half(Move::Keeping, to, half(index), index));
        }
    }

    /// Emits `to = from op value`. A `value` that fits no immediate is first built in `via`.
    pub fn op(&mut self, op: Op, to: Reg, from: Reg, value: u64, via: Reg) {
        if let Some(encoded) = instruction::immediate(op, to, from, value) {
            return self.emit(encoded);
        }
        self.constant(via, value);
        self.emit(instruction::registers(op, to, from, via, 0));
    }

    /// Loads from `base + offset`. An `offset` that fits no immediate is first built in `via`.
    pub fn load(&mut self, width: Width, to: Reg, base: Reg, offset: i64, via: Reg) {
        self.transfer(Transfer::Load, width.into(), to, base, offset, via);
    }

    /// As [`load`](Self::load), for a load or a store of the register `t`.
    pub fn transfer(
        &mut self,
        way: Transfer,
        size: Size,
        t: Reg,
        base: Reg,
        offset: i64,
        via: Reg,
    ) {
        if let Some(encoded) = instruction::transfer(way, size, t, base, offset) {
            return self.emit(encoded);
        }
        self.constant(via, offset as u64);
        self.emit(instruction::transfer_indexed(way, size, t, base, via));
    }

    pub fn jump(&mut self, target: JumpTarget) {
        self.refer(BranchKind::Jump(None), target);
    }

    pub fn jump_if(&mut self, condition: JumpCondition, target: JumpTarget) {
        self.refer(BranchKind::Jump(Some(condition)), target);
    }

    /// Calls `address`, which must be within 128 MiB.
    pub fn call(&mut self, address: u64) {
        self.refer(BranchKind::Call, JumpTarget::Address(address));
    }

    /// Fills in the branches for the address `at`. Returns whether all of them reach.
    #[must_use]
    pub fn fix_up(&mut self, at: u64) -> bool {
        for &Reference { position, kind, target } in &self.references {
            let offset = match target {
                JumpTarget::Label(label) => self.labels[label.0].expect("a bound label") as u64,
                JumpTarget::Address(address) => address.wrapping_sub(at),
            };
            let distance = offset.wrapping_sub(position as u64) as i64;
            let encoded = match kind {
                BranchKind::Jump(condition) => branch(condition, distance),
                BranchKind::Call => instruction::branch(Branch::Call, distance),
            };
            let Some(encoded) = encoded else { return false };
            self.bytes[position..][..4].copy_from_slice(&encoded.to_le_bytes());
        }
        true
    }

    /// Emits the placeholder for a branch.
    fn refer(&mut self, kind: BranchKind, target: JumpTarget) {
        self.references.push(Reference { position: self.bytes.len(), kind, target });
        self.emit(instruction::TRAP);
    }
}

/// The encoding of a jump over `distance`, with or without a condition, if it reaches.
pub fn branch(condition: Option<JumpCondition>, distance: i64) -> Option<u32> {
    match condition {
        Some(condition) => instruction::branch_if(condition, distance),
        None => instruction::branch(Branch::Jump, distance),
    }
}
