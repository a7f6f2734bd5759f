//! Making a forked child usable (rule `two-mappings`).
//!
//! Code memory is a shared mapping, so a child would patch its parent's code. And the child has
//! only the thread that forked, so a lock that another held would stay locked for ever. So before a
//! fork we take every lock of every engine, and copy the code. Afterwards the child fills new
//! memory from the copy.
//!
//! The handlers that do this are installed with the first engine, so that they run outside those of
//! the VM's allocator, which they use. But a fork that has already begun by then does not call
//! them. So a *standby* set is installed at load, and acts only in a fork that the others missed.
//!
//! A raw `clone` calls no handlers, and its child inherits no code memory.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::core::EngineCore;
use super::families::Families;
use super::worklist::LockedWorklist;
use crate::debug::lock_registries;
use crate::error::Error;
use crate::family::FrozenFamily;
use crate::link::{AfterFork, ForkSide};
use crate::os::{ForkHandlers, Host, Os, at_load};
use crate::sync::Locked;
use crate::util::shrink::shrink_map;

/// Every engine of the process, by its address.
type Engines = FxHashMap<usize, Weak<EngineCore>>;

static ENGINES: Mutex<Engines> = Mutex::new(Engines::with_hasher(FxBuildHasher));

/// Whether the fork handlers are installed, which on some systems they never are. No lock guards
/// this, since a child could inherit it held. Racing threads may both install the handlers, which
/// bear being called twice.
static INSTALLED: AtomicBool = AtomicBool::new(false);

/// Every lock of one engine.
struct FrozenEngine<'a> {
    _worklist: LockedWorklist<'a>,
    /// It holds the locks of the machine code.
    after_fork: AfterFork<'a>,
    families: Vec<FrozenFamily<'a>>,
    /// It is dropped last, since it keeps those families allocated.
    _list: Locked<'a, Families>,
}

impl FrozenEngine<'_> {
    fn new(engine: &EngineCore) -> FrozenEngine<'_> {
        let list = engine.lock_families();
        // SAFETY: a family stays in the list while that is locked, and the list is unlocked last.
        let families =
            list.iter().map(|family| unsafe { &*Arc::as_ptr(family) }.freeze()).collect();
        let after_fork = engine.shared.linker.before_fork();
        FrozenEngine {
            _worklist: engine.shared.worklist.freeze(),
            after_fork,
            families,
            _list: list,
        }
    }

    /// Finishes the fork, and lets go of the locks.
    fn thaw(self, side: ForkSide) {
        if side == ForkSide::Child {
            for family in &self.families {
                family.forget_sleepers();
            }
        }
        (self.after_fork)(side);
    }
}

/// What the forking thread holds across the fork. Fields are dropped in order: the locks come
/// before the engines, since dropping an engine locks the list.
struct Held {
    frozen: Vec<FrozenEngine<'static>>,
    _registries: MutexGuard<'static, ()>,
    _list: MutexGuard<'static, Engines>,
    _engines: Vec<Arc<EngineCore>>,
    /// The standby handlers took these, and so they must let go of them.
    by_standby: bool,
}

thread_local! {
    /// It has no destructor, so that it can be reached even while its thread is exiting.
    static HELD: RefCell<Option<ManuallyDrop<Held>>> = const { RefCell::new(None) };
}

fn lock_engines() -> MutexGuard<'static, Engines> {
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Builds an engine while no fork is under way, and has later forks take care of it.
pub fn register(
    build: impl FnOnce() -> Result<EngineCore, Error>,
) -> Result<Arc<EngineCore>, Error> {
    at_load!(install_standby);
    if !INSTALLED.load(Ordering::Acquire) {
        let can_fork = Host::on_fork(ForkHandlers { prepare, in_parent, in_child })?;
        if !can_fork {
            return build().map(Arc::new);
        }
        INSTALLED.store(true, Ordering::Release);
    }
    let mut list = lock_engines();
    let engine = Arc::new(build()?);
    list.insert(Arc::as_ptr(&engine).addr(), Arc::downgrade(&engine));
    Ok(engine)
}

/// An engine leaves the list as it is dropped. Otherwise its entry would keep its memory allocated,
/// and every later fork would visit it.
impl Drop for EngineCore {
    fn drop(&mut self) {
        // With no handlers there is no list, and a child could inherit its lock held.
        if !INSTALLED.load(Ordering::Acquire) {
            return;
        }
        let mut list = lock_engines();
        list.remove(&std::ptr::from_ref(self).addr());
        shrink_map(&mut list);
    }
}

extern "C" fn prepare() {
    freeze_all(false);
}

extern "C" fn in_parent() {
    thaw_all(ForkSide::Parent);
}

extern "C" fn in_child() {
    thaw_all(ForkSide::Child);
}

extern "C" fn install_standby() {
    fn is_acting() -> bool {
        HELD.with_borrow(|held| held.as_ref().is_some_and(|held| held.by_standby))
    }
    extern "C" fn prepare() {
        freeze_all(true);
    }
    extern "C" fn in_parent() {
        if is_acting() {
            thaw_all(ForkSide::Parent);
        }
    }
    extern "C" fn in_child() {
        if is_acting() {
            thaw_all(ForkSide::Child);
        }
    }
    // There is no one to tell of an error. The first engine meets the same refusal, and reports it.
    let _ = Host::on_fork(ForkHandlers { prepare, in_parent, in_child });
}

/// Takes every lock of every engine, unless another handler has done so for this fork.
fn freeze_all(by_standby: bool) {
    if HELD.with_borrow(Option::is_some) {
        return;
    }
    let list = lock_engines();
    let engines: Vec<_> = list.values().filter_map(Weak::upgrade).collect();
    // SAFETY: `Held` keeps each engine alive until after it has dropped these locks.
    let frozen =
        engines.iter().map(|engine| FrozenEngine::new(unsafe { &*Arc::as_ptr(engine) })).collect();
    // An engine that is being dropped is no longer in the list, and still edits the registries.
    let registries = lock_registries();
    let held = Held { frozen, _registries: registries, _list: list, _engines: engines, by_standby };
    HELD.set(Some(ManuallyDrop::new(held)));
}

fn thaw_all(side: ForkSide) {
    if let Some(mut held) = HELD.take().map(ManuallyDrop::into_inner) {
        for engine in held.frozen.drain(..) {
            engine.thaw(side);
        }
    }
}
