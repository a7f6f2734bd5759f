//! Stubs, interned by content (rule `immutable-stubs`). Sites of every shard share them, so they are divided among
//! stripes by digest, each under a lock of its own.

use super::generator::{Generator, StubPlace};
use super::patch_points::Target;
use super::shaped_stub::ShapedStub;
use super::{FamilyCode, LockLinker};
use crate::cache::{CaseSet, Cases, Extras, PLAIN};
use crate::id::{FamilyId, StubId};
use crate::memory::Generated;
use crate::observe::Stats;
use crate::os::{Host, Os};
use crate::stubs::plan::{Origin, Otherwise, Plan};
use crate::stubs::table::Probe;
use crate::sync::{Garbage, Idle, Tick};
use crate::table::StubTable;
use crate::util::interner::{Digest, Interned, Interner};
use crate::words::Words;

pub const STUB_STRIPES: usize = if Host::IS_MODEL { 2 } else { 16 };

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StubRef {
    pub stripe: u8,
    pub id: StubId,
}

pub struct Stub {
    /// The set that it was made for. It serves any other with the same plan.
    cases: CaseSet,
    code: Generated,
    family: FamilyId,
    origin: Origin,
    users: u32,
    next: Option<StubId>,
}

impl Stub {
    #[inline]
    pub fn stripe(&self) -> u8 {
        stripe(self.cases.plan_digest(), &self.cases.cases().plan())
    }
}

/// What became of a stub when its words moved.
pub enum Relocated {
    Unchanged,
    /// It must be [put](Stubs::put) back.
    Rewritten(Stub),
    /// It has the old words, so no link may lead to it.
    Stale,
}

/// What sites of one family must have in common to share a stub.
#[derive(Clone, Copy)]
pub struct Content<'a> {
    pub(super) plan: &'a Plan<'a>,
    /// The address of the generation of the selector's table, or zero.
    pub(super) table: u64,
    pub(super) digest: Digest,
}

impl<'a> Content<'a> {
    #[inline]
    pub fn new(cases: &CaseSet, plan: &'a Plan<'a>, generation: Option<&StubTable>) -> Content<'a> {
        let digest = cases.plan_digest();
        match generation.map(|slots| slots.probe().slots) {
            None => Content { plan, table: 0, digest },
            Some(table) => Content { plan, table, digest: digest.with(table) },
        }
    }

    #[inline]
    pub fn stripe(&self) -> u8 {
        stripe(self.digest, self.plan)
    }
}

#[inline]
fn stripe(digest: Digest, plan: &Plan<'_>) -> u8 {
    // A digest may depend on heap addresses, and loom needs each run to take the same locks.
    let by_keys = || plan.guards.iter().filter(|it| it.key.first % 2 == 1).count() % STUB_STRIPES;
    (if Host::IS_MODEL { by_keys() } else { digest.stripe(STUB_STRIPES) }) as u8
}

impl Interned<StubId> for Stub {
    #[inline]
    fn digest(&self) -> Digest {
        self.cases.plan_digest().with(self.family.0.into())
    }

    fn next(&self) -> Option<StubId> {
        self.next
    }

    fn set_next(&mut self, next: Option<StubId>) {
        self.next = next;
    }
}

/// A stub, for a dump.
pub struct StubView {
    pub code: Generated,
    pub users: u32,
    pub tables: Vec<Probe>,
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
    pub fn plan(&self, id: StubId) -> Plan<'_> {
        self.all[id].cases.cases().plan()
    }

    pub fn view(&self, id: StubId) -> StubView {
        let Stub { ref cases, code, users, .. } = self.all[id];
        let slots = cases.cases().extras.into_iter().flat_map(|extras| &extras.slots);
        StubView { code, users, tables: slots.map(|slots| *slots.probe()).collect() }
    }

    /// Gives a stub that exists another user.
    #[inline(always)]
    pub fn share(
        &mut self,
        family: &FamilyCode,
        content: &Content<'_>,
        place: StubPlace,
        garbage: &Garbage,
    ) -> Option<Target> {
        let id = self.all.find(content.digest.with(family.id.0.into()), |stub| {
            (stub.family, stub.origin) == (family.id, place.origin)
                && stub.cases.cases().plan() == *content.plan
                && stub.cases.cases().table().unwrap_or(0) == content.table
                && family.arenas.get(stub.code.arena()).is_in_reach(place.from)
        })?;
        let stub = &mut self.all[id];
        if stub.users == 0 {
            self.in_use += 1;
            self.idle.revive(id, garbage);
        }
        self.users += 1;
        stub.users += 1;
        Some(Target::Stub(StubRef { stripe: content.stripe(), id }, stub.code.entry()))
    }

    /// Adds a stub with one user. This is the stripe for its content.
    #[inline]
    pub fn insert(
        &mut self,
        family: &FamilyCode,
        cases: CaseSet,
        place: StubPlace,
        code: Generated,
    ) -> Target {
        let stub =
            Stub { cases, code, family: family.id, origin: place.origin, users: 1, next: None };
        Target::Stub(self.put(stub), code.entry())
    }

    /// Adds a stub that is in use. This is its stripe.
    #[inline(always)]
    pub fn put(&mut self, stub: Stub) -> StubRef {
        self.in_use += 1;
        self.users += stub.users;
        self.bytes += stub.code.footprint();
        StubRef { stripe: stub.stripe(), id: self.all.insert(stub) }
    }

    /// Rewrites a stub in use where it is, and takes it out, since its content decides its stripe.
    ///
    /// # Safety
    /// No thread is in it, or enters it before the next barrier.
    pub unsafe fn relocate(
        &mut self,
        id: StubId,
        words: &mut Words,
        (family, generator): (&FamilyCode, &mut Generator),
        linker: impl LockLinker,
    ) -> Relocated {
        let Stub { ref cases, code, origin, .. } = self.all[id];
        let old = cases.cases().plan();
        let mut list = Vec::from_iter(old.guards.iter().map(|&guard| words.guard(guard)));
        let otherwise = words.otherwise(old.otherwise);
        if (&list[..], otherwise) == (old.guards, old.otherwise) {
            return Relocated::Unchanged;
        } else if matches!(otherwise, Otherwise::Megamorphic(_)) {
            return Relocated::Stale;
        }
        // As its sites do, unless the VM chose the order.
        if old.guards.is_sorted_by_key(|guard| guard.key) {
            list.sort_unstable_by_key(|guard| guard.key);
        }
        let extras = Extras { otherwise, remainder: old.remainder, ..PLAIN.clone() };
        let new =
            Cases { selector: 0, list: &list, extras: Some(&extras).filter(|&it| *it != PLAIN) };
        let (cases, plan) = (CaseSet::new(new, [new.digests()[0]; 2]), new.plan());
        let tabled = ShapedStub::new(family, Content::new(&cases, &plan, None), None);
        // SAFETY: the caller's promise is the same.
        let rewritten = unsafe { generator.rewrite(family, code, origin, tabled.shaped(), linker) };
        let Some(code) = rewritten else { return Relocated::Stale };

        let stub = self.all.remove(id);
        self.in_use -= 1;
        self.users -= stub.users;
        self.bytes -= stub.code.footprint();
        Relocated::Rewritten(Stub { cases: tabled.into_case_set(&cases), code, ..stub })
    }

    /// A word that led to the stub has been patched.
    pub fn release(&mut self, id: StubId, garbage: &Garbage) {
        let stub = &mut self.all[id];
        stub.users -= 1;
        self.users -= 1;
        if stub.users == 0 {
            self.in_use -= 1;
            self.idle.insert(id, size_of::<Stub>() + stub.cases.heap_bytes(), garbage);
        }
    }

    /// Forgets the stubs that have been idle since `epoch`, and hands over their code.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) -> Vec<Generated> {
        let due = self.idle.reclaim(epoch, garbage).into_iter();
        let freed: Vec<_> = due.map(|id| self.all.remove(id).code).collect();
        self.bytes -= freed.iter().map(|code| code.footprint()).sum::<u64>();
        self.all.shrink();
        freed
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.stubs += u64::from(self.in_use);
        stats.stub_users += u64::from(self.users);
        stats.stub_bytes += self.bytes;
    }
}
