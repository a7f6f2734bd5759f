//! A *view*: a case set as a peek reads it, with no lock (rule `lock-free-lookups`).
//!
//! The C header has the same layout and the same search, and programs that were built with it must
//! go on working. `docs/interpreter.md` says what is promised.
//!
//! A view is a count and that many cases. For a chain with keys of one word, that is all. Any other
//! view starts with a *marker*: a case with no handler, whose `offset` field is reused to say how
//! to search.
//!
//! | `offset` | the view |
//! |---|---|
//! | -1 | The site is bound, and the next case is the answer for every key. |
//! | `n`, from 0 | Compare both words of the next `n` cases. Then probe the table whose address is the marker's first operand, unless that is zero. |

use std::num::NonZeroU64;
use std::ptr::NonNull;

use memoffset::offset_of;

use crate::os::{Host, Os};
use crate::stubs::action::{Action, Handler};
use crate::stubs::key::Keys;
use crate::stubs::plan::CachedCase;
use crate::table::TableCell;
use crate::util::seldom;

const _: () = assert!(
    size_of::<CachedCase>() == 48
        && offset_of!(CachedCase, action) == 16
        && offset_of!(Action, words) == 8
);

/// This many cases are compared with no loop.
const UNROLLED: usize = 4;

/// The offset in the marker of a bound site's view.
const BOUND: i32 = -1;

const fn marker(offset: i32, table: u64) -> CachedCase {
    let action = Action { handler: Handler::NONE, offset, words: [table, 0] };
    CachedCase { key: Keys { first: 0, second: 0 }, action, counter: None }
}

/// The marker of a view in which a peek finds nothing. Either the site has no cases, or its hits
/// need more than a peek does, as when it counts them.
pub const NO_PEEKING: CachedCase = marker(0, 0);

/// The marker of a view in which a peek compares `compared` cases, and then probes `table`.
pub fn search_marker(compared: usize, table: Option<NonZeroU64>) -> CachedCase {
    marker(compared as i32, table.map_or(0, NonZeroU64::get))
}

/// The start of a bound site's view: its marker, and the case that is for every key.
pub fn bound_markers(action: Action) -> [CachedCase; 2] {
    [marker(BOUND, 0), CachedCase { action, ..marker(BOUND, 0) }]
}

/// The site's own cases, among all that its view has.
#[inline]
pub fn without_markers(all: &[CachedCase]) -> &[CachedCase] {
    let first = all[0].action;
    if first.handler != Handler::NONE {
        all
    } else if first.offset == BOUND {
        &all[2..]
    } else {
        &all[1..]
    }
}

/// The start of a view, which the C header calls `picache_view`. At least one case follows it.
#[repr(C)]
pub struct ViewHeader {
    count: usize,
    cases: [CachedCase; 0],
}

impl ViewHeader {
    /// The header of a view with `count` cases, which must follow it in memory.
    pub(super) fn new(count: usize) -> ViewHeader {
        ViewHeader { count, cases: [] }
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.count
    }
}

/// A pointer to a [`ViewHeader`] and its cases.
#[derive(Clone, Copy)]
pub struct View(pub(super) NonNull<ViewHeader>);

impl View {
    /// The offset of the first case.
    pub(super) const CASES: usize = offset_of!(ViewHeader, cases);

    /// The case that answers for `key`, if the view has one. This is all of a lookup that hits.
    ///
    /// # Safety
    /// The view, and any table that it leads to, is not reclaimed while the result is in use.
    #[inline(always)]
    pub unsafe fn peek<'a>(self, key: Keys) -> Option<&'a CachedCase> {
        // The model may switch threads between the load of a pointer and its use.
        Host::let_model_switch();
        // SAFETY: a view has at least one case, and a marker counts only cases that follow it.
        unsafe {
            let first = self.case(0);
            let is_case = first.action.handler != Handler::NONE;
            if first.key.first == key.first && is_case && key.second == 0 {
                return Some(first);
            }
            // This hint keeps the hit above in a straight line, with no jump taken.
            seldom();
            if is_case {
                return if key.second == 0 { self.search_after_first(key.first) } else { None };
            }
            let marker = &first.action;
            if marker.offset != 0 {
                let Ok(last) = usize::try_from(marker.offset) else {
                    // Only `BOUND` is negative.
                    return Some(self.case(1));
                };
                let mut compared = (1..last + 1).map(|index| self.case(index));
                if let Some(case) = compared.find(|case| case.key == key) {
                    return Some(case);
                }
            }
            (marker.words[0] as *const TableCell).as_ref()?.find(key)
        }
    }

    /// Searches a view that has no marker, from its second case on.
    ///
    /// # Safety
    /// As for [`peek`](Self::peek).
    #[inline(always)]
    unsafe fn search_after_first<'a>(self, key: u64) -> Option<&'a CachedCase> {
        // SAFETY: no index reaches `count`.
        unsafe {
            let count = self.0.as_ref().count;
            // The compiler unrolls this loop, and lets each compare fall through to the next.
            for index in 1..UNROLLED {
                if index == count {
                    seldom();
                    return None;
                } else if self.case(index).key.first == key {
                    seldom();
                    return Some(self.case(index));
                }
            }
            let mut index = UNROLLED;
            while index != count {
                if self.case(index).key.first == key {
                    return Some(self.case(index));
                }
                index += 1;
            }
            None
        }
    }

    /// Whether a peek searches the site's answers at all. If not, its finding nothing is no miss.
    ///
    /// # Safety
    /// The view is not reclaimed meanwhile.
    #[inline]
    pub unsafe fn allows_peeking(self) -> bool {
        // SAFETY: there is always a first case.
        unsafe { self.case(0) }.action != NO_PEEKING.action
    }

    /// # Safety
    /// The view has a case at `index`, and is not reclaimed while the result is in use.
    #[inline(always)]
    unsafe fn case<'a>(self, index: usize) -> &'a CachedCase {
        // SAFETY: the case is inside the view's allocation, and never changes.
        unsafe { self.0.byte_add(View::CASES).cast().add(index).as_ref() }
    }
}
