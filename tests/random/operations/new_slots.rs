//! Choosing the form and the length of a new inline slot, and attaching it.

use picache::{Action, Code, CodePtr, SiteState, SlotOptions};
use picache_testkit::asm::{CALL, Form, LONGEST_SLOT, NOP, OwnRegisters, SlotFunction};

use super::{calls, changes, links, slots, warming};
use crate::call::Way;
use crate::coverage::{self, Seen};
use crate::gated::{self, Gate, SlotPlace};
use crate::guard::Guard;
use crate::oracle::CLASSES;
use crate::recovery;
use crate::served;
use crate::slot::{self, Moment, Slot};
use crate::vm::{Handle, Vm};

/// The fallback stores through the third argument, which no action reads.
const MARK: (usize, u32) = (2, 0);

fn any_form(vm: &Vm, handle: &Handle) -> Form {
    let own = OwnRegisters::choose(|end| vm.dice.below(end));
    // Argument 1 can be the receiver only if no guard reads it.
    let may_share = handle.record.table.guard == Guard::OneWord;
    match vm.dice.below(7) {
        0 | 1 => Form::Plain,
        2 if may_share => Form::Own(own.sharing_receiver_with(1)),
        2 | 3 => Form::Own(own),
        _ => Form::Calling,
    }
}

/// The options with which a JIT asks for the length of a slot that it has yet to place.
fn options_for(vm: &Vm, form: &Form, way: Way) -> SlotOptions {
    if way.is_foreign() { form.options().near(gated::foreign_address(vm)) } else { form.options() }
}

/// Its length is often one that the engine gives, or just too little.
pub fn any_function(vm: &Vm, handle: &Handle, way: Way) -> SlotFunction {
    let Handle { site, record, .. } = handle;
    let dice = &vm.dice;
    let form = any_form(vm, handle);
    let class = record.any_class(dice);
    let action = record.table.method(record.selector, class).action;
    let (key, second) = record.table.keys(class);
    let shortest = CALL.len();
    let given = match dice.below(8) {
        0 | 1 => site.family().slot_len(key, second, action),
        2 | 3 => vm.granted(site.slot_len(&options_for(vm, &form, way))).flatten(),
        4 => {
            vm.granted(site.family().cold_slot_len(action, &options_for(vm, &form, way))).flatten()
        }
        5 => Some(shortest + NOP.len() * dice.below((LONGEST_SLOT - shortest) / NOP.len())),
        _ => None,
    };
    let len = match given {
        Some(len) if dice.one_in(4) => (len - NOP.len()).max(shortest),
        Some(len) => len,
        None => dice.pick(&[64, 128, LONGEST_SLOT]),
    };
    SlotFunction { form, len, remainder: any_remainder(vm), mark: MARK }
}

fn any_remainder(vm: &Vm) -> Option<usize> {
    // With one thread, a gate may start anywhere.
    let remainders = if vm.plan.single_threaded { 8 } else { 5 };
    let remainder = vm.dice.pick(&[None, Some(4), Some(vm.dice.below(remainders))]);
    remainder.map(|it| it - it % NOP.len())
}

/// Attaches the slot of a function that is in `code`, or else in foreign memory.
pub fn attach(
    vm: &Vm,
    handle: &Handle,
    code: Option<&Code>,
    function: CodePtr,
    place: SlotPlace,
) -> Slot {
    let SlotPlace { range, fallback, form, .. } = place.clone();
    let Handle { site, record, .. } = handle;
    let engine = vm.engine();
    let small_before = engine.stats().small_slots;
    let inline = match code {
        Some(code) => {
            let start = gated::offset_in(code, function);
            let range = start + range.start..start + range.end;
            let inline = site.attach_slot_with(code, range, start + fallback, &form.options());
            code.publish().unwrap();
            inline
        }
        // SAFETY: the function has that part of the foreign memory, which outlives every slot.
        None => unsafe {
            let gate = function.as_ptr().add(range.start);
            let fallback = function.as_ptr().add(fallback);
            let writer = gated::foreign_writer(vm);
            let inline = site.attach_slot_foreign_with(
                gate,
                range.len(),
                fallback,
                &writer,
                &form.options(),
            );
            engine.publish(gate, range.len()).unwrap();
            inline
        },
    };
    let mut slot = Slot::new(inline.unwrap(), record, function, place, code.is_none());
    check_place(vm, handle, &slot, function);

    let standing = slot.check(vm, handle, Moment::Attached);
    let counted = engine.stats().small_slots - small_before;
    slot.began_small = counted > 0;
    if standing.is_best {
        assert_eq!(counted, 0, "{:?} has room for {:x?}", slot.place, standing.profile);
    } else if !standing.is_armed && standing.trial.is_none() && slot.needed(handle).is_some() {
        assert_eq!(counted, 1, "{:?} has no room for {:x?}", slot.place, standing.profile);
        coverage::note(Seen::SmallSlot { is_armed: false });
    }
    slot
}

/// The engine knows where a new slot is, and where it returns to.
pub fn check_place(vm: &Vm, handle: &Handle, slot: &Slot, function: CodePtr) {
    let SlotPlace { range, fallback, form, .. } = &slot.place;
    let Handle { site, record, .. } = handle;
    let inside = function.addr() + range.start + vm.dice.below(range.len());
    assert_eq!(
        vm.engine().faulting_slot(inside).map(|it| (it.site, it.user_word, it.fallback.addr())),
        Some((record.id, record.user_word.get(), function.addr() + fallback))
    );
    let is_listed =
        site.return_addresses().iter().any(|it| it.addr() == function.addr() + range.end);
    assert_eq!(is_listed, *form == Form::Calling, "the end of a {form:?} slot");
}

fn any_way(vm: &Vm) -> Way {
    if !vm.plan.direct_calls_only && vm.dice.one_in(2) { Way::ForeignSlot } else { Way::Slot }
}

/// Warms a site, and gives it a slot of the length that `Site::slot_len` asks for.
pub fn fitted(vm: &Vm) -> Option<()> {
    let handle = warming::any_site(vm)?;
    let form = any_form(vm, &handle);
    warming::rewarm(vm, &handle, &form);
    attach_fitted(vm, &handle, form)
}

/// As [`fitted`], for a megamorphic site whose selector's methods have one handler. A slot that makes
/// no call can probe no other table, and the VM's tables hold only plain calls.
pub fn megamorphic(vm: &Vm) -> Option<()> {
    let handle = vm.any_site()?;
    let record = &handle.record;
    let (form, like) = match record.overflow.get() {
        SiteState::Hashed => (any_form(vm, &handle), record.table.new_action(&vm.dice)),
        _ => (Form::Calling, Action::call(record.table.any_code(&vm.dice))),
    };
    changes::make_alike(vm, &record.table, record.selector, like)?;
    warming::restart(vm, &handle);
    warming::look_up(vm, &handle, 0..CLASSES);
    attach_fitted(vm, &handle, form)
}

fn attach_fitted(vm: &Vm, handle: &Handle, form: Form) -> Option<()> {
    let way = any_way(vm);
    let len = vm.granted(handle.site.slot_len(&options_for(vm, &form, way)))??;
    attach_with_room(vm, handle, way, form, len)?;
    coverage::note(Seen::FittedSlot { is_foreign: way.is_foreign() });
    Some(())
}

/// Warms a site, and gives it a slot that is a little shorter than `Site::slot_len` asks for.
pub fn too_short(vm: &Vm) -> Option<()> {
    let handle = warming::any_site(vm)?;
    let form = any_form(vm, &handle);
    warming::rewarm(vm, &handle, &form);
    let way = any_way(vm);
    let needed = vm.granted(handle.site.slot_len(&options_for(vm, &form, way)))??;
    let len = (needed - NOP.len()).max(CALL.len());
    let function = SlotFunction { form, len, remainder: None, mark: MARK };
    let caller = links::attach_function(vm, &handle, way, &function)?;
    let is_counted = caller.slot.borrow().as_ref()?.began_small;

    // A length may have bytes to spare. But a slot that is not counted as small has the best body.
    let mut standing = slot::check(vm, &caller, Moment::Attached)?;
    standing.is_best = !is_counted;
    coverage::note_if(is_counted && standing.is_armed, Seen::SmallSlot { is_armed: true });
    served::survey(vm, &caller, &calls::target_of(&caller)?, &standing);
    Some(())
}

/// Gives a site a slot of the length that `Family::cold_slot_len` asks for, if its cases are of the
/// kind that this allows for: objects, whose actions differ only in an offset.
pub fn cold(vm: &Vm) -> Option<()> {
    let handle = warming::any_site(vm)?;
    let table = &handle.record.table;
    let form = any_form(vm, &handle);
    warming::rewarm(vm, &handle, &form);
    let profile = handle.site.profile();
    let like = profile.cases.first().filter(|_| !profile.state.is_megamorphic())?.action;
    let is_usual = profile.cases.iter().all(|case| {
        let class = table.class_of(case);
        let mut objects =
            table.guard.second_key(class).into_iter().chain([table.guard.first(class)]);
        !objects.any(|class| table.is_immediate(class))
            && served::have_one_handler(table, case.action, like)
            && served::operands(case.action)[..2] == served::operands(like)[..2]
    });
    if !is_usual {
        return None;
    }
    let way = any_way(vm);
    let options = options_for(vm, &form, way);
    let len = vm.granted(handle.site.family().cold_slot_len(like, &options))?;
    let is_ruled_out = form != Form::Calling && like.code().is_some();
    assert_eq!(len.is_none(), is_ruled_out, "{form:?} and {like:x?}");
    attach_with_room(vm, &handle, way, form, len?)?;
    coverage::note(Seen::ColdSlot { is_probe: profile.state == SiteState::Polymorphic });
    Some(())
}

/// Attaches a slot that the engine has promised is long enough, and calls it.
fn attach_with_room(vm: &Vm, handle: &Handle, way: Way, form: Form, len: usize) -> Option<()> {
    let mut function = SlotFunction { form, len, remainder: any_remainder(vm), mark: MARK };
    if let Some(remainder) = function.remainder {
        function.len += Gate::at(vm, remainder).idle_bytes();
    }
    // Tidying may have begun a trial, and the length is not for that.
    if function.len > LONGEST_SLOT || (vm.plan.tidies && recovery::is_on_trial(handle)) {
        return None;
    }
    let caller = links::attach_function(vm, handle, way, &function)?;
    let has_room = |slot: &Slot| slot.inline.is_armed() && !slot.began_small;
    let has_room = caller.slot.borrow().as_ref().is_some_and(has_room);
    assert!(has_room, "{function:?} is too short for {}", handle.site.dump());
    slots::call_through(vm, &caller, Moment::Attached)
}
