//! Which cases to measure, to learn how long an inline slot must be.
//!
//! A slot that is sized for one case must hold each case with the same handler whose numbers have
//! no more bits. A smaller number can need longer code, so it is not enough to measure that case:
//!
//! - The guard for an immediate's key has other tests than the guard for a class.
//! - On aarch64 an unaligned offset, or a number with no regular pattern, takes more instructions.
//! - A guard compares the key less its base, and a handler folds its operands into other constants.
//!
//! So the backends compile the handler for [intervals](Interval) of operands, behind each kind of
//! guard that is listed here.
#![forbid(unsafe_code)]

use super::chain::ComparedWord;
use super::interval::Interval;
use crate::stubs::key::{KeyLayout, Keys};
use crate::stubs::plan::{Admits, Fallback, InlineCase, Layout};

/// The guard that is measured for an immediate's key. Room for the whole key would double some slots,
/// and every hit in them would run through the spare bytes.
pub const ADMITS: Admits = Admits::OnlyImmediates;

/// The most guesses whose every combination is measured. A handler needs one or two for each
/// distinct place where it uses an operand, and each doubles the time that measuring takes.
const MOST_GUESSES: u32 = 8;

pub struct Measurement {
    pub len: usize,
    /// How many guesses the handler's compiler made.
    pub guesses: u32,
}

/// The greatest length of a slot's body for any case like `largest` whose numbers have no more
/// bits, wherever its call is. `None` if the handler needs too many guesses to tell.
///
/// `measure` compiles a body for operands up to those of its case, with these answers to the guesses.
pub fn longest(
    layout: &Layout,
    largest: InlineCase,
    mut measure: impl FnMut(InlineCase, Fallback, u32) -> Measurement,
) -> Option<usize> {
    // A bound site has no guard.
    let mut guards = vec![None];
    if let Some(keys) = largest.key {
        let seconds = match &layout.second_key {
            Some(second_key) => costliest_keys(layout, second_key, keys.second),
            None => vec![0],
        };
        for first in costliest_keys(layout, &layout.key, keys.first) {
            guards.extend(seconds.iter().map(|&second| Some(Keys { first, second })));
        }
    }

    // A handler's code has two forms. One follows the guard for classes, which is the last: that
    // may leave it the field base, or a key to depend on. The other is as it is with no guard.
    let mut costliest = Vec::new();
    for key in [None, guards[guards.len() - 1]] {
        let case = InlineCase { key, ..largest };
        costliest.push(costliest_choices(|choices| measure(case, Fallback::At(0), choices))?);
    }
    costliest.dedup();

    let mut longest = 0;
    for key in guards {
        for &choices in &costliest {
            for fallback in [Fallback::At(0), Fallback::Next] {
                longest =
                    longest.max(measure(InlineCase { key, ..largest }, fallback, choices).len);
            }
        }
    }
    Some(longest)
}

/// The answers that give the longest code.
fn costliest_choices(mut measure: impl FnMut(u32) -> Measurement) -> Option<u32> {
    let (mut costliest, mut longest) = (0, 0);
    // Each set of answers leads to those that add one "yes" after its last, so each is tried once.
    let mut untried = vec![0_u32];
    while let Some(choices) = untried.pop() {
        let Measurement { len, guesses } = measure(choices);
        if guesses > MOST_GUESSES {
            return None;
        }
        if len > longest {
            (costliest, longest) = (choices, len);
        }
        let after_last_yes = u32::BITS - choices.leading_zeros();
        untried.extend((after_last_yes..guesses).map(|guess| choices | 1 << guess));
    }
    Some(costliest)
}

/// The keys of one word that stand for all with no more bits than `largest`: each such immediate's,
/// and last of all one for the classes.
fn costliest_keys(layout: &Layout, key: &KeyLayout, largest: u64) -> Vec<u64> {
    let all = Interval::up_to(largest);
    let compared = ComparedWord::new(&key.path.steps);
    let mut keys = Vec::from_iter(key.immediates.iter().map(|immediate| immediate.key));

    // By chance the costliest word may be special, and then a neighbour of it will do.
    let mut word = compared.costliest_word(all);
    while word > 0
        && (keys.contains(&compared.key(word)) || layout.registers.holding(word).is_some())
    {
        word -= 1;
    }

    keys.retain(|&key| all.contains(key));
    keys.sort_unstable();
    keys.dedup();
    keys.push(compared.key(word));
    keys
}
