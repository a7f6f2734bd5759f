//! The evaluator's first half: it chooses the action that a plan takes for a call.
//!
//! This is the definition of what a stub does. Lookups run it, the loom model runs it in place of
//! machine code, and the backends are tested against it. [`run`](super::run) is the second half.

use super::action::Action;
use super::dispatch::{
    ItableLayout, Route, TableLayout, TablePlace, VTABLE_SLOT_BYTES, VtableSlotLayout,
};
use super::key::{KeyLayout, Keys, Step, Width};
use super::plan::{CachedCase, Counter, Layout, Otherwise, Plan, SAMPLE_THRESHOLD};
use super::table::Probe;
use crate::address::CodePtr;

/// The memory that a stub touches. It is the process's own for a lookup, and a stand-in for a test.
pub trait ReadableMemory {
    /// Reads the VM's memory.
    fn load(&self, address: u64, width: Width) -> u64;
    /// Reads word number `index` of the table whose first bucket is at `buckets`. Later reads are
    /// ordered after this one.
    fn table_word(&self, buckets: u64, index: usize) -> u64;
    /// Reads the action [record](super::record) at `address`.
    fn record(&self, address: u64) -> Action;
    /// Reads a counter, or a word that goes with one. It orders nothing.
    fn counter(&self, address: u64) -> u64;
    /// Adds one to a counter.
    fn count(&self, counter: Counter);
}

/// The keys that have been computed for one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keyed {
    pub key: Keys,
    /// Whether the first key is an object's, and so leads to a class with tables. An immediate's
    /// key does not.
    pub has_class: bool,
}

/// Applies `steps` in turn to the word `start`.
pub fn follow(steps: &[Step], start: u64, memory: &impl ReadableMemory) -> u64 {
    let mut word = start;
    for &step in steps {
        word = match step {
            Step::And(mask) => word & mask,
            Step::Add(addend) => word.wrapping_add(addend),
            Step::ShiftLeft(bits) => word << bits,
            Step::ShiftRight(bits) => word >> bits,
            Step::Load { width, offset } => memory.load(displace(word, offset), width),
        };
    }
    word
}

/// Computes the one-word key of `receiver`.
pub fn key(layout: &KeyLayout, receiver: u64, memory: &impl ReadableMemory) -> Keyed {
    let kind_of = || follow(&layout.kind_steps, receiver, memory);
    match layout.immediates.iter().find(|immediate| immediate.test.accepts(receiver, kind_of)) {
        Some(immediate) => Keyed { key: immediate.key.into(), has_class: false },
        None => Keyed { key: follow(&layout.path.steps, receiver, memory).into(), has_class: true },
    }
}

/// Computes a call's second word, which is zero if the family has none. `argument` returns the
/// call's argument with a given index.
#[inline]
pub fn second_key(
    layout: &Layout,
    argument: impl Fn(usize) -> u64,
    memory: &impl ReadableMemory,
) -> u64 {
    match &layout.second_key {
        Some(second) => key(second, argument(second.path.argument), memory).key.first,
        None => 0,
    }
}

/// Computes both words of a call's key. `argument` returns the call's argument with a given index.
pub fn keys(
    layout: &Layout,
    argument: impl Fn(usize) -> u64,
    memory: &impl ReadableMemory,
) -> Keyed {
    let mut keyed = key(&layout.key, argument(layout.key.path.argument), memory);
    keyed.key.second = second_key(layout, argument, memory);
    keyed
}

/// The action that a stub with `plan` and `tables` takes for `receiver`, or `None` for a miss.
#[allow(dead_code, reason = "for tests and the model")]
pub fn dispatch(
    layout: &Layout,
    plan: Plan<'_>,
    tables: &[Probe],
    receiver: Keyed,
    memory: &impl ReadableMemory,
) -> Option<Action> {
    if let Some(action) = guarded(plan.cases, receiver.key, memory) {
        return Some(action);
    }
    let probe = |key| tables.iter().find_map(|table| table.find(key, memory));
    after_guards(layout, plan, probe, receiver, memory)
}

/// The first step of a [`dispatch`]: finds the case for `key`, and counts the call.
///
/// A lookup takes the two steps itself, so that a hit reads no more than it needs.
#[inline(always)]
pub fn guarded(cases: &[CachedCase], key: Keys, memory: &impl ReadableMemory) -> Option<Action> {
    let case = cases.iter().find(|case| case.key == key)?;
    if let Some(counter) = case.counter {
        memory.count(counter);
    }
    Some(case.action)
}

/// The second step of a [`dispatch`], for a receiver that matched no case. `probe` looks for a key
/// in the hashed tables.
#[inline(always)]
pub fn after_guards(
    layout: &Layout,
    plan: Plan<'_>,
    probe: impl FnOnce(Keys) -> Option<Action>,
    receiver: Keyed,
    memory: &impl ReadableMemory,
) -> Option<Action> {
    if plan.remainder.is_some_and(|counter| has_reached_threshold(counter, memory)) {
        return None;
    }
    let action = match plan.otherwise {
        Otherwise::Action(action) => action,
        Otherwise::Miss => return probe(receiver.key),
        Otherwise::Megamorphic(route) => {
            let key = if let Route::FixedKey(key) = route { key.into() } else { receiver.key };
            let in_class = if receiver.has_class {
                find_in_class(&layout.vm_tables, route, key.first, memory)
            } else {
                None
            };
            match in_class {
                Some(action) => action,
                None => probe(key)?,
            }
        }
    };
    if let Some(counter) = plan.remainder {
        memory.count(counter);
    }
    Some(action)
}

/// Whether the calls that `remainder` counts are to miss, and so be sampled.
fn has_reached_threshold(remainder: Counter, memory: &impl ReadableMemory) -> bool {
    let threshold = displace(remainder.get(), SAMPLE_THRESHOLD);
    memory.counter(remainder.get()) >= memory.counter(threshold)
}

/// The call that the vtable or the itable has for `route`, in the class of `key`. It is `None` if
/// the route names neither table, or if a null pointer is met on the way.
pub fn find_in_class(
    tables: &TableLayout,
    route: Route,
    key: u64,
    memory: &impl ReadableMemory,
) -> Option<Action> {
    let class = || follow(&tables.class, key, memory);
    let (methods, index) = match route {
        Route::Hashed | Route::FixedKey(_) => return None,
        Route::Vtable { slot } => (table_start(tables.vtable?, class(), memory)?, slot),
        Route::Itable { interface, slot } => {
            (find_interface(tables.itable?, class(), interface, memory)?, slot)
        }
    };
    let method = load_non_null(methods.wrapping_add(u64::from(index) * VTABLE_SLOT_BYTES), memory)?;
    let VtableSlotLayout::Record { code: code_offset, as_data } = tables.slot else {
        return Some(Action::call(CodePtr(method)));
    };
    let code = CodePtr(load_non_null(displace(method, code_offset), memory)?);
    Some(if as_data { Action::call_with(code, method) } else { Action::call(code) })
}

/// The address of a vtable or an itable, if `class` has one.
fn table_start(place: TablePlace, class: u64, memory: &impl ReadableMemory) -> Option<u64> {
    match place {
        TablePlace::Inline { offset } => Some(displace(class, offset)),
        TablePlace::Behind { pointer, offset } => {
            let holder = load_non_null(displace(class, pointer), memory)?;
            Some(displace(holder, offset))
        }
    }
}

/// The address of the first itable slot of `interface`, if `class` implements it.
fn find_interface(
    itable: ItableLayout,
    class: u64,
    interface: u64,
    memory: &impl ReadableMemory,
) -> Option<u64> {
    let mut row = table_start(itable.place, class, memory)?;
    while load_non_null(displace(row, itable.interface.into()), memory)? != interface {
        row = displace(row, itable.stride.into());
    }
    let methods = displace(row, itable.methods.into());
    if itable.relative {
        Some(class.wrapping_add(memory.load(methods, Width::Bits32)))
    } else {
        load_non_null(methods, memory)
    }
}

fn load_non_null(address: u64, memory: &impl ReadableMemory) -> Option<u64> {
    let word = memory.load(address, Width::Bits64);
    (word != 0).then_some(word)
}

/// Adds a signed offset to an address, and wraps as the processor does.
pub fn displace(address: u64, offset: i32) -> u64 {
    address.wrapping_add_signed(offset.into())
}
