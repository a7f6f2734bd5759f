//! The names that `perf` finds for generated code.

use std::collections::BTreeSet;
use std::ops::Range;

use picache::{Action, Engine, Error, Key, SiteState};
use picache_testkit::grid::{Grid, OWN_WAYS, exercise};
use picache_testkit::port::{Port, Way, heat};
use picache_testkit::world::{SELECTOR, World};

use crate::process::{Child, isolated, limit};

/// Reads and removes this process's map.
fn take_map() -> Vec<(Range<usize>, String)> {
    let path = format!("/tmp/perf-{}.map", std::process::id());
    let text = std::fs::read_to_string(&path).expect("a perf map");
    std::fs::remove_file(path).unwrap();
    let parse = |line: &str| {
        let [start, len, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let [start, len] = [start, len].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (start..start + len, name.to_owned())
    };
    text.lines().map(parse).collect()
}

fn world() -> World {
    World::on(Engine::builder().perf_map(true).build().unwrap())
}

#[test]
fn every_kind_of_stub_is_named() {
    isolated(|| {
        let world = world();
        Grid::with(&world, &OWN_WAYS, |grid| {
            let map = take_map();
            assert!(map.iter().all(|(range, _)| world.engine.is_stub(range.start)));
            let names: BTreeSet<_> = map.iter().map(|(_, name)| name.clone()).collect();
            let kinds = [
                "bound",
                "cold",
                "entry",
                "hashed",
                "itable",
                "miss",
                "monomorphic",
                "polymorphic",
                "vtable",
            ];
            assert_eq!(names, kinds.map(|kind| format!("picache::{kind}")).into());
            let entry = grid.ports[0].0.site.entry().unwrap().as_ptr() as usize;
            assert!(
                map.iter().any(|(range, name)| range.contains(&entry) && name == "picache::entry")
            );
        });
    });
}

#[test]
fn a_child_has_the_names_from_before_the_fork_and_its_own() {
    isolated(|| {
        let world = world();
        Grid::with(&world, &OWN_WAYS, |grid| {
            let inherited = take_map();
            Child::start(|| assert_eq!(take_map(), inherited)).succeeds();
            Child::start(|| {
                grid.relink(100);
                let map = take_map();
                assert!(map.starts_with(&inherited) && map.len() > inherited.len());
                Child::start(|| assert_eq!(take_map(), map)).succeeds();
            })
            .succeeds();
        });
    });
}

#[test]
fn a_child_has_each_name_once_however_many_engines_there_are() {
    isolated(|| {
        let worlds = [world(), world(), world()];
        exercise(worlds[0].engine.clone());
        let inherited = take_map();
        assert!(!inherited.is_empty());
        Child::start(|| assert_eq!(take_map(), inherited)).succeeds();
    });
}

#[test]
fn a_file_size_limit_loses_names_and_does_not_kill() {
    isolated(|| {
        let world = world();
        limit(libc::RLIMIT_FSIZE, 200);
        exercise(world.engine.clone());
        assert!(!take_map().is_empty());
        limit(libc::RLIMIT_FSIZE, 0);
        Child::start(|| {
            exercise(world.engine.clone());
            assert_eq!(take_map(), []);
        })
        .succeeds();
    });
}

fn names_with(text: &str) -> Vec<String> {
    take_map().into_iter().map(|(_, name)| name).filter(|name| name.contains(text)).collect()
}

#[test]
fn stubs_and_dumps_have_the_vms_names_and_each_stays_on_one_line() {
    isolated(|| {
        let world = world();
        world.family.name_selector(SELECTOR, "at:\nput:\0").unwrap();
        let point = world.key(0);
        world.intercept(move |miss, action| {
            let name = if miss.key() == point { "Pünktchen" } else { "" };
            miss.family().name_key(miss.key(), name).unwrap();
            action
        });
        let site = world.site_for(SiteState::Polymorphic);
        let port = Port::open(&site, Way::Entry);
        (0..2).for_each(|class| _ = world.call(&port, class));
        heat(|| world.call(&port, 0));
        let polymorphic = format!(r"polymorphic at:\nput:\0 [Pünktchen | {:#x}]", world.key(1));
        let expected = [r"monomorphic at:\nput:\0 [Pünktchen]", &polymorphic];
        assert_eq!(names_with("put:"), expected.map(|name| format!("picache::{name}")));

        let dump = site.dump();
        assert!(dump.contains(r"selector 0x4d (at:\nput:\0): polymorphic"), "{dump}");
        assert!(dump.contains(&format!("key {point:#x} (Pünktchen):")), "{dump}");
        world.family.name_key(point, "").unwrap();
        let too_long = world.family.name_key(point, &"x".repeat(1025));
        assert!(matches!(too_long, Err(Error::OutOfRange { value: 1025, .. })));
        assert!(site.dump().contains(&format!("key {point:#x}:")));
    });
}

#[test]
fn a_second_word_is_named_as_what_it_is_in_its_own_family() {
    isolated(|| {
        let engine = world().engine;
        let family = || engine.family(Key::arg(0), |_| Action::constant(0));
        let builders = [family().second_key(Key::arg(1)), family().second_selector(Key::arg(1))];
        for (builder, name) in builders.into_iter().zip(["Float", "Array"]) {
            let family = builder.build().unwrap();
            family.name_key(1, name).unwrap();
            family.name_key(2, "Int").unwrap();
            family.name_selector(2, "length").unwrap();
            // SAFETY: the keys load nothing, and the action is a constant.
            unsafe { Port::open(&family.site(0), Way::Entry).call(1, 2) };
        }
        let expected = ["Float and Int", "Array and length"];
        assert_eq!(names_with(" and "), expected.map(|it| format!("picache::monomorphic [{it}]")));
    });
}
