//! Machine code and the evaluator agree on random scenarios.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use fastrand::Rng;

use super::cpu;
use super::machine::{Context, Machine};
use super::random::{self, pick};
use super::scenario::Scenario;
use super::space::{CALLEES, Space};
use crate::arch::host::lower::Lowering;
use crate::arch::host::{abi, disassemble, site, trampoline};
use crate::arch::{Branch, Frame};
use crate::stubs::action::Exit;
use crate::stubs::dispatch::Route;
use crate::stubs::eval::{self, Memory};
use crate::stubs::key::Width;
use crate::stubs::plan::{Counter, Guard, Origin, Otherwise, Plan, Routine};
use crate::stubs::table::{Hash, Payload};

const SEEDS: u64 = 4000;
/// The id of the callee behind a prefix.
const PREFIXED: u64 = CALLEES + 1;

#[test]
fn machine_code_agrees_with_the_evaluator() {
    let space = Space::new();
    let mut seen = BTreeMap::new();
    for seed in 0..SEEDS {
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
    let mut ways = vec!["bound", "fixed key", "guard", "itable", "miss", "prefix", "vtable"];
    ways.extend(["dense", "narrow", "wide", "away from home"]);
    ways.extend(["set test", "callee", "operand", "mixed"]);
    ways.sort_unstable();
    assert!(seen.keys().eq(&ways) && seen.values().all(|&calls| calls > 100), "{seen:?}");
}

/// A lowering may keep templates, which must give the very bytes that it would have chosen.
#[test]
fn what_was_lowered_before_makes_no_difference() {
    let space = Space::new();
    for seed in 0..SEEDS / 16 {
        space.reset();
        let mut rng = Rng::with_seed(seed);
        let Scenario { layout, keys, answers, .. } = Scenario::random(&mut rng, &space);
        let (layout, at) = (Arc::new(layout), space.callee(3).next_multiple_of(4096));
        let mut used = Lowering::new(Arc::clone(&layout));
        for _ in 0..40 {
            let (key, word) = (pick(&mut rng, &keys), random::word(&mut rng));
            let key = pick(&mut rng, &[key, key, key, word, key & 0x7f, key & 0xffff]);
            let (code, data) = (at + 16 * rng.u64(..9), pick(&mut rng, &[word, key, 1, 0xff]));
            let exits = [
                Exit::call(code),
                Exit::call_with(code, data),
                Exit::constant(data),
            ];
            let exit = if rng.bool() { pick(&mut rng, &exits) } else { pick(&mut rng, &answers) };
            let guards = &[Guard { key, exit, counter: None }];
            let plan = Plan { guards, otherwise: Otherwise::Miss, remainder: None };
            let origin = pick(&mut rng, &[Origin::ReturnAddress, Origin::Register]);
            let (miss, at) = (at + 16 * rng.u64(..9), at + 16 * rng.u64(..999));
            let room = pick(&mut rng, &[16, 32]);
            let [from_used, from_new] =
                [&mut used, &mut Lowering::new(Arc::clone(&layout))].map(|it| {
                    let prefix = it
                        .lower_prefix(key, origin, miss, code, room)
                        .map(|prefix| prefix.bytes.to_vec());
                    (
                        prefix,
                        it.lower(Routine::Stub { plan, tables: &[], origin, miss }, at).to_vec(),
                    )
                });
            assert_eq!(from_used, from_new, "seed {seed}: {guards:x?}");
        }
    }
}

/// The evaluator's view of a scenario.
struct Oracle<'a> {
    space: &'a Space,
    scenario: &'a Scenario,
    faulted: Cell<bool>,
    probed: Cell<bool>,
    counted: Cell<Option<Counter>>,
}

impl Memory for Oracle<'_> {
    fn load(&self, address: u64, width: Width) -> u64 {
        // A field that overlaps this call's counter has no one right value.
        let stable = self.counted.get().is_none_or(|counter| counter.get().abs_diff(address) >= 8);
        let word = self.space.read(address).filter(|_| stable);
        self.faulted.set(self.faulted.get() || word.is_none());
        word.unwrap_or(0) & if width == Width::Bits32 { u32::MAX.into() } else { u64::MAX }
    }

    fn table_word(&self, slots: u64, index: usize) -> u64 {
        self.probed.set(true);
        self.space.read(slots + 8 * index as u64).unwrap()
    }

    fn record(&self, address: u64) -> Exit {
        self.scenario.tables.records[&address]
    }

    fn count(&self, counter: Counter) {
        self.counted.set(Some(counter));
    }
}

/// What a call must do.
struct Expected {
    ways: Vec<&'static str>,
    /// The key that the handler is given, on a miss.
    missed_key: Option<u64>,
    callee: u64,
    /// The data or result register, and its value.
    output: Option<(u8, u64)>,
    counted: Option<Counter>,
}

/// What a handler was given.
#[derive(Debug, PartialEq)]
struct Miss {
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
    fn run(&mut self, seen: &mut BTreeMap<&str, usize>) {
        let registers = self.scenario.layout.registers.clone();
        let [tail32, tail64] =
            [Width::Bits32, Width::Bits64].map(|width| self.add(Routine::FieldTail { width }));
        let (answer, missed) = (Cell::new(Exit::call(0)), Cell::new(None));
        let resolve = |frame: &mut Frame| {
            let Frame { key, origin, return_address, caller_stack, .. } = *frame;
            let arguments = select(&frame.registers, &registers.arguments);
            missed.set(Some(Miss { key, origin, return_address, caller_stack, arguments }));
            let (register, value, resume) = match answer.get() {
                Exit::call(code) => return frame.resume = code,
                Exit::call_with(code, data) => (registers.data, data, code),
                Exit::constant(value) => (registers.result, value, trampoline::returner()),
                Exit::field(width, offset) => {
                    let tail = if width == Width::Bits32 { tail32 } else { tail64 };
                    (abi::offset_register(&registers), offset as u64, tail)
                }
            };
            frame.registers[usize::from(register)] = value;
            frame.resume = resume;
        };
        let context = Context::new(&resolve);
        let (trampoline, vector_bytes) = pick(&mut self.rng, &Vec::from_iter(cpu::trampolines()));
        let origin = pick(&mut self.rng, &[Origin::ReturnAddress, Origin::Register]);
        let miss = self.add(Routine::MissEntry { origin, context: context.address(), trampoline });
        let (entry, patched) = self.add_site(origin, miss);
        let prefix = self.add_prefix(origin, miss);
        let stub = prefix.map_or_else(|| self.add_stub(origin, miss), |(entry, _)| entry);
        self.space.patch(patched, stub);

        let kept = kept_registers(&registers.scratch);
        let mut before = Machine::random(&mut self.rng, vector_bytes);
        for receiver in self.scenario.receivers.clone() {
            let layout = &self.scenario.layout;
            let argument = |index: usize| usize::from(registers.arguments[index]);
            before.registers[argument(layout.field_base.argument)] = self.scenario.field_object;
            before.registers[argument(layout.key.path.argument)] = receiver;
            answer.set(pick(&mut self.rng, &self.scenario.answers));
            let callee = prefix.map(|(_, callee)| callee);
            let Some(expected) = self.expect(&before, answer.get(), callee) else { continue };
            expected.ways.iter().for_each(|way| *seen.entry(way).or_default() += 1);

            let counts = self.counts(expected.counted);
            let mut after = before.clone();
            // SAFETY: the evaluator has found every load of this call to be inside the space.
            unsafe { cpu::call(&mut after, entry, self.rng.bool()) };

            let miss = expected.missed_key.map(|key| Miss {
                key,
                origin: if origin == Origin::Register { patched } else { after.return_address },
                return_address: after.return_address,
                caller_stack: after.stack,
                arguments: select(&before.registers, &registers.arguments),
            });
            assert_eq!(missed.take(), miss, "receiver {receiver:#x}");
            assert_eq!(after.callee, expected.callee, "receiver {receiver:#x}");
            let mut wanted = before.registers;
            if let Some((register, value)) = expected.output {
                wanted[usize::from(register)] = value;
                assert_eq!(after.registers[usize::from(register)], value, "receiver {receiver:#x}");
            }
            assert_eq!(select(&after.registers, &kept), select(&wanted, &kept));
            assert_eq!(after.vectors, before.vectors);
            assert_eq!(self.counts(None), counts);
        }
    }

    /// `None` if the call would fault.
    fn expect(&self, machine: &Machine, answer: Exit, prefixed: Option<u64>) -> Option<Expected> {
        let Trial { space, scenario, .. } = self;
        let (faulted, probed, counted) = Default::default();
        let oracle = Oracle { space, scenario, faulted, probed, counted };
        let (layout, plan) = (&scenario.layout, scenario.plan());
        let registers = &layout.registers;
        let argument = |index: usize| machine.registers[usize::from(registers.arguments[index])];

        let keyed = eval::key(&layout.key, argument(layout.key.path.argument), &oracle);
        if plan.guards.is_empty() && matches!(plan.otherwise, Otherwise::Exit(_)) {
            // The stub must not follow the receiver, so a bad one is as good as any.
            oracle.faulted.set(false);
        }
        let found = eval::dispatch(layout, plan, &scenario.tables.probes, keyed, &oracle);
        if oracle.probed.get()
            && !matches!(plan.otherwise, Otherwise::Megamorphic(Route::FixedKey(_)))
        {
            assert_eq!(found, scenario.tables.answers.get(&keyed.key).copied());
        }
        let exit = found.unwrap_or(answer);
        let output = match exit {
            Exit::call(..) => None,
            Exit::call_with(data, ..) => Some((registers.data, data)),
            Exit::constant(value) => Some((registers.result, value)),
            Exit::field(width, offset) => {
                let path = &layout.field_base;
                let base = eval::follow(&path.steps, argument(path.argument), &oracle);
                Some((registers.result, oracle.load(eval::displace(base, offset), width)))
            }
        };
        let callee = match exit.code() {
            None => 0,
            code if code == prefixed => PREFIXED,
            // A receiver made for an immediate's test can lead to something that is not a class.
            Some(code) => (1..=CALLEES).find(|&id| space.callee(id) == code)?,
        };
        (!oracle.faulted.get()).then(|| Expected {
            ways: match found {
                None => vec!["miss"],
                Some(_) if prefixed.is_some() => vec!["prefix"],
                Some(_) => self.ways(keyed.key, &oracle),
            },
            missed_key: found.is_none().then_some(keyed.key),
            callee,
            output,
            counted: oracle.counted.get(),
        })
    }

    /// The kinds of hit that a call with `key` is.
    fn ways(&self, key: u64, oracle: &Oracle<'_>) -> Vec<&'static str> {
        let way = match self.scenario.otherwise {
            _ if self.scenario.guards.iter().any(|guard| guard.key == key) => "guard",
            Otherwise::Megamorphic(Route::FixedKey(_)) => "fixed key",
            _ if oracle.probed.get() => return self.ways_in_table(key, oracle),
            Otherwise::Megamorphic(Route::Vtable { .. }) => "vtable",
            Otherwise::Megamorphic(_) => "itable",
            _ => "bound",
        };
        vec![way]
    }

    fn ways_in_table(&self, key: u64, oracle: &Oracle<'_>) -> Vec<&'static str> {
        let mut tables = self.scenario.tables.probes.iter();
        let (table, (slot, _)) = tables.find_map(|it| Some((it, it.locate(key, oracle)?))).unwrap();
        let place = match table.hash {
            Hash::Dense { .. } => "dense",
            _ if table.home(key) != Some(slot) => "away from home",
            _ if table.is_narrow => "narrow",
            _ => "wide",
        };
        let payload = match table.payload {
            Payload::Same(_) => "set test",
            Payload::CODE => "callee",
            Payload::Mixed => "mixed",
            _ => "operand",
        };
        vec![place, payload]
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

    /// Now and then cuts the plan down to a prefix, and gives its entry and its callee.
    fn add_prefix(&mut self, origin: Origin, miss: u64) -> Option<(u64, u64)> {
        let key = pick(&mut self.rng, &self.scenario.keys);
        if self.rng.u8(..4) > 0 {
            return None;
        }
        let (room, padding) = (pick(&mut self.rng, &[16, 32, 32]), vec![site::TRAP_BYTE; 32]);
        let callee = 32 + self.space.add_code(|_| [padding, cpu::callee(PREFIXED)].concat());
        let miss = self.near_or_distant(miss);
        let prefix = self.lowering.lower_prefix(key, origin, miss, callee, room)?;
        assert!(prefix.bytes.len() <= room);
        let at = callee - prefix.bytes.len() as u64;
        self.space.write_code(at, prefix.bytes);
        self.stub = Some((at, prefix.bytes.to_vec()));
        self.scenario.guards =
            vec![Guard { key, exit: Exit::call(callee), counter: None }];
        self.scenario.otherwise = Otherwise::Miss;
        self.scenario.tables = Default::default();
        Some((at + prefix.entry as u64, callee))
    }

    /// A miss entry runs in either view, since it branches only to itself and, from afar, to the
    /// trampoline.
    fn near_or_distant(&mut self, miss: u64) -> u64 {
        if self.rng.bool() { miss } else { self.space.distant_view(miss) }
    }
}

fn kept_registers(scratch: &[u8]) -> Vec<u8> {
    let mut kept = random::usable_registers();
    kept.retain(|number| !scratch.contains(number));
    // The frame pointer has no role in a convention, but the trampoline borrows it.
    kept.extend(abi::LINUX.names.iter().position(|&name| name == "x29").map(|number| number as u8));
    kept
}

fn select(registers: &[u64; 32], numbers: &[u8]) -> Vec<u64> {
    numbers.iter().map(|&number| registers[usize::from(number)]).collect()
}
