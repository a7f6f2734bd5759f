//! The evaluator's second half: it runs a handler's program, and so defines what that program
//! means.

use super::action::Action;
use super::eval::{ReadableMemory, displace, follow};
use super::plan::Layout;
use super::program::{Access, CheckedProgram, MAX_NODES, MAX_OUTPUTS, Node, NodeId, Output, Size};

/// The VM's memory, as a handler sees it.
pub trait WritableMemory: ReadableMemory {
    /// Orders later loads after all of this thread's earlier loads, and so after those of the key
    /// (rule `key-before-action`).
    fn order_loads(&self);
    /// Loads `size` bits, and zero-extends them.
    fn read(&self, address: u64, size: Size) -> u64;
    /// Stores the low `size` bits of `value`. Other threads see this store after all earlier ones.
    fn write(&self, address: u64, size: Size, value: u64);
}

/// What is left to do once a handler's loads and stores are made: set its outputs, and leave.
pub struct HandlerResult {
    outputs: [Option<(Output, u64)>; MAX_OUTPUTS],
    /// The address to jump to, or `None` to return.
    pub target: Option<u64>,
}

impl HandlerResult {
    /// The registers to set, each with its value.
    #[inline]
    pub fn outputs(&self) -> impl Iterator<Item = (Output, u64)> {
        self.outputs.into_iter().flatten()
    }
}

/// Runs `program`, which is that of the handler of `action`, as far as its last store. `register`
/// returns the value of the register with a given hardware number.
#[inline]
pub fn run(
    layout: &Layout,
    program: &CheckedProgram,
    action: Action,
    register: impl Fn(u8) -> u64,
    memory: &impl WritableMemory,
) -> HandlerResult {
    let argument = |index: usize| register(layout.registers.arguments[index]);
    if program.has_load(&layout.field_base) {
        memory.order_loads();
    }
    let mut values = [0_u64; MAX_NODES];
    for (index, &node) in program.nodes.iter().enumerate() {
        let value_of = |id: NodeId| values[usize::from(id)];
        values[index] = match node {
            Node::Argument(index) => argument(index),
            Node::Pinned(number) => register(number),
            Node::FieldBase => {
                follow(&layout.field_base.steps, argument(layout.field_base.argument), memory)
            }
            Node::Operand(operand) => action.get(operand),
            Node::Constant(value) => value,
            Node::Add(left, right) => value_of(left).wrapping_add(value_of(right)),
            Node::And(left, right) => value_of(left) & value_of(right),
            Node::ShiftLeft(value, bits) => value_of(value) << bits,
            Node::ShiftRight(value, bits) => value_of(value) >> bits,
            Node::Load(Access { size, base, offset }) => {
                memory.read(displace(value_of(base), offset), size)
            }
        };
    }
    let value_of = |id: NodeId| values[usize::from(id)];
    for &(Access { size, base, offset }, value) in program.stores.iter() {
        memory.write(displace(value_of(base), offset), size, value_of(value));
    }
    let mut outputs = [None; MAX_OUTPUTS];
    for (result, &(output, value)) in outputs.iter_mut().zip(program.outputs.iter()) {
        *result = Some((output, value_of(value)));
    }
    HandlerResult { outputs, target: program.target.map(value_of) }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::stubs::key::{Step, Width};
    use crate::stubs::plan::{Counter, Registers, SpillArea};

    /// A heap of zeros that lists what is done to it.
    #[derive(Default)]
    struct Recorder {
        effects: RefCell<Vec<&'static str>>,
    }

    impl ReadableMemory for Recorder {
        fn load(&self, address: u64, width: Width) -> u64 {
            self.read(address, width.into())
        }

        fn table_word(&self, _: u64, _: usize) -> u64 {
            unreachable!("a handler reads no table")
        }

        fn record(&self, _: u64) -> Action {
            unreachable!("a handler is given its operands")
        }

        fn counter(&self, _: u64) -> u64 {
            unreachable!("a handler counts nothing")
        }

        fn count(&self, _: Counter) {
            unreachable!("a handler counts nothing")
        }
    }

    impl WritableMemory for Recorder {
        fn order_loads(&self) {
            self.effects.borrow_mut().push("fence");
        }

        fn read(&self, _: u64, _: Size) -> u64 {
            self.effects.borrow_mut().push("load");
            0
        }

        fn write(&self, _: u64, _: Size, _: u64) {
            self.effects.borrow_mut().push("store");
        }
    }

    /// The fences, loads and stores that `program` makes, in order.
    fn effects(field_base: &[Step], program: &CheckedProgram) -> Vec<&'static str> {
        let mut layout = Layout::bare(Registers {
            arguments: vec![0],
            scratch: Vec::new(),
            data: 1,
            result: 0,
            tags: Vec::new(),
            base: None,
            spill_area: SpillArea::UNUSED,
        });
        layout.field_base.steps = field_base.into();
        let recorder = Recorder::default();
        run(&layout, program, Action::constant(0), |_| 0, &recorder);
        recorder.effects.take()
    }

    #[test]
    fn a_fence_comes_before_the_first_load_if_there_is_one() {
        const FIELD: Node = Node::Load(Access { size: Size::Bits64, base: 0, offset: 8 });
        let returns_base = CheckedProgram::leaf(&[Node::FieldBase], &[(Output::Result, 0)], None);
        let returns_field =
            CheckedProgram::leaf(&[Node::FieldBase, FIELD], &[(Output::Result, 1)], None);
        let through_handle = [Step::Load { width: Width::Bits64, offset: 0 }];
        assert_eq!(effects(&[], &returns_field), ["fence", "load"]);
        assert_eq!(effects(&through_handle, &returns_field), ["fence", "load", "load"]);
        assert_eq!(effects(&through_handle, &returns_base), ["fence", "load"]);
        assert!(effects(&[], &returns_base).is_empty());
    }
}
