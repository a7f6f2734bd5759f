//! The names of registers, against an assembler that knows them too.

use picache::Register;
use picache_testkit::asm::{Assembler, DynasmApi};
use picache_testkit::emit;

/// Asserts that each constant gives the same instruction as the name that follows it.
macro_rules! assert_same_registers {
    ($class:ident: $($constant:ident $name:ident,)*) => {$(
        let mut by_constant = Assembler::at(0);
        let mut by_name = Assembler::at(0);
        emit!(by_constant; mov $class(Register::$constant), $class(Register::$constant));
        emit!(by_name; mov $name, $name);
        assert_eq!(by_constant.finish(), by_name.finish(), stringify!($name));
        assert_eq!(Register::new(Register::$constant.into()), Register::$constant);
    )*};
}

#[test]
fn each_constant_is_the_register_of_that_name() {
    #[cfg(target_arch = "x86_64")]
    assert_same_registers! { Rq:
        RAX rax, RCX rcx, RDX rdx, RBX rbx, RSP rsp, RBP rbp, RSI rsi, RDI rdi, R8 r8, R9 r9,
        R10 r10, R11 r11, R12 r12, R13 r13, R14 r14, R15 r15,
    }
    #[cfg(target_arch = "aarch64")]
    assert_same_registers! { X:
        X0 x0, X1 x1, X2 x2, X3 x3, X4 x4, X5 x5, X6 x6, X7 x7, X8 x8, X9 x9, X10 x10, X11 x11,
        X12 x12, X13 x13, X14 x14, X15 x15, X16 x16, X17 x17, X18 x18, X19 x19, X20 x20, X21 x21,
        X22 x22, X23 x23, X24 x24, X25 x25, X26 x26, X27 x27, X28 x28, X29 x29, X30 x30,
    }
}
