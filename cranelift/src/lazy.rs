//! Compiling a function at its first call, and the lock that lets any thread do so.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use cranelift_module::{FuncId, ModuleResult};

use crate::error::Error;
use crate::fixup::Target;
use crate::functions::Directory;
use crate::module::JITModule;

/// The VM's way to define one function.
pub(crate) type Compiler = Box<dyn FnOnce(&mut JITModule) -> ModuleResult<()> + Send>;

/// A module behind a lock, so that a call on any thread can have a function
/// [compiled](JITModule::define_function_lazily). Clones are handles to the same module.
///
/// Its code may need it at any time, so the module outlives its handles. To free it, take it back with
/// [`into_inner`](Self::into_inner).
#[derive(Clone)]
pub struct SharedModule(Arc<Shared>);

pub(crate) struct Shared {
    module: Mutex<JITModule>,
    /// Who has the module locked, so that a thread that would wait for ever is told instead.
    holder: Mutex<Option<Holder>>,
    /// The handle that keeps the module for its code.
    own_handle: Mutex<Option<SharedModule>>,
}

#[derive(Clone, Copy)]
struct Holder {
    thread: ThreadId,
    /// The id of the process in which the thread took the lock.
    process: u32,
}

/// A locked [`SharedModule`], which dereferences to its [`JITModule`].
pub struct ModuleGuard<'a> {
    module: MutexGuard<'a, JITModule>,
    shared: &'a Shared,
}

impl JITModule {
    /// Puts the module behind a lock, as lazy compiling needs.
    pub fn into_shared(self) -> SharedModule {
        let shared = SharedModule(Arc::new(Shared {
            module: Mutex::new(self),
            holder: Mutex::default(),
            own_handle: Mutex::default(),
        }));
        *lock(&shared.0.own_handle) = Some(shared.clone());
        // Locking leads any functions that are lazy already to their new lock.
        drop(shared.lock());
        shared
    }

    /// Has `compile` define the function at its first call. The function is finalized at once, and has
    /// a pointer. The module must be [shared](Self::into_shared).
    ///
    /// `compile` runs on the thread that made the call, with the module locked, while other callers
    /// wait. It must define `id`, and may declare and define anything else. What it defines is then
    /// finalized. If any of that fails or panics the process aborts, since a call cannot return an error.
    /// So report a program's mistakes before, or compile them to code that reports them. Like any holder
    /// of the [lock](SharedModule::lock), `compile` must not wait for other threads.
    ///
    /// It cannot refer to what was defined before and is not finalized, so finalize before you unlock.
    ///
    /// The function must have no definition. To drop one and compile it again when it is next needed,
    /// [free](Self::free_function) it first, under the same lock.
    pub fn define_function_lazily(
        &mut self,
        id: FuncId,
        compile: impl FnOnce(&mut JITModule) -> ModuleResult<()> + Send + 'static,
    ) -> ModuleResult<()> {
        self.check_definable(id, false)?;
        self.check_can_change(id)?;
        if self.loaded.functions.directory().module.upgrade().is_none() {
            let why = "only a module that is shared can compile lazily; call `into_shared` first";
            return Err(Error::unsupported(self.function_name(id), why).into());
        }
        self.loaded.functions.ensure_pointer(id).map_err(Error::from)?;
        self.loaded.functions.make_lazy(id, Box::new(compile));
        self.ever_defined.insert(Target::Function(id));
        Ok(())
    }

    /// The start of the function's definition, which its compiler is run for unless another thread has
    /// just done so.
    fn run_compiler(&mut self, id: FuncId) -> Result<usize, String> {
        if let Some(compile) = self.loaded.functions.take_compiler(id) {
            // The VM may be half way through defining other functions, which cannot be linked yet.
            let unfinished = std::mem::take(&mut self.pending);
            let outcome = compile(self).and_then(|()| self.finalize_definitions());
            self.pending = unfinished;
            outcome.map_err(|error| {
                format!("compiling `{}` failed: {error}", self.function_name(id))
            })?;
        }
        let start = self.loaded.functions.start(id);
        start.ok_or_else(|| format!("`{}` has no definition", self.function_name(id)))
    }
}

/// The start of a definition for a function that has been called, and had none in `directory`. If there
/// can be none, the call has nowhere to go, and this aborts.
pub(crate) fn compile_for_call(
    module: Option<Arc<Shared>>,
    directory: &Mutex<Directory>,
    id: FuncId,
) -> usize {
    let compile = || {
        let shared = SharedModule(module.ok_or("it has no definition")?);
        let mut module = shared.lock();
        if !module.loaded.functions.has_directory(directory) {
            return Err("its module has been replaced by another".into());
        }
        module.run_compiler(id)
    };
    // Cranelift's frames are not known to the unwinder, so a panic must stop here.
    match catch_unwind(AssertUnwindSafe(compile)) {
        Ok(Ok(start)) => return start,
        Ok(Err(why)) => eprintln!("picache-cranelift: {id} was called, but {why}"),
        Err(_) => eprintln!("picache-cranelift: {id} was called, but compiling it panicked"),
    }
    std::process::abort()
}

impl SharedModule {
    /// Waits until no other thread has the module. Drop the guard before calling any of its functions.
    ///
    /// **Never wait for another thread while you have the lock**, as for a grace period or a collection.
    /// That thread may be making a function's first call, and so waiting for the lock.
    ///
    /// To fork while other threads use the module, lock it first, and then drop the guard in both
    /// processes. The child does that before it starts any thread.
    ///
    /// # Panics
    /// If the wait could never end: this thread has the module locked already, or another thread had when
    /// this process was forked.
    pub fn lock(&self) -> ModuleGuard<'_> {
        let caller = Holder { thread: thread::current().id(), process: std::process::id() };
        let holder = *lock(&self.0.holder);
        if let Some(holder) = holder {
            assert!(
                holder.thread != caller.thread,
                "this thread has locked the module, and must unlock it before it runs code"
            );
            assert!(
                holder.process == caller.process,
                "this process was forked while another thread had the module locked"
            );
        }
        let module = lock(&self.0.module);
        *lock(&self.0.holder) = Some(caller);
        // This is done each time, since the VM may have put another module behind the lock.
        module.loaded.functions.directory().module = Arc::downgrade(&self.0);
        ModuleGuard { module, shared: &self.0 }
    }

    /// Takes the module back, unless there is another handle to it or a function is being compiled. From
    /// then on, a call of a function that has not been compiled aborts.
    pub fn into_inner(self) -> Result<JITModule, SharedModule> {
        lock(&self.0.own_handle).take();
        match Arc::try_unwrap(self.0) {
            Ok(shared) => Ok(shared.module.into_inner().unwrap_or_else(PoisonError::into_inner)),
            Err(shared) => {
                *lock(&shared.own_handle) = Some(SharedModule(Arc::clone(&shared)));
                Err(SharedModule(shared))
            }
        }
    }
}

/// Locks `mutex`, poisoned or not. A panic of the VM's leaves nothing half done in a module, because the
/// one step that it could interrupt aborts instead (`Loaded::switch`).
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Deref for ModuleGuard<'_> {
    type Target = JITModule;

    fn deref(&self) -> &JITModule {
        &self.module
    }
}

impl DerefMut for ModuleGuard<'_> {
    fn deref_mut(&mut self) -> &mut JITModule {
        &mut self.module
    }
}

impl Drop for ModuleGuard<'_> {
    fn drop(&mut self) {
        *lock(&self.shared.holder) = None;
    }
}

impl fmt::Debug for SharedModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedModule").finish_non_exhaustive()
    }
}

impl fmt::Debug for ModuleGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.module.fmt(f)
    }
}
