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

/// The classes that the site has seen since its trial began. `None` unless it is on trial.
pub fn seen_on_trial(handle: &Handle, profile: &Profile) -> Option<Vec<usize>> {
    let record = &handle.record;
    if record.is_counting.get() {
        return None;
    }
    let seen = match profile.state {
        SiteState::Unlinked | SiteState::Bound => None,
        // A peek cannot tell a trial from a table that has few answers.
        state if state.is_megamorphic() => {
            let seen = Some(peekable(handle)).filter(|seen| seen.len() <= record.limit);
            seen.filter(|_| handle.site.dump().contains("on trial"))
        }
        _ => {
            let mut seen = classes_of(&record.table, profile);
            seen.retain(|&class| peek(handle, class).is_some());
            (seen.len() < profile.cases.len()).then_some(seen)
        }
    };
    assert!(seen.is_none() || record.table.recovers, "recovery is off for {profile:x?}");
    seen
}

pub fn is_on_trial(handle: &Handle) -> bool {
    seen_on_trial(handle, &handle.site.profile()).is_some()
}

/// A site as it was before an epoch.
pub struct BeforeReview {
    handle: Rc<Handle>,
    profile: Profile,
    peekable: Vec<usize>,
}

impl BeforeReview {
    pub fn of(vm: &Vm, handle: Rc<Handle>) -> BeforeReview {
        let profile = checks::profile(vm, &handle);
        let may_change = profile.state.is_megamorphic() || !profile.cases.is_empty();
        let peekable = if may_change { peekable(&handle) } else { Vec::new() };
        BeforeReview { handle, profile, peekable }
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
        assert_eq!(kept, self.peekable, "{before:x?} became {after:x?}");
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
