//! Converts a family's description of the VM: the steps to a key, the calling convention, and the
//! layout of vtables and itables.

use picache::{Convention, Key, Register, Tables};

use crate::number::{Flags, check_reserved, narrow};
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
/// The steps so far give the object's kind, and objects of any kind but `a` have `key`. For the rest,
/// the steps that follow start again from the receiver, and so may load a field that only this kind
/// has. An object's kind must not change while another thread can reach it.
pub const PICACHE_STEP_REQUIRE: u32 = 11;

/// One step from a receiver to its key. Its layout is final. Write one with a macro, such as
/// PICACHE_KEY_LOAD64(8).
///
/// Up to 8 tests for immediates come first, then up to 8 other steps, 2 of them loads. One
/// PICACHE_STEP_REQUIRE, which counts as a test, may be followed by as many steps again.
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

/// Converts a caller's steps to a key. The key starts from argument 0, unless the first step names
/// another argument.
pub(crate) fn convert_key(steps: &[picache_step]) -> Result<Key> {
    let mut key = Key::arg(0);
    for (index, step) in steps.iter().enumerate() {
        check_reserved("a step's `reserved`", step.reserved)?;
        if step.kind == PICACHE_STEP_ARG && index > 0 {
            let message = "invalid key: its argument must come first";
            return Err(fail(PICACHE_ERROR_INVALID_KEY, message));
        }
        key = add_step(key, step)?;
    }
    Ok(key)
}

/// Adds one step to the end of a key.
fn add_step(so_far: Key, step: &picache_step) -> Result<Key> {
    let &picache_step { kind, a, b, key, .. } = step;
    Ok(match kind {
        PICACHE_STEP_ARG => Key::arg(narrow("an argument's index", a)?),
        PICACHE_STEP_IMMEDIATE => so_far.immediate(a, b, key),
        PICACHE_STEP_IMMEDIATE_UNLESS => so_far.immediate_unless(a, b, key),
        PICACHE_STEP_IMMEDIATE_RANGE => so_far.immediate_range(a..=b, key),
        PICACHE_STEP_NULL => so_far.null(key),
        PICACHE_STEP_MASK => so_far.mask(a),
        PICACHE_STEP_OFFSET => so_far.offset(a as i64),
        PICACHE_STEP_SHIFT_RIGHT => so_far.shift_right(narrow("a shift", a)?),
        PICACHE_STEP_LOAD32 => so_far.load32(narrow("a load's offset", a as i64)?),
        PICACHE_STEP_LOAD64 => so_far.load64(narrow("a load's offset", a as i64)?),
        PICACHE_STEP_REQUIRE => so_far.require(a, key),
        _ => return Err(unknown("kind of step", kind)),
    })
}

/// The default place. For a family, the data word is in r10 or x9, the result is in rax or x0, and no
/// register holds a base. For an inline slot, the result is where its family has it.
pub const PICACHE_IN_DEFAULT: u32 = 0;
/// In the register with the given number.
pub const PICACHE_IN_REGISTER: u32 = 1;
/// In place of the integer argument with the given index. Only for the data word.
pub const PICACHE_IN_ARG: u32 = 2;

/// How a family's calls differ from the platform's C convention.
///
/// Registers go by the numbers that instructions encode. Each has a name, such as PICACHE_RDI on x86-64
/// and PICACHE_X0 on aarch64.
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
    /// So does a handler, if the constant has more than 32 bits.
    pub tag_registers: *const u8,
    pub tags: *const u64,
    pub tags_len: usize,
    /// PICACHE_IN_REGISTER if every caller has `base_address` in the register `base`, which has no
    /// other role: the base of compressed pointers, say. By default there is no such register.
    ///
    /// Code adds the register where it would build a constant within 2 GiB of that address: a
    /// PICACHE_STEP_OFFSET, the base of compressed classes, or the address of a callee or of a hashed
    /// table.
    pub base_in: u32,
    pub base: u32,
    pub base_address: u64,
}

// SAFETY: `size` comes first, and the other fields are integers and raw pointers.
unsafe impl Growable for picache_convention {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, tag_registers);
}

impl picache_convention {
    /// Converts the convention to that of the Rust API.
    ///
    /// # Safety
    /// Each of the four arrays is null or has as many items as its length field says.
    pub(crate) unsafe fn convert(&self) -> Result<Convention> {
        // SAFETY: `arguments` is null or has `arguments_len` items.
        let arguments = unsafe { array("arguments", self.arguments, self.arguments_len) }?;
        // SAFETY: `scratch` is null or has `scratch_len` items.
        let scratch = unsafe { array("scratch", self.scratch, self.scratch_len) }?;
        // SAFETY: `tags` is null or has `tags_len` items.
        let tags = unsafe { array("tags", self.tags, self.tags_len) }?;
        // SAFETY: `tag_registers` is null or has `tags_len` items too.
        let tag_registers = unsafe { array("tag_registers", self.tag_registers, self.tags_len) }?;

        let mut convention = Convention::c();
        if !arguments.is_empty() {
            convention = convention.arguments(&registers(arguments));
        }
        if !scratch.is_empty() {
            convention = convention.scratch(&registers(scratch));
        }
        for (&number, &tag) in tag_registers.iter().zip(tags) {
            convention = convention.tag_in(Register::new(number), tag);
        }
        convention = match self.data_in {
            PICACHE_IN_DEFAULT => convention,
            PICACHE_IN_REGISTER => convention.data_in(register(self.data)?),
            PICACHE_IN_ARG => convention.data_in_arg(self.data as usize),
            other => return Err(unknown("place for the data word", other)),
        };
        if let Some(result) =
            optional_register("place for the result", self.result_in, self.result)?
        {
            convention = convention.result_in(result);
        }
        if let Some(base) = optional_register("place for the base", self.base_in, self.base)? {
            convention = convention.base_in(base, self.base_address);
        }
        Ok(convention)
    }
}

/// The register that a pair of fields names, or `None` for the default. It takes two fields because
/// zero is a register's number. `place` is one of PICACHE_IN_*, and `what` names it in a message.
pub(crate) fn optional_register(what: &str, place: u32, number: u32) -> Result<Option<Register>> {
    match place {
        PICACHE_IN_DEFAULT => Ok(None),
        PICACHE_IN_REGISTER => Ok(Some(register(number)?)),
        other => Err(unknown(what, other)),
    }
}

/// The register with this number. Whether the processor has it is checked by the Rust API.
fn register(number: u32) -> Result<Register> {
    Ok(Register::new(narrow("a register's number", number)?))
}

/// The registers with these numbers, in order.
pub(crate) fn registers(numbers: &[u8]) -> Vec<Register> {
    numbers.iter().copied().map(Register::new).collect()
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

/// An itable row leads to its itable slots by an unsigned 32-bit offset from the class.
pub const PICACHE_TABLES_ITABLE_OFFSETS32: u32 = 1;
/// A vtable slot or itable slot points to a method record, which has the pointer to its code at
/// `record_code`.
pub const PICACHE_TABLES_METHOD_RECORDS: u32 = 2;
/// The method record's address is passed to its code as the data word.
pub const PICACHE_TABLES_PASS_RECORD: u32 = 4;

const TABLES_FLAGS: u32 =
    PICACHE_TABLES_ITABLE_OFFSETS32 | PICACHE_TABLES_METHOD_RECORDS | PICACHE_TABLES_PASS_RECORD;

/// The VM's own vtables and itables, which megamorphic stubs read. A vtable slot or itable slot is
/// 8 bytes. A call goes to the hashed table instead if its receiver is an immediate, its interface is
/// missing, or it meets a null pointer on the way to the code.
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
    /// itable slots, and a zero interface word ends the list.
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

// SAFETY: `size` comes first, and the other fields are integers.
unsafe impl Growable for picache_tables {}

impl picache_tables {
    /// Converts the description to that of the Rust API.
    pub(crate) fn convert(&self) -> Result<Tables> {
        let flags = Flags::new("tables", self.flags, TABLES_FLAGS)?;
        check_reserved("`tables->reserved`", self.reserved)?;
        let mut tables = Tables::new();
        tables = self.with_classes(tables)?;
        tables = self.with_vtable(tables)?;
        tables = self.with_itable(tables)?;
        if flags.has(PICACHE_TABLES_ITABLE_OFFSETS32) {
            tables = tables.itable_offsets32();
        }
        if flags.has(PICACHE_TABLES_METHOD_RECORDS) {
            tables = tables.method_records(self.record_code);
        }
        if flags.has(PICACHE_TABLES_PASS_RECORD) {
            tables = tables.pass_record();
        }
        Ok(tables)
    }

    /// Adds how a key leads to its class.
    fn with_classes(&self, tables: Tables) -> Result<Tables> {
        match self.classes {
            PICACHE_CLASSES_DIRECT => Ok(tables),
            PICACHE_CLASSES_COMPRESSED => {
                Ok(tables.compressed_classes(self.class_base, self.class_shift))
            }
            PICACHE_CLASSES_ARRAY => Ok(tables.class_array(self.class_base)),
            other => Err(unknown("way to find classes", other)),
        }
    }

    /// Adds where a class has its vtable.
    fn with_vtable(&self, tables: Tables) -> Result<Tables> {
        match self.vtable {
            PICACHE_TABLE_NONE => Ok(tables),
            PICACHE_TABLE_INLINE => Ok(tables.vtable_inline(self.vtable_offset)),
            PICACHE_TABLE_BEHIND => {
                Ok(tables.vtable_behind(self.vtable_pointer, self.vtable_offset))
            }
            other => Err(unknown("place for a vtable", other)),
        }
    }

    /// Adds where a class has its itable, and the layout of the itable's rows.
    fn with_itable(&self, tables: Tables) -> Result<Tables> {
        let tables = match self.itable {
            PICACHE_TABLE_NONE => tables,
            PICACHE_TABLE_INLINE => tables.itable_inline(self.itable_offset),
            PICACHE_TABLE_BEHIND => tables.itable_behind(self.itable_pointer, self.itable_offset),
            other => return Err(unknown("place for an itable", other)),
        };
        let has_default_rows =
            self.row_stride == 0 && self.row_interface == 0 && self.row_slots == 0;
        if has_default_rows {
            return Ok(tables);
        }
        Ok(tables.itable_rows(
            narrow("`row_stride`", self.row_stride)?,
            narrow("`row_interface`", self.row_interface)?,
            narrow("`row_slots`", self.row_slots)?,
        ))
    }
}
