//! The least of an interpreter: objects, methods, and a loop over send instructions.
//!
//! `c/vm.h` is the same in C.

use fastrand::Rng;
use picache::{Action, ActionKind, Engine, Family, Key};

use crate::suite::timing::time;
use crate::suite::workload::{SELECTORS, Site, Workload};

/// Slots in the peer's global table.
pub const GLOBAL_SLOTS: usize = 1 << 12;

pub struct Object {
    /// Never zero, which marks an empty way in a data cache.
    pub class: u32,
    pub field: u32,
}

pub type Code = extern "C" fn(&Object, u64) -> u64;

#[derive(Clone, Copy)]
pub struct Method {
    pub code: Code,
    pub data: u64,
}

#[inline(never)]
extern "C" fn code<const CLASS: u64>(receiver: &Object, data: u64) -> u64 {
    (u64::from(receiver.field) ^ data) + CLASS + 1
}

macro_rules! codes {
    ($($class:literal)*) => { [$(code::<$class>),*] };
}

/// One for each class and not each selector, or mispredicted calls would hide the cost of a hit.
pub const CODES: [Code; 16] = codes!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

impl Method {
    pub fn of(selector: usize, class: usize) -> Method {
        Method { code: CODES[class], data: (selector * CODES.len() + class) as u64 }
    }

    pub fn action(self) -> Action {
        Action::call_with(self.code as *const (), self.data)
    }

    /// # Safety
    /// The action came from [`action`](Self::action).
    #[inline(always)]
    pub unsafe fn from_action(action: Action) -> Method {
        let ActionKind::CallWith(code, data) = action.kind() else { unreachable!() };
        // SAFETY: the caller vouches that it was a `Code`.
        Method { code: unsafe { code.cast() }, data }
    }
}

/// Where the peer's global table keeps a method. A class's methods are neighbours, to save cache.
#[inline(always)]
pub fn global_slot(selector: u32, class: u32) -> usize {
    ((class.wrapping_mul(0x9e37_79b1) >> 20) ^ selector) as usize % GLOBAL_SLOTS
}

/// An object of each class.
pub struct Heap(pub Vec<Object>);

impl Heap {
    /// Classes are unevenly spaced, and placed so that the peer's global table has no collisions.
    pub fn new(seed: u64) -> Heap {
        let mut rng = Rng::with_seed(seed);
        let (mut objects, mut class) = (Vec::<Object>::new(), 0x10_0000);
        let row = |class| global_slot(0, class) / SELECTORS;
        while objects.len() < CODES.len() {
            class += 16 * rng.u32(8..64);
            if objects.iter().all(|object| row(object.class) != row(class)) {
                objects.push(Object { class, field: rng.u32(..) });
            }
        }
        Heap(objects)
    }

    /// The VM's full method lookup, which no timed send reaches.
    pub fn resolver(&self) -> impl Fn(u32, u32) -> Method + use<> {
        let classes: Vec<_> = self.0.iter().map(|object| object.class).collect();
        move |selector, class| {
            Method::of(selector as usize, classes.binary_search(&class).expect("a class"))
        }
    }

    pub fn family(&self, engine: &Engine) -> Family {
        let resolve = self.resolver();
        let family = engine.family(Key::arg(0), move |miss| {
            resolve(miss.selector() as u32, miss.key() as u32).action()
        });
        family.build().expect("a family")
    }

    /// What the calls of one pass add up to.
    pub fn sum(&self, workload: &Workload) -> u64 {
        let result = |(site, class): (&Site, usize)| {
            let Method { code, data } = Method::of(site.selector, class);
            code(&self.0[class], data)
        };
        workload.calls().map(result).sum()
    }
}

/// A workload's receivers, and the result that they must give.
pub struct Program<'a> {
    heap: &'a Heap,
    workload: &'a Workload,
    receivers: Vec<&'a Object>,
    sum: u64,
}

impl<'a> Program<'a> {
    pub fn new(heap: &'a Heap, workload: &'a Workload) -> Program<'a> {
        let receivers = workload.classes.iter().map(|&class| &heap.0[class]).collect();
        Program { heap, workload, receivers, sum: heap.sum(workload) }
    }

    /// A side of a race. `instruction` is given a selector, and `find` a receiver's class.
    pub fn side<I>(
        &self,
        instruction: impl Fn(u32) -> I,
        find: impl Fn(&I, u32) -> Method,
    ) -> impl Fn() -> f64 {
        let sites = self.workload.sites.iter();
        let code: Vec<_> = sites.map(|site| instruction(site.selector as u32)).collect();
        // Every site meets its classes in one order. The way that hits then foretells the callee,
        // which halves a data cache's time.
        for object in &self.heap.0[..self.workload.degree()] {
            pass(&code, &vec![object; code.len()], &find);
        }
        let checked =
            move || assert_eq!(pass(&code, &self.receivers, &find), self.sum, "a wrong method ran");
        checked();
        move || {
            // Short passes would feel what the last side evicted.
            if self.workload.passes > 1 {
                checked();
            }
            let passes = || (0..self.workload.passes).for_each(|_| checked());
            time(self.workload.calls_in_round(), passes).0
        }
    }
}

/// Laps of `code`, in which each instruction gets the next receiver. Only this may call `find`, so
/// that it is inlined.
#[inline(never)]
fn pass<I>(code: &[I], receivers: &[&Object], find: &impl Fn(&I, u32) -> Method) -> u64 {
    let mut sum = 0;
    for lap in receivers.chunks_exact(code.len()) {
        for (instruction, receiver) in code.iter().zip(lap) {
            let Method { code, data } = find(instruction, receiver.class);
            sum += code(receiver, data);
        }
    }
    sum
}
