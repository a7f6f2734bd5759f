//! Works out how long an inline slot must be.
//!
//! The VM reserves a slot before it knows which case the slot will hold. It gives an example, the
//! *largest* case, and the slot must then hold each case with the same handler whose numbers have
//! no more bits. It is not enough to measure the example, because a smaller number can need longer
//! code:
//!
//! - The guard for an immediate's key has other tests than the guard for a class.
//! - On aarch64 an unaligned offset, or a number with no regular pattern, takes more instructions.
//! - A guard compares the key less its base, and a handler folds its operands into other constants.
//!
//! Nor can every smaller case be measured. So a few [`Sample`]s stand for them all:
//!
//! 1. Each operand becomes an [`Interval`] of all its smaller values. The handler's compiler emits
//!    the costliest word of an interval wherever it would emit a constant.
//! 2. Where the shape of the code depends on the value, as on whether an offset fits an address,
//!    the compiler makes a *guess*. Every combination of guesses is measured, and the longest is
//!    kept.
//! 3. That handler is measured behind each kind of guard: none, one for each immediate's key, and
//!    one for the costliest key of a class.
#![forbid(unsafe_code)]

use super::chain::ComparedWord;
use super::interval::Interval;
use crate::stubs::key::{KeyLayout, Keys};
use crate::stubs::plan::Layout;
use crate::stubs::slot::{Admits, Fallback, InlineCase, SlotStep};

/// The most guesses whose every combination is measured. A handler needs one or two for each
/// distinct place where it uses an operand, and each doubles the time that measuring takes.
const MOST_GUESSES: u32 = 8;

/// One body of an inline slot, for a backend to measure. It is never run.
#[derive(Clone, Copy)]
pub struct Sample {
    /// The key is exact. The action's operands stand for all that have no more bits.
    pub case: InlineCase,
    pub fallback: Fallback,
    /// What the handler's compiler is to guess: a bit for each guess, from the lowest, set for
    /// "yes".
    pub choices: u32,
}

impl Sample {
    /// The one step of the body. For an immediate's key, room for [`Admits::WholeKey`] would double
    /// the length of some slots, and every hit in them would run through the spare bytes.
    pub fn step(self) -> SlotStep {
        SlotStep::Case { case: self.case, admits: Admits::OnlyImmediates }
    }
}

/// What a backend reports about a [`Sample`].
pub struct Measurement {
    /// The length in bytes of a slot that holds the body.
    pub len: usize,
    /// How many guesses the handler's compiler made.
    pub guesses: u32,
}

/// The length of a slot for any case that has the handler of `largest`, and numbers with
/// no more bits, wherever the slot's call is. It is `None` if the handler needs too many guesses.
pub fn longest(
    layout: &Layout,
    largest: InlineCase,
    mut measure: impl FnMut(Sample) -> Measurement,
) -> Option<usize> {
    let keys = keys_to_measure(layout, largest.key);

    // A handler's code has two forms. One follows the guard for a class, which may leave it the
    // field base, or a key to depend on. The other follows any other guard, or none.
    let class_key = keys[keys.len() - 1];
    let mut costliest = vec![
        costliest_choices(InlineCase { key: None, ..largest }, &mut measure)?,
        costliest_choices(InlineCase { key: class_key, ..largest }, &mut measure)?,
    ];
    costliest.dedup();

    let mut longest = 0;
    for key in keys {
        let case = InlineCase { key, ..largest };
        for &choices in &costliest {
            for fallback in [Fallback::At(0), Fallback::Next] {
                longest = longest.max(measure(Sample { case, fallback, choices }).len);
            }
        }
    }
    Some(longest)
}

/// A key for each kind of guard that the slot may have to hold. The first is `None`, for a bound
/// site, which has no guard. If there are others, the last is that of a class in both its words.
fn keys_to_measure(layout: &Layout, largest: Option<Keys>) -> Vec<Option<Keys>> {
    let mut keys = vec![None];
    let Some(largest) = largest else { return keys };
    let seconds = match &layout.second_key {
        Some(second_key) => costliest_keys(layout, second_key, largest.second),
        None => vec![0],
    };
    for first in costliest_keys(layout, &layout.key, largest.first) {
        for &second in &seconds {
            keys.push(Some(Keys { first, second }));
        }
    }
    keys
}

/// The combination of guesses that gives the longest code for `case`, or `None` if there are more
/// than [`MOST_GUESSES`].
///
/// The combinations form a tree, since a guess can change which guesses come after it. The search
/// starts with "no" to all. Each combination leads to those that add one "yes" after its last, so
/// each is tried once.
fn costliest_choices(
    case: InlineCase,
    mut measure: impl FnMut(Sample) -> Measurement,
) -> Option<u32> {
    let mut costliest = 0;
    let mut longest = 0;
    let mut untried = vec![0_u32];
    while let Some(choices) = untried.pop() {
        let Measurement { len, guesses } =
            measure(Sample { case, fallback: Fallback::At(0), choices });
        if guesses > MOST_GUESSES {
            return None;
        }
        if len > longest {
            costliest = choices;
            longest = len;
        }
        let after_last_yes = u32::BITS - choices.leading_zeros();
        for guess in after_last_yes..guesses {
            untried.push(choices | 1 << guess);
        }
    }
    Some(costliest)
}

/// The one-word keys that stand for all those with no more bits than `largest`: the key of each
/// such immediate, and last the costliest key of a class.
fn costliest_keys(layout: &Layout, key: &KeyLayout, largest: u64) -> Vec<u64> {
    let all = Interval::up_to(largest);
    let compared = ComparedWord::new(&key.path.steps);
    let mut keys = Vec::from_iter(key.immediates.iter().map(|immediate| immediate.key));

    // By chance the costliest word may give an immediate's key, or be a tag that the VM keeps in a
    // register. Its guard would then be cheaper, so a neighbour is taken instead. But a guard for
    // zero is cheaper than one for any tag.
    let is_tag = |word| word > 1 && layout.registers.holding(word).is_some();
    let mut word = compared.costliest_word(all);
    while word > 0 && (keys.contains(&compared.key(word)) || is_tag(word)) {
        word -= 1;
    }

    keys.retain(|&key| all.contains(key));
    keys.sort_unstable();
    keys.dedup();
    keys.push(compared.key(word));
    keys
}
