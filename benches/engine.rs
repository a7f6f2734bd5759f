//! The engine's own operations, through lookups, so on any host.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use picache::{Action, Engine, Family, Scope, Site};
use picache_testkit::numbers;

const SELECTOR: u64 = 7;
const SITES: u64 = 100;

/// The answer for each key is that key.
fn family() -> Family {
    let engine = Engine::new().expect("an engine");
    numbers::adding(&engine, 0).relink_limit(0).build().expect("a family")
}

fn sites(family: &Family) -> Vec<Site> {
    (0..SITES).map(|_| family.site(SELECTOR)).collect()
}

fn look_up(site: &Site, key: u64) {
    assert!(site.lookup(black_box(key)) == Action::constant(key));
}

fn create(criterion: &mut Criterion) {
    let family = family();
    criterion.bench_function("create a site", |bencher| {
        bencher.iter_batched(|| (), |()| family.site(SELECTOR), BatchSize::NumIterations(1000));
    });
}

fn hit(criterion: &mut Criterion) {
    let family = family();
    for (state, keys) in [("monomorphic", 1), ("polymorphic", 4), ("hashed", 16)] {
        let site = family.site(SELECTOR);
        for key in 1..=keys {
            look_up(&site, key);
        }
        assert_eq!(site.profile().state.to_string(), state);
        criterion.bench_function(&format!("lookup hit, {state}"), |bencher| {
            bencher.iter(|| look_up(&site, keys));
        });
    }
}

fn miss(criterion: &mut Criterion) {
    let family = family();
    criterion.bench_function("lookup miss, a case that other sites have", |bencher| {
        let unlinked = || family.site(SELECTOR);
        bencher.iter_batched_ref(unlinked, |site| look_up(site, 1), BatchSize::NumIterations(1000));
    });
}

fn invalidate(criterion: &mut Criterion) {
    let family = family();
    let sites = sites(&family);
    let once = |_| {
        for site in &sites {
            look_up(site, 1);
        }
        let start = Instant::now();
        let report = family.invalidate(Scope::pair(SELECTOR, 1)).expect("a barrier");
        let elapsed = start.elapsed();
        assert_eq!(report.sites.len(), sites.len());
        elapsed
    };
    criterion.bench_function(&format!("invalidate {SITES} sites"), |bencher| {
        bencher.iter_custom(|iterations| (0..iterations).map(once).sum());
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = create, hit, miss, invalidate
}
criterion_main!(benches);
