//! The engine of a module that was given none, and handing that on to a later module.
//!
//! An engine takes longer to make than a small function takes to compile. It also has three mappings, of
//! which a process may have only some tens of thousands, and a module that is dropped leaves its code in
//! them for good. So a program that makes a module for each query must not get an engine for each.
//!
//! A reclaim frees the garbage of all who have used an engine, and the next module knows nothing of
//! their threads. So an engine is handed on only if the VM has never had it, and so has no families
//! there, and if the code that stays in it has never changed, and so has left no garbage.

use std::sync::Mutex;

use picache::{Engine, Error};

use crate::perf_map;

/// cranelift-jit has no budget, so this is more than a program is likely to compile.
const BUDGET: usize = 2 << 30;
/// An engine is not handed on once dropped modules have left this much in it.
const MOST_MODULES_LEFT: usize = 1024;
const MOST_BYTES_LEFT: usize = BUDGET / 16;
const MOST_SPARE: usize = 16;

/// The engines that no module has now. Nothing ever waits for this lock, so a child that was forked while
/// it was held merely makes its own.
static SPARE: Mutex<Vec<OwnEngine>> = Mutex::new(Vec::new());

pub struct OwnEngine {
    pub engine: Engine,
    /// How many dropped modules have left their code in it, and how many bytes that is.
    modules_left: usize,
    bytes_left: usize,
}

impl OwnEngine {
    /// A spare engine, or else a new one.
    pub fn take() -> Result<OwnEngine, Error> {
        if let Some(spare) = SPARE.try_lock().ok().and_then(|mut spare| spare.pop()) {
            return Ok(spare);
        }
        let engine = Engine::builder().budget(BUDGET).perf_map(perf_map::is_wanted()).build()?;
        Ok(OwnEngine { engine, modules_left: 0, bytes_left: 0 })
    }

    /// Hands on the engine of a module whose `bytes` of code stay in it, and have never changed.
    pub fn hand_on_with_code(mut self, bytes: usize) {
        self.modules_left += 1;
        self.bytes_left += bytes;
        if self.modules_left < MOST_MODULES_LEFT && self.bytes_left < MOST_BYTES_LEFT {
            self.make_spare();
        }
    }

    /// Hands on the engine of a module that has dropped all of its code.
    ///
    /// # Safety
    /// No thread is in that code, or will enter it.
    pub unsafe fn hand_on_emptied(self) {
        let Ok(epoch) = self.engine.epoch() else { return };
        // SAFETY: all of the garbage is that module's, and the caller vouches for its threads.
        unsafe { self.engine.reclaim(epoch) }.expect("the engine's own epoch");
        self.make_spare();
    }

    fn make_spare(self) {
        // A host that refused this engine its memory may allow the next.
        if self.engine.patching().is_ok()
            && let Ok(mut spare) = SPARE.try_lock()
            && spare.len() < MOST_SPARE
        {
            spare.push(self);
        }
    }
}
