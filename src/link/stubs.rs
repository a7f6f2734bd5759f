//! Stubs, interned by content (rule 2). Sites of every shard share them, so they are divided among
//! stripes by digest, each under a lock of its own.

use super::Linkage;
use super::codegen::Wanted;
use crate::memory::Generated;
use crate::os::{Host, Os};
use crate::stubs::plan::{Origin, Plan};
use crate::sync::{Garbage, Idle, Tick};
use crate::types::address::ExecAddr;
use crate::types::case_set::CaseSet;
use crate::types::id::{FamilyId, StubId};
use crate::types::interner::{Digest, Interned, Interner};
use crate::types::stats::Stats;

pub const STUB_STRIPES: usize = if Host::IS_MODEL { 2 } else { 16 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StubRef {
    pub stripe: u8,
    pub id: StubId,
}

struct Stub {
    /// The set that it was made for. It serves any other with the same plan.
    cases: CaseSet,
    code: Generated,
    family: FamilyId,
    origin: Origin,
    users: u32,
    next: Option<StubId>,
}

#[inline]
fn digest(family: FamilyId, cases: &CaseSet) -> Digest {
    cases.plan_digest().with(family.0.into())
}

impl Interned<StubId> for Stub {
    #[inline]
    fn digest(&self) -> Digest {
        digest(self.family, &self.cases)
    }

    fn next(&self) -> Option<StubId> {
        self.next
    }

    fn set_next(&mut self, next: Option<StubId>) {
        self.next = next;
    }
}

/// One stripe. What a miss writes comes first, beside the lock.
#[derive(Default)]
#[repr(C)]
pub struct Stubs {
    in_use: u32,
    users: u32,
    bytes: u64,
    all: Interner<StubId, Stub>,
    idle: Idle<StubId>,
}

impl Stubs {
    #[inline]
    pub fn stripe_for(cases: &CaseSet) -> u8 {
        cases.plan_digest().stripe(STUB_STRIPES) as u8
    }

    pub fn plan(&self, id: StubId) -> Plan<'_> {
        self.all[id].cases.cases().plan()
    }

    pub fn code_and_users(&self, id: StubId) -> (Generated, u32) {
        (self.all[id].code, self.all[id].users)
    }

    /// Gives a stub that exists another user, and returns its entry.
    #[inline(always)]
    pub fn share(
        &mut self,
        family: &Linkage,
        cases: &CaseSet,
        wanted: &Wanted<'_>,
        garbage: &Garbage,
    ) -> Option<(StubId, ExecAddr)> {
        let id = self.all.find(digest(family.id, cases), |stub| {
            (stub.family, stub.origin) == (family.id, wanted.origin)
                && stub.cases.cases().plan() == wanted.plan
                && family.arenas.get(stub.code.arena()).is_in_reach(wanted.from)
        })?;
        let stub = &mut self.all[id];
        if stub.users == 0 {
            self.in_use += 1;
            self.idle.revive(id, garbage);
        }
        self.users = self.users.wrapping_add(1);
        stub.users += 1;
        Some((id, stub.code.entry()))
    }

    /// Adds a stub with one user.
    #[inline]
    pub fn insert(
        &mut self,
        family: &Linkage,
        cases: &CaseSet,
        origin: Origin,
        code: Generated,
    ) -> StubId {
        self.in_use += 1;
        self.users = self.users.wrapping_add(1);
        self.bytes += code.footprint();
        self.all.insert(Stub {
            cases: cases.clone(),
            code,
            family: family.id,
            origin,
            users: 1,
            next: None,
        })
    }

    /// A word that led to the stub has been patched.
    pub fn release(&mut self, id: StubId, garbage: &Garbage) {
        let stub = &mut self.all[id];
        stub.users -= 1;
        self.users = self.users.wrapping_sub(1);
        if stub.users == 0 {
            self.in_use -= 1;
            self.idle.insert(id, size_of::<Stub>(), garbage);
        }
    }

    /// Forgets the stubs that have been idle since `epoch`, and hands over their code.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<Generated> {
        let due = self.idle.reclaim(epoch, garbage).into_iter();
        let freed: Vec<_> = due.map(|id| self.all.remove(id).code).collect();
        self.bytes -= freed.iter().map(|code| code.footprint()).sum::<u64>();
        freed
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.stubs += u64::from(self.in_use);
        stats.stub_users += u64::from(self.users);
        stats.stub_bytes += self.bytes;
    }
}
