//! Site records, and the cells through which lookups read them with no lock.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::case_set::CaseSet;
use super::policy::{FamilyRules, PolicyState, SiteRules};
use super::view::View;
use crate::id::{CaseSetId, Id, SiteId, SiteIndex};
use crate::os::{Host, Os};
use crate::stubs::dispatch::Route;
use crate::sync::{AtomicPtr, Ordering};
use crate::util::shrink::trim;
use crate::util::slab::{Listed, Node};
use crate::words::{WordRole, Words};

/// A family's sites are divided among this many shards. A site's id tells which has it.
pub const SHARDS: usize = if Host::IS_MODEL { 2 } else { 8 };
const CELLS_PER_CHUNK: usize = if Host::IS_MODEL { 2 } else { 64 };

/// The part of a site that its handle points to. It never moves, and lasts as long as the site.
#[repr(C)]
pub struct SiteCell {
    /// First, where the C header looks for it.
    view: AtomicPtr<()>,
    /// A word for the handle's own use, so that the handle can be one pointer.
    pub handle: std::sync::atomic::AtomicPtr<()>,
    /// Zero while there is no site. It changes only while there is no handle.
    id: AtomicU64,
    slot: SiteIndex,
    /// Only the holder of the lock uses it. Here it fills what would be padding.
    misses: AtomicU32,
}

impl SiteCell {
    pub fn id(&self) -> SiteId {
        SiteId(self.id.load(Ordering::Relaxed))
    }

    pub fn slot(&self) -> SiteIndex {
        self.slot
    }

    pub fn shard(&self) -> u8 {
        (self.id().0 % SHARDS as u64) as u8
    }

    /// It is valid until the end of the lookup that loads it, which a grace period waits for (rule `lock-free-lookups`).
    #[inline(always)]
    pub fn view(&self) -> View {
        // SAFETY: only views are stored here.
        View(unsafe { NonNull::new_unchecked(self.view.load(Ordering::Acquire)) }.cast())
    }

    #[inline]
    pub(super) fn publish(&self, cases: &CaseSet) {
        self.view.store(cases.view().0.as_ptr().cast(), Ordering::Release);
    }

    pub(super) fn misses(&self) -> u32 {
        self.misses.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn count_miss(&self) {
        self.misses.store(self.misses().saturating_add(1), Ordering::Relaxed);
    }

    /// `serial` is the engine's count of sites, from 1.
    pub(super) fn occupy(&self, serial: u64, shard: u8) {
        self.id.store(serial * SHARDS as u64 + u64::from(shard), Ordering::Relaxed);
    }

    pub(super) fn vacate(&self) {
        self.misses.store(0, Ordering::Relaxed);
        self.id.store(0, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct SiteCells(Vec<Option<Arc<[SiteCell]>>>);

impl SiteCells {
    #[inline]
    pub fn get(&self, slot: SiteIndex) -> &SiteCell {
        self.find(slot).expect("a live site's cell")
    }

    /// A slot with no site may have no cell.
    #[inline]
    pub fn find(&self, slot: SiteIndex) -> Option<&SiteCell> {
        let chunk = self.0.get(slot.index() / CELLS_PER_CHUNK)?.as_ref()?;
        chunk.get(slot.index() % CELLS_PER_CHUNK)
    }

    /// Frees the chunks that have no site, and so no handle.
    pub fn shrink(&mut self) {
        for chunk in &mut self.0 {
            chunk.take_if(|cells| cells.iter().all(|cell| cell.id().0 == 0));
        }
        trim(&mut self.0, Option::is_none);
    }

    pub fn get_or_make(&mut self, slot: SiteIndex, unlinked: &CaseSet) -> &SiteCell {
        if self.find(slot).is_none() {
            let number = slot.index() / CELLS_PER_CHUNK;
            let cell = |offset| SiteCell {
                view: AtomicPtr::new(unlinked.view().0.as_ptr().cast()),
                handle: Default::default(),
                id: AtomicU64::new(0),
                slot: SiteIndex::at(number * CELLS_PER_CHUNK + offset),
                misses: AtomicU32::new(0),
            };
            self.0.resize(self.0.len().max(number + 1), None);
            self.0[number] = Some((0..CELLS_PER_CHUNK).map(cell).collect());
        }
        self.get(slot)
    }
}

/// A site as the VM asks for it, once checked.
pub struct SiteSpec {
    pub selector: u64,
    pub user_word: u64,
    pub limit: u8,
    pub binds: bool,
    pub counting: bool,
    pub route: Route,
}

/// Laid out to keep an unlinked site, with its cell and handle, under 96 bytes.
pub(super) struct SiteRecord {
    selector: u64,
    pub user_word: u64,
    route_word: u64,
    /// ```text
    /// | limit: 5 | binds: 1 | kind of route: 2 | slot: 24 |
    /// ```
    packed: u32,
    /// `None` while it is unlinked.
    pub set: Option<CaseSetId>,
    pub patches: u32,
    /// Among the sites with the same case set.
    node: Node<SiteIndex>,
    pub policy_state: PolicyState,
    /// The VM still has its `SiteRecord`. Attachments keep the record without it.
    pub has_handle: bool,
}

impl SiteRecord {
    pub fn new(spec: &SiteSpec) -> SiteRecord {
        let (kind, route_word, slot) = match spec.route {
            Route::Hashed => (0, 0, 0),
            Route::FixedKey(key) => (1, key, 0),
            Route::Vtable { slot } => (2, 0, slot),
            Route::Itable { interface, slot } => (3, interface, slot),
        };
        let mut policy_state = PolicyState::default();
        policy_state.counting = spec.counting;
        SiteRecord {
            selector: spec.selector,
            user_word: spec.user_word,
            route_word,
            packed: u32::from(spec.limit) << 27 | u32::from(spec.binds) << 26 | kind << 24 | slot,
            set: None,
            patches: 0,
            node: Node::ALONE,
            policy_state,
            has_handle: true,
        }
    }

    #[inline]
    pub fn relocate(&mut self, rules: FamilyRules, words: &mut Words) {
        self.selector = words.moved(WordRole::Selector, self.selector);
        self.user_word = words.user_word(self.user_word);
        match words.route(self.options(rules).route) {
            // No itable has a row for a dead interface.
            Route::Itable { interface: 0, .. } => self.packed &= !(3 << 24),
            Route::FixedKey(word) | Route::Itable { interface: word, .. } => self.route_word = word,
            Route::Hashed | Route::Vtable { .. } => {}
        }
    }

    #[inline]
    pub fn options(&self, rules: FamilyRules) -> SiteRules {
        let slot = self.packed & 0xff_ffff;
        let route = match self.packed >> 24 & 3 {
            0 => Route::Hashed,
            1 => Route::FixedKey(self.route_word),
            2 => Route::Vtable { slot },
            _ => Route::Itable { interface: self.route_word, slot },
        };
        let (limit, binds) = ((self.packed >> 27) as u8, self.packed >> 26 & 1 == 1);
        SiteRules { selector: self.selector, limit, binds, route, rules }
    }
}

impl Listed<SiteIndex> for SiteRecord {
    fn node(&self) -> Node<SiteIndex> {
        self.node
    }

    fn node_mut(&mut self) -> &mut Node<SiteIndex> {
        &mut self.node
    }
}
