//! What the evaluator says that a call in a scenario must do.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;

use super::coverage::Way;
use super::machine::Machine;
use super::programs::REGION_BYTES;
use super::scenario::Scenario;
use super::space::Space;
use crate::stubs::action::{Action, Handler};
use crate::stubs::dispatch::Route;
use crate::stubs::eval::{self, Keyed, ReadableMemory};
use crate::stubs::key::{Keys, Test, Width};
use crate::stubs::plan::{Counter, Otherwise, SAMPLE_THRESHOLD};
use crate::stubs::program::{CheckedProgram, Size};
use crate::stubs::run::{self, HandlerResult, WritableMemory};
use crate::stubs::slot::{self, Admits, SlotStep};
use crate::stubs::table::{Hash, Payload};

/// Everything that one call must do.
pub struct Expected {
    /// The kinds of call that this is. The first says how its action was found.
    pub ways: Vec<Way>,
    /// The handler of the action.
    pub handler: Handler,
    /// The key that the trampoline gets, if the call misses.
    pub missed_key: Option<u64>,
    /// The callee, or `None` if the call returns from the stub.
    pub target: Option<u64>,
    /// The registers that the handler sets, each with its value.
    pub outputs: Vec<(u8, u64)>,
    /// The contents of the scenario's region after the call.
    pub region: Vec<u8>,
    /// The counter that the call adds to.
    pub counted: Option<Counter>,
    /// The addresses that the paths to the keys load from, in order.
    pub key_loads: Vec<u64>,
    /// The addresses that the handler loads from, in order.
    pub handler_loads: Vec<u64>,
}

/// The present contents of the scenario's region.
pub fn region(space: &Space, scenario: &Scenario) -> Vec<u8> {
    let words = (0..REGION_BYTES).step_by(8).map(|at| space.read(scenario.region + at).unwrap());
    words.flat_map(u64::to_le_bytes).collect()
}

/// What a call with the registers of `machine` must do, if a miss gets `answer`. It is `None` if
/// the call would fault.
pub fn expect(
    space: &Space,
    scenario: &Scenario,
    machine: &Machine,
    answer: Action,
) -> Option<Expected> {
    let oracle = Oracle {
        space,
        scenario,
        faulted: Cell::new(false),
        probed: Cell::new(false),
        counted: Cell::new(None),
        region: RefCell::new(region(space, scenario)),
        loads: RefCell::new(Vec::new()),
    };
    let layout = &scenario.layout;
    let plan = scenario.plan();
    let register = |number: u8| machine.registers[usize::from(number)];
    let argument = |index: usize| register(layout.registers.arguments[index]);

    let keyed = eval::keys(layout, argument, &oracle);
    let key_loads = oracle.loads_of_keys(argument);
    let key_faults = oracle.faulted.get();
    let mut found = oracle.find(keyed);
    let is_bound = plan.cases.is_empty() && matches!(plan.otherwise, Otherwise::Action(_));
    if is_bound && found.is_some() {
        // The stub must not follow the receiver, so a bad one is as good as any.
        oracle.faulted.set(false);
    }
    let mut has_left_slot = false;
    if let Some(body) = &scenario.slot {
        // A slot may turn a call away, but otherwise does what the stub would.
        let in_slot = slot::dispatch(layout, body, argument, &oracle);
        assert!(in_slot.is_none() || in_slot == found);
        found = in_slot;
        // A slot leaves an exit to its fallback, unless it has called the handler's own code.
        if let Some(action) = in_slot
            && !oracle.ways(keyed.key).contains(&"mixed")
            && oracle.takes_exit(action, register)
        {
            found = None;
            has_left_slot = true;
            // The trial's fallback is a miss, which follows the receiver even if the site is bound.
            oracle.faulted.set(key_faults || oracle.faulted.get());
        }
    }
    let action = found.unwrap_or(answer);
    oracle.loads.take();
    let ending =
        run::run(layout, layout.handlers.program(action.handler), action, register, &oracle);
    let handler_loads = oracle.loads.take();
    let mut ways = match &scenario.cold {
        Some(table) => table.ways(space, keyed.key),
        None if found.is_some() => oracle.ways(keyed.key),
        None => vec!["miss"],
    };
    if scenario.cold.is_some() && found.is_some() {
        ways.push(if action.callee().is_some() { "cold callee" } else { "cold record" });
    }
    let at_threshold = oracle.ways_at_threshold(keyed.key);
    if (scenario.cold.is_some() || !at_threshold.is_empty()) && !keyed.has_class {
        ways.push("immediate");
    }
    ways.extend(at_threshold);
    if !action.handler.is_built_in() {
        ways.push("own handler");
    }
    ways.extend(ways_at_exits(layout.handlers.program(action.handler), &ending));
    ways.extend(has_left_slot.then_some("exit to fallback"));
    if layout.key.immediates.iter().any(|immediate| matches!(immediate.test, Test::Kind { .. })) {
        ways.push(if keyed.has_class { "required kind" } else { "other kind" });
    }
    if layout.second_key.is_some() {
        ways.push("two words");
    }
    if let (Some(body), Some(_)) = (&scenario.slot, found) {
        ways.push("slot");
        ways.extend(ending.target.and(Some("call")));
        ways.extend(scenario.shares_a_register.then_some("shared register"));
        let is_first = slot::dispatch(layout, &body[..1], argument, &oracle).is_some();
        ways.extend((!is_first).then_some("later step"));
        ways.extend(slot::has_only_guards_of_objects(layout, body).then_some("cases of objects"));
        let is_for_immediates =
            matches!(body[0], SlotStep::Case { admits: Admits::OnlyImmediates, .. });
        ways.extend((is_for_immediates && !keyed.has_class).then_some("only immediates"));
    }
    ways.extend(layout.registers.base.and(Some("base register")));
    if oracle.faulted.get() {
        return None;
    }
    Some(Expected {
        ways,
        handler: action.handler,
        missed_key: found.is_none().then_some(keyed.key.first),
        target: ending.target,
        outputs: ending
            .outputs()
            .map(|(output, value)| (layout.registers.of(output), value))
            .collect(),
        counted: oracle.counted.get(),
        region: oracle.region.take(),
        key_loads,
        handler_loads,
    })
}

/// Whether a call has taken an exit, and what the handler has. It is empty if that has no exit.
fn ways_at_exits(program: &CheckedProgram, ending: &HandlerResult) -> Vec<Way> {
    if program.exits.is_empty() {
        return Vec::new();
    }
    let mut ways = vec![if ending.exit.is_some() { "exit taken" } else { "no exit taken" }];
    if program.exits.iter().any(|exit| exit.comparisons.len() > 1) {
        ways.push("later comparison");
    }
    if let Some(exit) = ending.exit.map(|index| &program.exits[index]) {
        ways.extend((exit.stores > 0).then_some("exit after stores"));
        ways.extend((exit.stores < program.stores.len()).then_some("exit before stores"));
        ways.extend((!exit.outputs.is_empty()).then_some("exit with outputs"));
    }
    ways
}

/// The memory that the evaluator runs in. It reads the space, changes nothing there, and notes what
/// the call did.
struct Oracle<'a> {
    space: &'a Space,
    scenario: &'a Scenario,
    /// Whether a load was outside the space, or has no one right value.
    faulted: Cell<bool>,
    /// Whether a hashed table was read.
    probed: Cell<bool>,
    counted: Cell<Option<Counter>>,
    /// A copy of the scenario's region, which gets the stores.
    region: RefCell<Vec<u8>>,
    /// The addresses of the loads from the VM's memory, since this was last emptied.
    loads: RefCell<Vec<u64>>,
}

impl ReadableMemory for Oracle<'_> {
    fn load(&self, address: u64, width: Width) -> u64 {
        self.read(address, width.into())
    }

    fn table_word(&self, buckets: u64, index: usize) -> u64 {
        self.probed.set(true);
        self.space.read(buckets + 8 * index as u64).unwrap()
    }

    fn record(&self, address: u64) -> Action {
        self.scenario.tables.records[&address]
    }

    fn counter(&self, address: u64) -> u64 {
        self.space.read(address).unwrap()
    }

    fn count(&self, counter: Counter) {
        self.counted.set(Some(counter));
    }
}

impl WritableMemory for Oracle<'_> {
    /// There is only one thread.
    fn order_loads(&self) {}

    fn read(&self, address: u64, size: Size) -> u64 {
        self.loads.borrow_mut().push(address);
        // A field that overlaps this call's counter has no one right value.
        let overlaps_counter =
            self.counted.get().is_some_and(|counter| counter.get().abs_diff(address) < 8);
        match self.space.read(address) {
            Some(word) if !overlaps_counter => word & size.largest(),
            _ => {
                self.faulted.set(true);
                0
            }
        }
    }

    fn write(&self, address: u64, size: Size, value: u64) {
        if self.faulted.get() {
            return;
        }
        let at = (address - self.scenario.region) as usize;
        let len = usize::from(size.bytes());
        self.region.borrow_mut()[at..at + len].copy_from_slice(&value.to_le_bytes()[..len]);
    }
}

impl Oracle<'_> {
    /// The addresses that the paths to the keys load from. Those on the way to an object's kind are
    /// not among them, since a kind never changes, and so nothing need be ordered after it.
    fn loads_of_keys(&self, argument: impl Fn(usize) -> u64) -> Vec<u64> {
        let layout = &self.scenario.layout;
        let mut loads = Vec::new();
        for word in [&layout.key].into_iter().chain(&layout.second_key) {
            let receiver = argument(word.path.argument);
            if eval::key(word, receiver, self).has_class {
                self.loads.take();
                eval::follow(&word.path.steps, receiver, self);
                loads.extend(self.loads.take());
            }
        }
        loads
    }

    /// Whether the handler of `action` would take an exit. This changes no memory.
    fn takes_exit(&self, action: Action, register: impl Fn(u8) -> u64) -> bool {
        let layout = &self.scenario.layout;
        let region = self.region.borrow().clone();
        let program = layout.handlers.program(action.handler);
        let ending = run::run(layout, program, action, register, self);
        self.region.replace(region);
        ending.exit.is_some()
    }

    /// The action that the site's stub or the cold stub takes, or `None` for a miss. The evaluator's
    /// own search of a table is checked against the plain list of that table's answers.
    fn find(&self, keyed: Keyed) -> Option<Action> {
        let Scenario { layout, tables, otherwise, cold, .. } = self.scenario;
        if let Some(table) = cold {
            let found = table.probe.find(table.origin, keyed.key, self);
            assert_eq!(found, table.answer(self.space, keyed.key));
            return found;
        }
        let found = eval::dispatch(layout, self.scenario.plan(), &tables.probes, keyed, self);
        let has_fixed_key = matches!(otherwise, Otherwise::Megamorphic(Route::FixedKey(_)));
        if self.probed.get() && !has_fixed_key {
            assert_eq!(found, tables.answers.get(&keyed.key).copied());
        }
        found
    }

    /// How the plan's remainder stands to its threshold, and what kind of plan that is. It is empty
    /// if a call with `key` does not compare the two.
    fn ways_at_threshold(&self, key: Keys) -> Vec<Way> {
        let Scenario { cases, otherwise, remainder, .. } = self.scenario;
        let Some(remainder) = remainder else { return Vec::new() };
        if cases.iter().any(|case| case.key == key) {
            return Vec::new();
        }
        let plan = match otherwise {
            Otherwise::Miss => return Vec::new(),
            Otherwise::Action(_) => "sampling bound",
            Otherwise::Megamorphic(Route::Hashed) => "sampling hashed",
            Otherwise::Megamorphic(Route::FixedKey(_)) => "sampling fixed key",
            Otherwise::Megamorphic(_) => "sampling by class",
        };
        let threshold = self.counter(eval::displace(remainder.get(), SAMPLE_THRESHOLD));
        let standing = match self.counter(remainder.get()).cmp(&threshold) {
            Ordering::Less => "below threshold",
            Ordering::Equal => "at threshold",
            Ordering::Greater => "past threshold",
        };
        vec![standing, plan]
    }

    /// How the action was found, for a call with `key` that did not miss.
    fn ways(&self, key: Keys) -> Vec<Way> {
        let way = match self.scenario.otherwise {
            _ if self.scenario.cases.iter().any(|case| case.key == key) => "guard",
            Otherwise::Megamorphic(Route::FixedKey(_)) => "fixed key",
            _ if self.probed.get() => return self.ways_in_table(key),
            Otherwise::Megamorphic(Route::Vtable { .. }) => "vtable",
            Otherwise::Megamorphic(_) => "itable",
            _ => "bound",
        };
        vec![way]
    }

    /// The kind of bucket that `key` was found in, and the kind of table.
    fn ways_in_table(&self, key: Keys) -> Vec<Way> {
        let mut tables = self.scenario.tables.probes.iter();
        let (table, (bucket, _)) =
            tables.find_map(|table| Some((table, table.locate(key, self)?))).unwrap();
        let place = match table.hash {
            Hash::Dense { .. } => "dense",
            Hash::BitField { .. } => "bit field",
            _ if table.home(table.fold(key)) != Some(bucket) => "away from home",
            _ if table.is_narrow => "narrow",
            _ => "wide",
        };
        let payload = match table.payload {
            Payload::Same(_) => "set test",
            Payload::CODE => "callee",
            Payload::Record(_) => "record",
            Payload::Mixed => "mixed",
            _ => "operand",
        };
        vec![place, payload]
    }
}
