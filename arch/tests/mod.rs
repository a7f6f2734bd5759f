//! Snapshots of every kind of routine, as assembly for both ISAs.
//!
//! The snapshots are in each backend's `snapshots` folder. Nothing here runs the code: the tests in
//! `machine_code` do that.

use layouts::{boxed, compressed, numbered, plain, tagged};

use super::{Abi, aarch64, x86_64};
use crate::address::CodePtr;
use crate::stubs::action::{Action, Operand};
use crate::stubs::cold::ColdProbe;
use crate::stubs::dispatch::Route;
use crate::stubs::key::{Keys, Width};
use crate::stubs::plan::{
    CachedCase, Counter, Layout, OperandSource, OriginSource, Otherwise, Plan, Routine,
};
use crate::stubs::program::BUILT_IN;
use crate::stubs::table::{Hash, Payload, Probe};

/// The address at which each routine is lowered.
const AT: u64 = 0x1000_0000;
/// The address of the miss entry.
const MISS: u64 = AT - 0x1000;
/// A callee that every branch reaches.
const NEAR: u64 = AT + 0x1000;
/// A callee that is out of reach of an aarch64 conditional branch.
const DISTANT: u64 = AT + 0x100_0000;
/// A callee that is out of reach of every branch.
const FAR: u64 = 0x7f00_1234_5670;
/// The address of a class.
const CLASS: u64 = 0x5555_aaaa_1000;
/// The address of a table, or of some other data.
const TABLE: u64 = 0x5555_bbbb_2000;

mod guards;
mod handlers;
mod layouts;
#[cfg(machine_code)]
mod machine_code;

fn case(key: u64, action: Action) -> CachedCase {
    CachedCase { key: key.into(), action, counter: None }
}

/// The case in which `key` calls `code`.
fn call(key: u64, code: u64) -> CachedCase {
    case(key, Action::call(CodePtr(code)))
}

fn stub<'a>(
    cases: &'a [CachedCase],
    otherwise: Otherwise,
    tables: &'a [Probe],
    origin: OriginSource,
) -> Routine<'a> {
    Routine::Stub { plan: Plan { cases, otherwise, remainder: None }, tables, origin, miss: MISS }
}

/// A stub that has only `cases`, and is reached by a call.
fn cache(cases: &[CachedCase]) -> Routine<'_> {
    stub(cases, Otherwise::Miss, &[], OriginSource::ReturnAddress)
}

/// A table with 16 homes, in which no keys collide.
fn table(payload: Payload, is_narrow: bool) -> Probe {
    let multiplier = if is_narrow { 0x9e37_79b9 << 32 } else { 0x9e37_79b9_7f4a_7c15 };
    let hash = Hash::Multiply { multiplier, bits: 4 };
    Probe { buckets: TABLE, hash, payload, is_narrow, base: 0, may_collide: false, pairing: None }
}

/// Checks the snapshots of a megamorphic stub that has no guards.
fn check_megamorphic(name: &str, layout: fn(&Abi) -> Layout, route: Route, tables: &[Probe]) {
    check(
        name,
        layout,
        stub(&[], Otherwise::Megamorphic(route), tables, OriginSource::ReturnAddress),
    );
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

// It comes after the macro, which it uses.
mod slots;

/// Checks the snapshots of `routine` on both backends.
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
    let cases = [call(CLASS, DISTANT), call(CLASS + 0x100, NEAR), call(CLASS - 0x100, FAR)];
    check("polymorphic", plain, cache(&cases));
    let cases = [call(8, NEAR), call(6, NEAR), call(7, NEAR), call(20, NEAR + 16)];
    check("range", numbered, cache(&cases));
}

#[test]
fn immediates_are_resolved_statically() {
    let cases = [call(CLASS, NEAR), case(1, Action::constant(42))];
    check("immediates", tagged, stub(&cases, Otherwise::Miss, &[], OriginSource::Register));
}

#[test]
fn actions() {
    let cases = [
        case(1, Action::call_with(CodePtr(NEAR), TABLE)),
        case(2, Action::constant(u64::MAX)),
        case(3, Action::field(Width::Bits32, 12)),
    ];
    check("actions", numbered, cache(&cases));
    let field = Otherwise::Action(Action::field(Width::Bits64, 16));
    check("bound", tagged, stub(&[], field, &[], OriginSource::ReturnAddress));
}

#[test]
fn counting_stub() {
    let cases = &[CachedCase { counter: Counter::new(TABLE), ..call(5, NEAR) }];
    let otherwise = Otherwise::Action(Action::call(CodePtr(DISTANT)));
    let plan = Plan { cases, otherwise, remainder: Counter::new(TABLE + 8) };
    check(
        "counted",
        numbered,
        Routine::Stub { plan, tables: &[], origin: OriginSource::ReturnAddress, miss: MISS },
    );
}

/// The threshold is compared once, before the probe takes the register of the origin on x86-64.
#[test]
fn counting_megamorphic_stub() {
    let otherwise = Otherwise::Megamorphic(Route::Hashed);
    let plan = Plan { cases: &[], otherwise, remainder: Counter::new(CLASS) };
    let tables = &[table(Payload::Same(Action::call(CodePtr(NEAR))), false)];
    let stub = Routine::Stub { plan, tables, origin: OriginSource::Register, miss: MISS };
    check("counted_set_test", plain, stub);
}

/// A cold stub whose table has 512 buckets.
fn cold_stub(origin: OriginSource) -> Routine<'static> {
    Routine::ColdStub { table: ColdProbe { buckets: TABLE, bits: 9 }, origin, miss: MISS }
}

#[test]
fn cold_stubs() {
    check("cold", plain, cold_stub(OriginSource::ReturnAddress));
    check("cold_immediates", compressed, cold_stub(OriginSource::ReturnAddress));
    check("cold_of_tail_call", plain, cold_stub(OriginSource::Register));
}

#[test]
fn megamorphic_stubs() {
    let itable = Route::Itable { interface: CLASS, slot: 2 };
    let callees = Probe { may_collide: true, ..table(Payload::CODE, false) };
    check_megamorphic("vtable", plain, Route::Vtable { slot: 3 }, &[]);
    check_megamorphic("itable", plain, itable, &[]);
    let from_thunk = stub(
        &[],
        Otherwise::Megamorphic(itable),
        std::slice::from_ref(&callees),
        OriginSource::Register,
    );
    check("itable_compressed", compressed, from_thunk);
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
    let origin = OriginSource::ReturnAddress;
    let inherited = &[table(Payload::Same(Action::call(CodePtr(NEAR))), false)];
    check("set_test", plain, stub(&[call(CLASS, NEAR + 16)], Otherwise::Miss, inherited, origin));
    let offsets =
        &[table(Payload::Operand(Action::field(Width::Bits32, 0), Operand::Offset), true)];
    check("operand_table", numbered, stub(&[], Otherwise::Miss, offsets, origin));
    let data =
        &[table(Payload::Operand(Action::call_with(CodePtr(NEAR), 0), Operand::Second), false)];
    check("operand_table_of_data", plain, stub(&[], Otherwise::Miss, data, OriginSource::Register));
}

#[test]
fn immediates_that_all_miss_take_one_test() {
    check("fused_tags", boxed, cache(&[call(7, NEAR)]));
    check_prefix("prefix_boxed", boxed, OriginSource::ReturnAddress, 7, MISS);
}

#[test]
fn miss_path() {
    let origin = OriginSource::ReturnAddress;
    check("miss_entry", compressed, Routine::MissEntry { origin, context: TABLE, trampoline: FAR });
    check(
        "field_tail",
        plain,
        Routine::Handler { program: &BUILT_IN[3], source: OperandSource::ByMiss },
    );
    check("thunk", plain, Routine::Thunk { miss: MISS });
}

/// The assembly of a prefix that ends at [`AT`], or `None` if the guard does not fit in `$room`.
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

fn check_prefix(name: &str, layout: fn(&Abi) -> Layout, origin: OriginSource, key: u64, miss: u64) {
    snapshots!(name, backend => prefix!(backend, layout, origin, key, miss, 32).unwrap());
}

#[test]
fn prefixes() {
    check_prefix("prefix", plain, OriginSource::ReturnAddress, CLASS, MISS);
    check_prefix("prefix_distant_miss", plain, OriginSource::ReturnAddress, CLASS, DISTANT);
    check_prefix("prefix_of_tail_call", numbered, OriginSource::Register, 7, MISS);
}

// This comes after `prefix!`, which it uses.
mod both_backends;
