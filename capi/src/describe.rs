//! Keys, conventions and tables.

use picache::{Convention, Key, Register, Tables};

use crate::pointer::array;
use crate::sized::Growable;
use crate::status::*;

/// The receiver is the integer argument at index `a`. Only as the first step; the default is 0.
pub const PICACHE_STEP_ARG: u32 = 1;
/// Receivers with `(receiver & a) == b` have `key`.
pub const PICACHE_STEP_IMMEDIATE: u32 = 2;
/// Receivers with `(receiver & a) != b` have `key`.
pub const PICACHE_STEP_IMMEDIATE_UNLESS: u32 = 3;
/// Receivers from `a` to `b` inclusive, compared as unsigned, have `key`.
pub const PICACHE_STEP_IMMEDIATE_RANGE: u32 = 4;
/// The zero receiver has `key`.
pub const PICACHE_STEP_NULL: u32 = 5;
/// Keeps the bits in `a`.
pub const PICACHE_STEP_MASK: u32 = 6;
/// Adds `a`, wrapping.
pub const PICACHE_STEP_OFFSET: u32 = 7;
/// Shifts right by `a` bits, filling with zeros.
pub const PICACHE_STEP_SHIFT_RIGHT: u32 = 8;
/// Loads 32 bits from `a` bytes past the word so far. `a` is an int32_t, sign-extended.
pub const PICACHE_STEP_LOAD32: u32 = 9;
/// Loads 64 bits likewise.
pub const PICACHE_STEP_LOAD64: u32 = 10;

/// One step from a receiver to its key. Its layout is final.
///
/// Up to 8 tests for immediates come first, then up to 8 other steps, 2 of them loads.
#[repr(C)]
pub struct picache_step {
    /// One of PICACHE_STEP_*.
    pub kind: u32,
    /// Zero.
    pub reserved: u32,
    pub a: u64,
    pub b: u64,
    pub key: u64,
}

pub(crate) fn key(steps: &[picache_step]) -> Result<Key> {
    let add = |so_far: Key, (index, &picache_step { kind, reserved, a, b, key })| {
        let offset = || narrow("a load's offset", a as i64);
        Ok(match kind {
            _ if reserved != 0 => return Err(invalid("a step's `reserved` is not zero")),
            PICACHE_STEP_ARG if index == 0 => Key::arg(narrow("an argument's index", a)?),
            PICACHE_STEP_ARG => {
                return Err(fail(
                    PICACHE_ERROR_INVALID_KEY,
                    "invalid key: its argument must come first",
                ));
            }
            PICACHE_STEP_IMMEDIATE => so_far.immediate(a, b, key),
            PICACHE_STEP_IMMEDIATE_UNLESS => so_far.immediate_unless(a, b, key),
            PICACHE_STEP_IMMEDIATE_RANGE => so_far.immediate_range(a..=b, key),
            PICACHE_STEP_NULL => so_far.null(key),
            PICACHE_STEP_MASK => so_far.mask(a),
            PICACHE_STEP_OFFSET => so_far.offset(a as i64),
            PICACHE_STEP_SHIFT_RIGHT => so_far.shift_right(narrow("a shift", a)?),
            PICACHE_STEP_LOAD32 => so_far.load32(offset()?),
            PICACHE_STEP_LOAD64 => so_far.load64(offset()?),
            _ => return Err(unknown("kind of step", kind)),
        })
    };
    steps.iter().enumerate().try_fold(Key::arg(0), add)
}

/// As in the C convention: the data word in r10 or x9, the result in rax or x0.
pub const PICACHE_IN_DEFAULT: u32 = 0;
/// In the register with the given number.
pub const PICACHE_IN_REGISTER: u32 = 1;
/// In place of the integer argument with the given index. Only for the data word.
pub const PICACHE_IN_ARG: u32 = 2;

/// How a family's calls differ from the platform's C convention.
///
/// Registers go by the numbers that instructions encode: on x86-64, 0 to 15 for rax, rcx, rdx,
/// rbx, rsp, rbp, rsi, rdi and r8 to r15; on aarch64, n for xn.
#[repr(C)]
pub struct picache_convention {
    pub size: usize,
    /// The registers that carry integer arguments, in order. None for the default.
    pub arguments: *const u8,
    pub arguments_len: usize,
    /// The registers that stubs may destroy. None for the default: r10 and r11, or x9 to x17.
    pub scratch: *const u8,
    pub scratch_len: usize,
    /// Where the word of PICACHE_ACTION_CALL_WITH goes: one of PICACHE_IN_*, and its number.
    pub data_in: u32,
    pub data: u32,
    /// Where constants and fields are returned, likewise.
    pub result_in: u32,
    pub result: u32,
    /// Every caller has `tags[i]` in `tag_registers[i]`, which has no other role. A key's tests for
    /// immediates use it in place of that constant: a mask, a tag, or the first word past a range.
    pub tag_registers: *const u8,
    pub tags: *const u64,
    pub tags_len: usize,
}

// SAFETY: integers and pointers after `size`, with no padding.
unsafe impl Growable for picache_convention {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, tag_registers);
}

impl picache_convention {
    /// # Safety
    /// The arrays are as long as it says.
    pub(crate) unsafe fn convert(&self) -> Result<Convention> {
        let list = |name, numbers, len| -> Result<Vec<Register>> {
            // SAFETY: the caller vouches for the array.
            Ok(unsafe { array(name, numbers, len) }?.iter().copied().map(Register::new).collect())
        };
        let register = |number| narrow("a register's number", number).map(Register::new);
        let mut convention = Convention::c();
        if self.arguments_len > 0 {
            let arguments = list("arguments", self.arguments, self.arguments_len)?;
            convention = convention.arguments(&arguments);
        }
        if self.scratch_len > 0 {
            convention = convention.scratch(&list("scratch", self.scratch, self.scratch_len)?);
        }
        // SAFETY: the caller vouches for the array.
        let tags = unsafe { array("tags", self.tags, self.tags_len) }?;
        let holders = list("tag_registers", self.tag_registers, self.tags_len)?;
        convention =
            holders.into_iter().zip(tags).fold(convention, |it, (at, &tag)| it.tag_in(at, tag));
        convention = match self.data_in {
            PICACHE_IN_DEFAULT => convention,
            PICACHE_IN_REGISTER => convention.data_in(register(self.data)?),
            PICACHE_IN_ARG => convention.data_in_arg(self.data as usize),
            other => return Err(unknown("place for the data word", other)),
        };
        match self.result_in {
            PICACHE_IN_DEFAULT => Ok(convention),
            PICACHE_IN_REGISTER => Ok(convention.result_in(register(self.result)?)),
            other => Err(unknown("place for the result", other)),
        }
    }
}

/// The key is the class's address.
pub const PICACHE_CLASSES_DIRECT: u32 = 0;
/// The class is at `class_base + (key << class_shift)`.
pub const PICACHE_CLASSES_COMPRESSED: u32 = 1;
/// The key indexes an array of class pointers at `class_base`, which never moves.
pub const PICACHE_CLASSES_ARRAY: u32 = 2;

/// Classes have no such table.
pub const PICACHE_TABLE_NONE: u32 = 0;
/// The table starts at its offset in the class.
pub const PICACHE_TABLE_INLINE: u32 = 1;
/// The class holds a pointer, and the table starts at its offset past that.
pub const PICACHE_TABLE_BEHIND: u32 = 2;

/// An itable row leads to its slots by an unsigned 32-bit offset from the class.
pub const PICACHE_TABLES_ITABLE_OFFSETS32: u32 = 1;
/// A slot points to a method record, which has the pointer to its code at `record_code`.
pub const PICACHE_TABLES_METHOD_RECORDS: u32 = 2;
/// The method record's address is passed to its code as the data word.
pub const PICACHE_TABLES_PASS_RECORD: u32 = 4;

/// The VM's own vtables and itables, which megamorphic stubs read. A slot is 8 bytes. An immediate,
/// a null table, slot or code pointer and a missing interface all go to the hashed table instead.
#[repr(C)]
pub struct picache_tables {
    pub size: usize,
    pub class_base: u64,
    /// One of PICACHE_CLASSES_*.
    pub classes: u32,
    pub class_shift: u32,
    /// One of PICACHE_TABLE_*.
    pub vtable: u32,
    /// For PICACHE_TABLE_BEHIND, where in the class the pointer is.
    pub vtable_pointer: i32,
    pub vtable_offset: i32,
    /// As for the vtable. A row holds a 64-bit interface word and a pointer to that interface's
    /// slots, and a zero interface word ends the list.
    pub itable: u32,
    pub itable_pointer: i32,
    pub itable_offset: i32,
    /// The bytes between rows, and where in a row its words are. All zero means 16, 0 and 8.
    pub row_stride: u32,
    pub row_interface: u32,
    pub row_slots: u32,
    pub record_code: i32,
    /// Any of PICACHE_TABLES_*.
    pub flags: u32,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: integers after `size`, with no padding.
unsafe impl Growable for picache_tables {}

impl picache_tables {
    pub(crate) fn convert(&self) -> Result<Tables> {
        let known = PICACHE_TABLES_ITABLE_OFFSETS32
            | PICACHE_TABLES_METHOD_RECORDS
            | PICACHE_TABLES_PASS_RECORD;
        let has = flags("tables", self.flags, known)?;
        let mut tables = Tables::new();
        tables = match self.classes {
            _ if self.reserved != 0 => return Err(invalid("`tables->reserved` is not zero")),
            PICACHE_CLASSES_DIRECT => tables,
            PICACHE_CLASSES_COMPRESSED => {
                tables.compressed_classes(self.class_base, self.class_shift)
            }
            PICACHE_CLASSES_ARRAY => tables.class_array(self.class_base),
            other => return Err(unknown("way to find classes", other)),
        };
        tables = match self.vtable {
            PICACHE_TABLE_NONE => tables,
            PICACHE_TABLE_INLINE => tables.vtable_inline(self.vtable_offset),
            PICACHE_TABLE_BEHIND => tables.vtable_behind(self.vtable_pointer, self.vtable_offset),
            other => return Err(unknown("place for a vtable", other)),
        };
        tables = match self.itable {
            PICACHE_TABLE_NONE => tables,
            PICACHE_TABLE_INLINE => tables.itable_inline(self.itable_offset),
            PICACHE_TABLE_BEHIND => tables.itable_behind(self.itable_pointer, self.itable_offset),
            other => return Err(unknown("place for an itable", other)),
        };
        if [self.row_stride, self.row_interface, self.row_slots] != [0; 3] {
            tables = tables.itable_rows(
                narrow("`row_stride`", self.row_stride)?,
                narrow("`row_interface`", self.row_interface)?,
                narrow("`row_slots`", self.row_slots)?,
            );
        }
        if has(PICACHE_TABLES_ITABLE_OFFSETS32) {
            tables = tables.itable_offsets32();
        }
        if has(PICACHE_TABLES_METHOD_RECORDS) {
            tables = tables.method_records(self.record_code);
        }
        Ok(if has(PICACHE_TABLES_PASS_RECORD) { tables.pass_record() } else { tables })
    }
}
