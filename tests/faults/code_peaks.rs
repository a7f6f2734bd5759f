//! After a peak, code memory follows what is live, wherever that lies among the dead.

use picache::{Code, Engine, Error, SiteState};
use picache_testkit::asm;
use picache_testkit::grid::reclaim;
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{STATES, World};

use crate::interpose;
use crate::process::{Child, emulator, isolated, mappings};

const MIB: usize = 1 << 20;
const TRAP: u8 = if cfg!(target_arch = "x86_64") { 0xcc } else { 0 };

/// A block that returns its own length.
struct Method(Code, usize);

impl Method {
    fn new(engine: &Engine, len: usize) -> Result<Method, Error> {
        let is_packed = len % 2 == 1;
        let mut code = if is_packed { engine.allocate_packed(len) } else { engine.allocate(len) }?;
        // SAFETY: the block is readable, and nothing writes it meanwhile.
        let bytes = unsafe { std::slice::from_raw_parts(code.start().as_ptr().cast::<u8>(), len) };
        assert!(*bytes == *vec![TRAP; len], "a new block is full of traps");
        code.write(0, &asm::returning(len as u32))?;
        Ok(Method(code, len))
    }

    fn check(&self) {
        // SAFETY: that is the code's signature.
        let run = unsafe { self.0.publish().unwrap().cast::<extern "C" fn() -> u64>() };
        assert_eq!(run(), self.1 as u64);
    }
}

/// Fills the budget with blocks of up to `most` bytes, and frees all but about one in `odds`.
fn peak(engine: &Engine, most: usize, odds: u32, random: &mut fastrand::Rng) -> Vec<Method> {
    let next = || Method::new(engine, random.usize(32..most)).ok();
    let mut methods: Vec<_> = std::iter::from_fn(next).collect();
    methods.retain(|_| random.u32(..odds) == 0);
    reclaim(engine);
    methods
}

/// The bytes of the pages that `methods` and their prefixes touch.
fn pinned(methods: &[Method]) -> u64 {
    let page = region::page::size();
    let pages = methods.iter().flat_map(|Method(code, len)| {
        let (start, prefix) = (code.start().addr(), if len % 2 == 1 { 16 } else { 32 });
        (start - prefix) / page..(start + len.next_multiple_of(prefix)).div_ceil(page)
    });
    (pages.collect::<std::collections::BTreeSet<_>>().len() * page) as u64
}

fn arenas() -> Vec<region::Region> {
    mappings().into_iter().filter(|it| it.is_shared() && it.is_executable()).collect()
}

#[track_caller]
fn assert_resident_is_committed(engine: &Engine) {
    let page = region::page::size();
    let resident = |arena: &region::Region| {
        let mut flags = vec![0; arena.len() / page];
        let start = arena.as_ptr::<libc::c_void>().cast_mut();
        // SAFETY: there is a flag for each page.
        assert_eq!(unsafe { libc::mincore(start, arena.len(), flags.as_mut_ptr()) }, 0);
        flags.iter().filter(|&flag| flag & 1 == 1).count() * page
    };
    // An emulator may ignore advice.
    if emulator().is_none() {
        let resident = arenas().iter().map(resident).sum::<usize>() as u64;
        assert!(resident <= engine.stats().committed_bytes, "{resident}: {:?}", engine.stats());
    }
}

#[test]
fn only_pages_with_live_code_are_held() {
    isolated(|| {
        let mut random = fastrand::Rng::with_seed(1);
        let shapes = [(MIB / 2, 500, 80), (8 * MIB, 6000, 20), (8 * MIB, 30_000, 2)];
        for (budget, most, odds) in shapes.into_iter().chain([(60 * MIB, MIB, 9)]) {
            for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
                let engine = builder.budget(budget).build().unwrap();
                let mut survivors = Vec::new();
                for _ in 0..3 {
                    survivors.retain(|_| random.bool());
                    survivors.extend(peak(&engine, most, odds, &mut random));
                    assert_eq!(engine.stats().committed_bytes, pinned(&survivors));
                    assert_resident_is_committed(&engine);
                    survivors.iter().for_each(Method::check);
                }
                // What went back is paid for again, and only once.
                let left = budget - engine.stats().committed_bytes as usize;
                let refill: Vec<_> = std::iter::from_fn(|| engine.allocate(2016).ok()).collect();
                assert!(refill.len() >= left / 4096);
                assert_eq!(engine.stats().committed_bytes, budget as u64);
                assert_resident_is_committed(&engine);
            }
        }
    });
}

#[test]
fn a_few_free_pages_are_kept_until_the_budget_needs_them() {
    let engine = Engine::builder().budget(4 * MIB).build().unwrap();
    let [hole, _pin] = [MIB / 2, 1].map(|len| engine.allocate(len).unwrap());
    let before = engine.stats().committed_bytes;
    drop(hole);
    reclaim(&engine);
    assert_eq!(engine.stats().committed_bytes, before);
    engine.allocate(4 * MIB - MIB / 4).unwrap();
}

#[test]
fn arenas_are_used_again() {
    isolated(|| {
        let engine = Engine::builder().budget(64 * MIB).build().unwrap();
        let (mut random, mut survivors) = (fastrand::Rng::with_seed(2), Vec::new());
        let counts = [(); 8].map(|()| {
            survivors = peak(&engine, MIB, 16, &mut random);
            arenas().len()
        });
        assert_eq!(counts[2], counts[7], "{counts:?}");
    });
}

#[test]
fn a_fork_brings_no_page_back() {
    isolated(|| {
        for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
            let engine = builder.budget(40 * MIB).build().unwrap();
            let survivors = peak(&engine, 50_000, 20, &mut fastrand::Rng::with_seed(3));
            let check = || {
                assert_resident_is_committed(&engine);
                survivors.iter().for_each(Method::check);
                Method::new(&engine, 300_000).unwrap().check();
            };
            Child::start(|| {
                Child::start(check).succeeds();
                check();
            })
            .succeeds();
            check();
        }
    });
}

#[test]
fn stubs_use_what_is_left_of_paid_pages_when_the_budget_is_spent() {
    let page = region::page::size();
    let world = World::on(Engine::builder().budget(64 * page).build().unwrap());
    let site = world.site_for(SiteState::Polymorphic);
    let port = Port::open(&site, Way::Attached);
    let [hole, _pin] = [8 * page, 1].map(|len| world.engine.allocate(len).unwrap());
    let ballast = world.engine.allocate(50 * page).unwrap();
    drop(hole);
    reclaim(&world.engine);
    // Too long for the hole, so its pages stay with the system. It leaves nothing at the top.
    let left = 64 * page - world.engine.stats().committed_bytes as usize;
    let start = ballast.start().addr() + 50 * page + 64;
    let _last = world.engine.allocate(start.next_multiple_of(page) - start + left).unwrap();
    assert_eq!(world.engine.stats().committed_bytes, 64 * page as u64);
    world.warm(&port, SiteState::Polymorphic);
    assert_eq!(world.engine.stats().stub_users, 1);
}

#[test]
fn sites_link_among_pages_that_went_back() {
    isolated(|| {
        for page in [1, 4].map(|factor| factor * region::page::size()) {
            Child::start(|| {
                interpose::pretend_page_size(page);
                let world = World::on(Engine::builder().budget(8 * MIB).build().unwrap());
                let survivors = peak(&world.engine, 20_000, 40, &mut fastrand::Rng::with_seed(4));
                for state in STATES.into_iter().cycle().take(300) {
                    let site = world.site_for(state);
                    site.set_counting(state != SiteState::Bound);
                    world.warm(&Port::open(&site, Way::Attached), state);
                }
                assert_resident_is_committed(&world.engine);
                survivors.iter().for_each(Method::check);
            })
            .succeeds();
        }
    });
}
