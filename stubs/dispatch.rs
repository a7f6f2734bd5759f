//! The layout of the VM's vtables and itables, which megamorphic stubs read.
//!
//! ```text
//! key ──▶ class ──▶ vtable ────────────────────────────▶ vtable slot ──▶ code, or method record
//!              └──▶ itable ──▶ the row of an interface ──▶ itable slot ──▶ code, or method record
//! ```

use super::key::Step;

/// The size of a vtable slot, and of an itable slot.
pub const VTABLE_SLOT_BYTES: u64 = 8;

/// The highest number of a vtable slot or an itable slot. It is low enough that the offset in bytes
/// can be added to other offsets with no overflow.
pub const MAX_VTABLE_SLOT: u32 = (1 << 24) - 1;

/// Where a vtable or an itable starts, given the address of its class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TablePlace {
    /// The table is at `class + offset`.
    Inline { offset: i32 },
    /// The table is at `*(class + pointer) + offset`. A null pointer means that the class has no
    /// table.
    Behind { pointer: i32, offset: i32 },
}

/// The layout of an itable, which has a row for each interface that a class implements. A row whose
/// 64-bit interface word is zero ends the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ItableLayout {
    pub place: TablePlace,
    /// The distance in bytes from one row to the next.
    pub stride: u16,
    /// The offset in a row of the word that names the interface.
    pub interface: u16,
    /// The offset in a row of the value that leads to the interface's itable slots.
    pub methods: u16,
    /// Whether that value is an unsigned 32-bit offset from the class, rather than a 64-bit
    /// pointer.
    pub relative: bool,
}

/// What a vtable slot or an itable slot holds, when it is not null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VtableSlotLayout {
    /// The address of the method's code.
    Code,
    /// A pointer to the VM's *method record*, which has the address of the code at the offset
    /// `code`. That address may be null too. With `as_data`, the call gets the method record's
    /// address as its data word.
    Record { code: i32, as_data: bool },
}

/// The layout of all the VM's own dispatch tables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableLayout {
    /// The steps from an object's key to the address of its class.
    pub class: Vec<Step>,
    pub vtable: Option<TablePlace>,
    pub itable: Option<ItableLayout>,
    pub slot: VtableSlotLayout,
}

impl TableLayout {
    /// Whether `route` names a vtable or an itable, and the VM has described one.
    pub fn has_table_for(&self, route: Route) -> bool {
        match route {
            Route::Hashed | Route::FixedKey(_) => false,
            Route::Vtable { .. } => self.vtable.is_some(),
            Route::Itable { .. } => self.itable.is_some(),
        }
    }
}

/// Which of the VM's tables a megamorphic stub tries before the hashed table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// The stub goes straight to the hashed table.
    Hashed,
    /// The stub goes straight to the hashed table, and looks for this key instead of the
    /// receiver's.
    FixedKey(u64),
    /// The stub tries this vtable slot.
    Vtable { slot: u32 },
    /// The stub tries this itable slot of `interface`, which is never zero.
    Itable { interface: u64, slot: u32 },
}
