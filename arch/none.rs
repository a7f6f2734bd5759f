//! The stand-in for an ISA with no backend, where only lookups work.
//!
//! It has the items of a real backend, and `x86_64` documents them. Its registers are only numbers,
//! which an interpreter may give a meaning, and every sequence of instructions is empty. The
//! functions that panic are reached only through code memory, of which there is none.
#![forbid(unsafe_code)]

const NO_CODE: &str = "an ISA with no backend has no code memory";

pub mod abi {
    use crate::arch::{Abi, Handover};
    use crate::stubs::action::Action;
    use crate::stubs::plan::{Registers, SpillArea};

    /// A convention that allows whatever either real backend allows.
    pub const NUMBERED: Abi = Abi {
        names: &[
            "r0", "r1", "r2", "r3", "r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11", "r12", "r13",
            "r14", "r15", "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23", "r24", "r25",
            "r26", "r27", "r28", "r29", "r30", "r31",
        ],
        arguments: &[0, 1, 2, 3, 4, 5, 6, 7],
        stack_arguments: 0,
        scratch: &[],
        data: 9,
        result: 0,
        reserved: &[],
        never_data: &[],
        required_scratch: &[],
        min_scratch: 0,
        spill_area: SpillArea::UNUSED,
    };

    pub fn origin_register(_: &Registers) -> u8 {
        0
    }

    pub fn hand_over(_: &Registers, _: Action) -> Handover {
        unreachable!("{}", super::NO_CODE)
    }
}

pub mod site {
    use crate::arch::Branch;

    pub const BRANCH_BYTES: usize = 0;
    pub const ORIGIN_LOAD_BYTES: usize = 0;
    pub const REACH: u64 = 0;
    pub const OPEN_WATCHPOINT: u32 = 0;
    pub const LONGEST_NO_OP_BODY: usize = 0;
    pub const GUARD_REACH: u64 = 0;
    pub const TRAP_BYTE: u8 = 0;
    pub const LANDING_PAD: [u8; 0] = [];
    pub const THUNK_BYTES: usize = 16;
    pub const THUNK_ORIGIN: usize = THUNK_BYTES;

    pub fn decode(_bytes: &[u8]) -> Option<Branch> {
        None
    }

    pub fn is_aligned(_address: u64) -> bool {
        true
    }

    pub fn patch_for(_: Branch, _origin: u64, _target: u64) -> Option<u32> {
        None
    }

    #[cfg_attr(not(picache_loom), allow(dead_code, reason = "only the model follows a branch"))]
    pub fn target(_patch: u32, _origin: u64) -> u64 {
        unreachable!("{}", super::NO_CODE)
    }

    pub fn is_patchable(_origin: u64) -> bool {
        false
    }

    pub fn origin_load(_register: u8) -> Vec<u8> {
        Vec::new()
    }

    pub fn gate(_at: u64) -> Vec<u8> {
        Vec::new()
    }

    pub fn sequence(_before: &[u8], _: Branch, _at: u64) -> Vec<u8> {
        Vec::new()
    }

    pub fn slot_gate(_at: u64) -> Vec<u8> {
        Vec::new()
    }

    pub fn closed_gate(_at: u64, _target: u64) -> Option<[u8; BRANCH_BYTES]> {
        None
    }
}

pub mod lower {
    use std::sync::Arc;

    use crate::arch::PrefixCode;
    use crate::stubs::key::Keys;
    use crate::stubs::plan::{Layout, OriginSource, Routine};
    use crate::stubs::slot::{Fallback, InlineCase, SlotPlace, SlotStep};

    pub mod handler {
        use crate::arch::handler::{Placement, Unfit};
        use crate::stubs::plan::Layout;
        use crate::stubs::program::CheckedProgram;

        /// Every program fits, because the evaluator has room for all its values.
        pub fn check(_: &Layout, _: &CheckedProgram, _: Placement) -> Result<(), Unfit> {
            Ok(())
        }
    }

    /// Lowers every routine to no instructions.
    pub struct Lowering;

    impl Lowering {
        pub fn new(_: Arc<Layout>) -> Lowering {
            Lowering
        }

        pub fn lower(&mut self, _: Routine<'_>, _at: u64) -> &[u8] {
            &[]
        }

        pub fn fix_up(&mut self, _at: u64) -> bool {
            false
        }

        pub fn bytes(&self) -> &[u8] {
            &[]
        }

        pub fn assemble(&mut self, _: &Routine<'_>, _at: u64) -> usize {
            0
        }

        pub fn lower_slot(&mut self, _: &[SlotStep], _: SlotPlace) -> Option<Vec<u8>> {
            None
        }

        pub fn shortest_slot(&mut self, _: &[SlotStep], _: Fallback, _at: u64) -> usize {
            0
        }

        pub fn longest_slot(&mut self, _: InlineCase) -> Option<usize> {
            Some(0)
        }

        pub fn lower_prefix(
            &mut self,
            _: Keys,
            _: OriginSource,
            _miss: u64,
            _callee: u64,
            _room: usize,
        ) -> Option<PrefixCode<'_>> {
            None
        }
    }
}

#[cfg(feature = "disassembly")]
pub fn disassemble(_bytes: &[u8], _address: u64) -> String {
    unreachable!("{NO_CODE}")
}
