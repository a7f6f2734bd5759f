//! A call of a closure, whose key is its function.

use picache::SiteState;

use super::*;

const CLOSURE: u64 = 7;
const NOT_CALLABLE: u64 = 0;

#[repr(C)]
struct Closure {
    kind: u64,
    /// The address of a [`Prototype`]. In an object of another kind, it is no address at all.
    prototype: u64,
    captured: u64,
}

/// What the closures of one function share.
#[repr(C)]
struct Prototype {
    number: u64,
}

extern "C" fn add(closure: u64, argument: u64, _: u64) -> u64 {
    // SAFETY: only closures get here.
    unsafe { &*(closure as *const Closure) }.captured + argument
}

extern "C" fn multiply(closure: u64, argument: u64, _: u64) -> u64 {
    // SAFETY: only closures get here.
    unsafe { &*(closure as *const Closure) }.captured * argument
}

fn code_of(number: u64) -> Function {
    match number {
        NOT_CALLABLE => slow_path,
        _ if number.is_multiple_of(2) => multiply,
        _ => add,
    }
}

fn calls() -> Family {
    let object = Key::arg(0).immediate(1, 1, NOT_CALLABLE);
    let key = object.load64(0).require(CLOSURE, NOT_CALLABLE).load64(8).load64(0);
    let family =
        Engine::new().unwrap().family(key, |miss| Action::call(code_of(miss.key()) as *const ()));
    family.build().unwrap()
}

#[test]
fn a_closure_is_called_in_every_state() {
    in_every_state(calls, |caller, number| {
        let prototype = Prototype { number };
        let closure = Closure { kind: CLOSURE, prototype: pointer_to(&prototype), captured: 10 };
        let expected = if number.is_multiple_of(2) { 30 } else { 13 };
        assert_eq!(caller.call(pointer_to(&closure), 3), expected);

        // A bound site does not look at its receiver.
        if caller.site.profile().state != SiteState::Bound {
            let string = Closure { kind: CLOSURE + 1, prototype: 8, captured: 10 };
            assert_eq!(caller.call(pointer_to(&string), 3), SLOW + 3);
            assert_eq!(caller.call(integer(4), 3), SLOW + 3);
        }
    });
}

#[test]
fn many_closures_of_one_function_are_one_case() {
    let prototype = Prototype { number: 1 };
    let closure = |captured| Closure { kind: CLOSURE, prototype: pointer_to(&prototype), captured };
    let closures = Vec::from_iter((0..100_000).map(closure));
    Caller::each(
        || calls().site(1),
        |caller| {
            for closure in &closures {
                assert_eq!(caller.call(pointer_to(closure), 3), closure.captured + 3);
            }
            let profile = caller.site.profile();
            assert_eq!((profile.state, profile.misses), (SiteState::Monomorphic, 1));
        },
    );
}

#[test]
fn an_impossible_requirement_is_refused_with_the_reason() {
    let required = || Key::arg(0).load64(0).require(CLOSURE, NOT_CALLABLE);
    let engine = Engine::new().unwrap();
    let family = |key| engine.family(key, |_| Action::constant(0));
    let refused = [
        (family(required().load64(8).require(1, 2)), "more than once"),
        (family(required().null(2)), "must come before"),
        (family(Key::arg(0).load64(0).load64(0).load64(0).require(1, 2)), "number of loads is 3"),
        (family(Key::arg(0).shift_right(64).require(1, 2)), "below 64"),
        (family(Key::arg(0)).field_base(required()), "require a kind"),
    ];
    for (builder, reason) in refused {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
