//! The library as a VM uses it.
#![cfg(not(picache_loom))]
#![cfg_attr(not(machine_code), allow(unused_imports, reason = "the gated tests need them"))]

#[cfg(machine_code)]
mod arguments;
#[cfg(machine_code)]
mod attaching;
#[cfg(machine_code)]
mod builder;
mod bulk_making;
#[cfg(machine_code)]
mod cold_sites;
mod guards;
mod handlers;
#[cfg(machine_code)]
mod inline_slots;
mod invalidation;
#[cfg(machine_code)]
mod is_stub;
mod layouts;
mod limits;
#[cfg(not(machine_code))]
mod no_machine_code;
mod peeking;
mod profiles;
mod quoted_code;
mod recovery;
mod refusals;
#[cfg(machine_code)]
mod registers;
mod relocation;
mod resolvers;
#[cfg(machine_code)]
mod shapes;
#[cfg(machine_code)]
mod sharing;
mod single_threaded;
#[cfg(machine_code)]
mod slot_states;
mod spacing;
#[cfg(machine_code)]
mod splitting_code;
mod states;
mod storms;
mod tables;
mod tagged;
mod two_words;
mod wants_reclaim;
mod watches;

use picache::SiteState;
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{STAGES, World};

const MEGAMORPHIC: [SiteState; 3] = [SiteState::Vtable, SiteState::Itable, SiteState::Hashed];

/// Runs `check` on a fresh site in each stage, by each of `ways`. It is told the state, and how
/// many classes the site has met.
fn in_every_state(ways: &[Way], check: impl Fn(&World, &Port<'_>, SiteState, usize)) {
    for (&way, stage) in ways.iter().flat_map(|way| STAGES.map(|stage| (way, stage))) {
        println!("{way:?}, {stage:?}");
        let world = World::new();
        let site = world.site_for(stage.state);
        let port = Port::open(&site, way);
        let classes = world.warm_to(&port, stage);
        check(&world, &port, stage.state, classes);
    }
}
