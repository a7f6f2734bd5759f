//! Dispatch that real runtimes got slow or large, and what picache promises instead.

use picache::{Action, Engine, Key, Scope, SiteOptions, SiteState};
use picache_testkit::asm;
use picache_testkit::port::{COLD_CALLS, Port, Way, heat};
use picache_testkit::world::{SELECTOR, World};

#[test]
fn receivers_that_swap_for_ever_miss_twice() {
    for way in [Way::Attached, Way::Entry] {
        let world = World::new();
        let sites = [(); 2].map(|()| world.family.site(SELECTOR));
        let ports = sites.each_ref().map(|site| Port::open(site, way));
        let (mut classes, mut settled) = ([0, 1], 0);
        for iteration in 0..1_000_000 {
            assert_eq!(world.call(&ports[0], classes[0]), classes[0] as u64);
            assert_eq!(world.call(&ports[1], classes[1]), classes[1] as u64);
            classes.swap(0, 1);
            // By now each site has met both classes, and one of them has made it hot.
            if iteration == 2 * (COLD_CALLS + 1) {
                settled = world.engine.stats().patches;
            }
        }
        assert_eq!(world.engine.stats().patches, settled);
        for site in &sites {
            assert_eq!((site.profile().misses, site.profile().patches), (2, 2));
        }
    }
}

#[test]
fn a_site_keyed_on_a_name_loads_the_field_and_a_known_name_needs_no_guard() {
    let [x, y] = ["x", "y"].map(|name| name.as_ptr() as u64);
    let point = [3_u64, 4];
    let point = point.as_ptr() as u64;
    for way in Way::MACHINE {
        let engine = Engine::new().unwrap();
        let field =
            move |miss: &mut picache::Miss| Action::field64(if miss.key() == x { 0 } else { 8 });
        let properties = engine.family(Key::arg(1), field).field_base(Key::arg(0)).build().unwrap();
        let by_name = properties.site(0);
        let known = properties.site_with(0, SiteOptions::new().bound_to_key(y)).unwrap();
        let ports = [&by_name, &known].map(|site| Port::open(site, way));
        for (name, value) in [(x, 3), (y, 4), (x, 3), (y, 4)] {
            // SAFETY: the point has both fields, and a name is not loaded from.
            assert_eq!(ports.each_ref().map(|port| unsafe { port.call(point, name) }), [value, 4]);
        }
        assert_eq!(
            (by_name.profile().state, by_name.profile().misses),
            (SiteState::Polymorphic, 2)
        );
        assert_eq!((known.profile().state, known.profile().misses), (SiteState::Bound, 1));
        let stub = known.dump();
        let stub: Vec<_> =
            stub.lines().skip_while(|line| !line.contains("stub at")).skip(1).collect();
        assert_eq!(stub.len(), 2, "a load and a return: {stub:?}");
    }
}

#[test]
fn creating_sites_generates_no_code() {
    let world = World::new();
    let before = world.engine.stats();
    let sites: Vec<_> = (0..100_000).map(|selector| world.family.site(selector)).collect();
    let after = world.engine.stats();
    assert_eq!(after.sites(SiteState::Unlinked), sites.len() as u64);
    assert_eq!((after.stub_bytes, after.committed_bytes), (0, before.committed_bytes));
}

#[test]
fn sites_with_the_same_cases_share_one_stub() {
    const SITES: usize = 10_000;
    let world = World::new();
    let mut function = asm::Assembler::function();
    function.enter();
    // Each call gets the receiver that the one before returned.
    let mut branches = Vec::new();
    for _ in 0..SITES {
        branches.push(function.patchable_call());
        function.result_to_argument();
    }
    function.leave();
    let code = asm::install(&world.engine, &function.finish()).unwrap();
    // Neither the selector nor the order in which a site meets its classes matters.
    let sites: Vec<_> = (0..SITES as u64).map(|n| world.family.site(n % 7)).collect();
    let attach = |(site, &branch): (&picache::Site, _)| site.attach(&code, branch).unwrap();
    let _attachments: Vec<_> = sites.iter().zip(&branches).map(attach).collect();
    let next: Vec<_> =
        (0..3).map(|class| (world.key(class), world.receiver((class + 1) % 3))).collect();
    world.intercept(move |miss, _| {
        Action::constant(next.iter().find(|(key, _)| *key == miss.key()).unwrap().1)
    });
    // SAFETY: the code calls each site in turn, and every action returns an object.
    let run: extern "C" fn(u64) -> u64 = unsafe { code.publish().unwrap().cast() };
    for class in 0..3 {
        assert_eq!(run(world.receiver(class)), world.receiver((class + SITES) % 3));
    }
    heat(|| run(world.receiver(0)));
    let stats = world.engine.stats();
    assert_eq!((stats.stubs, stats.stub_users), (1, SITES as u64));
    // They include a cold stub for each 512 calls of a shard, which is longer on aarch64.
    let most_bytes = if cfg!(target_arch = "aarch64") { 6144 } else { 4096 };
    assert!(
        stats.stub_bytes < most_bytes,
        "the stubs on the way are shared too: {}",
        stats.stub_bytes
    );
}

#[test]
fn one_guard_falls_through_into_a_callee_of_ours() {
    let world = World::new();
    let callee = asm::install(&world.engine, &asm::returning(5)).unwrap();
    let target = callee.start();
    world.intercept(move |_, _| Action::call(target));
    let falls_through = |class| {
        let site = world.family.site(SELECTOR);
        let port = Port::open(&site, Way::Attached);
        assert_eq!([world.call(&port, class), world.call(&port, class)], [5, 5]);
        let dump = site.dump();
        assert_eq!((world.call(&port, class + 1), site.profile().misses), (5, 2), "it does guard");
        dump.contains("falling through")
    };
    assert!(falls_through(0));
    assert!(!falls_through(2), "the place is taken");
    assert!(falls_through(0), "the guard is shared");
    world.family.invalidate(Scope::all()).unwrap();
    // SAFETY: no call is under way.
    unsafe { world.engine.reclaim(world.engine.epoch().unwrap()) }.unwrap();
    assert!(falls_through(2), "the place is free again");
}
