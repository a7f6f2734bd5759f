//! The ranges of an arena that are registered with the unwinder, under
//! [`UnwindInfo::All`](crate::debug::UnwindInfo::All).
//!
//! A range cannot be shortened, and must not be withdrawn while a thread may be in it: that thread's
//! unwinder could be reading the table. So stubs have a part of the arena to themselves, which is one
//! range, and the prefix of each of the VM's blocks is another (rule `unwind-ranges`).
//!
//! ```text
//! |..... stubs .....|  |.| block  |.| block
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use crate::address::ExecAddr;
use crate::os::{Host, Os};

/// The unwinder knows a range until this is dropped.
type Registration = Box<dyn Send>;

/// The registrations of one arena.
pub struct Unwinding {
    /// The part of the arena that only generated code uses.
    stubs: Range<ExecAddr>,
    /// `None` until that part has code, so that an arena which is never used registers nothing.
    of_stubs: Option<Registration>,
    /// By the address of the block that follows the prefix.
    of_prefixes: BTreeMap<ExecAddr, Registration>,
}

impl Unwinding {
    pub fn new(stubs: Range<ExecAddr>) -> Unwinding {
        Unwinding { stubs, of_stubs: None, of_prefixes: BTreeMap::new() }
    }

    /// The arena is getting a miss entry or a handler's code. Those come before any stub.
    pub fn register_stubs(&mut self) {
        self.of_stubs.get_or_insert_with(|| Host::register_leaves(self.stubs.clone()));
    }

    /// The VM has taken the block that follows `prefix`.
    pub fn register_prefix(&mut self, prefix: Range<ExecAddr>) {
        self.of_prefixes.insert(prefix.end, Host::register_leaves(prefix));
    }

    /// The prefix in front of `callee` is about to be free.
    pub fn withdraw_prefix(&mut self, callee: ExecAddr) {
        self.of_prefixes.remove(&callee);
    }
}
