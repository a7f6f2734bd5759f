//! Snapshots of inline slots.

use super::handlers::{TRANSITION, keyed, pinned_tag, properties};
use super::*;
use crate::stubs::action::Handler;
use crate::stubs::key::Step;
use crate::stubs::slot::{Admits, Fallback, InlineCase, SlotPlace, SlotStep};
use crate::stubs::table::Pairing;

/// The base of compressed pointers.
const CAGE: u64 = TABLE & !0xffff_ffff | 1 << 31;

/// A receiver is a 32-bit offset from [`CAGE`], which is in a register.
fn caged(abi: &Abi) -> Layout {
    let mut layout = numbered(abi);
    let object = vec![Step::And(u32::MAX.into()), Step::Add(CAGE)];
    layout.key.path.steps =
        [&object[..], &[Step::Load { width: Width::Bits32, offset: 0 }]].concat();
    layout.field_base.steps = object;
    let register = abi.names.iter().position(|name| ["r14", "x28"].contains(name)).unwrap();
    layout.registers.base = Some((register as u8, CAGE));
    layout
}

/// As [`pinned_tag`], with scratch registers to spare.
pub fn roomy(abi: &Abi) -> Layout {
    let mut layout = pinned_tag(abi);
    let more = abi.names.iter().enumerate().filter(|(_, name)| ["r8", "r9", "x8"].contains(name));
    layout.registers.scratch.extend(more.map(|(number, _)| number as u8));
    layout
}

/// Checks the snapshots of an open inline slot whose body is `step`, and no byte to spare.
fn check_slot(name: &str, layout: fn(&Abi) -> Layout, step: SlotStep) {
    check_body(name, layout, &[step]);
}

/// As [`check_slot`], for any number of steps.
pub fn check_body(name: &str, layout: fn(&Abi) -> Layout, body: &[SlotStep]) {
    snapshots!(name, backend => {
        let mut lowering = backend::lower::Lowering::new(layout(&backend::abi::LINUX).into());
        let fallback = Fallback::At(MISS);
        let len = lowering.shortest_slot(body, fallback, AT);
        let place = SlotPlace { start: AT, len, fallback, can_change_whole_gate: true };
        backend::disassemble(&lowering.lower_slot(body, place).unwrap(), AT)
    });
}

#[test]
fn inline_slots_with_one_case() {
    let case = |key: Option<u64>, action| SlotStep::Case {
        case: InlineCase { key: key.map(Keys::from), action },
        admits: Admits::WholeKey,
    };
    let field = Action::field(Width::Bits64, 16);
    let method = Action::call(CodePtr(NEAR));
    check_slot("slot", properties, case(Some(7), field));
    check_slot("slot_with_transition", properties, case(Some(7), TRANSITION));
    check_slot("slot_with_pinned_tag", pinned_tag, case(Some(7), field));
    check_slot("slot_with_call", numbered, case(Some(700), method));
    check_slot("slot_unguarded", numbered, case(None, method));
    check_slot("slot_compressed_pointer", caged, case(Some(700), field));
}

#[test]
fn inline_slots_with_tables() {
    let probe = SlotStep::Probe;
    let offsets = Payload::Operand(Action::field(Width::Bits64, 0), Operand::Offset);
    let callees = Probe { base: NEAR, ..table(Payload::CODE, true) };
    let pairing = Some(Pairing { salt: 0x1234_5679, rotation: 0 });
    check_slot("slot_of_fields", pinned_tag, probe(table(offsets, true)));
    let hash = Hash::BitField { shift: 4, bits: 2 };
    check_slot("slot_with_bit_field", roomy, probe(Probe { hash, ..table(offsets, true) }));
    check_slot("slot_keeping_field_base", roomy, probe(table(offsets, true)));
    check_slot("slot_of_callees", numbered, probe(callees));
    check_slot("slot_near_base", caged, probe(Probe { base: CAGE, ..callees }));
    check_slot(
        "slot_of_records",
        numbered,
        probe(table(Payload::Record(Handler::CALL_WITH), true)),
    );
    check_slot("slot_of_mixed", plain, probe(table(Payload::Mixed, false)));
    check_slot("slot_of_two_words", keyed, probe(Probe { pairing, ..table(offsets, false) }));
    check_slot("slot_vtable", plain, SlotStep::VmTable(Route::Vtable { slot: 3 }));
}

/// Slots are measured for a table that is far from any base register.
#[test]
fn a_table_near_the_base_register_needs_no_longer_slot() {
    use x86_64::{abi::LINUX, lower::Lowering};
    let offsets = Payload::Operand(Action::field(Width::Bits64, 0), Operand::Offset);
    for payload in [offsets, Payload::CODE] {
        let paired = Probe { pairing: Some(Pairing::SUM), ..table(payload, false) };
        for (mut layout, table) in [
            (keyed(&LINUX), paired),
            (plain(&LINUX), table(payload, false)),
            (numbered(&LINUX), table(payload, true)),
        ] {
            layout.registers.base = caged(&LINUX).registers.base;
            layout.registers.scratch = vec![0, 1, 8];
            let mut lowering = Lowering::new(layout.into());
            let mut len = |buckets| {
                let table = Probe { buckets, ..table };
                let step = SlotStep::Probe(table);
                lowering.shortest_slot(&[step], Fallback::At(MISS), AT)
            };
            assert!(len(CAGE + 0x5555_5550) <= len(0x5555_5555_5555_5550), "{table:?}");
        }
    }
}
