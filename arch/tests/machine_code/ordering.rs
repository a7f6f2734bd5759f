//! On aarch64, an action's loads and stores come after the loads of its key (rule `key-before-action`).
//!
//! No emulator reorders loads, and a real processor seldom does. So this steps through the code of
//! random plans, on any host, and checks for the dependencies and barriers that Arm's memory model
//! asks for.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::isa::AARCH64;
use super::machine::Machine;
use super::oracle::{self, Expected};
use super::programs::REGION_BYTES;
use super::random::pick;
use super::scenario::Scenario;
use super::space::Space;
use super::stepper::{DecodedCode, Load, Loads, Trace};
use crate::arch::aarch64::disassemble;
use crate::arch::aarch64::lower::Lowering;
use crate::stubs::handlers::Handlers;
use crate::stubs::plan::{
    Admits, CachedCase, Fallback, InlineCase, OperandSource, Origin, Otherwise, Plan, Routine,
};

/// `PICACHE_BACKEND_SEEDS` asks for more.
const SEEDS: u64 = 4000;

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "it is the same on every host, and slow under QEMU")]
fn an_actions_loads_depend_on_each_load_of_its_key() {
    let space = Space::new();
    let mut seen = BTreeMap::new();
    for seed in 0..std::env::var("PICACHE_BACKEND_SEEDS").map_or(SEEDS, |it| it.parse().unwrap()) {
        space.reset();
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::random_for(&AARCH64, &mut rng, &space);
        let lowering = Lowering::new(scenario.layout.clone().into());
        let (code, listing) = Default::default();
        let mut trial = OrderingTrial { space: &space, rng, scenario, lowering, code, listing };
        if catch_unwind(AssertUnwindSafe(|| trial.run(&mut seen))).is_err() {
            let text = trial.listing.iter().map(|(at, bytes)| disassemble(bytes, *at) + "\n");
            panic!("seed {seed}: {:x?}\n{}", trial.scenario, String::from_iter(text));
        }
    }
    // Only calls in which both the key and the action have a load are counted.
    let anywhere = ["guard", "slot", "set test", "operand", "mixed", "wide", "counted"];
    let with = |way| [(way, way), (way, "own handler"), (way, "two words")];
    let alone = ["dense", "narrow", "away from home"].map(|way| (way, way));
    for pair in anywhere.into_iter().flat_map(with).chain(alone) {
        assert!(seen.get(&pair).is_some_and(|&calls| calls > 10), "{pair:?} in {seen:?}");
    }
}

/// After a miss the handler's code has no dependency on the key, and relies on this barrier.
#[test]
#[cfg(target_arch = "aarch64")]
fn the_trampoline_orders_the_keys_loads_before_it_leaves() {
    let start = crate::arch::aarch64::trampoline::address();
    let words = (start..).step_by(4).map(|at| {
        // SAFETY: the scan ends at the trampoline's last instruction, and its code is readable.
        disassemble(&unsafe { *(at as *const [u8; 4]) }, 0)
    });
    let body = Vec::from_iter(words.take_while(|line| !line.ends_with(" br x17\n")));
    assert!(body.iter().any(|line| line.ends_with(" dsb ishld\n")), "{}", body.concat());
}

struct OrderingTrial<'a> {
    space: &'a Space,
    rng: Rng,
    scenario: Scenario,
    lowering: Lowering,
    code: DecodedCode,
    /// The same code as bytes, for the report of a failure.
    listing: Vec<(u64, Vec<u8>)>,
}

impl OrderingTrial<'_> {
    fn run(&mut self, seen: &mut BTreeMap<(&str, &str), usize>) {
        // The stepper stops where there is no code.
        let miss = self.space.add_code(|_| vec![0; 4]);
        let admits = pick(&mut self.rng, &[Admits::WholeKey, Admits::OnlyImmediates]);
        let slot = if self.rng.u8(..4) == 0 { self.add_slot(miss, admits) } else { None };
        let entry = match slot {
            Some((start, _)) => start,
            None => self.add_stub(miss),
        };

        let Scenario { layout, receivers, others, .. } = &self.scenario;
        let argument = |index: usize| usize::from(layout.registers.arguments[index]);
        let mut machine = Machine::random(&mut self.rng, 0);
        for &(number, tag) in &layout.registers.tags {
            machine.registers[usize::from(number)] = tag;
        }
        machine.registers[argument(layout.field_base.argument)] = self.scenario.field_object;
        for (&receiver, &other) in
            receivers.iter().flat_map(|it| others.iter().map(move |other| (it, other)))
        {
            machine.registers[argument(layout.key.path.argument)] = receiver;
            machine.registers[argument(2)] = other;
            let expected =
                oracle::expect(self.space, &self.scenario, &machine, self.scenario.answers[0]);
            let Some(mut expected) = expected.filter(|it| it.missed_key.is_none()) else {
                continue;
            };
            let has_object = oracle::immediates_in_guard(&self.scenario, &machine).contains(&false);
            if slot.is_some() && admits == Admits::OnlyImmediates && has_object {
                continue;
            }
            let trace = self.code.run(self.space, entry, machine.registers, &expected.key_loads);

            // The stepper has followed the right path, and the dependencies have changed no value.
            assert_eq!(trace.target, expected.target.or(slot.map(|(_, end)| end)));
            let mut wanted = machine.registers;
            for &number in &layout.registers.scratch {
                wanted[usize::from(number)] = trace.registers[usize::from(number)];
            }
            for &(number, value) in &expected.outputs {
                wanted[usize::from(number)] = value;
            }
            assert_eq!(trace.registers, wanted);

            let has_ordered_loads = self.check_order(&expected, &trace);
            if has_ordered_loads {
                if slot.is_some() {
                    expected.ways[0] = "slot";
                }
                expected.ways.extend(expected.counted.map(|_| "counted"));
                for &way in &expected.ways {
                    for &with in &expected.ways {
                        *seen.entry((way, with)).or_default() += 1;
                    }
                }
            }
        }
    }

    /// Returns whether there were loads to put in order.
    fn check_order(&self, expected: &Expected, trace: &Trace) -> bool {
        let (handler_loads, earlier) = last_loads(&trace.loads, &expected.handler_loads);
        // These ways take the same action whatever the key is.
        let is_keyed = !["bound", "fixed key"].contains(&expected.ways[0]);
        // A vtable or an itable is chosen by the first word alone, and leads only to calls.
        let is_by_class = ["vtable", "itable"].contains(&expected.ways[0]);
        let mut key: Loads = 0;
        if is_keyed && !is_by_class {
            for address in &expected.key_loads {
                // If a stub loads its key twice, the later load chooses the action.
                key |= earlier.iter().rfind(|load| load.address == *address).unwrap().bit;
            }
        }
        for load in &handler_loads {
            assert_eq!(load.after & key, key, "{load:x?} may run before the key in {trace:x?}");
        }

        let region = self.scenario.region..self.scenario.region + REGION_BYTES;
        let stores = trace.stores.iter().filter(|store| region.contains(&store.address));
        for (index, store) in stores.enumerate() {
            assert_eq!(store.after & key, key, "{store:x?} may run before the key in {trace:x?}");
            assert_eq!(store.barriers, index, "one barrier between each two stores");
        }

        // A zero costs time, so there is one for each load at most, and none with nothing to order.
        // A table's probe has an `eor` too, but of two registers.
        let layout = &self.scenario.layout;
        let mut keys = layout.second_key.iter().chain([&layout.key]);
        let is_bound = self.scenario.guards.is_empty() && expected.ways[0] == "bound";
        let may_load_key = keys.any(|key| key.path.has_load()) && !is_bound;
        let has_loaded_offset = expected.ways.iter().any(|way| ["operand", "mixed"].contains(way))
            && !expected.ways.contains(&"own handler")
            && !layout.field_base.has_load();
        let most = if may_load_key && !has_loaded_offset { handler_loads.len() } else { 0 };
        assert!(trace.zeros <= most, "a needless dependency in {trace:x?}");

        key != 0 && !handler_loads.is_empty()
    }

    /// Adds a stub for the plan, and the code of each handler for a table's records.
    fn add_stub(&mut self, miss: u64) -> u64 {
        let handlers = self.scenario.layout.handlers.clone();
        for id in Handlers::built_in().chain(self.scenario.handlers.clone()) {
            let (program, entries) = handlers.get(id);
            let entry = self.add(Routine::Handler { program, given: OperandSource::InRecord });
            self.code.add_word(entries.for_records(), entry);
        }
        let (guards, tables) = (self.scenario.guards.clone(), self.scenario.tables.probes.clone());
        let (otherwise, remainder) = (self.scenario.otherwise, self.scenario.remainder);
        let plan = Plan { guards: &guards, otherwise, remainder };
        self.add(Routine::Stub { plan, tables: &tables, origin: Origin::ReturnAddress, miss })
    }

    /// Cuts the plan down to one case that returns, and gives the start and the end of a slot's
    /// body for it.
    fn add_slot(&mut self, miss: u64, admits: Admits) -> Option<(u64, u64)> {
        let Scenario { layout, answers, keys, .. } = &self.scenario;
        let action =
            *answers.iter().find(|it| layout.handlers.get(it.handler).0.target.is_none())?;
        let key = Some(pick(&mut self.rng, keys)).filter(|_| self.rng.u8(..8) > 0);
        self.scenario.guards =
            Vec::from_iter(key.map(|key| CachedCase { key, action, counter: None }));
        self.scenario.otherwise = key.map_or(Otherwise::Action(action), |_| Otherwise::Miss);
        (self.scenario.tables, self.scenario.remainder) = Default::default();
        let case = Some(InlineCase { key, action });
        let start = self.add(Routine::Slot { case, admits, fallback: Fallback::At(miss) });
        Some((start, start + self.lowering.bytes().len() as u64))
    }

    fn add(&mut self, routine: Routine<'_>) -> u64 {
        let at = self.space.add_code(|at| self.lowering.lower(routine, at).to_vec());
        self.code.add(at, self.lowering.bytes());
        self.listing.push((at, self.lowering.bytes().to_vec()));
        at
    }
}

/// Finds the last of `loads` that have these `addresses` in this order. Returns them, and the loads
/// that come before them. Others may lie between them, which read operands from a record.
fn last_loads<'a>(mut loads: &'a [Load], addresses: &[u64]) -> (Vec<Load>, &'a [Load]) {
    let mut found = Vec::new();
    for &address in addresses.iter().rev() {
        let index = loads.iter().rposition(|load| load.address == address).unwrap();
        found.push(loads[index]);
        loads = &loads[..index];
    }
    (found, loads)
}
