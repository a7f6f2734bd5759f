//! Plain calls and tail calls, and the ways to finish a function.

use std::rc::Rc;
use std::sync::Arc;

use picache::{Action, Engine, Scope, SiteOptions, SiteState};
use picache_testkit::asm::{self, Assembler, CALL};
use picache_testkit::numbers;
use picache_testkit::rounds::reclaim;
use picache_testkit::world::{SELECTOR, STATES, World};

use super::{ALIGNMENTS, Jit, calling, engines, run};

#[test]
fn a_call_and_a_tail_call_follow_their_site_at_every_alignment() {
    for engine in engines() {
        let world = World::on(engine);
        for nops in 0..ALIGNMENTS {
            for state in STATES {
                let site = world.site_for(state);
                let mut jit = Jit::new(&world.engine);
                jit.asm.nops(nops);
                jit.call(&site);
                let call = jit.finish().unwrap();

                let mut asm = Assembler::function();
                let mut builder = world.engine.code_builder();
                asm.nops(nops);
                asm.bytes(&builder.tail_call(&site, asm.offset()));
                let tail_call = builder.finish(&asm.finish()).unwrap();
                assert_eq!(tail_call.return_addresses().count(), 0);

                let classes = if state == SiteState::Bound { 1 } else { 6 };
                for class in (0..classes).chain(0..classes) {
                    let results = [&call, &tail_call].map(|it| run(it, world.receiver(class)));
                    assert_eq!(results, [class as u64; 2]);
                }
                assert!(!site.dump().contains("thunk"), "{}", site.dump());

                for result in [99, 0] {
                    world.heap.define(0, result);
                    world.family.invalidate(Scope::selector(SELECTOR)).unwrap();
                    assert_eq!(
                        [&call, &tail_call].map(|it| run(it, world.receiver(0))),
                        [result; 2]
                    );
                }
            }
        }
    }
}

#[test]
fn a_single_threaded_engine_pads_nothing() {
    let [threaded, single] = engines();
    assert!(single.is_single_threaded() && !threaded.is_single_threaded());
    let site = numbers::adding(&single, 1).build().unwrap().site(0);
    let watch = single.watch(0);
    let lengths = |offset| {
        let mut builder = single.code_builder();
        let label = builder.label();
        [
            builder.call(&site, offset).len(),
            builder.watchpoint(&watch, offset, label).len(),
            builder.tail_call(&site, offset).len(),
            builder.slot(&site, offset, &calling()).unwrap().len(),
        ]
    };
    assert_eq!(lengths(0)[..2], [CALL.len(); 2]);
    for offset in 1..ALIGNMENTS {
        assert_eq!(lengths(offset), lengths(0));
    }
}

#[test]
fn the_code_outlives_its_sites_handles_and_detaches_when_it_is_dropped() {
    let engine = Engine::new().unwrap();
    let family = numbers::adding(&engine, 1).build().unwrap();
    let Jit { mut asm, mut builder } = Jit::new(&engine);
    asm.bytes(&builder.call(family.site(0), asm.offset()));
    asm.result_to_argument();
    asm.bytes(&builder.call(Rc::new(family.site(1)), asm.offset()));
    asm.result_to_argument();
    asm.bytes(&builder.slot(Arc::new(family.site(2)), asm.offset(), &calling()).unwrap());
    let code = Jit { asm, builder }.finish().unwrap();
    reclaim(&engine);

    assert_eq!([run(&code, 10), run(&code, 10)], [13, 13]);
    assert_eq!(engine.stats().misses, 3);
    assert!(code.slots()[0].is_armed());
    drop(code);
    assert_eq!(engine.stats().links, 0);
    reclaim(&engine);
    assert_eq!(engine.stats().code_bytes, 0);
}

#[test]
fn a_bound_site_with_no_handle_still_takes_a_replacement() {
    for engine in engines() {
        let family = numbers::adding(&engine, 1).build().unwrap();
        let site = family.site_with(0, SiteOptions::new().bound()).unwrap();
        let mut jit = Jit::new(&engine);
        jit.asm.bytes(&jit.builder.call(site, jit.asm.offset()));
        let code = jit.finish().unwrap();
        assert_eq!([run(&code, 1), run(&code, 5)], [2, 2]);
        family.replace(Action::constant(2), Action::constant(9)).unwrap();
        assert_eq!(run(&code, 1), 9);
        assert_eq!(engine.stats().misses, 1);
    }
}

#[test]
fn code_that_depends_on_its_address_is_told_it() {
    let engine = Engine::new().unwrap();
    let site = numbers::adding(&engine, 1).build().unwrap().site(0);
    let callee = asm::install(&engine, &asm::returning(41)).unwrap();
    let assemble = |start: u64, slot: &mut dyn FnMut(usize) -> Vec<u8>| {
        let mut asm = Assembler::at(start);
        asm.bytes(picache::Code::landing_pad());
        asm.enter();
        asm.call(callee.start().addr() as u64);
        asm.result_to_argument();
        asm.bytes(&slot(asm.offset()));
        asm.leave();
        asm.finish()
    };

    // A first draft records the slot, and finds the length.
    let mut builder = engine.code_builder();
    let mut slot = Vec::new();
    let draft = assemble(callee.start().addr() as u64, &mut |offset| {
        slot = builder.slot(&site, offset, &calling()).unwrap();
        slot.clone()
    });
    let mut told = None;
    let code = builder.finish_with(draft.len(), |start, buffer| {
        told = Some(start);
        buffer.copy_from_slice(&assemble(start.addr() as u64, &mut |_| slot.clone()));
    });
    let code = code.unwrap();
    assert_eq!(told, Some(code.start()));
    assert_eq!([run(&code, 0), run(&code, 0)], [42, 42]);
}

#[test]
fn a_function_may_end_with_data_of_any_length() {
    let engine = Engine::new().unwrap();
    let family = numbers::adding(&engine, 1).build().unwrap();
    for len in 1..=ALIGNMENTS {
        let site = family.site(0);
        let mut jit = Jit::new(&engine);
        jit.slot(&site, &calling());
        jit.asm.leave();
        let data = jit.asm.offset();
        jit.asm.bytes(&vec![7; len]);
        let code = jit.builder.finish(&jit.asm.finish()).unwrap();
        assert_eq!(run(&code, 1), 2);
        // SAFETY: the bytes are in the code, and nothing patches them.
        let found = unsafe { std::slice::from_raw_parts(code.at(data).unwrap().as_ptr(), len) };
        assert_eq!(found, vec![7; len]);
    }
}

#[test]
fn packed_code_takes_less_memory_and_knows_its_addresses() {
    let bytes = asm::returning(5);
    let [roomy, packed] = [false, true].map(|is_packed| {
        let engine = Engine::new().unwrap();
        let code = engine.code_builder().packed(is_packed).finish(&bytes).unwrap();
        assert_eq!(run(&code, 0), 5);
        let last = code.at(bytes.len() - 1).unwrap().addr();
        assert_eq!(last, code.start().addr() + bytes.len() - 1);
        assert!(code.contains(last) && !code.contains(last + 1));
        assert!(code.at(bytes.len()).is_err() && code.at(usize::MAX).is_err());
        engine.stats().code_bytes
    });
    assert_eq!([roomy, packed], [64, 32]);
}
