//! Dispatch by picache. One family serves every kind of site, since all are keyed on a shape.
//!
//! The interpreter peeks at a site. The JIT (`emit`) attaches code to the same site, so that starts
//! out linked. `actions` translates between the VM's targets and picache's actions.

mod actions;
#[cfg(jit)]
mod emit;

use picache::{Engine, Error, Family, Key, Scope, Site, SiteOptions, SiteState, WordRole};

use self::actions::{Actions, pack, unpack};
use super::{Dispatch, MOST_CASES, Target};
#[cfg(jit)]
use super::{Routines, SiteUse};
use crate::bytecode::{Access, Selector};
use crate::heap::Moves;
use crate::heap::shapes::{IMMEDIATE, ShapeId};
use crate::heap::value::{NOT_OBJECT, SHAPE, Value};
#[cfg(jit)]
use crate::jit::masm::Masm;
use crate::syntax::Name;

/// Invalidating or reclaiming can fail only at a barrier, which an engine with one thread never needs.
const NO_BARRIERS: &str = "an engine with no barriers";

pub struct Patched {
    family: Family,
    actions: Actions,
}

impl Patched {
    fn build(wants_code: bool) -> Result<Patched, Error> {
        // SAFETY: the VM has one thread.
        let builder = unsafe { Engine::builder().single_threaded() };
        let engine = if wants_code { builder.build() } else { builder.build_for_lookups() }?;
        let key = Key::arg(0).immediate_unless(NOT_OBJECT, 0, IMMEDIATE.into()).load32(SHAPE);
        #[cfg(jit)]
        let family = engine.family(key, emit::resolve_call).convention(emit::convention());
        // The interpreter brings a resolver of its own to each lookup.
        #[cfg(not(jit))]
        let family = engine.family_without_resolver(key);
        let family = family.build()?;
        Ok(Patched { actions: Actions::new(&family)?, family })
    }
}

impl Dispatch for Patched {
    type Site = Site;

    fn new(wants_code: bool) -> Result<Patched, String> {
        Patched::build(wants_code).map_err(|cause| cause.to_string())
    }

    fn can_run_code(&self) -> Result<(), String> {
        self.family.engine().patching().map_err(|cause| cause.to_string())
    }

    fn site(&mut self, selector: Selector) -> Site {
        self.family
            .site_with(pack(selector), SiteOptions::new().limit(MOST_CASES))
            .expect("in range")
    }

    #[inline(always)]
    fn peek(&self, site: &Site, access: Access, shape: ShapeId) -> Option<Target> {
        site.peek(shape.into()).map(|action| self.actions.decode(action, access))
    }

    fn learn(&self, site: &Site, shape: ShapeId, resolve: impl FnOnce(Selector) -> Target) {
        site.lookup_with(shape.into(), |miss| {
            self.actions.encode(resolve(unpack(miss.selector())))
        });
    }

    unsafe fn relocate(&mut self, moves: &Moves) {
        let moved = |role, word| match role {
            WordRole::Key => moves.shape(word as ShapeId).map(u64::from),
            // SAFETY: a reference is a value, which has followed each collection so far.
            WordRole::Reference => unsafe { moves.value(Value(word)) }.map(|value| value.0),
            _ => Some(word),
        };
        // SAFETY: the only thread is in the runtime, and `moved` uses no site.
        unsafe { self.family.relocate(moved) }.expect(NO_BARRIERS);

        // Reclaims are the clock by which sites recover when their receivers change, so each
        // collection ends with one. An engine with one thread needs none to free its garbage.
        let engine = self.family.engine();
        // SAFETY: the only thread is in the runtime, so in no stub, slot or peek. No code is dropped.
        unsafe { engine.reclaim(engine.epoch().expect(NO_BARRIERS)) }.expect("its own epoch");
    }

    fn global_changed(&mut self, name: Name) {
        self.family.invalidate(Scope::token(name.into())).expect(NO_BARRIERS);
    }

    fn sites_by_state(&self) -> Vec<(String, u64)> {
        use SiteState::{Bound, Hashed, Monomorphic, Polymorphic, Unlinked};
        let stats = self.family.engine().stats();
        let states = [Unlinked, Monomorphic, Polymorphic, Hashed, Bound];
        states.map(|state| (state.to_string(), stats.sites(state))).into()
    }

    #[cfg(jit)]
    fn start_jit(&mut self, routines: Routines) -> Result<(), String> {
        self.actions.routines = routines;
        Ok(())
    }

    #[cfg(jit)]
    fn replace(&mut self, _: &Site, old: Target, new: Target) {
        self.family.replace(self.actions.encode(old), self.actions.encode(new)).expect(NO_BARRIERS);
    }

    #[cfg(jit)]
    fn emit_site(&mut self, masm: &mut Masm, site: SiteUse<Site>) {
        self.emit(masm, site);
    }

    #[cfg(jit)]
    fn code_builder(&self) -> picache::CodeBuilder<'static> {
        self.family.engine().code_builder()
    }
}
