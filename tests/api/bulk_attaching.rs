//! Attaching all of a function's calls and inline slots at once.

use std::ops::Range;

use picache::{Code, Engine, Error, Family, Site, SiteOptions, SitePlace, SlotOptions};
use picache_testkit::asm::{self, Call, SlotCode};
use picache_testkit::numbers;
use picache_testkit::port::Method;
use picache_testkit::rounds::reclaim;

/// The distance between two functions in a block.
const STRIDE: usize = 128;

/// One block with many copies of a function that has a slot and a call.
struct Functions {
    code: Code,
    layout: SlotCode,
    options: SlotOptions,
}

impl Functions {
    fn new(engine: &Engine, count: usize) -> Functions {
        let layout = SlotCode::new(64, Call::OutOfLine);
        let mut bytes = layout.bytes.clone();
        assert!(bytes.len() <= STRIDE);
        bytes.resize(STRIDE, 0);
        let code = asm::install(engine, &bytes.repeat(count)).unwrap();
        Functions { code, layout, options: SlotOptions::new() }
    }

    fn branch(&self, index: usize) -> usize {
        STRIDE * index + self.layout.branch
    }

    fn slot(&self, index: usize) -> Range<usize> {
        STRIDE * index + self.layout.slot.start..STRIDE * index + self.layout.slot.end
    }

    fn fallback(&self, index: usize) -> usize {
        STRIDE * index + self.layout.fallback
    }

    /// The place of each site, in the function with its index. Every other one has a slot.
    fn places<'a>(&'a self, sites: &'a [Site]) -> Vec<SitePlace<'a>> {
        let place = |(index, site)| {
            let call = SitePlace::call(site, self.branch(index));
            match index % 2 {
                0 => call.with_slot(self.slot(index), self.fallback(index), &self.options),
                _ => call,
            }
        };
        Vec::from_iter(sites.iter().enumerate().map(place))
    }

    /// Calls a function whose slot is attached.
    #[track_caller]
    fn check(&self, index: usize, key: u64) {
        let start = self.code.publish().unwrap().as_ptr().wrapping_add(STRIDE * index);
        // SAFETY: the function is attached, and its site's actions are constants.
        let result = unsafe { picache::CodePtr::from(start).cast::<Method>()(key, 0) };
        assert_eq!(result, numbers::sum(index as u64, key, 0));
    }
}

fn family(engine: &Engine) -> Family {
    numbers::summing(engine).build().unwrap()
}

fn sites(family: &Family, selectors: Range<u64>) -> Vec<Site> {
    family.sites(selectors.map(|selector| (selector, SiteOptions::new()))).unwrap()
}

#[test]
fn each_place_gets_its_own_site_whatever_its_family_and_shard() {
    let engine = Engine::new().unwrap();
    let families = [family(&engine), family(&engine)];
    let mut all = sites(&families[0], 0..600);
    all.extend((600..610).map(|selector| families[selector as usize / 2 % 2].site(selector)));
    all[2].lookup(7);
    let functions = Functions::new(&engine, all.len());
    let attached = functions.code.attach_all(&functions.places(&all)).unwrap();
    assert_eq!((attached.calls.len(), attached.slots.len()), (610, 305));
    assert_eq!(engine.stats().links, 610);
    assert_eq!([0, 1].map(|slot| attached.slots[slot].is_armed()), [false, true]);

    for index in (0..all.len()).step_by(2) {
        functions.check(index, 7);
        assert!(attached.slots[index / 2].is_armed());
    }
    for (index, site) in all.iter().enumerate() {
        let after_call = functions.branch(index) + asm::CALL.len();
        let listed = Vec::from_iter(site.return_addresses().iter().map(|it| it.addr()));
        assert_eq!(listed, [functions.code.start().addr() + after_call]);
    }
    drop(attached);
    assert_eq!(engine.stats().links, 0);
}

#[test]
fn no_places_attach_nothing() {
    let attached = Engine::new().unwrap().allocate(16).unwrap().attach_all(&[]).unwrap();
    assert_eq!((attached.calls.len(), attached.slots.len()), (0, 0));
}

#[test]
fn a_refusal_is_that_of_the_one_place_and_leaves_nothing_attached() {
    let engine = Engine::new().unwrap();
    let all = sites(&family(&engine), 0..4);
    let stranger = family(&Engine::new().unwrap()).site(3);
    let functions = Functions::new(&engine, all.len());
    let Functions { code, options, .. } = &functions;
    let (site, branch, slot) = (&all[3], functions.branch(3), functions.slot(3));
    let with_slot = |slot: Range<usize>, fallback| {
        let refusal = site.attach_slot(code, slot.clone(), fallback).unwrap_err();
        (SitePlace::call(site, branch).with_slot(slot, fallback, options), refusal)
    };
    let call = |site, offset| {
        (SitePlace::call(site, offset), Site::attach(site, code, offset).unwrap_err())
    };
    let taken = all[0].attach(code, functions.branch(0)).unwrap();
    let twice = call(site, functions.branch(0));
    assert!(matches!(twice.1, Error::AlreadyAttached { .. }));
    drop(taken);
    let wrong = [
        twice,
        call(&stranger, branch),
        call(site, 3 * STRIDE),
        call(site, 1 << 20),
        with_slot(slot.start..slot.start + 1, functions.fallback(3)),
        with_slot(slot.start..1 << 20, functions.fallback(3)),
        with_slot(slot.clone(), 1 << 20),
    ];
    for (place, refusal) in wrong {
        let mut places = functions.places(&all[..3]);
        places.push(place);
        assert_eq!(code.attach_all(&places).unwrap_err(), refusal);
        assert_eq!(engine.stats().links, 0, "{refusal}");
        assert!(all.iter().all(|site| !site.dump().contains("inline slot")), "{refusal}");

        // The same places can be attached again at once.
        let attached = code.attach_all(&functions.places(&all)).unwrap();
        functions.check(2, 5);
        drop(attached);
        reclaim(&engine);
    }
}
