//! Whole stubs.

use super::action::Exit;
use super::dispatch::{Route, SlotLayout, TableLayout};
use super::key::{KeyLayout, Path, Width};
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
    pub parking: Parking,
}

/// Where an ABI lets code with no frame keep what its scratch registers have no room for. An ISA
/// with registers to spare uses none of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parking {
    /// All are offsets from the stack pointer.
    pub origin: i32,
    pub key: i32,
    pub context: i32,
    /// Holds one value for a few instructions.
    pub spill: i32,
}

/// What all stubs of one family have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub key: KeyLayout,
    /// The address that [`Exit::Field`] offsets count from.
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

/// One compare and its way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    pub key: u64,
    pub exit: Exit,
    pub counter: Option<Counter>,
}

/// What happens when no guard matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Otherwise {
    Miss,
    /// A bound site. With no guards in front, the receiver is not looked at.
    Exit(Exit),
    /// `route` first, unless the receiver is an immediate; then the selector's table; then a miss.
    Megamorphic(Route),
}

/// A site's dispatch. Equal plans of one family can share a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan<'a> {
    /// Distinct keys, likeliest first.
    pub guards: &'a [Guard],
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
            ([], Otherwise::Exit(Exit::Call { code }), None) => Some(code),
            _ => None,
        }
    }

    /// The key and callee of a plan that one guard, falling through into that callee, can serve.
    #[inline]
    pub fn sole_guard(&self) -> Option<(u64, u64)> {
        match (self.guards, self.otherwise) {
            (&[Guard { key, exit: Exit::Call { code }, counter: None }], Otherwise::Miss) => {
                Some((key, code))
            }
            _ => None,
        }
    }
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
    /// Computes the key, so that a bad receiver faults in generated code, and enters `trampoline`
    /// with it, the origin and `context`. It is only reached by direct branches.
    MissEntry { origin: Origin, context: u64, trampoline: u64 },
    /// Finishes a miss whose answer is a field: a landing pad, then [`Exit::Field`] with the
    /// offset that the miss left in the backend's `offset_register`.
    FieldTail { width: Width },
    /// A landing pad, a load of the origin, and a patchable jump that starts out going to `miss`.
    Thunk { miss: u64 },
}
