//! A random VM in real memory: a layout, classes with tables, receivers and a plan.

use crate::address::CodePtr;
use fastrand::Rng;

use super::isa::{self, Isa};
use super::programs::{self, REGION_BYTES};
use super::random::{self, pick};
use super::space::{CALLEES, Space};
use super::tables::RandomTables;
use crate::stubs::action::{Action, Handler, Operand};
use crate::stubs::dispatch::{
    ItableLayout, MAX_SLOT, Route, SlotLayout, TableLayout, TablePlace, VTABLE_SLOT_BYTES,
};
use crate::stubs::key::{Immediate, KeyLayout, Keys, Path, Step};
use crate::stubs::plan::{CachedCase, Counter, Layout, MAX_GUARDS, Otherwise, Plan};

#[derive(Debug)]
pub struct Scenario {
    pub layout: Layout,
    pub guards: Vec<CachedCase>,
    pub otherwise: Otherwise,
    pub remainder: Option<Counter>,
    pub tables: RandomTables,
    pub receivers: Vec<u64>,
    /// For the last argument, which any second key comes from.
    pub others: Vec<u64>,
    /// The calls' keys, and a few that no call has.
    pub keys: Vec<Keys>,
    /// The VM's own.
    pub handlers: Vec<Handler>,
    /// What those store to.
    pub region: u64,
    /// For the field base's argument, if that is not the receiver.
    pub field_object: u64,
    /// What misses are answered with.
    pub answers: Vec<Action>,
}

impl Scenario {
    pub fn random(rng: &mut Rng, space: &Space) -> Scenario {
        Scenario::random_for(&isa::HOST, rng, space)
    }

    pub fn random_for(isa: &Isa, rng: &mut Rng, space: &Space) -> Scenario {
        let field_offset = random::offset(rng);
        let region = space.allocate(0, REGION_BYTES);
        ScenarioBuilder { isa, rng, space, field_offset, region, handlers: Vec::new() }.scenario()
    }

    pub fn plan(&self) -> Plan<'_> {
        Plan { guards: &self.guards, otherwise: self.otherwise, remainder: self.remainder }
    }
}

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
    /// A way to `keys`, and arguments for it. Its immediates' keys are added to them.
    fn key(&mut self, argument: usize, keys: &mut Vec<u64>) -> (KeyLayout, Vec<u64>) {
        let mut receivers = keys.clone();
        let mut steps = random::steps_to(self.rng, self.space, &mut receivers);
        let mut tests = Vec::from_iter(
            (0..pick(self.rng, &[0, 0, 0, 1, 1, 2, 6])).map(|_| random::test(self.rng)),
        );
        if receivers.iter().all(|&it| it >> 48 == 0) && self.rng.u8(..3) == 0 {
            let tag = pick(self.rng, &[2, 0x7ffc, 0x8000, 0xfffb, 0xffff, 0xffff]) << 48;
            steps.insert(0, Step::And((1 << 48) - 1));
            let (object, next) = (receivers[0], u64::wrapping_add(tag, 1 << 48));
            let edges = [tag - 1, (tag - (1 << 48)) | object, next, next | object];
            receivers.iter_mut().for_each(|it| *it |= tag);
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
        (KeyLayout { immediates, path: Path { argument, steps } }, receivers)
    }

    fn scenario(&mut self) -> Scenario {
        let (route, tables, mut firsts) = self.classes();
        let argument = self.rng.usize(..2);
        let (key, receivers) = self.key(argument, &mut firsts);
        let (field_base, field_object) = self.field_base(&key.path);
        let (mut second_key, mut seconds, mut others) = (None, vec![0], vec![self.rng.u64(..)]);
        if let Route::FixedKey(key) = route {
            firsts.push(key);
        } else if self.rng.u8(..4) == 0 {
            let (base, spread) = (random::word(self.rng), pick(self.rng, &[0, 4, 48]));
            seconds = vec![base, base.wrapping_add(1 << spread), pick(self.rng, &firsts)];
            let (layout, mut arguments) = self.key(2, &mut seconds);
            arguments[3..].sort_by_cached_key(|_| self.rng.u8(..));
            arguments.truncate(5);
            (second_key, others) = (Some(layout), arguments);
        }
        let with_each = |&first: &u64| seconds.iter().map(move |&second| Keys { first, second });
        let mut keys = Vec::from_iter(firsts.iter().flat_map(with_each));
        let likely_keys = keys.clone();
        // Keys that differ from a call's in one bit catch a compare that is too narrow.
        for bit in [1 << self.rng.u8(..64), 1 << 32] {
            let Keys { first, second } = pick(self.rng, &keys);
            keys.push(Keys { first: first ^ bit, second });
            keys.extend(second_key.as_ref().map(|_| Keys { first, second: second ^ bit }));
        }
        keys.sort_unstable();
        keys.dedup();

        let mut registers = random::registers(self.rng, self.isa.abi);
        let immediates = second_key.iter().chain([&key]).flat_map(|it| &it.immediates);
        random::pin_tags(self.rng, self.isa.abi, &mut registers, immediates.map(|it| it.test));
        let layout = Layout {
            key,
            second_key,
            handlers: Default::default(),
            field_base,
            registers,
            tables,
            has_jump_erratum: false,
        };
        for _ in 0..pick(self.rng, &[0, 1, 3]) {
            let ScenarioBuilder { isa, rng, space, region, field_offset, .. } = self;
            let program =
                programs::program(rng, space, isa.abi, &layout.registers, *region, *field_offset);
            if (isa.fits)(&layout, &program) {
                let position = self.handlers.len();
                self.handlers.push(layout.handlers.add(7, position, program, Default::default()));
            }
        }
        let (bound, megamorphic) = (self.action(), Otherwise::Megamorphic(route));
        let otherwise = match route {
            Route::Hashed => pick(
                self.rng,
                &[
                    Otherwise::Miss,
                    Otherwise::Miss,
                    Otherwise::Miss,
                    Otherwise::Action(bound),
                    megamorphic,
                    megamorphic,
                ],
            ),
            _ => megamorphic,
        };
        let counted = self.rng.u8(..3) == 0;
        let (mut guards, mut tables) =
            (self.guards(keys.clone(), counted), RandomTables::default());
        if otherwise == megamorphic {
            // Keys that no stub computes would make every table wide.
            let (is_fussy, mut actions) = (self.rng.u8(..4) > 0, self.actions());
            let is_likely = |key: &Keys| !is_fussy || likely_keys.contains(key);
            let answers =
                keys.iter().copied().filter(is_likely).map(|key| (key, actions(self))).collect();
            if self.rng.u8(..16) > 0 {
                tables.add_generation(self.rng, self.space, &layout, answers);
            }
        } else if self.rng.u8(..4) > 0 {
            let plan = Plan { guards: &guards, otherwise, remainder: None };
            guards = tables.shape(self.rng, self.space, &layout, plan);
        }
        Scenario {
            layout,
            guards,
            keys,
            otherwise,
            remainder: self.counter(counted),
            tables,
            receivers,
            others,
            handlers: self.handlers.clone(),
            region: self.region,
            field_object,
            answers: (0..4).map(|_| self.action()).collect(),
        }
    }

    /// A route, and the keys of classes that have the table which it reads.
    fn classes(&mut self) -> (Route, TableLayout, Vec<u64>) {
        let (vtable, itable, entries) = random::tables(self.rng);
        let slot = pick(self.rng, &[0, 1, 15, 16, 4096, MAX_SLOT]);
        let interface = random::word(self.rng).max(1);
        let fixed = Route::FixedKey(random::word(self.rng));
        let (by_slot, by_interface) = (Route::Vtable { slot }, Route::Itable { interface, slot });
        let hashed = Route::Hashed;
        let route = pick(self.rng, &[hashed, hashed, hashed, hashed, fixed, by_slot, by_interface]);

        let slot = i64::from(slot) * VTABLE_SLOT_BYTES as i64;
        let bases = [0, self.rng.u32(..).into(), random::word(self.rng), random::word(self.rng)];
        let (base, spread) = (pick(self.rng, &bases), pick(self.rng, &[0, 0, 3, 12, 28, 58]));
        let mut keys: Vec<u64> = (0..12)
            .map(|_| match route {
                Route::Vtable { .. } => {
                    let (class, table) = self.class(vtable, slot, 8);
                    let entry = self.entry(entries);
                    self.space.write(table.wrapping_add_signed(slot), entry);
                    class
                }
                Route::Itable { .. } => self.class_with_itable(itable, interface, slot, entries),
                _ => base.wrapping_add(self.rng.u64(..16) << spread),
            })
            .collect();
        let class = match route {
            Route::Hashed | Route::FixedKey(_) => Vec::new(),
            _ if self.rng.bool() => random::steps_to(self.rng, self.space, &mut keys),
            _ => {
                let (base, shift) = (*keys.iter().min().unwrap(), self.rng.u8(..5));
                keys.iter_mut().for_each(|class| *class = (*class - base) >> shift);
                vec![Step::ShiftLeft(shift), Step::Add(base)]
            }
        };
        let tables =
            TableLayout { class, vtable: Some(vtable), itable: Some(itable), slot: entries };
        (route, tables, keys)
    }

    /// A class, and a table with `len` bytes at `start` that the class most likely leads to.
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

    fn class_with_itable(
        &mut self,
        itable: ItableLayout,
        interface: u64,
        slot: i64,
        entries: SlotLayout,
    ) -> u64 {
        let (rows, stride) = (self.rng.u64(..4), u64::from(itable.stride));
        let (class, table) = self.class(itable.place, 0, rows * stride + 320);
        for index in 0..=rows {
            let entry = self.entry(entries);
            let mut methods = self.space.pointer_to(slot, entry);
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

    fn entry(&mut self, layout: SlotLayout) -> u64 {
        let code = self.callee();
        let code = self.or_null(code);
        match layout {
            SlotLayout::Code => code,
            SlotLayout::Record { code: at, .. } => {
                self.or_null(self.space.pointer_to(at.into(), code))
            }
        }
    }

    fn or_null(&mut self, pointer: u64) -> u64 {
        if self.rng.u8(..5) == 0 { 0 } else { pointer }
    }

    fn field_base(&mut self, key: &Path) -> (Path, u64) {
        let first_load = key.steps.iter().enumerate().find_map(|(index, step)| match step {
            Step::Load { offset, .. } => Some((index, i64::from(*offset))),
            _ => None,
        });
        if let Some((index, offset)) = first_load.filter(|_| self.rng.bool()) {
            let to_fields = Step::Add((offset - i64::from(self.field_offset)) as u64);
            let steps = [&key.steps[..index], &[to_fields]].concat();
            return (Path { argument: key.argument, steps }, 0);
        }
        let mut objects = [self.space.allocate(self.field_offset.into(), 8)];
        let steps = random::steps_to(self.rng, self.space, &mut objects);
        (Path { argument: 1 - key.argument, steps }, objects[0])
    }

    fn guards(&mut self, mut keys: Vec<Keys>, counted: bool) -> Vec<CachedCase> {
        // Sorted keys make runs for range tests.
        if self.rng.bool() {
            self.rng.shuffle(&mut keys);
        }
        keys.truncate(pick(self.rng, &[0, 0, 1, 1, 2, 3, 5, 8, 8, MAX_GUARDS]));
        if self.rng.bool() {
            keys.reverse();
        }
        let mut actions = self.actions();
        let guard = |key| CachedCase { key, action: actions(self), counter: self.counter(counted) };
        keys.into_iter().map(guard).collect()
    }

    /// A source of actions that have something in common, as a table's often do, or else nothing.
    fn actions(&mut self) -> impl FnMut(&mut Self) -> Action + use<'a> {
        let (mut last, likeness) = (self.action(), self.rng.u8(..5));
        let varying = pick(self.rng, &[Operand::First, Operand::Second, Operand::Offset]);
        move |this| {
            let is_field = [Handler::FIELD32, Handler::FIELD64].contains(&last.handler);
            last = match likeness {
                0 => last,
                1 if this.rng.u8(..3) > 0 => last,
                1 | 2 => this.action(),
                _ if !last.handler.is_built_in() => {
                    last.with(varying, this.own_action(last.handler).get(varying))
                }
                3 if last.callee().is_some() => Action::call(CodePtr(this.callee())),
                // The callees that are equally far away fit a narrow slot.
                _ if last.callee().is_some() => {
                    Action::call(CodePtr(this.space.callee(3 * this.rng.u64(1..=4))))
                }
                _ if is_field => Action { offset: this.offset(), ..last },
                3 => last.with(Operand::Second, random::word(this.rng)),
                _ => last.with(
                    Operand::Second,
                    last.words[1].wrapping_add_signed(this.rng.i64(-99..99)),
                ),
            };
            last
        }
    }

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

    fn offset(&mut self) -> i32 {
        self.field_offset.saturating_add(self.rng.i32(-16..=16))
    }

    fn callee(&mut self) -> u64 {
        self.space.callee(self.rng.u64(1..=CALLEES))
    }

    /// It starts just short of a carry out of 32 bits.
    fn counter(&mut self, counted: bool) -> Option<Counter> {
        (counted && self.rng.u8(..4) > 0)
            .then(|| Counter::new(self.space.words(&[u32::MAX.into()], self.rng.bool())).unwrap())
    }
}
