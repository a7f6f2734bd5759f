//! Snapshots of handlers with exits, and of a key that requires a kind of object.

use super::handlers::pinned_tag;
use super::slots::{check_body, roomy};
use super::*;
use crate::arch::handler::{Placement, Unfit};
use crate::describe::{Exit, Program, Value};
use crate::stubs::action::{Handler, Role};
use crate::stubs::handlers::HandlerCode;
use crate::stubs::key::{Immediate, Step, Test};
use crate::stubs::plan::MAX_GUARDS;
use crate::stubs::slot::{Admits, InlineCase, SlotStep};

/// The action of the handler at `position` in the family of [`guarded`]. Its exit leads to
/// [`NEAR`].
fn action(position: usize, offset: i32) -> Action {
    let handler = Handler::new(0, [Role::Code, Role::Plain], Handler::FIRST_OF_VM + position);
    handler.action(NEAR, 0, offset)
}

const GET_VALUE: usize = 1;
const GET_SHORT: usize = 2;
const STORE_WITH_BARRIER: usize = 3;

/// As [`roomy`], with handlers that have exits. An index is an odd word.
fn guarded(abi: &Abi) -> Layout {
    let object = Value::field_base();
    let argument = Value::arg(1);
    let index = argument.shift_right(1);
    let checked = Program::new()
        .exit_if(argument.mask(1).equals(0), Operand::First)
        .exit_if(index.is_at_least(object.load64(8)), Operand::First);
    let element = |shift| object.load64(16).plus(index.shift_left(shift));
    let value = element(3).load64(0);

    let field = object.plus(Operand::Offset);
    let age = |object: &Value| object.load8(3).mask(4);
    let needs_barrier =
        age(&object).equals(4).and(argument.mask(1).equals(0)).and(age(&argument).equals(0));
    let barrier = Exit::to(Operand::First).set_arg(1, &field);

    let programs = [
        (GET_VALUE, checked.clone().exit_if(value.equals(0), Operand::First).returns(&value)),
        (GET_SHORT, checked.returns(element(1).load16_signed(0))),
        (
            STORE_WITH_BARRIER,
            Program::new().store64(&field, 0, &argument).exit_if(needs_barrier, barrier),
        ),
    ];
    let layout = roomy(abi);
    for (position, program) in programs {
        layout.handlers.add(0, position, program.as_checked().unwrap(), HandlerCode::default());
    }
    layout
}

/// As [`pinned_tag`], but objects have a kind at +4, and those of kind 9 have their key at +8.
fn closures(abi: &Abi) -> Layout {
    let mut layout = pinned_tag(abi);
    layout.key.kind_steps = layout.key.path.steps.clone();
    layout.key.path.steps[1] = Step::Load { width: Width::Bits64, offset: 8 };
    layout.key.immediates.push(Immediate { test: Test::Kind { kind: 9, is_equal: false }, key: 1 });
    layout
}

fn step(key: u64, action: Action) -> SlotStep {
    SlotStep::Case { case: InlineCase { key: Some(key.into()), action }, admits: Admits::WholeKey }
}

#[test]
fn a_stub_has_the_finishes_of_its_exits_after_its_own() {
    check("element", guarded, cache(&[case(7, action(GET_VALUE, 0))]));
    check("barrier", guarded, cache(&[case(7, action(STORE_WITH_BARRIER, 24))]));
}

#[test]
fn a_slot_leaves_its_exits_to_its_fallback() {
    let elements = [step(7, action(GET_VALUE, 0)), step(8, action(GET_SHORT, 0))];
    check_body("slot_elements", guarded, &elements);
    check_body("slot_barrier", guarded, &[step(7, action(STORE_WITH_BARRIER, 24))]);
}

#[test]
fn a_closures_kind_is_tested_before_its_code_is_loaded() {
    check_body("slot_closure", closures, &[step(NEAR, Action::call(CodePtr(NEAR)))]);
}

/// Instructions are longest on aarch64, where each of these needs a constant of 64 bits. A test of
/// one bit there reaches only 32 KiB, and is the first instruction of this stub.
#[test]
fn a_stub_with_the_longest_handler_for_every_case_is_in_reach_of_its_own_branches() {
    let wide = |number: u64| 0x1234_5678_9abc_def1 + number;
    let exits = |count: u64| {
        let value = (0..6).fold(Value::arg(1), |value, step| value.xor(wide(step)));
        let exit = |number| Exit::to(wide(0)).set_arg(1, value.xor(wide(number)));
        let add =
            |program: Program, number| program.exit_if(Value::arg(0).equals(wide(1)), exit(number));
        (0..count).fold(Program::new(), add).as_checked().unwrap()
    };
    let layout = tagged(&aarch64::abi::LINUX);
    let check = |count| aarch64::lower::handler::check(&layout, &exits(count), Placement::Stub);
    let most = (1..8).rfind(|&count| check(count).is_ok()).unwrap();
    assert_eq!(check(most + 1), Err(Unfit::TooLong));

    let handler = layout.handlers.add(0, 0, exits(most), HandlerCode::default());
    let cases =
        Vec::from_iter((1..=MAX_GUARDS as u64).map(|key| case(key, handler.action(key, 0, 0))));
    let len = aarch64::lower::Lowering::new(layout.into()).lower(cache(&cases), AT).len();
    assert!((16 << 10..24 << 10).contains(&len), "{len}");
}
