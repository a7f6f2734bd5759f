//! A target with no machine code: whatever needs some is refused, and says why.

use picache::{CodeWriter, Engine, Error};
use picache_testkit::world::{SELECTOR, World};

#[test]
fn every_way_to_machine_code_is_refused() {
    let world = World::new();
    let (site, refused) = (world.family.site(SELECTOR), Some(Error::UnsupportedPlatform));
    assert_eq!(world.engine.patching().err(), refused);
    assert_eq!(world.engine.allocate(16).err(), refused);
    assert_eq!(site.entry().err(), refused);
    let (bytes, writer) = ([0_u8; 16], CodeWriter::new(|_| unreachable!("nothing is attached")));
    // SAFETY: the bytes are readable, and nothing runs them.
    unsafe {
        assert_eq!(site.attach_foreign(bytes.as_ptr(), &writer).err(), refused);
        assert_eq!(world.engine.publish(bytes.as_ptr(), bytes.len()).err(), refused);
    }
    assert_eq!(site.lookup(world.key(3)), world.heap.action(3));
}

#[test]
#[cfg(backend = "none")]
fn an_isa_with_no_backend_is_given_no_other_isas_instructions() {
    use picache::{Code, Sequence};

    let family = World::new().family;
    let tail = Sequence::tail_call_for(&family, 0);
    for sequence in [Sequence::call(3), tail, Sequence::gate(1)] {
        assert_eq!((sequence.bytes(), sequence.branch_offset()), (&[][..], 0));
    }
    assert_eq!(Code::landing_pad(), []);
}

#[test]
#[cfg(backend = "none")]
fn an_isa_with_no_backend_takes_the_conventions_of_both_backends() {
    use picache::{Action, Convention, Key, Register};

    let registers = |numbers: &[u8]| Vec::from_iter(numbers.iter().copied().map(Register::new));
    let x86_64 = Convention::c().arguments(&registers(&[7, 6])).scratch(&registers(&[10, 11]));
    let aarch64 = Convention::c().scratch(&registers(&[9, 10, 11, 16, 17]));
    for (convention, argument) in [(x86_64, 1), (aarch64.tag_in(Register::new(28), 1), 7)] {
        let family = Engine::new().unwrap().family(Key::arg(argument), |_| Action::constant(5));
        let site = family.convention(convention).build().unwrap().site(SELECTOR);
        assert_eq!(site.lookup(1), Action::constant(5));
    }
}
