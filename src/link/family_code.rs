//! The machine code of one family: what it is made from, and the stubs that have been made.

use std::sync::Arc;

use super::slot_map::MAX_SLOT_BYTES;
use super::stubs::Stubs;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::BRANCH_BYTES;
use crate::arch::host::{abi, site};
use crate::debug::Names;
use crate::error::Error;
use crate::id::FamilyId;
use crate::observe::Stats;
use crate::os::{Host, Os};
use crate::stubs::key::SecondWord;
use crate::stubs::plan::{Admits, Fallback, InlineCase, Layout, Routine};
use crate::sync::{Lock, Locked};

/// A family's part of [`link`](super). A family with only lookups has one too, with no stubs.
pub struct FamilyCode {
    pub id: FamilyId,
    /// The family's keys, calling convention, tables and handlers.
    pub layout: Arc<Layout>,
    pub(super) second_word: SecondWord,
    /// The word by which a miss finds the family again. Each miss entry hands it to the trampoline.
    pub(super) context: u64,
    pub(super) stubs: Lock<Stubs>,
    names: Lock<Names>,
}

/// All of a [`FamilyCode`]'s locks, for a fork or for statistics.
pub struct FamilyCodeLocks<'a> {
    _names: Locked<'a, Names>,
    stubs: Locked<'a, Stubs>,
}

impl FamilyCodeLocks<'_> {
    pub fn add_stats(&self, stats: &mut Stats) {
        self.stubs.add_stats(stats);
    }
}

impl FamilyCode {
    pub fn new(id: FamilyId, layout: Layout, second_word: SecondWord, context: u64) -> FamilyCode {
        FamilyCode {
            id,
            layout: Arc::new(layout),
            second_word,
            context,
            stubs: Lock::new(Stubs::default()),
            names: Lock::new(Names::default()),
        }
    }

    /// Locks the names that the VM has given to the family's selectors and keys.
    pub fn lock_names(&self) -> Locked<'_, Names> {
        self.names.lock()
    }

    pub fn lock_all(&self) -> FamilyCodeLocks<'_> {
        let stubs = self.stubs.lock();
        FamilyCodeLocks { stubs, _names: self.names.lock() }
    }

    /// Fails if the family names an argument that is passed on the stack. Stubs read only
    /// registers, so such a family has lookups only.
    pub fn check_arguments(&self) -> Result<(), Error> {
        let Layout { key, second_key, field_base, registers, .. } = &*self.layout;
        let mut paths = second_key.iter().chain([key]).map(|key| &key.path).chain([field_base]);
        if paths.any(|path| Host::ABI.is_on_stack(registers.arguments[path.argument])) {
            let why = "its argument is not passed in a register here, so only lookups can use it";
            return Err(Error::InvalidKey { why });
        }
        if Host::ABI.is_on_stack(registers.data) {
            let why = "the data word's argument is not passed in a register here, \
                       so only lookups can use it";
            return Err(Error::InvalidConvention { why });
        }
        Ok(())
    }

    /// The instruction that comes before the jump of a tail call. A jump leaves no return address,
    /// so this leaves the call's origin in a scratch register instead.
    pub fn origin_load(&self) -> Vec<u8> {
        site::origin_load(abi::origin_register(&self.layout.registers))
    }

    /// Whether an inline slot can carry out `case`. One whose handler ends in a jump cannot: the
    /// callee would need a return address in the slot, of which the VM knows nothing.
    pub(super) fn can_inline(&self, case: InlineCase) -> bool {
        let handler = self.layout.handlers.find(case.action.handler);
        handler.is_some_and(|(program, _)| program.target.is_none())
    }

    /// The length of a slot that holds `case`, and those like it whose numbers have no more bits.
    /// If those may need more than any slot has, or cannot be measured, it is the longest slot.
    /// `None` if not even `case` fits that.
    pub fn slot_len(&self, case: InlineCase) -> Option<usize> {
        if self.check_arguments().is_err() || !self.can_inline(case) {
            return None;
        }
        let most_room = MAX_SLOT_BYTES as usize - BRANCH_BYTES;
        let mut lowering = Lowering::new(Arc::clone(&self.layout));
        if let Some(room) = lowering.longest_slot(case).filter(|&room| room <= most_room) {
            return Some(BRANCH_BYTES + room);
        }
        let fits = [Fallback::At(0), Fallback::Next].into_iter().all(|fallback| {
            let body = Routine::Slot { case: Some(case), admits: Admits::OnlyImmediates, fallback };
            lowering.assemble(&body, 0) <= most_room
        });
        fits.then_some(MAX_SLOT_BYTES as usize)
    }
}
