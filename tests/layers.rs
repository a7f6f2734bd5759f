//! Imports among the library's top-level modules point down only.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// From the bottom up. Those in one row may not use each other.
const LAYERS: &[&[&str]] = &[
    &["mutant.rs"],
    &["stubs"],
    &["arch", "types"],
    &["os"],
    &["sync"],
    &["published"],
    &["memory", "cache"],
    &["link"],
    &["runtime"],
    &["api"],
    &["model", "backend_tests"],
];
/// `link` is above `cache` only because it needs `memory`.
const SIBLINGS: (&str, &str) = ("link", "cache");
/// The one seam, and the public module that only loom has.
const KNOW_OF_LOOM: [&str; 3] = ["src/model/mod.rs", "src/mutant.rs", "src/os/mod.rs"];

fn height(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

/// Each source file but `lib.rs`: its path from the root, and its code without comments.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pending: Vec<PathBuf> = ["src", "arch", "stubs"].map(|top| root.join(top)).into();
    let mut found = Vec::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") && !path.ends_with("src/lib.rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            let name = path.strip_prefix(root).unwrap().to_string_lossy().replace('\\', "/");
            found.push((name, code.collect::<Vec<_>>().join("\n")));
        }
    }
    found
}

/// The top-level modules that a file uses and may not. Whatever else the root has is the API's.
fn forbidden<'a>(file: &str, code: &'a str) -> BTreeSet<&'a str> {
    let path: Vec<_> =
        file.trim_start_matches("src/").trim_end_matches("/mod.rs").split('/').collect();
    let own = path[0];
    let own_height = height(own).unwrap_or_else(|| panic!("{file} is in no layer"));
    let by_super = "super::".repeat(path.len());
    let paths = ["crate::", &by_super].map(|root| code.split(root).skip(1).collect::<Vec<_>>());
    let first_segment = |rest: &'a str| {
        let name =
            rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
        if name == "mutant" {
            "mutant.rs"
        } else if height(name).is_some() {
            name
        } else {
            "api"
        }
    };
    let points_up =
        |&used: &&str| used != own && (height(used) >= Some(own_height) || (own, used) == SIBLINGS);
    paths.concat().into_iter().map(first_segment).filter(points_up).collect()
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
        ("src/cache/sites.rs", "use crate::runtime::Sweep;", "runtime"),
        ("src/cache/sites.rs", "use crate::memory::Block;", "memory"),
        ("src/link/links.rs", "crate::cache::SHARDS", "cache"),
        ("src/memory/mod.rs", "use super::link::Linker;", "link"),
        ("src/os/linux/backing.rs", "use super::super::super::sync::Lock;", "sync"),
        ("src/types/id.rs", "use crate::{Engine, Error};", "api"),
        ("arch/chain.rs", "use crate::os::Host;", "os"),
    ] {
        assert_eq!(forbidden(file, code), [used].into(), "{code}");
    }
}

#[test]
fn only_the_runtime_locks_and_only_the_os_knows_its_platform() {
    for (file, code) in sources().into_iter().filter(|(file, _)| !file.contains("tests")) {
        let is_in = |layers: &[&str]| layers.iter().any(|layer| file.starts_with(layer));
        assert_eq!(code.contains("picache_loom"), KNOW_OF_LOOM.contains(&&*file), "{file}");
        assert!(
            !code.contains(".lock()") || is_in(&["src/runtime/", "src/sync/", "src/os/"]),
            "{file}"
        );
        let names_a_platform =
            ["libc::", "target_os", "(machine_code"].iter().any(|it| code.contains(it));
        assert!(!names_a_platform || is_in(&["src/os/", "arch/"]), "{file}");
    }
}
