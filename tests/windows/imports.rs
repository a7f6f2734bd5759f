//! Sees and refuses the system calls that the library makes, through this program's table of imports.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::{Mutex, Once, OnceLock};

use windows_sys::Win32::Foundation::SetLastError;
use windows_sys::Win32::System::Diagnostics::Debug::{
    IMAGE_DIRECTORY_ENTRY_IMPORT, IMAGE_NT_HEADERS64,
};
use windows_sys::Win32::System::LibraryLoader::GetModuleHandleW;
use windows_sys::Win32::System::Memory::{PAGE_READWRITE, SEC_RESERVE, VirtualProtect};
use windows_sys::Win32::System::SystemServices::{IMAGE_DOS_HEADER, IMAGE_IMPORT_DESCRIPTOR};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Barrier,
    Flush { address: usize, len: usize },
    Section { len: usize, is_committed: bool },
    View { access: u32, address: usize },
    Allocate { kind: u32, len: usize },
}

/// Gives the error code with which a call is to fail, if it is to.
type Policy = Rc<dyn Fn(Call) -> Option<u32>>;

thread_local! {
    static POLICY: RefCell<Option<Policy>> = const { RefCell::new(None) };
}

/// Shows `policy` the calls that this thread makes during `body`, each before it is made.
pub fn with_policy<T>(
    policy: impl Fn(Call) -> Option<u32> + 'static,
    body: impl FnOnce() -> T,
) -> T {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(install_hooks);
    POLICY.set(Some(Rc::new(policy)));
    let outcome = body();
    POLICY.set(None);
    outcome
}

/// All but flushes, which follow every edit and have tests of their own.
pub fn calls_during(body: impl FnOnce()) -> Vec<Call> {
    let calls = Rc::new(Mutex::new(Vec::new()));
    let seen = Rc::clone(&calls);
    let record = move |call| {
        if !matches!(call, Call::Flush { .. }) {
            seen.lock().unwrap().push(call);
        }
        None
    };
    with_policy(record, body);
    calls.lock().unwrap().clone()
}

fn is_allowed(call: Call) -> bool {
    // What the policy itself calls is not shown to it.
    let Some(policy) = POLICY.take() else { return true };
    let refusal = policy(call);
    POLICY.set(Some(policy));
    // SAFETY: it only sets a value.
    refusal.inspect(|&code| unsafe { SetLastError(code) }).is_none()
}

fn install_hooks() {
    type Pointer = *mut c_void;
    macro_rules! hook {
        ($name:literal, fn($($parameter:ident: $kind:ty),*) => $call:expr) => {{
            /// The barrier returns nothing, and its caller ignores what this does.
            type Function = unsafe extern "system" fn($($kind),*) -> Pointer;
            static REAL: OnceLock<Function> = OnceLock::new();
            unsafe extern "system" fn hook($($parameter: $kind),*) -> Pointer {
                // SAFETY: the arguments are the caller's.
                if is_allowed($call) { unsafe { REAL.wait()($($parameter),*) } } else { null_mut() }
            }
            // SAFETY: the hook has the signature of the function that it stands for.
            unsafe {
                let real = replace_import($name, hook as *const ());
                REAL.set(std::mem::transmute::<*const (), Function>(real)).unwrap();
            }
        }};
    }
    hook!(c"FlushProcessWriteBuffers", fn() => Call::Barrier);
    hook!(c"FlushInstructionCache",
        fn(process: Pointer, address: usize, len: usize) => Call::Flush { address, len });
    hook!(c"CreateFileMappingW",
        fn(file: Pointer, security: Pointer, most: u32, high: u32, low: u32, name: Pointer)
            => Call::Section { len: low as usize, is_committed: most & SEC_RESERVE == 0 });
    hook!(c"MapViewOfFileEx",
        fn(section: Pointer, access: u32, high: u32, low: u32, len: usize, address: usize)
            => Call::View { access, address });
    hook!(c"VirtualAlloc",
        fn(at: Pointer, len: usize, kind: u32, protection: u32) => Call::Allocate { kind, len });
}

/// Returns what the program imported under that name.
///
/// # Safety
/// `hook` can stand in for it.
unsafe fn replace_import(name: &CStr, hook: *const ()) -> *const () {
    let mut real = None;
    // SAFETY: the loader has checked the program's headers, and an aligned word is stored whole.
    unsafe {
        let image = GetModuleHandleW(null());
        let at = |offset: u32| image.byte_add(offset as usize);
        let headers = at((*image.cast::<IMAGE_DOS_HEADER>()).e_lfanew as u32);
        let directories = (*headers.cast::<IMAGE_NT_HEADERS64>()).OptionalHeader.DataDirectory;
        let first = at(directories[usize::from(IMAGE_DIRECTORY_ENTRY_IMPORT)].VirtualAddress);
        let libraries =
            (0..).map(|n| first.cast::<IMAGE_IMPORT_DESCRIPTOR>().add(n).read_unaligned());
        for library in libraries.take_while(|it| it.Name != 0) {
            let names = at(library.Anonymous.OriginalFirstThunk).cast::<i64>();
            let names = (0..).map(|n| names.add(n).read_unaligned()).take_while(|&it| it != 0);
            for (index, entry) in names.enumerate() {
                // A negative entry is an ordinal. A name follows a hint of two bytes.
                if entry > 0 && CStr::from_ptr(at(entry as u32 + 2).cast()) == name {
                    let (slot, mut was) =
                        (at(library.FirstThunk).cast::<*const ()>().add(index), 0);
                    assert_ne!(VirtualProtect(slot.cast(), 8, PAGE_READWRITE, &mut was), 0);
                    real = Some(slot.replace(hook));
                }
            }
        }
    }
    real.unwrap_or_else(|| panic!("{name:?} is not imported"))
}
