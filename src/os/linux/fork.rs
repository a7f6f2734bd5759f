//! Gives a forked child its own code memory and unlocked engines.
//!
//! Code memory is a shared mapping, so it is copied *before* the fork, with every engine locked.
//! A copy made in the child would pick up the patches that the parent had made meanwhile.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::PerfMap;
use super::backing::Backing;
use crate::Error;
use crate::runtime::engine::Shared;
use crate::runtime::state::State;
use crate::sync::{Mutex, MutexGuard, lock};

type Registry = Vec<Weak<Shared>>;

static REGISTRY: Mutex<Registry> = Mutex::new(Vec::new());

/// What the forking thread holds across the fork. Fields drop in order: locks before engines.
struct Held {
    locked: Vec<Locked>,
    _registry: MutexGuard<'static, Registry>,
    _engines: Vec<Arc<Shared>>,
}

struct Locked {
    state: MutexGuard<'static, State>,
    snapshots: Vec<Result<Backing, Error>>,
    perf_map_len: u64,
}

thread_local! {
    /// With no destructor, it can be reached even while its thread is exiting.
    static HELD: RefCell<Option<ManuallyDrop<Held>>> = const { RefCell::new(None) };
}

/// Builds an engine while no fork is under way, and covers it by later ones.
pub fn fork_safe(build: impl FnOnce() -> Arc<Shared>) -> Result<Arc<Shared>, Error> {
    // No lock guards this, since a child could inherit it held. Racing threads may both install the
    // handlers, which bear being called twice.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Ordering::Acquire) {
        // SAFETY: the handlers take no arguments and do not unwind.
        match unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) } {
            0 => INSTALLED.store(true, Ordering::Release),
            errno => return Err(Error::Os { call: "pthread_atfork", errno }),
        }
    }
    let mut registry = lock(&REGISTRY);
    let engine = build();
    registry.retain(|engine| engine.strong_count() > 0);
    registry.push(Arc::downgrade(&engine));
    Ok(engine)
}

extern "C" fn prepare() {
    if HELD.with_borrow(Option::is_some) {
        return;
    }
    let registry = lock(&REGISTRY);
    let engines: Vec<_> = registry.iter().filter_map(Weak::upgrade).collect();
    let lock_and_copy = |engine: &Arc<Shared>| {
        // SAFETY: `Held` keeps the engine alive until after it has dropped this guard.
        let mut state = unsafe { &*Arc::as_ptr(engine) }.lock();
        let perf_map_len = state.space.perf_map.as_ref().map_or(0, PerfMap::len);
        let snapshots = state.space.mappings().map(|(mapping, used)| mapping.snapshot(used));
        Locked { snapshots: snapshots.collect(), state, perf_map_len }
    };
    let locked = engines.iter().map(lock_and_copy).collect();
    HELD.set(Some(ManuallyDrop::new(Held { locked, _registry: registry, _engines: engines })));
}

fn take_held() -> Option<Held> {
    HELD.take().map(ManuallyDrop::into_inner)
}

extern "C" fn in_parent() {
    let Some(mut held) = take_held() else { return };
    for Locked { state, .. } in &mut held.locked {
        state.space.mappings().for_each(|(mapping, _)| mapping.resume());
    }
}

extern "C" fn in_child() {
    let Some(mut held) = take_held() else { return };
    for Locked { state, snapshots, perf_map_len } in &mut held.locked {
        let parents = state.space.perf_map.take();
        state.space.perf_map = parents.and_then(|map| map.inherit(*perf_map_len));
        let mut failure = None;
        for ((mapping, used), snapshot) in state.space.mappings().zip(snapshots.drain(..)) {
            failure = mapping.adopt(snapshot, used).err().or(failure);
        }
        if let Some(error) = failure {
            state.space.disable(error);
        }
    }
}
