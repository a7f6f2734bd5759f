//! Imports among the library's top-level modules point down only. `src/lib.rs` has the map.

use std::collections::BTreeSet;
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

/// Each source file but `lib.rs` and the tests: its path from the root, and its code without
/// comments.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pending: Vec<PathBuf> = ["src", "arch", "stubs"].map(|top| root.join(top)).into();
    let mut found = Vec::new();
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(root).unwrap().to_string_lossy().replace('\\', "/");
        if name == "src/lib.rs" || name == "arch/tests" {
            continue;
        }
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if name.ends_with(".rs") {
            let text = std::fs::read_to_string(&path).unwrap();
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

/// The names in each "rule `name`" of `text`, whose lines may break anywhere.
fn cited_rules(text: &str) -> Vec<String> {
    let words = Vec::from_iter(text.split_whitespace().filter(|word| !word.starts_with("//")));
    let citations = words.windows(2).filter(|pair| ["rule", "(rule"].contains(&pair[0]));
    citations
        .filter_map(|pair| Some(pair[1].strip_prefix('`')?.split_once('`')?.0.into()))
        .collect()
}

#[test]
fn each_rule_that_a_comment_cites_is_in_the_protocol() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let protocol = std::fs::read_to_string(root.join("docs/protocol.md")).unwrap();
    let rules = BTreeSet::from_iter(protocol.lines().filter_map(|line| line.strip_prefix("### ")));
    let mut citations = 0;
    for (file, _) in sources() {
        for rule in cited_rules(&std::fs::read_to_string(root.join(&file)).unwrap()) {
            assert!(rules.contains(&*rule), "{file} cites `{rule}`, which is no rule");
            citations += 1;
        }
    }
    assert!(citations >= rules.len(), "only {citations} citations were found");
}
