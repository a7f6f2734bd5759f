//! Choosing the hash of a table that lookups read, so that its keys do not cluster.
//!
//! The hash is a multiplication, since programs have it compiled in. Any one multiplier is poor for
//! keys at some even spacings, such as the addresses of classes of one size: it sends them to a few
//! neighbouring buckets. So a table measures how its keys lie, and changes its multiplier if they
//! lie badly. There are two measures:
//!
//! - A key's *displacement* is the number of buckets from its home to where it is. A hit walks
//!   those.
//! - A *run* is a stretch of buckets with no null one. A search for an absent key walks to its end.

use super::buckets::Buckets;
use crate::stubs::action::MIXER;
use crate::stubs::key::Keys;

/// The number of hashes that one search tries.
const ATTEMPTS: u64 = 24;

/// The multipliers of a key's two words, for the hash with this seed.
pub fn multipliers(seed: u64) -> [u64; 2] {
    let mix = |word: u64| (word ^ word >> 29).wrapping_mul(MIXER).rotate_left(31);
    [1, 2].map(|half| mix(mix(seed.wrapping_mul(2).wrapping_add(half))) | 1)
}

/// The total displacement that a table of `keys` keys may have. Random keys in a table that is as
/// full as it gets have half a bucket each.
pub fn most_displacement(keys: usize) -> usize {
    keys * 3 / 4 + 4
}

/// The longest run that a table of `buckets` buckets may have. Random keys seldom make a longer
/// one.
pub fn longest_run(buckets: usize) -> usize {
    3 * buckets.ilog2() as usize
}

/// The length of the run that has the bucket at `index`. Some bucket is not in use.
#[inline]
pub fn run_around<B>(buckets: &[B], index: usize, is_used: impl Fn(&B) -> bool) -> usize {
    let is_used_at = |index: usize| is_used(&buckets[index & (buckets.len() - 1)]);
    let before = (1..).take_while(|&step| is_used_at(index.wrapping_sub(step))).count();
    let after = (1..).take_while(|&step| is_used_at(index + step)).count();
    before + 1 + after
}

/// The seed of a hash for `keys` in `buckets` buckets, trying `current` first. The search stops at
/// a total displacement of `low_enough`, and otherwise gives the best that it saw.
///
/// Whatever it gives is well within both limits, so the table is not soon rebuilt again. `None` if
/// no hash was, which takes keys that were chosen against these very hashes.
pub fn choose_seed(keys: &[Keys], buckets: usize, current: u64, low_enough: usize) -> Option<u64> {
    let mut best = None;
    let mut limit = most_displacement(keys.len()) / 2;
    for seed in current..current + ATTEMPTS {
        let Some(displacement) = try_seed(keys, buckets, seed, limit) else { continue };
        best = Some(seed);
        if displacement <= low_enough {
            break;
        }
        limit = displacement - 1;
    }
    best
}

/// The total displacement of `keys` under one hash. It gives up as soon as that passes `limit` or a
/// run gets long, so a bad hash takes no longer to try than a good one.
fn try_seed(keys: &[Keys], buckets: usize, seed: u64, limit: usize) -> Option<usize> {
    let multipliers = multipliers(seed);
    let mut is_used = vec![false; buckets];
    let mut displacement = 0;
    for &key in keys {
        let mut index = Buckets::home_among(multipliers, 64 - buckets.ilog2(), key);
        while is_used[index] {
            index = (index + 1) & (buckets - 1);
            displacement += 1;
        }
        is_used[index] = true;
        let run = run_around(&is_used, index, |&is_used| is_used);
        if displacement > limit || run > longest_run(buckets) / 2 {
            return None;
        }
    }
    Some(displacement)
}
