//! What a builder ends with: published code, and all that is attached to it.

use std::mem::MaybeUninit;

use picache::BuiltCode;

use crate::Address;
use crate::boundary::{catch_panics, free, produce};
use crate::pointer::{fill, required};
use crate::status::*;

/// A function's published code, which owns its calls, inline slots and watchpoints. Keep it for as long
/// as the code can run.
pub struct picache_built_code(pub(crate) BuiltCode);

/// A place in built code that a callee or a resolver can return to. Its layout is final.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct picache_return_address {
    pub address: Address,
    /// The offset at which the bytes of that call or slot ended, where the VM's own code goes on.
    pub end_offset: usize,
}

/// Detaches all that is attached to the code. Its memory is reused once the next epoch is reclaimed, so
/// invalidate it as a target first.
#[unsafe(no_mangle)]
pub extern "C" fn picache_built_code_free(code: Option<Box<picache_built_code>>) {
    free(code);
}

/// The address of the first byte, which any thread may now call.
#[unsafe(no_mangle)]
pub extern "C" fn picache_built_code_start(
    code: Option<&picache_built_code>,
    out: Option<&mut MaybeUninit<Address>>,
) -> picache_status {
    produce(out, || Ok(required("code", code)?.0.start().addr()))
}

/// The address of the byte at `offset`, unless that is past the end.
#[unsafe(no_mangle)]
pub extern "C" fn picache_built_code_at(
    code: Option<&picache_built_code>,
    offset: usize,
    out: Option<&mut MaybeUninit<Address>>,
) -> picache_status {
    produce(out, || Ok(required("code", code)?.0.at(offset)?.addr()))
}

/// Whether `address`, a program counter say, is in the code. That includes the builder's fallbacks.
#[unsafe(no_mangle)]
pub extern "C" fn picache_built_code_contains(
    code: Option<&picache_built_code>,
    address: Address,
    out: Option<&mut MaybeUninit<bool>>,
) -> picache_status {
    produce(out, || Ok(required("code", code)?.0.contains(address)))
}

/// Each address that a callee or a resolver can return to, for the VM's stack maps and exception
/// handlers. A slot with the builder's own fallback has that fallback's address, and with
/// PICACHE_SLOT_MAY_CALL its own end too. Both have the slot's end as their `end_offset`.
///
/// Stores their number in `len`. `capacity` counts addresses, and `buffer` may be null if it is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_built_code_return_addresses(
    code: Option<&picache_built_code>,
    buffer: *mut picache_return_address,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    catch_panics(|| {
        let mut addresses = Vec::new();
        for (address, end_offset) in required("code", code)?.0.return_addresses() {
            addresses.push(picache_return_address { address: address.addr(), end_offset });
        }
        required("len", len)?.write(addresses.len());
        // SAFETY: the C caller's `buffer` is null or has room for `capacity` addresses.
        unsafe { fill(buffer, capacity, &addresses, "addresses") }
    })
}

/// How many inline slots the code has. A site that got a plain call in place of a slot adds none.
#[unsafe(no_mangle)]
pub extern "C" fn picache_built_code_slot_count(
    code: Option<&picache_built_code>,
    out: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    produce(out, || Ok(required("code", code)?.0.slots().len()))
}

/// Whether a slot serves some of its site's calls now. `index` is below picache_built_code_slot_count,
/// and goes by the order in which the slots were recorded.
#[unsafe(no_mangle)]
pub extern "C" fn picache_built_code_slot_is_armed(
    code: Option<&picache_built_code>,
    index: usize,
    out: Option<&mut MaybeUninit<bool>>,
) -> picache_status {
    produce(out, || {
        let slots = required("code", code)?.0.slots();
        let Some(slot) = slots.get(index) else {
            let message =
                format_args!("`index` is {index}, but the code has {} slots", slots.len());
            return Err(fail(PICACHE_ERROR_OUT_OF_RANGE, message));
        };
        Ok(slot.is_armed())
    })
}
