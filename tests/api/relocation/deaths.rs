//! Words that die: only what held one is lost, and the report says why.

use picache::{
    Action, Cause, Engine, Key, Operand, Program, Reason, Role, Scope, SiteOptions, SiteState,
    Value, WordRole,
};
#[cfg(machine_code)]
use picache_testkit::block::Memory;
#[cfg(machine_code)]
use picache_testkit::gates::Gated;
use picache_testkit::port::{Port, Way};

use super::{MOVES, SELECTOR, USER_WORD, call, family, key, misses, relocate, site};

#[test]
fn only_what_held_a_dead_word_is_invalidated() {
    let deaths =
        [(WordRole::Key, key(1)), (WordRole::Token, key(1) + 8), (WordRole::Reference, key(1) + 8)];
    for (dead, classes) in deaths.into_iter().flat_map(|dead| [(dead, 3), (dead, 20)]) {
        let family = family(&Engine::new().unwrap());
        let [site, bystander] = [0; 2].map(|_| site(&family, SiteOptions::new()));
        let port = Port::open(&site, Way::FASTEST);
        for class in 0..2 * classes {
            call(&port, key(class % classes));
        }
        bystander.lookup(key(0));
        let watches = [0, 1].map(|class| {
            let watch = family.engine().watch(class as u64);
            watch.add_case(&site, &site.profile().cases[class]).unwrap();
            watch
        });
        #[cfg(machine_code)]
        let gates =
            watches.each_ref().map(|watch| Gated::new(family.engine(), watch, Memory::Ours));

        let report =
            relocate(&family, |role, word| ((role, word) != dead).then_some(word + MOVES[0]));
        let sites =
            Vec::from_iter(report.sites.iter().map(|affected| (affected.site, affected.user_word)));
        assert_eq!((sites, report.watches), (vec![(site.id(), USER_WORD + MOVES[0])], vec![1]));
        assert_eq!(watches.each_ref().map(|watch| watch.has_fired()), [false, true]);
        #[cfg(machine_code)]
        assert_eq!(gates.each_ref().map(Gated::is_open), [true, false]);
        let asked = misses(&family);
        for class in 0..classes {
            call(&port, key(class) + MOVES[0]);
        }
        assert_eq!(misses(&family), asked + 1);
        assert_eq!(family.invalidate(Scope::key(key(0) + MOVES[0])).unwrap().watches, [0]);
    }
}

#[test]
fn keys_that_become_equal_lose_their_answers() {
    let family = family(&Engine::new().unwrap());
    let site = site(&family, SiteOptions::new());
    for key in 1..=3 {
        site.lookup(key);
    }
    relocate(&family, |role, word| Some(if (role, word) == (WordRole::Key, 1) { 2 } else { word }));
    assert_eq!(Vec::from_iter(site.profile().cases.iter().map(|case| case.key)), [3]);
}

#[test]
fn a_dead_selector_resets_its_sites_and_leaves_its_place_to_another() {
    let family =
        Engine::new().unwrap().family(Key::arg(0), |miss| Action::constant(miss.selector() << 8));
    let family = family.build().unwrap();
    let sites = [1, 2].map(|selector| family.site(selector));
    let ports = sites.each_ref().map(|site| Port::open(site, Way::FASTEST));
    for key in 0..40 {
        for port in &ports {
            call(port, key % 20);
        }
    }
    let report = relocate(&family, |role, word| match (role, word) {
        (WordRole::Selector, 1) => None,
        (WordRole::Selector, _) => Some(1),
        _ => Some(word),
    });
    assert_eq!(Vec::from_iter(report.sites.iter().map(|affected| affected.site)), [sites[0].id()]);
    assert_eq!(
        sites.each_ref().map(|site| site.profile().state),
        [SiteState::Unlinked, SiteState::Hashed]
    );
    assert_eq!(
        ports.each_ref().map(|port| [3, 50].map(|key| call(port, key))),
        [[0, 0], [0x200, 0x100]]
    );
}

#[test]
fn a_death_is_reported_with_the_role_of_the_dead_word() {
    const NEW_SHAPE: u64 = 0x500;
    const PROTOTYPE: u64 = 0x600;
    const TOKEN: u64 = 0x700;
    let deaths = [
        (WordRole::Key, key(0), Cause::Key),
        (WordRole::Key, NEW_SHAPE, Cause::Key),
        (WordRole::Selector, SELECTOR, Cause::Selector),
        (WordRole::Token, TOKEN, Cause::Token),
        (WordRole::Reference, PROTOTYPE, Cause::Reference),
    ];
    for (dead_role, dead_word, cause) in deaths {
        let (sender, reasons) = std::sync::mpsc::channel();
        let engine = Engine::builder().on_event(move |event| sender.send(event.reason).unwrap());
        let family = family(&engine.build().unwrap());
        let program = Program::new()
            .returns(Value::from(Operand::First).plus(Operand::Second))
            .role(Operand::First, Role::Key)
            .role(Operand::Second, Role::Reference);
        let action = family.handler(&program).unwrap().action(NEW_SHAPE, PROTOTYPE, 0);
        let site = family.site(SELECTOR);
        site.lookup_with(key(0), |_| action.depends_on(TOKEN));

        relocate(&family, |role, word| ((role, word) != (dead_role, dead_word)).then_some(word));
        assert_eq!(Vec::from_iter(reasons.try_iter()), [Reason::Miss, Reason::Invalidated(cause)]);
        let stats = family.engine().stats();
        assert!(stats.invalidations(cause) > 0);
        assert_eq!(stats.invalidations(Cause::Matching), 0);
    }
}
