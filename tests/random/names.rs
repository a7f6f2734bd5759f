//! The words by which a family knows things of one kind, and where a collection puts them.

use std::collections::BTreeMap;

use crate::vm::Dice;

/// The oracle knows a thing by its index, which never changes.
#[derive(Clone)]
pub struct Names {
    words: Vec<u64>,
    indexes: BTreeMap<u64, usize>,
}

impl FromIterator<u64> for Names {
    fn from_iter<Words: IntoIterator<Item = u64>>(words: Words) -> Names {
        let words = Vec::from_iter(words);
        Names { indexes: words.iter().copied().zip(0..).collect(), words }
    }
}

impl Names {
    pub fn word(&self, index: usize) -> u64 {
        self.words[index]
    }

    pub fn index_of(&self, word: u64) -> Option<usize> {
        self.indexes.get(&word).copied()
    }

    /// Some swap, and some go to a word from `fresh`. A `dead` one's index passes to a newcomer,
    /// and its word often to a survivor. One that is pinned keeps its word.
    pub fn rearranged(
        &self,
        dice: &Dice,
        dead: Option<usize>,
        is_pinned: impl Fn(usize) -> bool,
        fresh: impl Fn() -> u64,
    ) -> Names {
        let (mut words, count) = (self.words.clone(), self.words.len());
        // Sites use the first few most.
        let any = || dice.below(if dice.one_in(2) { count.min(3) } else { count });
        let others = (0..dice.pick(&[0, 1, 2, 2 * count])).map(|_| any());
        for index in others.chain(dead).filter(|&index| !is_pinned(index)) {
            let (other, word) = (any(), fresh());
            if dice.one_in(2) && !is_pinned(other) {
                words.swap(index, other);
            } else if !words.contains(&word) {
                words[index] = word;
            }
        }
        Names::from_iter(words)
    }
}

/// A family's words, but for references and user words, which its methods and sites hold.
#[derive(Clone)]
pub struct Vocabulary {
    pub keys: Names,
    /// Those past the last that has methods come only in a register.
    pub selectors: Names,
    pub tokens: Names,
    pub interfaces: Names,
}
