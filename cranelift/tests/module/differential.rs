//! Random programs give the same results here and in cranelift-jit, which cannot redefine and so is
//! given each version afresh. `PICACHE_SEEDS` is how many programs to try.

use cranelift_codegen::ir::types::{F64, I32, I64};
use cranelift_codegen::ir::{AbiParam, InstBuilder, MemFlagsData, Signature, Value};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::Switch;
use cranelift_module::{DataDescription, DataId, FuncId, Linkage, Module, default_libcall_names};
use fastrand::Rng;

use crate::support::*;

const FUNCTIONS: usize = 5;
const INPUTS: [i64; 4] = [0, 1, -77, 0x1234_5678_9abc];

extern "C" fn scramble(x: i64) -> i64 {
    x.rotate_left(7) ^ 0x5a5a
}

/// A program's declarations. A function calls only later ones, so each call ends.
struct Program {
    functions: Vec<FuncId>,
    scramble: FuncId,
    /// The address of each function.
    table: DataId,
    /// A word that the code reads and writes.
    cell: DataId,
}

impl Program {
    fn declare(module: &mut impl Module, seed: u64) -> Program {
        let rng = &mut Rng::with_seed(seed);
        let mut functions = vec![declare(module, "main")];
        for _ in 1..FUNCTIONS {
            let mut conventions = vec![module.isa().default_call_conv()];
            // On Windows a function with either of these cannot change.
            if !cfg!(windows) {
                conventions.extend([CallConv::Fast, CallConv::Tail]);
            }
            let mut signature = Signature::new(rng.choice(conventions).unwrap());
            let types = (0..rng.usize(1..14))
                .map(|index| if index > 0 && rng.u8(..4) == 0 { F64 } else { I64 });
            signature.params = types.map(AbiParam::new).collect();
            signature.returns.push(AbiParam::new(I64));
            functions.push(module.declare_anonymous_function(&signature).unwrap());
        }
        let signature = words(module, 1);
        let scramble = module.declare_function("scramble", Linkage::Import, &signature).unwrap();

        let [table, cell] =
            [false, true].map(|writable| module.declare_anonymous_data(writable, false).unwrap());
        let mut description = DataDescription::new();
        description.define_zeroinit(8 * FUNCTIONS);
        description.set_align(8);
        module.define_data(cell, &description).unwrap();
        for (index, &id) in functions.iter().enumerate() {
            let function = module.declare_func_in_data(id, &mut description);
            description.write_function_addr(8 * index as u32, function);
        }
        module.define_data(table, &description).unwrap();
        Program { functions, scramble, table, cell }
    }

    /// Defines the function at `index`, with a body that depends only on `seed`.
    fn define<M: Module>(&self, module: &mut M, index: usize, seed: u64) {
        let id = self.functions[index];
        let mut context = build(module, id, |body| {
            let mut writer =
                Writer { program: self, index, rng: Rng::with_seed(seed), values: Vec::new() };
            writer.function(body);
        });
        module.define_function(id, &mut context).unwrap();
    }
}

/// Writes one random body.
struct Writer<'a> {
    program: &'a Program,
    index: usize,
    rng: Rng,
    /// The words that have been computed on every path to here.
    values: Vec<Value>,
}

impl Writer<'_> {
    fn function<M: Module>(&mut self, body: &mut Body<M>) {
        for argument in body.arguments.clone() {
            let is_float = body.builder.func.dfg.value_type(argument) == F64;
            let word = if is_float {
                body.builder.ins().fcvt_to_sint_sat(I64, argument)
            } else {
                argument
            };
            self.values.push(word);
        }
        if self.index == 0 {
            let cell = self.address(body, self.program.cell);
            body.builder.ins().store(MemFlagsData::trusted(), self.values[0], cell, 0);
        }
        for _ in 0..self.rng.usize(..10) {
            let value = self.step(body);
            self.values.push(value);
        }
        let all = self.values.iter().copied().reduce(|a, b| body.builder.ins().iadd(a, b)).unwrap();
        self.values.push(all);

        let is_tail = |signature: &Signature| signature.call_conv == CallConv::Tail;
        match self.callee() {
            Some((_, id))
                if is_tail(&body.builder.func.signature) && is_tail(&signature_of(body, id)) =>
            {
                let mut arguments = self.arguments(body, id);
                arguments[0] = all;
                let callee = body.import(id);
                body.builder.ins().return_call(callee, &arguments);
            }
            _ => body.return_(all),
        }
    }

    fn step<M: Module>(&mut self, body: &mut Body<M>) -> Value {
        let a = self.value();
        let b = self.value();
        match (self.rng.u8(..10), self.callee()) {
            (0..3, Some((_, id))) => {
                let arguments = self.arguments(body, id);
                let callee = body.import(id);
                body.call_ref(callee, &arguments)
            }
            (kind @ 3..5, Some((index, id))) => {
                let arguments = self.arguments(body, id);
                let callee = body.import(id);
                let address = if kind == 3 {
                    body.builder.ins().func_addr(I64, callee)
                } else {
                    let table = self.address(body, self.program.table);
                    body.builder.ins().load(I64, MemFlagsData::trusted(), table, 8 * index as i32)
                };
                let signature = body.builder.func.dfg.ext_funcs[callee].signature;
                let call = body.builder.ins().call_indirect(signature, address, &arguments);
                body.builder.inst_results(call)[0]
            }
            (5, _) => body.call(self.program.scramble, a),
            (6, _) => {
                let cell = self.address(body, self.program.cell);
                let old = body.builder.ins().load(I64, MemFlagsData::trusted(), cell, 0);
                body.builder.ins().store(MemFlagsData::trusted(), a, cell, 0);
                old
            }
            // A constant like this is in a pool after the code.
            (7, _) => {
                let float = body.builder.ins().fcvt_from_sint(F64, a);
                let factor = body.builder.ins().f64const(self.rng.f64());
                let product = body.builder.ins().fmul(float, factor);
                body.builder.ins().fcvt_to_sint_sat(I64, product)
            }
            (8, _) => self.switch(body, a),
            _ => body.builder.ins().imul(a, b),
        }
    }

    /// A jump table on the low bits of `value`.
    fn switch<M: Module>(&mut self, body: &mut Body<M>, value: Value) -> Value {
        let arms = [(); 4].map(|()| body.builder.create_block());
        let join = body.builder.create_block();
        let mut switch = Switch::new();
        for (case, &arm) in (0..).zip(&arms[1..]) {
            switch.set_entry(case, arm);
        }
        let low = body.builder.ins().band_imm_u(value, 3);
        let low = body.builder.ins().ireduce(I32, low);
        switch.emit(&mut body.builder, low, arms[0]);
        for arm in arms {
            body.builder.switch_to_block(arm);
            let result = if self.rng.bool() { self.step(body) } else { self.value() };
            body.builder.ins().jump(join, &[result.into()]);
        }
        body.builder.switch_to_block(join);
        body.builder.append_block_param(join, I64)
    }

    fn value(&mut self) -> Value {
        *self.rng.choice(&self.values).unwrap()
    }

    /// A later function, with its index.
    fn callee(&mut self) -> Option<(usize, FuncId)> {
        let index = self.rng.choice(self.index + 1..FUNCTIONS)?;
        Some((index, self.program.functions[index]))
    }

    fn arguments<M: Module>(&mut self, body: &mut Body<M>, callee: FuncId) -> Vec<Value> {
        let parameters = signature_of(body, callee).params;
        let argument = |parameter: AbiParam| match parameter.value_type {
            F64 => body.builder.ins().fcvt_from_sint(F64, self.value()),
            _ => self.value(),
        };
        parameters.into_iter().map(argument).collect()
    }

    fn address<M: Module>(&self, body: &mut Body<M>, data: DataId) -> Value {
        let symbol = body.module.declare_data_in_func(data, body.builder.func);
        body.builder.ins().symbol_value(I64, symbol)
    }
}

fn signature_of<M: Module>(body: &Body<M>, id: FuncId) -> Signature {
    body.module.declarations().get_function_decl(id).signature.clone()
}

/// What cranelift-jit makes of the program whose functions have these seeds.
fn expected(seed: u64, bodies: &[u64]) -> [i64; 4] {
    let mut builder =
        cranelift_jit::JITBuilder::with_isa(Setup::Default.isa(&[]), default_libcall_names());
    builder.symbol("scramble", scramble as *const u8);
    let mut module = cranelift_jit::JITModule::new(builder);
    let program = Program::declare(&mut module, seed);
    for (index, &body) in bodies.iter().enumerate() {
        program.define(&mut module, index, body);
    }
    module.finalize_definitions().unwrap();
    let main = unary_at(module.get_finalized_function(program.functions[0]));
    let results = INPUTS.map(|input| main(input));
    // SAFETY: its code is not used again.
    unsafe { module.free_memory() };
    results
}

/// Returns whether any change to the program changed its results.
fn check(seed: u64) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let setups = Setup::all();
    let mut builder = setups[seed as usize % setups.len()].builder();
    builder.symbol("scramble", scramble as *const u8);
    let shared = picache_cranelift::JITModule::new(builder).into_shared();
    let program = std::sync::Arc::new(Program::declare(&mut *shared.lock(), seed));

    let mut bodies = [0; FUNCTIONS];
    let mut main = None;
    let mut results = Vec::new();
    for round in 0..3 {
        let mut module = shared.lock();
        for (index, &id) in program.functions.iter().enumerate() {
            if round > 0 && rng.bool() {
                continue;
            }
            let body = rng.u64(..);
            bodies[index] = body;
            if rng.u8(..4) == 0 {
                let program = std::sync::Arc::clone(&program);
                module.free_function(id).unwrap();
                let compile = move |module: &mut picache_cranelift::JITModule| {
                    program.define(module, index, body);
                    Ok(())
                };
                module.define_function_lazily(id, compile).unwrap();
            } else {
                if round > 0 {
                    module.prepare_for_function_redefine(id).unwrap();
                }
                program.define(&mut *module, index, body);
            }
        }
        module.finalize_definitions().unwrap();
        if rng.bool() {
            reclaim(&mut module);
        }
        let main = *main.get_or_insert_with(|| unary(&module, program.functions[0]));
        drop(module);
        results.push(INPUTS.map(|input| main(input)));
        assert_eq!(results[round], expected(seed, &bodies), "seed {seed}, round {round}");
    }
    // SAFETY: its code is not used again.
    unsafe { shared.into_inner().unwrap().free_memory() };
    results.iter().any(|later| *later != results[0])
}

#[test]
fn random_programs_agree_with_cranelift_jit() {
    let seeds = std::env::var("PICACHE_SEEDS").map_or(35, |count| count.parse().unwrap());
    let changed = (0..seeds).filter(|&seed| check(seed)).count() as u64;
    assert!(changed > seeds / 2, "only {changed} programs showed their redefinitions");
}
