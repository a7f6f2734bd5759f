//! The peers for binary operators: data caches of pairs of classes, already filled.
//!
//! An entry is a word with both class words, and then the callee's address.

use picache_testkit::asm::{Assembler, DynamicLabel};

use super::Peer;
use super::data::{Data, Draft, Table};
use crate::suite::isa;
use crate::suite::vm::boxes::{OPERAND_TYPES, Type};
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{Runner, SiteCompiler};
use crate::suite::vm::world::{DOUBLE_CLASS_WORD, INT_CLASS_WORD, World};

/// The word in an empty bucket. No class word is odd and small.
const NO_PAIR: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operand {
    Left,
    Right,
}

/// Where one site finds its callees.
enum Cache {
    /// The offsets of its ways. Each has a call of its own, and all but the first are out of line.
    Ways(Vec<usize>),
    /// Its operator's table.
    Table(Table),
}

pub fn peers<'a>(course: &'a Course<'a>) -> Vec<Peer<'a>> {
    let mut peers = Vec::new();
    for (has_tables, cache) in [(false, "ways"), (true, "table")] {
        for (branches_for_objects, classes) in [(true, "branching"), (false, "branch-free")] {
            let mut draft = Draft::default();
            let caches =
                if has_tables { tables(course, &mut draft) } else { ways(course, &mut draft) };
            let compiler =
                Compiler { branches_for_objects, caches, data: draft.finish(course.world) };
            let (mut runner, _) = Runner::compile(course, &compiler);
            runner.data = Some(compiler.data.block);
            peers.push(Peer { name: format!("{cache}, {classes}"), runner });
        }
    }
    peers
}

/// The key that an entry is hashed by, and the entry.
fn entry(world: &World, operator: usize, pair: usize) -> (u32, Vec<u64>) {
    let [left, right] = OPERAND_TYPES[pair].map(|operand| match operand {
        Type::Int => INT_CLASS_WORD,
        Type::Double => DOUBLE_CLASS_WORD,
        Type::Object => world.heap.class_word(pair),
    });
    let both = u64::from(left) << 32 | u64::from(right);
    (left.wrapping_add(right.wrapping_mul(2)), vec![both, world.method(operator, pair)])
}

fn ways(course: &Course<'_>, draft: &mut Draft) -> Vec<Cache> {
    let mut caches = Vec::new();
    for site in &course.workload.sites {
        let way = |&pair: &usize| draft.add(&entry(course.world, site.selector, pair).1);
        caches.push(Cache::Ways(site.classes.iter().map(way).collect()));
    }
    caches
}

fn tables(course: &Course<'_>, draft: &mut Draft) -> Vec<Cache> {
    let world = course.world;
    let mut caches = Vec::new();
    for site in &course.workload.sites {
        let meetings = world.meetings.iter().filter(|&&(operator, _)| operator == site.selector);
        let entries = meetings.map(|&(operator, pair)| entry(world, operator, pair)).collect();
        caches.push(Cache::Table(draft.add_table(entries, NO_PAIR)));
    }
    caches
}

struct Compiler {
    /// Whether an object's class word is loaded out of line. If not, finding a class takes no branch.
    branches_for_objects: bool,
    /// The cache of each site.
    caches: Vec<Cache>,
    data: Data,
}

/// The out-of-line code that loads an object's class word.
struct ObjectPath {
    operand: Operand,
    start: DynamicLabel,
    resume: u64,
}

/// What a site has yet to emit out of line.
struct Pending {
    number: usize,
    objects: Vec<ObjectPath>,
    /// Where the site goes if its first entry is for another pair.
    other_pair: DynamicLabel,
}

impl SiteCompiler for Compiler {
    type Site = Pending;

    fn in_line(&self, asm: &mut Assembler, number: usize, miss: DynamicLabel) -> Pending {
        let mut pending = Pending { number, objects: Vec::new(), other_pair: miss };
        for operand in [Operand::Left, Operand::Right] {
            if self.branches_for_objects {
                let start = asm.label();
                isa::class_of_number(asm, operand, start);
                pending.objects.push(ObjectPath { operand, start, resume: asm.here() });
            } else {
                isa::class_of_any(asm, operand);
            }
        }
        match &self.caches[number] {
            Cache::Table(table) => {
                isa::call_pair_bucket(asm, table.hash, self.data.place(table.offset), miss);
            }
            Cache::Ways(ways) => {
                if ways.len() > 1 {
                    pending.other_pair = asm.label();
                }
                isa::join_classes(asm);
                isa::call_pair_way(asm, self.data.place(ways[0]), pending.other_pair);
            }
        }
        pending
    }

    fn out_of_line(
        &self,
        asm: &mut Assembler,
        site: &mut Pending,
        resume: u64,
        miss: DynamicLabel,
    ) {
        for path in &site.objects {
            asm.bind(path.start);
            isa::class_of_object(asm, path.operand);
            asm.jump(path.resume);
        }
        let Cache::Ways(ways) = &self.caches[site.number] else { return };
        let mut start = site.other_pair;
        for (index, &way) in ways.iter().enumerate().skip(1) {
            let next = if index + 1 < ways.len() { asm.label() } else { miss };
            asm.bind(start);
            isa::call_pair_way(asm, self.data.place(way), next);
            asm.jump(resume);
            start = next;
        }
    }
}
