//! A store with a write barrier that runs only if the object is old and the value young.

use picache::{Exit, Operand, Program, Value};

use super::*;

const OLD: u8 = 4;

#[repr(C)]
struct Object {
    shape: u64,
    flags: u8,
    fields: [Cell<u64>; 3],
}

thread_local! {
    /// The field that the barrier was last given, and what that held by then.
    static REMEMBERED: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

extern "C" fn remember(_object: u64, field: u64, _: u64) -> u64 {
    // SAFETY: the handler passes the address of a field.
    REMEMBERED.set(Some((field, unsafe { *(field as *const u64) })));
    0
}

fn answer(handlers: &[Handler], shape: u64) -> Action {
    handlers[0].action(address_of(remember), 0, 16 + 8 * (shape % 3) as i32)
}

#[test]
fn only_a_young_value_in_an_old_object_leaves_the_common_path() {
    let (object, value) = (Value::field_base(), Value::arg(1));
    let field = object.plus(Operand::Offset);
    let age = |object: &Value| object.load8(8).mask(u64::from(OLD));
    let needs_barrier =
        age(&object).differs_from(0).and(value.mask(1).equals(0)).and(age(&value).equals(0));
    let barrier = Exit::to(Operand::First).set_arg(1, &field);
    let programs = [Program::new().store64(&field, 0, &value).exit_if(needs_barrier, barrier)];

    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let [old, young] =
                [OLD | 1, 1].map(|flags| Object { shape, flags, fields: Default::default() });
            for holder in [&old, &young] {
                let field = &holder.fields[shape as usize % 3];
                for value in [integer(3), pointer_to(&old), pointer_to(&young)] {
                    if holder.flags & OLD != 0 && value == pointer_to(&young) {
                        caller.call(pointer_to(holder), value);
                        assert_eq!(REMEMBERED.take(), Some((pointer_to(field), value)));
                    } else {
                        caller.call_staying(pointer_to(holder), value);
                        assert_eq!((REMEMBERED.take(), field.get()), (None, value));
                    }
                }
            }
        },
    );
}
