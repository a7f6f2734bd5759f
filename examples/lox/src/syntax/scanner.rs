//! Splits source text into tokens.

const KEYWORDS: [&str; 16] = [
    "and", "class", "else", "false", "for", "fun", "if", "nil", "or", "print", "return", "super",
    "this", "true", "var", "while",
];

/// The invisible characters that editors, keyboards and web pages most often leave in a file.
const INVISIBLE: [(char, &str); 20] = [
    ('\0', "null"),
    ('\u{b}', "vertical tab"),
    ('\u{c}', "form feed"),
    ('\u{1a}', "Ctrl-Z"),
    ('\u{1b}', "escape"),
    ('\u{7f}', "delete"),
    ('\u{a0}', "no-break space"),
    ('\u{ad}', "soft hyphen"),
    ('\u{2009}', "thin space"),
    ('\u{200b}', "zero-width space"),
    ('\u{200c}', "zero-width non-joiner"),
    ('\u{200d}', "zero-width joiner"),
    ('\u{200e}', "left-to-right mark"),
    ('\u{200f}', "right-to-left mark"),
    ('\u{2028}', "line separator"),
    ('\u{202f}', "narrow no-break space"),
    ('\u{2060}', "word joiner"),
    ('\u{3000}', "ideographic space"),
    ('\u{3164}', "Hangul filler"),
    ('\u{feff}', "byte order mark"),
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
                None => (rest.len(), Err("Unterminated string.".to_owned())),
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
            _ => (first.len_utf8(), Err(unexpected(first))),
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

/// The message for a character that starts no token. It names one that the user could not see.
fn unexpected(character: char) -> String {
    let code = u32::from(character);
    // The standard library escapes by its number each character that does not show by itself.
    let is_unprintable = character.escape_debug().eq(character.escape_unicode());
    match INVISIBLE.iter().find(|(invisible, _)| *invisible == character) {
        Some((_, name)) => format!("Unexpected character U+{code:04X} ({name})."),
        None if is_unprintable => format!("Unexpected character U+{code:04X}."),
        None => "Unexpected character.".to_owned(),
    }
}
