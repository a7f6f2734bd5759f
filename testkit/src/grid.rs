//! A site in every stage for every way in, side by side in one world.

use picache::{Engine, Error, Scope, Site, SiteState};

use crate::asm::Form;
use crate::block::MEMORIES;
use crate::gates::Inlined;
use crate::port::{Port, Way, heat, is_cold};
pub use crate::rounds::reclaim;
use crate::world::{CLASSES, SELECTOR, STAGES, STATES, Stage, World};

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
        let cells = ways.iter().flat_map(|&way| STAGES.map(|stage| (way, stage)));
        let sites: Vec<(Site, _, _)> =
            cells.map(|(way, stage)| (world.site_for(stage.state), way, stage)).collect();
        let mut grid = Grid { world, ports: Vec::new(), refusals: Vec::new() };
        for (site, way, stage) in &sites {
            match Port::try_open(site, *way) {
                Ok(port) => {
                    let classes = world.warm_to(&port, *stage).max(1);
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

    /// Makes every port's call hot.
    pub fn heat(&self) {
        for (port, _) in &self.ports {
            heat(|| self.world.call(port, 0));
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
        let expected = refusal.iter().cycle().take(4 * STAGES.len());
        assert!(grid.refusals.iter().eq(expected), "{refusal:?}, but {:?}", grid.refusals);
        assert_eq!(world.engine.allocate(1).err(), refusal);
        grid.check(0);
        grid.relink(100);
        reclaim(&world.engine);
        grid.relink(200);
    });
}

/// The way by which a test of a miss is to call its site, and the stage in which it finds that.
#[derive(Clone, Copy)]
pub struct Approach<'a> {
    pub way: Way,
    world: &'a World,
    stage: Stage,
}

impl Approach<'_> {
    pub fn open<'s>(&self, site: &'s Site) -> Port<'s> {
        let port = Port::open(site, self.way);
        self.after_attaching(site);
        port
    }

    /// For a test that attaches its own call. A new call starts hot, and is cold only once its site
    /// has gained a case.
    pub fn after_attaching(&self, site: &Site) {
        if self.stage.is_cold {
            self.world.warm_to(&Port::open(site, Way::Lookup), self.stage);
            assert_eq!(is_cold(site), Way::MACHINE.contains(&self.way));
        }
    }
}

/// Runs `check` for each way and stage, with a site whose next call with the given class goes to
/// the resolver. The method of that class returns its number.
pub fn before_each_miss(ways: &[Way], check: impl Fn(&World, Site, Approach<'_>, usize)) {
    for (&way, stage) in ways.iter().flat_map(|way| STAGES.map(|stage| (way, stage))) {
        println!("{way:?}, {stage:?}");
        let world = World::new();
        let stranger = CLASSES - 1;
        let site = world.site_for(stage.state);
        // A bound site misses only before it is bound.
        if stage.state != SiteState::Bound && !stage.is_cold {
            world.warm_to(&Port::open(&site, Way::Lookup), stage);
        }
        world.heap.hide_from_tables(stranger);
        check(&world, site, Approach { way, world: &world, stage }, stranger);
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
