//! Translates a function's bytecode, one instruction at a time. Every register stays in the frame, so
//! the collector needs no maps, and the interpreter can hand over a frame at any loop.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::masm::{
    ARGUMENT, Condition, DATA, FRAME, FloatOp, FloatTest, Label, Masm, Mem, NUMBER_TAG, RECEIVER,
    RESULT, Register, SPARE, TEMP,
};
use crate::bytecode::{Arithmetic, Comparison, Op, Reg};
use crate::dispatch::{Dispatch, SiteUse};
use crate::heap::value::{SIZE, Value, word};
use crate::syntax::{FunctionKind, Name};
use crate::vm::{Code, Vm};

pub struct Compiled {
    pub masm: Masm,
    pub call: Label,
    pub construct: Label,
    /// The index of each loop's first instruction, with an entry that goes there.
    pub loops: Vec<(usize, Label)>,
}

/// What a register is sure to hold, from the code since the last label.
#[derive(Clone, Copy)]
enum Known {
    Number,
    Constant(Value),
}

struct Compiler<'a, D: Dispatch> {
    vm: &'a mut Vm<D>,
    function: Code<D>,
    masm: Masm,
    /// By the index of each instruction that is jumped to.
    labels: BTreeMap<u32, Label>,
    known: FxHashMap<Reg, Known>,
    /// The register that `RESULT` has a copy of.
    in_result: Option<Reg>,
}

pub fn compile<D: Dispatch>(vm: &mut Vm<D>, function: Code<D>) -> Compiled {
    let mut masm = Masm::new(&raw const *vm as usize, vm.dispatch.code_builder());
    let (mut labels, mut loops) = (BTreeMap::new(), Vec::new());
    for op in &function.code {
        if let Op::Loop { to } = *op {
            let start = *labels.entry(to).or_insert_with(|| masm.label());
            let entry = masm.cold(move |masm| {
                masm.entry();
                open_frame(masm);
                masm.jump(start);
            });
            loops.push((to as usize, entry));
        }
    }
    let known = FxHashMap::default();
    let mut compiler = Compiler { vm, function, masm, labels, known, in_result: None };
    let construct = compiler.masm.here();
    if function.kind == FunctionKind::Initializer {
        compiler.instantiate();
    }
    let call = compiler.prologue();
    for (index, op) in function.code.iter().enumerate() {
        compiler.masm.instruction = index;
        if let Some(&label) = compiler.labels.get(&(index as u32)) {
            compiler.masm.bind(label);
            compiler.known.clear();
            compiler.in_result = None;
        }
        compiler.instruction(op);
    }
    Compiled { masm: compiler.masm, call, construct, loops }
}

fn home(register: Reg) -> Mem {
    Mem(FRAME, 8 * i32::from(register))
}

fn open_frame(masm: &mut Masm) {
    masm.push_frame();
    masm.copy(FRAME, ARGUMENT);
}

fn call_slow_path(masm: &mut Masm, routine: usize) {
    masm.call(routine);
    masm.note_return();
}

fn jump_if_truthy(masm: &mut Masm, value: Register, when: bool, to: Label) {
    let condition = if when { Condition::Above } else { Condition::NotAbove };
    masm.jump_if_small(value, condition, Value::FALSE.0, to);
}

impl<D: Dispatch> Compiler<'_, D> {
    /// As `Vm::instantiate`, which it leaves to collect.
    fn instantiate(&mut self) {
        let (function, routine) = (self.function, self.vm.jit.routines.construct);
        let masm = &mut self.masm;
        let is_full = masm.cold(move |masm| {
            if !function.needs_closure() {
                masm.constant(DATA, function.prototype.0);
            }
            masm.jump_far(routine);
        });
        masm.entry();
        // These are inside the VM, so they need no spare register.
        let top = masm.address(&self.vm.heap.top, SPARE);
        let limit = masm.address(&self.vm.heap.limit, SPARE);
        masm.load(TEMP, Mem(RECEIVER, word(0)));
        masm.load(RESULT, top);
        masm.load32(SPARE, Mem(TEMP, SIZE));
        masm.add(SPARE, RESULT);
        masm.jump_if(SPARE, Condition::Above, limit, is_full);
        masm.store(top, SPARE);
        masm.load(TEMP, Mem(TEMP, 0));
        masm.store(Mem(RESULT, 0), TEMP);
        masm.constant(TEMP, Value::NIL.0);
        masm.store(Mem(RESULT, word(0)), TEMP);
        masm.store(Mem(ARGUMENT, 0), RESULT);
    }

    fn prologue(&mut self) -> Label {
        let (masm, routine) = (&mut self.masm, self.vm.jit.overflow);
        let entry = masm.entry();
        if self.function.code.iter().any(|op| matches!(op, Op::Call { .. })) {
            let overflow = masm.cold(move |masm| masm.jump_far(routine));
            let limit = masm.address(&self.vm.stack_limit, SPARE);
            masm.jump_if(ARGUMENT, Condition::Above, limit, overflow);
        }
        open_frame(masm);
        if self.function.needs_closure() {
            masm.store(home(self.function.closure_register()), DATA);
        }
        entry
    }

    fn label(&mut self, index: u32) -> Label {
        *self.labels.entry(index).or_insert_with(|| self.masm.label())
    }

    fn read(&mut self, to: Register, register: Reg) {
        match self.known.get(&register) {
            _ if self.in_result == Some(register) && to == RESULT => {}
            _ if self.in_result == Some(register) => self.masm.copy(to, RESULT),
            Some(Known::Constant(value)) => self.masm.constant(to, value.0),
            _ => self.masm.load(to, home(register)),
        }
        if to == RESULT {
            self.in_result = Some(register);
        }
    }

    /// Stores `RESULT`.
    fn write(&mut self, register: Reg, known: Option<Known>) {
        self.masm.store(home(register), RESULT);
        self.in_result = Some(register);
        self.known.remove(&register);
        self.known.extend(known.map(|known| (register, known)));
    }

    fn is_number(&self, register: Reg) -> bool {
        self.known.get(&register).is_some_and(|known| match known {
            Known::Number => true,
            Known::Constant(value) => value.as_number().is_some(),
        })
    }

    /// Out of line: takes the slow path, and goes on with `then`.
    fn cold_slow_path(&mut self, then: impl FnOnce(&mut Masm) + 'static) -> Label {
        let routine = self.vm.jit.routines.slow;
        self.masm.cold(move |masm| {
            call_slow_path(masm, routine);
            then(masm);
        })
    }

    /// Out of line: a slow path that only reports an error.
    fn cold_error(&mut self) -> Label {
        self.cold_slow_path(|_| {})
    }

    fn unbox(&mut self, float: u8, register: Reg, otherwise: Label) {
        self.read(TEMP, register);
        if !self.is_number(register) {
            self.masm.jump_if_any(false, TEMP, NUMBER_TAG, otherwise);
        }
        self.masm.unbox(float, TEMP);
    }

    fn arithmetic(&mut self, op: FloatOp, Arithmetic { dst, left, right }: Arithmetic) {
        let done = self.masm.label();
        let otherwise = self.cold_slow_path(move |masm| masm.jump(done));
        self.unbox(0, left, otherwise);
        self.unbox(1, right, otherwise);
        self.masm.arithmetic(op);
        self.masm.bind(done);
        let may_be_text =
            matches!(op, FloatOp::Add) && !self.is_number(left) && !self.is_number(right);
        self.write(dst, (!may_be_text).then_some(Known::Number));
    }

    fn compare(&mut self, test: FloatTest, Comparison { left, right, when, to }: Comparison) {
        let to = self.label(to);
        if test == FloatTest::Equal
            && let Some(&Known::Constant(it @ (Value::NIL | Value::TRUE | Value::FALSE))) =
                self.known.get(&right)
        {
            self.read(RESULT, left);
            let condition = if when { Condition::Equal } else { Condition::NotEqual };
            return self.masm.jump_if_small(RESULT, condition, it.0, to);
        }
        let done = self.masm.label();
        let otherwise = self.cold_slow_path(move |masm| {
            jump_if_truthy(masm, RESULT, when, to);
            masm.jump(done);
        });
        self.unbox(0, left, otherwise);
        self.unbox(1, right, otherwise);
        self.masm.jump_if_floats(test, when, to);
        self.masm.bind(done);
        self.in_result = None;
    }

    /// A global's place, after a check that it is defined unless that is so already.
    fn global(&mut self, name: Name) -> Mem {
        let global = &self.vm.globals[name as usize];
        let place = self.masm.address(global, SPARE);
        if *global == Value::UNDEFINED {
            let error = self.cold_error();
            self.masm.load(TEMP, place);
            self.masm.jump_if_small(TEMP, Condition::Equal, Value::UNDEFINED.0, error);
        }
        place
    }

    fn site(&mut self, site: &'static D::Site, receiver: Reg) {
        let note = self.function.notes[self.masm.instruction];
        let selector = note.selector.expect("a site's selector");
        let constant_global = note.callee.filter(|&name| !self.vm.is_variable[name as usize]);
        self.read(RECEIVER, receiver);
        self.vm.dispatch.emit_site(&mut self.masm, SiteUse { site, selector, constant_global });
        self.in_result = None;
    }

    fn instruction(&mut self, op: &'static Op<D::Site>) {
        match *op {
            Op::Constant { dst, value } => {
                self.masm.constant(RESULT, value.0);
                self.write(dst, Some(Known::Constant(value)));
            }
            Op::Move { dst, src } => {
                self.read(RESULT, src);
                self.write(dst, self.known.get(&src).copied());
            }
            Op::GetGlobal { dst, name } => {
                let global = self.global(name);
                self.masm.load(RESULT, global);
                self.write(dst, None);
            }
            Op::SetGlobal { src, name } => {
                self.read(RESULT, src);
                let global = self.global(name);
                self.masm.store(global, RESULT);
            }
            Op::Load { dst, object, offset } => {
                self.read(RESULT, object);
                self.masm.load(RESULT, Mem(RESULT, offset));
                self.write(dst, None);
            }
            Op::SetCell { cell, src } => {
                self.read(TEMP, cell);
                self.read(RESULT, src);
                self.masm.store(Mem(TEMP, word(0)), RESULT);
            }
            Op::Add(operands) => self.arithmetic(FloatOp::Add, operands),
            Op::Subtract(operands) => self.arithmetic(FloatOp::Subtract, operands),
            Op::Multiply(operands) => self.arithmetic(FloatOp::Multiply, operands),
            Op::Divide(operands) => self.arithmetic(FloatOp::Divide, operands),
            Op::Negate { dst, src } => {
                let error = self.cold_error();
                self.unbox(0, src, error);
                self.masm.constant(TEMP, Value::number(-1.0).0);
                self.masm.unbox(1, TEMP);
                self.masm.arithmetic(FloatOp::Multiply);
                self.write(dst, Some(Known::Number));
            }
            Op::Jump { to } | Op::Loop { to } => {
                let to = self.label(to);
                self.masm.jump(to);
            }
            Op::JumpIfTruthy { src, when, to } => {
                let to = self.label(to);
                self.read(RESULT, src);
                jump_if_truthy(&mut self.masm, RESULT, when, to);
            }
            Op::JumpIfEqual(operands) => self.compare(FloatTest::Equal, operands),
            Op::JumpIfLess(operands) => self.compare(FloatTest::Less, operands),
            Op::JumpIfLessEqual(operands) => self.compare(FloatTest::LessEqual, operands),
            Op::Get { dst, object, ref site } => {
                self.site(site, object);
                self.write(dst, None);
            }
            Op::Set { object, src, ref site } => {
                self.read(ARGUMENT, src);
                self.site(site, object);
            }
            Op::Call { dst, frame, keyed, ref site } => {
                self.masm.load_address(ARGUMENT, home(frame));
                self.site(site, keyed);
                self.known.retain(|&register, _| register < frame);
                self.write(dst, None);
            }
            Op::Return { src } => {
                self.read(RESULT, src);
                self.masm.pop_frame();
                self.masm.ret();
            }
            Op::DefineGlobal { .. } | Op::Print { .. } => {
                call_slow_path(&mut self.masm, self.vm.jit.routines.slow);
                self.in_result = None;
            }
            Op::NewCell { dst, .. }
            | Op::NewClosure { dst, .. }
            | Op::NewClass { dst, .. }
            | Op::BindSuper { dst, .. } => {
                call_slow_path(&mut self.masm, self.vm.jit.routines.slow);
                self.write(dst, None);
            }
        }
    }
}
