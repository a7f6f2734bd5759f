//! Shows that the seeds reached what the test is for.

use std::cell::RefCell;
use std::collections::HashSet;

use picache::{ActionKind, Reason, SiteState};

use crate::call::Way;
use crate::checks::CAUSES;
use crate::memory;
use crate::operations::OPERATIONS;
use crate::support::world::STATES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Seen {
    /// It found something to do.
    Operation(&'static str),
    InResolver(&'static str),
    Call(Way, SiteState),
    Action {
        kind: &'static str,
        in_machine_code: bool,
        cached: bool,
    },
    Event(Reason),
    Panic(Way),
    OvertakenAnswer,
    OnceAnswer,
    MovedReceiver,
    CountedCall,
    SiteDroppedInItsResolver,
    AttachmentOutlivedItsSite,
    DetachedCall,
    SeveralAttachments,
    FamilyWithNoHandle,
    LateReclaim,
    FullBudget,
    LookupOnlyRefusal,
    StubMemoryReturned,
    AbruptEnding,
}

thread_local! {
    static SEEN: RefCell<HashSet<Seen>> = RefCell::default();
}

pub fn note(seen: Seen) {
    memory::uncounted(|| SEEN.with_borrow_mut(|all| _ = all.insert(seen)));
}

pub fn note_if(happened: bool, seen: Seen) {
    if happened {
        note(seen);
    }
}

const ACTION_KINDS: [&str; 5] = ["call", "call_with", "constant", "field64", "field32"];

pub fn name_of(kind: ActionKind) -> &'static str {
    match kind {
        ActionKind::Call(_) => "call",
        ActionKind::CallWith(..) => "call_with",
        ActionKind::Constant(_) => "constant",
        ActionKind::Field64(_) => "field64",
        ActionKind::Field32(_) => "field32",
        other => panic!("{other:?} is new"),
    }
}

fn required() -> Vec<Seen> {
    use Seen::*;
    let mut all = vec![
        OvertakenAnswer,
        OnceAnswer,
        MovedReceiver,
        CountedCall,
        SiteDroppedInItsResolver,
        AttachmentOutlivedItsSite,
        DetachedCall,
        SeveralAttachments,
        FamilyWithNoHandle,
        LateReclaim,
        FullBudget,
        LookupOnlyRefusal,
        StubMemoryReturned,
        AbruptEnding,
    ];
    for operation in OPERATIONS {
        all.push(Operation(operation.name));
        // The rarest may not happen to come up there.
        all.extend((operation.weight >= 10).then_some(InResolver(operation.name)));
    }
    for way in Way::INTO_A_SITE {
        all.extend(STATES.map(|state| Call(way, state)));
        all.extend(way.can_unwind().then_some(Panic(way)));
    }
    for (in_machine_code, cached) in [(false, false), (false, true), (true, false), (true, true)] {
        all.extend(ACTION_KINDS.map(|kind| Action { kind, in_machine_code, cached }));
    }
    all.extend(CAUSES.map(|cause| Event(Reason::Invalidated(cause))));
    all.extend([Reason::Miss, Reason::Storm, Reason::Retarget, Reason::Reset].map(Event));
    all.extend([Reason::Reorder, Reason::Counting].map(Event));
    all
}

pub fn assert_complete() {
    let mut missing = required();
    SEEN.with_borrow(|all| missing.retain(|seen| !all.contains(seen)));
    assert!(missing.is_empty(), "no seed exercised {missing:?}");
}
