use cranelift_codegen::ir::{AbiParam, InstBuilder, types::I64};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{FuncId, Linkage, Module, default_libcall_names};
use picache_cranelift::{JITBuilder, JITModule};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Defines the function as `return number`, just as for cranelift-jit.
fn define(module: &mut JITModule, id: FuncId, number: i64) -> Result<()> {
    let mut context = module.make_context();
    context.func.signature.returns.push(AbiParam::new(I64));
    let mut scratch = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let block = builder.create_block();
    builder.switch_to_block(block);
    let value = builder.ins().iconst(I64, number);
    builder.ins().return_(&[value]);
    builder.seal_all_blocks();
    builder.finalize(module.target_config());
    module.define_function(id, &mut context)?;
    Ok(module.finalize_definitions()?)
}

fn main() -> Result<()> {
    let mut module = JITModule::new(JITBuilder::new(default_libcall_names())?);
    let mut signature = module.make_signature();
    signature.returns.push(AbiParam::new(I64));
    let id = module.declare_function("answer", Linkage::Export, &signature)?;
    define(&mut module, id, 41)?;
    let pointer = module.get_finalized_function(id);
    // SAFETY: that is its signature.
    let answer: extern "C" fn() -> i64 = unsafe { std::mem::transmute(pointer) };
    assert_eq!(answer(), 41);

    // Other threads could be calling it meanwhile.
    module.prepare_for_function_redefine(id)?;
    define(&mut module, id, 42)?;
    println!("the same pointer now answers {}", answer());

    let epoch = module.epoch()?;
    // SAFETY: no thread has been in the old definition since the epoch.
    unsafe { module.reclaim(epoch) }?;
    Ok(())
}
