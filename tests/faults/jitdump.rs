//! The jitdump file, as `perf inject` would read it.

use std::fs;
use std::path::{Path, PathBuf};

use picache::{Action, Engine, Error, Key, SiteState, WordRole};
use picache_testkit::grid::{exercise, reclaim, redefine};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{SELECTOR, World};

use crate::daemon::{assert_untouched, close_from, empty_files};
use crate::process::{Child, isolated, limit};

#[derive(Debug, PartialEq)]
struct Record {
    address: usize,
    name: String,
    code: Vec<u8>,
}

fn in_a_directory(body: impl FnOnce(&Path)) {
    isolated(|| {
        let name = format!("jitdump-{}", std::process::id());
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&directory).unwrap();
        body(&directory);
        fs::remove_dir_all(directory).unwrap();
    });
}

/// Those of this process.
fn files(directory: &Path) -> Vec<PathBuf> {
    let name = format!("jit-{}.dump", std::process::id());
    let all = directory.read_dir().unwrap().map(|entry| entry.unwrap().path().join(&name));
    all.filter(|path| path.exists()).collect()
}

fn records(directory: &Path) -> Vec<Record> {
    let [path] = &files(directory)[..] else { panic!("one file") };
    let bytes = fs::read(path).unwrap();
    let word = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    assert_eq!(bytes[..12], *b"DTiJ\x01\0\0\0\x28\0\0\0");
    let (mut records, mut at, mut time) = (Vec::new(), 40, word(24));
    while at < bytes.len() {
        assert!(word(at + 8) >= time && word(at + 48) == records.len());
        let end = at + (word(at) >> 32);
        let (name, code) = bytes[at + 56..end].split_at(end - at - 56 - word(at + 40));
        let name = str::from_utf8(name).unwrap().strip_suffix('\0').unwrap().to_owned();
        records.push(Record { address: word(at + 32), name, code: code.to_vec() });
        (at, time) = (end, word(at + 8));
    }
    records
}

fn stubs(directory: &Path) -> Vec<Record> {
    records(directory).into_iter().filter(|it| it.name.contains("monomorphic")).collect()
}

fn world(directory: &Path) -> World {
    World::on(Engine::builder().jitdump(directory).build().unwrap())
}

/// Frees the site's stub, and makes another.
fn relink(world: &World, port: &Port<'_>, name: &str) {
    redefine(world, 0).unwrap();
    reclaim(&world.engine);
    world.family.name_selector(SELECTOR, name).unwrap();
    world.call(port, 0);
}

#[test]
fn a_reused_address_gets_a_new_record_and_a_child_the_live_ones() {
    in_a_directory(|directory| {
        let world = world(directory);
        let site = world.site_for(SiteState::Monomorphic);
        let port = Port::open(&site, Way::Entry);
        ["old", "new"].into_iter().for_each(|name| relink(&world, &port, name));
        let [old, new] = stubs(directory).try_into().unwrap();
        assert_eq!(
            [&old.name, &new.name],
            ["picache::monomorphic old", "picache::monomorphic new"]
        );
        assert_eq!(old.address, new.address);
        // SAFETY: the stub is in use, and code memory is readable.
        let code = unsafe { std::slice::from_raw_parts(new.address as *const u8, new.code.len()) };
        assert_eq!(new.code, code);

        let before = records(directory);
        Child::start(|| {
            relink(&world, &port, "child");
            let [inherited, own] = stubs(directory).try_into().unwrap();
            assert_eq!((inherited, &*own.name), (new, "picache::monomorphic child"));
        })
        .succeeds();
        assert_eq!(records(directory), before);
    });
}

#[test]
fn names_follow_a_moving_collector_and_a_rewritten_stub_is_recorded_again() {
    in_a_directory(|directory| {
        let engine = world(directory).engine;
        let family = engine.family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
        let sites = [1, 2, 3].map(|key| (family.site(0), key));
        for ((site, key), name) in sites.iter().zip(["Circle", "Square", "Dying"]) {
            family.name_key(*key, name).unwrap();
            // SAFETY: the key loads nothing, and the action is a constant.
            unsafe { Port::open(site, Way::Lookup).call(*key, 0) };
        }
        sites[0].0.entry().unwrap();
        let swap_or_die = |role, word| match role {
            WordRole::Key => (word != 3).then(|| 3 - word),
            _ => Some(word),
        };
        // SAFETY: no other thread uses the engine.
        unsafe { family.relocate(swap_or_die) }.unwrap();
        let [old, new] = stubs(directory).try_into().unwrap();
        assert_eq!((old.address, &old.name), (new.address, &new.name));
        assert!(new.name.ends_with("[Circle]") && old.code != new.code);
        sites[2].0.lookup(3);
        let keys = ["key 0x2 (Circle):", "key 0x1 (Square):", "key 0x3:"];
        assert!(sites.iter().zip(keys).all(|((site, _), key)| site.dump().contains(key)));
    });
}

#[test]
fn a_daemon_may_close_the_file_and_change_directory() {
    in_a_directory(|directory| {
        close_from(3);
        std::env::set_current_dir(directory).unwrap();
        let world = world(Path::new("."));
        std::env::set_current_dir("/").unwrap();
        close_from(3);
        let files = empty_files();
        relink(&world, &Port::open(&world.site_for(SiteState::Monomorphic), Way::Entry), "later");
        assert_eq!(stubs(directory)[0].name, "picache::monomorphic later");
        drop(world);
        assert_untouched(&files);
    });
}

#[test]
fn a_file_size_limit_leaves_whole_records() {
    in_a_directory(|directory| {
        let world = world(directory);
        limit(libc::RLIMIT_FSIZE, 500);
        exercise(world.engine.clone());
        assert!(!records(directory).is_empty());
    });
}

#[test]
fn each_engine_has_its_own_file_and_a_missing_directory_is_refused() {
    in_a_directory(|directory| {
        let _engines = [world(directory), world(directory)];
        Engine::builder().jitdump(directory).build_for_lookups().unwrap();
        assert_eq!(files(directory).len(), 2);
        let refusal = Engine::builder().jitdump(directory.join("missing")).build().unwrap_err();
        assert!(matches!(refusal, Error::Os { errno: libc::ENOENT, .. }), "{refusal}");
        assert!(refusal.to_string().contains("jitdump"));
    });
}
