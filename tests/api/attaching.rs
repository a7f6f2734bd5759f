//! Calls at every alignment and distance, and the life of an attachment.

use std::sync::atomic::{AtomicBool, Ordering};

use picache::{Action, Engine, Scope, SiteState};
use picache_testkit::asm::{self, Forwarder, RANGE};
use picache_testkit::foreign::ForeignCode;
use picache_testkit::port::{Method, Port, Way};
use picache_testkit::world::{SELECTOR, World};

use crate::in_every_state;

const PAGE: usize = 1 << 16;

#[test]
fn calls_at_every_alignment_survive_resets_from_another_thread() {
    let world = World::new();
    let sites: Vec<_> = (0..64).map(|_| world.site_for(SiteState::Hashed)).collect();
    let attach = |(nops, site)| Port::through(site, &Forwarder::padded(nops)).unwrap();
    let ports: Vec<_> = sites.iter().enumerate().map(attach).collect();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for class in 0..3 {
            let (world, ports, done) = (&world, &ports, &done);
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    ports.iter().for_each(|port| assert_eq!(world.call(port, class), class as u64));
                }
            });
        }
        for _ in 0..40 {
            let mut batch = world.engine.batch();
            sites.iter().for_each(|site| batch.reset(site).unwrap());
            batch.finish().unwrap();
            ports.iter().for_each(|port| assert_eq!(world.call(port, 3), 3));
            std::thread::yield_now();
        }
        done.store(true, Ordering::Relaxed);
    });
    let thunked = sites.iter().filter(|site| site.dump().contains("thunk")).count();
    assert_eq!(thunked, if cfg!(target_arch = "x86_64") { 24 } else { 0 }, "3 in 8 could tear");
}

#[test]
fn a_single_threaded_engine_patches_every_call_in_place() {
    // SAFETY: only this thread uses the engine.
    let world = World::on(unsafe { Engine::builder().single_threaded() }.build().unwrap());
    for nops in 0..64 {
        let site = world.site_for(SiteState::Hashed);
        let port = Port::through(&site, &Forwarder::padded(nops)).unwrap();
        (0..12).for_each(|n| assert_eq!(world.call(&port, n % 6), n as u64 % 6));
        assert!(!site.dump().contains("thunk"));
    }
}

fn stub_address(dump: &str) -> usize {
    let stub = dump.split("stub at 0x").nth(1).expect(dump).split(',').next().unwrap();
    usize::from_str_radix(stub, 16).unwrap()
}

/// Free memory for code, at `distance` in the given direction from near `origin`.
fn map_around(origin: usize, distance: isize) -> Option<ForeignCode> {
    let middle = origin.checked_add_signed(distance)? / PAGE * PAGE;
    ForeignCode::at(middle.checked_sub(PAGE)?, 3 * PAGE)
}

#[test]
fn callees_just_inside_and_just_outside_branch_range() {
    let mut tried = [0, 0];
    // A caller far from everything else, so that the edges of its range are free.
    for base in [0x2000_0000_0000_usize, 0x30_0000_0000] {
        let Some(caller) = ForeignCode::at(base, PAGE) else { continue };
        let world = World::new();
        let Forwarder { bytes, branch } = Forwarder::aligned();
        let call = |site: &picache::Site, callee: *const u8| {
            caller.write(&world.engine, 0, &bytes);
            world.intercept({
                let action = Action::call(callee);
                move |_, _| action
            });
            // SAFETY: the attachment ends before the memory, and the callee takes no arguments.
            unsafe {
                let _attachment =
                    site.attach_foreign(caller.address(branch), &caller.writer()).unwrap();
                let function: Method = picache::CodePtr::from(caller.address(0)).cast();
                ([0, 0].map(|class| function(world.receiver(class), 0)), site.dump())
            }
        };
        // The edges as seen from the call, and from the stubs near it.
        let near = asm::install(&world.engine, &asm::returning(0)).unwrap();
        let (_, dump) = call(&world.family.site(SELECTOR), near.start().as_ptr());
        let stub = stub_address(&dump);
        for (origin, state) in [(base + branch, SiteState::Bound), (stub, SiteState::Monomorphic)] {
            for (direction, tried) in [-1, 1].into_iter().zip(&mut tried) {
                let distance = direction * RANGE as isize;
                let Some(far) = map_around(origin, distance) else { continue };
                *tried += 1;
                let edge = origin.wrapping_add_signed(distance) - far.address(0) as usize;
                // Each new stub lies after the last, so the edge moves; reclaiming holds it still.
                for (value, offset) in (edge / 4 * 4 - 64..edge + 256).step_by(4).enumerate() {
                    far.write(&world.engine, offset, &asm::returning(value as u32));
                    let (results, _) = call(&world.site_for(state), far.address(offset));
                    assert_eq!(results, [value as u64; 2], "{state} at {offset:#x}");
                    // SAFETY: no call is under way.
                    unsafe { world.engine.reclaim(world.engine.epoch().unwrap()) }.unwrap();
                }
            }
        }
    }
    assert!(tried.iter().all(|&count| count >= 2), "no room to try both directions: {tried:?}");
}

#[test]
fn every_way_into_one_site_shares_its_cases() {
    let world = World::new();
    let site = world.family.site(SELECTOR);
    let ports = Way::ALL.map(|way| Port::open(&site, way));
    for (class, first) in ports.iter().enumerate() {
        assert_eq!(world.call(first, class), class as u64);
        let patches = world.engine.stats().patches;
        ports.iter().for_each(|port| assert_eq!(world.call(port, class), class as u64));
        assert_eq!(
            (world.resolutions(), world.engine.stats().patches),
            (class as u64 + 1, patches)
        );
    }
    assert_eq!(site.entry(), site.entry());
}

#[test]
fn a_site_warmed_by_lookup_starts_linked() {
    in_every_state(&[Way::Lookup], |world, lookup, state, classes| {
        let ports = Way::MACHINE.map(|way| Port::open(lookup.site, way));
        assert_eq!(lookup.site.dump().contains("miss entry"), state == SiteState::Unlinked);
        let before = (world.resolutions(), world.engine.stats().patches);
        for (port, class) in
            ports.iter().flat_map(|port| (0..classes).map(move |class| (port, class)))
        {
            assert_eq!(world.call(port, class), class as u64);
        }
        assert_eq!((world.resolutions(), world.engine.stats().patches), before);
    });
}

#[test]
fn an_attachment_outlives_its_site_and_ends_our_writes() {
    let world = World::new();
    let Forwarder { bytes, branch } = Forwarder::aligned();
    let code = asm::install(&world.engine, &bytes).unwrap();
    let site = world.family.site(SELECTOR);
    let attachments = (site.attach(&code, branch).unwrap(), Port::open(&site, Way::Entry).function);
    // SAFETY: the code forwards to the site, and nothing is reclaimed.
    let call =
        |class| unsafe { code.publish().unwrap().cast::<Method>()(world.receiver(class), 0) };
    drop(site);
    assert_eq!(([call(0), call(1), call(0)], world.resolutions()), ([0, 1, 0], 2));
    assert_eq!(world.engine.stats().sites(SiteState::Polymorphic), 1);

    drop(attachments);
    let stats = world.engine.stats();
    assert_eq!((stats.sites(SiteState::Polymorphic), stats.links), (0, 0));
    world.heap.define(0, 100);
    world.family.invalidate(Scope::all()).unwrap();
    assert_eq!([call(0), call(0)], [100, 100]);
    assert_eq!(world.engine.stats().patches, stats.patches);
}

#[test]
fn dropping_code_detaches_its_calls() {
    let world = World::new();
    let site = world.family.site(SELECTOR);
    for Forwarder { bytes, branch } in
        [Forwarder::aligned(), Forwarder::unaligned(), Forwarder::tail()]
    {
        let code = asm::install(&world.engine, &bytes).unwrap();
        let (start, attachment) = (code.start(), site.attach(&code, branch).unwrap());
        drop(code);
        // SAFETY: no call is under way.
        unsafe { world.engine.reclaim(world.engine.epoch().unwrap()) }.unwrap();
        let successor = asm::install(&world.engine, &vec![0x55; bytes.len()]).unwrap();
        assert_eq!(successor.start(), start);
        site.lookup(world.key(0));
        site.reset().unwrap();
        drop(attachment);
        // SAFETY: the block is readable, and this long.
        let contents = unsafe { std::slice::from_raw_parts(start.as_ptr(), bytes.len()) };
        assert_eq!(contents, vec![0x55; bytes.len()]);
        drop(successor);
        // SAFETY: as above.
        unsafe { world.engine.reclaim(world.engine.epoch().unwrap()) }.unwrap();
    }
}

#[test]
fn sites_link_when_the_vm_has_filled_their_arena() {
    let world = World::new();
    let site = world.site_for(SiteState::Hashed);
    let port = Port::open(&site, Way::Attached);
    let first = port.function.unwrap().as_ptr() as usize;
    let mut filler = Vec::new();
    for len in [1 << 20, 1 << 15, 1 << 10, 1] {
        let in_first =
            |code: &picache::Code| (code.start().as_ptr() as usize).wrapping_sub(first) < 32 << 20;
        filler.extend(
            std::iter::repeat_with(|| world.engine.allocate(len).unwrap()).take_while(in_first),
        );
    }
    world.warm(&port, SiteState::Hashed);
    assert!(stub_address(&site.dump()).wrapping_sub(first) < 32 << 20, "no other arena is needed");
}

#[test]
fn reclaimed_code_returns_to_the_budget() {
    let engine = Engine::builder().budget(70 << 20).build().unwrap();
    for megabytes in [30, 33, 34, 35, 64] {
        drop(engine.allocate(megabytes << 20).unwrap());
        // SAFETY: no call is under way.
        unsafe { engine.reclaim(engine.epoch().unwrap()) }.unwrap();
        assert!(engine.stats().committed_bytes < 1 << 20);
    }
    let callee = asm::install(&engine, &asm::returning(6)).unwrap();
    // SAFETY: that is the code's signature.
    assert_eq!(unsafe { callee.start().cast::<extern "C" fn() -> u64>() }(), 6);
}

#[test]
fn a_block_knows_its_addresses() {
    let code = Engine::new().unwrap().allocate(40).unwrap();
    let start = code.start().addr();
    assert_eq!((start % 32, start), (0, code.start().as_ptr() as usize));
    assert_eq!(
        [start - 1, start, start + 39, start + 40].map(|pc| code.contains(pc)),
        [false, true, true, false]
    );
}
