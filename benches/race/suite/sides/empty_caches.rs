//! Inline data caches that start empty, and that a slow path fills.
//!
//! The slow path finds its answer in a hash map that is already full, as our resolver does.

use std::cell::Cell;
use std::ops::Range;

use picache::Code;
use picache_testkit::asm::{self, Assembler, DynamicLabel};
use rustc_hash::FxHashMap;

use super::Hash;
use crate::suite::isa;
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{SiteCompiler, assemble_function};
use crate::suite::vm::world::Target;

#[derive(Clone, Copy)]
pub enum Strategy {
    /// Each site has a way, with the class that it saw last.
    Way,
    /// Each selector has a table, which its sites probe in line. It has no collisions, as if the VM
    /// had numbered its classes for it.
    Table,
}

impl Strategy {
    pub const ALL: [Strategy; 2] = [Strategy::Way, Strategy::Table];

    pub fn name(self) -> &'static str {
        match self {
            Strategy::Way => "way",
            Strategy::Table => "table",
        }
    }
}

/// A way or a bucket. A class word of zero marks an empty one.
#[derive(Clone, Default)]
#[repr(C, align(16))]
struct Entry {
    class_word: Cell<u32>,
    /// A callee's address, or a field's offset.
    operand: Cell<u64>,
}

struct Resolver {
    /// By selector and class word.
    operands: FxHashMap<(u32, u32), u64>,
    misses: Cell<usize>,
}

extern "C" fn fill(resolver: &Resolver, entry: &Entry, selector: u32, class_word: u32) {
    resolver.misses.set(resolver.misses.get() + 1);
    entry.class_word.set(class_word);
    entry.operand.set(resolver.operands[&(selector, class_word)]);
}

/// A JIT with such caches, and all that it has compiled.
pub struct EmptyCaches<'a> {
    course: &'a Course<'a>,
    strategy: Strategy,
    hash: Hash,
    /// It is in a box because the slow path has its address.
    resolver: Box<Resolver>,
    slow_path: Code,
    /// The ways of each function.
    ways: Vec<Vec<Entry>>,
    /// By selector.
    tables: FxHashMap<usize, Vec<Entry>>,
    functions: Vec<Code>,
}

impl<'a> EmptyCaches<'a> {
    /// A JIT that has compiled nothing. The course's sites must all call, or all read a field.
    pub fn new(course: &'a Course<'a>, strategy: Strategy) -> EmptyCaches<'a> {
        let world = course.world;
        let mut operands = FxHashMap::default();
        for &(selector, class) in &world.meetings {
            let operand = match (world.target(selector, class), world.design.operation.calls()) {
                (Target::Call(callee), true) => callee,
                (Target::Load(offset), false) => offset.into(),
                _ => panic!("an empty cache cannot do this operation"),
            };
            operands.insert((selector as u32, world.heap.class_word(class)), operand);
        }
        let resolver = Box::new(Resolver { operands, misses: Cell::new(0) });
        let mut asm = Assembler::function();
        isa::slow_path(&mut asm, fill as *const () as u64, &raw const *resolver as u64);
        let classes = 0..world.heap.classes.count();
        let class_words: Vec<_> = classes.map(|class| world.heap.class_word(class)).collect();
        EmptyCaches {
            course,
            strategy,
            hash: Hash::perfect(&class_words),
            resolver,
            slow_path: asm::install(&world.engine, &asm.finish()).expect("a slow path"),
            ways: Vec::new(),
            tables: FxHashMap::default(),
            functions: Vec::new(),
        }
    }

    /// Compiles and publishes the function that has the sites `numbers`, and returns its address.
    pub fn compile(&mut self, numbers: Range<usize>) -> u64 {
        let empty = |len| vec![Entry::default(); len];
        match self.strategy {
            Strategy::Way => self.ways.push(empty(numbers.len())),
            Strategy::Table => {
                for site in &self.course.workload.sites[numbers.clone()] {
                    self.tables.entry(site.selector).or_insert_with(|| empty(1 << self.hash.bits));
                }
            }
        }
        let compiler = Compiler { caches: self, first_site: numbers.start };
        let bytes = assemble_function(self.course, &compiler, numbers);
        let code = asm::install(&self.course.world.engine, &bytes).expect("code memory");
        let start = code.start();
        self.functions.push(code);
        start.addr() as u64
    }

    /// The calls that have taken the slow path.
    pub fn misses(&self) -> usize {
        self.resolver.misses.get()
    }
}

/// The compiler of the newest function.
struct Compiler<'a> {
    caches: &'a EmptyCaches<'a>,
    /// The number of the function's first site.
    first_site: usize,
}

/// A call of the slow path that is yet to be emitted out of line.
struct LaterMiss {
    selector: usize,
    start: DynamicLabel,
    /// The address of the instruction that uses the entry.
    hit: u64,
}

impl SiteCompiler for Compiler<'_> {
    type Site = LaterMiss;

    fn in_line(&self, asm: &mut Assembler, number: usize, _trap: DynamicLabel) -> LaterMiss {
        let EmptyCaches { course, strategy, hash, ways, tables, .. } = self.caches;
        let selector = course.workload.sites[number].selector;
        let start = asm.label();
        match strategy {
            Strategy::Way => {
                let ways = ways.last().expect("the function's ways");
                isa::choose_way(asm, &raw const ways[number - self.first_site] as u64, start);
            }
            Strategy::Table => {
                isa::choose_bucket(asm, *hash, tables[&selector].as_ptr() as u64, start);
            }
        }
        let hit = asm.here();
        if course.world.design.operation.calls() {
            isa::call_chosen_entry(asm);
        } else {
            isa::load_by_chosen_entry(asm);
        }
        LaterMiss { selector, start, hit }
    }

    fn out_of_line(
        &self,
        asm: &mut Assembler,
        miss: &mut LaterMiss,
        _resume: u64,
        _trap: DynamicLabel,
    ) {
        asm.bind(miss.start);
        isa::call_slow_path(asm, self.caches.slow_path.start().addr() as u64, miss.selector as u32);
        asm.jump(miss.hit);
    }
}
