//! On aarch64, an action's loads and stores come after the loads of its key, and of its own earlier
//! tests (rule `key-before-action`).
//!
//! No emulator reorders loads, and a real processor seldom does. So this steps through the code of
//! random plans, on any host, and checks for the dependencies and barriers that Arm's memory model
//! asks for.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::coverage::{Coverage, Way};
use super::isa::AARCH64;
use super::machine::Machine;
use super::oracle::{self, Expected};
use super::programs::REGION_BYTES;
use super::random::pick;
use super::scenario::Scenario;
use super::space::Space;
use super::stepper::{DecodedCode, Load, Loads, Trace};
use super::{cold, seeds, slots};
use crate::arch::aarch64::disassemble;
use crate::arch::aarch64::lower::Lowering;
use crate::stubs::eval::displace;
use crate::stubs::handlers::Handlers;
use crate::stubs::operator::Operator;
use crate::stubs::plan::{OperandSource, OriginSource, Plan, Routine, SAMPLE_THRESHOLD};
use crate::stubs::program::Node;
use crate::stubs::slot::Fallback;

const SEEDS: u64 = 7000;
/// A hit in the set test of a counting megamorphic stub. Its action is lowered as a bound stub's is, but
/// must not compare the threshold again.
const COUNTED_SET_TEST: Way = "counted set test";

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "it is the same on every host, and slow under QEMU")]
fn an_actions_loads_depend_on_each_load_of_its_key() {
    let space = Space::new();
    let mut coverage = Coverage::default();
    for seed in seeds(SEEDS) {
        space.reset();
        let mut rng = Rng::with_seed(seed);
        let mut scenario = Scenario::random_for(&AARCH64, &mut rng, &space);
        if rng.u8(..3) == 0 {
            slots::put_in_slot(&mut scenario, &AARCH64, &mut rng, &space);
        }
        let mut trial = OrderingTrial {
            space: &space,
            rng,
            lowering: Lowering::new(scenario.layout.clone().into()),
            scenario,
            code: DecodedCode::default(),
            listing: Vec::new(),
        };
        if catch_unwind(AssertUnwindSafe(|| trial.run(&mut coverage))).is_err() {
            let text = trial.listing.iter().map(|(at, bytes)| disassemble(bytes, *at) + "\n");
            panic!("seed {seed}: {:x?}\n{}", trial.scenario, String::from_iter(text));
        }
    }

    // Only calls in which both the key and the action have a load are counted.
    let tables = ["set test", "operand", "record", "mixed", "wide"];
    let others = ["guard", "slot", "counted", "below threshold", "cold case"];
    for way in [tables, others].concat() {
        for with in [way, "own handler", "two words"] {
            coverage.assert_more_than(10, way, with);
        }
    }
    for way in ["dense", "bit field", "narrow", "away from home"] {
        coverage.assert_more_than(10, way, way);
    }
    for way in ["guard", "set test", "operand", "record", "mixed"] {
        coverage.assert_more_than(10, way, "slot");
    }
    for way in ["operand", "record", "mixed"] {
        coverage.assert_more_than(10, way, "below threshold");
    }
    for way in ["past another origin", "past another key"] {
        coverage.assert_more_than(10, way, "cold case");
    }
    for how in ["barrier", "dependency"] {
        coverage.assert_more_than(100, "load after test", how);
    }
    for way in ["exit taken", "no exit taken"] {
        coverage.assert_more_than(100, way, "later comparison");
    }
    // These calls are counted even with no loads to order.
    coverage.assert_more_than(10, COUNTED_SET_TEST, COUNTED_SET_TEST);
}

/// After a miss the handler's code has no dependency on the key, and relies on this barrier.
#[test]
#[cfg(target_arch = "aarch64")]
fn the_trampoline_orders_the_keys_loads_before_it_leaves() {
    let start = crate::arch::aarch64::trampoline::address();
    let lines = (start..).step_by(4).map(|at| {
        // SAFETY: the scan ends at the trampoline's last instruction, and its code is readable.
        disassemble(&unsafe { *(at as *const [u8; 4]) }, 0)
    });
    let body = Vec::from_iter(lines.take_while(|line| !line.ends_with(" br x17\n")));
    assert!(body.iter().any(|line| line.ends_with(" dsb ishld\n")), "{}", body.concat());
}

/// The test of one scenario.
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
    fn run(&mut self, coverage: &mut Coverage) {
        // The stepper stops where there is no code.
        let miss = self.space.add_code(|_| vec![0; 4]);
        self.add_handlers();
        let mut machine = Machine::random(&mut self.rng, 0);
        let entry = match self.scenario.slot.clone() {
            Some(body) => self.add(Routine::Slot { body: &body, fallback: Fallback::At(miss) }),
            None if self.rng.u8(..5) == 0 => self.add_cold_stub(&machine, miss),
            None => self.add_stub(miss),
        };
        let end = entry + self.lowering.bytes().len() as u64;

        for call in self.scenario.calls() {
            self.scenario.set_registers(&mut machine, call);
            let answer = self.scenario.answers[0];
            let Some(mut expected) = oracle::expect(self.space, &self.scenario, &machine, answer)
            else {
                continue;
            };
            // Only hits are checked. A receiver that was made for an immediate's test may lead into
            // a table, whose loads could then not be told from the key's.
            let is_in_a_table = |&address: &u64| self.may_be_in_a_table(address);
            if expected.missed_key.is_some() || expected.key_loads.iter().any(is_in_a_table) {
                continue;
            }

            let watched = [&expected.key_loads[..], &expected.handler_loads].concat();
            let trace = self.code.run(self.space, entry, machine.registers, &watched);
            // A slot runs on into the VM's code, unless it has called a record's handler.
            let runs_on = self.scenario.slot.is_some() && !expected.ways.contains(&"mixed");
            assert_eq!(trace.target, expected.target.or(runs_on.then_some(end)));
            self.check_registers(&machine, &expected, &trace);
            let has_ordered_loads = self.check_order(&expected, &trace);
            self.check_no_needless_zeros(&expected, &trace);
            self.check_threshold_is_read_once(&expected, &trace);
            if ["set test", "below threshold"].iter().all(|way| expected.ways.contains(way)) {
                coverage.add(&[COUNTED_SET_TEST]);
            }

            if check_loads_follow_tests(&expected, &trace) {
                let how = if trace.load_barriers > 0 { "barrier" } else { "dependency" };
                coverage.add(&["load after test", how]);
            }
            if has_ordered_loads {
                if expected.counted.is_some() {
                    expected.ways.push("counted");
                }
                coverage.add(&expected.ways);
            }
        }
    }

    /// Whether `address` is at or above the start of any of the scenario's tables.
    fn may_be_in_a_table(&self, address: u64) -> bool {
        let Scenario { tables, cold, .. } = &self.scenario;
        let is_in_hashed = tables.probes.iter().any(|table| address >= table.buckets);
        is_in_hashed || cold.as_ref().is_some_and(|table| address >= table.start)
    }

    /// Checks that the stepper has followed the right path, and that the dependencies have changed
    /// no value.
    fn check_registers(&self, before: &Machine, expected: &Expected, trace: &Trace) {
        let mut wanted = before.registers;
        for &number in &self.scenario.layout.registers.scratch {
            wanted[usize::from(number)] = trace.registers[usize::from(number)];
        }
        for &(number, value) in &expected.outputs {
            wanted[usize::from(number)] = value;
        }
        assert_eq!(trace.registers, wanted);
    }

    /// Checks that the handler's loads and stores come after the loads of the key. Returns whether
    /// both the key and the handler had loads.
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
        key != 0 && !handler_loads.is_empty()
    }

    /// Checks that a handler makes at most one zero, and none with nothing to order, since each
    /// costs time. The probe of a table has an `eor` too, but of two registers, which is not
    /// counted.
    fn check_no_needless_zeros(&self, expected: &Expected, trace: &Trace) {
        let layout = &self.scenario.layout;
        let program = layout.handlers.program(expected.handler);
        if program.nodes.iter().any(|node| matches!(node, Node::Arithmetic(Operator::Xor, ..))) {
            // The handler's own arithmetic may look like such a zero.
            return;
        }
        // A load may be on the way to an exit that this call did not take.
        let may_load = !expected.handler_loads.is_empty() || !program.exits.is_empty();
        if self.scenario.cold.is_some() {
            // The cold stub serves any action, so it makes a zero from each word of the key.
            let words = 1 + usize::from(layout.second_key.is_some());
            let most = words + usize::from(may_load);
            return assert!(trace.zeros <= most, "a needless dependency in {trace:x?}");
        }
        let mut keys = layout.second_key.iter().chain([&layout.key]);
        let is_bound = self.scenario.cases.is_empty() && expected.ways[0] == "bound";
        let may_load_key = keys.any(|key| key.path.has_load()) && !is_bound;
        // The address of a field depends on the key already, if its offset comes from a table.
        let has_loaded_offset = expected.ways.iter().any(|way| ["operand", "mixed"].contains(way))
            && !expected.ways.contains(&"own handler")
            && !layout.field_base.has_load();
        let most = usize::from(may_load && may_load_key && !has_loaded_offset);
        assert!(trace.zeros <= most, "a needless dependency in {trace:x?}");
    }

    /// Checks that a call which is compared with the threshold is compared once. Another thread may
    /// add to the remainder at any time, so a second compare could miss in the middle of a hit.
    fn check_threshold_is_read_once(&self, expected: &Expected, trace: &Trace) {
        let Some(remainder) = self.scenario.remainder else { return };
        let threshold = displace(remainder.get(), SAMPLE_THRESHOLD);
        // A stray receiver or a field may be at the same address.
        let is_also_data =
            expected.key_loads.contains(&threshold) || expected.handler_loads.contains(&threshold);
        if expected.ways.contains(&"below threshold") && !is_also_data {
            let reads = trace.loads.iter().filter(|load| load.address == threshold).count();
            assert_eq!(reads, 1, "{trace:x?}");
        }
    }

    /// Adds the code of each handler for a table's records.
    fn add_handlers(&mut self) {
        let handlers = self.scenario.layout.handlers.clone();
        for id in Handlers::built_in().chain(self.scenario.handlers.clone()) {
            let (program, code) = handlers.get(id);
            let entry = self.add(Routine::Handler { program, source: OperandSource::InRecord });
            self.code.add_word(code.for_records(), entry);
        }
    }

    /// Adds a stub for the plan.
    fn add_stub(&mut self, miss: u64) -> u64 {
        let Scenario { otherwise, remainder, .. } = self.scenario;
        let cases = self.scenario.cases.clone();
        let tables = self.scenario.tables.probes.clone();
        let plan = Plan { cases: &cases, otherwise, remainder };
        self.add(Routine::Stub { plan, tables: &tables, origin: OriginSource::ReturnAddress, miss })
    }

    /// Replaces the plan with a cold table for the origin that `machine` has, and adds a cold stub.
    fn add_cold_stub(&mut self, machine: &Machine, miss: u64) -> u64 {
        // A call leaves its origin in x30, and a thunk in x16.
        let sources = [(OriginSource::ReturnAddress, 30), (OriginSource::Register, 16)];
        let (source, register) = pick(&mut self.rng, &sources);
        let origin = machine.registers[register];
        let table = cold::put_in_cold_table(&mut self.scenario, origin, &mut self.rng, self.space);
        self.add(Routine::ColdStub { table, origin: source, miss })
    }

    /// Adds the code of `routine`, and returns its address.
    fn add(&mut self, routine: Routine<'_>) -> u64 {
        let at = self.space.add_code(|at| self.lowering.lower(routine, at).to_vec());
        self.code.add(at, self.lowering.bytes());
        self.listing.push((at, self.lowering.bytes().to_vec()));
        at
    }
}

/// Checks that each of the handler's loads comes after those that it has branched on by then.
/// Returns whether any had such a load to follow.
fn check_loads_follow_tests(expected: &Expected, trace: &Trace) -> bool {
    let (handler_loads, _) = last_loads(&trace.loads, &expected.handler_loads);
    let own = handler_loads.iter().fold(0, |own, load| own | load.bit);
    for load in &handler_loads {
        let tested = load.tested & own;
        assert_eq!(load.after & tested, tested, "{load:x?} may run before a test in {trace:x?}");
    }
    handler_loads.iter().any(|load| load.tested & own != 0)
}

/// Finds the last of `loads` that have these `addresses`, in any order. Returns them, and the loads
/// that come before them all. Others may lie between them, which read operands from a record.
fn last_loads<'a>(mut loads: &'a [Load], addresses: &[u64]) -> (Vec<Load>, &'a [Load]) {
    let mut sought = addresses.to_vec();
    let mut found = Vec::new();
    while !sought.is_empty() {
        let (&last, earlier) = loads.split_last().expect("each load that the evaluator makes");
        if let Some(index) = sought.iter().position(|&address| address == last.address) {
            sought.swap_remove(index);
            found.push(last);
        }
        loads = earlier;
    }
    (found, loads)
}
