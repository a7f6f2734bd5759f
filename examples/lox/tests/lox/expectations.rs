//! Runs programs whose comments say what they do: those in `tests/programs`, and those in the
//! directory `LOX_TESTS` if that is set. It can be `test` in munificent/craftinginterpreters.

use std::path::{Path, PathBuf};

use crate::run::{modes, run};

/// In that suite, these are no tests, or test a chapter's part of an interpreter.
const NOT_TESTS: [&str; 3] = ["benchmark", "scanning", "expressions"];

#[derive(Debug, Default, PartialEq)]
struct Behaviour {
    status: Option<i32>,
    output: Vec<String>,
    errors: Vec<String>,
}

fn expected(source: &str) -> Behaviour {
    let mut expected = Behaviour { status: Some(0), ..Behaviour::default() };
    for (number, line) in (1..).zip(source.lines()) {
        let after = |marker| line.split_once(marker).map(|(_, rest)| rest);
        if let Some(text) = after("// expect:") {
            expected.output.push(text.strip_prefix(' ').unwrap_or(text).into());
        } else if let Some(message) = after("// expect runtime error: ") {
            expected.errors = vec![message.into(), format!("[line {number}]")];
            expected.status = Some(70);
        } else if let Some(rest) = after("// Error") {
            expected.errors.push(format!("[line {number}] Error{rest}"));
            expected.status = Some(65);
        // The book's two interpreters recover from errors differently. Ours does as the Java one.
        } else if let Some(rest) = after("// [line ").or(after("// [java line ")) {
            expected.errors.push(format!("[line {rest}"));
            expected.status = Some(65);
        }
    }
    expected
}

fn observed(options: &[&str], file: &Path) -> Behaviour {
    let outcome = run(options, file);
    let mut errors = Vec::from_iter(outcome.errors.lines().map(String::from));
    // A runtime error's line is followed by its function's name.
    if let (Some(70), [_, place]) = (outcome.status, &mut errors[..]) {
        place.truncate(place.find(" in ").unwrap_or(place.len()));
    }
    let output = outcome.output.lines().map(String::from).collect();
    Behaviour { status: outcome.status, output, errors }
}

fn programs(path: PathBuf) -> Vec<PathBuf> {
    if NOT_TESTS.iter().any(|name| path.ends_with(name)) {
        return vec![];
    }
    if !path.is_file() {
        let entries = path.read_dir().unwrap_or_else(|it| panic!("{}: {it}", path.display()));
        return entries.flat_map(|entry| programs(entry.unwrap().path())).collect();
    }
    // The other limits are those of the book's bytecode.
    let is_limit =
        path.parent().unwrap().ends_with("limit") && !path.ends_with("stack_overflow.lox");
    Vec::from_iter((path.extension() == Some("lox".as_ref()) && !is_limit).then_some(path))
}

fn check_all(extra_options: &[&str]) {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs");
    let mut failures = Vec::new();
    for directory in [own].into_iter().chain(std::env::var_os("LOX_TESTS").map(PathBuf::from)) {
        let files = programs(directory.clone());
        assert!(!files.is_empty(), "no programs in {}", directory.display());
        println!("{} programs in {}", files.len(), directory.display());
        for file in files {
            let expected = expected(&std::fs::read_to_string(&file).unwrap());
            for mode in modes() {
                let observed = observed(&[&mode, extra_options].concat(), &file);
                if observed != expected {
                    let file = file.display();
                    failures.push(format!("{file} {mode:?}\n  {observed:?}\n  not {expected:?}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn programs_do_as_their_comments_say() {
    check_all(&[]);
}

#[test]
fn and_with_a_collection_at_every_allocation() {
    check_all(&["--stress-gc"]);
}
