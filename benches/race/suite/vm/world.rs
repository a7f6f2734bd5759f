//! The objects and methods that one workload needs, in an engine of their own.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use picache::Engine;
use picache_testkit::block::Block;
use rustc_hash::{FxHashMap, FxHashSet};

use super::arrays::Arrays;
use super::boxes::{self, DOUBLE_KEY, INT_KEY, INT_TAG, OPERAND_TYPES, Type};
use super::callees::{Body, Callees, Layout};
use super::closures::Closures;
use super::heap::{Heap, Object, field_offset};
use super::operation::{KEYED_NAMES, KEYED_SHAPES, Member, Operation};
use crate::suite::workload::{SELECTORS, Workload};

/// A pass of stores shows only its last store to each field, so `Set` has several objects of a class.
const INSTANCES_FOR_STORES: usize = 4;

/// The class words that the operator's peers give to numbers. They are the borrow that a comparison
/// with [`INT_TAG`] leaves.
pub const INT_CLASS_WORD: u32 = 0;
pub const DOUBLE_CLASS_WORD: u32 = u32::MAX;

/// The words at the base: the tag of an int32, and then the numbers' class words, as if they were
/// two objects.
const CONSTANTS: [u64; 2] = [INT_TAG, (INT_CLASS_WORD as u64) << 32 | DOUBLE_CLASS_WORD as u64];
/// The offset of [`INT_CLASS_WORD`] from the base. The double's comes just before it.
pub const INT_CLASS_WORD_OFFSET: u32 = 12;

#[derive(Clone, Copy, Default)]
pub struct Design {
    pub operation: Operation,
    pub layout: Layout,
    /// Whether patched code drops its guard where a selector has one implementation.
    pub drops_guards: bool,
}

impl Design {
    /// Tiny methods with a block each, as the rows on misses have them.
    pub const CALLEES_IN_BLOCKS: Design =
        Design { operation: Operation::TinyMethods, layout: Layout::Blocks, drops_guards: false };
}

/// What a site does for one class.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Target {
    /// Calls this address.
    Call(u64),
    /// Returns the word at this offset in the receiver.
    Load(u32),
    /// Stores the second operand at this offset in the receiver.
    Store(u32),
}

pub struct World {
    pub engine: Engine,
    pub design: Design,
    pub heap: Heap,
    /// There are none unless the operation is on elements.
    pub arrays: Arrays,
    /// There are none unless the operation calls them.
    pub closures: Closures,
    /// Each selector and class that meet.
    pub meetings: Vec<(usize, usize)>,
    /// The address of each method, by selector and implementation.
    methods: FxHashMap<(usize, usize), u64>,
    /// The selectors that have more than one implementation.
    overridden: FxHashSet<usize>,
    /// The addresses of the interned strings that `object[name]` uses. Nothing reads them.
    names: [u64; KEYED_NAMES],
    constants: Block,
    _callees: Vec<Block>,
}

impl World {
    pub fn new(workload: &Workload, design: Design, seed: u64) -> World {
        World::in_engine(Engine::new().expect("an engine"), workload, design, seed)
    }

    /// As [`new`](Self::new), for an engine with other settings, which has no other use.
    pub fn in_engine(engine: Engine, workload: &Workload, design: Design, seed: u64) -> World {
        let constants = CONSTANTS.map(u64::to_ne_bytes).concat();
        let constants = Block::in_engine(&engine, constants.len()).holding(&constants);
        let mut rng = Rng::with_seed(seed);
        let operation = design.operation;
        let meetings = workload.meetings();

        let mut implementations = FxHashSet::default();
        let mut selectors = FxHashSet::default();
        let mut overridden = FxHashSet::default();
        let mut bodies = Vec::new();
        for &(selector, class) in &meetings {
            let method = (selector, operation.implementation(selector, class));
            if !implementations.insert(method) {
                continue;
            }
            if !selectors.insert(selector) {
                overridden.insert(selector);
            }
            if let Member::Method(body) = operation.member(selector, class) {
                bodies.push((method, body));
            }
        }
        if design.layout != Layout::InOrder {
            rng.shuffle(&mut bodies);
        }
        // Getters come last, so that they do not spread the methods out for sides that call none.
        bodies.sort_by_key(|(_, body)| matches!(body, Body::Getter { .. }));
        let (methods, bodies): (Vec<_>, Vec<_>) = bodies.into_iter().unzip();
        let callees = Callees::compile(&engine, &bodies, design.layout);
        let methods = methods.into_iter().zip(callees.addresses).collect();

        let classes = meetings.iter().map(|&(_, class)| class + 1).max().unwrap_or(0);
        let instances = if operation == Operation::Set { INSTANCES_FOR_STORES } else { 1 };
        let has_vtables = operation.calls()
            && operation != Operation::Closure
            && selectors.iter().all(|&selector| selector < SELECTORS);
        let heap = Heap::new(classes, instances, if has_vtables { SELECTORS } else { 0 }, &mut rng);
        let names = std::array::from_fn(|name| {
            0x5555_4000_0000 + ((name as u64) << 16) + 16 * rng.u64(..1 << 12)
        });

        let mut world = World {
            engine,
            design,
            heap,
            arrays: Arrays::default(),
            closures: Closures::default(),
            meetings,
            methods,
            overridden,
            names,
            constants,
            _callees: callees.blocks,
        };
        if has_vtables {
            for &(selector, class) in &world.meetings {
                world.heap.classes.set_slot(class, selector, world.method(selector, class));
            }
        }
        if operation.is_on_elements() {
            world.arrays = Arrays::new(&world.heap, &mut rng);
        }
        if operation == Operation::Closure {
            let functions = Vec::from_iter((0..classes).map(|class| world.method(0, class)));
            world.closures = Closures::new(&functions, &mut rng);
        }
        world
    }

    /// Every field and element, which is all that a site may store to.
    pub fn stored_words(&self) -> Vec<u64> {
        self.heap.fields().chain(self.arrays.words()).map(|word| word.load(Relaxed)).collect()
    }

    pub fn clear_stored_words(&self) {
        for word in self.heap.fields().chain(self.arrays.words()) {
            word.store(0, Relaxed);
        }
    }

    /// The address that every side has in its base register. The engine's other blocks, and so the
    /// callees and the peers' tables, are within 2 GiB of it.
    pub fn base(&self) -> u64 {
        self.constants.start()
    }

    /// The distance of one of the engine's addresses from the base.
    pub fn distance(&self, address: u64) -> i32 {
        i32::try_from(address.wrapping_sub(self.base()) as i64).expect("an address near the base")
    }

    /// Runs `calls`, and checks that all of ours hit. A call that finds its site hot asks the
    /// resolver nothing, and so shows only as a patch.
    pub fn checking_hits<T>(&self, calls: impl FnOnce() -> T) -> T {
        let totals = || {
            let stats = self.engine.stats();
            [stats.misses, stats.patches, stats.table_patches]
        };
        let before = totals();
        let result = calls();
        assert_eq!(totals(), before, "a call missed, or its site was not warm");
        result
    }

    /// The address of the method that `class` has for `selector`.
    pub fn method(&self, selector: usize, class: usize) -> u64 {
        self.methods[&(selector, self.design.operation.implementation(selector, class))]
    }

    /// What a site does for `class`. It reads a getter's field itself.
    pub fn target(&self, selector: usize, class: usize) -> Target {
        let operation = self.design.operation;
        match operation.member(selector, class) {
            Member::Field(field) if operation == Operation::Set => {
                Target::Store(field_offset(field))
            }
            Member::Field(field) | Member::Method(Body::Getter { field }) => {
                Target::Load(field_offset(field))
            }
            Member::Method(_) => Target::Call(self.method(selector, class)),
            Member::Element => unreachable!("an element has no one place"),
        }
    }

    pub fn has_one_implementation(&self, selector: usize) -> bool {
        !self.overridden.contains(&selector)
    }

    /// Whether patched code needs no guard for `selector`.
    pub fn is_unguarded(&self, selector: usize) -> bool {
        self.design.drops_guards && self.has_one_implementation(selector)
    }

    /// The object that stands for a class of the workload.
    pub fn receiver(&self, class: usize, instance: usize) -> &Object {
        match self.design.operation {
            Operation::Keyed => self.heap.object(class % KEYED_SHAPES, instance),
            _ => self.heap.object(class, instance),
        }
    }

    /// The two words of the key that a class of the workload has. The second is zero if there is
    /// only one operand.
    pub fn keys(&self, class: usize) -> [u64; 2] {
        let class_word = self.receiver(class, 0).class_word().into();
        match self.design.operation {
            Operation::Keyed => [class_word, self.names[class / KEYED_SHAPES]],
            Operation::Operator => OPERAND_TYPES[class].map(|operand| match operand {
                Type::Int => INT_KEY,
                Type::Double => DOUBLE_KEY,
                Type::Object => class_word,
            }),
            Operation::Closure => [(self.method(0, class) as u32).into(), 0],
            _ => [class_word, 0],
        }
    }

    /// The operands of a call that has `class` and `receiver`. The second is zero if there is only one.
    pub fn operands(&self, class: usize, receiver: &Object, rng: &mut Rng) -> [u64; 2] {
        let address = receiver.address();
        match self.design.operation {
            Operation::Get | Operation::Set => [boxes::object(address), 0],
            Operation::Keyed => [boxes::object(address), self.names[class / KEYED_SHAPES]],
            Operation::Operator => OPERAND_TYPES[class].map(|operand| match operand {
                Type::Int => boxes::random_int(rng),
                Type::Double => boxes::random_double(rng),
                Type::Object => boxes::object(address),
            }),
            Operation::GetElement | Operation::SetElement => {
                self.arrays.random_operands(class, rng)
            }
            Operation::Closure => [self.closures.random(class, rng), 0],
            _ => [address, 0],
        }
    }
}
