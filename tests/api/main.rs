//! The library as a VM uses it.
#![cfg(not(picache_loom))]

#[path = "../support/mod.rs"]
mod support;

mod arguments;
mod attaching;
mod handlers;
mod inline_slots;
mod invalidation;
mod is_stub;
mod layouts;
mod limits;
mod peeking;
mod profiles;
mod readme;
mod refusals;
mod relocation;
mod relocation_mix;
mod shapes;
mod sharing;
mod states;
mod two_words;
mod watches;

use picache::SiteState;
use support::port::{Port, Way};
use support::world::{STATES, World};

const MEGAMORPHIC: [SiteState; 3] = [SiteState::Vtable, SiteState::Itable, SiteState::Hashed];

/// Runs `check` on a fresh site in each state, by each of `ways`. It is told the state, and how
/// many classes the site has met.
fn in_every_state(ways: &[Way], check: impl Fn(&World, &Port<'_>, SiteState, usize)) {
    for (&way, state) in ways.iter().flat_map(|way| STATES.map(|state| (way, state))) {
        println!("{way:?}, {state}");
        let world = World::new();
        let site = world.site_for(state);
        let port = Port::open(&site, way);
        let classes = world.warm(&port, state);
        check(&world, &port, state, classes);
    }
}
