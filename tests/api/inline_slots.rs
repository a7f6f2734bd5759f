//! Inline slots. An object is its class, and then its fields.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use picache::{
    Action, Engine, Error, Family, Key, Operand, Program, Scope, Sequence, Site, SiteOptions,
    SiteState, Value,
};
use picache_testkit::asm::{self, Call, SlotCode};
use picache_testkit::block::Memory;
use picache_testkit::gates::{Inlined, SETTINGS, Setting};

/// What the fallback answers, in the tests that tell it from the slot.
const FELL_BACK: u64 = 0xfa11;
static OBJECTS: [[u64; 3]; 2] = [[1, 11, 12], [2, 21, 22]];

struct Vm {
    family: Family,
    offset: Arc<AtomicI32>,
    len: usize,
}

impl Vm {
    /// Selector 0 is the fallback's, and any other is the field at `offset`.
    fn new() -> Vm {
        let offset = Arc::new(AtomicI32::new(8));
        let current = Arc::clone(&offset);
        let family = Engine::new().unwrap().family(Key::arg(0).load64(0), move |miss| {
            match miss.selector() {
                0 => Action::constant(FELL_BACK),
                _ => Action::field64(current.load(Ordering::Relaxed)),
            }
        });
        let family = family.build().unwrap();
        Vm { len: family.slot_len(2, 0, Action::field64(16)).unwrap(), family, offset }
    }

    fn inline(&self, site: &Site, setting: Setting) -> Inlined {
        Inlined::with_fallback(site, &self.family.site(0), self.len, setting)
    }

    fn redefine(&self, offset: i32) {
        self.offset.store(offset, Ordering::Relaxed);
        self.family.invalidate(Scope::selector(1)).unwrap();
    }

    fn reclaim(&self) {
        // SAFETY: there is one thread.
        unsafe { self.family.engine().reclaim(self.family.engine().epoch().unwrap()) }.unwrap();
    }
}

fn both(code: &Inlined) -> [u64; 2] {
    // SAFETY: the objects have a class and two fields.
    OBJECTS.each_ref().map(|it| unsafe { code.call(it.as_ptr() as u64, 0) })
}

#[test]
fn a_slot_holds_its_sites_only_case() {
    for setting in SETTINGS {
        let vm = Vm::new();
        let site = vm.family.site(1);
        let early = vm.inline(&site, setting);
        assert_eq!((early.is_armed(), both(&early)), (false, [FELL_BACK; 2]));
        site.lookup(1);
        for code in [&early, &vm.inline(&site, setting)] {
            assert_eq!((code.is_armed(), both(code)), (true, [11, FELL_BACK]), "{}", site.dump());
        }
        assert!(site.dump().contains("inline slot, armed"));
        site.set_counting(true);
        assert_eq!(both(&early), [FELL_BACK; 2]);
        site.set_counting(false);
        assert_eq!(both(&early), [11, FELL_BACK]);
        site.lookup(2);
        assert_eq!((early.is_armed(), both(&early)), (true, [11, FELL_BACK]));
        vm.family.invalidate(Scope::key(2)).unwrap();
        assert_eq!(both(&early), [11, FELL_BACK]);
        vm.family.invalidate(Scope::key(1)).unwrap();
        assert_eq!((early.is_armed(), both(&early)), (false, [FELL_BACK; 2]));
        let dump = site.dump();
        assert!(dump.contains("inline slot, closed") && !dump.contains("cmp"), "{dump}");
    }
}

#[test]
fn its_own_fallback_arms_it_and_serves_every_state() {
    for setting in SETTINGS {
        let vm = Vm::new();
        let site = vm.family.site_with(1, SiteOptions::new().limit(1)).unwrap();
        let code = Inlined::new(&site, vm.len, setting);
        // SAFETY: the object has a class and a field.
        let result = unsafe { code.call(OBJECTS[0].as_ptr() as u64, 0) };
        assert_eq!((result, code.is_armed()), (11, true));
        assert_eq!((both(&code), site.profile().state), ([11, 21], SiteState::Hashed));
        vm.reclaim();
        assert_eq!((both(&code), code.is_armed()), ([11, 21], false));
    }
}

#[test]
fn another_body_waits_for_a_grace_period() {
    for setting in SETTINGS {
        let vm = Vm::new();
        let site = vm.family.site(1);
        let code = vm.inline(&site, setting);
        site.lookup(1);
        let too_early = vm.family.engine().epoch().unwrap();
        vm.redefine(16);
        site.lookup(1);
        // SAFETY: there is one thread.
        unsafe { vm.family.engine().reclaim(too_early) }.unwrap();
        assert_eq!(both(&code), [FELL_BACK; 2]);
        vm.reclaim();
        assert_eq!(both(&code), [12, FELL_BACK]);

        vm.redefine(8);
        vm.reclaim();
        site.lookup(2);
        assert_eq!(both(&code), [FELL_BACK, 21]);
        vm.family.replace(Action::field64(8), Action::field64(16)).unwrap();
        assert_eq!(both(&code), [FELL_BACK; 2]);
        vm.reclaim();
        assert_eq!(both(&code), [FELL_BACK, 22]);
    }
}

#[test]
fn a_slot_that_is_of_no_use_can_be_armed_again() {
    for setting in SETTINGS {
        let vm = Vm::new();
        let site = vm.family.site_with(1, SiteOptions::new().limit(1)).unwrap();
        let code = Inlined::new(&site, vm.len, setting);
        assert_eq!(both(&code), [11, 21]);
        vm.reclaim();
        // It now leads into a call that comes next, with no jump.
        let glides = cfg!(target_arch = "x86_64") && setting.1 == Call::Next;
        // SAFETY: the gate is readable.
        let opcode = unsafe { *code.start.as_ptr().add(code.layout.slot.start) };
        assert!(!cfg!(target_arch = "x86_64") || (opcode != 0xe9) == glides);
        assert_eq!((both(&code), code.is_armed()), ([11, 21], false));
        vm.redefine(16);
        site.reset().unwrap();
        site.lookup(2);
        assert_eq!(code.is_armed(), !glides);
        vm.reclaim();
        assert_eq!((code.is_armed(), both(&code)), (true, [12, 22]));
    }
}

#[test]
fn the_length_asked_for_holds_any_case_with_shorter_numbers() {
    let (vm, mut random) = (Vm::new(), fastrand::Rng::with_seed(1));
    for bits in [7, 12, 16, 31, 32, 48, 63].into_iter().cycle().take(200) {
        let largest = (1 << bits) - 1;
        let len = vm.family.slot_len(largest, 0, Action::constant(largest)).unwrap();
        let site = vm.family.site(1);
        site.lookup_with(random.u64(..=largest), |_| Action::constant(random.u64(..=largest)));
        assert!(
            Inlined::new(&site, len, SETTINGS[random.usize(..2)]).is_armed(),
            "{}",
            site.dump()
        );
    }
}

#[test]
fn the_length_asked_for_holds_an_immediates_key_in_either_word() {
    // The guard for a class tests for all three tags at once. That for one of them cannot.
    let tagged = |argument| {
        Key::arg(argument).immediate(7, 4, 3).immediate(3, 2, 2).immediate(1, 1, 1).load64(0)
    };
    let family = Engine::new().unwrap().family(tagged(0), |_| Action::constant(5));
    let family = family.second_key(tagged(1)).build().unwrap();
    let len = family.slot_len(100, 100, Action::constant(5)).unwrap();
    for first in [1, 2, 3, 100] {
        for second in [1, 2, 3, 100] {
            let site = family.site(1);
            site.lookup2(first, second);
            for setting in SETTINGS {
                assert!(Inlined::new(&site, len, setting).is_armed(), "{first} and {second}");
            }
        }
    }
}

#[test]
fn a_handler_with_too_many_forms_to_measure_gets_the_longest_slot() {
    let vm = Vm::new();
    let place = Value::field_base().plus(Operand::Offset);
    let mut program = Program::new();
    for index in 0..4 {
        let value = Value::from(Operand::First).plus(index as u64 + 1).plus(Operand::Second);
        program = program.store64(&place, 8 * index, value);
    }
    let handler = vm.family.handler(&program).unwrap();
    let len = vm.family.slot_len(u64::MAX, 0, handler.action(u64::MAX, u64::MAX, i32::MAX));
    assert_eq!(len, Some(256));
    let site = vm.family.site(1);
    site.lookup_with(1, |_| handler.action(1 << 40, 3, 8));
    assert!(Inlined::new(&site, 256, SETTINGS[0]).is_armed());
}

#[test]
fn covering_immediates_makes_a_slot_little_longer() {
    const INTEGER: u64 = 0xfffe << 48;
    const OBJECT: u64 = 0xffff << 48;
    let len = |key: Key| {
        let key = key.mask(!OBJECT).load32(0);
        let family = Engine::new().unwrap().family(key, |_| Action::constant(0)).build().unwrap();
        family.slot_len(0xffff, 0, Action::field64(512)).unwrap()
    };
    // The keys of these immediates have more bits than were asked about, so they are not covered.
    let numbers = |double, integer| {
        Key::arg(0).immediate_range(0..=INTEGER - 1, double).immediate(OBJECT, INTEGER, integer)
    };
    let for_classes = len(numbers(1 << 20, 1 << 21));
    assert!(len(numbers(1, 2)) <= for_classes + 4, "{for_classes} bytes are enough for classes");
}

#[test]
fn a_short_slot_loads_a_field_of_a_pointer_whose_tag_is_its_key() {
    const TAG: u64 = 0xffff << 48;
    const PAIR: u64 = 1;
    let tagged = |tag: u64| tag << 48 | &raw const *Box::leak(Box::new([0, tag])) as u64;
    // Pairs have one tag or two, and the tag of strings lies between those.
    for pair_tags in [&[0xfffa][..], &[0xfffc, 0xfffa]] {
        let mut key = Key::arg(0).immediate(TAG, 0xfffb << 48, 2);
        for &tag in pair_tags {
            key = key.immediate(TAG, tag << 48, PAIR);
        }
        let resolver = |miss: &mut picache::Miss<'_>| match miss.selector() {
            0 => Action::constant(0),
            _ => Action::field64(8),
        };
        let family = Engine::new().unwrap().family(key.mask(!TAG).load32(0), resolver);
        let family = family.build().unwrap();
        let (by_slot, by_call) = (family.site(1), family.site(0));
        by_slot.lookup(PAIR);
        let len = family.slot_len(PAIR, 0, Action::field64(8)).unwrap();
        let code = Inlined::with_fallback(&by_slot, &by_call, len, (Memory::Ours, Call::OutOfLine));
        for tag in [0xfffa, 0xfffb, 0xfffc, 0xffff] {
            let expected = if pair_tags.contains(&tag) { tag } else { 0 };
            // SAFETY: under its tag, the receiver points to two words.
            assert_eq!(unsafe { code.call(tagged(tag), 0) }, expected, "{}", by_slot.dump());
        }
    }
}

#[test]
fn an_object_with_an_immediates_key_takes_the_call_only_if_the_slot_is_short() {
    const INTEGER: u64 = 1;
    let key = Key::arg(0).immediate(7, 4, 3).immediate(3, 2, 2).immediate(1, 1, INTEGER).load64(0);
    let resolver = |miss: &mut picache::Miss<'_>| Action::constant(miss.selector());
    let family = Engine::new().unwrap().family(key, resolver).build().unwrap();
    let (by_slot, by_call) = (family.site(10), family.site(20));
    by_slot.lookup(INTEGER);
    let boxed_integer = &raw const *Box::leak(Box::new(INTEGER)) as u64;

    let short = family.slot_len(INTEGER, 0, Action::constant(10)).unwrap();
    for (len, for_object) in [(short, 20), (128, 10)] {
        let setting = (Memory::Ours, Call::OutOfLine);
        let code = Inlined::with_fallback(&by_slot, &by_call, len, setting);
        // SAFETY: the key loads only the boxed integer's class.
        let results = [5, boxed_integer, 2, 4].map(|receiver| unsafe { code.call(receiver, 0) });
        assert_eq!(results, [10, for_object, 20, 20], "{}", by_slot.dump());
    }
}

#[test]
fn a_bound_sites_slot_has_no_guard() {
    let vm = Vm::new();
    let site = vm.family.site_with(1, SiteOptions::new().bound()).unwrap();
    site.lookup(1);
    assert_eq!(both(&vm.inline(&site, SETTINGS[0])), [11, 21]);
}

#[test]
fn a_slot_of_any_length_is_right_and_one_of_the_length_asked_for_is_armed() {
    let family =
        Engine::new().unwrap().family(Key::arg(0).load64(0), |_| Action::constant(FELL_BACK));
    let family = family.second_selector(Key::arg(1)).build().unwrap();
    let sum =
        Value::field_base().load64(8).plus(Value::field_base().load64(16)).plus(Operand::First);
    let action = family.handler(&Program::new().returns(sum)).unwrap().action(1 << 40, 0, 0);
    let (site, least) = (family.site(1), family.slot_len(1, 0, action).unwrap());
    site.lookup2_with(1, 0, |_| action);
    let lengths = (Sequence::gate(0).bytes().len()..=252).step_by(asm::NOP.len());
    for (len, setting) in lengths.flat_map(|len| [(len, SETTINGS[0]), (len, SETTINGS[1])]) {
        let code = Inlined::with_fallback(&site, &family.site(0), len, setting);
        assert!(if code.is_armed() { len > least / 2 } else { len < least });
        assert_eq!(
            both(&code),
            [if code.is_armed() { 23 + (1 << 40) } else { FELL_BACK }, FELL_BACK]
        );
        // SAFETY: the object has a class and two fields.
        assert_eq!(unsafe { code.call(OBJECTS[0].as_ptr() as u64, 1) }, FELL_BACK);
    }
}

#[test]
fn a_case_that_jumps_is_left_to_the_call() {
    let vm = Vm::new();
    let (site, call) = (vm.family.site(1), Action::call(both as *const ()));
    site.lookup_with(1, |_| call);
    assert_eq!(vm.family.slot_len(1, 0, call), None);
    assert!(!Inlined::new(&site, 256, SETTINGS[0]).is_armed());
}

#[test]
fn a_slot_outlives_its_sites_handle_and_is_closed_by_any_ending() {
    let vm = Vm::new();
    for drops_code in [false, true] {
        let site = vm.family.site(1);
        site.lookup(1);
        let (mut code, id) = (vm.inline(&site, SETTINGS[0]), site.id());
        drop(site);
        assert_eq!(both(&code), [11, FELL_BACK]);
        match drops_code {
            true => code.code = None,
            false => code.slot = None,
        }
        assert_eq!((code.is_armed(), both(&code)), (false, [FELL_BACK; 2]));
        assert_eq!(vm.family.engine().stats().sites(SiteState::Monomorphic), 0);
        let site_at =
            |offset| vm.family.engine().faulting_slot(code.start.addr() + offset).map(|it| it.site);
        let std::ops::Range { start, end } = code.layout.slot;
        assert_eq!([start - 1, start, end - 1, end].map(site_at), [None, Some(id), Some(id), None]);
        vm.reclaim();
        assert_eq!(site_at(start), None);
    }
}

#[test]
fn an_impossible_slot_is_refused_and_changes_nothing() {
    let vm = Vm::new();
    let (site, engine) = (vm.family.site(1), vm.family.engine());
    site.lookup(1);
    let SlotCode { bytes, slot, fallback, branch } = SlotCode::new(vm.len, Call::OutOfLine);
    let mut code = asm::install(engine, &[&bytes[..], &asm::NOP.repeat(300)].concat()).unwrap();
    let refusal =
        |range, fallback| site.attach_slot(&code, range, fallback).unwrap_err().to_string();
    let call = site.attach(&code, branch).unwrap();
    for (error, reason) in [
        (refusal(slot.start..slot.start + 260, 0), "must be from"),
        (refusal(slot.start..slot.start + 1, 0), "must be from"),
        (refusal(slot.clone(), 1 << 20), "must be from"),
        (refusal(0..8, fallback), "not a direct jump"),
        (refusal(slot.clone(), slot.start), "to itself"),
        (refusal(slot.clone(), slot.end), "not a direct call"),
        (refusal(slot.start..bytes.len(), 0), "already attached"),
    ] {
        assert!(error.contains(reason), "{error}");
    }
    assert!(Sequence::slot(0, 260).is_err());
    let elsewhere = asm::install(&Engine::new().unwrap(), &bytes).unwrap();
    assert!(matches!(
        site.attach_slot(&elsewhere, slot.clone(), fallback),
        Err(Error::WrongOwner { .. })
    ));

    let inline = site.attach_slot(&code, slot.clone(), fallback).unwrap();
    let taken = [
        site.attach_slot(&code, slot.clone(), fallback).err(),
        engine.watch(0).attach(&code, slot.start, code.start()).err(),
        code.write(slot.end - 1, &[0]).err(),
    ];
    assert!(taken.iter().all(|it| matches!(it, Some(Error::AlreadyAttached { .. }))), "{taken:?}");
    drop((inline, call));
    code.write(0, &bytes).unwrap();
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_gate_that_could_tear_is_refused() {
    let (vm, jump) = (Vm::new(), Sequence::gate(0));
    for offset in 0..16 {
        let code = asm::install(
            vm.family.engine(),
            &[&asm::NOP.repeat(offset), jump.bytes(), asm::NOP, asm::RETURN].concat(),
        )
        .unwrap();
        let attached = vm.family.site(1).attach_slot(&code, offset..offset + 5, offset + 6);
        assert_eq!(attached.is_ok(), offset % 8 <= 4);
        assert_eq!(Sequence::gate(offset).branch_offset() == 0, attached.is_ok());
    }
}
