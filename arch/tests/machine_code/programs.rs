//! Random handlers. They store only to one region, and jump only to callees.

use fastrand::Rng;

use super::random::{self, pick};
use super::space::{CALLEES, Space};
use crate::arch::Abi;
use crate::stubs::action::{Operand, Role};
use crate::stubs::plan::Registers;
use crate::stubs::program::{Access, CheckedProgram, MAX_NODES, Node, NodeId, Output, Size};

pub const REGION_BYTES: u64 = 512;

/// A handler whose first operand points to the middle of `region`, whose second is a callee, and whose
/// offset is small. Its values may be too many for the convention.
pub fn program(
    rng: &mut Rng,
    space: &Space,
    abi: &Abi,
    registers: &Registers,
    region: u64,
    field_offset: i32,
) -> CheckedProgram {
    loop {
        let mut builder = ProgramBuilder {
            rng,
            space,
            abi,
            registers,
            region,
            field_offset,
            nodes: Vec::new(),
            any: Vec::new(),
        };
        let program = builder.program();
        if program.nodes.len() <= MAX_NODES {
            return program;
        }
    }
}

struct ProgramBuilder<'a> {
    rng: &'a mut Rng,
    space: &'a Space,
    abi: &'a Abi,
    registers: &'a Registers,
    region: u64,
    field_offset: i32,
    nodes: Vec<Node>,
    /// The values so far, to be used again.
    any: Vec<NodeId>,
}

impl ProgramBuilder<'_> {
    fn program(&mut self) -> CheckedProgram {
        let stores =
            (0..pick(self.rng, &[0, 0, 1, 1, 2, 4])).map(|_| (self.access(1), self.value(2)));
        let stores = Vec::from_iter(stores);
        let target = self.rng.bool().then(|| self.callee());
        let mut outputs = match target {
            None => vec![Output::Result],
            Some(_) => {
                vec![Output::Data, Output::Argument(0), Output::Argument(1), Output::Argument(2)]
            }
        };
        self.rng.shuffle(&mut outputs);
        outputs.truncate(pick(self.rng, &[0, 1, 1, 1, 2, 4]));
        outputs.sort_by_key(|&it| self.registers.of(it));
        outputs.dedup_by_key(|it| self.registers.of(*it));
        self.rng.shuffle(&mut outputs);
        let outputs = outputs.into_iter().map(|output| (output, self.value(2))).collect();
        let (nodes, roles) = (self.nodes.clone().into(), [Role::Plain; 2]);
        CheckedProgram { nodes, stores: stores.into(), outputs, target, roles }
    }

    fn add(&mut self, node: Node) -> NodeId {
        let known = self.nodes.iter().position(|&it| it == node);
        self.nodes.extend(known.is_none().then_some(node));
        let id = known.unwrap_or(self.nodes.len() - 1) as NodeId;
        self.any.push(id);
        id
    }

    fn value(&mut self, depth: u8) -> NodeId {
        let bits = pick(self.rng, &[0, 1, 9, 32, 63]);
        let node = match self.rng.u8(..if depth == 0 { 6 } else { 13 }) {
            0 if !self.any.is_empty() => return pick(self.rng, &self.any),
            0 | 1 => Node::Argument(self.rng.usize(..self.registers.arguments.len())),
            2 => Node::Constant(random::word(self.rng)),
            3 => Node::Operand(pick(self.rng, &[Operand::First, Operand::Second, Operand::Offset])),
            4 => Node::FieldBase,
            5 => {
                let mut pinned = random::usable_registers(self.abi);
                pinned.retain(|it| !self.registers.scratch.contains(it));
                Node::Pinned(pick(self.rng, &pinned))
            }
            6 => Node::Add(self.value(depth - 1), self.value(depth - 1)),
            7 => Node::And(self.value(depth - 1), self.value(depth - 1)),
            8 => Node::ShiftLeft(self.value(depth - 1), bits),
            9 => Node::ShiftRight(self.value(depth - 1), bits),
            10 => Node::Load(Access {
                size: self.size(),
                base: self.add(Node::FieldBase),
                offset: self.field_offset,
            }),
            _ => Node::Load(self.access(depth - 1)),
        };
        self.add(node)
    }

    fn size(&mut self) -> Size {
        pick(self.rng, &[Size::Bits8, Size::Bits32, Size::Bits64, Size::Bits64])
    }

    /// Somewhere in the region.
    fn access(&mut self, depth: u8) -> Access {
        let middle = self.region + REGION_BYTES / 2;
        let mut base = match self.rng.u8(..3) {
            0 => self.add(Node::Constant(middle)),
            1 => self.add(Node::Operand(Operand::First)),
            _ => self.loaded(middle),
        };
        let mut offset = self.rng.i32(-16..=16);
        for _ in 0..self.rng.u8(..3) {
            let addend = match self.rng.u8(..3) {
                0 => Node::Operand(Operand::Offset),
                1 => Node::And(self.value(depth), self.add(Node::Constant(0x3f))),
                _ => {
                    let far = random::offset(self.rng) / 4;
                    offset += far;
                    Node::Constant(-i64::from(far) as u64)
                }
            };
            let addend = self.add(addend);
            let sum = pick(self.rng, &[Node::Add(base, addend), Node::Add(addend, base)]);
            base = self.add(sum);
        }
        Access { size: self.size(), base, offset }
    }

    fn loaded(&mut self, word: u64) -> NodeId {
        let offset = random::offset(self.rng);
        let base = self.add(Node::Constant(self.space.pointer_to(offset.into(), word)));
        self.add(Node::Load(Access { size: Size::Bits64, base, offset }))
    }

    fn callee(&mut self) -> NodeId {
        let code = self.space.callee(self.rng.u64(1..=CALLEES));
        match self.rng.u8(..3) {
            0 => self.add(Node::Constant(code)),
            1 => self.add(Node::Operand(Operand::Second)),
            _ => self.loaded(code),
        }
    }
}
