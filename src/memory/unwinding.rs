//! Which parts of an arena the unwinder is told have no frames.
//!
//! A range cannot be shortened, and must not be withdrawn while a thread may be in it: that thread's
//! unwinder could be reading the table. So the VM's blocks keep out of each range that may hold code
//! (rule 18).
//!
//! ```text
//! UntilCode   |.|...|............|..................................|   before the first block
//!             |.|...|  blocks, and stubs that are not registered        after it
//! All         |..... stubs .....|  |.| block  |.| block                 a range for each prefix
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use super::CodeMemory;
use crate::os::{Host, Os};
use crate::types::address::ExecAddr;
use crate::types::unwind_info::UnwindInfo;

/// By default each range ends this many times as far into its arena as the last.
const GROWTH: u64 = 4;
const FIRST_RANGE_BYTES: u64 = 1024;
/// Keeping the VM out of a range can cost it a page, which a smaller budget would miss.
const SMALLEST_BUDGET: usize = 1 << 20;

/// One arena's.
pub struct Unwinding {
    /// To be registered once the arena has code. In order, from its start.
    planned: Vec<Range<ExecAddr>>,
    /// By their ends.
    registered: BTreeMap<ExecAddr, Box<dyn Send>>,
    /// The VM's blocks start no lower. `None` while that depends on how many stubs there are.
    floor: Option<ExecAddr>,
    covers_prefixes: bool,
}

impl Unwinding {
    /// With [`UnwindInfo::All`], generated code keeps below `stubs_end`.
    pub fn new(which: UnwindInfo, arena: Range<ExecAddr>, stubs_end: ExecAddr) -> Unwinding {
        let (mut planned, Range { start, end }) = (Vec::new(), arena);
        let floor = match which {
            UnwindInfo::None => Some(start),
            UnwindInfo::All => {
                planned.push(start..stubs_end);
                Some(stubs_end)
            }
            UnwindInfo::UntilCode => {
                let (mut from, mut to) = (start, FIRST_RANGE_BYTES);
                while from < end {
                    planned.push(from..end.min(start + to));
                    (from, to) = (start + to, to * GROWTH);
                }
                None
            }
        };
        let covers_prefixes = which == UnwindInfo::All;
        Unwinding { planned, registered: BTreeMap::new(), floor, covers_prefixes }
    }

    /// The arena is getting a miss entry or a handler's code. Those come before any stub.
    pub fn register(&mut self) {
        let register = |range: Range<_>| (range.end, Host::register_leaves(range));
        self.registered.extend(std::mem::take(&mut self.planned).into_iter().map(register));
    }

    /// Where the VM's blocks may start, if everything from `top` on is free.
    pub fn floor(&self, top: u64) -> u64 {
        let in_use = || self.registered.range(ExecAddr::new(top)..).next().map(|(&end, _)| end);
        self.floor.or_else(in_use).map_or(0, ExecAddr::get)
    }

    /// The VM has taken a block at or above `floor`, behind `prefix`.
    pub fn add_block(&mut self, floor: u64, prefix: Range<ExecAddr>) {
        if self.floor.is_none() {
            self.floor = Some(ExecAddr::new(floor));
            self.planned = Vec::new();
            self.registered.retain(|end, _| end.get() <= floor);
        }
        if self.covers_prefixes {
            self.registered.insert(prefix.end, Host::register_leaves(prefix));
        }
    }

    /// The prefix in front of `callee` is about to be free.
    pub fn remove_prefix(&mut self, callee: ExecAddr) {
        if self.covers_prefixes {
            self.registered.remove(&callee);
        }
    }
}

impl CodeMemory {
    /// Before the first arena is mapped.
    pub(super) fn choose_unwind_info(&mut self, which: UnwindInfo) {
        let is_too_costly = which == UnwindInfo::UntilCode && self.budget < SMALLEST_BUDGET;
        if Host::NEEDS_UNWIND_INFO && !is_too_costly {
            self.unwind_info = which;
        }
    }
}
