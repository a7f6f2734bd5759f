//! Handlers with exits, and keys that require a kind of object: each of the manual's recipes, at a
//! site in every state and by every way in.
//!
//! Odd words are integers. A load that a guard should have prevented is from an address near zero,
//! and so ends the test with a fault.

mod allocation;
mod barriers;
mod closures;
mod elements;
mod exits;
mod typed_fields;

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use picache::{Action, Ending, Engine, Family, Handler, Key, Program, Site, SiteOptions};
#[cfg(machine_code)]
use picache_testkit::asm::{Form, LONGEST_SLOT, OwnRegisters, SlotFunction};
#[cfg(machine_code)]
use picache_testkit::block::Memory;
#[cfg(machine_code)]
use picache_testkit::gates::Inlined;
use picache_testkit::port::{Port, Way, heat};
use picache_testkit::rounds::reclaim;

/// The most shapes that a site meets. Their keys are from 1 up.
const SHAPES: u64 = 12;
/// What [`slow_path`] adds to its second argument.
const SLOW: u64 = 1 << 40;

type Function = unsafe extern "C" fn(u64, u64, u64) -> u64;

/// The code that exits lead to. Its result shows what its second argument was.
extern "C" fn slow_path(_receiver: u64, argument: u64, _: u64) -> u64 {
    SLOW.wrapping_add(argument)
}

fn address_of(function: Function) -> u64 {
    function as usize as u64
}

fn pointer_to<T>(target: &T) -> u64 {
    std::ptr::from_ref(target) as u64
}

fn integer(number: i64) -> u64 {
    (number << 1 | 1) as u64
}

/// One way to call a site.
enum Route<'a> {
    Port(Port<'a>),
    #[cfg(machine_code)]
    Slot(Inlined),
}

/// A site, and a way to call it with three arguments. The third is the address of `mark`, where an
/// inline slot's fallback leaves its trace.
struct Caller<'a> {
    site: &'a Site,
    route: Route<'a>,
    mark: Cell<u64>,
    /// Whether the route is an inline slot that must have room for each case of its site.
    holds_every_case: Cell<bool>,
}

impl<'a> Caller<'a> {
    /// A caller for each way in: the testkit's ways, and slots of each form.
    fn each(site: impl Fn() -> Site, mut with: impl FnMut(&Caller<'_>)) {
        for way in Way::ALL {
            let site = site();
            with(&Caller::new(&site, Route::Port(Port::open(&site, way))));
        }
        #[cfg(machine_code)]
        for form in [Form::Plain, Form::Calling, Form::Own(OwnRegisters::choose(|most| most / 2))] {
            let site = site();
            let function = SlotFunction { mark: (2, 0), ..SlotFunction::new(form, LONGEST_SLOT) };
            let slot = Inlined::of(&site, &function, Memory::Ours).unwrap();
            with(&Caller::new(&site, Route::Slot(slot)));
        }
    }

    fn new(site: &'a Site, route: Route<'a>) -> Caller<'a> {
        Caller { site, route, mark: Cell::new(0), holds_every_case: Cell::new(false) }
    }

    fn third_argument(&self) -> u64 {
        pointer_to(&self.mark)
    }

    /// Makes a call that must take no exit, so that a slot with room for it must serve it.
    fn call_staying(&self, receiver: u64, argument: u64) -> u64 {
        let result = self.call(receiver, argument);
        if self.holds_every_case.get() {
            assert_eq!(self.mark.get(), 0, "the slot took its fallback: {}", self.site.dump());
        }
        result
    }

    fn call(&self, receiver: u64, argument: u64) -> u64 {
        self.mark.set(0);
        self.call_with([receiver, argument, self.third_argument()])
    }

    /// Makes a call with any third argument, which an inline slot's fallback could not store
    /// through.
    fn call_with(&self, mut arguments: [u64; 3]) -> u64 {
        let function = match &self.route {
            Route::Port(port) => port.function,
            #[cfg(machine_code)]
            Route::Slot(slot) => Some(slot.start),
        };
        let family = self.site.family();
        // SAFETY: each test's objects are as its key and its handlers describe, or else its guards
        // turn them away. All its code is `Function`s.
        unsafe {
            let function = match function {
                Some(function) => function,
                None => {
                    match family.run(self.site.dispatch(arguments[0]), &mut arguments, &[]).unwrap()
                    {
                        Ending::Return(result) => return result.unwrap_or(0),
                        Ending::Jump(code, None) => code,
                        other => panic!("{other:?}"),
                    }
                }
            };
            function.cast::<Function>()(arguments[0], arguments[1], arguments[2])
        }
    }

    fn is_slot(&self) -> bool {
        !matches!(self.route, Route::Port(_))
    }
}

/// A family whose objects have their shape at +0. It has a handler for each of `programs`, and
/// `answer` makes an action of those for a shape.
fn family_of(programs: &[Program], answer: fn(&[Handler], u64) -> Action) -> Family {
    let handlers = Arc::new(OnceLock::<Vec<Handler>>::new());
    let known = Arc::clone(&handlers);
    let family = Engine::new()
        .unwrap()
        .family(Key::arg(0).load64(0), move |miss| answer(known.wait(), miss.key()));
    let family = family.build().unwrap();
    handlers
        .get_or_init(|| programs.iter().map(|program| family.handler(program).unwrap()).collect());
    family
}

/// Runs `check` for each shape, several times, at a site in each state and by each way in.
fn in_every_state(family: impl Fn() -> Family, check: impl Fn(&Caller<'_>, u64)) {
    let plain = SiteOptions::new();
    let hashed = SiteOptions::new().limit(1);
    let states = [(plain, 1), (plain, 2), (plain, 8), (hashed, SHAPES), (plain.bound(), 1)];
    for (options, shapes) in states {
        for is_counting in [false, true] {
            let site = || family().site_with(1, options.counting(is_counting)).unwrap();
            Caller::each(site, |caller| {
                let engine = caller.site.family().engine();
                let round = || (1..=shapes).for_each(|shape| check(caller, shape));
                // The site misses, and then the cold stub serves it until it is hot.
                round();
                round();
                heat(|| check(caller, 1));
                heat(|| check(caller, shapes));
                reclaim(engine);

                let misses = engine.stats().misses;
                caller.holds_every_case.set(caller.is_slot() && shapes <= 2 && !is_counting);
                round();
                // A counting megamorphic site misses now and then, to take a sample.
                let has_missed = engine.stats().misses > misses && !is_counting;
                assert!(!has_missed, "an exit missed: {}", caller.site.dump());
            });
        }
    }
}
