//! Short ways to make modules and functions of words.

use std::process::{Command, Output};

use cranelift_codegen::Context;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AbiParam, FuncRef, InstBuilder, Signature, Value};
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::settings::{self, Configurable};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{FuncId, Linkage, Module, ModuleError, ModuleResult, default_libcall_names};
use picache::Engine;
use picache_cranelift::{Error, JITBuilder, JITModule};

/// A function from a word to a word.
pub type Unary = extern "C" fn(i64) -> i64;

/// One way to set up a module.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    Default,
    Optimised,
    SingleThreaded,
    PositionIndependent,
    /// Functions are aligned more than any block is.
    Aligned,
    /// On aarch64, code memory enforces landing pads.
    Guarded,
    /// As `Guarded`, and functions sign their return addresses.
    Signed,
}

impl Setup {
    pub fn all() -> Vec<Setup> {
        use Setup::*;
        let mut all = vec![Default, Optimised, SingleThreaded, PositionIndependent, Aligned];
        if cfg!(target_arch = "aarch64") {
            all.extend([Guarded, Signed]);
        }
        all
    }

    pub fn builder(self) -> JITBuilder {
        println!("{self:?}");
        let mut builder = JITBuilder::with_isa(self.isa(&[]), default_libcall_names());
        builder.engine(self.engine());
        builder
    }

    pub fn module(self) -> JITModule {
        JITModule::new(self.builder())
    }

    pub fn engine(self) -> Engine {
        let options = match self {
            // SAFETY: no test with this setup starts a thread.
            Setup::SingleThreaded => unsafe { Engine::builder().single_threaded() },
            Setup::Guarded | Setup::Signed => Engine::builder().branch_protection(true),
            _ => Engine::builder(),
        };
        options.build().unwrap()
    }

    /// The host's ISA with the setup's flags, and `more`.
    pub fn isa(self, more: &[(&str, &str)]) -> OwnedTargetIsa {
        let mut flags = settings::builder();
        let own = match self {
            Setup::Optimised => Some(("opt_level", "speed")),
            Setup::PositionIndependent => Some(("is_pic", "true")),
            Setup::Aligned => Some(("log2_min_function_alignment", "8")),
            _ => None,
        };
        // Tail calls and `get_return_address` need frame pointers.
        for (name, value) in own.iter().chain(&[("preserve_frame_pointers", "true")]).chain(more) {
            flags.set(name, value).unwrap();
        }
        let mut isa = cranelift_native::builder().unwrap();
        if self == Setup::Signed {
            isa.enable("sign_return_address").unwrap();
        }
        isa.finish(settings::Flags::new(flags)).unwrap()
    }
}

/// The C convention's signature from `arity` words to one.
pub fn words(module: &impl Module, arity: usize) -> Signature {
    let mut signature = module.make_signature();
    signature.params = vec![AbiParam::new(I64); arity];
    signature.returns.push(AbiParam::new(I64));
    signature
}

/// Declares a [`Unary`].
pub fn declare(module: &mut impl Module, name: &str) -> FuncId {
    let signature = words(module, 1);
    module.declare_function(name, Linkage::Local, &signature).unwrap()
}

/// A function that is being written.
pub struct Body<'a, M> {
    pub module: &'a mut M,
    pub builder: FunctionBuilder<'a>,
    pub arguments: Vec<Value>,
}

impl<M: Module> Body<'_, M> {
    pub fn import(&mut self, id: FuncId) -> FuncRef {
        self.module.declare_func_in_func(id, self.builder.func)
    }

    pub fn call_ref(&mut self, callee: FuncRef, arguments: &[Value]) -> Value {
        let call = self.builder.ins().call(callee, arguments);
        self.builder.inst_results(call)[0]
    }

    pub fn call(&mut self, id: FuncId, argument: Value) -> Value {
        let callee = self.import(id);
        self.call_ref(callee, &[argument])
    }

    pub fn plus(&mut self, value: Value, number: i64) -> Value {
        let number = self.builder.ins().iconst(I64, number);
        self.builder.ins().iadd(value, number)
    }

    pub fn return_(&mut self, value: Value) {
        self.builder.ins().return_(&[value]);
    }
}

/// The IR of the function `id`, which `write` writes and ends.
pub fn build<M: Module>(module: &mut M, id: FuncId, write: impl FnOnce(&mut Body<M>)) -> Context {
    let mut context = module.make_context();
    context.func.signature = module.declarations().get_function_decl(id).signature.clone();
    let target = module.target_config();
    let mut scratch = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let arguments = builder.block_params(entry).to_vec();
    let mut body = Body { module, builder, arguments };
    write(&mut body);
    body.builder.seal_all_blocks();
    body.builder.finalize(target);
    context
}

/// Defines a function that returns what `result` makes of its first argument.
pub fn try_define<M: Module>(
    module: &mut M,
    id: FuncId,
    result: impl FnOnce(&mut Body<M>, Value) -> Value,
) -> ModuleResult<Context> {
    let mut context = build(module, id, |body| {
        let value = result(body, body.arguments[0]);
        body.return_(value);
    });
    module.define_function(id, &mut context)?;
    Ok(context)
}

#[track_caller]
pub fn define<M: Module>(
    module: &mut M,
    id: FuncId,
    result: impl FnOnce(&mut Body<M>, Value) -> Value,
) -> Context {
    try_define(module, id, result).unwrap()
}

/// Defines and finalizes `id` as adding `number`, whether or not it has a definition.
pub fn set_adder(module: &mut JITModule, id: FuncId, number: i64) {
    if module.definition(id).is_some() {
        module.prepare_for_function_redefine(id).unwrap();
    }
    define(module, id, |body, x| body.plus(x, number));
    module.finalize_definitions().unwrap();
}

/// Defines and finalizes a function that applies `callee` sixteen times, with calls at every alignment.
pub fn chain(module: &mut JITModule, callee: FuncId) -> FuncId {
    let signature = words(module, 1);
    let id = module.declare_anonymous_function(&signature).unwrap();
    define(module, id, |body, mut x| {
        for index in 0..16 {
            // Each of these takes an odd number of bytes on x86-64.
            for _ in 0..index % 4 {
                body.builder.ins().fence();
            }
            x = body.call(callee, x);
        }
        x
    });
    module.finalize_definitions().unwrap();
    id
}

pub fn unary_at(address: *const u8) -> Unary {
    // SAFETY: the tests give only the addresses of such functions, and call them only while they last.
    unsafe { std::mem::transmute::<*const u8, Unary>(address) }
}

pub fn unary(module: &JITModule, id: FuncId) -> Unary {
    unary_at(module.get_finalized_function(id))
}

/// Takes an epoch and reclaims it. No other thread may be running the module's code.
pub fn reclaim(module: &mut JITModule) {
    let epoch = module.epoch().unwrap();
    // SAFETY: this thread is outside the module's code, and so is every other.
    unsafe { module.reclaim(epoch) }.unwrap();
}

/// The crate's own error in an outcome.
#[track_caller]
pub fn refusal<T>(outcome: ModuleResult<T>) -> Error {
    match outcome.map(drop) {
        Err(ModuleError::Backend(error)) => error.downcast().unwrap(),
        other => panic!("not refused by the module: {other:?}"),
    }
}

/// Runs `body` in a new process, for a test that ends it. Returns how that ended.
pub fn in_child(body: impl FnOnce()) -> Output {
    const CHILD: &str = "PICACHE_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        #[cfg(unix)]
        // SAFETY: the limit is valid for the call.
        unsafe {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 })
        };
        body();
        std::process::exit(0);
    }
    let binary = std::env::current_exe().unwrap();
    let emulator = std::env::var_os("PICACHE_RUNNER").filter(|_| cfg!(unix));
    let mut command = Command::new(emulator.clone().unwrap_or(binary.clone().into()));
    command.args(emulator.map(|_| binary));
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(CHILD, "1").output().unwrap()
}

/// Checks that `body` ends its process with a message that has `words`.
#[track_caller]
pub fn aborts_saying(words: &str, body: impl FnOnce()) {
    let output = in_child(body);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains(words), "{}: {message}", output.status);
}
