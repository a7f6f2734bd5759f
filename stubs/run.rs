//! The evaluator's second half: it runs a handler's program, and so defines what that program
//! means.

use super::action::Action;
use super::eval::{ReadableMemory, displace, follow};
use super::plan::Layout;
use super::program::{
    Access, CheckedExit, CheckedProgram, Comparison, MAX_NODES, MAX_OUTPUTS, Node, NodeId, NodeSet,
    Output, Size,
};

/// The VM's memory, as a handler sees it.
pub trait WritableMemory: ReadableMemory {
    /// Orders later loads after all of this thread's earlier loads, and so after those of the key
    /// (rule `key-before-action`).
    fn order_loads(&self);
    /// Loads `size` bits, and zero-extends them. Later loads are ordered after this one.
    fn read(&self, address: u64, size: Size) -> u64;
    /// Stores the low `size` bits of `value`. Other threads see this store after all earlier ones.
    fn write(&self, address: u64, size: Size, value: u64);
}

/// What is left to do once a handler's loads and stores are made: set its outputs, and leave.
pub struct HandlerResult {
    outputs: [Option<(Output, u64)>; MAX_OUTPUTS],
    /// The address to jump to, or `None` to return.
    pub target: Option<u64>,
    /// The index of the exit that the handler has taken, if any.
    #[allow(dead_code, reason = "for tests")]
    pub exit: Option<usize>,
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
    if program.has_load(&layout.field_base) {
        memory.order_loads();
    }
    let values = [0; MAX_NODES];
    let mut evaluation = Evaluation { layout, program, action, register, memory, values, known: 0 };
    let exit = program.exits.iter().position(|exit| evaluation.takes(exit));
    let finish = match exit {
        Some(index) => program.finish_of(&program.exits[index]),
        None => program.finish(),
    };
    if program.exits.is_empty() {
        // The one finish needs every node, so there is no need to find out which it does.
        evaluation.compute(program.all_nodes());
    } else {
        evaluation.compute(program.needed_for(finish.inputs()));
    }

    for &(access, value) in finish.stores {
        memory.write(evaluation.address(access), access.size, evaluation.value(value));
    }
    let mut outputs = [None; MAX_OUTPUTS];
    for (result, &(output, value)) in outputs.iter_mut().zip(finish.outputs) {
        *result = Some((output, evaluation.value(value)));
    }
    HandlerResult { outputs, target: finish.target.map(|id| evaluation.value(id)), exit }
}

/// One run of a program.
struct Evaluation<'a, R, M> {
    layout: &'a Layout,
    program: &'a CheckedProgram,
    action: Action,
    register: R,
    memory: &'a M,
    /// The values of the nodes, indexed by [`NodeId`].
    values: [u64; MAX_NODES],
    /// The nodes whose values have been computed.
    known: NodeSet,
}

impl<R: Fn(u8) -> u64, M: WritableMemory> Evaluation<'_, R, M> {
    /// Whether all of the comparisons of `exit` hold.
    fn takes(&mut self, exit: &CheckedExit) -> bool {
        let (&first, later) = exit.comparisons.split_first().expect("an exit with a comparison");
        if !self.holds(first) {
            return false;
        }
        // Machine code cannot tell afterwards how far it came, so it forgets what the later
        // comparisons have loaded. This does the same.
        let known_before = self.known;
        let is_taken = later.iter().all(|&comparison| self.holds(comparison));
        if !is_taken {
            self.known = known_before;
        }
        is_taken
    }

    fn holds(&mut self, Comparison { relation, left, right }: Comparison) -> bool {
        self.compute(self.program.needed_for([left, right]));
        relation.holds(self.value(left), self.value(right))
    }

    /// Computes those of `nodes` that are not known yet, in order. All their inputs are among them.
    #[inline(always)]
    fn compute(&mut self, nodes: NodeSet) {
        let mut left = nodes & !self.known;
        while left != 0 {
            let index = left.trailing_zeros() as usize;
            self.values[index] = self.result_of(self.program.nodes[index]);
            left &= left - 1;
        }
        self.known |= nodes;
    }

    /// The value of a node that has been computed.
    #[inline]
    fn value(&self, id: NodeId) -> u64 {
        self.values[usize::from(id)]
    }

    /// The value of a node whose inputs have been computed.
    #[inline(always)]
    fn result_of(&self, node: Node) -> u64 {
        match node {
            Node::Argument(index) => self.argument(index),
            Node::Pinned(number) => (self.register)(number),
            Node::FieldBase => {
                let path = &self.layout.field_base;
                follow(&path.steps, self.argument(path.argument), self.memory)
            }
            Node::Operand(operand) => self.action.get(operand),
            Node::Constant(value) => value,
            Node::Arithmetic(operator, left, right) => {
                operator.apply(self.value(left), self.value(right))
            }
            Node::Shift(operator, value, bits) => operator.apply(self.value(value), bits.into()),
            Node::Load(access, extension) => {
                let address = self.address(access);
                extension.apply(access.size, self.memory.read(address, access.size))
            }
        }
    }

    fn argument(&self, index: usize) -> u64 {
        (self.register)(self.layout.registers.arguments[index])
    }

    fn address(&self, access: Access) -> u64 {
        displace(self.value(access.base), access.offset)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::stubs::key::{Step, Width};
    use crate::stubs::plan::{Counter, Registers, SpillArea};
    use crate::stubs::program::Extension;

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
        const FIELD: Node =
            Node::Load(Access { size: Size::Bits64, base: 0, offset: 8 }, Extension::Zero);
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
