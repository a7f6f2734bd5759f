//! A host that refuses what the engine asks for, or kills the process for asking.

use picache::{Engine, EngineBuilder, Error, Scope, SiteState};
use picache_testkit::grid::{Grid, OWN_WAYS, exercise, redefine};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{STAGES, Stage, World};

use crate::interpose;
use crate::process::{Child, isolated, limit};
use crate::sandbox::{self, Facility};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, calls: &[&str]) {
    let error = outcome.unwrap_err();
    let Error::Os { call, errno: libc::EPERM, .. } = error else { panic!("{error}") };
    assert!(calls.contains(&call) && error.to_string().contains(call), "{error}");
}

/// Also in a child, since the fork handlers map memory too.
fn works_fully(builder: EngineBuilder) {
    let engine = builder.build().unwrap();
    let check = || {
        assert_eq!(engine.patching(), Ok(()));
        exercise(engine.clone());
    };
    check();
    Child::start(check).succeeds();
}

#[test]
fn without_memfd_code_memory_is_anonymous() {
    isolated(|| {
        sandbox::refuse(Facility::Memfd);
        works_fully(Engine::builder());
    });
}

#[test]
fn without_mremap_either_it_is_a_segment_that_is_not_left_behind() {
    isolated(|| {
        let refused = ["memfd_create", "mremap"];
        interpose::set_policy(move |it| refused.contains(&it.call).then_some(libc::EPERM));
        let segments = || {
            let (table, pid) = (std::fs::read_to_string("/proc/sysvipc/shm"), std::process::id());
            let is_ours = |row: &&str| row.split_whitespace().nth(4) == Some(&pid.to_string());
            table.unwrap().lines().filter(is_ours).count()
        };
        let engine = Engine::new().unwrap();
        assert_eq!(segments(), 1);
        drop(engine);
        works_fully(Engine::builder());
        assert_eq!(segments(), 0);
    });
}

#[test]
fn without_executable_memory_or_membarrier_lookup_works() {
    isolated(|| {
        let cases = [
            (Facility::ExecutableMemory, &["mmap", "mprotect"][..]),
            (Facility::Membarrier, &["membarrier"]),
        ];
        for (facility, calls) in cases {
            Child::start(|| {
                sandbox::refuse(facility);
                let engine = Engine::new().unwrap();
                assert_refused(engine.patching(), calls);
                exercise(engine.clone());
                Child::start(|| exercise(engine)).succeeds();
            })
            .succeeds();
        }
    });
}

#[test]
fn a_low_file_size_limit_does_not_kill() {
    isolated(|| {
        let earlier = World::new();
        Grid::with(&earlier, &OWN_WAYS, |grid| {
            for bytes in [1 << 20, 4096, 0] {
                limit(libc::RLIMIT_FSIZE, bytes);
                works_fully(Engine::builder());
                Child::start(|| grid.relink(100)).succeeds();
            }
        });
    });
}

#[test]
fn an_option_avoids_each_call_that_may_kill() {
    isolated(|| {
        let survives = |fatal: &'static [Facility], run: &dyn Fn()| {
            let under_filter = |run: &dyn Fn()| {
                Child::start(|| {
                    sandbox::kill_on(fatal);
                    run();
                })
            };
            under_filter(run).succeeds();
            under_filter(&|| drop(Engine::new())).dies_of(libc::SIGSYS);
        };
        survives(&[Facility::Memfd], &|| works_fully(Engine::builder().avoid_memfd()));
        survives(&[Facility::Membarrier], &|| {
            // SAFETY: the process has one thread.
            works_fully(unsafe { Engine::builder().single_threaded() });
        });
        let lookup_only = || {
            let engine = Engine::for_lookups().unwrap();
            assert_eq!(engine.patching(), Err(Error::LookupOnly));
            exercise(engine.clone());
            Child::start(|| exercise(engine)).succeeds();
        };
        survives(&Facility::ALL, &lookup_only);
        survives(&[Facility::ExecutableMemory], &lookup_only);
    });
}

#[test]
fn a_barrier_refused_later_is_an_error_and_answers_are_still_removed() {
    isolated(|| {
        let world = World::new();
        Grid::with(&world, &Way::ALL, |grid| {
            let mut code = world.engine.allocate(16).unwrap();
            sandbox::refuse(Facility::Membarrier);
            assert_refused(redefine(&world, 100), &["membarrier"]);
            // The first is still not complete, though this one finds nothing to remove.
            assert_refused(redefine(&world, 100), &["membarrier"]);
            grid.check(100);
            assert_refused(world.engine.epoch(), &["membarrier"]);
            assert_refused(grid.ports[0].0.site.reset(), &["membarrier"]);
            code.write(0, &[0; 4]).unwrap();
            assert_refused(code.publish(), &["membarrier"]);
        });
    });
}

#[test]
fn a_dropped_batch_does_not_hide_a_refused_barrier() {
    isolated(|| {
        let world = World::new();
        let site = world.site_for(SiteState::Monomorphic);
        let port = Port::open(&site, Way::Attached);
        world.warm(&port, SiteState::Monomorphic);
        sandbox::refuse(Facility::Membarrier);
        let message_of = |before_drop: fn()| {
            let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let mut batch = world.engine.batch();
                batch.invalidate(site.family(), Scope::all()).unwrap();
                before_drop();
            }));
            *panic.expect_err("the refusal was lost").downcast::<String>().unwrap()
        };
        assert!(message_of(|| ()).contains("membarrier"));
        // A second panic would abort.
        assert_eq!(message_of(|| std::panic::panic_any("the VM's".to_owned())), "the VM's");

        // The engine works as before, and still knows that it owes a barrier.
        assert_refused(world.engine.epoch(), &["membarrier"]);
        world.warm(&port, SiteState::Monomorphic);
    });
}

#[test]
fn sites_that_are_only_looked_up_need_no_barrier() {
    isolated(|| {
        let world = World::new();
        let site = world.site_for(SiteState::Polymorphic);
        drop(world.engine.epoch().unwrap());
        sandbox::refuse(Facility::Membarrier);
        for round in 1..=3 {
            world.warm(&Port::open(&site, Way::Lookup), SiteState::Polymorphic);
            redefine(&world, 100 * round).unwrap();
        }
    });
}

#[test]
fn an_ordinary_miss_makes_no_system_call() {
    type Ports<'a> = [(Port<'a>, Stage)];
    isolated(|| {
        let world = World::new();
        let cells = Way::ALL.iter().flat_map(|&way| STAGES.map(|stage| (way, stage)));
        let sites: Vec<_> =
            cells.map(|(way, stage)| (world.site_for(stage.state), way, stage)).collect();
        let under_filter = |body: &dyn Fn(&Ports<'_>)| {
            Child::start(|| {
                let ports: Vec<_> = sites
                    .iter()
                    .map(|(site, way, stage)| (Port::open(site, *way), *stage))
                    .collect();
                // SAFETY: a child has one thread.
                unsafe { crate::heap::stock(16 << 20) };
                sandbox::kill_on_any_call();
                body(&ports);
                // Dropping them would unmap the VM's own memory.
                std::mem::forget(ports);
            })
        };
        let link_all = |ports: &Ports<'_>| {
            ports.iter().for_each(|(port, stage)| _ = world.warm_to(port, *stage));
            assert!(world.engine.stats().stubs > 10);
        };
        under_filter(&link_all).succeeds();
        under_filter(&|ports| {
            link_all(ports);
            redefine(&world, 100).unwrap();
        })
        .dies_of(libc::SIGSYS);
    });
}
