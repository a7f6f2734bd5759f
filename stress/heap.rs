//! The classes and their methods, which a collector moves between places.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use picache_testkit::classes::{ClassLayout, Classes, KeyFormat};
use picache_testkit::methods::MethodTable;

use crate::method::Definition;
use crate::vm::{CLASSES, INTERFACE, SELECTORS};

/// The number of places where a class can be. Half of them are empty.
pub const PLACES: usize = 2 * CLASSES;

/// The class that is loaded under one number. When another replaces it, that one reuses its key.
#[derive(Default)]
pub struct Loaded {
    /// A number that no other class has had, or `UNLOADED`.
    pub identity: AtomicU64,
    /// The methods, by selector. Whoever changes the class holds this until the change is complete.
    pub definitions: Mutex<Vec<Definition>>,
}

pub struct Heap {
    pub methods: MethodTable,
    pub loaded: [Loaded; CLASSES],
}

impl Heap {
    pub fn new() -> Heap {
        let layout = ClassLayout { vtable_slots: SELECTORS, interfaces: 1, itable_first: false };
        let places = layout.even_places(PLACES, 1);
        let classes = Classes::new(layout, KeyFormat::Address, CLASSES, places);
        for class in 0..CLASSES {
            classes.set_interface(class, 0, INTERFACE, classes.slot_address(class, 0));
        }
        Heap { methods: MethodTable::new(classes), loaded: Default::default() }
    }

    /// The key of a class. It changes only while the world is stopped.
    pub fn key(&self, class: usize) -> u64 {
        self.methods.classes.key(class)
    }

    pub fn class_at(&self, key: u64) -> usize {
        self.methods.classes.class_at(key)
    }

    /// The token that an answer depends on. It is the address of the method's vtable slot, so it
    /// moves with the class.
    pub fn token(&self, class: usize, selector: usize) -> u64 {
        self.methods.classes.slot_address(class, selector)
    }
}
