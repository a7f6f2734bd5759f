//! Builds a function with any assembler: records its calls, inline slots and watchpoints as they are
//! emitted, and then installs it in one step.

use std::borrow::Borrow;
use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};

use picache::{Code, CodeBuilder, Label, Site};

use crate::Address;
use crate::boundary::{catch_panics, create, free, produce};
use crate::built_code::picache_built_code;
use crate::engine::picache_engine;
use crate::number::Flags;
use crate::pointer::{array, required};
use crate::site::{borrow_site, picache_site};
use crate::slot_options::{picache_slot_options, read_slot_options};
use crate::status::*;
use crate::watch::picache_watch;

/// Records the calls, inline slots and watchpoints of one function while a JIT emits it. One thread may
/// use it at a time.
///
/// Each function that records one is told the offset that the assembler has come to, and gives the bytes
/// to emit there. If it fails, it has recorded nothing. picache_builder_finish then takes all of the
/// function's bytes. The assembler must not move code once it has been emitted.
///
/// A site that is given to a builder must not be freed until the builder is finished or freed. A watch
/// may be freed at once. The finished code needs neither handle.
pub struct picache_builder {
    /// The true lifetime is that of the sites, which the C caller keeps alive.
    builder: CodeBuilder<'static>,
    /// The label for each `picache_label`, starting with that for 1.
    labels: Vec<Label>,
    /// The bytes that were last given to the C caller.
    last_bytes: Vec<u8>,
}

/// Instructions for a JIT to emit. Its layout is final. Those from a builder last until that builder is
/// next passed to any function.
#[repr(C)]
pub struct picache_bytes {
    pub start: *const u8,
    pub len: usize,
}

/// A place in a function's code. It can be used before it is bound, and means nothing to any other
/// builder. It is never zero.
pub type picache_label = usize;

/// Writes a function's `len` bytes into `buffer`, given that they will run at the address `start`. It
/// cannot fail, so to give up, note that in `context` and free the finished code without running it.
pub type picache_fill_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, start: Address, buffer: *mut u8, len: usize)>;

/// The code is packed, as by picache_code_new_packed.
pub const PICACHE_BUILDER_PACKED: u32 = 1;

const BUILDER_FLAGS: u32 = PICACHE_BUILDER_PACKED;

impl picache_bytes {
    fn new(bytes: &[u8]) -> picache_bytes {
        picache_bytes { start: bytes.as_ptr(), len: bytes.len() }
    }
}

impl picache_builder {
    /// The label with this number. It refuses a number that the builder has not given out.
    fn label(&self, number: picache_label) -> Result<Label> {
        match number.checked_sub(1).and_then(|index| self.labels.get(index)) {
            Some(&label) => Ok(label),
            None => Err(invalid(format_args!("{number} is not a label of this builder"))),
        }
    }
}

/// A site that the C caller owns, in the form that a `CodeBuilder` keeps.
struct BorrowedSite(ManuallyDrop<Site>);

impl BorrowedSite {
    fn new(handle: Option<&picache_site>) -> Result<BorrowedSite> {
        borrow_site(handle).map(BorrowedSite)
    }
}

impl Borrow<Site> for BorrowedSite {
    fn borrow(&self) -> &Site {
        &self.0
    }
}

/// The body of a function that gives bytes to emit: runs `make`, keeps its bytes in the builder, and
/// points `out` at them.
fn give_bytes(
    builder: Option<&mut picache_builder>,
    out: Option<&mut MaybeUninit<picache_bytes>>,
    make: impl FnOnce(&mut picache_builder) -> Result<Vec<u8>>,
) -> picache_status {
    produce(out, || {
        let handle = required("builder", builder)?;
        handle.last_bytes = make(handle)?;
        Ok(picache_bytes::new(&handle.last_bytes))
    })
}

/// The bytes that a function starts with if it is reached indirectly, as any callee may be: BTI c, or
/// ENDBR64. They last for good.
#[unsafe(no_mangle)]
pub extern "C" fn picache_landing_pad() -> picache_bytes {
    picache_bytes::new(Code::landing_pad())
}

/// Starts a function. `flags` has any of PICACHE_BUILDER_*.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_new(
    engine: Option<&picache_engine>,
    flags: u32,
    out: Option<&mut MaybeUninit<*mut picache_builder>>,
) -> picache_status {
    create(out, || {
        let engine = required("engine", engine)?;
        let flags = Flags::new("builder", flags, BUILDER_FLAGS)?;
        let builder = engine.0.code_builder().packed(flags.has(PICACHE_BUILDER_PACKED));
        Ok(picache_builder { builder, labels: Vec::new(), last_bytes: Vec::new() })
    })
}

/// Abandons a function that has not been finished.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_free(builder: Option<Box<picache_builder>>) {
    free(builder);
}

/// Gives the bytes of a call through `site`, with no inline slot.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_call(
    builder: Option<&mut picache_builder>,
    site: Option<&picache_site>,
    offset: usize,
    out: Option<&mut MaybeUninit<picache_bytes>>,
) -> picache_status {
    give_bytes(builder, out, |handle| Ok(handle.builder.call(BorrowedSite::new(site)?, offset)))
}

/// Gives the bytes of a tail call through `site`. They write one of its family's scratch registers.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_tail_call(
    builder: Option<&mut picache_builder>,
    site: Option<&picache_site>,
    offset: usize,
    out: Option<&mut MaybeUninit<picache_bytes>>,
) -> picache_status {
    give_bytes(builder, out, |handle| {
        Ok(handle.builder.tail_call(BorrowedSite::new(site)?, offset))
    })
}

/// Gives the bytes of an inline slot for `site`, which the code around it treats as a call. Its fallback
/// is the builder's to make: see picache_builder_fallbacks. `options` may be null.
///
/// A warm site gets the length that its cases need, and a cold one room for what `options->expects`. If
/// a slot would serve no call, the bytes are a plain call. It fails if the options are impossible or
/// name registers, and if picache_engine_patching does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_builder_slot(
    builder: Option<&mut picache_builder>,
    site: Option<&picache_site>,
    offset: usize,
    options: *const picache_slot_options,
    out: Option<&mut MaybeUninit<picache_bytes>>,
) -> picache_status {
    give_bytes(builder, out, |handle| {
        let site = BorrowedSite::new(site)?;
        // SAFETY: the C caller's `options` is null, or it and its arrays have the lengths that it gives.
        let options = unsafe { read_slot_options(options, site.0.family()) }?;
        Ok(handle.builder.slot(site, offset, &options)?)
    })
}

/// As picache_builder_slot, with a fallback that the VM emits at a label, as a slot with registers of
/// its own needs. That code has a picache_builder_call through the same site, and jumps back to the end
/// of these bytes. If a slot would serve no call, the bytes only jump to the label.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_builder_slot_with_fallback(
    builder: Option<&mut picache_builder>,
    site: Option<&picache_site>,
    offset: usize,
    options: *const picache_slot_options,
    fallback: picache_label,
    out: Option<&mut MaybeUninit<picache_bytes>>,
) -> picache_status {
    give_bytes(builder, out, |handle| {
        let site = BorrowedSite::new(site)?;
        // SAFETY: the C caller's `options` is null, or it and its arrays have the lengths that it gives.
        let options = unsafe { read_slot_options(options, site.0.family()) }?;
        let fallback = handle.label(fallback)?;
        Ok(handle.builder.slot_with_fallback(site, offset, &options, fallback)?)
    })
}

/// Gives the bytes of a watchpoint, which does nothing until `watch` fires and from then on jumps to
/// `target`. Either way it changes no register and no flag.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_watchpoint(
    builder: Option<&mut picache_builder>,
    watch: Option<&picache_watch>,
    offset: usize,
    target: picache_label,
    out: Option<&mut MaybeUninit<picache_bytes>>,
) -> picache_status {
    give_bytes(builder, out, |handle| {
        let watch = required("watch", watch)?;
        let target = handle.label(target)?;
        Ok(handle.builder.watchpoint(&watch.0, offset, target))
    })
}

/// Makes a label, which is not bound yet.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_label(
    builder: Option<&mut picache_builder>,
    out: Option<&mut MaybeUninit<picache_label>>,
) -> picache_status {
    produce(out, || {
        let handle = required("builder", builder)?;
        handle.labels.push(handle.builder.label());
        Ok(handle.labels.len())
    })
}

/// Says that `label` is at `offset`.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_bind(
    builder: Option<&mut picache_builder>,
    label: picache_label,
    offset: usize,
) -> picache_status {
    catch_panics(|| {
        let handle = required("builder", builder)?;
        let label = handle.label(label)?;
        handle.builder.bind(label, offset);
        Ok(())
    })
}

/// Gives the bytes of the fallbacks for each picache_builder_slot since the last time, which may be no
/// bytes. Each is a call and a jump back, and no code may fall into them.
///
/// picache_builder_finish puts any that are left after the function. Emit them yourself if unwind
/// information must cover them, or on aarch64 if a slot would be 1,000 KiB from the end.
#[unsafe(no_mangle)]
pub extern "C" fn picache_builder_fallbacks(
    builder: Option<&mut picache_builder>,
    offset: usize,
    out: Option<&mut MaybeUninit<picache_bytes>>,
) -> picache_status {
    give_bytes(builder, out, |handle| Ok(handle.builder.fallbacks(offset)?))
}

/// Puts the function's `len` bytes in code memory, attaches all that was recorded, and publishes it. It
/// frees the builder, even if it fails.
///
/// It gives PICACHE_ERROR_INVALID_CODE if some bytes are not at their offset or a label is not bound. It
/// also fails as picache_code_new and picache_site_attach do, as for a site or a watch of another engine.
/// Then nothing stays attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_builder_finish(
    builder: Option<Box<picache_builder>>,
    bytes: *const c_void,
    len: usize,
    out: Option<&mut MaybeUninit<*mut picache_built_code>>,
) -> picache_status {
    create(out, || {
        let handle = required("builder", builder)?;
        // SAFETY: the C caller's `bytes` is null or has `len` readable bytes.
        let bytes = unsafe { array("bytes", bytes.cast::<u8>(), len) }?;
        Ok(picache_built_code(handle.builder.finish(bytes)?))
    })
}

/// As picache_builder_finish, for `len` bytes that depend on where they will be. It calls `fill` once to
/// get them, unless it fails before that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_builder_finish_with(
    builder: Option<Box<picache_builder>>,
    len: usize,
    fill: picache_fill_fn,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut picache_built_code>>,
) -> picache_status {
    create(out, || {
        let handle = required("builder", builder)?;
        let fill = required("fill", fill)?;
        let code = handle.builder.finish_with(len, |start, buffer| {
            // SAFETY: the C caller passed `context` for `fill` to be called with, and the buffer outlives
            // the call.
            unsafe { fill(context, start.addr(), buffer.as_mut_ptr(), buffer.len()) }
        })?;
        Ok(picache_built_code(code))
    })
}
