//! Freeing old definitions, single functions and whole modules.

use std::cell::RefCell;

use cranelift_module::{FuncId, Linkage, Module, default_libcall_names};
use picache_cranelift::{Error, JITBuilder, JITModule};

use crate::support::*;

fn code_bytes(module: &JITModule) -> u64 {
    module.engine().stats().code_bytes
}

#[test]
fn one_grace_period_frees_an_old_definition() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let callee = declare(&mut module, "callee");
        set_adder(&mut module, callee, 1);
        let id = chain(&mut module, callee);
        let old = module.definition(id).unwrap().start() as usize;
        let before = code_bytes(&module);

        set_adder(&mut module, id, 5);
        let with_both = code_bytes(&module);
        let epoch = module.epoch().unwrap();
        assert_eq!(module.definition_at(old).unwrap().function(), id);
        // SAFETY: there is one thread.
        unsafe { module.reclaim(epoch) }.unwrap();
        assert!(module.definition_at(old).is_none());
        assert!(code_bytes(&module) + 96 <= with_both && before < with_both);
        assert_eq!(unary(&module, id)(0), 5);
    }
}

#[test]
fn memory_is_level_over_many_redefinitions() {
    let mut module = Setup::Default.module();
    let [callee, id] = ["callee", "f"].map(|name| declare(&mut module, name));
    set_adder(&mut module, callee, 1);
    set_adder(&mut module, id, 0);
    let mut totals = Vec::new();
    for round in 0..200 {
        module.prepare_for_function_redefine(id).unwrap();
        define(&mut module, id, |body, x| body.call(callee, x));
        set_adder(&mut module, callee, round);
        assert_eq!(unary(&module, id)(0), round);
        reclaim(&mut module);
        let stats = module.engine().stats();
        totals.push([stats.code_bytes, stats.stub_bytes, stats.committed_bytes, stats.links]);
    }
    assert_eq!(totals[20], totals[199]);
}

#[test]
fn freed_functions_leave_no_code_whichever_way_they_call_each_other() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let [even, odd] = ["even", "odd"].map(|name| declare(&mut module, name));
        define(&mut module, even, |body, x| body.call(odd, x));
        define(&mut module, odd, |body, x| body.call(even, x));
        let caller = chain(&mut module, even);
        set_adder(&mut module, odd, 1);
        assert_eq!(unary(&module, caller)(0), 16);

        for id in [even, caller, odd] {
            module.free_function(id).unwrap();
            assert!(module.definition(id).is_none());
            assert_ne!(code_bytes(&module), 0);
            reclaim(&mut module);
        }
        let stats = module.engine().stats();
        assert_eq!([stats.code_bytes, stats.links], [0, 0]);

        set_adder(&mut module, even, 7);
        assert_eq!(unary(&module, even)(0), 7);
    }
}

#[test]
fn callers_of_a_freed_function_reach_its_next_definition() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let callee = declare(&mut module, "callee");
        set_adder(&mut module, callee, 1);
        let caller = chain(&mut module, callee);
        for number in 2..4 {
            module.free_function(callee).unwrap();
            reclaim(&mut module);
            set_adder(&mut module, callee, number);
            assert_eq!(unary(&module, caller)(0), 16 * number);
        }
    }
}

#[test]
fn a_reclaim_between_defining_and_finalizing_may_end_the_pointer() {
    let mut module = Setup::Default.module();
    let id = declare(&mut module, "f");
    set_adder(&mut module, id, 1);
    module.free_function(id).unwrap();
    define(&mut module, id, |body, x| body.plus(x, 2));
    reclaim(&mut module);
    module.finalize_definitions().unwrap();
    let function = unary(&module, id);
    assert_eq!(function(0), 2);
    set_adder(&mut module, id, 3);
    assert_eq!(function(0), 3);
}

#[test]
fn a_call_of_a_freed_function_aborts() {
    aborts_saying("funcid0 was called, but it has no definition", || {
        let mut module = Setup::Default.module();
        let callee = declare(&mut module, "callee");
        set_adder(&mut module, callee, 1);
        let caller = chain(&mut module, callee);
        module.free_function(callee).unwrap();
        reclaim(&mut module);
        unary(&module, caller)(0);
    });
}

#[test]
fn a_frame_in_an_old_definition_runs_on_and_calls_the_new_ones() {
    thread_local! {
        static RUNNING: RefCell<Option<(JITModule, [FuncId; 2])>> = const { RefCell::new(None) };
    }
    /// Replaces its caller and that one's next callee, and frees all that it may.
    extern "C" fn replace_all(x: i64) -> i64 {
        RUNNING.with_borrow_mut(|running| {
            let (module, [outer, inner]) = running.as_mut().unwrap();
            let frame = module.definition(*outer).unwrap().start();
            for number in [100, 200] {
                set_adder(module, *outer, 0);
                set_adder(module, *inner, number);
                // An earlier epoch that did cover the frame must not free it along with this one.
                drop(module.epoch().unwrap());
                let epoch = module.epoch_except(|definition| definition.start() == frame).unwrap();
                // SAFETY: the only frame is in the definition that was left out.
                unsafe { module.reclaim(epoch) }.unwrap();
            }
            assert_eq!(module.definition_at(frame as usize).unwrap().function(), *outer);
        });
        x
    }
    for setup in Setup::all() {
        let mut builder = setup.builder();
        builder.symbol("replace_all", replace_all as *const u8);
        let mut module = JITModule::new(builder);
        let signature = words(&module, 1);
        let host = module.declare_function("replace_all", Linkage::Import, &signature).unwrap();
        let [outer, inner] = ["outer", "inner"].map(|name| declare(&mut module, name));
        set_adder(&mut module, inner, 1);
        define(&mut module, outer, |body, x| {
            [inner, host, inner].into_iter().fold(x, |x, id| body.call(id, x))
        });
        module.finalize_definitions().unwrap();
        let function = unary(&module, outer);
        RUNNING.set(Some((module, [outer, inner])));
        assert_eq!(function(0), 201);
        assert_eq!(function(0), 0);

        let (mut module, _) = RUNNING.take().unwrap();
        let before = code_bytes(&module);
        reclaim(&mut module);
        assert!(code_bytes(&module) < before);
    }
}

#[test]
fn an_epoch_frees_only_what_was_replaced_before_it_in_its_own_module() {
    let engine = Setup::Default.engine();
    let [mut module, mut other] = [(); 2].map(|()| {
        let mut builder = Setup::Default.builder();
        builder.engine(engine.clone());
        JITModule::new(builder)
    });
    let id = declare(&mut module, "f");
    set_adder(&mut module, id, 1);
    let old = module.definition(id).unwrap().start() as usize;
    let early = module.epoch().unwrap();
    set_adder(&mut module, id, 2);
    let _late = module.epoch().unwrap();
    let foreign = other.epoch().unwrap();
    // SAFETY: there is one thread.
    unsafe {
        module.reclaim(early).unwrap();
        assert_eq!(refusal(module.reclaim(foreign)), Error::ForeignEpoch);
    }
    reclaim(&mut other);
    assert!(module.definition_at(old).is_some());
}

#[test]
fn free_memory_gives_everything_back_to_the_engine() {
    let mut module = Setup::Default.module();
    let engine = module.engine().clone();
    let callee = declare(&mut module, "callee");
    set_adder(&mut module, callee, 1);
    chain(&mut module, callee);
    set_adder(&mut module, callee, 2);
    // SAFETY: none of its code is running, or is used again.
    unsafe {
        module.free_memory();
        engine.reclaim(engine.epoch().unwrap()).unwrap();
    }
    let stats = engine.stats();
    assert_eq!([stats.code_bytes, stats.stub_bytes, stats.links], [0; 3]);
}

/// A module with its own engine, and a function in it that adds `number`.
fn with_own_engine(number: i64) -> (JITModule, FuncId) {
    let mut module = JITModule::new(JITBuilder::new(default_libcall_names()).unwrap());
    let id = declare(&mut module, "f");
    set_adder(&mut module, id, number);
    (module, id)
}

#[test]
fn modules_that_come_and_go_share_an_engine_and_leave_each_other_alone() {
    let child = in_child(|| {
        let mut kept = Vec::new();
        for number in 0..60 {
            let (mut module, id) = with_own_engine(number);
            if number % 2 == 0 {
                kept.push((unary(&module, id), number));
            } else {
                set_adder(&mut module, id, -1);
                reclaim(&mut module);
                // SAFETY: its function is not used again.
                unsafe { module.free_memory() };
            }
        }
        assert!(kept.iter().all(|&(function, number)| function(0) == number));
        let (module, _) = with_own_engine(0);
        let (alone, _) = with_own_engine(0);
        assert_eq!(code_bytes(&module), 31 * code_bytes(&alone));
    });
    assert!(child.status.success(), "{child:?}");
}

#[test]
fn an_engine_that_may_have_garbage_of_an_earlier_module_is_not_handed_on() {
    let child = in_child(|| {
        let alone = code_bytes(&with_own_engine(0).0);
        // That asked for the module's engine, so the VM may have had families there.
        assert_eq!(code_bytes(&with_own_engine(0).0), alone);
        let (mut changed, id) = with_own_engine(0);
        set_adder(&mut changed, id, 1);
        drop(changed);
        assert_eq!(code_bytes(&with_own_engine(0).0), alone);
    });
    assert!(child.status.success(), "{child:?}");
}
