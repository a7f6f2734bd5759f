//! Registering code with the process's own unwinder, which is libgcc's or LLVM's.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use super::eh_frame::{self, EhFrame};
use crate::debug::lock_registries;
use crate::debug::unwinding::Registration;

unsafe extern "C" {
    // LLVM's unwinder takes one FDE and libgcc's a list of them, so a list of one suits both.
    fn __register_frame(fde: *const u64);
    fn __deregister_frame(fde: *const u64);
    fn _Unwind_Find_FDE(pc: *const c_void, bases: *mut [usize; 3]) -> *const c_void;
}

/// An unwind table that the unwinder may read until this is dropped. Moving a `Box` would
/// invalidate the unwinder's pointer to it, and moving an `Arc` does not.
struct Registered(Arc<EhFrame>);

/// Tells the unwinder that no code in the range has a frame, until the result is dropped. By then
/// no thread may be running there (rule `unwind-ranges`).
pub fn register_leaves(code: Range<u64>) -> Registration {
    let table = Registered(eh_frame::for_leaves(code.clone()).into());
    // SAFETY: the table is well formed, and stays in place until it is deregistered.
    undisturbed(|| unsafe {
        __register_frame(table.fde());
        // libgcc allocates when it first searches a table, which a signal handler must not do. So
        // the first search is made here.
        _Unwind_Find_FDE(code.start as *const c_void, &mut [0; 3]);
    });
    Box::new(table)
}

impl Registered {
    fn fde(&self) -> *const u64 {
        self.0.as_ptr().wrapping_add(eh_frame::FDE_INDEX)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: the table was registered when it was made, and is deregistered only here.
        undisturbed(|| unsafe { __deregister_frame(self.fde()) });
    }
}

/// Runs `edit` with signals blocked and forks held off.
///
/// `edit` takes the unwinder's lock. A profiler's signal handler on this thread would wait for that
/// lock for ever, and so would a child that was forked meanwhile.
fn undisturbed(edit: impl FnOnce()) {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let _registries = lock_registries();
    let mut blocked = MaybeUninit::<libc::sigset_t>::zeroed();
    let mut before = MaybeUninit::<libc::sigset_t>::zeroed();
    // SAFETY: both sets are valid places.
    let is_blocked = unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // Faults stay unblocked, since one that is raised while blocked kills the process.
        for fault in [SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr()) == 0
    };
    edit();
    if is_blocked {
        // SAFETY: the first call filled in the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    }
}
