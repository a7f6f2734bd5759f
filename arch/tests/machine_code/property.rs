//! The host's machine code and the evaluator agree, on random scenarios.
//!
//! Each trial generates the code of one site, calls it with every receiver of its scenario, and
//! compares the registers, the memory and the callee with what the [`oracle`] expects.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::coverage::{Coverage, Way};
use super::machine::{Context, Machine};
use super::oracle::Expected;
use super::random::{self, pick};
use super::scenario::{Arguments, Scenario};
use super::space::{CALLEES, Space};
use super::{cold, cpu, isa, oracle, seeds, slots};
use crate::address::CodePtr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::{abi, disassemble, site};
use crate::arch::{Branch, Frame};
use crate::stubs::action::Action;
use crate::stubs::handlers::Handlers;
use crate::stubs::plan::{Counter, OperandSource, OriginSource, Routine};
use crate::stubs::slot::{Fallback, InlineCase, SlotPlace, SlotStep};

const SEEDS: u64 = 7000;
/// The id of the callee that a prefix falls through into.
const FOLLOWER: u64 = CALLEES + 1;

#[test]
fn machine_code_agrees_with_the_evaluator() {
    let space = Space::new();
    let mut coverage = Coverage::default();
    for seed in seeds(SEEDS) {
        space.reset();
        let mut rng = Rng::with_seed(seed);
        let mut scenario = Scenario::random(&mut rng, &space);
        if rng.u8(..3) == 0 {
            slots::put_in_slot(&mut scenario, &isa::HOST, &mut rng, &space);
        }
        let lowering = Lowering::new(scenario.layout.clone().into());
        let is_misaligned = rng.bool();
        let mut trial = Trial { space: &space, lowering, rng, scenario, is_misaligned, stub: None };
        if catch_unwind(AssertUnwindSafe(|| trial.run(&mut coverage))).is_err() {
            let code = trial.stub.map(|(at, bytes)| disassemble(&bytes, at)).unwrap_or_default();
            panic!("seed {seed}: {:x?}\n{code}", trial.scenario);
        }
    }

    let routines = ["bound", "guard", "miss", "prefix", "slot"];
    let vm_tables = ["vtable", "itable"];
    let tables = ["wide", "set test", "callee", "operand", "record", "mixed"];
    for way in [&routines[..], &vm_tables, &tables, &["away from home"]].concat() {
        coverage.assert_more_than(100, way, way);
        coverage.assert_more_than(10, way, "two words");
        coverage.assert_more_than(10, way, "base register");
    }
    for way in ["fixed key", "dense", "bit field", "narrow"] {
        coverage.assert_more_than(100, way, way);
    }
    for way in ["bound", "guard", "miss", "slot", "set test", "operand", "record", "mixed"] {
        for with in ["own handler", "no exit taken"] {
            coverage.assert_more_than(10, way, with);
        }
    }
    for way in ["guard", "miss", "prefix", "slot", "vtable", "wide", "cold record", "two words"] {
        coverage.assert_more_than(10, way, "required kind");
    }
    for way in ["guard", "miss", "slot", "only immediates", "wide", "cold record", "two words"] {
        coverage.assert_more_than(10, way, "other kind");
    }
    coverage.assert_more_than(100, "cases of objects", "later step");
    check_exit_coverage(&coverage);
    let of_slots = ["only immediates", "bit field", "shared register", "call", "later step"];
    let others = ["bound", "guard", "dense", "narrow"];
    for way in [&of_slots[..], &vm_tables, &tables, &others].concat() {
        coverage.assert_more_than(10, way, "slot");
    }
    check_cold_coverage(&coverage);
    check_threshold_coverage(&coverage);
}

fn check_exit_coverage(coverage: &Coverage) {
    coverage.assert_more_than(10, "set test", "exit taken");
    for way in ["bound", "guard", "miss", "operand", "record", "mixed", "cold record"] {
        for with in ["exit after stores", "exit before stores", "exit with outputs"] {
            coverage.assert_more_than(10, way, with);
        }
    }
    for way in ["exit taken", "no exit taken", "exit to fallback", "slot"] {
        coverage.assert_more_than(100, way, "later comparison");
    }
}

/// What may be true of any call of a cold stub, and of any call that is compared with a threshold.
const CIRCUMSTANCES: [Way; 6] = [
    "immediate",
    "two words",
    "base register",
    "origin in return address",
    "origin in register",
    "origin in one of few registers",
];

fn check_cold_coverage(coverage: &Coverage) {
    let hits = ["cold callee", "cold record", "last call"];
    let misses = ["spent case", "no cold case"];
    for way in [&hits[..], &misses].concat() {
        for with in [&CIRCUMSTANCES[..], &["past another origin", "past another key"]].concat() {
            coverage.assert_more_than(10, way, with);
        }
    }
    coverage.assert_more_than(100, "cold record", "own handler");
    coverage.assert_more_than(100, "empty chain", "empty chain");
}

fn check_threshold_coverage(coverage: &Coverage) {
    let plans = ["sampling bound", "sampling hashed", "sampling fixed key", "sampling by class"];
    for way in ["below threshold", "at threshold", "past threshold"] {
        for with in [&CIRCUMSTANCES[..], &plans].concat() {
            coverage.assert_more_than(10, way, with);
        }
    }
    for way in ["bound", "fixed key", "vtable", "itable", "set test", "operand", "record", "mixed"]
    {
        coverage.assert_more_than(10, way, "below threshold");
    }
}

/// The kind of code that a site's patch point leads to.
#[derive(Clone, Copy, PartialEq)]
enum Dispatcher {
    Stub,
    ColdStub,
    /// A prefix, in front of the callee at this address.
    Prefix(u64),
    Slot,
}

/// The code of one site.
#[derive(Clone, Copy)]
struct SiteCode {
    /// The address to call.
    entry: u64,
    origin: OriginSource,
    /// The address just past the site's patch point.
    patch_point_end: u64,
    dispatcher: Dispatcher,
}

/// What the trampoline passed to the callback of a miss.
#[derive(Debug, PartialEq)]
struct SeenMiss {
    key: u64,
    origin: u64,
    return_address: u64,
    caller_stack: u64,
    arguments: Vec<u64>,
}

/// What a trial shares with the callback of its misses.
struct Resolver {
    /// The action for the next miss.
    answer: Cell<Action>,
    /// The latest miss, until the trial takes it.
    missed: Cell<Option<SeenMiss>>,
}

/// The test of one scenario.
struct Trial<'a> {
    space: &'a Space,
    lowering: Lowering,
    rng: Rng,
    scenario: Scenario,
    /// Whether calls are made with a stack pointer that is an odd multiple of 8, if the host can.
    is_misaligned: bool,
    /// The address and the bytes of the code under test, for the report of a failure.
    stub: Option<(u64, Vec<u8>)>,
}

impl Trial<'_> {
    fn run(&mut self, coverage: &mut Coverage) {
        self.add_handlers();

        // A miss is served as the engine serves it: by the standalone code of the answer's handler.
        let resolver =
            Resolver { answer: Cell::new(Action::call(CodePtr(0))), missed: Cell::new(None) };
        let layout = self.scenario.layout.clone();
        let resolve = |frame: &mut Frame| {
            let Frame { key, origin, return_address, caller_stack, .. } = *frame;
            let arguments = select(&frame.registers, &layout.registers.arguments);
            resolver.missed.set(Some(SeenMiss {
                key,
                origin,
                return_address,
                caller_stack,
                arguments,
            }));
            let answer = resolver.answer.get();
            let handover = abi::hand_over(&layout.registers, answer);
            for (register, value) in handover.registers.into_iter().flatten() {
                frame.registers[usize::from(register)] = value;
            }
            frame.key = handover.spilled;
            let (_, code) = layout.handlers.get(answer.handler);
            frame.resume = code.get(OperandSource::ByMiss);
        };
        let context = Context::new(&resolve);
        let (trampoline, vector_bytes) = pick(&mut self.rng, &Vec::from_iter(cpu::trampolines()));
        let site = self.add_site(&context, trampoline);

        let mut machine = Machine::random(&mut self.rng, vector_bytes);
        for call in self.scenario.calls() {
            self.scenario.set_registers(&mut machine, call);
            resolver.answer.set(pick(&mut self.rng, &self.scenario.answers));
            if let Some((mut expected, callee)) =
                self.expect(site.dispatcher, &machine, resolver.answer.get())
            {
                if site.dispatcher == Dispatcher::ColdStub || self.scenario.remainder.is_some() {
                    expected.ways.push(self.way_of_origin(site.origin));
                }
                coverage.add(&expected.ways);
                self.check_call(site, call, &machine, &resolver, expected, callee);
            }
        }
    }

    /// Where the origin is, which the code must keep for a miss. With the fewest scratch registers,
    /// x86-64 code has to spill one that is in a register.
    fn way_of_origin(&self, origin: OriginSource) -> Way {
        let has_fewest = self.scenario.layout.registers.scratch.len() == super::ABI.min_scratch;
        match origin {
            OriginSource::ReturnAddress => "origin in return address",
            OriginSource::Register if has_fewest => "origin in one of few registers",
            OriginSource::Register => "origin in register",
        }
    }

    /// What a call must do, and the id of the callee that it must reach, or zero for none. It is
    /// `None` if the call cannot be made, because it would fault or jump astray.
    fn expect(
        &mut self,
        dispatcher: Dispatcher,
        machine: &Machine,
        answer: Action,
    ) -> Option<(Expected, u64)> {
        let mut expected = oracle::expect(self.space, &self.scenario, machine, answer)?;
        let is_hit = expected.missed_key.is_none();
        let callee = match (expected.target, dispatcher) {
            (None, _) => 0,
            (Some(code), Dispatcher::Prefix(follower)) if is_hit && code == follower => FOLLOWER,
            // A receiver made for an immediate's test can lead to something that is not a class.
            (Some(code), _) => (1..=CALLEES).find(|&id| self.space.callee(id) == code)?,
        };
        if is_hit && let Dispatcher::Prefix(_) = dispatcher {
            expected.ways[0] = "prefix";
        }
        Some((expected, callee))
    }

    /// Makes one call with the registers in `before`, and checks all that it does.
    fn check_call(
        &self,
        site: SiteCode,
        call: Arguments,
        before: &Machine,
        resolver: &Resolver,
        expected: Expected,
        callee: u64,
    ) {
        let counts = self.counts(expected.counted);
        let mut after = before.clone();
        // SAFETY: the evaluator has found every load and store of this call to be inside the space.
        unsafe { cpu::call(&mut after, site.entry, self.is_misaligned) };

        let registers = &self.scenario.layout.registers;
        let miss = expected.missed_key.map(|key| SeenMiss {
            key,
            origin: match site.origin {
                OriginSource::Register => site.patch_point_end,
                OriginSource::ReturnAddress => after.return_address,
            },
            return_address: after.return_address,
            caller_stack: after.stack,
            arguments: select(&before.registers, &registers.arguments),
        });
        assert_eq!(resolver.missed.take(), miss, "{call:x?}");
        assert_eq!(after.callee, callee, "{call:x?}");

        let mut wanted = before.registers;
        for (register, value) in expected.outputs {
            wanted[usize::from(register)] = value;
            assert_eq!(after.registers[usize::from(register)], value, "{call:x?}");
        }
        let kept = kept_registers(&registers.scratch);
        assert_eq!(select(&after.registers, &kept), select(&wanted, &kept));
        assert_eq!(after.vectors, before.vectors);
        assert_eq!(oracle::region(self.space, &self.scenario), expected.region);
        assert_eq!(self.counts(None), counts);
    }

    /// Every counter's value, with one more for `incremented`.
    fn counts(&self, incremented: Option<Counter>) -> Vec<u64> {
        let count = |counter: Counter| {
            self.space.read(counter.get()).unwrap() + u64::from(Some(counter) == incremented)
        };
        self.scenario.counters().into_iter().map(count).collect()
    }

    /// Adds the code of `routine`, and returns its address.
    fn add(&mut self, routine: Routine<'_>) -> u64 {
        self.space.add_code(|at| self.lowering.lower(routine, at).to_vec())
    }

    /// Adds the standalone code of every handler.
    fn add_handlers(&mut self) {
        let handlers = self.scenario.layout.handlers.clone();
        for id in Handlers::built_in().chain(self.scenario.handlers.clone()) {
            let (program, code) = handlers.get(id);
            for source in [OperandSource::InRecord, OperandSource::ByMiss] {
                code.set(source, self.add(Routine::Handler { program, source }));
            }
        }
    }

    /// Adds a miss entry, a patch point, and some kind of code for the plan, and links the site to
    /// that.
    fn add_site(&mut self, context: &Context<'_>, trampoline: u64) -> SiteCode {
        let is_call = self.scenario.slot.is_some() || self.rng.bool();
        let origin = if is_call { OriginSource::ReturnAddress } else { OriginSource::Register };
        let miss = self.add(Routine::MissEntry { origin, context: context.address(), trampoline });
        let (entry, patch_point_end) = self.add_patch_point(origin, miss);
        let other_than_stub = match self.scenario.slot.clone() {
            Some(body) => Some((self.add_slot(&body, miss), Dispatcher::Slot)),
            None if self.rng.u8(..4) == 0 => self.add_prefix(origin, miss),
            None if self.rng.u8(..4) == 0 => {
                Some((self.add_cold_stub(origin, patch_point_end, miss), Dispatcher::ColdStub))
            }
            None => None,
        };
        let (target, dispatcher) =
            other_than_stub.unwrap_or_else(|| (self.add_stub(origin, miss), Dispatcher::Stub));
        self.space.patch(patch_point_end, target);
        SiteCode { entry, origin, patch_point_end, dispatcher }
    }

    /// Adds code that ends in a patchable jump. Returns its start and its end.
    fn add_patch_point(&mut self, origin: OriginSource, miss: u64) -> (u64, u64) {
        if origin == OriginSource::Register {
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

    /// Adds a stub for the whole plan, and returns its address.
    fn add_stub(&mut self, origin: OriginSource, miss: u64) -> u64 {
        let miss = self.near_or_distant(miss);
        let tables = &self.scenario.tables.probes;
        let routine = Routine::Stub { plan: self.scenario.plan(), tables, origin, miss };
        self.space.add_code(|at| {
            let bytes = self.lowering.lower(routine, at).to_vec();
            self.stub = Some((at, bytes.clone()));
            bytes
        })
    }

    /// Replaces the plan with a cold table, and adds a cold stub for that. Returns its address.
    fn add_cold_stub(&mut self, source: OriginSource, patch_point_end: u64, miss: u64) -> u64 {
        let origin = match source {
            OriginSource::Register => patch_point_end,
            OriginSource::ReturnAddress => self.return_address(),
        };
        let table = cold::put_in_cold_table(&mut self.scenario, origin, &mut self.rng, self.space);
        let miss = self.near_or_distant(miss);
        let at = self.add(Routine::ColdStub { table, origin: source, miss });
        self.stub = Some((at, self.lowering.bytes().to_vec()));
        at
    }

    /// The address that each call of this trial returns to.
    fn return_address(&mut self) -> u64 {
        let mut machine = Machine::random(&mut self.rng, 16);
        // SAFETY: a callee only reports its id, and returns.
        unsafe { cpu::call(&mut machine, self.space.callee(1), self.is_misaligned) };
        machine.return_address
    }

    /// Adds an inline slot with `body`, and returns the address to jump to.
    ///
    /// The trial has made a call already, which a real slot has not. So the return address is put
    /// aside while the slot runs, and a jump to the miss entry stands in for the fallback's call.
    fn add_slot(&mut self, body: &[SlotStep], miss: u64) -> u64 {
        // Fields are read a little past their objects, and must not find this word.
        let aside = self.space.allocate(0, 128) + 64;
        let out_of_line = self.add_jump(miss, |at| cpu::restore_return_address(at, aside));
        let is_next = !slots::makes_call(&self.scenario, body) && self.rng.bool();
        let fallback = if is_next { Fallback::Next } else { Fallback::At(out_of_line) };
        let can_change_whole_gate = self.rng.u8(..4) > 0;
        let spare = pick(&mut self.rng, &[0, 0, 1, 2, 3, 4, 5, 12, 60]);

        let mut end_of_call = 0;
        let entry = self.space.add_code(|at| {
            let mut code = cpu::put_return_address_aside(at, aside);
            let start = at + code.len() as u64;
            let gate = if can_change_whole_gate { 0 } else { site::BRANCH_BYTES };
            let len = self.lowering.shortest_slot(body, fallback, start) + gate + spare;
            let len = (len..).find(|&len| site::is_aligned(len as u64)).unwrap();
            let place = SlotPlace { start, len, fallback, can_change_whole_gate };
            let slot =
                self.lowering.lower_slot(body, place).expect("a slot of the length asked for");
            assert_eq!(slot.len(), len);
            assert!(cpu::first_instruction_len(&slot) >= site::BRANCH_BYTES);
            self.stub = Some((start, slot.clone()));
            code.extend(slot);
            if is_next {
                code.extend(site::gate(0));
                end_of_call = at + code.len() as u64;
            }
            code.extend(cpu::restore_return_address(at + code.len() as u64, aside));
            [&code, cpu::RETURN].concat()
        });
        if is_next {
            self.space.patch(end_of_call, out_of_line);
        }
        entry
    }

    /// Adds the code that `before` gives for an address, and then a jump to `target`.
    fn add_jump(&mut self, target: u64, before: impl FnOnce(u64) -> Vec<u8>) -> u64 {
        let mut end = 0;
        let start = self.space.add_code(|at| {
            let code = [before(at), site::gate(0)].concat();
            end = at + code.len() as u64;
            code
        });
        self.space.patch(end, target);
        start
    }

    /// Cuts the plan down to one call, and adds a prefix for it, if that fits. Returns the prefix's
    /// entry.
    fn add_prefix(&mut self, origin: OriginSource, miss: u64) -> Option<(u64, Dispatcher)> {
        const MOST_ROOM: usize = 96;
        let key = pick(&mut self.rng, &self.scenario.keys);
        let mut room = pick(&mut self.rng, &[16, 32, 32]);
        // Two words seldom fit a real prefix, and nor does a test of the object's kind.
        let layout = &self.scenario.layout;
        if layout.second_key.is_some() || !layout.key.kind_steps.is_empty() {
            room *= 3;
        }
        let block = [vec![site::TRAP_BYTE; MOST_ROOM], cpu::callee(FOLLOWER)].concat();
        let callee = self.space.add_code(|_| block) + MOST_ROOM as u64;
        let miss = self.near_or_distant(miss);
        let prefix = self.lowering.lower_prefix(key, origin, miss, callee, room)?;
        assert!(prefix.bytes.len() <= room);
        let at = callee - prefix.bytes.len() as u64;
        self.space.write_code(at, prefix.bytes);
        self.stub = Some((at, prefix.bytes.to_vec()));
        self.scenario
            .keep_only(InlineCase { key: Some(key), action: Action::call(CodePtr(callee)) });
        Some((at + prefix.entry as u64, Dispatcher::Prefix(callee)))
    }

    /// One of two addresses of the miss entry. It runs at either, since it branches only to itself
    /// and, from afar, to the trampoline.
    fn near_or_distant(&mut self, miss: u64) -> u64 {
        if self.rng.bool() { miss } else { self.space.distant_view(miss) }
    }
}

/// The registers that a call must leave as they were, unless its handler sets them.
fn kept_registers(scratch: &[u8]) -> Vec<u8> {
    let mut kept = random::usable_registers(super::ABI);
    kept.retain(|number| !scratch.contains(number));
    // The frame pointer has no role in a convention, but the trampoline borrows it.
    kept.extend(super::ABI.names.iter().position(|&name| name == "x29").map(|number| number as u8));
    kept
}

/// The values of the registers with these `numbers`.
fn select(registers: &[u64; 32], numbers: &[u8]) -> Vec<u64> {
    numbers.iter().map(|&number| registers[usize::from(number)]).collect()
}
