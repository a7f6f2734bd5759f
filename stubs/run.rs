//! The meaning of a handler.

use super::action::Exit;
use super::eval::{Memory, displace, follow};
use super::plan::Layout;
use super::program::{Access, MAX_NODES, MAX_OUTPUTS, Node, NodeId, Output, Program, Size};

/// The VM's memory, as a handler sees it.
pub trait Heap: Memory {
    fn read(&self, address: u64, size: Size) -> u64;
    /// Other threads see it after all earlier ones.
    fn write(&self, address: u64, size: Size, value: u64);
}

/// How a handler ends.
pub struct Ending {
    outputs: [Option<(Output, u64)>; MAX_OUTPUTS],
    /// `None` to return.
    pub target: Option<u64>,
}

impl Ending {
    #[inline]
    pub fn outputs(&self) -> impl Iterator<Item = (Output, u64)> {
        self.outputs.into_iter().flatten()
    }
}

/// Makes the loads and stores of `program`, which is that of `exit`. `register` gives one by its
/// hardware number.
#[inline]
pub fn run(
    layout: &Layout,
    program: &Program,
    exit: Exit,
    register: impl Fn(u8) -> u64,
    heap: &impl Heap,
) -> Ending {
    let argument = |index: usize| register(layout.registers.arguments[index]);
    let mut values = [0_u64; MAX_NODES];
    for (index, &node) in program.nodes.iter().enumerate() {
        let of = |id: NodeId| values[usize::from(id)];
        values[index] = match node {
            Node::Argument(index) => argument(index),
            Node::Pinned(number) => register(number),
            Node::FieldBase => {
                follow(&layout.field_base.steps, argument(layout.field_base.argument), heap)
            }
            Node::Operand(operand) => exit.get(operand),
            Node::Constant(value) => value,
            Node::Add(left, right) => of(left).wrapping_add(of(right)),
            Node::And(left, right) => of(left) & of(right),
            Node::ShiftLeft(value, bits) => of(value) << bits,
            Node::ShiftRight(value, bits) => of(value) >> bits,
            Node::Load(Access { size, base, offset }) => {
                heap.read(displace(of(base), offset), size)
            }
        };
    }
    let of = |id: NodeId| values[usize::from(id)];
    for &(Access { size, base, offset }, value) in program.stores.iter() {
        heap.write(displace(of(base), offset), size, of(value));
    }
    let output = |index| program.outputs.get(index).map(|&(output, value)| (output, of(value)));
    Ending { outputs: std::array::from_fn(output), target: program.target.map(of) }
}
