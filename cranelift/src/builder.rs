//! A module's options.

use std::fmt;

use cranelift_codegen::CodegenError;
use cranelift_codegen::ir::LibCall;
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::settings::{self, Configurable};
use cranelift_module::ModuleResult;
use picache::Engine;

use crate::symbols::{Lookup, Symbols};

/// The options of a [`JITModule`](crate::JITModule): its ISA, the host's symbols, and its engine.
pub struct JITBuilder {
    pub(crate) isa: OwnedTargetIsa,
    pub(crate) symbols: Symbols,
    pub(crate) engine: Option<Engine>,
}

impl JITBuilder {
    /// A builder for this machine, with Cranelift's default flags.
    ///
    /// `libcall_names` gives the symbol of each routine that Cranelift may call by itself, such as
    /// `memcpy`. It is usually [`cranelift_module::default_libcall_names`].
    pub fn new(
        libcall_names: Box<dyn Fn(LibCall) -> String + Send + Sync>,
    ) -> ModuleResult<JITBuilder> {
        JITBuilder::with_flags(&[], libcall_names)
    }

    /// As [`new`](Self::new), with some of Cranelift's shared flags set, such as
    /// `("opt_level", "speed")`.
    pub fn with_flags(
        flags: &[(&str, &str)],
        libcall_names: Box<dyn Fn(LibCall) -> String + Send + Sync>,
    ) -> ModuleResult<JITBuilder> {
        let mut shared = settings::builder();
        for (name, value) in flags {
            shared.set(name, value)?;
        }
        let host =
            cranelift_native::builder().map_err(|why| CodegenError::Unsupported(why.into()))?;
        Ok(JITBuilder::with_isa(host.finish(settings::Flags::new(shared))?, libcall_names))
    }

    /// As [`new`](Self::new), with an ISA that the caller has set up. Its code must suit this machine.
    pub fn with_isa(
        isa: OwnedTargetIsa,
        libcall_names: Box<dyn Fn(LibCall) -> String + Send + Sync>,
    ) -> JITBuilder {
        JITBuilder { isa, symbols: Symbols::new(libcall_names), engine: None }
    }

    /// Gives the address of a function or of data that the module will declare and not define. It may
    /// be at any distance. A later address for the same name replaces this one.
    pub fn symbol<K: Into<String>>(&mut self, name: K, address: *const u8) -> &mut JITBuilder {
        self.symbols.add(name.into(), address);
        self
    }

    /// Gives each of several [symbols](Self::symbol).
    pub fn symbols<I, K>(&mut self, symbols: I) -> &mut JITBuilder
    where
        I: IntoIterator<Item = (K, *const u8)>,
        K: Into<String>,
    {
        for (name, address) in symbols {
            self.symbol(name, address);
        }
        self
    }

    /// Adds a way to find a symbol that was not given. The last to be added is asked first, and after
    /// them all come the symbols that the process exports.
    pub fn symbol_lookup_fn(&mut self, lookup: Lookup) -> &mut JITBuilder {
        self.symbols.lookups.push(lookup);
        self
    }

    /// Has the module keep its code in `engine`, for that engine's options or its families. By default
    /// the module makes one of its own, with a budget of 2 GiB.
    ///
    /// The engine's event hook runs when a function is replaced or freed. It must not lock the module
    /// then, and if it panics the process aborts.
    #[doc(alias("memory_provider", "ArenaMemoryProvider", "SystemMemoryProvider"))]
    pub fn engine(&mut self, engine: Engine) -> &mut JITBuilder {
        self.engine = Some(engine);
        self
    }
}

impl fmt::Debug for JITBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JITBuilder").field("isa", &self.isa.name()).finish_non_exhaustive()
    }
}
