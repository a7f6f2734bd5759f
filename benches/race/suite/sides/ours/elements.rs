//! Our family for `array[index]`, which has a handler for each kind of array.

use std::sync::{Arc, OnceLock};

use picache::{Family, Handler, Operand, Program, Value};

use super::family::convention;
use crate::suite::isa;
use crate::suite::vm::arrays::{ARRAY_KINDS, ArrayKind, FIRST_ELEMENT, HOLE, LENGTH};
use crate::suite::vm::boxes::{self, INT_TAG};
use crate::suite::vm::world::World;

pub fn family(world: &World) -> Family {
    let class_words = Vec::from_iter((0..ARRAY_KINDS.len()).map(|class| world.keys(class)[0]));
    // No index is ever wrong, so any address will do for the slow path.
    let slow_path = world.base();
    let handlers = Arc::new(OnceLock::<[Handler; 3]>::new());
    let handlers_in_resolver = Arc::clone(&handlers);
    let builder = world.engine.family(boxes::key(0), move |miss| {
        let class = class_words.iter().position(|&word| word == miss.key()).expect("an array");
        handlers_in_resolver.get().expect("handlers")[class].action(slow_path, 0, 0)
    });
    let family =
        builder.convention(isa::for_elements(convention(world))).build().expect("a family");
    let program = if world.design.operation.stores() { set } else { get };
    handlers
        .get_or_init(|| ARRAY_KINDS.map(|kind| family.handler(&program(kind)).expect("a handler")));
    family
}

/// A program that checks the index, and the address of the element that it leads to.
fn checked_index(kind: ArrayKind) -> (Program, Value) {
    let array = Value::field_base();
    let index = Value::arg(1).minus(INT_TAG);
    let is_bad = index.is_at_least(array.load64(LENGTH as i32));
    let distance = match kind {
        ArrayKind::Values => index.shift_left(3),
        ArrayKind::Int32 => index.shift_left(2),
        ArrayKind::Uint8 => index,
    };
    let address = array.load64(FIRST_ELEMENT as i32).plus(distance);
    (Program::new().exit_if(is_bad, Operand::First), address)
}

fn get(kind: ArrayKind) -> Program {
    let (program, address) = checked_index(kind);
    match kind {
        ArrayKind::Values => {
            let element = address.load64(0);
            program.exit_if(element.equals(HOLE), Operand::First).returns(element)
        }
        ArrayKind::Int32 => program.returns(address.load32(0).or(INT_TAG)),
        ArrayKind::Uint8 => program.returns(address.load8(0).or(INT_TAG)),
    }
}

fn set(kind: ArrayKind) -> Program {
    let (program, address) = checked_index(kind);
    let value = Value::arg(2);
    match kind {
        ArrayKind::Values => {
            let is_hole = address.load64(0).equals(HOLE);
            program.exit_if(is_hole, Operand::First).store64(address, 0, value)
        }
        ArrayKind::Int32 => program.store32(address, 0, value),
        ArrayKind::Uint8 => program.store8(address, 0, value),
    }
}
