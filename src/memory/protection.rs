//! A ready [`CodeWriter`], which makes a page writable for as long as a patch takes.

use std::sync::{Mutex, PoisonError};

use region::Protection;

use super::writer::{CodeWriter, Patch};
use crate::error::Error;

/// Held from making a page writable until it is protected again, since two engines may patch the same
/// page. A writer runs under a lock of its engine's, so a fork never finds this held.
static UNPROTECTED: Mutex<()> = Mutex::new(());

impl CodeWriter {
    /// A writer for code in pages that are readable and executable, and nothing else. It makes a
    /// patch's page writable too, stores, and puts that protection back: two system calls.
    ///
    /// The page stays executable throughout, so other threads may go on running it. But **no code of
    /// the VM's may change that page's protection meanwhile**, as it would to emit another function
    /// there. With threads, give finished code pages of its own, or use a writable alias instead.
    ///
    /// For that moment the page is both writable and executable. It loses aarch64's `PROT_BTI`. If
    /// the host forbids such pages, this fails with [`Error::Os`]. If it starts to refuse later, or
    /// the process runs out of mappings, the process aborts.
    pub fn changing_protection() -> Result<CodeWriter, Error> {
        let page = region::alloc(1, Protection::READ).map_err(refusal)?;
        // SAFETY: the page is ours, and nothing uses it.
        unsafe { region::protect(page.as_ptr::<u8>(), 1, Protection::READ_WRITE_EXECUTE) }
            .map_err(refusal)?;
        // SAFETY: a writer is called only by its engine, for code that the VM has attached with it.
        Ok(CodeWriter::new(|patch| unsafe { patch.store_changing_protection() }))
    }
}

impl Patch {
    /// What the writer from [`CodeWriter::changing_protection`] does. Only for the C API, whose
    /// writers are functions. It may change in any release.
    ///
    /// # Safety
    /// The patch's pages are as that writer requires.
    #[doc(hidden)]
    pub unsafe fn store_changing_protection(&self) {
        let _alone = UNPROTECTED.lock().unwrap_or_else(PoisonError::into_inner);
        let protect = |protection| {
            // SAFETY: the pages stay readable and executable, which is all that they were.
            if let Err(error) = unsafe { region::protect(self.address(), self.size(), protection) }
            {
                panic!(
                    "picache: cannot patch the code at {:p}: {}",
                    self.address(),
                    refusal(error)
                );
            }
        };
        protect(Protection::READ_WRITE_EXECUTE);
        // SAFETY: the bytes are writable now.
        unsafe { self.store(self.address().cast_mut()) };
        protect(Protection::READ_EXECUTE);
    }
}

fn refusal(error: region::Error) -> Error {
    let call = if cfg!(windows) { "VirtualProtect" } else { "mprotect" };
    Error::Os { call, errno: error.raw_os_error().unwrap_or(0) }
}
