//! Arguments 4 and 5 are in registers on Linux and on the stack here. Lookups can still use them.

use std::fmt::Debug;

use picache::{
    Action, Convention, Ending, Engine, Error, FamilyBuilder, Key, Program, Register, Value,
};
use picache_testkit::asm::{self, Call, SlotCode};

fn family(engine: &Engine, argument: usize) -> FamilyBuilder {
    engine.family(Key::arg(argument), |miss| Action::constant(miss.key() + 100))
}

#[track_caller]
fn assert_refused(outcome: Result<impl Debug, Error>, reason: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(reason), "{error}");
}

#[test]
fn a_family_that_names_one_has_lookups_and_no_machine_code() {
    let engine = Engine::new().unwrap();
    let SlotCode { bytes, slot, fallback, branch } = SlotCode::new(32, Call::OutOfLine);
    let code = asm::install(&engine, &bytes).unwrap();
    for builder in [
        family(&engine, 4),
        family(&engine, 5),
        family(&engine, 0).second_key(Key::arg(5)),
        family(&engine, 0).field_base(Key::arg(4)),
        family(&engine, 0).convention(Convention::c().data_in_arg(5)),
    ] {
        let family = builder.build().unwrap();
        let site = family.site(1);
        // SAFETY: nothing is loaded.
        let answers = [site.lookup(7), unsafe { site.dispatch(7) }];
        assert_eq!(answers, [Action::constant(107); 2]);
        family.handler(&Program::new().returns(Value::arg(5))).unwrap();

        assert_refused(site.entry(), "only lookups");
        assert_refused(site.attach(&code, branch), "only lookups");
        assert_refused(site.attach_slot(&code, slot.clone(), fallback), "only lookups");
        assert_eq!(family.slot_len(7, 7, Action::field64(8)), None);
    }
}

#[test]
fn a_handler_that_uses_one_needs_a_lookup_only_engine() {
    let programs = [
        (Program::new().returns(Value::arg(5)), Ending::Return(Some(15)), 14),
        (
            Program::new().set_arg(4, 9).jumps_to(64),
            Ending::Jump((64 as *const ()).into(), None),
            9,
        ),
    ];
    for (program, ending, fifth) in programs {
        let patching = family(&Engine::new().unwrap(), 0).build().unwrap();
        assert_refused(patching.handler(&program), "lookup-only engine");
        let family = family(&Engine::for_lookups().unwrap(), 0).build().unwrap();
        let action = family.handler(&program).unwrap().action(0, 0, 0);
        let mut arguments = [10, 11, 12, 13, 14, 15];
        // SAFETY: nothing is loaded or stored.
        assert_eq!(unsafe { family.run(action, &mut arguments, &[]) }, Ok(ending));
        assert_eq!(arguments[4], fifth);
    }
}

#[test]
fn a_resolver_finds_only_four_in_registers() {
    let family = Engine::new().unwrap().family(Key::arg(3), |miss| {
        Action::constant((0..6).filter_map(|index| miss.arg(index)).sum())
    });
    let site = family.build().unwrap().site(1);
    // SAFETY: the action is a constant.
    let call: extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64 =
        unsafe { site.entry().unwrap().cast() };
    assert_eq!(call(1, 2, 4, 8, 16, 32), 15);
}

#[test]
fn a_convention_cannot_name_more() {
    let engine = Engine::new().unwrap();
    assert_refused(family(&engine, 6).build(), "not passed in a register");
    let own = |number| Convention::c().arguments(&[Register::new(number)]);
    assert_refused(family(&engine, 1).convention(own(7)).build(), "not passed in a register");
    assert_refused(family(&engine, 0).convention(own(16)).build(), "does not exist");
    let data = Convention::c().data_in(Register::new(16));
    assert_refused(family(&engine, 0).convention(data).build(), "does not exist");
}
