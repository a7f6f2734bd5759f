//! The mutable words: one for each attachment and each entry (rule 1).

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::arch::Branch;
use crate::arch::host::site::{self, BRANCH_BYTES, THUNK_ORIGIN};
use crate::memory::ArenaId;
use crate::runtime::miss::Asker;
use crate::runtime::reclaim::Item;
use crate::runtime::state::State;
use crate::stubs::plan::Origin;
use crate::types::slab::{Listed, NONE, Node, Slab};
use crate::{CodeWriter, Error};

/// How a word is stored.
#[derive(Clone)]
pub enum Home {
    Arena(ArenaId),
    Foreign(CodeWriter),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// The word is in the VM's own call.
    Call,
    /// The VM's branch, which ends at this address, goes to a thunk that has the word.
    Thunked(u64),
    Entry,
}

pub struct Link {
    /// The address just past the word.
    pub origin: u64,
    pub way: Way,
    home: Home,
    /// `NONE` once detached.
    pub site: u32,
    /// Among the links of the same site.
    node: Node,
    pub miss_entry: u64,
    /// Where the word goes: to `miss_entry`, to `stub`, or straight to a bound site's callee.
    /// That may lack cases that the site has, but never has one that the site lacks.
    pub target: u64,
    pub stub: u32,
}

impl Link {
    fn branch(&self) -> Branch {
        if self.way == Way::Call { Branch::Call } else { Branch::Jump }
    }

    /// The thunk's address, if the word is in one.
    pub fn thunk(&self) -> Option<u64> {
        (self.way != Way::Call).then(|| self.origin - THUNK_ORIGIN as u64)
    }
}

impl Listed for Link {
    fn node(&self) -> Node {
        self.node
    }

    fn node_mut(&mut self) -> &mut Node {
        &mut self.node
    }
}

#[derive(Default)]
pub struct Links {
    pub all: Slab<Link>,
    /// By the end of each attached branch and of each thunk's. Ordered, because neighbouring calls
    /// tend to link together and freeing code asks for a range.
    by_origin: BTreeMap<u64, u32>,
    /// A call may be on its way to a miss when its link is detached. With the epoch of that.
    departed: FxHashMap<u64, (Asker, u64)>,
}

impl Links {
    pub fn at(&self, origin: u64) -> Option<u32> {
        self.by_origin.get(&origin).copied()
    }

    pub fn departed(&self, origin: u64) -> Option<Asker> {
        self.departed.get(&origin).map(|&(asker, _)| asker)
    }

    pub fn forget_departed(&mut self, epoch: u64) {
        self.departed.retain(|_, &mut (_, since)| since > epoch);
        // A scan costs by capacity.
        self.departed.shrink_to(4 * self.departed.len());
    }

    /// The start and the link of the first attached branch with a byte in `range`.
    pub fn overlapping(&self, range: Range<u64>) -> Option<(u64, u32)> {
        let len = BRANCH_BYTES as u64;
        let (&end, &link) = self.by_origin.range(range.start + 1..).next()?;
        (end - len < range.end && !range.is_empty()).then_some((end - len, link))
    }

    pub fn check_unattached(&self, range: Range<u64>) -> Result<(), Error> {
        match self.overlapping(range) {
            Some((address, _)) => Err(Error::AlreadyAttached { address: address as usize }),
            None => Ok(()),
        }
    }
}

/// What `reconcile` may leave a word pointing to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relink {
    /// The site only gained cases, so if memory is full the old stub will do.
    Grow,
    /// The old stub must go, even if only the miss entry can replace it.
    Replace,
    /// The old stub must go, and the next call makes the new one (rule 6).
    Unlink,
}

impl State {
    /// Takes over the branch at `address`. With `in_place` an unaligned word needs no thunk.
    pub fn attach(
        &mut self,
        site: u32,
        address: u64,
        branch: Branch,
        home: Home,
        in_place: bool,
    ) -> Result<u32, Error> {
        let end = address + BRANCH_BYTES as u64;
        self.links.check_unattached(address..end)?;
        let family = self.sites.records[site].family;
        let name_the_call = |error| match error {
            Error::OutOfReach { .. } => Error::OutOfReach { address: address as usize },
            other => other,
        };
        if branch == Branch::Call && (in_place || site::is_patchable(end)) {
            let find =
                |state: &mut State, arena| state.miss_entry(family, arena, Origin::ReturnAddress);
            let miss = self.in_reach(Some(end), find).map_err(name_the_call)?;
            // The call may hold anything so far; no real target is zero.
            return Ok(self.add_link(site, end, Way::Call, home, miss, 0));
        }
        // A jump has no return address to name its site, and an unaligned word could tear (rule 4).
        let link =
            self.add_thunk_link(site, Way::Thunked(end), Some(end)).map_err(name_the_call)?;
        self.links.by_origin.insert(end, link);
        let thunk = self.links.all[link].origin - THUNK_ORIGIN as u64;
        self.store_word(&home, branch, end, thunk);
        Ok(link)
    }

    /// The site's entry, and the edit that a barrier must cover before it is called.
    pub fn entry(&mut self, site: u32) -> Result<(u64, u64), Error> {
        self.space.usable()?;
        let link = match self.entry_link(site) {
            Some(link) => link,
            None => self.add_thunk_link(site, Way::Entry, None)?,
        };
        let thunk = self.links.all[link].origin - THUNK_ORIGIN as u64;
        let outposts = &self.family(self.sites.records[site].family).outposts;
        let written = |arena| outposts[usize::from(arena)].thunks_written;
        Ok((thunk, self.space.arena_of(thunk).map_or(0, written)))
    }

    pub(crate) fn entry_link(&self, site: u32) -> Option<u32> {
        self.links_of(site).find(|&link| self.links.all[link].way == Way::Entry)
    }

    pub fn links_of(&self, site: u32) -> impl Iterator<Item = u32> {
        self.links.all.list(self.sites.records[site].first_link)
    }

    fn add_thunk_link(&mut self, site: u32, way: Way, from: Option<u64>) -> Result<u32, Error> {
        let family = self.sites.records[site].family;
        let take = |state: &mut State, arena| Some((arena, state.take_thunk(family, arena)?));
        let (arena, (thunk, miss)) = self.in_reach(from, take)?;
        Ok(self.add_link(site, thunk + THUNK_ORIGIN as u64, way, Home::Arena(arena), miss, miss))
    }

    fn add_link(
        &mut self,
        site: u32,
        origin: u64,
        way: Way,
        home: Home,
        miss_entry: u64,
        target: u64,
    ) -> u32 {
        let (node, stub) = (Node::ALONE, NONE);
        let link = Link { origin, way, home, site, node, miss_entry, target, stub };
        let link = self.links.all.insert(link);
        self.links.all.push_front(&mut self.sites.records[site].first_link, link);
        self.links.by_origin.insert(origin, link);
        self.stats.links += 1;
        self.reconcile(link, Relink::Replace);
        link
    }

    /// Makes the last write to the link's word, which sends later calls to the resolver.
    pub fn detach(&mut self, id: u32) {
        let Link { site, origin, way, miss_entry, .. } = self.links.all[id];
        if site == NONE {
            return;
        }
        self.point(id, miss_entry, NONE);
        self.links.by_origin.remove(&origin);
        if let Way::Thunked(end) = way {
            self.links.by_origin.remove(&end);
        }
        let asker = self.asker(site);
        self.links.departed.insert(origin, (asker, self.garbage.epoch));

        let link = &self.links.all[id];
        if let (Some(address), &Home::Arena(arena)) = (link.thunk(), &link.home) {
            self.garbage.retire(Item::Thunk { family: asker.family, arena, address }, 0);
        }
        self.links.all.unlist(&mut self.sites.records[site].first_link, id);
        self.links.all[id].site = NONE;
        self.stats.links -= 1;
        self.free_site_if_unused(site);
    }

    pub fn remove_link(&mut self, id: u32) {
        self.detach(id);
        self.links.all.remove(id);
    }

    pub(crate) fn reconcile_site(&mut self, site: u32, how: Relink) {
        let mut link = self.sites.records[site].first_link;
        while link != NONE {
            self.reconcile(link, how);
            link = self.links.all[link].node.next();
        }
    }

    /// Brings the word into line with the site's record.
    pub(crate) fn reconcile(&mut self, id: u32, how: Relink) {
        let link = &self.links.all[id];
        let (shape, from, miss_entry) = (self.shape_of(link.site), link.origin, link.miss_entry);
        let plan = shape.plan();
        if link.stub != NONE && self.stubs.all[link.stub].shape.plan() == plan {
            return;
        }
        let in_range = |&callee: &u64| site::word(link.branch(), from, callee).is_some();
        if let Some(callee) = plan.sole_callee().filter(in_range) {
            return self.point(id, callee, NONE);
        }
        if how == Relink::Unlink || plan.always_misses() {
            return self.point(id, miss_entry, NONE);
        }
        let origin = if link.way == Way::Call { Origin::ReturnAddress } else { Origin::Register };
        match self.stub_for(shape.id, from, origin) {
            Some(stub) => self.point(id, self.stubs.all[stub].code.entry, stub),
            None if how == Relink::Grow => {}
            None => self.point(id, miss_entry, NONE),
        }
    }

    fn point(&mut self, id: u32, target: u64, stub: u32) {
        let link = &mut self.links.all[id];
        let old_stub = std::mem::replace(&mut link.stub, stub);
        if std::mem::replace(&mut link.target, target) != target {
            let (home, branch, origin) = (link.home.clone(), link.branch(), link.origin);
            self.store_word(&home, branch, origin, target);
        }
        if stub != NONE {
            self.acquire_stub(stub);
        }
        if old_stub != NONE {
            self.release_stub(old_stub);
        }
    }

    fn store_word(&mut self, home: &Home, branch: Branch, origin: u64, target: u64) {
        let word = site::word(branch, origin, target).expect("targets are chosen within reach");
        self.stats.patches += 1;
        match home {
            Home::Arena(arena) => self.space.patch(*arena, origin - 4, word),
            Home::Foreign(writer) => {
                // SAFETY: `attach_foreign` was promised this word until the link is detached.
                unsafe { writer.patch(origin - 4, word) };
                self.space.edits += 1;
            }
        }
    }
}
