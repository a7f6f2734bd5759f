//! The process's own unwinder: libgcc's, or LLVM's.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::eh_frame::{self, FDE_WORD};
use super::lock_registries;

unsafe extern "C" {
    // LLVM's takes one entry and libgcc's a list of them, so a list of one suits both.
    fn __register_frame(fde: *const u64);
    fn __deregister_frame(fde: *const u64);
    fn _Unwind_Find_FDE(pc: *const c_void, bases: *mut [usize; 3]) -> *const c_void;
}

/// The unwinder reads the table until this is dropped. It is shared so that a move keeps its address.
struct Registered(std::sync::Arc<[u64; 7]>);

/// Says that the code has no frames, for as long as the result is kept.
pub fn register_leaves(code: Range<u64>) -> Box<dyn Send> {
    let table = Registered(eh_frame::for_leaves(code.clone()).into());
    // SAFETY: the table is well formed, and stays in place until it is deregistered.
    undisturbed(|| unsafe {
        __register_frame(table.fde());
        // libgcc allocates when it first searches a table, which a signal handler must not do.
        _Unwind_Find_FDE(code.start as *const c_void, &mut [0; 3]);
    });
    Box::new(table)
}

impl Registered {
    fn fde(&self) -> *const u64 {
        self.0.as_ptr().wrapping_add(FDE_WORD)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: it was registered, once.
        undisturbed(|| unsafe { __deregister_frame(self.fde()) });
    }
}

/// `edit` takes the unwinder's lock. A profiler's signal handler on this thread would wait for that
/// for ever, and so would a child that was forked meanwhile.
fn undisturbed(edit: impl FnOnce()) {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let _registries = lock_registries();
    let [mut blocked, mut before] = [MaybeUninit::<libc::sigset_t>::zeroed(); 2];
    // SAFETY: both sets are valid places.
    let is_blocked = unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // One of these that is raised while blocked kills the process.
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
