//! A case set as a peek reads it (rule 13). The C header has the same layout and the same search, and
//! programs that were built with it must go on working: `docs/interpreter.md` says what is promised.

use std::ptr::NonNull;

use memoffset::offset_of;

use super::TableCell;
use crate::os::{Host, Os};
use crate::stubs::action::{Exit, HandlerId};
use crate::stubs::key::Keys;
use crate::stubs::plan::Guard;

const _: () = assert!(
    size_of::<Guard>() == 48 && offset_of!(Guard, exit) == 16 && offset_of!(Exit, words) == 8
);

/// `picache_view`. There is at least one case. If the first has an action, its second word is zero.
#[repr(C)]
pub struct Header {
    count: usize,
    cases: [Guard; 0],
}

/// A pointer to a [`Header`] and its cases.
#[derive(Clone, Copy)]
pub struct View(pub NonNull<Header>);

/// Stands first in a view that is not simply its cases. `scanned` of them follow it, and then comes
/// the table whose cell is at `table`, unless that is zero.
pub const fn lead(scanned: usize, table: u64) -> Guard {
    let exit = Exit { handler: HandlerId::NONE, offset: scanned as i32, words: [table, 0] };
    Guard { key: Keys { first: 0, second: 0 }, exit, counter: None }
}

/// Stands first in a bound site's view. The case that follows it is for every key.
pub const BOUND: Guard = Guard { exit: Exit { offset: -1, ..lead(0, 0).exit }, ..lead(0, 0) };

impl View {
    pub const CASES: usize = offset_of!(Header, cases);

    /// The answer for `key`, if the view has it. With `ignores_second`, that word of `key` is zero.
    ///
    /// # Safety
    /// The view, and any table that it leads to, is not reclaimed meanwhile.
    #[inline(always)]
    pub unsafe fn peek(self, key: Keys, ignores_second: bool) -> Option<Exit> {
        // The model may switch threads between the load of a pointer and its use.
        Host::step();
        // SAFETY: a view has `count` cases, at least one, and a lead counts only those that follow it.
        unsafe {
            let cases = self.0.byte_add(View::CASES).cast::<Guard>();
            let first = cases.as_ref();
            let is_case = first.exit.handler != HandlerId::NONE;
            if first.key.first == key.first && is_case && (ignores_second || key.second == 0) {
                return Some(first.exit);
            }
            let (rest, table) = match is_case {
                true => (self.0.as_ref().count - 1, 0),
                false if first.exit.offset < 0 => return Some(cases.add(1).as_ref().exit),
                false => (first.exit.offset as usize, first.exit.words[0]),
            };
            let rest = std::slice::from_raw_parts(cases.add(1).as_ptr(), rest);
            let is_wanted = |it: &&Guard| it.key.first == key.first && it.key.second == key.second;
            match rest.iter().find(is_wanted) {
                Some(case) => Some(case.exit),
                None => (table as *const TableCell).as_ref()?.find(key),
            }
        }
    }
}
