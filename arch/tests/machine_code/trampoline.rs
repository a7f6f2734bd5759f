//! What crosses the trampoline besides registers: panics, backtraces and a collector's updates.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

use super::machine::{Context, Machine};
use super::scenario::Scenario;
use super::space::Space;
use super::{ABI, cpu, random};
use crate::arch::Frame;
use crate::arch::host::lower::Lowering;
use crate::arch::host::trampoline;
use crate::stubs::plan::{OriginSource, Routine};

/// Adds a thunk that always misses, and whose key needs no load. Returns its address.
fn add_thunk(space: &Space, trampoline: u64, context: &Context<'_>) -> u64 {
    let mut layout = Scenario::random(&mut Rng::with_seed(1), space).layout;
    layout.key.path.steps.clear();
    let add = |routine| {
        space.add_code(|at| Lowering::new(layout.clone().into()).lower(routine, at).to_vec())
    };
    let context = context.address();
    let miss = add(Routine::MissEntry { origin: OriginSource::Register, context, trampoline });
    add(Routine::Thunk { miss })
}

/// Makes a call that misses through `trampoline` into `resolve`, with `vector_bytes` of each vector
/// register set. Returns the registers after the call.
#[inline(never)]
fn miss_once(trampoline: u64, vector_bytes: usize, resolve: &dyn Fn(&mut Frame)) -> Machine {
    let space = Space::new();
    let context = Context::new(resolve);
    let thunk = add_thunk(&space, trampoline, &context);
    let mut machine = Machine::random(&mut Rng::with_seed(2), vector_bytes);
    // SAFETY: the miss entry loads nothing, and each test's callback unwinds or resumes at a
    // return.
    unsafe { cpu::call(&mut machine, thunk, true) };
    machine
}

#[test]
fn a_panic_unwinds_through_every_trampoline() {
    for (address, bytes) in cpu::trampolines() {
        let miss = || miss_once(address, bytes, &|_| resume_unwind(Box::new(7_u8)));
        let payload = catch_unwind(AssertUnwindSafe(miss)).err().unwrap();
        assert_eq!(payload.downcast_ref(), Some(&7_u8));
    }
}

/// This looks for the caller's address, since a Windows program has no names without its debug
/// information.
#[cfg(windows)]
#[test]
fn a_backtrace_reaches_the_caller() {
    use windows_sys::Win32::System::Diagnostics::Debug::RtlCaptureStackBackTrace;
    let trace = RefCell::new([0_u64; 16]);
    let machine = miss_once(trampoline::address(), 16, &|frame| {
        let addresses = trace.borrow_mut().as_mut_ptr().cast();
        // SAFETY: there is room for that many.
        unsafe { RtlCaptureStackBackTrace(0, 16, addresses, std::ptr::null_mut()) };
        frame.resume = trampoline::returner();
    });
    assert!(trace.borrow().contains(&machine.return_address), "{trace:x?}");
}

#[cfg(not(windows))]
#[test]
fn a_backtrace_reaches_the_caller() {
    let trace = RefCell::new(String::new());
    miss_once(trampoline::address(), 16, &|frame| {
        trace.replace(std::backtrace::Backtrace::force_capture().to_string());
        frame.resume = trampoline::returner();
    });
    assert!(trace.borrow().contains("miss_once"), "{}", trace.borrow());
}

#[test]
fn every_usable_register_is_reloaded_from_the_frame() {
    let mut usable = random::usable_registers(ABI);
    usable.retain(|number| !ABI.never_data.contains(number));
    for (address, bytes) in cpu::trampolines() {
        let machine = miss_once(address, bytes, &|frame| {
            frame.registers = std::array::from_fn(|number| 100 + number as u64);
            frame.resume = trampoline::returner();
        });
        for &number in &usable {
            assert_eq!(machine.registers[usize::from(number)], 100 + u64::from(number));
        }
    }
}

#[cfg(target_arch = "aarch64")]
#[test]
fn x18_survives_a_resolver_that_uses_it() {
    let before = std::cell::Cell::new(0);
    let machine = miss_once(trampoline::address(), 16, &|frame| {
        before.set(frame.registers[18]);
        frame.resume = trampoline::returner();
        cpu::overwrite_registers();
    });
    assert_ne!(before.get(), u64::MAX);
    assert_eq!(machine.registers[18], before.get());
}

#[test]
fn a_fault_finds_the_caller_that_a_miss_does() {
    miss_once(trampoline::address(), 16, &|frame| {
        // The frame records the stack pointer and the link register as the stub had them.
        let stack = ABI.names.iter().position(|&name| name.ends_with("sp")).unwrap();
        // SAFETY: the call is still on the stack.
        let caller = unsafe { trampoline::caller(frame.registers[stack], frame.registers[30]) };
        assert_eq!(caller, (frame.return_address, frame.caller_stack));
        frame.resume = trampoline::returner();
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn an_sse_caller_gets_clean_upper_halves_back() {
    let space = Space::new();
    let context = Context::new(&|frame| frame.resume = trampoline::returner());
    let thunk = add_thunk(&space, trampoline::address(), &context);
    let mut machine = Machine::random(&mut Rng::with_seed(2), 16);
    // SAFETY: the miss entry loads nothing, and the callback resumes at a return.
    let miss = || unsafe { cpu::call(&mut machine, thunk, false) };
    assert!(!cpu::dirties_upper_halves(miss));
}
