//! The bytecode interpreter. It has only fast paths, and leaves the rest to `Vm::slow_path`.

use super::{Code, Frame, Vm};
use crate::bytecode::{Access, Op, Reg};
use crate::dispatch::{Dispatch, Target, resolve};
use crate::heap::shapes::ShapeId;
use crate::heap::value::{Value, word};

/// An interpreted function that is waiting for another.
pub struct Caller<D: Dispatch> {
    function: Code<D>,
    next: *const Op<D::Site>,
    frame: Frame,
    dst: Reg,
}

impl<D: Dispatch> Vm<D> {
    /// A miss fills the cache for next time, and takes the slow path.
    #[inline(always)]
    unsafe fn target(&mut self, site: &D::Site, access: Access, receiver: Value) -> Target {
        // SAFETY: the receiver is live.
        let shape = unsafe { receiver.shape() };
        self.dispatch.peek(site, access, shape).unwrap_or_else(|| {
            self.learn(site, shape);
            Target::Slow
        })
    }

    #[cold]
    #[inline(never)]
    fn learn(&mut self, site: &D::Site, shape: ShapeId) {
        let (shapes, program) = (&mut self.heap.shapes, self.program);
        self.dispatch.learn(site, shape, |selector| resolve(shapes, program, selector, shape));
    }

    #[inline(never)]
    pub(super) unsafe fn interpret(&mut self, mut function: Code<D>, mut frame: Frame) -> Value {
        let depth = self.callers.len();
        let mut next = function.code.as_ptr();
        // SAFETY: the module's contract. The compiler has each register written before it is read,
        // keeps jumps within a function, and ends it with a return. Targets suit their receivers.
        unsafe {
            macro_rules! position {
                () => {
                    (function, next.offset_from_unsigned(function.code.as_ptr()) - 1)
                };
            }
            macro_rules! slow_path {
                () => {
                    self.slow_path(position!(), frame)
                };
            }
            macro_rules! numeric {
                ($it:ident, $operator:tt, $convert:expr) => {
                    match (frame.get($it.left).as_number(), frame.get($it.right).as_number()) {
                        (Some(left), Some(right)) => $convert(left $operator right),
                        _ => slow_path!(),
                    }
                };
            }
            macro_rules! jump_if {
                ($is_taken:expr, $to:expr) => {
                    if $is_taken {
                        next = function.code.as_ptr().add($to as usize);
                    }
                };
            }
            macro_rules! leave {
                ($result:expr) => {{
                    let result = $result;
                    if self.callers.len() == depth {
                        return result;
                    }
                    let dst;
                    Caller { function, next, frame, dst } = self.callers.pop().unwrap_unchecked();
                    frame.set(dst, result);
                }};
            }
            loop {
                let op = &*next;
                next = next.add(1);
                match *op {
                    Op::Constant { dst, value } => frame.set(dst, value),
                    Op::Move { dst, src } => frame.set(dst, frame.get(src)),
                    Op::GetGlobal { dst, name } => match self.globals[name as usize] {
                        Value::UNDEFINED => _ = slow_path!(),
                        value => frame.set(dst, value),
                    },
                    Op::SetGlobal { src, name } => match &mut self.globals[name as usize] {
                        old if *old != Value::UNDEFINED && self.is_variable[name as usize] => {
                            *old = frame.get(src);
                        }
                        _ => _ = slow_path!(),
                    },
                    Op::Load { dst, object, offset } => {
                        frame.set(dst, frame.get(object).get(offset))
                    }
                    Op::SetCell { cell, src } => frame.get(cell).set(word(0), frame.get(src)),
                    Op::Add(it) => frame.set(it.dst, numeric!(it, +, Value::number)),
                    Op::Subtract(it) => frame.set(it.dst, numeric!(it, -, Value::number)),
                    Op::Multiply(it) => frame.set(it.dst, numeric!(it, *, Value::number)),
                    Op::Divide(it) => frame.set(it.dst, numeric!(it, /, Value::number)),
                    Op::Negate { dst, src } => match frame.get(src).as_number() {
                        Some(number) => frame.set(dst, Value::number(-number)),
                        None => _ = slow_path!(),
                    },
                    Op::Jump { to } => jump_if!(true, to),
                    Op::Loop { to } => {
                        if self.warm(function)
                            && let Some(entry) = self.compiled_entry(function, Some(to))
                        {
                            self.position = position!();
                            leave!(self.enter(entry, Value::NIL, frame));
                        } else {
                            jump_if!(true, to);
                        }
                    }
                    Op::JumpIfTruthy { src, when, to } => {
                        jump_if!(frame.get(src).is_truthy() == when, to);
                    }
                    Op::JumpIfEqual(it) => {
                        jump_if!(frame.get(it.left).equals(frame.get(it.right)) == it.when, it.to);
                    }
                    Op::JumpIfLess(it) => {
                        jump_if!(numeric!(it, <, Value::bool).is_truthy() == it.when, it.to);
                    }
                    Op::JumpIfLessEqual(it) => {
                        jump_if!(numeric!(it, <=, Value::bool).is_truthy() == it.when, it.to);
                    }
                    Op::Get { dst, object, ref site } => {
                        let object = frame.get(object);
                        match self.target(site, Access::Get, object) {
                            Target::Load(slot) => frame.set(dst, *object.slot(slot)),
                            _ => frame.set(dst, slow_path!()),
                        }
                    }
                    Op::Set { object, src, ref site } => {
                        let object = frame.get(object);
                        match self.target(site, Access::Set, object) {
                            Target::Store(slot) => *object.slot(slot) = frame.get(src),
                            Target::Add(slot, shape) => {
                                *object.slot(slot) = frame.get(src);
                                object.set_shape(shape);
                            }
                            _ => _ = slow_path!(),
                        }
                    }
                    Op::Call { dst, frame: start, keyed, ref site } => {
                        let (receiver, inner) = (frame.get(keyed), frame.at(start));
                        let (mut closure, constructs) =
                            match self.target(site, Access::Call, receiver) {
                                Target::Interpret(closure) => (closure, false),
                                Target::Construct(initializer) => (initializer, true),
                                other => {
                                    let result = match other {
                                        Target::Load(slot) => *receiver.slot(slot),
                                        Target::Constant(value) => value,
                                        Target::Compiled(entry, closure) => {
                                            self.position = position!();
                                            self.enter(entry, closure, inner)
                                        }
                                        _ => slow_path!(),
                                    };
                                    frame.set(dst, result);
                                    continue;
                                }
                            };
                        let callee = self.function_of(closure);
                        if self.warm(callee) || inner > self.stack_limit {
                            self.position = position!();
                            frame.set(dst, self.call_from_site(closure, constructs, inner));
                        } else {
                            if constructs {
                                self.position = position!();
                                closure = self.instantiate(closure, inner);
                            }
                            inner.set(callee.closure_register(), closure);
                            self.callers.push(Caller { function, next, frame, dst });
                            (function, next, frame) = (callee, callee.code.as_ptr(), inner);
                        }
                    }
                    Op::Return { src } => leave!(frame.get(src)),
                    Op::DefineGlobal { .. } | Op::Print { .. } => _ = slow_path!(),
                    Op::NewCell { dst, .. }
                    | Op::NewClosure { dst, .. }
                    | Op::NewClass { dst, .. }
                    | Op::BindSuper { dst, .. } => frame.set(dst, slow_path!()),
                }
            }
        }
    }
}
