//! A copy of one site's machine code, for a dump.

use std::ops::Range;

use super::machine_code::MachineCode;
use super::patch_points::{Destination, PatchPointKind};
use super::relink;
use super::routines::Generated;
use super::shard_code::ShardCode;
use crate::address::ExecAddr;
use crate::arch::host::site::{BRANCH_BYTES, THUNK_BYTES};
use crate::id::{PatchPointId, SiteIndex};
use crate::stubs::table::Probe;

/// The code of one site, as it was at one moment.
#[derive(Default)]
pub struct SiteListing {
    pub slots: Vec<SlotListing>,
    pub patch_points: Vec<PatchPointListing>,
}

/// Some code, and where it is.
pub struct CodeBytes {
    pub start: ExecAddr,
    /// `None` if the code is in the VM's own memory.
    pub bytes: Option<Vec<u8>>,
}

pub enum SlotListing {
    /// A closed slot, at this address. Its gate overwrites part of an instruction, so the rest of
    /// its code would read as nonsense.
    Closed(ExecAddr),
    Armed {
        tables: Vec<Probe>,
        code: CodeBytes,
    },
}

/// A patch point, and the code that it leads to.
pub struct PatchPointListing {
    pub kind: PatchPointKind,
    /// The VM's branch. An entry has none.
    pub branch: Option<CodeBytes>,
    pub thunk: Option<CodeBytes>,
    pub target: TargetListing,
}

/// Where a patch point goes.
pub enum TargetListing {
    MissEntry(ExecAddr),
    Callee(ExecAddr),
    /// The cold stub, whose table has this many cases for the patch point.
    Cold(usize),
    Stub(StubListing),
}

pub struct StubListing {
    pub generated: Generated,
    pub users: u32,
    pub tables: Vec<Probe>,
    pub code: CodeBytes,
}

impl SiteListing {
    pub fn new(code: &MachineCode, shard: &ShardCode, site: SiteIndex) -> SiteListing {
        let list_slot = |id| {
            let slot = &shard.slots[id];
            if slot.is_armed() {
                SlotListing::Armed { tables: slot.tables(), code: read(code, slot.range()) }
            } else {
                SlotListing::Closed(slot.range().start)
            }
        };
        SiteListing {
            slots: shard.slots.of(site).map(list_slot).collect(),
            patch_points: shard
                .patch_points
                .of(site)
                .map(|id| list_patch_point(code, shard, id))
                .collect(),
        }
    }
}

fn list_patch_point(code: &MachineCode, shard: &ShardCode, id: PatchPointId) -> PatchPointListing {
    let point = &shard.patch_points[id];
    let target = match point.destination {
        Destination::Unset | Destination::MissEntry => {
            TargetListing::MissEntry(relink::miss_entry(shard, id).address)
        }
        Destination::Cold(table) => {
            TargetListing::Cold(shard.cold_tables.count_of(table, point.origin))
        }
        Destination::Callee(callee) => TargetListing::Callee(callee),
        Destination::Stub(stub) => {
            let stub = &shard.family.stubs.lock()[stub];
            TargetListing::Stub(StubListing {
                generated: stub.code,
                users: stub.users,
                tables: stub.tables.iter().map(|table| *table.probe()).collect(),
                code: read(code, stub.code.range()),
            })
        }
    };
    PatchPointListing {
        kind: point.kind,
        branch: point.branch_end().map(|end| read(code, end - BRANCH_BYTES as u64..end)),
        thunk: point.thunk().map(|start| read(code, start..start + THUNK_BYTES as u64)),
        target,
    }
}

fn read(code: &MachineCode, range: Range<ExecAddr>) -> CodeBytes {
    let bytes = code.arenas.containing(range.start).map(|arena| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        arena.read(range.start, &mut bytes);
        bytes
    });
    CodeBytes { start: range.start, bytes }
}
