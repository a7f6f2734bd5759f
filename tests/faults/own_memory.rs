//! The engine advises, protects and unmaps only memory that it mapped itself.
//!
//! Memory from `malloc` is the allocator's: with a tagged heap on aarch64, `MADV_DONTNEED` clears
//! its tags, and the next access through a tagged pointer faults.

use picache::{Engine, Error, SiteState};
use picache_testkit::grid::{exercise, reclaim};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::World;

use crate::process::{Child, isolated};
use crate::{heap, interpose};

const MIB: usize = 1 << 20;

/// Where the next allocation goes, since the stock is given out in order.
fn top_of_heap() -> usize {
    let byte = std::hint::black_box(Box::new(0_u8));
    (&raw const *byte).addr()
}

#[test]
fn no_system_call_names_memory_from_the_allocator() {
    let check = || {
        // SAFETY: a forked child has one thread.
        unsafe { heap::stock(64 * MIB) };
        let start = top_of_heap();
        let requests = interpose::record(|| {
            for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
                let engine = builder.build().unwrap();
                drop(engine.allocate(8 * MIB).unwrap());
                reclaim(&engine);
                Child::start(|| exercise(engine.clone())).succeeds();
                exercise(engine);
            }
        });
        let heap = start..top_of_heap();
        let gives_back = |it: &interpose::Request| it.mode == libc::MADV_DONTNEED;
        assert!(requests.iter().any(|it| it.call == "madvise" && gives_back(it)));
        let in_heap = requests.iter().find(|it| it.call != "mmap" && heap.contains(&it.address));
        assert!(in_heap.is_none(), "{in_heap:x?} is in {heap:x?}");
    };
    isolated(|| Child::start(check).succeeds());
}

/// The engine maps the bytes that describe its code as it goes: some for each MiB of an arena.
#[test]
fn a_refusal_to_map_those_bytes_is_named_and_passes() {
    isolated(|| {
        let world = World::new();
        let site = world.site_for(SiteState::Polymorphic);
        let port = Port::open(&site, Way::Attached);
        let is_named = |error| matches!(error, Error::Os { call: "mmap", errno: libc::ENOMEM, .. });

        interpose::set_policy(|it| (it.call == "mmap").then_some(libc::ENOMEM));
        let committed = world.engine.stats().committed_bytes;
        assert!(is_named(world.engine.allocate(2 * MIB).unwrap_err()));
        assert_eq!(world.engine.stats().committed_bytes, committed);

        // With the first MiB full, stubs and entries are refused too, and calls stay right.
        let mut ballast = Vec::new();
        for len in [4096, 1] {
            ballast.extend(std::iter::from_fn(|| world.engine.allocate_packed(len).ok()));
        }
        let other = world.site_for(SiteState::Polymorphic);
        assert!(is_named(other.entry().unwrap_err()));
        world.warm(&port, SiteState::Polymorphic);

        interpose::allow_all();
        world.warm(&Port::open(&other, Way::Entry), SiteState::Polymorphic);
        assert!(other.dump().contains("stub at"), "{}", other.dump());
        world.engine.allocate(2 * MIB).unwrap();
    });
}
