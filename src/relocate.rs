//! Relocation: following a collector that has moved the objects that keys and other words refer to.
//!
//! The world is stopped, so this alone may change what is otherwise immutable, such as a stub (rule
//! `stopped-world`). It has four steps:
//!
//! 1. **Collect** every word of the VM's that the family holds.
//! 2. **Ask** the VM what has become of each. Nothing has changed yet, and no lock is held.
//! 3. **Remove** each answer that holds a *lost* word, by an ordinary invalidation. A word is lost
//!    if it has died, or would become equal to another.
//! 4. **Apply** the new words: to the records, and then to the machine code.
//!
//! It ends with a barrier, as an invalidation does, since a stopped thread may have fetched a stub
//! before that was rewritten.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::debug::Named;
use crate::error::Error;
use crate::family::{Family, FamilyCore, Shard};
use crate::invalidate::{Report, Sweep};
use crate::observe::{Case, Cause};
use crate::selection::Selection;
use crate::stubs::action::Action;
use crate::stubs::dispatch::Route;
use crate::words::{WORD_ROLES, WordMapper, WordRole, movable_operands};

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
        moved: impl FnMut(WordRole, u64) -> Option<u64>,
    ) -> Result<Report, Error> {
        let family = self.core();
        let words = collect(family);
        let fates = ask(words, moved);

        let mut batch = self.engine().batch();
        batch.sweep(self, |sweep| {
            remove_lost(sweep, &fates);
            // SAFETY: the world is stopped until this function returns, which is after the barrier.
            unsafe { apply(family, &fates) };
            // The hook and the report come only now, when every word has moved. They know each site
            // by its new user word. An event keeps its old selector, which may be the very word
            // that died.
            sweep.map_user_words(|word| fates.new_value(WordRole::UserWord, word));
        })?;
        batch.finish()
    }
}

/// For each role, a map from the words that the family holds to their new values.
type WordsByRole = [FxHashMap<u64, u64>; WORD_ROLES.len()];

/// What has become of each of the family's words.
struct Fates {
    /// A word that has died has the new value zero.
    new_values: WordsByRole,
    /// The words whose answers must go. Either they have died, or they are two keys or two
    /// selectors that would become equal.
    lost: BTreeSet<(WordRole, u64)>,
}

impl Fates {
    /// A word that the VM was not asked about stays as it is.
    fn new_value(&self, role: WordRole, word: u64) -> u64 {
        self.new_values[role as usize].get(&word).copied().unwrap_or(word)
    }

    fn is_lost(&self, role: WordRole, word: u64) -> bool {
        self.lost.contains(&(role, word))
    }
}

/// Step 1. It uses the same walk as step 4, so that no word can be changed without having been
/// asked about. Here the walk changes nothing, since each word is mapped to itself.
fn collect(family: &FamilyCore) -> WordsByRole {
    let mut words = WordsByRole::default();
    let mut note = |role: WordRole, word| {
        words[role as usize].insert(word, word);
        word
    };
    map_records(family, &mut WordMapper::new(family.second_word(), &mut note));
    words
}

/// Step 2.
fn ask(mut words: WordsByRole, mut moved: impl FnMut(WordRole, u64) -> Option<u64>) -> Fates {
    let mut lost = BTreeSet::new();
    for role in WORD_ROLES {
        // Two keys that became equal would give a site or a table two answers to one question.
        let must_stay_distinct = matches!(role, WordRole::Key | WordRole::Selector);
        let mut old_by_new = FxHashMap::default();
        for (&old, new_value) in &mut words[role as usize] {
            // The interface zero ends an itable, so it is as good as dead.
            let fate = moved(role, old).filter(|&new| role != WordRole::Interface || new != 0);
            *new_value = fate.unwrap_or(0);
            if fate.is_none() {
                lost.insert((role, old));
            } else if must_stay_distinct && let Some(other) = old_by_new.insert(*new_value, old) {
                lost.extend([(role, old), (role, other)]);
            }
        }
    }
    Fates { new_values: words, lost }
}

/// Step 3. Nothing has moved yet, so the old words still find the answers.
fn remove_lost(sweep: &mut Sweep<'_>, fates: &Fates) {
    // A miss that is waiting in its resolver has old words too, so its answer must not be cached.
    safeguard!("parked-miss-not-overtaken", sweep.overtake_everything());
    if fates.lost.is_empty() {
        return;
    }

    let dead_actions = actions_with_lost_operands(sweep.family(), fates);
    for &(role, word) in &fates.lost {
        match role {
            WordRole::Key => sweep.invalidate(&Selection::Key(word), Cause::Key),
            WordRole::Selector => sweep.invalidate(&Selection::Selector(word), Cause::Selector),
            WordRole::Token => sweep.invalidate(&Selection::Token(word), Cause::Token),
            // No answer is selected by one of these.
            WordRole::UserWord | WordRole::Interface | WordRole::Reference => {}
        }
    }
    for (action, cause) in dead_actions {
        sweep.invalidate(&Selection::Action(action), cause);
    }

    // A site may have been made for a word that is lost. If it is megamorphic, removing its answers
    // is not enough: it would keep its selector's table, and its stub would keep the word.
    sweep.reset_sites(|site| {
        let is_route_lost = match site.route {
            Route::FixedKey(key) => fates.is_lost(WordRole::Key, key),
            Route::Itable { interface, .. } => fates.is_lost(WordRole::Interface, interface),
            Route::Hashed | Route::Vtable { .. } => false,
        };
        is_route_lost || fates.is_lost(WordRole::Selector, site.selector)
    });
}

/// Each cached action that has a lost word as an operand, with the cause to report for it. Operands
/// are in no index, so this goes through all of the family's answers.
fn actions_with_lost_operands(family: &FamilyCore, fates: &Fates) -> Vec<(Action, Cause)> {
    let could_be_operand =
        |&(role, _): &(WordRole, u64)| matches!(role, WordRole::Reference | WordRole::Key);
    if !fates.lost.iter().any(could_be_operand) {
        return Vec::new();
    }
    let mut found = Vec::new();
    for Case { action, .. } in crate::invalidate::list_answers(family) {
        let lost = movable_operands(action)
            .find(|&(operand, role)| fates.is_lost(role, action.get(operand)));
        match lost {
            Some((_, WordRole::Key)) => found.push((action, Cause::Key)),
            Some(_) => found.push((action, Cause::Reference)),
            None => {}
        }
    }
    found.sort_unstable_by_key(|(action, _)| action.sort_key());
    found.dedup();
    found
}

/// Step 4. Each word is replaced once, so two may swap.
///
/// # Safety
/// No thread is in a stub, a slot or a lookup of the family's, or enters one before the next
/// barrier.
unsafe fn apply(family: &FamilyCore, fates: &Fates) {
    let mut new_value = |role, word| fates.new_value(role, word);
    let mapper = &mut WordMapper::new(family.second_word(), &mut new_value);
    map_records(family, mapper);

    // Machine code has only words that the records have, so step 1 did not need to look at it.
    let linker = family.linker();
    // SAFETY: the caller keeps every thread out of the stubs.
    let stale = unsafe { linker.relocate_stubs(family.code(), mapper) };
    for number in 0..family.shard_count() {
        let mut shard = family.lock_shard(number);
        let Shard { cache, code, .. } = &mut *shard;
        // SAFETY: the caller keeps every thread out of the slots.
        let vacated = unsafe { linker.relocate_shard(code, cache, &stale, mapper) };
        shard.arm_slots(family, vacated);
    }

    // Last come the names that the VM gave to its selectors and keys, for profilers. A word that is
    // only named, and not cached, may have died long ago. So the VM was not asked about it, and it
    // keeps its value.
    let survivor = |role, word| (!fates.is_lost(role, word)).then(|| fates.new_value(role, word));
    family.code().lock_names().relocate(|named| match named {
        Named::Selector(word) => survivor(WordRole::Selector, word).map(Named::Selector),
        Named::Key(word) => survivor(WordRole::Key, word).map(Named::Key),
    });
}

/// The walk that steps 1 and 4 share. It shows `mapper` each word in each of the family's records,
/// and stores what that gives back.
fn map_records(family: &FamilyCore, mapper: &mut WordMapper<'_>) {
    for number in 0..family.shard_count() {
        family.lock_shard(number).cache.map_words(mapper);
    }
    let mut state = family.lock();
    state.tables.map_words(mapper);
    state.watches.map_words(mapper);
    drop(state);
    family.linker().map_detached_words(family.id(), mapper);
}
