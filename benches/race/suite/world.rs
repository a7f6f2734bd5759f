//! The VM that everyone races in: objects, classes, and a callee for each selector and class.

use std::sync::Arc;

use fastrand::Rng;
use memoffset::offset_of;
use picache::{Action, Engine, Family, Key};
use picache_testkit::block::Block;
use picache_testkit::classes::{ClassLayout, Classes, KeyFormat};
use rustc_hash::FxHashMap;

use super::callees::{self, Body, Layout, Methods};
use super::code_memory::VmMemory;
use super::hash_table::Slot;
use super::workload::{SELECTORS, Workload, shuffled};

/// Sites and data caches read `class_word`, a compressed class as in HotSpot. The inline vtable
/// call reads `class`, as in C++, which spares it the decoding.
#[repr(C)]
pub struct Object {
    class: u64,
    pub class_word: u32,
    pub fields: [u32; SELECTORS],
}

pub const CLASS: u32 = offset_of!(Object, class) as u32;
pub const CLASS_WORD: u32 = offset_of!(Object, class_word) as u32;

/// A collection flips this bit of every class word.
pub const OTHER_SPACE: u32 = 1 << 26;

pub fn field_offset(field: usize) -> u32 {
    (offset_of!(Object, fields) + field * size_of::<u32>()) as u32
}

pub fn key() -> Key {
    Key::arg(0).load32(CLASS_WORD as i32)
}

#[derive(Clone, Copy, Default)]
pub struct Design {
    pub seed: u64,
    /// How many interfaces each class has, in an order of its own.
    pub interfaces: usize,
    pub methods: Methods,
    pub layout: Layout,
    /// Our calls are attached again once their sites are warm, as when a JIT recompiles.
    pub attaches_again: bool,
}

impl Design {
    pub fn seeded(seed: u64) -> Design {
        Design { seed, ..Design::default() }
    }

    /// The word that names the interface which declares `selector`.
    pub fn interface(&self, selector: usize) -> u64 {
        (selector % self.interfaces + 1) as u64
    }
}

pub struct World {
    pub engine: Engine,
    pub design: Design,
    /// One for each class.
    pub objects: Vec<Object>,
    /// Each class is a vtable and then itable rows. A class word is its offset in bytes.
    classes: Classes,
    /// What our resolver answers, by selector and class word.
    actions: Arc<FxHashMap<(u64, u64), Action>>,
    /// By selector and the class that owns the method. Vtables hold these.
    peer_callees: FxHashMap<(usize, usize), u64>,
    /// Where peers are, if they do not share our layout.
    vm: Option<VmMemory>,
    _code: Vec<Block>,
}

impl World {
    /// A new engine, with the classes and callees that `workload` needs.
    pub fn new(workload: &Workload, design: Design) -> World {
        let engine = Engine::new().expect("an engine");
        let mut rng = Rng::with_seed(design.seed);
        let mut pairs = workload.pairs();
        // Methods are compiled in no particular order.
        rng.shuffle(&mut pairs);
        let owns = |&(_, class): &(usize, usize)| design.methods.owner(class) == class;
        let methods: Vec<_> = pairs.iter().copied().filter(owns).collect();
        let bodies: Vec<_> =
            methods.iter().map(|&(s, class)| design.methods.body(s, class)).collect();
        let vm = matches!(design.layout, Layout::PackedBlocks | Layout::Vm);
        let vm = vm.then(VmMemory::new);
        let (mut _code, theirs) = match &vm {
            Some(vm) => callees::in_vm(&engine, vm, &bodies),
            None if design.layout == Layout::OneBlock => callees::in_one_block(&engine, &bodies),
            None => callees::in_blocks(&engine, &bodies),
        };
        let by_method = |addresses| FxHashMap::from_iter(methods.iter().copied().zip(addresses));
        let peer_callees = by_method(theirs);
        let has_copies =
            design.layout == Layout::PackedBlocks && design.methods != Methods::Getters;
        let copies = has_copies.then(|| {
            let (blocks, ours) = callees::in_packed_blocks(&engine, &bodies);
            _code.extend(blocks);
            by_method(ours)
        });
        let our_callees = copies.as_ref().unwrap_or(&peer_callees);

        let count = pairs.iter().map(|&(_, class)| class + 1).max().unwrap_or(0);
        let has_vtables = pairs.iter().all(|&(selector, _)| selector < SELECTORS);
        let layout = ClassLayout {
            vtable_slots: if has_vtables { SELECTORS } else { 0 },
            interfaces: design.interfaces,
            itable_first: false,
        };
        // The gaps are uneven, because evenly spaced keys flatter a hash function.
        let mut places = Vec::new();
        let mut end = 0;
        for _ in 0..count {
            let start = end + rng.usize(1..32);
            places.push(start);
            end = start + layout.words();
        }
        let format = KeyFormat::Compressed { first: 0, shift: 0 };
        let classes = Classes::new(layout, format, count, places);

        let mut objects = Vec::new();
        for class in 0..count {
            let vtable = classes.slot_address(class, 0);
            for (row, interface) in shuffled(design.interfaces, &mut rng).into_iter().enumerate() {
                classes.set_interface(class, row, design.interface(interface), vtable);
            }
            let fields = std::array::from_fn(|_| rng.u32(..1 << 24));
            objects.push(Object { class: vtable, class_word: classes.key(class) as u32, fields });
        }
        let mut actions = FxHashMap::default();
        for &(selector, class) in &pairs {
            let method = (selector, design.methods.owner(class));
            let action = match design.methods {
                Methods::Getters => {
                    Action::field32(field_offset(design.methods.body(selector, class).field) as i32)
                }
                _ => Action::call(our_callees[&method] as *const ()),
            };
            actions.insert((selector as u64, objects[class].class_word.into()), action);
            if has_vtables {
                classes.set_slot(class, selector, peer_callees[&method]);
            }
        }
        let actions = Arc::new(actions);
        World { engine, design, objects, classes, actions, peer_callees, vm, _code }
    }

    /// A block for calls that we attach.
    pub fn our_code(&self, len: usize) -> Block {
        match self.design.layout {
            Layout::Vm => self.peer_code(len),
            _ => Block::in_engine(&self.engine, len),
        }
    }

    pub fn peer_code(&self, len: usize) -> Block {
        match &self.vm {
            Some(vm) => vm.code.allocate(&self.engine, len),
            None => Block::in_engine(&self.engine, len),
        }
    }

    /// A block within 2 GiB of the peers' code.
    pub fn peer_data(&self, len: usize) -> Block {
        match &self.vm {
            Some(vm) => vm.data.allocate(&self.engine, len),
            None => Block::in_engine(&self.engine, len),
        }
    }

    pub fn has_vtables(&self) -> bool {
        self.classes.layout().vtable_slots > 0
    }

    pub fn class_base(&self) -> u64 {
        self.classes.base()
    }

    pub fn class_word(&self, class: usize) -> u32 {
        self.objects[class].class_word
    }

    /// The class word, and the callee that peers and hand-emitted stubs use.
    pub fn peer_case(&self, selector: usize, class: usize) -> Slot {
        let callee = self.peer_callees[&(selector, self.design.methods.owner(class))];
        Slot { tag: self.class_word(class), callee }
    }

    /// What the callees return in one pass of `workload`, added up.
    pub fn sum(&self, workload: &Workload) -> u64 {
        let result = |(selector, class): (usize, usize)| {
            let Body { field, salt } = self.design.methods.body(selector, class);
            u64::from(self.objects[class].fields[field] ^ salt.unwrap_or(0))
        };
        workload.calls().map(result).sum()
    }

    /// A new family, whose resolver looks the action up in a hash map.
    pub fn methods(&self) -> Family {
        let actions = Arc::clone(&self.actions);
        let mut family =
            self.engine.family(key(), move |miss| actions[&(miss.selector(), miss.key())]);
        if self.design.methods == Methods::Getters {
            family = family.field_base(Key::arg(0));
        }
        family.tables(self.classes.tables()).relink_limit(0).build().expect("a family")
    }

    /// The objects as they are after a collection.
    pub fn moved_objects(&self) -> Vec<Object> {
        let moved =
            |object: &Object| Object { class_word: object.class_word ^ OTHER_SPACE, ..*object };
        self.objects.iter().map(moved).collect()
    }

    /// As [`methods`](Self::methods), for classes in either space.
    pub fn moving_methods(&self) -> Family {
        let actions = Arc::clone(&self.actions);
        let family = self.engine.family(key(), move |miss| {
            actions[&(miss.selector(), miss.key() & !u64::from(OTHER_SPACE))]
        });
        family.relink_limit(0).build().expect("a family")
    }

    /// A new family whose key is a field's name, which is its number, and whose sites load it.
    pub fn properties(&self) -> Family {
        let family = self.engine.family(Key::arg(1), |miss| {
            assert!(miss.key() < SELECTORS as u64, "no such field");
            Action::field32(field_offset(miss.key() as usize) as i32)
        });
        family.field_base(Key::arg(0)).build().expect("a family")
    }
}
