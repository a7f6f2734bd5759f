//! A random VM in real memory: a layout, classes with tables, receivers and a plan.

use std::sync::Arc;

use fastrand::Rng;

use super::cold::RandomColdTable;
use super::isa::{self, Isa};
use super::machine::Machine;
use super::programs::{self, REGION_BYTES};
use super::random::{self, pick};
use super::space::{CALLEES, Space};
use super::tables::RandomTables;
use crate::address::CodePtr;
use crate::stubs::action::{Action, Handler, Operand};
use crate::stubs::dispatch::{
    ItableLayout, MAX_VTABLE_SLOT, Route, TableLayout, TablePlace, VTABLE_SLOT_BYTES,
    VtableSlotLayout,
};
use crate::stubs::handlers::HandlerCode;
use crate::stubs::key::{Immediate, KeyLayout, Keys, Path, Step, Test};
use crate::stubs::plan::{
    CachedCase, Counter, Layout, MAX_GUARDS, Otherwise, Plan, SAMPLE_THRESHOLD,
};
use crate::stubs::slot::{InlineCase, SlotStep};

/// The value with which a counter starts, which is just short of a carry out of 32 bits.
const FIRST_COUNT: u64 = u32::MAX as u64;

/// One family, the plan of one of its sites, and the arguments to call that site with.
#[derive(Debug)]
pub struct Scenario {
    pub layout: Layout,
    /// The cases that the stub compares one by one.
    pub cases: Vec<CachedCase>,
    /// Those, and the cases that it has in tables of its own.
    pub all_cases: Vec<CachedCase>,
    pub otherwise: Otherwise,
    pub remainder: Option<Counter>,
    pub tables: RandomTables,
    /// The values for the argument that the first key comes from.
    pub receivers: Vec<u64>,
    /// The values for the last argument, which any second key comes from.
    pub others: Vec<u64>,
    /// The calls' keys, and a few that no call has.
    pub keys: Vec<Keys>,
    /// The handlers that the VM has added.
    pub handlers: Vec<Handler>,
    /// The address of the memory that those handlers store to.
    pub region: u64,
    /// The value for the field base's argument, if that is not the receiver.
    pub field_object: u64,
    /// The actions with which misses are answered.
    pub answers: Vec<Action>,
    /// The body of the inline slot that stands in for the stub, if one does.
    pub slot: Option<Vec<SlotStep>>,
    /// Whether that slot gets its last argument in the receiver's register.
    pub shares_a_register: bool,
    /// The table of the cold stub that stands in for the site's own stub, if one does.
    pub cold: Option<RandomColdTable>,
}

/// The arguments that differ between the calls of one scenario.
#[derive(Clone, Copy, Debug)]
pub struct Arguments {
    pub receiver: u64,
    pub other: u64,
}

impl Scenario {
    /// A scenario for the host.
    pub fn random(rng: &mut Rng, space: &Space) -> Scenario {
        Scenario::random_for(&isa::HOST, rng, space)
    }

    pub fn random_for(isa: &Isa, rng: &mut Rng, space: &Space) -> Scenario {
        let field_offset = random::offset(rng);
        let region = space.allocate(0, REGION_BYTES);
        ScenarioBuilder { isa, rng, space, field_offset, region, handlers: Vec::new() }.scenario()
    }

    pub fn plan(&self) -> Plan<'_> {
        Plan { cases: &self.cases, otherwise: self.otherwise, remainder: self.remainder }
    }

    /// Every counter that a call could add to.
    pub fn counters(&self) -> Vec<Counter> {
        let mut counters = Vec::from_iter(self.cases.iter().filter_map(|case| case.counter));
        counters.extend(self.remainder);
        counters.extend(self.cold.iter().flat_map(RandomColdTable::counters));
        counters
    }

    /// Every combination of a receiver and a last argument.
    pub fn calls(&self) -> Vec<Arguments> {
        let mut calls = Vec::new();
        for &receiver in &self.receivers {
            for &other in &self.others {
                calls.push(Arguments { receiver, other });
            }
        }
        calls
    }

    /// Sets the registers of a call: its arguments, and the tags that the VM keeps in registers.
    pub fn set_registers(&self, machine: &mut Machine, call: Arguments) {
        let Layout { registers, key, field_base, .. } = &self.layout;
        let mut set = |number: u8, value| machine.registers[usize::from(number)] = value;
        for &(number, tag) in registers.tags.iter().chain(&registers.base) {
            set(number, tag);
        }
        set(registers.arguments[field_base.argument], self.field_object);
        set(registers.arguments[2], call.other);
        set(registers.arguments[key.path.argument], call.receiver);
    }

    /// Replaces the plan with one that has only `case`.
    pub fn keep_only(&mut self, case: InlineCase) {
        let InlineCase { key, action } = case;
        if let Some(key) = key {
            self.cases = vec![CachedCase { key, action, counter: None }];
            self.otherwise = Otherwise::Miss;
        } else {
            self.cases = Vec::new();
            self.otherwise = Otherwise::Action(action);
        }
        self.tables = RandomTables::default();
        self.remainder = None;
    }
}

/// The second word of a scenario's keys.
struct SecondWords {
    /// It is `None` if the family's guards have one word.
    layout: Option<KeyLayout>,
    words: Vec<u64>,
    /// Values for the last argument that give those words.
    arguments: Vec<u64>,
}

/// How each action in a series is related to the one before.
#[derive(Clone, Copy, PartialEq)]
enum Likeness {
    Same,
    MostlySame,
    Unrelated,
    /// One operand differs.
    OneOperand,
    /// One operand differs by little.
    OneNearOperand,
    /// Only the handler is the same.
    OneHandler,
}

/// Builds a scenario backwards: first the classes, and then the paths and receivers that lead to
/// them.
struct ScenarioBuilder<'a> {
    isa: &'a Isa,
    rng: &'a mut Rng,
    space: &'a Space,
    /// Fields are readable at about this offset from the field base.
    field_offset: i32,
    region: u64,
    handlers: Vec<Handler>,
}

impl<'a> ScenarioBuilder<'a> {
    /// A layout that leads from an argument to `keys`, and values for that argument. The keys of
    /// the layout's immediates are added to `keys`.
    fn key(&mut self, argument: usize, keys: &mut Vec<u64>) -> (KeyLayout, Vec<u64>) {
        let mut receivers = keys.clone();
        let mut steps = random::steps_to(self.rng, self.space, &mut receivers);
        let mut tests = Vec::from_iter(
            (0..pick(self.rng, &[0, 0, 0, 1, 1, 2, 6])).map(|_| random::test(self.rng)),
        );
        // Sometimes the receivers go into a NaN box.
        if receivers.iter().all(|&receiver| receiver >> 48 == 0) && self.rng.u8(..3) == 0 {
            let tag = pick(self.rng, &[2, 0x7ffc, 0x8000, 0xfffb, 0xffff, 0xffff]) << 48;
            steps.insert(0, Step::And((1 << 48) - 1));
            let object = receivers[0];
            let next = u64::wrapping_add(tag, 1 << 48);
            let edges = [tag - 1, (tag - (1 << 48)) | object, next, next | object];
            for receiver in &mut receivers {
                *receiver |= tag;
            }
            tests.truncate(self.rng.usize(..2));
            tests.extend(random::box_tests(self.rng, tag).into_iter().map(|test| (test, edges)));
        }
        let mut immediates = Vec::new();
        for (test, samples) in tests {
            let key = if self.rng.bool() { pick(self.rng, keys) } else { random::word(self.rng) };
            immediates.push(Immediate { test, key });
            receivers.extend(samples);
            keys.push(key);
        }
        let mut layout =
            KeyLayout { immediates, kind_steps: Vec::new(), path: Path { argument, steps } };
        if self.rng.u8(..6) == 0 {
            self.require_kind(&mut layout, keys);
        }
        (layout, receivers)
    }

    /// Adds a test of the object's kind, which is its key or a bit of that, so that every object
    /// has one to load. The key of the other kinds is added to `keys`.
    fn require_kind(&mut self, layout: &mut KeyLayout, keys: &mut Vec<u64>) {
        layout.kind_steps = layout.path.steps.clone();
        if self.rng.u8(..4) == 0 {
            // The two paths then differ from their first step on.
            layout.kind_steps.insert(0, Step::Add(0));
        }
        let mut kind = keys[0];
        if self.rng.bool() {
            let bit = 1 << self.rng.u8(..16);
            layout.kind_steps.push(Step::And(bit));
            kind &= bit;
        }
        let key = if self.rng.bool() { pick(self.rng, keys) } else { random::word(self.rng) };
        layout.immediates.push(Immediate { test: Test::Kind { kind, is_equal: false }, key });
        keys.push(key);
    }

    fn scenario(&mut self) -> Scenario {
        let (route, vm_tables, mut firsts) = self.classes();
        let argument = self.rng.usize(..2);
        let (key, receivers) = self.key(argument, &mut firsts);
        let (field_base, field_object) = self.field_base(&key.path);
        let seconds = self.second_words(route, &mut firsts);

        let mut likely_keys = Vec::new();
        for &first in &firsts {
            likely_keys.extend(seconds.words.iter().map(|&second| Keys { first, second }));
        }
        let keys = self.with_near_misses(likely_keys.clone(), seconds.layout.is_some());

        let mut registers = random::registers(self.rng, self.isa.abi);
        let immediates = seconds.layout.iter().chain([&key]).flat_map(|layout| &layout.immediates);
        let tests = immediates.map(|immediate| immediate.test);
        random::pin_tags(self.rng, self.isa.abi, &mut registers, tests);
        let mut addresses = vec![self.callee(), self.region];
        for step in [&key.path.steps, &field_base.steps, &vm_tables.class].into_iter().flatten() {
            if let Step::Add(addend) = *step {
                addresses.push(addend);
            }
        }
        random::pin_base(self.rng, self.isa.abi, &mut registers, &addresses);
        let layout = Layout {
            key,
            second_key: seconds.layout,
            handlers: Arc::default(),
            field_base,
            registers,
            vm_tables,
        };
        self.add_handlers(&layout);

        let otherwise = self.otherwise(route);
        let counted = self.rng.u8(..3) == 0;
        let mut cases = self.cases(keys.clone(), counted);
        let all_cases = cases.clone();
        let mut tables = RandomTables::default();
        if let Otherwise::Megamorphic(_) = otherwise {
            let answers = self.table_answers(&keys, &likely_keys);
            if self.rng.u8(..16) > 0 {
                tables.add_generation(self.rng, self.space, &layout, answers);
            }
        } else if self.rng.u8(..4) > 0 {
            let plan = Plan { cases: &cases, otherwise, remainder: None };
            cases = tables.shape(self.rng, self.space, &layout, plan);
        }
        Scenario {
            layout,
            cases,
            all_cases,
            slot: None,
            shares_a_register: false,
            cold: None,
            keys,
            otherwise,
            remainder: self.remainder(counted, otherwise),
            tables,
            receivers,
            others: seconds.arguments,
            handlers: self.handlers.clone(),
            region: self.region,
            field_object,
            answers: (0..4).map(|_| self.action()).collect(),
        }
    }

    /// Sometimes gives the family a second word. One with a fixed key has none, and that key is
    /// added to `firsts`.
    fn second_words(&mut self, route: Route, firsts: &mut Vec<u64>) -> SecondWords {
        let absent =
            SecondWords { layout: None, words: vec![0], arguments: vec![self.rng.u64(..)] };
        if let Route::FixedKey(key) = route {
            firsts.push(key);
            return absent;
        }
        if self.rng.u8(..4) > 0 {
            return absent;
        }
        let base = random::word(self.rng);
        let spread = pick(self.rng, &[0, 4, 48]);
        let mut words = vec![base, base.wrapping_add(1 << spread), pick(self.rng, firsts)];
        let (layout, mut arguments) = self.key(2, &mut words);
        // The three objects are kept, and any two of the immediates.
        arguments[3..].sort_by_cached_key(|_| self.rng.u8(..));
        arguments.truncate(5);
        SecondWords { layout: Some(layout), words, arguments }
    }

    /// Adds keys that differ from some of `keys` in one bit, to catch a compare that is too narrow.
    /// The result is sorted and distinct.
    fn with_near_misses(&mut self, mut keys: Vec<Keys>, has_second_word: bool) -> Vec<Keys> {
        for bit in [1 << self.rng.u8(..64), 1 << 32] {
            let Keys { first, second } = pick(self.rng, &keys);
            keys.push(Keys { first: first ^ bit, second });
            if has_second_word {
                keys.push(Keys { first, second: second ^ bit });
            }
        }
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    /// Adds up to three random handlers to the family.
    fn add_handlers(&mut self, layout: &Layout) {
        for _ in 0..pick(self.rng, &[0, 1, 3]) {
            let ScenarioBuilder { isa, rng, space, region, field_offset, .. } = self;
            let program =
                programs::program(rng, space, isa.abi, &layout.registers, *region, *field_offset);
            if isa.fits(layout, &program) {
                let position = self.handlers.len();
                self.handlers.push(layout.handlers.add(
                    7,
                    position,
                    program,
                    HandlerCode::default(),
                ));
            }
        }
    }

    /// What the plan does after its guards. It is megamorphic if the route is special.
    fn otherwise(&mut self, route: Route) -> Otherwise {
        let bound = Otherwise::Action(self.action());
        let megamorphic = Otherwise::Megamorphic(route);
        if route != Route::Hashed {
            return megamorphic;
        }
        let miss = Otherwise::Miss;
        pick(self.rng, &[miss, miss, miss, bound, megamorphic, megamorphic])
    }

    /// The contents of a megamorphic site's table. It usually has only the `likely_keys`, which
    /// calls compute, since the others would make every table wide.
    fn table_answers(&mut self, keys: &[Keys], likely_keys: &[Keys]) -> Vec<(Keys, Action)> {
        let only_likely = self.rng.u8(..4) > 0;
        let mut next_action = self.actions();
        let mut answers = Vec::new();
        for &key in keys {
            if !only_likely || likely_keys.contains(&key) {
                answers.push((key, next_action(self)));
            }
        }
        answers
    }

    /// A route, the layout of the VM's tables, and the keys of classes that have the table which
    /// the route reads.
    fn classes(&mut self) -> (Route, TableLayout, Vec<u64>) {
        let (vtable, itable, entries) = random::tables(self.rng);
        let slot = pick(self.rng, &[0, 1, 15, 16, 4096, MAX_VTABLE_SLOT]);
        let interface = random::word(self.rng).max(1);
        let fixed = Route::FixedKey(random::word(self.rng));
        let by_vtable = Route::Vtable { slot };
        let by_itable = Route::Itable { interface, slot };
        let hashed = Route::Hashed;
        let route = pick(self.rng, &[hashed, hashed, hashed, hashed, fixed, by_vtable, by_itable]);

        let slot_offset = i64::from(slot) * VTABLE_SLOT_BYTES as i64;
        let bases = [0, self.rng.u32(..).into(), random::word(self.rng), random::word(self.rng)];
        let base = pick(self.rng, &bases);
        let spread = pick(self.rng, &[0, 0, 3, 12, 28, 58]);
        let mut keys: Vec<u64> = (0..12)
            .map(|_| match route {
                Route::Vtable { .. } => {
                    let (class, table) = self.class(vtable, slot_offset, 8);
                    let entry = self.entry(entries);
                    self.space.write(table.wrapping_add_signed(slot_offset), entry);
                    class
                }
                Route::Itable { .. } => {
                    self.class_with_itable(itable, interface, slot_offset, entries)
                }
                _ => base.wrapping_add(self.rng.u64(..16) << spread),
            })
            .collect();
        let class = match route {
            Route::Hashed | Route::FixedKey(_) => Vec::new(),
            _ if self.rng.bool() => random::steps_to(self.rng, self.space, &mut keys),
            _ => {
                // The keys are compressed pointers.
                let base = *keys.iter().min().unwrap();
                let shift = self.rng.u8(..5);
                for class in &mut keys {
                    *class = (*class - base) >> shift;
                }
                vec![Step::ShiftLeft(shift), Step::Add(base)]
            }
        };
        let tables =
            TableLayout { class, vtable: Some(vtable), itable: Some(itable), slot: entries };
        (route, tables, keys)
    }

    /// Allocates a class and a table, which has `len` usable bytes from the offset `start` on.
    /// Returns the addresses of both. Now and then the class has a null pointer in place of the
    /// table.
    fn class(&mut self, place: TablePlace, start: i64, len: u64) -> (u64, u64) {
        let (TablePlace::Inline { offset } | TablePlace::Behind { offset, .. }) = place;
        let holder = self.space.allocate(i64::from(offset) + start, len);
        let class = match place {
            TablePlace::Inline { .. } => holder,
            TablePlace::Behind { pointer, .. } => {
                self.space.pointer_to(pointer.into(), self.or_null(holder))
            }
        };
        (class, holder.wrapping_add_signed(offset.into()))
    }

    /// A class whose itable has up to three rows, each for `interface` or for one that is nearly
    /// it.
    fn class_with_itable(
        &mut self,
        itable: ItableLayout,
        interface: u64,
        slot_offset: i64,
        entries: VtableSlotLayout,
    ) -> u64 {
        let rows = self.rng.u64(..4);
        let stride = u64::from(itable.stride);
        let (class, table) = self.class(itable.place, 0, rows * stride + 320);
        for index in 0..=rows {
            let entry = self.entry(entries);
            let mut methods = self.space.pointer_to(slot_offset, entry);
            let mut matches = self.rng.bool();
            if itable.relative {
                methods = methods.wrapping_sub(class);
                matches &= methods >> 32 == 0;
                methods |= self.rng.u64(..) << 32;
            } else if self.rng.u8(..8) == 0 {
                methods = 0;
            }
            let found = if matches { interface } else { interface ^ 1 << self.rng.u8(..64) };
            let row = table + index * stride;
            let found = if index == rows { 0 } else { found };
            self.space.write(row + u64::from(itable.interface), found);
            self.space.write(row + u64::from(itable.methods), methods);
        }
        class
    }

    /// The contents of a vtable slot or an itable slot, which may be null or lead to null.
    fn entry(&mut self, layout: VtableSlotLayout) -> u64 {
        let code = self.callee();
        let code = self.or_null(code);
        match layout {
            VtableSlotLayout::Code => code,
            VtableSlotLayout::Record { code: at, .. } => {
                self.or_null(self.space.pointer_to(at.into(), code))
            }
        }
    }

    fn or_null(&mut self, pointer: u64) -> u64 {
        if self.rng.u8(..5) == 0 { 0 } else { pointer }
    }

    /// A path to the field base, and the value for its argument. Either it starts as the `key`'s
    /// path does, and needs no value of its own, or it starts from another argument.
    fn field_base(&mut self, key: &Path) -> (Path, u64) {
        let first_load = key.steps.iter().enumerate().find_map(|(index, step)| match step {
            Step::Load { offset, .. } => Some((index, *offset)),
            _ => None,
        });
        if let Some((index, offset)) = first_load
            && self.rng.bool()
        {
            let mut steps = key.steps[..index].to_vec();
            if self.rng.bool() {
                // The field base is then on the way to the key, where a backend may keep it.
                self.field_offset = offset;
            } else {
                steps.push(Step::Add((i64::from(offset) - i64::from(self.field_offset)) as u64));
            }
            return (Path { argument: key.argument, steps }, 0);
        }
        let mut objects = [self.space.allocate(self.field_offset.into(), 8)];
        let steps = random::steps_to(self.rng, self.space, &mut objects);
        (Path { argument: 1 - key.argument, steps }, objects[0])
    }

    /// Cases for some of `keys`, which are sorted.
    fn cases(&mut self, mut keys: Vec<Keys>, counted: bool) -> Vec<CachedCase> {
        // Sorted keys make runs for range tests.
        if self.rng.bool() {
            self.rng.shuffle(&mut keys);
        }
        keys.truncate(pick(self.rng, &[0, 0, 1, 1, 2, 3, 5, 8, 8, MAX_GUARDS]));
        if self.rng.bool() {
            keys.reverse();
        }
        let mut next_action = self.actions();
        let case =
            |key| CachedCase { key, action: next_action(self), counter: self.counter(counted) };
        keys.into_iter().map(case).collect()
    }

    /// A source of actions that have something in common, as those in a table often do, or else
    /// nothing.
    fn actions(&mut self) -> impl FnMut(&mut Self) -> Action + use<'a> {
        use Likeness::*;
        let mut last = self.action();
        let likeness =
            pick(self.rng, &[Same, MostlySame, Unrelated, OneOperand, OneNearOperand, OneHandler]);
        let varying = pick(self.rng, &[Operand::First, Operand::Second, Operand::Offset]);
        move |builder| {
            last = match likeness {
                Same => last,
                MostlySame if builder.rng.u8(..3) > 0 => last,
                MostlySame | Unrelated => builder.action(),
                OneHandler if last.handler.is_built_in() => {
                    Action::call_with(CodePtr(builder.callee()), random::word(builder.rng))
                }
                OneHandler => builder.own_action(last.handler),
                OneOperand | OneNearOperand if !last.handler.is_built_in() => {
                    last.with(varying, builder.own_action(last.handler).get(varying))
                }
                OneOperand | OneNearOperand => builder.vary(last, likeness == OneNearOperand),
            };
            last
        }
    }

    /// An action like the built-in `action`, with another value for the operand that matters most.
    /// If `is_near`, all such values fit in the narrow buckets of one table.
    fn vary(&mut self, action: Action, is_near: bool) -> Action {
        match action.handler {
            // Every third callee is at the same distance.
            Handler::CALL if is_near => {
                Action::call(CodePtr(self.space.callee(3 * self.rng.u64(1..=4))))
            }
            Handler::CALL => Action::call(CodePtr(self.callee())),
            Handler::FIELD32 | Handler::FIELD64 => Action { offset: self.offset(), ..action },
            _ if is_near => {
                let second = action.get(Operand::Second).wrapping_add_signed(self.rng.i64(-99..99));
                action.with(Operand::Second, second)
            }
            _ => action.with(Operand::Second, random::word(self.rng)),
        }
    }

    /// An action of one of the VM's handlers, with operands as [`programs::program`] needs them.
    fn own_action(&mut self, handler: Handler) -> Action {
        let words = [self.region + REGION_BYTES / 2 + self.rng.u64(..16), self.callee()];
        Action { handler, offset: self.rng.i32(-16..=16), words }
    }

    fn action(&mut self) -> Action {
        if !self.handlers.is_empty() && self.rng.u8(..3) > 0 {
            let handler = pick(self.rng, &self.handlers);
            return self.own_action(handler);
        }
        match self.rng.u8(..5) {
            0 | 1 => Action::call(CodePtr(self.callee())),
            2 => Action::call_with(CodePtr(self.callee()), random::word(self.rng)),
            3 => Action::constant(random::word(self.rng)),
            _ => Action::field(random::width(self.rng), self.offset()),
        }
    }

    /// The offset of a field that can be read.
    fn offset(&mut self) -> i32 {
        self.field_offset.saturating_add(self.rng.i32(-16..=16))
    }

    fn callee(&mut self) -> u64 {
        self.space.callee(self.rng.u64(1..=CALLEES))
    }

    /// Usually a new counter, if the site is `counted`.
    fn counter(&mut self, counted: bool) -> Option<Counter> {
        if !counted || self.rng.u8(..4) == 0 {
            return None;
        }
        Counter::new(self.space.words(&[FIRST_COUNT], self.rng.bool()))
    }

    /// As [`counter`](Self::counter), with a threshold. The counter has reached that already, or
    /// does after a few calls, or never does.
    fn remainder(&mut self, counted: bool, otherwise: Otherwise) -> Option<Counter> {
        if !counted || self.rng.u8(..4) == 0 {
            return None;
        }
        let reached = pick(self.rng, &[0, FIRST_COUNT - 1, FIRST_COUNT]);
        let soon = FIRST_COUNT + self.rng.u64(1..8);
        // A compare that is signed, or has 32 bits, would find some of these reached.
        let never = pick(self.rng, &[1 << 40, 1 << 63, u64::MAX]);
        // A plan that serves no other receivers has no calls to sample.
        let is_sampled = otherwise != Otherwise::Miss;
        let threshold = if is_sampled { pick(self.rng, &[reached, soon, never]) } else { never };

        let mut words = [FIRST_COUNT; SAMPLE_THRESHOLD as usize / 8 + 1];
        words[SAMPLE_THRESHOLD as usize / 8] = threshold;
        Counter::new(self.space.words(&words, self.rng.bool()))
    }
}
