//! The return addresses that built code lists, against those that its callees really have.

use std::collections::BTreeSet;

use picache::{Action, Code, Engine, Key, SlotOptions};
use picache_testkit::asm::{self, Assembler};
use picache_testkit::{emit, numbers};

use super::{ALIGNMENTS, Jit, calling, engines, run};

/// A method whose result is its own return address.
fn telling_method(engine: &Engine) -> Code {
    let mut asm = Assembler::function();
    #[cfg(target_arch = "x86_64")]
    emit!(asm; mov rax, [rsp]);
    #[cfg(target_arch = "aarch64")]
    emit!(asm; mov x0, x30);
    asm.ret();
    asm::install(engine, &asm.finish()).unwrap()
}

#[test]
fn each_callee_returns_to_a_listed_address_that_names_the_end_of_its_bytes() {
    for engine in engines() {
        let method = telling_method(&engine);
        let action = Action::call(method.start());
        let family = engine.family(Key::arg(0), move |_| action).build().unwrap();
        for nops in 0..ALIGNMENTS {
            for has_slot in [false, true] {
                let site = family.site(0);
                let mut jit = Jit::new(&engine);
                jit.asm.nops(nops);
                match has_slot {
                    true => jit.slot(&site, &calling()),
                    false => jit.call(&site),
                }
                let end = jit.asm.offset();
                let code = jit.finish().unwrap();

                // The first call misses, and so takes any fallback. The second hits.
                let real = BTreeSet::from([1, 1].map(|key| (run(&code, key) as usize, end)));
                let listed = code.return_addresses().map(|(address, end)| (address.addr(), end));
                assert_eq!(BTreeSet::from_iter(listed), real);
                assert_eq!(code.return_addresses().count(), if has_slot { 2 } else { 1 });
            }
        }
    }
}

#[test]
fn a_slot_that_makes_no_call_lists_only_its_fallback() {
    let engine = Engine::new().unwrap();
    let site = numbers::adding(&engine, 1).build().unwrap().site(0);
    let mut jit = Jit::new(&engine);
    jit.slot(&site, &SlotOptions::new());
    let end = jit.asm.offset();
    let code = jit.finish().unwrap();
    let [of_fallback] = site.return_addresses()[..] else { panic!("{}", site.dump()) };
    assert_eq!(Vec::from_iter(code.return_addresses()), [(of_fallback, end)]);
    assert!(of_fallback.addr() > code.at(end).unwrap().addr());
}
