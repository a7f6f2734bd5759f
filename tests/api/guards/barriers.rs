//! A store with a write barrier that runs only if the object is old and the value young.

use picache::{Exit, Miss, Operand, Program, Value};

use super::*;

const OLD: u8 = 4;

#[repr(C)]
struct Object {
    shape: u64,
    flags: u8,
    /// A 32-bit target would leave only three bytes here.
    padding: [u8; 7],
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
    let object = Value::field_base();
    let value = Value::arg(1);
    let field = object.plus(Operand::Offset);
    let age = |object: &Value| object.load8(8).mask(u64::from(OLD));
    let needs_barrier =
        age(&object).differs_from(0).and(value.mask(1).equals(0)).and(age(&value).equals(0));
    let barrier = Exit::to(Operand::First).set_arg(1, &field);
    let programs = [Program::new().store64(&field, 0, &value).exit_if(needs_barrier, barrier)];

    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let [old, young] = [OLD | 1, 1].map(|flags| Object {
                shape,
                flags,
                padding: [0; 7],
                fields: Default::default(),
            });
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

/// This holds as many values as any usual handler, and must fit the fewest scratch registers.
#[test]
fn an_element_store_with_nan_boxes_has_room_for_a_barrier() {
    const POINTER: u64 = (1 << 48) - 1;
    const OBJECT_TAG: u64 = 0xfffc << 48;
    const INDEX_TAG: u64 = 0xfff9 << 48;
    const HOLE: u64 = 0xfffa << 48;
    #[repr(C)]
    struct Array {
        shape: u64,
        flags: u8,
        /// A 32-bit target would leave only three bytes here.
        padding: [u8; 7],
        length: u64,
        elements: u64,
    }

    let array = Value::field_base();
    let value = Value::arg(2);
    let index = Value::arg(1).minus(INDEX_TAG);
    let element = array.load64(24).plus(index.shift_left(3));
    let age = |object: &Value| object.load8(8).mask(u64::from(OLD));
    let is_object = value.is_at_least(OBJECT_TAG);
    let needs_barrier =
        age(&array).differs_from(0).and(is_object).and(age(&value.mask(POINTER)).equals(0));
    let program = Program::new()
        .exit_if(index.is_at_least(array.load64(16)), Operand::First)
        .exit_if(element.load64(0).equals(HOLE), Operand::First)
        .store64(&element, 0, &value)
        .exit_if(needs_barrier, Exit::to(Operand::Second).set_arg(1, &element));

    let handler = Arc::new(OnceLock::<Handler>::new());
    let known = Arc::clone(&handler);
    let answer =
        move |_: &mut Miss| known.wait().action(address_of(slow_path), address_of(remember), 0);
    let family =
        Engine::new().unwrap().family(Key::arg(0).mask(POINTER).load64(0), answer).build().unwrap();
    handler.set(family.handler(&program).unwrap()).unwrap();

    let elements = [1, HOLE].map(Cell::new);
    let [old, young] = [OLD, 0].map(|flags| Array {
        shape: 1,
        flags,
        padding: [0; 7],
        length: 2,
        elements: pointer_to(&elements),
    });
    let [old, young] = [&old, &young].map(|array| OBJECT_TAG | pointer_to(array));
    let site = family.site(1);
    let caller = Caller::new(&site, Route::Port(Port::open(&site, Way::FASTEST)));
    for _miss_and_hit in 0..2 {
        caller.call_with([old, INDEX_TAG, young]);
        assert_eq!(REMEMBERED.take(), Some((pointer_to(&elements), young)));
        caller.call_with([old, INDEX_TAG, 5]);
        assert_eq!((REMEMBERED.take(), elements[0].get()), (None, 5));
        assert_eq!(caller.call_with([old, INDEX_TAG | 1, 5]), SLOW + (INDEX_TAG | 1));
    }
}
