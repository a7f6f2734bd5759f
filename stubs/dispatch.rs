//! The VM's vtables and itables, which megamorphic stubs read.

use super::key::Step;

/// Slots in a vtable or an interface's method table are this far apart.
pub const VTABLE_SLOT_BYTES: u64 = 8;

/// The largest slot number, chosen so that its byte offset fits any displacement's arithmetic.
pub const MAX_SLOT: u32 = (1 << 24) - 1;

/// Where a table starts, given its class's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TablePlace {
    /// At `class + offset`.
    Inline { offset: i32 },
    /// At `*(class + pointer) + offset`. A null pointer means that the class has no table.
    Behind { pointer: i32, offset: i32 },
}

/// A list of rows, ended by one whose 64-bit interface word is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ItableLayout {
    pub place: TablePlace,
    pub stride: u16,
    /// Offset of the interface word in a row.
    pub interface: u16,
    /// Offset in a row of the word that leads to the interface's slots.
    pub methods: u16,
    /// That word is an unsigned 32-bit offset from the class, rather than a 64-bit pointer.
    pub relative: bool,
}

/// What a non-null slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotLayout {
    Code,
    /// A pointer to a record with its code at `code`, which may be null too. With `as_data` the
    /// record's address is the call's data word.
    Record {
        code: i32,
        as_data: bool,
    },
}

/// The VM's own tables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableLayout {
    /// From a key that was not an immediate's to its class's address.
    pub class: Vec<Step>,
    pub vtable: Option<TablePlace>,
    pub itable: Option<ItableLayout>,
    pub slot: SlotLayout,
}

/// Which of the VM's tables a megamorphic stub tries before the hashed table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// None: straight to the hashed table.
    Hashed,
    /// None, and the hashed table is asked for this key instead of the receiver's.
    FixedKey(u64),
    Vtable {
        slot: u32,
    },
    /// `interface` is not zero.
    Itable {
        interface: u64,
        slot: u32,
    },
}
