//! A family whose methods seldom change, and the check of a call's result.
//!
//! Each method has a version, which every redefinition advances. Its action gives a *stamp* of its
//! selector, class and version, so each call shows which answer it ran.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use picache::{Action, Answer, Convention, Error, Family, Key, Miss, Scope};

use crate::method;
use crate::vm::Vm;
use crate::world::World;

pub const CLASSES: usize = 24;
pub const SELECTORS: usize = 4;
/// The keys that a class can have. Half are free, and some have 32 bits and some more.
pub const KEYS: std::ops::Range<u64> = (1 << 32) - CLASSES as u64..(1 << 32) + CLASSES as u64;
/// Far fewer answers than the family's sites need.
const SCARCE_ANSWERS: usize = 16;

/// How much room a family's tables have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Room {
    Ample,
    Scarce,
}

#[derive(Debug, Default)]
pub struct Versions {
    pub latest: AtomicU64,
    /// Each older version has been invalidated, and the invalidation has returned.
    pub oldest: AtomicU64,
    /// Whoever redefines the method holds this until the change is complete.
    changing: Mutex<()>,
}

/// Its key and its age change only while the world is stopped.
#[derive(Default)]
pub struct Class {
    pub key: AtomicU64,
    /// A minor collection has said that its key is old.
    pub is_old: AtomicBool,
    pub methods: [Versions; SELECTORS],
}

type Classes = [Class; CLASSES];

/// An object that is made for one call.
#[repr(C)]
pub struct Object {
    key: u64,
    /// A slot's fallback stores to this.
    pub mark: u64,
}

/// It is never inlined, so that it has one address for a `replace` to find.
#[inline(never)]
extern "C-unwind" fn give_data(_receiver: u64, data: u64) -> u64 {
    data
}

/// The number of a method, which is also its token.
fn number_of(selector: usize, class: usize) -> u64 {
    (selector * CLASSES + class) as u64
}

/// Versions differ in kind, so that a site's cases have more than one handler.
fn action(selector: usize, class: usize, version: u64) -> Action {
    let stamp = number_of(selector, class) << 32 | version;
    if version % 4 == 3 {
        Action::call_with(give_data as *const (), stamp)
    } else {
        Action::constant(stamp)
    }
}

fn resolve(classes: &Classes, world: &World, miss: &mut Miss<'_>) -> Answer {
    let selector = miss.selector() as usize;
    let key = |class: usize| classes[class].key.load(Ordering::Relaxed);
    let class = (0..CLASSES).find(|&class| key(class) == miss.key()).expect("a class's key");
    // With no refresh, the answer must not be cached under the old key.
    if world.poll_in_resolver() && fastrand::bool() {
        miss.refresh_with(key(class), 0);
    }
    let version = classes[class].methods[selector].latest.load(Ordering::Acquire);
    // Now and then, dawdle so that an invalidation or a review can come first.
    if fastrand::u8(..64) == 0 {
        std::thread::yield_now();
    }
    action(selector, class, version).depends_on(number_of(selector, class))
}

#[derive(Clone)]
pub struct CalmFamily {
    pub family: Family,
    pub classes: Arc<Classes>,
    pub room: Room,
}

impl CalmFamily {
    pub fn new(vm: &Vm, room: Room) -> Result<CalmFamily, Error> {
        let classes = Arc::new(Classes::default());
        for (class, key) in classes.iter().zip(KEYS) {
            class.key.store(key, Ordering::Relaxed);
        }
        let resolvers_classes = Arc::clone(&classes);
        let world = Arc::clone(&vm.world);
        let builder = vm
            .engine()
            .family(Key::arg(0).load64(0), move |miss| resolve(&resolvers_classes, &world, miss))
            .convention(Convention::c().data_in_arg(1));
        let builder = match room {
            Room::Ample => builder,
            Room::Scarce => builder.hashed_limit(SCARCE_ANSWERS),
        };
        Ok(CalmFamily { family: builder.build()?, classes, room })
    }

    pub fn key(&self, class: usize) -> u64 {
        self.classes[class].key.load(Ordering::Relaxed)
    }

    /// Runs the family's resolver, for a lookup that has one standing in.
    pub fn resolve(&self, vm: &Vm, miss: &mut Miss<'_>) -> Answer {
        resolve(&self.classes, &vm.world, miss)
    }

    /// Has `call` send to the object at the address that it is given, and checks the result. Returns
    /// the version that it ran.
    #[inline]
    pub fn send(&self, selector: usize, class: usize, call: impl FnOnce(u64) -> u64) -> u64 {
        let versions = &self.classes[class].methods[selector];
        let mut object = Object { key: self.key(class), mark: 0 };
        let oldest = versions.oldest.load(Ordering::Acquire);
        let stamp = call(&raw mut object as u64);
        let allowed = oldest..=versions.latest.load(Ordering::Acquire);
        let (number, version) = (stamp >> 32, stamp & u64::from(u32::MAX));
        if number != number_of(selector, class) || !allowed.contains(&version) {
            method::wrong(&(number_of(selector, class), allowed), &(number, version));
        }
        version
    }

    /// Advances a method's version, and removes the old one by a means that removes no other answer.
    pub fn redefine(&self, selector: usize, class: usize, random: &mut Rng) -> Result<(), Error> {
        let versions = &self.classes[class].methods[selector];
        let _changing = versions.changing.lock().unwrap();
        let version = versions.latest.fetch_add(1, Ordering::AcqRel) + 1;
        let [old, new] = [version - 1, version].map(|version| action(selector, class, version));
        match random.u8(..3) {
            0 => self.family.invalidate(Scope::pair(selector as u64, self.key(class))),
            1 => self.family.invalidate(Scope::token(number_of(selector, class))),
            _ => self.family.replace(old, new),
        }?;
        versions.oldest.store(version, Ordering::Release);
        Ok(())
    }
}
