//! A signal handler's unwinder gets from generated code to the caller, beside the VM's own frames.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use picache::{Action, Code, Engine, Key, Site, SiteOptions, SiteState, UnwindInfo};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::grid::{Grid, OWN_WAYS, reclaim};
use picache_testkit::port::{Port, Way, is_cold};
use picache_testkit::world::{CLASSES, STAGES, World};

use crate::frames::Frames;
use crate::null_receiver::registers;
use crate::process::{Child, isolated};

type Visitor = extern "C" fn(*mut c_void, &mut bool) -> c_int;

unsafe extern "C" {
    safe fn _Unwind_Backtrace(visit: Visitor, found: &mut bool) -> c_int;
    safe fn _Unwind_Find_FDE(pc: usize, bases: &mut [usize; 3]) -> usize;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

static ENGINE: OnceLock<Engine> = OnceLock::new();
static SAMPLES: AtomicUsize = AtomicUsize::new(0);
static LOST: AtomicUsize = AtomicUsize::new(0);
static WAS_IN_STUB: AtomicBool = AtomicBool::new(false);

fn is_registered(pc: usize) -> bool {
    _Unwind_Find_FDE(pc, &mut [0; 3]) != 0
}

fn sample() {
    extern "C" fn visit(frame: *mut c_void, found: &mut bool) -> c_int {
        // SAFETY: the unwinder passed the frame.
        *found = unsafe { _Unwind_GetRegionStart(frame) } == sampled as *const () as usize;
        c_int::from(*found)
    }
    let mut found = false;
    _Unwind_Backtrace(visit, &mut found);
    SAMPLES.fetch_add(1, Relaxed);
    LOST.fetch_add(usize::from(!found), Relaxed);
}

/// Samples, and then returns from the call.
extern "C" fn on_fault(_: i32, _: *mut libc::siginfo_t, context: &mut libc::ucontext_t) {
    sample();
    let ([pc, sp, _], link) = registers(&mut context.uc_mcontext);
    // SAFETY: these are the registers of this thread, which is stopped at a fault.
    let caller = unsafe { ENGINE.wait().faulting_caller(*pc as usize, *sp as usize, link) };
    let caller = caller.expect("a fault in a stub");
    (*pc, *sp) = (caller.return_address as _, caller.stack_pointer as _);
    stop_stepping(context);
}

/// Samples each instruction until the call leaves generated code.
extern "C" fn on_step(_: i32, _: *mut libc::siginfo_t, context: &mut libc::ucontext_t) {
    let ([pc, ..], _) = registers(&mut context.uc_mcontext);
    let is_in_stub = ENGINE.wait().is_stub(*pc as usize);
    match (WAS_IN_STUB.swap(is_in_stub, Relaxed), is_in_stub) {
        (_, true) => sample(),
        (true, false) => stop_stepping(context),
        (false, false) => {}
    }
}

fn stop_stepping(_context: &mut libc::ucontext_t) {
    WAS_IN_STUB.store(false, Relaxed);
    #[cfg(target_arch = "x86_64")]
    (_context.uc_mcontext.gregs[libc::REG_EFL as usize] &= !0x100);
}

/// Calls with `receiver`. Only x86-64 can step itself, so aarch64 is sampled only where it faults.
#[inline(never)]
fn sampled(port: &Port<'_>, receiver: u64) {
    // SAFETY: the trap flag only raises a signal. The receiver suits the site, or else is null.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq");
        std::hint::black_box(port.call(receiver, 0));
    }
}

/// Samples a call with each receiver, and one with null. Returns how often the caller was lost.
#[track_caller]
fn lost_in(port: &Port<'_>, receivers: impl IntoIterator<Item = u64>) -> usize {
    receivers.into_iter().chain([0]).for_each(|receiver| sampled(port, receiver));
    assert_ne!(SAMPLES.swap(0, Relaxed), 0, "{}", port.site.dump());
    LOST.swap(0, Relaxed)
}

fn sampled_engine(which: UnwindInfo) -> Engine {
    for (signal, handler) in [(libc::SIGSEGV, on_fault as *const ()), (libc::SIGTRAP, on_step as _)]
    {
        // SAFETY: the handlers have the signature that `SA_SIGINFO` asks for.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_SIGINFO);
            assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
        }
    }
    ENGINE.get_or_init(|| engine(which)).clone()
}

fn engine(which: UnwindInfo) -> Engine {
    Engine::builder().unwind_info(which).build().unwrap()
}

fn frames_of(ports: &[&Port<'_>]) -> Frames {
    let functions: Vec<_> = ports.iter().map(|port| port.function.unwrap()).collect();
    Frames::register(&functions, Forwarder::aligned().bytes.len())
}

fn sample_every_stage(world: &World, ways: &[Way]) {
    for (&way, stage) in ways.iter().flat_map(|way| STAGES.map(|stage| (way, stage))) {
        let site = world.site_for(stage.state);
        // Otherwise a bound site has no stub, and loads nothing.
        site.set_counting(stage.state == SiteState::Bound);
        let port = Port::open(&site, way);
        let _frames = (way != Way::Entry).then(|| frames_of(&[&port]));
        world.warm_to(&port, stage);
        assert_eq!(is_cold(&site), stage.is_cold);
        // The miss makes a polymorphic site cold, so the fault is also tried before it.
        assert_eq!(lost_in(&port, []), 0, "{way:?}: {}", site.dump());
        let hit_and_miss = [0, CLASSES - 1].map(|class| world.receiver(class));
        assert_eq!(lost_in(&port, hit_and_miss), 0, "{way:?}: {}", site.dump());
    }
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "its unwinder cannot leave a signal handler")]
fn entries_unwind_in_a_child_too() {
    isolated(|| {
        let world = World::on(sampled_engine(UnwindInfo::All));
        sample_every_stage(&world, &[Way::Entry, Way::Foreign]);
        Child::start(|| sample_every_stage(&world, &[Way::Entry])).succeeds();
    });
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "its unwinder cannot leave a signal handler")]
fn every_way_unwinds_among_the_vms_blocks() {
    isolated(|| sample_every_stage(&World::on(sampled_engine(UnwindInfo::All)), &Way::MACHINE));
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "its unwinder cannot leave a signal handler")]
fn with_no_unwind_info_the_caller_is_lost() {
    isolated(|| {
        let world = World::on(sampled_engine(UnwindInfo::None));
        assert_ne!(lost_in(&Port::open(&world.family.site(0), Way::Entry), []), 0);
    });
}

fn site_answering(engine: &Engine, action: Action) -> Site {
    engine.family(Key::arg(0).load64(0), move |_| action).build().unwrap().site(0)
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "its unwinder cannot leave a signal handler")]
fn handlers_and_guards_unwind() {
    isolated(|| {
        let engine = sampled_engine(UnwindInfo::All);
        let callee = asm::install(&engine, &asm::returning(5)).unwrap();
        let objects = [[1_u64, 0], [2, 0], [3, 0]];
        let [first, second, third] = objects.each_ref().map(|it| it.as_ptr() as u64);

        let site = site_answering(&engine, Action::call(callee.start()));
        let port = Port::open(&site, Way::TailInPlace);
        assert_eq!(lost_in(&port, [first, first]), 0);
        assert!(site.dump().contains("falling through"));

        // Null has a key here, so it is a handler that faults, after the miss.
        let fields = engine.family(Key::arg(0).null(0).load64(0), |_| Action::field64(8));
        let site = fields.build().unwrap().site_with(0, SiteOptions::new().limit(1)).unwrap();
        assert_eq!(lost_in(&Port::open(&site, Way::Entry), [first, second, third, third]), 0);
    });
}

/// Throws through three functions of the VM's, of which the inner two are entered through guards.
fn throw_past_guards(which: UnwindInfo, register: impl Fn(&[&Port<'_>]) -> Vec<Frames>) {
    extern "C-unwind" fn throw(_: u64, _: u64) -> u64 {
        resume_unwind(Box::new(7_u8))
    }
    let engine = engine(which);
    let innermost = site_answering(&engine, Action::call(throw as *const ()));
    let entry = innermost.entry().unwrap().as_ptr() as usize;
    assert_eq!(is_registered(entry), which == UnwindInfo::All);
    let inner = Port::open(&innermost, Way::Attached);
    let to_inner = site_answering(&engine, Action::call(inner.function.unwrap()));
    let middle = Port::open(&to_inner, Way::Attached);
    let to_middle = site_answering(&engine, Action::call(middle.function.unwrap()));
    let outer = Port::open(&to_middle, Way::Attached);
    let _frames = register(&[&inner, &middle, &outer]);
    for _miss_then_hit in 0..2 {
        // SAFETY: the object has a key.
        let call = || unsafe { outer.call([1_u64].as_ptr() as u64, 0) };
        assert_eq!(catch_unwind(AssertUnwindSafe(call)).unwrap_err().downcast_ref(), Some(&7_u8));
    }
    assert!([&to_inner, &to_middle].iter().all(|site| site.dump().contains("falling through")));
}

#[test]
fn a_throw_passes_through_the_vms_frames_beside_guards() {
    isolated(|| {
        for which in [UnwindInfo::All, UnwindInfo::None] {
            throw_past_guards(which, |ports| ports.iter().map(|it| frames_of(&[it])).collect());
        }
        // Rust for musl has LLVM's unwinder, which takes only one function from a table.
        if cfg!(not(target_env = "musl")) {
            throw_past_guards(UnwindInfo::default(), |ports| vec![frames_of(ports)]);
        }
    });
}

/// Generated code near `pc`, by the instruction on aarch64.
fn stubs_near(engine: &Engine, pc: usize) -> Vec<usize> {
    (pc - (64 << 10)..pc + (64 << 10)).step_by(4).filter(|&pc| engine.is_stub(pc)).collect()
}

fn assert_unregistered(blocks: &[Code]) {
    for start in blocks.iter().map(|block| block.start().as_ptr() as usize) {
        assert!((start..start + 32).all(|pc| !is_registered(pc)), "{start:#x}");
    }
}

/// With libgcc 12, one registered range makes every unwinding in the process take a lock.
#[test]
fn a_default_engine_registers_nothing() {
    isolated(|| {
        let world = World::on(Engine::new().unwrap());
        // One way at a time, so that entries are also seen before the VM has any block.
        for way in [Way::Entry, Way::Attached] {
            Grid::with(&world, &[way], |grid| {
                let function = grid.ports[0].0.function.unwrap().as_ptr() as usize;
                let stubs = stubs_near(&world.engine, function);
                assert!(!stubs.is_empty());
                assert_eq!(stubs.into_iter().find(|&pc| is_registered(pc)), None, "{way:?}");
            });
        }
    });
}

#[test]
fn ranges_never_cover_a_block_and_go_with_their_engine() {
    isolated(|| {
        let world = World::on(engine(UnwindInfo::All));
        let first = world.family.site(0).entry().unwrap().as_ptr() as usize;
        let early = Grid::with(&world, &[Way::Entry], |_| stubs_near(&world.engine, first));
        let mut blocks = Vec::new();
        // Blocks are offered the holes that stubs leave, and the other way round.
        for round in 1..4 {
            blocks.extend((0..50).map(|_| world.engine.allocate_packed(32).unwrap()));
            blocks.push(world.engine.allocate(round << 23).unwrap());
            Grid::with(&world, &OWN_WAYS, |_| {
                let stubs = stubs_near(&world.engine, first);
                assert!(stubs.contains(&first));
                let lost = stubs.iter().find(|&&pc| !is_registered(pc));
                assert_eq!(lost.map(|pc| pc.wrapping_sub(first)), None, "round {round}");
            });
            assert_unregistered(&blocks);
            blocks.drain(..20);
            reclaim(&world.engine);
        }
        let prefix = blocks[0].start().as_ptr() as usize - 1;
        assert!(is_registered(prefix));
        drop(blocks);
        reclaim(&world.engine);
        assert!(!is_registered(prefix));
        drop(world);
        assert!(!early.into_iter().any(is_registered));
    });
}
