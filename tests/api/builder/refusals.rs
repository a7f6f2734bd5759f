//! What a builder refuses. Each refusal leaves nothing attached.

use picache::{BuiltCode, Engine, Error, Key, Site, SlotOptions};
use picache_testkit::asm::{CALL, Form, NOP, OwnRegisters};
use picache_testkit::numbers;
use picache_testkit::rounds::reclaim;

use super::{Jit, calling, engines, run, slot_function};

/// Offsets that are past the end of any function.
const HUGE: [usize; 5] = [1 << 28, 1 << 32, usize::MAX / 2 + 1, usize::MAX - 3, usize::MAX];

/// Starts a sound function with a call, a slot and a watchpoint, and has `spoil` go on with it. Checks
/// that the refusal leaves nothing behind, and returns it.
#[track_caller]
fn refusal_of(spoil: impl for<'a> Fn(Jit<'a>, &'a Site) -> Result<BuiltCode, Error>) -> Error {
    let [threaded, _] = engines().map(|engine| {
        let site = numbers::adding(&engine, 1).build().unwrap().site(0);
        site.lookup(1);
        let mut jit = Jit::new(&engine);
        jit.call(&site);
        jit.slot(&site, &calling());
        let target = jit.watchpoint(&engine.watch(0));
        jit.bind(target);
        let refusal = spoil(jit, &site).unwrap_err();

        assert_eq!(engine.stats().links, 0, "{refusal}");
        assert!(site.return_addresses().is_empty(), "{refusal}");
        assert!(!site.dump().contains("inline slot"), "{refusal}");
        reclaim(&engine);
        assert_eq!(engine.stats().code_bytes, 0, "{refusal}");
        assert_eq!(run(&slot_function(&site, &calling(), 0), 1), 2);
        refusal
    });
    threaded
}

#[track_caller]
fn assert_says(refusal: Error, words: &str) {
    assert!(refusal.to_string().contains(words), "{refusal}");
}

#[test]
fn bytes_that_were_left_out_or_moved_are_refused() {
    let left_out = refusal_of(|mut jit, site| {
        _ = jit.builder.call(site, 1000);
        jit.asm.nops(2000);
        jit.finish()
    });
    assert!(matches!(left_out, Error::InvalidCode { offset: 1000, .. }), "{left_out}");
    assert_says(left_out, "invalid code at offset 1000: the bytes that the builder gave");

    let moved = refusal_of(|mut jit, site| {
        let slot = jit.builder.slot(site, jit.asm.offset(), &calling()).unwrap();
        jit.asm.nops(1);
        jit.asm.bytes(&slot);
        jit.finish()
    });
    assert_says(moved, "are not there");
}

#[test]
fn fallbacks_that_were_left_out_or_cut_short_are_refused() {
    for is_call_kept in [false, true] {
        let refusal = refusal_of(|mut jit, _| {
            jit.asm.leave();
            let fallbacks = jit.builder.fallbacks(jit.asm.offset()).unwrap();
            if is_call_kept {
                jit.asm.bytes(&fallbacks[..fallbacks.len() - CALL.len()]);
            }
            jit.asm.nops(32);
            jit.finish()
        });
        assert_says(refusal, "are not there");
    }
}

#[test]
fn a_label_must_be_bound_inside_the_function() {
    let of_watchpoint = refusal_of(|mut jit, site| {
        jit.watchpoint(&site.family().engine().watch(1));
        jit.finish()
    });
    assert_says(of_watchpoint, "its label has not been bound");

    let of_another_builder = refusal_of(|mut jit, site| {
        let mut other = site.family().engine().code_builder();
        // It is that builder's first label, and this builder has bound a first label too.
        let label = other.label();
        jit.bind(label);
        jit.asm.bytes(&jit.builder.slot_with_fallback(
            site,
            jit.asm.offset(),
            &calling(),
            label,
        )?);
        jit.finish()
    });
    assert_says(of_another_builder, "its label belongs to another builder");

    let bound_by_mistake = refusal_of(|mut jit, site| {
        let mut other = site.family().engine().code_builder();
        let [_, second_of_other] = [other.label(), other.label()];
        jit.watchpoint(&site.family().engine().watch(1));
        jit.bind(second_of_other);
        jit.finish()
    });
    assert_says(bound_by_mistake, "its label has not been bound");

    // What comes just after the function is the fallback of some slot.
    for past_the_end in [0, NOP.len(), usize::MAX] {
        let refusal = refusal_of(|mut jit, site| {
            let target = jit.watchpoint(&site.family().engine().watch(1));
            jit.asm.leave();
            jit.builder.bind(target, jit.asm.offset().saturating_add(past_the_end));
            jit.builder.finish(&jit.asm.finish())
        });
        assert_says(refusal, "its label is past the end of the function");
    }
}

#[test]
fn two_calls_cannot_have_the_same_bytes() {
    let refusal = refusal_of(|mut jit, site| {
        _ = jit.builder.call(site, jit.asm.offset());
        jit.call(site);
        jit.finish()
    });
    assert!(matches!(refusal, Error::AlreadyAttached { .. }), "{refusal}");
}

#[test]
fn a_site_or_a_watch_of_another_engine_is_refused() {
    let other = Engine::new().unwrap();
    let family = numbers::adding(&other, 1).build().unwrap();
    let of_site = refusal_of(|mut jit, _| {
        jit.asm.bytes(&jit.builder.slot(family.site(0), jit.asm.offset(), &calling())?);
        jit.finish()
    });
    let of_watch = refusal_of(|mut jit, _| {
        let target = jit.watchpoint(&other.watch(0));
        jit.bind(target);
        jit.finish()
    });
    for refusal in [of_site, of_watch] {
        assert!(matches!(refusal, Error::WrongOwner { .. }), "{refusal}");
    }
}

#[test]
fn a_family_with_no_resolver_is_refused() {
    let refusal = refusal_of(|mut jit, site| {
        let family = site.family().engine().family_without_resolver(Key::arg(0)).build()?;
        jit.asm.bytes(&jit.builder.slot(family.site(0), jit.asm.offset(), &calling())?);
        jit.finish()
    });
    assert_eq!(refusal, Error::NoResolver);
}

#[test]
fn huge_offsets_and_lengths_are_refused() {
    for offset in HUGE {
        for kind in 0..5 {
            let refusal = refusal_of(|mut jit, site| {
                let label = jit.builder.label();
                jit.bind(label);
                let builder = &mut jit.builder;
                let _bytes = match kind {
                    0 => builder.call(site, offset),
                    1 => builder.tail_call(site, offset),
                    2 => builder.slot(site, offset, &calling())?,
                    3 => builder.watchpoint(&site.family().engine().watch(1), offset, label),
                    _ => builder.fallbacks(offset)?,
                };
                jit.finish()
            });
            assert!(matches!(refusal, Error::InvalidCode { .. }), "{refusal}");
        }
        let refusal = refusal_of(|jit, _| jit.builder.finish_with(offset, |_, _| unreachable!()));
        assert!(matches!(refusal, Error::InvalidCode { .. } | Error::OutOfRange { .. }));
    }
}

#[test]
fn an_empty_function_is_refused() {
    let refusal = Engine::new().unwrap().code_builder().finish(&[]).unwrap_err();
    assert!(matches!(refusal, Error::OutOfRange { value: 0, .. }), "{refusal}");
}

#[test]
fn refused_options_leave_the_builder_as_it_was() {
    let engine = Engine::new().unwrap();
    let site = numbers::adding(&engine, 1).build().unwrap().site(0);
    let own = Form::Own(OwnRegisters::choose(|_| 0)).options();
    let mut jit = Jit::new(&engine);
    let label = jit.builder.label();
    assert_says(jit.builder.slot(&site, 0, &own).unwrap_err(), "needs a fallback of the VM's");
    for impossible in [own.may_call(true), SlotOptions::new().scratch(&[])] {
        let refusal = jit.builder.slot_with_fallback(&site, 0, &impossible, label).unwrap_err();
        assert_eq!(Err(refusal), site.slot_len(&impossible));
    }
    jit.call(&site);
    assert_eq!(run(&jit.finish().unwrap(), 1), 2);
}

#[test]
fn an_engine_for_lookups_says_why_it_builds_nothing() {
    let engine = Engine::for_lookups().unwrap();
    let site = numbers::adding(&engine, 1).build().unwrap().site(0);
    let why = engine.patching().unwrap_err();
    let mut jit = Jit::new(&engine);
    assert_eq!(jit.builder.slot(&site, 0, &calling()).unwrap_err(), why);
    jit.call(&site);
    jit.asm.bytes(&jit.builder.tail_call(&site, jit.asm.offset()));
    assert_eq!(jit.finish().unwrap_err(), why);
}

#[cfg(target_arch = "aarch64")]
#[test]
fn an_instruction_that_is_not_aligned_is_refused() {
    for has_slot in [false, true] {
        let refusal = refusal_of(|mut jit, site| {
            jit.asm.bytes(&[0]);
            match has_slot {
                true => jit.slot(site, &calling()),
                false => jit.call(site),
            }
            jit.finish()
        });
        assert!(matches!(refusal, Error::NotACall { .. } | Error::InvalidCode { .. }), "{refusal}");
    }
}
