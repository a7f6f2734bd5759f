//! Compiling a function at its first call.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use cranelift_codegen::ir::types::{F64, I64};
use cranelift_codegen::ir::{AbiParam, InstBuilder};
use cranelift_module::{FuncId, Linkage, Module, ModuleError};
use picache_cranelift::JITModule;

use crate::support::*;

/// Has `id` add `number`, once it is called. Returns the count of its compilations.
fn lazy_adder(module: &mut JITModule, id: FuncId, number: i64) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&count);
    let compile = move |module: &mut JITModule| {
        counted.fetch_add(1, SeqCst);
        try_define(module, id, |body, x| body.plus(x, number)).map(drop)
    };
    module.define_function_lazily(id, compile).unwrap();
    count
}

#[test]
fn a_function_is_compiled_once_by_its_first_call_and_again_after_it_is_flushed() {
    for setup in Setup::all() {
        let shared = setup.module().into_shared();
        let mut module = shared.lock();
        let id = declare(&mut *module, "f");
        let count = lazy_adder(&mut module, id, 1);
        let caller = chain(&mut module, id);
        let [direct, chained] = [id, caller].map(|id| unary(&module, id));
        assert!(module.definition(id).is_none());
        drop(module);
        assert_eq!(count.load(SeqCst), 0);
        assert_eq!([chained(0), direct(0)], [16, 1]);
        assert_eq!(count.load(SeqCst), 1);

        let mut module = shared.lock();
        module.free_function(id).unwrap();
        let count = lazy_adder(&mut module, id, 2);
        reclaim(&mut module);
        let engine = module.engine().clone();
        drop(module);
        // Its code still needs it.
        drop(shared);
        assert_eq!(direct(0), 2);
        let misses = engine.stats().misses;
        assert_eq!([chained(0), direct(0)], [32, 2]);
        assert_eq!((count.load(SeqCst), engine.stats().misses), (1, misses));
    }
}

#[test]
fn a_compiler_may_declare_more_lazy_functions_and_the_call_keeps_its_arguments() {
    type Mixed = extern "C" fn(i64, f64, i64, i64, i64, i64, i64, i64, i64, i64) -> i64;
    let shared = Setup::Default.module().into_shared();
    let mut signature = words(&*shared.lock(), 10);
    signature.params[1] = AbiParam::new(F64);
    let id = shared.lock().declare_function("sum", Linkage::Local, &signature).unwrap();
    let compile = move |module: &mut JITModule| {
        let inner = declare(module, "inner");
        lazy_adder(module, inner, 1000);
        let sum = |body: &mut Body<JITModule>, _| {
            let mut terms = body.arguments.clone();
            terms[1] = body.builder.ins().fcvt_to_sint(I64, terms[1]);
            let sum = terms.into_iter().reduce(|a, b| body.builder.ins().iadd(a, b)).unwrap();
            body.call(inner, sum)
        };
        try_define(module, id, sum).map(drop)
    };
    shared.lock().define_function_lazily(id, compile).unwrap();
    // SAFETY: that is its signature.
    let sum = unsafe {
        std::mem::transmute::<*const u8, Mixed>(shared.lock().get_finalized_function(id))
    };
    assert_eq!(sum(1, 2.0, 3, 4, 5, 6, 7, 8, 9, 10), 1055);
}

#[test]
fn racing_callers_share_one_compilation() {
    let shared = Setup::Default.module().into_shared();
    for number in 0..20 {
        let mut module = shared.lock();
        let id = declare(&mut *module, &format!("f{number}"));
        let count = lazy_adder(&mut module, id, number);
        let function = unary(&module, id);
        drop(module);
        let start = Barrier::new(4);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    start.wait();
                    assert_eq!(function(0), number);
                });
            }
        });
        assert_eq!(count.load(SeqCst), 1);
    }
}

#[test]
fn a_first_call_leaves_alone_what_the_vm_is_half_way_through() {
    let shared = Setup::Default.module().into_shared();
    let mut module = shared.lock();
    let [lazy, early, late] = ["lazy", "early", "late"].map(|name| declare(&mut *module, name));
    lazy_adder(&mut module, lazy, 1);
    let function = unary(&module, lazy);
    define(&mut *module, early, |body, x| body.call(late, x));
    define(&mut *module, lazy, |body, x| body.plus(x, 2));
    drop(module);
    assert_eq!(function(0), 1);

    let mut module = shared.lock();
    set_adder(&mut module, late, 3);
    let early = unary(&module, early);
    drop(module);
    assert_eq!([function(0), early(0)], [2, 3]);
}

#[test]
fn a_definition_or_freeing_drops_the_compiler() {
    let shared = Setup::Default.module().into_shared();
    let mut module = shared.lock();
    let [defined, freed] = ["defined", "freed"].map(|name| declare(&mut *module, name));
    let counts = [defined, freed].map(|id| lazy_adder(&mut module, id, 1));
    set_adder(&mut module, defined, 2);
    module.free_function(freed).unwrap();
    assert_eq!(unary(&module, defined)(0), 2);
    assert_eq!(counts.map(|count| (Arc::strong_count(&count), count.load(SeqCst))), [(1, 0); 2]);
    let again = module.define_function_lazily(defined, |_| Ok(()));
    assert!(matches!(again, Err(ModuleError::DuplicateDefinition(_))));
}

#[test]
fn a_module_that_is_shared_again_compiles_its_lazy_functions() {
    let shared = Setup::Default.module().into_shared();
    let id = declare(&mut *shared.lock(), "f");
    lazy_adder(&mut shared.lock(), id, 1);
    let function = unary(&shared.lock(), id);
    let _shared_again = shared.into_inner().unwrap().into_shared();
    assert_eq!(function(1), 2);
}

/// Forks, and returns the status with which the child ends once it has run `in_fork`.
#[cfg(target_os = "linux")]
fn status_of_fork(in_fork: impl FnOnce()) -> i32 {
    let mut status = 0;
    // SAFETY: the child only runs `in_fork` and exits, and `status` is valid for the call.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            in_fork();
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    status
}

#[test]
#[cfg(target_os = "linux")]
fn a_child_compiles_if_it_was_forked_under_the_lock_and_otherwise_does_not_hang() {
    let output = in_child(|| {
        let shared = Setup::Default.module().into_shared();
        let id = declare(&mut *shared.lock(), "f");
        lazy_adder(&mut shared.lock(), id, 1);
        let function = unary(&shared.lock(), id);

        let guard = shared.lock();
        let status = status_of_fork(|| {
            drop(guard);
            assert_eq!(function(1), 2);
        });
        assert_eq!(status, 0);

        // This time another thread has the lock, and the child does not have that thread.
        std::thread::scope(|scope| _ = scope.spawn(|| std::mem::forget(shared.lock())).join());
        let status = status_of_fork(|| _ = function(1));
        assert_eq!(libc::WTERMSIG(status), libc::SIGABRT);
    });
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {message}", output.status);
    assert!(message.contains("forked while another thread had the module locked"), "{message}");
}

#[test]
fn only_the_last_handle_takes_the_module_back() {
    let shared = Setup::Default.module().into_shared();
    let other = shared.clone().into_inner().unwrap_err();
    drop(shared);
    let mut module = other.into_inner().unwrap();
    let id = declare(&mut module, "f");
    let refused = refusal(module.define_function_lazily(id, |_| Ok(())));
    assert!(refused.to_string().contains("into_shared"), "{refused}");
}

#[test]
fn flushing_keeps_the_pointer_of_a_function_that_was_not_compiled() {
    let shared = Setup::Default.module().into_shared();
    let mut module = shared.lock();
    let id = declare(&mut *module, "f");
    lazy_adder(&mut module, id, 0);
    let pointer = module.get_finalized_function(id);
    for number in 1..4 {
        module.free_function(id).unwrap();
        lazy_adder(&mut module, id, number);
        reclaim(&mut module);
        assert_eq!(module.get_finalized_function(id), pointer);
    }
    drop(module);
    assert_eq!(unary_at(pointer)(0), 3);
}

#[test]
fn a_function_keeps_its_pointer_while_its_compiler_reclaims_and_refers_to_it() {
    let shared = Setup::Default.module().into_shared();
    let mut module = shared.lock();
    let [id, helper] = ["f", "helper"].map(|name| declare(&mut *module, name));
    set_adder(&mut module, id, 1);
    let pointer = module.get_finalized_function(id) as usize;
    module.free_function(id).unwrap();
    let compile = move |module: &mut JITModule| {
        reclaim(module);
        assert_eq!(module.get_finalized_function(id) as usize, pointer);
        define(module, helper, |body, x| body.call(id, x));
        module.finalize_definitions()?;
        try_define(module, id, |body, x| body.plus(x, 2)).map(drop)
    };
    module.define_function_lazily(id, compile).unwrap();
    drop(module);
    assert_eq!([0, 1].map(|x| unary_at(pointer as *const u8)(x)), [2, 3]);
    let helper = unary(&shared.lock(), helper);
    assert_eq!(helper(0), 2);
}

#[test]
fn a_module_that_takes_anothers_place_is_shared_and_compiles_only_for_itself() {
    aborts_saying("funcid0 was called, but its module has been replaced", || {
        let shared = Setup::Default.module().into_shared();
        let [old, new] = [1, 2].map(|number| {
            *shared.lock() = Setup::Default.module();
            let mut module = shared.lock();
            let id = declare(&mut *module, "f");
            lazy_adder(&mut module, id, number);
            unary(&module, id)
        });
        assert_eq!(new(0), 2);
        old(0);
    });
}

/// Calls a lazy function that has this compiler, with the module locked or not.
fn call_with_compiler(is_locked: bool, compile: fn(&mut JITModule, FuncId)) {
    let shared = Setup::Default.module().into_shared();
    let mut module = shared.lock();
    let id = declare(&mut *module, "f");
    let compile = move |module: &mut JITModule| {
        compile(module, id);
        Ok(())
    };
    module.define_function_lazily(id, compile).unwrap();
    let function = unary(&module, id);
    if !is_locked {
        drop(module);
    }
    function(0);
}

#[test]
fn a_compiler_that_defines_nothing_aborts() {
    aborts_saying("`f` has no definition", || call_with_compiler(false, |_, _| {}));
}

#[test]
fn a_compiler_whose_code_cannot_be_linked_aborts() {
    aborts_saying("compiling `f` failed: Backend error: `missing` is used", || {
        call_with_compiler(false, |module, id| {
            let missing = declare(module, "missing");
            define(module, id, |body, x| body.call(missing, x));
        });
    });
}

#[test]
fn a_first_call_with_the_module_locked_aborts_and_does_not_hang() {
    aborts_saying("must unlock it before it runs code", || {
        call_with_compiler(true, |module, id| set_adder(module, id, 1));
    });
}
