//! A site's cases and counts, as the VM and the choice of an inline slot see them.

use super::case_set::{Cases, SetKind};
use super::counters::CallCounts;
use crate::observe::{Case, SiteState};
use crate::stubs::dispatch::Route;
use crate::stubs::key::Keys;

/// The case of a site that has had more calls than any other.
#[derive(Clone, Copy)]
pub struct Hottest {
    pub key: Keys,
    /// It has had more than half of the site's calls.
    pub has_most_calls: bool,
}

/// The case that has had the most calls, if any has had one.
pub(super) fn hottest(cases: Cases<'_>, counts: &CallCounts) -> Option<Hottest> {
    let counted = counts.by_case.iter().copied().zip(cases.list.iter().map(|case| case.key));
    let (most, key) = counted.filter(|&(calls, _)| calls > 0).max()?;
    Some(Hottest { key, has_most_calls: most > counts.total() / 2 })
}

/// The cases of a profile. `stamp` is as for [`Case::stamp`].
pub(super) fn shown_cases(cases: Cases<'_>, counts: Option<&CallCounts>, stamp: u64) -> Vec<Case> {
    let show = |key, action, calls| Case { calls, stamp, ..Case::of(cases.selector, key, action) };
    match cases.binding() {
        // The calls of a bound site with no cases are all in its remainder.
        Some((key, action)) if cases.list.is_empty() => vec![show(key, action, counts.map(|_| 0))],
        _ => Vec::from_iter(cases.list.iter().enumerate().map(|(index, case)| {
            show(case.key, case.action, counts.map(|counts| counts.by_case[index]))
        })),
    }
}

/// The state that the VM is shown for a site with these cases.
pub(super) fn state_of(cases: Cases<'_>, route: Route) -> SiteState {
    match (cases.kind(), cases.list.len(), route) {
        (SetKind::Chain, 0, _) => SiteState::Unlinked,
        (SetKind::Chain, 1, _) => SiteState::Monomorphic,
        (SetKind::Chain, _, _) => SiteState::Polymorphic,
        (SetKind::Bound { .. }, _, _) => SiteState::Bound,
        (SetKind::Megamorphic, _, Route::Vtable { .. }) => SiteState::Vtable,
        (SetKind::Megamorphic, _, Route::Itable { .. }) => SiteState::Itable,
        (SetKind::Megamorphic, _, _) => SiteState::Hashed,
    }
}

/// Whether two sets that differ do so only in a trial, which the VM is not shown.
#[inline]
pub(super) fn differ_only_in_trial(old: Cases<'_>, new: Cases<'_>) -> bool {
    (old.is_on_trial() || new.is_on_trial()) && old.kind() == new.kind() && old.list == new.list
}
