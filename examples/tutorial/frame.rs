//! All the machine code that the toy JIT needs of its own: `ENTER` readies the stack for a call,
//! and `LEAVE` undoes that and returns. A real JIT gets such bytes from its assembler.

#[cfg(all(target_arch = "x86_64", not(windows)))]
mod bytes {
    pub const ENTER: &[u8] = &[0x55]; // push rbp
    pub const LEAVE: &[u8] = &[0x5d, 0xc3]; // pop rbp; ret
}

#[cfg(all(target_arch = "x86_64", windows))]
mod bytes {
    pub const ENTER: &[u8] = &[0x48, 0x83, 0xec, 40]; // sub rsp, 40
    pub const LEAVE: &[u8] = &[0x48, 0x83, 0xc4, 40, 0xc3]; // add rsp, 40; ret
}

// For aarch64. On any other processor there is no machine code, so these bytes never run.
#[cfg(not(target_arch = "x86_64"))]
mod bytes {
    // stp x29, x30, [sp, -16]!
    pub const ENTER: &[u8] = &[0xfd, 0x7b, 0xbf, 0xa9];
    // ldp x29, x30, [sp], 16; ret
    pub const LEAVE: &[u8] = &[0xfd, 0x7b, 0xc1, 0xa8, 0xc0, 0x03, 0x5f, 0xd6];
}

pub use bytes::{ENTER, LEAVE};
