//! Site records, and the cells through which lookups read them with no lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crate::cache::case_sets::{Published, UNLINKED};
use crate::runtime::reclaim::Item;
use crate::runtime::state::{FamilyId, State};
use crate::stubs::dispatch::Route;
use crate::sync::{AtomicPtr, Ordering};
use crate::types::case_set::{Kind, Shape};
use crate::types::slab::{Listed, NONE, Node, Slab};
use crate::{SiteId, SiteOptions, SiteState};

/// Few under loom, which tracks every atomic that is made.
const CELLS_PER_CHUNK: usize = if cfg!(picache_loom) { 2 } else { 256 };

/// The part of a site that is read with no lock. It never moves, and outlives the site.
pub struct Cell {
    shape: AtomicPtr<Published>,
    index: u32,
    /// Changes only while no handle to the site exists.
    generation: AtomicU32,
}

impl Cell {
    pub fn id(&self) -> SiteId {
        SiteId { index: self.index, generation: self.generation.load(Ordering::Relaxed) }
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// # Safety
    /// The shape is not reclaimed while it is borrowed: the caller is inside a lookup, which a
    /// grace period waits for (rule 8), or holds the lock.
    #[inline]
    pub unsafe fn shape(&self) -> &Published {
        // SAFETY: the cell points to a published shape, which the caller keeps from being freed.
        unsafe { &*self.shape.load(Ordering::Acquire) }
    }

    pub(crate) fn publish(&self, shape: &Published) {
        self.shape.store(std::ptr::from_ref(shape).cast_mut(), Ordering::Release);
    }
}

/// Laid out to keep an unlinked site, with its cell and handle, under 96 bytes.
pub struct Record {
    pub selector: u64,
    pub user_word: u64,
    route_word: u64,
    /// Slots have 24 bits.
    route_slot: [u8; 3],
    route_kind: RouteKind,
    pub misses: u32,
    pub patches: u32,
    /// Among the sites with the same shape.
    node: Node,
    pub first_link: u32,
    pub family: FamilyId,
    /// Invalidations that undid a link, since the site was made or reset.
    pub strikes: u8,
    /// It has gained a case since its last strike.
    pub has_relinked: bool,
    pub limit: u8,
    pub binds: bool,
    pub counting: bool,
    /// The VM still has its `Site`. Attachments keep the record without it.
    has_handle: bool,
}

#[derive(Clone, Copy)]
enum RouteKind {
    Hashed,
    FixedKey,
    Vtable,
    Itable,
}

impl Listed for Record {
    fn node(&self) -> Node {
        self.node
    }

    fn node_mut(&mut self) -> &mut Node {
        &mut self.node
    }
}

impl Record {
    fn new(family: FamilyId, selector: u64, options: &SiteOptions) -> Record {
        let (route_kind, route_word, route_slot) = match options.route() {
            Route::Hashed => (RouteKind::Hashed, 0, 0),
            Route::FixedKey(key) => (RouteKind::FixedKey, key, 0),
            Route::Vtable { slot } => (RouteKind::Vtable, 0, slot),
            Route::Itable { interface, slot } => (RouteKind::Itable, interface, slot),
        };
        let [route_slot @ .., _] = route_slot.to_le_bytes();
        Record {
            selector,
            user_word: options.user_word,
            route_word,
            route_slot,
            route_kind,
            misses: 0,
            patches: 0,
            node: Node::ALONE,
            first_link: NONE,
            family,
            strikes: 0,
            has_relinked: false,
            limit: options.limit as u8,
            binds: options.binds,
            counting: options.counting,
            has_handle: true,
        }
    }

    pub fn route(&self) -> Route {
        let [low, middle, high] = self.route_slot;
        let slot = u32::from_le_bytes([low, middle, high, 0]);
        match self.route_kind {
            RouteKind::Hashed => Route::Hashed,
            RouteKind::FixedKey => Route::FixedKey(self.route_word),
            RouteKind::Vtable => Route::Vtable { slot },
            RouteKind::Itable => Route::Itable { interface: self.route_word, slot },
        }
    }

    /// The key that the resolver is asked about whatever the receiver, if there is one.
    pub fn fixed_key(&self) -> Option<u64> {
        matches!(self.route_kind, RouteKind::FixedKey).then_some(self.route_word)
    }

    pub fn state(&self, shape: &Shape) -> SiteState {
        match (shape.kind, shape.cases.len(), self.route_kind) {
            (Kind::Chain, 0, _) => SiteState::Unlinked,
            (Kind::Chain, 1, _) => SiteState::Monomorphic,
            (Kind::Chain, _, _) => SiteState::Polymorphic,
            (Kind::Bound { .. }, _, _) => SiteState::Bound,
            (Kind::Megamorphic, _, RouteKind::Vtable) => SiteState::Vtable,
            (Kind::Megamorphic, _, RouteKind::Itable) => SiteState::Itable,
            (Kind::Megamorphic, _, _) => SiteState::Hashed,
        }
    }
}

#[derive(Default)]
pub struct Sites {
    pub records: Slab<Record>,
    cells: Vec<Arc<[Cell]>>,
}

impl Sites {
    pub fn cell(&self, site: u32) -> &Cell {
        &self.cells[site as usize / CELLS_PER_CHUNK][site as usize % CELLS_PER_CHUNK]
    }

    /// The index of the site, unless it has been dropped.
    pub fn find(&self, id: SiteId) -> Option<u32> {
        (self.cell(id.index).id() == id).then_some(id.index)
    }
}

impl State {
    pub fn create_site(&mut self, family: FamilyId, selector: u64, options: &SiteOptions) -> &Cell {
        let site = self.sites.records.insert(Record::new(family, selector, options));
        if site as usize == self.sites.cells.len() * CELLS_PER_CHUNK {
            let cell = |offset| Cell {
                shape: AtomicPtr::new(std::ptr::from_ref(&UNLINKED).cast_mut()),
                index: site.wrapping_add(offset as u32),
                generation: AtomicU32::new(0),
            };
            self.sites.cells.push((0..CELLS_PER_CHUNK).map(cell).collect());
        }
        self.stats.sites[SiteState::Unlinked as usize] += 1;
        self.sites.cell(site)
    }

    pub fn shape_of(&self, site: u32) -> &Published {
        // SAFETY: `&self` shows that the lock is held, and that nothing is reclaimed meanwhile.
        unsafe { self.sites.cell(site).shape() }
    }

    pub fn drop_handle(&mut self, site: u32) {
        self.sites.records[site].has_handle = false;
        match self.entry_link(site) {
            Some(entry) => self.remove_link(entry),
            None => self.free_site_if_unused(site),
        }
    }

    /// Nothing waits for a grace period here: a lookup needs a handle, machine code never reads a
    /// record, and a miss finds its site again by id.
    pub(crate) fn free_site_if_unused(&mut self, site: u32) {
        let record = &self.sites.records[site];
        if record.has_handle || record.first_link != NONE {
            return;
        }
        let shape = self.shape_of(site);
        let (state, shape) = (record.state(shape), shape.id);
        self.stats.sites[state as usize] -= 1;
        self.move_site(site, shape, NONE);
        if let Some(tally) = self.tallies.remove(&site).filter(|tally| tally.is_shared) {
            let bytes = tally.heap_bytes();
            self.garbage.retire(Item::Memory(Box::new(tally)), bytes);
        }
        self.sites.cell(site).generation.fetch_add(1, Ordering::Relaxed);
        self.sites.records.remove(site);
    }
}
