//! Everything that the engine's one lock protects. `docs/protocol.md` states the rules that this
//! code keeps; comments cite them by number.
//!
//! A site points to a [`shape::Shape`], its immutable list of cases, which sites with the same
//! cases share. Each way into a site from machine code is a [`links::Link`], whose word points to
//! the stub for that shape. No code of the VM's runs in here, except a `CodeWriter`.

use crate::cache::{case_sets as shapes, counters as tally, index, sites, tables};
use crate::link::{links, miss_entries as outposts, stubs};
use crate::runtime::{invalidate as invalidation, reclaim as garbage};
use crate::types::case_set as shape;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::api::family::FamilyCore;
use crate::memory::Space;
use crate::{Error, Event, Stats};

pub type FamilyId = u16;

pub struct State {
    pub space: Space,
    pub families: Vec<FamilyState>,
    pub sites: sites::Sites,
    pub shapes: shapes::Shapes,
    pub links: links::Links,
    pub stubs: stubs::Stubs,
    pub tallies: FxHashMap<u32, tally::Tally>,
    pub garbage: garbage::Garbage,
    /// The running totals; the rest is filled in when asked for.
    pub stats: Stats,
    /// Waiting to be delivered once the lock is released. `None` without a hook.
    pub events: Option<Vec<Event>>,
    /// Reused, so that moving to a shape that exists allocates nothing.
    pub spare_draft: shape::Shape,
}

pub struct FamilyState {
    pub core: Arc<FamilyCore>,
    pub index: index::Index,
    /// By selector, the list of its shapes that are in use.
    pub first_shapes: FxHashMap<u64, u32>,
    pub tables: tables::Tables,
    pub history: invalidation::History,
    /// By arena.
    pub outposts: Vec<outposts::Outpost>,
}

impl State {
    pub fn new(space: Space, has_hook: bool) -> State {
        State {
            space,
            families: Vec::new(),
            sites: Default::default(),
            shapes: Default::default(),
            links: Default::default(),
            stubs: Default::default(),
            tallies: Default::default(),
            garbage: Default::default(),
            stats: Default::default(),
            events: has_hook.then(Vec::new),
            spare_draft: Default::default(),
        }
    }

    pub fn next_family(&self) -> Result<FamilyId, Error> {
        let count = self.families.len() as u64;
        Error::check_range("the number of families", count + 1, 0..=FamilyId::MAX.into())?;
        Ok(count as FamilyId)
    }

    pub fn add_family(&mut self, core: Arc<FamilyCore>, tables: tables::Tables) {
        let (index, first_shapes, history, outposts) = Default::default();
        self.families.push(FamilyState { core, index, first_shapes, tables, history, outposts });
    }

    pub fn family(&self, family: FamilyId) -> &FamilyState {
        &self.families[usize::from(family)]
    }

    pub fn family_mut(&mut self, family: FamilyId) -> &mut FamilyState {
        &mut self.families[usize::from(family)]
    }
}
