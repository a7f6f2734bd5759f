//! Bytecode for a register machine. `S` is a site, as the dispatcher keeps it in an instruction.
//!
//! Register 0 has the receiver or the closure, and the arguments follow. A method that captures has
//! its closure next. Then come locals and temporaries, as on a stack, and a callee's frame starts at
//! the temporary that has its receiver. Both tiers use these frames.

mod compiler;
mod expressions;

use std::cell::Cell;

pub use compiler::compile;

use crate::heap::shapes::{FIRST_FUNCTION, ShapeId};
use crate::heap::value::Value;
use crate::syntax::{FunctionKind, Name, Names};

pub type Reg = u16;

/// A jump's `to` is an index in the function's code, and it is taken if its test comes out as `when`.
pub enum Op<S> {
    Constant {
        dst: Reg,
        value: Value,
    },
    Move {
        dst: Reg,
        src: Reg,
    },
    GetGlobal {
        dst: Reg,
        name: Name,
    },
    SetGlobal {
        src: Reg,
        name: Name,
    },
    DefineGlobal {
        src: Reg,
        name: Name,
    },
    /// Reads a word of a cell or a closure.
    Load {
        dst: Reg,
        object: Reg,
        offset: i32,
    },
    SetCell {
        cell: Reg,
        src: Reg,
    },
    Add(Arithmetic),
    Subtract(Arithmetic),
    Multiply(Arithmetic),
    Divide(Arithmetic),
    Negate {
        dst: Reg,
        src: Reg,
    },
    Jump {
        to: u32,
    },
    /// A jump backwards.
    Loop {
        to: u32,
    },
    JumpIfTruthy {
        src: Reg,
        when: bool,
        to: u32,
    },
    JumpIfEqual(Comparison),
    JumpIfLess(Comparison),
    JumpIfLessEqual(Comparison),
    Get {
        dst: Reg,
        object: Reg,
        site: S,
    },
    Set {
        object: Reg,
        src: Reg,
        site: S,
    },
    /// The site is keyed on `keyed`, which is the same as `frame` unless it holds a superclass.
    Call {
        dst: Reg,
        frame: Reg,
        keyed: Reg,
        site: S,
    },
    Return {
        src: Reg,
    },
    Print {
        src: Reg,
    },
    NewCell {
        dst: Reg,
        src: Reg,
    },
    /// The cells are in the registers from `first` on.
    NewClosure {
        dst: Reg,
        first: Reg,
        function: u32,
    },
    /// The registers from `first` on have the superclass, if any, and then the methods.
    NewClass {
        dst: Reg,
        first: Reg,
        class: u32,
    },
    BindSuper {
        dst: Reg,
        this: Reg,
        class: Reg,
        name: Name,
    },
}

impl<S> Op<S> {
    fn destination_mut(&mut self) -> Option<&mut u32> {
        match self {
            Op::Jump { to } | Op::JumpIfTruthy { to, .. } => Some(to),
            Op::JumpIfEqual(it) | Op::JumpIfLess(it) | Op::JumpIfLessEqual(it) => Some(&mut it.to),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub dst: Reg,
    pub left: Reg,
    pub right: Reg,
}

#[derive(Clone, Copy)]
pub struct Comparison {
    pub left: Reg,
    pub right: Reg,
    pub when: bool,
    pub to: u32,
}

/// What a site does with its receiver.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Get,
    Set,
    /// `receiver(arguments)`
    Call,
    /// `receiver.name(arguments)`
    Invoke,
    /// `super.name(arguments)`, where the receiver is the superclass.
    Super,
}

/// All that an answer depends on, besides the receiver's shape.
#[derive(Clone, Copy)]
pub struct Selector {
    pub access: Access,
    pub name: Name,
    pub arguments: u8,
}

/// What only slow paths and the JIT need to know of an instruction.
#[derive(Clone, Copy)]
pub struct Note {
    pub line: u32,
    /// The registers below this hold values, and are the collector's roots.
    pub live: Reg,
    pub selector: Option<Selector>,
    /// The global that a call's callee was read from.
    #[cfg_attr(not(jit), expect(dead_code))]
    pub callee: Option<Name>,
}

/// A method so simple that a site can stand in for it.
#[derive(Clone, Copy)]
pub enum Shortcut {
    Getter(Name),
    Constant(Value),
}

/// The addresses of a compiled function.
#[derive(Clone, Copy)]
pub struct Entries {
    pub call: usize,
    /// In an initializer, this takes a class as its receiver and makes the instance first.
    pub construct: usize,
}

pub struct Function<S> {
    pub name: Name,
    pub kind: FunctionKind,
    pub arity: u8,
    pub captures: usize,
    pub code: Vec<Op<S>>,
    pub notes: Vec<Note>,
    pub shortcut: Option<Shortcut>,
    /// An immortal closure with no cells, which serves wherever they and its identity are not needed.
    pub prototype: Value,
    /// How often it has been called or has looped in the interpreter.
    pub heat: Cell<u32>,
    pub entries: Cell<Option<Entries>>,
}

impl<S> Function<S> {
    /// Whether a call must pass it its closure. A plain function has that as its receiver.
    pub fn needs_closure(&self) -> bool {
        self.captures > 0 && self.kind != FunctionKind::Function
    }

    pub fn closure_register(&self) -> Reg {
        Reg::from(self.arity) + 1
    }
}

pub struct ClassDeclaration {
    pub name: Name,
    pub has_superclass: bool,
    pub methods: Vec<Name>,
    pub fields: usize,
}

pub struct Program<S> {
    /// The first initializes a class that has no `init`, and the last is the script.
    pub functions: Vec<Function<S>>,
    pub classes: Vec<ClassDeclaration>,
    pub names: Names,
}

impl<S> Program<S> {
    /// `None` unless the shape is a closure's.
    pub fn function(&self, shape: ShapeId) -> Option<&Function<S>> {
        self.functions.get(shape.wrapping_sub(FIRST_FUNCTION) as usize)
    }
}
