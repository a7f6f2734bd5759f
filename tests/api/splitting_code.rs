//! Blocks of code that are split, and blocks that are freed at once.

use picache::{Action, Code, CodePtr, Engine, Error, Key, Scope};
use picache_testkit::asm::{self, Forwarder, GateCode};
use picache_testkit::numbers;
use picache_testkit::port::{Method, Port, Way};
use picache_testkit::rounds::reclaim;

/// The distance between two functions in a block. It is no multiple of a roomy block's alignment.
const STRIDE: usize = 48;

/// A block with three copies of `function`.
fn three_of(engine: &Engine, function: &[u8]) -> Code {
    let mut bytes = function.to_vec();
    assert!(bytes.len() <= STRIDE);
    bytes.resize(STRIDE, 0);
    asm::install(engine, &bytes.repeat(3)).unwrap()
}

/// Calls a function that passes its key to a family of numbers, or ignores it.
fn run(function: CodePtr, key: u64) -> u64 {
    // SAFETY: the function is published, and loads nothing.
    unsafe { function.cast::<Method>()(key, 0) }
}

/// Frees a block to which nothing leads.
fn free_now(code: Code) {
    // SAFETY: the only thread is here, and the block has had no inline slot.
    unsafe { code.free_now() }
}

#[test]
fn each_part_keeps_its_calls_until_it_goes_and_all_memory_returns() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2], [1, 2, 0]] {
        for is_at_once in [false, true] {
            let engine = Engine::new().unwrap();
            let site = numbers::adding(&engine, 1).build().unwrap().site(0);
            let Forwarder { bytes, branch } = Forwarder::aligned();
            let mut first = three_of(&engine, &bytes);
            let _calls = [0, 1, 2].map(|part| site.attach(&first, part * STRIDE + branch).unwrap());
            let start = first.publish().unwrap().addr();
            // The site gets its stub now, which could otherwise take the place of a freed part.
            assert_eq!(run(first.start(), 1), 2);
            let mut second = first.split_off(STRIDE).unwrap();
            let third = second.split_off(STRIDE).unwrap();
            assert_eq!(third.start().addr(), start + 2 * STRIDE);
            assert!(first.contains(start + STRIDE - 1) && !first.contains(start + STRIDE));
            assert!(first.at(STRIDE).is_err() && third.at(STRIDE - 1).is_ok());

            let mut parts = [first, second, third].map(Some);
            for (gone, index) in (1..).zip(order) {
                let before = engine.stats().code_bytes;
                let part = parts[index].take().unwrap();
                if is_at_once {
                    free_now(part);
                } else {
                    drop(part);
                    reclaim(&engine);
                }
                assert!(engine.stats().code_bytes <= before - STRIDE as u64);
                assert_eq!(engine.stats().links, 3 - gone);
                for part in parts.iter().flatten() {
                    assert_eq!(run(part.start(), 1), 2);
                }
            }
            assert_eq!(engine.stats().code_bytes, 0);
            assert_eq!(engine.allocate(3 * STRIDE).unwrap().start().addr(), start);
        }
    }
}

#[test]
fn a_block_is_split_only_at_a_multiple_of_16_inside_it() {
    let engine = Engine::new().unwrap();
    let mut code = engine.allocate(49).unwrap();
    for offset in [0, 1, 8, 17, 49, 64, usize::MAX - 15, usize::MAX] {
        let refusal = code.split_off(offset).unwrap_err();
        assert!(matches!(refusal, Error::OutOfRange { .. }), "{refusal}");
    }
    let mut last = code.split_off(48).unwrap();
    assert!(code.at(47).is_ok() && last.at(0).is_ok() && last.at(1).is_err());
    assert!(last.split_off(16).is_err() && code.split_off(48).is_err());
    assert!(code.write(47, &[0; 2]).is_err());
}

#[test]
fn a_guard_goes_only_in_front_of_the_first_part_and_may_outlive_it() {
    let engine = Engine::new().unwrap();
    let mut first = three_of(&engine, &asm::returning(5));
    let rest = first.split_off(STRIDE).unwrap();
    let callees = [first.start(), rest.start()];
    let resolver = move |miss: &mut picache::Miss| Action::call(callees[miss.selector() as usize]);
    let family = engine.family(Key::arg(0), resolver).build().unwrap();
    let sites = [family.site(0), family.site(1)];
    let ports = sites.each_ref().map(|site| Port::open(site, Way::Attached));
    let call = |index: usize| run(ports[index].function.unwrap(), 1) as u32;
    assert_eq!([0, 0, 1, 1].map(call), [5; 4]);
    assert_eq!(callees.map(|callee| engine.is_stub(callee.addr() - 1)), [true, false]);

    // The guard is garbage now, and is freed by the next reclaim.
    family.invalidate(Scope::target(callees[0])).unwrap();
    free_now(first);
    let others = [(); 8].map(|()| engine.code_builder().packed(true).finish(&asm::returning(6)));
    assert!(engine.is_stub(callees[0].addr() - 1));
    reclaim(&engine);
    assert!(!engine.is_stub(callees[0].addr() - 1));
    assert_eq!(call(1), 5);
    for other in others {
        assert_eq!(run(other.unwrap().start(), 0) as u32, 6);
    }
    drop(ports);
    drop(rest);
    reclaim(&engine);
    assert_eq!(engine.stats().code_bytes, 0);
}

#[test]
fn old_handles_leave_alone_the_code_that_takes_a_freed_block() {
    let engine = Engine::new().unwrap();
    let old_site = numbers::adding(&engine, 1).build().unwrap().site(0);
    let new_site = numbers::adding(&engine, 2).build().unwrap().site(0);
    for old_nops in 0..8 {
        for new_nops in 0..8 {
            let old = Forwarder::padded(old_nops);
            let code = three_of(&engine, &old.bytes);
            let old_call = old_site.attach(&code, old.branch).unwrap();
            let start = code.publish().unwrap();
            assert_eq!(run(start, 1), 2);
            free_now(code);

            let new = Forwarder::padded(new_nops);
            let code = three_of(&engine, &new.bytes);
            let _call = new_site.attach(&code, new.branch).unwrap();
            assert_eq!(code.publish().unwrap(), start);
            drop(old_call);
            reclaim(&engine);
            new_site.reset().unwrap();
            assert_eq!([run(start, 1), run(start, 1)], [3, 3]);
            free_now(code);
        }
    }
}

#[test]
fn a_watch_leaves_alone_the_code_that_takes_a_freed_block() {
    let engine = Engine::new().unwrap();
    let family = numbers::adding(&engine, 1).build().unwrap();
    let watch = engine.watch(0);
    watch.add_token(&family, 7).unwrap();
    let layout = GateCode::probe(0);
    let code = three_of(&engine, &layout.bytes);
    let watchpoint = watch.attach(&code, layout.gate, layout.target).unwrap();
    let start = code.start();
    free_now(code);

    let code = three_of(&engine, &asm::returning(5));
    assert_eq!(code.start(), start);
    family.invalidate(Scope::token(7)).unwrap();
    drop(watchpoint);
    assert_eq!(run(start, 0) as u32, 5);
}
