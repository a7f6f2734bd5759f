//! The description of a whole stub, and of each other routine that a backend can generate.
//!
//! A [`Layout`] has what all the stubs of a family share, and a [`Plan`] has what is particular to
//! one. A [`Routine`] is a request to a backend.

use std::sync::Arc;

use super::action::Action;
use super::cold::ColdProbe;
use super::dispatch::{Route, TableLayout, VtableSlotLayout};
use super::handlers::Handlers;
use super::key::{KeyLayout, Keys, Path};
use super::program::{CheckedProgram, Output};
use super::slot::{Fallback, SlotStep};
use super::table::Probe;

/// The most cases that one stub compares one by one.
pub const MAX_GUARDS: usize = 16;

/// A calling convention, by hardware register number.
///
/// Scratch registers are never arguments. `data` and `result` may be any usable register, an
/// argument or a scratch one included. In an inline slot's own convention, two arguments may have
/// one register.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registers {
    pub arguments: Vec<u8>,
    pub scratch: Vec<u8>,
    /// The register in which a callee gets the action's data word.
    pub data: u8,
    /// The register in which a stub returns a constant or a field.
    pub result: u8,
    /// Pairs of a register and a constant that the VM always keeps in it, such as the tag of a NaN
    /// box. These registers have no other role.
    pub tags: Vec<(u8, u64)>,
    /// A register that always holds an address, such as the base of compressed pointers, and that
    /// address. The register has no other role.
    pub base: Option<(u8, u64)>,
    pub spill_area: SpillArea,
}

impl Registers {
    /// The register in which the VM always keeps `tag`, if there is one.
    pub fn holding(&self, tag: u64) -> Option<u8> {
        let &(register, _) = self.tags.iter().find(|&&(_, held)| held == tag)?;
        Some(register)
    }

    /// The registers that hold a tag or the base.
    pub fn pinned(&self) -> impl Iterator<Item = u8> {
        self.tags.iter().chain(&self.base).map(|&(register, _)| register)
    }

    /// The base register, and the 32-bit distance from it to `address`, if there is such a pair. An
    /// address that has no more than 32 bits itself needs no base.
    pub fn near_base(&self, address: u64) -> Option<(u8, i32)> {
        let (register, base) = self.base?;
        if i32::try_from(address as i64).is_ok() {
            return None;
        }
        Some((register, i32::try_from(address.wrapping_sub(base) as i64).ok()?))
    }

    /// The register that a handler's `output` goes to.
    pub fn of(&self, output: Output) -> u8 {
        match output {
            Output::Result => self.result,
            Output::Data => self.data,
            Output::Argument(index) => self.arguments[index],
        }
    }
}

/// Four words of the stack in which a stub may *spill* values that its scratch registers have no
/// room for. A stub has no frame, so these are words that the ABI leaves free. Each field is an
/// offset from the stack pointer. The aarch64 backend has registers to spare, and never spills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpillArea {
    /// The word for the call's [`OriginSource`].
    pub origin: i32,
    /// The word for a key.
    pub key: i32,
    /// The word in which a miss entry passes its context to the trampoline.
    pub context: i32,
    /// The word for any value that is put aside for a few instructions.
    pub temporary: i32,
}

impl SpillArea {
    /// The area of an ISA that never spills.
    pub const UNUSED: SpillArea = SpillArea { origin: 0, key: 0, context: 0, temporary: 0 };
}

/// What all stubs of one family have in common.
#[derive(Clone, Debug)]
pub struct Layout {
    pub key: KeyLayout,
    /// The way to the second word, in a family whose keys have two.
    pub second_key: Option<KeyLayout>,
    pub handlers: Arc<Handlers>,
    /// The way to the address from which the offsets of fields count.
    pub field_base: Path,
    pub registers: Registers,
    /// The VM's own vtables and itables, as opposed to our hashed tables.
    pub vm_tables: TableLayout,
}

impl Layout {
    /// The simplest layout: the first argument is the key itself, and the VM has no tables.
    pub fn bare(registers: Registers) -> Layout {
        let path = Path { argument: 0, steps: Vec::new() };
        Layout {
            key: KeyLayout::of_objects(path.clone()),
            second_key: None,
            handlers: Arc::default(),
            field_base: path,
            registers,
            vm_tables: TableLayout {
                class: Vec::new(),
                vtable: None,
                itable: None,
                slot: VtableSlotLayout::Code,
            },
        }
    }
}

/// The address of a 64-bit call counter. Stubs add to it without an atomic operation.
pub type Counter = std::num::NonZeroU64;

/// The offset from a plan's `remainder` of its *threshold*. Once the counter has reached that word,
/// a call that matches no case misses, so that the engine sees which receivers those calls have.
pub const SAMPLE_THRESHOLD: i32 = 8;

/// A key and the action that is cached for it. C programs read this as `picache_cached`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct CachedCase {
    pub key: Keys,
    pub action: Action,
    /// Counts the calls that the case serves, if its site is counting.
    pub counter: Option<Counter>,
}

/// What a stub does with a call that matches none of its cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Otherwise {
    /// The call misses.
    Miss,
    /// The call takes this action: the site is bound. If the stub has no cases either, it does not
    /// look at the receiver.
    Action(Action),
    /// The stub tries the VM's table that the route names, unless the receiver is an immediate.
    /// Then it tries the selector's hashed table, and then the call misses.
    Megamorphic(Route),
}

/// What one stub does. Sites of one family that have equal plans can share a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan<'a> {
    /// The cases, likeliest first. No two have the same key.
    pub cases: &'a [CachedCase],
    pub otherwise: Otherwise,
    /// Counts the calls that `otherwise` serves, up to its [threshold](SAMPLE_THRESHOLD). A miss is
    /// not counted here.
    pub remainder: Option<Counter>,
}

impl Plan<'_> {
    /// Whether every call misses. The site can then go to a miss entry, and needs no stub.
    #[inline]
    pub fn always_misses(&self) -> bool {
        self.cases.is_empty() && self.otherwise == Otherwise::Miss
    }

    /// The callee, if every call goes to the same code with nothing else to do. The site can then
    /// go straight there, and needs no stub.
    #[inline]
    pub fn sole_callee(&self) -> Option<u64> {
        match (self.cases, self.otherwise, self.remainder) {
            ([], Otherwise::Action(action), None) => action.callee(),
            _ => None,
        }
    }

    /// The key and the callee, if the plan is one uncounted case that is a plain call. A prefix,
    /// which is one guard that falls through into the callee, can serve such a plan.
    #[inline]
    pub fn sole_guard(&self) -> Option<(Keys, u64)> {
        match (self.cases, self.otherwise) {
            (&[CachedCase { key, action, counter: None }], Otherwise::Miss) => {
                Some((key, action.callee()?))
            }
            _ => None,
        }
    }

    /// Whether the stub counts nothing, and misses unless one of its cases matches.
    #[inline]
    pub fn only_compares(&self) -> bool {
        self.otherwise == Otherwise::Miss && !self.counts()
    }

    /// Whether the stub adds to any counter.
    pub fn counts(&self) -> bool {
        self.remainder.is_some() || self.cases.iter().any(|case| case.counter.is_some())
    }
}

/// Where a handler's standalone code, which serves every action of that handler, finds the
/// operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandSource {
    /// They are in an action [record](super::record), whose address is in the backend's
    /// `origin_register`.
    InRecord,
    /// A miss has left them where the backend's `hand_over` says.
    ByMiss,
}

/// Where a miss finds its *origin*: the address just past the patch point that the call came
/// through. Stubs are shared, so only the origin tells which site has missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OriginSource {
    /// The patch point is a call instruction, so the origin is the return address.
    ReturnAddress,
    /// The patch point is a jump, as in a thunk. The instruction before it has put the origin in a
    /// scratch register.
    Register,
}

/// A piece of code that a backend can generate.
///
/// The addresses of our own routines are within branch range of it. The trampoline and the VM's
/// code may be anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routine<'a> {
    /// A stub. It carries out `plan`, or jumps to `miss` with the arguments and the origin intact.
    /// Only direct branches reach it, so it has no landing pad.
    ///
    /// It probes `tables` last, just before it misses. Unless the plan is megamorphic, those tables
    /// hold no immediate's key, and their hits are not counted.
    Stub { plan: Plan<'a>, tables: &'a [Probe], origin: OriginSource, miss: u64 },
    /// A cold stub. It looks for the call's origin and key in `table`, and carries out the action
    /// that it finds. Otherwise it is like a stub.
    ColdStub { table: ColdProbe, origin: OriginSource, miss: u64 },
    /// A miss entry. It enters `trampoline` with the first key, the origin and `context`. It
    /// computes both keys, so that a bad receiver faults in generated code and not in Rust. Only
    /// direct branches reach it.
    MissEntry { origin: OriginSource, context: u64, trampoline: u64 },
    /// A handler's standalone code: a landing pad, and then `program` for any operands.
    Handler { program: &'a CheckedProgram, source: OperandSource },
    /// A thunk: a landing pad, a load of the origin, and a patch point that at first jumps to
    /// `miss`.
    Thunk { miss: u64 },
    /// The body of an inline slot, which is part of the VM's function. It carries out an action and
    /// runs on into the VM's code, or jumps to `fallback` with the arguments intact. A body that
    /// makes a call has its fallback out of line.
    Slot { body: &'a [SlotStep], fallback: Fallback },
}
