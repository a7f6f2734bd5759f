//! What has been unlinked but may still be running or being read (rule 8).

use crate::memory::{ArenaId, Block};
use crate::runtime::state::{FamilyId, State};
use crate::types::slab::NONE;

pub enum Item {
    /// Freed unless a site has taken it up again.
    Shape(u32),
    /// Freed unless a link has taken it up again.
    Stub(u32),
    Thunk {
        family: FamilyId,
        arena: ArenaId,
        address: u64,
    },

    VmCode(Block),
    /// Heap memory, freed by dropping it.
    Memory(#[allow(dead_code, reason = "held to be dropped")] Box<dyn Send>),
}

/// The state of something that can be retired, used again and retired again while it waits.
#[derive(Clone, Copy, Default)]
pub struct Retirement {
    last_epoch: u64,
    is_queued: bool,
}

struct Queued {
    item: Item,
    epoch: u64,
    heap_bytes: usize,
}

#[derive(Default)]
pub struct Garbage {
    /// What is retired now belongs to this epoch.
    pub epoch: u64,
    queue: Vec<Queued>,
    pub heap_bytes: usize,
}

impl Garbage {
    pub fn retire(&mut self, item: Item, heap_bytes: usize) {
        let heap_bytes = heap_bytes + size_of::<Queued>();
        self.heap_bytes += heap_bytes;
        self.queue.push(Queued { item, epoch: self.epoch, heap_bytes });
    }

    pub fn retire_once(&mut self, retirement: &mut Retirement, item: Item, heap_bytes: usize) {
        retirement.last_epoch = self.epoch;
        if !std::mem::replace(&mut retirement.is_queued, true) {
            self.retire(item, heap_bytes);
        }
    }
}

impl State {
    /// Whether a VM that does not reclaim has left so much garbage that caching must stop.
    pub fn is_choked(&self) -> bool {
        // A tiny budget for code is no reason to stop caching data.
        const FLOOR: usize = 1 << 20;
        self.garbage.heap_bytes > self.space.budget().max(FLOOR)
    }

    /// Ends the current epoch and returns it.
    pub fn close_epoch(&mut self) -> u64 {
        // The barrier also orders the unlinking of heap memory, which is no edit of its own.
        self.space.edits += 1;
        self.garbage.epoch += 1;
        self.garbage.epoch - 1
    }

    /// Frees what was retired in `epoch` or before. Its barrier and grace period are over.
    pub fn reclaim(&mut self, epoch: u64) {
        for queued in std::mem::take(&mut self.garbage.queue) {
            let revivable = match queued.item {
                Item::Shape(id) => {
                    let shape = &mut self.shapes.all[id];
                    Some((&mut shape.retirement, shape.first_site != NONE))
                }
                Item::Stub(id) => {
                    let stub = &mut self.stubs.all[id];
                    Some((&mut stub.retirement, stub.users > 0))
                }
                _ => None,
            };
            let retired_in = match revivable {
                Some((retirement, true)) => {
                    retirement.is_queued = false;
                    self.garbage.heap_bytes -= queued.heap_bytes;
                    continue;
                }
                Some((retirement, false)) => retirement.last_epoch,
                None => queued.epoch,
            };
            if retired_in > epoch {
                self.garbage.queue.push(queued);
            } else {
                self.garbage.heap_bytes -= queued.heap_bytes;
                self.free(queued.item);
            }
        }
        self.space.trim();
        self.links.forget_departed(epoch);
        self.stubs.no_room_near.clear();
    }

    fn free(&mut self, item: Item) {
        match item {
            Item::Shape(id) => self.shapes.free(id),
            Item::Stub(id) => self.free_stub(id),
            Item::Thunk { family, arena, address } => {
                self.family_mut(family).outposts[usize::from(arena)].thunks.push(address);
            }

            Item::VmCode(block) => self.space.free_vm_code(block),
            Item::Memory(_) => {}
        }
    }
}
