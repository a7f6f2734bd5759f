//! Bad input gives an error that names its cause, and changes nothing.

use picache::{
    Action, Convention, Engine, Error, FamilyBuilder, Key, Register, Scope, SiteOptions, Tables,
};
#[cfg(machine_code)]
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{SELECTOR, World};

#[track_caller]
fn assert_names<T>(outcome: Result<T, Error>, cause: &str) {
    let message = outcome.map(drop).expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

/// Checks that `attempt` leaves the engine as it was, and working.
fn unchanged_by(world: &World, attempt: impl FnOnce()) {
    let before = world.engine.stats();
    attempt();
    assert_eq!(world.engine.stats(), before);
    assert_eq!(world.call(&Port::open(&world.family.site(SELECTOR), Way::FASTEST), 4), 4);
}

fn family(world: &World, key: Key) -> FamilyBuilder {
    world.engine.family(key, |_| Action::constant(0))
}

#[test]
fn impossible_keys() {
    let key = || Key::arg(0);
    let world = World::new();
    unchanged_by(&world, || {
        #[allow(clippy::reversed_empty_ranges, reason = "that is the mistake")]
        let keys = [
            (Key::arg(8), "not passed in a register"),
            (Key::arg(usize::MAX), "not passed in a register"),
            (key().load64(0).null(1), "must come before"),
            (key().load64(0).load64(0).load32(0), "number of loads is 3"),
            ((0..9).fold(key(), |key, n| key.immediate(0xff, n, n)), "number of tests is 9"),
            ((0..9).fold(key(), Key::offset), "number of steps is 9"),
            (key().immediate(1, 2, 0), "outside its mask"),
            (key().immediate_unless(0, 0, 0), "mask is zero"),
            (key().immediate_range(2..=1, 0), "range is empty"),
            (key().shift_right(64), "below 64"),
            (key().shift_right(256), "below 64"),
            (key().mask(0), "mask of zero"),
        ];
        for (key, cause) in keys {
            assert_names(family(&world, key).build(), cause);
        }
        assert_names(family(&world, key()).field_base(key().null(1)).build(), "field base");
        assert_names(
            family(&world, key()).field_base(Key::arg(9)).build(),
            "not passed in a register",
        );
        assert_names(family(&world, key()).relink_limit(256).build(), "from 0 to 255");
    });
}

#[test]
#[cfg(not(backend = "none"))]
fn impossible_conventions() {
    let (stack_pointer, argument) = if cfg!(target_arch = "x86_64") { (4, 1) } else { (31, 0) };
    let registers = |numbers: &[u8]| numbers.iter().map(|&n| Register::new(n)).collect::<Vec<_>>();
    let c = Convention::c;
    let mut conventions = vec![
        (c().data_in_arg(8), "not passed in a register"),
        (c().data_in(Register::new(stack_pointer)), "reserved or does not exist"),
        (c().result_in(Register::new(200)), "reserved or does not exist"),
        (c().scratch(&registers(&[10])), "too few scratch"),
        (c().scratch(&registers(&[10, 11, 10])), "twice"),
        (c().scratch(&registers(&[10, 11, argument])), "both an argument and scratch"),
        (c().tag_in(Register::new(11), 1), "twice"),
        (c().tag_in(Register::new(0), 1), "holds a tag"),
        (c().arguments(&[]), "not passed in a register"),
    ];
    if cfg!(target_arch = "aarch64") {
        conventions.push((c().scratch(&registers(&[9, 10, 11, 12, 13])), "must be scratch"));
        conventions.push((c().data_in(Register::new(17)), "cannot carry"));
    }
    let world = World::new();
    unchanged_by(&world, || {
        for (convention, cause) in conventions {
            assert_names(family(&world, Key::arg(0)).convention(convention).build(), cause);
        }
    });
}

#[test]
fn impossible_tables_and_site_options() {
    let world = World::new();
    unchanged_by(&world, || {
        for (tables, cause) in [
            (Tables::new().compressed_classes(0, 64), "below 64"),
            (Tables::new().itable_rows(12, 0, 8), "do not fit"),
            (Tables::new().itable_rows(16, 4, 8), "overlap"),
            (Tables::new().pass_record(), "no record"),
        ] {
            assert_names(family(&world, Key::arg(0)).tables(tables).build(), cause);
        }
        let options = SiteOptions::new();
        for (options, cause) in [
            (options.limit(0), "limit is 0, but must be from 1 to 16"),
            (options.limit(17), "limit is 17"),
            (options.limit(257), "limit is 257"),
            (options.vtable(1 << 24), "a slot is 16777216"),
            (options.itable(0, 0), "interface 0"),
        ] {
            assert_names(world.family.site_with(0, options), cause);
        }
        let tableless = family(&world, Key::arg(0)).build().unwrap();
        assert_names(tableless.site_with(0, options.vtable(0)), "describes no vtable");
        assert_names(tableless.site_with(0, options.itable(1, 0)), "describes no itable");
    });
}

#[test]
#[cfg(machine_code)]
fn addresses_that_cannot_be_attached_or_written() {
    for Forwarder { bytes, branch } in
        [Forwarder::aligned(), Forwarder::unaligned(), Forwarder::tail()]
    {
        let world = World::new();
        let mut code = asm::install(&world.engine, &bytes).unwrap();
        let [site, other] = [(); 2].map(|()| world.family.site(SELECTOR));
        let _attachment = site.attach(&code, branch).unwrap();
        let start = code.start().as_ptr();
        // SAFETY: the block is readable, and this long.
        let contents = || unsafe { std::slice::from_raw_parts(start, bytes.len()) }.to_vec();
        let attached = contents();
        unchanged_by(&world, || {
            assert_names(site.attach(&code, branch), "already attached");
            assert_names(other.attach(&code, branch), "already attached");
            assert_names(other.attach(&code, 0), "no direct call or jump");
            assert_names(other.attach(&code, 1), "no direct call or jump");
            assert_names(other.attach(&code, bytes.len() - 1), "in a block of code");
            assert_names(other.attach(&code, usize::MAX), "in a block of code");
            let writer = picache::CodeWriter::new(|_| unreachable!("nothing is attached"));
            // SAFETY: neither address is attached.
            unsafe {
                assert_names(
                    other.attach_foreign(std::ptr::null::<u8>(), &writer),
                    "no direct call",
                );
                assert_names(other.attach_foreign(start.add(branch), &writer), "already attached");
            }
            assert_names(code.write(branch + 3, &[0]), "already attached");
            assert_names(code.write(0, &bytes), "already attached");
            assert_names(code.write(bytes.len(), &[0]), "in a block of code");
            assert_names(world.engine.allocate(0), "length of a block");
            assert_names(world.engine.allocate(usize::MAX), "length of a block");
        });
        assert_eq!(contents(), attached);
    }
}

#[test]
fn handles_of_another_engine_or_family() {
    let (world, stranger) = (World::new(), World::new());
    let sibling = World::on(world.engine.clone());
    let (site, theirs) = (world.family.site(SELECTOR), stranger.family.site(SELECTOR));
    unchanged_by(&world, || {
        #[cfg(machine_code)]
        {
            let Forwarder { bytes, branch } = Forwarder::aligned();
            let code = asm::install(&stranger.engine, &bytes).unwrap();
            assert_names(site.attach(&code, branch), "another engine");
        }
        assert_names(
            world.engine.batch().invalidate(&stranger.family, Scope::all()),
            "another engine",
        );
        assert_names(world.engine.batch().reset(&theirs), "another engine");
        assert_names(world.family.invalidate(Scope::site(&theirs)), "another family");
        assert_names(sibling.family.invalidate(Scope::site(&site)), "another family");
        // SAFETY: no call is under way.
        assert_names(
            unsafe { world.engine.reclaim(stranger.engine.epoch().unwrap()) },
            "another engine",
        );
    });
}

#[test]
#[cfg(machine_code)]
fn a_budget_below_one_page_or_used_up() {
    assert_names(Engine::builder().budget(100).build(), "the budget is 100");
    let world = World::on(Engine::builder().budget(1 << 20).build().unwrap());
    unchanged_by(&world, || {
        assert_names(world.engine.allocate(2 << 20), "budget of 1048576 bytes")
    });
}

#[test]
#[cfg(machine_code)]
fn a_lookup_only_engine_has_no_machine_code() {
    let world = World::on(Engine::for_lookups().unwrap());
    let site = world.family.site(SELECTOR);
    assert_eq!(world.engine.patching(), Err(Error::LookupOnly));
    for way in Way::MACHINE {
        assert_eq!(Port::try_open(&site, way).err(), Some(Error::LookupOnly));
    }
    assert_eq!(world.call(&Port::open(&site, Way::Lookup), 3), 3);
}
