//! Dispatch through the VM's vtables and itables.
//!
//! The key is not kept: a receiver that the tables do not serve has it loaded again.

use super::Emitter;
use super::key::Sum;
use crate::arch::chain::as_i32;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register};
use crate::arch::x86_64::encode::{Condition, Label, MachineOperand, Op, Reg, Target};
use crate::stubs::dispatch::{ItableLayout, Route, SlotLayout, TablePlace, VTABLE_SLOT_BYTES};
use crate::stubs::key::{Step, Width};
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// Leaves through the tables if they have an entry, or falls through with the key to probe for
    /// in `work`.
    pub(super) fn try_vtables(&mut self, route: Route, counter: Option<Counter>) {
        let tables = &self.layout.tables;
        let absent = self.asm.label();
        let mut needs_temp = matches!(tables.slot, SlotLayout::Record { as_data: true, .. });
        let slot_offset = |slot: u32| i64::from(slot) * VTABLE_SLOT_BYTES as i64;
        let entry = match (route, tables.vtable, tables.itable) {
            (Route::FixedKey(key), ..) => return self.asm.constant(self.work, key),
            (Route::Vtable { slot }, Some(place), _) => self
                .vtable_slot_of_compressed_class(place, slot_offset(slot))
                .unwrap_or_else(|| {
                    let class = self.class(needs_temp);
                    let slots = self.table_start(place, class, absent);
                    self.memory(slots, slot_offset(slot))
                }),
            (Route::Itable { interface, slot }, _, Some(itable)) => {
                needs_temp |= as_i32(interface).is_none();
                let class = self.class(needs_temp);
                let slots = self.find_interface(itable, class, interface, absent);
                self.memory(slots, slot_offset(slot))
            }
            _ => return self.load_key(),
        };
        self.load_unless_null(self.work, entry, absent);
        self.jump_to_method(counter, absent);
        self.asm.bind(absent);
        if needs_temp {
            self.restore_origin();
        }
        self.load_key();
    }

    /// The load of an inline vtable's slot can decode a compressed class for nothing.
    fn vtable_slot_of_compressed_class(
        &mut self,
        place: TablePlace,
        slot_offset: i64,
    ) -> Option<MachineOperand> {
        let (
            &[Step::ShiftLeft(shift @ ..=3), Step::Add(base)],
            TablePlace::Inline { offset },
            false,
        ) = (&self.layout.tables.class[..], place, self.temp_is_taken)
        else {
            return None;
        };
        let Sum { base: index, offset: addend } = self.compute_key();
        let slot = base
            .wrapping_add_signed(slot_offset + i64::from(offset) + (i64::from(addend) << shift));
        self.asm.constant(self.temp, slot);
        Some(Indexed { base: self.temp, index, scale: 1 << shift, offset: 0 })
    }

    fn class(&mut self, needs_temp: bool) -> Sum {
        if needs_temp {
            self.spill_origin();
        }
        let key = self.compute_key();
        self.follow(key, &self.layout.tables.class)
    }

    fn table_start(&mut self, place: TablePlace, class: Sum, absent: Label) -> Sum {
        match place {
            TablePlace::Inline { offset } => self.add(class, offset as u64),
            TablePlace::Behind { pointer, offset } => {
                self.load_pointer(self.work, class, pointer.into(), absent);
                Sum { base: self.work, offset }
            }
        }
    }

    /// Scans the rows with one taken branch for each that does not match.
    fn find_interface(
        &mut self,
        itable: ItableLayout,
        mut class: Sum,
        interface: u64,
        absent: Label,
    ) -> Sum {
        let row = self.work;
        let kept_class = self.temp2.map_or(self.spilled(|area| area.temporary), Register);
        if itable.relative {
            class = self.in_register(class).into();
            self.mov(kept_class, Register(class.base));
        }
        let rows = self.table_start(itable.place, class, absent);
        self.move_to_work(rows);
        let wanted = as_i32(interface).map_or(Register(self.temp), Immediate);
        if let Register(register) = wanted {
            self.asm.constant(register, interface);
        }

        let stride = i32::from(itable.stride);
        let passed = |offset: u16| Memory(row, i32::from(offset) - stride);
        let next = self.asm.label();
        self.asm.bind(next);
        self.op(Op::Add, Register(row), Immediate(stride));
        self.op(Op::Cmp, passed(itable.interface), Immediate(0));
        self.asm.jump_if(Condition::EQUAL, Target::Label(absent));
        self.op(Op::Cmp, passed(itable.interface), wanted);
        self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(next));

        if itable.relative {
            self.asm.op(Op::Mov, Width::Bits32, Register(row), passed(itable.methods));
            self.op(Op::Add, Register(row), kept_class);
        } else {
            self.load_pointer(
                row,
                row.into(),
                i64::from(itable.methods) - i64::from(stride),
                absent,
            );
        }
        row.into()
    }

    /// Calls the non-null entry in `work`.
    fn jump_to_method(&mut self, counter: Option<Counter>, absent: Label) {
        let (work, temp) = (self.work, self.temp);
        if let SlotLayout::Record { code, as_data } = self.layout.tables.slot {
            if as_data {
                return self.jump_to_method_with_record(code, counter, absent);
            }
            self.load_pointer(work, work.into(), code.into(), absent);
        }
        self.count(counter, temp);
        self.asm.jump_through(Register(work));
    }

    fn jump_to_method_with_record(&mut self, offset: i32, counter: Option<Counter>, absent: Label) {
        let data = self.layout.registers.data;
        let (mut record, mut code) = (self.work, self.temp);
        if data == code {
            (record, code) = (code, record);
            self.mov(Register(record), Register(code));
        }
        self.load_pointer(code, record.into(), offset.into(), absent);
        self.mov(Register(data), Register(record));
        if counter.is_some() {
            self.mov(self.spilled(|area| area.temporary), Register(code));
            self.count(counter, code);
            self.mov(Register(code), self.spilled(|area| area.temporary));
        }
        self.asm.jump_through(Register(code));
    }

    pub(super) fn load_pointer(&mut self, to: Reg, address: Sum, offset: i64, if_null: Label) {
        let source = self.memory(address, offset);
        self.load_unless_null(to, source, if_null);
    }

    fn load_unless_null(&mut self, to: Reg, source: MachineOperand, if_null: Label) {
        self.mov(Register(to), source);
        self.op(Op::Test, Register(to), Register(to));
        self.asm.jump_if(Condition::EQUAL, Target::Label(if_null));
    }
}
