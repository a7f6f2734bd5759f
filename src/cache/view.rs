//! A case set as a peek reads it (rule `lock-free-lookups`). The C header has the same layout and the same search, and
//! programs that were built with it must go on working: `docs/interpreter.md` says what is promised.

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

/// So many cases are compared with no loop.
const UNROLLED: usize = 4;

/// `picache_view`. There is at least one case. If the first has an action, every second word is zero.
#[repr(C)]
pub struct Header {
    count: usize,
    cases: [CachedCase; 0],
}

impl Header {
    /// The header of a view with `count` cases, which must follow it in memory.
    pub(super) fn new(count: usize) -> Header {
        Header { count, cases: [] }
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.count
    }
}

/// A pointer to a [`Header`] and its cases.
#[derive(Clone, Copy)]
pub struct View(pub NonNull<Header>);

/// Stands first in a view that is not simply its cases. `scanned` of them follow it, and then comes
/// the table whose cell is at `table`, unless that is zero.
pub const fn lead(scanned: usize, table: u64) -> CachedCase {
    let action = Action { handler: Handler::NONE, offset: scanned as i32, words: [table, 0] };
    CachedCase { key: Keys { first: 0, second: 0 }, action, counter: None }
}

/// Stands first in a bound site's view. The case that follows it is for every key.
pub const BOUND: CachedCase =
    CachedCase { action: Action { offset: -1, ..lead(0, 0).action }, ..lead(0, 0) };

impl View {
    pub const CASES: usize = offset_of!(Header, cases);

    /// The case that answers for `key`, if the view has one.
    ///
    /// # Safety
    /// The view, and any table that it leads to, is not reclaimed while the result is in use.
    #[inline(always)]
    pub unsafe fn peek<'a>(self, key: Keys) -> Option<&'a CachedCase> {
        // The model may switch threads between the load of a pointer and its use.
        Host::let_model_switch();
        // SAFETY: a view has `count` cases, at least one, and a lead counts only those that follow it.
        unsafe {
            let first = self.case(0);
            let is_case = first.action.handler != Handler::NONE;
            if first.key.first == key.first && is_case && key.second == 0 {
                return Some(first);
            }
            seldom();
            if is_case {
                return if key.second == 0 { self.search_after_first(key.first) } else { None };
            }
            if first.action.offset != 0 {
                let Ok(last) = usize::try_from(first.action.offset) else {
                    return Some(self.case(1));
                };
                if let Some(case) = (1..last + 1).map(|it| self.case(it)).find(|it| it.key == key) {
                    return Some(case);
                }
            }
            (first.action.words[0] as *const TableCell).as_ref()?.find(key)
        }
    }

    /// # Safety
    /// As for [`peek`](Self::peek), and the view has no lead.
    #[inline(always)]
    unsafe fn search_after_first<'a>(self, key: u64) -> Option<&'a CachedCase> {
        // SAFETY: no index reaches `count`.
        unsafe {
            let count = self.0.as_ref().count;
            // Unrolled, with each compare falling through to the next.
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

    /// Whether it gives a peek nothing to search, though the site may have answers.
    ///
    /// # Safety
    /// The view is not reclaimed meanwhile.
    #[inline]
    pub unsafe fn declines(self) -> bool {
        // SAFETY: there is always a first case.
        unsafe { self.case(0) }.action == lead(0, 0).action
    }

    /// # Safety
    /// The view has that case, and is not reclaimed while the result is in use.
    #[inline(always)]
    unsafe fn case<'a>(self, index: usize) -> &'a CachedCase {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.byte_add(View::CASES).cast().add(index).as_ref() }
    }
}
