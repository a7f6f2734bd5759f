//! Moving a family's words, and checking that all survives but what held a dead one.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

use picache::{
    Action, Case, Cause, Error, Family, Fate, Profile, Reason, Report, SiteState, WordRole,
};

use super::{calls, sites, slots, watchpoints};
use crate::assumptions::{self, Means};
use crate::call::{self, Mischief, Target, Way};
use crate::checks;
use crate::collection::{self, Collection, Deaths, Extent, Shown, Words};
use crate::coverage::{self, Seen};
use crate::oracle::{CLASSES, Table};
use crate::recovery::{self, peek};
use crate::reports::Expected;
use crate::scopes::Answers;
use crate::vm::{Binding, Handle, Vm};

/// In a crowded program, a relocation is checked at about this many sites.
const WATCHED: usize = 16;

pub fn relocate(vm: &Vm) -> Option<()> {
    let (table, selector, class) = vm.any_send();
    let may_kill = vm.dice.one_in(2);
    collect_with(vm, &table, Collection::any(vm, &table, selector, class, Extent::Full, may_kill))
}

pub fn relocate_young(vm: &Vm) -> Option<()> {
    let (table, selector, class) = vm.any_send();
    collect_young(vm, &table, selector, class)
}

pub fn collect_young(vm: &Vm, table: &Rc<Table>, selector: usize, class: usize) -> Option<()> {
    let may_kill = vm.dice.one_in(2);
    collect_with(vm, table, Collection::any(vm, table, selector, class, Extent::Minor, may_kill))
}

fn any_extent(vm: &Vm) -> Extent {
    vm.dice.pick(&[Extent::Full, Extent::Full, Extent::Minor])
}

/// A collection of either extent. The words of the send given are the likeliest to die or swap.
pub fn collect(vm: &Vm, table: &Rc<Table>, selector: usize, class: usize) -> Option<()> {
    let may_kill = vm.dice.one_in(2);
    collect_with(vm, table, Collection::any(vm, table, selector, class, any_extent(vm), may_kill))
}

/// As [`collect`], but nothing dies.
pub fn relocate_peacefully(
    vm: &Vm,
    table: &Rc<Table>,
    selector: usize,
    class: usize,
) -> Option<()> {
    collect_with(vm, table, Collection::any(vm, table, selector, class, any_extent(vm), false))
}

fn collect_with(vm: &Vm, table: &Rc<Table>, collection: Collection) -> Option<()> {
    let family = table.family()?;
    let is_peaceful = collection.deaths == Deaths::default();
    let watched = watch_sites(vm, table, &collection.deaths);
    // A visit overtakes resolvers too, and would hide a relocation that did not.
    // Tidying may evict answers or end a trial.
    let is_compared = is_peaceful && vm.depth() == 0 && !vm.plan.tidies && vm.dice.one_in(2);
    let answers = is_compared.then(|| visit(&family));
    let mut expected = Expected::default();
    expected.add(vm, table, &collection.deaths.answers(), watched.iter().map(|it| &it.handle));
    let mut records = vm.records.all();
    records.retain(|record| Rc::ptr_eq(&record.table, table));
    // The event hook sees new user words, and old selectors.
    records.iter().for_each(|record| record.user_word.update(|word| collection.user_word(word)));

    table.next_vocabulary.replace(Some(collection.new.clone()));
    let report = run(vm, table, &family, &collection);
    table.next_vocabulary.take();
    let reported = checks::reported_sites(vm, &report.sites);
    expected.check(vm, &reported);
    assert!(!is_peaceful || report.sites.is_empty(), "nothing died, but {report:?}");
    follow_watches(vm, table, &collection, &report);
    refuse_old_readings(vm, table, &collection);
    follow_methods(vm, table, &collection);
    for record in records.iter().filter(|record| collection.deaths.take_interface_of(record)) {
        record.overflow.set(SiteState::Hashed);
        record.megamorphic_at.set(None);
    }

    assumptions::check_nothing_is_lost(vm);
    watchpoints::check_all(vm);
    if let Some(before) = answers {
        let moved = before.into_iter().map(|case| collection.case(table, case).unwrap());
        assert_eq!(names(visit(&family)), names(moved), "the cached answers are not the same");
    }
    for site in &watched {
        let record = &site.handle.record;
        site.check(vm, &collection, reported.contains(&record.id), expected.excuses(record));
    }
    let discarded = sites::discard(vm, table, |record| collection.deaths.orphan(record));
    slots::check_after_relocation(vm, table, &collection);
    watched.iter().for_each(|site| site.call_survivors(vm));
    sites::replenish(vm, table, discarded);
    coverage::note_if(!vm.plan.is_roomy(), Seen::RelocatedUnderATightBudget);
    Some(())
}

fn run(vm: &Vm, table: &Table, family: &Family, collection: &Collection) -> Report {
    let (engine, mut shown) = (vm.engine(), Shown::new());
    let mut fate = |role, word| {
        // This would deadlock if the collector were asked with a lock held.
        if shown.is_empty() {
            engine.stats();
        }
        let fate = collection.fate(role, word);
        assert!(shown.insert((role, word), fate).is_none(), "{role:?} {word:#x} is shown twice");
        fate
    };
    let report = match collection.extent {
        // SAFETY: the only thread is here, and any call under way is in its resolver or its callee.
        Extent::Full => unsafe { family.relocate(fate) }.unwrap(),
        Extent::Minor => {
            let odds = vm.dice.pick(&[1, 3, 16]);
            let aged_fate = |role, word| match fate(role, word) {
                None => Fate::Dead,
                Some(new) if collection.is_pinned(role, word) || vm.dice.one_in(odds) => {
                    table.old_words.borrow_mut().insert((role, new));
                    Fate::Old(new)
                }
                Some(new) => Fate::Young(new),
            };
            // SAFETY: likewise, and the collection leaves alone each word that has been called old.
            unsafe { family.relocate_young(aged_fate) }.unwrap()
        }
    };
    collection::note_coverage(&shown, collection.extent);
    match collection.extent {
        // An old word that the family no longer holds may be young again.
        Extent::Full => {
            let old = table.old_words.take().into_iter();
            let survivors =
                old.filter_map(|(role, word)| Some((role, (*shown.get(&(role, word))?)?)));
            table.old_words.replace(survivors.collect());
        }
        // This takes a full relocation, which would hide what the minor one had left undone.
        Extent::Minor if vm.depth() == 0 && vm.dice.one_in(2) => {
            check_all_were_shown(table, family, &shown)
        }
        Extent::Minor => {}
    }

    let (mut totals, mut reasons) = (vm.totals.borrow_mut(), Vec::new());
    for (&(role, _), _) in shown.iter().filter(|(_, fate)| fate.is_none()) {
        let cause = match role {
            WordRole::Key => Cause::Key,
            WordRole::Selector => Cause::Selector,
            WordRole::Token => Cause::Token,
            WordRole::Reference => Cause::Reference,
            WordRole::Interface => {
                reasons.push(Reason::Reset);
                continue;
            }
            _ => continue,
        };
        reasons.extend([Reason::Invalidated(cause), Reason::Storm, Reason::Reset]);
        let total = totals.invalidations.entry(cause).or_default();
        // How many sweeps a dead reference takes is the engine's to say.
        let is_one_sweep = role != WordRole::Reference;
        *total = if is_one_sweep { *total + 1 } else { engine.stats().invalidations(cause) };
    }
    checks::reasons(vm, &reasons);
    report
}

/// Each word that the family holds is old, or is the new value of one that has just been `shown`.
fn check_all_were_shown(table: &Table, family: &Family, shown: &Shown) {
    let moved = Words::from_iter(shown.iter().filter_map(|(&(role, _), &new)| Some((role, new?))));
    let check = |role, word| {
        // A detached call keeps zero for a word that has died.
        let is_known = word == 0 || moved.contains(&(role, word));
        let is_old = table.old_words.borrow().contains(&(role, word));
        assert!(is_known || is_old, "a minor collection was not shown {role:?} {word:#x}");
        coverage::note_if(!is_known, Seen::OldWordHeld(role));
        Some(word)
    };
    // SAFETY: the only thread is here, and no call is under way.
    unsafe { family.relocate(check) }.unwrap();
}

fn visit(family: &Family) -> Vec<Case> {
    let mut cases = Vec::new();
    family.visit(|case| cases.push(*case));
    cases
}

fn names(cases: impl IntoIterator<Item = Case>) -> HashSet<(u64, u64, u64, Action)> {
    cases.into_iter().map(|it| (it.selector, it.key, it.second_key, it.action)).collect()
}

fn follow_watches(vm: &Vm, table: &Rc<Table>, collection: &Collection, report: &Report) {
    let mut fired = assumptions::swept(vm, table, &collection.deaths.answers(), Means::Relocate);
    let mut named = report.watches.clone();
    fired.sort_unstable();
    named.sort_unstable();
    assert_eq!(named, fired, "a report names just the watches that it fired");
    assumptions::disturb(vm, table, Answers::All);
    vm.watchers.all().iter().for_each(|watcher| watcher.follow(table, collection));
}

/// A case that was read before has old words, which may now be another answer's.
fn refuse_old_readings(vm: &Vm, table: &Rc<Table>, collection: &Collection) {
    for reading in vm.readings.all().iter().filter(|it| Rc::ptr_eq(&it.record.table, table)) {
        vm.readings.remove(reading);
        let has_moved = collection.case(table, reading.case) != Some(reading.case);
        if let Some(handle) = reading.record.handle.upgrade().filter(|_| has_moved) {
            let outcome = vm.engine().watch(0).add_case(&handle.site, &reading.case);
            assert_eq!(outcome, Err(Error::StaleCase), "{:x?} has moved", reading.case);
            coverage::note(Seen::MovedCaseRefused);
        }
    }
}

/// Whatever takes a dead thing's index has other methods, but for those that it must inherit.
fn follow_methods(vm: &Vm, table: &Table, collection: &Collection) {
    let dead = collection.deaths.answers();
    let sealed = dead.sealed_after(table);
    table.rename(collection.new.clone());
    table.update(|selector, class, mut method| {
        if dead.cover(table, selector, class, method) && !sealed.contains(&selector) {
            return Some(table.new_method(&vm.dice));
        }
        method.action =
            collection.action(table, method.action).filter(|&it| it != method.action)?;
        Some(method)
    });
}

/// A site as it was before.
struct Watched {
    handle: Rc<Handle>,
    before: Profile,
    /// Its cases that depend on nothing that dies, each with its class.
    spared: Vec<(usize, Case)>,
    /// The classes for which a peek finds such an answer, there or in the hashed table.
    peeked: Vec<(usize, Action)>,
    is_reset: bool,
    /// A bound site's answer need not be that of the class that it is listed under.
    is_predictable: bool,
    was_on_trial: bool,
    reviews: u64,
}

fn watch_sites(vm: &Vm, table: &Rc<Table>, deaths: &Deaths) -> Vec<Watched> {
    let mut handles = vm.sites.all();
    handles.retain(|handle| Rc::ptr_eq(&handle.record.table, table));
    let (stride, dead) = (handles.len() / WATCHED + 1, deaths.answers());
    let watch = |handle: Rc<Handle>| {
        let (record, before) = (&handle.record, checks::profile(vm, &handle));
        let survives = |class| {
            !dead.cover(table, record.selector, class, table.method(record.selector, class))
        };
        let cases = before.cases.iter().map(|case| (table.class_of(case), *case));
        let spared = Vec::from_iter(cases.filter(|&(class, _)| survives(class)));
        let peeked =
            (0..CLASSES).filter(|&it| survives(it)).filter_map(|it| Some((it, peek(&handle, it)?)));
        Watched {
            spared,
            was_on_trial: recovery::is_on_trial(&handle),
            reviews: recovery::reviews(vm, record),
            peeked: peeked.collect(),
            is_reset: deaths.orphan(record) || deaths.take_interface_of(record),
            is_predictable: (record.binding == Binding::None && before.state != SiteState::Bound)
                || *deaths == Deaths::default(),
            before,
            handle,
        }
    };
    handles.into_iter().skip(vm.dice.below(stride)).step_by(stride).map(watch).collect()
}

impl Watched {
    /// Whether tidying has made the site forget cases since.
    fn is_reviewed(&self, vm: &Vm) -> bool {
        recovery::reviews(vm, &self.handle.record) != self.reviews
    }

    /// The site `is_excused` if it may be reported for a case that it had forgotten.
    fn check(&self, vm: &Vm, collection: &Collection, is_reported: bool, is_excused: bool) {
        let (before, table) = (&self.before, &self.handle.record.table);
        if self.is_reset {
            let after = self.handle.site.profile();
            assert_eq!(after.state, SiteState::Unlinked, "{before:x?} was not reset");
            assert!(is_reported || before.state == SiteState::Unlinked, "a reset is not reported");
            return coverage::note(Seen::ResetByADeath);
        }
        let after = checks::profile(vm, &self.handle);
        if !self.is_predictable || self.is_reviewed(vm) {
            return;
        }
        let is_whole = self.spared.len() == before.cases.len();
        assert!(
            is_reported != is_whole || (is_reported && is_excused),
            "{before:x?} became {after:x?}"
        );
        if is_whole {
            let summary = |it: &Profile| (it.state, it.misses, it.other_calls);
            assert_eq!(summary(&after), summary(before));
            coverage::note(Seen::Relocated(after.state));
        } else if after.state.is_megamorphic() {
            return;
        }
        // A death can start a storm, which ends a trial. The table may lack what the site had seen.
        let has_left_trial = self.was_on_trial && !recovery::is_on_trial(&self.handle);
        let has_stormed = has_left_trial && collection.deaths != Deaths::default();
        for &(class, action) in &self.peeked {
            let found = peek(&self.handle, class);
            // Tidying may begin a trial, or hide an answer.
            if found.is_some() || !(vm.plan.tidies || (has_stormed && after.state.is_megamorphic()))
            {
                assert_eq!(found, collection.action(table, action), "{after:x?}");
            }
        }
        let with_count = |case: Case| (case.key, case.second_key, case.calls);
        let moved = self.spared.iter().map(|&(_, case)| collection.case(table, case).unwrap());
        let moved = BTreeSet::from_iter(moved.map(with_count));
        let kept = BTreeSet::from_iter(after.cases.iter().copied().map(with_count));
        assert_eq!(kept, moved, "{before:x?} became {after:x?}");
        coverage::note_if(kept.iter().any(|it| it.2 > Some(0)), Seen::RelocatedCounts);
    }

    /// However full the budget is, what was cached needs no resolver by any way in.
    fn call_survivors(&self, vm: &Vm) {
        let Watched { handle, before, spared, peeked, .. } = self;
        let is_storm =
            handle.site.profile().state.is_megamorphic() && !before.state.is_megamorphic();
        if self.is_reset || !self.is_predictable || is_storm || self.is_reviewed(vm) {
            return;
        }
        let record = &handle.record;
        // A peek finds nothing at a site that counts.
        let listed = spared.iter().filter(|_| !before.state.is_megamorphic()).map(|it| it.0);
        let mut cached = Vec::from_iter(listed.chain(peeked.iter().map(|it| it.0)));
        // The calls that have been made since may have evicted an answer, or ended a trial.
        cached.retain(|&class| !before.state.is_megamorphic() || peek(handle, class).is_some());
        if cached.is_empty() {
            return;
        }
        let caller = vm.callers.find(|it| Rc::ptr_eq(&it.record, record) && it.is_attached.get());
        let entry =
            handle.entry.get().map(|function| (Target::entry(function, record), Way::Entry));
        let attached = caller.and_then(|it| Some((calls::target_of(&it)?, it.way)));
        let lookup = (Target::Site(Rc::clone(handle)), Way::Lookup);
        for (target, way) in [lookup].into_iter().chain(entry).chain(attached) {
            if self.is_reviewed(vm) {
                return;
            }
            let class = vm.dice.pick(&cached);
            let answer = call::perform(vm, &target, way, class, Mischief::none());
            let may_skip_table = before.state.is_megamorphic() && vm.may_skip_tables();
            assert!(
                answer.is_none() || (may_skip_table && way != Way::Lookup),
                "{way:?} asked again for class {class} at {before:x?}"
            );
            coverage::note(Seen::SurvivorCalled(way));
        }
    }
}
