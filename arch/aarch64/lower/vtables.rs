//! Dispatch through the VM's vtables and itables.
//!
//! ```text
//!          ldr  x17, [x0]            the class
//!          ldr  x17, [x17, #88]      the vtable slot
//!          cbz  x17, absent
//!          br   x17
//! absent:  ldr  x17, [x0]            the key again, for the probe
//! ```
//!
//! No register keeps the key meanwhile, so it is loaded again if the tables have no method.

use super::key::Sum;
use super::{Emitter, WORK};
use crate::arch::aarch64::abi::JUMP;
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{JumpCondition, JumpTarget, Op, Reg};
use crate::stubs::dispatch::{
    ItableLayout, Route, TablePlace, VTABLE_SLOT_BYTES, VtableSlotLayout,
};
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// Jumps to the method if the vtable or the itable of `route` has one. Otherwise falls through,
    /// with the key to probe for in [`WORK`].
    pub(super) fn try_vtables(&mut self, route: Route, counter: Option<Counter>) {
        if let Route::FixedKey(key) = route {
            return self.asm.constant(WORK, key);
        }
        if self.layout.vm_tables.has_table_for(route) {
            let absent = self.asm.label();
            self.leave_by_vm_table(route, counter, JumpTarget::Label(absent));
            self.asm.bind(absent);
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
        let (methods, index) = match (route, tables.vtable, tables.itable) {
            (Route::Vtable { slot }, Some(place), _) => {
                let class = self.class();
                (self.table_start(place, class, absent), slot)
            }
            (Route::Itable { interface, slot }, _, Some(itable)) => {
                (self.find_interface(itable, interface, absent), slot)
            }
            _ => unreachable!("{route:?} names no table of the VM's"),
        };
        let method = methods.plus(i64::from(index) * VTABLE_SLOT_BYTES as i64);
        self.jump_to_method(method, counter, absent);
    }

    /// Emits the steps to the receiver's class.
    fn class(&mut self) -> Sum {
        let key = self.compute_key();
        self.follow(key, &self.layout.vm_tables.class)
    }

    /// Emits the way from `class` to its vtable or itable. A class that has none goes to `absent`.
    fn table_start(&mut self, place: TablePlace, class: Sum, absent: JumpTarget) -> Sum {
        match place {
            TablePlace::Inline { offset } => class.plus(offset),
            TablePlace::Behind { pointer, offset } => {
                self.load_pointer(WORK, class.plus(pointer), absent);
                Sum::of(WORK).plus(offset)
            }
        }
    }

    /// Scans the itable for the row of `interface`, and returns the address of its itable slots. A
    /// row that does not match costs one taken branch.
    ///
    /// ```text
    /// next:  add  x17, x17, #16
    ///        ldr  x9, [x17]
    ///        cbz  x9, absent
    ///        cmp  x9, x11                  the interface
    ///        b.ne next
    ///        ldr  x17, [x17, #8]
    /// ```
    fn find_interface(&mut self, itable: ItableLayout, interface: u64, absent: JumpTarget) -> Sum {
        let found = self.temp;
        let kept_class = self.temp2;
        let wanted = self.temp3;
        let mut class = self.class();
        if itable.relative {
            class = Sum::of(self.in_register(class));
            self.asm.mov(kept_class, class.base);
        }
        let rows = self.table_start(itable.place, class, absent);
        let row = self.in_register(rows.plus(itable.interface).plus(-i64::from(itable.stride)));
        self.asm.mov(WORK, row);
        self.asm.constant(wanted, interface);

        // `WORK` starts one row early, and steps from one interface word to the next.
        let next = self.asm.label();
        self.asm.bind(next);
        self.in_register(Sum::of(WORK).plus(itable.stride));
        self.load_pointer(found, Sum::of(WORK), absent);
        self.asm.emit(instruction::registers(Op::Subs, ZERO, found, wanted, 0));
        self.asm.jump_if(JumpCondition::NOT_EQUAL, JumpTarget::Label(next));

        let methods = Sum::of(WORK).plus(itable.methods).plus(-i64::from(itable.interface));
        if itable.relative {
            self.load(Width::Bits32, WORK, methods);
            self.asm.emit(instruction::registers(Op::Add, WORK, WORK, kept_class, 0));
        } else {
            self.load_pointer(WORK, methods, absent);
        }
        Sum::of(WORK)
    }

    /// Jumps to the method that the vtable slot or itable slot at `address` leads to. A null
    /// pointer on the way goes to `absent`.
    fn jump_to_method(&mut self, address: Sum, counter: Option<Counter>, absent: JumpTarget) {
        let record = self.temp2;
        match self.layout.vm_tables.slot {
            VtableSlotLayout::Code => self.load_pointer(JUMP, address, absent),
            VtableSlotLayout::Record { code, .. } => {
                self.load_pointer(record, address, absent);
                self.load_pointer(JUMP, Sum::of(record).plus(code), absent);
            }
        }
        self.count(counter);
        if let VtableSlotLayout::Record { as_data: true, .. } = self.layout.vm_tables.slot {
            self.asm.mov(self.layout.registers.data, record);
        }
        self.leave_through_jump();
    }

    /// Loads the pointer at `address`, and goes to `if_null` if it is null.
    fn load_pointer(&mut self, to: Reg, address: Sum, if_null: JumpTarget) {
        self.load(Width::Bits64, to, address);
        self.asm.jump_if(JumpCondition::Zero(to), if_null);
    }
}
