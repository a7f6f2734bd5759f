//! The one way in which a site changes shape, and the changes that the VM can ask for by name.

use std::cmp::Reverse;

use crate::link::links::Relink;
use crate::runtime::state::State;
use crate::stubs::plan::Otherwise;
use crate::types::case_set::{Kind, Shape};
use crate::{Event, Reason};

/// A megamorphic site keeps a guard for a receiver that had at least one call in this many.
const HOT_SHARE: u64 = 4;

impl State {
    /// Edits a copy of the site's shape and moves the site and its words to the result.
    /// Returns whether that differs.
    pub(crate) fn reshape(
        &mut self,
        site: u32,
        reason: Reason,
        edit: impl FnOnce(&mut Shape),
    ) -> bool {
        let mut draft = std::mem::take(&mut self.spare_draft);
        draft.copy_from(self.shape_of(site));
        edit(&mut draft);
        self.complete(site, &mut draft);
        let new = self.shapes.intern(&draft);
        self.spare_draft = draft;

        let (old_shape, new_shape) = (self.shape_of(site), self.shapes.get(new));
        let old = old_shape.id;
        if old == new {
            return false;
        }
        let plan_changed = old_shape.plan() != new_shape.plan();
        let record = &self.sites.records[site];
        let (from, to) = (record.state(old_shape), record.state(new_shape));
        if let Some(events) = &mut self.events {
            let (site, user_word) = (self.sites.cell(site).id(), record.user_word);
            events.push(Event { site, user_word, selector: record.selector, from, to, reason });
        }
        self.stats.sites[from as usize] -= 1;
        self.stats.sites[to as usize] += 1;
        let record = &mut self.sites.records[site];
        record.patches = record.patches.saturating_add(plan_changed.into());
        record.has_relinked |= reason == Reason::Miss;

        self.move_site(site, old, new);
        let how = match reason {
            Reason::Miss => Relink::Grow,
            Reason::Counting | Reason::Reorder => Relink::Replace,
            Reason::Invalidated(_) | Reason::Storm | Reason::Retarget | Reason::Reset => {
                Relink::Unlink
            }
        };
        self.reconcile_site(site, how);
        true
    }

    /// Fills in the parts of a draft that follow from its cases and from the site's options.
    fn complete(&mut self, site: u32, draft: &mut Shape) {
        let learns = self.learns_receivers(site, draft);
        let record = &self.sites.records[site];
        (draft.family, draft.selector) = (record.family, record.selector);

        let mut tally = match record.counting {
            true => Some(self.tallies.entry(site).or_default()),
            false => self.tallies.get_mut(&site),
        };
        if let Some(tally) = &mut tally {
            tally.assign(&draft.cases);
            tally.is_shared |= !draft.is_unlinked();
        }
        let counter = |key| tally.as_ref().filter(|_| record.counting)?.address(key);
        draft.cases.iter_mut().for_each(|case| case.counter = counter(Some(case.key)));

        let compares_all = record.counting || draft.kind == Kind::Chain;
        draft.guarded = if compares_all { draft.cases.len() as u8 } else { draft.hot };
        draft.otherwise = match draft.kind {
            Kind::Bound { exit, .. } if !learns => Otherwise::Exit(exit),
            Kind::Megamorphic if !learns => {
                let tables = &mut self.families[usize::from(record.family)].tables;
                let table = tables.address(record.selector, &mut self.garbage);
                Otherwise::Megamorphic { route: record.route(), table }
            }
            _ => Otherwise::Miss,
        };
        draft.remainder = counter(None).filter(|_| draft.otherwise != Otherwise::Miss);
    }

    /// Whether a bound or megamorphic site should miss on a new receiver, so as to count it.
    pub(crate) fn learns_receivers(&self, site: u32, shape: &Shape) -> bool {
        let record = &self.sites.records[site];
        record.counting && shape.cases.len() < record.limit.into() && !self.is_struck_out(site)
    }

    /// Whether the site has been invalidated too often to go on relinking.
    pub(crate) fn is_struck_out(&self, site: u32) -> bool {
        let record = &self.sites.records[site];
        self.family(record.family).core.relink_limit.is_some_and(|limit| record.strikes >= limit)
    }

    pub fn set_counting(&mut self, site: u32, on: bool) {
        self.sites.records[site].counting = on;
        self.reshape(site, Reason::Counting, |_| {});
    }

    pub fn reorder(&mut self, site: u32) {
        // Each new order would leave a shape behind.
        if self.is_choked() {
            return;
        }
        let (Some(tally), shape) = (self.tallies.get(&site), self.shape_of(site)) else { return };
        let mut cases = shape.cases.clone();
        // Cached, since the counts may be changing under the sort.
        cases.sort_by_cached_key(|case| Reverse(tally.calls(Some(case.key))));
        let calls = cases.iter().map(|case| tally.calls(Some(case.key)));
        let total = calls.clone().fold(tally.calls(None), u64::saturating_add);
        let hot = match shape.kind {
            Kind::Chain => cases.len(),
            Kind::Bound { .. } => return,
            Kind::Megamorphic => {
                calls.take_while(|&n| n >= total.div_ceil(HOT_SHARE).max(1)).count()
            }
        };
        self.reshape(site, Reason::Reorder, |draft| {
            draft.cases = cases;
            draft.set_hot(hot);
        });
    }

    /// Returns whether the site had anything to forget.
    pub fn reset(&mut self, site: u32) -> bool {
        self.sites.records[site].strikes = 0;
        self.overtake(site);
        let changed = self.reshape(site, Reason::Reset, Shape::clear);
        if let Some(tally) = self.tallies.get(&site) {
            tally.clear();
        }
        changed
    }
}
