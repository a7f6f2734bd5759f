//! Random parts of a layout, biased to the edges of what instructions can encode.

use fastrand::Rng;

use super::space::Space;
use crate::arch::Abi;
use crate::stubs::dispatch::{ItableLayout, SlotLayout, TablePlace};
use crate::stubs::key::{Step, Test, Width};
use crate::stubs::plan::Registers;

pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

pub fn word(rng: &mut Rng) -> u64 {
    let edge = 1u64 << pick(rng, &[0, 7, 8, 12, 15, 16, 24, 31, 32, 48, 63]);
    let word = match rng.u8(..6) {
        0 => rng.u64(..16),
        1 => edge.wrapping_add_signed(rng.i64(-2..=1)),
        2 => rng.u64(..edge),
        3 => (edge - 1).rotate_left(rng.u32(..64)),
        4 => 1 << rng.u8(..64),
        _ => rng.u64(..),
    };
    if rng.u8(..4) == 0 { !word } else { word }
}

pub fn offset(rng: &mut Rng) -> i32 {
    if rng.bool() { 8 * rng.i32(..).rem_euclid(4) } else { word(rng) as i32 }
}

pub fn width(rng: &mut Rng) -> Width {
    pick(rng, &[Width::Bits32, Width::Bits64])
}

pub fn usable_registers(abi: &Abi) -> Vec<u8> {
    (0..abi.names.len() as u8).filter(|number| !abi.reserved.contains(number)).collect()
}

pub fn registers(rng: &mut Rng, abi: &Abi) -> Registers {
    let (mut arguments, mut scratch) = (abi.arguments[..3].to_vec(), abi.scratch.to_vec());
    let mut free = usable_registers(abi);
    if rng.u8(..4) > 0 {
        free.retain(|number| !abi.required_scratch.contains(number));
        rng.shuffle(&mut free);
        let more = abi.min_scratch - abi.required_scratch.len() + pick(rng, &[0, 0, 1, 2]);
        arguments = free.drain(..3).collect();
        scratch = free.drain(..more).chain(abi.required_scratch.iter().copied()).collect();
        rng.shuffle(&mut scratch);
    }
    let [data, result] = [(); 2].map(|()| {
        loop {
            let among = pick(rng, &[&arguments, &scratch, &scratch, &free]);
            let register = pick(rng, among);
            if !abi.never_data.contains(&register) {
                break register;
            }
        }
    });
    Registers { arguments, scratch, data, result, tags: Vec::new(), parking: abi.parking }
}

/// A test, and receivers on both sides of its edge.
pub fn test(rng: &mut Rng) -> (Test, [u64; 4]) {
    let (one, other) = (word(rng), word(rng));
    if rng.u8(..3) == 0 {
        let (low, high) = (one.min(other), one.max(other));
        return (Test::Range { low, high }, [low.wrapping_sub(1), low, high, high.wrapping_add(1)]);
    }
    let mask = pick(rng, &[one, one, 1, 3, 0xff, u64::MAX]);
    let value = pick(rng, &[0, mask, other & mask, other & mask, other]);
    let test =
        if rng.u8(..4) == 0 { Test::NotEqual { mask, value } } else { Test::Equal { mask, value } };
    (test, [value, value | !mask, value ^ 1 << rng.u8(..64), !value])
}

/// Tests that turn away all but the NaN boxes with `tag`, or those to one side of them.
pub fn box_tests(rng: &mut Rng, tag: u64) -> Vec<Test> {
    let (mask, next) = (0xffff << 48, tag.wrapping_add(1 << 48));
    let (below, above) =
        (Test::Range { low: 0, high: tag - 1 }, Test::Range { low: next, high: !0 });
    let neighbour = Test::Equal { mask, value: next };
    let choices: [&[Test]; 5] = [
        &[below],
        &[above],
        &[below, above],
        &[neighbour, below],
        &[Test::NotEqual { mask, value: tag }],
    ];
    if next == 0 { vec![pick(rng, &[below, choices[4][0]])] } else { pick(rng, &choices).to_vec() }
}

/// Now and then puts in a register a constant that one of `tests` needs.
pub fn pin_tags(
    rng: &mut Rng,
    abi: &Abi,
    registers: &mut Registers,
    tests: impl Iterator<Item = Test>,
) {
    let Registers { arguments, scratch, data, result, .. } = &*registers;
    let mut free = usable_registers(abi);
    free.retain(|it| {
        !arguments.contains(it) && !scratch.contains(it) && ![data, result].contains(&it)
    });
    for (test, register) in tests.zip(free) {
        let wanted = match test {
            Test::Equal { mask, value } | Test::NotEqual { mask, value } => [mask, value],
            Test::Range { low, high } => [low, high.wrapping_add(1)],
        };
        registers.tags.extend(rng.bool().then(|| (register, pick(rng, &wanted))));
    }
}

fn place(rng: &mut Rng) -> TablePlace {
    let (pointer, offset) = (offset(rng), offset(rng));
    pick(rng, &[TablePlace::Inline { offset }, TablePlace::Behind { pointer, offset }])
}

pub fn tables(rng: &mut Rng) -> (TablePlace, ItableLayout, SlotLayout) {
    let [interface, methods] = pick(rng, &[[0, 8], [8, 0], [3, 301]]);
    let stride = interface.max(methods) + pick(rng, &[8, 8, 16, 4099]);
    let itable =
        ItableLayout { place: place(rng), stride, interface, methods, relative: rng.bool() };
    let record = SlotLayout::Record { code: offset(rng), as_data: rng.bool() };
    (place(rng), itable, pick(rng, &[SlotLayout::Code, record, record]))
}

/// Makes a path backwards from its results, and replaces `words` with inputs that give them.
pub fn steps_to(rng: &mut Rng, space: &Space, words: &mut [u64]) -> Vec<Step> {
    let (mut steps, mut loads) = (Vec::new(), 0);
    for _ in 0..pick(rng, &[0, 1, 2, 4, 8]) {
        let all_bits = words.iter().fold(0, |bits, word| bits | word);
        let lowest = words.iter().copied().min().unwrap_or(0);
        let step = match rng.u8(..8) {
            0 => Step::Add(word(rng)),
            1 => Step::Add(lowest),
            2 => Step::And(word(rng) | u64::MAX >> all_bits.leading_zeros().min(63)),
            3 => Step::And(word(rng) | all_bits),
            4 => Step::ShiftLeft(rng.u32(..=all_bits.trailing_zeros().min(63)) as u8),
            5 => Step::ShiftRight(rng.u32(..=all_bits.leading_zeros().min(63)) as u8),
            _ if loads == 2 => continue,
            _ => {
                loads += 1;
                let width = if all_bits >> 32 == 0 { width(rng) } else { Width::Bits64 };
                Step::Load { width, offset: offset(rng) }
            }
        };
        for word in words.iter_mut() {
            *word = input(step, *word, rng.u64(..), space);
        }
        steps.insert(0, step);
    }
    steps
}

/// An input for which `step` gives `word`, with `noise` in the bits that it drops.
fn input(step: Step, word: u64, noise: u64, space: &Space) -> u64 {
    match step {
        Step::Add(addend) => word.wrapping_sub(addend),
        Step::And(mask) => word | noise & !mask,
        // No noise: a 32-bit load may come before the shift.
        Step::ShiftLeft(bits) => word >> bits,
        Step::ShiftRight(bits) => word << bits | noise & !(u64::MAX << bits),
        Step::Load { width, offset } => {
            let above = if width == Width::Bits32 { noise << 32 } else { 0 };
            space.pointer_to(offset.into(), word | above)
        }
    }
}
