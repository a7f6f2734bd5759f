//! Parses declarations and statements, by recursive descent.

use super::scanner::{Kind, Token, scan};
use super::scopes::{ClassScope, Scopes};
use super::{
    Class, Expr, ExprKind, Function, FunctionKind, Literal, Local, Name, Names, Stmt, Tree,
    Variable,
};

/// How deep the tree can be, since all that walks it is recursive.
const MAX_DEPTH: usize = 2000;
const MAX_ARGUMENTS: usize = 255;

/// The error has been recorded, and the parser must skip to the next statement.
pub(super) struct Lost;
pub(super) type Parsed<T> = Result<T, Lost>;

pub(super) struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    next: usize,
    errors: Vec<String>,
    has_given_up: bool,
    pub depth: usize,
    pub names: Names,
    pub scopes: Scopes<'a>,
}

/// The tree, or a message for each error. Lines end in `\n`.
pub fn parse(source: &str) -> Result<Tree, Vec<String>> {
    let mut errors = Vec::new();
    let tokens = scan(source, &mut errors);
    let (names, scopes) = (Names::new(), Scopes::default());
    let mut parser =
        Parser { tokens, next: 0, errors, has_given_up: false, depth: 0, names, scopes };
    let (kind, name) = (FunctionKind::Script, parser.names.intern("script"));
    parser.scopes.begin_function(kind);
    let receiver = parser.scopes.declare("");
    let mut body = Vec::new();
    while parser.peek().kind != Kind::End {
        body.extend(parser.declaration_or_skip());
    }
    if !parser.errors.is_empty() {
        return Err(parser.errors);
    }
    let script =
        Function { name, kind, receiver, parameters: vec![], captures: vec![], body, line: 1 };
    Ok(Tree { script, names: parser.names, is_captured: parser.scopes.is_captured })
}

impl<'a> Parser<'a> {
    pub fn peek(&self) -> Token<'a> {
        self.tokens[self.next]
    }

    pub fn previous(&self) -> Token<'a> {
        self.tokens[self.next - 1]
    }

    pub fn advance(&mut self) -> Token<'a> {
        let token = self.peek();
        self.next += usize::from(token.kind != Kind::End);
        token
    }

    pub fn accept(&mut self, symbol: &str) -> bool {
        let is_next = self.peek().text == symbol;
        self.next += usize::from(is_next);
        is_next
    }

    pub fn expect(&mut self, symbol: &str, place: &str) -> Parsed<()> {
        match self.accept(symbol) {
            true => Ok(()),
            false => Err(self.error(self.peek(), &format!("Expect '{symbol}' {place}."))),
        }
    }

    pub fn identifier(&mut self, what: &str) -> Parsed<(Token<'a>, Name)> {
        match self.peek() {
            Token { kind: Kind::Identifier, text, .. } => {
                Ok((self.advance(), self.names.intern(text)))
            }
            other => Err(self.error(other, &format!("Expect {what}."))),
        }
    }

    pub fn error(&mut self, at: Token, message: &str) -> Lost {
        let place = if at.kind == Kind::End { "end".into() } else { format!("'{}'", at.text) };
        if !self.has_given_up {
            self.errors.push(format!("[line {}] Error at {place}: {message}", at.line));
        }
        Lost
    }

    /// Goes a level down the tree. The caller restores `depth`.
    pub fn descend(&mut self) -> Parsed<()> {
        self.depth += 1;
        if self.depth <= MAX_DEPTH {
            return Ok(());
        }
        let lost = self.error(self.peek(), &format!("Can't nest more than {MAX_DEPTH} deep."));
        (self.has_given_up, self.next) = (true, self.tokens.len() - 1);
        Err(lost)
    }

    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let depth = self.depth;
        let parsed = self.descend().and_then(|()| parse(self));
        self.depth = depth;
        parsed
    }

    fn scoped<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.scopes.blocks.push(Default::default());
        let parsed = parse(self);
        self.scopes.blocks.pop();
        parsed
    }

    fn declaration_or_skip(&mut self) -> Option<Stmt> {
        const STARTS: [&str; 8] = ["class", "fun", "var", "for", "if", "while", "print", "return"];
        let parsed = self.declaration();
        if parsed.is_err() {
            while self.advance().text != ";"
                && self.peek().kind != Kind::End
                && !STARTS.contains(&self.peek().text)
            {}
        }
        parsed.ok()
    }

    fn declaration(&mut self) -> Parsed<Stmt> {
        if self.accept("class") {
            self.nested(Self::class)
        } else if self.accept("fun") {
            let (token, name) = self.identifier("function name")?;
            let variable = self.declare(token, name);
            Ok(Stmt::Function(variable, self.function(name, FunctionKind::Function)?))
        } else if self.accept("var") {
            self.var()
        } else {
            self.statement()
        }
    }

    fn declare(&mut self, token: Token<'a>, name: Name) -> Variable {
        match self.scopes.blocks.is_empty() {
            true => Variable::Global(name),
            false => Variable::Local(self.declare_local(token)),
        }
    }

    fn declare_local(&mut self, token: Token<'a>) -> Local {
        if self.scopes.blocks.last().is_some_and(|block| block.contains_key(token.text)) {
            self.error(token, "Already a variable with this name in this scope.");
        }
        self.scopes.declare(token.text)
    }

    fn var(&mut self) -> Parsed<Stmt> {
        let (token, name) = self.identifier("variable name")?;
        let variable = self.declare(token, name);
        if let Variable::Local(local) = variable {
            self.scopes.uninitialized = Some(local);
        }
        let nil = Expr { kind: ExprKind::Literal(Literal::Nil), line: token.line };
        let value = if self.accept("=") { self.expression() } else { Ok(nil) };
        self.scopes.uninitialized = None;
        let value = value?;
        self.expect(";", "after variable declaration")?;
        Ok(Stmt::Var(variable, value))
    }

    fn class(&mut self) -> Parsed<Stmt> {
        let (token, name) = self.identifier("class name")?;
        let variable = self.declare(token, name);
        let mut parent = None;
        if self.accept("<") {
            let (token, parent_name) = self.identifier("superclass name")?;
            if parent_name == name {
                self.error(token, "A class can't inherit from itself.");
            }
            parent = Some(Expr { kind: self.variable(token), line: token.line });
        }
        self.expect("{", "before class body")?;
        let scope = ClassScope { has_superclass: parent.is_some(), fields: Default::default() };
        self.scopes.classes.push(scope);
        let body = self.scoped(|parser| {
            let superclass = parent.map(|parent| (parent, parser.scopes.declare("super")));
            Ok((superclass, parser.methods()?))
        });
        let fields = self.scopes.classes.pop().map_or(0, |scope| scope.fields.len());
        let (superclass, methods) = body?;
        Ok(Stmt::Class(variable, Class { name, superclass, methods, fields }))
    }

    fn methods(&mut self) -> Parsed<Vec<Function>> {
        let mut methods = Vec::new();
        while self.peek().text != "}" && self.peek().kind != Kind::End {
            let (_, name) = self.identifier("method name")?;
            let is_init = name == super::INIT;
            let kind = if is_init { FunctionKind::Initializer } else { FunctionKind::Method };
            methods.push(self.function(name, kind)?);
        }
        self.expect("}", "after class body")?;
        Ok(methods)
    }

    fn function(&mut self, name: Name, kind: FunctionKind) -> Parsed<Function> {
        let line = self.peek().line;
        self.scopes.begin_function(kind);
        let parts = self.scoped(|parser| {
            let is_method = kind != FunctionKind::Function;
            let receiver = parser.scopes.declare(if is_method { "this" } else { "" });
            parser
                .expect("(", if is_method { "after method name" } else { "after function name" })?;
            let parameters = parser.list("parameters", |parser| {
                let (token, _) = parser.identifier("parameter name")?;
                Ok(parser.declare_local(token))
            })?;
            parser.expect("{", "before function body")?;
            Ok((receiver, parameters, parser.nested(Self::block)?))
        });
        let captures = self.scopes.functions.pop().map_or(Vec::new(), |scope| scope.captures);
        let (receiver, parameters, body) = parts?;
        Ok(Function { name, kind, receiver, parameters, captures, body, line })
    }

    /// Parameters or arguments, and the closing parenthesis.
    pub fn list<T>(&mut self, what: &str, item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        let mut has_more = self.peek().text != ")";
        while has_more {
            if items.len() == MAX_ARGUMENTS {
                self.error(self.peek(), &format!("Can't have more than {MAX_ARGUMENTS} {what}."));
            }
            items.push(item(self)?);
            has_more = self.accept(",");
        }
        self.expect(")", &format!("after {what}"))?;
        Ok(items)
    }

    fn block(&mut self) -> Parsed<Vec<Stmt>> {
        let mut body = Vec::new();
        while self.peek().text != "}" && self.peek().kind != Kind::End {
            body.extend(self.declaration_or_skip());
        }
        self.expect("}", "after block")?;
        Ok(body)
    }

    fn statement(&mut self) -> Parsed<Stmt> {
        self.nested(|parser| {
            let keyword = parser.peek();
            if parser.accept("{") {
                parser.scoped(Self::block).map(Stmt::Block)
            } else if parser.accept("print") {
                parser.expression_until(";", "after value").map(Stmt::Print)
            } else if parser.accept("if") {
                parser.expect("(", "after 'if'")?;
                let condition = parser.expression_until(")", "after if condition")?;
                let then = Box::new(parser.statement()?);
                let otherwise = parser.accept("else").then(|| parser.statement()).transpose()?;
                Ok(Stmt::If(condition, then, otherwise.map(Box::new)))
            } else if parser.accept("while") {
                parser.expect("(", "after 'while'")?;
                let condition = parser.expression_until(")", "after condition")?;
                Ok(Stmt::While(condition, Box::new(parser.statement()?)))
            } else if parser.accept("for") {
                parser.scoped(Self::for_loop)
            } else if parser.accept("return") {
                parser.return_value(keyword).map(Stmt::Return)
            } else {
                parser.expression_until(";", "after expression").map(Stmt::Expression)
            }
        })
    }

    fn for_loop(&mut self) -> Parsed<Stmt> {
        self.expect("(", "after 'for'")?;
        let start = match self.accept("var") {
            true => Some(self.var()?),
            false => self.optional_until(";", "after expression")?.map(Stmt::Expression),
        };
        let always = Expr { kind: ExprKind::Literal(Literal::Bool(true)), line: self.peek().line };
        let condition = self.optional_until(";", "after loop condition")?.unwrap_or(always);
        let step = self.optional_until(")", "after for clauses")?.map(Stmt::Expression);
        let body = Stmt::Block([self.statement()?].into_iter().chain(step).collect());
        let repeat = Stmt::While(condition, Box::new(body));
        Ok(Stmt::Block(start.into_iter().chain([repeat]).collect()))
    }

    fn return_value(&mut self, keyword: Token) -> Parsed<Option<Expr>> {
        let kind = self.scopes.functions.last().map(|function| function.kind);
        if kind == Some(FunctionKind::Script) {
            self.error(keyword, "Can't return from top-level code.");
        } else if kind == Some(FunctionKind::Initializer) && self.peek().text != ";" {
            self.error(keyword, "Can't return a value from an initializer.");
        }
        self.optional_until(";", "after return value")
    }

    pub fn expression_until(&mut self, end: &str, place: &str) -> Parsed<Expr> {
        let expression = self.expression()?;
        self.expect(end, place)?;
        Ok(expression)
    }

    fn optional_until(&mut self, end: &str, place: &str) -> Parsed<Option<Expr>> {
        (!self.accept(end)).then(|| self.expression_until(end, place)).transpose()
    }
}
