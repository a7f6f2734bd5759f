//! The engine, and the family that dispatches on classes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use picache::{Answer, Engine, Error, Family, Miss};

use crate::heap::Heap;
use crate::method::{Definition, Method, Receiver, WRONG_DISPATCHES};
use crate::report::Counts;
use crate::safepoint::Safepoints;
use crate::world::World;

pub const CLASSES: usize = 24;
/// A selector is also its slot in the tables.
pub const SELECTORS: usize = 6;
/// No class overrides this selector: the root's method serves them all.
pub const FINAL: usize = 0;
/// The class that super sends name. It is never unloaded.
pub const ROOT: usize = 0;
pub const INTERFACE: u64 = 1;
/// The identity of a class that is not loaded.
pub const UNLOADED: u64 = 0;

fn resolve(heap: &Heap, world: &World, miss: &mut Miss<'_>) -> Answer {
    let selector = miss.selector() as usize;
    let class = heap.class_at(miss.key());
    // SAFETY: a call's first argument is a receiver, which outlives the call.
    let receiver = miss.arg(0).map(|address| unsafe { &*(address as *const Receiver<'_>) });
    // The receiver's own class. It differs from `class` at a site that is bound to a key.
    let own = receiver.map_or(class, |receiver| heap.class_at(receiver.key.get()));
    if world.poll_in_resolver() {
        if let Some(receiver) = receiver {
            receiver.key.set(heap.key(own));
        }
        match (fastrand::bool(), receiver) {
            // SAFETY: the receiver starts with its class's address.
            (true, Some(_)) => unsafe { miss.refresh() },
            (true, None) => miss.refresh_with(heap.key(own), 0),
            // Then the answer must not be cached under the old key.
            (false, _) => {}
        }
    }
    let holder = if selector == FINAL { ROOT } else { class };
    // SAFETY: a method is freed only after a handshake, and this thread makes none here.
    let method = unsafe { &*(heap.methods.get(holder, selector) as *const Method) };
    // Now and then, dawdle so that an invalidation can overtake the answer.
    match fastrand::u8(..) {
        0 => std::thread::yield_now(),
        1 => return method.action().once(),
        _ => {}
    }
    let token = heap.token(holder, selector);
    // Some answers for the final method are ordinary, so that a site that was bound learns cases too.
    if selector == FINAL && fastrand::u8(..8) > 0 {
        return method.action().for_every_receiver(token);
    }
    method.action().depends_on(token)
}

pub struct Vm {
    pub family: Family,
    pub heap: Arc<Heap>,
    pub world: Arc<World>,
    pub safepoints: Safepoints,
    /// Methods that calls under way may still reach.
    #[allow(clippy::vec_box, reason = "those calls hold the addresses")]
    pub retired: Mutex<Vec<Box<Method>>>,
    pub counts: Arc<Counts>,
    stopped: AtomicBool,
}

impl Vm {
    pub fn new(callers: usize) -> Result<Vm, Error> {
        let counts = Arc::new(Counts::default());
        let observer = Arc::clone(&counts);
        let engine = Engine::builder().on_event(move |event| observer.note(event)).build()?;
        engine.patching()?;
        let heap = Arc::new(Heap::new());
        let world = Arc::new(World::new(callers));
        let builder = {
            let resolvers_heap = Arc::clone(&heap);
            let resolvers_world = Arc::clone(&world);
            heap.methods
                .family(&engine, move |miss| resolve(&resolvers_heap, &resolvers_world, miss))
        };
        let vm = Vm {
            family: builder.build()?,
            heap,
            world,
            safepoints: Safepoints::new(callers),
            retired: Mutex::default(),
            counts,
            stopped: AtomicBool::new(false),
        };
        for (class, loaded) in vm.heap.loaded.iter().enumerate() {
            vm.load(class, &mut loaded.definitions.lock().unwrap());
        }
        Ok(vm)
    }

    pub fn engine(&self) -> &Engine {
        self.family.engine()
    }

    /// Makes a new class at the address of `class`, which has no definitions.
    pub fn load(&self, class: usize, definitions: &mut Vec<Definition>) {
        let identity = self.counts.classes_loaded.fetch_add(1, Ordering::Relaxed) + 1;
        for selector in 0..SELECTORS {
            let definition = Definition::interpreted(identity, selector as u64);
            self.heap.methods.define(class, selector, definition.method.address());
            definitions.push(definition);
        }
        self.heap.loaded[class].identity.store(identity, Ordering::Release);
    }

    /// Repeats `step` until the run ends. If it fails or panics, that ends the run.
    pub fn work(&self, mut step: impl FnMut() -> Result<(), Error>) -> Result<(), Error> {
        struct StopOnDrop<'a>(&'a Vm);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.stop();
            }
        }
        let _stop = StopOnDrop(self);
        while self.is_running() {
            step()?;
        }
        Ok(())
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    /// One wrong dispatch ends the run, since the next may go to memory that has been freed.
    pub fn is_running(&self) -> bool {
        !self.stopped.load(Ordering::Relaxed) && WRONG_DISPATCHES.load(Ordering::Relaxed) == 0
    }
}
