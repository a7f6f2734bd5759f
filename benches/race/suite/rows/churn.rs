//! Classes that are made, used briefly and dropped, as singleton classes and mocks are.

use std::cell::Cell;
use std::hint::black_box;

use picache::{Action, Engine, Family, Key, Scope, Site};

use crate::suite::interpreter::vm::{CODES, Method, Object};
use crate::suite::report::{Outcome, Table};
use crate::suite::timing::{Effort, interleave, time};
use crate::suite::workload::SELECTORS;

const SITES_FOR_A_CLASS: usize = 4;
const CLASSES_FOR_A_RECLAIM: usize = 256;
/// Keys come round again, as addresses do, so an answer that outlived its class gives a wrong sum.
/// That takes longer than a reclaim, so nothing that was built for the old class is still there.
const KEYS: usize = 2 * CLASSES_FOR_A_RECLAIM;

struct Class {
    instance: Object,
    /// The data word of its methods, less their selector. No two classes have the same.
    methods: u64,
}

impl Class {
    fn new(key: usize, serial: usize) -> Box<Class> {
        let instance = Object { class: 0x10_0000 + 208 * key as u32, field: 0 };
        black_box(Box::new(Class { instance, methods: (serial * SELECTORS) as u64 }))
    }

    fn send(&self, (selector, site): &(u64, Site)) {
        let method = Method { code: CODES[0], data: self.methods + selector };
        let action = site.lookup_with(self.instance.class.into(), |_| method.action());
        // SAFETY: every answer is a method.
        let Method { code, data } = unsafe { Method::from_action(action) };
        assert_eq!(code(&self.instance, data), method.data + 1, "a wrong method ran");
    }
}

struct Vm {
    engine: Engine,
    family: Family,
    /// Each with its selector.
    sites: Vec<(u64, Site)>,
    steady: Vec<Class>,
    next_serial: Cell<usize>,
}

impl Vm {
    fn new(sites: usize, steady: usize, relink_limit: Option<u32>) -> Vm {
        let engine = Engine::for_lookups().expect("an engine");
        let mut family = engine.family(Key::arg(0), |_| Action::constant(0).once());
        if let Some(limit) = relink_limit {
            family = family.relink_limit(limit);
        }
        let family = family.build().expect("a family");
        let selectors = (0..SELECTORS as u64).cycle().take(sites);
        let sites: Vec<_> = selectors.map(|selector| (selector, family.site(selector))).collect();
        let steady: Vec<_> = (0..steady).map(|n| *Class::new(KEYS + n, n)).collect();
        for site in &sites {
            steady.iter().for_each(|class| class.send(site));
        }
        Vm { engine, family, sites, next_serial: Cell::new(steady.len()), steady }
    }

    fn one_life(&self) {
        let serial = self.next_serial.replace(self.next_serial.get() + 1);
        let class = Class::new(serial % KEYS, serial);
        let first = serial * SITES_FOR_A_CLASS % self.sites.len();
        for (n, site) in self.sites[first..first + SITES_FOR_A_CLASS].iter().enumerate() {
            class.send(site);
            if !self.steady.is_empty() {
                self.steady[(serial + n) % self.steady.len()].send(site);
            }
        }
        self.family.invalidate(Scope::key(class.instance.class.into())).expect("an invalidation");
        drop(class);
        if serial.is_multiple_of(CLASSES_FOR_A_RECLAIM) {
            let epoch = self.engine.epoch().expect("an epoch");
            // SAFETY: this is the only thread, and it is between sends.
            unsafe { self.engine.reclaim(epoch) }.expect("a reclaim");
        }
    }
}

pub fn churn(effort: &Effort) -> Outcome {
    let effort = &effort.brief();
    let mut table = Table::new("sites | steady classes | relink limit", &["ours"]).without_ratio();
    for sites in [SITES_FOR_A_CLASS, if effort.is_quick { 16 } else { 1024 }] {
        for steady in [0, 1, 4] {
            for (limit, name) in [(None, "default"), (Some(0), "none")] {
                let figures = effort.over_builds(|_| {
                    let vm = Vm::new(sites, steady, limit);
                    let lives = |count| (0..count).for_each(|_| vm.one_life());
                    // Takes every site past the default limit, so that all rounds are alike.
                    lives(20 * sites / SITES_FOR_A_CLASS);
                    interleave(effort.rounds, &[&|| time(KEYS, || lives(KEYS)).0])
                });
                table.push(format!("{sites} | {steady} | {name}"), figures);
            }
        }
    }
    Ok(table)
}
