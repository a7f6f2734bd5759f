//! Random bodies for inline slots.

use fastrand::Rng;

use super::isa::Isa;
use super::random::pick;
use super::scenario::Scenario;
use super::space::Space;
use super::tables::RandomTables;
use crate::stubs::dispatch::Route;
use crate::stubs::plan::{CachedCase, Otherwise};
use crate::stubs::slot::{Admits, InlineCase, SlotBody};

/// Cuts the scenario's plan down to what one inline slot holds, and returns that body. The slot may
/// get registers of its own.
pub fn put_in_slot(scenario: &mut Scenario, isa: &Isa, rng: &mut Rng, space: &Space) -> SlotBody {
    let body = choose_body(scenario, rng, space);
    scenario.slot = Some(body);
    scenario.remainder = None;
    if !makes_call(scenario, body) && scenario.layout.second_key.is_none() && rng.u8(..3) == 0 {
        share_receivers_register(scenario, isa);
    }
    body
}

/// Whether the body may end in a call, so that its fallback must be out of line.
pub fn makes_call(scenario: &Scenario, body: SlotBody) -> bool {
    let handler = match body {
        SlotBody::Empty => return false,
        SlotBody::Case { case, .. } => Some(case.action.handler),
        SlotBody::Probe { table, .. } => table.payload.handler(),
        SlotBody::VmTable(_) => None,
    };
    handler.is_none_or(|handler| scenario.layout.handlers.program(handler).target.is_some())
}

fn choose_body(scenario: &mut Scenario, rng: &mut Rng, space: &Space) -> SlotBody {
    let takes_immediates = rng.bool();
    let cases =
        Vec::from_iter(scenario.all_cases.iter().map(|&case| CachedCase { counter: None, ..case }));
    scenario.cases.clear();
    match (scenario.otherwise, &scenario.tables.probes[..]) {
        (Otherwise::Megamorphic(route @ (Route::Vtable { .. } | Route::Itable { .. })), _) => {
            SlotBody::VmTable(route)
        }
        (Otherwise::Megamorphic(Route::Hashed), &[table]) => {
            SlotBody::Probe { table, takes_immediates }
        }
        (Otherwise::Miss, _) if cases.len() > 1 && rng.u8(..4) > 0 => {
            scenario.tables = RandomTables::default();
            scenario.tables.add_fixed(rng, space, &scenario.layout, &cases);
            SlotBody::Probe { table: scenario.tables.probes[0], takes_immediates }
        }
        _ => one_case(scenario, rng),
    }
}

fn one_case(scenario: &mut Scenario, rng: &mut Rng) -> SlotBody {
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
    SlotBody::Case { case, admits }
}

/// Has the last argument arrive in the receiver's register, as in `a.x = a`. A miss is then answered
/// only by handlers that could be in such a slot.
fn share_receivers_register(scenario: &mut Scenario, isa: &Isa) {
    let mut layout = scenario.layout.clone();
    layout.registers.arguments[2] = layout.registers.arguments[layout.key.path.argument];
    let suits = |&handler: &_| {
        let program = layout.handlers.program(handler);
        program.target.is_none() && (isa.fits)(&layout, program)
    };
    if scenario.handlers.iter().all(suits) {
        scenario.layout = layout;
        scenario.shares_a_register = true;
    }
}
