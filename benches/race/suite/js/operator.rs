//! Binary operators, which dispatch on the classes of both operands.

use fastrand::Rng;
use picache::{Action, Code, Engine};
use picache_testkit::asm::Assembler;
use picache_testkit::block::Block;
use rustc_hash::FxHashMap;

use super::operator_peer;
use super::runner::{self, Times};
use super::script::Script;
use super::values::{self, DOUBLE_KEY, Heap, INT_KEY, Shape};
use crate::suite::callees::salt;
use crate::suite::code_memory::PACKING;
use crate::suite::isa::js;
use crate::suite::timing::Effort;
use crate::suite::workload::{InnerLoop, Order, Send, Workload, shuffled};

pub const OPERATORS: usize = 16;

/// Room for a callee on either ISA.
const CALLEE_BYTES: usize = 32;

#[derive(Clone, Copy)]
pub enum Class {
    Int,
    Double,
    Object,
}

/// The workload's classes.
pub const PAIRS: [[Class; 2]; 4] = [
    [Class::Int, Class::Int],
    [Class::Double, Class::Double],
    [Class::Int, Class::Double],
    [Class::Object, Class::Int],
];

/// Each site sees its own choice of `pairs` pairs.
pub fn workload(effort: &Effort, sites: usize, pairs: usize) -> Workload {
    let mut rng = Rng::with_seed(7);
    let send = |site| Send {
        selector: site % OPERATORS,
        classes: shuffled(PAIRS.len(), &mut rng)[..pairs].to_vec(),
    };
    let order = if pairs == 1 { Order::Repeating } else { Order::Random };
    Workload::new(effort, (0..sites).map(send).collect(), InnerLoop::default(), order)
}

fn callee(asm: &mut Assembler, operator: usize, pair: usize) {
    asm.bytes(Code::landing_pad());
    js::operator_body(asm, salt(operator, pair));
}

/// One build of a cell.
pub fn race(effort: &Effort, workload: &Workload, seed: u64) -> Times {
    let mut rng = Rng::with_seed(seed);
    let shape = Shape::many(1, &mut rng)[0].word;
    let heap = Heap::new([shape], &mut rng);
    let value = |class| match class {
        Class::Int => values::int(&mut rng),
        Class::Double => values::double(&mut rng),
        Class::Object => heap.boxed(0),
    };
    let operands = workload.classes.iter().flat_map(|&pair| PAIRS[pair]).map(value).collect();
    let script = Script::new(workload, &heap, operands, |at, operands| {
        let operator = workload.sends[at % workload.sends.len()].selector;
        (operands[0].wrapping_add(operands[1]) as u32 ^ salt(operator, workload.classes[at])).into()
    });

    let engine = Engine::new().expect("an engine");
    let key = |class| match class {
        Class::Int => INT_KEY,
        Class::Double => DOUBLE_KEY,
        Class::Object => shape.into(),
    };
    // As in the other rows, each of our callees has a block, and the peers' copies are packed.
    let packed = Block::in_engine(&engine, OPERATORS * PAIRS.len() * CALLEE_BYTES);
    let mut copies = packed.assembler();
    let (mut blocks, mut actions) = (Vec::new(), FxHashMap::default());
    let mut theirs = [[0; PAIRS.len()]; OPERATORS];
    for method in shuffled(OPERATORS * PAIRS.len(), &mut rng) {
        let (operator, pair) = (method / PAIRS.len(), method % PAIRS.len());
        theirs[operator][pair] = copies.next_function(PACKING);
        callee(&mut copies, operator, pair);
        let block = Block::in_engine(&engine, CALLEE_BYTES);
        let mut asm = block.assembler();
        callee(&mut asm, operator, pair);
        let action = Action::call(block.start() as *const ());
        actions.insert((operator as u64, PAIRS[pair].map(key)), action);
        blocks.push(block.holding(&asm.finish()));
    }
    blocks.push(packed.holding(&copies.finish()));
    for block in &blocks {
        block.publish().expect("a barrier");
    }

    let family = engine.family(values::key(0), move |miss| {
        actions[&(miss.selector(), [miss.key(), miss.second_key()])]
    });
    let family = family
        .second_key(values::key(1))
        .convention(values::convention())
        .build()
        .expect("a family");
    let ours = runner::binary_calls(&family, &script, |send| send.selector);
    let peers = operator_peer::candidates(&engine, &script, shape, &theirs);
    runner::race(effort, &engine, &script, &[ours], &peers)
}
