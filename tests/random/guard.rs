//! What a family's guards compare.
//!
//! The oracle keeps a method for each selector and class. With two words, what it calls a class
//! stands for a pair of them, so that the rest of the test need not tell the kinds apart.

/// Neighbouring pairs share a first word, and those this far apart share a second.
const SECONDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    OneWord,
    /// Argument 1 is an object too.
    SecondKey,
    /// Argument 1 is a selector.
    SecondSelector,
}

impl Guard {
    pub const ALL: [Guard; 3] = [Guard::OneWord, Guard::SecondKey, Guard::SecondSelector];

    /// How many pairs have the same receiver.
    pub fn seconds(self) -> usize {
        if self == Guard::OneWord { 1 } else { SECONDS }
    }

    /// The receiver's own class.
    pub fn first(self, class: usize) -> usize {
        class / self.seconds()
    }

    /// The class of the other object. Some pairs have one class twice, and some are others reversed.
    pub fn second_key(self, class: usize) -> Option<usize> {
        (self == Guard::SecondKey).then_some(class % SECONDS)
    }

    /// The selector in a register. Sites have the same ones as their own.
    pub fn second_selector(self, class: usize) -> Option<usize> {
        (self == Guard::SecondSelector).then_some(class % SECONDS)
    }
}
