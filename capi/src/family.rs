//! Families, and lookups that have no site.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use picache::{Action, Family};

use crate::action::{action, picache_action};
use crate::describe::{self, picache_convention, picache_step, picache_tables};
use crate::engine::picache_engine;
use crate::pointer::{Context, array, create, free, produce, required, text};
use crate::resolver::{ask, deliver, picache_resolver_fn};
use crate::sized::{self, Growable};
use crate::status::*;

/// Sites that share a key, a convention, a resolver and a hashed table.
pub struct picache_family(pub(crate) Family);

impl picache_family {
    #[inline]
    pub(crate) fn action(&self, name: &str, given: Option<&picache_action>) -> Result<Action> {
        action(name, given, |kind| self.0.find_handler(kind))
    }
}

/// Sites relink however often they are invalidated, and never go megamorphic for that.
pub const PICACHE_FAMILY_NO_RELINK_LIMIT: u32 = 1;
/// `second_key` gives a selector that arrives in a register, as in `object[name]`.
/// PICACHE_SCOPE_SELECTOR matches it as well as the site's own, and PICACHE_SCOPE_KEY does not.
pub const PICACHE_FAMILY_SECOND_IS_SELECTOR: u32 = 2;

/// All that it points to is copied, but for `context`, which must last until no call or lookup of
/// the family can run or start. An attachment outlives its site, and a detached call still works.
#[repr(C)]
pub struct picache_family_options {
    pub size: usize,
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
    /// A site invalidated this many times, up to 255, goes megamorphic. Zero means 16.
    pub relink_limit: u32,
    /// Any of PICACHE_FAMILY_*.
    pub flags: u32,
    /// From an argument to a second word that guards compare too, so that `a + b` can depend on both
    /// operands' classes. Start with PICACHE_STEP_ARG. With no steps, guards have one word.
    pub second_key: *const picache_step,
    pub second_key_len: usize,
    /// The most answers that the hashed tables hold, up to 2^28. Past it the resolver is asked on
    /// each call that needs another. Zero means 2^20.
    pub hashed_limit: usize,
}

// SAFETY: integers and nullable pointers after `size`, with no padding.
unsafe impl Growable for picache_family_options {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, second_key);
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
        // SAFETY: the contract.
        let (options, key, second, field_base, convention, tables) = unsafe {
            let options = sized::read("options", options)?;
            let key = array("key", options.key, options.key_len)?;
            let second = array("second_key", options.second_key, options.second_key_len)?;
            let field_base = array("field_base", options.field_base, options.field_base_len)?;
            let convention = sized::read_or_default("convention", options.convention)?.convert()?;
            let tables = sized::read_or_default("tables", options.tables)?.convert()?;
            (options, key, second, field_base, convention, tables)
        };
        let has = flags("family", options.flags, 2 * PICACHE_FAMILY_SECOND_IS_SELECTOR - 1)?;
        let resolver = required("resolver", options.resolver)?;
        let context = Context::new(options.context);
        let mut builder = (engine.0)
            // SAFETY: the contract.
            .family(describe::key(key)?, move |miss| unsafe { ask(resolver, context.get(), miss) })
            .convention(convention)
            .tables(tables);
        if !field_base.is_empty() {
            builder = builder.field_base(describe::key(field_base)?);
        }
        builder = match (has(PICACHE_FAMILY_SECOND_IS_SELECTOR), second) {
            (false, []) => builder,
            (true, []) => return Err(invalid("a second selector needs steps in `second_key`")),
            (false, steps) => builder.second_key(describe::key(steps)?),
            (true, steps) => builder.second_selector(describe::key(steps)?),
        };
        builder = match (has(PICACHE_FAMILY_NO_RELINK_LIMIT), options.relink_limit) {
            (false, 0) => builder,
            (true, 1..) => {
                return Err(invalid("a family cannot both have and lack a relink limit"));
            }
            (_, limit) => builder.relink_limit(limit),
        };
        if options.hashed_limit != 0 {
            builder = builder.hashed_limit(options.hashed_limit);
        }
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
    guard(|| {
        let handle = required("family", NonNull::new(family))?;
        // SAFETY: the contract. The handle is a box, whose content is put back or else not dropped again.
        unsafe {
            if let Err(refused) = handle.read().0.retire() {
                handle.write(picache_family(refused.family));
                return Err(refused.error.into());
            }
            drop(Box::from_raw(family.cast::<MaybeUninit<picache_family>>()));
        }
        Ok(())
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
    guard(|| {
        // SAFETY: the contract.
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
    // SAFETY: the contract.
    guard(|| Ok(required("family", family)?.0.name_key(key, unsafe { text("name", name) }?)?))
}

/// The key of `receiver`, as a stub computes it. What the key loads must be readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_key_of(
    family: Option<&picache_family>,
    receiver: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> picache_status {
    // SAFETY: the contract.
    produce(out, || Ok(unsafe { required("family", family)?.0.key_of(receiver) }))
}

/// As picache_family_key_of, for the guard's second word and the argument that it comes from. Zero
/// in a family with one word.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_second_key_of(
    family: Option<&picache_family>,
    argument: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> picache_status {
    // SAFETY: the contract.
    produce(out, || Ok(unsafe { required("family", family)?.0.second_key_of(argument) }))
}

/// Refuses a function for one word in a family whose guards have two. `instead` is the right function.
pub(crate) fn check_one_word(family: &Family, instead: &str) -> Result<()> {
    if family.has_second_key() {
        return Err(invalid(format_args!("the family's guards have two words: use {instead}")));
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
    // SAFETY: the contract.
    unsafe {
        deliver(out, || {
            let family = &required("family", family)?.0;
            check_one_word(family, "picache_family_lookup2")?;
            Ok(family.lookup(selector, key))
        })
    }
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
    // SAFETY: the contract.
    unsafe {
        deliver(out, || {
            let (family, resolver) = (required("family", family)?, required("resolver", resolver)?);
            check_one_word(&family.0, "picache_family_lookup2")?;
            Ok(family.0.lookup_with(selector, key, move |miss| ask(resolver, context, miss)))
        })
    }
}

/// As picache_family_lookup_with, for a guard of two words. A null `resolver` means the family's own.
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
    // SAFETY: the contract.
    unsafe {
        deliver(out, || {
            let family = &required("family", family)?.0;
            let Some(resolver) = resolver else {
                return Ok(family.lookup2(selector, key, second_key));
            };
            Ok(family.lookup2_with(selector, key, second_key, move |it| ask(resolver, context, it)))
        })
    }
}
