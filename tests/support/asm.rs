//! Just enough machine code for the host, by its C convention.

use picache::{Code, Engine, Error, Family, Sequence};

#[cfg(target_arch = "x86_64")]
mod isa {
    pub const NOP: &[u8] = &[0x90];
    /// `call .`
    pub const CALL: &[u8] = &[0xe8, 0xfb, 0xff, 0xff, 0xff];
    /// `sub rsp, 40`, which leaves a callee its home space; or `push rbp`
    pub const ENTER: &[u8] = if cfg!(windows) { &[0x48, 0x83, 0xec, 40] } else { &[0x55] };
    /// `add rsp, 40`, or `pop rbp`
    pub const LEAVE: &[u8] = if cfg!(windows) { &[0x48, 0x83, 0xc4, 40] } else { &[0x5d] };
    pub const RETURN: &[u8] = &[0xc3];
    /// `mov rcx, rax`, or `mov rdi, rax`
    pub const RESULT_TO_ARGUMENT: &[u8] = &[0x48, 0x89, if cfg!(windows) { 0xc1 } else { 0xc7 }];

    /// `mov eax, value`
    pub fn set_result(value: u32) -> Vec<u8> {
        [&[0xb8][..], &value.to_le_bytes()].concat()
    }

    /// `mov r11, target; jmp r11`
    pub fn jump_to(target: u64) -> Vec<u8> {
        [&[0x49, 0xbb][..], &target.to_le_bytes(), &[0x41, 0xff, 0xe3]].concat()
    }
}

#[cfg(target_arch = "aarch64")]
mod isa {
    pub const NOP: &[u8] = &0xd503_201f_u32.to_le_bytes();
    /// `bl .`
    pub const CALL: &[u8] = &0x9400_0000_u32.to_le_bytes();
    /// `stp x29, x30, [sp, #-16]!`
    pub const ENTER: &[u8] = &0xa9bf_7bfd_u32.to_le_bytes();
    /// `ldp x29, x30, [sp], #16`
    pub const LEAVE: &[u8] = &0xa8c1_7bfd_u32.to_le_bytes();
    pub const RETURN: &[u8] = &0xd65f_03c0_u32.to_le_bytes();
    /// Both are `x0`.
    pub const RESULT_TO_ARGUMENT: &[u8] = &[];

    /// `movz w0, low; movk w0, high, lsl 16`
    pub fn set_result(value: u32) -> Vec<u8> {
        let words = [0x5280_0000 | (value & 0xffff) << 5, 0x72a0_0000 | (value >> 16) << 5];
        words.map(u32::to_le_bytes).concat()
    }

    /// `ldr x16, .+8; br x16`, then the address.
    pub fn jump_to(target: u64) -> Vec<u8> {
        let code = [0x5800_0050_u32, 0xd61f_0200].map(u32::to_le_bytes).concat();
        [&code[..], &target.to_le_bytes()].concat()
    }
}

pub use isa::*;

/// How far a direct branch goes.
pub const RANGE: usize = if cfg!(target_arch = "x86_64") { 1 << 31 } else { 1 << 27 };

/// A function that passes its register arguments to one branch and returns the result.
pub struct Forwarder {
    pub bytes: Vec<u8>,
    /// The offset of the branch, which is yet to be attached.
    pub branch: usize,
}

impl Forwarder {
    /// With the call that picache asks for.
    pub fn aligned() -> Forwarder {
        let head = [Code::landing_pad(), ENTER].concat();
        let call = Sequence::call(head.len());
        let branch = head.len() + call.branch_offset();
        Forwarder { bytes: [&head, call.bytes(), LEAVE, RETURN].concat(), branch }
    }

    /// With a bare call, as a compiler would emit it, after this many no-ops.
    pub fn padded(nops: usize) -> Forwarder {
        let head = [Code::landing_pad(), ENTER, &NOP.repeat(nops)].concat();
        Forwarder { bytes: [&head, CALL, LEAVE, RETURN].concat(), branch: head.len() }
    }

    /// With a call whose word, on x86-64, straddles two aligned words.
    pub fn unaligned() -> Forwarder {
        Forwarder::padded(if cfg!(windows) { 5 } else { 0 })
    }

    /// With a tail call, which passes stack arguments on too and needs no unwind information.
    pub fn tail() -> Forwarder {
        Forwarder::jumping(Sequence::tail_call)
    }

    /// With a tail call that is patched in place.
    pub fn tail_for(family: &Family) -> Forwarder {
        Forwarder::jumping(|offset| Sequence::tail_call_for(family, offset))
    }

    fn jumping(sequence: impl FnOnce(usize) -> Sequence) -> Forwarder {
        let head = Code::landing_pad();
        let jump = sequence(head.len());
        Forwarder {
            bytes: [head, jump.bytes()].concat(),
            branch: head.len() + jump.branch_offset(),
        }
    }
}

/// A function that returns `value`.
pub fn returning(value: u32) -> Vec<u8> {
    [Code::landing_pad(), &set_result(value), RETURN].concat()
}

/// A function that goes on to `target`, at any distance.
pub fn leading_to(target: *const ()) -> Vec<u8> {
    [Code::landing_pad(), &jump_to(target as u64)].concat()
}

/// Puts `bytes` in a published block of their own.
pub fn install(engine: &Engine, bytes: &[u8]) -> Result<Code, Error> {
    let mut code = engine.allocate(bytes.len())?;
    code.write(0, bytes)?;
    code.publish()?;
    Ok(code)
}
