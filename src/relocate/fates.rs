//! What a collector says has become of each word that it is shown.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::words::{Word, WordRole};

/// What has become of a word in a [minor collection](crate::Family::relocate_young).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It has died.
    Dead,
    /// It now has this value, and the next minor collection may move it again or find it dead.
    Young(u64),
    /// It now has this value, and no minor collection will change that. A word that is no address,
    /// such as a number, is old from the start.
    Old(u64),
}

impl Fate {
    /// The word's new value, unless it has died.
    fn survivor(self) -> Option<u64> {
        match self {
            Fate::Dead => None,
            Fate::Young(value) | Fate::Old(value) => Some(value),
        }
    }
}

/// The fate of each word that the VM was asked about.
pub struct Fates {
    all: FxHashMap<Word, Fate>,
    /// The words whose answers must go. Either they have died, or they are two keys or two
    /// selectors that would become equal.
    lost: BTreeSet<Word>,
}

impl Fates {
    /// Asks `moved` about each of `words`, which are distinct.
    pub fn ask(words: Vec<Word>, mut moved: impl FnMut(WordRole, u64) -> Fate) -> Fates {
        let mut all = FxHashMap::with_capacity_and_hasher(words.len(), Default::default());
        let mut lost = BTreeSet::new();
        let mut old_by_new = FxHashMap::default();
        for word in words {
            let role = word.role;
            let mut fate = moved(role, word.value);
            // The interface zero ends an itable, so it is as good as dead.
            if role == WordRole::Interface && fate.survivor() == Some(0) {
                fate = Fate::Dead;
            }
            all.insert(word, fate);

            // Two keys that became equal would give a site or a table two answers to one question.
            let must_stay_distinct = matches!(role, WordRole::Key | WordRole::Selector);
            match fate.survivor() {
                None => _ = lost.insert(word),
                Some(value) if must_stay_distinct => {
                    if let Some(other) = old_by_new.insert(Word { role, value }, word) {
                        lost.extend([word, other]);
                    }
                }
                Some(_) => {}
            }
        }
        Fates { all, lost }
    }

    /// The value to store for a word. A dead one becomes zero, and one that the VM was not asked
    /// about stays as it is.
    pub fn new_value(&self, role: WordRole, value: u64) -> u64 {
        self.all.get(&Word { role, value }).map_or(value, |fate| fate.survivor().unwrap_or(0))
    }

    /// The new value of a young word, if it is still young.
    pub fn if_young(&self, word: Word) -> Option<u64> {
        match self.all.get(&word) {
            None => Some(word.value),
            Some(&Fate::Young(value)) => Some(value),
            Some(Fate::Dead | Fate::Old(_)) => None,
        }
    }

    /// The lost words, in order.
    pub fn lost(&self) -> impl Iterator<Item = Word> {
        self.lost.iter().copied()
    }

    pub fn is_lost(&self, role: WordRole, value: u64) -> bool {
        self.lost.contains(&Word { role, value })
    }

    /// Each word of `role` that has moved or is lost, with its new value unless it is lost.
    pub fn changes(&self, role: WordRole) -> impl Iterator<Item = (u64, Option<u64>)> {
        let of_role = self.all.iter().filter(move |(word, _)| word.role == role);
        of_role
            .map(|(word, fate)| (word.value, fate.survivor().filter(|_| !self.lost.contains(word))))
            .filter(|&(old, new)| new != Some(old))
    }
}
