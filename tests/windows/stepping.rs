//! At every instruction of a call, an unwinder finds the caller and nothing below `rsp` is touched.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use picache::{
    Action, Code, CodePtr, Engine, Family, Key, Operand, Program, Scope, SiteOptions, Value,
};
use picache_testkit::asm::{self, Form, OwnRegisters};
use picache_testkit::block::MEMORIES;
use picache_testkit::gates::{Inlined, SETTINGS};
use picache_testkit::grid::{before_each_miss, each_calling_slot};
use picache_testkit::port::{Port, Way, heat, is_cold};
use picache_testkit::world::{self, STAGES, World};

use crate::stepper::{Trace, step_through, step_through_slot};
use crate::unwinder::FunctionTable;

const CLASSES: u64 = 6;

/// A class, and five fields.
type Object = [u64; 6];

fn objects() -> Vec<Object> {
    // Wide, and not evenly spaced.
    Vec::from_iter((0..CLASSES).map(|n| [0x7000_0000_0000 + 72 * n * n, n, 10, 200, 3000, 40000]))
}

fn address(object: &Object) -> u64 {
    object.as_ptr() as u64
}

/// # Safety
/// As for [`step_through`].
#[track_caller]
unsafe fn keeps_the_rules(function: CodePtr, receiver: u64, argument: u64) -> Trace {
    // SAFETY: the caller's promise is the same.
    let trace = unsafe { step_through(function, receiver, argument) };
    assert!(trace.faults.is_empty(), "{:#?}", trace.faults);
    trace
}

/// Steps each call until it hits, at a site of each shape and by each way. Returns the traces of the hits.
fn misses_then_hits(family: &Family, calls: &[(u64, u64, u64)]) -> Vec<Trace> {
    let (plain, mut hits) = (SiteOptions::new(), Vec::new());
    let shapes = [(plain, 1), (plain, 3), (plain.counting(true), 3), (plain.limit(1), calls.len())];
    let cells = shapes.into_iter().flat_map(|shape| Way::MACHINE.map(|way| (shape, way)));
    for (selector, ((options, count), way)) in (0..).zip(cells) {
        let site = family.site_with(selector, options).unwrap();
        let port = Port::open(&site, way);
        let _table = FunctionTable::for_port(&port, way);
        // A case that a site had before it went megamorphic reaches the table by a second miss.
        // In the last round a polymorphic site has left the cold stub for its own.
        for round in 0..4 {
            if round == 3 {
                // SAFETY: each test's calls suit its family.
                heat(|| unsafe { port.call(calls[0].0, calls[0].1) });
                assert!(!is_cold(&site));
            }
            for &(receiver, argument, result) in &calls[..count] {
                // SAFETY: each test's calls suit its family.
                let mut trace =
                    unsafe { keeps_the_rules(port.function.unwrap(), receiver, argument) };
                let wanted = (result, [1, trace.misses, 0, 0][round]);
                assert_eq!((trace.result, trace.misses), wanted, "{way:?}: {}", site.dump());
                // The cold stub also reads a call's return address, to tell whose cases to compare.
                if is_cold(&site) {
                    trace.stack_offsets.remove(&0);
                }
                hits.extend((round >= 2).then_some(trace));
            }
        }
    }
    hits
}

/// A family whose handler holds so many values at once that it parks four, and adds them up.
fn crowded_family(engine: &Engine) -> (Family, Action) {
    let answer = Arc::new(OnceLock::new());
    let known = Arc::clone(&answer);
    let family = engine.family(Key::arg(0).load64(0), move |_| *known.wait()).build().unwrap();
    let field = |index: i32| Value::arg(0).load64(8 * index);
    let sum = (2..6).fold(field(1), |sum, index| sum.plus(field(index)));
    let handler = family.handler(&Program::new().returns(sum)).unwrap();
    (family, *answer.get_or_init(|| handler.action(0, 0, 0)))
}

fn crowded_result(object: &Object) -> u64 {
    object[1..].iter().sum()
}

#[test]
fn a_hit_in_every_stage() {
    for (way, stage) in Way::MACHINE.into_iter().flat_map(|way| STAGES.map(|it| (way, it))) {
        let world = World::new();
        let site = world.site_for(stage.state);
        let port = Port::open(&site, way);
        let _table = FunctionTable::for_port(&port, way);
        for class in 0..world.warm_to(&port, stage) {
            // SAFETY: the object suits the family.
            let hit = unsafe { keeps_the_rules(port.function.unwrap(), world.receiver(class), 0) };
            assert_eq!((hit.result, hit.misses), (class as u64, 0), "{way:?}, {stage:?}");
            assert!(hit.addresses.iter().any(|&pc| world.engine.is_stub(pc as usize)));
        }
    }
}

#[test]
fn a_miss_in_every_stage() {
    before_each_miss(&Way::MACHINE, |world, site, approach, class| {
        let port = approach.open(&site);
        let _table = FunctionTable::for_port(&port, approach.way);
        // SAFETY: the object suits the family.
        let miss = unsafe { keeps_the_rules(port.function.unwrap(), world.receiver(class), 0) };
        assert_eq!((miss.result, miss.misses), (class as u64, 1));
    });
}

#[test]
fn built_in_actions_and_guards_that_fall_through() {
    let (engine, objects) = (Engine::new().unwrap(), objects());
    let callee = asm::install(&engine, &asm::returning(7)).unwrap();
    let start = callee.start();
    let answers = [
        (Action::call(start), 7),
        (Action::field64(16), 10),
        (Action::constant(1 << 40), 1 << 40),
        (Action::call_with(start, 1 << 41), 7),
        (Action::field32(24), 200),
        (Action::call(start), 7),
    ];
    let keys = Vec::from_iter(objects.iter().map(|object| object[0]));
    let family = engine.family(Key::arg(0).immediate(1, 1, 0).load64(0), move |miss| {
        answers[keys.iter().position(|&key| key == miss.key()).unwrap()].0
    });
    let calls =
        Vec::from_iter(objects.iter().zip(answers).map(|(it, (_, to))| (address(it), 0, to)));
    let prefix = start.as_ptr() as u64 - 32..start.as_ptr() as u64;
    let hits = misses_then_hits(&family.build().unwrap(), &calls);
    assert!(hits.iter().flat_map(|hit| &hit.addresses).any(|pc| prefix.contains(pc)));
}

#[test]
fn a_handler_that_fills_the_home_space() {
    let (family, _) = crowded_family(&Engine::new().unwrap());
    let objects = objects();
    let calls = Vec::from_iter(objects.iter().map(|it| (address(it), 0, crowded_result(it))));
    for hit in misses_then_hits(&family, &calls) {
        assert_eq!(hit.stack_offsets, BTreeSet::from([8, 16, 24, 32]));
    }
}

#[test]
fn a_handler_whose_operands_come_from_a_miss_or_a_record() {
    let family = Engine::new().unwrap().family(Key::arg(0).load64(0), |miss| {
        let handler = miss.find_handler(miss.arg(1).unwrap() as u32).unwrap();
        handler.action(miss.key(), 3 * miss.key(), 16)
    });
    let (family, objects) = (family.build().unwrap(), objects());
    let sum = Value::arg(0).plus(Operand::Offset).load64(0).plus(Operand::First);
    let handler = family.handler(&Program::new().returns(sum.plus(Operand::Second))).unwrap();
    let call = |it: &Object| (address(it), handler.number().into(), it[2] + 4 * it[0]);
    misses_then_hits(&family, &Vec::from_iter(objects.iter().map(call)));
}

#[test]
fn guards_of_two_words() {
    let class_of = |index| Key::arg(index).immediate(1, 1, 7).load64(0);
    let family = Engine::new().unwrap().family(class_of(0), |miss| {
        Action::constant(miss.key() ^ miss.second_key().rotate_left(7))
    });
    let (family, objects) = (family.second_key(class_of(1)).build().unwrap(), objects());
    let values =
        [(address(&objects[0]), objects[0][0]), (address(&objects[1]), objects[1][0]), (3, 7)];
    let calls = values.iter().flat_map(|&(left, first)| {
        values.map(|(right, second)| (left, right, first ^ second.rotate_left(7)))
    });
    misses_then_hits(&family, &Vec::from_iter(calls));
}

#[test]
fn inline_slots_use_the_home_space_of_their_call() {
    let (engine, objects) = (Engine::new().unwrap(), objects());
    let (family, action) = crowded_family(&engine);
    let len = family.slot_len(objects[0][0], 0, action).unwrap();
    for (selector, setting) in (0..).zip(SETTINGS) {
        let site = family.site(selector);
        let inlined = Inlined::new(&site, len, setting);
        let _table = FunctionTable::register(&engine, inlined.start, inlined.layout.bytes.len());
        let step = |object: &Object| {
            // SAFETY: the object has a key and the fields.
            let trace = unsafe { keeps_the_rules(inlined.start, address(object), 0) };
            assert_eq!(trace.result, crowded_result(object));
            trace
        };
        assert_eq!(step(&objects[0]).misses, 1);
        let hit = step(&objects[0]);
        assert!(inlined.is_armed() && !hit.addresses.iter().any(|&pc| engine.is_stub(pc as usize)));
        assert_eq!(hit.stack_offsets, BTreeSet::from([0, 8, 16, 24]));
        assert_eq!([1, 1, 0].map(|class| step(&objects[class]).misses), [1, 0, 0]);
    }
}

/// Steps a call that the slot of a function from `Inlined::fitted` must serve, with no stub.
///
/// # Safety
/// As for [`step_through`].
#[track_caller]
unsafe fn hit_in_slot(engine: &Engine, code: &Inlined, receiver: u64) -> Trace {
    let _table = FunctionTable::register(engine, code.start, code.layout.bytes.len());
    let mut mark = 0_u64;
    // SAFETY: the fallback stores only to the mark, and the caller promises the rest.
    let trace = unsafe { step_through_slot(code, receiver, &raw mut mark as u64) };
    assert!(trace.faults.is_empty(), "{:#?}", trace.faults);
    assert_eq!((mark, trace.misses), (0, 0));
    assert!(!trace.addresses.iter().any(|&pc| engine.is_stub(pc as usize)));
    trace
}

#[test]
fn a_calling_slot_in_every_state() {
    let engine = Engine::new().unwrap();
    let run = world::run as *const () as u64;
    each_calling_slot(&engine, run, |world, site, code, class| {
        // SAFETY: the object suits the family.
        let hit = unsafe { hit_in_slot(&engine, code, world.receiver(class)) };
        assert_eq!(hit.result, class as u64);
        let end = (code.start.addr() + code.layout.slot.end) as u64;
        let mut from_callee = hit.addresses.iter().skip_while(|&&pc| pc != run);
        assert!(from_callee.any(|&pc| pc == end), "the callee did not return to the slot's end");

        // Once the slot is closed, the same call takes the fallback and misses.
        site.reset().unwrap();
        world.family.invalidate(Scope::all()).unwrap();
        let _table = FunctionTable::register(&engine, code.start, code.layout.bytes.len());
        let mut mark = 0_u64;
        // SAFETY: the object suits the family, and the fallback sets the mark.
        let miss =
            unsafe { keeps_the_rules(code.start, world.receiver(class), &raw mut mark as u64) };
        assert_eq!((miss.result, miss.misses), (class as u64, 1));
    });
}

#[test]
fn a_probe_with_two_scratch_registers_spills_to_the_home_space() {
    let engine = Engine::new().unwrap();
    let objects = objects();
    let field = |key: u64| 1 + key as usize % 5;
    let family = engine
        .family(Key::arg(0).load64(0), move |miss| Action::field64(8 * field(miss.key()) as i32));
    let site = family.build().unwrap().site(0);
    for object in &objects[..3] {
        site.lookup(object[0]);
    }
    let own = |scratch: &[u8]| {
        Form::Own(OwnRegisters { arguments: [9, 1, 2], result: 9, scratch: scratch.to_vec() })
    };
    // The last word of the home space is this far above the stack pointer, before a call.
    let spilled = BTreeSet::from([24]);
    let forms = [
        (Form::Plain, spilled.clone()),
        (Form::Calling, spilled.clone()),
        (own(&[0, 8]), spilled),
        (own(&[0, 8, 10]), BTreeSet::new()),
    ];
    for (form, offsets) in forms {
        for memory in MEMORIES {
            let code = Inlined::fitted(&site, form.clone(), memory);
            for object in &objects[..3] {
                // SAFETY: the object has a key and the fields.
                let hit = unsafe { hit_in_slot(&engine, &code, address(object)) };
                assert_eq!(hit.result, object[field(object[0])]);
                assert_eq!(hit.stack_offsets, offsets, "{form:?}");
            }
        }
    }
}

#[test]
fn the_stepper_notices_each_broken_rule() {
    let engine = Engine::new().unwrap();
    let broken: [(&[u8], _); 4] = [
        // mov [rsp - 8], rax
        (&[0x48, 0x89, 0x44, 0x24, 0xf8], "8 bytes below"),
        // not rsi, twice
        (&[0x48, 0xf7, 0xd6, 0x48, 0xf7, 0xd6], "unwinds to"),
        // movaps xmm0, xmm6; pcmpeqd xmm1, xmm1; pxor xmm6, xmm1; movaps xmm6, xmm0
        (b"\x0f\x28\xc6\x66\x0f\x76\xc9\x66\x0f\xef\xf1\x0f\x28\xf0", "unwinds to"),
        // pop rax; push rcx; mov [rsp], rax
        (&[0x58, 0x51, 0x48, 0x89, 0x04, 0x24], "unwinds to"),
    ];
    for (body, complaint) in broken {
        let code =
            asm::install(&engine, &[Code::landing_pad(), body, asm::RETURN].concat()).unwrap();
        // SAFETY: by the time that it returns, the code has put back all that it must.
        let faults = unsafe { step_through(code.start(), 0, 0) }.faults;
        assert!(faults.iter().any(|it| it.contains(complaint)), "{body:x?}: {faults:?}");
    }
}
