//! Families: making and retiring one, and the lookups that need no site.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use picache::{Action, Engine, Family, FamilyBuilder, Key};

use crate::action::{convert_action, picache_action};
use crate::boundary::{catch_panics, create, free, produce};
use crate::describe::{convert_key, picache_convention, picache_step, picache_tables};
use crate::engine::picache_engine;
use crate::number::Flags;
use crate::pointer::{Context, array, required, text};
use crate::resolver::{answer_with_no_resolver, ask, deliver, picache_resolver_fn};
use crate::sized::{self, Growable};
use crate::status::*;

/// Sites that share a key, a convention, a resolver and a hashed table.
pub struct picache_family(pub(crate) Family);

impl picache_family {
    /// Converts a caller's action, whose kind may be one of this family's handlers.
    #[inline]
    pub(crate) fn convert_action(
        &self,
        name: &str,
        given: Option<&picache_action>,
    ) -> Result<Action> {
        convert_action(name, given, |kind| self.0.find_handler(kind))
    }
}

/// Sites relink however often they are invalidated, and never go megamorphic for that.
pub const PICACHE_FAMILY_NO_RELINK_LIMIT: u32 = 1;
/// `second_key` gives a selector that arrives in a register, as in `object[name]`.
/// PICACHE_SCOPE_SELECTOR matches it as well as the site's own, and PICACHE_SCOPE_KEY does not.
pub const PICACHE_FAMILY_SECOND_IS_SELECTOR: u32 = 2;
/// Turns recovery off. A site then loses cases only by an invalidation or a reset, and the hashed tables
/// evict answers only when they are full.
///
/// By default caches recover, by forgetting what is no longer in use. Every so many reclaims, a
/// polymorphic or megamorphic site has a trial: each receiver misses once more, and the site keeps only
/// those that it still meets. An answer in the hashed tables that no call has needed for many reclaims
/// is evicted.
pub const PICACHE_FAMILY_NO_RECOVERY: u32 = 4;
/// `resolver` is null, for an interpreter that brings one to each lookup, as with
/// picache_site_lookup_with. Any other lookup gives PICACHE_ERROR_NO_RESOLVER if it misses. So does an
/// attempt to get a site's entry or to attach a call.
pub const PICACHE_FAMILY_NO_RESOLVER: u32 = 8;

const FAMILY_FLAGS: u32 = PICACHE_FAMILY_NO_RELINK_LIMIT
    | PICACHE_FAMILY_SECOND_IS_SELECTOR
    | PICACHE_FAMILY_NO_RECOVERY
    | PICACHE_FAMILY_NO_RESOLVER;

/// The options of a family. All that they point to is copied, but for `context`, which must last until
/// no call or lookup of the family can run or start. That can be after its sites are freed, since an
/// attachment outlives its site, and a detached call still asks the resolver.
#[repr(C)]
pub struct picache_family_options {
    pub size: usize,
    /// Null only with PICACHE_FAMILY_NO_RESOLVER.
    pub resolver: picache_resolver_fn,
    pub context: *mut c_void,
    /// From the receiver to its key. With no steps, argument 0 is the key.
    pub key: *const picache_step,
    pub key_len: usize,
    /// From the arguments to the address that a field's offset counts from. With no steps, it is
    /// the receiver after the key's steps that come before a load.
    pub field_base: *const picache_step,
    pub field_base_len: usize,
    /// Null for the platform's C convention.
    pub convention: *const picache_convention,
    /// Null if every megamorphic site is hashed.
    pub tables: *const picache_tables,
    /// A site that links and is invalidated this many times in a row, each time with no reclaim in
    /// between, goes megamorphic. It is up to 255, and zero means 16.
    pub relink_limit: u32,
    /// Any of PICACHE_FAMILY_*.
    pub flags: u32,
    /// From an argument to a second word that guards compare too, so that `a + b` can depend on both
    /// operands' classes. Start with PICACHE_STEP_ARG. With no steps, guards have one word.
    pub second_key: *const picache_step,
    pub second_key_len: usize,
    /// The most answers that the hashed tables hold, up to 2^28. Zero means 2^20. The engine's
    /// budget limits them too. Full tables evict an answer for one that is asked for twice.
    pub hashed_limit: usize,
}

// SAFETY: `size` comes first, and the other fields are integers and nullable pointers.
unsafe impl Growable for picache_family_options {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, second_key);
}

impl picache_family_options {
    /// Makes a builder with all these options.
    ///
    /// # Safety
    /// Each array and struct that the options point to is null or as long as its length or `size` says.
    /// `resolver` is null, or can be called with `context` whenever a call or lookup of the family misses.
    unsafe fn builder(&self, engine: &Engine) -> Result<FamilyBuilder> {
        // SAFETY: `key` is null or has `key_len` steps.
        let key = unsafe { array("key", self.key, self.key_len) }?;
        // SAFETY: `second_key` is null or has `second_key_len` steps.
        let second_key = unsafe { array("second_key", self.second_key, self.second_key_len) }?;
        // SAFETY: `field_base` is null or has `field_base_len` steps.
        let field_base = unsafe { array("field_base", self.field_base, self.field_base_len) }?;
        // SAFETY: `convention` is null or as long as its `size` says, and its arrays have their lengths.
        let convention =
            unsafe { sized::read_or_default("convention", self.convention)?.convert() }?;
        // SAFETY: `tables` is null or as long as its `size` says.
        let tables = unsafe { sized::read_or_default("tables", self.tables) }?.convert()?;
        let flags = Flags::new("family", self.flags, FAMILY_FLAGS)?;

        // SAFETY: `resolver` is null, or can be called with `context` whenever the family misses.
        let mut builder = unsafe { self.start_builder(engine, convert_key(key)?, flags) }?;
        builder = builder.convention(convention).tables(tables);
        builder = builder.recovery(!flags.has(PICACHE_FAMILY_NO_RECOVERY));
        if !field_base.is_empty() {
            builder = builder.field_base(convert_key(field_base)?);
        }
        builder = with_second_key(builder, second_key, flags)?;
        self.with_limits(builder, flags)
    }

    /// Makes a builder with only the key and the resolver.
    ///
    /// # Safety
    /// `resolver` is null, or can be called with `context` whenever a call or lookup of the family misses.
    unsafe fn start_builder(
        &self,
        engine: &Engine,
        key: Key,
        flags: Flags,
    ) -> Result<FamilyBuilder> {
        if flags.has(PICACHE_FAMILY_NO_RESOLVER) {
            if self.resolver.is_some() {
                return Err(invalid("a family cannot both have and lack a resolver"));
            }
            return Ok(engine.family(key, |_| answer_with_no_resolver()).resolver_is_stand_in());
        }
        let resolver = required("resolver", self.resolver)?;
        let context = Context::new(self.context);
        Ok(engine.family(key, move |miss| {
            // SAFETY: a call or lookup of the family has missed, so the context is still valid.
            unsafe { ask(resolver, context.get(), miss) }
        }))
    }

    /// Sets the relink limit and the limit of the hashed tables, unless they are left as the defaults.
    fn with_limits(&self, mut builder: FamilyBuilder, flags: Flags) -> Result<FamilyBuilder> {
        if flags.has(PICACHE_FAMILY_NO_RELINK_LIMIT) {
            if self.relink_limit != 0 {
                return Err(invalid("a family cannot both have and lack a relink limit"));
            }
            // Zero means no limit in Rust. C needs the flag, because there zero means the default.
            builder = builder.relink_limit(0);
        } else if self.relink_limit != 0 {
            builder = builder.relink_limit(self.relink_limit);
        }
        if self.hashed_limit != 0 {
            builder = builder.hashed_limit(self.hashed_limit);
        }
        Ok(builder)
    }
}

/// Gives the family's guards a second word, if there are steps to compute one.
fn with_second_key(
    builder: FamilyBuilder,
    steps: &[picache_step],
    flags: Flags,
) -> Result<FamilyBuilder> {
    if flags.has(PICACHE_FAMILY_SECOND_IS_SELECTOR) {
        if steps.is_empty() {
            return Err(invalid("a second selector needs steps in `second_key`"));
        }
        Ok(builder.second_selector(convert_key(steps)?))
    } else if steps.is_empty() {
        Ok(builder)
    } else {
        Ok(builder.second_key(convert_key(steps)?))
    }
}

/// Makes a family. An engine holds up to 65,535, and keeps each until it is retired and reclaimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_new(
    engine: Option<&picache_engine>,
    options: *const picache_family_options,
    out: Option<&mut MaybeUninit<*mut picache_family>>,
) -> picache_status {
    create(out, || {
        let engine = required("engine", engine)?;
        // SAFETY: the C caller's `options` is null or as long as its `size` says.
        let options = unsafe { sized::read("options", options) }?;
        // SAFETY: the C caller's arrays and structs have the lengths that it gave, and it keeps the
        // resolver's context valid until no call or lookup of the family can run.
        let builder = unsafe { options.builder(&engine.0) }?;
        Ok(picache_family(builder.build()?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn picache_family_free(family: Option<Box<picache_family>>) {
    free(family);
}

/// Ends the family and frees the handle; picache_family_free frees only the handle. The resolver's
/// context is not used again, and the reclaim of a later epoch frees the family's memory.
///
/// Each call or lookup through the family must have reached its callee or ended, and none may start.
/// One that is in the resolver has not, even if its site has been freed. While the family has sites,
/// attachments or inline slots this gives PICACHE_ERROR_FAMILY_IN_USE, and the handle stays valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_retire(family: *mut picache_family) -> picache_status {
    catch_panics(|| {
        let handle = required("family", NonNull::new(family))?;
        // `retire` takes the family by value, but a refusal must leave the handle at its address. So the
        // family is moved out of its box, and the box is kept until the outcome is known.
        // SAFETY: the handle is live. The box is refilled below, or else freed without its content.
        let picache_family(family) = unsafe { handle.read() };
        // SAFETY: the C caller has seen each call and lookup through the family reach its callee or
        // end, and starts no other.
        match unsafe { family.retire() } {
            Ok(()) => {
                let empty_box = handle.cast::<MaybeUninit<picache_family>>().as_ptr();
                // SAFETY: `create` made the handle from a box, and `MaybeUninit` does not drop the
                // family a second time.
                drop(unsafe { Box::from_raw(empty_box) });
                Ok(())
            }
            Err(refused) => {
                // SAFETY: the box is still allocated, and is empty, so nothing is overwritten.
                unsafe { handle.write(picache_family(refused.family)) };
                Err(refused.error.into())
            }
        }
    })
}

/// Gives a selector a name of up to 1,024 bytes of UTF-8, for dumps, and for what profilers and
/// debuggers call the stubs that are made from now on. It is copied, and kept until it is replaced, or
/// removed by an empty one. A resolver may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_name_selector(
    family: Option<&picache_family>,
    selector: u64,
    name: *const c_char,
) -> picache_status {
    catch_panics(|| {
        // SAFETY: the C caller's `name` is null or a C string, and the family copies it.
        let name = unsafe { text("name", name) }?;
        Ok(required("family", family)?.0.name_selector(selector, name)?)
    })
}

/// As picache_family_name_selector, for a key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_name_key(
    family: Option<&picache_family>,
    key: u64,
    name: *const c_char,
) -> picache_status {
    catch_panics(|| {
        let family = required("family", family)?;
        // SAFETY: the C caller's `name` is null or a C string, and the family copies it.
        let name = unsafe { text("name", name) }?;
        Ok(family.0.name_key(key, name)?)
    })
}

/// The key of `receiver`, as a stub computes it. What the key loads must be readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_key_of(
    family: Option<&picache_family>,
    receiver: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> picache_status {
    produce(out, || {
        let family = required("family", family)?;
        // SAFETY: the C caller passes a receiver for which all that the key loads is readable.
        Ok(unsafe { family.0.key_of(receiver) })
    })
}

/// As picache_family_key_of, for the guard's second word and the argument that it comes from. Zero
/// in a family with one word.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_second_key_of(
    family: Option<&picache_family>,
    argument: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> picache_status {
    produce(out, || {
        let family = required("family", family)?;
        // SAFETY: the C caller passes an argument for which all that the second key loads is readable.
        Ok(unsafe { family.0.second_key_of(argument) })
    })
}

/// Refuses a lookup with one word if the family's keys have two. `instead` names the function that
/// takes both words, for the message.
pub(crate) fn check_one_word(family: &Family, instead: &str) -> Result<()> {
    if family.has_second_key() {
        return Err(invalid(format_args!("the family's keys have two words: use {instead}")));
    }
    Ok(())
}

/// The action for a send that has no site, from the hashed table or else the resolver. A family with
/// two words refuses it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_family_lookup(
    family: Option<&picache_family>,
    selector: u64,
    key: u64,
    out: *mut picache_action,
) -> picache_status {
    let lookup = || {
        let family = required("family", family)?;
        check_one_word(&family.0, "picache_family_lookup2")?;
        Ok(family.0.lookup(selector, key))
    };
    // SAFETY: the C caller's `out` is null or writable.
    unsafe { deliver(out, lookup) }
}

/// As picache_family_lookup, with `resolver` and `context` standing in for the family's own.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_family_lookup_with(
    family: Option<&picache_family>,
    selector: u64,
    key: u64,
    resolver: picache_resolver_fn,
    context: *mut c_void,
    out: *mut picache_action,
) -> picache_status {
    let lookup = || {
        let family = required("family", family)?;
        let resolver = required("resolver", resolver)?;
        check_one_word(&family.0, "picache_family_lookup2")?;
        Ok(family.0.lookup_with(selector, key, move |miss| {
            // SAFETY: the C caller passed `context` for `resolver` to be called with.
            unsafe { ask(resolver, context, miss) }
        }))
    };
    // SAFETY: the C caller's `out` is null or writable.
    unsafe { deliver(out, lookup) }
}

/// As picache_family_lookup_with, for a key of two words. A null `resolver` means the family's own.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn picache_family_lookup2(
    family: Option<&picache_family>,
    selector: u64,
    key: u64,
    second_key: u64,
    resolver: picache_resolver_fn,
    context: *mut c_void,
    out: *mut picache_action,
) -> picache_status {
    let lookup = || {
        let family = required("family", family)?;
        let Some(resolver) = resolver else {
            return Ok(family.0.lookup2(selector, key, second_key));
        };
        Ok(family.0.lookup2_with(selector, key, second_key, move |miss| {
            // SAFETY: the C caller passed `context` for `resolver` to be called with.
            unsafe { ask(resolver, context, miss) }
        }))
    };
    // SAFETY: the C caller's `out` is null or writable.
    unsafe { deliver(out, lookup) }
}
