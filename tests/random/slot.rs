//! The oracle for inline slots: when one must be armed, when it must not, and when it may be rewritten.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use picache::{Action, Case, CodePtr, InlineSlot, Profile, SiteState};
use picache_testkit::asm::Form;
use picache_testkit::gates::slot_body;

use crate::checks;
use crate::coverage::{self, Seen};
use crate::gated::SlotPlace;
use crate::recovery::{self, Trial};
use crate::served;
use crate::vm::{Caller, Handle, Record, Vm};

/// What has just happened to a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Anything, so an old body may be in the way of a new one.
    Any,
    /// Its family was relocated. It has a body if one fits, but may have kept one that is not the best.
    Relocated,
    /// An epoch was taken and reclaimed, with nothing in between.
    Reclaimed,
    Attached,
    /// A call through it has just made its site hot, in an engine with one thread.
    Hot,
}

/// A slot and its site, when the slot was last seen armed.
struct Sighting {
    profile: Profile,
    body: Vec<u8>,
    /// The number of epochs that had been taken.
    epochs: u64,
    /// The length of [`Vm::history`], and the number of trials that had begun.
    setbacks: (usize, u64),
}

/// What a check found.
pub struct Standing {
    pub profile: Profile,
    /// If the site is on trial, the slot may serve only what that has seen.
    pub trial: Option<Trial>,
    pub is_armed: bool,
    /// The slot must hold the best body for its site.
    pub is_best: bool,
}

pub struct Slot {
    pub inline: InlineSlot,
    pub place: SlotPlace,
    pub is_foreign: bool,
    record: Rc<Record>,
    function: CodePtr,
    last: RefCell<Option<Sighting>>,
    pub was_seen_closed: Cell<bool>,
    /// The engine counted it as too small when it was attached alone.
    pub began_small: bool,
    is_attached: Cell<bool>,
}

impl Slot {
    pub fn new(
        inline: InlineSlot,
        record: &Rc<Record>,
        function: CodePtr,
        place: SlotPlace,
        is_foreign: bool,
    ) -> Slot {
        record.slots.update(|count| count + 1);
        Slot {
            inline,
            place,
            is_foreign,
            record: Rc::clone(record),
            function,
            last: RefCell::new(None),
            was_seen_closed: Cell::new(false),
            began_small: false,
            is_attached: Cell::new(true),
        }
    }

    /// It no longer keeps its site alive.
    pub fn note_detached(&self) {
        if self.is_attached.replace(false) {
            self.record.slots.update(|count| count - 1);
        }
    }

    /// Forgets the old body, which a relocation may replace at once. Returns whether there was one.
    pub fn note_relocated(&self) -> bool {
        self.last.take().is_some()
    }

    /// The class of a case that its site had when it was last seen armed.
    pub fn last_class(&self) -> Option<usize> {
        let last = self.last.borrow();
        Some(self.record.table.class_of(last.as_ref()?.profile.cases.first()?))
    }

    /// Its bytes after the gate, if it is armed.
    pub fn body(&self) -> Option<Vec<u8>> {
        // SAFETY: dropping the function's code disarms the slot.
        self.inline.is_armed().then(|| unsafe { slot_body(self.function, &self.place.range) })
    }

    /// Whether a slot of its form can carry out `action`.
    pub fn can_hold(&self, action: Action) -> bool {
        self.place.form == Form::Calling || self.record.table.codes_of(action)[0].is_none()
    }

    /// Whether it has room for a body that the engine has measured as `needed` bytes.
    pub fn has_room_for(&self, needed: usize) -> bool {
        needed + self.place.gate.idle_bytes() <= self.place.range.len()
    }

    /// The length of the best body for its site now.
    pub fn needed(&self, handle: &Handle) -> Option<usize> {
        handle.site.slot_len(&self.place.form.options().near(self.function)).unwrap()
    }

    pub fn check(&self, vm: &Vm, handle: &Handle, moment: Moment) -> Standing {
        let profile = checks::profile(vm, handle);
        let body = self.body();
        let is_armed = body.is_some();
        let trial = recovery::trial_of(handle, &profile);
        let may_serve = match &trial {
            Some(Trial { seen: None, .. }) => true,
            Some(Trial { seen: Some(seen), .. }) => {
                let action = |&class| recovery::peek(handle, class).expect("a class that was seen");
                seen.iter().map(action).any(|action| self.can_hold(action))
            }
            None => self.may_serve(&profile),
        };
        assert!(may_serve || !is_armed, "a {:?} slot is armed for {profile:x?}", self.place.form);
        self.check_against_last(vm, &profile, body.as_deref());
        self.was_seen_closed.set(!is_armed);

        // A selector's table can change and leave its sites as they are. A slot then follows only
        // once a call has missed.
        let may_lag = moment == Moment::Reclaimed && profile.state == SiteState::Hashed;
        let mut is_best = false;
        // The engine gives lengths for the site as it would be with no trial.
        if moment != Moment::Any && !may_lag && trial.is_none() {
            let needed = self.needed(handle);
            let may_prefer_a_stub = served::may_prefer_a_stub(&handle.record.table, &profile);
            if !profile.state.is_megamorphic() && !may_prefer_a_stub {
                assert_eq!(needed.is_some(), may_serve, "{:?}, {profile:x?}", self.place.form);
            }
            let fits = needed.is_some_and(|needed| self.has_room_for(needed));
            let is_due = fits || (may_serve && self.fits_each_case(handle, &profile));
            assert!(is_armed || !is_due, "{moment:?}: {:?} is closed to {profile:x?}", self.place);
            coverage::note_if(needed.is_some() && !is_armed, Seen::SlotTooShort);
            is_best = fits && moment != Moment::Relocated;
        }
        if let Some(body) = body {
            let (epochs, setbacks) = (vm.epochs_taken.get(), setbacks(vm));
            self.last.replace(Some(Sighting { profile: profile.clone(), body, epochs, setbacks }));
        }
        Standing { profile, trial, is_armed, is_best }
    }

    /// Whether some slot of this form could serve a call. A megamorphic site's profile cannot tell.
    fn may_serve(&self, profile: &Profile) -> bool {
        let has_case = profile.cases.iter().any(|case| self.can_hold(case.action));
        !self.record.is_counting.get() && (has_case || profile.state.is_megamorphic())
    }

    /// Whether `Family::slot_len` promises room for whichever one case the slot chooses.
    fn fits_each_case(&self, handle: &Handle, profile: &Profile) -> bool {
        if self.place.form != Form::Plain || profile.state.is_megamorphic() {
            return false;
        }
        let fits = |case: &Case| {
            let needed = handle.site.family().slot_len(case.key, case.second_key, case.action);
            assert_eq!(needed.is_some(), self.can_hold(case.action), "{case:x?}");
            needed.is_none_or(|needed| self.has_room_for(needed))
        };
        profile.cases.iter().all(fits)
    }

    fn check_against_last(&self, vm: &Vm, profile: &Profile, body: Option<&[u8]>) {
        let Some(last) = &*self.last.borrow() else { return };
        let is_foreign = self.is_foreign;
        let is_rewritten = body.is_some_and(|body| body != last.body);
        // Until a later epoch has been reclaimed, a thread could be inside the old body, unless
        // the engine has only one.
        let is_kept = vm.latest_reclaimed.get() <= last.epochs;
        let is_alone = vm.plan.single_threaded;
        coverage::note_if(is_kept && is_rewritten, Seen::SlotRewrittenUnasked);
        assert!(
            is_alone || !(is_kept && is_rewritten),
            "a slot was rewritten too soon, for {profile:x?}"
        );
        coverage::note_if(is_rewritten, Seen::SlotRearmed { is_foreign });
        coverage::note_if(is_rewritten, Seen::GateRearmed { gate: self.place.gate, is_foreign });
        coverage::note_if(body.is_none(), Seen::SlotClosed { is_foreign });
        let is_waiting = is_kept && body.is_none() && self.may_serve(profile);
        coverage::note_if(is_waiting, Seen::SlotAwaitedReclaim);

        // Only an epoch closes a body that is right.
        let is_right = !self.record.is_counting.get() && has_every_answer(profile, &last.profile);
        // With one thread, a body that was wrong for a while may have been replaced.
        let may_be_replaced = is_alone && setbacks(vm) != last.setbacks;
        if is_right && vm.epochs_taken.get() == last.epochs && !may_be_replaced {
            assert!(body.is_some(), "{:x?} became {profile:x?}, which closed a slot", last.profile);
            coverage::note_if(self.was_seen_closed.get(), Seen::SlotReopened);
            coverage::note_if(profile.cases.len() > last.profile.cases.len(), Seen::SlotOutgrown);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.note_detached();
    }
}

/// It changes whenever a slot's body may have become wrong, in an engine with one thread.
fn setbacks(vm: &Vm) -> (usize, u64) {
    let trials = if vm.plan.tidies { vm.engine().stats().trials } else { 0 };
    (vm.history.borrow().len(), trials)
}

/// Whether a site that is `now` answers in the same way every call that it did `before`.
fn has_every_answer(now: &Profile, before: &Profile) -> bool {
    use SiteState::{Bound, Monomorphic, Polymorphic};
    match (before.state, now.state) {
        (Bound, Bound) => before.cases[0].action == now.cases[0].action,
        (Monomorphic | Polymorphic, Monomorphic | Polymorphic) => {
            let answers = checks::answers(now);
            checks::answers(before).iter().all(|answer| answers.contains(answer))
        }
        _ => false,
    }
}

/// Checks the caller's slot. `None` if it has none, or if its site has no handle to ask with.
pub fn check(vm: &Vm, caller: &Caller, moment: Moment) -> Option<Standing> {
    let handle = caller.record.handle.upgrade()?;
    let slot = caller.slot.borrow();
    Some(slot.as_ref().filter(|slot| slot.is_attached.get())?.check(vm, &handle, moment))
}
