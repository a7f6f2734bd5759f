//! The closures that the row on closures calls. Each function is a class of the workload.

use fastrand::Rng;
use memoffset::offset_of;

use super::boxes;

/// The class word of every closure, whatever its function.
pub const CLOSURE_CLASS_WORD: u32 = 0x1234_5678;
/// The fewest closures in all. That many still fit in the second-level cache.
const FEWEST_CLOSURES: usize = 4096;
const FEWEST_OF_A_FUNCTION: usize = 2;

#[repr(C)]
pub struct Closure {
    class_word: u32,
    /// The variable that the closure has captured.
    pub captured: u32,
    code: u64,
}

pub const CAPTURED: u32 = offset_of!(Closure, captured) as u32;
pub const CODE: u32 = offset_of!(Closure, code) as u32;

#[derive(Default)]
pub struct Closures {
    /// Those of each function in turn.
    all: Vec<Closure>,
    of_a_function: usize,
}

impl Closures {
    /// Closures of the functions that have these addresses.
    pub fn new(functions: &[u64], rng: &mut Rng) -> Closures {
        let of_a_function = FEWEST_OF_A_FUNCTION.max(FEWEST_CLOSURES / functions.len());
        let mut all = Vec::new();
        for &code in functions {
            for _ in 0..of_a_function {
                all.push(Closure { class_word: CLOSURE_CLASS_WORD, captured: rng.u32(..), code });
            }
        }
        Closures { all, of_a_function }
    }

    /// One of the closures of `function`, boxed.
    pub fn random(&self, function: usize, rng: &mut Rng) -> u64 {
        boxes::pointing_to(
            &self.all[function * self.of_a_function + rng.usize(..self.of_a_function)],
        )
    }

    /// The closure that a boxed value stands for.
    pub fn unboxed(&self, value: u64) -> &Closure {
        boxes::find_in(&self.all, value)
    }
}
