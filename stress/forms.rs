//! The forms of inline slot, and the evidence that each has run and been rewritten.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

/// What a slot holds, or how it is placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotKind {
    CallOfOneCase,
    CallByProbe,
    BoundCall,
    CallForEveryReceiver,
    VtableCall,
    ItableCall,
    HashedCall,
    PropertyCase,
    PropertyProbe,
    TwoWordProbe,
    OwnRegisters,
    SharedRegister,
    Neighbour,
}

impl SlotKind {
    const ALL: [(SlotKind, &str); 13] = [
        (SlotKind::CallOfOneCase, "call of one case"),
        (SlotKind::CallByProbe, "call by a probe"),
        (SlotKind::BoundCall, "bound call"),
        (SlotKind::CallForEveryReceiver, "call for every receiver"),
        (SlotKind::VtableCall, "vtable call"),
        (SlotKind::ItableCall, "itable call"),
        (SlotKind::HashedCall, "hashed call"),
        (SlotKind::PropertyCase, "property, one case"),
        (SlotKind::PropertyProbe, "property, a probe"),
        (SlotKind::TwoWordProbe, "probe on two words"),
        (SlotKind::OwnRegisters, "own registers"),
        (SlotKind::SharedRegister, "one register for two"),
        (SlotKind::Neighbour, "shares a word"),
    ];

    /// Whether it counts as rewritten only if its callee was running meanwhile.
    fn calls(self) -> bool {
        self as usize <= SlotKind::HashedCall as usize
    }
}

#[derive(Default)]
struct Tally {
    served: AtomicU64,
    rewritten: AtomicU64,
}

/// What the slots of each kind have done.
#[derive(Default)]
pub struct Tallies {
    by_kind: [Tally; SlotKind::ALL.len()],
    /// The times that the world was stopped and keys moved while a slot's callee was running.
    relocated_under_callee: AtomicU64,
}

impl Tallies {
    pub fn note_served(&self, kind: SlotKind, calls: u64) {
        self.by_kind[kind as usize].served.fetch_add(calls, Ordering::Relaxed);
    }

    pub fn note_rewritten(&self, kind: SlotKind) {
        self.by_kind[kind as usize].rewritten.fetch_add(1, Ordering::Relaxed);
    }

    pub fn note_relocated_under_callee(&self) {
        self.relocated_under_callee.fetch_add(1, Ordering::Relaxed);
    }

    pub fn relocations_under_callee(&self) -> u64 {
        self.relocated_under_callee.load(Ordering::Relaxed)
    }

    fn served(&self, kind: SlotKind) -> u64 {
        self.by_kind[kind as usize].served.load(Ordering::Relaxed)
    }

    pub fn rewritten(&self, kind: SlotKind) -> u64 {
        self.by_kind[kind as usize].rewritten.load(Ordering::Relaxed)
    }

    pub fn print(&self) {
        println!("\n{:24}{:>14}{:>14}", "inline slots", "calls served", "rewritten");
        for (kind, name) in SlotKind::ALL {
            let when = if kind.calls() { " under a running callee" } else { "" };
            println!("{name:24}{:14}{:14}{when}", self.served(kind), self.rewritten(kind));
        }
        let relocations = self.relocations_under_callee();
        println!("callees that waited through a relocation {relocations}\n");
    }

    /// What never happened, though any run of a few seconds should have it.
    pub fn unexercised(&self) -> Vec<String> {
        let mut missing = Vec::new();
        for (kind, name) in SlotKind::ALL {
            if self.served(kind) == 0 || self.rewritten(kind) == 0 {
                missing.push(format!("running and rewriting a slot ({name})"));
            }
        }
        if self.relocations_under_callee() == 0 {
            missing.push("relocation with a thread in a slot's callee".into());
        }
        missing
    }
}

/// A hash of the body that a slot last served a call with, or zero.
#[derive(Default)]
pub struct LastBody(AtomicU64);

impl LastBody {
    /// Notes the body of a slot that has just served a call. Returns whether it had another before.
    pub fn is_replaced_by(&self, body: &[u8]) -> bool {
        let mut hasher = DefaultHasher::new();
        body.hash(&mut hasher);
        let last = self.0.swap(hasher.finish(), Ordering::Relaxed);
        last != 0 && last != hasher.finish()
    }
}
