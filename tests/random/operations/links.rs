//! Attaching calls, and the ways in which an attachment ends.

use std::rc::Rc;

use picache::{Attachment, Code, CodePtr, Error};
use picache_testkit::asm::{Forwarder, SlotFunction};

use super::{new_slots, slots};
use crate::call::Way;
use crate::gated::{self, SlotPlace};
use crate::guard::Guard;
use crate::vm::{Caller, Handle, Vm};

/// A tail call's jump, with the instruction before it.
const LONGEST_BRANCH: usize = 16;

pub fn attach(vm: &Vm) -> Option<()> {
    add(vm, &*vm.any_site()?, any_way(vm)).map(drop)
}

pub fn any_way(vm: &Vm) -> Way {
    let direct = [Way::Aligned, Way::Aligned, Way::Slot];
    vm.dice.pick(if vm.plan.direct_calls_only { &direct } else { &Way::ATTACHED })
}

pub fn add(vm: &Vm, handle: &Handle, way: Way) -> Option<Rc<Caller>> {
    if matches!(way, Way::Slot | Way::ForeignSlot) {
        return attach_function(vm, handle, way, &new_slots::any_function(vm, handle, way));
    }
    let Forwarder { bytes, branch } = forwarder(vm, handle, way);
    let (code, function) = gated::install(vm, &bytes, way.is_foreign())?;
    add_caller(vm, handle, way, code.map(Rc::new), function, (branch, None))
}

/// A function for a way that has no slot.
pub fn forwarder(vm: &Vm, handle: &Handle, way: Way) -> Forwarder {
    match way {
        Way::Unaligned => Forwarder::padded(vm.dice.below(8)),
        Way::Tail | Way::ForeignTail if vm.dice.below(2) == 0 => Forwarder::tail(),
        Way::Tail | Way::ForeignTail => Forwarder::tail_for(handle.site.family()),
        _ => Forwarder::aligned(),
    }
}

/// Attaches both the slot and the call of a new function.
pub fn attach_function(
    vm: &Vm,
    handle: &Handle,
    way: Way,
    function: &SlotFunction,
) -> Option<Rc<Caller>> {
    let (Forwarder { bytes, branch }, place) = gated::with_slot(vm, function);
    let (code, function) = gated::install(vm, &bytes, way.is_foreign())?;
    add_caller(vm, handle, way, code.map(Rc::new), function, (branch, Some(place)))
}

/// Gives a detached call to any site, perhaps while a miss from its last one is being resolved.
pub fn attach_again(vm: &Vm) -> Option<()> {
    let (caller, handle) = (vm.any_caller()?, vm.sites.any(&vm.dice)?);
    let function = caller.function.get()?;
    if caller.passes_receiver_twice() && handle.record.table.guard != Guard::OneWord {
        return None;
    }
    vm.callers.remove(&caller);
    detach(&caller);
    caller.slot.take();
    let places = (caller.branch, caller.place.clone());
    add_caller(vm, &handle, caller.way, caller.code.take(), function, places).map(drop)
}

fn add_caller(
    vm: &Vm,
    handle: &Handle,
    way: Way,
    code: Option<Rc<Code>>,
    function: CodePtr,
    (branch, place): (usize, Option<SlotPlace>),
) -> Option<Rc<Caller>> {
    let attachment = vm.granted(match &code {
        Some(code) => {
            let offset = gated::offset_in(code, function) + branch;
            handle.site.attach(code, offset).inspect(|_| _ = code.publish().unwrap())
        }
        None => attach_foreign(vm, handle, function, branch),
    })?;
    let caller = Caller::new(handle, way, function, (branch, place.clone()), attachment);
    let slot = place.map(|it| new_slots::attach(vm, handle, code.as_deref(), function, it));
    caller.slot.replace(slot);
    caller.code.replace(code);
    Some(vm.callers.add(caller))
}

fn attach_foreign(
    vm: &Vm,
    handle: &Handle,
    function: CodePtr,
    branch: usize,
) -> Result<Attachment, Error> {
    let (start, writer) = (function.as_ptr(), gated::foreign_writer(vm));
    // SAFETY: the function has that part of the foreign memory, which outlives every attachment.
    unsafe {
        let attachment = handle.site.attach_foreign(start.add(branch), &writer)?;
        vm.engine().publish(start, branch + LONGEST_BRANCH)?;
        Ok(attachment)
    }
}

fn note_detached(caller: &Caller) {
    if caller.is_attached.replace(false) {
        caller.record.attachments.update(|count| count - 1);
    }
}

fn detach(caller: &Caller) -> Option<()> {
    note_detached(caller);
    caller.attachment.take().map(drop)
}

/// The call can still be made until the next reclaim.
pub fn drop_attachment(vm: &Vm) -> Option<()> {
    detach(&*vm.any_caller()?)
}

/// It detaches the call, and leaves an attachment that must do no harm when it goes.
pub fn drop_callers_code(vm: &Vm) -> Option<()> {
    drop_code_of(&*vm.any_caller()?)
}

pub fn drop_code_of(caller: &Caller) -> Option<()> {
    let code = caller.code.borrow_mut().take_if(|code| Rc::strong_count(code) == 1)?;
    note_detached(caller);
    caller.function.set(None);
    drop(code);
    slots::note_code_dropped(caller);
    Some(())
}

pub fn drop_caller(vm: &Vm) -> Option<()> {
    // Those that can no longer be called go first, or they would crowd out the rest.
    let useless = vm.callers.find(|caller| caller.function.get().is_none());
    let caller = useless.or_else(|| vm.any_caller())?;
    discard(vm, &caller);
    Some(())
}

pub fn discard(vm: &Vm, caller: &Rc<Caller>) {
    vm.callers.remove(caller);
    note_detached(caller);
}
