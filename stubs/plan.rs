//! Whole stubs.

use std::sync::Arc;

use super::action::Action;
use super::dispatch::{Route, SlotLayout, TableLayout};
use super::handlers::Handlers;
use super::key::{KeyLayout, Keys, Path};
use super::program::{CheckedProgram, Output};
use super::table::Probe;

/// The most guards in one stub.
pub const MAX_GUARDS: usize = 16;

/// A calling convention, by hardware register number.
///
/// Scratch registers are never arguments. `data` and `result` may be any usable register, an
/// argument or a scratch one included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registers {
    pub arguments: Vec<u8>,
    pub scratch: Vec<u8>,
    pub data: u8,
    pub result: u8,
    /// Registers that always hold these constants, and have no other role.
    pub tags: Vec<(u8, u64)>,
    pub parking: SpillArea,
}

impl Registers {
    pub fn holding(&self, tag: u64) -> Option<u8> {
        self.tags.iter().find(|it| it.1 == tag).map(|it| it.0)
    }

    pub fn of(&self, output: Output) -> u8 {
        match output {
            Output::Result => self.result,
            Output::Data => self.data,
            Output::Argument(index) => self.arguments[index],
        }
    }
}

/// Where an ABI lets code with no frame keep what its scratch registers have no room for. An ISA
/// with registers to spare uses none of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpillArea {
    /// All are offsets from the stack pointer.
    pub origin: i32,
    pub key: i32,
    pub context: i32,
    /// Holds one value for a few instructions.
    pub temporary: i32,
}

/// What all stubs of one family have in common.
#[derive(Clone, Debug)]
pub struct Layout {
    pub key: KeyLayout,
    /// For guards of two words.
    pub second_key: Option<KeyLayout>,
    pub handlers: Arc<Handlers>,
    /// The address that fields' offsets count from.
    pub field_base: Path,
    pub registers: Registers,
    pub tables: TableLayout,
    /// The processor is slow on a jump at a 32-byte boundary.
    pub has_jump_erratum: bool,
}

impl Layout {
    /// The first argument is the key, and there are no tables.
    pub fn bare(registers: Registers) -> Layout {
        let path = Path { argument: 0, steps: Vec::new() };
        Layout {
            key: KeyLayout { immediates: Vec::new(), path: path.clone() },
            second_key: None,
            handlers: Arc::default(),
            field_base: path,
            has_jump_erratum: false,
            registers,
            tables: TableLayout {
                class: Vec::new(),
                vtable: None,
                itable: None,
                slot: SlotLayout::Code,
            },
        }
    }
}

/// The address of a 64-bit call counter. Stubs add to it without an atomic operation.
pub type Counter = std::num::NonZeroU64;

/// One compare and its way out. The C header reads it, as `picache_cached`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct CachedCase {
    pub key: Keys,
    pub action: Action,
    pub counter: Option<Counter>,
}

/// What happens when no guard matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Otherwise {
    Miss,
    /// A bound site. With no guards in front, the receiver is not looked at.
    Action(Action),
    /// `route` first, unless the receiver is an immediate; then the selector's table; then a miss.
    Megamorphic(Route),
}

/// A site's dispatch. Equal plans of one family can share a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan<'a> {
    /// Distinct keys, likeliest first.
    pub guards: &'a [CachedCase],
    pub otherwise: Otherwise,
    /// Counts the calls that `otherwise` serves. A miss is not counted here.
    pub remainder: Option<Counter>,
}

impl Plan<'_> {
    /// Every call misses, so a miss entry can stand for the stub.
    #[inline]
    pub fn always_misses(&self) -> bool {
        self.guards.is_empty() && self.otherwise == Otherwise::Miss
    }

    /// The code that every call goes to untouched, so that the callee can stand for the stub.
    #[inline]
    pub fn sole_callee(&self) -> Option<u64> {
        match (self.guards, self.otherwise, self.remainder) {
            ([], Otherwise::Action(action), None) => action.callee(),
            _ => None,
        }
    }

    /// The key and callee of a plan that one guard, falling through into that callee, can serve.
    #[inline]
    pub fn sole_guard(&self) -> Option<(Keys, u64)> {
        match (self.guards, self.otherwise) {
            (&[CachedCase { key, action, counter: None }], Otherwise::Miss) => {
                Some((key, action.callee()?))
            }
            _ => None,
        }
    }

    pub fn counts(&self) -> bool {
        self.remainder.is_some() || self.guards.iter().any(|guard| guard.counter.is_some())
    }

    /// What an inline slot would hold, if the plan has only one way out and counts nothing.
    pub fn sole_case(&self) -> Option<InlineCase> {
        match (self.guards, self.otherwise, self.remainder) {
            (&[CachedCase { key, action, counter: None }], Otherwise::Miss, _) => {
                Some(InlineCase { key: Some(key), action })
            }
            ([], Otherwise::Action(action), None) => Some(InlineCase { key: None, action }),
            _ => None,
        }
    }
}

/// The body of an inline slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InlineCase {
    /// `None` for a bound site, which has no guard.
    pub key: Option<Keys>,
    pub action: Action,
}

/// Which receivers a slot's guard admits, if its key is one that immediates have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admits {
    /// The immediates, and any object whose class has the same key.
    WholeKey,
    /// Such an object takes the call. This guard loads no class, and so is shorter.
    OnlyImmediates,
}

/// Where a slot's call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    At(u64),
    /// It is the next instruction, so a hit must step over it.
    Next,
}

impl Fallback {
    pub fn address(self) -> Option<u64> {
        if let Fallback::At(address) = self { Some(address) } else { None }
    }
}

/// Where a handler's own code finds its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandSource {
    /// In a table's record, whose address is in the backend's `origin_register`.
    InRecord,
    /// Where the backend's `hand_over` leaves them.
    ByMiss,
}

/// Where a miss finds its *origin*, the address just past the patched word, which names the site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// The patched word is a call's, so the origin is the return address.
    ReturnAddress,
    /// The patched word is a thunk's, which left the origin in a scratch register.
    Register,
}

/// A piece of code that a backend can generate. Addresses of our own code are in branch range of
/// it; the trampoline and the VM's code may be anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routine<'a> {
    /// Carries out `plan`, or jumps to `miss` with the arguments and the origin intact. It is only
    /// reached by direct branches. `tables` are tried last before the miss. Unless the plan is
    /// megamorphic they have no immediate's key, and count nothing.
    Stub { plan: Plan<'a>, tables: &'a [Probe], origin: Origin, miss: u64 },
    /// Computes the keys, so that a bad receiver faults in generated code, and enters `trampoline`
    /// with the first, the origin and `context`. It is only reached by direct branches.
    MissEntry { origin: Origin, context: u64, trampoline: u64 },
    /// A landing pad, and `program` for any operands.
    Handler { program: &'a CheckedProgram, given: OperandSource },
    /// A landing pad, a load of the origin, and a patchable jump that starts out going to `miss`.
    Thunk { miss: u64 },
    /// An inline slot's body, which is part of the VM's function. It carries out `case`, whose handler
    /// returns, and goes on; or it jumps to `fallback` with the arguments intact. With no case it is empty.
    Slot { case: Option<InlineCase>, admits: Admits, fallback: Fallback },
}
