//! Calls and lookups, by every way in.

use std::rc::Rc;

use picache::{CodePtr, Profile, SiteState};

use crate::call::{self, Mischief, Target, Way};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::CLASSES;
use crate::recovery;
use crate::vm::{Binding, Caller, Handle, Record, Vm};

pub const LOOKUPS: [Way; 3] = [Way::Lookup, Way::LookupWith, Way::Dispatch];

/// A site that full tables keep turning away asks them only now and then, but well within this many
/// misses.
const MOST_QUESTIONS: usize = 256;

pub fn site_lookup(vm: &Vm) -> Option<()> {
    let handle = vm.any_site()?;
    let record = Rc::clone(&handle.record);
    send(vm, &record, &Target::Site(handle), vm.dice.pick(&LOOKUPS));
    Some(())
}

pub fn family_lookup(vm: &Vm) -> Option<()> {
    let (table, selector, class) = vm.any_send();
    let target = Target::Family(table.family()?, table, selector);
    let way = vm.dice.pick(&[Way::Lookup, Way::LookupWith]);
    call::perform(vm, &target, way, class, Mischief::any(vm, way));
    call::perform(vm, &target, way, class, Mischief::none());
    repeat(vm, &target, way, class);
    Some(())
}

pub fn entry(vm: &Vm) -> Option<()> {
    let handle = vm.any_site()?;
    let (function, record) = (entry_of(vm, &handle)?, Rc::clone(&handle.record));
    drop(handle);
    let target = Target::entry(function, &record);
    send(vm, &record, &target, Way::Entry);
    Some(())
}

pub fn attached(vm: &Vm) -> Option<()> {
    let caller = vm.any_caller()?;
    let (target, record, way) = (target_of(&caller)?, Rc::clone(&caller.record), caller.way);
    let is_orphan = caller.is_attached.get() && record.handle.strong_count() == 0;
    coverage::note_if(is_orphan, Seen::AttachmentOutlivedItsSite);
    coverage::note_if(!caller.is_attached.get(), Seen::DetachedCall);
    coverage::note_if(record.attachments.get() > 1, Seen::SeveralAttachments);
    // The resolver may drop anything but code that the call will return to.
    let _returned_to = caller.code.borrow().clone().filter(|_| way != Way::Tail);
    drop(caller);
    send(vm, &record, &target, way);
    Some(())
}

/// Enough calls at one site to take it past its limit, and to give its counts an order.
pub fn burst(vm: &Vm) -> Option<()> {
    let (record, target, way) = match vm.any_caller().filter(|_| !vm.dice.one_in(3)) {
        Some(caller) => (Rc::clone(&caller.record), target_of(&caller)?, caller.way),
        None => {
            let handle = vm.any_site()?;
            (Rc::clone(&handle.record), Target::Site(handle), vm.dice.pick(&LOOKUPS))
        }
    };
    let favourite = record.any_class(&vm.dice);
    for _ in 0..vm.dice.below(40) + 1 {
        let class = if vm.dice.one_in(3) { favourite } else { record.any_class(&vm.dice) };
        call::perform(vm, &target, way, class, Mischief::none());
    }
    Some(())
}

/// A call through every entry and attachment, and a lookup at every site.
pub fn sweep(vm: &Vm) -> Option<()> {
    let call = |record: &Record, target, way| {
        call::perform(vm, &target, way, record.any_class(&vm.dice), Mischief::none());
    };
    for caller in vm.callers.all() {
        if let Some(target) = target_of(&caller) {
            call(&caller.record, target, caller.way);
        }
    }
    for handle in vm.sites.all() {
        if let Some(function) = handle.entry.get() {
            call(&handle.record, Target::entry(function, &handle.record), Way::Entry);
        }
        call(&handle.record, Target::Site(Rc::clone(&handle)), vm.dice.pick(&LOOKUPS));
    }
    (vm.sites.len() > 0).then_some(())
}

pub fn entry_of(vm: &Vm, handle: &Handle) -> Option<CodePtr> {
    if vm.plan.direct_calls_only {
        return None;
    }
    match handle.entry.get() {
        Some(entry) => assert_eq!(handle.site.entry(), Ok(entry)),
        None => handle.entry.set(vm.granted(handle.site.entry())),
    }
    handle.entry.get().inspect(|entry| assert!(vm.engine().is_stub(entry.addr())))
}

pub fn target_of(caller: &Caller) -> Option<Target> {
    Some(Target::Function {
        function: caller.function.get()?,
        record: Rc::clone(&caller.record),
        is_attached: caller.is_attached.get(),
        passes_receiver_twice: caller.passes_receiver_twice(),
    })
}

/// Usually an attached call of the site if it has one, and otherwise a lookup.
pub fn any_way_into(vm: &Vm, handle: &Rc<Handle>) -> (Target, Way) {
    let is_own = |it: &Caller| Rc::ptr_eq(&it.record, &handle.record) && it.is_attached.get();
    let caller = vm.callers.find(is_own).filter(|_| !vm.dice.one_in(4));
    let attached = caller.and_then(|caller| Some((target_of(&caller)?, caller.way)));
    attached.unwrap_or_else(|| (Target::Site(Rc::clone(handle)), vm.dice.pick(&LOOKUPS)))
}

fn send(vm: &Vm, record: &Rc<Record>, target: &Target, way: Way) {
    let class =
        if vm.dice.one_in(16) { vm.dice.below(CLASSES) } else { record.any_class(&vm.dice) };
    if vm.dice.one_in(2) {
        return send_calmly(vm, record, target, way, class);
    }
    call::perform(vm, target, way, class, Mischief::any(vm, way));
    // Finds a stale answer that was cached, before an invalidation can hide it.
    if let Some(handle) = record.handle.upgrade() {
        send_calmly(vm, record, &Target::Site(handle), Way::Lookup, class);
    }
}

/// With a resolver that only answers, what a call does to its site is known.
pub fn send_calmly(vm: &Vm, record: &Record, target: &Target, way: Way, class: usize) {
    let is_attached = !matches!(target, Target::Function { is_attached: false, .. });
    let handle = record.handle.upgrade().filter(|_| is_attached);
    let before = handle.as_ref().map(|handle| checks::profile(vm, handle));
    let reviews = recovery::reviews(vm, record);
    let answer = call::perform(vm, target, way, class, Mischief::none());
    if let Some((handle, before)) = handle.zip(before) {
        let (after, is_counting) = (checks::profile(vm, &handle), record.is_counting.get());
        coverage::note(Seen::Call(way, before.state));
        coverage::note_if(is_counting, Seen::CountedCall);
        let counted = checks::calls_counted(&before) + u64::from(is_counting);
        assert_eq!(checks::calls_counted(&after), counted, "{before:x?} became {after:x?}");
        if !before.state.is_megamorphic() {
            assert_eq!(after.misses, before.misses + u64::from(answer.is_some()));
        }
        // Tidying may have brought the site to a verdict as the call ended.
        let is_reviewed = !is_counting && recovery::reviews(vm, record) != reviews;
        if vm.plan.is_roomy() && !answer.is_some_and(|answer| answer.once) && !is_reviewed {
            check_growth(record, class, answer.is_some(), &before, &after);
            // Even on trial, a peek now finds this receiver. A call may leave the cases withheld.
            let may_peek = !is_counting && !after.state.is_megamorphic() && !vm.plan.tidies;
            assert!(
                !may_peek || way.runs_machine_code() || recovery::peek(&handle, class).is_some(),
                "{after:x?}"
            );
        }
    }
    if is_attached {
        repeat(vm, target, way, class);
    }
}

/// A site gains the case that it missed, and goes megamorphic only past its limit.
fn check_growth(record: &Record, class: usize, asked: bool, before: &Profile, after: &Profile) {
    let key = record.table.keys(class);
    let keys = |profile| checks::answers(profile).into_iter().map(|(key, _)| key);
    let is_as_promised = match before.state {
        state if state.is_megamorphic() => after.state == state,
        SiteState::Bound => !asked && after.cases[0].action == before.cases[0].action,
        _ if record.binding != Binding::None => after.state == SiteState::Bound,
        SiteState::Unlinked if asked && record.table.answer_binds(record.selector) => {
            after.state == SiteState::Bound
        }
        _ if after.state == SiteState::Bound => false,
        _ if keys(before).any(|known| known == key) => !asked && keys(after).eq(keys(before)),
        _ if before.cases.len() == record.limit => after.state.is_megamorphic(),
        _ => {
            let others = keys(after).filter(|&known| known != key);
            after.cases.len() == before.cases.len() + 1 && others.eq(keys(before))
        }
    };
    assert!(is_as_promised, "with keys {key:x?}, {before:x?} became {after:x?}");
}

/// The call has just been made, so it hits unless its answer was for one call only.
fn repeat(vm: &Vm, target: &Target, way: Way, class: usize) {
    let asks =
        || call::perform(vm, target, way, class, Mischief::none()).is_some_and(|it| !it.once);
    if !asks() {
        return;
    }
    let is_at_site = !matches!(target, Target::Family(..));
    assert!(vm.may_be_full() || (is_at_site && vm.may_skip_tables()), "it was not cached");
    if vm.plan.is_roomy() {
        // Full tables evict an answer for one that goes on being asked for.
        let evictions = vm.engine().stats().evictions;
        let most = if is_at_site { MOST_QUESTIONS } else { 1 };
        assert!((0..most).any(|_| !asks()), "full tables never took an answer");
        coverage::note_if(evictions > 0, Seen::FullHashedTables);
    }
}
