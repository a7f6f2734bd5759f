//! A fork that began before the process's first engine was made.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use picache::Engine;
use picache_testkit::grid::exercise;

use crate::process::{Child, isolated};

static IS_FORKING: AtomicBool = AtomicBool::new(false);
static FIRST: OnceLock<Engine> = OnceLock::new();

/// Older C libraries make the engine wait for the fork instead, so this gives up in the end.
extern "C" fn wait_for_the_engine() {
    IS_FORKING.store(true, Ordering::Release);
    let start = Instant::now();
    while FIRST.get().is_none() && start.elapsed() < Duration::from_secs(5) {
        std::thread::yield_now();
    }
}

#[test]
fn the_child_has_that_engines_code_and_can_make_another() {
    isolated(|| {
        // SAFETY: the handler takes nothing and does not unwind.
        assert_eq!(unsafe { libc::pthread_atfork(Some(wait_for_the_engine), None, None) }, 0);
        let maker = std::thread::spawn(|| {
            while !IS_FORKING.load(Ordering::Acquire) {
                std::thread::yield_now();
            }
            FIRST.set(Engine::new().unwrap()).unwrap();
        });
        let check = || {
            for engine in FIRST.get().cloned().into_iter().chain([Engine::new().unwrap()]) {
                assert_eq!(engine.patching(), Ok(()));
                exercise(engine);
            }
        };
        Child::start(check).succeeds();
        maker.join().unwrap();
        check();
    });
}
