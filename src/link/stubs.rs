//! Stubs, interned by content and arena (rule 2).

use std::sync::Arc;

use crate::arch::host::site::REACH;
use crate::cache::case_sets::Published;
use crate::memory::{ArenaId, Generated};
use crate::runtime::reclaim::{Item, Retirement};
use crate::runtime::state::State;
use crate::stubs::plan::{Origin, Routine};
use crate::types::interner::{Digest, Interner};
use crate::types::slab::Slab;

pub struct Stub {
    /// The shape that it was made for. It serves any other with the same plan.
    pub shape: Arc<Published>,
    origin: Origin,
    digest: Digest,
    pub code: Generated,
    pub users: u32,
    pub retirement: Retirement,
}

/// As with shapes, a stub that no link uses can be taken up again until it is reclaimed.
#[derive(Default)]
pub struct Stubs {
    pub all: Slab<Stub>,
    by_content: Interner,
    /// Calls near which no arena could be mapped since the last reclaim, so that slow calls do not
    /// ask the operating system again and again.
    pub no_room_near: Vec<u64>,
}

impl State {
    /// A stub for `shape` that the branch ending at `from` can reach, unless memory is full.
    pub(crate) fn stub_for(&mut self, shape: u32, from: u64, origin: Origin) -> Option<u32> {
        let wanted = &*self.shapes.all[shape].shape;
        let plan = wanted.plan();
        let digest = Digest::of((wanted.family, origin, plan));
        let is_usable = |id: u32| {
            let stub = &self.stubs.all[id];
            (stub.shape.family, stub.origin, stub.shape.plan()) == (wanted.family, origin, plan)
                && self.space.reaches(Some(from), stub.code.block.arena)
        };
        if let Some(id) = self.stubs.by_content.find(digest, is_usable) {
            return Some(id);
        }

        let shape = Arc::clone(&self.shapes.all[shape].shape);
        let code = self.generate_stub(&shape, from, origin)?;
        let all = &mut self.stubs.all;
        let retirement = Retirement::default();
        let id = all.insert(Stub { shape, origin, digest, code, users: 0, retirement });
        self.stubs.by_content.insert(digest, id);
        Some(id)
    }

    fn generate_stub(&mut self, shape: &Published, from: u64, origin: Origin) -> Option<Generated> {
        self.space.usable().ok()?;
        let (family, plan) = (shape.family, shape.plan());
        if origin == Origin::ReturnAddress
            && let Some(arena) = plan.sole_guard().and_then(|(_, to)| self.space.empty_porch(to))
            && self.space.reaches(Some(from), arena)
            && let Some(miss) = self.miss_entry(family, arena, origin)
            && let layout = &self.families[usize::from(family)].core.layout
            && let Some(code) = self.space.generate_in_porch(arena, layout, plan, miss)
        {
            return Some(code);
        }
        let generate = |state: &mut State, arena: ArenaId| {
            if state.space.is_starved(arena) {
                return None;
            }
            let miss = state.miss_entry(family, arena, origin)?;
            let layout = &state.families[usize::from(family)].core.layout;
            state.space.generate(arena, layout, Routine::Stub { plan, origin, miss })
        };
        if self.stubs.no_room_near.iter().any(|near| near.abs_diff(from) < REACH / 2) {
            return self.in_existing_arenas(Some(from), generate);
        }
        let code = self.in_reach(Some(from), generate).ok();
        self.stubs.no_room_near.extend(code.is_none().then_some(from));
        code
    }

    pub(crate) fn acquire_stub(&mut self, id: u32) {
        let stub = &mut self.stubs.all[id];
        self.stats.stubs += u64::from(stub.users == 0);
        self.stats.stub_users += 1;
        stub.users += 1;
    }

    pub(crate) fn release_stub(&mut self, id: u32) {
        let stub = &mut self.stubs.all[id];
        stub.users -= 1;
        self.stats.stub_users -= 1;
        if stub.users == 0 {
            self.stats.stubs -= 1;
            self.garbage.retire_once(&mut stub.retirement, Item::Stub(id), size_of::<Stub>());
        }
    }

    pub(crate) fn free_stub(&mut self, id: u32) {
        let stub = self.stubs.all.remove(id);
        self.stubs.by_content.remove(stub.digest, id);
        self.space.free_generated(stub.code);
    }
}
