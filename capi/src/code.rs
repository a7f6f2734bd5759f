//! For a JIT: sequences, code memory and attached calls.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use picache::{Attachment, Code, CodeWriter, Patch, Sequence};

use crate::Address;
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::pointer::{Context, array, code_at, create, fill, free, produce, required};
use crate::site::{picache_site, site_at};
use crate::status::*;

/// Executable memory for the VM's own code, within branch range of the engine's stubs.
pub struct picache_code(pub(crate) Code);

/// A branch that the engine patches. Free it before the code is freed or moved.
pub struct picache_attachment {
    _attachment: Attachment,
}

/// One store that a writer must make.
pub struct picache_patch(*const Patch);

/// Makes the `len` bytes at `address` writable, or finds their writable alias, and calls
/// picache_patch_store. The engine flushes afterwards. `len` is 4, unless the bytes belong to an inline
/// slot or a watchpoint; those never cross a multiple of 4,096.
///
/// It runs on any thread, under a lock of the engine's, so an engine's writers run one at a time
/// and must not take a lock that is held around calls into picache. It cannot fail, must not use
/// the engine or fork, and must leave the code executable throughout if other threads run it. If it
/// skips the store the process aborts.
pub type picache_writer_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        address: Address,
        len: usize,
        patch: *const picache_patch,
    ),
>;

/// A call that can be patched in place, after any padding that this takes.
pub const PICACHE_SEQUENCE_CALL: u32 = 1;
/// What code that is reached indirectly starts with, as any callee may be: BTI c, or ENDBR64.
pub const PICACHE_SEQUENCE_LANDING_PAD: u32 = 3;
/// A gate for picache_watch_attach: a jump that is aligned to be opened and closed.
pub const PICACHE_SEQUENCE_GATE: u32 = 4;

/// The number that older headers call PICACHE_SEQUENCE_TAIL_CALL. It is refused, and a new kind of
/// sequence must not take it.
const REMOVED_TAIL_CALL: u32 = 2;

/// The instructions of one of PICACHE_SEQUENCE_*, to be emitted at `offset` from an address that
/// is aligned to 8. Stores their length, and where in them the branch to attach starts (zero for
/// a landing pad). `branch_offset` may be null, and so may `buffer` if `capacity` is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_sequence(
    kind: u32,
    offset: usize,
    buffer: *mut u8,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
    branch_offset: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    guard(|| {
        let sequence = match kind {
            PICACHE_SEQUENCE_CALL => Some(Sequence::call(offset)),
            PICACHE_SEQUENCE_LANDING_PAD => None,
            PICACHE_SEQUENCE_GATE => Some(Sequence::gate(offset)),
            REMOVED_TAIL_CALL => {
                return Err(invalid(
                    "PICACHE_SEQUENCE_TAIL_CALL has been removed: use picache_family_tail_call",
                ));
            }
            _ => return Err(unknown("kind of sequence", kind)),
        };
        // SAFETY: the contract.
        unsafe { emit(sequence.as_ref(), buffer, capacity, len, branch_offset) }
    })
}

/// As picache_sequence, for a tail call that is patched in place, for a site of `family`. Its jump
/// follows an instruction that writes one of the family's scratch registers. The branch is the two
/// together: attach at the first, and never jump past it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_tail_call(
    family: Option<&picache_family>,
    offset: usize,
    buffer: *mut u8,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
    branch_offset: Option<&mut MaybeUninit<usize>>,
) -> picache_status {
    guard(|| {
        let sequence = Sequence::tail_call_for(&required("family", family)?.0, offset);
        // SAFETY: the contract.
        unsafe { emit(Some(&sequence), buffer, capacity, len, branch_offset) }
    })
}

/// With no sequence, a landing pad.
///
/// # Safety
/// `buffer` has room for `capacity` bytes.
pub(crate) unsafe fn emit(
    sequence: Option<&Sequence>,
    buffer: *mut u8,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
    branch_offset: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    let bytes = sequence.map_or(Code::landing_pad(), Sequence::bytes);
    required("len", len)?.write(bytes.len());
    // SAFETY: the caller's promise is the same.
    unsafe { fill(buffer, capacity, bytes) }?;
    if let Some(branch_offset) = branch_offset {
        branch_offset.write(sequence.map_or(0, Sequence::branch_offset));
    }
    Ok(())
}

/// A block of `len` bytes, up to 64 MiB, aligned to 32 and full of traps. A monomorphic site falls
/// through into a callee that starts a block, so give each method its own.
#[unsafe(no_mangle)]
pub extern "C" fn picache_code_new(
    engine: Option<&picache_engine>,
    len: usize,
    out: Option<&mut MaybeUninit<*mut picache_code>>,
) -> picache_status {
    create(out, || Ok(picache_code(required("engine", engine)?.0.allocate(len)?)))
}

/// As picache_code_new, aligned to 16 and with half the room in front. Small methods then take half
/// the cache, but only the shortest guards, as for a 32-bit class word, fall through into them.
#[unsafe(no_mangle)]
pub extern "C" fn picache_code_new_packed(
    engine: Option<&picache_engine>,
    len: usize,
    out: Option<&mut MaybeUninit<*mut picache_code>>,
) -> picache_status {
    create(out, || Ok(picache_code(required("engine", engine)?.0.allocate_packed(len)?)))
}

/// Detaches the calls, inline slots and watchpoints in the block. Its memory is reused once the next
/// epoch is reclaimed, so invalidate it as a target first.
#[unsafe(no_mangle)]
pub extern "C" fn picache_code_free(code: Option<Box<picache_code>>) {
    free(code);
}

/// The address of the block's first byte. It is readable and executable, and not writable.
#[unsafe(no_mangle)]
pub extern "C" fn picache_code_start(
    code: Option<&picache_code>,
    out: Option<&mut MaybeUninit<Address>>,
) -> picache_status {
    produce(out, || Ok(required("code", code)?.0.start().as_ptr() as Address))
}

/// Copies `bytes` to `offset`, unless they would leave the block or cover anything attached. No
/// other thread may be using the handle, or running the bytes that are replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_code_write(
    code: Option<&mut picache_code>,
    offset: usize,
    bytes: *const c_void,
    len: usize,
) -> picache_status {
    guard(|| {
        // SAFETY: the contract.
        let bytes = unsafe { array("bytes", bytes.cast::<u8>(), len) }?;
        Ok(required("code", code)?.0.write(offset, bytes)?)
    })
}

/// Makes all that has been written and attached safe to run on any thread.
#[unsafe(no_mangle)]
pub extern "C" fn picache_code_publish(code: Option<&picache_code>) -> picache_status {
    guard(|| Ok(required("code", code)?.0.publish().map(drop)?))
}

/// As picache_code_publish, for `len` readable bytes of the VM's own memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_engine_publish(
    engine: Option<&picache_engine>,
    start: Address,
    len: usize,
) -> picache_status {
    guard(|| {
        let (engine, code) = (required("engine", engine)?, code_at("start", start)?);
        start.checked_add(len).ok_or_else(|| invalid("the range passes the end of memory"))?;
        // SAFETY: the contract.
        Ok(unsafe { engine.0.publish(code, len) }?)
    })
}

/// Takes over the direct call or jump at `offset` in `code`, whatever its target was. Attach
/// before the code can run, then publish it.
#[unsafe(no_mangle)]
pub extern "C" fn picache_site_attach(
    site: Option<&picache_site>,
    code: Option<&picache_code>,
    offset: usize,
    out: Option<&mut MaybeUninit<*mut picache_attachment>>,
) -> picache_status {
    create(out, || {
        let _attachment = site_at(site)?.attach(&required("code", code)?.0, offset)?;
        Ok(picache_attachment { _attachment })
    })
}

/// As picache_site_attach, for a branch in the VM's own memory. Until the attachment is freed,
/// the instruction must stay mapped and readable, and only `writer` may change it. A forked child
/// must have its own copy of that memory, not a shared one. `context` must last until
/// picache_attachment_free has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_site_attach_foreign(
    site: Option<&picache_site>,
    branch: Address,
    writer: picache_writer_fn,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut picache_attachment>>,
) -> picache_status {
    create(out, || {
        let (site, branch) = (site_at(site)?, code_at("branch", branch)?);
        // SAFETY: the contract.
        let _attachment = unsafe { site.attach_foreign(branch, &code_writer(writer, context)?) }?;
        Ok(picache_attachment { _attachment })
    })
}

/// # Safety
/// Unless it is null, `writer` can be called with `context` for as long as the result is used.
pub(crate) unsafe fn code_writer(
    writer: picache_writer_fn,
    context: *mut c_void,
) -> Result<CodeWriter> {
    let (write, context) = (required("writer", writer)?, Context::new(context));
    Ok(CodeWriter::new(move |patch| {
        let handle = picache_patch(ptr::from_ref(patch));
        // SAFETY: the caller vouches for the writer.
        unsafe { write(context.get(), patch.address() as Address, patch.size(), &handle) }
    }))
}

/// Makes the patch's store at its address or a writable alias of it: with one instruction, if other
/// threads could see it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_patch_store(
    patch: Option<&picache_patch>,
    writable: *mut c_void,
) -> picache_status {
    guard(|| {
        let (patch, writable) =
            (required("patch", patch)?, required("writable", NonNull::new(writable))?);
        // SAFETY: the handle exists only while its patch does, and the contract covers the place.
        unsafe { (*patch.0).store(writable.as_ptr().cast()) };
        Ok(())
    })
}

/// Detaches the call, with one last write. Until the next reclaim it still runs the right method,
/// by asking the resolver.
#[unsafe(no_mangle)]
pub extern "C" fn picache_attachment_free(attachment: Option<Box<picache_attachment>>) {
    free(attachment);
}
