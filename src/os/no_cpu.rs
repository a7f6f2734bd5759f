//! The stand-in for `cpu.rs` where no machine code runs: under loom, and on a platform that has
//! only lookups.

/// The trampoline's address. Nothing is there, and the model only compares it. It is the same in
/// every run, and out of branch range of any real address.
pub const fn trampoline() -> u64 {
    1 << 54
}

/// The address of code that only returns. Nothing is there either.
pub const fn returner() -> u64 {
    trampoline() + 16
}

/// Runs `body`. With no machine code, no floating-point state needs keeping.
pub fn keeping_floats(body: impl FnOnce()) {
    body();
}

pub unsafe fn store_patch(_writable: *mut u8, _patch: u32) {
    unreachable!("with no machine code, no call in real memory can be attached")
}

pub unsafe fn caller(_sp: u64, _link_register: u64) -> (u64, u64) {
    unreachable!("with no machine code, no thread can be stopped in a stub")
}
