//! The object layouts of real runtimes.

use picache::{Action, Convention, Engine, Key, Register, SiteOptions};
use picache_testkit::port::{Port, Way, heat};

/// Checks that each receiver, passed as `argument`, gets its key by every way and in every state.
fn check(argument: usize, key: Key, receivers: &[(u64, u64)]) {
    let family = Engine::new().unwrap().family(key, |miss| Action::constant(!miss.key()));
    // Windows passes four in registers, so there a convention of our own counts two more before them.
    let skipped = if cfg!(all(machine_code, windows)) && argument >= 4 { 2 } else { 0 };
    let own = Convention::c().arguments(&[6, 7, 1, 2, 8, 9].map(Register::new));
    let family = if skipped > 0 { family.convention(own) } else { family }.build().unwrap();
    for &(receiver, key) in receivers {
        // SAFETY: each test passes receivers that suit its key.
        assert_eq!(unsafe { family.key_of(receiver) }, key, "{receiver:#x}");
    }
    #[cfg(machine_code)]
    for (way, limit) in Way::MACHINE.into_iter().flat_map(|way| [(way, 1), (way, 16)]) {
        let site = family.site_with(way as u64, SiteOptions::new().limit(limit)).unwrap();
        let port = Port::open(&site, way);
        // SAFETY: as above, and every action is a constant.
        let call: extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64 =
            unsafe { port.function.unwrap().cast() };
        let check_one = |&(receiver, key): &(u64, u64)| {
            let mut arguments = [0xbad0; 6];
            arguments[argument - skipped] = receiver;
            let [a, b, c, d, e, f] = arguments;
            assert_eq!(!call(a, b, c, d, e, f), key, "{receiver:#x} by {way:?}");
        };
        receivers.iter().chain(receivers).for_each(check_one);
        heat(|| check_one(&receivers[0]));
        receivers.iter().for_each(check_one);
    }
}

/// An object whose address has three zero bits, as a bare `u64`'s need not on a 32-bit target.
#[repr(C, align(8))]
struct Aligned<T>(T);

fn at<T>(object: &T) -> u64 {
    std::ptr::from_ref(object) as u64
}

const BIG: u64 = 0x7f00_dead_0000;

#[test]
fn hotspot() {
    let (a, b) = ([1, 0xffff_ffff_0000_0c40_u64], [1, 0x8000_1000_u64]);
    check(0, Key::arg(0).null(1).load32(8), &[(at(&a), 0xc40), (0, 1), (at(&b), 0x8000_1000)]);
}

#[test]
fn itanium_and_rust_trait_objects() {
    let (a, b) = (BIG, BIG + 0x40);
    check(0, Key::arg(0).load64(0), &[(at(&a), a), (at(&b), b)]);
    check(1, Key::arg(1), &[(a, a), (b, b), (u64::MAX, u64::MAX), (0, 0)]);
}

fn with_ruby_immediates(key: Key) -> Key {
    let key = key.immediate(1, 1, 11).immediate(3, 2, 12).immediate(0xff, 0x0c, 13);
    key.null(14).immediate(u64::MAX, 4, 15).immediate(u64::MAX, 0x14, 16)
}

const RUBY_IMMEDIATES: [(u64, u64); 7] =
    [(7, 11), (u64::MAX, 11), (0x8002, 12), (0x770c, 13), (0, 14), (4, 15), (0x14, 16)];

#[test]
fn cruby() {
    // A boxed integer has the class of an immediate one.
    let (object, big_integer) = (Aligned([0, BIG]), Aligned([0, 11_u64]));
    let receivers = [&RUBY_IMMEDIATES[..], &[(at(&object), BIG), (at(&big_integer), 11)]].concat();
    check(0, with_ruby_immediates(Key::arg(0)).load64(8), &receivers);
}

#[test]
fn mruby() {
    let object = Aligned(BIG);
    let key = Key::arg(1).null(1).immediate(1, 1, 2).immediate_unless(7, 0, 3).load64(0);
    check(1, key, &[(0, 1), (5, 2), (0x1c, 3), (2, 3), (at(&object), BIG)]);
}

#[test]
fn monoruby() {
    let object = Aligned(99 << 32 | 0xffff_u64);
    let receivers = [&RUBY_IMMEDIATES[..], &[(at(&object), 99)]].concat();
    for argument in 0..6 {
        check(argument, with_ruby_immediates(Key::arg(argument)).load32(4), &receivers);
    }
}

#[test]
fn wren() {
    const NAN: u64 = 0x7ffc << 48;
    const POINTER: u64 = NAN | 1 << 63;
    let object = [0, BIG];
    let key = Key::arg(2)
        .immediate_range(0..=NAN - 1, 1)
        .immediate_range(1 << 63..=POINTER - 1, 1)
        .immediate(u64::MAX, NAN | 1, 2)
        .immediate_range(NAN | 2..=NAN | 3, 3)
        .mask(!POINTER)
        .load64(8);
    let doubles = [0.0, -1.5, f64::NAN, f64::NEG_INFINITY].map(|double: f64| (double.to_bits(), 1));
    let others = [(NAN | 1, 2), (NAN | 2, 3), (NAN | 3, 3), (POINTER | at(&object), BIG)];
    check(2, key, &[doubles, others].concat());
}

#[test]
fn rustpython() {
    let types = [[0_u32, 0, 0, 41], [0, 0, 0, u32::MAX]];
    let objects = types.each_ref().map(|of| [1, at(of)]);
    let receivers = [(at(&objects[0]), 41), (at(&objects[1]), u32::MAX.into())];
    check(3, Key::arg(3).load64(8).load32(12), &receivers);
}

#[test]
fn yksom() {
    let object = BIG;
    let receivers = [(40, 1), (0, 1), (at(&object) + 1, BIG)];
    check(5, Key::arg(5).immediate(3, 0, 1).offset(-1).load64(0), &receivers);
    check(4, Key::arg(4).immediate_unless(3, 1, 1).mask(!3).load64(0), &receivers);
}

#[test]
fn a_class_id_inside_a_header_word() {
    let (a, b) = (0xaaaa_a123_45ff_ffff_u64, 0x5555_5fed_cb00_0000_u64);
    let key = Key::arg(0).load64(0).shift_right(24).mask(0xf_ffff);
    check(0, key, &[(at(&a), 0x1_2345), (at(&b), 0xf_edcb)]);
}

#[test]
#[cfg(machine_code)]
fn fields_count_from_the_untagged_receiver_or_from_their_own_base() {
    let slots = [0, 0x1234_u64];
    let object = [7, at(&slots)];
    let key = || Key::arg(0).mask(!3).load64(0);
    let engine = Engine::new().unwrap();
    let inline = engine.family(key(), |_| Action::field64(8));
    let out_of_line =
        engine.family(key(), |_| Action::field64(8)).field_base(Key::arg(0).offset(-1).load64(8));
    for (family, expected) in [(inline, at(&slots)), (out_of_line, 0x1234)] {
        let site = family.build().unwrap().site(0);
        let port = Port::open(&site, Way::Attached);
        // SAFETY: the tagged object has the class word and both fields.
        assert_eq!([(); 2].map(|()| unsafe { port.call(at(&object) + 1, 0) }), [expected; 2]);
    }
}
