//! Bringing a word into line with its site's cases (rule 3).

use super::shard::{Editor, Shard};
use crate::link::{Step, StubRef, Stubs, Target};
use crate::types::event::Reason;
use crate::types::id::{LinkId, SiteSlot};

/// What a word may be left pointing to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Relink {
    /// The site only gained cases, so if memory is full the old stub will do.
    Grow,
    /// The old stub must go, even if only the miss entry can replace it.
    Replace,
    /// The old stub must go, and the next call makes the new one (rule 6).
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
    pub fn reconcile(&mut self, site: SiteSlot, link: LinkId, how: Relink) -> Option<LinkId> {
        let (engine, family) = (self.engine, &self.family.linkage);
        let Shard { cache, links, .. } = &mut *self.shard;
        let (cases, linker) = (cache.case_set(site), || engine.linker.lock());
        let Step { target, stub, next } = links.step(link, cases.cases().plan());
        let target = match target {
            Ok(target) => target,
            Err(wanted) if how == Relink::Unlink => match stub {
                Some(StubRef { stripe, id }) if engine.stubs(stripe).plan(id) == wanted.plan => {
                    return next;
                }
                _ => Target::MissEntry,
            },
            Err(wanted) => {
                let (stripe, codegen) = (Stubs::stripe_for(cases), links.codegen(family));
                let (mut stubs, mut assembled) = (engine.stubs(stripe), None);
                let mut found = stubs.share(family, cases, &wanted, &engine.garbage);
                if found.is_none()
                    && (wanted.plan.guards.len() > 1 || cases.cases().table().is_some())
                {
                    // Too long to encode under a lock that other shards want.
                    drop(stubs);
                    assembled = codegen.assemble(&wanted, linker);
                    stubs = engine.stubs(stripe);
                    found = stubs.share(family, cases, &wanted, &engine.garbage);
                }
                let made = found.or_else(|| {
                    let code = codegen.generate(family, &wanted, assembled, linker)?;
                    Some((stubs.insert(family, cases, wanted.origin, code), code.entry()))
                });
                match made {
                    Some((id, entry)) => Target::Stub(StubRef { stripe, id }, entry),
                    None if how == Relink::Grow => return next,
                    None => Target::MissEntry,
                }
            }
        };
        self.point(link, target);
        next
    }

    #[inline]
    pub fn point(&mut self, link: LinkId, target: Target) {
        let engine = self.engine;
        let left =
            self.shard.links.point(&self.family.linkage, link, target, || engine.linker.lock());
        // Only now that the word does not lead to it (rule 8).
        if let Some(StubRef { stripe, id }) = left {
            engine.stubs(stripe).release(id, &engine.garbage);
        }
    }
}
