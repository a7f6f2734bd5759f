//! Random handlers. They store only to one region, and jump only to callees.

use fastrand::Rng;

use super::random::{self, pick};
use super::space::{CALLEES, Space};
use crate::arch::Abi;
use crate::stubs::action::{Operand, Role};
use crate::stubs::operator::{Operator, Relation};
use crate::stubs::plan::Registers;
use crate::stubs::program::{
    Access, CheckedExit, CheckedProgram, Comparison, Extension, MAX_COMPARISONS, MAX_NODES, Node,
    NodeId, Output, Size,
};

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
            guarded: Vec::new(),
        };
        let program = builder.program();
        let comparisons: usize = program.exits.iter().map(|exit| exit.comparisons.len()).sum();
        if program.nodes.len() <= MAX_NODES && comparisons <= MAX_COMPARISONS {
            return program;
        }
    }
}

/// Builds one program, from its exits, stores and outputs back to the nodes that they need.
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
    /// Pointers that are null for some calls, which an exit has turned away by now.
    guarded: Vec<NodeId>,
}

impl ProgramBuilder<'_> {
    fn program(&mut self) -> CheckedProgram {
        let mut exits = Vec::new();
        let mut stores = Vec::new();
        let mut exits_left = pick(self.rng, &[0, 0, 1, 1, 2, 3]);
        let mut stores_left = pick(self.rng, &[0, 0, 1, 1, 2, 4]);
        while exits_left + stores_left > 0 {
            if self.rng.u8(..exits_left + stores_left) < exits_left {
                exits.push(self.exit(stores.len()));
                exits_left -= 1;
            } else {
                stores.push((self.access(1), self.value(2)));
                stores_left -= 1;
            }
        }
        let target = if self.rng.bool() { Some(self.callee()) } else { None };
        let outputs = self.outputs(target.is_some());
        CheckedProgram {
            nodes: self.nodes.clone().into(),
            exits,
            stores: stores.into(),
            outputs: outputs.into(),
            target,
            roles: [Role::Plain; 2],
        }
    }

    /// The registers to set before a jump, or else before a return.
    fn outputs(&mut self, is_for_jump: bool) -> Vec<(Output, NodeId)> {
        let mut outputs = if is_for_jump {
            vec![Output::Data, Output::Argument(0), Output::Argument(1), Output::Argument(2)]
        } else {
            vec![Output::Result]
        };
        self.rng.shuffle(&mut outputs);
        outputs.truncate(pick(self.rng, &[0, 1, 1, 1, 2, 4]));
        // The data register may be an argument too, and no register may be set twice.
        outputs.sort_by_key(|&output| self.registers.of(output));
        outputs.dedup_by_key(|output| self.registers.of(*output));
        self.rng.shuffle(&mut outputs);
        outputs.into_iter().map(|output| (output, self.value(2))).collect()
    }

    /// An exit that comes after so many `stores`.
    fn exit(&mut self, stores: usize) -> CheckedExit {
        let target = self.callee();
        let outputs = if self.rng.bool() { self.outputs(true) } else { Vec::new() };
        let mut comparisons = Vec::new();
        match self.rng.u8(..5) {
            0 => {
                let pointer = self.pointer_or_null();
                comparisons.push(self.compared_with(Relation::Equal, pointer, 0));
                self.guarded.push(pointer);
            }
            1 => {
                // Only the rest of this predicate may follow the pointer.
                let pointer = self.pointer_or_null();
                comparisons.push(self.compared_with(Relation::NotEqual, pointer, 0));
                let any_before = self.any.clone();
                self.guarded.push(pointer);
                comparisons.push(self.comparison());
                self.guarded.pop();
                self.any = any_before;
            }
            _ => comparisons.extend((0..pick(self.rng, &[1, 1, 2, 3])).map(|_| self.comparison())),
        }
        CheckedExit { comparisons, stores, outputs, target }
    }

    /// A value that is the middle of the region or null, by one bit of an argument. A load through
    /// it faults, if that is made in spite of an exit.
    fn pointer_or_null(&mut self) -> NodeId {
        let argument = Node::Argument(self.rng.usize(..self.registers.arguments.len()));
        let bit = Node::Shift(Operator::ShiftLeft, self.add(argument), self.rng.u8(56..64));
        let all_or_none = Node::Shift(Operator::ShiftRightSigned, self.add(bit), 63);
        let middle = self.add(Node::Constant(self.region + REGION_BYTES / 2));
        let pointer = Node::Arithmetic(Operator::And, self.add(all_or_none), middle);
        self.add(pointer)
    }

    /// A comparison that holds for some calls, and fails for others.
    fn comparison(&mut self) -> Comparison {
        use Relation::*;
        let relation = pick(self.rng, &[Equal, NotEqual, Below, AtLeast, Above, AtMost]);
        let comparison = match self.rng.u8(..6) {
            0 => Comparison { relation, left: self.value(1), right: self.value(1) },
            // Few bits are often equal.
            1 => {
                let few_bits = self.masked(1, 3);
                let left = self.add(few_bits);
                let constant = self.rng.u64(..4);
                self.compared_with(relation, left, constant)
            }
            2 | 3 => {
                let masks = [1 << self.rng.u8(..8), 1 << self.rng.u8(..64), random::word(self.rng)];
                let mask = pick(self.rng, &masks);
                let bits = self.masked(1, mask);
                let relation = pick(self.rng, &[Equal, NotEqual, relation]);
                let left = self.add(bits);
                let constant = pick(self.rng, &[0, 0, mask]);
                self.compared_with(relation, left, constant)
            }
            // A load is compared with what it gives, or with a near miss.
            _ => {
                let word = random::word(self.rng);
                let (size, extension) = self.kind_of_load();
                let left = self.load_of(word, size, extension);
                let loaded = extension.apply(size, word & size.largest());
                let near = [loaded, loaded, loaded.wrapping_add(1), loaded ^ 1 << 32, word];
                let constant = pick(self.rng, &near);
                self.compared_with(relation, left, constant)
            }
        };
        let Comparison { relation, left, right } = comparison;
        pick(self.rng, &[comparison, comparison, Comparison { relation, left: right, right: left }])
    }

    fn compared_with(&mut self, relation: Relation, left: NodeId, constant: u64) -> Comparison {
        Comparison { relation, left, right: self.add(Node::Constant(constant)) }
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
        use Operator::*;
        let node = match self.rng.u8(..if depth == 0 { 6 } else { 14 }) {
            0 if !self.any.is_empty() => return pick(self.rng, &self.any),
            0 | 1 => Node::Argument(self.rng.usize(..self.registers.arguments.len())),
            2 => match self.rng.choice(&self.registers.tags) {
                Some(&(_, tag)) if self.rng.bool() => Node::Constant(tag),
                _ => Node::Constant(random::word(self.rng)),
            },
            3 => Node::Operand(pick(self.rng, &[Operand::First, Operand::Second, Operand::Offset])),
            4 => Node::FieldBase,
            5 => {
                let mut pinned = random::usable_registers(self.abi);
                pinned.retain(|number| !self.registers.scratch.contains(number));
                Node::Pinned(pick(self.rng, &pinned))
            }
            6..=8 => {
                let operator = pick(self.rng, &[Add, Subtract, And, Or, Xor]);
                Node::Arithmetic(operator, self.value(depth - 1), self.value(depth - 1))
            }
            9 | 10 => {
                let operator = pick(self.rng, &[ShiftLeft, ShiftRight, ShiftRightSigned]);
                Node::Shift(operator, self.value(depth - 1), pick(self.rng, &[0, 1, 9, 32, 63]))
            }
            11 => {
                let (size, extension) = self.kind_of_load();
                let base = self.add(Node::FieldBase);
                Node::Load(Access { size, base, offset: self.field_offset }, extension)
            }
            _ => {
                let (size, extension) = self.kind_of_load();
                Node::Load(Access { size, ..self.access(depth - 1) }, extension)
            }
        };
        self.add(node)
    }

    /// The bits in `mask` of any [value](Self::value).
    fn masked(&mut self, depth: u8, mask: u64) -> Node {
        Node::Arithmetic(Operator::And, self.value(depth), self.add(Node::Constant(mask)))
    }

    fn kind_of_load(&mut self) -> (Size, Extension) {
        let size = self.size();
        let is_signed = size != Size::Bits64 && self.rng.u8(..3) == 0;
        (size, if is_signed { Extension::Sign } else { Extension::Zero })
    }

    fn size(&mut self) -> Size {
        pick(self.rng, &[Size::Bits8, Size::Bits16, Size::Bits32, Size::Bits64, Size::Bits64])
    }

    /// An access that is somewhere in the region, by an address with up to two additions.
    fn access(&mut self, depth: u8) -> Access {
        let middle = self.region + REGION_BYTES / 2;
        let mut base = match self.rng.u8(..3) {
            _ if !self.guarded.is_empty() && self.rng.bool() => pick(self.rng, &self.guarded),
            0 => self.add(Node::Constant(middle)),
            1 => self.add(Node::Operand(Operand::First)),
            _ => self.loaded(middle),
        };
        let mut offset = self.rng.i32(-16..=16);
        for _ in 0..self.rng.u8(..3) {
            let addend = match self.rng.u8(..4) {
                0 => Node::Operand(Operand::Offset),
                1 => self.masked(depth, 0x3f),
                2 => {
                    let index = self.masked(depth, 3);
                    Node::Shift(Operator::ShiftLeft, self.add(index), self.rng.u8(1..=4))
                }
                _ => {
                    // The addend and the offset are both large, and cancel out.
                    let far = random::offset(self.rng) / 4;
                    offset += far;
                    Node::Constant(-i64::from(far) as u64)
                }
            };
            let addend = self.add(addend);
            let [left, right] = pick(self.rng, &[[base, addend], [addend, base]]);
            base = self.add(Node::Arithmetic(Operator::Add, left, right));
        }
        Access { size: self.size(), base, offset }
    }

    /// A load that gives `word`.
    fn loaded(&mut self, word: u64) -> NodeId {
        self.load_of(word, Size::Bits64, Extension::Zero)
    }

    /// A load of the low bits of `word`.
    fn load_of(&mut self, word: u64, size: Size, extension: Extension) -> NodeId {
        let offset = random::offset(self.rng);
        let base = self.add(Node::Constant(self.space.pointer_to(offset.into(), word)));
        self.add(Node::Load(Access { size, base, offset }, extension))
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
