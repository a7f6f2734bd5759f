//! Gives a forked child its own code memory, and engines with no lock held (rule `two-mappings`).
//!
//! The handlers are installed with the first engine, so that they run outside those of the VM's
//! allocator, which they use. A fork that has begun by then does not call them. So a *standby* set
//! is installed at load, and acts only in a fork that the others missed.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::core::{EngineCore, Frozen};
use crate::error::Error;
use crate::memory::Forking;
use crate::os::{ForkHandlers, Host, Os, at_load};
use crate::util::shrink::shrink_map;

/// Every engine of the process, by its address.
type Engines = FxHashMap<usize, Weak<EngineCore>>;

static ENGINES: Mutex<Engines> = Mutex::new(Engines::with_hasher(FxBuildHasher));

/// Whether the fork handlers are installed, which on some systems they never are. No lock guards this,
/// since a child could inherit it held. Racing threads may both install the handlers, which bear being
/// called twice.
static INSTALLED: AtomicBool = AtomicBool::new(false);

/// What the forking thread holds across the fork. Fields drop in order: locks before engines, since
/// dropping an engine locks the list.
struct Held {
    frozen: Vec<(Forking, Frozen<'static>)>,
    _registries: Option<MutexGuard<'static, ()>>,
    _list: MutexGuard<'static, Engines>,
    engines: Vec<Arc<EngineCore>>,
    by_standby: bool,
}

thread_local! {
    /// With no destructor, it can be reached even while its thread is exiting.
    static HELD: RefCell<Option<ManuallyDrop<Held>>> = const { RefCell::new(None) };
}

fn engines() -> MutexGuard<'static, Engines> {
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Builds an engine while no fork is under way, and covers it by later ones.
pub fn register(
    build: impl FnOnce() -> Result<Arc<EngineCore>, Error>,
) -> Result<Arc<EngineCore>, Error> {
    at_load!(install_standby);
    if !INSTALLED.load(Ordering::Acquire) {
        if !Host::on_fork(ForkHandlers { prepare, in_parent, in_child })? {
            return build();
        }
        INSTALLED.store(true, Ordering::Release);
    }
    let mut list = engines();
    let engine = build()?;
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
        let mut list = engines();
        list.remove(&std::ptr::from_ref(self).addr());
        shrink_map(&mut list);
    }
}

extern "C" fn install_standby() {
    fn is_acting() -> bool {
        HELD.with_borrow(|held| held.as_ref().is_some_and(|held| held.by_standby))
    }
    extern "C" fn prepare() {
        hold(true);
    }
    extern "C" fn parent() {
        is_acting().then(|| in_parent());
    }
    extern "C" fn child() {
        is_acting().then(|| in_child());
    }
    // There is no one to tell. The first engine meets the same refusal, and reports it.
    let _ = Host::on_fork(ForkHandlers { prepare, in_parent: parent, in_child: child });
}

extern "C" fn prepare() {
    hold(false);
}

fn hold(by_standby: bool) {
    if HELD.with_borrow(Option::is_some) {
        return;
    }
    let list = engines();
    let engines: Vec<_> = list.values().filter_map(Weak::upgrade).collect();
    let freeze = |engine: &Arc<EngineCore>| {
        // SAFETY: `Held` keeps the engine alive until after it has dropped these guards.
        let mut frozen = unsafe { &*Arc::as_ptr(engine) }.freeze();
        let carried = engine.backend.map(|it| (it.before_fork)(frozen.linker.memory()));
        (carried.unwrap_or_default(), frozen)
    };
    let frozen = engines.iter().map(freeze).collect();
    // An engine that is being dropped is no longer in the list, and still edits these.
    let _registries = Host::lock_registries();
    HELD.set(Some(ManuallyDrop::new(Held {
        frozen,
        _registries,
        _list: list,
        engines,
        by_standby,
    })));
}

fn take_held() -> Option<Held> {
    HELD.take().map(ManuallyDrop::into_inner)
}

extern "C" fn in_parent() {
    let Some(mut held) = take_held() else { return };
    for ((_, frozen), engine) in held.frozen.iter_mut().zip(&held.engines) {
        if let Some(backend) = engine.backend {
            (backend.after_fork_in_parent)(frozen.linker.memory());
        }
    }
}

extern "C" fn in_child() {
    let Some(mut held) = take_held() else { return };
    for ((carried, mut frozen), engine) in held.frozen.drain(..).zip(&held.engines) {
        engine.forget_sleepers(&frozen);
        if let Some(backend) = engine.backend {
            (backend.after_fork_in_child)(frozen.linker.memory(), carried);
        }
    }
}
