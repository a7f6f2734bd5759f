//! The last step of a relocation: giving machine code the words that a collector has moved.
//!
//! The world is stopped, so stubs, cold cases and slots can be rewritten where they are (rule
//! `stopped-world`). That needs no code memory, and patch points that lead to a stub need no patch.
//!
//! An idle stub keeps its old words. Only a site with those very words takes it up again, and for
//! that site it is right.

use rustc_hash::FxHashMap;

use super::family_code::FamilyCode;
use super::generator::Generator;
use super::machine_code::MachineCode;
use super::relink;
use super::routines;
use super::shaped_stub::ShapedStub;
use super::shard_code::{ShardCode, generator_of};
use super::stubs::Stub;
use crate::cache::{CaseSet, Cases, Draft};
use crate::id::{InlineSlotId, SiteIndex, StubId};
use crate::words::WordMapper;

/// The stubs that one relocation has come to. Sites share stubs, and each must be rewritten only
/// once.
#[derive(Default)]
pub struct RelocatedStubs {
    /// Whether each now has the new words. No patch point may go on leading to one that has not.
    is_current: FxHashMap<StubId, bool>,
    draft: Draft,
}

/// Rewrites the code that the site's patch points lead to. Where that cannot be done, they go to
/// their miss entry, and their next call makes a new stub.
///
/// # Safety
/// No thread is in one of the family's stubs, or enters one before the next barrier.
pub(super) unsafe fn relocate_patch_points(
    code: &MachineCode,
    shard: &mut ShardCode,
    site: SiteIndex,
    stubs: &mut RelocatedStubs,
    mapper: &mut WordMapper<'_>,
) {
    let mut next = shard.patch_points.first_of(site);
    while let Some(id) = next {
        next = shard.patch_points.next_after(id);
        let ShardCode { family, patch_points, generator, cold_tables, .. } = &mut *shard;
        let point = &patch_points[id];
        if let Some(table) = point.cold_table() {
            mutant!("cold-cases-not-relocated", { continue });
            cold_tables.map_words(table, point.origin, &family.layout.handlers, mapper);
        }
        let Some(stub) = point.stub() else { continue };
        let is_current = *stubs.is_current.entry(stub).or_insert_with(|| {
            family.stubs.lock().edit(stub, |stub| {
                stubs.draft.start_from_mapped(stub.cases.cases(), mapper);
                let moved = stubs.draft.cases();
                let generator = generator_of(generator, family);
                // SAFETY: the caller keeps every thread out of the stub.
                moved.plan() == stub.plan()
                    || unsafe { rewrite(code, family, generator, stub, moved) }
            })
        });
        if !is_current {
            let miss_entry = relink::miss_entry(shard, id);
            relink::patch(code, shard, id, miss_entry, false);
        }
    }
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

/// Makes vacant each of the site's slots whose words have moved, or that was waiting to be armed.
/// Returns them. `user_word` is the site's new one.
///
/// # Safety
/// No thread is in one of the site's slots, or enters one before the next barrier.
pub(super) unsafe fn vacate_slots(
    code: &MachineCode,
    shard: &mut ShardCode,
    site: SiteIndex,
    user_word: u64,
    mapper: &mut WordMapper<'_>,
) -> Vec<InlineSlotId> {
    let mut ids = Vec::from_iter(shard.slots.of(site));
    ids.retain(|&id| {
        let slot = &shard.slots[id];
        code.slot_map.set_user_word(slot.range().start, slot.serial, user_word);
        // SAFETY: the caller keeps every thread out of the slot.
        unsafe { shard.slots.relocate(code, &shard.family, id, mapper) }
    });
    ids
}
