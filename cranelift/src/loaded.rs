//! All that a module has finalized, and freeing the definitions that have been replaced.
//!
//! A replaced definition is left as it is, with its calls attached, since threads may be running it. The
//! VM takes an epoch, waits until they have left, and reclaims the epoch:
//!
//! ```text
//! replaced ──▶ JITModule::epoch ──▶ the VM's grace period ──▶ JITModule::reclaim
//! ```

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use cranelift_module::{DataId, FuncId, ModuleResult};
use picache::Engine;
use rustc_hash::FxHashMap;

use crate::data::DataObject;
use crate::definition::Definition;
use crate::error::Error;
use crate::functions::Functions;
use crate::module::JITModule;
use crate::pointer::Pointer;

/// A module's code and data. It is apart from the rest, since it may have to outlive the module.
pub struct Loaded {
    /// Each definition that has not been freed, by its start.
    pub definitions: BTreeMap<usize, Definition>,
    pub functions: Functions,
    pub data: FxHashMap<DataId, DataObject>,
    replaced: Vec<Replaced>,
    /// How many epochs the module has taken.
    epochs: u64,
    /// A number that no other module has.
    identity: u64,
}

/// What calls of a function no longer go to, and what threads may still be in.
struct Replaced {
    what: Held,
    /// The number of the first epoch that covers it, unless a later one has kept it.
    epoch: Option<u64>,
}

enum Held {
    /// The definition with this start.
    Definition(usize),
    /// The pointer of this function, which has been freed. It counts as a user of the function.
    Pointer(FuncId),
}

/// A point in a module's history, from [`JITModule::epoch`].
#[derive(Debug)]
#[must_use = "nothing is freed until the epoch is reclaimed"]
pub struct Epoch {
    of_engine: picache::Epoch,
    module: u64,
    number: u64,
}

impl Loaded {
    pub fn new(engine: &Engine) -> Result<Loaded, Error> {
        static MODULES: AtomicU64 = AtomicU64::new(0);
        Ok(Loaded {
            definitions: BTreeMap::new(),
            functions: Functions::new(engine)?,
            data: FxHashMap::default(),
            replaced: Vec::new(),
            epochs: 0,
            identity: MODULES.fetch_add(1, Ordering::Relaxed),
        })
    }

    pub fn engine(&self) -> &Engine {
        self.functions.family().engine()
    }

    /// Whether there is nothing that the VM could have a pointer to.
    pub fn is_empty(&self) -> bool {
        self.functions.is_empty() && self.data.is_empty()
    }

    /// Whether no function has ever been redefined or freed.
    pub fn has_never_changed(&self) -> bool {
        self.epochs == 0 && self.replaced.is_empty()
    }

    /// The function's pointer, if a call of that would run.
    pub fn callable_pointer(&self, id: FuncId) -> Option<&Pointer> {
        self.functions.pointer(id).filter(|_| self.functions.is_callable(id))
    }

    /// As [`Functions::switch`], keeping the old definitions for a reclaim.
    ///
    /// A switch runs code of the VM's: the engine's event hook, and the destructors of lazy compilers.
    /// If that panics, this aborts, since the functions that were not yet switched would run their old
    /// definitions for good.
    pub fn switch(&mut self, changes: &[(FuncId, Option<usize>)]) -> Result<(), Error> {
        let keep =
            |start| self.replaced.push(Replaced { what: Held::Definition(start), epoch: None });
        let switch = || self.functions.switch(changes, keep);
        let Ok(outcome) = catch_unwind(AssertUnwindSafe(switch)) else {
            eprintln!("picache-cranelift: a panic came while functions were being replaced");
            std::process::abort()
        };
        Ok(outcome?)
    }

    /// Frees everything.
    ///
    /// # Safety
    /// No thread is in any of the code, and none will use a pointer to the code or the data.
    pub unsafe fn free(self) {
        drop(self.definitions);
        // SAFETY: the definitions are gone, and the caller vouches for the calls.
        unsafe { self.functions.retire() };
    }

    /// # Safety
    /// No thread is in what is held, or will enter it. None will call a function that has been freed.
    unsafe fn release(&mut self, held: Held) {
        let uses = match held {
            Held::Definition(start) => {
                let Definition { calls, code, uses, .. } =
                    self.definitions.remove(&start).expect("a definition that is freed once");
                drop(calls);
                // SAFETY: the caller vouches for the threads, and the module makes no inline slots.
                unsafe { code.free_now() };
                uses
            }
            Held::Pointer(id) => vec![id],
        };
        for id in uses {
            if let Some(pointer) = self.functions.release(id) {
                // SAFETY: the function has been freed, and no code that can run refers to it.
                unsafe { pointer.free_now() };
            }
        }
    }
}

impl JITModule {
    /// Takes away the function's definition, for a later [reclaim](Self::reclaim) to free. A definition
    /// that has not been finalized, or a lazy one, is dropped too.
    ///
    /// The function stays declared, and may be defined again. Until then a call of it aborts the process,
    /// and new code cannot refer to it. Unless it is finalized again or made lazy first, that reclaim may
    /// end its pointer. So forget the pointer, and invalidate it as a [target](picache::Scope::target) of
    /// any sends.
    ///
    /// It fails for a function that [cannot be redefined](Self::prepare_for_function_redefine).
    pub fn free_function(&mut self, id: FuncId) -> ModuleResult<()> {
        self.check_definable(id, true)?;
        self.check_can_change(id)?;
        let loaded = &mut *self.loaded;
        loaded.functions.prepare_to_switch(id).map_err(Error::from)?;
        self.pending.functions.remove(&id);
        self.may_redefine.remove(&id);
        loaded.functions.hold(id);
        loaded.replaced.push(Replaced { what: Held::Pointer(id), epoch: None });
        Ok(loaded.switch(&[(id, None)])?)
    }

    /// Takes an epoch, which covers each definition that has been replaced or freed so far. No call that
    /// starts later enters one. It is an [epoch of the engine's](Engine::epoch) too.
    ///
    /// If the module is [shared](crate::SharedModule::lock), unlock it before you wait for other threads.
    pub fn epoch(&mut self) -> ModuleResult<Epoch> {
        self.epoch_except(|_| false)
    }

    /// As [`epoch`](Self::epoch), but leaves to a later one each definition that `is_running` accepts. It
    /// is for a VM that has stopped its threads and walked their stacks, and so need not wait for a frame
    /// that may never return.
    pub fn epoch_except(
        &mut self,
        mut is_running: impl FnMut(&Definition) -> bool,
    ) -> ModuleResult<Epoch> {
        let of_engine = self.loaded.engine().epoch().map_err(Error::from)?;
        let loaded = &mut *self.loaded;
        loaded.epochs += 1;
        for replaced in &mut loaded.replaced {
            if let Held::Definition(start) = replaced.what
                && is_running(&loaded.definitions[&start])
            {
                replaced.epoch = None;
            } else {
                replaced.epoch.get_or_insert(loaded.epochs);
            }
        }
        Ok(Epoch { of_engine, module: loaded.identity, number: loaded.epochs })
    }

    /// Frees the definitions that `epoch` covers, and [reclaims](Engine::reclaim) the engine's garbage.
    /// The only error is an epoch of another module.
    ///
    /// # Safety
    /// Since the epoch was taken, each thread has been at a point where it had no frame in any of those
    /// definitions, and was not on its way into one. Being outside all of the module's functions is
    /// enough. That point is a safepoint as [`Engine::reclaim`] requires, too.
    pub unsafe fn reclaim(&mut self, epoch: Epoch) -> ModuleResult<()> {
        let loaded = &mut *self.loaded;
        if epoch.module != loaded.identity {
            return Err(Error::ForeignEpoch.into());
        }
        let is_due = |it: &mut Replaced| it.epoch.is_some_and(|number| number <= epoch.number);
        for Replaced { what, .. } in Vec::from_iter(loaded.replaced.extract_if(.., is_due)) {
            // SAFETY: the caller vouches for the grace period, and a call of a freed function is wrong
            // at any time.
            unsafe { loaded.release(what) };
        }
        // SAFETY: the caller vouches for the safepoints.
        Ok(unsafe { self.loaded.engine().reclaim(epoch.of_engine) }.map_err(Error::from)?)
    }
}
