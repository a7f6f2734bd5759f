//! The whole toy VM: an object of each class, one selector whose methods can be redefined, and a
//! resolver that a test can intercept.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use memoffset::offset_of;
use picache::{Action, Answer, Engine, Family, Miss, Site, SiteOptions, SiteState};

use crate::classes::{ClassLayout, Classes, KeyFormat};
use crate::methods::MethodTable;
use crate::port::{Port, heat};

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

/// A site's state, and which code its calls go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stage {
    pub state: SiteState,
    /// They go to the cold stub, and not to the best code for the state.
    pub is_cold: bool,
}

impl Stage {
    pub const COLD: Stage = Stage { state: SiteState::Polymorphic, is_cold: true };

    pub const fn hot(state: SiteState) -> Stage {
        Stage { state, is_cold: false }
    }
}

pub const STAGES: [Stage; 8] = [
    Stage::hot(SiteState::Unlinked),
    Stage::hot(SiteState::Monomorphic),
    Stage::COLD,
    Stage::hot(SiteState::Polymorphic),
    Stage::hot(SiteState::Bound),
    Stage::hot(SiteState::Vtable),
    Stage::hot(SiteState::Itable),
    Stage::hot(SiteState::Hashed),
];

/// The vtable slot of [`SELECTOR`]. Slot 0 stays empty, so that a stub must use the number.
const SLOT: usize = 1;

/// A method record. The usual code is [`run`], which returns the record's `result`.
#[repr(C)]
pub struct Definition {
    code: u64,
    result: u64,
}

const _: () = assert!(offset_of!(Definition, code) == 0, "as a method table requires");

/// The address of a [`Definition`], as a data word: it is wider than some targets' pointers.
#[repr(transparent)]
pub struct DefinitionWord(u64);

/// The usual code of a method. Tests find it by its address, and a function that may be inlined can
/// have several.
#[inline(never)]
pub extern "C-unwind" fn run(_receiver: u64, definition: DefinitionWord) -> u64 {
    // SAFETY: only a site's call makes this word, and the heap keeps every definition.
    unsafe { (*(definition.0 as *const Definition)).result }
}

#[repr(C)]
pub struct Object {
    pub class: u64,
    pub field: u64,
}

type Interceptor = Arc<dyn Fn(&mut Miss<'_>, Action) -> Answer + Send + Sync>;

/// The part of a world that its resolver holds.
pub struct Heap {
    methods: MethodTable,
    /// Every method that there has been, since a call may still be on its way to an old one.
    definitions: Mutex<Vec<Arc<Definition>>>,
    interceptor: Mutex<Option<Interceptor>>,
    resolutions: AtomicU64,
}

impl Heap {
    fn new() -> Heap {
        let layout = ClassLayout { vtable_slots: SLOT + 1, interfaces: 2, itable_first: false };
        // With the gap, the distance between keys is not a power of two.
        let places = layout.even_places(CLASSES, 1);
        let classes = Classes::new(layout, KeyFormat::Address, CLASSES, places);
        for class in 0..CLASSES {
            // Another interface comes first, so that an itable stub has to search.
            classes.set_interface(class, 0, INTERFACE + 1, 0);
            classes.set_interface(class, 1, INTERFACE, classes.slot_address(class, 0));
        }
        let heap = Heap {
            methods: MethodTable::new(classes),
            definitions: Mutex::default(),
            interceptor: Mutex::default(),
            resolutions: AtomicU64::new(0),
        };
        for class in 0..CLASSES {
            heap.define(class, class as u64);
        }
        heap
    }

    pub fn key(&self, class: usize) -> u64 {
        self.methods.classes.key(class)
    }

    /// Makes the method of `class` return `result`, in its tables too. It invalidates nothing.
    pub fn define(&self, class: usize, result: u64) {
        self.define_with_code(class, run as *const () as u64, result);
    }

    /// As [`define`](Self::define), for a method that runs `code` in place of [`run`].
    pub fn define_with_code(&self, class: usize, code: u64, result: u64) {
        let definition = Arc::new(Definition { code, result });
        self.methods.define(class, SLOT, Arc::as_ptr(&definition) as u64);
        self.definitions.lock().unwrap().push(definition);
    }

    /// Empties the table slots of `class`, so that megamorphic sites reach the resolver.
    pub fn hide_from_tables(&self, class: usize) {
        self.methods.classes.set_slot(class, SLOT, 0);
    }

    /// The right answer for `class` now.
    pub fn action(&self, class: usize) -> Action {
        let record = self.methods.get(class, SLOT);
        // SAFETY: the heap keeps every definition.
        let code = unsafe { (*(record as *const Definition)).code };
        Action::call_with(code as *const (), record)
    }

    fn resolve(&self, miss: &mut Miss<'_>) -> Answer {
        self.resolutions.fetch_add(1, Ordering::Relaxed);
        let action = self.action(self.methods.classes.class_at(miss.key()));
        // The interceptor may call a site or never return, so it runs with the lock let go.
        let interceptor = self.interceptor.lock().unwrap().clone();
        match interceptor {
            Some(intercept) => intercept(miss, action),
            None => action.into(),
        }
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
    /// A world on a new engine. On aarch64 that engine enforces BTI, so that a missing landing pad
    /// fails the test.
    #[allow(clippy::new_without_default, reason = "it makes an engine, which is no default value")]
    pub fn new() -> World {
        World::on(Engine::builder().branch_protection(true).build().expect("an engine"))
    }

    pub fn on(engine: Engine) -> World {
        let heap = Arc::new(Heap::new());
        let resolver = Arc::clone(&heap);
        let builder = heap.methods.family(&engine, move |miss| resolver.resolve(miss));
        let family = builder.build().expect("a family");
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
            SiteState::Vtable => options.vtable(SLOT as u32),
            SiteState::Itable => options.itable(INTERFACE, SLOT as u32),
            _ => options,
        }
    }

    pub fn site_for(&self, state: SiteState) -> Site {
        self.family.site_with(SELECTOR, World::options_for(state)).expect("a site")
    }

    /// Calls with classes 0, 1, … until the site is in `state` and has its best code. Returns how
    /// many classes that took.
    pub fn warm(&self, port: &Port<'_>, state: SiteState) -> usize {
        self.warm_to(port, Stage::hot(state))
    }

    /// As [`warm`](Self::warm), for any stage.
    pub fn warm_to(&self, port: &Port<'_>, stage: Stage) -> usize {
        let state = stage.state;
        let classes = match state {
            SiteState::Unlinked => 0,
            SiteState::Monomorphic | SiteState::Bound => 1,
            SiteState::Polymorphic => 3,
            _ => 6,
        };
        for class in (0..classes).chain(0..classes) {
            self.call(port, class);
        }
        if stage == Stage::hot(SiteState::Polymorphic) {
            heat(|| self.call(port, 0));
        }
        assert_eq!(port.site.profile().state, state);
        classes
    }
}
