//! The CPU's state around one call, and a callback for misses that a test can script.

use fastrand::Rng;

use super::cpu;
use crate::arch::{Frame, MissCallback};

/// The registers that [`cpu::call`] loads before its call, and stores after it.
#[derive(Clone)]
#[repr(C)]
pub struct Machine {
    pub registers: [u64; 32],
    /// The vector registers, with 64 bytes for each, and then the mask registers, with 8.
    pub vectors: [u64; 32 * 8 + 8],
    /// How much of each vector register is loaded and stored.
    pub vector_bytes: usize,
    /// The id of the callee that ran, or zero if none did. A callee writes it to the first stack
    /// argument.
    pub callee: u64,
    /// The return address of the call.
    pub return_address: u64,
    /// The stack pointer before and after the call.
    pub stack: u64,
}

impl Machine {
    pub fn random(rng: &mut Rng, vector_bytes: usize) -> Machine {
        Machine {
            registers: std::array::from_fn(|_| rng.u64(..)),
            vectors: std::array::from_fn(|_| rng.u64(..)),
            vector_bytes,
            callee: 0,
            return_address: 0,
            stack: 0,
        }
    }
}

/// The context of a miss entry. Its callback runs `resolve`, and then overwrites every register
/// that a Rust function may.
#[repr(C)]
pub struct Context<'a> {
    callback: MissCallback,
    resolve: &'a dyn Fn(&mut Frame),
}

impl<'a> Context<'a> {
    pub fn new(resolve: &'a dyn Fn(&mut Frame)) -> Self {
        unsafe extern "C-unwind" fn callback(frame: *mut Frame) {
            // SAFETY: the trampoline passes its frame, whose context is the `Context` of a test
            // that is waiting for this call.
            let frame = unsafe { &mut *frame };
            // SAFETY: as above.
            let context = unsafe { &*(frame.context as *const Context) };
            assert!(cpu::stack_is_aligned());
            (context.resolve)(frame);
            cpu::overwrite_registers();
        }
        Context { callback, resolve }
    }

    pub fn address(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}
