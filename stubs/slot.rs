//! What the body of an inline slot does, as plain data, and the evaluator's definition of it.
//!
//! A body is part of the VM's function. It either carries out an action and runs on into the VM's
//! code, or jumps to the slot's *fallback* with the arguments intact. The fallback is an ordinary
//! call, which is right for every receiver. So a body may turn away whatever is awkward for it.
//!
//! A body is a list of *steps*, and nearly always has just one. Each step serves the call, or turns
//! it away to the next step, and the last one to the fallback. A body with no steps only leads into
//! a fallback that comes next.
//!
//! Where a stub would jump to a callee, a step calls it. Only the last step may, so no return
//! address ever points into a body (rule `slot-bodies`).

use super::action::Action;
use super::dispatch::Route;
use super::eval::{self, Keyed, ReadableMemory};
use super::key::{KeyLayout, Keys};
use super::plan::{Layout, Registers};
use super::table::Probe;

/// One step of the body of an inline slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotStep {
    /// It has a guard for one key, or no guard, and then that action.
    Case { case: InlineCase, admits: Admits },
    /// It probes the table, but looks only in the key's home. It turns every immediate away, since
    /// the branches that work out their keys are better predicted in a stub, which sites share.
    Probe(Probe),
    /// It calls the method that the route finds in the VM's vtable or itable.
    VmTable(Route),
}

/// The one case that a step carries out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InlineCase {
    /// The key that the guard compares with. It is `None` for a bound site, which needs no guard.
    pub key: Option<Keys>,
    pub action: Action,
}

/// Which receivers the guard of an inline slot lets through, when its key is that of some
/// immediates. An object's class may have the same key, as a boxed integer's might.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admits {
    /// The guard admits the immediates, and any object that has the key.
    WholeKey,
    /// The guard admits only the immediates, and sends every object to the call. It loads no class,
    /// and so is shorter.
    OnlyImmediates,
}

/// Where an inline slot finds the ordinary call, which it takes when its guard fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// The call is at this address.
    At(u64),
    /// The call is the instruction after the slot, so a hit must step over it.
    Next,
}

impl Fallback {
    pub fn address(self) -> Option<u64> {
        if let Fallback::At(address) = self { Some(address) } else { None }
    }
}

/// A slot's options, once they have been checked against its family.
#[derive(Debug, Default)]
pub struct SlotForm {
    pub may_call: bool,
    /// The slot's own convention. `None` if it is the family's.
    pub registers: Option<Box<Registers>>,
    /// Whether the VM must run code of its own around the call, which therefore cannot come
    /// straight after the slot.
    pub needs_call_out_of_line: bool,
}

/// Where an inline slot is, and what its gate allows.
#[derive(Clone, Copy, Debug)]
pub struct SlotPlace {
    /// The address of the gate.
    pub start: u64,
    /// The length of the slot, its gate included.
    pub len: usize,
    pub fallback: Fallback,
    /// Whether one store can change all of the gate's bytes. If not, only its first four change.
    pub can_change_whole_gate: bool,
}

/// A slot whose gate has just been opened. Only the loom model needs this, since it cannot run
/// bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenedSlot<'a> {
    pub body: &'a [SlotStep],
    /// The length of the slot, its gate included.
    pub len: usize,
}

/// The tables that `body` probes.
pub fn tables(body: &[SlotStep]) -> Vec<Probe> {
    let table = |step: &SlotStep| match *step {
        SlotStep::Probe(table) => Some(table),
        SlotStep::Case { .. } | SlotStep::VmTable(_) => None,
    };
    body.iter().filter_map(table).collect()
}

/// Whether `body` has several steps, and each is a guard of one word that no immediate has. One test
/// for immediates can then serve all the steps.
pub fn has_only_guards_of_objects(layout: &Layout, body: &[SlotStep]) -> bool {
    let is_guard_of_object = |step: &SlotStep| match *step {
        SlotStep::Case { case: InlineCase { key: Some(key), .. }, .. } => {
            !layout.key.is_immediates(key.first)
        }
        _ => false,
    };
    body.len() > 1 && layout.second_key.is_none() && body.iter().all(is_guard_of_object)
}

/// The action that `body` takes, or `None` if it goes to the fallback. `argument` returns the
/// call's argument with a given index.
#[allow(dead_code, reason = "for tests and the model")]
pub fn dispatch(
    layout: &Layout,
    body: &[SlotStep],
    argument: impl Fn(usize) -> u64,
    memory: &impl ReadableMemory,
) -> Option<Action> {
    body.iter().find_map(|step| step.dispatch(layout, &argument, memory))
}

impl SlotStep {
    fn dispatch(
        self,
        layout: &Layout,
        argument: impl Fn(usize) -> u64,
        memory: &impl ReadableMemory,
    ) -> Option<Action> {
        let word = |key: &KeyLayout| eval::key(key, argument(key.path.argument), memory);
        let keys = || eval::keys(layout, &argument, memory).key;
        let words = || [Some(&layout.key), layout.second_key.as_ref()].into_iter().flatten();
        match self {
            SlotStep::Case { case: InlineCase { key: None, action }, .. } => Some(action),
            SlotStep::Case { case: InlineCase { key: Some(key), action }, admits } => {
                let is_turned_away = |layout: &KeyLayout| {
                    let Keyed { key, has_class } = word(layout);
                    has_class && layout.is_immediates(key.first)
                };
                let is_admitted = admits == Admits::WholeKey || !words().any(is_turned_away);
                (is_admitted && keys() == key).then_some(action)
            }
            SlotStep::Probe(table) => {
                if !words().all(|layout| word(layout).has_class) {
                    return None;
                }
                Probe { may_collide: false, ..table }.find(keys(), memory)
            }
            SlotStep::VmTable(route) => {
                let Keyed { key, has_class } = word(&layout.key);
                if !has_class {
                    return None;
                }
                eval::find_in_class(&layout.vm_tables, route, key.first, memory)
            }
        }
    }
}
