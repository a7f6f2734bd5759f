//! `FlushInstructionCache` follows every change to code. Wine runs new code without it, so these tests
//! keep an instruction cache of their own, which only that call updates.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use picache::{Action, Engine, Key, Program, Scope};
use picache_testkit::asm;
use picache_testkit::block::Memory;
use picache_testkit::foreign::ForeignCode;
use picache_testkit::gates::{Gated, Inlined, SETTINGS};
use picache_testkit::grid::{Grid, before_each_miss, reclaim, redefine};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{SELECTOR, World};

use crate::imports::{Call, with_policy};

/// The executable pages around `code`: those in use of an arena, or a mapping of the VM's own.
fn pages_around(code: *const u8) -> Range<usize> {
    let mut start = region::query(code).unwrap().as_range().start;
    // Views start at multiples of this, and no test here has more code.
    start -= start % (64 << 10);
    let pages = region::query(start as *const u8).unwrap();
    assert!(pages.is_executable() && pages.as_range().contains(&code.addr()));
    start..pages.as_range().end.min(start + (64 << 10))
}

fn read(range: Range<usize>) -> Vec<u8> {
    // SAFETY: each test keeps its code mapped, and no other thread patches it.
    unsafe { std::slice::from_raw_parts(range.start as *const u8, range.len()) }.to_vec()
}

/// Asserts that `change` alters the code around `code`, and flushes each byte after its last write
/// and before any barrier.
#[track_caller]
fn assert_flushed(code: *const u8, change: impl FnOnce()) {
    let pages = pages_around(code);
    let before = read(pages.clone());
    let cache = Rc::new(RefCell::new(before.clone()));
    let was_stale_at_barrier = Rc::new(RefCell::new(false));
    let policy = {
        let (pages, cache, was_stale) =
            (pages.clone(), cache.clone(), was_stale_at_barrier.clone());
        move |call| {
            match call {
                Call::Flush { address, len } => {
                    let flushed = address.max(pages.start)..(address + len).min(pages.end);
                    if !flushed.is_empty() {
                        let offsets = flushed.start - pages.start..flushed.end - pages.start;
                        cache.borrow_mut()[offsets].copy_from_slice(&read(flushed));
                    }
                }
                Call::Barrier => *was_stale.borrow_mut() |= *cache.borrow() != read(pages.clone()),
                _ => {}
            }
            None
        }
    };
    with_policy(policy, change);
    let after = read(pages);
    assert!(after != before, "nothing was changed");
    let stale = cache.take().iter().zip(&after).position(|(cached, now)| cached != now);
    assert_eq!(stale, None, "the offset of a byte that was not flushed");
    assert!(!was_stale_at_barrier.take());
}

#[test]
fn a_miss_flushes_its_stub_and_its_word() {
    before_each_miss(
        &[Way::Attached, Way::Unaligned, Way::Entry],
        |world, site, approach, class| {
            let port = approach.open(&site);
            assert_flushed(port.function.unwrap().as_ptr(), || {
                world.call(&port, class);
                // A megamorphic site's miss may change only a table.
                site.reset().unwrap();
                world.call(&port, class);
            });
        },
    );
}

#[test]
fn so_do_invalidating_and_reclaiming() {
    let world = World::new();
    Grid::with(&world, &[Way::Attached], |grid| {
        let arena = grid.ports[0].0.function.unwrap().as_ptr();
        assert_flushed(arena, || redefine(&world, 100).unwrap());
        assert_flushed(arena, || reclaim(&world.engine));
    });
}

#[test]
fn so_do_entries_handlers_and_blocks() {
    let world = World::new();
    let mut code = world.engine.allocate(16).unwrap();
    let (arena, site) = (code.start().as_ptr(), world.family.site(SELECTOR));
    assert_flushed(arena, || _ = site.entry().unwrap());
    assert_flushed(arena, || _ = world.family.handler(&Program::new().returns(5)).unwrap());
    assert_flushed(arena, || {
        code.write(0, &asm::returning(5)).unwrap();
        code.publish().unwrap();
    });
}

#[test]
fn the_vms_own_memory_is_flushed_when_published_and_when_patched() {
    let world = World::new();
    let memory = ForeignCode::new(64);
    assert_flushed(memory.address(0), || memory.write(&world.engine, 8, &asm::returning(5)));

    let site = world.family.site(SELECTOR);
    let port = Port::open(&site, Way::Foreign);
    let function = port.function.unwrap().as_ptr();
    assert_flushed(function, || _ = world.call(&port, 0));
    assert_flushed(function, || redefine(&world, 100).unwrap());
}

#[test]
fn so_are_inline_slots_and_watchpoints() {
    let engine = Engine::new().unwrap();
    let family = engine.family(Key::arg(0), |_| Action::constant(5)).build().unwrap();
    let invalidate = |scope| _ = family.invalidate(scope).unwrap();
    for setting in SETTINGS {
        let site = family.site(SELECTOR);
        let inlined = Inlined::new(&site, 48, setting);
        // SAFETY: nothing is loaded.
        assert_flushed(inlined.start.as_ptr(), || _ = unsafe { inlined.call(1, 0) });
        assert!(inlined.is_armed());
        assert_flushed(inlined.start.as_ptr(), || invalidate(Scope::selector(SELECTOR)));
    }
    for memory in [Memory::Ours, Memory::Foreign] {
        let watch = engine.watch(0);
        watch.add_token(&family, 9).unwrap();
        let gated = Gated::new(&engine, &watch, memory);
        assert_flushed(gated.start.as_ptr(), || invalidate(Scope::token(9)));
    }
}
