//! Finding the host's functions and data by name.

use std::cell::RefCell;
use std::ffi::{CStr, CString};

use cranelift_codegen::ir::LibCall;
use rustc_hash::FxHashMap;

pub type LibcallNames = Box<dyn Fn(LibCall) -> String + Send + Sync>;
pub type Lookup = Box<dyn Fn(&str) -> Option<*const u8> + Send>;

/// The symbols that the host has named, and the ways to find others.
pub struct Symbols {
    /// The address of each symbol that has been given or found.
    known: RefCell<FxHashMap<String, usize>>,
    /// The host's own lookups. The last is asked first.
    pub lookups: Vec<Lookup>,
    pub libcall_names: LibcallNames,
}

impl Symbols {
    pub fn new(libcall_names: LibcallNames) -> Symbols {
        Symbols { known: RefCell::default(), lookups: Vec::new(), libcall_names }
    }

    pub fn add(&mut self, name: String, address: *const u8) {
        self.known.get_mut().insert(name, address as usize);
    }

    /// The address of a symbol that was given, or that a lookup or the process has. It is the same
    /// each time.
    pub fn find(&self, name: &str) -> Option<usize> {
        if let Some(&address) = self.known.borrow().get(name) {
            return Some(address);
        }
        let address = match self.lookups.iter().rev().find_map(|lookup| lookup(name)) {
            Some(address) => address as usize,
            None => find_in_process(&CString::new(name).ok()?)?,
        };
        self.known.borrow_mut().insert(name.to_owned(), address);
        Some(address)
    }
}

/// A symbol that the program or one of its libraries exports.
#[cfg(unix)]
fn find_in_process(name: &CStr) -> Option<usize> {
    // SAFETY: the name ends in a zero byte.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    (!address.is_null()).then_some(address as usize)
}

/// A symbol that the program or its C library exports.
#[cfg(windows)]
fn find_in_process(name: &CStr) -> Option<usize> {
    use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};

    let program = std::ptr::null();
    [program, c"ucrtbase.dll".as_ptr()].into_iter().find_map(|library| {
        // SAFETY: both names are null or end in a zero byte, and neither library is ever unloaded.
        let address =
            unsafe { GetProcAddress(GetModuleHandleA(library.cast()), name.as_ptr().cast()) };
        Some(address? as usize)
    })
}
