//! The VM before it has any cache: objects, classes, and a slow lookup.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

// A name in the program is a number, as it is in most VMs.
pub const LEGS: u64 = 1;
pub const AGE: u64 = 2;
pub const WEIGHT: u64 = 3;

// A class is known by its index in `Vm::classes`.
pub const ANIMAL: u64 = 0;
pub const DOG: u64 = 1;
pub const BIRD: u64 = 2;

/// Its words are atomic because generated code will write them, and threads will share them.
#[repr(C)]
pub struct Object {
    pub class: AtomicU64,
    pub fields: [AtomicU64; 4],
}

impl Object {
    pub fn new(class: u64) -> Object {
        Object { class: AtomicU64::new(class), fields: Default::default() }
    }

    pub fn class(&self) -> u64 {
        self.class.load(Ordering::Acquire)
    }
}

pub type Method = extern "C" fn(&Object) -> u64;

/// A method that returns `N`.
pub extern "C" fn returns<const N: u64>(_: &Object) -> u64 {
    N
}

#[derive(Default)]
pub struct Class {
    pub parent: Option<u64>,
    pub methods: HashMap<u64, Method>,
    /// The name of the property in each field of its objects.
    pub properties: Vec<u64>,
}

/// Clones are handles to the same VM.
#[derive(Clone)]
pub struct Vm {
    pub classes: Arc<Mutex<Vec<Class>>>,
}

impl Vm {
    /// An animal has four legs. A dog inherits that, and a bird overrides it.
    pub fn new() -> Vm {
        let kind_of_animal = || Class { parent: Some(ANIMAL), ..Class::default() };
        let classes = vec![Class::default(), kind_of_animal(), kind_of_animal()];
        let vm = Vm { classes: Arc::new(Mutex::new(classes)) };
        vm.define(ANIMAL, LEGS, returns::<4>);
        vm.define(BIRD, LEGS, returns::<2>);
        vm
    }

    pub fn define(&self, class: u64, name: u64, method: Method) {
        self.classes.lock().unwrap()[class as usize].methods.insert(name, method);
    }

    /// Searches the class and then its ancestors. This is the work that a cache saves.
    pub fn find_method(&self, mut class: u64, name: u64) -> Method {
        let classes = self.classes.lock().unwrap();
        loop {
            let Class { parent, methods, .. } = &classes[class as usize];
            if let Some(&method) = methods.get(&name) {
                return method;
            }
            class = parent.expect("no such method");
        }
    }
}
