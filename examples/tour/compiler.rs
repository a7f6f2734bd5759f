//! The tour's JIT. It compiles methods that return a number, and one loop that sends a message to
//! each receiver and adds up the results.

use picache::{BuiltCode, Code, Engine, Error, Site, SlotOptions};

type Sum = extern "C" fn(first: *const u64, end: *const u64) -> u64;

#[cfg(all(target_arch = "x86_64", windows))]
mod isa {
    /// `push rbx; push rsi; push rdi; sub rsp, 32; mov rbx, rcx; mov rsi, rdx; xor edi, edi`
    ///
    /// The 32 bytes are the home space that every call needs.
    pub fn prologue() -> Vec<u8> {
        vec![0x53, 0x56, 0x57, 0x48, 0x83, 0xec, 32, 0x48, 0x89, 0xcb, 0x48, 0x89, 0xd6, 0x31, 0xff]
    }

    /// `mov rcx, [rbx]; add rbx, 8`
    pub fn next_receiver() -> Vec<u8> {
        vec![0x48, 0x8b, 0x0b, 0x48, 0x83, 0xc3, 0x08]
    }

    /// `add rdi, rax; cmp rbx, rsi; jne` to `back` bytes before these.
    pub fn repeat(back: usize) -> Vec<u8> {
        vec![0x48, 0x01, 0xc7, 0x48, 0x39, 0xf3, 0x75, (back as u8 + 8).wrapping_neg()]
    }

    /// `mov rax, rdi; add rsp, 32; pop rdi; pop rsi; pop rbx; ret`
    pub fn epilogue() -> Vec<u8> {
        vec![0x48, 0x89, 0xf8, 0x48, 0x83, 0xc4, 32, 0x5f, 0x5e, 0x5b, 0xc3]
    }
}

#[cfg(all(target_arch = "x86_64", not(windows)))]
mod isa {
    /// `push rbx; push r12; push r13; mov rbx, rdi; mov r12, rsi; xor r13d, r13d`
    pub fn prologue() -> Vec<u8> {
        vec![0x53, 0x41, 0x54, 0x41, 0x55, 0x48, 0x89, 0xfb, 0x49, 0x89, 0xf4, 0x45, 0x31, 0xed]
    }

    /// `mov rdi, [rbx]; add rbx, 8`
    pub fn next_receiver() -> Vec<u8> {
        vec![0x48, 0x8b, 0x3b, 0x48, 0x83, 0xc3, 0x08]
    }

    /// `add r13, rax; cmp rbx, r12; jne` to `back` bytes before these.
    pub fn repeat(back: usize) -> Vec<u8> {
        vec![0x49, 0x01, 0xc5, 0x4c, 0x39, 0xe3, 0x75, (back as u8 + 8).wrapping_neg()]
    }

    /// `mov rax, r13; pop r13; pop r12; pop rbx; ret`
    pub fn epilogue() -> Vec<u8> {
        vec![0x4c, 0x89, 0xe8, 0x41, 0x5d, 0x41, 0x5c, 0x5b, 0xc3]
    }
}

#[cfg(target_arch = "aarch64")]
mod isa {
    fn bytes(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// `stp x19, x20, [sp, #-32]!; stp x21, x30, [sp, #16]; mov x19, x0; mov x20, x1; mov x21, #0`
    pub fn prologue() -> Vec<u8> {
        bytes(&[0xa9be_53f3, 0xa901_7bf5, 0xaa00_03f3, 0xaa01_03f4, 0xd280_0015])
    }

    /// `ldr x0, [x19], #8`
    pub fn next_receiver() -> Vec<u8> {
        bytes(&[0xf840_8660])
    }

    /// `add x21, x21, x0; cmp x19, x20; b.ne` to `back` bytes before these.
    pub fn repeat(back: usize) -> Vec<u8> {
        let distance = (back as u32 / 4 + 2).wrapping_neg() & 0x7_ffff;
        bytes(&[0x8b00_02b5, 0xeb14_027f, 0x5400_0001 | distance << 5])
    }

    /// `mov x0, x21; ldp x21, x30, [sp, #16]; ldp x19, x20, [sp], #32; ret`
    pub fn epilogue() -> Vec<u8> {
        bytes(&[0xaa15_03e0, 0xa941_7bf5, 0xa8c2_53f3, 0xd65f_03c0])
    }
}

/// `mov eax, value; ret`
#[cfg(target_arch = "x86_64")]
fn return_number(value: u16) -> Vec<u8> {
    let [low, high] = value.to_le_bytes();
    vec![0xb8, low, high, 0, 0, 0xc3]
}

/// `mov w0, value; ret`
#[cfg(target_arch = "aarch64")]
fn return_number(value: u16) -> Vec<u8> {
    [0x5280_0000 | u32::from(value) << 5, 0xd65f_03c0].map(u32::to_le_bytes).concat()
}

/// Compiles a method that returns `value`, in a block of its own.
pub fn compile_method(engine: &Engine, value: u16) -> Result<BuiltCode, Error> {
    engine.code_builder().finish(&[Code::landing_pad(), &return_number(value)].concat())
}

/// The compiled loop, attached to a site.
pub struct Caller {
    code: BuiltCode,
}

impl Caller {
    /// The loop has an inline slot if there are options for one, and otherwise a plain call.
    pub fn compile(site: &Site, slot: Option<SlotOptions>) -> Result<Caller, Error> {
        let mut builder = site.family().engine().code_builder();
        let mut bytes = [Code::landing_pad(), &isa::prologue()].concat();
        let top = bytes.len();
        bytes.extend(isa::next_receiver());
        bytes.extend(match slot {
            Some(options) => builder.slot(site, bytes.len(), &options)?,
            None => builder.call(site, bytes.len()),
        });
        bytes.extend(isa::repeat(bytes.len() - top));
        bytes.extend(isa::epilogue());
        Ok(Caller { code: builder.finish(&bytes)? })
    }

    /// # Safety
    /// There is at least one receiver, and each is an object of the site's family.
    pub unsafe fn sum(&self, receivers: &[u64]) -> u64 {
        let receivers = receivers.as_ptr_range();
        // SAFETY: the code is a `Sum`, and the caller vouches for the receivers.
        unsafe { self.code.start().cast::<Sum>()(receivers.start, receivers.end) }
    }
}
