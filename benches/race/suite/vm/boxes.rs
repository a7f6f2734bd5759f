//! NaN-boxed values, which the rows on properties, elements, closures and operators use.

use fastrand::Rng;
use picache::Key;

/// The tag of an int32. Every word below it is a double.
pub const INT_TAG: u64 = 0xfffe << 48;
/// The tag of a pointer, and the highest. Every side has it in a register.
pub const OBJECT_TAG: u64 = 0xffff << 48;

/// The keys of numbers, which no class has.
pub const DOUBLE_KEY: u64 = 1;
pub const INT_KEY: u64 = 2;

#[derive(Clone, Copy)]
pub enum Type {
    Int,
    Double,
    Object,
}

/// The types of an operator's operands, for each class of the workload.
pub const OPERAND_TYPES: [[Type; 2]; 4] = [
    [Type::Int, Type::Int],
    [Type::Double, Type::Double],
    [Type::Int, Type::Double],
    [Type::Object, Type::Int],
];

/// The class of the value in `argument`. The first test takes the doubles, so the second needs only
/// an upper bound.
pub fn key(argument: usize) -> Key {
    Key::arg(argument)
        .immediate_range(0..=INT_TAG - 1, DOUBLE_KEY)
        .immediate_range(0..=OBJECT_TAG - 1, INT_KEY)
        .mask(!OBJECT_TAG)
        .load32(0)
}

pub fn object(address: u64) -> u64 {
    assert_eq!(address & OBJECT_TAG, 0, "an address of more than 48 bits");
    OBJECT_TAG | address
}

/// The boxed address of `target`.
pub fn pointing_to<T>(target: &T) -> u64 {
    object(std::ptr::from_ref(target).expose_provenance() as u64)
}

/// The one of `objects` that a boxed `value` points to.
pub fn find_in<T>(objects: &[T], value: u64) -> &T {
    &objects[(value - pointing_to(&objects[0])) as usize / size_of::<T>()]
}

pub fn random_int(rng: &mut Rng) -> u64 {
    INT_TAG | u64::from(rng.u32(..))
}

pub fn random_double(rng: &mut Rng) -> u64 {
    rng.f64().to_bits()
}
