//! Caches that warm up and recover while threads call through them: sites that are cold, go on trial
//! and forget, tables that hide and evict, and classes that die young.
//!
//! The other families are invalidated so often that little in them grows old. These are calmer. Their
//! receivers change with the count of reclaims, so a slow host goes through the same phases.

mod collector;
mod family;
mod site;
mod tables;

use std::sync::Mutex;

use fastrand::Rng;
use picache::Error;

use crate::report::{Counter, never_counted};
use crate::vm::Vm;
use family::{CLASSES, CalmFamily, Room};
use site::PhasedSite;
use tables::TableUser;

const SITES_PER_FAMILY: usize = 8;

pub struct Recovery {
    families: Vec<CalmFamily>,
    sites: Vec<PhasedSite>,
    /// One thread at a time has each.
    table_users: Vec<Mutex<TableUser>>,
    pub counts: Counts,
}

impl Recovery {
    pub fn new(vm: &Vm) -> Result<Recovery, Error> {
        let mut families = Vec::new();
        let mut sites = Vec::new();
        let mut table_users = Vec::new();
        for room in [Room::Ample, Room::Scarce] {
            let family = CalmFamily::new(vm, room)?;
            for index in 0..SITES_PER_FAMILY {
                sites.push(PhasedSite::new(&family, index)?);
            }
            table_users.push(Mutex::new(TableUser::new(&family)?));
            families.push(family);
        }
        Ok(Recovery { families, sites, table_users, counts: Counts::default() })
    }

    /// A calling thread's step.
    pub fn burst(&self, vm: &Vm, random: &mut Rng) -> Result<(), Error> {
        // A thread never waits for a table's user, whose holder may be stopped in a resolver.
        let user = &self.table_users[random.usize(..self.table_users.len())];
        if random.u8(..8) == 0
            && let Ok(mut user) = user.try_lock()
        {
            user.burst(vm, &self.counts);
            return Ok(());
        }
        self.sites[random.usize(..self.sites.len())].burst(vm, &self.counts, random)
    }

    /// A mutator's step. Most do nothing, so that cases and answers live for many reclaims.
    pub fn change(&self, random: &mut Rng) -> Result<(), Error> {
        let site = &self.sites[random.usize(..self.sites.len())];
        match random.u8(..128) {
            // A site that has had many trials rests for a long time before the next.
            0 => _ = site.site.reset()?,
            1..=8 => site.redefine(random)?,
            9 => site.family.redefine(tables::SELECTOR, random.usize(..CLASSES), random)?,
            _ => {}
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Counts {
    pub calls: Counter,
    /// Of the bursts that were looked at: those that began at a cold site, those that then left it
    /// hot, and those that began at a site on trial.
    pub cold_bursts: Counter,
    pub heating_bursts: Counter,
    pub bursts_on_trial: Counter,
    /// Answers that were found hidden, and came back with no question to the resolver.
    pub hidden_answers: Counter,
    /// Answers that were found evicted: from tables with room, and from full ones.
    pub aged_answers: Counter,
    pub crowded_answers: Counter,
    pub minor_collections: Counter,
    /// Cached keys that a minor collection moved and left young, moved and promoted, and found dead.
    pub moved_keys: Counter,
    pub promoted_keys: Counter,
    pub dead_keys: Counter,
}

impl Counts {
    /// What never happened, though any run of a few seconds should have it.
    pub fn unexercised(&self) -> Vec<&'static str> {
        let features = [
            ("cold sites", &self.cold_bursts),
            ("sites that become hot", &self.heating_bursts),
            ("sites on trial", &self.bursts_on_trial),
            ("hidden answers", &self.hidden_answers),
            ("eviction of unused answers", &self.aged_answers),
            ("eviction from full tables", &self.crowded_answers),
            ("young keys that move", &self.moved_keys),
            ("young keys that are promoted", &self.promoted_keys),
            ("young keys that die", &self.dead_keys),
        ];
        never_counted(&features)
    }
}
