//! What each of a module's functions is at present, and the sites by which calls follow that.
//!
//! A function that is called has one site, in a family of the module's. The site is bound, so each call
//! that is attached to it is patched to go straight to the present definition. Redefining the function
//! replaces the site's answer.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use cranelift_module::FuncId;
use picache::{Action, Engine, Error, Family, Key, Scope, Site, SiteOptions, Watch};
use rustc_hash::FxHashMap;

use crate::lazy::{self, Compiler, Shared, lock};
use crate::pointer::Pointer;

/// The ways in which a direct call can reach a function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// It goes to the pointer, since the function never changes.
    Pointer,
    /// It is attached to the site, since the pointer only leads there.
    Site,
    /// Both are as quick for now, since the present definition is at the pointer.
    Either,
}

/// What the resolver of the functions' sites reads, on any thread.
#[derive(Default)]
pub struct Directory {
    /// The start of each function's present definition, if it has one.
    pub starts: FxHashMap<FuncId, usize>,
    /// The module, once it is shared, for compiling a function at its first call.
    pub module: Weak<Shared>,
}

/// A function that has a pointer, or that some code calls.
#[derive(Default)]
struct Function {
    pointer: Option<Pointer>,
    site: Option<Site>,
    /// It is to be defined at its first call, or is being so now.
    is_lazy: bool,
    /// What will define it then, until that begins.
    compiler: Option<Compiler>,
    /// How many definitions and data objects need its pointer or its site. Those include its own
    /// definitions, and old ones that have not been reclaimed.
    users: usize,
}

/// All of a module's functions that are in use.
pub struct Functions {
    all: FxHashMap<FuncId, Function>,
    directory: Arc<Mutex<Directory>>,
    /// A site's selector is the number of its function. No key matters.
    family: Family,
    /// The watch of every gate. It holds nothing, so a gate closes only when it is dropped.
    pub watch: Watch,
}

impl Functions {
    pub fn new(engine: &Engine) -> Result<Functions, Error> {
        let directory = Arc::<Mutex<Directory>>::default();
        let for_resolver = Arc::clone(&directory);
        let family = engine.family(Key::arg(0), move |miss| {
            call_of(resolve(&for_resolver, FuncId::from_u32(miss.selector() as u32)))
        });
        // A site must stay bound however often its function changes.
        let family = family.relink_limit(0).recovery(false).build()?;
        Ok(Functions { all: FxHashMap::default(), directory, family, watch: engine.watch(0) })
    }

    pub fn family(&self) -> &Family {
        &self.family
    }

    pub fn directory(&self) -> MutexGuard<'_, Directory> {
        lock(&self.directory)
    }

    pub fn has_directory(&self, directory: &Mutex<Directory>) -> bool {
        std::ptr::eq(&*self.directory, directory)
    }

    /// The start of the function's present definition.
    pub fn start(&self, id: FuncId) -> Option<usize> {
        self.directory().starts.get(&id).copied()
    }

    pub fn pointer(&self, id: FuncId) -> Option<&Pointer> {
        self.all.get(&id)?.pointer.as_ref()
    }

    /// Whether a call of the function would run: it has a definition, or will get one then.
    pub fn is_callable(&self, id: FuncId) -> bool {
        self.all.get(&id).is_some_and(|it| it.is_lazy || self.start(id).is_some())
    }

    /// The function's site, which is made when it is first needed.
    pub fn site(&mut self, id: FuncId) -> &Site {
        let function = self.all.entry(id).or_default();
        function.site.get_or_insert_with(|| {
            let options = SiteOptions::new().bound_to_key(0);
            let site = self.family.site_with(id.as_u32().into(), options).expect("valid options");
            if lock(&self.directory).starts.contains_key(&id) {
                site.lookup(0);
            }
            site
        })
    }

    pub fn set_pointer(&mut self, id: FuncId, pointer: Pointer) {
        self.all.entry(id).or_default().pointer = Some(pointer);
    }

    /// Makes the entry of its site the function's pointer, unless it has one.
    pub fn ensure_pointer(&mut self, id: FuncId) -> Result<(), Error> {
        if self.pointer(id).is_none() {
            let entry = self.site(id).entry()?;
            self.set_pointer(id, Pointer::Entry(entry.addr()));
        }
        Ok(())
    }

    /// Has `compiler` define the function, which has a pointer, at its first call.
    pub fn make_lazy(&mut self, id: FuncId, compiler: Compiler) {
        let function = self.all.get_mut(&id).expect("a function that has a pointer");
        function.is_lazy = true;
        function.compiler = Some(compiler);
    }

    /// What is to define the function. It stays lazy until it is switched.
    pub fn take_compiler(&mut self, id: FuncId) -> Option<Compiler> {
        self.all.get_mut(&id)?.compiler.take()
    }

    /// Does all that can fail in taking the function away from its present definition, if it has one.
    pub fn prepare_to_switch(&mut self, id: FuncId) -> Result<(), Error> {
        if self.pointer(id).is_some() {
            self.site(id);
        }
        match self.all.get_mut(&id) {
            Some(Function { pointer: Some(pointer), site: Some(site), .. }) => {
                pointer.prepare_to_forward(site)
            }
            _ => Ok(()),
        }
    }

    /// Sends all calls of each function to the definition at its new start, or with none to the
    /// resolver. The starts that they had before are given to `replaced`.
    ///
    /// The new definitions are published, and each function that had one is
    /// [prepared](Self::prepare_to_switch). The only error is a refused barrier, after which other
    /// threads may be late to notice.
    pub fn switch(
        &mut self,
        changes: &[(FuncId, Option<usize>)],
        mut replaced: impl FnMut(usize),
    ) -> Result<(), Error> {
        // The resolver learns of them all first, since a thread that enters one may call another.
        let mut directory = lock(&self.directory);
        let old_starts = Vec::from_iter(changes.iter().map(|&(id, start)| match start {
            Some(start) => directory.starts.insert(id, start),
            None => directory.starts.remove(&id),
        }));
        drop(directory);

        let mut batch = self.family.engine().batch();
        for (&(id, new), old) in changes.iter().zip(old_starts) {
            let Some(function) = self.all.get_mut(&id) else { continue };
            function.is_lazy = false;
            function.compiler = None;
            let Some(site) = &function.site else { continue };
            if let Some(old) = old {
                match new {
                    Some(new) => batch.replace(&self.family, call_of(old), call_of(new))?,
                    None => batch.invalidate(&self.family, Scope::site(site))?,
                }
                function.pointer.as_mut().expect("a function that had a definition").forward();
                replaced(old);
            }
            if new.is_some() {
                site.lookup(0);
            }
        }
        batch.finish().map(drop)
    }

    /// Counts one more user of the function.
    pub fn hold(&mut self, id: FuncId) {
        self.all.entry(id).or_default().users += 1;
    }

    /// Counts one user less. If nothing uses the function then, or can call it, this forgets it and
    /// returns its pointer.
    pub fn release(&mut self, id: FuncId) -> Option<Pointer> {
        let function = self.all.get_mut(&id).expect("a function that is held");
        function.users -= 1;
        if function.users > 0 || function.is_lazy {
            return None;
        }
        self.all.remove(&id)?.pointer
    }

    /// Whether no function has a pointer, or is called.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Ends the family, which would otherwise last as long as an engine that the VM may keep.
    ///
    /// # Safety
    /// No call of any function is under way or will start, and all definitions have been dropped.
    pub unsafe fn retire(self) {
        drop(self.all);
        // SAFETY: the caller vouches for the calls.
        unsafe { self.family.retire() }.expect("a family whose sites have all been dropped");
    }
}

fn call_of(start: usize) -> Action {
    Action::call(start as *const u8)
}

/// The start of the definition that a call of the function must run.
fn resolve(directory: &Mutex<Directory>, id: FuncId) -> usize {
    let locked = lock(directory);
    if let Some(&start) = locked.starts.get(&id) {
        return start;
    }
    let module = locked.module.upgrade();
    drop(locked);
    lazy::compile_for_call(module, directory, id)
}
