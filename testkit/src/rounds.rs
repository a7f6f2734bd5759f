//! Reclaims, which free garbage and are the clock by which caches recover.

use picache::Engine;

/// The reclaims from when a site grows until its first trial has begun. It is also those from the
/// last new receiver of a trial until the verdict. Both wait four rounds, and then for an epoch.
pub const TRIAL_RECLAIMS: usize = 5;

/// Frees all garbage at once. It is for tests in which no other thread calls, and nothing runs what
/// has been dropped.
pub fn reclaim(engine: &Engine) {
    // SAFETY: the only thread that calls is here, outside every stub and lookup.
    unsafe { engine.reclaim(engine.epoch().unwrap()).unwrap() }
}

pub fn reclaim_times(engine: &Engine, times: usize) {
    for _ in 0..times {
        reclaim(engine);
    }
}
