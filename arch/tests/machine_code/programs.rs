//! Random handlers. They store only to one region, and jump only to callees.

use fastrand::Rng;

use super::random::{self, pick};
use super::space::{CALLEES, Space};
use crate::arch::Abi;
use crate::stubs::action::{Operand, Role};
use crate::stubs::plan::Registers;
use crate::stubs::program::{Access, CheckedProgram, MAX_NODES, Node, NodeId, Output, Size};

/// The size of the region, which is the only memory that a random handler stores to.
pub const REGION_BYTES: u64 = 512;

/// A random program. Its action must have a first operand that points to the middle of `region`, a
/// second that is a callee, and a small offset. It may have too many values for the convention.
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

/// Builds one program, from its stores and outputs back to the nodes that they need.
struct ProgramBuilder<'a> {
    rng: &'a mut Rng,
    space: &'a Space,
    abi: &'a Abi,
    registers: &'a Registers,
    region: u64,
    field_offset: i32,
    nodes: Vec<Node>,
    /// The nodes that have been asked for so far, from which some are used again.
    any: Vec<NodeId>,
}

impl ProgramBuilder<'_> {
    fn program(&mut self) -> CheckedProgram {
        let mut stores = Vec::new();
        for _ in 0..pick(self.rng, &[0, 0, 1, 1, 2, 4]) {
            stores.push((self.access(1), self.value(2)));
        }
        let target = if self.rng.bool() { Some(self.callee()) } else { None };
        let mut outputs = match target {
            None => vec![Output::Result],
            Some(_) => {
                vec![Output::Data, Output::Argument(0), Output::Argument(1), Output::Argument(2)]
            }
        };
        self.rng.shuffle(&mut outputs);
        outputs.truncate(pick(self.rng, &[0, 1, 1, 1, 2, 4]));
        // The data register may be an argument too, and no register may be set twice.
        outputs.sort_by_key(|&output| self.registers.of(output));
        outputs.dedup_by_key(|output| self.registers.of(*output));
        self.rng.shuffle(&mut outputs);
        let outputs = outputs.into_iter().map(|output| (output, self.value(2))).collect();
        CheckedProgram {
            nodes: self.nodes.clone().into(),
            stores: stores.into(),
            outputs,
            target,
            roles: [Role::Plain; 2],
        }
    }

    /// Adds `node`, unless the program has it already.
    fn add(&mut self, node: Node) -> NodeId {
        if !self.nodes.contains(&node) {
            self.nodes.push(node);
        }
        let id = self.nodes.iter().position(|&known| known == node).unwrap() as NodeId;
        self.any.push(id);
        id
    }

    /// Any value, with operations nested up to `depth` deep.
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
                pinned.retain(|number| !self.registers.scratch.contains(number));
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

    /// An access that is somewhere in the region, by an address with up to two additions.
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
                    // The addend and the offset are both large, and cancel out.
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

    /// A load that gives `word`.
    fn loaded(&mut self, word: u64) -> NodeId {
        let offset = random::offset(self.rng);
        let base = self.add(Node::Constant(self.space.pointer_to(offset.into(), word)));
        self.add(Node::Load(Access { size: Size::Bits64, base, offset }))
    }

    /// A value that is the address of a callee.
    fn callee(&mut self) -> NodeId {
        let code = self.space.callee(self.rng.u64(1..=CALLEES));
        match self.rng.u8(..3) {
            0 => self.add(Node::Constant(code)),
            1 => self.add(Node::Operand(Operand::Second)),
            _ => self.loaded(code),
        }
    }
}
