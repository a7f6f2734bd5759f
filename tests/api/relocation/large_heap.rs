//! Relocation of hundreds of keys, in random order with all that frees or shrinks.
//!
//! `tests/random` has two dozen classes, and at most one of them dies in a collection. Here hashed
//! tables have hundreds of entries, keys may be consecutive numbers, and most of them may die at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use picache::{Action, CodePtr, Engine, Family, Key, Scope, Site, SiteOptions};
use picache_testkit::asm;
use picache_testkit::grid::reclaim;
use picache_testkit::port::{Port, Way, heat};

/// The number of objects. The first few are selectors, and the rest are classes. Any may be a
/// constant.
const OBJECTS: usize = 400;
const SELECTORS: usize = 3;
const METHODS: usize = 3;

struct Heap {
    addresses: Vec<u64>,
    /// The version of each class. It goes up when the class is redefined, or dies and is made again.
    versions: Vec<usize>,
    methods: Vec<CodePtr>,
}

impl Heap {
    fn object_at(&self, address: u64) -> usize {
        self.addresses.iter().position(|&other| other == address).expect("a live object")
    }

    /// The action, and what it returns. Each selector has its own mix, and so its own shapes.
    fn answer(&self, selector: usize, class: usize) -> (Action, u64) {
        let number = class + self.versions[class];
        let object = self.addresses[if selector == 0 { SELECTORS } else { number % OBJECTS }];
        match selector == 2 && number.is_multiple_of(2) {
            true => (Action::call(self.methods[number % METHODS]), (number % METHODS) as u64),
            false => (Action::constant(object), object),
        }
    }
}

/// An address for each object. They are consecutive numbers, or have 32 bits, or are wider.
/// Objects often take each other's places.
fn addresses(random: &mut Rng) -> Vec<u64> {
    let (base, step) = [(1, 1), (0x1000, 0x40), (0x7654 << 32, 0x40)][random.usize(..3)];
    let mut all = Vec::from_iter((0..OBJECTS as u64).map(|index| base + step * index));
    random.shuffle(&mut all);
    all
}

fn family(engine: &Engine, heap: &Arc<Mutex<Heap>>) -> Family {
    let heap = Arc::clone(heap);
    let builder = engine.family(Key::arg(0), move |miss| {
        let heap = heap.lock().unwrap();
        heap.answer(heap.object_at(miss.selector()), heap.object_at(miss.key())).0
    });
    builder.build().unwrap()
}

fn collect(family: &Family, heap: &mut Heap, random: &mut Rng) {
    let mut new = heap.addresses.clone();
    match random.bool() {
        true => new = addresses(random),
        false => new.swap(random.usize(..8), random.usize(..8)),
    }
    let mut moved: HashMap<_, _> = heap.addresses.iter().copied().zip(new.clone()).collect();
    for _ in 0..[0, 2, 2 * OBJECTS][random.usize(..3)] {
        let dead = random.usize(SELECTORS..OBJECTS);
        moved.remove(&heap.addresses[dead]);
        heap.versions[dead] += 1;
    }
    heap.addresses = new;
    // SAFETY: there is one thread.
    unsafe { family.relocate(|_, word| moved.get(&word).copied()) }.unwrap();
}

/// Makes sites, works them, and drops them.
fn wave(family: &Family, heap: &Mutex<Heap>, random: &mut Rng) {
    let engine = family.engine();
    let address = |object: usize| heap.lock().unwrap().addresses[object];
    let make = |_| {
        let selector = random.usize(..SELECTORS);
        let classes = [1, 2, 6, 20, 397][random.usize(..5)];
        let options = SiteOptions::new().counting(random.u8(..4) == 0);
        (family.site_with(address(selector), options).unwrap(), selector, classes)
    };
    let sites: Vec<(Site, usize, usize)> = (0..8).map(make).collect();
    let mut crowd = Vec::from_iter((0..random.usize(..600)).map(|_| family.site(address(0))));
    let mut way = || Way::ALL[random.usize(..Way::ALL.len())];
    let ports = Vec::from_iter(sites.iter().map(|(site, ..)| Port::open(site, way())));
    for _ in 0..60 {
        let index = random.usize(..sites.len());
        let (ref site, selector, classes) = sites[index];
        match random.u8(..12) {
            0 | 1 => collect(family, &mut heap.lock().unwrap(), random),
            2 | 3 => reclaim(engine),
            4 => {
                let class = SELECTORS + random.usize(..classes);
                heap.lock().unwrap().versions[class] += 1;
                family.invalidate(Scope::key(address(class))).unwrap();
            }
            5 => site.reorder(),
            6 => crowd.retain(|_| random.u8(..8) == 0),
            7 => {
                // SAFETY: keys load nothing, and methods read no argument.
                heat(|| unsafe { ports[index].call(address(SELECTORS), 0) });
            }
            _ => {
                for class in SELECTORS..SELECTORS + classes {
                    let (action, result) = heap.lock().unwrap().answer(selector, class);
                    // SAFETY: keys load nothing, and methods read no argument.
                    let got = unsafe { ports[index].call(address(class), 0) };
                    assert_eq!(got, result, "{}", site.dump());
                    assert_eq!(family.lookup(address(selector), address(class)), action);
                }
            }
        }
    }
}

#[test]
fn every_call_runs_the_right_method() {
    for seed in 0..3 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let engine = Engine::new().unwrap();
        let code = [0, 1, 2].map(|result| asm::install(&engine, &asm::returning(result)).unwrap());
        let heap = Arc::new(Mutex::new(Heap {
            addresses: addresses(&mut random),
            versions: vec![0; OBJECTS],
            methods: code.iter().map(|method| method.publish().unwrap()).collect(),
        }));
        for _ in 0..2 {
            let family = family(&engine, &heap);
            wave(&family, &heap, &mut random);
            wave(&family, &heap, &mut random);
            // SAFETY: every call has returned.
            unsafe { family.retire() }.unwrap();
        }
        reclaim(&engine);
        let stats = engine.stats();
        assert_eq!((stats.garbage_bytes, stats.stub_bytes, stats.stubs), (0, 0, 0));
    }
}
