//! Property gets and sets: handlers, guards of two words, inline slots and watchpoints.
//!
//! Each property has a version, which every redefinition advances. An action carries a stamp of its
//! property and version, so each access shows which answer it ran.

mod access;
mod caller;
mod code;
mod collector;
mod family;
mod mutator;
mod site;

use fastrand::Rng;
use picache::Error;

use crate::report::{Counter, never_counted};
use crate::vm::Vm;
use family::{Guard, PropertyFamily};
use site::PropertySite;

const SITES_PER_FAMILY: usize = 8;

pub struct Properties {
    families: Vec<PropertyFamily>,
    sites: Vec<PropertySite>,
    pub counts: Counts,
}

impl Properties {
    pub fn new(vm: &Vm, random: &mut Rng) -> Result<Properties, Error> {
        let mut families = Vec::new();
        let mut sites = Vec::new();
        for guard in [Guard::Shape, Guard::TwoShapes, Guard::ShapeAndName] {
            let family = PropertyFamily::new(vm, guard)?;
            for index in 0..SITES_PER_FAMILY {
                sites.push(PropertySite::new(&family, index, random)?);
            }
            families.push(family);
        }
        Ok(Properties { families, sites, counts: Counts::default() })
    }

    /// The last is a favourite, so that a change often finds a thread stopped inside its slot.
    fn any_site(&self, random: &mut Rng) -> &PropertySite {
        let last = self.sites.len() - 1;
        &self.sites[if random.bool() { last } else { random.usize(..last) }]
    }
}

#[derive(Default)]
pub struct Counts {
    pub gets: Counter,
    pub sets: Counter,
    /// Accesses whose handler jumped.
    pub jumps: Counter,
    pub with_second_key: Counter,
    pub with_second_selector: Counter,
    /// Accesses that passed a watchpoint, and those that it turned away.
    pub optimised: Counter,
    pub deoptimised: Counter,
    pub watches: Counter,
    pub firings: Counter,
    pub stale_cases: Counter,
}

impl Counts {
    /// What never happened, though any run of a few seconds should have it.
    pub fn unexercised(&self) -> Vec<&'static str> {
        let features = [
            ("gets", &self.gets),
            ("sets", &self.sets),
            ("handlers that jump", &self.jumps),
            ("second keys", &self.with_second_key),
            ("second selectors", &self.with_second_selector),
            ("open watchpoints", &self.optimised),
            ("closed watchpoints", &self.deoptimised),
            ("fired watches", &self.firings),
        ];
        never_counted(&features)
    }
}
