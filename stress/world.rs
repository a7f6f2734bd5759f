//! Stopping every thread that uses the engine, as a moving collector does.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, RwLock, RwLockReadGuard};

pub struct World {
    /// Held for reading by threads that do not call. They stop first, since one may be waiting for
    /// a handshake with those that do.
    steps: RwLock<()>,
    is_stopping: AtomicBool,
    callers: Mutex<Callers>,
    changed: Condvar,
    pub parked_in_resolvers: AtomicU64,
}

struct Callers {
    running: usize,
    /// How often the world has been started again.
    restarts: u64,
    parked: usize,
}

impl World {
    /// A stop waits for each of `callers` until it has [entered](Self::enter) and left.
    pub fn new(callers: usize) -> World {
        let callers = Mutex::new(Callers { running: callers, restarts: 0, parked: 0 });
        World {
            steps: RwLock::new(()),
            is_stopping: AtomicBool::new(false),
            callers,
            changed: Condvar::new(),
            parked_in_resolvers: AtomicU64::new(0),
        }
    }

    /// For a thread that does not call: the world does not stop while it holds this.
    pub fn step(&self) -> RwLockReadGuard<'_, ()> {
        self.steps.read().unwrap()
    }

    /// A calling thread's safepoint. Returns whether it was stopped, and so whether words have moved.
    pub fn poll(&self) -> bool {
        if !self.is_stopping.load(Ordering::Relaxed) {
            return false;
        }
        let mut callers = self.callers.lock().unwrap();
        callers.parked += 1;
        self.changed.notify_all();
        let restarts = callers.restarts;
        drop(self.changed.wait_while(callers, |callers| callers.restarts == restarts).unwrap());
        true
    }

    pub fn poll_in_resolver(&self) -> bool {
        let was_stopped = self.poll();
        if was_stopped {
            self.parked_in_resolvers.fetch_add(1, Ordering::Relaxed);
        }
        was_stopped
    }

    pub fn enter(&self) -> Inhabitant<'_> {
        Inhabitant(self)
    }

    /// Runs `collect` while every other thread is stopped.
    pub fn stopped<T>(&self, collect: impl FnOnce() -> T) -> T {
        let _steps = self.steps.write().unwrap();
        self.is_stopping.store(true, Ordering::Relaxed);
        let _restart = Restart(self);
        let callers = self.callers.lock().unwrap();
        drop(self.changed.wait_while(callers, |callers| callers.parked < callers.running).unwrap());
        collect()
    }
}

/// A calling thread, which is not waited for once this is dropped.
pub struct Inhabitant<'a>(&'a World);

impl Drop for Inhabitant<'_> {
    fn drop(&mut self) {
        self.0.callers.lock().unwrap().running -= 1;
        self.0.changed.notify_all();
    }
}

/// Lets the callers go on, after a panic too.
struct Restart<'a>(&'a World);

impl Drop for Restart<'_> {
    fn drop(&mut self) {
        let mut callers = self.0.callers.lock().unwrap();
        self.0.is_stopping.store(false, Ordering::Relaxed);
        callers.parked = 0;
        callers.restarts += 1;
        self.0.changed.notify_all();
    }
}
