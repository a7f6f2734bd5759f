//! Time as the caches measure it: in reclaims.
//!
//! A hit makes no store, so the engine cannot see which answers are in use. It finds out by looking
//! again now and then, and needs a clock to say when. The count of reclaims is the same on every
//! run of the same program, and every platform has it.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::num::NonZeroU8;

use rustc_hash::FxHashMap;

use crate::util::shrink::shrink_map;

/// The span between two reclaims.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Round(pub(super) u64);

impl Round {
    /// The round that comes `rounds` later.
    #[must_use]
    pub fn plus(self, rounds: u32) -> Round {
        Round(self.0 + u64::from(rounds))
    }

    /// Enough of the round to tell it from the next 254, for a record that has no room for more.
    /// Rounds that are a multiple of 255 apart look the same, so use it only where that is harmless.
    pub fn in_brief(self) -> NonZeroU8 {
        NonZeroU8::MIN.saturating_add((self.0 % 255) as u8)
    }
}

/// Things that are each due in some round, with a note on each. Those of one round come in the
/// order of their keys.
pub struct Agenda<K, Note = ()> {
    entries: FxHashMap<K, (Round, Note)>,
    in_order: BTreeSet<(Round, K)>,
}

impl<K, Note> Default for Agenda<K, Note> {
    fn default() -> Self {
        Agenda { entries: FxHashMap::default(), in_order: BTreeSet::new() }
    }
}

impl<K: Copy + Ord + Hash, Note> Agenda<K, Note> {
    /// Makes `key` due in that round, and no longer in any other.
    pub fn set(&mut self, key: K, due: Round, note: Note) {
        if let Some((before, _)) = self.entries.insert(key, (due, note)) {
            self.in_order.remove(&(before, key));
        }
        self.in_order.insert((due, key));
    }

    /// Takes `key` off the agenda. Returns its note, if it was on it.
    pub fn cancel(&mut self, key: K) -> Option<Note> {
        let (due, note) = self.entries.remove(&key)?;
        self.in_order.remove(&(due, key));
        shrink_map(&mut self.entries);
        Some(note)
    }

    pub fn note(&self, key: K) -> Option<&Note> {
        self.entries.get(&key).map(|(_, note)| note)
    }

    /// The key that is due first.
    pub fn first(&self) -> Option<K> {
        self.in_order.first().map(|&(_, key)| key)
    }

    /// The round in which the [first](Self::first) is due.
    pub fn next_round(&self) -> Option<Round> {
        self.in_order.first().map(|&(due, _)| due)
    }

    /// The keys that are due by `now`, the longest overdue first. They stay on the agenda.
    pub fn due_by(&self, now: Round) -> impl Iterator<Item = K> {
        self.in_order.iter().take_while(move |&&(due, _)| due <= now).map(|&(_, key)| key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_is_due_once_in_its_latest_round() {
        let mut agenda = Agenda::default();
        for (key, due) in [('a', 5), ('b', 2), ('c', 2), ('d', 9), ('a', 1), ('d', 3)] {
            agenda.set(key, Round(due), due);
        }
        assert_eq!(agenda.cancel('d'), Some(3));
        assert_eq!(agenda.cancel('d'), None);
        assert_eq!((agenda.first(), agenda.next_round()), (Some('a'), Some(Round(1))));
        assert_eq!(String::from_iter(agenda.due_by(Round(1))), "a");
        assert_eq!(String::from_iter(agenda.due_by(Round(99))), "abc");
    }
}
