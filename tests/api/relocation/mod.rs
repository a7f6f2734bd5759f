//! Moving collectors. A receiver is its own key, and every word is an address that can move.

mod callbacks;
mod deaths;
#[cfg(machine_code)]
mod large_heap;
#[cfg(machine_code)]
mod machine_code;
mod minor;
mod moves;
mod unreclaimed;

use picache::{Action, Engine, Family, Fate, Key, Report, Site, SiteOptions, WordRole};
use picache_testkit::port::Port;

const SELECTOR: u64 = 0x5e1;
const USER_WORD: u64 = 0x05e4;
/// The distances by which words move in turn: a little, to where a word needs a longer encoding, a
/// little again, and back.
const MOVES: [u64; 4] = [0x10_0000, 0x7654 << 32, 0x1_0000, (0x7654_u64 << 32).wrapping_neg()];

fn key(class: u64) -> u64 {
    0x1000 + 0x40 * class * class
}

/// A family whose answers are constants, each of which is its own token too. Only the resolver knows
/// how a constant is made.
fn family(engine: &Engine) -> Family {
    let resolver = |miss: &mut picache::Miss<'_>| {
        let object = miss.key() + 8 * miss.second_key() + 8;
        Action::constant(object).depends_on(object)
    };
    engine.family(Key::arg(0), resolver).build().unwrap()
}

fn site(family: &Family, options: SiteOptions) -> Site {
    family.site_with(SELECTOR, options.limit(8).user_word(USER_WORD)).unwrap()
}

fn relocate(family: &Family, moved: impl FnMut(WordRole, u64) -> Option<u64>) -> Report {
    // SAFETY: there is one thread, or the others wait in a resolver.
    unsafe { family.relocate(moved) }.unwrap()
}

fn minor(family: &Family, fate: impl FnMut(WordRole, u64) -> Fate) -> Report {
    // SAFETY: there is one thread, and no test moves a word once it has said that it is old.
    unsafe { family.relocate_young(fate) }.unwrap()
}

/// Moves every word by the same distance.
fn shift(family: &Family, by: u64) -> Report {
    relocate(family, |_, word| Some(word.wrapping_add(by)))
}

fn call(port: &Port<'_>, key: u64) -> u64 {
    // SAFETY: keys load nothing, and answers are constants.
    unsafe { port.call(key, 0) }
}

fn misses(family: &Family) -> u64 {
    family.engine().stats().misses
}
