//! A default engine leaves alone what the whole process shares.

use std::collections::BTreeSet;

use picache::Engine;
use picache_testkit::grid::{Grid, reclaim};
use picache_testkit::port::Way;
use picache_testkit::world::World;

use crate::process::{Child, isolated};

#[derive(Debug, PartialEq)]
struct ProcessState {
    /// For each signal: its handler, its flags, and whether this thread blocks it.
    signals: Vec<(usize, i32, bool)>,
    descriptors: BTreeSet<i32>,
    threads: usize,
}

impl ProcessState {
    fn now() -> ProcessState {
        // SAFETY: the calls only read, into valid places.
        let signal = |number| unsafe {
            let (mut action, mut blocked) = std::mem::zeroed();
            assert_eq!(libc::sigaction(number, std::ptr::null(), &mut action), 0);
            assert_eq!(libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut blocked), 0);
            (action.sa_sigaction, action.sa_flags, libc::sigismember(&blocked, number) == 1)
        };
        // SAFETY: the call only reads a descriptor's flags.
        let is_open = |&descriptor: &i32| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } >= 0;
        ProcessState {
            signals: (1..32).map(signal).collect(),
            descriptors: (0..256).filter(is_open).collect(),
            threads: std::fs::read_dir("/proc/self/task").unwrap().count(),
        }
    }
}

#[test]
fn signals_descriptors_and_threads_stay_as_they_were() {
    isolated(|| {
        let before = ProcessState::now();
        let world = World::on(Engine::new().unwrap());
        Grid::with(&world, &Way::ALL, |grid| {
            grid.relink(100);
            reclaim(&world.engine);
            Child::start(|| assert_eq!(ProcessState::now().descriptors, before.descriptors))
                .succeeds();
            assert_eq!(ProcessState::now(), before);
        });
    });
}
