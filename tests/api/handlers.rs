//! Handlers that the VM defines, on NaN-boxed objects with out-of-line slots.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use picache::{
    Action, ActionKind, CodePtr, Convention, Ending, Engine, Error, Family, Handler, Key, Operand,
    Operands, Program, Register, Role, Scope, SiteOptions, Value,
};
use picache_testkit::port::{Port, Way, heat, is_cold};

const TAG: u64 = 0xfffb << 48;
const CLASSES: usize = 12;

#[repr(C)]
#[derive(Default)]
struct Object {
    shape: Cell<u64>,
    slots: Box<[Cell<u64>; CLASSES]>,
}

/// Wide, and not evenly spaced.
fn shape(class: usize) -> u64 {
    0x7000_0000_0000 + (class * class * 72) as u64
}

fn object(class: usize) -> Box<Object> {
    let slots = Box::new(std::array::from_fn(|slot| Cell::new((100 * class + slot) as u64)));
    Box::new(Object { shape: shape(class).into(), slots })
}

fn boxed(object: &Object) -> u64 {
    TAG | std::ptr::from_ref(object) as u64
}

fn slot() -> Value {
    Value::field_base().load64(8).plus(Operand::Offset)
}

/// Runs `check` for each class, several times, at a site in each state and by each way. Each class gets `answer`.
fn in_every_state(
    program: &Program,
    answer: impl Fn(Handler, usize) -> Action + Clone + Send + Sync + 'static,
    check: impl Fn(&dyn Fn(u64) -> u64, &Object, usize),
) {
    let (plain, hashed) = (SiteOptions::new(), SiteOptions::new().limit(1));
    let states = [(plain, 1), (plain, 2), (plain, 8), (hashed, CLASSES), (plain.bound(), 1)];
    let states =
        states.into_iter().flat_map(|(it, classes)| [(it, classes), (it.counting(true), classes)]);
    for ((options, classes), way) in states.flat_map(|it| Way::ALL.map(|way| (it, way))) {
        let (handler, answer) = (Arc::new(OnceLock::new()), answer.clone());
        let known = Arc::clone(&handler);
        let key = Key::arg(0).immediate_unless(0xffff << 48, TAG, 1).mask((1 << 48) - 1).load64(0);
        let family = Engine::new().unwrap().family(key, move |miss| {
            answer(*known.wait(), (0..CLASSES).find(|&it| shape(it) == miss.key()).unwrap())
        });
        let family = family.convention(Convention::c().data_in_arg(1)).build().unwrap();
        handler.set(family.handler(program).unwrap()).unwrap();
        let site = family.site_with(1, options).unwrap();
        let port = Port::open(&site, way);
        let check_class = |class| {
            let object = object(class);
            // SAFETY: the object is as the key and the handlers describe.
            check(&|argument| unsafe { port.call(boxed(&object), argument) }, &object, class);
        };
        // In the last round a polymorphic site has left the cold stub for its own.
        for round in 0..4 {
            let misses = family.engine().stats().misses;
            if round == 3 && is_cold(&site) {
                heat(|| check_class(0));
            }
            (0..classes).for_each(check_class);
            assert!(
                round < 2 || family.engine().stats().misses == misses,
                "{way:?}: {}",
                site.dump()
            );
        }
    }
}

fn at_own_slot(handler: Handler, class: usize) -> Action {
    handler.action(0, 0, 8 * class as i32)
}

#[test]
fn loads_an_out_of_line_slot() {
    in_every_state(&Program::new().returns(slot().load64(0)), at_own_slot, |call, _, class| {
        assert_eq!(call(0), 101 * class as u64);
    });
}

#[test]
fn loads_a_prototypes_slot() {
    let prototypes = Vec::from_iter((0..CLASSES).map(|it| Box::into_raw(object(50 + it)) as u64));
    let holder = Value::from(Operand::First).load64(8).plus(Operand::Offset);
    let program = Program::new().returns(holder.load64(0)).role(Operand::First, Role::Reference);
    let answer = move |it: Handler, class: usize| it.action(prototypes[class], 0, 8 * class as i32);
    in_every_state(&program, answer, |call, _, class| {
        assert_eq!(call(0), 5000 + 101 * class as u64)
    });
}

#[test]
fn stores_and_marks_a_card() {
    let cards = [const { Cell::new(0_u8) }; 4096];
    let card = Value::field_base().shift_right(4).mask(4095).plus(cards.as_ptr() as u64);
    let program = Program::new().store64(slot(), 0, Value::arg(1)).store8(card, 0, 1);
    in_every_state(&program, at_own_slot, |call, object, class| {
        call(77);
        assert_eq!(object.slots[class].get(), 77);
        let marked = Vec::from_iter((0..4096).filter(|&it| cards[it].take() == 1));
        assert_eq!(marked, [(boxed(object) >> 4) as usize % 4096]);
    });
}

#[test]
fn stores_and_jumps_to_a_write_barrier() {
    extern "C" fn barrier(object: u64, slot: *const u64) -> u64 {
        // SAFETY: the handler has just stored there.
        object + slot as u64 + unsafe { *slot }
    }
    let program = Program::new()
        .store64(slot(), 0, Value::arg(1))
        .set_arg(0, Value::field_base())
        .set_arg(1, slot())
        .jumps_to(CodePtr::from(barrier as *const ()));
    in_every_state(&program, at_own_slot, |call, object, class| {
        assert_eq!(call(77), (boxed(object) ^ TAG) + object.slots[class].as_ptr() as u64 + 77);
    });
}

#[test]
fn adds_a_property_and_changes_the_shape() {
    let program = Program::new().store64(slot(), 0, Value::arg(1)).store64(
        Value::field_base(),
        0,
        Operand::First,
    );
    let answer = |it: Handler, class: usize| it.action(shape(class + 20), 0, 8 * class as i32);
    in_every_state(&program, answer, |call, object, class| {
        call(77);
        assert_eq!((object.slots[class].get(), object.shape.get()), (77, shape(class + 20)));
    });
}

extern "C" fn sum(_: u64, data: u64) -> u64 {
    1000 + data
}

extern "C" fn difference(_: u64, data: u64) -> u64 {
    1000 - data
}

#[test]
fn calls_a_getter_with_data() {
    let program = Program::new().set_data(Operand::Second).jumps_to(Operand::First);
    let getter = |class: usize| [sum, difference][class % 2];
    let answer =
        move |it: Handler, class| it.action(getter(class) as usize as u64, class as u64, 0);
    in_every_state(&program, answer, |call, _, class| {
        assert_eq!(call(0), getter(class)(0, class as u64))
    });
}

/// The receiver is its own key, and the answer is the handler with that number, given `first` and `second`.
fn numbered(engine: &Engine, first: u64, second: u64) -> Family {
    let family =
        engine.family(Key::arg(0), move |miss| match miss.find_handler(miss.key() as u32) {
            Some(handler) => handler.action(first, second, 3),
            None => Action::constant(miss.key()),
        });
    family.convention(Convention::c().data_in_arg(1)).build().unwrap()
}

#[test]
fn one_table_holds_many_handlers_beside_built_in_actions() {
    for way in Way::ALL {
        let family = numbered(&Engine::new().unwrap(), 20, 100);
        let operands = Value::from(Operand::First).plus(Operand::Second).plus(Operand::Offset);
        let handler = |n: u64| family.handler(&Program::new().returns(operands.plus(n))).unwrap();
        let numbers = Vec::from_iter((0..40).map(|n| u64::from(handler(n).number())));
        let site = family.site(1);
        let port = Port::open(&site, way);
        for (n, &number) in numbers.iter().enumerate().cycle().take(120) {
            // SAFETY: nothing is loaded.
            assert_eq!(unsafe { [port.call(number, 0), port.call(7, 0)] }, [123 + n as u64, 7]);
        }
    }
}

#[test]
fn an_operand_that_is_code_is_found_as_a_target() {
    let (old, new) = (sum as *const (), difference as *const ());
    for (way, limit) in Way::ALL.into_iter().flat_map(|way| [(way, 8), (way, 1)]) {
        // The first operand looks like the code, but is only data.
        let family = numbered(&Engine::new().unwrap(), old as u64, old as u64);
        let data = Value::from(Operand::First).mask(0xff);
        let handler =
            family.handler(&Program::new().set_data(data).jumps_to(Operand::Second)).unwrap();
        assert_eq!(
            [Operand::First, Operand::Second].map(|it| handler.role(it)),
            [Role::Plain, Role::Code]
        );
        let site = family.site_with(1, SiteOptions::new().limit(limit)).unwrap();
        let (port, data) = (Port::open(&site, way), old as u64 & 0xff);
        // SAFETY: nothing is loaded, and both callees are methods.
        let call = || unsafe { [7, handler.number().into()].map(|it| port.call(it, 0))[1] };
        assert_eq!(call(), 1000 + data);
        family.retarget(old, new).unwrap();
        assert_eq!(call(), 1000 - data);
        let operands = Operands { first: old as u64, second: new as u64, offset: 3 };
        assert_eq!(
            site.lookup(handler.number().into()).kind(),
            ActionKind::Handler(handler, operands)
        );
        family.invalidate(Scope::target(old)).unwrap();
        assert_eq!(call(), 1000 - data);
        family.invalidate(Scope::target(new)).unwrap();
        assert_eq!(call(), 1000 + data);
    }
}

#[test]
fn an_interpreter_gives_the_registers_that_a_handler_reads() {
    let family = numbered(&Engine::for_lookups().unwrap(), 0, 0);
    let thread = Register::new(if cfg!(target_arch = "x86_64") { 15 } else { 28 });
    let program = Program::new()
        .store64(Value::arg(0), 0, 5)
        .returns(Value::pinned(thread).plus(Value::arg(1)));
    let (action, word) = (family.handler(&program).unwrap().action(0, 0, 0), Cell::new(0_u64));
    // SAFETY: the handler stores to `word`.
    let run =
        |arguments: &mut [u64], pinned: &[_]| unsafe { family.run(action, arguments, pinned) };
    let address = word.as_ptr() as u64;
    assert!(matches!(run(&mut [address, 2], &[]), Err(Error::InvalidHandler { .. })));
    assert!(matches!(run(&mut [address], &[(thread, 40)]), Err(Error::InvalidHandler { .. })));
    assert_eq!(word.get(), 0);
    assert_eq!(run(&mut [address, 2], &[(thread, 40)]), Ok(Ending::Return(Some(42))));
    assert_eq!(word.get(), 5);
}

#[test]
fn an_impossible_handler_is_refused_with_the_reason() {
    let family = numbered(&Engine::new().unwrap(), 0, 0);
    let (new, jump) = (Program::new, || Program::new().jumps_to(Operand::First));
    #[cfg(not(backend = "none"))]
    let field = |index: i32| Value::arg(0).load64(8 * index);
    #[cfg(not(backend = "none"))]
    let scratch = Register::new(if cfg!(target_arch = "x86_64") { 11 } else { 16 });
    let refused = [
        (new().returns(Value::arg(8)), "not passed in a register"),
        (jump().set_arg(8, 0), "not passed in a register"),
        #[cfg(not(backend = "none"))]
        (new().returns(Value::pinned(scratch)), "scratch register"),
        (new().returns(Value::pinned(Register::new(99))), "does not exist"),
        (new().returns(Value::arg(0).shift_left(64)), "below 64"),
        (jump().returns(1), "more than once"),
        (new().set_data(1), "jumps to no code"),
        (jump().set_data(1).set_arg(1, 2), "twice"),
        (jump().role(Operand::First, Role::Reference), "not code"),
        (new().role(Operand::Offset, Role::Code), "too short"),
        ((0..5).fold(new(), |it, at| it.store8(Value::arg(0), at, 0)), "stores is 5"),
        ((0..5).fold(jump(), |it, index| it.set_arg(index, 0)), "sets is 5"),
        (new().returns((0..1000).fold(Value::arg(0), |it, _| it.plus(&it))), "number of values"),
        // All loads come first, so these are held at once.
        #[cfg(not(backend = "none"))]
        (new().returns((1..12).fold(field(0), |sum, it| sum.plus(field(it)))), "scratch registers"),
    ];
    for (program, reason) in refused {
        let error = family.handler(&program).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}, for {program:?}");
    }

    let nth = |n: u64| family.handler(&new().returns(n));
    let all = Vec::from_iter((0..1024).map(|n| nth(n).unwrap()));
    assert!(matches!(nth(1024), Err(Error::OutOfRange { value: 1025, .. })));
    assert_eq!((nth(5), family.find_handler(all[5].number())), (Ok(all[5]), Some(all[5])));
}

#[test]
fn another_familys_handler_is_never_cached_or_run() {
    let engine = Engine::new().unwrap();
    let other = numbered(&Engine::new().unwrap(), 0, 0);
    let foreign = other.handler(&Program::new().returns(1)).unwrap().action(0, 0, 0);
    let family = engine.family(Key::arg(0), move |_| foreign).build().unwrap();
    family.handler(&Program::new().returns(2)).unwrap();
    let site = family.site(1);
    assert_eq!((site.lookup(5), site.profile().cases.len()), (foreign, 0));
    // SAFETY: nothing is loaded.
    assert!(matches!(unsafe { family.run(foreign, &mut [], &[]) }, Err(Error::WrongOwner { .. })));
    assert!(matches!(family.replace(Action::constant(1), foreign), Err(Error::WrongOwner { .. })));
    #[cfg(machine_code)]
    {
        let port = Port::open(&site, Way::Entry);
        // SAFETY: nothing is loaded, and an entry can be unwound through.
        assert!(catch_unwind(AssertUnwindSafe(|| unsafe { port.call(5, 0) })).is_err());
    }
}

#[test]
fn running_an_action_puts_its_data_word_in_the_argument_that_the_convention_names() {
    let action = Action::call_with(0x1000 as *const (), 9);
    let run = |convention, arguments: &mut [u64]| {
        let family = Engine::new().unwrap().family_without_resolver(Key::arg(0));
        // SAFETY: the action loads and stores nothing.
        let ending =
            unsafe { family.convention(convention).build().unwrap().run(action, arguments, &[]) };
        assert_eq!(ending, Ok(Ending::Jump(action.code().unwrap(), Some(9))));
        arguments.to_vec()
    };
    assert_eq!(run(Convention::c().data_in_arg(1), &mut [1, 2, 3]), [1, 9, 3]);
    assert_eq!(run(Convention::c().data_in_arg(1), &mut [1]), [1]);
    assert_eq!(run(Convention::c(), &mut [1, 2, 3]), [1, 2, 3]);
}
