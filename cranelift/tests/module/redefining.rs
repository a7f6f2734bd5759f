//! Replacing a function, for each kind of caller and while threads run it.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst};

use cranelift_codegen::ir::InstBuilder;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::isa::CallConv;
use cranelift_module::{DataDescription, Linkage, Module};
use picache::Engine;
use picache_cranelift::JITModule;

use crate::support::*;

#[test]
fn every_caller_and_every_pointer_reaches_the_new_definition() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let [callee, indirect] = ["callee", "indirect"].map(|name| declare(&mut module, name));
        let table = module.declare_anonymous_data(false, false).unwrap();
        let mut description = DataDescription::new();
        description.define_zeroinit(8);
        let function = module.declare_func_in_data(callee, &mut description);
        description.write_function_addr(0, function);
        module.define_data(table, &description).unwrap();
        define(&mut module, indirect, |body, x| {
            let import = body.import(callee);
            let address = body.builder.ins().func_addr(I64, import);
            let signature = body.builder.func.dfg.ext_funcs[import].signature;
            let call = body.builder.ins().call_indirect(signature, address, &[x]);
            body.builder.inst_results(call)[0]
        });
        set_adder(&mut module, callee, 0);
        let pointer = module.get_finalized_function(callee);
        // SAFETY: the data object is one pointer.
        assert_eq!(unsafe { *module.get_finalized_data(table).0.cast::<*const u8>() }, pointer);

        let mut chains = Vec::new();
        for number in 1..6 {
            chains.push(chain(&mut module, callee));
            module.prepare_for_function_redefine(callee).unwrap();
            define(&mut module, callee, |body, x| body.plus(x, number));
            assert_eq!(unary_at(pointer)(0), number - 1, "changed before it was finalized");
            module.finalize_definitions().unwrap();
            if number % 2 == 0 {
                reclaim(&mut module);
            }

            assert_eq!(module.get_finalized_function(callee), pointer);
            assert_eq!([unary_at(pointer)(0), unary(&module, indirect)(0)], [number; 2]);
            for &caller in &chains {
                assert_eq!(unary(&module, caller)(0), 16 * number);
            }
        }
    }
}

#[test]
fn no_call_asks_the_resolver_however_often_its_callee_changes() {
    let mut module = Setup::Default.module();
    let callee = declare(&mut module, "callee");
    set_adder(&mut module, callee, 0);
    let caller = chain(&mut module, callee);
    for number in 0..40 {
        set_adder(&mut module, callee, number);
        let misses = module.engine().stats().misses;
        assert_eq!(unary(&module, caller)(0), 16 * number);
        assert_eq!(unary(&module, callee)(0), number);
        assert_eq!(module.engine().stats().misses, misses);
    }
}

#[test]
#[cfg_attr(windows, ignore = "there a function with the tail convention cannot change")]
fn tail_calls_follow_and_keep_no_frame() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let mut signature = words(&module, 1);
        signature.call_conv = CallConv::Tail;
        let [ping, pong] = ["ping", "pong"]
            .map(|it| module.declare_function(it, Linkage::Local, &signature).unwrap());
        // Counts down to zero by calling `next`, and there returns `result`.
        let define_player = |module: &mut _, id, next, result| {
            let mut context = build(module, id, |body: &mut Body<picache_cranelift::JITModule>| {
                let count = body.arguments[0];
                let [more, done] = [(); 2].map(|()| body.builder.create_block());
                body.builder.ins().brif(count, more, &[], done, &[]);
                body.builder.switch_to_block(more);
                let less = body.plus(count, -1);
                let next = body.import(next);
                if id == ping {
                    body.builder.ins().return_call(next, &[less]);
                } else {
                    let signature = body.builder.func.dfg.ext_funcs[next].signature;
                    let address = body.builder.ins().func_addr(I64, next);
                    body.builder.ins().return_call_indirect(signature, address, &[less]);
                }
                body.builder.switch_to_block(done);
                let result = body.plus(count, result);
                body.return_(result);
            });
            module.define_function(id, &mut context).unwrap();
        };
        define_player(&mut module, ping, pong, 1);
        define_player(&mut module, pong, ping, 2);
        let play = declare(&mut module, "play");
        define(&mut module, play, |body, x| body.call(ping, x));
        module.finalize_definitions().unwrap();
        let play = unary(&module, play);
        assert_eq!([play(1_000_000), play(1_000_001)], [1, 2]);

        for (id, next, result) in [(ping, pong, 3), (pong, ping, 4)] {
            module.prepare_for_function_redefine(id).unwrap();
            define_player(&mut module, id, next, result);
        }
        module.finalize_definitions().unwrap();
        reclaim(&mut module);
        assert_eq!([play(1_000_000), play(1_000_001)], [3, 4]);
    }
}

#[test]
fn a_definition_that_is_not_finalized_can_be_replaced() {
    let mut module = Setup::Default.module();
    let id = declare(&mut module, "f");
    define(&mut module, id, |body, x| body.plus(x, 1));
    module.prepare_for_function_redefine(id).unwrap();
    define(&mut module, id, |body, x| body.plus(x, 2));
    let caller = chain(&mut module, id);
    assert_eq!([id, caller].map(|id| unary(&module, id)(0)), [2, 32]);
}

/// Each definition returns its version. A call must see at least the version that was complete when it
/// began, while old definitions are freed and their memory is used again.
#[test]
fn threads_never_run_a_definition_that_was_replaced_before_their_call() {
    const THREADS: usize = 2;
    let mut module = Setup::Default.module();
    for _ in 0..6 {
        let signature = words(&module, 1);
        let callee = module.declare_anonymous_function(&signature).unwrap();
        set_adder(&mut module, callee, 0);
        let caller = chain(&mut module, callee);
        let [direct, chained] = [callee, caller].map(|id| unary(&module, id));

        let version = AtomicI64::new(0);
        let is_done = AtomicBool::new(false);
        let safepoints = [const { AtomicU64::new(0) }; THREADS];
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(safepoints.iter().map(|safepoint| {
                scope.spawn(|| {
                    while !is_done.load(SeqCst) {
                        let least = version.load(SeqCst);
                        let results = [direct(0), chained(0) / 16];
                        let allowed = least..=version.load(SeqCst) + 1;
                        assert!(
                            results.iter().all(|it| allowed.contains(it)),
                            "{results:?}, {allowed:?}"
                        );
                        if safepoint.fetch_add(1, SeqCst) % 64 == 0 {
                            std::thread::yield_now();
                        }
                    }
                })
            }));
            for number in 1..20 {
                set_adder(&mut module, callee, number);
                version.store(number, SeqCst);
                let epoch = module.epoch().unwrap();
                for (safepoint, thread) in safepoints.iter().zip(&threads) {
                    let seen = safepoint.load(SeqCst);
                    while safepoint.load(SeqCst) == seen && !thread.is_finished() {
                        std::thread::yield_now();
                    }
                }
                // SAFETY: each thread has been between two calls since the epoch.
                unsafe { module.reclaim(epoch) }.unwrap();
            }
            is_done.store(true, SeqCst);
        });
    }
}

#[test]
fn a_symbol_of_the_hosts_does_not_stand_in_for_a_function_that_is_prepared() {
    extern "C" fn negate(x: i64) -> i64 {
        -x
    }
    let mut builder = Setup::Default.builder();
    builder.symbol("negate", negate as *const u8);
    let mut module = JITModule::new(builder);
    let [caller, callee] = ["caller", "negate"].map(|name| declare(&mut module, name));
    module.prepare_for_function_redefine(callee).unwrap();
    define(&mut module, caller, |body, x| body.call(callee, x));
    let refused = refusal(module.finalize_definitions());
    assert!(refused.to_string().contains("`negate` is used"), "{refused}");
}

#[test]
fn a_hook_that_panics_while_functions_are_replaced_aborts() {
    static IS_ARMED: AtomicBool = AtomicBool::new(false);
    aborts_saying("a panic came while functions were being replaced", || {
        let engine = Engine::builder().on_event(|_| assert!(!IS_ARMED.load(SeqCst)));
        let mut builder = Setup::Default.builder();
        builder.engine(engine.build().unwrap());
        let mut module = JITModule::new(builder);
        let id = declare(&mut module, "f");
        set_adder(&mut module, id, 1);
        set_adder(&mut module, id, 2);
        IS_ARMED.store(true, SeqCst);
        set_adder(&mut module, id, 3);
    });
}
