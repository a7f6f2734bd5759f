//! The machine code of one family: what it is made from, and the stubs that have been made.

use std::sync::Arc;

use super::recent_origins::RecentOrigins;
use super::slots::SlotTables;
use super::stubs::Stubs;
use crate::arch::host::{abi, site};
use crate::debug::Names;
use crate::error::Error;
use crate::id::FamilyId;
use crate::observe::Stats;
use crate::os::{Host, Os};
use crate::stubs::key::SecondWord;
use crate::stubs::plan::Layout;
use crate::sync::{Lock, Locked};

/// A family's part of [`link`](super). A family with only lookups has one too, with no stubs.
pub struct FamilyCode {
    pub id: FamilyId,
    /// The family's keys, calling convention, tables and handlers.
    pub layout: Arc<Layout>,
    pub(super) second_word: SecondWord,
    /// The word by which a miss finds the family again. Each miss entry hands it to the trampoline.
    pub(super) context: u64,
    pub recent_origins: RecentOrigins,
    pub(super) stubs: Lock<Stubs>,
    names: Lock<Names>,
    pub(super) slot_tables: Lock<SlotTables>,
}

/// All of a [`FamilyCode`]'s locks, for a fork or for statistics.
pub struct FamilyCodeLocks<'a> {
    _slot_tables: Locked<'a, SlotTables>,
    _names: Locked<'a, Names>,
    stubs: Locked<'a, Stubs>,
}

impl FamilyCodeLocks<'_> {
    pub fn add_stats(&self, stats: &mut Stats) {
        self.stubs.add_stats(stats);
    }
}

impl FamilyCode {
    pub fn new(
        id: FamilyId,
        layout: Arc<Layout>,
        second_word: SecondWord,
        context: u64,
    ) -> FamilyCode {
        FamilyCode {
            id,
            layout,
            second_word,
            context,
            recent_origins: RecentOrigins::default(),
            stubs: Lock::new(Stubs::default()),
            names: Lock::new(Names::default()),
            slot_tables: Lock::new(SlotTables::default()),
        }
    }

    /// Locks the names that the VM has given to the family's selectors and keys.
    pub fn lock_names(&self) -> Locked<'_, Names> {
        self.names.lock()
    }

    pub fn lock_all(&self) -> FamilyCodeLocks<'_> {
        let stubs = self.stubs.lock();
        let _names = self.names.lock();
        FamilyCodeLocks { stubs, _names, _slot_tables: self.slot_tables.lock() }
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
}
