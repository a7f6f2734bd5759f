//! Hides the library's own work from ThreadSanitizer, in a program that was built with it.
//!
//! The library is not instrumented, so ThreadSanitizer sees none of its locks and atomics. It does
//! see the library's calls to `malloc`, `free` and `memcpy`, which it intercepts. It would report
//! those calls as racing with each other, and with the C header's inline peek, which is
//! instrumented. A race needs a write, so it is enough to hide the work that writes: a miss, and
//! each C function that is not a lookup.
//!
//! The C API's crate includes this file too, so it uses nothing else of the library.

/// A function of ThreadSanitizer's runtime, or `None` if the program has no such runtime.
type Hook = Option<extern "C" fn()>;

/// Finds the [`Hook`] with this name. Stable Rust cannot declare a weak symbol, so assembly reads
/// its address.
#[cfg(all(machine_code, target_os = "linux"))]
macro_rules! hook {
    ($name:literal) => {{
        let address: *const ();
        // SAFETY: this reads the symbol's entry in the global offset table, which never changes.
        // The entry is null, or the address of a function that has no arguments and no result.
        unsafe {
            std::arch::asm!(
                concat!(".weak ", $name),
                #[cfg(target_arch = "x86_64")]
                concat!("mov {address}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                #[cfg(target_arch = "aarch64")]
                concat!("adrp {address}, :got:", $name),
                #[cfg(target_arch = "aarch64")]
                concat!("ldr {address}, [{address}, :got_lo12:", $name, "]"),
                address = out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
            std::mem::transmute::<*const (), Hook>(address)
        }
    }};
}

#[cfg(not(all(machine_code, target_os = "linux")))]
macro_rules! hook {
    ($name:literal) => {
        Hook::None
    };
}

/// Runs `work` while ThreadSanitizer ignores this thread's reads and writes. `work` must return: it
/// must not unwind, or span a resolver, which may `longjmp`.
#[inline]
pub fn hide_from_sanitizer<T>(work: impl FnOnce() -> T) -> T {
    if let Some(begin) = hook!("__tsan_ignore_thread_begin") {
        begin();
    }
    let result = work();
    if let Some(end) = hook!("__tsan_ignore_thread_end") {
        end();
    }
    result
}
