//! Following a collector that moves objects.

use std::ffi::c_void;

use picache::WordRole;

use crate::family::picache_family;
use crate::invalidate::{picache_report_fn, reporting};
use crate::pointer::required;
use crate::status::*;

/// A receiver's key, an immediate's too; a second key; one that a site is bound to; or an operand
/// with PICACHE_ROLE_KEY.
pub const PICACHE_WORD_KEY: u32 = 1;
/// A site's selector, or one that came in a register.
pub const PICACHE_WORD_SELECTOR: u32 = 2;
/// What an answer depends on, or a watch holds.
pub const PICACHE_WORD_TOKEN: u32 = 3;
/// A site's user word, unless that is zero.
pub const PICACHE_WORD_USER: u32 = 4;
/// What a site looks for in an itable.
pub const PICACHE_WORD_INTERFACE: u32 = 5;
/// A constant, a data word, or an operand with PICACHE_ROLE_REFERENCE.
pub const PICACHE_WORD_REFERENCE: u32 = 6;

/// Shown a cached word and its PICACHE_WORD_*, with no lock held. If the word has died it returns
/// false. Otherwise it returns true, and stores the new value if there is one.
pub type picache_moved_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, role: u32, word: *mut u64) -> bool>;

/// Follows a collection that moves objects: `moved` is shown each distinct word of each role once.
/// Two words may swap. Sites keep their state, counts and links. Only what held a dead word is
/// invalidated, and reported; so is what held one of two keys, or selectors, that become equal.
/// Both callbacks get `context`.
///
/// The words in a key's steps, in tables and in programs never change. So an immediate goes on
/// giving its old key: pin that, or choose one that is not an address.
///
/// This thread is at a safepoint, and until it returns every other that uses the engine is stopped
/// at one: in the VM's code, a callee or a resolver. It is not in a peek or an inline slot, nor in
/// any other callback: the event hook, a visitor, a scope's predicate or a code writer. Neither
/// `moved` nor the hook calls, looks up, makes or relocates a site of the family, and `moved` gives
/// it no word, as a replacement or a watch would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_relocate(
    family: Option<&picache_family>,
    moved: picache_moved_fn,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    let relocate = || {
        let (family, moved) = (required("family", family)?, required("moved", moved)?);
        let ask = |role, mut word| {
            let role = match role {
                WordRole::Key => PICACHE_WORD_KEY,
                WordRole::Selector => PICACHE_WORD_SELECTOR,
                WordRole::Token => PICACHE_WORD_TOKEN,
                WordRole::UserWord => PICACHE_WORD_USER,
                WordRole::Interface => PICACHE_WORD_INTERFACE,
                _ => PICACHE_WORD_REFERENCE,
            };
            // SAFETY: the contract.
            unsafe { moved(context, role, &mut word) }.then_some(word)
        };
        // SAFETY: the contract.
        Ok(unsafe { family.0.relocate(ask) }?)
    };
    // SAFETY: the contract.
    unsafe { reporting(report, context, relocate) }
}
