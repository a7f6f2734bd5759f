//! The public operations. Each makes a few records of its own, and counts the pages that it then touches.
//!
//! Some are left out because all records are their own: `Engine::stats`, and `visit`, `relocate`,
//! `Scope::all` and `Scope::matching` in the crowded family. The last four are tried in another family.

use std::mem::forget;

use picache::{Action, Family, Scope, Site, SiteOptions, SlotOptions};
use picache_testkit::asm::RETURN;

use crate::crowd::{
    self, COMMON_CODE, COMMON_KEY, COMMON_SELECTOR, Crowd, EMPTY_SELECTOR, Function, twice,
};
use crate::pages::touched_by;

/// It is given a word that nothing has used, to be its selector, key or token. The next few are free too.
pub type Operation = fn(&Crowd, u64) -> usize;

/// A site that has cached `word` as its key, with an attachment and an inline slot.
fn compiled_site(family: &Family, word: u64) -> Site {
    let site = family.site_with(word, SiteOptions::new().user_word(word)).unwrap();
    site.lookup(word);
    let function = Function::new(family.engine());
    forget((function.attach_call(&site), function.attach_slot(&site), function));
    site
}

/// A family with one compiled site, in the crowd's engine.
fn neighbour(crowd: &Crowd, word: u64) -> Site {
    let family = crowd::family(&crowd.engine).build().unwrap();
    family.name_selector(word, "own").unwrap();
    compiled_site(&family, word)
}

/// Measures an invalidation that must change `site` and no other.
fn invalidation_of(site: &Site, scope: Scope<'_>) -> usize {
    touched_by(|| assert_eq!(site.family().invalidate(scope).unwrap().sites.len(), 1))
}

/// Measures an invalidation that must remove one answer from the hashed tables.
fn removal_from_table(family: &Family, scope: Scope<'_>) -> usize {
    let before = family.engine().stats().hashed_answers;
    let pages = touched_by(|| _ = family.invalidate(scope).unwrap());
    assert_eq!(family.engine().stats().hashed_answers, before - 1);
    pages
}

/// Measures an epoch and its reclaim, which must rewrite the slot of `function`.
fn rewriting_of(crowd: &Crowd, function: &Function) -> usize {
    let before = function.slot_body();
    let pages = touched_by(|| crowd.reclaim());
    assert_ne!(function.slot_body(), before);
    pages
}

pub const SITES: &[(&str, Operation)] = &[
    ("make and drop a site", |crowd, word| touched_by(|| drop(crowd.family.site(word)))),
    ("make sites in bulk", |crowd, word| {
        touched_by(|| drop(crowd.family.sites([(word, SiteOptions::new())]).unwrap()))
    }),
    ("miss", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        touched_by(|| _ = site.lookup(COMMON_KEY))
    }),
    ("hit at a busy site", |crowd, _| touched_by(|| _ = crowd.busy_site.lookup(COMMON_KEY))),
    ("go megamorphic", |crowd, _| {
        touched_by(|| drop(crowd::megamorphic_site(&crowd.family, COMMON_SELECTOR)))
    }),
    ("add to a crowded table", |crowd, word| {
        touched_by(|| twice(|| crowd.family.lookup(COMMON_SELECTOR, word)))
    }),
    ("start a table", |crowd, word| touched_by(|| _ = crowd.family.lookup(word, COMMON_KEY))),
    ("count and reorder", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        touched_by(|| {
            site.set_counting(true);
            site.lookup(COMMON_KEY);
            site.reorder();
        })
    }),
    ("profile of a busy site", |crowd, _| touched_by(|| drop(crowd.busy_site.profile()))),
    ("dump", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        touched_by(|| drop(site.dump()))
    }),
    ("reset", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        touched_by(|| _ = site.reset().unwrap())
    }),
    ("give and remove a name", |crowd, word| {
        touched_by(|| {
            crowd.family.name_key(word, "own").unwrap();
            crowd.family.name_key(word, "").unwrap();
        })
    }),
    ("add a handler", |crowd, word| {
        let program = crowd::program(word);
        touched_by(|| _ = crowd.family.handler(&program).unwrap())
    }),
];

pub const CODE: &[(&str, Operation)] = &[
    ("allocate, write, publish and drop code", |crowd, _| {
        touched_by(|| _ = Function::new(&crowd.engine).code.publish().unwrap())
    }),
    ("drop code with attachments", |crowd, _| {
        let function = Function::new(&crowd.engine);
        let _attached =
            (function.attach_call(&crowd.busy_site), function.attach_slot(&crowd.busy_site));
        touched_by(|| drop(function))
    }),
    ("build a function with a busy site and a cold one", |crowd, word| {
        let options = SlotOptions::new().expects(Action::constant(word));
        touched_by(|| {
            let mut builder = crowd.engine.code_builder();
            let mut bytes = builder.slot(&crowd.busy_site, 0, &options).unwrap();
            bytes.extend(builder.slot(crowd.family.site(word), bytes.len(), &options).unwrap());
            bytes.extend(RETURN);
            assert_eq!(builder.finish(&bytes).unwrap().slots().len(), 2);
        })
    }),
    ("split a block and free a part", |crowd, _| {
        let mut code = crowd.engine.allocate(64).unwrap();
        // SAFETY: nothing has led into the block.
        touched_by(|| unsafe { code.split_off(32).unwrap().free_now() })
    }),
    ("new entry", |crowd, word| {
        let site = crowd.family.site(word);
        touched_by(|| _ = site.entry().unwrap())
    }),
    ("entry of a busy site", |crowd, _| touched_by(|| _ = crowd.busy_site.entry().unwrap())),
    ("attach and detach at a busy site", |crowd, _| {
        let function = Function::new(&crowd.engine);
        touched_by(|| drop(function.attach_call(&crowd.busy_site)))
    }),
    ("attach and drop a slot at a busy site", |crowd, _| {
        let function = Function::new(&crowd.engine);
        touched_by(|| drop(function.attach_slot(&crowd.busy_site)))
    }),
    ("is_armed at a busy site", |crowd, _| touched_by(|| assert!(crowd.busy_slot.is_armed()))),
    ("is_stub and faulting_slot", |crowd, _| {
        let function = Function::new(&crowd.engine);
        let _slot = function.attach_slot(&crowd.busy_site);
        touched_by(|| {
            assert!(crowd.engine.faulting_slot(function.slot_address()).is_some());
            assert!(
                crowd.engine.faulting_slot(function.code.start().as_ptr() as usize - 1).is_none()
            );
            assert!(!crowd.engine.is_stub(function.slot_address()));
        })
    }),
];

pub const INVALIDATIONS: &[(&str, Operation)] = &[
    ("a key", |crowd, word| invalidation_of(&compiled_site(&crowd.family, word), Scope::key(word))),
    ("a selector", |crowd, word| {
        invalidation_of(&compiled_site(&crowd.family, word), Scope::selector(word))
    }),
    ("a selector whose sites have no cases", |crowd, word| {
        crowd.family.lookup(EMPTY_SELECTOR, word);
        removal_from_table(&crowd.family, Scope::selector(EMPTY_SELECTOR))
    }),
    ("a token", |crowd, word| {
        invalidation_of(&compiled_site(&crowd.family, word), Scope::token(word))
    }),
    ("a site", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        invalidation_of(&site, Scope::site(&site))
    }),
    ("a target", |crowd, word| {
        let site = crowd.family.site(word);
        site.lookup_with(COMMON_KEY, |_| Action::call(word as *const u8));
        invalidation_of(&site, Scope::target(word as *const u8))
    }),
    ("a pair with a common key", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        site.lookup(COMMON_KEY);
        invalidation_of(&site, Scope::pair(word, COMMON_KEY))
    }),
    ("a pair with a common selector", |crowd, word| {
        twice(|| crowd.family.lookup(COMMON_SELECTOR, word));
        removal_from_table(&crowd.family, Scope::pair(COMMON_SELECTOR, word))
    }),
    ("a pair of a name and a common key", |crowd, word| {
        twice(|| crowd.by_name.lookup2(COMMON_SELECTOR, COMMON_KEY, word));
        removal_from_table(&crowd.by_name, Scope::pair(word, COMMON_KEY))
    }),
    ("a pair of a common selector and a key, with names", |crowd, word| {
        twice(|| crowd.by_name.lookup2(COMMON_SELECTOR, word, word + 1));
        removal_from_table(&crowd.by_name, Scope::pair(COMMON_SELECTOR, word))
    }),
    ("a pair with a common key, with two keys", |crowd, word| {
        crowd.by_operands.lookup2(word, COMMON_KEY, COMMON_KEY);
        removal_from_table(&crowd.by_operands, Scope::pair(word, COMMON_KEY))
    }),
    ("retarget", |crowd, word| {
        let (old, new) = (word as *const u8, (word + 4) as *const u8);
        let site = crowd.family.site(word);
        site.lookup_with(COMMON_KEY, |_| Action::call(old));
        touched_by(|| assert_eq!(crowd.family.retarget(old, new).unwrap().sites.len(), 1))
    }),
    ("replace a call of common code", |crowd, word| {
        let (old, new) = (Action::call(COMMON_CODE), Action::constant(word));
        let site = crowd.family.site(word);
        site.lookup_with(COMMON_KEY, |_| old);
        touched_by(|| assert_eq!(crowd.family.replace(old, new).unwrap().sites.len(), 1))
    }),
    ("a watch's whole life", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        let (code, offset, target) = crowd::gate(&crowd.engine);
        touched_by(|| {
            let watch = crowd.engine.watch(word);
            watch.add_token(&crowd.family, word + 1).unwrap();
            watch.add_case(&site, &site.profile().cases[0]).unwrap();
            let _watchpoint = watch.attach(&code, offset, target).unwrap();
            assert_eq!(crowd.family.invalidate(Scope::token(word + 1)).unwrap().watches, [word]);
        })
    }),
];

pub const FAMILIES: &[(&str, Operation)] = &[
    ("make a family", |crowd, _| touched_by(|| _ = crowd::family(&crowd.engine).build().unwrap())),
    ("invalidate all of another family", |crowd, word| {
        invalidation_of(&neighbour(crowd, word), Scope::all())
    }),
    ("invalidate by a predicate in another family", |crowd, word| {
        invalidation_of(&neighbour(crowd, word), Scope::matching(&|_| true))
    }),
    ("visit another family", |crowd, word| {
        let site = neighbour(crowd, word);
        touched_by(|| site.family().visit(|case| assert_eq!(case.key, word)))
    }),
    ("relocate another family", |crowd, word| {
        let site = neighbour(crowd, word);
        // The engine remembers a detached call until the next reclaim.
        for _ in 0..crowd.engine.stats().links / 50 {
            let function = Function::new(&crowd.engine);
            drop(function.attach_call(&crowd.busy_site));
        }
        // SAFETY: there is one thread, and it is in no call.
        touched_by(|| _ = unsafe { site.family().relocate(|_, old| Some(old + 1)) }.unwrap())
    }),
    ("retire and reclaim another family", |crowd, word| {
        let family = crowd::family(&crowd.engine).build().unwrap();
        family.name_selector(word, "own").unwrap();
        family.site(word).entry().unwrap();
        touched_by(|| {
            // SAFETY: no call is made through it.
            unsafe { family.retire() }.unwrap();
            crowd.reclaim();
        })
    }),
    ("reclaim an epoch that is older than much garbage", |crowd, word| {
        let epoch = crowd.engine.epoch().unwrap();
        let closing = compiled_site(&crowd.family, word);
        let mut closed_slots = Vec::new();
        // The engine keeps garbage in a few dozen lists. The first few hundred put some in each.
        for index in 1..400 + crowd.engine.stats().links / 12 {
            let function = Function::new(&crowd.engine);
            closed_slots.push((function.attach_slot(&closing), function));
            // This leaves a case set, a stub, a detached call, a dropped slot and a block of code.
            let site = crowd.family.site(word);
            site.lookup(word + (index << 40));
            let function = Function::new(&crowd.engine);
            drop((function.attach_call(&site), function.attach_slot(&site)));
        }
        closing.reset().unwrap();
        // SAFETY: there is one thread, and it is in no call.
        touched_by(|| unsafe { crowd.engine.reclaim(epoch) }.unwrap())
    }),
    ("ask whether to reclaim", |crowd, _| touched_by(|| assert!(!crowd.engine.wants_reclaim()))),
    ("reclaim nothing", |crowd, _| touched_by(|| crowd.reclaim())),
    ("reclaim a stub, and arm a slot again", |crowd, word| {
        let site = compiled_site(&crowd.family, word);
        crowd.family.invalidate(Scope::key(word)).unwrap();
        site.lookup(word + 1);
        touched_by(|| crowd.reclaim())
    }),
    ("rewrite a slot's one case as a probe", |crowd, word| {
        let site = crowd.family.site(word);
        site.lookup(word);
        let function = Function::with_room_for_probe(&crowd.engine);
        let _slot = function.attach_slot(&site);
        site.lookup(word + 1);
        rewriting_of(crowd, &function)
    }),
    ("rewrite a slot's probe with another table", |crowd, word| {
        let (site, function, _slot) = crowd::probing_site(&crowd.family, word);
        site.lookup(word + 1);
        rewriting_of(crowd, &function)
    }),
    ("rewrite a slot's probe as a megamorphic one", |crowd, word| {
        let (site, function, _slot) = crowd::probing_site(&crowd.family, word);
        let mut key = word;
        while !site.profile().state.is_megamorphic() {
            key += 1;
            site.lookup(key);
        }
        rewriting_of(crowd, &function)
    }),
    ("drop a slot that probes, and reclaim its table", |crowd, word| {
        let (_site, _function, slot) = crowd::probing_site(&crowd.family, word);
        touched_by(|| {
            drop(slot);
            crowd.reclaim();
        })
    }),
    ("the lengths of slots", |crowd, word| {
        let (site, ..) = crowd::probing_site(&crowd.family, word);
        let options = SlotOptions::new();
        touched_by(|| {
            assert!(site.slot_len(&options).unwrap().is_some());
            assert!(
                crowd.family.cold_slot_len(Action::constant(word), &options).unwrap().is_some()
            );
        })
    }),
];
