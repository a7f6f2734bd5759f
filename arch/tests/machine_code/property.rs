//! Machine code and the evaluator agree on random scenarios.

use crate::address::CodePtr;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::machine::{Context, Machine};
use super::random::{self, pick};
use super::scenario::Scenario;
use super::space::{CALLEES, Space};
use super::{cpu, oracle};
use crate::arch::host::lower::Lowering;
use crate::arch::host::{abi, disassemble, site};
use crate::arch::{Branch, Frame};
use crate::stubs::action::Action;
use crate::stubs::handlers::Handlers;
use crate::stubs::plan::{
    Admits, CachedCase, Counter, Fallback, InlineCase, Layout, OperandSource, Origin, Otherwise,
    Routine, SpillArea,
};

/// `PICACHE_BACKEND_SEEDS` asks for more.
const SEEDS: u64 = 4000;
/// The id of the callee behind a prefix or a slot.
const FOLLOWER: u64 = CALLEES + 1;

#[test]
fn machine_code_agrees_with_the_evaluator() {
    let space = Space::new();
    let mut seen = BTreeMap::new();
    for seed in 0..std::env::var("PICACHE_BACKEND_SEEDS").map_or(SEEDS, |it| it.parse().unwrap()) {
        space.reset();
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::random(&mut rng, &space);
        let lowering = Lowering::new(scenario.layout.clone().into());
        let mut trial = Trial { space: &space, lowering, rng, scenario, stub: None };
        if catch_unwind(AssertUnwindSafe(|| trial.run(&mut seen))).is_err() {
            let code = trial.stub.map(|(at, bytes)| disassemble(&bytes, at)).unwrap_or_default();
            panic!("seed {seed}: {:x?}\n{code}", trial.scenario);
        }
    }
    let anywhere = ["bound", "guard", "itable", "miss", "prefix", "slot", "vtable"].into_iter();
    let anywhere =
        anywhere.chain(["wide", "away from home", "set test", "callee", "operand", "mixed"]);
    let anywhere = anywhere.chain(["slot for immediates"]);
    let with_handler = ["bound", "guard", "miss", "slot", "set test", "operand", "mixed"];
    let wanted = anywhere.flat_map(|way| [(way, way), (way, "two words")]);
    let wanted = wanted.chain(["fixed key", "dense", "narrow"].map(|way| (way, way)));
    for pair in wanted.chain(with_handler.map(|way| (way, "own handler"))) {
        let least = if pair.0 == pair.1 { 100 } else { 10 };
        assert!(seen.get(&pair).is_some_and(|&calls| calls > least), "{pair:?} in {seen:?}");
    }
}

/// Code that falls through into another's.
#[derive(Clone, Copy, PartialEq)]
enum FallThrough {
    /// With the address of its callee.
    Prefix(u64),
    Slot(Admits),
}

/// What the trampoline was given.
#[derive(Debug, PartialEq)]
struct SeenMiss {
    key: u64,
    origin: u64,
    return_address: u64,
    caller_stack: u64,
    arguments: Vec<u64>,
}

struct Trial<'a> {
    space: &'a Space,
    lowering: Lowering,
    rng: Rng,
    scenario: Scenario,
    stub: Option<(u64, Vec<u8>)>,
}

impl Trial<'_> {
    fn run(&mut self, seen: &mut BTreeMap<(&str, &str), usize>) {
        let (registers, handlers) =
            (self.scenario.layout.registers.clone(), self.scenario.layout.handlers.clone());
        for id in Handlers::built_in().chain(self.scenario.handlers.clone()) {
            let (program, entries) = handlers.get(id);
            for given in [OperandSource::InRecord, OperandSource::ByMiss] {
                entries.set(given, self.add(Routine::Handler { program, given }));
            }
        }
        let (answer, missed) = (Cell::new(Action::call(CodePtr(0))), Cell::new(None));
        let resolve = |frame: &mut Frame| {
            let Frame { key, origin, return_address, caller_stack, .. } = *frame;
            let arguments = select(&frame.registers, &registers.arguments);
            missed.set(Some(SeenMiss { key, origin, return_address, caller_stack, arguments }));
            let handover = abi::hand_over(&registers, answer.get());
            for (register, value) in handover.registers.into_iter().flatten() {
                frame.registers[usize::from(register)] = value;
            }
            frame.key = handover.parked;
            frame.resume = handlers.get(answer.get().handler).1.get(OperandSource::ByMiss);
        };
        let context = Context::new(&resolve);
        let (trampoline, vector_bytes) = pick(&mut self.rng, &Vec::from_iter(cpu::trampolines()));
        let origin = pick(&mut self.rng, &[Origin::ReturnAddress, Origin::Register]);
        let miss = self.add(Routine::MissEntry { origin, context: context.address(), trampoline });
        let (entry, patch_point_end) = self.add_site(origin, miss);
        let fall_through = match self.rng.u8(..4) {
            0 => self.add_prefix(origin, miss),
            1 if origin == Origin::ReturnAddress => self.add_slot(miss),
            _ => None,
        };
        let stub = fall_through.map_or_else(|| self.add_stub(origin, miss), |(entry, _)| entry);
        self.space.patch(patch_point_end, stub);

        let kept = kept_registers(&registers.scratch);
        let mut before = Machine::random(&mut self.rng, vector_bytes);
        registers
            .tags
            .iter()
            .for_each(|&(number, tag)| before.registers[usize::from(number)] = tag);
        let (receivers, others) = (self.scenario.receivers.clone(), self.scenario.others.clone());
        for (&receiver, &other) in
            receivers.iter().flat_map(|it| others.iter().map(move |other| (it, other)))
        {
            let layout = &self.scenario.layout;
            let argument = |index: usize| usize::from(registers.arguments[index]);
            before.registers[argument(layout.field_base.argument)] = self.scenario.field_object;
            before.registers[argument(layout.key.path.argument)] = receiver;
            before.registers[argument(2)] = other;
            answer.set(pick(&mut self.rng, &self.scenario.answers));

            // A guard that admits only immediates sends an object to the call, whatever its key.
            let tested = match fall_through {
                Some((_, FallThrough::Slot(Admits::OnlyImmediates))) => {
                    oracle::immediates_in_guard(&self.scenario, &before)
                }
                _ => Vec::new(),
            };
            let is_short_guard = !tested.is_empty();
            let guards = self.scenario.guards.clone();
            if tested.contains(&false) {
                self.scenario.guards.clear();
            }
            let expected = oracle::expect(self.space, &self.scenario, &before, answer.get());
            self.scenario.guards = guards;
            let Some(mut expected) = expected else { continue };
            let hit = fall_through.map(|it| it.1).filter(|_| expected.missed_key.is_none());
            let callee = match (expected.target, hit) {
                (None, Some(FallThrough::Slot(_))) => Some(FOLLOWER),
                (None, _) => Some(0),
                (Some(code), _) if hit == Some(FallThrough::Prefix(code)) => Some(FOLLOWER),
                (Some(code), _) => (1..=CALLEES).find(|&id| self.space.callee(id) == code),
            };
            // A receiver made for an immediate's test can lead to something that is not a class.
            let Some(callee) = callee else { continue };
            if let Some(fall_through) = hit {
                expected.ways[0] = match fall_through {
                    FallThrough::Prefix(_) => "prefix",
                    FallThrough::Slot(_) if is_short_guard => "slot for immediates",
                    FallThrough::Slot(_) => "slot",
                };
            }
            for way in &expected.ways {
                expected.ways.iter().for_each(|with| *seen.entry((way, with)).or_default() += 1);
            }

            let counts = self.counts(expected.counted);
            let mut after = before.clone();
            // SAFETY: the evaluator has found every load and store of this call to be inside the space.
            unsafe { cpu::call(&mut after, entry, self.rng.bool()) };

            let miss = expected.missed_key.map(|key| SeenMiss {
                key,
                origin: if origin == Origin::Register {
                    patch_point_end
                } else {
                    after.return_address
                },
                return_address: after.return_address,
                caller_stack: after.stack,
                arguments: select(&before.registers, &registers.arguments),
            });
            assert_eq!(missed.take(), miss, "{receiver:#x} and {other:#x}");
            assert_eq!(after.callee, callee, "{receiver:#x} and {other:#x}");
            let mut wanted = before.registers;
            for (register, value) in expected.outputs {
                wanted[usize::from(register)] = value;
                assert_eq!(
                    after.registers[usize::from(register)],
                    value,
                    "{receiver:#x} and {other:#x}"
                );
            }
            assert_eq!(select(&after.registers, &kept), select(&wanted, &kept));
            assert_eq!(after.vectors, before.vectors);
            assert_eq!(oracle::region(self.space, &self.scenario), expected.region);
            assert_eq!(self.counts(None), counts);
        }
    }

    /// Every counter's value, with one more for `incremented`.
    fn counts(&self, incremented: Option<Counter>) -> Vec<u64> {
        let counters = self.scenario.guards.iter().map(|guard| guard.counter);
        (counters.chain([self.scenario.remainder]).flatten())
            .map(|it| self.space.read(it.get()).unwrap() + u64::from(Some(it) == incremented))
            .collect()
    }

    fn add(&mut self, routine: Routine<'_>) -> u64 {
        self.space.add_code(|at| self.lowering.lower(routine, at).to_vec())
    }

    /// What to call, and the origin of its patchable jump.
    fn add_site(&mut self, origin: Origin, miss: u64) -> (u64, u64) {
        if origin == Origin::Register {
            let thunk = self.add(Routine::Thunk { miss });
            return (thunk, thunk + site::THUNK_ORIGIN as u64);
        }
        let mut end = 0;
        let entry = self.space.add_code(|at| {
            let code =
                [&site::LANDING_PAD[..], &site::sequence(&[], Branch::Jump, at + 4)].concat();
            end = at + code.len() as u64;
            code
        });
        (entry, end)
    }

    fn add_stub(&mut self, origin: Origin, miss: u64) -> u64 {
        let miss = self.near_or_distant(miss);
        let (plan, tables) = (self.scenario.plan(), &self.scenario.tables.probes);
        let routine = Routine::Stub { plan, tables, origin, miss };
        self.space.add_code(|at| {
            let bytes = self.lowering.lower(routine, at);
            self.stub.insert((at, bytes.to_vec())).1.clone()
        })
    }

    /// Cuts the plan down to one case that returns, and gives the start of a slot's body for it.
    fn add_slot(&mut self, miss: u64) -> Option<(u64, FallThrough)> {
        let admits = pick(&mut self.rng, &[Admits::WholeKey, Admits::OnlyImmediates]);
        let mut key = pick(&mut self.rng, &self.scenario.keys);
        let Layout { handlers, key: first_word, .. } = &self.scenario.layout;
        if admits == Admits::OnlyImmediates
            && let Some(immediate) = self.rng.choice(&first_word.immediates)
        {
            key.first = immediate.key;
        }
        let action =
            *self.scenario.answers.iter().find(|it| handlers.get(it.handler).0.target.is_none())?;
        let case = InlineCase { key: Some(key).filter(|_| self.rng.u8(..8) > 0), action };
        let spare = site::filler(site::BRANCH_BYTES * self.rng.usize(..16));
        let fallback = pick(&mut self.rng, &[Fallback::At(miss), Fallback::Next]);
        // A real slot runs before its call has pushed a return address, and this one after.
        let mut layout = self.scenario.layout.clone();
        let SpillArea { origin, key, context, temporary } = &mut layout.registers.parking;
        [origin, key, context, temporary].into_iter().for_each(|offset| *offset += 8);
        let (mut lowering, mut end) = (Lowering::new(layout.into()), 0);
        let start = self.space.add_code(|at| {
            let (at, routine) =
                (at + spare.len() as u64, Routine::Slot { case: Some(case), admits, fallback });
            let body = &self.stub.insert((at, lowering.lower(routine, at).to_vec())).1;
            // A jump stands in for the call, so that the miss has the caller's return address.
            let call = if fallback == Fallback::Next { site::gate(0) } else { Vec::new() };
            end = at + (body.len() + call.len()) as u64;
            [&spare[..], body, &call, &cpu::callee(FOLLOWER)].concat()
        });
        if fallback == Fallback::Next {
            self.space.patch(end, miss);
        }
        self.scenario.guards =
            Vec::from_iter(case.key.map(|key| CachedCase { key, action, counter: None }));
        self.scenario.otherwise = case.key.map_or(Otherwise::Action(action), |_| Otherwise::Miss);
        (self.scenario.tables, self.scenario.remainder) = Default::default();
        Some((start, FallThrough::Slot(admits)))
    }

    /// Cuts the plan down to a prefix if one fits, and gives its entry.
    fn add_prefix(&mut self, origin: Origin, miss: u64) -> Option<(u64, FallThrough)> {
        let key = pick(&mut self.rng, &self.scenario.keys);
        let (room, padding) = (pick(&mut self.rng, &[16, 32, 32]), vec![site::TRAP_BYTE; 96]);
        // Two words seldom fit a real prefix.
        let room = if self.scenario.layout.second_key.is_some() { 3 * room } else { room };
        let callee = 96 + self.space.add_code(|_| [padding, cpu::callee(FOLLOWER)].concat());
        let miss = self.near_or_distant(miss);
        let prefix = self.lowering.lower_prefix(key, origin, miss, callee, room)?;
        assert!(prefix.bytes.len() <= room);
        let at = callee - prefix.bytes.len() as u64;
        self.space.write_code(at, prefix.bytes);
        self.stub = Some((at, prefix.bytes.to_vec()));
        self.scenario.guards =
            vec![CachedCase { key, action: Action::call(CodePtr(callee)), counter: None }];
        self.scenario.otherwise = Otherwise::Miss;
        self.scenario.tables = Default::default();
        Some((at + prefix.entry as u64, FallThrough::Prefix(callee)))
    }

    /// A miss entry runs in either view, since it branches only to itself and, from afar, to the
    /// trampoline.
    fn near_or_distant(&mut self, miss: u64) -> u64 {
        if self.rng.bool() { miss } else { self.space.distant_view(miss) }
    }
}

fn kept_registers(scratch: &[u8]) -> Vec<u8> {
    let mut kept = random::usable_registers(super::ABI);
    kept.retain(|number| !scratch.contains(number));
    // The frame pointer has no role in a convention, but the trampoline borrows it.
    kept.extend(super::ABI.names.iter().position(|&name| name == "x29").map(|number| number as u8));
    kept
}

fn select(registers: &[u64; 32], numbers: &[u8]) -> Vec<u64> {
    numbers.iter().map(|&number| registers[usize::from(number)]).collect()
}
