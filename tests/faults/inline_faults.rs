//! A fault in an inline slot or a handler: what the signal handler learns, and what is left intact.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use picache::{
    Action, Engine, Key, Operand, Program, Site, SiteOptions, SiteState, SlotFault, Value,
};
use picache_testkit::asm::{ARGUMENTS, Form, OwnRegisters};
use picache_testkit::block::MEMORIES;
use picache_testkit::gates::{Inlined, SETTINGS};
use picache_testkit::grid::each_calling_slot;
use picache_testkit::port::{Port, Way};
use picache_testkit::world;

use crate::process::isolated;

static ENGINE: OnceLock<Engine> = OnceLock::new();

/// What the signal handler found: the slot if it was in one, and the first two arguments.
type Fault = (Option<SlotFault>, [u64; 2]);

thread_local! {
    static FAULT: Cell<Option<Fault>> = const { Cell::new(None) };
    /// The receiver that the signal handler puts in place of null, before it tries again.
    static SUBSTITUTE: Cell<u64> = const { Cell::new(0) };
}

/// The program counter, the stack pointer, the first two arguments and the link register.
#[cfg(target_arch = "x86_64")]
fn registers(context: &mut libc::mcontext_t) -> ([&mut i64; 4], usize) {
    let numbers = [libc::REG_RIP, libc::REG_RSP, libc::REG_RDI, libc::REG_RSI];
    (context.gregs.get_disjoint_mut(numbers.map(|it| it as usize)).unwrap(), 0)
}

#[cfg(target_arch = "aarch64")]
fn registers(context: &mut libc::mcontext_t) -> ([&mut u64; 4], usize) {
    let (link, [first, second, ..]) = (context.regs[30] as usize, &mut context.regs);
    ([&mut context.pc, &mut context.sp, first, second], link)
}

/// From a slot it goes on to the fallback, and from a stub it returns.
extern "C" fn on_fault(_: i32, _: *mut libc::siginfo_t, context: &mut libc::ucontext_t) {
    let ([pc, sp, first, second], link) = registers(&mut context.uc_mcontext);
    let slot = ENGINE.wait().faulting_slot(*pc as usize);
    FAULT.set(Some((slot, [*first as u64, *second as u64])));
    // SAFETY: these are the registers of this thread, which is stopped at a fault.
    match (slot, unsafe { ENGINE.wait().faulting_caller(*pc as usize, *sp as usize, link) }) {
        (Some(slot), None) => (*pc, *first) = (slot.fallback.addr() as _, SUBSTITUTE.get() as _),
        (None, Some(caller)) => {
            (*pc, *sp) = (caller.return_address as _, caller.stack_pointer as _)
        }
        _ => std::process::abort(),
    }
}

fn engine_with_handler() -> Engine {
    // SAFETY: the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut()), 0);
    }
    ENGINE.get_or_init(|| Engine::new().unwrap()).clone()
}

#[test]
fn a_fault_in_a_slot_names_its_site() {
    isolated(|| {
        let engine = engine_with_handler();
        let object = [1_u64, 11];
        SUBSTITUTE.set(object.as_ptr() as u64);
        let family = engine.family(Key::arg(0).load64(0), |_| Action::field64(8)).build().unwrap();
        let len = family.slot_len(1, 0, Action::field64(8)).unwrap();
        // It is the guard that faults, or at a bound site the field's load.
        let kinds = [SiteOptions::new(), SiteOptions::new().bound()];
        let all =
            (0..200).zip(SETTINGS.iter().flat_map(|&it| kinds.map(|kind| (it, kind))).cycle());
        let inlined = all.map(|(word, (setting, options))| {
            let site = family.site_with(1, options.user_word(word)).unwrap();
            site.lookup(1);
            (site.id(), word, Inlined::new(&site, len, setting))
        });
        for (id, word, code) in Vec::from_iter(inlined) {
            // SAFETY: the signal handler replaces the receiver.
            assert_eq!(unsafe { code.call(0, 77) }, 11);
            let (slot, arguments) = FAULT.take().unwrap();
            assert_eq!(
                (slot.map(|it| (it.site, it.user_word)), arguments),
                (Some((id, word)), [0, 77])
            );
        }
    });
}

/// Calls a function from `Inlined::fitted` with null, for which the signal handler puts `receiver`.
#[track_caller]
fn assert_null_reaches_fallback(site: &Site, code: &Inlined, receiver: u64, result: u64) {
    SUBSTITUTE.set(receiver);
    // SAFETY: the signal handler replaces the receiver.
    assert_eq!(unsafe { code.call_and_tell(0) }, (result, false), "{}", site.dump());
    let (slot, [first, _]) = FAULT.take().expect("a fault");
    let fallback = code.start.addr() + code.layout.fallback;
    assert_eq!(
        (slot.map(|it| (it.site, it.fallback.addr())), first),
        (Some((site.id(), fallback)), 0)
    );
}

#[test]
fn a_null_receiver_in_a_probe_can_take_the_fallback() {
    isolated(|| {
        let engine = engine_with_handler();
        let mut random = fastrand::Rng::with_seed(1);
        // The signal handler knows the receiver by its usual register. The other registers move.
        let own = std::iter::repeat_with(|| OwnRegisters::choose(|end| random.usize(..end)));
        let own = own.filter(|own| own.arguments[0] == ARGUMENTS[0]).take(4).map(Form::Own);
        let forms = Vec::from_iter(own.chain([Form::Plain, Form::Calling]));
        let objects = [1001_u64, 2002, 3003].map(|key| [key, key + 1, key + 2]);
        let field = |key: u64| 1 + key as usize % 2;
        let family = engine.family(Key::arg(0).load64(0), move |miss| {
            Action::field64(8 * field(miss.key()) as i32)
        });
        let family = family.build().unwrap();
        for (limit, state) in [(4, SiteState::Polymorphic), (1, SiteState::Hashed)] {
            let site = family.site_with(1, SiteOptions::new().limit(limit)).unwrap();
            for object in objects.iter().chain(&objects) {
                site.lookup(object[0]);
            }
            assert_eq!(site.profile().state, state);
            for (form, memory) in forms.iter().flat_map(|form| MEMORIES.map(|it| (form, it))) {
                let code = Inlined::fitted(&site, form.clone(), memory);
                for object in &objects {
                    let result = object[field(object[0])];
                    assert_null_reaches_fallback(&site, &code, object.as_ptr() as u64, result);
                }
            }
        }
    });
}

#[test]
fn a_null_receiver_in_a_calling_slot_can_take_the_fallback() {
    isolated(|| {
        let run = world::run as *const () as u64;
        each_calling_slot(&engine_with_handler(), run, |world, site, code, class| {
            if site.profile().state == SiteState::Bound {
                // SAFETY: with no guard, neither the slot nor the method reads the receiver.
                assert_eq!(unsafe { code.call_and_tell(0) }, (0, true));
                assert_eq!(FAULT.take(), None);
            } else {
                assert_null_reaches_fallback(site, code, world.receiver(class), class as u64);
            }
        });
    });
}

#[test]
fn a_handler_that_faults_has_stored_and_set_nothing() {
    extern "C" fn barrier(_: u64, _: u64) -> u64 {
        5
    }
    isolated(|| {
        let (engine, card) = (engine_with_handler(), Cell::new(0_u8));
        let field = Value::field_base().plus(Operand::Offset);
        let ending = |program: Program| {
            let marked = program.store8(card.as_ptr() as u64, 0, 1);
            marked
                .set_arg(0, Value::arg(1))
                .set_arg(1, Operand::First)
                .jumps_to(barrier as *const () as u64)
        };
        // The receiver is first used by a store, or by a load whose value is needed only later.
        let stores = Program::new().store64(&field, 0, Value::arg(1));
        let loads = Program::new().store8(card.as_ptr() as u64, 0, 2).set_arg(2, field.load64(0));
        for program in [stores, loads].map(ending) {
            let handler = Arc::new(OnceLock::<picache::Handler>::new());
            let known = Arc::clone(&handler);
            // Null has a key, so it is the handler that faults.
            let family = engine.family(Key::arg(0).null(0).load64(0), move |miss| {
                known.wait().action(miss.key(), 0, 8 + 8 * (miss.key() % 2) as i32)
            });
            let family = family.build().unwrap();
            handler.set(family.handler(&program).unwrap()).unwrap();
            let (plain, one_case) = (SiteOptions::new(), SiteOptions::new().limit(1));
            let states = [(plain, 0), (plain, 3), (one_case, 3), (plain.bound(), 0)];
            for (way, (options, classes)) in
                Way::MACHINE.into_iter().flat_map(|way| states.map(|it| (way, it)))
            {
                let site = family.site_with(1, options).unwrap();
                (1..=classes).for_each(|key| _ = site.lookup(key));
                let port = Port::open(&site, way);
                for _miss_then_hit in 0..3 {
                    // SAFETY: the signal handler returns from the call.
                    unsafe { port.call(0, 77) };
                    assert_eq!((FAULT.take(), card.get()), (Some((None, [0, 77])), 0));
                }
                // SAFETY: the object has a key and two fields.
                assert_eq!(unsafe { port.call([1_u64, 0, 0].as_mut_ptr() as u64, 0) }, 5);
                assert_eq!(card.take(), 1);
            }
        }
    });
}
