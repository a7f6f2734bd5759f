//! Bringing a word, or an inline slot, into line with its site's cases (rule `flush-before-patch`).

use super::shard::{Editor, Shard};
use crate::id::{InlineSlotId, PatchPointId, SiteIndex};
use crate::link::{Content, ShapedStub, Step, StubPlace, StubRef, Target, Wanted};
use crate::observe::Reason;

/// What a word may be left pointing to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relink {
    /// The site only gained cases, so if memory is full the old stub will do.
    Grow,
    /// The site has not changed, but its word may be behind it or its table. Likewise.
    Refresh,
    /// The old stub must go, even if only the miss entry can replace it.
    Replace,
    /// The old stub must go, and the next call makes the new one (rule `invalidation-completes`).
    Unlink,
}

impl Relink {
    #[inline]
    pub fn after(reason: Reason) -> Relink {
        match reason {
            Reason::Miss => Relink::Grow,
            Reason::Counting | Reason::Reorder => Relink::Replace,
            Reason::Invalidated(_) | Reason::Storm | Reason::Retarget | Reason::Reset => {
                Relink::Unlink
            }
        }
    }
}

impl Editor<'_> {
    /// Returns the site's next link.
    pub fn reconcile(
        &mut self,
        site: SiteIndex,
        link: PatchPointId,
        how: Relink,
    ) -> Option<PatchPointId> {
        let cases = self.shard.cache.case_set(site).cases();
        let (plan, follows_table) = (cases.plan(), cases.table().is_some());
        let Step { target, stub, next } = self.shard.links.step(link, plan);
        let target = match (target, how) {
            (Ok(target), _) => target,
            (Err(_), Relink::Unlink) => match stub {
                Some(StubRef { stripe, id }) if self.engine.stubs(stripe).plan(id) == plan => {
                    return next;
                }
                _ => Target::MissEntry,
            },
            (Err(place), _) => {
                let stub = match plan.guards.len() > 1 || follows_table {
                    true => self.long_stub(site, place),
                    false => self.short_stub(site, place),
                };
                match stub {
                    Some(stub) => stub,
                    None if how == Relink::Replace => Target::MissEntry,
                    None => return next,
                }
            }
        };
        self.point(link, target, follows_table && how == Relink::Refresh && stub.is_some());
        next
    }

    /// Moves words to the newest generation of the selector's table. One that never misses again
    /// would keep an older one allocated for good.
    pub fn follow_table(&mut self, selector: u64) {
        for site in self.shard.cache.sites_probing(selector) {
            let mut next = self.shard.links.first(site);
            while let Some(link) = next {
                next = (self.engine.backend().reconcile)(self, site, link, Relink::Refresh);
            }
        }
    }

    #[inline(never)]
    pub fn reconcile_slots(&mut self, site: SiteIndex) {
        for slot in Vec::from_iter(self.shard.slots.of(site)) {
            self.reconcile_slot(slot);
        }
    }

    pub fn reconcile_slot(&mut self, slot: InlineSlotId) {
        let family = &self.family.linkage;
        let Shard { cache, links, slots, .. } = &mut *self.shard;
        let plan = cache.case_set(slots.view(slot).site).cases().plan();
        slots.follow(family, links.generator(family), slot, plan, || self.engine.linker.lock());
    }

    /// Finds or makes a stub of at most one guard. `None` if memory is full.
    #[inline(always)]
    fn short_stub(&mut self, site: SiteIndex, place: StubPlace) -> Option<Target> {
        let (engine, family) = (self.engine, &self.family.linkage);
        let Shard { cache, links, .. } = &mut *self.shard;
        let cases = cache.case_set(site);
        let plan = &cases.cases().plan();
        let content = Content::new(cases, plan, None);
        let mut stubs = engine.stubs(content.stripe());
        stubs.share(family, &content, place, &engine.garbage).or_else(|| {
            let wanted = Wanted { plan, tables: &[], place };
            let code =
                links.generator(family).generate(family, &wanted, None, || engine.linker.lock())?;
            if engine.is_profiled {
                self.family.name_stub(engine, code, cache.miss_site(site).selector, plan);
            }
            Some(stubs.insert(family, cases.clone(), place, code))
        })
    }

    /// Any other is shaped and encoded with no lock held that another shard may want.
    #[inline(never)]
    fn long_stub(&mut self, site: SiteIndex, place: StubPlace) -> Option<Target> {
        let (engine, family) = (self.engine, &self.family.linkage);
        let Shard { cache, links, .. } = &mut *self.shard;
        let (cases, linker) = (cache.case_set(site), || engine.linker.lock());
        let table = cases.cases().table();
        let generation =
            table.and_then(|_| self.family.state.lock().tables.generation(cases.cases().selector));
        let plan = &cases.cases().plan();
        let content = Content::new(cases, plan, generation.as_deref());
        let shared = engine.stubs(content.stripe()).share(family, &content, place, &engine.garbage);
        if shared.is_some() {
            return shared;
        }

        let tabled = ShapedStub::new(family, content, generation.clone());
        let ((plan, tables), generator) = (tabled.shaped(), links.generator(family));
        let wanted = Wanted { plan: &plan, tables, place };
        let assembled = generator.assemble(&wanted, linker);
        let mut stubs = engine.stubs(content.stripe());
        if !mutant!("no-second-look-for-stub")
            && let Some(made_meanwhile) = stubs.share(family, &content, place, &engine.garbage)
        {
            return Some(made_meanwhile);
        }
        let code = generator.generate(family, &wanted, assembled, linker)?;
        if engine.is_profiled {
            self.family.name_stub(
                engine,
                code,
                cache.miss_site(site).selector,
                &cases.cases().plan(),
            );
        }
        let stub = stubs.insert(family, tabled.into_case_set(cases), place, code);
        drop(stubs);
        if let Some(generation) = generation {
            self.family.state.lock().tables.note_stub_for(cases.cases().selector, &generation);
        }
        Some(stub)
    }

    #[inline]
    pub fn point(&mut self, link: PatchPointId, target: Target, follows_table: bool) {
        let (engine, family) = (self.engine, &self.family.linkage);
        if mutant!("stub-released-before-patch")
            && let crate::link::Destination::Stub(stub) = self.shard.links.destination(link)
        {
            engine.stubs(stub.stripe).release(stub.id, &engine.garbage);
            self.shard.links.point(family, link, target, false, || engine.linker.lock());
            return;
        }
        let left =
            self.shard.links.point(family, link, target, follows_table, || engine.linker.lock());
        // Only now that the word does not lead to it (rule `grace-period`).
        if let Some(StubRef { stripe, id }) = left {
            engine.stubs(stripe).release(id, &engine.garbage);
        }
    }
}
