//! Dispatch through the VM's vtables and itables.
//!
//! ```text
//!          mov  r10, [rdi]           the class
//!          mov  r10, [r10 + 88]      the vtable slot
//!          test r10, r10
//!          je   absent
//!          jmp  r10
//! absent:  mov  r10, [rdi]           the key again, for the probe
//! ```
//!
//! No register keeps the key meanwhile, so it is loaded again if the tables have no method.

use super::Emitter;
use super::key::Sum;
use crate::arch::chain::as_i32;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Indexed, Memory, Register};
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, MachineOperand, Op, Reg};
use crate::stubs::dispatch::{
    ItableLayout, Route, TablePlace, VTABLE_SLOT_BYTES, VtableSlotLayout,
};
use crate::stubs::key::{Step, Width};
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// Jumps to the method if the vtable or the itable of `route` has one. Otherwise falls through,
    /// with the key to probe for in `work`.
    pub(super) fn try_vtables(&mut self, route: Route, counter: Option<Counter>) {
        if let Route::FixedKey(key) = route {
            return self.asm.constant(self.work, key);
        }
        if self.layout.vm_tables.has_table_for(route) {
            let absent = self.asm.label();
            self.leave_by_vm_table(route, counter, JumpTarget::Label(absent));
            self.asm.bind(absent);
            if self.vm_table_needs_temp(route) {
                self.restore_origin();
            }
        }
        self.load_key();
    }

    /// Leaves for the method in the vtable or the itable of `route`, or goes to `absent`.
    pub(super) fn leave_by_vm_table(
        &mut self,
        route: Route,
        counter: Option<Counter>,
        absent: JumpTarget,
    ) {
        let tables = &self.layout.vm_tables;
        let needs_temp = self.vm_table_needs_temp(route);
        let offset_of = |index: u32| i64::from(index) * VTABLE_SLOT_BYTES as i64;
        let method = match (route, tables.vtable, tables.itable) {
            (Route::Vtable { slot }, Some(place), _) => {
                if let Some(method) = self.vtable_slot_of_compressed_class(place, offset_of(slot)) {
                    method
                } else {
                    let class = self.class(needs_temp);
                    let vtable = self.table_start(place, class, absent);
                    self.memory(vtable, offset_of(slot))
                }
            }
            (Route::Itable { interface, slot }, _, Some(itable)) => {
                let class = self.class(needs_temp);
                let methods = self.find_interface(itable, class, interface, absent);
                self.memory(methods, offset_of(slot))
            }
            _ => unreachable!("{route:?} names no table of the VM's"),
        };
        self.load_unless_null(self.work, method, absent);
        self.jump_to_method(counter, absent);
    }

    /// Whether the way through the VM's table overwrites `temp`.
    fn vm_table_needs_temp(&self, route: Route) -> bool {
        matches!(self.layout.vm_tables.slot, VtableSlotLayout::Record { as_data: true, .. })
            || matches!(route, Route::Itable { interface, .. } if as_i32(interface).is_none())
    }

    /// The operand for a vtable slot, if one indexed address can also decode a compressed class:
    /// `[base + key * 8]`. That needs an inline vtable, a shift of at most 3, and `temp` for the
    /// base.
    fn vtable_slot_of_compressed_class(
        &mut self,
        place: TablePlace,
        offset_in_vtable: i64,
    ) -> Option<MachineOperand> {
        let [Step::ShiftLeft(shift @ ..=3), Step::Add(class_base)] =
            self.layout.vm_tables.class[..]
        else {
            return None;
        };
        let TablePlace::Inline { offset: vtable_offset } = place else { return None };
        if self.temp_is_taken {
            return None;
        }
        let key = self.compute_key();
        let offset = offset_in_vtable + i64::from(vtable_offset) + (i64::from(key.offset) << shift);
        let address = class_base.wrapping_add_signed(offset);
        let (base, offset) = self.base_and_offset(address, self.temp);
        Some(Indexed { base, index: key.base, scale: 1 << shift, offset })
    }

    /// Emits the steps to the receiver's class. If what follows `needs_temp`, frees that first.
    fn class(&mut self, needs_temp: bool) -> Sum {
        if needs_temp {
            self.spill_origin();
        }
        let key = self.compute_key();
        self.follow(key, &self.layout.vm_tables.class)
    }

    /// Emits the way from `class` to its vtable or itable. A class that has none goes to `absent`.
    fn table_start(&mut self, place: TablePlace, class: Sum, absent: JumpTarget) -> Sum {
        match place {
            TablePlace::Inline { offset } => self.add(class, offset as u64),
            TablePlace::Behind { pointer, offset } => {
                self.load_pointer(self.work, class, pointer.into(), absent);
                Sum { base: self.work, offset }
            }
        }
    }

    /// Scans the itable for the row of `interface`, and returns the address of its itable slots. A
    /// row that does not match costs one taken branch.
    ///
    /// ```text
    /// next:  add  r10, 16                  step past the row
    ///        cmp  qword [r10 - 16], 0
    ///        je   absent
    ///        cmp  [r10 - 16], r11          the interface
    ///        jne  next
    ///        mov  r10, [r10 - 8]
    /// ```
    fn find_interface(
        &mut self,
        itable: ItableLayout,
        mut class: Sum,
        interface: u64,
        absent: JumpTarget,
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
        // The loop steps past a row before it reads that row.
        let in_row = |offset: u16| Memory(row, i32::from(offset) - stride);
        let next = self.asm.label();
        self.asm.bind(next);
        self.op(Op::Add, Register(row), Immediate(stride));
        self.op(Op::Cmp, in_row(itable.interface), Immediate(0));
        self.asm.jump_if(JumpCondition::EQUAL, absent);
        self.op(Op::Cmp, in_row(itable.interface), wanted);
        self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(next));

        if itable.relative {
            self.asm.op(Op::Mov, Width::Bits32, Register(row), in_row(itable.methods));
            self.op(Op::Add, Register(row), kept_class);
        } else {
            self.load_unless_null(row, in_row(itable.methods), absent);
        }
        row.into()
    }

    /// Jumps to the method, given the non-null contents of its vtable slot or itable slot in
    /// `work`.
    fn jump_to_method(&mut self, counter: Option<Counter>, absent: JumpTarget) {
        if let VtableSlotLayout::Record { code, as_data } = self.layout.vm_tables.slot {
            if as_data {
                return self.jump_to_method_with_record(code, counter, absent);
            }
            self.load_pointer(self.work, self.work.into(), code.into(), absent);
        }
        self.count(counter, self.temp);
        self.leave_through(Register(self.work));
    }

    /// Jumps to the code at `offset` in the method record in `work`, with that record as the data
    /// word.
    fn jump_to_method_with_record(
        &mut self,
        offset: i32,
        counter: Option<Counter>,
        absent: JumpTarget,
    ) {
        let data = self.layout.registers.data;
        let mut record = self.work;
        let mut code = self.temp;
        // The code cannot wait in the register that the data word is about to overwrite.
        if data == code {
            self.mov(Register(self.temp), Register(self.work));
            std::mem::swap(&mut record, &mut code);
        }
        self.load_pointer(code, record.into(), offset.into(), absent);
        self.mov(Register(data), Register(record));
        if counter.is_some() {
            self.mov(self.spilled(|area| area.temporary), Register(code));
            self.count(counter, code);
            self.mov(Register(code), self.spilled(|area| area.temporary));
        }
        self.leave_through(Register(code));
    }

    /// Loads the pointer at `offset` from `address`, and goes to `if_null` if it is null.
    fn load_pointer(&mut self, to: Reg, address: Sum, offset: i64, if_null: JumpTarget) {
        let source = self.memory(address, offset);
        self.load_unless_null(to, source, if_null);
    }

    fn load_unless_null(&mut self, to: Reg, source: MachineOperand, if_null: JumpTarget) {
        self.mov(Register(to), source);
        self.op(Op::Test, Register(to), Register(to));
        self.asm.jump_if(JumpCondition::EQUAL, if_null);
    }
}
