//! The oracle for recovery: what a site on trial has seen, what a site may forget, and which reports
//! it is owed for that.

use std::cell::Cell;
use std::rc::Rc;

use picache::{Action, Profile, SiteState};

use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::{CLASSES, Table};
use crate::scopes::Answers;
use crate::vm::{Binding, Handle, Record, Vm};

/// What is known of the cases that a site has had. Each set has a bit for each class.
#[derive(Default)]
pub struct Past {
    /// The classes that it has ever been called with, or is bound to. A reset clears none.
    pub ever_met: Cell<u32>,
    /// The classes whose cases have been read from its profile since it was last reported.
    pub shown: Cell<u32>,
    /// The number of its events whose reason was `Relearn`.
    pub relearn_events: Cell<u64>,
    /// It has counted at some time, and so may have given a case's place to a sampled receiver.
    pub has_counted: Cell<bool>,
}

/// A number that changes whenever the site forgets cases at a review. With no hook to tell of that,
/// it changes at every epoch.
pub fn reviews(vm: &Vm, record: &Record) -> u64 {
    if vm.plan.has_hook {
        record.past.relearn_events.get()
    } else if record.table.recovers {
        vm.epochs_taken.get()
    } else {
        0
    }
}

pub fn peek(handle: &Handle, class: usize) -> Option<Action> {
    let (key, second) = handle.record.table.keys(class);
    handle.site.peek2(key, second)
}

/// The classes for which a peek finds an answer.
fn peekable(handle: &Handle) -> Vec<usize> {
    Vec::from_iter((0..CLASSES).filter(|&class| peek(handle, class).is_some()))
}

/// The classes of a profile's cases, in order.
pub fn classes_of(table: &Table, profile: &Profile) -> Vec<usize> {
    let mut classes = Vec::from_iter(profile.cases.iter().map(|case| table.class_of(case)));
    classes.sort_unstable();
    classes
}

/// What a site has seen since its trial began.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trial {
    pub count: usize,
    /// Their classes. `None` if the site withholds them from peeks, as it does while calls add to them.
    pub seen: Option<Vec<usize>>,
}

/// The number of receivers that the site's dump says it has seen, if it is on trial.
fn count_in_dump(handle: &Handle) -> Option<usize> {
    let dump = handle.site.dump();
    let (_, rest) = dump.split_once("on trial: it compares only the ")?;
    Some(rest.split(' ').next()?.parse().expect("a number of receivers"))
}

/// `None` unless the site is on trial.
pub fn trial_of(handle: &Handle, profile: &Profile) -> Option<Trial> {
    let record = &handle.record;
    if record.is_counting.get() || matches!(profile.state, SiteState::Unlinked | SiteState::Bound) {
        return None;
    }
    let mut seen = classes_of(&record.table, profile);
    if profile.state.is_megamorphic() {
        seen = peekable(handle);
        if seen.len() > record.limit {
            return None;
        }
    } else {
        seen.retain(|&class| peek(handle, class).is_some());
        if seen.len() == profile.cases.len() {
            return None;
        }
    }
    // A peek cannot tell a trial from a table that has few answers, or from cases that are withheld.
    let Some(count) = count_in_dump(handle) else {
        assert!(
            profile.state.is_megamorphic() || seen.is_empty(),
            "peeks find some of {profile:x?}"
        );
        coverage::note_if(!profile.state.is_megamorphic(), Seen::CasesWithheld);
        return None;
    };
    assert!(record.table.recovers, "recovery is off for {profile:x?}");
    assert!(seen.is_empty() || seen.len() == count, "peeks find {seen:?} of {count}");
    Some(Trial { count, seen: Some(seen).filter(|seen| seen.len() == count) })
}

pub fn is_on_trial(handle: &Handle) -> bool {
    trial_of(handle, &handle.site.profile()).is_some()
}

/// A site as it was before an epoch.
pub struct BeforeReview {
    handle: Rc<Handle>,
    profile: Profile,
    trial: Option<Trial>,
}

impl BeforeReview {
    pub fn of(vm: &Vm, handle: Rc<Handle>) -> BeforeReview {
        let profile = checks::profile(vm, &handle);
        let trial = trial_of(&handle, &profile);
        BeforeReview { handle, profile, trial }
    }

    /// An epoch leaves the profile as it was, or else leaves just the receivers that the site has seen.
    pub fn check(&self, vm: &Vm) {
        let (before, after) = (&self.profile, checks::profile(vm, &self.handle));
        let record = &self.handle.record;
        assert_eq!(checks::calls_counted(&after), checks::calls_counted(before));
        if (after.state, &after.cases) == (before.state, &before.cases) {
            return;
        }
        let may_forget = record.table.recovers && !record.is_counting.get();
        assert!(may_forget && !after.state.is_megamorphic(), "{before:x?} became {after:x?}");
        // A site that was bound until a storm has no trial, and starts again.
        let may_bind = record.binding != Binding::None || record.had_binding_answer.get();
        if may_bind && before.state.is_megamorphic() && after.state == SiteState::Unlinked {
            return;
        }
        let kept = classes_of(&record.table, &after);
        let is_verdict = self.trial.as_ref().is_some_and(|Trial { count, seen }| {
            kept.len() == *count && seen.as_ref().is_none_or(|seen| *seen == kept)
        });
        assert!(is_verdict, "with {:?}, {before:x?} became {after:x?}", self.trial);
        coverage::note(Seen::Verdict(before.state));
    }
}

/// Whether the site has shown a case that is among `answers`, and has not been reported since. Ask
/// before the methods change.
pub fn is_owed_a_report(record: &Record, answers: &Answers) -> bool {
    let (table, selector) = (&record.table, record.selector);
    let covers =
        |class, source| answers.cover(table, selector, class, table.method(selector, source));
    members(record.past.shown.get()).any(|class| match record.binding {
        Binding::None => covers(class, class),
        Binding::Class(own) => covers(own, own),
        // The oracle does not know which receiver bound the site.
        Binding::FirstReceiver => members(record.met.get()).all(|source| covers(class, source)),
    })
}

/// Whether the site could have forgotten a case that is among `answers`. Ask before the methods
/// change.
pub fn may_have_forgotten(vm: &Vm, record: &Record, answers: &Answers) -> bool {
    let may_have_sampled = !vm.plan.has_hook && record.past.has_counted.get();
    if reviews(vm, record) == 0 && !may_have_sampled {
        return false;
    }
    let (table, selector) = (&record.table, record.selector);
    members(record.past.ever_met.get()).any(|class| {
        let mut actions = [class].into_iter().chain(match record.binding {
            Binding::Class(own) => Some(own),
            Binding::None | Binding::FirstReceiver => None,
        });
        actions.any(|source| answers.cover(table, selector, class, table.method(selector, source)))
    })
}

fn members(classes: u32) -> impl Iterator<Item = usize> {
    (0..CLASSES).filter(move |class| classes >> class & 1 == 1)
}
