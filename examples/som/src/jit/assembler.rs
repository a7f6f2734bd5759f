//! Cranelift's function builder, narrowed to what this VM needs: words, and C calls on words.

use std::cell::RefCell;
use std::sync::Arc;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, Function, InstBuilder, MemFlagsData, Signature, TrapCode, Value,
};
use cranelift_codegen::isa::{CallConv, TargetFrontendConfig};
use cranelift_frontend::{FuncInstBuilder, FunctionBuilder, FunctionBuilderContext};
use cranelift_module::Module;
use picache::Site;
use picache_cranelift::JITModule;

use crate::tree::Message;
use crate::value::Key;

pub struct Assembler<'a> {
    pub builder: FunctionBuilder<'a>,
    /// It is borrowed only for a moment at a time, since emitting one function may compile another.
    module: &'a RefCell<JITModule>,
    target: TargetFrontendConfig,
}

impl<'a> Assembler<'a> {
    /// Starts a function, and gives its arguments.
    pub fn new(
        module: &'a RefCell<JITModule>,
        function: &'a mut Function,
        context: &'a mut FunctionBuilderContext,
        arity: usize,
    ) -> (Self, Vec<Value>) {
        let target = module.borrow().target_config();
        function.signature = signature(target.default_call_conv, arity, 1);
        let mut builder = FunctionBuilder::new(function, context);
        let entry = builder.create_block();
        builder.append_block_params_for_function_params(entry);
        builder.switch_to_block(entry);
        let arguments = builder.block_params(entry).to_vec();
        (Assembler { builder, module, target }, arguments)
    }

    pub fn finish(mut self) {
        self.builder.seal_all_blocks();
        self.builder.finalize(self.target);
    }

    pub fn ins(&mut self) -> FuncInstBuilder<'_, 'a> {
        self.builder.ins()
    }

    /// A new block, which is cold if the current one is.
    pub fn block(&mut self) -> Block {
        if self.is_cold(self.builder.current_block()) {
            self.cold_block()
        } else {
            self.builder.create_block()
        }
    }

    fn is_cold(&self, block: Option<Block>) -> bool {
        block.is_some_and(|block| self.builder.func.layout.is_cold(block))
    }

    pub fn cold_block(&mut self) -> Block {
        let block = self.builder.create_block();
        self.builder.set_cold_block(block);
        block
    }

    /// A block where paths meet, each bringing a word.
    pub fn join_block(&mut self) -> Block {
        let block = self.block();
        self.builder.append_block_param(block, I64);
        block
    }

    pub fn enter(&mut self, block: Block) {
        self.builder.switch_to_block(block);
    }

    pub fn enter_join(&mut self, join: Block) -> Value {
        self.enter(join);
        self.builder.block_params(join)[0]
    }

    pub fn jump(&mut self, block: Block) {
        self.ins().jump(block, &[]);
    }

    pub fn jump_with(&mut self, join: Block, word: Value) {
        self.ins().jump(join, &[word.into()]);
    }

    pub fn branch(&mut self, condition: Value, then: Block, otherwise: Block) {
        // Cranelift would split an edge from cold to hot code with a block in the hot path.
        let from_cold = self.is_cold(self.builder.current_block());
        let targets = [then, otherwise];
        let hops = targets.map(|to| match from_cold && !self.is_cold(Some(to)) {
            true => self.cold_block(),
            false => to,
        });
        self.ins().brif(condition, hops[0], &[], hops[1], &[]);
        for (hop, target) in hops.into_iter().zip(targets).filter(|(hop, target)| hop != target) {
            self.enter(hop);
            self.jump(target);
        }
    }

    /// Goes on if `condition` is not zero.
    pub fn require(&mut self, condition: Value, otherwise: Block) {
        let next = self.block();
        self.branch(condition, next, otherwise);
        self.enter(next);
    }

    /// Goes on if `condition` is zero.
    pub fn forbid(&mut self, condition: Value, otherwise: Block) {
        let next = self.block();
        self.branch(condition, otherwise, next);
        self.enter(next);
    }

    pub fn return_(&mut self, word: Value) {
        self.ins().return_(&[word]);
    }

    pub fn word(&mut self, word: u64) -> Value {
        self.ins().iconst(I64, word as i64)
    }

    pub fn address(&mut self, address: usize) -> Value {
        self.word(address as u64)
    }

    pub fn equals(&mut self, value: Value, word: u64) -> Value {
        self.ins().icmp_imm_u(IntCC::Equal, value, word as i64)
    }

    pub fn load(&mut self, base: Value, offset: i32) -> Value {
        self.ins().load(I64, MemFlagsData::trusted(), base, offset)
    }

    pub fn load32(&mut self, base: Value, offset: i32) -> Value {
        self.ins().load(I32, MemFlagsData::trusted(), base, offset)
    }

    pub fn store(&mut self, word: Value, base: Value, offset: i32) {
        self.ins().store(MemFlagsData::trusted(), word, base, offset);
    }

    /// Not zero for a small integer.
    pub fn tag(&mut self, value: Value) -> Value {
        self.ins().band_imm_u(value, 1)
    }

    /// The 32-bit key of a message's receiver.
    pub fn key(&mut self, message: Message, receiver: Value) -> Value {
        if message.receiver_is_object {
            return self.load32(receiver, 0);
        }
        let (small, join) = (self.cold_block(), self.block());
        self.builder.append_block_param(join, I32);
        let tag = self.tag(receiver);
        self.forbid(tag, small);
        let key = self.load32(receiver, 0);
        self.jump_with(join, key);
        self.enter(small);
        let key = self.ins().iconst(I32, i64::from(Key::SMALL_INTEGER.0));
        self.jump_with(join, key);
        self.enter_join(join)
    }

    /// Calls through a site.
    pub fn send(&mut self, site: Arc<Site>, operands: &[Value]) -> Value {
        let signature = self.signature(operands.len(), 1);
        let callee =
            self.module.borrow_mut().declare_send_in_func(site, &signature, self.builder.func);
        let call = self.ins().call(callee.expect("a send with the C convention"), operands);
        self.builder.inst_results(call)[0]
    }

    pub fn call_indirect(&mut self, code: Value, arguments: &[Value]) -> Value {
        self.call_with_results(code, arguments, 1)[0]
    }

    /// Calls through a register, since Rust's code is out of range of a direct call.
    pub fn call_rust(&mut self, function: *const (), arguments: &[Value]) -> Value {
        let code = self.address(function as usize);
        self.call_indirect(code, arguments)
    }

    /// Calls a Rust function that ends the program.
    pub fn fail(&mut self, function: *const (), arguments: &[Value]) {
        self.call_rust(function, arguments);
        self.ins().trap(TrapCode::unwrap_user(1));
    }

    pub fn call_with_results(
        &mut self,
        code: Value,
        arguments: &[Value],
        count: usize,
    ) -> &[Value] {
        let signature = self.builder.import_signature(self.signature(arguments.len(), count));
        let call = self.ins().call_indirect(signature, code, arguments);
        self.builder.inst_results(call)
    }

    fn signature(&self, arguments: usize, results: usize) -> Signature {
        signature(self.target.default_call_conv, arguments, results)
    }
}

pub fn signature(call_conv: CallConv, arguments: usize, results: usize) -> Signature {
    Signature {
        params: vec![AbiParam::new(I64); arguments],
        returns: vec![AbiParam::new(I64); results],
        call_conv,
    }
}
