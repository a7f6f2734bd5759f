//! What a JIT needs to make calls that the engine patches, if it cannot use a builder: the instructions
//! to emit, memory to emit them in, and attaching them to sites.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use picache::{Attachment, Code, CodeWriter, Patch, Sequence};

use crate::Address;
use crate::boundary::{catch_panics, create, free, produce};
use crate::engine::picache_engine;
use crate::family::picache_family;
use crate::pointer::{Context, array, code_at, fill, required};
use crate::site::{borrow_site, picache_site};
use crate::status::*;

/// Executable memory for the VM's own code, within branch range of the engine's stubs.
pub struct picache_code(pub(crate) Code);

/// A branch that the engine patches. Free it before the code is freed or moved.
pub struct picache_attachment {
    // It is held only to be dropped, which detaches the branch.
    _attachment: Attachment,
}

/// One store that a writer must make.
pub struct picache_patch(*const Patch);

impl picache_patch {
    /// The Rust API's patch.
    pub(crate) fn inner(&self) -> &Patch {
        // SAFETY: a `picache_patch` exists only during the writer's call, while its patch is borrowed.
        unsafe { &*self.0 }
    }
}

/// Makes the `len` bytes at `address` writable, or finds their writable alias, and calls
/// picache_patch_store. The engine flushes afterwards. `len` is 4, unless the bytes belong to an inline
/// slot or a watchpoint. They never cross a multiple of 4,096, with one exception: a single-threaded
/// engine does not align its branches, so four bytes of one may lie in two pages.
///
/// It runs on any thread, under a lock of the engine's, so an engine's writers run one at a time
/// and must not take a lock that is held around calls into picache. It cannot fail, must not use
/// the engine or fork, and must leave the code executable throughout if other threads run it. If it
/// skips the store the process aborts. picache_writer_changing_protection gives a ready one.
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
    catch_panics(|| {
        let sequence = match kind {
            PICACHE_SEQUENCE_CALL => Sequence::call(offset),
            PICACHE_SEQUENCE_GATE => Sequence::gate(offset),
            PICACHE_SEQUENCE_LANDING_PAD => {
                // A landing pad has no branch, so the Rust API has no `Sequence` for it.
                // SAFETY: the C caller's `buffer` is null or has `capacity` writable bytes.
                return unsafe {
                    emit(Code::landing_pad(), 0, buffer, capacity, len, branch_offset)
                };
            }
            REMOVED_TAIL_CALL => {
                return Err(invalid(
                    "PICACHE_SEQUENCE_TAIL_CALL has been removed: use picache_family_tail_call",
                ));
            }
            _ => return Err(unknown("kind of sequence", kind)),
        };
        // SAFETY: the C caller's `buffer` is null or has `capacity` writable bytes.
        unsafe {
            emit(sequence.bytes(), sequence.branch_offset(), buffer, capacity, len, branch_offset)
        }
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
    catch_panics(|| {
        let family = required("family", family)?;
        let sequence = Sequence::tail_call_for(&family.0, offset);
        // SAFETY: the C caller's `buffer` is null or has `capacity` writable bytes.
        unsafe {
            emit(sequence.bytes(), sequence.branch_offset(), buffer, capacity, len, branch_offset)
        }
    })
}

/// Hands a sequence to a C caller: its `bytes`, their length, and the offset of the branch in them.
///
/// The length is stored even if the buffer is too small, so that the caller can try again.
///
/// # Safety
/// Unless it is null, `buffer` has `capacity` writable bytes.
pub(crate) unsafe fn emit(
    bytes: &[u8],
    branch_offset: usize,
    buffer: *mut u8,
    capacity: usize,
    len_out: Option<&mut MaybeUninit<usize>>,
    branch_offset_out: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    required("len", len_out)?.write(bytes.len());
    // SAFETY: `buffer` is null or has `capacity` writable bytes.
    unsafe { fill(buffer, capacity, bytes, "bytes") }?;
    if let Some(out) = branch_offset_out {
        out.write(branch_offset);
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

/// As picache_code_new, aligned to 16 and with half as much room for a guard in front of the block.
/// Small methods then take half the instruction cache, but only the shortest guards, as for a 32-bit
/// key, fall through into them.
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
    catch_panics(|| {
        // SAFETY: the C caller's `bytes` is null or has `len` readable bytes.
        let bytes = unsafe { array("bytes", bytes.cast::<u8>(), len) }?;
        Ok(required("code", code)?.0.write(offset, bytes)?)
    })
}

/// Makes all that has been written and attached safe to run on any thread.
#[unsafe(no_mangle)]
pub extern "C" fn picache_code_publish(code: Option<&picache_code>) -> picache_status {
    catch_panics(|| {
        required("code", code)?.0.publish()?;
        Ok(())
    })
}

/// As picache_code_publish, for `len` readable bytes of the VM's own memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_engine_publish(
    engine: Option<&picache_engine>,
    start: Address,
    len: usize,
) -> picache_status {
    catch_panics(|| {
        let engine = required("engine", engine)?;
        let code = code_at("start", start)?;
        if start.checked_add(len).is_none() {
            return Err(invalid("the range passes the end of memory"));
        }
        // SAFETY: the C caller names `len` bytes of its own memory that are mapped and readable.
        unsafe { engine.0.publish(code, len) }?;
        Ok(())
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
        let site = borrow_site(site)?;
        let code = required("code", code)?;
        let attachment = site.attach(&code.0, offset)?;
        Ok(picache_attachment { _attachment: attachment })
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
        let site = borrow_site(site)?;
        let branch = code_at("branch", branch)?;
        // SAFETY: the C caller keeps `context` valid until the attachment is freed, which is the
        // writer's last use.
        let writer = unsafe { code_writer(writer, context) }?;
        // SAFETY: the code is not running yet. Until the attachment is freed, the C caller keeps the
        // branch mapped and readable, and lets only the writer change it.
        let attachment = unsafe { site.attach_foreign(branch, &writer) }?;
        Ok(picache_attachment { _attachment: attachment })
    })
}

/// Wraps a caller's writer callback as a `CodeWriter`, and refuses a null one.
///
/// # Safety
/// Unless it is null, `writer` can be called with `context` for as long as the result is used.
pub(crate) unsafe fn code_writer(
    writer: picache_writer_fn,
    context: *mut c_void,
) -> Result<CodeWriter> {
    let writer = required("writer", writer)?;
    let context = Context::new(context);
    Ok(CodeWriter::new(move |patch| {
        let handle = picache_patch(ptr::from_ref(patch));
        // SAFETY: the `CodeWriter` is in use, so the context is still valid. `handle` outlives the call.
        unsafe { writer(context.get(), patch.address() as Address, patch.size(), &handle) }
    }))
}

/// Makes the patch's store at its address or a writable alias of it: with one instruction, if other
/// threads could see it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_patch_store(
    patch: Option<&picache_patch>,
    writable: *mut c_void,
) -> picache_status {
    catch_panics(|| {
        let patch = required("patch", patch)?.inner();
        let writable = required("writable", NonNull::new(writable))?;
        // SAFETY: the C caller passes the patch's address or an alias of it, and has made it writable.
        unsafe { patch.store(writable.as_ptr().cast()) };
        Ok(())
    })
}

/// Detaches the call, with one last write. Until the next reclaim it still runs the right method,
/// by asking the resolver.
#[unsafe(no_mangle)]
pub extern "C" fn picache_attachment_free(attachment: Option<Box<picache_attachment>>) {
    free(attachment);
}
