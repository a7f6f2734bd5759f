//! A VM's exception handler turns a fault in a stub into a return from the call.

use std::cell::RefCell;

use picache::{Engine, SiteState};
use picache_testkit::port::{Port, Way, is_cold};
use picache_testkit::world::{STAGES, World};
use windows_sys::Win32::Foundation::EXCEPTION_ACCESS_VIOLATION;
use windows_sys::Win32::System::Diagnostics::Debug::{
    AddVectoredExceptionHandler, EXCEPTION_CONTINUE_EXECUTION, EXCEPTION_CONTINUE_SEARCH,
    EXCEPTION_POINTERS,
};

const CAUGHT: u64 = 0xca07;

thread_local! {
    static ENGINE: RefCell<Option<Engine>> = const { RefCell::new(None) };
}

unsafe extern "system" fn on_exception(exception: *mut EXCEPTION_POINTERS) -> i32 {
    // SAFETY: the system passes valid records.
    let (code, context) = unsafe {
        ((*(*exception).ExceptionRecord).ExceptionCode, &mut *(*exception).ContextRecord)
    };
    let (pc, sp) = (context.Rip as usize, context.Rsp as usize);
    // SAFETY: these are the registers of this thread, which is stopped at a fault.
    let find = |engine: &Option<Engine>| unsafe { engine.as_ref()?.faulting_caller(pc, sp, 0) };
    let caller = (code == EXCEPTION_ACCESS_VIOLATION).then(|| ENGINE.with_borrow(find));
    let Some(caller) = caller.flatten() else { return EXCEPTION_CONTINUE_SEARCH };
    (context.Rip, context.Rsp) = (caller.return_address as u64, caller.stack_pointer as u64);
    context.Rax = CAUGHT;
    EXCEPTION_CONTINUE_EXECUTION
}

#[test]
fn faults_in_every_stage_that_loads_a_key() {
    let world = World::new();
    ENGINE.set(Some(world.engine.clone()));
    // SAFETY: the handler takes only faults in this engine's stubs.
    unsafe { AddVectoredExceptionHandler(1, Some(on_exception)) };
    for (way, stage) in Way::MACHINE.into_iter().flat_map(|way| STAGES.map(|it| (way, it))) {
        let site = world.site_for(stage.state);
        // A bound site loads the key only to count it.
        site.set_counting(stage.state == SiteState::Bound);
        let port = Port::open(&site, way);
        world.warm_to(&port, stage);
        assert_eq!(is_cold(&site), stage.is_cold);
        let before = site.profile();
        // SAFETY: the handler returns from the call that faults.
        assert_eq!(unsafe { port.call(0, 0) }, CAUGHT, "{}", site.dump());
        assert_eq!((site.profile(), world.call(&port, 0)), (before, 0));
    }
    ENGINE.set(None);
}
