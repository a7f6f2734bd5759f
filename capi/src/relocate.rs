//! Updates a family's cached words after a collector has moved objects.

use std::ffi::c_void;

use picache::{Fate, WordRole};

use crate::boundary::catch_panics;
use crate::family::picache_family;
use crate::invalidate::{picache_report_fn, send_report};
use crate::pointer::required;
use crate::status::*;

/// A key: that of a receiver, even an immediate; a second key; the key that a site is bound to; or an
/// operand with PICACHE_ROLE_KEY.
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

/// The PICACHE_WORD_* for a role.
fn role_constant(role: WordRole) -> u32 {
    match role {
        WordRole::Key => PICACHE_WORD_KEY,
        WordRole::Selector => PICACHE_WORD_SELECTOR,
        WordRole::Token => PICACHE_WORD_TOKEN,
        WordRole::UserWord => PICACHE_WORD_USER,
        WordRole::Interface => PICACHE_WORD_INTERFACE,
        _ => PICACHE_WORD_REFERENCE,
    }
}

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
    catch_panics(|| {
        let family = required("family", family)?;
        let moved = required("moved", moved)?;
        let new_value = |role, mut word| {
            // SAFETY: the C caller passed `context` for `moved` to be called with, and `word` is writable.
            let is_alive = unsafe { moved(context, role_constant(role), &mut word) };
            if is_alive { Some(word) } else { None }
        };
        // SAFETY: the C caller has stopped every thread at a safepoint, and its callbacks leave the
        // family's sites and words alone.
        let changed = unsafe { family.0.relocate(new_value) }?;
        // SAFETY: the C caller passed `context` for `report` to be called with.
        unsafe { send_report(&changed, report, context) };
        Ok(())
    })
}

/// The word has died.
pub const PICACHE_FATE_DEAD: u32 = 0;
/// The word lives, and the next minor collection may move it or find it dead.
pub const PICACHE_FATE_YOUNG: u32 = 1;
/// The word lives, and no later minor collection will change it. A word that is no address, such as a
/// number, is old from the start.
pub const PICACHE_FATE_OLD: u32 = 2;

/// As picache_moved_fn, for a minor collection. It stores the word's new value if there is one, and
/// returns one of PICACHE_FATE_*.
pub type picache_fate_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, role: u32, word: *mut u64) -> u32>;

/// As picache_family_relocate, for a minor collection, and on the same conditions. `moved` is shown only
/// the words that have been cached since the last one, and those that it then said were still young. The
/// cost follows their number, and not the size of the family.
///
/// The first call shows every word. From then on the family keeps track of new ones, which makes each
/// miss a little slower. A word that is cached again is shown again, even if it is old.
///
/// Once `moved` has said that a word is old, and while the family holds it, no minor collection may move
/// it, find it dead or give its value to another word.
///
/// An unknown fate counts as PICACHE_FATE_YOUNG, since the objects have moved already. The relocation is
/// completed and reported, and then gives PICACHE_ERROR_INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn picache_family_relocate_young(
    family: Option<&picache_family>,
    moved: picache_fate_fn,
    report: picache_report_fn,
    context: *mut c_void,
) -> picache_status {
    catch_panics(|| {
        let family = required("family", family)?;
        let moved = required("moved", moved)?;
        let mut unknown_fate = None;
        let fate_of = |role, mut word| {
            // SAFETY: the C caller passed `context` for `moved` to be called with, and `word` is writable.
            let fate = unsafe { moved(context, role_constant(role), &mut word) };
            match fate {
                PICACHE_FATE_DEAD => Fate::Dead,
                PICACHE_FATE_YOUNG => Fate::Young(word),
                PICACHE_FATE_OLD => Fate::Old(word),
                _ => {
                    unknown_fate = Some(fate);
                    Fate::Young(word)
                }
            }
        };
        // SAFETY: the C caller has stopped every thread at a safepoint, its callbacks leave the family's
        // sites and words alone, and its minor collections leave old words alone.
        let changed = unsafe { family.0.relocate_young(fate_of) }?;
        // SAFETY: the C caller passed `context` for `report` to be called with.
        unsafe { send_report(&changed, report, context) };
        match unknown_fate {
            Some(fate) => Err(unknown("fate", fate)),
            None => Ok(()),
        }
    })
}
