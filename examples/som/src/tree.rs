//! What the JIT compiles: methods and blocks with names resolved and control structures inlined.

use std::cell::Cell;

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};

use crate::value::{Key, Value};

/// Something a send can run. It takes the receiver and the arguments by the C convention, and
/// returns a value, or [`Value::NONE`] while a non-local return unwinds.
pub struct Function {
    pub name: String,
    /// The number of arguments, counting the receiver.
    pub arity: usize,
    pub kind: Kind,
    /// The machine code, once there is some.
    pub code: Cell<Option<usize>>,
}

pub enum Kind {
    Source(Source),
    /// A primitive in Rust, at this address.
    Native(usize),
    /// A primitive whose common case is generated, and the Rust function for the rest.
    Intrinsic(Intrinsic, usize),
}

#[derive(Clone, Copy)]
pub enum Intrinsic {
    ArrayAt,
    ArrayAtPut,
    ArrayLength,
    ArrayNew,
    New,
    Identical,
    StringLength,
    DoubleAdd,
    DoubleSubtract,
    DoubleMultiply,
    DoubleDivide,
    DoubleCompare(FloatCC),
    /// Passes its frame pointer to the Rust function.
    StackTrace,
}

pub struct Source {
    /// The receiver comes first. For a block, that is the closure.
    pub parameters: Vec<Var>,
    /// The outer variables that a block's closure holds, in slot order.
    pub captures: Vec<Var>,
    /// The box through which this method's blocks return from it. It holds zero while the method
    /// runs; a block that returns puts the result there and starts to unwind.
    pub home: Option<Var>,
    /// Whether it sends anything other than as the slow path of arithmetic.
    pub has_sends: bool,
    pub body: Expr,
}

/// A function so simple that a site can answer for it without a call.
pub enum Shortcut {
    Constant(Value),
    Field(usize),
    /// Stores the first argument in a field, and answers the receiver.
    SetField(usize),
}

impl Function {
    pub fn new(name: String, arity: usize, kind: Kind) -> &'static Function {
        let code = Cell::new(if let Kind::Native(address) = kind { Some(address) } else { None });
        Box::leak(Box::new(Function { name, arity, kind, code }))
    }

    pub fn shortcut(&self) -> Option<Shortcut> {
        let Kind::Source(source) = &self.kind else { return None };
        let result = if let Expr::Return(result) = &source.body { result } else { &source.body };
        let is_parameter = |variable: Var, n| {
            source.parameters.get(n).is_some_and(|it: &Var| it.id == variable.id)
        };
        let reads = |expr: &Expr, n| matches!(expr, Expr::Read(it) if is_parameter(it, n));
        match *result {
            Expr::Literal(value) => Some(Shortcut::Constant(value)),
            Expr::Field { object, index } if is_parameter(object, 0) => {
                Some(Shortcut::Field(index))
            }
            Expr::Scope { ref statements, .. } => match &statements[..] {
                [Expr::SetField { object, index, value }, last]
                    if is_parameter(object, 0) && reads(value, 1) && reads(last, 0) =>
                {
                    Some(Shortcut::SetField(*index))
                }
                _ => None,
            },
            _ => None,
        }
    }
}

pub type Var = &'static Variable;

pub struct Variable {
    /// Unique in a method and its blocks.
    pub id: usize,
    /// Set if it can change after a closure has captured it. Other captured variables are copied.
    pub boxed: Cell<bool>,
}

pub enum Expr {
    Literal(Value),
    Read(Var),
    Write(Var, Box<Expr>),
    Field {
        object: Var,
        index: usize,
    },
    SetField {
        object: Var,
        index: usize,
        value: Box<Expr>,
    },
    /// `if_unbound` is absent for a global that had a value already, since it cannot lose it.
    Global {
        cell: &'static Cell<Value>,
        if_unbound: Option<Box<Expr>>,
    },
    Array(Vec<Expr>),
    Closure {
        key: Key,
        captures: Vec<Var>,
    },
    /// The receiver is the first operand.
    Send(Message, Vec<Expr>),
    /// Inline for two small integers, otherwise a send.
    Binary(Operator, Message, Box<[Expr; 2]>),
    IsNil(Var),
    /// Sets the locals to nil, and has the value of the last statement. There is at least one.
    Scope {
        locals: Vec<Var>,
        statements: Vec<Expr>,
    },
    /// `selector` is for the error when the condition is not a boolean.
    If {
        selector: Value,
        condition: Box<Expr>,
        then: Box<Expr>,
        otherwise: Box<Expr>,
    },
    While {
        selector: Value,
        condition: Box<Expr>,
        goes_on_if: bool,
        body: Box<Expr>,
    },
    Return(Box<Expr>),
    NonLocalReturn {
        home: Var,
        value: Box<Expr>,
        if_escaped: Box<Expr>,
    },
    /// `Block>>restart`: jumps to the start of the method.
    Restart,
}

/// What is known about a send before it runs.
#[derive(Clone, Copy)]
pub struct Message {
    pub selector: Value,
    /// For a `super` send, the key at which lookup starts whatever the receiver is.
    pub bound_to: Option<Key>,
    /// Set if the receiver cannot be a small integer.
    pub receiver_is_object: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
    And,
    Xor,
    Compare(IntCC),
}

impl Operator {
    pub fn named(selector: &str) -> Option<Operator> {
        Some(match selector {
            "+" => Operator::Add,
            "-" => Operator::Subtract,
            "*" => Operator::Multiply,
            "/" => Operator::Divide,
            "%" => Operator::Modulo,
            "&" => Operator::And,
            "bitXor:" => Operator::Xor,
            "=" | "==" => Operator::Compare(IntCC::Equal),
            "<>" | "~=" => Operator::Compare(IntCC::NotEqual),
            "<" => Operator::Compare(IntCC::SignedLessThan),
            "<=" => Operator::Compare(IntCC::SignedLessThanOrEqual),
            ">" => Operator::Compare(IntCC::SignedGreaterThan),
            ">=" => Operator::Compare(IntCC::SignedGreaterThanOrEqual),
            _ => return None,
        })
    }
}
