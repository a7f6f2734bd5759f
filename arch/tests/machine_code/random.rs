//! Random parts of a layout, biased to the edges of what instructions can encode.

use fastrand::Rng;

use super::space::Space;
use crate::arch::Abi;
use crate::stubs::dispatch::{ItableLayout, TablePlace, VtableSlotLayout};
use crate::stubs::key::{Step, Test, Width};
use crate::stubs::plan::Registers;

pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

/// A word that is often at the limit of some kind of immediate.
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

/// An offset that is as often small and aligned as it is any [`word`].
pub fn offset(rng: &mut Rng) -> i32 {
    if rng.bool() { 8 * rng.i32(..).rem_euclid(4) } else { word(rng) as i32 }
}

pub fn width(rng: &mut Rng) -> Width {
    pick(rng, &[Width::Bits32, Width::Bits64])
}

/// The registers to which a convention may give a role.
pub fn usable_registers(abi: &Abi) -> Vec<u8> {
    (0..abi.names.len() as u8).filter(|number| !abi.reserved.contains(number)).collect()
}

/// A convention with three arguments. It is the C one a quarter of the time.
pub fn registers(rng: &mut Rng, abi: &Abi) -> Registers {
    let mut arguments = abi.arguments[..3].to_vec();
    let mut scratch = abi.scratch.to_vec();
    let mut free = usable_registers(abi);
    if rng.u8(..4) > 0 {
        free.retain(|number| !abi.required_scratch.contains(number));
        rng.shuffle(&mut free);
        let more = abi.min_scratch - abi.required_scratch.len() + pick(rng, &[0, 0, 1, 2]);
        arguments = free.drain(..3).collect();
        scratch = free.drain(..more).chain(abi.required_scratch.iter().copied()).collect();
        rng.shuffle(&mut scratch);
    }
    let mut output_register = || loop {
        let among = pick(rng, &[&arguments, &scratch, &scratch, &free]);
        let register = pick(rng, among);
        if !abi.never_data.contains(&register) {
            break register;
        }
    };
    let data = output_register();
    let result = output_register();
    Registers { arguments, scratch, data, result, ..abi.registers() }
}

/// A test for an immediate, and receivers on both sides of its edge.
pub fn test(rng: &mut Rng) -> (Test, [u64; 4]) {
    let one = word(rng);
    let other = word(rng);
    if rng.u8(..3) == 0 {
        let low = one.min(other);
        let high = one.max(other);
        return (Test::Range { low, high }, [low.wrapping_sub(1), low, high, high.wrapping_add(1)]);
    }
    let mask = pick(rng, &[one, one, 1, 3, 0xff, u64::MAX]);
    let value = pick(rng, &[0, mask, other & mask, other & mask, other]);
    let test =
        if rng.u8(..4) == 0 { Test::NotEqual { mask, value } } else { Test::Equal { mask, value } };
    (test, [value, value | !mask, value ^ 1 << rng.u8(..64), !value])
}

/// Tests that accept the NaN boxes on one or both sides of those with `tag`, as immediates.
pub fn box_tests(rng: &mut Rng, tag: u64) -> Vec<Test> {
    let mask = 0xffff << 48;
    let next = tag.wrapping_add(1 << 48);
    let below = Test::Range { low: 0, high: tag - 1 };
    let above = Test::Range { low: next, high: u64::MAX };
    let other_tags = Test::NotEqual { mask, value: tag };
    if next == 0 {
        // No tag is above the highest.
        return vec![pick(rng, &[below, other_tags])];
    }
    let neighbour = Test::Equal { mask, value: next };
    let choices: [&[Test]; 5] =
        [&[below], &[above], &[below, above], &[neighbour, below], &[other_tags]];
    pick(rng, &choices).to_vec()
}

/// The registers that have no role in a convention.
fn free_registers(abi: &Abi, registers: &Registers) -> Vec<u8> {
    let Registers { arguments, scratch, data, result, .. } = registers;
    let taken = [arguments, scratch, &vec![*data, *result], &Vec::from_iter(registers.pinned())];
    let mut free = usable_registers(abi);
    free.retain(|number| taken.iter().all(|role| !role.contains(number)));
    free
}

/// Sometimes has the VM keep in a register an address at or near one of `addresses`.
pub fn pin_base(rng: &mut Rng, abi: &Abi, registers: &mut Registers, addresses: &[u64]) {
    if let Some(register) = rng.choice(free_registers(abi, registers))
        && rng.bool()
    {
        let distance = pick(rng, &[0, 0, 8, -4096, i32::MAX, i32::MIN]);
        let base = pick(rng, addresses).wrapping_add_signed(distance.into());
        registers.base = Some((register, base));
    }
}

/// Has the VM keep in registers some of the constants that `tests` need.
pub fn pin_tags(
    rng: &mut Rng,
    abi: &Abi,
    registers: &mut Registers,
    tests: impl Iterator<Item = Test>,
) {
    for (test, register) in tests.zip(free_registers(abi, registers)) {
        let wanted = match test {
            Test::Equal { mask, value } | Test::NotEqual { mask, value } => [mask, value],
            Test::Range { low, high } => [low, high.wrapping_add(1)],
            Test::Kind { kind, .. } => [kind; 2],
        };
        if rng.bool() {
            registers.tags.push((register, pick(rng, &wanted)));
        }
    }
}

fn place(rng: &mut Rng) -> TablePlace {
    let pointer = offset(rng);
    let offset = offset(rng);
    pick(rng, &[TablePlace::Inline { offset }, TablePlace::Behind { pointer, offset }])
}

/// The place of a vtable, the layout of an itable, and what the slots of both hold.
pub fn tables(rng: &mut Rng) -> (TablePlace, ItableLayout, VtableSlotLayout) {
    let [interface, methods] = pick(rng, &[[0, 8], [8, 0], [3, 301]]);
    let stride = interface.max(methods) + pick(rng, &[8, 8, 16, 4099]);
    let itable =
        ItableLayout { place: place(rng), stride, interface, methods, relative: rng.bool() };
    let record = VtableSlotLayout::Record { code: offset(rng), as_data: rng.bool() };
    (place(rng), itable, pick(rng, &[VtableSlotLayout::Code, record, record]))
}

/// Makes a path that leads to each of `words`, and replaces each with an input that gives it. The
/// path is built from its last step to its first.
pub fn steps_to(rng: &mut Rng, space: &Space, words: &mut [u64]) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut loads = 0;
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
