//! Watchpoints, whose targets are labels.

use picache::{Engine, Error, Scope};
use picache_testkit::asm::{self, GateCode};
use picache_testkit::numbers;

use super::{ALIGNMENTS, Jit, engines, run};

const TOKEN: u64 = 7;

#[test]
fn a_watchpoint_jumps_to_its_label_once_its_watch_has_fired() {
    for engine in engines() {
        let family = numbers::adding(&engine, 1).build().unwrap();
        for nops in 0..ALIGNMENTS {
            let watch = engine.watch(0);
            watch.add_token(&family, TOKEN).unwrap();
            let build = || {
                let mut jit = Jit::new(&engine);
                jit.asm.nops(nops);
                let target = jit.watchpoint(&watch);
                jit.asm.set_result(1);
                jit.asm.leave();
                jit.bind(target);
                jit.asm.set_result(2);
                jit.finish().unwrap()
            };
            let code = build();
            assert_eq!(run(&code, 0), 1);
            family.invalidate(Scope::token(TOKEN)).unwrap();
            assert_eq!([run(&code, 0), run(&build(), 0)], [2, 2]);
        }
    }
}

#[test]
fn a_label_may_come_first_and_the_code_keeps_its_watch() {
    let engine = Engine::new().unwrap();
    let family = numbers::adding(&engine, 1).build().unwrap();
    let mut jit = Jit::new(&engine);
    let body = jit.asm.label();
    let target = jit.builder.label();
    jit.asm.jump_to_label(body);
    jit.bind(target);
    jit.asm.set_result(2);
    jit.asm.leave();
    jit.asm.bind(body);
    let watch = engine.watch(5);
    watch.add_token(&family, TOKEN).unwrap();
    jit.asm.bytes(&jit.builder.watchpoint(&watch, jit.asm.offset(), target));
    drop(watch);
    jit.asm.set_result(1);

    let code = jit.finish().unwrap();
    assert_eq!(run(&code, 0), 1);
    assert_eq!(family.invalidate(Scope::token(TOKEN)).unwrap().watches, [5]);
    assert_eq!(run(&code, 0), 2);
}

#[test]
fn with_no_builder_a_target_is_an_offset_in_the_block_or_an_address() {
    let engine = Engine::new().unwrap();
    let layout = GateCode::probe(0);
    let code = asm::install(&engine, &layout.bytes).unwrap();
    let elsewhere = asm::install(&engine, &asm::returning(9)).unwrap();
    let watch = engine.watch(0);
    for offset in [layout.bytes.len(), usize::MAX] {
        let refusal = watch.attach(&code, layout.gate, offset).unwrap_err();
        assert!(matches!(refusal, Error::OutOfRange { .. }), "{refusal}");
    }
    // SAFETY: both functions take no argument, and return a number.
    let call = || unsafe { code.publish().unwrap().cast::<extern "C" fn() -> u32>()() };
    let watchpoint = watch.attach(&code, layout.gate, elsewhere.start()).unwrap();
    assert_eq!(call(), 1);
    drop(watchpoint);
    assert_eq!(call(), 9);
    drop(watch.attach(&code, layout.gate, layout.target).unwrap());
    assert_eq!(call(), 0);
}
