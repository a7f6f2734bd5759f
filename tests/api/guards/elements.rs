//! `array[index]`, with checks of the index's tag, of its bound, and for a hole.

use picache::{Operand, Program, Value};

use super::*;

const LENGTH: usize = 5;
const HOLE: u64 = 0x7ff8_dead_0000_0000;

#[repr(C)]
struct Array {
    shape: u64,
    length: u32,
    /// A 32-bit target would leave no gap here.
    padding: u32,
    elements: u64,
}

/// The size of an element in bytes, and whether it is signed.
#[derive(Clone, Copy)]
struct Kind(usize, bool);

const KINDS: [Kind; 7] = [
    Kind(8, false),
    Kind(1, true),
    Kind(1, false),
    Kind(2, true),
    Kind(2, false),
    Kind(4, true),
    Kind(4, false),
];

fn kind_of(shape: u64) -> Kind {
    KINDS[(shape as usize - 1) % KINDS.len()]
}

fn answer(handlers: &[Handler], shape: u64) -> Action {
    handlers[(shape as usize - 1) % KINDS.len()].action(address_of(slow_path), 0, 0)
}

/// A program that checks the index, and the address of the element.
fn checked(Kind(bytes, _): Kind) -> (Program, Value) {
    let array = Value::field_base();
    let tagged = Value::arg(1);
    let index = tagged.shift_right_signed(1);
    let address = array.load64(16).plus(index.shift_left(bytes.ilog2()));
    let mut program = Program::new()
        .exit_if(tagged.mask(1).equals(0), Operand::First)
        .exit_if(index.is_at_least(array.load32(8)), Operand::First);
    if bytes == 8 {
        program = program.exit_if(address.load64(0).equals(HOLE), Operand::First);
    }
    (program, address)
}

fn get(kind: Kind) -> Program {
    let (program, address) = checked(kind);
    program.returns(match kind {
        Kind(1, true) => address.load8_signed(0),
        Kind(1, false) => address.load8(0),
        Kind(2, true) => address.load16_signed(0),
        Kind(2, false) => address.load16(0),
        Kind(4, true) => address.load32_signed(0),
        Kind(4, false) => address.load32(0),
        _ => address.load64(0),
    })
}

fn set(kind: Kind) -> Program {
    let (program, address) = checked(kind);
    match kind.0 {
        1 => program.store8(address, 0, Value::arg(2)),
        2 => program.store16(address, 0, Value::arg(2)),
        4 => program.store32(address, 0, Value::arg(2)),
        _ => program.store64(address, 0, Value::arg(2)),
    }
}

/// Bytes for one element more than an array has. Every element's top bit is set, and the second is
/// a hole if it has 64 bits.
fn contents(Kind(bytes, _): Kind) -> Vec<u8> {
    let mut contents = Vec::from_iter((0..(LENGTH + 1) * bytes).map(|at| 0x80 + at as u8));
    if bytes == 8 {
        contents[8..16].copy_from_slice(&HOLE.to_le_bytes());
    }
    contents
}

/// Checks that each index which an array of `shape` does not have leads to the slow path, with the
/// arguments as they were and nothing stored.
fn check_exits(caller: &Caller<'_>, shape: u64) {
    let kind = kind_of(shape);
    let mut bytes = contents(kind);
    let array =
        Array { shape, length: LENGTH as u32, padding: 0, elements: bytes.as_mut_ptr() as u64 };
    let mut bad = vec![2, integer(-1), integer(LENGTH as i64), integer(1 << 32)];
    bad.extend((kind.0 == 8).then_some(integer(1)));
    for index in bad {
        assert_eq!(caller.call(pointer_to(&array), index), SLOW.wrapping_add(index));
    }
    assert_eq!(bytes, contents(kind));

    let empty = Array { shape, length: 0, padding: 0, elements: 0 };
    assert_eq!(caller.call(pointer_to(&empty), integer(0)), SLOW + integer(0));
}

#[test]
fn elements_of_every_size_are_loaded() {
    let programs = KINDS.map(get);
    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let kind @ Kind(size, is_signed) = kind_of(shape);
            let bytes = contents(kind);
            let array =
                Array { shape, length: LENGTH as u32, padding: 0, elements: bytes.as_ptr() as u64 };
            for index in [0, LENGTH - 1] {
                let mut expected = [if is_signed { 0xff } else { 0 }; 8];
                expected[..size].copy_from_slice(&bytes[index * size..][..size]);
                let element = caller.call_staying(pointer_to(&array), integer(index as i64));
                assert_eq!(element.to_le_bytes(), expected);
            }
            check_exits(caller, shape);
        },
    );
}

#[test]
fn elements_of_every_size_are_stored() {
    let programs = KINDS.map(set);
    in_every_state(
        || family_of(&programs, answer),
        |caller, shape| {
            let kind @ Kind(size, _) = kind_of(shape);
            for index in [0, LENGTH - 1] {
                let mut bytes = contents(kind);
                let array = Array {
                    shape,
                    length: LENGTH as u32,
                    padding: 0,
                    elements: bytes.as_mut_ptr() as u64,
                };
                caller.call_staying(pointer_to(&array), integer(index as i64));
                let mut expected = contents(kind);
                expected[index * size..][..size]
                    .copy_from_slice(&caller.third_argument().to_le_bytes()[..size]);
                assert_eq!(bytes, expected);
            }
            check_exits(caller, shape);
        },
    );
}
