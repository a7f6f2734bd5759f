//! A callee cannot tell a miss from a hit by `errno` or the floating-point environment.

use std::ffi::c_int;
use std::hint::black_box;

use picache_testkit::grid::before_each_miss;
use picache_testkit::port::Way;
use picache_testkit::world::World;

/// `FE_TOWARDZERO` and `FE_UPWARD`.
const ROUNDINGS: [c_int; 2] =
    if cfg!(target_arch = "x86_64") { [0xc00, 0x800] } else { [0xc0_0000, 0x40_0000] };
/// The C library ignores bits that name no exception.
const ALL_EXCEPTIONS: c_int = 0x3f;
const INVALID: c_int = 1;

// On x86-64 these cover both the x87 words and MXCSR.
#[link(name = "m")]
unsafe extern "C" {
    safe fn fesetround(mode: c_int) -> c_int;
    safe fn fegetround() -> c_int;
    safe fn feclearexcept(exceptions: c_int) -> c_int;
    safe fn feraiseexcept(exceptions: c_int) -> c_int;
    safe fn fetestexcept(exceptions: c_int) -> c_int;
}

fn set(errno: c_int, rounding: c_int, raised: c_int) {
    assert_eq!(
        [fesetround(rounding), feclearexcept(ALL_EXCEPTIONS), feraiseexcept(raised)],
        [0; 3]
    );
    // SAFETY: this thread's `errno` is always writable.
    unsafe { *libc::__errno_location() = errno };
}

/// The quotient shows how arithmetic rounds, which on x86-64 `fegetround` does not.
fn state() -> (Option<c_int>, c_int, c_int, u32) {
    let errno = std::io::Error::last_os_error().raw_os_error();
    let raised = fetestexcept(ALL_EXCEPTIONS);
    (errno, fegetround(), raised, black_box(black_box(1_f32) / black_box(3_f32)).to_bits())
}

#[test]
fn a_miss_undoes_what_was_done_to_them() {
    before_each_miss(&Way::MACHINE, |world, site, approach, class| {
        let port = approach.open(&site);
        world.intercept(|_, action| {
            set(libc::EINTR, ROUNDINGS[1], ALL_EXCEPTIONS & !INVALID);
            action
        });
        set(libc::ERANGE, ROUNDINGS[0], INVALID);
        let (expected, resolutions) = (state(), world.resolutions());
        set(libc::ERANGE, ROUNDINGS[0], INVALID);
        world.call(&port, class);
        let found = state();
        set(0, 0, 0);
        assert_eq!((found, world.resolutions()), (expected, resolutions + 1));
    });
}

#[test]
fn a_lookup_keeps_errno() {
    let world = World::new();
    world.intercept(|_, action| {
        set(libc::EINTR, 0, 0);
        action
    });
    set(libc::ERANGE, 0, 0);
    world.family.lookup(1, world.key(0));
    world.family.site(2).lookup(world.key(0));
    assert_eq!((state().0, world.resolutions()), (Some(libc::ERANGE), 2));
}
