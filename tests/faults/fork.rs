//! A forked child has its own code memory, and no lock that another thread held.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};

use picache::{Action, Engine, Error, Key, Miss, Scope, SiteState};
use picache_testkit::asm::{Form, LONGEST_SLOT, SlotFunction};
use picache_testkit::block::Memory;
use picache_testkit::gates::Inlined;
use picache_testkit::grid::{Grid, OWN_WAYS, before_each_miss, exercise, reclaim, redefine};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{SELECTOR, World};

use crate::interpose::{self, Shortage};
use crate::process::{Child, emulator, exit_after, isolated};

fn worlds() -> [World; 2] {
    let builders = [Engine::builder(), Engine::builder().avoid_memfd()];
    builders.map(|builder| World::on(builder.build().unwrap()))
}

#[test]
fn parent_and_child_relink_differently() {
    isolated(|| {
        for world in worlds() {
            Grid::with(&world, &OWN_WAYS, |grid| {
                assert_eq!(grid.refusals, []);
                let (mut from_parent, mut to_child) = std::io::pipe().unwrap();
                let child = Child::start(|| {
                    from_parent.read_exact(&mut [0]).unwrap();
                    grid.check(0);
                    grid.relink(200);
                    Child::start(|| grid.relink(300)).succeeds();
                    grid.check(200);
                });
                grid.relink(100);
                reclaim(&world.engine);
                to_child.write_all(&[0]).unwrap();
                child.succeeds();
                let misses = world.resolutions();
                grid.check(100);
                assert_eq!(world.resolutions(), misses);
            });
        }
    });
}

#[test]
fn parent_and_child_rewrite_slots_that_hold_tables_differently() {
    isolated(|| {
        for world in worlds() {
            let states = [SiteState::Polymorphic, SiteState::Hashed];
            let slots = states.map(|state| {
                let site = world.site_for(state);
                let classes = world.warm(&Port::open(&site, Way::Lookup), state);
                let function = SlotFunction::new(Form::Calling, LONGEST_SLOT);
                (Inlined::of(&site, &function, Memory::Ours).unwrap(), classes)
            });
            // Calls with each class, and returns the fewest calls that one of the slots served.
            let fewest_served = |base: u64| {
                let served = slots.iter().map(|(code, classes)| {
                    let is_served = |&class: &usize| {
                        // SAFETY: the object and the world's actions suit its family.
                        let (result, is_served) =
                            unsafe { code.call_and_tell(world.receiver(class)) };
                        assert_eq!(result, base + class as u64);
                        is_served
                    };
                    (0..*classes).filter(is_served).count()
                });
                served.min().unwrap()
            };
            // Only a probe serves several classes.
            let assert_probes = |base| assert!(fewest_served(base) > 1);
            let rewrite = |base| {
                redefine(&world, base).unwrap();
                for _ in 0..2 {
                    fewest_served(base);
                    reclaim(&world.engine);
                }
                assert_probes(base);
            };

            assert_probes(0);
            let (mut from_parent, mut to_child) = std::io::pipe().unwrap();
            let child = Child::start(|| {
                // By now the parent has freed the tables that these slots probe.
                from_parent.read_exact(&mut [0]).unwrap();
                assert_probes(0);
                rewrite(200);
                Child::start(|| rewrite(300)).succeeds();
                assert_probes(200);
            });
            rewrite(100);
            to_child.write_all(&[0]).unwrap();
            child.succeeds();
            assert_probes(100);
        }
    });
}

/// The resolver takes no lock, so only the engine's could be held at a fork.
#[test]
fn many_forks_while_another_thread_patches() {
    isolated(|| {
        for world in worlds() {
            let version = Arc::new(AtomicU64::new(0));
            let current = Arc::clone(&version);
            let resolver = move |miss: &mut Miss<'_>| {
                Action::constant(current.load(Ordering::SeqCst) << 8 | miss.key())
            };
            let family =
                world.engine.family(Key::arg(0), resolver).relink_limit(0).build().unwrap();
            let sites = [1, 3, 12].map(|keys| (family.site(SELECTOR), keys));
            let ports: Vec<_> = (sites.iter())
                .flat_map(|(site, keys)| OWN_WAYS.map(|way| (Port::open(site, way), *keys)))
                .collect();
            let check = |versions: std::ops::RangeInclusive<u64>| {
                for (port, key) in
                    ports.iter().flat_map(|(port, n)| (0..*n).map(move |k| (port, k)))
                {
                    // SAFETY: the key is the argument, and every action is a constant.
                    let result = unsafe { port.call(key, 0) };
                    assert!(
                        result & 0xff == key && versions.contains(&(result >> 8)),
                        "{result:#x}"
                    );
                }
            };
            let advance = |by| {
                let now = version.fetch_add(by, Ordering::SeqCst) + by;
                family.invalidate(Scope::all()).unwrap();
                check(now..=now);
                reclaim(&world.engine);
            };
            let done = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !done.load(Ordering::Relaxed) {
                        advance(1);
                    }
                });
                let statuses: Vec<_> = (0..if emulator().is_some() { 10 } else { 100 })
                    .map(|_| {
                        Child::start(|| {
                            // The fork may have come between a redefinition and its invalidation.
                            let inherited = version.load(Ordering::SeqCst);
                            check(inherited.saturating_sub(1)..=inherited);
                            advance(1 << 32);
                        })
                        .wait()
                    })
                    .collect();
                done.store(true, Ordering::Relaxed);
                assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
            });
        }
    });
}

#[test]
fn from_inside_a_resolver() {
    static PID: AtomicI32 = AtomicI32::new(0);
    isolated(|| {
        before_each_miss(&OWN_WAYS, |world, site, approach, class| {
            let port = approach.open(&site);
            world.intercept(|_, action| {
                PID.store(Child::fork().map_or(0, |child| child.0), Ordering::Relaxed);
                action
            });
            let result = world.call(&port, class);
            world.intercept(|_, action| action);
            match PID.load(Ordering::Relaxed) {
                0 => exit_after(|| {
                    assert_eq!(result, class as u64);
                    redefine(world, 100).unwrap();
                    assert_eq!(world.call(&port, class), 100 + class as u64);
                }),
                pid => Child(pid).succeeds(),
            }
            assert_eq!([result, world.call(&port, class)], [class as u64; 2]);
        });
    });
}

#[test]
fn a_raw_clone_crashes_rather_than_share_code() {
    isolated(|| {
        let mut made = None;
        let requests = interpose::record(|| made = Some(worlds()));
        let advice =
            |it: &&interpose::Request| it.call == "madvise" && it.mode == libc::MADV_DONTFORK;
        assert_eq!(requests.iter().filter(advice).count(), 4, "both views of both engines");
        // QEMU accepts that advice and ignores it.
        for world in made.iter().flatten().filter(|_| emulator().is_none()) {
            Grid::with(world, &OWN_WAYS, |grid| {
                // SAFETY: with only a signal and no stack, this is a fork that runs no handlers.
                match unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) } {
                    0 => exit_after(|| grid.relink(100)),
                    pid => Child(pid as libc::pid_t).dies_of(libc::SIGSEGV),
                }
                grid.check(0);
            });
        }
    });
}

#[test]
fn a_child_whose_copy_fails_keeps_lookup_and_spares_its_parent() {
    const UNTOUCHED: i32 = 10;
    const RECOVERED: i32 = 11;
    const DISABLED: i32 = 12;
    isolated(|| {
        for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
            let world = World::on(builder.build().unwrap());
            let mut outcomes = Vec::new();
            Grid::with(&world, &OWN_WAYS, |grid| {
                Shortage::each(|shortage| {
                    let struck = shortage.begin();
                    let child = Child::start(|| {
                        interpose::allow_all();
                        let outcome = match world.engine.patching() {
                            Ok(()) if !struck.get() => UNTOUCHED,
                            Ok(()) => RECOVERED,
                            Err(Error::Os { errno: libc::ENOMEM, .. }) => DISABLED,
                            Err(other) => panic!("{other}"),
                        };
                        if outcome == DISABLED {
                            only_lookups_work(grid);
                        } else {
                            grid.relink(100);
                        }
                        std::process::exit(outcome);
                    });
                    interpose::allow_all();
                    let status = child.wait();
                    assert!(
                        matches!(status.code(), Some(UNTOUCHED..=DISABLED)),
                        "{shortage:?}: {status}"
                    );
                    outcomes.extend(status.code());
                    grid.check(0);
                    status.code() != Some(UNTOUCHED)
                });
            });
            assert!(outcomes.contains(&DISABLED));
        }
    });
}

fn only_lookups_work(grid: &Grid<'_>) {
    let world = grid.world;
    redefine(world, 100).unwrap();
    for (port, _) in grid.ports.iter().filter(|(port, _)| port.function.is_none()) {
        assert_eq!(world.call(port, 0), 100);
        assert_eq!(port.site.entry().err(), world.engine.patching().err());
    }
    reclaim(&world.engine);
}

/// If the addresses were free, another engine would take them, and old pointers would run its code.
#[test]
fn code_that_a_child_lost_stays_inaccessible() {
    isolated(|| {
        let world = World::new();
        let site = world.family.site(SELECTOR);
        let port = Port::open(&site, Way::Entry);
        interpose::set_policy(|it| (it.mode & libc::PROT_WRITE != 0).then_some(libc::ENOMEM));
        let child = Child::start(|| {
            interpose::allow_all();
            assert!(world.engine.patching().is_err());
            let other = Engine::new().unwrap();
            exercise(other.clone());
            assert!(!other.is_stub(port.function.unwrap().as_ptr() as usize));
            world.call(&port, 0);
        });
        child.dies_of(libc::SIGSEGV);
    });
}
