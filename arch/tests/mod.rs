//! Every kind of routine, as assembly for both ISAs.

use super::{Abi, aarch64, x86_64};
use crate::address::CodePtr;
use crate::stubs::action::{Action, Operand};
use crate::stubs::dispatch::{ItableLayout, Route, SlotLayout, TableLayout, TablePlace};
use crate::stubs::key::{Immediate, KeyLayout, Keys, Path, Step, Test, Width};
use crate::stubs::plan::{
    CachedCase, Counter, Layout, OperandSource, Origin, Otherwise, Plan, Routine,
};
use crate::stubs::program::BUILT_IN;
use crate::stubs::table::{Hash, Payload, Probe};

const AT: u64 = 0x1000_0000;
const MISS: u64 = AT - 0x1000;
const NEAR: u64 = AT + 0x1000;
/// Beyond an aarch64 conditional branch.
const DISTANT: u64 = AT + 0x100_0000;
const FAR: u64 = 0x7f00_1234_5670;
const CLASS: u64 = 0x5555_aaaa_1000;
const TABLE: u64 = 0x5555_bbbb_2000;

mod handlers;
#[cfg(machine_code)]
mod machine_code;

/// A class pointer at +0 with its vtable at +64, in the C convention.
fn plain(abi: &Abi) -> Layout {
    let class = Step::Load { width: Width::Bits64, offset: 0 };
    let place = TablePlace::Behind { pointer: 8, offset: 0 };
    Layout {
        key: KeyLayout { immediates: vec![], path: Path { argument: 0, steps: vec![class] } },
        second_key: None,
        handlers: Default::default(),
        field_base: Path { argument: 0, steps: vec![] },
        registers: abi.registers(),
        tables: TableLayout {
            class: vec![],
            vtable: Some(TablePlace::Inline { offset: 64 }),
            itable: Some(ItableLayout {
                place,
                stride: 16,
                interface: 0,
                methods: 8,
                relative: false,
            }),
            slot: SlotLayout::Code,
        },
        has_jump_erratum: false,
    }
}

/// A 32-bit class id at +4.
fn numbered(abi: &Abi) -> Layout {
    let mut layout = plain(abi);
    layout.key.path.steps = vec![Step::Load { width: Width::Bits32, offset: 4 }];
    layout
}

/// A compressed class pointer, null as an immediate, and method records passed as the data word.
fn compressed(abi: &Abi) -> Layout {
    let mut layout = numbered(abi);
    layout.key.path.steps.extend([Step::ShiftLeft(3), Step::Add(CLASS)]);
    let null = Test::Equal { mask: u64::MAX, value: 0 };
    layout.key.immediates = vec![Immediate { test: null, key: 1 }];
    layout.tables.slot = SlotLayout::Record { code: 24, as_data: true };
    layout.tables.itable.as_mut().unwrap().relative = true;
    layout
}

/// Tagged integers and symbols, doubles by range, and a pointer under a NaN box.
fn tagged(abi: &Abi) -> Layout {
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

/// Doubles, then two other tags, then objects with a class id, all in a NaN box.
fn boxed(abi: &Abi) -> Layout {
    let mut layout = numbered(abi);
    let tag = |tag: u64| Test::Equal { mask: 0xffff << 48, value: tag << 48 };
    let tests = [Test::Range { low: 0, high: (0xfff9 << 48) - 1 }, tag(0xfff9), tag(0xfffa)];
    layout.key.immediates = (1..).zip(tests).map(|(key, test)| Immediate { test, key }).collect();
    layout.key.path.steps.insert(0, Step::And((1 << 48) - 1));
    layout
}

fn guard(key: u64, action: Action) -> CachedCase {
    CachedCase { key: key.into(), action, counter: None }
}

fn call(key: u64, code: u64) -> CachedCase {
    guard(key, Action::call(CodePtr(code)))
}

fn stub<'a>(
    guards: &'a [CachedCase],
    otherwise: Otherwise,
    tables: &'a [Probe],
    origin: Origin,
) -> Routine<'a> {
    Routine::Stub { plan: Plan { guards, otherwise, remainder: None }, tables, origin, miss: MISS }
}

fn cache(guards: &[CachedCase]) -> Routine<'_> {
    stub(guards, Otherwise::Miss, &[], Origin::ReturnAddress)
}

/// A table of 16 homes in which no keys collide.
fn table(payload: Payload, is_narrow: bool) -> Probe {
    let multiplier = if is_narrow { 0x9e37_79b9 << 32 } else { 0x9e37_79b9_7f4a_7c15 };
    let (hash, base) = (Hash::Multiply { multiplier, bits: 4 }, 0);
    Probe { slots: TABLE, hash, payload, is_narrow, base, may_collide: false, pairing: None }
}

fn check_megamorphic(name: &str, layout: fn(&Abi) -> Layout, route: Route, tables: &[Probe]) {
    check(name, layout, stub(&[], Otherwise::Megamorphic(route), tables, Origin::ReturnAddress));
}

/// Takes one snapshot per backend of the text that `$text` gives, with the backend as `$backend`.
macro_rules! snapshots {
    ($name:expr, $backend:ident => $text:expr) => {
        snapshots!($name, $backend = x86_64, $text);
        snapshots!($name, $backend = aarch64, $text);
    };
    ($name:expr, $backend:ident = $isa:ident, $text:expr) => {{
        use $isa as $backend;
        insta::with_settings!({
            snapshot_path => concat!("../", stringify!($isa), "/snapshots"),
            prepend_module_to_snapshot => false,
            omit_expression => true,
        }, { insta::assert_snapshot!($name, $text) });
    }};
}

fn check(name: &str, layout: fn(&Abi) -> Layout, routine: Routine<'_>) {
    snapshots!(name, backend => {
        let mut lowering = backend::lower::Lowering::new(layout(&backend::abi::LINUX).into());
        backend::disassemble(lowering.lower(routine, AT), AT)
    });
}

#[test]
fn monomorphic_stubs() {
    check("monomorphic", plain, cache(&[call(CLASS, NEAR)]));
    check("monomorphic_compressed", compressed, cache(&[call(CLASS + 0x800, DISTANT)]));
}

#[test]
fn polymorphic_stubs() {
    let guards = [call(CLASS, DISTANT), call(CLASS + 0x100, NEAR), call(CLASS - 0x100, FAR)];
    check("polymorphic", plain, cache(&guards));
    let guards = [call(8, NEAR), call(6, NEAR), call(7, NEAR), call(20, NEAR + 16)];
    check("range", numbered, cache(&guards));
}

#[test]
fn immediates_are_resolved_statically() {
    let guards = [call(CLASS, NEAR), guard(1, Action::constant(42))];
    check("immediates", tagged, stub(&guards, Otherwise::Miss, &[], Origin::Register));
}

#[test]
fn actions() {
    let guards = [
        guard(1, Action::call_with(CodePtr(NEAR), TABLE)),
        guard(2, Action::constant(u64::MAX)),
        guard(3, Action::field(Width::Bits32, 12)),
    ];
    check("actions", numbered, cache(&guards));
    let field = Otherwise::Action(Action::field(Width::Bits64, 16));
    check("bound", tagged, stub(&[], field, &[], Origin::ReturnAddress));
}

#[test]
fn counting_stub() {
    let guards = &[CachedCase { counter: Counter::new(TABLE), ..call(5, NEAR) }];
    let otherwise = Otherwise::Action(Action::call(CodePtr(DISTANT)));
    let plan = Plan { guards, otherwise, remainder: Counter::new(TABLE + 8) };
    check(
        "counted",
        numbered,
        Routine::Stub { plan, tables: &[], origin: Origin::ReturnAddress, miss: MISS },
    );
}

#[test]
fn megamorphic_stubs() {
    let itable = Route::Itable { interface: CLASS, slot: 2 };
    let callees = Probe { may_collide: true, ..table(Payload::CODE, false) };
    check_megamorphic("vtable", plain, Route::Vtable { slot: 3 }, &[]);
    check_megamorphic("itable", plain, itable, &[]);
    let (otherwise, tables) = (Otherwise::Megamorphic(itable), &[callees]);
    check("itable_compressed", compressed, stub(&[], otherwise, tables, Origin::Register));
    check_megamorphic("hashed", plain, Route::Hashed, &[callees]);
    let mixed = Probe { payload: Payload::Mixed, ..callees };
    check_megamorphic("hashed_mixed", plain, Route::Hashed, &[mixed]);
    let narrow = Probe { base: NEAR, may_collide: true, ..table(Payload::CODE, true) };
    check_megamorphic("hashed_narrow", numbered, Route::Hashed, &[narrow]);
    let dense = Probe { hash: Hash::Dense { len: 64 }, may_collide: false, ..narrow };
    check_megamorphic("dense", numbered, Route::Hashed, &[dense]);
}

#[test]
fn polymorphic_stubs_with_tables() {
    let origin = Origin::ReturnAddress;
    let inherited = &[table(Payload::Same(Action::call(CodePtr(NEAR))), false)];
    check("set_test", plain, stub(&[call(CLASS, NEAR + 16)], Otherwise::Miss, inherited, origin));
    let offsets =
        &[table(Payload::Operand(Action::field(Width::Bits32, 0), Operand::Offset), true)];
    check("operand_table", numbered, stub(&[], Otherwise::Miss, offsets, origin));
    let data =
        &[table(Payload::Operand(Action::call_with(CodePtr(NEAR), 0), Operand::Second), false)];
    check("operand_table_of_data", plain, stub(&[], Otherwise::Miss, data, Origin::Register));
}

#[test]
fn immediates_that_all_miss_take_one_test() {
    check("fused_tags", boxed, cache(&[call(7, NEAR)]));
    check_prefix("prefix_boxed", boxed, Origin::ReturnAddress, 7, MISS);
}

#[test]
fn miss_path() {
    let origin = Origin::ReturnAddress;
    check("miss_entry", compressed, Routine::MissEntry { origin, context: TABLE, trampoline: FAR });
    check(
        "field_tail",
        plain,
        Routine::Handler { program: &BUILT_IN[3], given: OperandSource::ByMiss },
    );
    check("thunk", plain, Routine::Thunk { miss: MISS });
}

/// `None` if the guard does not fit.
macro_rules! prefix {
    ($backend:ident, $layout:expr, $origin:expr, $key:expr, $miss:expr, $room:expr) => {{
        let mut lowering = $backend::lower::Lowering::new($layout(&$backend::abi::LINUX).into());
        lowering.lower_prefix(Keys::from($key), $origin, $miss, AT, $room).map(|prefix| {
            let start = AT - prefix.bytes.len() as u64;
            let entry = start + prefix.entry as u64;
            format!("entry {entry:#x}\n{}", $backend::disassemble(prefix.bytes, start))
        })
    }};
}

fn check_prefix(name: &str, layout: fn(&Abi) -> Layout, origin: Origin, key: u64, miss: u64) {
    snapshots!(name, backend => prefix!(backend, layout, origin, key, miss, 32).unwrap());
}

#[test]
fn prefixes() {
    check_prefix("prefix", plain, Origin::ReturnAddress, CLASS, MISS);
    check_prefix("prefix_distant_miss", plain, Origin::ReturnAddress, CLASS, DISTANT);
    check_prefix("prefix_of_tail_call", numbered, Origin::Register, 7, MISS);
}

/// What both backends promise alike.
macro_rules! common_tests {
    ($name:ident, $backend:ident) => {
        mod $name {
            use super::$backend::{abi::LINUX as ABI, disassemble, lower::Lowering, site};
            use super::*;
            use crate::arch::Branch;

            #[test]
            fn a_thunk_is_padded_and_patchable() {
                let mut lowering = Lowering::new(plain(&ABI).into());
                let thunk = lowering.lower(Routine::Thunk { miss: MISS }, AT);
                assert_eq!(thunk.len(), site::THUNK_BYTES);
                assert!(thunk.starts_with(&site::LANDING_PAD));
                let branch = &thunk[..site::THUNK_ORIGIN];
                let origin = AT + site::THUNK_ORIGIN as u64;
                assert_eq!(decode_last(branch, origin), (Branch::Jump, MISS));
                assert!(site::is_patchable(origin));
            }

            #[test]
            fn a_sequence_is_the_shortest_patchable_branch_to_itself() {
                let length = site::BRANCH_BYTES as u64;
                for at in (AT..AT + 64).filter(|&at| site::is_aligned(at)) {
                    for branch in [Branch::Call, Branch::Jump] {
                        let bytes = site::sequence(&[], branch, at);
                        let origin = at + bytes.len() as u64;
                        assert_eq!(
                            (at + length..).find(|&it| site::is_patchable(it)),
                            Some(origin)
                        );
                        assert_eq!(decode_last(&bytes, origin), (branch, origin - length));
                        let text = disassemble(&bytes, at);
                        let padding = usize::from(bytes.len() > site::BRANCH_BYTES);
                        assert_eq!(text.lines().count(), 1 + padding, "{text}");
                        // iced prints the two-byte NOP under its old name.
                        let nops = text.replace("xchg ax, ax", "nop").matches("nop").count();
                        assert_eq!(nops, padding, "{text}");
                    }
                }
            }

            #[test]
            fn a_stub_reaches_a_target_at_any_distance() {
                let (at, mut lowering) = (1 << 40, Lowering::new(numbered(&ABI).into()));
                let edges = [1 << 20, 1 << 27, site::REACH, (1 << 31) - (1 << 15), 1 << 31];
                for edge in edges.into_iter().flat_map(|edge| [at - edge, at + edge]) {
                    for code in (edge - 32..edge + 32).step_by(4) {
                        let guards = &[call(1, code), call(5, NEAR), call(9, code)];
                        let plan = Plan { guards, otherwise: Otherwise::Miss, remainder: None };
                        let routine =
                            Routine::Stub { plan, tables: &[], origin: Origin::Register, miss: at };
                        let text = disassemble(lowering.lower(routine, at), at);
                        let has_veneer = text.matches("br x17").count() == 2;
                        assert!(has_veneer || text.contains(&format!("{code:#x}\n")), "{text}");
                    }
                }
            }

            #[test]
            fn a_prefix_that_does_not_fit_or_reach_is_refused() {
                let origin = Origin::ReturnAddress;
                assert!(prefix!($backend, numbered, origin, 7, MISS, 16).is_some());
                assert_eq!(prefix!($backend, plain, origin, CLASS, MISS, 16), None);
                assert_eq!(prefix!($backend, tagged, origin, CLASS, MISS, 32), None);
                assert_eq!(prefix!($backend, plain, origin, CLASS, FAR, 32), None);
            }

            #[test]
            fn a_tail_call_loads_its_own_end() {
                let origin_load = site::origin_load(ABI.scratch[0]);
                for at in (AT..AT + 16).filter(|&at| site::is_aligned(at)) {
                    let bytes = site::sequence(&origin_load, Branch::Jump, at);
                    let (origin, text) = (at + bytes.len() as u64, disassemble(&bytes, at));
                    assert!(
                        site::is_patchable(origin) && text.contains(&format!("{origin:#x}")),
                        "{text}"
                    );
                }
            }

            fn decode_last(bytes: &[u8], origin: u64) -> (Branch, u64) {
                let branch = site::decode(&bytes[bytes.len() - site::BRANCH_BYTES..]).unwrap();
                (branch, site::target(u32::from_le_bytes(*bytes.last_chunk().unwrap()), origin))
            }
        }
    };
}

common_tests!(on_x86_64, x86_64);
common_tests!(on_aarch64, aarch64);
