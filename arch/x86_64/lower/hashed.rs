//! The probe of the hashed table.

use super::Emitter;
use crate::arch::chain::Outcome;
use crate::arch::x86_64::abi::origin_register;
use crate::arch::x86_64::encode::Operand::{Immediate, Memory, Register};
use crate::arch::x86_64::encode::{Condition, Op, Reg, Target};
use crate::stubs::action::ExitKind;
use crate::stubs::dispatch::HASHED_SLOT_BYTES;
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;

impl Emitter<'_> {
    /// Looks up the key in `first`. A plain call in the first slot takes no branch before its jump.
    pub(super) fn probe(&mut self, cell: u64, counter: Option<Counter>) {
        let hashed = self.layout.hashed;
        let [again, collision, absent, not_a_call, bad_hint] = [(); 5].map(|()| self.asm.label());
        let (key, table, record) = (Register(self.first), self.second, self.second);
        let slot = self.third.unwrap_or_else(|| self.borrowable());

        self.asm.bind(self.keyed);
        self.park_origin();
        if self.third.is_none() {
            self.mov(self.parked(|at| at.spill), Register(slot));
        }
        let cell = self.absolute(cell, table);
        self.mov(Register(table), cell);
        self.mov(Register(slot), Memory(table, hashed.table_multiplier.into()));
        self.op(Op::Imul, Register(slot), key);
        self.asm.swap_bytes(slot);
        self.op(Op::And, Register(slot), Memory(table, hashed.table_mask.into()));
        self.op(Op::Add, Register(slot), Register(table));

        self.asm.bind(again);
        self.load_pointer(record, slot.into(), hashed.table_slots.into(), absent);
        self.op(Op::Cmp, key, Memory(record, hashed.record_key.into()));
        self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(collision));
        self.count(counter, self.first);
        let (hint, code) = (Register(self.first), Memory(record, hashed.record_code.into()));
        self.mov(hint, Memory(slot, hashed.table_hints.into()));
        self.give_back(slot);
        self.compare_kind(ExitKind::Call);
        self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(not_a_call));
        self.op(Op::Cmp, hint, code);
        self.asm.jump_if(Condition::NOT_EQUAL, Target::Label(bad_hint));
        self.asm.jump_through(hint);
        self.asm.bind(bad_hint);
        self.asm.jump_through(code);

        self.asm.bind(collision);
        self.op(Op::Add, Register(slot), Immediate(HASHED_SLOT_BYTES as i32));
        self.asm.jump(Target::Label(again));

        self.asm.bind(not_a_call);
        self.other_kinds();

        self.asm.bind(absent);
        self.give_back(slot);
        self.restore_origin();
        self.fall_into(Outcome::Miss);
    }

    /// Carries out the record in `second`, which is not a plain call.
    fn other_kinds(&mut self) {
        let (hashed, record) = (self.layout.hashed, self.second);
        let [field, constant, narrow] = [(); 3].map(|()| self.asm.label());
        let operand = Memory(record, hashed.record_operand.into());
        let mut code = Memory(record, hashed.record_code.into());

        // The kinds are ordered: calls, then the constant, then fields.
        self.compare_kind(ExitKind::Constant);
        self.asm.jump_if(Condition::ABOVE, Target::Label(field));
        self.asm.jump_if(Condition::EQUAL, Target::Label(constant));
        let data = self.layout.registers.data;
        if data == record {
            self.mov(Register(self.first), code);
            code = Register(self.first);
        }
        self.mov(Register(data), operand);
        self.asm.jump_through(code);

        self.asm.bind(constant);
        self.return_field(Width::Bits64, operand);

        self.asm.bind(field);
        let was_taken = std::mem::replace(&mut self.second_is_taken, true);
        let base = self.field_base();
        self.second_is_taken = was_taken;
        self.compare_kind(ExitKind::Field32);
        self.mov(Register(record), operand);
        self.asm.jump_if(Condition::EQUAL, Target::Label(narrow));
        self.return_field_at(Width::Bits64, base, record);
        self.asm.bind(narrow);
        self.return_field_at(Width::Bits32, base, record);
    }

    fn compare_kind(&mut self, kind: ExitKind) {
        let found = Memory(self.second, self.layout.hashed.record_kind.into());
        self.compare(Width::Bits32, found, kind as u64);
    }

    fn borrowable(&self) -> Reg {
        let busy = [self.first, self.second, origin_register(&self.layout.registers)];
        let free = self
            .layout
            .registers
            .parking
            .borrowable
            .iter()
            .copied()
            .find(|register| !busy.contains(register));
        free.expect("more borrowable registers than busy ones")
    }

    fn give_back(&mut self, borrowed: Reg) {
        if self.third.is_none() {
            self.mov(Register(borrowed), self.parked(|at| at.spill));
        }
    }
}
