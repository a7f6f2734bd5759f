//! A site in every state for every way in, side by side in one world.

use picache::{Engine, Error, Scope, Site, SiteState};

use crate::asm::Form;
use crate::block::MEMORIES;
use crate::gates::Inlined;
use crate::port::{Port, Way};
use crate::world::{CLASSES, SELECTOR, STATES, World};

/// The ways for which the VM maps no memory itself.
pub const OWN_WAYS: [Way; 6] =
    [Way::Attached, Way::Unaligned, Way::Tail, Way::Entry, Way::Lookup, Way::Evaluated];

pub struct Grid<'a> {
    pub world: &'a World,
    /// The ports, each with the number of classes that it is called with.
    pub ports: Vec<(Port<'a>, usize)>,
    /// Why the other ports could not be opened.
    pub refusals: Vec<Error>,
}

impl Grid<'_> {
    /// Keeps the grid that `body` is given alive while it runs.
    pub fn with<T>(world: &World, ways: &[Way], body: impl FnOnce(&Grid<'_>) -> T) -> T {
        let cells = ways.iter().flat_map(|&way| STATES.map(|state| (way, state)));
        let sites: Vec<(Site, _, _)> =
            cells.map(|(way, state)| (world.site_for(state), way, state)).collect();
        let mut grid = Grid { world, ports: Vec::new(), refusals: Vec::new() };
        for (site, way, state) in &sites {
            match Port::try_open(site, *way) {
                Ok(port) => {
                    let classes = world.warm(&port, *state).max(1);
                    grid.ports.push((port, classes));
                }
                Err(error) => grid.refusals.push(error),
            }
        }
        body(&grid)
    }

    /// Asserts that the method of class `n` returns `base + n` at every port.
    #[track_caller]
    pub fn check(&self, base: u64) {
        for (port, classes) in &self.ports {
            for class in (0..*classes).chain(0..*classes) {
                let result = self.world.call(port, class);
                assert_eq!(result, base + class as u64, "{}", port.site.dump());
            }
        }
    }

    /// Redefines every method, and checks that calls follow.
    #[track_caller]
    pub fn relink(&self, base: u64) {
        redefine(self.world, base).unwrap();
        self.check(base);
    }
}

/// Makes the method of class `n` return `base + n`.
pub fn redefine(world: &World, base: u64) -> Result<(), Error> {
    for class in 0..CLASSES {
        world.heap.define(class, base + class as u64);
    }
    world.family.invalidate(Scope::selector(SELECTOR)).map(drop)
}

/// Asserts that every way in works on `engine`, or if it is not patching, that lookups do and the
/// rest are refused for the same reason.
pub fn exercise(engine: Engine) {
    let world = World::on(engine);
    Grid::with(&world, &OWN_WAYS, |grid| {
        let refusal = world.engine.patching().err();
        let expected = refusal.iter().cycle().take(4 * STATES.len());
        assert!(grid.refusals.iter().eq(expected), "{refusal:?}, but {:?}", grid.refusals);
        assert_eq!(world.engine.allocate(1).err(), refusal);
        grid.check(0);
        grid.relink(100);
        reclaim(&world.engine);
        grid.relink(200);
    });
}

/// Frees all garbage at once. It is for tests in which no other thread calls, and nothing runs what
/// has been dropped.
pub fn reclaim(engine: &Engine) {
    // SAFETY: the only thread that calls is here, outside every stub and lookup.
    unsafe { engine.reclaim(engine.epoch().unwrap()).unwrap() }
}

/// Runs `check` for each way and state, with a site whose next call with the given class goes to
/// the resolver. The method of that class returns its number.
pub fn before_each_miss(ways: &[Way], check: impl Fn(&World, Site, Way, usize)) {
    for (&way, state) in ways.iter().flat_map(|way| STATES.map(|state| (way, state))) {
        println!("{way:?}, {state}");
        let world = World::new();
        let stranger = CLASSES - 1;
        let site = world.site_for(state);
        // A bound site misses only before it is bound.
        if state != SiteState::Bound {
            world.warm(&Port::open(&site, Way::Lookup), state);
        }
        world.heap.hide_from_tables(stranger);
        check(&world, site, way, stranger);
    }
}

/// Runs `check` with an armed calling slot for each state that has one, in both memories. It is given
/// the slot's site, and a class that the slot serves. The method of that class returns its number.
///
/// The methods run `code`, which returns what [`run`](crate::world::run) does for the present.
pub fn each_calling_slot(
    engine: &Engine,
    code: u64,
    mut check: impl FnMut(&World, &Site, &Inlined, usize),
) {
    for state in STATES.into_iter().filter(|&state| state != SiteState::Unlinked) {
        for memory in MEMORIES {
            println!("{state}, {memory:?}");
            let world = World::on(engine.clone());
            for class in 0..CLASSES {
                world.heap.define_with_code(class, code, class as u64);
            }
            let site = world.site_for(state);
            let classes = world.warm(&Port::open(&site, Way::Lookup), state);
            let inlined = Inlined::fitted(&site, Form::Calling, memory);
            // A slot does not find a key that has collided in the selector's table.
            let served = (0..classes).find(|&class| {
                // SAFETY: the object and the world's actions suit its family.
                let (result, is_served) = unsafe { inlined.call_and_tell(world.receiver(class)) };
                assert_eq!(result, class as u64);
                is_served
            });
            check(&world, &site, &inlined, served.expect("a class that the slot serves"));
        }
    }
}
