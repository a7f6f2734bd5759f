//! Imports among the library's top-level modules point down only. `src/lib.rs` has the map.
//!
//! Each rule that is cited by name is defined once, under a heading of its own. That heading is in
//! `docs/protocol.md`, or in the header of a module that the page's index names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The modules beneath the operations, from the bottom up. Those in one row may not use each other.
const FOUNDATIONS: &[&[&str]] = &[
    &["address", "error", "mutant"],
    &["id"],
    &["stubs", "util"],
    &["answer", "arch", "observe", "words"],
    &["os", "selection"],
    &["sync", "debug"],
    &["host_memory", "memory"],
    &["table"],
    &["cache"],
    &["describe", "link"],
];

/// These may use anything, each other included, as a `Site` and its `Family` must.
const OPERATIONS: &[&str] =
    &["engine", "family", "site", "miss", "invalidate", "relocate", "watch", "jit", "model"];

/// The row of a module. `None` for an operation, and for a name that the crate's root re-exports.
fn row_of(module: &str) -> Option<usize> {
    FOUNDATIONS.iter().position(|row| row.contains(&module))
}

/// Each Rust file in these folders: its path from the root, and its text.
fn rust_files(folders: &[&str]) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pending: Vec<PathBuf> = folders.iter().map(|folder| root.join(folder)).collect();
    let mut found = Vec::new();
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(root).unwrap().to_string_lossy().replace('\\', "/");
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if name.ends_with(".rs") {
            found.push((name, std::fs::read_to_string(&path).unwrap()));
        }
    }
    found
}

/// Each source file but `lib.rs` and the tests: its path from the root, and its code without
/// comments.
fn sources() -> Vec<(String, String)> {
    let mut found = Vec::new();
    for (name, text) in rust_files(&["src", "arch", "stubs"]) {
        if name != "src/lib.rs" && !name.starts_with("arch/tests/") {
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            found.push((name, code.collect::<Vec<_>>().join("\n")));
        }
    }
    found
}

/// The names at the crate's root that a file uses and may not.
fn forbidden<'a>(file: &str, code: &'a str) -> BTreeSet<&'a str> {
    let module = file.trim_start_matches("src/").trim_end_matches(".rs").trim_end_matches("/mod");
    let path: Vec<_> = module.split('/').collect();
    let own = path[0];
    let mut found = BTreeSet::new();
    if OPERATIONS.contains(&own) {
        return found;
    }
    let own_row = row_of(own).unwrap_or_else(|| panic!("{file} is in no layer"));
    for root in ["crate::", &"super::".repeat(path.len())] {
        for rest in code.split(root).skip(1) {
            let used = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let is_below = row_of(used).is_some_and(|row| row < own_row);
            if used != own && !is_below {
                found.insert(used);
            }
        }
    }
    found
}

#[test]
fn no_import_points_up() {
    let sources = sources();
    assert!(sources.len() > 50);
    for (file, code) in &sources {
        assert_eq!(forbidden(file, code), BTreeSet::new(), "in {file}");
    }
}

#[test]
fn each_way_of_pointing_up_is_noticed() {
    for (file, code, used) in [
        ("src/cache/sites.rs", "use crate::invalidate::Sweep;", "invalidate"),
        ("src/cache/sites.rs", "use crate::link::Linker;", "link"),
        ("src/host_memory.rs", "crate::memory::MAX_CODE_BYTES", "memory"),
        ("src/memory/mod.rs", "use super::link::Linker;", "link"),
        ("src/os/linux/backing.rs", "use super::super::super::sync::Lock;", "sync"),
        ("src/id.rs", "use crate::Engine;", "Engine"),
        ("src/id.rs", "use crate::{Engine, Error};", ""),
        ("arch/chain.rs", "use crate::os::Host;", "os"),
    ] {
        assert_eq!(forbidden(file, code), [used].into(), "{code}");
    }
}

/// The page that has the protocol's own rules, and the index of all the others.
const PROTOCOL: &str = "docs/protocol.md";

/// The name between the backticks that `text` starts with.
fn quoted_name(text: &str) -> Option<&str> {
    Some(text.strip_prefix('`')?.split_once('`')?.0)
}

/// The name in a heading such as "# Rule `name`", of a page or of a module's header.
fn defined_rule(line: &str) -> Option<&str> {
    let heading = line.trim_start_matches("//! ").strip_prefix('#')?;
    quoted_name(heading.trim_start_matches('#').strip_prefix(" Rule ")?)
}

/// The name and the file in a row of the index.
fn indexed_rule(line: &str) -> Option<(&str, &str)> {
    let name = quoted_name(line.strip_prefix("| ")?)?;
    let (_, link) = line.split_once("](../")?;
    Some((name, link.split_once(')')?.0))
}

/// The names in each "rule `a`" and "rules `a`, `b` and `c`" of `text`, whose lines may break
/// anywhere.
fn cited_rules(text: &str) -> Vec<&str> {
    let words = Vec::from_iter(text.split_whitespace().filter(|word| !word.starts_with("//")));
    let mut names = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let rest = &words[index + 1..];
        match word.trim_start_matches('(') {
            "rule" | "Rule" => names.extend(rest.first().and_then(|next| quoted_name(next))),
            "rules" | "Rules" => {
                let list = rest.iter().filter(|&&next| next != "and");
                names.extend(list.map_while(|next| quoted_name(next)));
            }
            _ => {}
        }
    }
    names
}

/// What is wrong with the rules that these files define, cite and index. Each file is a path and
/// its text.
fn faults_in_rules(files: &[(&str, &str)]) -> Vec<String> {
    let mut faults = Vec::new();
    let mut homes = BTreeMap::new();
    let mut index = BTreeSet::new();
    for &(file, text) in files {
        for name in text.lines().filter_map(defined_rule) {
            if homes.insert(name, file).is_some() {
                faults.push(format!("{file} defines `{name}` a second time"));
            }
        }
        if file == PROTOCOL {
            index.extend(text.lines().filter_map(indexed_rule));
        }
    }
    for &(file, text) in files {
        for name in cited_rules(text) {
            if !homes.contains_key(name) {
                faults.push(format!("{file} cites `{name}`, which is no rule"));
            }
        }
    }
    let in_modules = BTreeSet::from_iter(homes.into_iter().filter(|&(_, file)| file != PROTOCOL));
    for (name, file) in in_modules.difference(&index) {
        faults.push(format!("the index lacks `{name}` in {file}"));
    }
    for (name, file) in index.difference(&in_modules) {
        faults.push(format!("the index has `{name}` in {file}, which does not define it"));
    }
    faults
}

#[test]
fn each_cited_rule_is_defined_once_and_can_be_found() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let protocol = std::fs::read_to_string(root.join(PROTOCOL)).unwrap();
    let code = rust_files(&["src", "arch", "stubs", "tests/faults", "tests/loom"]);
    let mut files = vec![(PROTOCOL, protocol.as_str())];
    files.extend(code.iter().map(|(file, text)| (file.as_str(), text.as_str())));

    let citations: usize = files.iter().map(|(_, text)| cited_rules(text).len()).sum();
    assert!(citations > 100, "only {citations} citations were found");
    assert_eq!(faults_in_rules(&files), Vec::<String>::new());
}

#[test]
fn each_fault_in_the_rules_is_noticed() {
    let protocol = "### Rule `a`\n| `b` | its subject | [src/b.rs](../src/b.rs) |";
    let faults = |text| faults_in_rules(&[(PROTOCOL, protocol), ("src/b.rs", text)]);
    assert!(faults("//! # Rule `b`\n// (rules `a` and `b`)").is_empty());
    for (text, fault) in [
        ("//! # Rule `b`\n// (rule\n// `c`)", "src/b.rs cites `c`, which is no rule"),
        ("//! # Rule `b`\n// rules `a`, `b` and `c`", "src/b.rs cites `c`, which is no rule"),
        ("//! # Rule `b`\n//! # Rule `b`", "src/b.rs defines `b` a second time"),
        ("//! # Rule `b`\n//! # Rule `c`", "the index lacks `c` in src/b.rs"),
        ("", "the index has `b` in src/b.rs, which does not define it"),
    ] {
        assert_eq!(faults(text), [fault], "{text}");
    }
}
