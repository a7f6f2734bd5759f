//! Runs of reclaims that are long enough for sites to have trials, and for tables to hide and evict.

use std::rc::Rc;

use picache::SiteState;

use super::sites::{self, Blueprint};
use super::{
    MEDDLING, calls, changes, heating, links, observing, reclaiming, slots, warming, watches,
};
use crate::call::{self, Mischief, Target, Way};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::CLASSES;
use crate::recovery;
use crate::scopes::Answers;
use crate::vm::{Binding, Handle, Vm};

/// A site's first trial begins in the epoch after this many reclaims. Its verdict comes as long
/// after its latest new receiver.
const SITE_REST: usize = 4;
/// An answer is hidden in the epoch after this many reclaims, and evicted after as many more.
const ANSWER_REST: usize = 32;

/// Whether rounds end only when the test reclaims, and no review is put off for want of room.
fn has_exact_rounds(vm: &Vm) -> bool {
    vm.plan.is_roomy() && !vm.plan.tidies
}

/// Resets the site, and makes it polymorphic or megamorphic. Returns the classes that it has met.
fn diversify(vm: &Vm, handle: &Rc<Handle>) -> Option<Vec<usize>> {
    let record = &handle.record;
    if record.binding != Binding::None || record.table.answer_binds(record.selector) {
        return None;
    }
    warming::restart(vm, handle);
    let mut classes = heating::cacheable_classes(vm, handle);
    classes.truncate(vm.dice.pick(&[record.limit.clamp(2, 4), record.limit + 1]));
    warming::look_up(vm, handle, classes.iter().copied());
    (classes.len() > 1).then_some(classes)
}

/// Puts a site on trial, and runs other operations on it until about the time of its verdict.
pub fn meddle_with_trial(vm: &Vm) -> Option<()> {
    if vm.focus.borrow().is_some() || vm.plan.hoards {
        return None;
    }
    let with_slot = slots::any_with_slot(vm).and_then(|it| it.record.handle.upgrade());
    let handle = with_slot.filter(|_| vm.dice.one_in(2)).or_else(|| warming::any_site(vm))?;
    let classes = diversify(vm, &handle)?;
    let record = Rc::clone(&handle.record);
    // An operation may discard the site, so this holds no handle meanwhile.
    drop(handle);
    let _focus = vm.focus_on(&record);
    reclaiming::reclaim_often(vm, SITE_REST + 1);
    for round in 0..SITE_REST + 2 {
        if round < 2 {
            let (target, way) = calls::any_way_into(vm, &record.handle.upgrade()?);
            let class = vm.dice.pick(&[classes[0], classes[0], record.any_class(&vm.dice)]);
            calls::send_calmly(vm, &record, &target, way, class);
        }
        let was_on_trial = recovery::is_on_trial(&*record.handle.upgrade()?);
        if let Some(name) = super::any_of(vm, MEDDLING) {
            coverage::note_if(was_on_trial, Seen::DuringTrial(name));
        }
        reclaiming::reclaim_often(vm, 1);
    }
    Some(())
}

/// A site that now meets just one of its receivers forgets the others, on time. A watch and a report
/// still tell of their redefinition.
pub fn change_phase(vm: &Vm) -> Option<()> {
    let handle = warming::any_site(vm).filter(|_| has_exact_rounds(vm))?;
    let (record, table) = (&handle.record, &handle.record.table);
    let classes = diversify(vm, &handle)?;
    let before = checks::profile(vm, &handle);
    let (kept, lost) = (classes[0], classes[1]);
    let is_watched = watches::add_class(vm, &handle, lost).is_some();

    // An epoch reviews only so many sites, so in a crowded program this one may have to wait.
    let is_crowded = vm.records.len() > reclaiming::REVIEWS_PER_EPOCH;
    reclaiming::reclaim_often(vm, SITE_REST);
    assert!(!recovery::is_on_trial(&handle), "{before:x?} had no rest");
    reclaiming::reclaim_often(vm, 1);
    let seen = recovery::trial_of(&handle, &before).map(|trial| trial.count);
    if seen.is_none() && is_crowded {
        return None;
    }
    assert_eq!(seen, table.recovers.then_some(0), "the trial of {before:x?}");

    let (target, way) = calls::any_way_into(vm, &handle);
    calls::send_calmly(vm, record, &target, way, kept);
    reclaiming::reclaim_often(vm, SITE_REST);
    let waiting = checks::profile(vm, &handle);
    assert_eq!(
        (waiting.state, checks::answers(&waiting)),
        (before.state, checks::answers(&before))
    );
    reclaiming::reclaim_often(vm, 1);
    let after = checks::profile(vm, &handle);
    if after == waiting && (is_crowded || !table.recovers) {
        coverage::note_if(!table.recovers, Seen::SiteWithoutRecovery);
        return Some(());
    }
    assert!(table.recovers, "{before:x?} became {after:x?}");
    assert_eq!(
        (after.state, recovery::classes_of(table, &after)),
        (SiteState::Monomorphic, vec![kept])
    );

    // With two words, a pair could name both receivers.
    let key = table.guard.first(lost);
    let answers = Answers::Pair(record.selector, key);
    let is_spared =
        !answers.cover(table, record.selector, kept, table.method(record.selector, kept));
    if is_spared && recovery::classes_of(table, &before).contains(&lost) && vm.dice.one_in(2) {
        let is_reported =
            || Some(changes::redefine_some(vm, table, &answers)?.contains(&record.id));
        assert!(is_reported()?, "a forgotten case of {before:x?} got no report");
        assert!(!is_reported()?, "a forgotten case of {before:x?} got two reports");
        coverage::note(Seen::ForgottenCaseReported);
        coverage::note_if(is_watched, Seen::ForgottenCaseWatched);
    }
    Some(())
}

/// Invalidations are a storm only if no reclaim comes between them and the cases that they remove. A
/// site that was bound until then starts again at its first review.
pub fn storm(vm: &Vm) -> Option<()> {
    let is_bound = |handle: &Handle| handle.record.binding != Binding::None;
    let suits = |handle: &Handle| (1..=3).contains(&handle.record.table.relink_limit);
    let bound = vm.sites.find(|handle| suits(handle) && is_bound(handle));
    let handle = bound.or_else(|| vm.any_site()).filter(|it| suits(it) && has_exact_rounds(vm))?;
    let (record, table) = (&handle.record, &handle.record.table);
    warming::restart(vm, &handle);
    for is_rare in [true, false] {
        for _ in 0..table.relink_limit {
            assert_eq!(checks::profile(vm, &handle).state, SiteState::Unlinked, "too soon a storm");
            warming::look_up(vm, &handle, [record.any_class(&vm.dice)].into_iter());
            // Its answer may have been for one call only.
            checks::profile(vm, &handle).cases.first()?;
            reclaiming::reclaim_often(vm, is_rare.into());
            changes::redefine_some(vm, table, &Answers::Site(Rc::clone(&handle)))?;
        }
        assert_eq!(checks::profile(vm, &handle).state.is_megamorphic(), !is_rare);
    }
    coverage::note(Seen::StormAverted);
    if is_bound(&handle) && vm.records.len() <= reclaiming::REVIEWS_PER_EPOCH {
        reclaiming::reclaim_often(vm, SITE_REST + 1);
        assert_eq!(checks::profile(vm, &handle).state.is_megamorphic(), !table.recovers);
        coverage::note_if(table.recovers, Seen::StormForgotten);
    }
    Some(())
}

/// An answer that no call needs is hidden and then evicted, on time. A watch on it loses nothing.
pub fn age_answer(vm: &Vm) -> Option<()> {
    let table = vm.tables.any(&vm.dice).filter(|_| has_exact_rounds(vm))?;
    // A crowded program has more answers than an epoch reviews, and is slow to reclaim.
    let family = table.family().filter(|_| vm.records.len() <= reclaiming::REVIEWS_PER_EPOCH)?;
    let (selector, class) = (vm.dice.below(table.selectors()), vm.dice.below(CLASSES));
    let answers = Answers::Pair(selector, table.guard.first(class));
    changes::redefine_some(vm, &table, &answers)?;
    if table.method(selector, class).once {
        return None;
    }
    let handle = sites::make(vm, &table, &Blueprint::plain(selector))?;
    warming::look_up(vm, &handle, [class].into_iter());
    let is_watched = watches::add_class(vm, &handle, class).is_some();
    sites::discard(vm, &table, |record| record.id == handle.record.id);
    drop(handle);

    let target = Target::Family(family, Rc::clone(&table), selector);
    let asks = || call::perform(vm, &target, Way::Lookup, class, Mischief::none()).is_some();
    // A full table takes an answer when it is asked for the second time.
    assert!(asks() && !(asks() && asks()), "a new answer was not cached");
    let rounds = vm.dice.pick(&[2 * ANSWER_REST, 2 * ANSWER_REST + 1]);
    reclaiming::reclaim_often(vm, rounds);
    let is_evicted = table.recovers && rounds > 2 * ANSWER_REST;
    if is_evicted && is_watched && vm.dice.one_in(2) {
        changes::redefine_some(vm, &table, &answers)?;
        coverage::note(Seen::EvictedAnswerWatched);
    }
    assert_eq!(asks(), is_evicted, "after {rounds} reclaims");
    coverage::note(Seen::AgedAnswer { recovers: table.recovers, is_evicted });
    Some(())
}

/// Leaves a megamorphic site's answers hidden, and runs other operations on that site.
pub fn meddle_with_hidden_answers(vm: &Vm) -> Option<()> {
    if vm.focus.borrow().is_some() || vm.plan.hoards || vm.depth() > 0 {
        return None;
    }
    let table = vm.tables.any(&vm.dice)?;
    let selector = vm.dice.below(table.selectors());
    changes::redefine_some(vm, &table, &Answers::Selector(selector))?;
    let handle = sites::make(vm, &table, &Blueprint::plain(selector))?;
    links::add(vm, &handle, links::any_way(vm));
    warming::look_up(vm, &handle, (0..CLASSES).rev());
    let record = Rc::clone(&handle.record);
    let class = (0..CLASSES).find(|&class| recovery::peek(&handle, class).is_some())?;

    // A site that counts has no trials, which would keep its calls from the table.
    observing::set_counting_at(vm, &handle, true);
    reclaiming::reclaim_often(vm, ANSWER_REST + 1);
    observing::set_counting_at(vm, &handle, false);
    let is_megamorphic = checks::profile(vm, &handle).state.is_megamorphic();
    let is_hidden = is_megamorphic && recovery::peek(&handle, class).is_none();
    assert!(table.recovers || !is_hidden, "an answer was hidden with recovery off");
    if is_hidden && has_exact_rounds(vm) && !vm.may_skip_tables() {
        let (target, way) = calls::any_way_into(vm, &handle);
        let answer = call::perform(vm, &target, way, class, Mischief::none());
        assert!(answer.is_none(), "{way:?} asked for a hidden answer");
        assert!(recovery::peek(&handle, class).is_some(), "{way:?} left its answer hidden");
        coverage::note(Seen::HiddenAnswerShown { in_machine_code: way.runs_machine_code() });
    }
    drop(handle);

    let _focus = vm.focus_on(&record);
    let mut operations = Vec::from_iter(MEDDLING);
    while !operations.is_empty() {
        let operation = operations.swap_remove(vm.dice.below(operations.len()));
        if let Some(name) = super::any_of(vm, std::slice::from_ref(operation)) {
            coverage::note_if(is_hidden, Seen::WhileHidden(name));
        }
    }
    Some(())
}
