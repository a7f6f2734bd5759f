//! A baseline compiler on Cranelift: one pass over the tree, no inlining of methods.
#![allow(clippy::result_large_err, reason = "the error is `cranelift-module`'s")]

mod allocation;
mod arithmetic;
mod assembler;
mod emit;
mod intrinsics;

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use cranelift_codegen::{Context, ir};
use cranelift_frontend::FunctionBuilderContext;
use cranelift_module::{FuncId, Module, ModuleResult, default_libcall_names};
use picache::Engine;
use picache_cranelift::{Definition, JITBuilder, JITModule};
use rustc_hash::FxHashMap;

pub use assembler::Assembler;

use crate::memory::stack_position;
use crate::tree::{Function, Kind, Shortcut};
use crate::value::{Value, WORD, slot_offset};
use crate::vm::{fail, vm};

pub struct Jit {
    module: RefCell<JITModule>,
    /// Kept between compilations for the sake of their buffers.
    spare_contexts: Cell<Option<Box<(Context, FunctionBuilderContext)>>>,
    /// For each arity, code that calls an address with the arguments in an array.
    invokers: RefCell<FxHashMap<usize, usize>>,
    /// The methods and blocks that have been compiled.
    functions: RefCell<FxHashMap<FuncId, &'static Function>>,
    time: Cell<Duration>,
}

impl Jit {
    /// A compiler whose code goes into `engine`, and so can call that engine's sites.
    pub fn new(engine: &Engine) -> Result<Jit, String> {
        let flags = [
            ("opt_level", "speed"),
            ("unwind_info", "false"),
            ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
            // A stack trace follows them.
            ("preserve_frame_pointers", "true"),
        ];
        let builder = JITBuilder::with_flags(&flags, default_libcall_names());
        let mut builder = builder.map_err(|error| error.to_string())?;
        builder.engine(engine.clone());
        Ok(Jit {
            module: RefCell::new(JITModule::new(builder)),
            spare_contexts: Cell::default(),
            invokers: RefCell::default(),
            functions: RefCell::default(),
            time: Cell::default(),
        })
    }

    /// The function's machine code, compiled now if there is none yet.
    pub fn code(&self, function: &'static Function) -> usize {
        if let Some(code) = function.code.get() {
            return code;
        }
        let id = match frameless(function) {
            Some(bytes) => self.define(function.arity, |module, id| {
                module.define_function_bytes(id, 1, &bytes, &[])
            }),
            None => self.compile(function.arity, |asm, arguments| match &function.kind {
                Kind::Source(source) => emit::function(asm, function, source, arguments),
                Kind::Intrinsic(which, rest) => intrinsics::emit(asm, *which, *rest, arguments),
                Kind::Native(_) => unreachable!("a native function always has code"),
            }),
        };
        self.functions.borrow_mut().insert(id, function);
        let code = self.address(id);
        function.code.set(Some(code));
        code
    }

    /// Compiles a C function from `arity` words to one word.
    fn compile(&self, arity: usize, body: impl FnOnce(&mut Assembler, &[ir::Value])) -> FuncId {
        let started = Instant::now();
        let time_before = self.time.get();
        let fresh = || Box::new((Context::new(), FunctionBuilderContext::new()));
        let mut contexts = self.spare_contexts.take().unwrap_or_else(fresh);
        let (context, builder_context) = &mut *contexts;
        let (mut asm, arguments) =
            Assembler::new(&self.module, &mut context.func, builder_context, arity);
        body(&mut asm, &arguments);
        asm.finish();

        let id = self.define(arity, |module, id| module.define_function(id, context));
        context.clear();
        self.spare_contexts.set(Some(contexts));
        self.time.set(time_before + started.elapsed());
        id
    }

    /// Declares a C function from `arity` words to one word, has `define` define it, and finalizes it.
    fn define(
        &self,
        arity: usize,
        define: impl FnOnce(&mut JITModule, FuncId) -> ModuleResult<()>,
    ) -> FuncId {
        let mut module = self.module.borrow_mut();
        let signature = assembler::signature(module.isa().default_call_conv(), arity, 1);
        let outcome = module.declare_anonymous_function(&signature).and_then(|id| {
            define(&mut module, id)?;
            module.finalize_definitions()?;
            Ok(id)
        });
        outcome.unwrap_or_else(|error| fail(format!("cannot compile a method: {error}")))
    }

    fn address(&self, id: FuncId) -> usize {
        self.module.borrow().get_finalized_function(id) as usize
    }

    /// Compiles a function that passes its arguments on to the code that `find` gives.
    pub fn forwarder(
        &self,
        arity: usize,
        find: impl FnOnce(&mut Assembler, ir::Value) -> ir::Value,
    ) -> usize {
        self.address(self.compile(arity, |asm, arguments| {
            let code = find(asm, arguments[0]);
            let result = asm.call_indirect(code, arguments);
            asm.return_(result);
        }))
    }

    /// Calls machine code from Rust.
    ///
    /// # Safety
    /// `code` must be that of a function for this receiver and this many arguments.
    pub unsafe fn invoke(&self, code: usize, operands: &[Value]) -> Value {
        if stack_position() < vm().stack_limit() {
            fail("stack overflow in a reflective send".into());
        }
        let arity = operands.len();
        let invoker = *self.invokers.borrow_mut().entry(arity).or_insert_with(|| {
            self.address(self.compile(2, |asm, arguments| {
                let load = |index| asm.load(arguments[1], (index * WORD) as i32);
                let operands: Vec<ir::Value> = (0..arity).map(load).collect();
                let result = asm.call_indirect(arguments[0], &operands);
                asm.return_(result);
            }))
        });
        // SAFETY: the invoker was compiled with this signature, and reads `arity` values.
        let invoker: extern "C" fn(usize, *const Value) -> Value =
            unsafe { std::mem::transmute(invoker) };
        invoker(code, operands.as_ptr())
    }

    /// Whether `address` is in code that was compiled here.
    pub fn is_generated(&self, address: usize) -> bool {
        self.module.borrow().definition_at(address).is_some()
    }

    /// The method or block whose code `address` is in.
    pub fn function_at(&self, address: usize) -> Option<&'static Function> {
        let id = self.module.borrow().definition_at(address)?.function();
        self.functions.borrow().get(&id).copied()
    }

    pub fn report(&self) -> String {
        let module = self.module.borrow();
        let functions = self.functions.borrow();
        let definitions = functions.keys().filter_map(|&id| module.definition(id));
        let size = definitions.map(Definition::size).sum::<usize>() >> 10;
        let milliseconds = self.time.get().as_millis();
        format!("compiled: {} functions, {size} KiB, {milliseconds} ms\n", functions.len())
    }
}

/// On x86-64 Cranelift gives even a getter a frame. That would handicap the data cache, which
/// calls the getters, setters and constant methods that picache answers in a stub.
fn frameless(function: &Function) -> Option<Vec<u8>> {
    const LOAD_RESULT_FROM_RECEIVER: &[u8] = &[0x48, 0x8B, 0x87];
    const STORE_ARGUMENT_IN_RECEIVER: &[u8] = &[0x48, 0x89, 0xB7];
    const RETURN_RECEIVER: &[u8] = &[0x48, 0x89, 0xF8, 0xC3];
    const SET_RESULT: &[u8] = &[0x48, 0xB8];
    const RETURN: &[u8] = &[0xC3];
    let bytes = match function.shortcut().filter(|_| cfg!(target_arch = "x86_64"))? {
        Shortcut::Field(index) => {
            [LOAD_RESULT_FROM_RECEIVER, &slot_offset(index).to_le_bytes(), RETURN].concat()
        }
        Shortcut::SetField(index) => {
            [STORE_ARGUMENT_IN_RECEIVER, &slot_offset(index).to_le_bytes(), RETURN_RECEIVER]
                .concat()
        }
        Shortcut::Constant(value) => [SET_RESULT, &value.bits().to_le_bytes(), RETURN].concat(),
    };
    Some(bytes)
}
