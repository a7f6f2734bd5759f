//! What all of an engine's handles share: its lock, and its barrier.

use std::sync::Arc;

use crate::memory::Atlas;
use crate::runtime::state::State;
use crate::sync::{self, AtomicU64, Mutex, MutexGuard, Ordering};
use crate::{Error, Event, os};

pub type Hook = Box<dyn Fn(&Event) + Send + Sync>;

pub struct Shared {
    state: Mutex<State>,
    /// `None` if there is no machine code to keep coherent.
    host: Option<os::Host>,
    /// A finished barrier covers the edits up to this one.
    settled: AtomicU64,
    hook: Option<Hook>,
    pub atlas: Arc<Atlas>,
    pub single_threaded: bool,
}

impl Shared {
    pub fn new(
        state: State,
        hook: Option<Hook>,
        atlas: Arc<Atlas>,
        single_threaded: bool,
    ) -> Shared {
        let (host, settled) = (state.space.usable().ok(), AtomicU64::new(0));
        Shared { state: Mutex::new(state), host, settled, hook, atlas, single_threaded }
    }

    /// For work in which no site changes shape.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        sync::lock(&self.state)
    }

    /// Runs `edit` under the lock, then tells the hook what it did.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let outcome = edit(&mut state);
        if let (Some(hook), Some(events)) = (&self.hook, &mut state.events) {
            let events = std::mem::take(events);
            drop(state);
            events.iter().for_each(hook);
        }
        outcome
    }

    /// Returns once every thread sees the edits up to `edit`, whichever thread made them.
    pub fn settle(&self, edit: u64) -> Result<(), Error> {
        // Lookups read data, for which this is enough.
        sync::fence(Ordering::SeqCst);
        if let Some(host) = &self.host
            && self.settled.load(Ordering::Acquire) < edit
        {
            host.barrier()?;
            self.settled.fetch_max(edit, Ordering::Release);
        }
        Ok(())
    }
}
