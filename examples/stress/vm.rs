//! The engine, and the family that dispatches on classes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use memoffset::offset_of;
use picache::{Answer, Convention, Engine, Error, Family, Key, Miss, Tables};

use crate::heap::{Class, Heap, Place};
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
    let (selector, class) = (miss.selector() as usize, heap.class_at(miss.key()));
    // SAFETY: a call's first argument is a receiver, which outlives the call.
    let receiver = miss.arg(0).map(|address| unsafe { &*(address as *const Receiver) });
    // It is another than `class` at a site that is bound to a key.
    let own = receiver.map_or(class, |receiver| heap.class_at(receiver.key.get()));
    if world.poll_in_resolver() {
        receiver.inspect(|receiver| receiver.key.set(own.key()));
        match (fastrand::bool(), receiver) {
            // SAFETY: the receiver starts with its class's address.
            (true, Some(_)) => unsafe { miss.refresh() },
            (true, None) => miss.refresh_with(own.key(), 0),
            // Then the answer must not be cached under the old key.
            (false, _) => {}
        }
    }
    let holder = if selector == FINAL { &heap.classes[ROOT] } else { class };
    // SAFETY: a method is freed only after a handshake, and this thread makes none here.
    let method = unsafe { &*holder.method(selector) };
    // Now and then, dawdle so that an invalidation can overtake the answer.
    match fastrand::u8(..) {
        0 => std::thread::yield_now(),
        1 => return method.action().once(),
        _ => {}
    }
    method.action().depends_on(holder.token(selector))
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
        let (heap, world) = (Arc::new(Heap::new()), Arc::new(World::new(callers)));
        let counts = Arc::new(Counts::default());
        let (resolver, observer) = ((Arc::clone(&heap), Arc::clone(&world)), Arc::clone(&counts));
        let engine = Engine::builder().on_event(move |event| observer.note(event)).build()?;
        engine.patching()?;
        let tables = Tables::new()
            .vtable_inline(offset_of!(Place, vtable) as i32)
            .itable_inline(offset_of!(Place, itable) as i32)
            .method_records(offset_of!(Method, code) as i32)
            .pass_record();
        let family = engine
            .family(Key::arg(0).load64(0), move |miss| resolve(&resolver.0, &resolver.1, miss))
            .convention(Convention::c().data_in_arg(1))
            .tables(tables)
            .build()?;
        let (retired, stopped) = Default::default();
        let vm = Vm {
            family,
            heap,
            world,
            safepoints: Safepoints::new(callers),
            retired,
            counts,
            stopped,
        };
        for class in &vm.heap.classes {
            vm.load(class, &mut class.definitions.lock().unwrap());
        }
        Ok(vm)
    }

    pub fn engine(&self) -> &Engine {
        self.family.engine()
    }

    /// Makes a new class at the address of `class`, which has no definitions.
    pub fn load(&self, class: &Class, definitions: &mut Vec<Definition>) {
        let identity = self.counts.classes_loaded.fetch_add(1, Ordering::Relaxed) + 1;
        for selector in 0..SELECTORS {
            let definition = Definition::interpreted(identity, selector as u64);
            class.install(selector, &definition.method, true);
            definitions.push(definition);
        }
        class.identity.store(identity, Ordering::Release);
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
