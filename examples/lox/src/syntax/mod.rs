//! From source text to a tree in which every variable is resolved.

mod expressions;
mod parser;
mod scanner;
mod scopes;

use rustc_hash::FxHashMap;

pub use parser::parse;

/// An interned identifier. It also numbers the global of that name.
pub type Name = u32;
pub const INIT: Name = 0;
pub const CLOCK: Name = 1;

pub struct Names {
    texts: Vec<String>,
    numbers: FxHashMap<String, Name>,
}

impl Names {
    fn new() -> Names {
        let mut names = Names { texts: Vec::new(), numbers: FxHashMap::default() };
        assert_eq!([names.intern("init"), names.intern("clock")], [INIT, CLOCK]);
        names
    }

    fn intern(&mut self, text: &str) -> Name {
        *self.numbers.entry(text.to_owned()).or_insert_with(|| {
            self.texts.push(text.to_owned());
            self.texts.len() as Name - 1
        })
    }

    pub fn text(&self, name: Name) -> &str {
        &self.texts[name as usize]
    }

    pub fn count(&self) -> usize {
        self.texts.len()
    }
}

pub struct Tree {
    pub script: Function,
    pub names: Names,
    /// For each local, whether an inner function uses it.
    pub is_captured: Vec<bool>,
}

/// Numbers a local variable among all those of the program.
pub type Local = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Variable {
    Global(Name),
    Local(Local),
}

#[derive(Clone, Copy, PartialEq)]
pub enum FunctionKind {
    Script,
    Function,
    Method,
    Initializer,
}

pub struct Function {
    pub name: Name,
    pub kind: FunctionKind,
    /// `this` in a method, and otherwise a nameless local that holds the closure.
    pub receiver: Local,
    pub parameters: Vec<Local>,
    /// The locals of outer functions that it, or a function inside it, uses.
    pub captures: Vec<Local>,
    pub body: Vec<Stmt>,
    pub line: u32,
}

pub struct Class {
    pub name: Name,
    /// With the local that `super` refers to.
    pub superclass: Option<(Expr, Local)>,
    pub methods: Vec<Function>,
    /// How many different fields its methods assign to `this`.
    pub fields: usize,
}

pub enum Stmt {
    Expression(Expr),
    Print(Expr),
    Var(Variable, Expr),
    Function(Variable, Function),
    Class(Variable, Class),
    Block(Vec<Stmt>),
    If(Expr, Box<Stmt>, Option<Box<Stmt>>),
    While(Expr, Box<Stmt>),
    Return(Option<Expr>),
}

pub struct Expr {
    pub kind: ExprKind,
    pub line: u32,
}

pub enum ExprKind {
    Literal(Literal),
    Variable(Variable),
    Assign(Variable, Box<Expr>),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    Binary(Operator, Box<Expr>, Box<Expr>),
    Call(Box<Expr>, Vec<Expr>),
    Get(Box<Expr>, Name),
    Set(Box<Expr>, Name, Box<Expr>),
    Super { this: Local, class: Local, method: Name },
}

pub enum Literal {
    Nil,
    Bool(bool),
    Number(f64),
    String(String),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Expr {
    /// Whether it has an assignment to a local in it.
    pub fn assigns_local(&self) -> bool {
        use ExprKind::*;
        match &self.kind {
            Literal(_) | Variable(_) | Super { .. } => false,
            Assign(self::Variable::Local(_), _) => true,
            Assign(_, inner) | Negate(inner) | Not(inner) | Get(inner, _) => inner.assigns_local(),
            Binary(_, left, right) | Set(left, _, right) => {
                left.assigns_local() || right.assigns_local()
            }
            Call(callee, arguments) => {
                callee.assigns_local() || arguments.iter().any(Expr::assigns_local)
            }
        }
    }
}
