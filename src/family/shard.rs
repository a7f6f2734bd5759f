//! Some of a family's sites with their links, under one lock, and the one way in which they change.

use super::core::FamilyCore;
use super::relink::Relink;
use crate::cache::{Applied, Input, SiteCache, SiteCell};
use crate::engine::EngineCore;
use crate::id::SiteIndex;
use crate::link::{InlineSlots, PatchPoints};
use crate::observe::{Event, Stats};
use crate::stubs::key::Keys;
use crate::sync::Locked;

pub struct Shard {
    pub cache: SiteCache,
    pub links: PatchPoints,
    pub slots: InlineSlots,
    pub misses: u64,
    pub overtaken: u64,
}

impl Shard {
    pub fn new(cache: SiteCache) -> Shard {
        Shard {
            cache,
            links: PatchPoints::default(),
            slots: InlineSlots::default(),
            misses: 0,
            overtaken: 0,
        }
    }

    /// Whether anything waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        self.cache.has_garbage() || self.slots.has_garbage()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        self.cache.add_stats(stats);
        self.links.add_stats(stats);
        stats.patches += self.slots.patches();
        stats.misses += self.misses;
        stats.overtaken += self.overtaken;
    }
}

/// A locked shard. Its methods take the later locks as they need them, and hold none on return.
pub struct Editor<'a> {
    pub engine: &'a EngineCore,
    pub family: &'a FamilyCore,
    pub shard: Locked<'a, Shard>,
    /// For the hook, once no lock is held.
    events: &'a mut Option<Vec<Event>>,
}

impl<'a> Editor<'a> {
    #[inline]
    pub fn lock(
        engine: &'a EngineCore,
        family: &'a FamilyCore,
        shard: u8,
        events: &'a mut Option<Vec<Event>>,
    ) -> Editor<'a> {
        Editor { engine, family, shard: family.shard(shard).lock(), events }
    }

    /// Moves a site, and then its words, to wherever the policy says that `input` leads.
    #[inline(never)]
    pub fn apply(&mut self, site: SiteIndex, input: Input<'_>) -> Option<Event> {
        self.apply_inline(site, input, |_| ())
    }

    /// For a miss, which has one kind of input and pays for no other. If its answer belongs in the
    /// hashed table, `add_to_table` is given the key, before any stub bakes that table in.
    #[inline(always)]
    pub fn apply_inline(
        &mut self,
        site: SiteIndex,
        input: Input<'_>,
        add_to_table: impl FnOnce(Keys),
    ) -> Option<Event> {
        let acquire_table = |selector| self.family.state.lock().tables.acquire(selector);
        let Applied { event, left_table, table_key } =
            self.shard.cache.apply(site, input, acquire_table);
        if let Some(key) = table_key {
            add_to_table(key);
        }
        let event = event?;
        let how = Relink::after(event.reason);
        let mut next = self.shard.links.first(site);
        while let Some(link) = next {
            next = (self.engine.backend().reconcile)(self, site, link, how);
        }
        if self.shard.slots.has_any(site) {
            (self.engine.backend().reconcile_slots)(self, site);
        }
        if left_table {
            self.family.state.lock().tables.release(event.selector);
        }
        if let Some(events) = self.events {
            events.push(event);
        }
        Some(event)
    }

    pub fn free_site_if_unused(&mut self, site: SiteIndex) {
        let Shard { cache, links, slots, .. } = &mut *self.shard;
        if cache.has_handle(site) || links.first(site).is_some() || slots.has_any(site) {
            return;
        }
        let cases = cache.case_set(site).cases();
        let table_of = cases.table().map(|_| cases.selector);
        cache.free(site);
        if let Some(selector) = table_of {
            self.family.state.lock().tables.release(selector);
        }
    }
}

impl FamilyCore {
    pub fn set_counting(&self, engine: &EngineCore, site: &SiteCell, on: bool) {
        self.edit(engine, site.shard(), |editor| editor.apply(site.slot(), Input::SetCounting(on)));
    }

    pub fn reorder(&self, engine: &EngineCore, site: &SiteCell) {
        self.edit(engine, site.shard(), |editor| {
            // Each new order would leave a case set behind.
            if !engine.garbage.is_over_limit()
                && let Some((calls, others)) = editor.shard.cache.calls(site.slot())
            {
                editor.apply(site.slot(), Input::Reorder(&calls, others));
            }
        });
    }
}
