//! Data caches of pairs of classes, already filled. An entry is a pair and then its callee.

use picache::Engine;

use super::operator::{Class, OPERATORS, PAIRS};
use super::runner::{Draft, Peer, Runner};
use super::script::Script;
use super::values::INT;
use crate::suite::hash_table::Hash;
use crate::suite::isa::{self, js};

/// The peer's classes for immediates are what a compare with [`INT`] leaves as its borrow.
const INT_CLASS: u32 = 0;
const DOUBLE_CLASS: u32 = u32::MAX;

/// The data starts with the tag, and then these classes as if they were two objects.
const HEAD: [u64; 2] = [INT, (INT_CLASS as u64) << 32 | DOUBLE_CLASS as u64];
pub const INT_CLASS_AT: u32 = 12;

/// No class is odd and small.
const NO_PAIR: u64 = 1;

/// By operator and pair.
type Callees = [[u64; PAIRS.len()]; OPERATORS];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operand {
    Left,
    Right,
}

#[derive(Clone, Copy)]
struct Cache {
    /// An object's shape is loaded out of line. Otherwise a class is found with no branch.
    branches: bool,
    /// A collision-free table for each operator. Otherwise there are ways, each with its own call.
    has_table: bool,
}

pub fn candidates(
    engine: &Engine,
    script: &Script<'_>,
    shape: u32,
    callees: &Callees,
) -> Vec<Peer> {
    let class = |class| match class {
        Class::Int => INT_CLASS,
        Class::Double => DOUBLE_CLASS,
        Class::Object => shape,
    };
    let pairs = PAIRS.map(|pair| pair.map(class));
    let mut peers = Vec::new();
    for (has_table, store) in [(false, "ways"), (true, "table")] {
        for (branches, classes) in [(true, "branching"), (false, "branch-free")] {
            let runner = peer(engine, script, Cache { branches, has_table }, pairs, callees);
            peers.push((format!("{store}, {classes}"), runner));
        }
    }
    peers
}

fn peer(
    engine: &Engine,
    script: &Script<'_>,
    Cache { branches, has_table }: Cache,
    pairs: [[u32; 2]; PAIRS.len()],
    callees: &Callees,
) -> Runner {
    let sends = &script.workload.sends;
    let tags = pairs.map(|[left, right]| left.wrapping_add(right.wrapping_mul(2)));
    let hash = Hash::perfect(&tags);
    let words = pairs.map(|[left, right]| u64::from(left) << 32 | u64::from(right));
    let mut data = HEAD.to_vec();
    let mut place = |entries: &[[u64; 2]]| {
        let offset = 8 * data.len() as u32;
        data.extend(entries.as_flattened());
        offset
    };
    let mut table = |callees: &[u64; PAIRS.len()]| {
        let mut slots = vec![[NO_PAIR, 0]; 1 << hash.bits];
        (0..PAIRS.len())
            .for_each(|pair| slots[hash.home(tags[pair])] = [words[pair], callees[pair]]);
        place(&slots)
    };
    let tables: Vec<_> = callees.iter().filter(|_| has_table).map(&mut table).collect();

    let mut draft = Draft::new(engine, script);
    let mut pending = Vec::new();
    for send in sends {
        let asm = &mut draft.asm;
        let [others, done] = [(); 2].map(|()| asm.label());
        let mut objects = Vec::new();
        js::next_operands(asm);
        for operand in [Operand::Left, Operand::Right] {
            if branches {
                let object = asm.label();
                js::class_of_number(asm, operand, object);
                objects.push((operand, object, asm.here()));
            } else {
                js::class_of_any(asm, operand);
            }
        }
        if has_table {
            js::pair_table_call(asm, tables[send.selector], hash, others);
        } else {
            let first = send.classes[0];
            js::join_classes(asm);
            js::pair_call(asm, place(&[[words[first], callees[send.selector][first]]]), others);
        }
        asm.bind(done);
        isa::add_result(asm);
        pending.push((objects, others, done));
    }
    draft.end_lap();

    let asm = &mut draft.asm;
    for (send, (objects, others, done)) in sends.iter().zip(pending) {
        for (operand, object, back) in objects {
            asm.bind(object);
            js::class_of_object(asm, operand);
            asm.jump(back);
        }
        asm.bind(others);
        for &pair in send.classes[1..].iter().filter(|_| !has_table) {
            let next = asm.label();
            js::pair_call(asm, place(&[[words[pair], callees[send.selector][pair]]]), next);
            asm.jump_to_label(done);
            asm.bind(next);
        }
        asm.call(draft.runtime);
        asm.jump_to_label(done);
    }
    draft.finish(data).ready(script)
}
