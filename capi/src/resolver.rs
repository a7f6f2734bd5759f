//! Asking a C resolver. It may throw or `longjmp`, so no frame here has a destructor while it runs.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use picache::{Action, ActionKind, Answer, Miss, Register};

use crate::Address;
use crate::action::{self, picache_action};
use crate::pointer::{produce, required};
use crate::status::*;

/// The `site_id` of a question that no site asked, and of a report of a watch.
pub const PICACHE_NO_SITE: u64 = 0xffff_ffff_ffff_ffff;
/// The most tokens that one answer can depend on.
pub const PICACHE_MAX_TOKENS: usize = 256;

/// What a resolver is asked. The answer must depend only on the selector and the keys.
#[repr(C)]
pub struct picache_question {
    pub size: usize,
    pub selector: u64,
    /// The receiver's key, or the key that the site is bound to.
    pub key: u64,
    pub site_id: u64,
    pub user_word: u64,
    /// The address after the call. Zero for a lookup.
    pub return_address: Address,
    /// The stack pointer once the call has returned, where its stack arguments start: on Windows,
    /// after the 32 bytes of home space. Zero for a lookup.
    pub stack_pointer: Address,
    /// The guard's second word, or zero in a family with one.
    pub second_key: u64,
}

impl picache_question {
    #[inline]
    fn new(miss: &Miss<'_>) -> picache_question {
        let caller = miss.caller();
        picache_question {
            size: size_of::<picache_question>(),
            selector: miss.selector(),
            key: miss.key(),
            site_id: miss.site().map_or(PICACHE_NO_SITE, u64::from),
            user_word: miss.user_word(),
            return_address: caller.map_or(0, |caller| caller.return_address),
            stack_pointer: caller.map_or(0, |caller| caller.stack_pointer),
            second_key: miss.second_key(),
        }
    }
}

/// A miss that is being resolved. Only its resolver may use it, until that returns.
pub struct picache_miss {
    miss: *mut Miss<'static>,
    question: *mut picache_question,
    action: Option<Action>,
    once: bool,
    /// Not a `Vec`, which a `longjmp` would leak.
    tokens: [MaybeUninit<u64>; PICACHE_MAX_TOKENS],
    tokens_len: usize,
}

/// Answers a question with picache_miss_answer. No lock is held: it may call through sites,
/// invalidate, collect, throw or longjmp. The call goes on with the answer, so choose that after
/// any safepoint, or keep its code alive.
///
/// If it returns with no answer, a lookup gives PICACHE_ERROR_NO_ANSWER. A call through machine
/// code has nowhere to go, so the process prints why and aborts.
pub type picache_resolver_fn = Option<
    unsafe extern "C-unwind" fn(
        context: *mut c_void,
        question: *const picache_question,
        miss: *mut picache_miss,
    ),
>;

type Resolver =
    unsafe extern "C-unwind" fn(*mut c_void, *const picache_question, *mut picache_miss);

/// # Safety
/// `resolver` can be called with `context`.
#[cold]
#[inline(never)]
pub(crate) unsafe fn ask(resolver: Resolver, context: *mut c_void, miss: &mut Miss<'_>) -> Answer {
    let (caller, mut question) = (miss.caller(), picache_question::new(miss));
    let mut reply = picache_miss {
        question: &raw mut question,
        miss: ptr::from_mut(miss).cast(),
        action: None,
        once: false,
        tokens: [MaybeUninit::uninit(); PICACHE_MAX_TOKENS],
        tokens_len: 0,
    };
    // SAFETY: the caller vouches for the resolver, and both structs outlive the call.
    unsafe { resolver(context, reply.question, &mut reply) };
    match reply.action {
        None if caller.is_some() => unanswered_call(&question),
        // C cannot answer with null code, so `deliver` knows this for what it is.
        None => Action::call(ptr::null::<u8>()).once(),
        Some(action) if reply.once => action.once(),
        Some(action) => reply.tokens[..reply.tokens_len]
            .iter()
            // SAFETY: the first `tokens_len` have been written.
            .fold(action.into(), |answer, token| answer.depends_on(unsafe { token.assume_init() })),
    }
}

/// It is `extern "C"` so that a failure to print aborts too.
extern "C" fn unanswered_call(question: &picache_question) -> ! {
    let picache_question { selector, key, .. } = question;
    eprintln!("picache: the resolver gave no answer for selector {selector:#x} and key {key:#x}");
    std::process::abort()
}

/// Stores the result of `lookup`. `out` stays a raw pointer, since the resolver may use it too.
///
/// # Safety
/// Unless it is null, `out` is writable.
#[inline(always)]
pub(crate) unsafe fn deliver(
    out: *mut picache_action,
    lookup: impl FnOnce() -> Result<Action>,
) -> picache_status {
    unguarded(|| {
        let out = required("out", NonNull::new(out))?;
        let found = lookup()?;
        // Testing before the conversion keeps the test off the other kinds' paths.
        let action = match found.kind() {
            ActionKind::Call(code) if code.addr() == 0 => {
                return Err(fail(PICACHE_ERROR_NO_ANSWER, "the resolver gave no answer"));
            }
            _ => picache_action::from(found),
        };
        // SAFETY: the caller vouches for the place.
        unsafe { out.write(action) };
        Ok(())
    })
}

/// Sets the answer, in place of any earlier one. After an error there is none.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_answer(
    miss: Option<&mut picache_miss>,
    action: Option<&picache_action>,
) -> picache_status {
    guard(|| {
        let miss = required("miss", miss)?;
        miss.action = None;
        // SAFETY: a `picache_miss` exists only within `ask`, which lends it the `Miss`.
        let asked = unsafe { &*miss.miss };
        miss.action = Some(action::action("action", action, |kind| asked.find_handler(kind))?);
        Ok(())
    })
}

/// The answer is for this call only, and is not cached.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_once(miss: Option<&mut picache_miss>) -> picache_status {
    guard(|| required("miss", miss).map(|miss| miss.once = true))
}

/// Invalidating `token` removes the answer. A token past PICACHE_MAX_TOKENS is an error, and the
/// answer is then not cached.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_depends_on(
    miss: Option<&mut picache_miss>,
    token: u64,
) -> picache_status {
    guard(|| {
        let miss = required("miss", miss)?;
        let Some(slot) = miss.tokens.get_mut(miss.tokens_len) else {
            miss.once = true;
            let message = format_args!("an answer has at most {PICACHE_MAX_TOKENS} tokens");
            return Err(fail(PICACHE_ERROR_OUT_OF_RANGE, message));
        };
        slot.write(token);
        miss.tokens_len += 1;
        Ok(())
    })
}

fn refreshing(
    miss: Option<&mut picache_miss>,
    refresh: impl FnOnce(&mut Miss<'static>) -> Result<()>,
) -> picache_status {
    guard(|| {
        let reply = required("miss", miss)?;
        // SAFETY: a `picache_miss` exists only within `ask`, which lends it both.
        let (miss, question) = unsafe { (&mut *reply.miss, &mut *reply.question) };
        refresh(miss)?;
        (*question, reply.action, reply.tokens_len) = (picache_question::new(miss), None, 0);
        Ok(())
    })
}

/// For a resolver that has collected, or waited for a collection: computes a call's keys again from
/// its saved arguments, and reads the site's words again, all into the question. An answer that is
/// looked up after this is cached under them; an earlier answer and its tokens are forgotten.
///
/// If the site has gone, `site_id` becomes PICACHE_NO_SITE, and its words stay as they were. So where
/// a collection can free a site that is in a miss, the resolver must keep them as its own roots.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_miss_refresh(miss: Option<&mut picache_miss>) -> picache_status {
    refreshing(miss, |miss| {
        miss.caller().ok_or_else(|| invalid("a lookup has no saved registers"))?;
        // SAFETY: the contract.
        unsafe { miss.refresh() };
        Ok(())
    })
}

/// As picache_miss_refresh, for a lookup too, with the keys that the receiver has now. A miss that
/// has no site takes the keys but keeps its selector, and after a collection is not cached.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_refresh_with(
    miss: Option<&mut picache_miss>,
    key: u64,
    second_key: u64,
) -> picache_status {
    refreshing(miss, |miss| {
        miss.refresh_with(key, second_key);
        Ok(())
    })
}

fn saved(
    miss: Option<&mut picache_miss>,
    what: &str,
    find: impl for<'a> FnOnce(&'a mut Miss<'static>) -> Option<&'a mut u64>,
) -> Result<*mut u64> {
    // SAFETY: a `picache_miss` exists only within `ask`, which lends it the `Miss`.
    let miss = unsafe { &mut *required("miss", miss)?.miss };
    if miss.caller().is_none() {
        return Err(invalid("a lookup has no saved registers"));
    }
    let missing = || fail(PICACHE_ERROR_OUT_OF_RANGE, format_args!("no such {what} is saved"));
    find(miss).map(ptr::from_mut).ok_or_else(missing)
}

/// Where the integer argument at `index` is saved until the resolver returns. A collector may
/// rewrite it, and the callee gets the new value. A lookup has no arguments.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_arg(
    miss: Option<&mut picache_miss>,
    index: usize,
    out: Option<&mut MaybeUninit<*mut u64>>,
) -> picache_status {
    produce(out, || saved(miss, "argument", |miss| miss.arg_mut(index)))
}

/// As picache_miss_arg, for any register that a convention can name, a callee-saved one say.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_register(
    miss: Option<&mut picache_miss>,
    number: u32,
    out: Option<&mut MaybeUninit<*mut u64>>,
) -> picache_status {
    let register = u8::try_from(number).ok().map(Register::new);
    produce(out, || saved(miss, "register", |miss| miss.register_mut(register?)))
}
