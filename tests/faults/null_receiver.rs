//! Implicit null checks: a load faults in a stub, and a signal handler resumes the caller.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use picache::{Action, Engine, Key, SiteOptions, SiteState};
use picache_testkit::asm;
use picache_testkit::port::{Port, Way, heat, is_cold};
use picache_testkit::world::{SELECTOR, STAGES, World};

use crate::process::{Child, isolated};

/// What a call returns when the handler has resumed it.
const CAUGHT: u64 = 0xdead;

static ENGINE: OnceLock<Engine> = OnceLock::new();
static FAULTS: AtomicUsize = AtomicUsize::new(0);

/// The program counter, the stack pointer and the result register, and the link register's value.
#[cfg(target_arch = "x86_64")]
pub fn registers(context: &mut libc::mcontext_t) -> ([&mut i64; 3], usize) {
    let numbers = [libc::REG_RIP, libc::REG_RSP, libc::REG_RAX].map(|number| number as usize);
    (context.gregs.get_disjoint_mut(numbers).unwrap(), 0)
}

#[cfg(target_arch = "aarch64")]
pub fn registers(context: &mut libc::mcontext_t) -> ([&mut u64; 3], usize) {
    let link = context.regs[30] as usize;
    ([&mut context.pc, &mut context.sp, &mut context.regs[0]], link)
}

extern "C" fn on_fault(_: i32, _: *mut libc::siginfo_t, context: &mut libc::ucontext_t) {
    let ([pc, sp, result], link) = registers(&mut context.uc_mcontext);
    // SAFETY: these are the registers of this thread, which is stopped at a fault.
    match unsafe { ENGINE.wait().faulting_caller(*pc as usize, *sp as usize, link) } {
        Some(caller) => {
            (*pc, *sp) = (caller.return_address as _, caller.stack_pointer as _);
            *result = CAUGHT as _;
            FAULTS.fetch_add(1, Ordering::Relaxed);
        }
        None => std::process::abort(),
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

#[track_caller]
fn assert_null_is_caught(port: &Port<'_>) {
    let faults = FAULTS.load(Ordering::Relaxed);
    // SAFETY: the handler returns from the call that faults.
    assert_eq!(unsafe { port.call(0, 0) }, CAUGHT, "{}", port.site.dump());
    assert_eq!(FAULTS.load(Ordering::Relaxed), faults + 1);
}

#[test]
fn faults_in_every_stage_that_loads_a_key() {
    isolated(|| {
        let world = World::on(engine_with_handler());
        for (way, stage) in Way::MACHINE.into_iter().flat_map(|way| STAGES.map(|it| (way, it))) {
            let state = stage.state;
            for counting in [false, true].into_iter().filter(|&on| on || state != SiteState::Bound)
            {
                let site = world.site_for(state);
                site.set_counting(counting);
                let port = Port::open(&site, way);
                world.warm_to(&port, stage);
                assert_eq!(is_cold(&site), stage.is_cold && !counting);
                let before = site.profile();
                assert_null_is_caught(&port);
                assert_eq!(site.profile(), before);
                assert_eq!(world.call(&port, 0), 0);
            }
        }
    });
}

#[test]
fn faults_in_a_field_load() {
    isolated(|| {
        let engine = engine_with_handler();
        let objects = [[1_u64, 11], [2, 12], [3, 13]];
        let (plain, one_case) = (SiteOptions::new(), SiteOptions::new().limit(1));
        for action in [Action::field64(8), Action::field32(8)] {
            // Null has a key, so it is the field's load that faults.
            let family =
                engine.family(Key::arg(0).null(0).load64(0), move |_| action).build().unwrap();
            let shapes = [(plain, 0), (plain, 3), (one_case, 3), (plain.bound(), 0)];
            for (way, (options, classes)) in
                Way::MACHINE.into_iter().flat_map(|way| shapes.map(|it| (way, it)))
            {
                let site = family.site_with(SELECTOR, options).unwrap();
                let port = Port::open(&site, way);
                let read = |object: &[u64; 2]| {
                    // SAFETY: the object has a key and a field.
                    assert_eq!(unsafe { port.call(object.as_ptr() as u64, 0) }, object[1]);
                };
                objects[..classes].iter().for_each(read);
                for _miss_then_hit in 0..2 {
                    assert_null_is_caught(&port);
                }
                read(&objects[0]);
                heat(|| read(&objects[0]));
                assert!(!is_cold(&site));
                assert_null_is_caught(&port);
                objects.iter().for_each(read);
            }
        }
    });
}

#[test]
fn a_guard_in_front_of_the_vms_code_is_ours_and_the_code_is_not() {
    isolated(|| {
        let engine = engine_with_handler();
        let callee = asm::install(&engine, &asm::returning(5)).unwrap();
        let start = callee.start();
        let family = engine.family(Key::arg(0).load64(0), move |_| Action::call(start));
        let site = family.build().unwrap().site(SELECTOR);
        let port = Port::open(&site, Way::Attached);
        // SAFETY: the object has a key.
        assert_eq!(unsafe { port.call([1_u64].as_ptr() as u64, 0) }, 5);
        assert!(site.dump().contains("falling through"));
        assert_null_is_caught(&port);
        assert!(!engine.is_stub(start.as_ptr() as usize));

        // SAFETY: the child does not survive the fault.
        Child::start(|| _ = unsafe { std::ptr::dangling::<u64>().read_volatile() })
            .dies_of(libc::SIGABRT);
    });
}
