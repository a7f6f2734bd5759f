//! What profiles, events and statistics must say.

use std::collections::BTreeSet;

use picache::{Action, Affected, Cause, Event, Profile, Reason, SiteId, SiteState};
use picache_testkit::world::STATES;

use crate::coverage::{self, Seen};
use crate::oracle::{CLASSES, Table};
use crate::recovery;
use crate::vm::{Binding, Handle, Record, Vm};

pub const CAUSES: [Cause; 9] = {
    use Cause::*;
    [All, Key, Selector, Pair, Target, Token, Site, Matching, Reference]
};

/// With a budget of 1 MiB or less, this much garbage is worth a reclaim.
const WORTHWHILE_GARBAGE: u64 = 4 << 10;

/// The actions of those `classes`, a bit for each, that may be cached.
pub fn cacheable(table: &Table, selector: usize, classes: u32) -> Vec<Action> {
    let classes = (0..CLASSES).filter(|class| classes >> class & 1 == 1);
    let methods = classes.map(|class| table.method(selector, class));
    methods.filter(|method| !method.once).map(|method| method.action).collect()
}

/// The actions that a site may have for a receiver of `class`.
pub fn cacheable_at(record: &Record, class: usize) -> Vec<Action> {
    let classes = match record.binding {
        Binding::None => 1 << class,
        // Which came first is the engine's to say, since resolvers nest and invalidation unbinds.
        Binding::FirstReceiver => record.met.get(),
        Binding::Class(class) => 1 << class,
    };
    cacheable(&record.table, record.selector, classes)
}

/// The site's profile, once it is known to agree with the table and with the events.
pub fn profile(vm: &Vm, handle: &Handle) -> Profile {
    let (record, profile) = (&handle.record, handle.site.profile());
    let (table, cases) = (&record.table, profile.cases.len());
    let is_bound = record.binding != Binding::None;
    let state_fits = match profile.state {
        SiteState::Unlinked => cases == 0,
        SiteState::Monomorphic => cases == 1 && !is_bound,
        SiteState::Polymorphic => cases > 1 && !is_bound,
        SiteState::Bound => cases > 0 && (is_bound || table.answer_binds(record.selector)),
        megamorphic => megamorphic == record.overflow.get(),
    };
    assert!(state_fits && cases <= record.limit, "limit {}: {profile:x?}", record.limit);
    if profile.state == SiteState::Bound && !is_bound {
        record.was_bound_by_answer.set(true);
    } else if profile.state == SiteState::Polymorphic {
        coverage::note_if(record.was_bound_by_answer.get(), Seen::CasesAfterEveryReceiver);
    }
    let reviews = recovery::reviews(vm, record);
    let is_megamorphic = profile.state.is_megamorphic();
    let was_megamorphic = record.megamorphic_at.replace(is_megamorphic.then_some(reviews));
    assert!(
        is_megamorphic || was_megamorphic != Some(reviews),
        "only a reset or a review brings back a megamorphic site: {profile:x?}"
    );
    if vm.plan.has_hook {
        assert_eq!(profile.state, record.announced.get(), "a change had no event");
    }

    let mut listed = 0_u32;
    for case in &profile.cases {
        let class = table.class_of(case);
        let is_known =
            record.met.get() >> class & 1 == 1 || record.binding == Binding::Class(class);
        assert!(is_known && listed >> class & 1 == 0, "a stray or repeated key: {profile:x?}");
        listed |= 1 << class;
        assert_eq!(case.selector, table.selector_word(record.selector));
        let allowed = cacheable_at(record, class);
        assert!(allowed.contains(&case.action), "{case:x?} should have one of {allowed:x?}");
    }
    record.past.shown.update(|shown| shown | listed);
    profile
}

/// The keys and actions of a profile's cases, in the order of their keys.
pub fn answers(profile: &Profile) -> Vec<((u64, u64), Action)> {
    let mut answers: Vec<_> =
        profile.cases.iter().map(|case| ((case.key, case.second_key), case.action)).collect();
    answers.sort_unstable_by_key(|&(key, _)| key);
    answers
}

pub fn calls_counted(profile: &Profile) -> u64 {
    profile.cases.iter().filter_map(|case| case.calls).chain(profile.other_calls).sum()
}

/// A report names live sites, each once.
pub fn reported_sites(vm: &Vm, sites: &[Affected]) -> BTreeSet<SiteId> {
    let mut reported = BTreeSet::new();
    for affected in sites {
        assert!(vm.record(affected.site, affected.user_word).is_alive(), "{affected:?} is no site");
        assert!(reported.insert(affected.site), "{affected:?} is reported twice");
    }
    reported
}

/// The event hook.
pub fn event(vm: &Vm, event: &Event) {
    let record = vm.record(event.site, event.user_word);
    let is_relearning = event.reason == Reason::Relearn;
    // A relocation tells of deaths by the old selector. An engine that then tidies has only the new.
    let selector = match &*record.table.next_vocabulary.borrow() {
        Some(next) if is_relearning => next.selectors.word(record.selector),
        _ => record.table.selector_word(record.selector),
    };
    assert_eq!(event.selector, selector);
    if is_relearning {
        let is_sample = record.is_counting.get() && event.from == event.to;
        let is_review = record.table.recovers && !record.is_counting.get();
        assert!(is_sample || (is_review && !event.to.is_megamorphic()), "{event:?}");
        record.past.relearn_events.update(|count| count + 1);
    }
    assert_eq!(record.announced.replace(event.to), event.from, "{event:?} skips a change");
    assert!(event.reason != Reason::Storm || event.to.is_megamorphic(), "{event:?}");
    // This would deadlock if the hook ran with a lock held.
    if let Some(handle) = record.handle.upgrade() {
        handle.site.profile();
    }
    vm.reasons.borrow_mut().push(event.reason);
    coverage::note(Seen::Event(event.reason));
}

/// Every event since the last check had one of these reasons, or came of tidying.
#[track_caller]
pub fn reasons(vm: &Vm, allowed: &[Reason]) {
    for reason in vm.reasons.take() {
        if vm.plan.tidies && reason == Reason::Relearn && !allowed.contains(&reason) {
            coverage::note(Seen::ForgotUnasked);
            continue;
        }
        assert!(allowed.contains(&reason), "an event for {reason:?}, not for one of {allowed:?}");
    }
}

pub fn stats(vm: &Vm) {
    let (stats, totals) = (vm.engine().stats(), vm.totals.borrow());
    let mut records = vm.records.all();
    records.retain(|record| record.is_alive());
    let sites = STATES.map(|state| stats.sites(state));
    assert_eq!(sites.iter().sum::<u64>(), records.len() as u64, "{stats:?}");
    if vm.plan.has_hook {
        let count = |state| records.iter().filter(|record| record.announced.get() == state).count();
        assert_eq!(sites, STATES.map(|state| count(state) as u64));
    }

    let has_entry =
        |record: &Record| record.handle.upgrade().and_then(|of| of.entry.get()).is_some();
    let links =
        records.iter().map(|record| record.attachments.get() + u64::from(has_entry(record)));
    assert_eq!(stats.links, links.sum::<u64>());
    assert!(stats.stubs <= stats.stub_users && stats.stub_users <= stats.links, "{stats:?}");

    assert!(
        stats.small_slots <= records.iter().map(|record| record.slots.get()).sum(),
        "{stats:?}"
    );

    assert_eq!((stats.misses, stats.retargets), (totals.misses, totals.retargets));
    for cause in CAUSES {
        let made = totals.invalidations.get(&cause).copied().unwrap_or(0);
        assert_eq!(stats.invalidations(cause), made, "{cause:?}");
    }

    let most_hashed = vm.plan.hashed_limit.map(|limit| (limit * totals.families) as u64);
    assert!(most_hashed.is_none_or(|most| stats.hashed_answers <= most), "{stats:?}");

    assert_eq!(stats.hashed_answers == 0, stats.hashed_bytes == 0, "{stats:?}");

    if vm.plan.budget().is_some() && stats.garbage_bytes >= WORTHWHILE_GARBAGE {
        assert!(vm.engine().wants_reclaim(), "{stats:?}");
        coverage::note(Seen::ReclaimWanted);
    }
    let budget = if vm.plan.lookup_only { Some(0) } else { vm.plan.budget() };
    assert!(budget.is_none_or(|budget| stats.committed_bytes <= budget as u64), "{stats:?}");
    assert!(stats.stub_bytes + stats.code_bytes <= stats.committed_bytes, "{stats:?}");
}
