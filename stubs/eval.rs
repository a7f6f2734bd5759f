//! The meaning of a plan.

use super::action::Action;
use super::dispatch::{
    ItableLayout, Route, SlotLayout, TableLayout, TablePlace, VTABLE_SLOT_BYTES,
};
use super::key::{KeyLayout, Keys, Step, Width};
use super::plan::{CachedCase, Counter, Layout, Otherwise, Plan};
use super::table::Probe;
use crate::address::CodePtr;

/// Everything outside the plan that a stub touches.
pub trait Memory {
    /// Reads the VM's memory.
    fn load(&self, address: u64, width: Width) -> u64;
    /// Reads one of the words of a [`Probe`]'s slots. Later reads come after it.
    fn table_word(&self, slots: u64, index: usize) -> u64;
    fn record(&self, address: u64) -> Action;
    fn count(&self, counter: Counter);
}

/// A call's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keyed {
    pub key: Keys,
    /// The first came from an object, so it leads to a class with tables.
    pub has_class: bool,
}

pub fn follow(steps: &[Step], start: u64, memory: &impl Memory) -> u64 {
    steps.iter().fold(start, |word, step| match *step {
        Step::And(mask) => word & mask,
        Step::Add(addend) => word.wrapping_add(addend),
        Step::ShiftLeft(bits) => word << bits,
        Step::ShiftRight(bits) => word >> bits,
        Step::Load { width, offset } => memory.load(displace(word, offset), width),
    })
}

pub fn key(layout: &KeyLayout, receiver: u64, memory: &impl Memory) -> Keyed {
    match layout.immediates.iter().find(|immediate| immediate.test.accepts(receiver)) {
        Some(immediate) => Keyed { key: immediate.key.into(), has_class: false },
        None => Keyed { key: follow(&layout.path.steps, receiver, memory).into(), has_class: true },
    }
}

/// The second word, which is zero if the family has none. `argument` gives one by its index.
#[inline]
pub fn second_key(layout: &Layout, argument: impl Fn(usize) -> u64, memory: &impl Memory) -> u64 {
    layout.second_key.as_ref().map_or(0, |it| key(it, argument(it.path.argument), memory).key.first)
}

/// Both words. `argument` gives one by its index.
pub fn keys(layout: &Layout, argument: impl Fn(usize) -> u64, memory: &impl Memory) -> Keyed {
    let mut keyed = key(&layout.key, argument(layout.key.path.argument), memory);
    keyed.key.second = second_key(layout, argument, memory);
    keyed
}

/// The way out that `plan` takes for `receiver`, or `None` for a miss.
#[allow(dead_code, reason = "for tests and the model")]
pub fn dispatch(
    layout: &Layout,
    plan: Plan<'_>,
    tables: &[Probe],
    receiver: Keyed,
    memory: &impl Memory,
) -> Option<Action> {
    guarded(plan.guards, receiver.key, memory).or_else(|| {
        unguarded(
            layout,
            plan,
            |key| tables.iter().find_map(|it| it.find(key, memory)),
            receiver,
            memory,
        )
    })
}

/// The first half of a dispatch. A lookup calls the halves itself, to read no more than it needs.
#[inline(always)]
pub fn guarded(guards: &[CachedCase], key: Keys, memory: &impl Memory) -> Option<Action> {
    let guard = guards.iter().find(|guard| guard.key == key)?;
    guard.counter.into_iter().for_each(|counter| memory.count(counter));
    Some(guard.action)
}

/// The second half, for a receiver that no guard matched. `probe` asks the tables.
#[inline(always)]
pub fn unguarded(
    layout: &Layout,
    plan: Plan<'_>,
    probe: impl FnOnce(Keys) -> Option<Action>,
    receiver: Keyed,
    memory: &impl Memory,
) -> Option<Action> {
    let action = match plan.otherwise {
        Otherwise::Action(action) => action,
        Otherwise::Miss => return probe(receiver.key),
        Otherwise::Megamorphic(route) => {
            let key = if let Route::FixedKey(key) = route { key.into() } else { receiver.key };
            let in_class = receiver
                .has_class
                .then(|| through_tables(&layout.tables, route, key.first, memory));
            match in_class {
                Some(Some(action)) => action,
                _ => probe(key)?,
            }
        }
    };
    plan.remainder.into_iter().for_each(|counter| memory.count(counter));
    Some(action)
}

fn through_tables(
    tables: &TableLayout,
    route: Route,
    key: u64,
    memory: &impl Memory,
) -> Option<Action> {
    let class = || follow(&tables.class, key, memory);
    let (slots, slot) = match route {
        Route::Hashed | Route::FixedKey(_) => return None,
        Route::Vtable { slot } => (locate(tables.vtable?, class(), memory)?, slot),
        Route::Itable { interface, slot } => {
            (find_interface(tables.itable?, class(), interface, memory)?, slot)
        }
    };
    let entry = pointer(slots.wrapping_add(u64::from(slot) * VTABLE_SLOT_BYTES), memory)?;
    Some(match tables.slot {
        SlotLayout::Code => Action::call(CodePtr(entry)),
        SlotLayout::Record { code, as_data } => {
            let code = pointer(displace(entry, code), memory)?;
            if as_data {
                Action::call_with(CodePtr(code), entry)
            } else {
                Action::call(CodePtr(code))
            }
        }
    })
}

fn locate(place: TablePlace, class: u64, memory: &impl Memory) -> Option<u64> {
    Some(match place {
        TablePlace::Inline { offset } => displace(class, offset),
        TablePlace::Behind { pointer: at, offset } => {
            displace(pointer(displace(class, at), memory)?, offset)
        }
    })
}

fn find_interface(
    itable: ItableLayout,
    class: u64,
    interface: u64,
    memory: &impl Memory,
) -> Option<u64> {
    let mut row = locate(itable.place, class, memory)?;
    while pointer(displace(row, itable.interface.into()), memory)? != interface {
        row = displace(row, itable.stride.into());
    }
    let methods = displace(row, itable.methods.into());
    Some(if itable.relative {
        class.wrapping_add(memory.load(methods, Width::Bits32))
    } else {
        pointer(methods, memory)?
    })
}

fn pointer(address: u64, memory: &impl Memory) -> Option<u64> {
    Some(memory.load(address, Width::Bits64)).filter(|&word| word != 0)
}

pub fn displace(address: u64, offset: i32) -> u64 {
    address.wrapping_add_signed(offset.into())
}
