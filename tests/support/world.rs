//! Classes with vtables and itables, whose one method can be redefined.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use memoffset::offset_of;
use picache::{
    Action, Answer, Convention, Engine, Family, Key, Miss, Site, SiteOptions, SiteState, Tables,
};

use super::port::Port;

pub const SELECTOR: u64 = 77;
pub const INTERFACE: u64 = 0x1face;
pub const CLASSES: usize = 24;
pub const STATES: [SiteState; 7] = [
    SiteState::Unlinked,
    SiteState::Monomorphic,
    SiteState::Polymorphic,
    SiteState::Bound,
    SiteState::Vtable,
    SiteState::Itable,
    SiteState::Hashed,
];

/// A method record. Every method has the same code, which returns the record's `result`.
#[repr(C)]
pub struct Definition {
    code: u64,
    result: u64,
}

/// The address of a [`Definition`], as a data word: it is wider than some targets' pointers.
#[repr(transparent)]
pub struct DefinitionWord(u64);

/// Tests find it by its address, and a function that may be inlined can have several.
#[inline(never)]
pub extern "C-unwind" fn run(_receiver: u64, definition: DefinitionWord) -> u64 {
    // SAFETY: only a site's call makes this word, and the heap keeps every definition.
    unsafe { (*(definition.0 as *const Definition)).result }
}

#[repr(C)]
#[derive(Default)]
pub struct Class {
    vtable: [AtomicU64; 2],
    /// Another interface, ours, and the end.
    itable: [[AtomicU64; 2]; 3],
    method: AtomicU64,
}

#[repr(C)]
pub struct Object {
    pub class: u64,
    pub field: u64,
}

type Interceptor = Arc<dyn Fn(&mut Miss<'_>, Action) -> Answer + Send + Sync>;

/// The VM's side: what a resolver can see.
#[derive(Default)]
pub struct Heap {
    classes: [Class; CLASSES],
    definitions: Mutex<Vec<Arc<Definition>>>,
    interceptor: Mutex<Option<Interceptor>>,
    resolutions: AtomicU64,
}

impl Heap {
    pub fn key(&self, class: usize) -> u64 {
        std::ptr::from_ref(&self.classes[class]) as u64
    }

    /// Makes the method of `class` return `result`, in its tables too. It invalidates nothing.
    pub fn define(&self, class: usize, result: u64) {
        let definition = Arc::new(Definition { code: run as *const () as u64, result });
        let class = &self.classes[class];
        for slot in [&class.vtable[1], &class.method] {
            slot.store(Arc::as_ptr(&definition) as u64, Ordering::Release);
        }
        self.definitions.lock().unwrap().push(definition);
    }

    /// Empties the table slots of `class`, so that megamorphic sites reach the resolver.
    pub fn hide_from_tables(&self, class: usize) {
        self.classes[class].vtable[1].store(0, Ordering::Release);
    }

    /// The right answer for `class` now.
    pub fn action(&self, class: usize) -> Action {
        Action::call_with(run as *const (), self.classes[class].method.load(Ordering::Acquire))
    }

    fn resolve(&self, miss: &mut Miss<'_>) -> Answer {
        self.resolutions.fetch_add(1, Ordering::Relaxed);
        let class = (miss.key() - self.key(0)) as usize / size_of::<Class>();
        let (action, interceptor) = (self.action(class), self.interceptor.lock().unwrap().clone());
        interceptor.map_or(action.into(), |intercept| intercept(miss, action))
    }
}

/// A family over [`CLASSES`] classes. At first the method of class `n` returns `n`.
pub struct World {
    pub engine: Engine,
    pub family: Family,
    pub heap: Arc<Heap>,
    pub objects: Vec<Object>,
}

impl World {
    /// On aarch64 its engine enforces BTI, so that a missing landing pad fails the test.
    pub fn new() -> World {
        World::on(Engine::builder().branch_protection(true).build().expect("an engine"))
    }

    pub fn on(engine: Engine) -> World {
        let heap = Arc::new(Heap::default());
        for (index, class) in heap.classes.iter().enumerate() {
            class.itable[0][0].store(INTERFACE + 1, Ordering::Relaxed);
            class.itable[1][0].store(INTERFACE, Ordering::Relaxed);
            class.itable[1][1].store(class.vtable.as_ptr() as u64, Ordering::Relaxed);
            heap.define(index, index as u64);
        }
        let tables = Tables::new()
            .vtable_inline(offset_of!(Class, vtable) as i32)
            .itable_inline(offset_of!(Class, itable) as i32)
            .method_records(offset_of!(Definition, code) as i32)
            .pass_record();
        let resolver = Arc::clone(&heap);
        let family = engine
            .family(Key::arg(0).load64(0), move |miss| resolver.resolve(miss))
            .convention(Convention::c().data_in_arg(1))
            .tables(tables)
            .build()
            .expect("a family");
        let object = |class| Object { class: heap.key(class), field: 1000 + class as u64 };
        World { objects: (0..CLASSES).map(object).collect(), engine, family, heap }
    }

    pub fn key(&self, class: usize) -> u64 {
        self.heap.key(class)
    }

    pub fn receiver(&self, class: usize) -> u64 {
        std::ptr::from_ref(&self.objects[class]) as u64
    }

    /// How often the resolver has been asked.
    pub fn resolutions(&self) -> u64 {
        self.heap.resolutions.load(Ordering::Relaxed)
    }

    /// From now on `intercept` runs in the resolver, and may change the right answer to another
    /// that suits the call.
    pub fn intercept<A: Into<Answer>>(
        &self,
        intercept: impl Fn(&mut Miss<'_>, Action) -> A + Send + Sync + 'static,
    ) {
        let intercept = move |miss: &mut Miss<'_>, action| intercept(miss, action).into();
        *self.heap.interceptor.lock().unwrap() = Some(Arc::new(intercept));
    }

    /// Calls a site of this world with an object of `class`.
    pub fn call(&self, port: &Port<'_>, class: usize) -> u64 {
        // SAFETY: the object and the world's actions suit its family.
        unsafe { port.call(self.receiver(class), 0) }
    }

    /// The options of a site that [`warm`](Self::warm) takes to `state`.
    pub fn options_for(state: SiteState) -> SiteOptions {
        let options = SiteOptions::new().limit(4);
        match state {
            SiteState::Bound => options.bound(),
            SiteState::Vtable => options.vtable(1),
            SiteState::Itable => options.itable(INTERFACE, 1),
            _ => options,
        }
    }

    pub fn site_for(&self, state: SiteState) -> Site {
        self.family.site_with(SELECTOR, World::options_for(state)).expect("a site")
    }

    /// Calls with classes 0, 1, … until the site is in `state`. Returns how many that took.
    pub fn warm(&self, port: &Port<'_>, state: SiteState) -> usize {
        let classes = match state {
            SiteState::Unlinked => 0,
            SiteState::Monomorphic | SiteState::Bound => 1,
            SiteState::Polymorphic => 3,
            _ => 6,
        };
        for class in (0..classes).chain(0..classes) {
            self.call(port, class);
        }
        assert_eq!(port.site.profile().state, state);
        classes
    }
}
