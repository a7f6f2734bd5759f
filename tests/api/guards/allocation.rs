//! Allocation by bumping a pointer.

use picache::{Operand, Program, Role, Value};

use super::*;

#[repr(C)]
struct Nursery {
    top: Cell<u64>,
    limit: u64,
}

/// The size of the instances of the class that has `shape`, in words.
fn words_of(shape: u64) -> usize {
    1 + shape as usize % 3
}

/// The instances of a class have its shape plus 100.
fn answer(handlers: &[Handler], shape: u64) -> Action {
    handlers[0].action(address_of(slow_path), shape + 100, 8 * words_of(shape) as i32)
}

#[test]
fn objects_are_allocated_up_to_the_limit() {
    let nursery = Value::arg(1);
    let object = nursery.load64(0);
    let new_top = object.plus(Operand::Offset);
    let programs = [Program::new()
        .exit_if(new_top.is_above(nursery.load64(8)), Operand::First)
        .store64(&nursery, 0, &new_top)
        .store64(&object, 0, Operand::Second)
        .returns(&object)
        .role(Operand::Second, Role::Key)];

    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let words = words_of(shape);
            let memory = vec![Cell::new(0_u64); 2 * words + 1];
            let nursery = Nursery {
                top: Cell::new(pointer_to(&memory[0])),
                limit: pointer_to(&memory[2 * words]),
            };
            let class = pointer_to(&shape);
            let in_nursery = pointer_to(&nursery);
            for start in [0, words] {
                assert_eq!(caller.call_staying(class, in_nursery), pointer_to(&memory[start]));
                assert_eq!(memory[start].take(), shape + 100);
            }
            assert_eq!(caller.call(class, in_nursery), SLOW + in_nursery);
            assert_eq!(nursery.top.get(), nursery.limit);
            assert!(memory.iter().all(|word| word.get() == 0));
        },
    );
}
