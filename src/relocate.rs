//! Relocation: following a collector that has moved the objects that keys and other words refer to.
//!
//! A relocation has four steps:
//!
//! 1. **Collect** every word of the VM's that the family holds.
//! 2. **Ask** the VM what has become of each. No lock is held, and nothing changes until the VM has
//!    answered for the last word.
//! 3. **Remove** each answer that holds a *lost* word, by an ordinary sweep, before anything moves.
//!    A word is lost if it has died, or if it is a key or a selector that would become equal to
//!    another.
//! 4. **Apply** the new words: to the records, and then to the machine code. Each word is replaced
//!    once, so two may swap.
//!
//! A minor collection takes the same steps, with only the young words and the records that have
//! them (rule `young-words`).
//!
//! # Rule `stopped-world`
//!
//! **A relocation stops the world, and so may change what is otherwise immutable** under
//! rules `immutable-stubs`, `table-generations`, `slot-bodies` and `lock-free-lookups`. Until it
//! returns, every other thread that uses the engine is stopped at a safepoint: in the VM's code, a
//! callee or a resolver. So no thread is in a stub, a slot, a peek or any other part of the engine.
//! No other callback is a safepoint, on any thread, since its caller may hold old words.
//!
//! Each thing that has old words is dealt with:
//!
//! - A site whose own selector, fixed key or interface is lost is reset. A dead word that it keeps
//!   becomes zero.
//! - A miss that is waiting in its resolver is overtaken, as by an invalidation of everything. The
//!   resolver may *refresh* the miss, which computes its keys again. With the shard locked, it also
//!   reads again the site's words and the count of invalidations. If the site has gone, the miss
//!   gets only the keys.
//! - The record that is kept of a detached call is relocated with the sites.
//! - A cold case is rewritten where it is. So is a stub that is in use, if it still fits and has no
//!   hashed table. The patch points of any other stub go to a miss entry. A selector's stub table
//!   is emptied (rule `table-generations`), and a slot is armed again at once. None of this needs
//!   code memory or is held up by garbage, so a full budget only makes later calls slow.
//! - The hashed tables' old buckets are freed with no grace period, since no thread is in them.
//! - A stub, a case set or a slot's body that is no longer in use keeps its old words. Only a site
//!   with those very words takes it up again, and for that site it is right.
//!
//! The event hook hears of the deaths only once every word has moved, since it may invalidate by
//! the new words. The relocation ends with a barrier, as an invalidation does, since a stopped
//! thread may have fetched a branch or a stub before that was rewritten.

mod fates;

pub use fates::Fate;

use rustc_hash::FxHashSet;

use crate::debug::Named;
use crate::error::Error;
use crate::family::{Family, FamilyCore, Shard};
use crate::invalidate::{Report, Sweep};
use crate::link::RelocatedStubs;
use crate::observe::Cause;
use crate::selection::Selection;
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::words::{Extent, Word, WordMapper, WordRole, list_actions, movable_operands};
use fates::Fates;

impl Family {
    /// Follows a collection that moves objects. `moved` is shown each distinct word of each
    /// [role](WordRole) once, with no lock held, and gives its new value, or `None` if it has died.
    /// Two words may swap.
    ///
    /// Sites keep their state, cases and counts. Only what held a dead word is invalidated, and
    /// reported; so is what held one of two keys, or selectors, that become equal. A live site
    /// whose own selector, user word or [fixed key](crate::SiteOptions::bound_to_key) has died has
    /// zero in its place. An answer that is being resolved is not cached, unless its resolver
    /// [refreshes](crate::Miss::refresh) the miss. The errors are those of
    /// [`Batch::finish`](crate::Batch::finish).
    ///
    /// The words in a [`Key`](crate::Key), [`Tables`](crate::Tables) or a
    /// [`Program`](crate::Program) never change. So an immediate goes on giving its old key: pin
    /// that, or choose one that is not an address.
    ///
    /// # Safety
    /// This thread is at a safepoint, and until it returns every other that uses the engine is
    /// stopped at one: in the VM's code, a callee or a resolver. It is not in a peek or an inline
    /// slot, nor in any other callback: the event hook, a visitor, a
    /// [predicate](crate::Scope::matching) or a `CodeWriter`.
    ///
    /// Neither `moved` nor the hook calls, looks up, makes or relocates a site of the family, and
    /// `moved` gives it no word, as [`replace`](Self::replace) or a watch would.
    pub unsafe fn relocate(
        &self,
        mut moved: impl FnMut(WordRole, u64) -> Option<u64>,
    ) -> Result<Report, Error> {
        // A word that was young stays so, until a minor collection says otherwise.
        let fate = |role, word| moved(role, word).map_or(Fate::Dead, Fate::Young);
        // SAFETY: the caller has stopped the world.
        unsafe { self.relocate_in(Extent::All, fate) }
    }

    /// As [`relocate`](Self::relocate), for a minor collection. `moved` is shown only the words that
    /// have been cached since the last one, and those that it then said were still
    /// [young](Fate::Young). The cost follows their number, and not the size of the family.
    ///
    /// The first call shows every word. From then on the family keeps track of new ones, which
    /// makes each miss a little slower. A word that is cached again is shown again, even if it is
    /// old.
    ///
    /// # Safety
    /// As for `relocate`. Once `moved` has said that a word is [old](Fate::Old), and while the
    /// family holds it, no minor collection moves it, finds it dead or gives its value to another.
    pub unsafe fn relocate_young(
        &self,
        moved: impl FnMut(WordRole, u64) -> Fate,
    ) -> Result<Report, Error> {
        start_young_words(self.core());
        // SAFETY: the caller has stopped the world, and moves only words that are young.
        unsafe { self.relocate_in(Extent::Young, moved) }
    }

    /// # Safety
    /// As for [`relocate`](Self::relocate). No record outside `extent` has a word that `moved`
    /// changes, or that it gives as another's new value.
    unsafe fn relocate_in(
        &self,
        extent: Extent,
        moved: impl FnMut(WordRole, u64) -> Fate,
    ) -> Result<Report, Error> {
        let family = self.core();
        let fates = Fates::ask(collect(family, extent), moved);

        let mut batch = self.engine().batch();
        batch.sweep(self, |sweep| {
            remove_lost(sweep, extent, &fates);
            // SAFETY: the world is stopped until this function returns, which is after the barrier.
            unsafe { apply(family, extent, &fates) };
            // The hook and the report come only now, when every word has moved. They know each site
            // by its new user word. An event keeps its old selector, which may be the very word
            // that died.
            sweep.map_user_words(|word| fates.new_value(WordRole::UserWord, word));
        })?;
        batch.finish()
    }
}

/// Has the family keep track of its young words, unless it does already.
fn start_young_words(family: &FamilyCore) {
    let mut state = family.lock();
    if std::mem::replace(&mut state.has_young_words, true) {
        return;
    }
    state.tables.start_young_words();
    state.conditions.start_young_words();
    drop(state);
    for number in 0..family.shard_count() {
        family.lock_shard(number).cache.start_young_words();
    }
}

/// Step 1. Returns each word once, in order.
fn collect(family: &FamilyCore, extent: Extent) -> Vec<Word> {
    let mut words = FxHashSet::default();
    if extent == Extent::Young {
        for number in 0..family.shard_count() {
            words.extend(family.lock_shard(number).cache.young_words().words());
        }
        let mut state = family.lock();
        words.extend(state.tables.young_words().words());
        words.extend(state.conditions.young_words().words());
    }

    let mut note = |role, value| {
        words.insert(Word { role, value });
        value
    };
    let mapper = &mut WordMapper::new(family.second_word(), &mut note);
    match extent {
        // This is the walk of step 4, so that no word can be changed without having been asked
        // about. Here it changes nothing, since each word is mapped to itself.
        Extent::All => map_records(family, extent, &[], mapper),
        // These last only until the next reclaim, and so all count as young.
        Extent::Young => family.linker().map_detached_words(family.id(), mapper),
    }
    let mut words = Vec::from_iter(words);
    words.sort_unstable();
    words
}

/// Step 3. Nothing has moved yet, so the old words still find the answers.
fn remove_lost(sweep: &mut Sweep<'_>, extent: Extent, fates: &Fates) {
    // A miss that is waiting in its resolver has old words too, so its answer must not be cached.
    safeguard!("parked-miss-not-overtaken", sweep.overtake_everything());
    if fates.lost().next().is_none() {
        return;
    }

    for Word { role, value } in fates.lost() {
        match role {
            WordRole::Key => sweep.invalidate(&Selection::Key(value), Cause::Key),
            WordRole::Selector => sweep.invalidate(&Selection::Selector(value), Cause::Selector),
            WordRole::Token => sweep.invalidate(&Selection::Token(value), Cause::Token),
            // No answer is selected by one of these.
            WordRole::UserWord | WordRole::Interface | WordRole::Reference => {}
        }
    }
    for (action, cause) in actions_with_lost_operands(sweep.family(), extent, fates) {
        sweep.invalidate(&Selection::Action(action), cause);
    }

    // A site may have been made for a word that is lost. If it is megamorphic, removing its answers
    // is not enough: it would keep its selector's table, and its stub would keep the word.
    sweep.reset_sites(extent, |site| {
        let is_route_lost = match site.route {
            Route::FixedKey(key) => fates.is_lost(WordRole::Key, key),
            Route::Itable { interface, .. } => fates.is_lost(WordRole::Interface, interface),
            Route::Hashed | Route::Vtable { .. } => false,
        };
        is_route_lost || fates.is_lost(WordRole::Selector, site.selector)
    });
}

/// Each cached action that has a lost word as an operand, with the cause to report for it. Operands
/// are in no index, so this goes through all of the answers in `extent`.
fn actions_with_lost_operands(
    family: &FamilyCore,
    extent: Extent,
    fates: &Fates,
) -> Vec<(Action, Cause)> {
    let could_be_operand = |word: Word| matches!(word.role, WordRole::Reference | WordRole::Key);
    if !fates.lost().any(could_be_operand) {
        return Vec::new();
    }
    let mut found = Vec::new();
    let walk = |mapper: &mut WordMapper<'_>| map_records(family, extent, &[], mapper);
    for action in list_actions(family.second_word(), walk) {
        let lost = movable_operands(action)
            .find(|&(operand, role)| fates.is_lost(role, action.get(operand)));
        match lost {
            Some((_, WordRole::Key)) => found.push((action, Cause::Key)),
            Some(_) => found.push((action, Cause::Reference)),
            None => {}
        }
    }
    found
}

/// Step 4. Each word is replaced once, so two may swap.
///
/// # Safety
/// No thread is in a stub, a slot or a lookup of the family's, or enters one before the next
/// barrier.
unsafe fn apply(family: &FamilyCore, extent: Extent, fates: &Fates) {
    let mut new_value = |role, word| fates.new_value(role, word);
    let mapper = &mut WordMapper::new(family.second_word(), &mut new_value);
    let moved_selectors = Vec::from_iter(fates.changes(WordRole::Selector).map(|(old, _)| old));
    map_records(family, extent, &moved_selectors, mapper);

    // Machine code has only words that the records have, so step 1 did not need to look at it.
    let if_young = |word| fates.if_young(word);
    let mut stubs = RelocatedStubs::default();
    for number in 0..family.shard_count() {
        let mut shard = family.lock_shard(number);
        for site in shard.cache.sites_in(extent) {
            let Shard { cache, code, .. } = &mut *shard;
            // SAFETY: the caller keeps every thread out of the stubs and the slots.
            let vacated =
                unsafe { family.linker().relocate_site(code, cache, site, &mut stubs, mapper) };
            shard.arm_slots(family, vacated);
        }
        shard.cache.young_words().follow(&if_young);
    }

    let mut state = family.lock();
    state.tables.young_words().follow(&if_young);
    state.conditions.young_words().follow(&if_young);
    if fates.changes(WordRole::Key).next().is_some() {
        state.tables.note_changed_keys();
    }
    state.tables.end_relocation();
    drop(state);

    // Last come the names that the VM gave to its selectors and keys, for profilers. A word that is
    // only named, and not cached, may have died long ago. So the VM was not asked about it, and it
    // keeps its value.
    let renamed = |role, named: fn(u64) -> Named| {
        fates.changes(role).map(move |(old, new)| (named(old), new.map(named)))
    };
    let moves =
        renamed(WordRole::Selector, Named::Selector).chain(renamed(WordRole::Key, Named::Key));
    family.code().lock_names().relocate(moves);
}

/// The walk that steps 1, 3 and 4 share. It shows `mapper` each word in each of the family's records
/// in `extent`, and stores what that gives back. A minor collection must also be told the
/// `moved_selectors`, since a table that has no answer is no record of theirs.
fn map_records(
    family: &FamilyCore,
    extent: Extent,
    moved_selectors: &[u64],
    mapper: &mut WordMapper<'_>,
) {
    for number in 0..family.shard_count() {
        family.lock_shard(number).cache.map_words(extent, mapper);
    }
    let mut state = family.lock();
    match extent {
        Extent::All => state.tables.map_words(mapper),
        Extent::Young => state.tables.map_young_words(moved_selectors, mapper),
    }
    state.conditions.map_words(extent, mapper);
    drop(state);
    family.linker().map_detached_words(family.id(), mapper);
}
