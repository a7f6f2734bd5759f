//! The object layouts of a few typical VMs, each with the C convention of an ABI.

use std::sync::Arc;

use super::CLASS;
use crate::arch::Abi;
use crate::stubs::dispatch::{ItableLayout, TableLayout, TablePlace, VtableSlotLayout};
use crate::stubs::key::{Immediate, KeyLayout, Path, Step, Test, Width};
use crate::stubs::plan::Layout;

/// Objects have a class pointer at +0, and a class has its vtable at +64.
pub fn plain(abi: &Abi) -> Layout {
    let class = Step::Load { width: Width::Bits64, offset: 0 };
    let place = TablePlace::Behind { pointer: 8, offset: 0 };
    Layout {
        key: KeyLayout::of_objects(Path { argument: 0, steps: vec![class] }),
        second_key: None,
        handlers: Arc::default(),
        field_base: Path { argument: 0, steps: vec![] },
        registers: abi.registers(),
        vm_tables: TableLayout {
            class: vec![],
            vtable: Some(TablePlace::Inline { offset: 64 }),
            itable: Some(ItableLayout {
                place,
                stride: 16,
                interface: 0,
                methods: 8,
                relative: false,
            }),
            slot: VtableSlotLayout::Code,
        },
    }
}

/// Objects have a 32-bit class id at +4.
pub fn numbered(abi: &Abi) -> Layout {
    let mut layout = plain(abi);
    layout.key.path.steps = vec![Step::Load { width: Width::Bits32, offset: 4 }];
    layout
}

/// Objects have a compressed class pointer, null is an immediate, and a call gets its method record
/// as the data word.
pub fn compressed(abi: &Abi) -> Layout {
    let mut layout = numbered(abi);
    layout.key.path.steps.extend([Step::ShiftLeft(3), Step::Add(CLASS)]);
    let null = Test::Equal { mask: u64::MAX, value: 0 };
    layout.key.immediates = vec![Immediate { test: null, key: 1 }];
    layout.vm_tables.slot = VtableSlotLayout::Record { code: 24, as_data: true };
    layout.vm_tables.itable.as_mut().unwrap().relative = true;
    layout
}

/// Integers and symbols have low tags, doubles are a range, and objects are in a NaN box.
pub fn tagged(abi: &Abi) -> Layout {
    let mut layout = plain(abi);
    let tests = [
        Test::Equal { mask: 1, value: 1 },
        Test::Equal { mask: 0xff, value: 0x0c },
        Test::Range { low: 1 << 49, high: 0xfffb << 48 },
    ];
    layout.key.immediates = (1..).zip(tests).map(|(key, test)| Immediate { test, key }).collect();
    layout.key.path.steps.insert(0, Step::And((1 << 48) - 1));
    layout
}

/// All values are in a NaN box: doubles, then two other tags, and then objects with a class id.
pub fn boxed(abi: &Abi) -> Layout {
    let mut layout = numbered(abi);
    let tag = |tag: u64| Test::Equal { mask: 0xffff << 48, value: tag << 48 };
    let tests = [Test::Range { low: 0, high: (0xfff9 << 48) - 1 }, tag(0xfff9), tag(0xfffa)];
    layout.key.immediates = (1..).zip(tests).map(|(key, test)| Immediate { test, key }).collect();
    layout.key.path.steps.insert(0, Step::And((1 << 48) - 1));
    layout
}
