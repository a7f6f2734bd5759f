//! Inline slots, which put a site's dispatch in the VM's own code.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use picache::{InlineSlot, Sequence};

use crate::Address;
use crate::boundary::{catch_panics, create, free, produce};
use crate::code::{code_writer, emit, picache_code, picache_writer_fn};
use crate::engine::picache_engine;
use crate::pointer::{code_at, fill, required};
use crate::site::{borrow_site, picache_site};
use crate::slot_options::{picache_slot_options, read_slot_options};
use crate::status::*;

/// An inline slot: bytes in the VM's code that stand in for a call through a site. Free it before the
/// code is freed or moved.
///
/// While the slot is armed it has the best code that fits for what its site is: a guard and an action,
/// a probe of a table, or just the action of a bound site. Any receiver that this code does not serve
/// goes to the slot's fallback, an attached call, with the arguments intact. So does every receiver
/// while the site is unlinked or counting. A slot holds methods only with PICACHE_SLOT_MAY_CALL.
///
/// If the call is out of line, a hit goes on at the slot's end, and the fallback must jump back there.
/// That is the quickest while the slot serves the site. If the call is right at the slot's end, a hit
/// goes on after it. That costs less if the slot turns out to be of no use.
///
/// A slot destroys what the call would, unless its options give it registers of its own. Its first code
/// is written at once. Other code is written by picache_epoch_new and its picache_engine_reclaim, or with
/// PICACHE_ENGINE_SINGLE_THREADED as soon as the site is hot. So no point inside a slot is a safepoint.
pub struct picache_slot(InlineSlot);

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
    // SAFETY: the options may be null.
    unsafe {
        picache_site_attach_slot_with(site, code, offset, slot_len, fallback, ptr::null(), out)
    }
}

/// As picache_site_attach_slot, for a slot that may call or has its own registers. `options` may be
/// null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_attach_slot_with(
    site: Option<&picache_site>,
    code: Option<&picache_code>,
    offset: usize,
    slot_len: usize,
    fallback: usize,
    options: *const picache_slot_options,
    out: Option<&mut MaybeUninit<*mut picache_slot>>,
) -> picache_status {
    create(out, || {
        let site = borrow_site(site)?;
        let code = required("code", code)?;
        // SAFETY: the C caller's `options` is null, or it and its arrays have the lengths that it gives.
        let options = unsafe { read_slot_options(options, site.family()) }?;
        // If the sum overflows, the saturated end is past the block too, so it is refused.
        let bytes = offset..offset.saturating_add(slot_len);
        Ok(picache_slot(site.attach_slot_with(&code.0, bytes, fallback, &options)?))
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
    let options = ptr::null();
    // SAFETY: the options may be null, and the two functions ask the same of their other arguments.
    unsafe {
        picache_site_attach_slot_foreign_with(
            site, gate, slot_len, fallback, writer, context, options, out,
        )
    }
}

/// As picache_site_attach_slot_foreign, for a slot that may call or has its own registers. `options`
/// may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_attach_slot_foreign_with(
    site: Option<&picache_site>,
    gate: Address,
    slot_len: usize,
    fallback: Address,
    writer: picache_writer_fn,
    context: *mut c_void,
    options: *const picache_slot_options,
    out: Option<&mut MaybeUninit<*mut picache_slot>>,
) -> picache_status {
    create(out, || {
        let site = borrow_site(site)?;
        let gate = code_at("gate", gate)?;
        let fallback = code_at("fallback", fallback)?;
        // SAFETY: the C caller's `options` is null, or it and its arrays have the lengths that it gives.
        let options = unsafe { read_slot_options(options, site.family()) }?;
        // SAFETY: the C caller keeps `context` valid until the slot is freed, which is the writer's
        // last use.
        let writer = unsafe { code_writer(writer, context) }?;
        // SAFETY: `fallback` is in the VM's code. Until the slot is freed, the C caller keeps its bytes
        // mapped and readable, and lets only the writer change them.
        let slot =
            unsafe { site.attach_slot_foreign_with(gate, slot_len, fallback, &writer, &options) }?;
        Ok(picache_slot(slot))
    })
}

/// Each address that a callee of the site can return to, in order: the end of each attached call, and
/// of each slot with PICACHE_SLOT_MAY_CALL. A tail call or an entry has its caller's. The list changes
/// only as those are attached and freed.
///
/// Stores their number in `len`. `capacity` counts addresses, and `buffer` may be null if it is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_return_addresses(
    site: Option<&picache_site>,
    buffer: *mut Address,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    catch_panics(|| {
        let pointers = borrow_site(site)?.return_addresses();
        let addresses: Vec<Address> = pointers.iter().map(|pointer| pointer.addr()).collect();
        required("len", len)?.write(addresses.len());
        // SAFETY: the C caller's `buffer` is null or has room for `capacity` addresses.
        unsafe { fill(buffer, capacity, &addresses, "addresses") }
    })
}

/// Whether the slot serves some of its site's calls now.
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
