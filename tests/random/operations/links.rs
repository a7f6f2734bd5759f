//! Attaching calls, and the ways in which an attachment ends.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use picache::{Attachment, Code, CodePtr, Error};

use crate::call::Way;
use crate::support::asm::{self, Forwarder};
use crate::support::foreign::ForeignCode;
use crate::vm::{Caller, Handle, Vm};

const FOREIGN_BYTES: usize = 1 << 20;
/// Room for one forwarder, aligned as a block of code is.
const FOREIGN_SLOT: usize = 64;

pub fn attach(vm: &Vm) -> Option<()> {
    attach_to(vm, &*vm.any_site()?, any_way(vm))
}

pub fn any_way(vm: &Vm) -> Way {
    if vm.plan.direct_calls_only { Way::Aligned } else { vm.dice.pick(&Way::ATTACHED) }
}

pub fn attach_to(vm: &Vm, handle: &Handle, way: Way) -> Option<()> {
    let Forwarder { bytes, branch } = match way {
        Way::Unaligned => Forwarder::padded(vm.dice.below(8)),
        Way::Tail | Way::ForeignTail if vm.dice.below(2) == 0 => Forwarder::tail(),
        Way::Tail | Way::ForeignTail => Forwarder::tail_for(handle.site.family()),
        _ => Forwarder::aligned(),
    };
    let engine = vm.engine();
    let (code, function) = if matches!(way, Way::Foreign | Way::ForeignTail) {
        engine.patching().ok()?;
        let memory = vm.foreign.get_or_init(|| ForeignCode::new(FOREIGN_BYTES));
        let offset = vm.foreign_used.replace(vm.foreign_used.get() + FOREIGN_SLOT);
        memory.write(&engine, offset, &bytes);
        (None, memory.address(offset).into())
    } else {
        let code = vm.granted(asm::install(&engine, &bytes))?;
        let start = code.start();
        (Some(Rc::new(code)), start)
    };
    add_caller(vm, handle, way, code, function, branch)
}

/// Gives a detached call to any site, perhaps while a miss from its last one is being resolved.
pub fn attach_again(vm: &Vm) -> Option<()> {
    let (caller, handle) = (vm.any_caller()?, vm.sites.any(&vm.dice)?);
    let function = caller.function.get()?;
    vm.callers.remove(&caller);
    detach(&caller);
    add_caller(vm, &handle, caller.way, caller.code.take(), function, caller.branch)
}

fn add_caller(
    vm: &Vm,
    handle: &Handle,
    way: Way,
    code: Option<Rc<Code>>,
    function: CodePtr,
    branch: usize,
) -> Option<()> {
    let attachment = vm.granted(match &code {
        Some(code) => handle.site.attach(code, branch).inspect(|_| _ = code.publish().unwrap()),
        None => attach_foreign(vm, handle, function, branch),
    })?;
    handle.record.attachments.update(|count| count + 1);
    vm.callers.add(Caller {
        record: Rc::clone(&handle.record),
        way,
        function: Cell::new(Some(function)),
        branch,
        attachment: RefCell::new(Some(attachment)),
        code: RefCell::new(code),
        is_attached: Cell::new(true),
    });
    Some(())
}

fn attach_foreign(
    vm: &Vm,
    handle: &Handle,
    function: CodePtr,
    branch: usize,
) -> Result<Attachment, Error> {
    let (start, writer) = (function.as_ptr(), vm.foreign.get().expect("it is mapped").writer());
    // SAFETY: the function has a slot of the foreign memory, which outlives every attachment.
    unsafe {
        let attachment = handle.site.attach_foreign(start.add(branch), &writer)?;
        vm.engine().publish(start, FOREIGN_SLOT)?;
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
    let caller = vm.any_caller()?;
    let code = caller.code.borrow_mut().take_if(|code| Rc::strong_count(code) == 1)?;
    note_detached(&caller);
    caller.function.set(None);
    drop(code);
    Some(())
}

pub fn drop_caller(vm: &Vm) -> Option<()> {
    // Those that can no longer be called go first, or they would crowd out the rest.
    let useless = vm.callers.find(|caller| caller.function.get().is_none());
    let caller = useless.or_else(|| vm.any_caller())?;
    vm.callers.remove(&caller);
    note_detached(&caller);
    Some(())
}
