//! What an inline slot holds in each state of its site. An object is its class, and then its fields.

use picache::{
    Action, Attachment, Code, Engine, Error, Family, InlineSlot, Key, Miss, Operand, Program,
    Register, Scope, Site, SiteOptions, SiteState, SlotOptions, Tables, Value, WordRole,
};
use picache_testkit::asm::{self, Call, SlotCode};
use picache_testkit::port::Method;

/// What the fallback answers, so that a test can tell it from the slot.
const FELL_BACK: u64 = 0xfa11;
/// The selector of the fallback's site. The others say what kind of answers a site gets.
const FALLBACK: u64 = 0;
const FIELDS: u64 = 1;
const METHODS: u64 = 2;
const INHERITED: u64 = 3;
const WITH_DATA: u64 = 4;
const MIXED: u64 = 5;
const CLASSES: usize = 20;
const INTEGER: u64 = 77;

/// Classes are far apart, so that tables are hashed.
fn class(index: usize) -> u64 {
    0x1_0000 + 0x138 * index as u64
}

fn object(index: usize) -> [u64; 4] {
    [class(index), 100, 101, 102]
}

extern "C-unwind" fn method<const RESULT: u64>(_: u64, _: u64) -> u64 {
    RESULT
}

extern "C-unwind" fn returns_data(_: u64, data: u64) -> u64 {
    data
}

extern "C-unwind" fn doubles_data(_: u64, data: u64) -> u64 {
    2 * data
}

/// The action for a selector and a class, and what it gives.
fn answer(selector: u64, key: u64) -> (Action, u64) {
    let which = key / 0x138 % 3;
    let methods: [Method; 3] = [method::<200>, method::<201>, method::<202>];
    let call = |index: u64| (Action::call(methods[index as usize] as *const ()), 200 + index);
    match selector {
        FALLBACK => (Action::constant(FELL_BACK), FELL_BACK),
        _ if key == INTEGER => (Action::call(methods[0] as *const ()), 200),
        FIELDS => (Action::field64(8 + 8 * which as i32), 100 + which),
        METHODS => call(which),
        INHERITED => call(0),
        WITH_DATA if which == 0 => (Action::call_with(returns_data as *const (), key), key),
        WITH_DATA => (Action::call_with(doubles_data as *const (), key), 2 * key),
        _ => answer([FIELDS, FIELDS, METHODS][which as usize], key),
    }
}

/// Its sites do not recover, so that no reclaim starts a trial.
fn family() -> Family {
    let resolver = |miss: &mut Miss| answer(miss.selector(), miss.key()).0;
    let key = Key::arg(0).immediate(1, 1, INTEGER).load32(0);
    let family = Engine::new().unwrap().family(key, resolver);
    family.convention(picache::Convention::c().data_in_arg(1)).recovery(false).build().unwrap()
}

fn calling() -> SlotOptions {
    SlotOptions::new().may_call(true)
}

fn reclaim(family: &Family) {
    // SAFETY: there is one thread.
    unsafe { family.engine().reclaim(family.engine().epoch().unwrap()) }.unwrap();
}

/// A site that has met the first `classes` classes. A megamorphic one has them all in its table.
fn warm(family: &Family, selector: u64, classes: usize) -> Site {
    let site = family.site(selector);
    for index in (0..classes).chain(0..classes) {
        site.lookup(class(index));
    }
    site
}

/// A function with a slot, whose fallback is out of line and answers [`FELL_BACK`].
struct Function {
    slot: InlineSlot,
    _call: Attachment,
    code: Code,
}

impl Function {
    fn new(site: &Site, len: usize, options: &SlotOptions) -> Function {
        let layout = SlotCode::new(len, Call::OutOfLine);
        let code = asm::install(site.family().engine(), &layout.bytes).unwrap();
        let slot = site.attach_slot_with(&code, layout.slot, layout.fallback, options).unwrap();
        let _call = site.family().site(FALLBACK).attach(&code, layout.branch).unwrap();
        code.publish().unwrap();
        Function { slot, _call, code }
    }

    /// With a slot of the length that the site asks for.
    fn fitted(site: &Site, options: &SlotOptions) -> Function {
        Function::new(site, site.slot_len(options).unwrap().unwrap(), options)
    }

    fn call(&self, first: u64, second: u64) -> u64 {
        // SAFETY: each test passes arguments that suit its family.
        unsafe { self.code.start().cast::<Method>()(first, second) }
    }

    fn send(&self, index: usize) -> u64 {
        self.call(object(index).as_ptr() as u64, 0)
    }

    /// The classes that the slot itself serves. It must give each of them its own result.
    fn served(&self, selector: u64) -> Vec<usize> {
        let mut served = Vec::from_iter(0..CLASSES);
        served.retain(|&index| self.send(index) != FELL_BACK);
        for &index in &served {
            assert_eq!(self.send(index), answer(selector, class(index)).1, "class {index}");
        }
        served
    }
}

fn first(classes: usize) -> Vec<usize> {
    Vec::from_iter(0..classes)
}

#[test]
fn a_slot_of_the_length_that_a_site_asks_for_serves_all_its_classes_and_a_shorter_one_does_not() {
    for selector in [FIELDS, METHODS, INHERITED, WITH_DATA, MIXED] {
        for classes in [1, 2, 3, 8, 12] {
            let family = family();
            let site = warm(&family, selector, classes);
            let len = site.slot_len(&calling()).unwrap().unwrap();
            let function = Function::new(&site, len, &calling());
            assert_eq!(function.served(selector), first(classes), "{}", site.dump());
            assert_eq!(family.engine().stats().small_slots, 0);

            let shorter = Function::new(&site, (len / 2).next_multiple_of(4), &calling());
            assert!(shorter.served(selector).len() < classes, "{}", site.dump());
            assert_eq!(family.engine().stats().small_slots, 1);
            drop(shorter);
            assert_eq!(family.engine().stats().small_slots, 0);
        }
    }
}

#[test]
fn a_cold_slot_follows_its_site_through_every_state() {
    for selector in [FIELDS, METHODS, WITH_DATA] {
        let family = family();
        let like = answer(selector, class(CLASSES)).0;
        let len = family.cold_slot_len(like, &calling()).unwrap().unwrap();
        let site = family.site(selector);
        assert_eq!(site.slot_len(&calling()).unwrap(), None);
        let function = Function::new(&site, len, &calling());
        for classes in 1..=8 {
            site.lookup(class(classes - 1));
            assert_eq!(function.served(selector), first((classes - 1).max(1)));
            reclaim(&family);
            assert_eq!(function.served(selector), first(classes), "{}", site.dump());
        }
        for index in (0..10).rev() {
            site.lookup(class(index));
            site.lookup(class(index));
        }
        assert_eq!((site.profile().state, function.slot.is_armed()), (SiteState::Hashed, false));
        reclaim(&family);
        assert_eq!(function.served(selector), first(10), "{}", site.dump());
        assert_eq!(family.engine().stats().small_slots, 0);
    }
}

#[test]
fn an_epoch_closes_only_the_slots_that_have_a_better_body() {
    let family = family();
    let site = warm(&family, FIELDS, 1);
    let small = Function::fitted(&site, &SlotOptions::new());
    let large = Function::new(&site, 128, &SlotOptions::new());
    site.lookup(class(1));
    assert_eq!([&small, &large].map(|function| function.served(FIELDS)), [[0], [0]]);

    let epoch = family.engine().epoch().unwrap();
    assert_eq!([small.slot.is_armed(), large.slot.is_armed()], [true, false]);
    site.lookup(class(2));
    assert!(!large.slot.is_armed());
    // SAFETY: there is one thread.
    unsafe { family.engine().reclaim(epoch) }.unwrap();
    assert_eq!((small.served(FIELDS), large.served(FIELDS)), (first(1), first(3)));

    let patches = family.engine().stats().patches;
    reclaim(&family);
    assert_eq!(family.engine().stats().patches, patches);
    assert_eq!(family.engine().stats().small_slots, 1);
}

#[test]
fn a_slot_with_no_room_for_a_probe_keeps_its_case_unless_counts_name_a_hotter() {
    let family = family();
    let site = family.site(FIELDS);
    site.lookup(class(1));
    let function = Function::fitted(&site, &SlotOptions::new());
    site.lookup(class(0));
    site.lookup(class(2));
    reclaim(&family);
    assert_eq!(function.served(FIELDS), [1]);

    site.set_counting(true);
    for index in [2, 0, 2, 1, 2] {
        site.lookup(class(index));
    }
    site.set_counting(false);
    reclaim(&family);
    assert_eq!(function.served(FIELDS), [2]);
}

#[test]
fn losing_one_case_closes_a_probe_but_only_edits_a_megamorphic_sites_table() {
    for (classes, at_once) in [(3, vec![]), (12, Vec::from_iter(1..12))] {
        let family = family();
        let site = warm(&family, METHODS, classes);
        let function = Function::new(&site, 128, &calling());
        family.invalidate(Scope::key(class(0))).unwrap();
        assert_eq!(function.served(METHODS), at_once);
        reclaim(&family);
        assert_eq!(function.served(METHODS), Vec::from_iter(1..classes));
    }
}

#[test]
fn a_slot_that_may_not_call_serves_the_cases_that_need_no_call() {
    let family = family();
    let site = warm(&family, MIXED, 6);
    let is_field = |&index: &usize| answer(MIXED, class(index)).1 < 200;
    let fields = Vec::from_iter((0..6).filter(is_field));
    assert_eq!(Function::fitted(&site, &SlotOptions::new()).served(MIXED), fields);

    let methods = warm(&family, METHODS, 2);
    assert_eq!(methods.slot_len(&SlotOptions::new()).unwrap(), None);
    let like = answer(METHODS, class(0)).0;
    assert_eq!(family.cold_slot_len(like, &SlotOptions::new()).unwrap(), None);
    assert!(!Function::new(&methods, 128, &SlotOptions::new()).slot.is_armed());
    assert_eq!(family.engine().stats().small_slots, 0);
}

#[test]
fn a_probe_serves_objects_and_sends_immediates_to_the_fallback() {
    let family = family();
    for classes in [3, 12] {
        let site = warm(&family, METHODS, classes);
        site.lookup(INTEGER);
        let function = Function::fitted(&site, &calling());
        assert_eq!((function.call(5, 0), function.served(METHODS)), (FELL_BACK, first(classes)));
    }
}

#[test]
fn a_site_asks_for_no_slot_if_a_probe_would_turn_away_half_of_its_cases() {
    let family = family();
    let site = family.site(METHODS);
    site.lookup(INTEGER);
    assert_eq!(Function::fitted(&site, &calling()).call(5, 0), 200);
    site.lookup(class(0));
    assert_eq!(site.slot_len(&calling()).unwrap(), None);

    // An immediate whose handler is its own has a guard.
    let site = warm(&family, FIELDS, 1);
    site.lookup(INTEGER);
    let function = Function::fitted(&site, &calling());
    assert_eq!((function.call(5, 0), function.served(FIELDS)), (200, first(1)));
}

#[test]
fn a_slot_probes_for_two_words() {
    let resolver = |miss: &mut Miss| match miss.selector() {
        FALLBACK => Action::constant(FELL_BACK),
        _ => Action::field64(8 * miss.second_key() as i32),
    };
    let family = Engine::new().unwrap().family(Key::arg(0).load32(0), resolver);
    let family = family.second_selector(Key::arg(1)).build().unwrap();
    for classes in [2, 6] {
        let site = family.site(FIELDS);
        for index in (0..classes).chain(0..classes) {
            for name in [1, 2] {
                site.lookup2(class(index), name);
            }
        }
        let function = Function::fitted(&site, &SlotOptions::new());
        let read = |index, name| function.call(object(index).as_ptr() as u64, name);
        for index in 0..classes {
            assert_eq!([1, 2, 3].map(|name| read(index, name)), [100, 101, FELL_BACK]);
        }
        assert_eq!(read(classes, 1), FELL_BACK);
    }
}

#[test]
fn a_megamorphic_slot_calls_through_the_vms_vtable() {
    let family =
        Engine::new().unwrap().family(Key::arg(0).load64(0), |_| Action::constant(FELL_BACK));
    let family = family.tables(Tables::new().vtable_inline(8)).build().unwrap();
    let vtables =
        [[0, method::<200> as *const () as u64], [0, method::<201> as *const () as u64], [0, 0]];
    let objects = vtables.each_ref().map(|vtable| vtable.as_ptr() as u64);
    let site = family.site_with(METHODS, SiteOptions::new().limit(1).vtable(0)).unwrap();
    site.lookup(objects[0]);
    site.lookup(objects[1]);
    assert_eq!(site.profile().state, SiteState::Vtable);
    assert_eq!(site.slot_len(&SlotOptions::new()).unwrap(), None);
    let function = Function::fitted(&site, &calling());
    let results = objects.each_ref().map(|object| function.call(&raw const *object as u64, 0));
    assert_eq!(results, [200, 201, FELL_BACK]);
}

#[test]
fn a_relocation_rewrites_a_probe_at_once() {
    for classes in [3, 12] {
        let family = family();
        let site = warm(&family, INHERITED, classes);
        let function = Function::new(&site, 128, &calling());
        let moved = |role, word| Some(if role == WordRole::Key { word + 2 * 0x138 } else { word });
        // SAFETY: there is one thread.
        unsafe { family.relocate(moved) }.unwrap();
        assert_eq!(function.served(INHERITED), Vec::from_iter(2..classes + 2));
    }
}

#[test]
fn an_answer_for_every_receiver_has_no_guard_until_its_token_is_invalidated() {
    const NO_OVERRIDE: u64 = 9;
    let family = family();
    let site = family.site(METHODS);
    let for_all = |_: &mut Miss| answer(INHERITED, 0).0.for_every_receiver(NO_OVERRIDE);
    site.lookup_with(class(0), for_all);
    assert_eq!(site.profile().state, SiteState::Bound);
    let exact = Function::fitted(&site, &calling());
    let roomy = Function::new(&site, 128, &calling());
    for function in [&exact, &roomy] {
        assert_eq!((function.served(INHERITED), function.call(0, 0)), (first(CLASSES), 200));
    }

    family.invalidate(Scope::token(NO_OVERRIDE)).unwrap();
    assert_eq!((exact.served(METHODS), roomy.served(METHODS)), (vec![], vec![]));
    site.lookup(class(0));
    // A site that has a case takes such an answer for one key only.
    site.lookup_with(class(1), |_| answer(METHODS, class(1)).0.for_every_receiver(NO_OVERRIDE));
    reclaim(&family);
    assert_eq!(site.profile().state, SiteState::Polymorphic);
    assert_eq!((exact.served(METHODS), roomy.served(METHODS)), (vec![], first(2)));
}

#[test]
fn the_return_addresses_are_the_ends_of_calls_and_of_slots_that_may_call() {
    let family = family();
    let site = family.site(METHODS);
    let layout = SlotCode::new(64, Call::OutOfLine);
    let code = asm::install(family.engine(), &layout.bytes).unwrap();
    let offsets = || {
        let addresses = site.return_addresses().into_iter();
        Vec::from_iter(addresses.map(|address| address.addr() - code.start().addr()))
    };
    let after_call = layout.branch + picache::Sequence::call(0).bytes().len();
    site.entry().unwrap();
    let _call = site.attach(&code, layout.branch).unwrap();
    let attach =
        |options| site.attach_slot_with(&code, layout.slot.clone(), layout.fallback, &options);

    let slot = attach(SlotOptions::new()).unwrap();
    assert_eq!(offsets(), [after_call]);
    drop(slot);
    let _slot = attach(calling()).unwrap();
    assert_eq!(offsets(), [layout.slot.end, after_call]);
}

/// The registers of the first two arguments in the C convention.
fn c_arguments() -> [Register; 2] {
    let numbers = match (cfg!(target_arch = "aarch64"), cfg!(windows)) {
        (true, _) => [0, 1],
        (false, true) => [1, 2],
        (false, false) => [7, 6],
    };
    numbers.map(Register::new)
}

#[test]
fn slots_of_one_site_have_registers_of_their_own() {
    let family = family();
    let field = Value::field_base().plus(Operand::Offset);
    let program = Program::new().store64(&field, 0, Value::arg(1)).returns(0);
    let store = family.handler(&program).unwrap();
    let site = family.site(FIELDS);
    let [first, second] = c_arguments();
    for index in 0..2 {
        site.lookup_with(class(index), |_| store.action(0, 0, 8 + 8 * index as i32));
        let swapped = Function::fitted(&site, &SlotOptions::new().arguments(&[second, first]));
        let shared = Function::fitted(&site, &SlotOptions::new().arguments(&[second, second]));
        let mut receiver = object(index);
        let address = receiver.as_mut_ptr() as u64;
        assert_eq!((swapped.call(55, address), receiver[1 + index]), (0, 55));
        assert_eq!((shared.call(55, address), receiver[1 + index]), (0, address));
    }
    // The handler reads an argument that this slot does not have.
    assert_eq!(site.slot_len(&SlotOptions::new().arguments(&[first])).unwrap(), None);
}

#[test]
fn impossible_options_are_refused_with_the_reason() {
    let family = family();
    let site = warm(&family, FIELDS, 1);
    let [first, second] = c_arguments();
    let new = SlotOptions::new;
    for (options, reason) in [
        (calling().arguments(&[second]), "uses its family's registers"),
        (new().result_in(Register::new(40)), "reserved or does not exist"),
        (new().arguments(&[]), "names no register for the argument"),
        (new().scratch(&[first, second]), "both an argument and scratch"),
        (new().arguments(&[first]).scratch(&[second, second]), "twice"),
        (new().arguments(&[first]).scratch(&[second]), "too few scratch"),
    ] {
        let error = site.slot_len(&options).unwrap_err();
        assert!(matches!(error, Error::InvalidConvention { .. }));
        assert!(error.to_string().contains(reason), "{error}");
    }

    let layout = SlotCode::new(64, Call::Next);
    let code = asm::install(family.engine(), &layout.bytes).unwrap();
    let spare: &[u8] = if cfg!(target_arch = "aarch64") { &[9, 10, 16, 17] } else { &[10] };
    let scratch = Vec::from_iter(spare.iter().copied().map(Register::new).chain([second]));
    let destroys_an_argument = new().arguments(&[first]).scratch(&scratch);
    for options in [calling(), new().arguments(&[second]), destroys_an_argument] {
        let attached = site.attach_slot_with(&code, layout.slot.clone(), layout.fallback, &options);
        assert!(attached.unwrap_err().to_string().contains("must be out of line"));
    }

    let lookups = Engine::builder().build_for_lookups().unwrap();
    let lookups = lookups.family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
    assert!(matches!(lookups.site(1).slot_len(&new()), Err(Error::LookupOnly)));
}

#[test]
fn an_answer_for_every_receiver_says_nothing_of_a_second_word() {
    let resolver = |miss: &mut Miss| Action::constant(miss.second_key()).for_every_receiver(9);
    let family = Engine::new().unwrap().family(Key::arg(0), resolver);
    let site = family.second_selector(Key::arg(1)).build().unwrap().site(1);
    assert_eq!([100, 200].map(|name| site.lookup2(5, name)), [100, 200].map(Action::constant));
}

#[test]
fn a_case_that_was_a_copy_of_an_answer_for_every_receiver_goes_stale_with_that_answer() {
    let resolver = |_: &mut Miss| Action::constant(1).for_every_receiver(9);
    let family = Engine::new().unwrap().family(Key::arg(0), resolver).build().unwrap();
    let site = family.site_with(1, SiteOptions::new().counting(true)).unwrap();
    site.lookup(10);
    site.lookup(20);
    let copy = site.profile().cases.into_iter().find(|case| case.key == 20).unwrap();
    family.invalidate(Scope::key(10)).unwrap();
    site.lookup(20);
    assert!(matches!(family.engine().watch(0).add_case(&site, &copy), Err(Error::StaleCase)));
}

#[test]
fn a_megamorphic_slot_takes_a_hot_case_only_if_that_has_most_of_the_calls() {
    for (calls_of_hottest, served) in [(5, Vec::from_iter(8..12)), (50, vec![0])] {
        let family = family();
        let site = family.site_with(METHODS, SiteOptions::new().counting(true)).unwrap();
        for index in (0..12).chain([0].repeat(calls_of_hottest)) {
            site.lookup(class(index));
        }
        site.reorder();
        site.set_counting(false);
        assert_eq!(Function::fitted(&site, &calling()).served(METHODS), served);
    }
}

#[test]
fn a_cold_slot_has_room_for_keys_that_differ_only_in_their_top_halves() {
    let resolver = |miss: &mut Miss| Action::constant(miss.selector() * (miss.key() >> 32));
    let family = Engine::new().unwrap().family(Key::arg(0), resolver).build().unwrap();
    let site = family.site(1);
    let keys = [1 << 32, 2 << 32, 3 << 32];
    for key in keys {
        site.lookup(key);
    }
    let len = family.cold_slot_len(Action::constant(3), &calling()).unwrap().unwrap();
    let function = Function::new(&site, len, &calling());
    assert_eq!(keys.map(|key| function.call(key, 0)), [1, 2, 3]);
}

#[test]
fn a_slot_is_not_counted_as_small_if_no_longer_one_would_hold_more() {
    let family = family();
    let site = family.site_with(FIELDS, SiteOptions::new().limit(16)).unwrap();
    // Six probes, each for its own handler, take more than the longest slot.
    for index in 0..12 {
        let program = Program::new().returns(Value::from(Operand::First).plus(index as u64 / 2));
        let handler = family.handler(&program).unwrap();
        site.lookup_with(class(index), |_| handler.action(index as u64, 0, 0));
    }
    let function = Function::fitted(&site, &calling());
    assert!(function.slot.is_armed());
    assert_eq!(family.engine().stats().small_slots, 0);
}
