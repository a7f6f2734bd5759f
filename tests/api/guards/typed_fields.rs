//! A store to a field whose type depends on the shape.

use picache::{Operand, Program, Role, Value};

use super::*;

#[repr(C)]
struct Object {
    shape: u64,
    field: Cell<u64>,
}

/// The field of an odd shape holds integers. That of an even shape holds objects of the next shape.
fn answer(handlers: &[Handler], shape: u64) -> Action {
    handlers[shape as usize % 2].action(address_of(slow_path), shape + 1, 8)
}

#[test]
fn a_value_is_checked_for_that_shape_only() {
    let value = Value::arg(1);
    let store =
        |checks: Program| checks.store64(Value::field_base().plus(Operand::Offset), 0, &value);
    let of_shape = Program::new()
        .exit_if(value.mask(1).equals(1), Operand::First)
        .exit_if(value.load64(0).differs_from(Operand::Second), Operand::First)
        .role(Operand::Second, Role::Key);
    let integers = Program::new().exit_if(value.mask(1).equals(0), Operand::First);
    let programs = [of_shape, integers].map(store);

    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let [holder, next, other] =
                [shape, shape + 1, shape + 2].map(|shape| Object { shape, field: Cell::new(0) });
            let (good, bad) = match shape % 2 {
                0 => (pointer_to(&next), [integer(3), pointer_to(&other)]),
                _ => (integer(3), [pointer_to(&next), 0]),
            };
            caller.call_staying(pointer_to(&holder), good);
            for value in bad {
                assert_eq!(caller.call(pointer_to(&holder), value), SLOW + value);
            }
            assert_eq!(holder.field.get(), good);
        },
    );
}
