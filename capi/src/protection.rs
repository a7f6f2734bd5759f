//! A ready writer, which makes a page writable for as long as a patch takes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use picache::CodeWriter;

use crate::Address;
use crate::boundary::produce;
use crate::code::{picache_patch, picache_writer_fn};
use crate::status::*;

/// Stores a writer for code in pages that are readable and executable, and nothing else. The writer
/// makes a patch's page writable too, stores, and puts that protection back: two system calls. It ignores
/// its context, and serves any number of engines.
///
/// The page stays executable throughout, so other threads may go on running it. But no code of the VM's
/// may change that page's protection meanwhile, as it would to emit another function there. With
/// threads, give finished code pages of its own, or write through a writable alias instead.
///
/// For that moment the page is both writable and executable. It loses aarch64's PROT_BTI. If the host
/// forbids such pages, this gives PICACHE_ERROR_OS. If it starts to refuse later, or the process runs
/// out of mappings, the process aborts.
#[unsafe(no_mangle)]
pub extern "C" fn picache_writer_changing_protection(
    out: Option<&mut MaybeUninit<picache_writer_fn>>,
) -> picache_status {
    produce(out, || {
        // Making the Rust writer is what tests the host. C needs a function in its place.
        CodeWriter::changing_protection()?;
        Ok(Some(write_changing_protection))
    })
}

/// The `picache_writer_fn` that changes protection.
///
/// # Safety
/// `patch` is one that a writer has been given, for code in pages that are readable and executable.
#[cfg_attr(not(machine_code), expect(unused_variables, reason = "nothing is ever patched"))]
unsafe extern "C" fn write_changing_protection(
    _context: *mut c_void,
    _address: Address,
    _len: usize,
    patch: *const picache_patch,
) {
    #[cfg(machine_code)]
    // SAFETY: the handle is live during a writer's call, and the C caller chose this writer for pages
    // that suit it.
    unsafe {
        (*patch).inner().store_changing_protection();
    }
}
