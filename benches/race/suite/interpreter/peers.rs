//! The data caches that an interpreter would have of its own. `c/peers.h` is the same in C.

use std::cell::Cell;

use super::vm::{GLOBAL_SLOTS, Method, global_slot};

const WAYS: usize = 4;

/// The VM's full lookup, from a selector and a class.
pub type Resolver<'a> = &'a dyn Fn(u32, u32) -> Method;

/// One entry, in the instruction.
pub struct OneEntry {
    class: Cell<u32>,
    selector: u32,
    method: Cell<Method>,
}

impl OneEntry {
    pub fn new(selector: u32) -> OneEntry {
        OneEntry { class: Cell::new(0), selector, method: Cell::new(Method::of(0, 0)) }
    }

    #[inline(always)]
    pub fn find(&self, class: u32, resolve: Resolver<'_>) -> Method {
        if self.class.get() != class {
            self.miss(class, resolve);
        }
        self.method.get()
    }

    #[cold]
    #[inline(never)]
    fn miss(&self, class: u32, resolve: Resolver<'_>) {
        self.class.set(class);
        self.method.set(resolve(self.selector, class));
    }
}

/// Aligned so that none straddles two cache lines.
#[derive(Clone)]
#[repr(align(32))]
struct Slot {
    pair: Cell<u64>,
    method: Cell<Method>,
}

/// A direct-mapped table, for the sites that have outgrown their ways.
pub struct Global<'a> {
    slots: Box<[Slot; GLOBAL_SLOTS]>,
    resolve: Resolver<'a>,
}

impl<'a> Global<'a> {
    pub fn new(resolve: Resolver<'a>) -> Global<'a> {
        let empty = Slot { pair: Cell::new(0), method: Cell::new(Method::of(0, 0)) };
        let slots = vec![empty; GLOBAL_SLOTS].try_into().ok().expect("that many");
        Global { slots, resolve }
    }

    #[inline(always)]
    fn find(&self, selector: u32, class: u32) -> Method {
        let slot = &self.slots[global_slot(selector, class)];
        let pair = u64::from(selector) << 32 | u64::from(class);
        if slot.pair.get() != pair {
            self.miss(slot, pair);
        }
        slot.method.get()
    }

    #[cold]
    #[inline(never)]
    fn miss(&self, slot: &Slot, pair: u64) {
        slot.pair.set(pair);
        slot.method.set((self.resolve)((pair >> 32) as u32, pair as u32));
    }
}

/// Four ways in the instruction. If `SKIPS`, a site that overflows goes straight to the table.
#[repr(C)]
pub struct Ways<const SKIPS: bool> {
    classes: [Cell<u32>; WAYS],
    selector: u32,
    overflowed: Cell<bool>,
    methods: [Cell<Method>; WAYS],
}

impl<const SKIPS: bool> Ways<SKIPS> {
    pub fn new(selector: u32) -> Self {
        let methods = [Method::of(0, 0); WAYS].map(Cell::new);
        Ways { classes: Default::default(), selector, overflowed: Cell::new(false), methods }
    }

    #[inline(always)]
    pub fn find(&self, class: u32, global: &Global<'_>) -> Method {
        if !(SKIPS && self.overflowed.get()) {
            for (way, method) in self.classes.iter().zip(&self.methods) {
                if way.get() == class {
                    return method.get();
                }
            }
            if !self.overflowed.get() {
                self.miss(class, global.resolve);
            }
        }
        global.find(self.selector, class)
    }

    #[cold]
    #[inline(never)]
    fn miss(&self, class: u32, resolve: Resolver<'_>) {
        match self.classes.iter().position(|way| way.get() == 0) {
            Some(way) => {
                self.classes[way].set(class);
                self.methods[way].set(resolve(self.selector, class));
            }
            None => self.overflowed.set(true),
        }
    }
}
