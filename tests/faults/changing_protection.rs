//! The ready `CodeWriter`, which makes a page of the VM's writable for each patch.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use picache::{Attachment, CodePtr, CodeWriter, Engine, Error, InlineSlot, Scope, Site};
use picache_testkit::asm::{Form, NOP, SlotFunction};
use picache_testkit::foreign::ForeignCode;
use picache_testkit::numbers;
use picache_testkit::port::Method;
use picache_testkit::rounds::reclaim;
use region::Protection;

use crate::interpose;
use crate::process::{Child, isolated};

const SLOT_BYTES: usize = 96;

/// A function with a slot, in pages that only the ready writer patches.
struct Function {
    site: Site,
    start: CodePtr,
    _slot: InlineSlot,
    _call: Attachment,
}

impl Function {
    /// Puts the function in `memory`, with its slot at the offset `gate`.
    ///
    /// # Safety
    /// The function is dropped before `memory`, in which nothing else has its bytes.
    unsafe fn new(engine: &Engine, memory: &ForeignCode, gate: usize) -> Function {
        let function = SlotFunction::new(Form::Plain, SLOT_BYTES);
        let layout = SlotFunction { remainder: Some(gate % 8), ..function }.assemble();
        let origin = gate - layout.slot.start;
        memory.write(engine, origin, &layout.bytes);
        let writer = CodeWriter::changing_protection().unwrap();
        let site = numbers::adding(engine, 100).build().unwrap().site(0);
        let at = |offset| memory.address(origin + offset);
        // SAFETY: the function has yet to run, and the caller promises the rest.
        unsafe {
            let _call = site.attach_foreign(at(layout.branch), &writer).unwrap();
            let gate = at(layout.slot.start);
            let slot = site.attach_slot_foreign(gate, SLOT_BYTES, at(layout.fallback), &writer);
            engine.publish(at(0), layout.bytes.len()).unwrap();
            Function { site, start: at(0).into(), _slot: slot.unwrap(), _call }
        }
    }

    /// Calls it, and returns whether the slot served the call.
    fn serves(&self, key: u64) -> bool {
        let mut mark = 0_u64;
        // SAFETY: the family loads nothing, and the fallback stores only to the mark.
        let result = unsafe { self.start.cast::<Method>()(key, &raw mut mark as u64) };
        assert_eq!(result, key + 100);
        mark == 0
    }
}

#[track_caller]
fn assert_is_protected(address: *const u8) {
    assert_eq!(region::query(address).unwrap().protection(), Protection::READ_EXECUTE);
}

#[test]
fn a_slot_across_two_pages_is_patched_and_both_are_protected_again() {
    // Another test's mappings would change the list that `region` reads.
    isolated(|| {
        let page = region::page::size();
        // SAFETY: only this thread uses the engine.
        let single = unsafe { Engine::builder().single_threaded() }.build().unwrap();
        for engine in [Engine::new().unwrap(), single] {
            // The gate, the body and then the fallback's call each cross the boundary.
            let gates = (page - SLOT_BYTES - 16..page + 8).step_by(NOP.len());
            for gate in gates.filter(|gate| engine.is_single_threaded() || gate % 8 <= 4) {
                let memory = ForeignCode::new(2 * page);
                // SAFETY: the function is dropped first.
                let function = unsafe { Function::new(&engine, &memory, gate) };
                assert_eq!([1, 1, 2].map(|key| function.serves(key)), [false, true, false]);
                reclaim(&engine);
                assert_eq!([1, 2].map(|key| function.serves(key)), [true, true], "at {gate}");
                drop(function);
                assert_is_protected(memory.address(0));
                assert_is_protected(memory.address(page));
                reclaim(&engine);
            }
        }
    });
}

#[test]
fn two_engines_patch_one_page_while_threads_run_it() {
    const ROUNDS: u64 = 300;
    isolated(|| {
        let memory = ForeignCode::new(region::page::size());
        // SAFETY: the functions are apart, and are dropped first.
        let functions =
            [64, 512].map(|gate| unsafe { Function::new(&Engine::new().unwrap(), &memory, gate) });
        let is_done = AtomicBool::new(false);
        let calls = AtomicU64::new(0);
        let call_until_done = || {
            while !is_done.load(Ordering::Relaxed) {
                for function in &functions {
                    function.serves(1);
                }
                calls.fetch_add(1, Ordering::Relaxed);
            }
        };
        let patch = |function: &Function| {
            while calls.load(Ordering::Relaxed) == 0 {
                thread::yield_now();
            }
            for _ in 0..ROUNDS {
                function.site.reset().unwrap();
                function.serves(1);
                function.site.family().invalidate(Scope::key(1)).unwrap();
            }
        };
        thread::scope(|scope| {
            scope.spawn(call_until_done);
            scope.spawn(call_until_done);
            let patchers = functions.each_ref().map(|function| scope.spawn(|| patch(function)));
            let outcomes = patchers.map(|patcher| patcher.join());
            is_done.store(true, Ordering::Relaxed);
            assert!(outcomes.iter().all(Result::is_ok));
        });
        for function in &functions {
            assert!(function.site.family().engine().stats().patches >= ROUNDS);
        }
        assert_is_protected(memory.address(0));
    });
}

#[test]
fn a_kernel_that_forbids_writable_code_gives_an_error() {
    // SAFETY: neither request takes a pointer.
    let ask = |request, flags: u64| unsafe { libc::prctl(request, flags, 0_u64, 0_u64, 0_u64) };
    // It needs Linux 6.3, and QEMU does not pass it on.
    if ask(libc::PR_GET_MDWE, 0) >= 0 {
        isolated(|| {
            assert_eq!(ask(libc::PR_SET_MDWE, libc::PR_MDWE_REFUSE_EXEC_GAIN.into()), 0);
            let refusal = CodeWriter::changing_protection().unwrap_err();
            let is_named =
                matches!(refusal, Error::Os { call: "mprotect", errno: libc::EACCES, .. });
            assert!(is_named, "{refusal}");
        });
    }
}

#[test]
fn a_filter_gives_an_error_at_first_and_aborts_if_it_comes_later() {
    let refuse = || interpose::set_policy(|it| (it.call == "mprotect").then_some(libc::EPERM));
    isolated(|| {
        let later = Child::start(|| {
            let memory = ForeignCode::new(region::page::size());
            // SAFETY: the function is dropped first.
            let function = unsafe { Function::new(&Engine::new().unwrap(), &memory, 64) };
            function.serves(1);
            refuse();
            function.site.reset().unwrap();
        });
        later.dies_of(libc::SIGABRT);

        refuse();
        let refusal = CodeWriter::changing_protection().unwrap_err();
        assert!(matches!(refusal, Error::Os { call: "mprotect", errno: libc::EPERM, .. }));
    });
}
