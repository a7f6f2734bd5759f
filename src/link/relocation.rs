//! The last step of a relocation: giving machine code the words that a collector has moved.
//!
//! The world is stopped, so stubs and slots can be rewritten where they are (rule `stopped-world`).
//! That needs no code memory, and patch points that lead to a stub need no patch.

use super::family_code::FamilyCode;
use super::generator::Generator;
use super::machine_code::MachineCode;
use super::relink;
use super::routines;
use super::shaped_stub::ShapedStub;
use super::shard_code::ShardCode;
use super::stubs::{StaleStubs, Stub};
use crate::cache::{CaseSet, Cases, Draft, SiteCache};
use crate::id::InlineSlotId;
use crate::words::WordMapper;

/// Rewrites each stub in use whose words have moved. Returns those that it could not rewrite.
///
/// An idle stub keeps its old words. Only a site with those very words takes it up again, and for
/// that site it is right.
///
/// # Safety
/// No thread is in one of the family's stubs, or enters one before the next barrier.
pub(super) unsafe fn relocate_stubs(
    code: &MachineCode,
    family: &FamilyCode,
    mapper: &mut WordMapper<'_>,
) -> StaleStubs {
    let mut stale = StaleStubs::default();
    let mut generator = None;
    let mut moved = Draft::default();
    family.stubs.lock().edit_all(|id, stub| {
        if stub.users == 0 {
            return;
        }
        moved.start_from_mapped(stub.cases.cases(), mapper);
        if moved.cases().plan() == stub.plan() {
            return;
        }
        let generator = generator.get_or_insert_with(|| Generator::new(family));
        // SAFETY: the caller keeps every thread out of the stub.
        if !unsafe { rewrite(code, family, generator, stub, moved.cases()) } {
            stale.insert(id);
        }
    });
    stale
}

/// Makes `stub` carry out `cases`, if their code fits its place. Returns whether it did.
///
/// # Safety
/// No thread is in the stub, or enters it before the next barrier.
unsafe fn rewrite(
    code: &MachineCode,
    family: &FamilyCode,
    generator: &mut Generator,
    stub: &mut Stub,
    cases: Cases<'_>,
) -> bool {
    // A megamorphic stub has the address of a table that the relocation may have emptied.
    if cases.table().is_some() {
        return false;
    }
    let old = stub.code;
    let Some(miss) = generator.miss_entry_in(code, family, old.arena(), stub.origin) else {
        return false;
    };
    let shaped = ShapedStub::new(&family.layout, cases.plan(), None);
    let routine = shaped.routine(stub.origin, miss);
    let arena = code.arenas.get(old.arena());
    // SAFETY: the code is this stub's, and the caller keeps every thread out of it.
    let rewritten = unsafe { routines::rewrite(arena, old, &mut generator.lowering, &routine) };
    let Some(new) = rewritten else { return false };
    if code.is_profiled {
        code.heap.lock().memory.name_again(old.range().start, new.range());
    }
    stub.code = new;
    stub.tables = shaped.into_tables();
    stub.cases = CaseSet::new(cases, cases.digests());
    true
}

/// Points each patch point that leads to a stale stub at its miss entry. Its next call makes a new
/// stub.
pub(super) fn leave_stale_stubs(code: &MachineCode, shard: &mut ShardCode, stale: &StaleStubs) {
    if stale.is_empty() {
        return;
    }
    for point in shard.patch_points.leading_to(stale) {
        let miss_entry = relink::miss_entry(shard, point);
        relink::patch(code, shard, point, miss_entry, false);
    }
}

/// Makes vacant each of the shard's slots whose words have moved, or that was waiting to be armed.
/// Returns them.
///
/// # Safety
/// No thread is in one of the shard's slots, or enters one before the next barrier.
pub(super) unsafe fn vacate_slots(
    code: &MachineCode,
    shard: &mut ShardCode,
    sites: &SiteCache,
    mapper: &mut WordMapper<'_>,
) -> Vec<InlineSlotId> {
    let mut ids = Vec::from_iter(shard.slots.ids());
    ids.retain(|&id| {
        let slot = &shard.slots[id];
        let user_word = sites.miss_site(slot.site).user_word;
        code.slot_map.set_user_word(slot.range().start, slot.serial, user_word);
        // SAFETY: the caller keeps every thread out of the slot.
        unsafe { shard.slots.relocate(code, &shard.family, id, mapper) }
    });
    ids
}
