//! Compiles expressions.

use super::compiler::Compiler;
use super::{Access, Arithmetic, Comparison, Op, Reg, Selector};
use crate::heap::immortal_string;
use crate::heap::value::{Value, word};
use crate::syntax::{Expr, ExprKind, Literal, Name, Operator, Variable};

pub(super) fn value(literal: &Literal) -> Value {
    match literal {
        Literal::Nil => Value::NIL,
        Literal::Bool(is_true) => Value::bool(*is_true),
        Literal::Number(number) => Value::number(*number),
        Literal::String(text) => immortal_string(text),
    }
}

impl<S> Compiler<'_, S> {
    /// Evaluates into a new register at the top.
    pub fn push(&mut self, expr: &Expr) -> Reg {
        self.evaluate(expr, self.body.top);
        self.claim()
    }

    /// Evaluates into any register, which may be a local's own.
    pub fn operand(&mut self, expr: &Expr) -> Reg {
        match &expr.kind {
            ExprKind::Variable(Variable::Local(local)) if !self.is_captured[*local] => {
                self.body.registers[local]
            }
            ExprKind::Assign(Variable::Local(local), value) if !self.is_captured[*local] => {
                let register = self.body.registers[local];
                self.evaluate(value, register);
                register
            }
            ExprKind::Assign(variable, value) => {
                let src = self.operand(value);
                self.line = expr.line;
                self.assign(*variable, src);
                src
            }
            ExprKind::Set(object, name, value) => {
                let (object, src) = self.operands(object, value);
                self.line = expr.line;
                self.emit_site(Access::Set, *name, 0, |site| Op::Set { object, src, site });
                src
            }
            _ => self.push(expr),
        }
    }

    fn operands(&mut self, left: &Expr, right: &Expr) -> (Reg, Reg) {
        // In `a + (a = 1)` the left operand must be a copy.
        let left = if right.assigns_local() { self.push(left) } else { self.operand(left) };
        (left, self.operand(right))
    }

    pub fn assign(&mut self, variable: Variable, src: Reg) {
        let op = match variable {
            Variable::Global(name) => Op::SetGlobal { src, name },
            Variable::Local(it) if self.is_captured[it] => Op::SetCell { cell: self.cell(it), src },
            Variable::Local(it) => Op::Move { dst: self.body.registers[&it], src },
        };
        self.emit(op);
    }

    fn emit_site(&mut self, access: Access, name: Name, count: usize, op: impl FnOnce(S) -> Op<S>) {
        let selector = Selector { access, name, arguments: count as u8 };
        let site = (self.new_site)(selector);
        let index = self.emit(op(site));
        self.body.notes[index].selector = Some(selector);
    }

    /// Only the last instruction writes `dst`, so the expression can read it.
    fn evaluate(&mut self, expr: &Expr, dst: Reg) {
        self.with_temporaries(|compiler| {
            if let Some(op) = compiler.all_but_last(expr, dst) {
                compiler.line = expr.line;
                compiler.emit(op);
            }
        });
    }

    /// Gives the last instruction, unless that has been emitted too.
    fn all_but_last(&mut self, expr: &Expr, dst: Reg) -> Option<Op<S>> {
        use Operator::{Add, And, Divide, Multiply, Or, Subtract};
        let copy = |src| (src != dst).then_some(Op::Move { dst, src });
        match &expr.kind {
            ExprKind::Literal(literal) => Some(Op::Constant { dst, value: value(literal) }),
            &ExprKind::Variable(Variable::Global(name)) => Some(Op::GetGlobal { dst, name }),
            &ExprKind::Variable(Variable::Local(local)) if self.is_captured[local] => {
                Some(Op::Load { dst, object: self.cell(local), offset: word(0) })
            }
            ExprKind::Variable(_) | ExprKind::Assign(..) | ExprKind::Set(..) => {
                copy(self.operand(expr))
            }
            ExprKind::Negate(inner) => Some(Op::Negate { dst, src: self.operand(inner) }),
            ExprKind::Binary(operator @ (Add | Subtract | Multiply | Divide), left, right) => {
                let (left, right) = self.operands(left, right);
                let operands = Arithmetic { dst, left, right };
                Some(match operator {
                    Add => Op::Add(operands),
                    Subtract => Op::Subtract(operands),
                    Multiply => Op::Multiply(operands),
                    _ => Op::Divide(operands),
                })
            }
            ExprKind::Binary(operator @ (And | Or), left, right) => {
                let src = self.body.top;
                self.evaluate(left, src);
                let skip = self.emit(Op::JumpIfTruthy { src, when: *operator == Or, to: 0 });
                self.evaluate(right, src);
                self.land([skip]);
                copy(src)
            }
            ExprKind::Binary(..) | ExprKind::Not(_) => {
                let if_false = self.jump_if(expr, false);
                self.emit(Op::Constant { dst, value: Value::TRUE });
                let end = self.emit(Op::Jump { to: 0 });
                self.land(if_false);
                self.emit(Op::Constant { dst, value: Value::FALSE });
                self.land([end]);
                None
            }
            &ExprKind::Super { this, class, method: name } => {
                let (this, class) = self.operands(&self.local(this), &self.local(class));
                Some(Op::BindSuper { dst, this, class, name })
            }
            ExprKind::Get(object, name) => {
                let object = self.operand(object);
                self.line = expr.line;
                self.emit_site(Access::Get, *name, 0, |site| Op::Get { dst, object, site });
                None
            }
            ExprKind::Call(callee, arguments) => {
                self.call(callee, arguments, dst, expr.line);
                None
            }
        }
    }

    fn call(&mut self, callee: &Expr, arguments: &[Expr], dst: Reg, line: u32) {
        let (access, name, frame) = match &callee.kind {
            ExprKind::Get(receiver, name) => (Access::Invoke, *name, self.push(receiver)),
            &ExprKind::Super { this, method, .. } => {
                (Access::Super, method, self.push(&self.local(this)))
            }
            _ => (Access::Call, 0, self.push(callee)),
        };
        for argument in arguments {
            self.push(argument);
        }
        let keyed = match callee.kind {
            ExprKind::Super { class, .. } => self.operand(&self.local(class)),
            _ => frame,
        };
        self.line = line;
        self.emit_site(access, name, arguments.len(), |site| Op::Call { dst, frame, keyed, site });
        if let ExprKind::Variable(Variable::Global(global)) = callee.kind {
            self.body.notes.last_mut().expect("the call's note").callee = Some(global);
        }
    }

    /// Gives the jumps that are taken if the truth of `condition` is `when`, for the caller to land.
    pub fn jump_if(&mut self, condition: &Expr, when: bool) -> Vec<usize> {
        use Operator::{And, Equal, Greater, GreaterEqual, Less, LessEqual, NotEqual, Or};
        let top = self.body.top;
        let jump = match &condition.kind {
            ExprKind::Not(inner) => return self.jump_if(inner, !when),
            ExprKind::Binary(operator @ (And | Or), left, right) => {
                let decisive = *operator == Or;
                let mut early = self.jump_if(left, decisive);
                let late = self.jump_if(right, when);
                if decisive != when {
                    self.land(early.drain(..));
                }
                return [early, late].concat();
            }
            ExprKind::Binary(
                operator @ (Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual),
                left,
                right,
            ) => {
                let (left, right) = self.operands(left, right);
                let test = Comparison { left, right, when, to: 0 };
                let swapped = Comparison { left: right, right: left, ..test };
                match operator {
                    Equal => Op::JumpIfEqual(test),
                    NotEqual => Op::JumpIfEqual(Comparison { when: !when, ..test }),
                    Less => Op::JumpIfLess(test),
                    LessEqual => Op::JumpIfLessEqual(test),
                    Greater => Op::JumpIfLess(swapped),
                    _ => Op::JumpIfLessEqual(swapped),
                }
            }
            _ => Op::JumpIfTruthy { src: self.operand(condition), when, to: 0 },
        };
        self.line = condition.line;
        let index = self.emit(jump);
        self.body.top = top;
        vec![index]
    }
}
