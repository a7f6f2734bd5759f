//! Leaving the resolver or a slot's callee by a panic, which on the MSVC target is a C++ exception of
//! Microsoft's kind. `scripts/windows capi` has `throw` and `longjmp`.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use picache::{Action, Engine, Register};
use picache_testkit::grid::{before_each_miss, each_calling_slot, redefine};
use picache_testkit::port::Way;
use picache_testkit::world::{self, DefinitionWord};
use windows_sys::Win32::System::Diagnostics::Debug::RtlCaptureContext;

use crate::unwinder::{CALLEE_SAVED, Context, FunctionTable};

#[test]
fn by_panic() {
    before_each_miss(&Way::ALL, |world, site, approach, class| {
        let port = approach.open(&site);
        let _table = FunctionTable::for_port(&port, approach.way);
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

thread_local! {
    /// Whether the next method to run panics, with the address that it would have returned to.
    static METHOD_PANICS: Cell<bool> = const { Cell::new(false) };
}

extern "C-unwind" fn method(receiver: u64, definition: DefinitionWord) -> u64 {
    if METHOD_PANICS.take() {
        let mut context = Context::default();
        // SAFETY: the context is aligned, and its frame is this function's.
        unsafe {
            RtlCaptureContext(&mut context.0);
            context.unwind();
        }
        resume_unwind(Box::new(context.0.Rip as usize));
    }
    world::run(receiver, definition)
}

#[test]
fn by_panic_from_the_callee_of_a_slot() {
    let engine = Engine::new().unwrap();
    each_calling_slot(&engine, method as *const () as u64, |world, site, code, class| {
        let _table = FunctionTable::register(&engine, code.start, code.layout.bytes.len());
        // SAFETY: the object suits the family.
        let call = || unsafe { code.call_and_tell(world.receiver(class)) };
        let return_address = || {
            METHOD_PANICS.set(true);
            let caught = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
            *caught.downcast::<usize>().unwrap()
        };
        let from_slot = return_address();
        assert_eq!(from_slot, code.start.addr() + code.layout.slot.end);
        assert_eq!(call(), (class as u64, true));

        // A site that counts closes its slot, so the same function then makes the attached call.
        site.set_counting(true);
        let listed = Vec::from_iter(site.return_addresses().into_iter().map(|it| it.addr()));
        assert_eq!(listed, [from_slot, return_address()]);
    });
}

#[test]
fn an_unwinder_gets_the_registers_as_a_collector_left_them() {
    before_each_miss(&Way::MACHINE, |world, site, approach, class| {
        let port = approach.open(&site);
        let _table = FunctionTable::for_port(&port, approach.way);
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
