//! Random functions give what a model of them gives, while their sites change.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use fastrand::Rng;
use picache::{Action, BuiltCode, Engine, Family, Key, Scope, Site, SiteOptions, Watch};
use picache_testkit::asm::{ARGUMENTS, RESULT};
use picache_testkit::rounds::reclaim;

use super::{ALIGNMENTS, Jit, calling, engines, run};

const SEEDS: u64 = 40;
const CALLS: usize = 200;
const KEYS: u64 = 12;
const SITES: usize = 6;
const TOKEN: u64 = 1;
/// What a function returns if it comes to a watchpoint that has fired.
const DEOPTIMISED: u32 = 1000;

/// A part of a function. Each site's result is the key for the next.
#[derive(Clone, Copy, Debug)]
enum Step {
    Call(usize),
    Slot(usize),
    Watchpoint,
    Fallbacks,
}

impl Step {
    fn any(rng: &mut Rng) -> Step {
        match rng.usize(..12) {
            0 => Step::Watchpoint,
            1 => Step::Fallbacks,
            2..5 => Step::Call(rng.usize(..SITES)),
            _ => Step::Slot(rng.usize(..SITES)),
        }
    }
}

/// The right answer. `version` stands for the VM's methods, which can be redefined.
fn answer(selector: u64, key: u64, version: u64) -> u64 {
    (key * 5 + selector + version) % KEYS
}

fn model(steps: &[Step], mut key: u64, version: u64, has_fired: bool) -> u64 {
    for step in steps {
        match *step {
            Step::Call(site) | Step::Slot(site) => key = answer(site as u64, key, version),
            Step::Watchpoint if has_fired => return DEOPTIMISED.into(),
            Step::Watchpoint | Step::Fallbacks => {}
        }
    }
    key
}

/// A site that is cold, or has met any number of keys. It may be counting.
fn any_site(rng: &mut Rng, family: &Family, selector: u64) -> Site {
    let options = SiteOptions::new().limit(rng.usize(1..6)).counting(rng.usize(..8) == 0);
    let site = family.site_with(selector, options).unwrap();
    for _ in 0..rng.usize(..3) * rng.usize(..6) {
        site.lookup(rng.u64(..KEYS));
    }
    site
}

fn build(rng: &mut Rng, steps: &[Step], sites: &[Site], watch: &Watch) -> BuiltCode {
    let mut jit = Jit::new(sites[0].family().engine());
    jit.builder = jit.builder.packed(rng.bool());
    jit.asm.copy_register(RESULT, ARGUMENTS[0]);
    let mut targets = Vec::new();
    for step in steps {
        jit.asm.result_to_argument();
        jit.asm.nops(rng.usize(..ALIGNMENTS));
        match *step {
            Step::Call(site) => jit.call(&sites[site]),
            Step::Slot(site) => {
                jit.slot(&sites[site], &calling().may_call(rng.bool()).spare_bytes(rng.u8(..8)));
            }
            Step::Watchpoint => targets.push(jit.watchpoint(watch)),
            Step::Fallbacks => jit.fallbacks(),
        }
    }
    jit.asm.leave();
    for target in targets {
        jit.bind(target);
    }
    jit.asm.set_result(DEOPTIMISED);
    jit.finish().unwrap()
}

fn check(engine: &Engine, seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let version = Rc::new(Cell::new(0));
    let current = Rc::clone(&version);
    let family = engine.local_family(Key::arg(0), move |miss| {
        Action::constant(answer(miss.selector(), miss.key(), current.get()))
    });
    let family = family.build().unwrap();
    let sites = Vec::from_iter((0..SITES as u64).map(|selector| any_site(rng, &family, selector)));
    let watch = engine.watch(0);
    watch.add_token(&family, TOKEN).unwrap();
    let steps = Vec::from_iter((0..rng.usize(1..16)).map(|_| Step::any(rng)));
    let code = build(rng, &steps, &sites, &watch);

    let of_sites =
        BTreeSet::from_iter(sites.iter().flat_map(Site::return_addresses).map(|it| it.addr()));
    let of_code = BTreeSet::from_iter(code.return_addresses().map(|(address, _)| address.addr()));
    assert_eq!(of_code, of_sites, "seed {seed}: {steps:?}");

    for _ in 0..CALLS {
        match rng.usize(..CALLS) {
            0 => _ = family.invalidate(Scope::token(TOKEN)).unwrap(),
            1..4 => {
                version.set(version.get() + 1);
                for selector in 0..SITES as u64 {
                    family.invalidate(Scope::selector(selector)).unwrap();
                }
            }
            4..14 => reclaim(engine),
            _ => {}
        }
        let key = rng.u64(..KEYS);
        let expected = model(&steps, key, version.get(), watch.has_fired());
        assert_eq!(run(&code, key), expected, "seed {seed}: {steps:?}");
    }
    drop(code);
    assert_eq!(engine.stats().links, 0, "seed {seed}: {steps:?}");
}

#[test]
fn random_functions_agree_with_their_model() {
    for engine in engines() {
        for seed in 0..SEEDS {
            check(&engine, seed);
        }
    }
}
