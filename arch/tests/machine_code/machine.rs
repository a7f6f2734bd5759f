//! The CPU's state around one call, and a miss handler that a test can script.

use fastrand::Rng;

use super::cpu;
use crate::arch::{Frame, MissCallback};

/// What [`cpu::call`] loads before its call, and stores after it.
#[derive(Clone)]
#[repr(C)]
pub struct Machine {
    pub registers: [u64; 32],
    /// 64 bytes for each vector register, then 8 for each mask register.
    pub vectors: [u64; 32 * 8 + 8],
    /// How much of each vector register is loaded and stored.
    pub vector_bytes: usize,
    /// The first stack argument. It starts as zero, and a callee puts its id there.
    pub callee: u64,
    pub return_address: u64,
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

/// A miss entry's context, which runs `resolve` and then overwrites every register that it may.
#[repr(C)]
pub struct Context<'a> {
    handler: MissCallback,
    resolve: &'a dyn Fn(&mut Frame),
}

impl<'a> Context<'a> {
    pub fn new(resolve: &'a dyn Fn(&mut Frame)) -> Self {
        unsafe extern "C-unwind" fn handler(frame: *mut Frame) {
            // SAFETY: the trampoline passes its frame, whose context is the `Context` of a test
            // that is waiting for this call.
            let (frame, context) = unsafe { (&mut *frame, &*((*frame).context as *const Context)) };
            assert!(cpu::stack_is_aligned());
            (context.resolve)(frame);
            cpu::overwrite_registers();
        }
        Context { handler, resolve }
    }

    pub fn address(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}
