//! Leaving the resolver by a panic, which on the MSVC target is a C++ exception of Microsoft's kind.
//! `scripts/windows capi` has `throw` and `longjmp`.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use picache::{Action, Register};
use picache_testkit::grid::{before_each_miss, redefine};
use picache_testkit::port::{Port, Way};
use windows_sys::Win32::System::Diagnostics::Debug::RtlCaptureContext;

use crate::unwinder::{CALLEE_SAVED, Context, FunctionTable};

#[test]
fn by_panic() {
    before_each_miss(&Way::ALL, |world, site, way, class| {
        let port = Port::open(&site, way);
        let _table = FunctionTable::for_port(&port, way);
        let (cases, held) = (site.profile().cases, Arc::new(()));
        let weak = Arc::downgrade(&held);
        world.intercept(move |_, _| -> Action {
            let _held = weak.upgrade();
            resume_unwind(Box::new(7_u8))
        });
        for _ in 0..3 {
            let caught = catch_unwind(AssertUnwindSafe(|| world.call(&port, class)));
            assert_eq!(caught.unwrap_err().downcast_ref(), Some(&7_u8));
        }
        assert_eq!((site.profile().cases, Arc::strong_count(&held)), (cases, 1));

        world.intercept(|_, action| action);
        assert_eq!(world.call(&port, class), class as u64);
        let resolutions = world.resolutions();
        assert_eq!(world.call(&port, class), class as u64);
        assert_eq!(world.resolutions(), resolutions, "the site links again");
        redefine(world, 100).unwrap();
        assert_eq!(world.call(&port, class), 100 + class as u64);
    });
}

#[test]
fn an_unwinder_gets_the_registers_as_a_collector_left_them() {
    before_each_miss(&Way::MACHINE, |world, site, way, class| {
        let port = Port::open(&site, way);
        let _table = FunctionTable::for_port(&port, way);
        world.intercept(|miss, _| {
            let (caller, mut context) = (miss.caller().unwrap(), Context::default());
            let mut moved = CALLEE_SAVED.map(|number| 1000 + u64::from(number));
            let (wanted, registers) = (moved, CALLEE_SAVED.map(Register::new));
            let mut swap = || {
                for (register, value) in registers.into_iter().zip(&mut moved) {
                    std::mem::swap(miss.register_mut(register).unwrap(), value);
                }
            };
            swap();
            // SAFETY: the context is aligned, and its frames stay on the stack meanwhile.
            unsafe {
                RtlCaptureContext(&mut context.0);
                while context.0.Rsp < caller.stack_pointer as u64 {
                    context.unwind();
                }
            }
            swap();
            let found = CALLEE_SAVED.map(|number| context.register(number));
            assert_eq!((context.0.Rip, found), (caller.return_address as u64, wanted));
            Action::constant(77)
        });
        assert_eq!(world.call(&port, class), 77);
    });
}
