//! Inline slots, which put a site's only case in the VM's own code.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use picache::{InlineSlot, Sequence};

use crate::Address;
use crate::action::picache_action;
use crate::boundary::{catch_panics, create, free, produce};
use crate::code::{code_writer, emit, picache_code, picache_writer_fn};
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::pointer::{code_at, required};
use crate::site::{borrow_site, picache_site};
use crate::status::*;

/// An inline slot: bytes in the VM's code that stand in for a call through a site, and destroy what
/// that call would. Free it before the code is freed or moved.
///
/// While the site has one case, or is bound, and is not counting, the slot is armed: it has that
/// guard and that action. Otherwise it goes to its fallback, an attached call, with the arguments
/// intact. So does any other receiver, and so does a case that is too long or ends in a jump.
///
/// If the call is right at the slot's end, a hit goes on after it. If it is out of line, a hit goes on
/// at the slot's end, and the fallback must jump back there. That is a little quicker when the slot is
/// armed, and much slower when the site turns polymorphic.
///
/// Its first case is written at once, and a different one at the next picache_engine_reclaim. So no
/// point inside a slot is a safepoint.
pub struct picache_slot(InlineSlot);

/// The length of an inline slot that holds this case, and every other of the same kind of action whose
/// keys and operands have no more bits. That includes the keys of immediates, offsets of either sign,
/// and a bound site's action. So ask about the largest keys and operands that you expect. It is zero if
/// no slot can: the action ends in a jump, or takes more than 256 bytes. A family with one word ignores
/// `second_key`.
#[unsafe(no_mangle)]
pub extern "C" fn picache_family_slot_len(
    family: Option<&picache_family>,
    key: u64,
    second_key: u64,
    action: Option<&picache_action>,
    out: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    produce(out, || {
        let family = required("family", family)?;
        let action = family.convert_action("action", action)?;
        Ok(family.0.slot_len(key, second_key, action).unwrap_or(0))
    })
}

/// As picache_sequence, for an inline slot of `slot_len` bytes: a gate and then traps, after up to 7
/// bytes of padding. The slot runs from the branch to the end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_slot_sequence(
    slot_len: usize,
    offset: usize,
    buffer: *mut u8,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
    branch_offset: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    catch_panics(|| {
        let sequence = Sequence::slot(offset, slot_len)?;
        // SAFETY: the C caller's `buffer` is null or has `capacity` writable bytes.
        unsafe {
            emit(sequence.bytes(), sequence.branch_offset(), buffer, capacity, len, branch_offset)
        }
    })
}

/// Takes over the `slot_len` bytes at `offset` in `code`, which start with a gate. `fallback` is an
/// offset in `code` too, within 1,000 KiB of the slot on aarch64. Attach before the code can run,
/// then publish it. A site can have any number of slots. If the call comes next, any padding before it
/// is part of the slot.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_attach_slot(
    site: Option<&picache_site>,
    code: Option<&picache_code>,
    offset: usize,
    slot_len: usize,
    fallback: usize,
    out: Option<&mut MaybeUninit<*mut picache_slot>>,
) -> picache_status {
    create(out, || {
        let site = borrow_site(site)?;
        let code = required("code", code)?;
        // If the sum overflows, the saturated end is past the block too, so `attach_slot` refuses it.
        let bytes = offset..offset.saturating_add(slot_len);
        Ok(picache_slot(site.attach_slot(&code.0, bytes, fallback)?))
    })
}

/// As picache_site_attach_slot, in the VM's own memory. Until the slot is freed, all its bytes and
/// `context` are as picache_site_attach_foreign requires.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_attach_slot_foreign(
    site: Option<&picache_site>,
    gate: Address,
    slot_len: usize,
    fallback: Address,
    writer: picache_writer_fn,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut picache_slot>>,
) -> picache_status {
    create(out, || {
        let site = borrow_site(site)?;
        let gate = code_at("gate", gate)?;
        let fallback = code_at("fallback", fallback)?;
        // SAFETY: the C caller keeps `context` valid until the slot is freed, which is the writer's
        // last use.
        let writer = unsafe { code_writer(writer, context) }?;
        // SAFETY: `fallback` is in the VM's code. Until the slot is freed, the C caller keeps its bytes
        // mapped and readable, and lets only the writer change them.
        let slot = unsafe { site.attach_slot_foreign(gate, slot_len, fallback, &writer) }?;
        Ok(picache_slot(slot))
    })
}

/// Whether the slot holds its site's case now.
#[unsafe(no_mangle)]
pub extern "C" fn picache_slot_is_armed(
    slot: Option<&picache_slot>,
    out: Option<&mut MaybeUninit<bool>>,
) -> picache_status {
    produce(out, || Ok(required("slot", slot)?.0.is_armed()))
}

/// Closes the slot for good, so that it always jumps to its fallback.
#[unsafe(no_mangle)]
pub extern "C" fn picache_slot_free(slot: Option<Box<picache_slot>>) {
    free(slot);
}

/// Whether `pc` is in an inline slot; one that has been freed is known until it is reclaimed. If so,
/// stores its site's id and user word and its fallback, through those pointers that are not null.
///
/// A slot that faults has made no call, and has changed only scratch registers and what its handler
/// had stored already. A thread that faulted on its receiver can be sent to the fallback.
/// Async-signal-safe, so it records no error: a null engine gives false.
#[unsafe(no_mangle)]
pub extern "C" fn picache_engine_faulting_slot(
    engine: Option<&picache_engine>,
    pc: Address,
    site_id: Option<&mut MaybeUninit<u64>>,
    user_word: Option<&mut MaybeUninit<u64>>,
    fallback: Option<&mut MaybeUninit<Address>>,
) -> bool {
    let Some(engine) = engine else { return false };
    let Some(slot) = engine.0.faulting_slot(pc) else { return false };
    if let Some(site_id) = site_id {
        site_id.write(slot.site.into());
    }
    if let Some(user_word) = user_word {
        user_word.write(slot.user_word);
    }
    if let Some(fallback) = fallback {
        fallback.write(slot.fallback.addr());
    }
    true
}
