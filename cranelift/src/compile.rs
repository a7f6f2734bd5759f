//! Defining a function: from a `Context`, or from bytes, to code that still lacks its addresses.

use std::sync::Arc;

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{ExternalName, FuncRef, Function, Signature};
use cranelift_codegen::isa::CallConv;
use cranelift_codegen::{Context, FinalizedRelocTarget};
use cranelift_module::{FuncId, ModuleError, ModuleReloc, ModuleResult};
use picache::Site;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::definition::Tables;
use crate::error::Error;
use crate::fixup::{FUNCTIONS, Fixup, SENDS, Target};
use crate::functions::Route;
use crate::isa::{self, IS_X86_64};
use crate::module::JITModule;
use crate::padding::Padding;

/// A function that has been defined, and is not yet in code memory.
pub struct UnlinkedFunction {
    pub bytes: Vec<u8>,
    pub alignment: usize,
    pub fixups: Vec<Fixup>,
    pub tables: Tables,
    /// The site of each send that it has, by the send's number.
    pub sends: FxHashMap<u32, Arc<Site>>,
    pub start: Start,
}

/// What a definition starts with, which decides whether it can serve as its function's pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// Room for a gate.
    Gate,
    /// Its prologue, since the function had a pointer already.
    Prologue,
    /// Bytes that the module could not give a gate.
    Fixed,
}

/// Whether a call with this signature may go through a site. A site destroys its scratch registers, and
/// on Windows the home space, which only that system's own convention provides.
pub fn allows_sites(signature: &Signature) -> bool {
    match signature.call_conv {
        CallConv::PreserveAll | CallConv::Probestack => false,
        convention => !cfg!(windows) || convention == CallConv::WindowsFastcall,
    }
}

impl JITModule {
    pub(crate) fn compile(
        &mut self,
        id: FuncId,
        context: &mut Context,
        control_plane: &mut ControlPlane,
    ) -> ModuleResult<UnlinkedFunction> {
        let declared = &self.declarations.get_function_decl(id).signature;
        let has_pointer = self.loaded.functions.pointer(id).is_some();
        // Callers of the old definition will go on passing what it took.
        if has_pointer && context.func.signature != *declared {
            let name = self.function_name(id);
            let given = context.func.signature.clone();
            return Err(ModuleError::IncompatibleSignature(name, declared.clone(), given));
        }
        let start = match has_pointer {
            true => Start::Prologue,
            false if allows_sites(declared) => Start::Gate,
            false => Start::Fixed,
        };

        let padding = self.pad(id, &mut context.func, start);
        let outcome =
            context.compile(&*self.isa, control_plane).map(drop).map_err(ModuleError::from);
        padding.remove(&mut context.func);
        outcome?;

        let compiled = context.compiled_code().expect("code that has just been compiled");
        let mut relocs = Vec::with_capacity(compiled.buffer.relocs().len());
        for reloc in compiled.buffer.relocs() {
            if let FinalizedRelocTarget::ExternalName(ExternalName::TestCase(name)) = &reloc.target
            {
                let why = format!("it refers to {name}, which is not a name of the module's");
                return Err(Error::unsupported(self.function_name(id), why).into());
            }
            relocs.push(ModuleReloc::from_mach_reloc(reloc, &context.func, id));
        }
        let alignment = compiled.buffer.alignment.into();
        let mut unlinked =
            self.take_bytes(id, alignment, compiled.code_buffer(), &relocs, start)?;
        unlinked.tables = Tables::of(compiled);
        padding.rearrange(&mut unlinked.bytes, &mut unlinked.fixups, &unlinked.tables);
        Ok(unlinked)
    }

    /// Checks the relocations of compiled `bytes`, and takes the sites of their sends.
    pub(crate) fn take_bytes(
        &mut self,
        id: FuncId,
        alignment: u64,
        bytes: &[u8],
        relocs: &[ModuleReloc],
        start: Start,
    ) -> Result<UnlinkedFunction, Error> {
        let unsupported = |why: String| Error::unsupported(self.function_name(id), why);
        let alignment = alignment.max(self.isa.symbol_alignment());
        if !alignment.is_power_of_two() || alignment > 1 << 20 {
            let why =
                format!("its alignment is {alignment}, but must be a power of two up to 2^20");
            return Err(unsupported(why));
        }
        let mut fixups = Vec::with_capacity(relocs.len());
        let mut sends = FxHashMap::default();
        for reloc in relocs {
            let fixup = Fixup::new(reloc, bytes, Some(id)).map_err(unsupported)?;
            if let Target::Send(number) = fixup.target {
                let why = "it has a send that was declared for another definition";
                let site = self.sends.get(&number).ok_or_else(|| unsupported(why.into()))?;
                sends.insert(number, Arc::clone(site));
            }
            fixups.push(fixup);
        }
        for number in sends.keys() {
            self.sends.remove(number);
        }
        Ok(UnlinkedFunction {
            bytes: bytes.to_vec(),
            alignment: alignment as usize,
            fixups,
            tables: Tables::default(),
            sends,
            start,
        })
    }

    /// Fails unless the module's ISA is the host's, and its engine can hold code.
    pub(crate) fn check_host(&self, id: FuncId) -> Result<(), Error> {
        self.loaded.engine().patching()?;
        if self.isa.name() != isa::NAME {
            let why =
                format!("its ISA is {}, but this machine's is {}", self.isa.name(), isa::NAME);
            return Err(Error::unsupported(self.function_name(id), why));
        }
        Ok(())
    }

    /// Adds the padding calls that the function `id` needs.
    fn pad(&self, id: FuncId, function: &mut Function, start: Start) -> Padding {
        let mut padding = Padding::default();
        if IS_X86_64 && !self.loaded.engine().is_single_threaded() {
            let callees = function.dfg.ext_funcs.keys();
            let callees =
                FxHashSet::from_iter(callees.filter(|&it| self.must_attach(id, function, it)));
            if !callees.is_empty() {
                padding.add_for_calls(function, |callee| callees.contains(&callee));
            }
        }
        padding.add_for_start(function, &*self.isa, start == Start::Gate);
        padding
    }

    /// Whether a call of `callee`, in the function `id`, will have to be attached to a site. Unless it
    /// is aligned, it then takes a thunk.
    fn must_attach(&self, id: FuncId, function: &Function, callee: FuncRef) -> bool {
        let import = &function.dfg.ext_funcs[callee];
        let ExternalName::User(name) = import.name else { return false };
        let name = &function.params.user_named_funcs()[name];
        let callee = FuncId::from_u32(name.index);
        let is_attached = match (name.namespace, self.loaded.functions.pointer(callee)) {
            (SENDS, _) => true,
            (FUNCTIONS, Some(pointer)) => callee == id || pointer.route() == Route::Site,
            _ => false,
        };
        import.colocated && !import.patchable && is_attached
    }
}
