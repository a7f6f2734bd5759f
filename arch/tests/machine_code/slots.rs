//! Random bodies for inline slots.

use fastrand::Rng;

use super::isa::Isa;
use super::random::pick;
use super::scenario::Scenario;
use super::space::Space;
use super::tables::RandomTables;
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::stubs::plan::{CachedCase, Otherwise};
use crate::stubs::slot::{Admits, InlineCase, SlotStep};

/// Cuts the scenario's plan down to what one inline slot holds. The slot may get registers of its
/// own.
pub fn put_in_slot(scenario: &mut Scenario, isa: &Isa, rng: &mut Rng, space: &Space) {
    let body = choose_body(scenario, rng, space);
    scenario.remainder = None;
    if !makes_call(scenario, &body) && scenario.layout.second_key.is_none() && rng.u8(..3) == 0 {
        share_receivers_register(scenario, isa);
    }
    scenario.slot = Some(body);
}

/// Whether the body may end in a call, so that its fallback must be out of line.
pub fn makes_call(scenario: &Scenario, body: &[SlotStep]) -> bool {
    let handler = match body[body.len() - 1] {
        SlotStep::Case { case, .. } => Some(case.action.handler),
        SlotStep::Probe(table) => table.payload.handler(),
        SlotStep::VmTable(_) => None,
    };
    handler.is_none_or(|handler| scenario.layout.handlers.program(handler).target.is_some())
}

fn choose_body(scenario: &mut Scenario, rng: &mut Rng, space: &Space) -> Vec<SlotStep> {
    scenario.cases.clear();
    let step = match (scenario.otherwise, &scenario.tables.probes[..]) {
        (Otherwise::Megamorphic(route @ (Route::Vtable { .. } | Route::Itable { .. })), _) => {
            SlotStep::VmTable(route)
        }
        (Otherwise::Megamorphic(Route::Hashed), &[table]) => SlotStep::Probe(table),
        (Otherwise::Miss, _) if scenario.keys.len() > 2 && rng.u8(..4) == 0 => {
            return guards_in_turn(scenario, rng);
        }
        (Otherwise::Miss, _) if scenario.all_cases.len() > 1 && rng.u8(..4) > 0 => {
            return several_cases(scenario, rng, space);
        }
        _ => one_case(scenario, rng),
    };
    vec![step]
}

/// A guard for each of three keys, whose actions return.
fn guards_in_turn(scenario: &mut Scenario, rng: &mut Rng) -> Vec<SlotStep> {
    let mut actions = scenario.answers.clone();
    actions.retain(|action| scenario.layout.handlers.program(action.handler).target.is_none());
    actions.push(Action::constant(rng.u64(..)));

    scenario.tables = RandomTables::default();
    let mut body = Vec::new();
    for key in rng.choose_multiple(scenario.keys.clone(), 3) {
        let action = pick(rng, &actions);
        scenario.cases.push(CachedCase { key, action, counter: None });
        let case = InlineCase { key: Some(key), action };
        body.push(SlotStep::Case { case, admits: Admits::WholeKey });
    }
    body
}

/// A step for the cases of each of two handlers that return, and then one for the rest.
fn several_cases(scenario: &mut Scenario, rng: &mut Rng, space: &Space) -> Vec<SlotStep> {
    let mut groups: [Vec<CachedCase>; 3] = Default::default();
    for &case in &scenario.all_cases {
        let handler = case.action.handler;
        let returns = scenario.layout.handlers.program(handler).target.is_none();
        let may_join = |group: &Vec<CachedCase>| {
            returns && group.first().is_none_or(|other| other.action.handler == handler)
        };
        let index = groups[..2].iter().position(may_join).unwrap_or(2);
        groups[index].push(CachedCase { counter: None, ..case });
    }

    scenario.tables = RandomTables::default();
    let mut body = Vec::new();
    for group in groups {
        if let [case] = group[..] {
            scenario.cases.push(case);
            let case = InlineCase { key: Some(case.key), action: case.action };
            body.push(SlotStep::Case { case, admits: Admits::WholeKey });
        } else if !group.is_empty() {
            let table = scenario.tables.add_fixed(rng, space, &scenario.layout, &group);
            body.push(SlotStep::Probe(table));
        }
    }
    body
}

fn one_case(scenario: &mut Scenario, rng: &mut Rng) -> SlotStep {
    let admits = pick(rng, &[Admits::WholeKey, Admits::OnlyImmediates]);
    let mut key = pick(rng, &scenario.keys);
    if admits == Admits::OnlyImmediates
        && let Some(immediate) = rng.choice(&scenario.layout.key.immediates)
    {
        key.first = immediate.key;
    }
    let is_bound = rng.u8(..8) == 0;
    let action = pick(rng, &scenario.answers);
    let case = InlineCase { key: if is_bound { None } else { Some(key) }, action };
    scenario.keep_only(case);
    SlotStep::Case { case, admits }
}

/// Has the last argument arrive in the receiver's register, as in `a.x = a`. A miss is then
/// answered only by handlers that could be in such a slot.
fn share_receivers_register(scenario: &mut Scenario, isa: &Isa) {
    let mut layout = scenario.layout.clone();
    layout.registers.arguments[2] = layout.registers.arguments[layout.key.path.argument];
    let suits = |&handler: &_| {
        let program = layout.handlers.program(handler);
        program.target.is_none() && program.exits.is_empty() && isa.fits(&layout, program)
    };
    if scenario.handlers.iter().all(suits) {
        scenario.layout = layout;
        scenario.shares_a_register = true;
    }
}
