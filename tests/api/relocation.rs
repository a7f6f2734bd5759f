//! Moving collectors. A receiver is its own key, and every word is an address that can move.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};

use picache::{
    Action, Cause, Engine, Family, Key, Operand, Profile, Program, Reason, Report, Role, Scope,
    Site, SiteOptions, SiteState, Value, WordRole,
};
#[cfg(machine_code)]
use picache_testkit::asm;
#[cfg(machine_code)]
use picache_testkit::block::Memory;
#[cfg(machine_code)]
use picache_testkit::gates::{Gated, Inlined, SETTINGS};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{INTERFACE, World};

use crate::in_every_state;

const SELECTOR: u64 = 0x5e1;
const USER_WORD: u64 = 0x05e4;
/// By a little, to where a word needs a longer encoding, and back.
const MOVES: [u64; 4] = [0x10_0000, 0x7654 << 32, 0x1_0000, (0x7654_u64 << 32).wrapping_neg()];

fn key(class: u64) -> u64 {
    0x1000 + 0x40 * class * class
}

/// Each answer is a constant, with the same for a token. Only the resolver knows how it is made.
fn family(engine: &Engine) -> Family {
    let resolver = |miss: &mut picache::Miss<'_>| {
        let object = miss.key() + 8 * miss.second_key() + 8;
        Action::constant(object).depends_on(object)
    };
    engine.family(Key::arg(0), resolver).build().unwrap()
}

fn site(family: &Family, options: SiteOptions) -> Site {
    family.site_with(SELECTOR, options.limit(8).user_word(USER_WORD)).unwrap()
}

fn relocate(family: &Family, moved: impl FnMut(WordRole, u64) -> Option<u64>) -> Report {
    // SAFETY: there is one thread, or the others wait in a resolver.
    unsafe { family.relocate(moved) }.unwrap()
}

fn shift(family: &Family, by: u64) -> Report {
    relocate(family, |_, word| Some(word.wrapping_add(by)))
}

fn call(port: &Port<'_>, key: u64) -> u64 {
    // SAFETY: keys load nothing, and answers are constants.
    unsafe { port.call(key, 0) }
}

fn misses(family: &Family) -> u64 {
    family.engine().stats().misses
}

#[test]
fn sites_keep_their_state_counts_and_answers() {
    let settings =
        [1, 3, 8, 40].into_iter().flat_map(|classes| [(classes, false), (classes, true)]);
    for (way, (classes, counts)) in settings.flat_map(|it| Way::ALL.map(|way| (way, it))) {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new().counting(counts));
        let port = Port::open(&site, way);
        let call_all = |base: u64| {
            for key in (0..classes).map(|class| key(class).wrapping_add(base)) {
                assert_eq!(call(&port, key), key + 8, "{way:?}\n{}", site.dump());
            }
        };
        (0..2).for_each(|_| call_all(0));
        let (asked, mut base) = (misses(&family), 0_u64);
        for by in MOVES {
            let before = site.profile();
            assert_eq!(shift(&family, by).sites, []);
            base = base.wrapping_add(by);
            let after = site.profile();
            assert_eq!((after.state, after.other_calls), (before.state, before.other_calls));
            let moved = before.cases.iter().map(|it| (it.key.wrapping_add(by), it.calls));
            assert!(moved.eq(after.cases.iter().map(|it| (it.key, it.calls))), "{after:?}");
            call_all(base);
            assert_eq!(misses(&family), asked, "{way:?}, {classes}");
            let calls = |it: &Profile| -> u64 {
                it.cases.iter().filter_map(|case| case.calls).chain(it.other_calls).sum()
            };
            let counted = calls(&site.profile()) - calls(&after);
            assert_eq!(counted, if counts { classes } else { 0 }, "{way:?}, {classes}");
        }
        // Invalidation finds the answers by their new words alone.
        assert_eq!(family.invalidate(Scope::key(key(0))).unwrap().sites, []);
        assert_eq!(family.invalidate(Scope::selector(SELECTOR)).unwrap().sites, []);
        let affected = family.invalidate(Scope::token(key(0) + 8 + base)).unwrap().sites;
        assert_eq!(affected[0].user_word, USER_WORD + base);
        family.invalidate(Scope::selector(SELECTOR + base)).unwrap();
        family.visit(|case| panic!("{case:?} is left"));
    }
}

#[test]
#[cfg(machine_code)]
fn a_stub_that_fits_is_rewritten_with_no_patch_and_no_memory() {
    for classes in [1, 2, 6] {
        let engine = Engine::new().unwrap();
        let callee = asm::install(&engine, &asm::returning(77)).unwrap();
        let action = Action::call(callee.publish().unwrap());
        let family = engine.family(Key::arg(0), move |_| action).build().unwrap();
        let sites = [0; 2].map(|_| site(&family, SiteOptions::new()));
        let ports = sites.each_ref().map(|site| Port::open(site, Way::Attached));
        let call_all =
            |base| (0..classes).for_each(|it| assert_eq!(call(&ports[0], key(it) + base), 77));
        call_all(0);
        let before = engine.stats();
        shift(&family, 0x1000);
        call_all(0x1000);
        let after = engine.stats();
        assert_eq!((after.patches, after.stub_bytes), (before.patches, before.stub_bytes));
        // It is shared by its new content.
        (0..classes).for_each(|class| _ = call(&ports[1], key(class) + 0x1000));
        assert_eq!((engine.stats().stubs, engine.stats().stub_users), (1, 2));
    }
}

#[test]
fn two_keys_and_two_selectors_may_swap() {
    for (way, classes) in Way::ALL.into_iter().flat_map(|way| [(way, 2), (way, 20)]) {
        let family = Engine::new()
            .unwrap()
            .family(Key::arg(0), |miss| Action::constant(miss.key() * 10 + miss.selector()));
        let family = family.build().unwrap();
        let sites = [1, 2].map(|selector| family.site(selector));
        let ports = sites.each_ref().map(|site| Port::open(site, way));
        for port in ports.iter().chain(&ports) {
            (1..=classes).for_each(|key| _ = call(port, key));
        }
        let swapped = |word| if word <= 2 { 3 - word } else { word };
        relocate(&family, |_, word| Some(swapped(word)));
        for (key, (port, selector)) in
            (1..=classes).flat_map(|key| ports.iter().zip(1..).map(move |it| (key, it)))
        {
            assert_eq!(call(port, key), swapped(key) * 10 + selector, "{way:?}");
            if classes > 2 {
                assert_eq!(
                    family.lookup(swapped(selector), key),
                    Action::constant(call(port, key))
                );
            }
        }
    }
}

#[test]
fn each_word_is_shown_once_with_its_role() {
    let engine = Engine::new().unwrap();
    let family = engine.family(Key::arg(0), |_| Action::constant(0)).second_selector(Key::arg(1));
    let family = family.build().unwrap();
    let sum = Value::from(Operand::First).plus(Operand::Second);
    let handler = family
        .handler(&Program::new().returns(sum).role(Operand::Second, Role::Reference))
        .unwrap();
    let sites = [0; 300].map(|_| site(&family, SiteOptions::new()));
    for site in &sites {
        site.lookup2_with(1, 2, |_| handler.action(3, 4, 5).depends_on(6));
        site.lookup2_with(7, 2, |_| Action::call_with(8 as *const u8, 9));
    }
    family.lookup2_with(10, 11, 12, |_| Action::field64(16));
    let watch = engine.watch(13);
    watch.add_token(&family, 14).unwrap();

    let mut shown = Vec::new();
    relocate(&family, |role, word| Some(word + 100).inspect(|_| shown.push((role, word))));
    shown.sort_unstable();
    let of = |role, words: &[u64]| Vec::from_iter(words.iter().map(|&word| (role, word)));
    let expected = [
        of(WordRole::Key, &[1, 7, 11]),
        of(WordRole::Selector, &[2, 10, 12, SELECTOR]),
        of(WordRole::Token, &[6, 14]),
        of(WordRole::UserWord, &[USER_WORD]),
        of(WordRole::Reference, &[4, 9]),
    ];
    assert_eq!(shown, expected.concat());
    assert_eq!(sites[299].peek2(101, 102), Some(handler.action(3, 104, 5)));
    assert_eq!(family.lookup2(110, 111, 112), Action::field64(16));
    assert_eq!(family.invalidate(Scope::token(114)).unwrap().watches, [13]);
}

#[test]
fn an_operand_that_is_a_key_moves_and_dies_with_the_keys() {
    for (way, classes) in Way::ALL.into_iter().flat_map(|way| [(way, 3), (way, 20)]) {
        let family = family(&Engine::new().unwrap());
        let program = Program::new().returns(Operand::First).role(Operand::First, Role::Key);
        let next_shape = family.handler(&program).unwrap();
        assert_eq!(next_shape.role(Operand::First), Role::Key);
        let site = site(&family, SiteOptions::new());
        for class in (0..classes).chain(0..classes) {
            site.lookup_with(key(class), |_| next_shape.action(key(class + 1), 0, 0));
        }
        let (port, mut shown) = (Port::open(&site, way), BTreeSet::new());
        relocate(&family, |role, word| match role {
            WordRole::Key => {
                assert!(shown.insert(word), "{word:#x} is shown twice");
                (word != key(1)).then_some(word + MOVES[0])
            }
            _ => Some(word),
        });
        assert!(shown.into_iter().eq((0..=classes).map(key)));
        // The first answer led to the dead key, so the family's own resolver is asked.
        let moved = |class| key(class) + MOVES[0];
        assert_eq!(call(&port, moved(0)), moved(0) + 8, "{way:?}");
        assert!((2..classes).all(|class| call(&port, moved(class)) == moved(class + 1)), "{way:?}");
    }
}

#[test]
fn only_what_held_a_dead_word_is_invalidated() {
    let deaths =
        [(WordRole::Key, key(1)), (WordRole::Token, key(1) + 8), (WordRole::Reference, key(1) + 8)];
    for (dead, classes) in deaths.into_iter().flat_map(|dead| [(dead, 3), (dead, 20)]) {
        let family = family(&Engine::new().unwrap());
        let [site, bystander] = [0; 2].map(|_| site(&family, SiteOptions::new()));
        let port = Port::open(&site, Way::FASTEST);
        (0..2 * classes).for_each(|class| _ = call(&port, key(class % classes)));
        bystander.lookup(key(0));
        let watches = [0, 1].map(|class| {
            let watch = family.engine().watch(class as u64);
            watch.add_case(&site, &site.profile().cases[class]).unwrap();
            watch
        });
        #[cfg(machine_code)]
        let gates = watches.each_ref().map(|it| Gated::new(family.engine(), it, Memory::Ours));

        let report =
            relocate(&family, |role, word| ((role, word) != dead).then_some(word + MOVES[0]));
        let sites = Vec::from_iter(report.sites.iter().map(|it| (it.site, it.user_word)));
        assert_eq!((sites, report.watches), (vec![(site.id(), USER_WORD + MOVES[0])], vec![1]));
        assert_eq!(watches.each_ref().map(|it| it.has_fired()), [false, true]);
        #[cfg(machine_code)]
        assert_eq!(gates.each_ref().map(Gated::is_open), [true, false]);
        let asked = misses(&family);
        (0..classes).for_each(|class| _ = call(&port, key(class) + MOVES[0]));
        assert_eq!(misses(&family), asked + 1);
        assert_eq!(family.invalidate(Scope::key(key(0) + MOVES[0])).unwrap().watches, [0]);
    }
}

#[test]
fn keys_that_become_equal_lose_their_answers() {
    let family = family(&Engine::new().unwrap());
    let site = site(&family, SiteOptions::new());
    (1..=3).for_each(|key| _ = site.lookup(key));
    relocate(&family, |role, word| Some(if (role, word) == (WordRole::Key, 1) { 2 } else { word }));
    assert_eq!(Vec::from_iter(site.profile().cases.iter().map(|it| it.key)), [3]);
}

#[test]
fn a_dead_selector_resets_its_sites_and_leaves_its_place_to_another() {
    let family =
        Engine::new().unwrap().family(Key::arg(0), |miss| Action::constant(miss.selector() << 8));
    let family = family.build().unwrap();
    let sites = [1, 2].map(|selector| family.site(selector));
    let ports = sites.each_ref().map(|site| Port::open(site, Way::FASTEST));
    (0..40).for_each(|key| ports.iter().for_each(|port| _ = call(port, key % 20)));
    let report = relocate(&family, |role, word| match (role, word) {
        (WordRole::Selector, 1) => None,
        (WordRole::Selector, _) => Some(1),
        _ => Some(word),
    });
    assert_eq!(Vec::from_iter(report.sites.iter().map(|it| it.site)), [sites[0].id()]);
    assert_eq!(
        sites.each_ref().map(|it| it.profile().state),
        [SiteState::Unlinked, SiteState::Hashed]
    );
    assert_eq!(
        ports.each_ref().map(|port| [3, 50].map(|key| call(port, key))),
        [[0, 0], [0x200, 0x100]]
    );
}

#[test]
fn a_bound_key_moves_or_dies() {
    for way in Way::ALL {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new().bound_to_key(key(1)));
        let port = Port::open(&site, way);
        assert_eq!(call(&port, 5), key(1) + 8);
        shift(&family, MOVES[1]);
        assert_eq!((call(&port, 5), misses(&family)), (key(1) + 8 + MOVES[1], 1));
        site.reset().unwrap();
        assert_eq!((call(&port, 5), misses(&family)), (key(1) + 8 + MOVES[1], 2));
        relocate(&family, |role, word| (role != WordRole::Key).then_some(word));
        assert_eq!(call(&port, 5), 8);
    }
}

#[test]
fn an_interface_moves_or_dies_and_tables_go_on_serving() {
    in_every_state(&Vec::from_iter(Way::by_receiver()), |world: &World, port, state, classes| {
        let mut interfaces = BTreeSet::new();
        for fate in [Some(INTERFACE + 2), Some(INTERFACE), None] {
            relocate(&world.family, |role, word| match role {
                WordRole::Interface => fate.filter(|_| interfaces.insert(word)),
                _ => Some(word),
            });
            let answers = (0..classes).map(|class| world.call(port, class));
            assert!(answers.eq(0..classes as u64));
            if fate.is_some() {
                assert_eq!(port.site.profile().state, state);
            }
        }
        assert_eq!(interfaces.len(), if state == SiteState::Itable { 2 } else { 0 });
    });
}

#[test]
#[cfg(machine_code)]
fn a_slot_is_armed_again_at_once() {
    for setting in SETTINGS {
        let family = family(&Engine::new().unwrap());
        let site = site(&family, SiteOptions::new());
        let len = family.slot_len(u64::MAX / 3, 0, Action::constant(u64::MAX / 3)).unwrap();
        let fallback = family.engine().family(Key::arg(0), |_| Action::constant(0));
        let code = Inlined::with_fallback(&site, &fallback.build().unwrap().site(0), len, setting);
        site.lookup(key(0));
        let mut key = key(0);
        for by in MOVES {
            let old = key;
            key = old.wrapping_add(by);
            shift(&family, by);
            // SAFETY: keys load nothing.
            assert_eq!([old, key].map(|key| unsafe { code.call(key, 0) }), [0, key + 8]);
        }
    }
}

#[test]
#[cfg(machine_code)]
fn a_slot_that_was_too_short_is_armed_once_its_words_fit() {
    const FAR: u64 = 0x7654_3210_fedc_0000;
    for setting in SETTINGS {
        let family = family(&Engine::new().unwrap());
        let (site, near) = (site(&family, SiteOptions::new()), key(0));
        let len = family.slot_len(near, 0, Action::constant(near + 8)).unwrap();
        let fallback = family.engine().family(Key::arg(0), |_| Action::constant(0));
        let code = Inlined::with_fallback(&site, &fallback.build().unwrap().site(0), len, setting);
        site.lookup(near + FAR);
        shift(&family, FAR.wrapping_neg());
        // SAFETY: keys load nothing.
        assert_eq!(unsafe { code.call(near, 0) }, near + 8);
    }
}

#[test]
#[cfg(machine_code)]
fn a_full_budget_only_makes_calls_slow() {
    let engine = Engine::builder().budget(1 << 17).build().unwrap();
    let family = family(&engine);
    let site = site(&family, SiteOptions::new());
    let port = Port::open(&site, Way::Attached);
    (0..2).for_each(|class| _ = call(&port, key(class)));
    let _hoard = Vec::from_iter(std::iter::from_fn(|| engine.allocate(16).ok()));
    shift(&family, MOVES[1]);
    for key in [0, 1, 0].map(|class| key(class) + MOVES[1]) {
        assert_eq!(call(&port, key), key + 8);
    }
    assert_eq!(misses(&family), 2);
}

/// The resolver of key 1 waits while another thread moves everything.
#[test]
fn a_parked_miss_is_cached_only_if_it_refreshes() {
    for (way, refreshes) in Way::ALL.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let (pause, seen) = (Arc::new(Barrier::new(2)), Arc::new(AtomicU64::new(0)));
        let (own_pause, own_seen) = (Arc::clone(&pause), Arc::clone(&seen));
        let family = Engine::new().unwrap().family(Key::arg(0), move |miss| {
            (0..2).for_each(|_| _ = own_pause.wait());
            match (refreshes, miss.arg_mut(0)) {
                (false, _) => {}
                (true, None) => miss.refresh_with(1 + MOVES[0], 0),
                (true, Some(receiver)) => {
                    *receiver += MOVES[0];
                    // SAFETY: keys load nothing.
                    unsafe { miss.refresh() }
                }
            }
            own_seen.store(miss.selector() + miss.user_word(), Relaxed);
            Action::constant(miss.key())
        });
        let family = family.build().unwrap();
        let site = site(&family, SiteOptions::new());
        std::thread::scope(|threads| {
            threads.spawn(|| call(&Port::open(&site, way), 1));
            pause.wait();
            shift(&family, MOVES[0]);
            pause.wait();
        });
        let by = if refreshes { MOVES[0] } else { 0 };
        assert_eq!(seen.load(Relaxed), SELECTOR + USER_WORD + 2 * by);
        let cached = Vec::from_iter(site.profile().cases.iter().map(|it| it.key));
        assert_eq!(cached, Vec::from_iter(refreshes.then_some(1 + by)));
    }
}

#[test]
#[cfg(machine_code)]
fn a_detached_call_asks_for_its_selectors_new_value() {
    let family =
        Engine::new().unwrap().family(Key::arg(0), |miss| Action::constant(miss.selector()));
    let family = family.build().unwrap();
    let entry = family.site(SELECTOR).entry().unwrap();
    shift(&family, MOVES[0]);
    // SAFETY: nothing has been reclaimed, so the entry still leads to a miss.
    let selector = unsafe { entry.cast::<extern "C" fn(u64) -> u64>() }(1);
    assert_eq!(selector, SELECTOR + MOVES[0]);
}

/// Key 1 is about to die, and key 2 to take its place.
fn hooked(hook: impl Fn(&Family) + Send + Sync + 'static) -> (Family, Site) {
    let cell = Arc::new(Mutex::new(None));
    let own = Arc::clone(&cell);
    let engine = Engine::builder().on_event(move |_| {
        let family = own.lock().unwrap().take();
        family.iter().for_each(&hook);
    });
    let family = family(&engine.build().unwrap());
    let site = site(&family, SiteOptions::new());
    (1..=2).for_each(|key| _ = site.lookup(key));
    *cell.lock().unwrap() = Some(family.clone());
    (family, site)
}

fn slide(role: WordRole, word: u64) -> Option<u64> {
    if role == WordRole::Key { (word == 2).then_some(1) } else { Some(word) }
}

#[test]
fn the_hook_invalidates_by_the_new_words() {
    let (family, site) = hooked(|family| _ = family.invalidate(Scope::key(1)).unwrap());
    relocate(&family, slide);
    assert_eq!(site.peek(1), None);
}

#[test]
fn a_hook_that_panics_leaves_nothing_unmoved() {
    let (family, site) = hooked(|_| panic!("the VM's own"));
    catch_unwind(AssertUnwindSafe(|| relocate(&family, slide))).unwrap_err();
    assert_eq!([site.peek(1), site.peek(2)], [Some(Action::constant(2 + 8)), None]);
}

#[test]
#[cfg(machine_code)]
fn a_miss_whose_site_has_gone_refreshes_only_its_keys() {
    let held = Arc::new(Mutex::new(None));
    let own = Arc::clone(&held);
    let family = Engine::new().unwrap().family(Key::arg(0), move |miss| {
        drop(own.lock().unwrap().take());
        shift(&miss.family(), MOVES[0]);
        *miss.arg_mut(0).unwrap() += MOVES[0];
        // SAFETY: keys load nothing.
        unsafe { miss.refresh() };
        assert_eq!(miss.site(), None);
        Action::constant(miss.selector() << 32 | miss.key())
    });
    let family = family.build().unwrap();
    let entry = held.lock().unwrap().insert(family.site(SELECTOR)).entry().unwrap();
    // SAFETY: keys load nothing, and the answer is a constant.
    let asked = unsafe { entry.cast::<extern "C" fn(u64) -> u64>() }(1);
    assert_eq!(asked, SELECTOR << 32 | (1 + MOVES[0]));
    family.visit(|case| panic!("{case:?} was cached"));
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
