//! *Young* words: those that a minor collection must be shown.
//!
//! A word is young in a record from the time that the record gets it, until the VM says in a minor
//! collection that it is old. Each kind of record has one [`YoungWords`], beside the records and
//! under their lock.
//!
//! # Rule `young-words`
//!
//! **A word that a minor collection may change is listed with every record that has it.** This
//! holds from a family's first minor collection on. Whoever gives a word to a site, to a table's
//! answer or to a condition lists it there, under that record's lock. The word leaves the list when
//! the record loses it, or when a minor collection says that it is old.
//!
//! - A minor collection is a relocation (rule `stopped-world`) of the listed words and their
//!   records, and of all detached calls.
//! - Machine code has only words that its site has, so it is found through the listed sites. Every
//!   site that uses a stub or a case set with a young word is among them.
//! - A minor collection edits a table where it is. It first removes every answer that changes, and
//!   then adds all of them again.
//! - A full relocation gives the listed words their new values, and leaves them listed.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::Word;
use crate::util::shrink::shrink_map;

/// The young words of each *holder*, which is a record that has any. Nothing is kept until it is
/// [started](Self::start), so a VM with no minor collections pays nothing.
pub struct YoungWords<Holder> {
    is_started: bool,
    by_holder: FxHashMap<Holder, Vec<Word>>,
}

impl<Holder> Default for YoungWords<Holder> {
    fn default() -> Self {
        YoungWords { is_started: false, by_holder: FxHashMap::default() }
    }
}

impl<Holder: Copy + Ord + Hash> YoungWords<Holder> {
    /// Starts keeping track. The caller must then [`add`](Self::add) every record that there is.
    pub fn start(&mut self) {
        self.is_started = true;
    }

    #[inline]
    pub fn is_started(&self) -> bool {
        self.is_started
    }

    /// Notes a new record, all of whose `words` are young.
    #[inline]
    pub fn add(&mut self, holder: Holder, words: impl FnOnce() -> Vec<Word>) {
        if self.is_started {
            safeguard!("young-record-not-noted", self.by_holder.insert(holder, words()));
        }
    }

    /// Notes that a record has changed. Both lists of its words are sorted.
    pub fn update(&mut self, holder: Holder, before: &[Word], after: &[Word]) {
        let young = self.by_holder.entry(holder).or_default();
        young.retain(|word| after.binary_search(word).is_ok());
        young.extend(after.iter().filter(|word| before.binary_search(word).is_err()));
        if young.is_empty() {
            self.remove(holder);
        }
    }

    /// Notes that a record has gone.
    #[inline]
    pub fn remove(&mut self, holder: Holder) {
        if self.is_started {
            self.by_holder.remove(&holder);
            shrink_map(&mut self.by_holder);
        }
    }

    /// The records that have a young word, in order.
    pub fn holders(&self) -> Vec<Holder> {
        let mut holders = Vec::from_iter(self.by_holder.keys().copied());
        holders.sort_unstable();
        holders
    }

    /// Every young word, once for each record that has it.
    pub fn words(&self) -> impl Iterator<Item = Word> {
        self.by_holder.values().flatten().copied()
    }

    /// Follows a collection. `if_young` gives a word's new value, or `None` if it is no longer
    /// young.
    pub fn follow(&mut self, if_young: &impl Fn(Word) -> Option<u64>) {
        self.by_holder.retain(|_, words| {
            words.retain_mut(|word| if_young(*word).map(|new| word.value = new).is_some());
            !words.is_empty()
        });
        shrink_map(&mut self.by_holder);
    }
}
