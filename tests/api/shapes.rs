//! The stub that the engine picks for a site's cases, and what stays the same whichever it is.

use picache::{Action, Engine, Family, Key, Scope, Sequence, SiteOptions, SiteState};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::port::{Port, Way, heat};
use picache_testkit::world::{CLASSES, SELECTOR, World};

extern "C-unwind" fn inherited(_: u64, _: u64) -> u64 {
    500
}

extern "C-unwind" fn overriding(_: u64, _: u64) -> u64 {
    600
}

/// A world's answer for a class, and what a call then returns.
type Method = fn(usize) -> (Action, u64);

/// Has a site meet `classes`, loses one and gains it again, and returns its last dump.
fn dump_after(way: Way, classes: &[usize], method: Method) -> String {
    let world = World::new();
    let keys = Vec::from_iter((0..CLASSES).map(|class| world.key(class)));
    world.intercept(move |miss, _| method(keys.iter().position(|&it| it == miss.key()).unwrap()).0);
    let site = world.family.site(SELECTOR);
    let port = Port::open(&site, way);
    let call_each = || {
        for &class in classes.iter().chain(classes).chain(classes) {
            assert_eq!(world.call(&port, class), method(class).1, "class {class} by {way:?}");
        }
    };
    let call_all = || {
        call_each();
        heat(|| world.call(&port, classes[0]));
        call_each();
    };
    call_all();
    if classes.len() <= 8 {
        let profile = site.profile();
        let counts = (profile.cases.len(), profile.misses as usize, profile.patches as usize);
        assert_eq!(counts, (classes.len(), classes.len(), classes.len()));
        assert_eq!(profile.state, SiteState::Polymorphic);
    }
    let before = world.resolutions();
    world.family.invalidate(Scope::key(world.key(classes[1]))).unwrap();
    call_all();
    assert_eq!(world.resolutions(), before + 1);
    site.dump()
}

#[test]
fn the_cases_decide_the_shape() {
    let same: Method = |_| (Action::call(inherited as *const ()), 500);
    let two: Method = |class| match class % 2 {
        0 => (Action::call(inherited as *const ()), 500),
        _ => (Action::call(overriding as *const ()), 600),
    };
    let constants: Method = |class| (Action::constant(class as u64), class as u64);
    let mixed: Method = |class| match class % 3 {
        0 => (Action::call(inherited as *const ()), 500),
        1 => (Action::field64(8), 1000 + class as u64),
        _ => (Action::constant(class as u64), class as u64),
    };
    let all = &Vec::from_iter(0..CLASSES)[..];
    let shapes: [(&[usize], Method, &[&str]); 9] = [
        (&[0, 1], two, &[]),
        (&[0, 1, 2], mixed, &[]),
        (&[0, 3, 5, 9], same, &["set test"]),
        (&[0, 1, 2, 3, 4, 5, 6], two, &["set test", "set test"]),
        (&[0, 1, 2, 7], constants, &["operand table"]),
        (all, same, &["set test"]),
        (all, two, &["table of callees"]),
        (all, constants, &["operand table"]),
        (all, mixed, &["table of mixed actions"]),
    ];
    for way in Way::MACHINE {
        for (classes, method, wanted) in shapes {
            let dump = dump_after(way, classes, method);
            let tables = dump.lines().filter_map(|line| line.split_once(", hashed, "));
            assert_eq!(Vec::from_iter(tables.map(|(shape, _)| shape.trim())), wanted, "{dump}");
        }
    }
}

/// The first argument is the key, and its answer is a hash of it.
fn by_value(engine: &Engine) -> Family {
    engine.family(Key::arg(0), |miss| Action::constant(result(miss.key()))).build().unwrap()
}

fn result(key: u64) -> u64 {
    (key ^ key >> 32) % 1_000_003
}

#[test]
fn small_keys_index_a_table_until_a_large_one_comes() {
    let family = by_value(&Engine::new().unwrap());
    let site = family.site(SELECTOR);
    let port = Port::open(&site, Way::Attached);
    // SAFETY: the key loads nothing, and the actions are constants.
    let call = |key| assert_eq!(unsafe { port.call(key, 0) }, result(key));
    (0..40).chain(0..40).for_each(call);
    assert!(site.dump().contains("operand table, dense"), "{}", site.dump());
    [1 << 32, u64::MAX, 64].into_iter().chain(0..40).for_each(call);
    assert!(site.dump().contains("operand table, hashed"), "{}", site.dump());
}

#[test]
fn a_growing_table_patches_a_logarithmic_number_of_times() {
    let patterns: [fn(u64) -> u64; 5] =
        [|n| n, |n| n << 52, |n| n << 32 | 7, |n| 4096 * n, |n| (n / 8) << 40 | (n % 8) << 4];
    for pattern in patterns {
        let engine = Engine::new().unwrap();
        let site = by_value(&engine).site_with(SELECTOR, SiteOptions::new().limit(1)).unwrap();
        let port = Port::open(&site, Way::Attached);
        // SAFETY: the key loads nothing, and the actions are constants.
        let call = |n| assert_eq!(unsafe { port.call(pattern(n), 0) }, result(pattern(n)));
        [0, 1, 0].into_iter().for_each(call);
        let before = (engine.stats().patches, site.profile().patches);
        // A large table takes an answer only when it is asked for again.
        (0..4096).flat_map(|n| [n, n]).for_each(call);
        let stats = engine.stats();
        assert_eq!(stats.hashed_answers, 4096);
        assert_eq!((stats.patches, site.profile().patches), before);
        assert!((1..=8 * 12).contains(&stats.table_patches), "{}", stats.table_patches);

        (0..4096).for_each(call);
        assert_eq!(engine.stats(), stats, "a key that is in the table missed");
    }
}

#[test]
fn a_tail_call_for_a_family_needs_no_thunk() {
    let world = World::new();
    let callee = asm::install(&world.engine, &asm::returning(5)).unwrap();
    let target = callee.start();
    world.intercept(move |_, _| Action::call(target));
    let site = world.family.site(SELECTOR);
    let port = Port::open(&site, Way::TailInPlace);
    assert_eq!([0, 0].map(|class| world.call(&port, class)), [5, 5]);
    let dump = site.dump();
    assert!(dump.contains("falling through") && !dump.contains("thunk"), "{dump}");
    assert_eq!((world.call(&port, 1), site.profile().misses), (5, 2));
}

/// A wide constant in a tail call's guard must not be left where the guard falls through.
#[test]
fn a_tail_call_with_a_long_key_path_reaches_its_callee() {
    let world = World::new();
    let callee = asm::install(&world.engine, &asm::returning(5)).unwrap();
    let target = callee.start();
    for key in [Key::arg(0).mask(!7).load64(0), Key::arg(0).load64(0).mask(!7)] {
        let family = world.engine.family(key, move |_| Action::call(target)).build().unwrap();
        let site = family.site(SELECTOR);
        let port = Port::open(&site, Way::TailInPlace);
        assert_eq!([0, 0, 1, 0].map(|class| world.call(&port, class)), [5; 4]);
    }
}

#[test]
fn half_a_tail_call_is_refused() {
    let world = World::new();
    let site = world.family.site(SELECTOR);
    let sequence = Sequence::tail_call_for(&world.family, 0);
    let (bytes, branch) = (sequence.bytes(), sequence.branch_offset());
    let lead = &bytes[branch..bytes.len() - asm::CALL.len()];
    // The last ends its block, and its jump would be another's.
    let at_end = [&asm::NOP.repeat((32 - lead.len()) / asm::NOP.len())[..], lead].concat();
    let wrong = [
        ([lead, asm::CALL].concat(), 0),
        ([lead, &asm::NOP.repeat(5)].concat(), 0),
        (at_end, 32 - lead.len()),
    ];
    for (bytes, branch) in wrong {
        let refusal = Port::through(&site, &Forwarder { bytes, branch }).err();
        assert!(matches!(refusal, Some(picache::Error::NotACall { .. })), "{refusal:?}");
    }
}

#[test]
fn packed_blocks_are_close_and_a_short_guard_still_falls_through() {
    let engine = Engine::new().unwrap();
    let install = |value| {
        let bytes = asm::returning(value);
        let mut code = engine.allocate_packed(bytes.len()).unwrap();
        code.write(0, &bytes).unwrap();
        code
    };
    let blocks = Vec::from_iter((0..8).map(install));
    let starts = Vec::from_iter(blocks.iter().map(|code| code.publish().unwrap()));
    assert!(
        starts.windows(2).all(|it| it[0].addr() % 16 == 0 && it[1].addr() - it[0].addr() == 32)
    );

    let resolver = move |miss: &mut picache::Miss| Action::call(starts[miss.key() as usize]);
    let family = engine.family(Key::arg(0).load32(0), resolver).build().unwrap();
    for class in 0..8_u32 {
        let site = family.site(SELECTOR);
        let port = Port::open(&site, Way::Attached);
        // SAFETY: a receiver is its class, and the callees take nothing.
        let call = |class: u32| unsafe { port.call(&raw const class as u64, 0) };
        assert_eq!([call(class), call(class)], [class.into(); 2]);
        assert!(site.dump().contains("falling through"), "{}", site.dump());
        assert_eq!(call(7 - class), (7 - class).into());
    }
}
