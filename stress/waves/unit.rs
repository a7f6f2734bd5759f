//! What is loaded and unloaded as one: some classes, their methods, and code that sends to them.

use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use picache::{Action, Attachment, Code, Engine, Error, Family, Key, Miss, Site, SiteOptions};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::port::Method;

use crate::method::wrong;

/// Units share selectors, so that the dead and the living share hashed tables too.
const SELECTORS: u64 = 64;

/// Its address is its key, and its one method returns its identity.
struct Class {
    method: Code,
    identity: u32,
}

pub fn family(engine: &Engine) -> Result<Family, Error> {
    // SAFETY: a key is the address of a class that its caller keeps loaded.
    let resolve = |miss: &mut Miss<'_>| unsafe { &*(miss.key() as *const Class) }.method.start();
    engine.family(Key::arg(0).load64(0), move |miss| Action::call(resolve(miss))).build()
}

/// Fields drop in order, so the call is detached before its memory goes.
pub struct Unit {
    _attachment: Attachment,
    sender: Code,
    pub site: Site,
    classes: Box<[Class]>,
    /// The wave at whose end it is unloaded.
    pub last_wave: u64,
}

impl Unit {
    /// It may not be called until code has been [published](Self::publish).
    pub fn load(family: &Family, last_wave: u64, random: &mut Rng) -> Result<Unit, Error> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let engine = family.engine();
        let count = [1, 1, 1, 2, 3, 6][random.usize(..6)];
        let class = |_| {
            let identity = LOADED.fetch_add(1, Ordering::Relaxed) as u32;
            let mut method = engine.allocate(random.usize(32..4000))?;
            method.write(0, &asm::returning(identity))?;
            Ok(Class { method, identity })
        };
        let classes = (0..count).map(class).collect::<Result<_, Error>>()?;
        let site = family.site_with(random.u64(..SELECTORS), SiteOptions::new().limit(4))?;
        let Forwarder { bytes, branch } = Forwarder::aligned();
        let mut sender = engine.allocate(bytes.len())?;
        sender.write(0, &bytes)?;
        Ok(Unit { _attachment: site.attach(&sender, branch)?, sender, site, classes, last_wave })
    }

    /// Covers every unit loaded so far.
    pub fn publish(&self) -> Result<(), Error> {
        self.sender.publish().map(drop)
    }

    pub fn keys(&self) -> impl Iterator<Item = u64> {
        self.classes.iter().map(|class| std::ptr::from_ref(class) as u64)
    }

    pub fn call(&self) {
        for (key, class) in self.keys().zip(&self.classes) {
            let object = std::ptr::from_ref(&key) as u64;
            // SAFETY: the object starts with its class's address, and every action calls a method.
            let result = unsafe { self.sender.start().cast::<Method>()(object, 0) };
            if result != u64::from(class.identity) {
                wrong(&class.identity, &result);
            }
        }
    }
}
