//! Too little memory, and pages of other sizes.

use picache::{Engine, Error, Scope, SiteState};
use picache_testkit::asm::Forwarder;
use picache_testkit::foreign::ForeignCode;
use picache_testkit::grid::{Grid, OWN_WAYS, exercise, reclaim};
use picache_testkit::port::{Method, Port, Way};
use picache_testkit::world::{CLASSES, SELECTOR, STAGES, World};

use crate::interpose::{self, Shortage};
use crate::process::{Child, isolated};

fn one_page() -> World {
    World::on(Engine::builder().budget(region::page::size()).build().unwrap())
}

fn fill_one_page_and_recover() {
    for way in Way::MACHINE {
        let world = one_page();
        Grid::with(&world, &[way], |grid| {
            // The VM's own memory may be out of the one page's reach.
            let is_full = |error: &Error| matches!(error, Error::BudgetExhausted { .. });
            assert!(grid.refusals.iter().all(|error| way == Way::Foreign && is_full(error)));
            let ballast: Vec<_> = std::iter::from_fn(|| world.engine.allocate(1).ok()).collect();
            assert!(is_full(&world.engine.allocate(1).unwrap_err()));
            for round in 1..=3 {
                grid.relink(100 * round);
            }
            let starved = world.engine.stats();
            assert_eq!(starved.committed_bytes, region::page::size() as u64);

            drop(ballast);
            reclaim(&world.engine);
            grid.check(300);
            grid.heat();
            let linked = world.engine.stats().stub_users;
            assert_eq!(linked, grid.ports.len() as u64, "{way:?}: every call has a stub again");
            assert!(starved.stub_users < linked || grid.ports.is_empty());
        });
    }
}

#[test]
fn a_budget_of_one_page() {
    fill_one_page_and_recover();
}

#[test]
fn a_word_that_cannot_leave_its_outgrown_table_runs_nothing_stale() {
    let world = one_page();
    let site = world.site_for(SiteState::Hashed);
    let port = Port::open(&site, Way::Attached);
    world.warm(&port, SiteState::Hashed);
    reclaim(&world.engine);
    let _ballast: Vec<_> = std::iter::from_fn(|| world.engine.allocate_packed(1).ok()).collect();
    let table = || site.dump().lines().find(|it| it.contains("buckets of")).unwrap().to_owned();
    let outgrown = table();
    (0..CLASSES).for_each(|class| assert_eq!(world.call(&port, class), class as u64));
    world.heap.define(0, 900);
    world.family.invalidate(Scope::key(world.key(0))).unwrap();
    assert_eq!(table(), outgrown);
    assert_eq!([0, 1].map(|class| world.call(&port, class)), [900, 1]);
}

#[test]
fn stubs_leave_a_large_hole_whole_while_there_are_small_ones() {
    let world = World::on(Engine::builder().budget(2 << 20).build().unwrap());
    let sizes = [1 << 20, 1, 8192, 1];
    let mut blocks = sizes.map(|len| Some(world.engine.allocate(len).unwrap()));
    (blocks[0], blocks[2]) = (None, None);
    reclaim(&world.engine);
    let site = world.family.site(SELECTOR);
    let port = Port::open(&site, Way::Attached);
    world.warm(&port, SiteState::Polymorphic);
    world.engine.allocate(1 << 20).unwrap();
}

#[test]
fn the_budget_runs_out_at_each_step_in_turn() {
    let (mut least, mut most) = (usize::MAX, 0);
    for room in (0..4096).step_by(160) {
        let world = one_page();
        let ballast = world.engine.allocate(region::page::size() - 64 - room).unwrap();
        Grid::with(&world, &[Way::Entry, Way::Attached, Way::Tail], |grid| {
            assert!(grid.refusals.iter().all(|it| matches!(it, Error::BudgetExhausted { .. })));
            (least, most) = (least.min(grid.ports.len()), most.max(grid.ports.len()));
            grid.check(0);
            grid.relink(100);
        });
        drop(ballast);
        reclaim(&world.engine);
        let site = world.family.site(SELECTOR);
        assert_eq!(world.call(&Port::open(&site, Way::Entry), 1), 101);
    }
    assert_eq!((least, most), (0, 3 * STAGES.len()));
}

/// Makes an engine, and attaches a call so far away that it needs a second arena.
fn two_arenas_under(shortage: Shortage, anonymous: bool) -> bool {
    let Forwarder { bytes, branch } = Forwarder::aligned();
    let far = (1..).find_map(|step| ForeignCode::at(step << 36, bytes.len())).unwrap();
    let struck = shortage.begin();
    let builder = if anonymous { Engine::builder().avoid_memfd() } else { Engine::builder() };
    let world = World::on(builder.build().unwrap());
    let is_named = |error: &Error| matches!(error, Error::Os { errno: libc::ENOMEM, .. });
    if let Err(error) = world.engine.patching() {
        assert!(is_named(&error), "{shortage:?}: {error}");
        exercise(world.engine.clone());
        interpose::allow_all();
        return true;
    }
    far.write(&world.engine, 0, &bytes);
    let site = world.family.site(SELECTOR);
    // SAFETY: the attachment is dropped before the memory, which has yet to run.
    let attach = || unsafe { site.attach_foreign(far.address(branch), &far.writer()) };
    let first_try = attach();
    exercise(world.engine.clone());
    interpose::allow_all();
    let _attachment = first_try.unwrap_or_else(|error| {
        assert!(is_named(&error), "{shortage:?}: {error}");
        attach().expect("the shortage is over")
    });
    // SAFETY: the code is mapped, and forwards to methods of the world.
    let result = unsafe {
        world.engine.publish(far.address(0), bytes.len()).unwrap();
        picache::CodePtr::from(far.address(0)).cast::<Method>()(world.receiver(5), 0)
    };
    assert_eq!(result, 5);
    struck.get()
}

#[test]
fn each_request_for_memory_fails_in_turn() {
    isolated(|| {
        let shared = || crate::process::mappings().iter().filter(|it| it.is_shared()).count();
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = (shared(), descriptors());
        for anonymous in [false, true] {
            assert!(Shortage::each(|shortage| two_arenas_under(shortage, anonymous)) >= 12);
        }
        assert_eq!((shared(), descriptors()), before, "a failure leaked");
    });
}

#[test]
fn running_out_of_heap_aborts() {
    isolated(|| {
        let world = World::new();
        let child = Child::start(|| {
            // SAFETY: a forked child has one thread.
            unsafe { crate::heap::stock(1 << 20) };
            for selector in 0..1 << 20 {
                std::mem::forget(world.family.site(selector));
            }
        });
        child.dies_of(libc::SIGABRT);
    });
}

#[test]
fn pages_of_4_16_and_64_kib() {
    isolated(|| {
        // SAFETY: it only reads a value.
        let real = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        for page in [4 << 10, 16 << 10, 64 << 10].into_iter().filter(|&page| page >= real) {
            Child::start(|| {
                interpose::pretend_page_size(page);
                let too_small = Engine::builder().budget(page - 1).build();
                assert!(matches!(too_small, Err(Error::OutOfRange { .. })));
                fill_one_page_and_recover();
                for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
                    let world = World::on(builder.build().unwrap());
                    Grid::with(&world, &Way::ALL, |grid| {
                        assert_eq!(grid.refusals, []);
                        grid.relink(100);
                    });
                    assert!(world.engine.stats().committed_bytes.is_multiple_of(page as u64));
                    Grid::with(&world, &OWN_WAYS, |grid| {
                        Child::start(|| grid.relink(200)).succeeds()
                    });
                }
            })
            .succeeds();
        }
    });
}
