//! One family's stubs.
//!
//! Sites with the same plan share a stub, since a stub for each site would overflow the branch
//! predictor once there are thousands. A stub never changes while a thread can run it (rule
//! `immutable-stubs`): only a relocation rewrites one, with the world stopped. One that has lost
//! its last user is *idle*: a site may take it up again, and otherwise a reclaim frees it.

use std::ops::Index;
use std::sync::Arc;

use super::machine_code::MachineCode;
use super::patch_points::{Destination, Target};
use super::routines::Generated;
use crate::address::ExecAddr;
use crate::cache::CaseSet;
use crate::id::{ArenaId, StubId};
use crate::memory::Arenas;
use crate::observe::Stats;
use crate::stubs::plan::{OriginSource, Plan};
use crate::sync::{Garbage, Idle, Tick};
use crate::table::StubTable;
use crate::util::digest::Digest;
use crate::util::interner::{Interned, Interner};

/// The record of one stub.
pub struct Stub {
    /// The case set that the stub was made for. It serves any other set with the same plan.
    pub cases: CaseSet,
    /// The tables whose addresses are in its code. Holding them keeps them allocated.
    pub tables: Box<[Arc<StubTable>]>,
    pub code: Generated,
    /// Where its miss path expects the origin of the call.
    pub origin: OriginSource,
    /// The number of patch points that lead to it.
    pub users: u32,
}

impl Stub {
    #[inline]
    pub fn plan(&self) -> Plan<'_> {
        self.cases.cases().plan()
    }

    /// The generation of a selector's table that a megamorphic stub probes. Any other stub's tables
    /// are its own, and follow from its plan.
    #[inline]
    fn selector_table(&self) -> Option<&Arc<StubTable>> {
        self.cases.cases().table().and(self.tables.first())
    }

    /// The heap memory that freeing the stub may give back.
    fn heap_bytes(&self) -> usize {
        let own_tables = match self.selector_table() {
            Some(_) => 0,
            None => self.tables.iter().map(|table| table.heap_bytes()).sum(),
        };
        size_of::<Stub>() + self.cases.heap_bytes() + own_tables
    }
}

impl Interned for Stub {
    fn digest(&self) -> Digest {
        stub_digest(&self.cases, self.selector_table())
    }
}

#[inline]
fn stub_digest(cases: &CaseSet, selector_table: Option<&Arc<StubTable>>) -> Digest {
    match selector_table {
        Some(table) => cases.digests().plan.with(Arc::as_ptr(table) as u64),
        None => cases.digests().plan,
    }
}

/// What a patch point asks of its stub, besides what the stub does.
#[derive(Clone, Copy)]
pub struct StubPlace {
    /// Where the patch point leaves the origin of a call.
    pub origin: OriginSource,
    /// The end of the branch, which must reach the stub.
    pub from: ExecAddr,
    /// The arena that has the patch point's miss entry.
    pub arena: ArenaId,
    /// Whether the stub may take the prefix of its callee. A thunk leaves prefixes to the VM's own
    /// calls, which gain more from them.
    pub may_use_prefix: bool,
}

/// The stub that a patch point needs.
pub struct WantedStub<'a> {
    pub plan: Plan<'a>,
    selector_table: Option<&'a Arc<StubTable>>,
    place: StubPlace,
    digest: Digest,
}

impl<'a> WantedStub<'a> {
    #[inline]
    pub fn new(
        cases: &'a CaseSet,
        selector_table: Option<&'a Arc<StubTable>>,
        place: StubPlace,
    ) -> WantedStub<'a> {
        WantedStub {
            plan: cases.cases().plan(),
            selector_table,
            place,
            digest: stub_digest(cases, selector_table),
        }
    }

    fn is_met_by(&self, stub: &Stub, arenas: &Arenas) -> bool {
        stub.origin == self.place.origin
            && stub.plan() == self.plan
            && stub.selector_table().map(Arc::as_ptr) == self.selector_table.map(Arc::as_ptr)
            && arenas.get(stub.code.arena()).is_in_reach(self.place.from)
    }
}

/// All of one family's stubs, found by what they do.
#[derive(Default)]
pub struct Stubs {
    all: Interner<StubId, Stub>,
    idle: Idle<StubId>,
    /// The number of stubs that are not idle.
    in_use: u64,
    /// The sum of their users.
    users: u64,
    /// The code memory that all stubs take, the idle ones included.
    bytes: u64,
}

impl Stubs {
    /// Gives the wanted stub another user, if it exists.
    #[inline]
    pub fn share(&mut self, wanted: &WantedStub<'_>, code: &MachineCode) -> Option<Target> {
        let id = self.all.find(wanted.digest, |stub| wanted.is_met_by(stub, &code.arenas))?;
        let stub = &mut self.all[id];
        if stub.users == 0 {
            self.in_use += 1;
            self.idle.revive(id, &code.garbage);
        }
        stub.users += 1;
        self.users += 1;
        Some(Target { destination: Destination::Stub(id), address: stub.code.entry() })
    }

    /// Adds a new stub, with one user.
    #[inline]
    pub fn insert(
        &mut self,
        cases: CaseSet,
        tables: Box<[Arc<StubTable>]>,
        origin: OriginSource,
        code: Generated,
    ) -> Target {
        let tables = safeguard!("stub-drops-its-tables", tables);
        let id = self.all.insert(Stub { cases, tables, code, origin, users: 1 });
        self.in_use += 1;
        self.users += 1;
        self.bytes += code.footprint();
        Target { destination: Destination::Stub(id), address: code.entry() }
    }

    /// Takes a user from the stub, after a patch point has been pointed elsewhere.
    pub fn release(&mut self, id: StubId, garbage: &Garbage) {
        let stub = &mut self.all[id];
        stub.users -= 1;
        self.users -= 1;
        if stub.users == 0 {
            self.in_use -= 1;
            self.idle.insert(id, stub.heap_bytes(), garbage);
        }
    }

    /// Lets `edit` change what a stub does, for a relocation. Its footprint must stay the same.
    pub fn edit<R>(&mut self, id: StubId, edit: impl FnOnce(&mut Stub) -> R) -> R {
        self.all.edit(id, edit)
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Forgets the stubs that became idle before `epoch` was taken, and hands over their code to be
    /// freed.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<Generated> {
        let mut freed = Vec::new();
        for id in self.idle.reclaim(epoch, garbage) {
            let code = self.all.remove(id).code;
            self.bytes -= code.footprint();
            freed.push(code);
        }
        self.all.shrink();
        freed
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.stubs += self.in_use;
        stats.stub_users += self.users;
        stats.stub_bytes += self.bytes;
    }
}

impl Index<StubId> for Stubs {
    type Output = Stub;

    fn index(&self, id: StubId) -> &Stub {
        &self.all[id]
    }
}
