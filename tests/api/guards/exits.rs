//! What is true of any exit: how it is found, what it gives its code, and when it is refused.

use picache::{Error, Exit, Operand, Predicate, Program, Role, Scope, Value};

use super::*;

extern "C" fn other_slow_path(_receiver: u64, argument: u64, _: u64) -> u64 {
    2 * SLOW + argument
}

#[test]
fn an_exits_operand_is_found_as_a_target() {
    let argument = Value::arg(1);
    let programs = [Program::new()
        .exit_if(argument.equals(1), Operand::First)
        .exit_if(argument.equals(2), Operand::Second)
        .returns(Operand::Offset)];
    let answer = |handlers: &[Handler], shape| {
        assert_eq!(
            [Operand::First, Operand::Second].map(|it| handlers[0].role(it)),
            [Role::Code; 2]
        );
        handlers[0].action(address_of(add_three), address_of(slow_path), shape as i32)
    };
    extern "C" fn add_three(_receiver: u64, argument: u64, _: u64) -> u64 {
        argument + 3
    }

    for limit in [8, 1] {
        let site =
            || family_of(&programs, answer).site_with(1, SiteOptions::new().limit(limit)).unwrap();
        Caller::each(site, |caller| {
            let family = caller.site.family();
            let check = |second_exit| {
                for shape in [1_u64, 2, 1, 2] {
                    let results =
                        [0, 1, 2].map(|argument| caller.call(pointer_to(&shape), argument));
                    assert_eq!(results, [shape, 4, second_exit + 2]);
                }
                reclaim(family.engine());
            };
            heat(|| check(SLOW));
            family.retarget(slow_path as *const (), other_slow_path as *const ()).unwrap();
            heat(|| check(2 * SLOW));
            // The resolver is asked again, and gives the first slow path.
            family.invalidate(Scope::target(other_slow_path as *const ())).unwrap();
            check(SLOW);
        });
    }
}

#[test]
fn each_comparison_is_unsigned() {
    type Relation = (fn(&Value, Value) -> Predicate, fn(&u64, &u64) -> bool);
    let relations: [Relation; 6] = [
        (|left, right| left.equals(right), u64::eq),
        (|left, right| left.differs_from(right), u64::ne),
        (|left, right| left.is_below(right), u64::lt),
        (|left, right| left.is_at_least(right), u64::ge),
        (|left, right| left.is_above(right), u64::gt),
        (|left, right| left.is_at_most(right), u64::le),
    ];
    for (predicate, holds) in relations {
        let test = predicate(&Value::arg(1), Operand::Second.into());
        let programs = [Program::new().exit_if(test, Operand::First).returns(0)];
        let answer = |handlers: &[Handler], _| handlers[0].action(address_of(slow_path), 5, 0);
        Caller::each(
            || family_of(&programs, answer).site(1),
            |caller| {
                for argument in [4, 5, 6, u64::MAX] {
                    assert_eq!(
                        caller.call(pointer_to(&1_u64), argument) != 0,
                        holds(&argument, &5)
                    );
                }
            },
        );
    }
}

#[test]
fn arithmetic_wraps() {
    let argument = Value::arg(1);
    let value =
        Value::from(10).minus(&argument).shift_right_signed(1).xor(&argument).or(0x100).minus(1);
    let programs = [Program::new().returns(value)];
    Caller::each(
        || family_of(&programs, |handlers, _| handlers[0].action(0, 0, 0)).site(1),
        |caller| {
            for argument in [3, 30, i64::MAX] {
                let expected = ((10 - argument) >> 1 ^ argument | 0x100).wrapping_sub(1);
                assert_eq!(caller.call(pointer_to(&1_u64), argument as u64), expected as u64);
            }
        },
    );
}

#[test]
fn an_exit_makes_the_stores_before_it_and_no_others() {
    let object = Value::field_base();
    let argument = Value::arg(1);
    let count = object.load64(8);
    let programs = [Program::new()
        .store64(&object, 8, count.plus(1))
        .exit_if(argument.equals(0), Exit::to(Operand::First).set_arg(1, &count))
        .store64(&object, 16, argument.load64(0))];
    let answer = |handlers: &[Handler], _| handlers[0].action(address_of(slow_path), 0, 0);
    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let object = [shape, 5, 0].map(Cell::new);
            // An inline slot that stored before it took its fallback would count this call twice.
            assert_eq!(caller.call(pointer_to(&object), 0), SLOW + 5);
            assert_eq!(object.each_ref().map(Cell::get), [shape, 6, 0]);
            caller.call_staying(pointer_to(&object), pointer_to(&42_u64));
            assert_eq!(object.each_ref().map(Cell::get), [shape, 7, 42]);
        },
    );
}

#[test]
fn an_interpreter_is_told_of_an_exits_data_and_must_have_room_for_its_arguments() {
    let family = family_of(&[], |_, _| Action::constant(0));
    let exit = Exit::to(Operand::First).set_data(Operand::Second).set_arg(2, 9);
    let program = Program::new().exit_if(Value::arg(0).equals(1), exit);
    let action = family.handler(&program).unwrap().action(address_of(slow_path), 77, 0);
    // SAFETY: the handler makes no load or store.
    let run = |arguments: &mut [u64]| unsafe { family.run(action, arguments, &[]) };

    let mut arguments = [1, 0, 0];
    assert_eq!(run(&mut arguments), Ok(Ending::Jump((slow_path as *const ()).into(), Some(77))));
    assert_eq!(arguments, [1, 0, 9]);
    assert_eq!(run(&mut [0, 0, 0]), Ok(Ending::Return(None)));
    assert!(matches!(run(&mut [0, 0]), Err(Error::InvalidHandler { .. })));
}

#[test]
fn an_impossible_exit_is_refused_with_the_reason() {
    let family = family_of(&[], |_, _| Action::constant(0));
    let is = |number: u64| Value::arg(0).equals(number);
    let exiting = |exit: Exit| Program::new().exit_if(is(0), exit);
    let slow = || Exit::to(Operand::First);
    let huge = (0..100).fold(is(0), |predicate, _| predicate.clone().and(predicate));
    #[cfg(not(backend = "none"))]
    let storing = (0..4).fold(Program::new(), |it, at| it.store8(Value::arg(0), at, Value::arg(1)));
    let refused = [
        (exiting(slow().set_arg(8, 0)), "not passed in a register"),
        (exiting(slow().set_arg(1, 0).set_arg(1, 1)), "twice"),
        (exiting((0..5).fold(slow(), |it, index| it.set_arg(index, 0))), "sets is 5"),
        (exiting(slow()).role(Operand::First, Role::Key), "not code"),
        (exiting(Operand::Offset.into()), "too short"),
        ((0..9).fold(Program::new(), |it, n| it.exit_if(is(n), slow())), "comparisons is 9"),
        (Program::new().exit_if(huge, slow()), "number of comparisons"),
        #[cfg(not(backend = "none"))]
        ((0..8).fold(storing, |it, n| it.exit_if(is(n), slow().set_arg(1, n))), "too long"),
    ];
    for (program, reason) in refused {
        let error = family.handler(&program).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}, for {program:?}");
    }
}

/// These exits have the same code only if their operands are equal, which a check must not assume.
#[test]
fn a_long_program_that_is_accepted_runs_with_any_operands() {
    let program = |exits: usize| {
        let store = |it: Program, at| it.store64(Value::arg(0), 8 + 8 * at, Operand::Second);
        let passed: [Value; 4] =
            [Operand::Second.into(), Operand::Offset.into(), 0.into(), Operand::First.into()];
        let exit = |it: Program, (number, passed)| {
            it.exit_if(Value::arg(1).equals(number), Exit::to(Operand::First).set_arg(1, passed))
        };
        (0..).zip(passed).take(exits).fold((0..4).fold(Program::new(), store), exit)
    };
    let other = family_of(&[], |_, _| Action::constant(0));
    let most = (1..=4).rfind(|&exits| other.handler(&program(exits)).is_ok()).unwrap();
    let programs = [program(most)];
    let answer = |handlers: &[Handler], _| handlers[0].action(address_of(slow_path), 1 << 35, 7);
    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let object = [shape, 0, 0, 0, 0].map(Cell::new);
            assert_eq!(caller.call(pointer_to(&object), 0), SLOW + (1 << 35));
            assert_eq!(object[4].get(), 1 << 35);
        },
    );
}
