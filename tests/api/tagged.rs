//! Tagged answers, and operands that are set by name.

use picache::{
    Action, ActionKind, Ending, Engine, Family, Key, Operand, Operands, Program, Role, Scope, Site,
    SiteOptions, SiteState, WordRole,
};
use picache_testkit::port::{Port, Way, heat};
use picache_testkit::rounds::reclaim;

const ROLES: [Role; 4] = [Role::Plain, Role::Reference, Role::Code, Role::Key];

type AnswerForKey = fn(u64) -> Action;

/// Answers that differ in one operand, in all, in their tags or in their kinds. Each of those gives a
/// table another format. Machine code returns 100 more than the key, or just 100.
const MIXES: [(&str, AnswerForKey); 7] = [
    ("the same", |_| Action::tagged(0).first(1).second(100)),
    ("first", |key| Action::tagged(1).first(key << 40).second(100)),
    ("offset", |key| Action::tagged(2).offset(-(key as i32)).second(100)),
    ("second", |key| Action::tagged(3).second(100 + key)),
    ("all", |key| Action::tagged(255).first(!key).second(100 + key).offset(key as i32)),
    ("tags", |key| Action::tagged(key as u8).first(key).second(100 + key)),
    ("kinds", |key| match key % 3 {
        0 => Action::constant(100 + key),
        1 => Action::tagged(9).second(100 + key),
        _ => Action::tagged_with_roles(9, Role::Key, Role::Reference).first(key).second(100 + key),
    }),
];

/// The number of keys that takes a site to each state.
const KEYS_FOR_STATE: [(u64, SiteState); 4] = [
    (1, SiteState::Bound),
    (1, SiteState::Monomorphic),
    (3, SiteState::Polymorphic),
    (9, SiteState::Hashed),
];

fn site_for(state: SiteState, answer: AnswerForKey) -> Site {
    let family = Engine::new().unwrap().family(Key::arg(0), move |miss| answer(miss.key()));
    let options = SiteOptions::new().limit(4);
    let options = if state == SiteState::Bound { options.bound() } else { options };
    family.build().unwrap().site_with(0, options).unwrap()
}

/// What machine code returns for an action.
fn result_of(action: Action) -> u64 {
    match action.kind() {
        ActionKind::Tagged(_, operands) => operands.second,
        ActionKind::Constant(value) => value,
        other => panic!("{other:?}"),
    }
}

fn family() -> Family {
    Engine::new().unwrap().family_without_resolver(Key::arg(0)).build().unwrap()
}

#[test]
fn every_tag_keeps_its_operands_and_roles() {
    let family = family();
    let operands = Operands { first: u64::MAX, second: 2, offset: i32::MIN };
    for tag in 0..=u8::MAX {
        for [first, second] in ROLES.into_iter().flat_map(|it| ROLES.map(|other| [it, other])) {
            let action = Action::tagged_with_roles(tag, first, second);
            let action = action.first(u64::MAX).second(2).offset(i32::MIN);
            assert_eq!(action.kind(), ActionKind::Tagged(tag, operands));
            let roles =
                [Operand::First, Operand::Second, Operand::Offset].map(|it| action.role(it));
            assert_eq!(roles, [first, second, Role::Plain]);
            // SAFETY: the action loads and stores nothing.
            assert_eq!(unsafe { family.run(action, &mut [], &[]) }, Ok(Ending::Return(Some(2))));
            assert_eq!(family.find_handler(action.to_c_parts().0), None);
        }
    }
}

#[test]
fn names_set_the_operands_of_a_handler_and_leave_other_actions_alone() {
    let handler = family().handler(&Program::new().returns(Operand::First)).unwrap();
    assert_eq!(Action::handler(handler), handler.action(0, 0, 0));
    let set_all = |action: Action| action.first(9).offset(-3).second(2).first(1);
    assert_eq!(set_all(Action::handler(handler)), handler.action(1, 2, -3));

    let code = 0x1000 as *const ();
    let call_with = Action::call_with(code, 5);
    for action in [Action::call(code), call_with, Action::constant(5), Action::field64(8)] {
        assert_eq!(set_all(action), action);
    }
    assert_eq!(call_with.role(Operand::First), Role::Code);
    assert_eq!(call_with.role(Operand::Second), Role::Reference);
}

#[test]
fn in_every_state_a_call_returns_the_second_operand_and_a_lookup_the_whole_answer() {
    for (name, answer) in MIXES {
        for (keys, state) in KEYS_FOR_STATE {
            for way in Way::USUAL_AND_SLOT {
                println!("{name}, {state}, {way:?}");
                let site = site_for(state, answer);
                let port = Port::open(&site, way);
                let call = |key| {
                    // SAFETY: the family and its actions load nothing.
                    assert_eq!(unsafe { port.call(key, 0) }, result_of(answer(key)));
                };
                // The site misses, is cold, becomes hot, and has its slot written again.
                for _ in 0..3 {
                    for key in (1..=keys).chain(1..=keys) {
                        call(key);
                    }
                    heat(|| call(keys));
                    reclaim(site.family().engine());
                }
                assert_eq!(site.profile().state, state);
                for key in 1..=keys {
                    assert_eq!(site.lookup(key), answer(key));
                    assert_eq!(site.peek(key), Some(answer(key)));
                }
                site.family().visit(|case| assert_eq!(case.action, answer(case.key)));
            }
        }
    }
}

#[cfg(machine_code)]
#[test]
fn a_slot_serves_tagged_answers() {
    use picache_testkit::asm::Form;
    use picache_testkit::block::Memory;
    use picache_testkit::gates::Inlined;

    for (name, answer) in MIXES {
        for (keys, state) in KEYS_FOR_STATE {
            println!("{name}, {state}");
            let site = site_for(state, answer);
            for key in (1..=keys).chain(1..=keys) {
                site.lookup(key);
            }
            let code = Inlined::fitted(&site, Form::Calling, Memory::Ours);
            let mut served = 0;
            for key in 1..=keys {
                // SAFETY: the family and its actions load nothing, and ignore argument 1.
                let (result, is_served) = unsafe { code.call_and_tell(key) };
                assert_eq!(result, result_of(answer(key)));
                served += u64::from(is_served);
            }
            // A slot may leave out some of a site's handlers, and each tag is one.
            let has_one_handler = !["tags", "kinds"].contains(&name);
            assert!(served >= if has_one_handler { keys } else { 1 }, "{}", site.dump());
        }
    }
}

/// A site in `state`, whose answer for each key is `answer`.
fn site_holding(answer: Action, keys: u64, state: SiteState) -> Site {
    let site = family().site_with(0, SiteOptions::new().limit(4)).unwrap();
    for key in (1..=keys).chain(1..=keys) {
        site.lookup_with(key, |_| answer);
    }
    assert_eq!(site.profile().state, state);
    site
}

#[test]
fn a_collector_moves_the_operands_that_have_roles() {
    let tagged = |roles: [Role; 2], words: [u64; 2]| {
        Action::tagged_with_roles(7, roles[0], roles[1]).first(words[0]).second(words[1]).offset(3)
    };
    for &(keys, state) in &KEYS_FOR_STATE[1..] {
        for roles in ROLES.into_iter().flat_map(|it| ROLES.map(|other| [it, other])) {
            let site = site_holding(tagged(roles, [0x1000, 0x2000]), keys, state);
            let mut visited = 0;
            site.family().visit(|case| {
                assert_eq!([Operand::First, Operand::Second].map(|it| case.action.role(it)), roles);
                visited += 1;
            });
            assert_eq!(visited, keys);

            let moved = |role, word| match role {
                WordRole::Key if word >= 0x1000 => Some(word + 8),
                WordRole::Reference => Some(word + 16),
                _ => Some(word),
            };
            // SAFETY: no other thread uses the engine.
            unsafe { site.family().relocate(moved) }.unwrap();
            let distances = roles.map(|role| match role {
                Role::Key => 8,
                Role::Reference => 16,
                _ => 0,
            });
            let expected = tagged(roles, [0x1000 + distances[0], 0x2000 + distances[1]]);
            assert_eq!(site.peek(keys), Some(expected));

            // SAFETY: no other thread uses the engine.
            unsafe { site.family().relocate(|_, word| (word < 0x1000).then_some(word)) }.unwrap();
            assert_eq!(site.peek(keys).is_some(), distances == [0, 0], "{roles:?}");
        }
    }
}

#[cfg(machine_code)]
#[test]
fn machine_code_returns_a_reference_that_has_moved() {
    let answer: AnswerForKey =
        |key| Action::tagged_with_roles(1, Role::Plain, Role::Reference).second(key << 12);
    for (keys, state) in KEYS_FOR_STATE {
        for way in Way::USUAL_AND_SLOT {
            let site = site_for(state, answer);
            let port = Port::open(&site, way);
            // SAFETY: the family and its actions load nothing.
            let call = |key| unsafe { port.call(key, 0) };
            for key in (1..=keys).chain(1..=keys) {
                call(key);
            }
            heat(|| call(keys));
            reclaim(site.family().engine());
            let moved =
                |role, word| Some(if role == WordRole::Reference { word + 8 } else { word });
            // SAFETY: no other thread uses the engine.
            unsafe { site.family().relocate(moved) }.unwrap();
            for key in 1..=keys {
                assert_eq!(call(key), (key << 12) + 8, "{state}, {way:?}");
            }
        }
    }
}

#[test]
fn a_target_is_found_only_in_an_operand_that_is_code() {
    let old = 0x1000 as *const ();
    let new = 0x2000 as *const ();
    for &(keys, state) in &KEYS_FOR_STATE[1..] {
        for role in ROLES {
            let answer =
                Action::tagged_with_roles(7, Role::Plain, role).first(0x1000).second(0x1000);
            let site = site_holding(answer, keys, state);
            site.family().retarget(old, new).unwrap();
            let is_code = role == Role::Code;
            assert_eq!(site.peek(keys), Some(if is_code { answer.second(0x2000) } else { answer }));
            site.family().invalidate(Scope::target(old)).unwrap();
            assert!(site.peek(keys).is_some());
            site.family().invalidate(Scope::target(new)).unwrap();
            assert_eq!(site.peek(keys).is_none(), is_code);
        }
    }
}
