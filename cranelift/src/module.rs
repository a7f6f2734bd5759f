//! [`JITModule`]: declaring and defining, and finding what has been finalized.

use std::cell::Cell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{
    ExtFuncData, ExternalName, FuncRef, Function, Signature, UserExternalName,
};
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_module::{
    DataDescription, DataId, FuncId, Linkage, Module, ModuleDeclarations, ModuleError, ModuleReloc,
    ModuleRelocTarget, ModuleResult,
};
use picache::{Engine, Site};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::builder::JITBuilder;
use crate::compile::{Start, UnlinkedFunction, allows_sites};
use crate::data::UnlinkedData;
use crate::definition::Definition;
use crate::error::Error;
use crate::finalize::Pending;
use crate::fixup::{SENDS, Target};
use crate::isa;
use crate::loaded::Loaded;
use crate::own_engine::OwnEngine;
use crate::padding;
use crate::perf_map;
use crate::pointer::Pointer;
use crate::symbols::Symbols;

/// A [`Module`] that puts its functions and data in memory, where the program can use them.
///
/// As with cranelift-jit, dropping it leaves them there for good, so that pointers to them stay valid.
/// [`free_memory`](Self::free_memory) frees them.
pub struct JITModule {
    pub(crate) isa: OwnedTargetIsa,
    pub(crate) declarations: ModuleDeclarations,
    symbols: Symbols,
    /// The site of each send that has been declared, by its number, until a definition takes it.
    pub(crate) sends: FxHashMap<u32, Arc<Site>>,
    next_send: u32,
    /// The functions and data objects that have had a definition, even one that is gone or was never
    /// finalized, or that have been prepared for one. A symbol of the host's must not stand in for one,
    /// though it has the same name.
    pub(crate) ever_defined: FxHashSet<Target>,
    /// The functions whose next definition may replace the one that they have.
    pub(crate) may_redefine: FxHashSet<FuncId>,
    pub(crate) pending: Pending,
    pub(crate) loaded: ManuallyDrop<Loaded>,
    pub(crate) has_perf_map: bool,
    /// The engine, for as long as it is the module's alone and so may be handed on.
    own_engine: Cell<Option<OwnEngine>>,
    /// The VM has said that no pointer into `loaded` is in use.
    may_free: bool,
}

impl JITModule {
    /// An empty module. If the host cannot run its code, defining a function says why.
    ///
    /// # Panics
    /// If it was given an [engine](JITBuilder::engine) that has no room for another family, or if `perf`
    /// is recording and its map cannot be opened.
    pub fn new(builder: JITBuilder) -> JITModule {
        JITModule::try_new(builder).unwrap_or_else(|error| panic!("cannot make a module: {error}"))
    }

    /// As [`new`](Self::new), with an error in place of the panic.
    pub fn try_new(builder: JITBuilder) -> ModuleResult<JITModule> {
        let (engine, own_engine) = match builder.engine {
            Some(engine) => (engine, None),
            None => {
                let own = OwnEngine::take().map_err(Error::from)?;
                (own.engine.clone(), Some(own))
            }
        };
        Ok(JITModule {
            isa: isa::with_landing_pads(builder.isa),
            declarations: ModuleDeclarations::default(),
            symbols: builder.symbols,
            sends: FxHashMap::default(),
            next_send: 0,
            ever_defined: FxHashSet::default(),
            may_redefine: FxHashSet::default(),
            pending: Pending::default(),
            loaded: ManuallyDrop::new(Loaded::new(&engine)?),
            has_perf_map: own_engine.is_some() && perf_map::is_wanted(),
            own_engine: Cell::new(own_engine),
            may_free: false,
        })
    }

    /// The engine that holds the module's code, and to which the sites of its sends must belong.
    pub fn engine(&self) -> &Engine {
        self.own_engine.set(None);
        self.loaded.engine()
    }

    /// Declares a *send* in `function`: a callee whose calls go through `site`, and so to the method for
    /// their receiver. Call it as any other, with `call`, `try_call` or `return_call`.
    ///
    /// The site's family describes the same convention as `signature`, which is the C convention by
    /// default. Give the `Site` itself, or an `Arc` of it if you keep it too. The declaration serves one
    /// attempt to define `function`, and keeps the site until then.
    pub fn declare_send_in_func(
        &mut self,
        site: impl Into<Arc<Site>>,
        signature: &Signature,
        function: &mut Function,
    ) -> ModuleResult<FuncRef> {
        if !allows_sites(signature) {
            let why = format!("a send cannot have the {} convention", signature.call_conv);
            return Err(Error::unsupported(function.name.to_string(), why).into());
        }
        let number = self.next_send;
        self.next_send = number.wrapping_add(1);
        self.sends.insert(number, site.into());
        let name = function.declare_imported_user_function(UserExternalName::new(SENDS, number));
        let signature = function.import_signature(signature.clone());
        // Only a colocated function is called directly.
        let name = ExternalName::user(name);
        Ok(function.import_function(ExtFuncData {
            name,
            signature,
            colocated: true,
            patchable: false,
        }))
    }

    /// Lets the function be defined again, with the same signature. It goes on running as it is,
    /// until [`finalize_definitions`](Self::finalize_definitions) sends all its callers and its pointer
    /// to the new definition.
    ///
    /// It fails for an import, for the `preserve_all` convention, and on Windows for every convention but
    /// that system's own. It also fails for
    /// one whose first definition was by `define_function_bytes`, unless this was called before that.
    pub fn prepare_for_function_redefine(&mut self, id: FuncId) -> ModuleResult<()> {
        self.check_definable(id, true)?;
        self.check_can_change(id)?;
        self.loaded.functions.ensure_pointer(id).map_err(Error::from)?;
        self.may_redefine.insert(id);
        self.ever_defined.insert(Target::Function(id));
        Ok(())
    }

    /// The function's pointer. It is the same each time, and leads to whatever the function is then
    /// defined as.
    ///
    /// It is the [start](Definition::start) of the first definition, unless the function was lazy or was
    /// prepared for redefinition before it had one.
    ///
    /// # Panics
    /// If the function has no definition that is finalized or lazy.
    pub fn get_finalized_function(&self, id: FuncId) -> *const u8 {
        match self.loaded.callable_pointer(id) {
            Some(pointer) => pointer.address() as *const u8,
            None => panic!("`{}` has not been defined and finalized", self.function_name(id)),
        }
    }

    /// The address and the size of a data object.
    ///
    /// # Panics
    /// If it has not been defined and finalized.
    pub fn get_finalized_data(&self, id: DataId) -> (*const u8, usize) {
        match self.loaded.data.get(&id) {
            Some(data) => (data.address() as *const u8, data.len),
            None => panic!("`{}` has not been defined and finalized", self.data_name(id)),
        }
    }

    /// The address that a relocation with this target would get: that of something finalized, or else of
    /// the host's symbol.
    ///
    /// # Panics
    /// If there is none.
    pub fn get_address(&self, target: &ModuleRelocTarget) -> *const u8 {
        if let &ModuleRelocTarget::FunctionOffset(id, offset) = target
            && let Some(definition) = self.definition(id)
        {
            return definition.start().wrapping_add(offset as usize);
        }
        let address = match Target::new(target, None) {
            Ok(target) => self.address_of(target).map_err(|error| error.to_string()),
            Err(why) => Err(why),
        };
        address.unwrap_or_else(|why| panic!("{target} has no address: {why}")) as *const u8
    }

    /// The function's present definition, if it has one that is finalized.
    pub fn definition(&self, id: FuncId) -> Option<&Definition> {
        self.loaded.definitions.get(&self.loaded.functions.start(id)?)
    }

    /// The definition that `pc` is in, present or old: for a collector, a trap handler or an unwinder.
    /// This allocates nothing, but a handler that must first lock a shared module may have to wait.
    pub fn definition_at(&self, pc: usize) -> Option<&Definition> {
        let (_, definition) = self.loaded.definitions.range(..=pc).next_back()?;
        definition.contains(pc).then_some(definition)
    }

    /// Frees all of the module's code and data. If it was given an [engine](JITBuilder::engine), the code
    /// is reused after that engine's next reclaim.
    ///
    /// # Safety
    /// No thread is running any of its functions, and none will use a pointer to its code or data.
    pub unsafe fn free_memory(mut self) {
        self.may_free = true;
    }

    /// The address of something that is finalized, or that the host has.
    pub(crate) fn address_of(&self, target: Target) -> Result<usize, Error> {
        let (name, linkage) = match target {
            Target::Function(id) => match self.loaded.callable_pointer(id) {
                Some(pointer) => return Ok(pointer.address()),
                None => (self.function_name(id), self.declarations.get_function_decl(id).linkage),
            },
            Target::Data(id) => match self.loaded.data.get(&id) {
                Some(data) => return Ok(data.address()),
                None => (self.data_name(id), self.declarations.get_data_decl(id).linkage),
            },
            Target::LibCall(libcall) => ((self.symbols.libcall_names)(libcall), Linkage::Import),
            Target::Own(_) | Target::Send(_) | Target::Padding => {
                return Err(Error::unsupported("a send", "it can only be called"));
            }
        };
        if self.ever_defined.contains(&target) {
            return Err(Error::Undefined { name });
        }
        match self.symbols.find(&name) {
            Some(address) => Ok(address),
            // As a weak symbol is in an object file.
            None if linkage == Linkage::Preemptible => Ok(0),
            None => Err(Error::Undefined { name }),
        }
    }

    /// Whether any send has been declared.
    pub(crate) fn has_sends(&self) -> bool {
        self.next_send != 0
    }

    pub(crate) fn function_name(&self, id: FuncId) -> String {
        self.declarations.get_function_decl(id).linkage_name(id).into_owned()
    }

    pub(crate) fn data_name(&self, id: DataId) -> String {
        self.declarations.get_data_decl(id).linkage_name(id).into_owned()
    }

    /// Fails if the function is an import, or if it has a definition and that `may_replace` none.
    pub(crate) fn check_definable(&self, id: FuncId, may_replace: bool) -> ModuleResult<()> {
        if !self.declarations.get_function_decl(id).linkage.is_definable() {
            return Err(ModuleError::InvalidImportDefinition(self.function_name(id)));
        }
        let has_definition =
            self.pending.functions.contains_key(&id) || self.loaded.functions.start(id).is_some();
        if has_definition && !may_replace {
            return Err(ModuleError::DuplicateDefinition(self.function_name(id)));
        }
        Ok(self.check_host(id)?)
    }

    /// Fails unless calls of the function can be sent somewhere else.
    pub(crate) fn check_can_change(&self, id: FuncId) -> Result<(), Error> {
        let signature = &self.declarations.get_function_decl(id).signature;
        let why = if !allows_sites(signature) {
            format!(
                "with the {} convention, it cannot be redefined, lazy or freed",
                signature.call_conv
            )
        } else if let Some(Pointer::Fixed(_)) = self.loaded.functions.pointer(id) {
            "it was defined by its bytes, and so cannot be redefined or freed; \
             call `prepare_for_function_redefine` before its first definition"
                .to_owned()
        } else {
            return Ok(());
        };
        Err(Error::unsupported(self.function_name(id), why))
    }

    fn add_pending(&mut self, id: FuncId, function: UnlinkedFunction) {
        self.ever_defined.insert(Target::Function(id));
        self.pending.functions.insert(id, function);
    }
}

impl Module for JITModule {
    fn isa(&self) -> &dyn TargetIsa {
        &*self.isa
    }

    fn declarations(&self) -> &ModuleDeclarations {
        &self.declarations
    }

    fn declare_function(
        &mut self,
        name: &str,
        linkage: Linkage,
        signature: &Signature,
    ) -> ModuleResult<FuncId> {
        let (id, _) = self.declarations.declare_function(name, linkage, signature)?;
        Ok(id)
    }

    fn declare_anonymous_function(&mut self, signature: &Signature) -> ModuleResult<FuncId> {
        self.declarations.declare_anonymous_function(signature)
    }

    fn declare_data(
        &mut self,
        name: &str,
        linkage: Linkage,
        writable: bool,
        tls: bool,
    ) -> ModuleResult<DataId> {
        refuse_thread_local(name, tls)?;
        let (id, _) = self.declarations.declare_data(name, linkage, writable, tls)?;
        Ok(id)
    }

    fn declare_anonymous_data(&mut self, writable: bool, tls: bool) -> ModuleResult<DataId> {
        refuse_thread_local("anonymous data", tls)?;
        self.declarations.declare_anonymous_data(writable, tls)
    }

    fn define_function_with_control_plane(
        &mut self,
        id: FuncId,
        context: &mut Context,
        control_plane: &mut ControlPlane,
    ) -> ModuleResult<()> {
        let outcome = self
            .check_definable(id, self.may_redefine.contains(&id))
            .and_then(|()| self.compile(id, context, control_plane));
        // A definition takes only the sends that Cranelift kept, and one that failed takes none.
        for name in context.func.params.user_named_funcs().values() {
            if name.namespace == SENDS {
                self.sends.remove(&name.index);
            }
        }
        self.add_pending(id, outcome?);
        Ok(())
    }

    fn define_function_bytes(
        &mut self,
        id: FuncId,
        alignment: u64,
        bytes: &[u8],
        relocs: &[ModuleReloc],
    ) -> ModuleResult<()> {
        self.check_definable(id, self.may_redefine.contains(&id))?;
        let has_pointer = self.loaded.functions.pointer(id).is_some();
        let start = if has_pointer { Start::Prologue } else { Start::Fixed };
        let mut function = self.take_bytes(id, alignment, bytes, relocs, start)?;
        // The bytes may be from a `Context` that this module has compiled.
        padding::blank_out(&mut function.bytes, &mut function.fixups);
        self.add_pending(id, function);
        Ok(())
    }

    fn define_data(&mut self, id: DataId, description: &DataDescription) -> ModuleResult<()> {
        let name = self.data_name(id);
        if !self.declarations.get_data_decl(id).linkage.is_definable() {
            return Err(ModuleError::InvalidImportDefinition(name));
        }
        if self.pending.data.contains_key(&id) || self.loaded.data.contains_key(&id) {
            return Err(ModuleError::DuplicateDefinition(name));
        }
        self.pending.data.insert(id, UnlinkedData::new(&name, description)?);
        self.ever_defined.insert(Target::Data(id));
        Ok(())
    }
}

fn refuse_thread_local(name: &str, is_thread_local: bool) -> Result<(), Error> {
    if is_thread_local {
        return Err(Error::unsupported(name, "thread-local data is not supported"));
    }
    Ok(())
}

impl Drop for JITModule {
    fn drop(&mut self) {
        let own_engine = self.own_engine.take();
        if self.may_free || self.loaded.is_empty() {
            // SAFETY: `loaded` is taken only here. Either the caller of `free_memory` has vouched for
            // the code and the data, or there is none.
            unsafe {
                ManuallyDrop::take(&mut self.loaded).free();
                if let Some(own_engine) = own_engine {
                    own_engine.hand_on_emptied();
                }
            }
        } else if let Some(own_engine) = own_engine
            && self.loaded.has_never_changed()
        {
            own_engine
                .hand_on_with_code(self.loaded.definitions.values().map(Definition::size).sum());
        }
    }
}

impl fmt::Debug for JITModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JITModule").field("isa", &self.isa.name()).finish_non_exhaustive()
    }
}
