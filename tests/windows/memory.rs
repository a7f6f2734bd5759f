//! Code memory: its protection, its place, its return, and a system that refuses it.

use std::cell::Cell;
use std::ptr::null;

use picache::{Action, CodePtr, Engine, Error, Key};
use picache_testkit::asm::{self, Forwarder, RANGE};
use picache_testkit::foreign::ForeignCode;
use picache_testkit::grid::{Grid, OWN_WAYS, exercise, reclaim};
use picache_testkit::port::Method;
use picache_testkit::world::World;
use region::Protection;
use windows_sys::Win32::Foundation::{
    ERROR_COMMITMENT_LIMIT, ERROR_DYNAMIC_CODE_BLOCKED, ERROR_INVALID_ADDRESS,
};
use windows_sys::Win32::System::Memory::{
    FILE_MAP_EXECUTE, FILE_MAP_WRITE, MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, MEM_RESET,
    PAGE_NOACCESS, VirtualAlloc, VirtualFree,
};

use crate::imports::{Call, calls_during, with_policy};

const GRANULE: usize = 1 << 16;

fn is_executable_view(call: Call) -> bool {
    matches!(call, Call::View { access, .. } if access & FILE_MAP_EXECUTE != 0)
}

fn is_commit(call: Call) -> bool {
    matches!(call, Call::Allocate { kind, .. } if kind & MEM_COMMIT != 0)
}

#[test]
fn no_view_is_ever_both_writable_and_executable() {
    let calls = calls_during(|| {
        let world = World::new();
        Grid::with(&world, &OWN_WAYS, |grid| {
            grid.relink(100);
            let code = region::query(grid.ports[0].0.function.unwrap().as_ptr()).unwrap();
            assert_eq!(code.protection(), Protection::READ_EXECUTE);
            let all = region::query_range(null::<u8>(), 1 << 46).unwrap().flatten();
            let both = all.filter(|it| it.is_shared() && it.is_writable() && it.is_executable());
            assert_eq!(Vec::from_iter(both), []);
        });
    });
    let executable = Vec::from_iter(calls.into_iter().filter(|&call| is_executable_view(call)));
    let is_writable =
        |call: &Call| matches!(call, Call::View { access, .. } if access & FILE_MAP_WRITE != 0);
    assert!(!executable.is_empty() && !executable.iter().any(is_writable), "{executable:?}");
}

#[test]
fn a_refusal_is_named_and_leaves_lookups() {
    let is_section = |call| matches!(call, Call::Section { .. });
    let is_writable_view = |call| matches!(call, Call::View { access: FILE_MAP_WRITE, .. });
    let refusals = [
        (is_section as fn(Call) -> bool, ERROR_COMMITMENT_LIMIT, "CreateFileMappingW"),
        (is_executable_view, ERROR_DYNAMIC_CODE_BLOCKED, "MapViewOfFileEx"),
        (is_writable_view, ERROR_COMMITMENT_LIMIT, "MapViewOfFileEx"),
        (is_commit, ERROR_COMMITMENT_LIMIT, "VirtualAlloc"),
    ];
    for (is_refused, code, name) in refusals {
        let engine =
            with_policy(move |call| is_refused(call).then_some(code), Engine::new).unwrap();
        let Err(Error::Os { call, errno, .. }) = engine.patching() else { panic!("{name}") };
        assert_eq!((call, errno as u32), (name, code));
        exercise(engine);
    }
}

/// The commit limit is the whole system's, so a thousand engines must not take 32 MiB each.
#[test]
fn only_what_is_used_counts_against_the_commit_limit() {
    let calls = calls_during(|| exercise(Engine::new().unwrap()));
    let committed = calls.iter().map(|&call| match call {
        Call::Section { len, is_committed: true } => len,
        Call::Allocate { len, .. } if is_commit(call) => len,
        _ => 0,
    });
    // Code is committed in each of its two views, and the bytes that describe it once.
    assert_eq!(committed.sum::<usize>(), 3 * GRANULE, "{calls:?}");
}

#[test]
fn a_refusal_to_commit_more_is_named_and_passes() {
    let engine = Engine::new().unwrap();
    // Past the first MiB the engine commits both code and the bytes that describe it.
    let is_for_code = |call| matches!(call, Call::Allocate { kind: MEM_COMMIT, .. });
    let is_for_data = |call| matches!(call, Call::Allocate { kind, .. } if kind & MEM_RESERVE != 0);
    for is_refused in [is_for_code, is_for_data] {
        let refuse = move |call| is_refused(call).then_some(ERROR_COMMITMENT_LIMIT);
        let error = with_policy(refuse, || engine.allocate(2 << 20)).unwrap_err();
        let Error::Os { call, errno, .. } = error else { panic!("{error}") };
        assert_eq!((call, errno as u32), ("VirtualAlloc", ERROR_COMMITMENT_LIMIT));
    }
    engine.allocate(2 << 20).unwrap();
    exercise(engine);
}

#[test]
fn a_thousand_engines_attach_in_one_mapping() {
    const ENGINES: usize = 1000;
    const FUNCTION_BYTES: usize = 64;
    let Forwarder { bytes, branch } = Forwarder::aligned();
    let memory = ForeignCode::at(1 << 43, ENGINES * FUNCTION_BYTES).unwrap();
    let mut attachments = Vec::new();
    let calls = calls_during(|| {
        for number in 0..ENGINES {
            let (engine, offset) = (Engine::new().unwrap(), number * FUNCTION_BYTES);
            let family = engine.family(Key::arg(0), move |_| Action::constant(number as u64));
            let site = family.build().unwrap().site(1);
            memory.write(&engine, offset, &bytes);
            // SAFETY: the attachments are dropped before the memory. The function is a forwarder,
            // and nothing is loaded.
            unsafe {
                let call = memory.address(offset + branch);
                attachments.push(site.attach_foreign(call, &memory.writer()).unwrap());
                let function = CodePtr::from(memory.address(offset)).cast::<Method>();
                assert_eq!(function(0, 0), number as u64);
            }
        }
    });
    // Each has two arenas of two views, and may try a place or two that is taken.
    let views = calls.iter().filter(|call| matches!(call, Call::View { .. })).count();
    assert!(views <= 7 * ENGINES, "{views}");
}

#[test]
fn a_place_that_another_thread_took_is_passed_over() {
    let left = Cell::new(3_u32);
    let taken = move |call| {
        let is_taken = is_executable_view(call) && left.replace(left.get().saturating_sub(1)) > 0;
        is_taken.then_some(ERROR_INVALID_ADDRESS)
    };
    let engine = with_policy(taken, Engine::new).unwrap();
    let code = engine.allocate(1).unwrap();
    assert!((code.start().as_ptr() as usize).abs_diff(exercise as *const () as usize) < RANGE);
}

#[test]
fn freed_pages_are_given_back_and_can_be_used_again() {
    const LEN: usize = 4 << 20;
    let engine = Engine::new().unwrap();
    let before = engine.stats().committed_bytes;
    for value in [1, 2] {
        let bytes = [asm::NOP.repeat(LEN), asm::returning(value)].concat();
        let code = asm::install(&engine, &bytes).unwrap();
        // SAFETY: the code takes nothing and returns a number.
        assert_eq!(unsafe { code.start().cast::<extern "C" fn() -> u32>() }(), value);
        drop(code);
        let reset = calls_during(|| reclaim(&engine)).into_iter().map(|call| match call {
            Call::Allocate { kind: MEM_RESET, len } => len,
            _ => 0,
        });
        assert!(reset.sum::<usize>() >= LEN - GRANULE);
        assert!(engine.stats().committed_bytes <= before + GRANULE as u64);
    }
}

#[test]
fn a_call_needs_one_free_granule_in_range() {
    const CODE: usize = 1 << 44;
    let (engine, Forwarder { bytes, branch }) = (Engine::new().unwrap(), Forwarder::aligned());
    let family = engine.family(Key::arg(0), |miss| Action::constant(miss.key())).build().unwrap();
    let (site, memory) = (family.site(1), ForeignCode::at(CODE, GRANULE).unwrap());
    memory.write(&engine, 0, &bytes);
    let gap = CODE + RANGE / 2;
    let parts =
        [CODE - RANGE..CODE, CODE + GRANULE..gap, gap..gap + GRANULE, gap + GRANULE..CODE + RANGE];
    let [below, above, gap, beyond] = parts.map(|part| {
        // SAFETY: it reserves addresses that nothing uses, or fails.
        let at = unsafe { VirtualAlloc(part.start as _, part.len(), MEM_RESERVE, PAGE_NOACCESS) };
        assert_eq!(at as usize, part.start);
        at
    });
    // SAFETY: each is one of those reservations.
    let release = |at| assert_ne!(unsafe { VirtualFree(at, 0, MEM_RELEASE) }, 0);
    // SAFETY: an attachment is dropped before the memory, which no other thread runs.
    let attach = || unsafe { site.attach_foreign(memory.address(branch), &memory.writer()) };

    let refusal = attach().unwrap_err();
    assert!(matches!(refusal, Error::OutOfReach { address, .. } if address == CODE + branch));
    release(gap);
    let _attachment = attach().unwrap();
    for key in [5, 6, 5, 6] {
        // SAFETY: the function is a forwarder, and nothing is loaded.
        let result = unsafe { CodePtr::from(memory.address(0)).cast::<Method>()(key, 0) };
        assert_eq!(result, key);
    }
    assert_eq!(engine.stats().misses, 2);
    [below, above, beyond].into_iter().for_each(release);
}

#[test]
fn options_for_linux_are_ignored() {
    // SAFETY: nothing else here talks to GDB.
    let builder = unsafe { Engine::builder().gdb(true) };
    let engine = builder.jitdump("absent").perf_map(true).avoid_memfd().build().unwrap();
    assert_eq!(engine.patching(), Ok(()));
    exercise(engine);
}
