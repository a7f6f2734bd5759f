//! Compiles functions and statements.

use std::cell::Cell;
use std::mem::{replace, take};

use rustc_hash::FxHashMap;

use super::{ClassDeclaration, Function, Note, Op, Program, Reg, Selector, Shortcut};
use crate::heap::shapes::FIRST_FUNCTION;
use crate::heap::value::{Value, word};
use crate::heap::{immortal, size_for};
use crate::syntax::{self, Expr, ExprKind, FunctionKind, Local, Stmt, Tree, Variable};

pub(super) struct Compiler<'a, S> {
    functions: Vec<Function<S>>,
    classes: Vec<ClassDeclaration>,
    error: Option<String>,
    pub is_captured: &'a [bool],
    pub new_site: &'a mut dyn FnMut(Selector) -> S,
    pub body: Body<'a, S>,
    pub line: u32,
}

/// The function that is being compiled.
pub(super) struct Body<'a, S> {
    source: &'a syntax::Function,
    pub code: Vec<Op<S>>,
    pub notes: Vec<Note>,
    pub registers: FxHashMap<Local, Reg>,
    /// The first free register. Each one below it has been written.
    pub top: Reg,
}

impl<'a, S> Body<'a, S> {
    fn new(source: &'a syntax::Function) -> Self {
        Body { source, code: vec![], notes: vec![], registers: FxHashMap::default(), top: 0 }
    }
}

pub fn compile<S>(
    Tree { script, names, is_captured }: Tree,
    mut new_site: impl FnMut(Selector) -> S,
) -> Result<Program<S>, String> {
    let default_init = syntax::Function {
        name: syntax::INIT,
        kind: FunctionKind::Initializer,
        parameters: vec![],
        captures: vec![],
        body: vec![],
        ..script
    };
    let mut compiler = Compiler {
        functions: vec![],
        classes: vec![],
        error: None,
        is_captured: &is_captured,
        new_site: &mut new_site,
        body: Body::new(&script),
        line: 1,
    };
    compiler.function(&default_init);
    compiler.function(&script);
    let Compiler { functions, classes, error, .. } = compiler;
    error.map_or(Ok(Program { functions, classes, names }), Err)
}

impl<'a, S> Compiler<'a, S> {
    /// Gives the instruction's index.
    pub fn emit(&mut self, op: Op<S>) -> usize {
        let note = Note { line: self.line, live: self.body.top, selector: None, callee: None };
        self.body.notes.push(note);
        self.body.code.push(op);
        self.body.code.len() - 1
    }

    /// Takes the register at the top, which has just been written.
    pub fn claim(&mut self) -> Reg {
        let register = self.body.top;
        if register == Reg::MAX {
            let message = "Too many variables and temporaries in function.";
            self.error.get_or_insert(format!("[line {}] Error: {message}", self.line));
        }
        self.body.top = register.saturating_add(1);
        register
    }

    pub fn push_op(&mut self, op: impl FnOnce(Reg) -> Op<S>) -> Reg {
        self.emit(op(self.body.top));
        self.claim()
    }

    /// Makes the jumps go to the next instruction.
    pub fn land(&mut self, jumps: impl IntoIterator<Item = usize>) {
        let here = self.body.code.len() as u32;
        for jump in jumps {
            *self.body.code[jump].destination_mut().expect("a jump") = here;
        }
    }

    fn function(&mut self, source: &'a syntax::Function) -> usize {
        let outer = replace(&mut self.body, Body::new(source));
        self.line = source.line;
        let parameters = || [&source.receiver].into_iter().chain(&source.parameters);
        let needs_closure = source.kind != FunctionKind::Function && !source.captures.is_empty();
        self.body.top = (parameters().count() + usize::from(needs_closure)) as Reg;
        for (register, &local) in (0..).zip(parameters()) {
            self.bind(local, register);
        }
        source.body.iter().for_each(|statement| self.statement(statement));
        self.return_(None);

        let Body { code, notes, .. } = replace(&mut self.body, outer);
        let index = self.functions.len();
        self.functions.push(Function {
            name: source.name,
            kind: source.kind,
            arity: source.parameters.len() as u8,
            captures: source.captures.len(),
            code,
            notes,
            shortcut: shortcut(source),
            prototype: immortal(FIRST_FUNCTION + index as u32, size_for(0)),
            heat: Cell::new(0),
            entries: Cell::new(None),
        });
        index
    }

    /// Makes `register` the home of `local`. One that is captured lives in a cell.
    fn bind(&mut self, local: Local, register: Reg) {
        self.body.registers.insert(local, register);
        if self.is_captured[local] {
            self.emit(Op::NewCell { dst: register, src: register });
        }
    }

    /// A register with the cell of a captured local.
    pub fn cell(&mut self, local: Local) -> Reg {
        if let Some(&register) = self.body.registers.get(&local) {
            return register;
        }
        let source = self.body.source;
        let index = source.captures.iter().position(|&it| it == local).expect("a captured local");
        let is_method = source.kind != FunctionKind::Function;
        let object = if is_method { source.parameters.len() as Reg + 1 } else { 0 };
        self.push_op(|dst| Op::Load { dst, object, offset: word(index) })
    }

    fn push_closure(&mut self, source: &'a syntax::Function) -> Reg {
        let function = self.function(source);
        self.line = source.line;
        if source.kind != FunctionKind::Function && source.captures.is_empty() {
            let value = self.functions[function].prototype;
            return self.push_op(|dst| Op::Constant { dst, value });
        }
        let first = self.body.top;
        for &local in &source.captures {
            let src = self.cell(local);
            if src < first {
                self.push_op(|dst| Op::Move { dst, src });
            }
        }
        self.emit(Op::NewClosure { dst: first, first, function: function as u32 });
        self.body.top = first;
        self.claim()
    }

    fn push_class(&mut self, class: &'a syntax::Class) -> Reg {
        let mut first = self.body.top;
        if let Some((superclass, local)) = &class.superclass {
            let src = self.push(superclass);
            first = self.push_op(|dst| Op::Move { dst, src });
            self.bind(*local, src);
        }
        for method in &class.methods {
            self.push_closure(method);
        }
        self.line = class.superclass.as_ref().map_or(self.line, |(it, _)| it.line);
        self.emit(Op::NewClass { dst: first, first, class: self.classes.len() as u32 });
        self.classes.push(ClassDeclaration {
            name: class.name,
            has_superclass: class.superclass.is_some(),
            methods: class.methods.iter().map(|method| method.name).collect(),
            fields: class.fields,
        });
        self.body.top = first;
        self.claim()
    }

    /// Defines a function or a class, which can refer to itself, so its variable comes first.
    fn define(&mut self, variable: Variable, push: impl FnOnce(&mut Self) -> Reg) {
        if let Variable::Local(local) = variable {
            let register = self.push_op(|dst| Op::Constant { dst, value: Value::NIL });
            self.bind(local, register);
        }
        self.with_temporaries(|compiler| {
            let src = push(compiler);
            match variable {
                Variable::Global(name) => _ = compiler.emit(Op::DefineGlobal { src, name }),
                Variable::Local(_) => compiler.assign(variable, src),
            }
        });
    }

    /// Frees the registers that `compile` takes.
    pub fn with_temporaries<T>(&mut self, compile: impl FnOnce(&mut Self) -> T) -> T {
        let top = self.body.top;
        let result = compile(self);
        self.body.top = top;
        result
    }

    fn statement(&mut self, statement: &'a Stmt) {
        match statement {
            Stmt::Expression(value) => _ = self.with_temporaries(|it| it.operand(value)),
            Stmt::Print(value) => self.with_temporaries(|compiler| {
                let src = compiler.operand(value);
                compiler.emit(Op::Print { src });
            }),
            Stmt::Var(Variable::Local(local), value) => {
                let register = self.push(value);
                self.bind(*local, register);
            }
            Stmt::Var(global, value) => self.define(*global, |it| it.operand(value)),
            Stmt::Function(variable, source) => {
                self.define(*variable, |it| it.push_closure(source))
            }
            Stmt::Class(variable, class) => self.define(*variable, |it| it.push_class(class)),
            Stmt::Block(body) => {
                self.with_temporaries(|compiler| body.iter().for_each(|it| compiler.statement(it)));
            }
            Stmt::If(condition, then, otherwise) => {
                let mut skips = self.jump_if(condition, false);
                self.statement(then);
                if let Some(otherwise) = otherwise {
                    let end = self.emit(Op::Jump { to: 0 });
                    self.land(take(&mut skips));
                    self.statement(otherwise);
                    skips.push(end);
                }
                self.land(skips);
            }
            Stmt::While(condition, body) => {
                let start = self.body.code.len() as u32;
                let exits = self.jump_if(condition, false);
                self.statement(body);
                self.emit(Op::Loop { to: start });
                self.land(exits);
            }
            Stmt::Return(value) => self.with_temporaries(|it| it.return_(value.as_ref())),
        }
    }

    fn return_(&mut self, value: Option<&Expr>) {
        let src = match value {
            Some(value) => self.operand(value),
            None if self.body.source.kind == FunctionKind::Initializer => {
                self.operand(&self.local(self.body.source.receiver))
            }
            None => self.push_op(|dst| Op::Constant { dst, value: Value::NIL }),
        };
        self.emit(Op::Return { src });
    }

    pub fn local(&self, local: Local) -> Expr {
        Expr { kind: ExprKind::Variable(Variable::Local(local)), line: self.line }
    }
}

fn shortcut(method: &syntax::Function) -> Option<Shortcut> {
    let result = match &method.body[..] {
        _ if method.kind != FunctionKind::Method => return None,
        [] => return Some(Shortcut::Constant(Value::NIL)),
        [Stmt::Return(Some(result))] => &result.kind,
        _ => return None,
    };
    let this = Variable::Local(method.receiver);
    match result {
        ExprKind::Literal(literal) => Some(Shortcut::Constant(super::expressions::value(literal))),
        ExprKind::Get(object, name) => matches!(object.kind, ExprKind::Variable(it) if it == this)
            .then_some(Shortcut::Getter(*name)),
        _ => None,
    }
}
