//! Classes, and the places that a collector moves them between.

use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};

use crate::method::{Definition, Method};
use crate::vm::{CLASSES, INTERFACE, SELECTORS};

/// Half are empty.
pub const PLACES: usize = 2 * CLASSES;

/// What stubs read of a class. Its address is the key of the class that is there.
#[repr(C)]
#[derive(Default)]
pub struct Place {
    /// Some slots are left empty, so that calls fall through to the hashed table.
    pub vtable: [AtomicU64; SELECTORS],
    /// One row, and the end.
    pub itable: [AtomicU64; 4],
    class: AtomicUsize,
}

/// Its key is reused when another class is loaded in its place.
#[derive(Default)]
pub struct Class {
    /// It changes only while the world is stopped.
    place: AtomicPtr<Place>,
    methods: [AtomicU64; SELECTORS],
    pub identity: AtomicU64,
    /// By selector. Whoever changes the class holds this until the change is complete.
    pub definitions: Mutex<Vec<Definition>>,
}

impl Class {
    fn place(&self) -> &Place {
        // SAFETY: a class is reached only through its heap, which has given it one of its own places.
        unsafe { &*self.place.load(Ordering::Relaxed) }
    }

    pub fn key(&self) -> u64 {
        self.place.load(Ordering::Relaxed) as u64
    }

    /// What an answer depends on: the slot, whichever method is in it. So it moves with the class.
    pub fn token(&self, selector: usize) -> u64 {
        self.place().vtable[selector].as_ptr() as u64
    }

    pub fn method(&self, selector: usize) -> *const Method {
        self.methods[selector].load(Ordering::Acquire) as *const Method
    }

    pub fn install(&self, selector: usize, method: &Method, in_vtable: bool) {
        self.methods[selector].store(method.address(), Ordering::Release);
        let slot = if in_vtable { method.address() } else { 0 };
        self.place().vtable[selector].store(slot, Ordering::Release);
    }
}

pub struct Heap {
    pub classes: [Class; CLASSES],
    places: Vec<Place>,
}

impl Heap {
    pub fn new() -> Heap {
        let places = (0..PLACES).map(|_| Place::default()).collect();
        let heap = Heap { classes: Default::default(), places };
        for place in &heap.places {
            place.itable[0].store(INTERFACE, Ordering::Relaxed);
            place.itable[1].store(place.vtable.as_ptr() as u64, Ordering::Relaxed);
        }
        (0..CLASSES).for_each(|class| heap.put(class, class, [0; SELECTORS]));
        heap
    }

    fn put(&self, class: usize, place: usize, vtable: [u64; SELECTORS]) {
        let place = &self.places[place];
        place.class.store(class, Ordering::Relaxed);
        place.vtable.iter().zip(vtable).for_each(|(slot, it)| slot.store(it, Ordering::Relaxed));
        self.classes[class].place.store(std::ptr::from_ref(place).cast_mut(), Ordering::Relaxed);
    }

    fn place_at(&self, key: u64) -> usize {
        (key - self.places.as_ptr() as u64) as usize / size_of::<Place>()
    }

    pub fn class_at(&self, key: u64) -> &Class {
        &self.classes[self.places[self.place_at(key)].class.load(Ordering::Relaxed)]
    }

    /// With the world stopped, moves what is in each place to the one that `destinations` has for it.
    pub fn rearrange(&self, destinations: &[usize]) {
        let read = |slot: &AtomicU64| slot.load(Ordering::Relaxed);
        let old =
            self.classes.each_ref().map(|it| (it.key(), it.place().vtable.each_ref().map(read)));
        for (class, (key, vtable)) in old.into_iter().enumerate() {
            self.put(class, destinations[self.place_at(key)], vtable);
        }
    }
}
