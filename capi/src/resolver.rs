//! Asks a resolver that is written in C, and collects its answer.
//!
//! A resolver may throw or `longjmp`. A `longjmp` runs no destructors, so while a resolver runs, no
//! frame of this crate may hold a value that has one.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use picache::{Action, ActionKind, Answer, Miss, Register};

use crate::Address;
use crate::action::{convert_action, picache_action};
use crate::boundary::{catch_panics, produce, status_of};
use crate::pointer::required;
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
    /// The question as the miss now stands.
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
    /// The Rust API's miss, which `ask` has borrowed. Its true lifetime is that of the resolver's call.
    miss: *mut Miss<'static>,
    /// The question that the resolver was shown, which a refresh rewrites.
    question: *mut picache_question,
    /// The action that the resolver has answered with, if it has.
    action: Option<Action>,
    /// Whether the answer is for this call only, and must not be cached.
    once: bool,
    /// Whether the answer is right for every receiver. If so, it has at least one token.
    is_for_every_receiver: bool,
    /// The tokens that the answer depends on. It is an array because a `longjmp` would leak a `Vec`.
    tokens: [MaybeUninit<u64>; PICACHE_MAX_TOKENS],
    /// How many of `tokens` have been written.
    tokens_len: usize,
}

impl picache_miss {
    /// The Rust API's miss.
    fn inner(&mut self) -> &mut Miss<'static> {
        // SAFETY: a `picache_miss` exists only within `ask`, which does not use its borrow of the miss
        // while the resolver runs.
        unsafe { &mut *self.miss }
    }

    /// The Rust API's miss, if a call through machine code made it. A lookup's miss is refused.
    fn inner_of_call(&mut self) -> Result<&mut Miss<'static>> {
        let miss = self.inner();
        if miss.caller().is_none() {
            return Err(invalid("a lookup has no saved registers"));
        }
        Ok(miss)
    }

    /// Starts again after a refresh: rewrites the question, and forgets the answer, its tokens and that
    /// it was for every receiver.
    fn restart(&mut self) {
        let question = picache_question::new(self.inner());
        // SAFETY: the question is a local of `ask`, which outlives this `picache_miss`.
        unsafe { self.question.write(question) };
        self.action = None;
        self.is_for_every_receiver = false;
        self.tokens_len = 0;
    }

    /// Adds a token that the answer depends on, and refuses one too many.
    fn add_token(&mut self, token: u64) -> Result<()> {
        if self.tokens_len == PICACHE_MAX_TOKENS {
            // Invalidating this token could not find the answer, so the answer must not be cached.
            self.once = true;
            let message = format_args!("an answer has at most {PICACHE_MAX_TOKENS} tokens");
            return Err(fail(PICACHE_ERROR_OUT_OF_RANGE, message));
        }
        self.tokens[self.tokens_len].write(token);
        self.tokens_len += 1;
        Ok(())
    }

    /// Makes the resolver's answer from its action, and from what it has said about caching.
    fn answer(&self, action: Action) -> Answer {
        if self.once {
            return action.once();
        }
        let mut answer = Answer::from(action);
        for (index, token) in self.tokens[..self.tokens_len].iter().enumerate() {
            // SAFETY: the first `tokens_len` tokens have been written.
            let token = unsafe { token.assume_init() };
            // Each token removes the whole answer, so the first will do for `for_every_receiver`.
            if index == 0 && self.is_for_every_receiver {
                answer = action.for_every_receiver(token);
            } else {
                answer = answer.depends_on(token);
            }
        }
        answer
    }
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

/// A `picache_resolver_fn` that is not null.
type Resolver =
    unsafe extern "C-unwind" fn(*mut c_void, *const picache_question, *mut picache_miss);

/// Puts a miss to a C resolver, and returns its answer.
///
/// # Safety
/// `resolver` can be called with `context`.
#[cold]
#[inline(never)]
pub(crate) unsafe fn ask(resolver: Resolver, context: *mut c_void, miss: &mut Miss<'_>) -> Answer {
    let is_call = miss.caller().is_some();
    let mut question = picache_question::new(miss);
    let mut reply = picache_miss {
        question: &raw mut question,
        miss: ptr::from_mut(miss).cast(),
        action: None,
        once: false,
        is_for_every_receiver: false,
        tokens: [MaybeUninit::uninit(); PICACHE_MAX_TOKENS],
        tokens_len: 0,
    };
    // SAFETY: `resolver` can be called with `context`, and both structs outlive the call.
    unsafe { resolver(context, reply.question, &mut reply) };
    match reply.action {
        Some(action) => reply.answer(action),
        None if is_call => unanswered_call(&question),
        // The Rust API needs some answer. A C resolver cannot answer with a call of null code, so that
        // stands for no answer, and `deliver` turns it into an error.
        None => Action::call(ptr::null::<u8>()).once(),
    }
}

/// The answer to each miss of a family with PICACHE_FAMILY_NO_RESOLVER. A C resolver cannot answer with
/// null code and a data word, so [`deliver`] knows it and turns it into an error.
pub(crate) fn answer_with_no_resolver() -> Answer {
    Action::call_with(ptr::null::<u8>(), 0).once()
}

/// Ends the process, because a call through machine code got no answer and has nowhere to go.
///
/// It is `extern "C"` so that a panic while printing aborts too, and does not unwind into the VM.
extern "C" fn unanswered_call(question: &picache_question) -> ! {
    let picache_question { selector, key, .. } = question;
    eprintln!("picache: the resolver gave no answer for selector {selector:#x} and key {key:#x}");
    std::process::abort()
}

/// The body of a lookup function: runs `lookup`, and stores the action that it finds in `out`.
///
/// `out` is a raw pointer and not a `&mut`, because the resolver may use the same place meanwhile.
///
/// # Safety
/// Unless it is null, `out` is writable.
#[inline(always)]
pub(crate) unsafe fn deliver(
    out: *mut picache_action,
    lookup: impl FnOnce() -> Result<Action>,
) -> picache_status {
    status_of(|| {
        let out = required("out", NonNull::new(out))?;
        let found = lookup()?;
        // A call of null code stands for a missing answer or resolver. Testing for it before the
        // conversion lets the compiler leave the test out for the other kinds of action.
        let action = match found.kind() {
            ActionKind::Call(code) if code.addr() == 0 => {
                return Err(fail(PICACHE_ERROR_NO_ANSWER, "the resolver gave no answer"));
            }
            ActionKind::CallWith(code, _) if code.addr() == 0 => {
                let message = "the lookup missed, and its family has no resolver";
                return Err(fail(PICACHE_ERROR_NO_RESOLVER, message));
            }
            _ => picache_action::from(found),
        };
        // SAFETY: `out` is not null, so it is writable.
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
    catch_panics(|| {
        let reply = required("miss", miss)?;
        // Forget the earlier answer first, so that an error leaves none.
        reply.action = None;
        let action = convert_action("action", action, |kind| reply.inner().find_handler(kind))?;
        reply.action = Some(action);
        Ok(())
    })
}

/// The answer is for this call only, and is not cached.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_once(miss: Option<&mut picache_miss>) -> picache_status {
    catch_panics(|| {
        let reply = required("miss", miss)?;
        reply.once = true;
        Ok(())
    })
}

/// Invalidating `token` removes the answer. A token past PICACHE_MAX_TOKENS is an error, and the
/// answer is then not cached.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_depends_on(
    miss: Option<&mut picache_miss>,
    token: u64,
) -> picache_status {
    catch_panics(|| required("miss", miss)?.add_token(token))
}

/// As picache_miss_depends_on, and says that the answer is right for every receiver of the selector,
/// immediates included, until `token` is invalidated. Class hierarchy analysis finds such answers: a
/// method that nothing overrides. picache_miss_once overrules it.
///
/// An unlinked site that gets the answer is bound, and has no guard. Any other site caches it for this
/// key alone, as does every site whose keys have two words. Once it is invalidated the site is unlinked
/// again, and can learn ordinary cases.
///
/// The site knows only the key that was asked about. So before another receiver needs another action,
/// invalidate the token or the selector: that receiver's key would find nothing.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_for_every_receiver(
    miss: Option<&mut picache_miss>,
    token: u64,
) -> picache_status {
    catch_panics(|| {
        let reply = required("miss", miss)?;
        reply.add_token(token)?;
        reply.is_for_every_receiver = true;
        Ok(())
    })
}

/// For a resolver that has collected, or waited for a collection: computes a call's keys again from
/// its saved arguments, and reads the site's words again, all into the question. An answer that is
/// looked up after this is cached under them; an earlier answer and its tokens are forgotten, and so
/// is picache_miss_for_every_receiver.
///
/// If the site has gone, `site_id` becomes PICACHE_NO_SITE, and its words stay as they were. So where
/// a collection can free a site that is in a miss, the resolver must keep them as its own roots.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_miss_refresh(miss: Option<&mut picache_miss>) -> picache_status {
    catch_panics(|| {
        let reply = required("miss", miss)?;
        let miss = reply.inner_of_call()?;
        // SAFETY: the C caller's collector has updated the saved arguments, so they are again as the
        // family's keys describe.
        unsafe { miss.refresh() };
        reply.restart();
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
    catch_panics(|| {
        let reply = required("miss", miss)?;
        reply.inner().refresh_with(key, second_key);
        reply.restart();
        Ok(())
    })
}

/// The address of a saved argument or register, or an error if the miss did not save it. `what` says
/// which of the two it is, for the message.
fn saved_address(what: &str, saved: Option<&mut u64>) -> Result<*mut u64> {
    match saved {
        Some(place) => Ok(ptr::from_mut(place)),
        None => Err(fail(PICACHE_ERROR_OUT_OF_RANGE, format_args!("no such {what} is saved"))),
    }
}

/// Where the integer argument at `index` is saved until the resolver returns. A collector may
/// rewrite it, and the callee gets the new value. A lookup has no arguments.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_arg(
    miss: Option<&mut picache_miss>,
    index: usize,
    out: Option<&mut MaybeUninit<*mut u64>>,
) -> picache_status {
    produce(out, || {
        let miss = required("miss", miss)?.inner_of_call()?;
        saved_address("argument", miss.arg_mut(index))
    })
}

/// As picache_miss_arg, for any register that a convention can name, a callee-saved one say.
#[unsafe(no_mangle)]
pub extern "C" fn picache_miss_register(
    miss: Option<&mut picache_miss>,
    number: u32,
    out: Option<&mut MaybeUninit<*mut u64>>,
) -> picache_status {
    produce(out, || {
        let miss = required("miss", miss)?.inner_of_call()?;
        let saved = match u8::try_from(number) {
            Ok(number) => miss.register_mut(Register::new(number)),
            Err(_) => None,
        };
        saved_address("register", saved)
    })
}
