//! What the evaluator says that a call in a scenario must do.

use std::cell::{Cell, RefCell};

use super::machine::Machine;
use super::programs::REGION_BYTES;
use super::scenario::Scenario;
use super::space::Space;
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::stubs::eval::{self, Memory};
use crate::stubs::key::{Keys, Width};
use crate::stubs::plan::{Counter, Otherwise};
use crate::stubs::program::Size;
use crate::stubs::run::{self, WritableMemory};
use crate::stubs::table::{Hash, Payload};

pub struct Expected {
    /// The kinds of call that it is.
    pub ways: Vec<&'static str>,
    /// The key that the trampoline is given, on a miss.
    pub missed_key: Option<u64>,
    pub target: Option<u64>,
    /// Registers, with their values.
    pub outputs: Vec<(u8, u64)>,
    pub region: Vec<u8>,
    pub counted: Option<Counter>,
    /// The addresses that computing the keys loads from, in order.
    pub key_loads: Vec<u64>,
    /// The addresses that the handler loads from, in order.
    pub handler_loads: Vec<u64>,
}

pub fn region(space: &Space, scenario: &Scenario) -> Vec<u8> {
    let words = (0..REGION_BYTES).step_by(8).map(|at| space.read(scenario.region + at).unwrap());
    words.flat_map(u64::to_le_bytes).collect()
}

/// A miss gets `answer`. `None` if the call would fault.
pub fn expect(
    space: &Space,
    scenario: &Scenario,
    machine: &Machine,
    answer: Action,
) -> Option<Expected> {
    let ((faulted, probed, counted), region) = (Default::default(), region(space, scenario).into());
    let loads = RefCell::default();
    let oracle = Oracle { space, scenario, faulted, probed, counted, region, loads };
    let (layout, plan) = (&scenario.layout, scenario.plan());
    let register = |number: u8| machine.registers[usize::from(number)];

    let keyed = eval::keys(layout, |index| register(layout.registers.arguments[index]), &oracle);
    let key_loads = oracle.loads.take();
    if plan.guards.is_empty() && matches!(plan.otherwise, Otherwise::Action(_)) {
        // The stub must not follow the receiver, so a bad one is as good as any.
        oracle.faulted.set(false);
    }
    let found = eval::dispatch(layout, plan, &scenario.tables.probes, keyed, &oracle);
    if oracle.probed.get() && !matches!(plan.otherwise, Otherwise::Megamorphic(Route::FixedKey(_)))
    {
        assert_eq!(found, scenario.tables.answers.get(&keyed.key).copied());
    }
    let action = found.unwrap_or(answer);
    oracle.loads.take();
    let ending = run::run(layout, layout.handlers.get(action.handler).0, action, register, &oracle);
    let handler_loads = oracle.loads.take();
    let mut ways = if found.is_some() { oracle.ways(keyed.key) } else { vec!["miss"] };
    ways.extend((!action.handler.is_built_in()).then_some("own handler"));
    ways.extend(layout.second_key.as_ref().map(|_| "two words"));
    (!oracle.faulted.get()).then(|| Expected {
        ways,
        missed_key: found.is_none().then_some(keyed.key.first),
        target: ending.target,
        outputs: ending.outputs().map(|(it, value)| (layout.registers.of(it), value)).collect(),
        counted: oracle.counted.get(),
        region: oracle.region.take(),
        key_loads,
        handler_loads,
    })
}

struct Oracle<'a> {
    space: &'a Space,
    scenario: &'a Scenario,
    faulted: Cell<bool>,
    probed: Cell<bool>,
    counted: Cell<Option<Counter>>,
    /// A copy, which gets the stores.
    region: RefCell<Vec<u8>>,
    /// The addresses of the loads from the VM's memory, since this was last emptied.
    loads: RefCell<Vec<u64>>,
}

fn bytes(size: Size) -> usize {
    match size {
        Size::Bits8 => 1,
        Size::Bits32 => 4,
        Size::Bits64 => 8,
    }
}

impl Memory for Oracle<'_> {
    fn load(&self, address: u64, width: Width) -> u64 {
        self.read(address, width.into())
    }

    fn table_word(&self, slots: u64, index: usize) -> u64 {
        self.probed.set(true);
        self.space.read(slots + 8 * index as u64).unwrap()
    }

    fn record(&self, address: u64) -> Action {
        self.scenario.tables.records[&address]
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
        let stable = self.counted.get().is_none_or(|counter| counter.get().abs_diff(address) >= 8);
        let word = self.space.read(address).filter(|_| stable);
        self.faulted.set(self.faulted.get() || word.is_none());
        word.unwrap_or(0) & u64::MAX >> (64 - 8 * bytes(size))
    }

    fn write(&self, address: u64, size: Size, value: u64) {
        let (at, len) = ((address - self.scenario.region) as usize, bytes(size));
        self.region.borrow_mut()[at..at + len].copy_from_slice(&value.to_le_bytes()[..len]);
    }
}

impl Oracle<'_> {
    fn ways(&self, key: Keys) -> Vec<&'static str> {
        let way = match self.scenario.otherwise {
            _ if self.scenario.guards.iter().any(|guard| guard.key == key) => "guard",
            Otherwise::Megamorphic(Route::FixedKey(_)) => "fixed key",
            _ if self.probed.get() => return self.ways_in_table(key),
            Otherwise::Megamorphic(Route::Vtable { .. }) => "vtable",
            Otherwise::Megamorphic(_) => "itable",
            _ => "bound",
        };
        vec![way]
    }

    fn ways_in_table(&self, key: Keys) -> Vec<&'static str> {
        let mut tables = self.scenario.tables.probes.iter();
        let (table, (slot, _)) = tables.find_map(|it| Some((it, it.locate(key, self)?))).unwrap();
        let place = match table.hash {
            Hash::Dense { .. } => "dense",
            _ if table.home(table.fold(key)) != Some(slot) => "away from home",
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
}

/// For each word of the only guard that is an immediate's key, whether its argument is an immediate.
pub fn immediates_in_guard(scenario: &Scenario, machine: &Machine) -> Vec<bool> {
    let layout = &scenario.layout;
    let Some(guard) = scenario.guards.first() else { return Vec::new() };
    let second = layout.second_key.as_ref().map(|key| (key, guard.key.second));
    let mut found = Vec::new();
    for (key, word) in [(&layout.key, guard.key.first)].into_iter().chain(second) {
        if key.immediates.iter().any(|immediate| immediate.key == word) {
            let register = layout.registers.arguments[key.path.argument];
            let value = machine.registers[usize::from(register)];
            found.push(key.immediates.iter().any(|immediate| immediate.test.accepts(value)));
        }
    }
    found
}
