//! The two modules behind one trait, and the programs that both compile.

use cranelift_codegen::Context;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AbiParam, InstBuilder, Signature};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{FuncId, Module, default_libcall_names};
use fastrand::Rng;

pub type Ours = picache_cranelift::JITModule;
pub type Theirs = cranelift_jit::JITModule;
pub type Unary = extern "C" fn(i64) -> i64;

/// What the two modules have in common beyond [`Module`].
pub trait Jit: Module + Sized {
    /// An empty module, with the verifier off and this level of optimisation.
    fn open(opt_level: &str) -> Self;
    fn finalize(&mut self);
    fn pointer(&self, id: FuncId) -> Unary;
    /// # Safety
    /// Its functions are not used again.
    unsafe fn free(self);
}

macro_rules! jit {
    ($package:ident) => {
        impl Jit for $package::JITModule {
            fn open(opt_level: &str) -> Self {
                let flags = [("opt_level", opt_level), ("enable_verifier", "false")];
                Self::new(
                    $package::JITBuilder::with_flags(&flags, default_libcall_names()).unwrap(),
                )
            }

            fn finalize(&mut self) {
                self.finalize_definitions().unwrap();
            }

            fn pointer(&self, id: FuncId) -> Unary {
                // SAFETY: every function here has this signature.
                unsafe { std::mem::transmute::<*const u8, Unary>(self.get_finalized_function(id)) }
            }

            unsafe fn free(self) {
                // SAFETY: the caller vouches for the functions.
                unsafe { self.free_memory() }
            }
        }
    };
}
jit!(cranelift_jit);
jit!(picache_cranelift);

/// A function from a word to a word: some arithmetic, and calls spread through it.
#[derive(Clone)]
pub struct Body {
    pub operations: usize,
    /// The number of each function that it calls, in order.
    pub callees: Vec<usize>,
    pub seed: u64,
}

/// The buffers that a compiler keeps from one function to the next.
pub struct Compiler {
    context: Context,
    scratch: FunctionBuilderContext,
}

fn signature(module: &impl Module) -> Signature {
    let mut signature = module.make_signature();
    signature.params.push(AbiParam::new(I64));
    signature.returns.push(AbiParam::new(I64));
    signature
}

/// Declares `count` functions. Those of a new module are numbered from zero.
pub fn declare(module: &mut impl Module, count: usize) -> Vec<FuncId> {
    let signature = signature(module);
    (0..count).map(|_| module.declare_anonymous_function(&signature).unwrap()).collect()
}

impl Compiler {
    pub fn new() -> Compiler {
        Compiler { context: Context::new(), scratch: FunctionBuilderContext::new() }
    }

    pub fn define(&mut self, module: &mut impl Module, id: FuncId, body: &Body) {
        let rng = &mut Rng::with_seed(body.seed);
        self.context.clear();
        self.context.func.signature = signature(module);
        let mut builder = FunctionBuilder::new(&mut self.context.func, &mut self.scratch);
        let block = builder.create_block();
        builder.append_block_params_for_function_params(block);
        builder.switch_to_block(block);
        let argument = builder.block_params(block)[0];

        // Each call and each operation takes the argument, so that none waits for another's result.
        let mut steps = Vec::from_iter(body.callees.iter().map(Some));
        steps.resize(steps.len() + body.operations, None);
        rng.shuffle(&mut steps);
        let mut sum = argument;
        for step in steps {
            let term = match step {
                Some(&callee) => {
                    let callee =
                        module.declare_func_in_func(FuncId::from_u32(callee as u32), builder.func);
                    let call = builder.ins().call(callee, &[argument]);
                    builder.inst_results(call)[0]
                }
                None => {
                    let bits = rng.u32(2..24);
                    builder.ins().bxor_imm_u(argument, rng.i64(1..1 << bits))
                }
            };
            sum = builder.ins().iadd(sum, term);
        }
        builder.ins().return_(&[sum]);
        builder.seal_all_blocks();
        builder.finalize(module.target_config());
        module.define_function(id, &mut self.context).unwrap();
    }
}
