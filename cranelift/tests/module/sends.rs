//! Calls through the VM's own sites.

use std::sync::Arc;

use cranelift_codegen::ir::InstBuilder;
use cranelift_codegen::isa::CallConv;
use cranelift_module::{Linkage, Module};
use picache::{Action, Convention, Key, Register, Site, SiteState};
use picache_cranelift::JITModule;

use crate::support::*;

#[test]
fn a_send_goes_through_every_state_and_follows_its_methods() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let methods = Vec::from_iter((0..12).map(|class| {
            let id = declare(&mut module, &format!("method{class}"));
            set_adder(&mut module, id, 100 * class);
            id
        }));
        let pointers =
            Vec::from_iter(methods.iter().map(|&id| module.get_finalized_function(id) as usize));
        let resolve = move |miss: &mut picache::Miss| {
            Action::call(pointers[miss.key() as usize] as *const u8)
        };
        let site = Arc::new(module.engine().family(Key::arg(0), resolve).build().unwrap().site(0));

        let id = declare(&mut module, "send");
        let signature = words(&module, 1);
        define(&mut module, id, |body, receiver| {
            let send =
                body.module.declare_send_in_func(Arc::clone(&site), &signature, body.builder.func);
            body.call_ref(send.unwrap(), &[receiver])
        });
        module.finalize_definitions().unwrap();
        let send = unary(&module, id);

        let stages =
            [(1, SiteState::Monomorphic), (3, SiteState::Polymorphic), (12, SiteState::Hashed)];
        for (round, (classes, state)) in (1..).zip(stages) {
            for _ in 0..200 {
                assert!((1..classes).all(|class| send(class) == 101 * class));
                assert_eq!(send(0), round - 1);
            }
            assert_eq!(site.profile().state, state);
            set_adder(&mut module, methods[0], round);
            reclaim(&mut module);
        }
        assert_eq!(Arc::strong_count(&site), 1);
        module.free_function(id).unwrap();
        reclaim(&mut module);
        assert_eq!(site.return_addresses(), []);
    }
}

fn doubling_site(module: &JITModule) -> Arc<Site> {
    let family = module.engine().family(Key::arg(0), |miss| Action::constant(2 * miss.key()));
    Arc::new(family.build().unwrap().site(0))
}

#[test]
fn every_plain_send_is_patched_in_place() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let site = doubling_site(&module);
        let id = declare(&mut module, "sends");
        let signature = words(&module, 1);
        define(&mut module, id, |body, mut x| {
            let send =
                body.module.declare_send_in_func(Arc::clone(&site), &signature, body.builder.func);
            let send = send.unwrap();
            // Earlier results stay live, so the register allocator has moves to make after the calls.
            let mut results = Vec::new();
            for index in 0..24 {
                for _ in 0..index % 3 {
                    body.builder.ins().fence();
                }
                x = body.call_ref(send, &[x]);
                results.push(x);
            }
            results.into_iter().reduce(|a, b| body.builder.ins().iadd(a, b)).unwrap()
        });
        module.finalize_definitions().unwrap();
        assert_eq!(unary(&module, id)(1), (1 << 25) - 2);

        let ends = Vec::from_iter(site.return_addresses().iter().map(|end| end.addr()));
        assert_eq!(ends.len(), 24);
        let is_in_one_word = |end: &usize| (end - 4) / 8 == (end - 1) / 8;
        assert_eq!(
            ends.iter().all(is_in_one_word),
            setup != Setup::SingleThreaded || cfg!(target_arch = "aarch64")
        );
    }
}

#[test]
#[cfg_attr(windows, ignore = "there a send cannot have the tail convention")]
fn a_send_may_be_a_tail_call_or_never_be_reached() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let unreached = doubling_site(&module);
        let mut signature = words(&module, 1);
        signature.call_conv = CallConv::Tail;
        #[cfg(target_arch = "x86_64")]
        let convention = Convention::c().arguments(&[Register::RDI]);
        #[cfg(target_arch = "aarch64")]
        let convention = Convention::c().arguments(&[Register::X2]).result_in(Register::X2);
        let family = module.engine().family(Key::arg(0), |miss| Action::constant(2 * miss.key()));
        let site = family.convention(convention).build().unwrap().site(0);

        let tail = module.declare_function("tail", Linkage::Local, &signature).unwrap();
        let mut context = build(&mut module, tail, |body| {
            let x = body.arguments[0];
            let send =
                body.module.declare_send_in_func(site, &signature, body.builder.func).unwrap();
            body.builder.ins().return_call(send, &[x]);
            let dead = body.builder.create_block();
            body.builder.switch_to_block(dead);
            let send = body.module.declare_send_in_func(
                Arc::clone(&unreached),
                &signature,
                body.builder.func,
            );
            let x = body.call_ref(send.unwrap(), &[x]);
            body.return_(x);
        });
        module.define_function(tail, &mut context).unwrap();
        let id = declare(&mut module, "caller");
        define(&mut module, id, |body, x| body.call(tail, x));
        module.finalize_definitions().unwrap();
        assert_eq!([3, 4, 3].map(|x| unary(&module, id)(x)), [6, 8, 6]);
        assert_eq!((Arc::strong_count(&unreached), unreached.return_addresses()), (1, vec![]));
    }
}

#[test]
fn a_definition_that_fails_lets_go_of_its_sites() {
    let mut module = Setup::Default.module();
    let family = module.engine().family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
    let site = Arc::new(family.site(0));
    let id = declare(&mut module, "defined_already");
    set_adder(&mut module, id, 1);

    let signature = words(&module, 1);
    let outcome = try_define(&mut module, id, |body, receiver| {
        let send =
            body.module.declare_send_in_func(Arc::clone(&site), &signature, body.builder.func);
        body.call_ref(send.unwrap(), &[receiver])
    });
    assert!(outcome.is_err());
    assert_eq!(Arc::strong_count(&site), 1);
}
