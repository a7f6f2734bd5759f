//! Each refusal names its cause, and leaves the module usable.

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{ExternalName, InstBuilder, Signature};
use cranelift_codegen::isa::CallConv;
use cranelift_module::{
    DataDescription, Linkage, Module, ModuleError, ModuleReloc, ModuleRelocTarget,
};
use picache::{Action, Engine, Key};
use picache_cranelift::{Error, JITModule};

use crate::support::*;

#[track_caller]
fn assert_says(error: Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}

fn assert_works(module: &mut JITModule) {
    let id = declare(module, "works");
    set_adder(module, id, 4);
    assert_eq!(unary(module, id)(1), 5);
}

#[test]
fn a_missing_symbol_drops_the_new_definitions_and_keeps_the_old() {
    let mut module = Setup::Default.module();
    let [old, new, missing] = ["old", "new", "missing"].map(|name| declare(&mut module, name));
    set_adder(&mut module, old, 1);
    let caller = chain(&mut module, old);
    let links = module.engine().stats().links;

    module.prepare_for_function_redefine(old).unwrap();
    define(&mut module, old, |body, x| body.call(new, x));
    define(&mut module, new, |body, x| body.call(missing, x));
    let error = refusal(module.finalize_definitions());
    assert!(matches!(&error, Error::Undefined { name, .. } if name == "missing"), "{error}");
    assert_eq!([old, caller].map(|id| unary(&module, id)(0)), [1, 16]);
    assert!(module.definition(new).is_none());
    // Only the old definition's forwarder has been attached.
    assert_eq!(module.engine().stats().links, links + 1);

    // It is still prepared.
    define(&mut module, old, |body, x| body.plus(x, 3));
    set_adder(&mut module, new, 2);
    assert_eq!([new, caller].map(|id| unary(&module, id)(0)), [2, 48]);
}

#[test]
fn the_host_does_not_stand_in_for_a_function_that_has_been_freed() {
    let mut module = Setup::Default.module();
    let [freed, caller] = ["llabs", "caller"].map(|name| declare(&mut module, name));
    set_adder(&mut module, freed, 1);
    module.free_function(freed).unwrap();
    reclaim(&mut module);
    define(&mut module, caller, |body, x| body.call(freed, x));
    assert_says(refusal(module.finalize_definitions()), "`llabs` is used, but has no definition");
}

#[test]
fn a_full_budget_is_an_error_until_a_reclaim_makes_room() {
    let mut builder = Setup::Default.builder();
    builder.engine(Engine::builder().budget(64 << 10).build().unwrap());
    let mut module = JITModule::new(builder);
    let id = declare(&mut module, "f");
    set_adder(&mut module, id, 0);
    let mut last = 0;
    let error = loop {
        module.prepare_for_function_redefine(id).unwrap();
        define(&mut module, id, |body, x| {
            (0..=last % 2 + 199).fold(x, |x, _| body.plus(x, last + 1))
        });
        match module.finalize_definitions() {
            Ok(()) => last += 1,
            outcome => break refusal(outcome),
        }
    };
    assert!(matches!(error, Error::Engine(picache::Error::BudgetExhausted { .. })), "{error}");
    assert_eq!(unary(&module, id)(0), ((last - 1) % 2 + 200) * last);
    reclaim(&mut module);
    assert_works(&mut module);
}

#[test]
fn an_engine_with_no_machine_code_says_so() {
    let mut builder = Setup::Default.builder();
    builder.engine(Engine::for_lookups().unwrap());
    let mut module = JITModule::new(builder);
    let id = declare(&mut module, "f");
    let error = refusal(try_define(&mut module, id, |_, x| x));
    assert_eq!(error, Error::Engine(picache::Error::LookupOnly));
}

#[test]
fn definitions_that_cranelift_jit_refuses_get_the_same_errors() {
    let mut module = Setup::Default.module();
    let signature = words(&module, 1);
    let import = module.declare_function("import", Linkage::Import, &signature).unwrap();
    let is_import = |outcome| matches!(outcome, Err(ModuleError::InvalidImportDefinition(_)));
    assert!(is_import(try_define(&mut module, import, |_, x| x).map(drop)));
    assert!(is_import(module.prepare_for_function_redefine(import)));
    assert!(is_import(module.free_function(import)));

    let id = declare(&mut module, "f");
    let is_duplicate = |outcome| matches!(outcome, Err(ModuleError::DuplicateDefinition(_)));
    for number in 0..2 {
        set_adder(&mut module, id, number);
        assert!(is_duplicate(try_define(&mut module, id, |_, x| x).map(drop)));
    }
    let data = module.declare_anonymous_data(true, false).unwrap();
    let mut description = DataDescription::new();
    description.define_zeroinit(1);
    module.define_data(data, &description).unwrap();
    assert!(is_duplicate(module.define_data(data, &description)));

    let invalid = declare(&mut module, "invalid");
    let mut context = build(&mut module, invalid, |body| _ = body.builder.ins().return_(&[]));
    assert!(matches!(
        module.define_function(invalid, &mut context),
        Err(ModuleError::Compilation(_))
    ));
    assert_works(&mut module);
}

#[test]
fn a_redefinition_keeps_its_signature() {
    let mut module = Setup::Default.module();
    let id = declare(&mut module, "f");
    set_adder(&mut module, id, 1);
    let signature = words(&module, 2);
    let binary = module.declare_anonymous_function(&signature).unwrap();
    let mut context = build(&mut module, binary, |body| body.return_(body.arguments[1]));
    module.prepare_for_function_redefine(id).unwrap();
    let outcome = module.define_function(id, &mut context);
    assert!(matches!(outcome, Err(ModuleError::IncompatibleSignature(..))));
}

#[test]
fn data_that_cannot_be_made_is_refused() {
    let mut module = Setup::Default.module();
    assert_says(refusal(module.declare_data("x", Linkage::Local, true, true)), "thread-local");
    assert_says(refusal(module.declare_anonymous_data(true, true)), "thread-local");

    let data = module.declare_data("d", Linkage::Local, true, false).unwrap();
    let mut description = DataDescription::new();
    assert_says(refusal(module.define_data(data, &description)), "`d`: it has no contents");
    description.define_zeroinit(15);
    let own = module.declare_data_in_data(data, &mut description);
    description.write_data_addr(8, own, 0);
    assert_says(refusal(module.define_data(data, &description)), "past its end");
    description.clear();
    description.define_zeroinit(usize::MAX);
    assert!(matches!(module.define_data(data, &description), Err(ModuleError::Allocation { .. })));
    assert_works(&mut module);
}

#[test]
fn relocations_that_cannot_be_made_are_refused() {
    let mut builder = Setup::Default.builder();
    builder.symbol("far", (1_usize << 40) as *const u8);
    let mut module = JITModule::new(builder);
    let [id, far] = ["f", "far"].map(|name| declare(&mut module, name));
    let mut define_with = |alignment, offset, kind, name| {
        module.define_function_bytes(
            id,
            alignment,
            &[0; 16],
            &[ModuleReloc { offset, kind, name, addend: 0 }],
        )
    };
    assert_says(refusal(define_with(1, 4, Reloc::ElfX86_64TlsGd, far.into())), "ElfX86_64TlsGd");
    assert_says(refusal(define_with(1, 9, Reloc::Abs8, far.into())), "past its end");
    assert_says(refusal(define_with(1, 0, Reloc::Abs8, ModuleRelocTarget::user(7, 1))), "u7:1");
    assert_says(refusal(define_with(24, 0, Reloc::Abs8, far.into())), "power of two");
    define_with(1, 0, Reloc::Abs4, far.into()).unwrap();
    assert_says(refusal(module.finalize_definitions()), "cannot reach 0x10000000000");

    let outcome = try_define(&mut module, id, |body, x| {
        let import = body.import(far);
        body.builder.func.dfg.ext_funcs[import].name = ExternalName::testcase("tested");
        body.call_ref(import, &[x])
    });
    assert_says(refusal(outcome), "%tested");
    assert_works(&mut module);
}

#[test]
fn functions_with_no_gate_run_but_cannot_change() {
    let mut module = Setup::Default.module();
    let bytes = declare(&mut module, "bytes");
    let mut context = build(&mut module, bytes, |body| body.return_(body.arguments[0]));
    let compiled = context.compile(module.isa(), &mut Default::default()).unwrap();
    module.define_function_bytes(bytes, 4, compiled.code_buffer(), &[]).unwrap();

    let signature = Signature::new(CallConv::PreserveAll);
    let preserving = module.declare_function("preserving", Linkage::Local, &signature).unwrap();
    let mut context = build(&mut module, preserving, |body| _ = body.builder.ins().return_(&[]));
    module.define_function(preserving, &mut context).unwrap();
    let caller = declare(&mut module, "caller");
    define(&mut module, caller, |body, x| {
        let preserving = body.import(preserving);
        body.builder.ins().call(preserving, &[]);
        body.call(bytes, x)
    });
    module.finalize_definitions().unwrap();

    for (id, cause) in [(bytes, "before its first definition"), (preserving, "preserve_all")] {
        assert_says(refusal(module.prepare_for_function_redefine(id)), cause);
        assert_says(refusal(module.free_function(id)), cause);
    }
    assert_eq!(unary(&module, caller)(6), 6);
    assert_eq!(module.engine().stats().links, 0);
}

#[test]
#[cfg(windows)]
fn a_convention_with_no_home_space_never_goes_through_a_site() {
    let mut module = Setup::Default.module();
    for convention in [CallConv::Fast, CallConv::Tail, CallConv::SystemV] {
        let signature = Signature { call_conv: convention, ..words(&module, 1) };
        let id = module.declare_anonymous_function(&signature).unwrap();
        set_adder(&mut module, id, 1);
        let caller = chain(&mut module, id);
        assert_eq!(unary(&module, caller)(0), 16);
        assert_says(refusal(module.prepare_for_function_redefine(id)), &convention.to_string());
    }
    assert_eq!(module.engine().stats().links, 0);
}

#[test]
fn sends_that_cannot_be_attached_are_refused() {
    let mut module = Setup::Default.module();
    let site_of = |engine: &Engine| {
        engine.family(Key::arg(0), |_| Action::constant(1)).build().unwrap().site(0)
    };
    let engine = module.engine().clone();
    let signature = words(&module, 1);
    let id = declare(&mut module, "f");
    let send_through = |module: &mut JITModule, site, takes_address| {
        build(module, id, |body| {
            let send =
                body.module.declare_send_in_func(site, &signature, body.builder.func).unwrap();
            let x = body.arguments[0];
            let x = if takes_address {
                body.builder.ins().func_addr(I64, send)
            } else {
                body.call_ref(send, &[x])
            };
            body.return_(x);
        })
    };

    let mut context = send_through(&mut module, site_of(&engine), true);
    assert_says(refusal(module.define_function(id, &mut context)), "has no address");

    let mut context = send_through(&mut module, site_of(&Engine::new().unwrap()), false);
    module.define_function(id, &mut context).unwrap();
    assert_says(refusal(module.finalize_definitions()), "another engine");
    assert_says(refusal(module.define_function(id, &mut context)), "another definition");

    let preserving = Signature::new(CallConv::PreserveAll);
    let outcome = module.declare_send_in_func(site_of(&engine), &preserving, &mut context.func);
    assert_says(refusal(outcome), "preserve_all");
    assert_works(&mut module);
}

#[test]
#[should_panic = "`f` has not been defined and finalized"]
fn a_function_that_is_not_finalized_has_no_pointer() {
    let mut module = Setup::Default.module();
    let id = declare(&mut module, "f");
    define(&mut module, id, |_, x| x);
    module.get_finalized_function(id);
}
