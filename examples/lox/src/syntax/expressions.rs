//! Parses expressions, by precedence climbing.

use super::parser::{Parsed, Parser};
use super::scanner::{Kind, Token};
use super::{Expr, ExprKind, Literal, Operator, Variable};

/// With its precedence: the higher, the tighter it binds.
fn binary_operator(text: &str) -> Option<(Operator, u8)> {
    Some(match text {
        "or" => (Operator::Or, 1),
        "and" => (Operator::And, 2),
        "==" => (Operator::Equal, 3),
        "!=" => (Operator::NotEqual, 3),
        "<" => (Operator::Less, 4),
        "<=" => (Operator::LessEqual, 4),
        ">" => (Operator::Greater, 4),
        ">=" => (Operator::GreaterEqual, 4),
        "+" => (Operator::Add, 5),
        "-" => (Operator::Subtract, 5),
        "*" => (Operator::Multiply, 6),
        "/" => (Operator::Divide, 6),
        _ => return None,
    })
}

impl Parser<'_> {
    pub fn expression(&mut self) -> Parsed<Expr> {
        self.nested(|parser| {
            let target = parser.binary(0)?;
            // The tree does not tell `a` from `(a)` or `this`.
            let ends_in_name = parser.previous().kind == Kind::Identifier;
            let equals = parser.peek();
            if !parser.accept("=") {
                return Ok(target);
            }
            let value = Box::new(parser.expression()?);
            let kind = match target.kind {
                ExprKind::Variable(variable) if ends_in_name => ExprKind::Assign(variable, value),
                ExprKind::Get(object, name) if ends_in_name => {
                    parser.scopes.note_field(&object, name);
                    ExprKind::Set(object, name, value)
                }
                other => {
                    parser.error(equals, "Invalid assignment target.");
                    other
                }
            };
            Ok(Expr { kind, line: target.line })
        })
    }

    fn binary(&mut self, looser: u8) -> Parsed<Expr> {
        let depth = self.depth;
        let mut left = self.unary()?;
        while let Some((operator, precedence)) = binary_operator(self.peek().text)
            && precedence > looser
        {
            self.descend()?;
            let line = self.advance().line;
            let right = self.binary(precedence)?;
            left = Expr { kind: ExprKind::Binary(operator, left.into(), right.into()), line };
        }
        self.depth = depth;
        Ok(left)
    }

    fn unary(&mut self) -> Parsed<Expr> {
        let operator = match self.peek().text {
            "-" => ExprKind::Negate,
            "!" => ExprKind::Not,
            _ => return self.postfix(),
        };
        let line = self.advance().line;
        Ok(Expr { kind: operator(self.nested(Self::unary)?.into()), line })
    }

    fn postfix(&mut self) -> Parsed<Expr> {
        let depth = self.depth;
        let mut left = self.primary()?;
        loop {
            let kind = if self.accept("(") {
                ExprKind::Call(left.into(), self.list("arguments", Self::expression)?)
            } else if self.accept(".") {
                ExprKind::Get(left.into(), self.identifier("property name after '.'")?.1)
            } else {
                self.depth = depth;
                return Ok(left);
            };
            left = Expr { kind, line: self.previous().line };
            self.descend()?;
        }
    }

    fn primary(&mut self) -> Parsed<Expr> {
        let token = self.peek();
        let kind = match (token.kind, token.text) {
            (Kind::Identifier, _) => self.variable(token),
            (Kind::Number, digits) => {
                ExprKind::Literal(Literal::Number(digits.parse().expect("the scanner's digits")))
            }
            (Kind::String, text) => {
                ExprKind::Literal(Literal::String(text.trim_matches('"').to_owned()))
            }
            (_, "nil") => ExprKind::Literal(Literal::Nil),
            (_, "true" | "false") => ExprKind::Literal(Literal::Bool(token.text == "true")),
            (_, "this") => {
                if self.scopes.classes.is_empty() {
                    self.error(token, "Can't use 'this' outside of a class.");
                }
                self.variable(token)
            }
            (_, "super") => return Ok(Expr { kind: self.super_method()?, line: token.line }),
            (_, "(") => {
                self.advance();
                return self.expression_until(")", "after expression");
            }
            _ => return Err(self.error(token, "Expect expression.")),
        };
        self.advance();
        Ok(Expr { kind, line: token.line })
    }

    fn super_method(&mut self) -> Parsed<ExprKind> {
        let keyword = self.advance();
        self.expect(".", "after 'super'")?;
        let (_, method) = self.identifier("superclass method name")?;
        let has_superclass = self.scopes.classes.last().map(|class| class.has_superclass);
        let message = match (has_superclass, self.scopes.find("this"), self.scopes.find("super")) {
            (Some(true), Some(this), Some(class)) => {
                return Ok(ExprKind::Super { this, class, method });
            }
            (Some(_), ..) => "Can't use 'super' in a class with no superclass.",
            (None, ..) => "Can't use 'super' outside of a class.",
        };
        self.error(keyword, message);
        Ok(ExprKind::Literal(Literal::Nil))
    }

    pub fn variable(&mut self, token: Token) -> ExprKind {
        let Some(local) = self.scopes.find(token.text) else {
            return ExprKind::Variable(Variable::Global(self.names.intern(token.text)));
        };
        if self.scopes.uninitialized == Some(local) {
            self.error(token, "Can't read local variable in its own initializer.");
        }
        ExprKind::Variable(Variable::Local(local))
    }
}
