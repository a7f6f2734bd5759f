//! Where the VM keeps its vtables and itables.

use crate::error::Error;
use crate::stubs::dispatch::{ItableLayout, TableLayout, TablePlace, VtableSlotLayout};
use crate::stubs::key::{Step, Width};

/// The VM's own vtables and itables, which megamorphic stubs read.
///
/// By default the key is the class's address, and a slot is 8 bytes that point to code. An
/// immediate receiver, a null table, slot or code pointer and a missing interface all fall
/// through to the hashed table, and so to the resolver.
///
/// While calls run, the VM may replace any pointer with one release store. It must not change
/// the rows of an itable that a call can reach: build a new one.
///
/// ```
/// # use picache::Tables;
/// # let class_space = 0x8_0000_0000;
/// // As C++ compilers lay it out: the key is the vtable.
/// let itanium = Tables::new().vtable_inline(0);
/// // Compressed class words, method records, and itable rows with 32-bit offsets.
/// let jvm = Tables::new()
///     .compressed_classes(class_space, 3)
///     .vtable_inline(0x1c0)
///     .itable_behind(0x40, 0)
///     .itable_offsets32()
///     .method_records(0x48);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Tables {
    /// The steps from a key to the address of its class.
    class: Vec<Step>,
    vtable: Option<TablePlace>,
    itable: Option<TablePlace>,
    row: ItableRow,
    /// A row leads to its slots by a 32-bit offset from the class.
    relative: bool,
    /// If slots point to method records, the offset in a record of the pointer to its code.
    record_code: Option<i32>,
    pass_record: bool,
}

/// The length of an itable's row, and the offsets of its two words.
#[derive(Clone, Copy, Debug)]
struct ItableRow {
    stride: u16,
    interface: u16,
    slots: u16,
}

impl Default for Tables {
    fn default() -> Tables {
        Tables::new()
    }
}

impl Tables {
    /// No tables: every megamorphic site is hashed.
    pub fn new() -> Tables {
        Tables {
            class: Vec::new(),
            vtable: None,
            itable: None,
            row: ItableRow { stride: 16, interface: 0, slots: 8 },
            relative: false,
            record_code: None,
            pass_record: false,
        }
    }

    /// The class is at `base + (key << shift)`.
    pub fn compressed_classes(self, base: u64, shift: u32) -> Tables {
        let shift = u8::try_from(shift).unwrap_or(u8::MAX);
        Tables { class: vec![Step::ShiftLeft(shift), Step::Add(base)], ..self }
    }

    /// The key indexes an array of class pointers at `address`, which never moves. The
    /// element for a receiver's key is never null.
    pub fn class_array(self, address: u64) -> Tables {
        let mut tables = self.compressed_classes(address, 3);
        tables.class.push(Step::Load { width: Width::Bits64, offset: 0 });
        tables
    }

    /// Slot 0 of the vtable is at `offset` in the class.
    pub fn vtable_inline(self, offset: i32) -> Tables {
        Tables { vtable: Some(TablePlace::Inline { offset }), ..self }
    }

    /// The class has a pointer at `pointer`, and slot 0 of the vtable is `offset` bytes past it.
    pub fn vtable_behind(self, pointer: i32, offset: i32) -> Tables {
        Tables { vtable: Some(TablePlace::Behind { pointer, offset }), ..self }
    }

    /// The itable's first row is at `offset` in the class.
    ///
    /// A row holds a 64-bit interface word and a pointer to that interface's slots. A row whose
    /// interface word is zero ends the list.
    pub fn itable_inline(self, offset: i32) -> Tables {
        Tables { itable: Some(TablePlace::Inline { offset }), ..self }
    }

    /// The class has a pointer at `pointer`, and the itable's first row is `offset` bytes past it.
    pub fn itable_behind(self, pointer: i32, offset: i32) -> Tables {
        Tables { itable: Some(TablePlace::Behind { pointer, offset }), ..self }
    }

    /// Rows are `stride` bytes apart, with the interface word and the pointer to the slots at
    /// these offsets. The default is 16, 0 and 8.
    pub fn itable_rows(self, stride: u16, interface: u16, slots: u16) -> Tables {
        Tables { row: ItableRow { stride, interface, slots }, ..self }
    }

    /// A row leads to its slots by an unsigned 32-bit offset from the class, not by a pointer.
    pub fn itable_offsets32(self) -> Tables {
        Tables { relative: true, ..self }
    }

    /// A slot points to a method record, which has the pointer to its code at `code`.
    pub fn method_records(self, code: i32) -> Tables {
        Tables { record_code: Some(code), ..self }
    }

    /// The method record's address is passed to its code as the data word.
    pub fn pass_record(self) -> Tables {
        Tables { pass_record: true, ..self }
    }

    /// Checks the description, and gives it in the form that stubs are made from.
    pub(super) fn layout(&self) -> Result<TableLayout, Error> {
        let refuse = |why| Err(Error::InvalidTables { why });
        if matches!(self.class.first(), Some(Step::ShiftLeft(64..))) {
            return refuse("the shift of a compressed class must be below 64");
        }
        let ItableRow { stride, interface, slots: methods } = self.row;
        let interface_end = u32::from(interface) + 8;
        let methods_end = u32::from(methods) + if self.relative { 4 } else { 8 };
        if interface_end.max(methods_end) > stride.into() {
            return refuse("an itable row's words do not fit its stride");
        }
        if u32::from(interface) < methods_end && u32::from(methods) < interface_end {
            return refuse("an itable row's words overlap");
        }
        let slot = match self.record_code {
            Some(code) => VtableSlotLayout::Record { code, as_data: self.pass_record },
            None if self.pass_record => return refuse("slots hold code, so there is no record"),
            None => VtableSlotLayout::Code,
        };
        let relative = self.relative;
        let itable =
            self.itable.map(|place| ItableLayout { place, stride, interface, methods, relative });
        Ok(TableLayout { class: self.class.clone(), vtable: self.vtable, itable, slot })
    }
}
