//! Dispatch through the VM's vtables and itables.
//!
//! The key is not kept: a receiver that the tables do not serve has it loaded again.

use super::key::Sum;
use super::{Emitter, FIRST};
use crate::arch::aarch64::abi::JUMP;
use crate::arch::aarch64::encode::instruction::{self, ZERO};
use crate::arch::aarch64::encode::{Condition, Label, Op, Reg, Target};
use crate::stubs::dispatch::{ItableLayout, Route, SLOT_BYTES, SlotLayout, TablePlace};
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// Leaves through the tables if they have an entry, or falls through with the key to probe for
    /// in [`FIRST`].
    pub(super) fn route(&mut self, route: Route, counter: Option<Counter>) {
        let absent = self.asm.label();
        let (slots, slot) = match (route, self.layout.tables.vtable, self.layout.tables.itable) {
            (Route::FixedKey(key), ..) => return self.asm.constant(FIRST, key),
            (Route::Vtable { slot }, Some(place), _) => {
                let class = self.class();
                (self.locate(place, class, absent), slot)
            }
            (Route::Itable { interface, slot }, _, Some(itable)) => {
                (self.find_interface(itable, interface, absent), slot)
            }
            _ => return self.load_key(),
        };
        self.enter(slots.plus(i64::from(slot) * SLOT_BYTES as i64), counter, absent);
        self.asm.bind(absent);
        self.load_key();
    }

    fn class(&mut self) -> Sum {
        let key = self.key();
        self.follow(key, &self.layout.tables.class)
    }

    fn locate(&mut self, place: TablePlace, class: Sum, absent: Label) -> Sum {
        match place {
            TablePlace::Inline { offset } => class.plus(offset),
            TablePlace::Behind { pointer, offset } => {
                self.load_pointer(FIRST, class.plus(pointer), absent);
                Sum::of(FIRST).plus(offset)
            }
        }
    }

    /// Scans the rows with one taken branch for each that does not match.
    fn find_interface(&mut self, itable: ItableLayout, interface: u64, absent: Label) -> Sum {
        let (found, kept_class, wanted) = (self.second, self.third, self.fourth);
        let mut class = self.class();
        if itable.relative {
            class = Sum::of(self.settle(class));
            self.asm.mov(kept_class, class.base);
        }
        let rows = self.locate(itable.place, class, absent);
        let row = self.settle(rows.plus(itable.interface).plus(-i64::from(itable.stride)));
        self.asm.mov(FIRST, row);
        self.asm.constant(wanted, interface);

        // `FIRST` steps from one interface word to the next.
        let next = self.asm.label();
        self.asm.bind(next);
        self.settle(Sum::of(FIRST).plus(itable.stride));
        self.load_pointer(found, Sum::of(FIRST), absent);
        self.asm.emit(instruction::registers(Op::Subs, ZERO, found, wanted, 0));
        self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(next));

        let methods = Sum::of(FIRST).plus(itable.methods).plus(-i64::from(itable.interface));
        if itable.relative {
            self.load(Width::Bits32, FIRST, methods);
            self.asm.emit(instruction::registers(Op::Add, FIRST, FIRST, kept_class, 0));
        } else {
            self.load_pointer(FIRST, methods, absent);
        }
        Sum::of(FIRST)
    }

    /// Calls what the slot at `slot` holds, unless that is null.
    fn enter(&mut self, slot: Sum, counter: Option<Counter>, absent: Label) {
        let record = self.third;
        match self.layout.tables.slot {
            SlotLayout::Code => self.load_pointer(JUMP, slot, absent),
            SlotLayout::Record { code, .. } => {
                self.load_pointer(record, slot, absent);
                self.load_pointer(JUMP, Sum::of(record).plus(code), absent);
            }
        }
        self.count(counter);
        if let SlotLayout::Record { as_data: true, .. } = self.layout.tables.slot {
            self.asm.mov(self.layout.registers.data, record);
        }
        self.asm.emit(instruction::jump_through(JUMP));
    }

    fn load_pointer(&mut self, to: Reg, address: Sum, if_null: Label) {
        self.load(Width::Bits64, to, address);
        self.asm.jump_if(Condition::Zero(to, true), Target::Label(if_null));
    }
}
