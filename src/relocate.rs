//! Following a moving collector, with the world stopped (rule `stopped-world`).

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::cache::Input;
use crate::debug::Named;
use crate::family::{Editor, Shard};
use crate::invalidate::{Sweep, affected};
use crate::link::{Relocated, StubRef, Target};
use crate::observe::Cause;
use crate::selection::Selection;
use crate::stubs::dispatch::Route;
use crate::words::{WORD_ROLES, WordRole, Words, movable};

/// By its old name, the new name of each stub that has been seen, or `None` if it is stale.
pub type Renamed = FxHashMap<StubRef, Option<StubRef>>;

/// The words whose answers must go.
type Lost = BTreeSet<(WordRole, u64)>;

impl Sweep<'_> {
    /// # Safety
    /// The world is stopped until the caller has settled the clock.
    pub unsafe fn relocate(mut self, moved: impl FnMut(WordRole, u64) -> Option<u64>) {
        let mut words = Words::new(self.family.second_word());
        self.relocate_records(&mut words);
        let lost = ask(&mut words, moved);
        // The hook may invalidate, or panic, so it must not find some words moved and others not.
        self.engine.with_events(|events| {
            self.swept.held_events = events.take();
            // SAFETY: the caller's promise is the same.
            unsafe { self.move_words(words, &lost) };
            *events = self.swept.held_events.take();
        });
    }

    /// # Safety
    /// As for [`relocate`](Self::relocate).
    unsafe fn move_words(&mut self, mut words: Words, lost: &Lost) {
        if !mutant!("parked-miss-not-overtaken") {
            self.family.overtake(&mut self.family.state.lock(), &Selection::All);
        }
        self.relocate_names(&mut words, lost);
        if !lost.is_empty() {
            // Reports and events name sites by their new user words.
            let mut user_words = Words::new(words.second_word());
            std::mem::swap(user_words.of(WordRole::UserWord), words.of(WordRole::UserWord));
            self.relocate_records(&mut user_words);
            self.remove(lost);
        }
        self.relocate_records(&mut words);
        if let Some(backend) = self.engine.backend {
            let mut renamed = Renamed::default();
            // SAFETY: the caller's promise is the same.
            self.edit_shards(|editor| unsafe {
                (backend.relocate)(editor, &mut words, &mut renamed)
            });
        }
    }

    fn edit_shards(&mut self, mut edit: impl FnMut(&mut Editor<'_>)) {
        let count = self.family.state.lock().shard_count;
        for shard in 0..count {
            edit(&mut Editor::lock(self.engine, self.family, shard, &mut self.swept.held_events));
        }
    }

    /// All but machine code, which has only words that these have.
    fn relocate_records(&mut self, words: &mut Words) {
        self.edit_shards(|editor| editor.shard.cache.relocate(words));
        let mut state = self.family.state.lock();
        state.tables.relocate(words);
        state.watches.relocate(words);
        drop(state);
        self.engine.origins.iter().for_each(|it| it.lock().relocate(self.family.id(), words));
    }

    /// The VM is not asked about a word that has only a name, since that may have died long ago.
    fn relocate_names(&self, words: &mut Words, lost: &Lost) {
        let mut moved = |role, word| {
            let new = words.of(role).get(&word).copied().unwrap_or(word);
            (!lost.contains(&(role, word))).then_some(new)
        };
        self.engine.linker.lock().names().relocate(self.family.id(), |named| match named {
            Named::Selector(word) => moved(WordRole::Selector, word).map(Named::Selector),
            Named::Key(word) => moved(WordRole::Key, word).map(Named::Key),
        });
    }

    fn remove(&mut self, lost: &Lost) {
        let is_lost = |role, word| lost.contains(&(role, word));
        let mut selections = Vec::from_iter(lost.iter().filter_map(|&(role, word)| match role {
            WordRole::Key => Some((Selection::Key(word), Cause::Key)),
            WordRole::Selector => Some((Selection::Selector(word), Cause::Selector)),
            WordRole::Token => Some((Selection::Token(word), Cause::Token)),
            WordRole::UserWord | WordRole::Interface | WordRole::Reference => None,
        }));
        if lost.iter().any(|&(role, _)| matches!(role, WordRole::Reference | WordRole::Key)) {
            // A dead operand is in no index, so its actions are found by listing all of them.
            let mut actions = Vec::from_iter(self.family.answers().iter().map(|it| it.action));
            actions.sort_unstable_by_key(|action| action.sort_key());
            actions.dedup();
            for action in actions {
                let dead =
                    movable(action).find(|&(operand, role)| is_lost(role, action.get(operand)));
                if let Some((_, role)) = dead {
                    let cause = if role == WordRole::Key { Cause::Key } else { Cause::Reference };
                    selections.push((Selection::Action(action), cause));
                }
            }
        }
        for (selection, cause) in selections {
            Sweep { swept: self.swept, ..*self }.invalidate(&selection, cause);
        }
        // A megamorphic site would keep its selector's table, and its stub its route.
        let is_orphaned = |selector, route| match route {
            _ if is_lost(WordRole::Selector, selector) => true,
            Route::FixedKey(key) => is_lost(WordRole::Key, key),
            Route::Itable { interface, .. } => is_lost(WordRole::Interface, interface),
            Route::Hashed | Route::Vtable { .. } => false,
        };
        let mut reset = Vec::new();
        self.edit_shards(|editor| {
            for site in editor.shard.cache.sites_made_for(is_orphaned) {
                reset.extend(editor.apply(site, Input::Reset).map(affected));
            }
        });
        self.swept.sites.append(&mut reset);
    }
}

/// Gives each word its new value, which is zero if it has died.
fn ask(words: &mut Words, mut moved: impl FnMut(WordRole, u64) -> Option<u64>) -> Lost {
    let mut lost = Lost::new();
    for role in WORD_ROLES {
        let mut first_to_become = FxHashMap::default();
        for (&old, new) in words.of(role) {
            let fate = moved(role, old).filter(|&new| (role, new) != (WordRole::Interface, 0));
            *new = fate.unwrap_or(0);
            if fate.is_none() {
                lost.insert((role, old));
            } else if matches!(role, WordRole::Key | WordRole::Selector)
                && let Some(other) = first_to_become.insert(*new, old)
            {
                lost.extend([(role, old), (role, other)]);
            }
        }
    }
    lost
}

impl Editor<'_> {
    /// Brings the shard's stubs and slots into line with its records, whose words have moved.
    ///
    /// # Safety
    /// No thread is in the family's stubs or slots, or enters one before the next barrier.
    pub unsafe fn relocate_code(&mut self, words: &mut Words, renamed: &mut Renamed) {
        let (engine, family) = (self.engine, &self.family.linkage);
        let linker = || engine.linker.lock();
        let stale = self.shard.links.rename_stubs(|generator, old| {
            *renamed.entry(old).or_insert_with(|| {
                // SAFETY: the caller's promise is the same.
                let relocated = unsafe {
                    engine.stubs(old.stripe).relocate(old.id, words, (family, generator), linker)
                };
                match relocated {
                    Relocated::Unchanged => Some(old),
                    Relocated::Rewritten(stub) => Some(engine.stubs(stub.stripe()).put(stub)),
                    Relocated::Stale => None,
                }
            })
        });
        stale.into_iter().for_each(|link| self.point(link, Target::MissEntry, false));

        for id in Vec::from_iter(self.shard.slots.ids()) {
            let Shard { cache, slots, .. } = &mut *self.shard;
            let slot = slots.view(id);
            let user_word = cache.miss_site(slot.site).user_word;
            engine.slot_map.set_user_word(slot.range.start, slot.serial, user_word);
            let plan = cache.case_set(slot.site).cases().plan();
            // SAFETY: the caller's promise is the same.
            if unsafe { slots.vacate(family, id, plan, words, linker) } {
                self.reconcile_slot(id);
            }
        }
    }
}
