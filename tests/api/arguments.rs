//! Arguments reach the callee the same on a miss as on a hit, and a collector can move them.

use std::ffi::{c_char, c_int};
use std::sync::Mutex;

use picache::{Action, CodePtr, Convention, Engine, Key, Register, SiteOptions, SiteState};
use picache_testkit::asm::{self, Assembler, Forwarder};
use picache_testkit::port::{COLD_CALLS, Port, Way, heat};
use picache_testkit::world::World;

use crate::in_every_state;

#[cfg(target_arch = "x86_64")]
mod isa {
    /// On Windows the home space, and every argument after the fourth.
    const STACK_BYTES: u32 = if cfg!(windows) { 8 * 18 } else { 8 * 4 };
    /// What `asm::ENTER` takes.
    const FRAME_BYTES: u32 = if cfg!(windows) { 40 } else { 8 };

    /// `push qword [rsp + n]` for each word.
    pub fn copy_stack() -> Vec<u8> {
        let push = [&[0xff, 0xb4, 0x24][..], &(FRAME_BYTES + STACK_BYTES).to_le_bytes()].concat();
        push.repeat(STACK_BYTES as usize / 8)
    }

    /// `add rsp, n`
    pub fn drop_stack() -> Vec<u8> {
        [&[0x48, 0x81, 0xc4][..], &STACK_BYTES.to_le_bytes()].concat()
    }

    pub const CALLEE_SAVED: u8 = 12;

    /// # Safety
    /// None beyond the declared clobbers.
    #[unsafe(naked)]
    pub unsafe extern "sysv64" fn overwrite_caller_saved() {
        std::arch::naked_asm!(
            ".irp r, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11",
            "mov \\r, -1",
            ".endr",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
            "pcmpeqd xmm\\n, xmm\\n",
            ".endr",
            "ret",
        )
    }

    /// Returns what is in `r12`.
    #[unsafe(naked)]
    pub extern "C" fn read_callee_saved() -> u64 {
        std::arch::naked_asm!("endbr64", "mov rax, r12", "ret")
    }

    /// Calls `function` with `receiver` in `r13`, and 5 in `r12`.
    pub unsafe fn call_pinned(function: *const u8, receiver: u64) -> u64 {
        let result;
        // SAFETY: the caller vouches for the function, and all that it may change is declared.
        unsafe {
            // The 32 bytes are the home space that Windows asks of any convention.
            std::arch::asm!("sub rsp, 32", "call {}", "add rsp, 32", in(reg) function, inout("r12") 5_u64 => _, in("r13") receiver,
                lateout("rax") result, clobber_abi("C"));
        }
        result
    }
}

#[cfg(target_arch = "aarch64")]
mod isa {
    /// Twice `ldp x9, x10, [sp, #32]; stp x9, x10, [sp, #-16]!`.
    pub fn copy_stack() -> Vec<u8> {
        [0xa942_2be9, 0xa9bf_2be9].map(u32::to_le_bytes).concat().repeat(2)
    }

    /// `add sp, sp, #32`
    pub fn drop_stack() -> Vec<u8> {
        0x9100_83ff_u32.to_le_bytes().into()
    }

    pub const CALLEE_SAVED: u8 = 20;

    /// # Safety
    /// None beyond the declared clobbers.
    #[unsafe(naked)]
    pub unsafe extern "C" fn overwrite_caller_saved() {
        std::arch::naked_asm!(
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17",
            "mov x\\n, #-1",
            ".endr",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
            "movi v\\n\\().16b, #0xff",
            ".endr",
            "ret",
        )
    }

    /// Returns what is in `x20`.
    #[unsafe(naked)]
    pub extern "C" fn read_callee_saved() -> u64 {
        std::arch::naked_asm!("bti c", "mov x0, x20", "ret")
    }

    /// Calls `function` with `receiver` in `x21`, and 5 in `x20`.
    pub unsafe fn call_pinned(function: *const u8, receiver: u64) -> u64 {
        let result;
        // SAFETY: the caller vouches for the function, and all that it may change is declared.
        unsafe {
            std::arch::asm!("blr {}", in(reg) function, inout("x20") 5_u64 => _, in("x21") receiver,
                lateout("x0") result, clobber_abi("C"));
        }
        result
    }
}

/// A caller that passes on stack arguments as well.
fn stack_forwarder() -> Forwarder {
    let mut asm = Assembler::function();
    asm.enter();
    asm.bytes(&isa::copy_stack());
    let branch = asm.patchable_call();
    asm.bytes(&isa::drop_stack());
    asm.leave();
    Forwarder { bytes: asm.finish(), branch }
}

/// Calls `check` with a function that leads to `callee` through a site, and a value for argument
/// `keyed`: a miss and a hit in each state, with a resolver that overwrites every register it may.
fn through_hostile_misses(keyed: usize, callee: *const (), check: impl Fn(CodePtr, u64)) {
    let callee = CodePtr::from(callee);
    let family = Engine::new().unwrap().family(Key::arg(keyed), move |_| {
        // SAFETY: it changes only what any C function may.
        unsafe { isa::overwrite_caller_saved() };
        Action::call(callee)
    });
    let family = family.build().unwrap();
    let mut selector = 0;
    for options in [
        SiteOptions::new().limit(2),
        SiteOptions::new().bound(),
        SiteOptions::new().limit(2).counting(true),
    ] {
        for way in [Way::Attached, Way::Tail, Way::TailInPlace, Way::Entry] {
            selector += 1;
            let site = family.site_with(selector, options).unwrap();
            let port = match way {
                Way::Attached => Port::through(&site, &stack_forwarder()).unwrap(),
                _ => Port::open(&site, way),
            };
            let call = |key| check(port.function.unwrap(), key);
            [60, 60, 61, 61].into_iter().for_each(call);
            heat(|| call(60));
            [60, 61, 62, 62, 63, 63, 60].into_iter().for_each(call);
        }
    }
}

#[test]
fn integers_floats_and_stack_arguments() {
    type Seen = ([u64; 9], [f64; 9]);
    static SEEN: Mutex<Option<Seen>> = Mutex::new(None);
    #[rustfmt::skip]
    extern "C" fn callee(
        a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, g: u64, h: u64, i: u64,
        j: f64, k: f64, l: f64, m: f64, n: f64, o: f64, p: f64, q: f64, r: f64,
    ) {
        *SEEN.lock().unwrap() = Some(([a, b, c, d, e, f, g, h, i], [j, k, l, m, n, o, p, q, r]));
    }
    #[rustfmt::skip]
    type Callee = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, f64, f64, f64, f64, f64, f64, f64, f64, f64);
    through_hostile_misses(3, callee as *const (), |function, key| {
        let mut integers: [u64; 9] =
            std::array::from_fn(|n| 0x0101_0101_0101_0101 * (n as u64 + 1));
        integers[3] = key;
        let floats: [f64; 9] = std::array::from_fn(|n| n as f64 + 0.25);
        let ([a, b, c, d, e, f, g, h, i], [j, k, l, m, n, o, p, q, r]) = (integers, floats);
        // SAFETY: the site leads to `callee`.
        let function: Callee = unsafe { function.cast() };
        function(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r);
        assert_eq!(SEEN.lock().unwrap().take(), Some((integers, floats)));
    });
}

#[test]
#[allow(improper_ctypes_definitions, reason = "vectors have a C ABI once their feature is on")]
fn full_width_vectors() {
    macro_rules! check {
        ($feature:literal, $vector:ty) => {{
            type V = $vector;
            type Lanes = [[u8; size_of::<V>()]; 8];
            #[target_feature(enable = $feature)]
            unsafe extern "C" fn callee(
                _: u64,
                seen: *mut [V; 8],
                a: V,
                b: V,
                c: V,
                d: V,
                e: V,
                f: V,
                g: V,
                h: V,
            ) {
                // SAFETY: `call` passes a place for them.
                unsafe { seen.write_unaligned([a, b, c, d, e, f, g, h]) }
            }
            #[target_feature(enable = $feature)]
            unsafe fn call(function: CodePtr, key: u64) {
                let sent: Lanes =
                    std::array::from_fn(|v| std::array::from_fn(|n| (v * 31 + n + 1) as u8));
                let mut seen: Lanes = [[0; _]; _];
                // SAFETY: any bytes are a vector, and the site leads to `callee`.
                unsafe {
                    let [a, b, c, d, e, f, g, h] = std::mem::transmute::<Lanes, [V; 8]>(sent);
                    let function: unsafe extern "C" fn(u64, *mut Lanes, V, V, V, V, V, V, V, V) =
                        function.cast();
                    function(key, &mut seen, a, b, c, d, e, f, g, h);
                }
                assert_eq!(seen, sent);
            }
            // SAFETY: the feature was detected.
            through_hostile_misses(0, callee as *const (), |function, key| unsafe {
                call(function, key)
            });
        }};
    }
    #[cfg(target_arch = "aarch64")]
    check!("neon", std::arch::aarch64::uint8x16_t);
    #[cfg(target_arch = "x86_64")]
    {
        check!("sse2", std::arch::x86_64::__m128i);
        if is_x86_feature_detected!("avx") {
            check!("avx", std::arch::x86_64::__m256i);
        }
        if is_x86_feature_detected!("avx512f") {
            check!("avx512f", std::arch::x86_64::__m512i);
        }
    }
}

#[test]
fn a_struct_return() {
    #[repr(C)]
    struct Large([u64; 5]);
    extern "C" fn callee(key: u64) -> Large {
        Large([key, 1, 2, 3, 4])
    }
    // x86-64 passes the result's address as the first argument, and aarch64 in x8.
    let keyed = usize::from(cfg!(target_arch = "x86_64"));
    through_hostile_misses(keyed, callee as *const (), |function, key| {
        // SAFETY: the site leads to `callee`.
        let function: extern "C" fn(u64) -> Large = unsafe { function.cast() };
        assert_eq!(function(key).0, [key, 1, 2, 3, 4]);
    });
}

#[test]
fn a_variadic_double() {
    // Microsoft's headers define it inline, and this library defines it for other callers.
    #[cfg_attr(target_env = "msvc", link(name = "legacy_stdio_definitions"))]
    unsafe extern "C" {}
    unsafe extern "C" {
        fn snprintf(text: *mut c_char, size: usize, format: *const c_char, ...) -> c_int;
    }
    type Print = unsafe extern "C" fn(*mut u8, u64, *const c_char, ...) -> i32;
    through_hostile_misses(1, snprintf as *const (), |function, size| {
        let mut text = [0; 64];
        // SAFETY: the site leads to `snprintf`, and every key is a size that the buffer has.
        let len = unsafe {
            function.cast::<Print>()(
                text.as_mut_ptr(),
                size,
                c"%.2f %d %.1f".as_ptr(),
                1.25,
                7,
                -3.0,
            )
        };
        assert_eq!(&text[..len as usize], b"1.25 7 -3.0");
    });
}

#[test]
fn a_jit_convention_with_its_own_receiver_and_data_registers() {
    let [data, receiver] = [isa::CALLEE_SAVED, isa::CALLEE_SAVED + 1].map(Register::new);
    let convention = Convention::c().arguments(&[receiver]).data_in(data);
    let callee = CodePtr::from(isa::read_callee_saved as *const ());
    let family = Engine::new().unwrap().family(Key::arg(0), move |miss| {
        assert_eq!(miss.register_mut(data).copied(), Some(5));
        assert_eq!((miss.arg(0), miss.arg(1)), (Some(miss.key()), None));
        if miss.key() % 2 == 0 {
            Action::call(callee)
        } else {
            Action::call_with(callee, miss.key())
        }
    });
    let family = family.convention(convention).build().unwrap();
    for way in Way::MACHINE {
        let site = family.site_with(way as u64, SiteOptions::new().limit(2)).unwrap();
        let port = Port::open(&site, way);
        // The site is polymorphic for long enough to leave the cold stub.
        for key in [[10, 11].repeat(COLD_CALLS + 3), vec![12, 13, 12, 13]].concat() {
            // SAFETY: the call follows the convention, and the callee only reads a register.
            let seen = unsafe { isa::call_pinned(port.function.unwrap().as_ptr(), key) };
            assert_eq!(seen, if key % 2 == 0 { 5 } else { key });
        }
    }
}

#[test]
fn the_callee_sees_where_a_collector_moved_the_arguments() {
    const POISON: u64 = 0xdead;
    extern "C-unwind" fn add_fields(receiver: &[u64; 2], argument: &[u64; 2]) -> u64 {
        receiver[1] + argument[1]
    }
    for (action, expected) in
        [(Action::call(add_fields as *const ()), 42), (Action::field64(8), 40)]
    {
        in_every_state(&Way::MACHINE, |world, port, state, _| {
            if state == SiteState::Bound {
                port.site.reset().unwrap();
            }
            world.heap.hide_from_tables(20);
            let mut old = [[world.key(20), 40], [0, 2]];
            let mut new = [[0_u64; 2]; 2];
            let (old_space, new_space) = (old.as_mut_ptr() as u64, new.as_mut_ptr() as u64);
            world.intercept(move |miss, _| {
                for index in 0..2 {
                    let pointer = miss.arg_mut(index).unwrap();
                    let moved = *pointer - old_space + new_space;
                    // SAFETY: both spaces outlive the call, and nothing else is using them.
                    unsafe {
                        *(moved as *mut [u64; 2]) = (*pointer as *mut [u64; 2]).replace([POISON; 2])
                    };
                    *pointer = moved;
                }
                action
            });
            // SAFETY: both objects are valid wherever they are.
            assert_eq!(unsafe { port.call(old_space, old_space + 16) }, expected);
            assert_eq!(old, [[POISON; 2]; 2]);
        });
    }
}

#[test]
fn the_resolver_is_told_of_the_site_and_its_caller() {
    let world = World::new();
    let site = world.family.site_with(8, SiteOptions::new().user_word(0xabc)).unwrap();
    let forwarder = stack_forwarder();
    let port = Port::through(&site, &forwarder).unwrap();
    let function = port.function.unwrap();
    let (id, after_call) =
        (site.id(), function.as_ptr() as usize + forwarder.branch + asm::CALL.len());
    world.intercept(move |miss, _| {
        assert_eq!((miss.site(), miss.selector(), miss.user_word()), (Some(id), 8, 0xabc));
        let Some(caller) = miss.caller() else { return Action::constant(miss.arg(0).unwrap_or(1)) };
        assert_eq!(caller.return_address, after_call);
        let home_space = if cfg!(windows) { 32 } else { 0 };
        // SAFETY: the call below has stack arguments.
        Action::constant(unsafe { *((caller.stack_pointer + home_space) as *const u64) })
    });
    // SAFETY: the receiver is an object, and the action is a constant.
    let call: extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u64 =
        unsafe { function.cast() };
    let first_on_stack = if cfg!(windows) {
        4
    } else if cfg!(target_arch = "x86_64") {
        6
    } else {
        8
    };
    assert_eq!(call(world.receiver(0), 1, 2, 3, 4, 5, 6, 7, 8), first_on_stack);
    assert_eq!(site.lookup(world.key(1)), Action::constant(1));
}
