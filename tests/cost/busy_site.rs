//! One site with very many inline slots and attachments, whose changes cost the same for each.

use std::mem::forget;

use picache::{Engine, Scope, SiteOptions, SiteState};
use picache_testkit::grid::reclaim;

use crate::crowd::{self, COMMON_KEY, Function};
use crate::pages::visited_by;

/// The numbers of functions, each with a slot and an attachment. The records of the larger number fill
/// many more pages than [`visited_by`] keeps open.
const FUNCTIONS: [usize; 2] = [400, 6_400];
const CHANGES: [SiteState; 2] = [SiteState::Polymorphic, SiteState::Hashed];

/// The visits to pages that it takes for the site to reach each of [`CHANGES`], and its slots to follow.
fn visits_for_changes(count: usize) -> [usize; 2] {
    let engine = Engine::new().unwrap();
    let family = crowd::family(&engine).build().unwrap();
    let site = family.site_with(1, SiteOptions::new().limit(2)).unwrap();
    site.lookup(COMMON_KEY);
    let functions = Vec::from_iter((0..count).map(|_| Function::with_room_for_probe(&engine)));
    for function in &functions {
        forget((function.attach_call(&site), function.attach_slot(&site)));
    }

    let mut key = COMMON_KEY;
    CHANGES.map(|state| {
        key += 1;
        let bodies = Vec::from_iter(functions.iter().map(Function::slot_body));
        let visits = visited_by(|| {
            site.lookup(key);
            reclaim(&engine);
        });
        assert_eq!(site.profile().state, state);
        let is_rewritten = |(function, old): (&Function, _)| function.slot_body() != old;
        assert!(functions.iter().zip(bodies).all(is_rewritten), "a slot is not {state}");
        visits
    })
}

/// The visits to pages that it takes for each call to get its stub back, after the site has lost a
/// case.
fn visits_for_catching_up(count: usize) -> usize {
    let engine = Engine::new().unwrap();
    let family = crowd::family(&engine).build().unwrap();
    let site = family.site(1);
    for key in COMMON_KEY..COMMON_KEY + 3 {
        site.lookup(key);
    }
    let functions = Vec::from_iter((0..count).map(|_| Function::new(&engine)));
    for function in &functions {
        forget((function.attach_call(&site), function.attach_slot(&site)));
    }
    let entries = Vec::from_iter(functions.iter().map(|it| it.code.publish().unwrap()));
    family.invalidate(Scope::key(COMMON_KEY)).unwrap();
    family.invalidate(Scope::key(COMMON_KEY + 1)).unwrap();
    assert_eq!(engine.stats().stub_users, 0);

    let visits = visited_by(|| {
        for entry in &entries {
            // SAFETY: the function passes its argument to the site, whose actions are constants.
            let function: extern "C" fn(u64) -> u64 = unsafe { entry.cast() };
            assert_eq!(function(COMMON_KEY + 2), 1);
        }
    });
    assert_eq!(engine.stats().stub_users, count as u64);
    visits
}

/// The records of the few may all stay open, so the many are allowed a few more visits each. A walk
/// for each slot would take hundreds.
fn allowed_visits(for_few: usize) -> usize {
    2 * for_few * FUNCTIONS[1] / FUNCTIONS[0] + 8 * FUNCTIONS[1]
}

pub fn check() {
    let [few, many] = FUNCTIONS.map(visits_for_catching_up);
    println!("{:5?} visits for a busy site's calls to catch up", [few, many]);
    assert!(many <= allowed_visits(few), "catching up costs more for each call of a busier site");

    let [few, many] = FUNCTIONS.map(visits_for_changes);
    for (index, state) in CHANGES.into_iter().enumerate() {
        println!("{:5?} visits for a busy site to become {state}", [few[index], many[index]]);
        assert!(
            many[index] <= allowed_visits(few[index]),
            "becoming {state} costs more for each slot of a busier site"
        );
    }
}
