//! The ranges of an arena that are registered with the unwinder. Only [`UnwindInfo::All`] registers
//! any.
//!
//! A range cannot be shortened, and cannot be withdrawn at will. So stubs have a part of the arena
//! to themselves, which is one range, and the prefix of each of the VM's blocks is another. No
//! block of the VM's is put in a range.
//!
//! ```text
//! |..... stubs .....|  |.| block  |.| block
//! ```
//!
//! # Rule `unwind-ranges`
//!
//! **A range is withdrawn only when no thread can be in it**, since that thread's unwinder could be
//! reading the range's table. A prefix's range is withdrawn after a grace period
//! (rule `grace-period`). The range of an arena's stubs goes only with the arena.
//!
//! GDB's list needs care for another reason, which is that the VM may edit it too. Our entries lie
//! between two fixed ones, so the VM's edits touch none of them (`linux/gdb.rs`).

use std::collections::BTreeMap;
use std::ops::Range;

use super::{UnwindInfo, platform};
use crate::address::ExecAddr;

/// A range that the unwinder knows. Dropping this withdraws the range.
pub type Registration = Box<dyn Send>;

fn register(code: Range<ExecAddr>) -> Registration {
    platform::register_leaves(code.start.get()..code.end.get())
}

/// The registrations of one arena.
pub struct Unwinding {
    /// The part of the arena that only generated code uses.
    stubs: Range<ExecAddr>,
    /// The registration of that part. It is made with the first code there, so that an arena which
    /// is never used registers nothing.
    of_stubs: Option<Registration>,
    /// The registration of each prefix, by the address of the block that follows it.
    of_prefixes: BTreeMap<ExecAddr, Registration>,
}

impl Unwinding {
    /// Whether an engine registers its code, if the VM has made this `choice`.
    pub fn is_wanted(choice: UnwindInfo) -> bool {
        platform::NEEDS_UNWIND_INFO && choice == UnwindInfo::All
    }

    /// Starts with nothing registered. `stubs` is the part of the arena that is kept for generated
    /// code.
    pub fn new(stubs: Range<ExecAddr>) -> Unwinding {
        Unwinding { stubs, of_stubs: None, of_prefixes: BTreeMap::new() }
    }

    /// Registers the stubs' part, unless that has been done. It is called for each miss entry and
    /// each handler's code, since one of those comes before any stub in the arena.
    pub fn register_stubs(&mut self) {
        self.of_stubs.get_or_insert_with(|| register(self.stubs.clone()));
    }

    /// Registers the prefix of a block that the VM has just taken.
    pub fn register_prefix(&mut self, prefix: Range<ExecAddr>) {
        self.of_prefixes.insert(prefix.end, register(prefix));
    }

    /// Withdraws the prefix in front of `callee`, which is about to be free.
    pub fn withdraw_prefix(&mut self, callee: ExecAddr) {
        self.of_prefixes.remove(&callee);
    }
}
