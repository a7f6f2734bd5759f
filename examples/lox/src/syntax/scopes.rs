//! Which declaration a name refers to, and what each function captures.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Expr, ExprKind, FunctionKind, Local, Name, Variable};

pub struct FunctionScope {
    pub kind: FunctionKind,
    pub captures: Vec<Local>,
    /// Locals are numbered in order, so those below this are an outer function's.
    first_local: Local,
}

pub struct ClassScope {
    pub has_superclass: bool,
    pub fields: FxHashSet<Name>,
}

#[derive(Default)]
pub struct Scopes<'a> {
    pub blocks: Vec<FxHashMap<&'a str, Local>>,
    pub functions: Vec<FunctionScope>,
    pub classes: Vec<ClassScope>,
    pub is_captured: Vec<bool>,
    /// The local whose initializer is being parsed.
    pub uninitialized: Option<Local>,
}

impl<'a> Scopes<'a> {
    pub fn begin_function(&mut self, kind: FunctionKind) {
        let first_local = self.is_captured.len();
        self.functions.push(FunctionScope { kind, captures: Vec::new(), first_local });
    }

    /// A new local, in the innermost block if there is one.
    pub fn declare(&mut self, name: &'a str) -> Local {
        let local = self.is_captured.len();
        self.is_captured.push(false);
        if let Some(block) = self.blocks.last_mut() {
            block.insert(name, local);
        }
        local
    }

    /// Counts an assignment to a field towards the size of the class's instances, if it is of `this`.
    pub fn note_field(&mut self, object: &Expr, name: Name) {
        let this = self.blocks.iter().rev().find_map(|block| block.get("this"));
        if let ExprKind::Variable(Variable::Local(local)) = &object.kind
            && this == Some(local)
            && let Some(class) = self.classes.last_mut()
        {
            class.fields.insert(name);
        }
    }

    /// Finds a local for a use of it in the innermost function.
    pub fn find(&mut self, name: &str) -> Option<Local> {
        let local = *self.blocks.iter().rev().find_map(|block| block.get(name))?;
        for function in self.functions.iter_mut().rev().take_while(|it| local < it.first_local) {
            self.is_captured[local] = true;
            if !function.captures.contains(&local) {
                function.captures.push(local);
            }
        }
        Some(local)
    }
}
