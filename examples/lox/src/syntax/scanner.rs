//! Splits source text into tokens.

const KEYWORDS: [&str; 16] = [
    "and", "class", "else", "false", "for", "fun", "if", "nil", "or", "print", "return", "super",
    "this", "true", "var", "while",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Identifier,
    Number,
    String,
    /// A keyword or punctuation, which the parser knows by its text.
    Symbol,
    End,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    /// As in the source, so a string has its quotes.
    pub text: &'a str,
    pub line: u32,
}

/// The last token is `End`. What is no token is left out, and added to `errors`.
pub fn scan<'a>(source: &'a str, errors: &mut Vec<String>) -> Vec<Token<'a>> {
    let (mut tokens, mut rest, mut line) = (Vec::new(), source, 1);
    while let Some(first) = rest.chars().next() {
        let span = |from: usize, accepts: fn(char) -> bool| {
            rest[from..].find(|it| !accepts(it)).map_or(rest.len(), |length| from + length)
        };
        let (length, kind) = match first {
            ' ' | '\t' | '\n' => (1, Ok(None)),
            '/' if rest.starts_with("//") => (span(0, |it| it != '\n'), Ok(None)),
            '!' | '=' | '<' | '>' if rest[1..].starts_with('=') => (2, Ok(Some(Kind::Symbol))),
            _ if "(){},.-+;*/!=<>".contains(first) => (1, Ok(Some(Kind::Symbol))),
            '"' => match rest[1..].find('"') {
                Some(length) => (length + 2, Ok(Some(Kind::String))),
                None => (rest.len(), Err("Unterminated string.")),
            },
            '0'..='9' => {
                let digits = |from| span(from, |it| it.is_ascii_digit());
                let whole = digits(0);
                let has_fraction = rest[whole..].starts_with('.') && digits(whole + 1) > whole + 1;
                (if has_fraction { digits(whole + 1) } else { whole }, Ok(Some(Kind::Number)))
            }
            'a'..='z' | 'A'..='Z' | '_' => {
                let length = span(0, |it| it.is_ascii_alphanumeric() || it == '_');
                let is_keyword = KEYWORDS.contains(&&rest[..length]);
                (length, Ok(Some(if is_keyword { Kind::Symbol } else { Kind::Identifier })))
            }
            _ => (first.len_utf8(), Err("Unexpected character.")),
        };
        let text;
        (text, rest) = rest.split_at(length);
        match kind {
            Ok(kind) => tokens.extend(kind.map(|kind| Token { kind, text, line })),
            Err(message) => errors.push(format!("[line {line}] Error: {message}")),
        }
        line += text.matches('\n').count() as u32;
    }
    tokens.push(Token { kind: Kind::End, text: "", line });
    tokens
}
