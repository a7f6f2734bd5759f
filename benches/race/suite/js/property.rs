//! Named properties: the work, and our sites for it.

use fastrand::Rng;
use picache::{Action, Engine, Family, Handler, Operand, Program, SiteOptions, Value};
use picache_testkit::asm::Assembler;
use rustc_hash::FxHashMap;

use super::property_peer;
use super::runner::{self, Draft, Runner, Times};
use super::script::Script;
use super::values::{self, Heap, LAST_OFFSET, Shape};
use crate::suite::isa;
use crate::suite::timing::Effort;
use crate::suite::workload::{SELECTORS, Workload};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Get,
    Set,
    /// Stores the value and then the next shape. Successive sites fill one object, as in a constructor.
    Add,
    /// Reads a slot of the prototype, for which the receiver's shape vouches.
    Inherit,
}

impl Access {
    pub fn name(self) -> &'static str {
        match self {
            Access::Get => "get",
            Access::Set => "set",
            Access::Add => "add",
            Access::Inherit => "read a prototype",
        }
    }

    /// Emits a site: the operands, then `dispatch`, then the use of its result.
    pub fn site<T>(self, asm: &mut Assembler, dispatch: impl FnOnce(&mut Assembler) -> T) -> T {
        let stores = matches!(self, Access::Set | Access::Add);
        isa::next_receiver(asm);
        if stores {
            isa::js::cursor_as_value(asm);
        }
        let emitted = dispatch(asm);
        if !stores {
            isa::add_result(asm);
        }
        emitted
    }

    fn program(self) -> Program {
        let slot = Value::field_base().plus(Operand::Offset);
        let set = Program::new().store64(&slot, 0, Value::arg(1));
        match self {
            Access::Get => Program::new().returns(slot.load64(0)),
            Access::Set => set,
            Access::Add => set.store32(Value::field_base(), 0, Operand::First),
            Access::Inherit => Program::new().returns(Value::from(Operand::First).load64(0)),
        }
    }

    /// A plain get has an action of its own, which a VM would use.
    fn action(self, handler: Handler, case: Case) -> Action {
        match self {
            Access::Get => Action::field64(case.offset as i32),
            Access::Set | Access::Add => handler.action(case.operand, 0, case.offset as i32),
            Access::Inherit => handler.action(case.operand, 0, 0),
        }
    }
}

/// What either side caches for a name and a shape.
#[derive(Clone, Copy)]
pub struct Case {
    pub shape: u32,
    pub offset: u32,
    /// The next shape, or the address of the prototype's slot.
    pub operand: u64,
}

/// By name, and then by the workload's class.
pub type Cases = Vec<Vec<Case>>;

/// The prototype is the heap's first object.
const PROTOTYPE: usize = 0;

/// What our sites are. The code is the same whatever they go on to see.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// An inline slot, with its call out of line.
    Slot,
    SlotAndCall,
    Call,
}

impl Form {
    pub fn name(self) -> &'static str {
        match self {
            Form::Slot => "ours: slot",
            Form::SlotAndCall => "ours: slot, then call",
            Form::Call => "ours: call",
        }
    }
}

/// One build of a cell: ours in each of `forms`, and the peers.
pub fn race(
    effort: &Effort,
    workload: &Workload,
    access: Access,
    forms: [Form; 3],
    seed: u64,
) -> Times {
    let mut rng = Rng::with_seed(seed);
    let (sites, degree) = (workload.sends.len(), workload.degree());
    let shapes = Shape::many(SELECTORS + 1, &mut rng);
    // No two sites store to the same slot, so the heap shows what each one did.
    let groups = sites.div_ceil(SELECTORS);
    let laps = if access == Access::Add { workload.classes.len() / sites } else { 1 };
    let objects = (0..laps * groups * degree).map(|object| shapes[object % degree].word);
    let heap = Heap::new([shapes[SELECTORS].word].into_iter().chain(objects), &mut rng);
    let object = |at: usize| {
        let group = at / sites % laps * groups + at % sites / SELECTORS;
        PROTOTYPE + 1 + group * degree + workload.classes[at]
    };

    let case = |name: usize, class: usize| {
        let (shape, offset) = (shapes[class].word, shapes[class].offsets[name]);
        match access {
            Access::Get | Access::Set => Case { shape, offset, operand: 0 },
            Access::Add => Case {
                shape: shapes[name].word,
                offset: values::slot_offset(name),
                operand: shapes[name + 1].word.into(),
            },
            Access::Inherit => {
                Case { shape, offset, operand: heap.address(PROTOTYPE) + u64::from(offset) }
            }
        }
    };
    let cases: Cases =
        (0..SELECTORS).map(|name| (0..degree).map(|class| case(name, class)).collect()).collect();

    let operands = (0..workload.classes.len()).map(|at| heap.boxed(object(at))).collect();
    let script = Script::new(workload, &heap, operands, |at, operands| {
        let case = cases[workload.sends[at % sites].selector][workload.classes[at]];
        let cursor = operands.as_ptr_range().end as u64;
        match access {
            Access::Get => return heap.word(object(at), case.offset).get(),
            Access::Inherit => return heap.word(PROTOTYPE, case.offset).get(),
            Access::Add => heap.word(object(at), 0).set(case.operand),
            Access::Set => {}
        }
        heap.word(object(at), case.offset).set(cursor);
        0
    });
    let script = script.using_up_objects(access == Access::Add);

    let engine = Engine::new().expect("an engine");
    let (family, slot_len) = family(&engine, access, &cases);
    let ours = forms.map(|form| match form {
        Form::Call => by_calls(&family, &script, access),
        _ => in_slots(&family, &script, access, slot_len, form),
    });
    // SAFETY: no other thread uses the engine.
    unsafe { engine.reclaim(engine.epoch().expect("a barrier")) }.expect("our own epoch");
    assert!(ours.iter().flat_map(|it| &it.slots).all(|slot| slot.is_armed() == (degree == 1)));
    let peers = property_peer::candidates(&engine, &script, access, &cases);
    runner::race(effort, &engine, &script, &ours, &peers)
}

/// With the length of a slot. A JIT knows no case yet, so it asks about the largest.
fn family(engine: &Engine, access: Access, cases: &Cases) -> (Family, usize) {
    let mut known = FxHashMap::default();
    for (name, cases) in cases.iter().enumerate() {
        known.extend(cases.iter().map(|&case| ((name as u64, u64::from(case.shape)), case)));
    }
    let family = engine.family(values::key(0), move |miss| {
        let handler = miss.find_handler(miss.user_word() as u32).expect("the site's handler");
        access.action(handler, known[&(miss.selector(), miss.key())])
    });
    let family = family.convention(values::convention()).build().expect("a family");
    let (shape, address) = (i32::MAX as u32, (1 << 47) - 8);
    let operand = if access == Access::Inherit { address } else { u64::from(shape) };
    let largest = Case { shape, offset: LAST_OFFSET, operand };
    let action = access.action(handler(&family, access), largest);
    let slot_len = family.slot_len(largest.shape.into(), 0, action).expect("a case that fits");
    (family, slot_len)
}

fn handler(family: &Family, access: Access) -> Handler {
    family.handler(&access.program()).expect("a handler")
}

fn attach(
    runner: &mut Runner,
    family: &Family,
    script: &Script<'_>,
    access: Access,
    calls: Vec<usize>,
) {
    let options = SiteOptions::new().user_word(handler(family, access).number().into());
    let names = script.workload.sends.iter().map(|send| send.selector);
    runner.attach(family, options, names.zip(calls));
}

fn in_slots(
    family: &Family,
    script: &Script<'_>,
    access: Access,
    len: usize,
    form: Form,
) -> Runner {
    let mut draft = Draft::new(family.engine(), script);
    let slot = |asm: &mut Assembler| {
        (asm.slot(len), (form == Form::SlotAndCall).then(|| asm.patchable_call()), asm.here())
    };
    let slots: Vec<_> =
        script.workload.sends.iter().map(|_| access.site(&mut draft.asm, slot)).collect();
    draft.end_lap();
    let fallback = |&(_, next, done): &(usize, Option<usize>, u64)| {
        next.unwrap_or_else(|| {
            let call = draft.asm.patchable_call();
            draft.asm.jump(done);
            call
        })
    };
    let calls: Vec<_> = slots.iter().map(fallback).collect();
    let mut runner = draft.finish(Vec::new());
    attach(&mut runner, family, script, access, calls.clone());
    for ((site, (start, next, _)), call) in runner.sites.iter().zip(slots).zip(calls) {
        let slot = site.attach_slot(&runner.code, start..next.unwrap_or(start + len), call);
        runner.slots.push(slot.expect("an inline slot"));
    }
    runner.ready(script)
}

fn by_calls(family: &Family, script: &Script<'_>, access: Access) -> Runner {
    let mut draft = Draft::new(family.engine(), script);
    let sends = script.workload.sends.iter();
    let calls = sends.map(|_| access.site(&mut draft.asm, Assembler::patchable_call)).collect();
    draft.end_lap();
    let mut runner = draft.finish(Vec::new());
    attach(&mut runner, family, script, access, calls);
    runner.ready(script)
}
