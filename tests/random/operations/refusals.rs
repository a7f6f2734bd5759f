//! Mistakes, after which nothing has changed. The operations that follow show that too.

use std::rc::Rc;

use picache::{Action, Engine, Error, Key, Scope};

use crate::gated;
use crate::vm::Vm;

pub fn wrong_owner(vm: &Vm) -> Option<()> {
    let handle = vm.any_site()?;
    let (site, before) = (&handle.site, handle.site.profile());
    let engine = Engine::for_lookups().unwrap();
    let stranger = engine.family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
    let refusals = [
        engine.batch().invalidate(site.family(), Scope::all()),
        engine.batch().reset(site),
        site.family().invalidate(Scope::site(&stranger.site(0))).map(drop),
        engine.watch(0).add_token(site.family(), 0),
        // SAFETY: the epoch is another engine's, so nothing is freed.
        unsafe { vm.engine().reclaim(engine.epoch().unwrap()) },
    ];
    for refusal in refusals {
        assert!(matches!(refusal, Err(Error::WrongOwner { .. })), "{refusal:?}");
    }
    assert_eq!(site.profile(), before);
    Some(())
}

pub fn over_an_attached_call(vm: &Vm) -> Option<()> {
    let (caller, handle) = (vm.any_caller().filter(|of| of.is_attached.get())?, vm.any_site()?);
    let mut code = caller.code.borrow_mut();
    let code = Rc::get_mut(code.as_mut()?)?;
    let branch = gated::offset_in(code, caller.function.get()?) + caller.branch;
    let attaching = handle.site.attach(code, branch).map(drop);
    for refusal in [attaching, code.write(branch + 1, &[0])] {
        assert!(matches!(refusal, Err(Error::AlreadyAttached { .. })), "{refusal:?}");
    }
    Some(())
}
