//! Shows that the seeds reached what the test is for.

use std::cell::RefCell;
use std::collections::HashSet;

use picache::{ActionKind, Reason, SiteState, WordRole};
use picache_testkit::world::STATES;

use crate::assumptions::Means;
use crate::call::Way;
use crate::checks::CAUSES;
use crate::gated::{FormKind, Gate};
use crate::guard::Guard;
use crate::handlers::{Recipe, Work};
use crate::memory;
use crate::operations::{MEDDLING, Meddler, OPERATIONS};
use crate::served::Body;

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

    Handler(Way, SiteState),
    WorkByWay(Work, Way),
    WorkInState(Work, SiteState),
    SameHandlerAgain,
    /// By an operand whose role is code.
    HandlerInvalidated,
    HandlerRetargeted,

    GuardByWay(Guard, Way),
    GuardInState(Guard, SiteState),
    RemovedBySecondWord(Guard),

    HandlerInSlot {
        work: Work,
        is_foreign: bool,
    },
    BodyInMemory {
        body: Body,
        is_foreign: bool,
    },
    BodyInForm(Body, FormKind),
    FormInMemory {
        form: FormKind,
        is_foreign: bool,
    },
    /// A slot served a call with the receiver and the next argument in one register.
    SharedRegister {
        is_foreign: bool,
    },
    /// A call that a slot with a guard served.
    SlotGuard {
        guard: Guard,
        is_probe: bool,
    },
    /// A call that such a slot sent to its fallback.
    TurnedAway {
        guard: Guard,
        is_probe: bool,
    },
    /// A slot of the length that `Site::slot_len` gave.
    FittedSlot {
        is_foreign: bool,
    },
    /// A slot of the length that `Family::cold_slot_len` gave.
    ColdSlot {
        is_probe: bool,
    },
    SmallSlot {
        is_armed: bool,
    },
    /// A slot stayed open while its site gained a case.
    SlotOutgrown,
    GateRearmed {
        gate: Gate,
        is_foreign: bool,
    },
    RewrittenUnder {
        meddler: Meddler,
        is_foreign: bool,
    },
    RelocatedUnder(Meddler),
    /// A site that an answer had bound went on to be polymorphic.
    CasesAfterEveryReceiver,
    SlotClosed {
        is_foreign: bool,
    },
    /// With another body.
    SlotRearmed {
        is_foreign: bool,
    },
    /// With the same body, and no reclaim.
    SlotReopened,
    SlotAwaitedReclaim,
    SlotTooShort,
    ArmedSlotDropped {
        is_foreign: bool,
    },
    SlotDroppedWithItsCode,

    WatchedCase(Guard),
    RedefinedCaseRefused,
    RelinkedCaseRefused,
    CaseOutlastedASweep,
    Fired(Means),
    FiredByToken,
    FiredWithNoHandle,
    WatchSpared(Means),
    WatchMatchedAgain,
    Watchpoint {
        is_foreign: bool,
        has_fired: bool,
        is_attached: bool,
    },
    WatchpointOnAFiredWatch,

    Swapped(WordRole),
    TookADeadPlace(WordRole),
    /// To more than 32 bits, or back.
    Resized(WordRole, bool),
    Died(WordRole),
    Relocated(SiteState),
    RelocatedCounts,
    RelocatedSlot(SiteState),
    RelocatedUnderATightBudget,
    ResetByADeath,
    SurvivorCalled(Way),
    WatchedCaseMoved,
    MovedCaseRefused,
    AnswerWithOldWords,
    Refreshed {
        in_machine_code: bool,
    },

    RetiringRefused,
    /// Whether it was reclaimed before the next family was made.
    Retired {
        is_freed: bool,
    },
    FullHashedTables,

    /// A minor collection moved the word, or found it dead.
    YoungWord {
        role: WordRole,
        has_died: bool,
    },
    /// The family held an old word that a minor collection was not shown.
    OldWordHeld(WordRole),
    OldWordCachedAgain,
    OldWordPassedOver,

    SitesRefused,
    FamiliesAttachedTogether,
    SlotArmedInBulk,
    /// Peeks found none of the cases of a site that calls had made grow.
    CasesWithheld,
    BecameHot,
    /// With one thread, and no reclaim.
    SlotOfAHotSite,
    SlotRewrittenUnasked,
    /// Tidying brought a site to its verdict.
    ForgotUnasked,
    ReclaimWanted,

    /// The operation ran on a site that was on trial.
    DuringTrial(&'static str),
    /// An armed slot served a call at a site that was on trial.
    SlotOnTrial,
    /// A site in that state forgot receivers.
    Verdict(SiteState),
    /// A site that had been bound until a storm started again.
    StormForgotten,
    /// A site reached its relink limit, but its cases had each outlived a reclaim.
    StormAverted,
    TwinsForgot,
    SiteWithoutRecovery,
    ForgottenCaseReported,
    ForgottenCaseWatched,
    /// A sample gave a receiver the place of another.
    Sampled {
        is_bound: bool,
    },
    /// The operation ran on a site whose table had just hidden its answers.
    WhileHidden(&'static str),
    HiddenAnswerShown {
        in_machine_code: bool,
    },
    AgedAnswer {
        recovers: bool,
        is_evicted: bool,
    },
    EvictedAnswerWatched,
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

/// A call at a site in `state`, which ran a handler if there is a recipe.
pub fn note_call(way: Way, state: SiteState, guard: Guard, recipe: Option<Recipe>) {
    note(Seen::GuardByWay(guard, way));
    note(Seen::GuardInState(guard, state));
    note_if(recipe.is_some(), Seen::Handler(way, state));
    for &work in recipe.iter().flat_map(|recipe| recipe.work()) {
        note(Seen::WorkByWay(work, way));
        note(Seen::WorkInState(work, state));
    }
}

const ACTION_KINDS: [&str; 6] = ["call", "call_with", "constant", "field64", "field32", "handler"];

pub fn name_of(kind: ActionKind) -> &'static str {
    match kind {
        ActionKind::Call(_) => "call",
        ActionKind::CallWith(..) => "call_with",
        ActionKind::Constant(_) => "constant",
        ActionKind::Field64(_) => "field64",
        ActionKind::Field32(_) => "field32",
        ActionKind::Handler(..) => "handler",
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
    all.extend([Reason::Reorder, Reason::Counting, Reason::Relearn].map(Event));
    all
}

fn required_of_handlers_and_guards() -> Vec<Seen> {
    use Seen::*;
    let works = [Work::Loads, Work::Stores, Work::Jumps];
    let mut all = vec![SameHandlerAgain, HandlerInvalidated, HandlerRetargeted];
    all.extend([Guard::SecondKey, Guard::SecondSelector].map(RemovedBySecondWord));
    for way in Way::INTO_A_SITE {
        all.extend(STATES.map(|state| Handler(way, state)));
        all.extend(works.map(|work| WorkByWay(work, way)));
        all.extend(Guard::ALL.map(|guard| GuardByWay(guard, way)));
    }
    for state in STATES {
        all.extend(works.map(|work| WorkInState(work, state)));
        all.extend(Guard::ALL.map(|guard| GuardInState(guard, state)));
    }
    all
}

fn required_of_slots() -> Vec<Seen> {
    use Seen::*;
    let meddlers = [Meddler::Callee, Meddler::Resolver];
    let works = [Work::Loads, Work::Stores, Work::Jumps];
    let mut all = vec![SlotReopened, SlotAwaitedReclaim, SlotTooShort, SlotDroppedWithItsCode];
    all.extend([SlotOutgrown, CasesAfterEveryReceiver]);
    all.extend(meddlers.map(RelocatedUnder));
    all.extend([false, true].map(|is_armed| SmallSlot { is_armed }));
    for is_foreign in [false, true] {
        all.extend(works.map(|work| HandlerInSlot { work, is_foreign }));
        all.extend([SlotClosed { is_foreign }, SlotRearmed { is_foreign }]);
        all.extend([ArmedSlotDropped { is_foreign }, FittedSlot { is_foreign }]);
        all.push(SharedRegister { is_foreign });
        all.extend(Body::WITH_NO_CALL.map(|body| BodyInMemory { body, is_foreign }));
        all.extend(Body::ONLY_WITH_A_CALL.map(|body| BodyInMemory { body, is_foreign }));
        all.extend(FormKind::ALL.map(|form| FormInMemory { form, is_foreign }));
        all.extend(Gate::ALL.iter().map(|&gate| GateRearmed { gate, is_foreign }));
        all.extend(meddlers.map(|meddler| RewrittenUnder { meddler, is_foreign }));
    }
    for form in FormKind::ALL {
        all.extend(Body::WITH_NO_CALL.map(|body| BodyInForm(body, form)));
    }
    for is_probe in [false, true] {
        all.push(ColdSlot { is_probe });
        all.extend(Guard::ALL.map(|guard| SlotGuard { guard, is_probe }));
        all.extend(Guard::ALL.map(|guard| TurnedAway { guard, is_probe }));
    }
    all
}

fn required_of_watches() -> Vec<Seen> {
    use Seen::*;
    let mut all = vec![RedefinedCaseRefused, RelinkedCaseRefused, CaseOutlastedASweep];
    all.extend([FiredByToken, FiredWithNoHandle, WatchMatchedAgain, WatchpointOnAFiredWatch]);
    all.extend(Guard::ALL.map(WatchedCase));
    let others = [Means::Retarget, Means::Replace, Means::Relocate];
    // A reference dies only in a relocation, which is among the others.
    let scopes = CAUSES.into_iter().filter(|&cause| cause != picache::Cause::Reference);
    for means in scopes.map(Means::Invalidate).chain(others) {
        all.extend([Fired(means), WatchSpared(means)]);
    }
    for (has_fired, is_attached) in [(false, true), (true, true), (false, false)] {
        all.extend([false, true].map(|is_foreign| Watchpoint {
            is_foreign,
            has_fired,
            is_attached,
        }));
    }
    all
}

fn required_of_collections() -> Vec<Seen> {
    use Seen::*;
    use WordRole::{Interface, Key, Reference, Selector, Token, UserWord};
    let mut all = vec![RelocatedCounts, RelocatedUnderATightBudget, ResetByADeath];
    all.extend([WatchedCaseMoved, MovedCaseRefused, AnswerWithOldWords]);
    all.extend([RetiringRefused, FullHashedTables, OldWordCachedAgain, OldWordPassedOver]);
    for flag in [false, true] {
        all.extend([Refreshed { in_machine_code: flag }, Retired { is_freed: flag }]);
    }
    for role in [Key, Selector, Token, Interface, Reference, UserWord] {
        all.extend([false, true].map(|has_died| YoungWord { role, has_died }));
        all.extend([OldWordHeld(role), Died(role), Resized(role, false), Resized(role, true)]);
        all.extend([Swapped(role), TookADeadPlace(role)].into_iter().filter(|_| role != UserWord));
    }
    all.extend(STATES.map(Relocated));
    all.extend(STATES.into_iter().filter(|&it| it != SiteState::Unlinked).map(RelocatedSlot));
    all.extend([Way::Lookup, Way::Entry].into_iter().chain(Way::ATTACHED).map(SurvivorCalled));
    all
}

fn required_of_cold_sites() -> Vec<Seen> {
    use Seen::*;
    let mut all = vec![SitesRefused, FamiliesAttachedTogether, SlotArmedInBulk];
    all.extend([CasesWithheld, BecameHot, SlotOfAHotSite, SlotRewrittenUnasked, ReclaimWanted]);
    all
}

fn required_of_recovery() -> Vec<Seen> {
    use Seen::*;
    let mut all =
        vec![SlotOnTrial, StormForgotten, TwinsForgot, SiteWithoutRecovery, ForgotUnasked];
    all.extend([StormAverted, ForgottenCaseReported, ForgottenCaseWatched, EvictedAnswerWatched]);
    for operation in MEDDLING {
        all.extend([DuringTrial(operation.name), WhileHidden(operation.name)]);
    }
    let megamorphic = STATES.into_iter().filter(|state| state.is_megamorphic());
    all.extend(megamorphic.chain([SiteState::Polymorphic]).map(Verdict));
    for flag in [false, true] {
        all.extend([Sampled { is_bound: flag }, HiddenAnswerShown { in_machine_code: flag }]);
        all.push(AgedAnswer { recovers: true, is_evicted: flag });
    }
    all.push(AgedAnswer { recovers: false, is_evicted: false });
    all
}

/// The situations that the test is for, and that no seed has reached yet.
pub fn missing() -> Vec<Seen> {
    let mut missing = [
        required(),
        required_of_handlers_and_guards(),
        required_of_slots(),
        required_of_watches(),
        required_of_collections(),
        required_of_cold_sites(),
        required_of_recovery(),
    ]
    .concat();
    SEEN.with_borrow(|all| missing.retain(|seen| !all.contains(seen)));
    missing
}
