//! The model of the machine: it runs what a processor would, and fails where one could.

use std::collections::BTreeSet;
use std::sync::Mutex;

use picache::{
    Action, Code, CodeWriter, Convention, Engine, Error, Key, Scope, Sequence, SiteOptions, model,
};

use crate::vm::{Door, NEW, OLD, SELECTOR, Vm, WAYS, Way, block, call, check_each};

#[test]
fn each_way_takes_the_route_that_it_is_named_for() {
    let [a, b, c, d, e] = WAYS;
    check_each([a, b, c, d, e, Way::Jump], |way| {
        let dump = Vm::new(way, &[0]).site.dump();
        let route = match way {
            Way::Entry => "entry:",
            Way::Call => "used by 1:",
            Way::TailCall => "its thunk:",
            Way::Prefix => "falling through",
            Way::Direct => "goes to the callee",
            Way::Jump => "attached tail call",
        };
        assert!(dump.contains(route), "{dump}");
    });
}

#[test]
fn every_action_comes_back_from_a_miss_and_from_a_hit() {
    let code = 0x1000 as *const u8;
    for action in [
        Action::call(code),
        Action::call_with(code, 5),
        Action::constant(5),
        Action::field32(-8),
        Action::field64(16),
    ] {
        model::check(move || {
            let family = Engine::new().unwrap().family(Key::arg(1).load64(0), move |miss| {
                assert_eq!((miss.key(), miss.arg(0)), (42, Some(5)));
                action
            });
            let family = family.convention(Convention::c().data_in_arg(0)).build().unwrap();
            let site = family.site_with(SELECTOR, SiteOptions::new().counting(true)).unwrap();
            let object = 42_u64;
            for _ in 0..2 {
                // SAFETY: the receiver points to its key, and `site` keeps the engine.
                let taken =
                    unsafe { model::call(site.entry().unwrap(), &[5, &raw const object as u64]) };
                assert_eq!(taken, action);
            }
            let profile = site.profile();
            assert_eq!((profile.misses, profile.cases[0].calls), (1, Some(2)));
        });
    }
}

#[test]
fn fetches_find_every_mix_of_old_and_new_words_until_a_barrier() {
    static SEEN: Mutex<BTreeSet<[bool; 3]>> = Mutex::new(BTreeSet::new());
    model::check(|| {
        let vm = Vm::new(Way::Call, &[0]);
        let door = vm.take_door();
        vm.redefine();
        let mut batch = vm.engine.batch();
        batch.invalidate(&vm.family, Scope::all()).unwrap();
        let is_new = [(); 3].map(|()| call(door.address, 0) == vm.method(0, NEW));
        SEEN.lock().unwrap().insert(is_new);
        batch.finish().unwrap();
        vm.call(0, &[NEW]);
    });
    assert_eq!(SEEN.lock().unwrap().len(), 8);
}

#[test]
#[should_panic = "ran a trap"]
fn unpublished_code_fails() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[]);
        let code = block(&vm.engine, Sequence::call(0).bytes());
        let _attachment = vm.site.attach(&code, 0).unwrap();
        call(code.start(), 0);
    });
}

#[test]
#[should_panic = "not attached and published"]
fn a_call_attached_after_publishing_fails() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[]);
        let code = block(&vm.engine, Sequence::call(0).bytes());
        code.publish().unwrap();
        let _attachment = vm.site.attach(&code, 0).unwrap();
        call(code.start(), 0);
    });
}

#[test]
#[should_panic = "ran a trap"]
fn an_unpublished_callee_fails() {
    model::check(|| {
        let vm = Vm::new(Way::Entry, &[]);
        let callee = block(&vm.engine, Code::landing_pad());
        vm.site.lookup_with(0, |_| Action::call(callee.start()));
        call(vm.take_door().address, 0);
    });
}

#[test]
#[should_panic = "ran a trap"]
fn a_method_freed_without_invalidating_fails() {
    model::check(|| {
        let vm = Vm::new(Way::Prefix, &[0]);
        drop(vm.take_old_block());
        vm.reclaim(|| ());
        vm.call(0, &[OLD]);
    });
}

#[test]
#[should_panic = "wrong method"]
fn invalidating_before_redefining_fails() {
    model::check(|| {
        let vm = Vm::new(Way::Entry, &[]);
        let caller = vm.spawn(|vm| vm.call(0, &[OLD, NEW]));
        vm.invalidate(0);
        vm.redefine();
        caller.join().unwrap();
        vm.call(0, &[NEW]);
    });
}

#[test]
fn a_call_in_foreign_memory_is_refused() {
    model::check(|| {
        let vm = Vm::new(Way::Call, &[]);
        #[repr(align(8))]
        struct Aligned([u8; 8]);
        let (sequence, mut memory) = (Sequence::call(0), Aligned([0; 8]));
        memory.0[..sequence.bytes().len()].copy_from_slice(sequence.bytes());
        let writer = CodeWriter::new(|_| panic!("nothing is attached"));
        // SAFETY: the branch is readable, and nothing runs it.
        let refusal = unsafe { vm.site.attach_foreign(memory.0.as_ptr(), &writer) };
        assert!(matches!(refusal, Err(Error::OutOfReach { .. })), "{refusal:?}");
        vm.expect(call(Door::new(&vm.site, Way::Entry).address, 0), 0, &[OLD]);
    });
}

#[test]
fn an_engine_made_outside_the_checker_only_looks_up() {
    model::loom::model(|| {
        let refusal = model::spawn(|| Engine::new().unwrap().patching()).join().unwrap();
        assert!(refusal.unwrap_err().to_string().contains("model::check"));
    });
}
