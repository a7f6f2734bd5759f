//! A small assembler: labels, and the instruction sequences for operands of any size.
#![forbid(unsafe_code)]

pub mod instruction;

use instruction::ZERO;
pub use instruction::{Condition, Op, Transfer};

use crate::arch::Branch;
use crate::stubs::key::Width;
use crate::stubs::program::Size;

/// A register's hardware number.
pub type Reg = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Label(Label),
    Address(u64),
}

struct Reference {
    position: usize,
    condition: Option<Condition>,
    target: Target,
}

#[derive(Default)]
pub struct Assembler {
    bytes: Vec<u8>,
    references: Vec<Reference>,
    labels: Vec<Option<usize>>,
}

impl Assembler {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.references.clear();
        self.labels.clear();
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some(self.bytes.len());
    }

    pub fn emit(&mut self, encoded: u32) {
        self.bytes.extend_from_slice(&encoded.to_le_bytes());
    }

    pub fn mov(&mut self, to: Reg, from: Reg) {
        if to != from {
            self.emit(instruction::registers(Op::Orr, to, ZERO, from, 0));
        }
    }

    /// Moves `value` in one to four instructions.
    pub fn constant(&mut self, to: Reg, value: u64) {
        use instruction::Move::{Inverted, Keeping, Zeroing};
        let halves = [0, 1, 2, 3].map(|index| (index, (value >> (16 * index)) as u16));
        let other_than = |filler| halves.into_iter().filter(move |&(_, half)| half != filler);
        let ones_fill_more = other_than(u16::MAX).count() < other_than(0).count();
        let (kind, filler) = if ones_fill_more { (Inverted, u16::MAX) } else { (Zeroing, 0) };
        let mut halves = other_than(filler);
        let (index, half) = halves.next().unwrap_or((0, filler));
        if halves.clone().next().is_some()
            && let Some(encoded) = instruction::immediate(Op::Orr, to, ZERO, value)
        {
            return self.emit(encoded);
        }
        self.emit(instruction::move_half(kind, to, half ^ filler, index));
        for (index, half) in halves {
            self.emit(instruction::move_half(Keeping, to, half, index));
        }
    }

    /// `to = from op value`. A `value` that no immediate holds goes through `via`.
    pub fn op(&mut self, op: Op, to: Reg, from: Reg, value: u64, via: Reg) {
        let encoded = instruction::immediate(op, to, from, value).unwrap_or_else(|| {
            self.constant(via, value);
            instruction::registers(op, to, from, via, 0)
        });
        self.emit(encoded);
    }

    /// Loads from `base + offset`. An `offset` that no immediate holds goes through `via`.
    pub fn load(&mut self, width: Width, to: Reg, base: Reg, offset: i64, via: Reg) {
        self.transfer(Transfer::Load, width.into(), to, base, offset, via);
    }

    /// As [`load`](Self::load), in either direction.
    pub fn transfer(
        &mut self,
        way: Transfer,
        size: Size,
        t: Reg,
        base: Reg,
        offset: i64,
        via: Reg,
    ) {
        let encoded = instruction::transfer(way, size, t, base, offset).unwrap_or_else(|| {
            self.constant(via, offset as u64);
            instruction::transfer_indexed(way, size, t, base, via)
        });
        self.emit(encoded);
    }

    pub fn jump(&mut self, target: Target) {
        self.refer(None, target);
    }

    pub fn jump_if(&mut self, condition: Condition, target: Target) {
        self.refer(Some(condition), target);
    }

    /// Fills in the branches for address `at`, and tells whether all of them reach.
    #[must_use]
    pub fn fix_up(&mut self, at: u64) -> bool {
        self.references.iter().all(|&Reference { position, condition, target }| {
            let offset = match target {
                Target::Label(label) => self.labels[label.0].expect("a bound label") as u64,
                Target::Address(address) => address.wrapping_sub(at),
            };
            let encoded = branch(condition, offset.wrapping_sub(position as u64) as i64);
            encoded
                .map(|encoded| self.bytes[position..][..4].copy_from_slice(&encoded.to_le_bytes()))
                .is_some()
        })
    }

    fn refer(&mut self, condition: Option<Condition>, target: Target) {
        self.references.push(Reference { position: self.bytes.len(), condition, target });
        self.emit(instruction::TRAP);
    }
}

/// A jump over `distance`, if one with this condition reaches.
pub fn branch(condition: Option<Condition>, distance: i64) -> Option<u32> {
    match condition {
        Some(condition) => instruction::branch_if(condition, distance),
        None => instruction::branch(Branch::Jump, distance),
    }
}
