//! Builds the contents of a table: chooses a size and a hash that suit its keys, and puts the keys
//! in buckets. The format is described in [`table`](super::table).

use rustc_hash::FxHashSet;

use super::key::Keys;
use super::plan::Layout;
use super::table::{Hash, Pairing, Payload, Probe};

/// The most keys for which it is worth looking for a multiplier under which none collide.
pub const MOST_KEYS_APART: usize = 110;
/// The most homes that a table has for each key, before rounding up to a power of two.
const SPARSEST: usize = 8;
/// The most bits in a [`Hash::BitField`]. A narrow table then fills one cache line.
const WIDEST_BIT_FIELD: u8 = 3;
/// How many hashes a search may compute at each size, for each key in the table.
const EFFORT: usize = 96;
/// How many multipliers are compared when some keys must collide.
const FALLBACKS: usize = 6;
/// How many spare buckets end a table whose keys may collide. Later keys overflow into them.
const TAIL: usize = 4;
/// How many ways to fold two words are tried.
const PAIRINGS: u64 = 32;
/// 2⁶⁴ divided by the golden ratio, from which multipliers and salts are derived.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// What is known of the keys that a family's stubs compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// A key is one word that fits in 32 bits.
    Narrow,
    /// A key is one word of up to 64 bits.
    Wide,
    /// A key is two words.
    Paired,
}

impl KeyKind {
    pub fn of(layout: &Layout) -> KeyKind {
        match layout.second_key {
            Some(_) => KeyKind::Paired,
            None if layout.key.is_narrow() => KeyKind::Narrow,
            None => KeyKind::Wide,
        }
    }
}

/// What a table must suit besides its contents.
#[derive(Clone, Copy)]
pub struct Needs {
    pub payload: Payload,
    pub keys: KeyKind,
    /// The fewest homes to give a table that will gain keys. It is `None` for a table that will
    /// never change.
    pub room: Option<usize>,
    /// The address in the VM's base register, if it has one. That is the cheapest number to add to
    /// a narrow bucket's value.
    pub pinned_base: Option<u64>,
}

impl Needs {
    /// The needs of a table that will never change, in a family with this layout.
    pub fn fixed(layout: &Layout, payload: Payload) -> Needs {
        let pinned_base = layout.registers.base.map(|(_, address)| address);
        Needs { payload, keys: KeyKind::of(layout), room: None, pinned_base }
    }
}

/// A key that has been folded into one word, with its value.
#[derive(Clone, Copy)]
struct FoldedEntry {
    key: u64,
    value: u64,
}

/// Lays out a table for `entries`, which are one or more distinct keys with their values.
///
/// Returns the table's probe, which has no address yet, and the words to put at that address.
/// Returns `None` if the keys have two words and every pairing folds two of them alike.
pub fn arrange(entries: &[(Keys, u64)], needs: Needs) -> Option<(Probe, Vec<u64>)> {
    let pairing = match needs.keys {
        KeyKind::Paired => Some(find_pairing(entries)?),
        KeyKind::Narrow | KeyKind::Wide => None,
    };
    let mut folded = Vec::with_capacity(entries.len());
    for &(key, value) in entries {
        let key = pairing.map_or(key.first, |pairing| pairing.fold(key));
        folded.push(FoldedEntry { key, value });
    }
    let mut probe = choose_format(&folded, pairing, needs);
    let words = fill_buckets(&mut probe, entries);
    Some((probe, words))
}

/// Chooses the kind of bucket and the hash.
fn choose_format(entries: &[FoldedEntry], pairing: Option<Pairing>, needs: Needs) -> Probe {
    let Needs { payload, keys, room, pinned_base } = needs;
    let may_be_narrow = payload != Payload::Mixed && pairing.is_none();
    let values = entries.iter().map(|entry| entry.value);
    let base = if may_be_narrow { Probe::narrow_base(values, pinned_base) } else { None };
    let highest = entries.iter().map(|entry| entry.key).max().unwrap_or(0);
    let keys_are_small = highest < (SPARSEST * entries.len()).max(32) as u64;
    let keys_are_narrow = keys == KeyKind::Narrow && highest <= u32::MAX.into();
    let is_dense = base.is_some() && keys_are_small;
    let is_narrow = base.is_some() && (keys_are_small || keys_are_narrow);

    let hash = if !is_dense {
        let bit_field = if room.is_none() { find_bit_field(entries) } else { None };
        let is_short = || is_narrow || have_distinct_low_halves(entries);
        bit_field.unwrap_or_else(|| find_hash(entries, is_short(), room))
    } else if room.is_some() {
        Hash::Dense { len: (2 * highest as u32 + 1).next_power_of_two().max(32) }
    } else {
        Hash::Dense { len: highest as u32 + 1 }
    };
    let base = if is_narrow { base.unwrap_or(0) } else { 0 };
    // A key that is added later may collide, whatever these keys do.
    let may_collide = room.is_some() && !is_dense;
    Probe { buckets: 0, hash, payload, is_narrow, base, may_collide, pairing }
}

/// Whether a short multiplier, which ignores the top half of a key, can tell the keys apart.
fn have_distinct_low_halves(entries: &[FoldedEntry]) -> bool {
    let mut halves = Vec::from_iter(entries.iter().map(|entry| entry.key as u32));
    halves.sort_unstable();
    halves.windows(2).all(|pair| pair[0] != pair[1])
}

/// Puts each key in the first free bucket from its home on, and returns the words of the table.
/// Notes in `probe` if any key is away from its home.
fn fill_buckets(probe: &mut Probe, entries: &[(Keys, u64)]) -> Vec<u64> {
    let mut buckets: Vec<Option<[u64; 3]>> = vec![None; probe.hash.homes()];

    // The key zero goes in first, because a probe finds it only at its home.
    let zero = entries.iter().filter(|&&(key, _)| probe.fold(key) == 0);
    let others = entries.iter().filter(|&&(key, _)| probe.fold(key) != 0);
    let mut has_collision = false;
    for &(key, value) in zero.chain(others) {
        let mut bucket = probe.home(probe.fold(key)).expect("a hash that suits the keys");
        while let Some(Some(_)) = buckets.get(bucket) {
            has_collision = true;
            bucket += 1;
        }
        if bucket == buckets.len() {
            buckets.push(None);
        }
        buckets[bucket] = probe.encode(key, value);
    }

    probe.may_collide |= has_collision;
    if probe.may_collide {
        buckets.resize(buckets.len() + TAIL, None);
    }
    if buckets[0].is_none() {
        buckets[0] = Some([probe.tombstone(0), 0, 0]);
    }
    let mut words = Vec::with_capacity(buckets.len() * probe.bucket_words());
    for bucket in buckets {
        words.extend_from_slice(&bucket.unwrap_or_default()[..probe.bucket_words()]);
    }
    words
}

/// A pairing under which no two of the keys fold alike.
///
/// They are tried in the order of their cost: the plain sum, then one with no rotation. The others
/// rotate, because a product never moves a high bit down.
fn find_pairing(entries: &[(Keys, u64)]) -> Option<Pairing> {
    let salted = (0..PAIRINGS - 1).map(|attempt| Pairing {
        salt: (GOLDEN.wrapping_mul(attempt + 1) >> 32) as i32 | 1,
        rotation: (attempt * 25 % 64) as u8,
    });
    let mut seen = FxHashSet::default();
    std::iter::once(Pairing::SUM).chain(salted).find(|pairing| {
        seen.clear();
        entries.iter().all(|&(key, _)| seen.insert(pairing.fold(key)))
    })
}

/// The narrowest field of bits in which all the keys differ, if a small table can use one.
fn find_bit_field(entries: &[FoldedEntry]) -> Option<Hash> {
    let keeps_apart = |shift: u8, bits: u8| {
        let home = |entry: &FoldedEntry| (entry.key >> shift) % (1 << bits);
        let used_homes = entries.iter().fold(0_u64, |used, entry| used | 1 << home(entry));
        used_homes.count_ones() as usize == entries.len()
    };
    let fewest_bits = entries.len().max(2).next_power_of_two().ilog2() as u8;
    for bits in fewest_bits..=WIDEST_BIT_FIELD {
        if let Some(shift) = (0..=32 - bits).find(|&shift| keeps_apart(shift, bits)) {
            return Some(Hash::BitField { shift, bits });
        }
    }
    None
}

/// Chooses the size and the multiplier of a table that is not dense.
///
/// It takes the smallest size at which a bounded search finds a multiplier with no collisions.
/// Failing that, it takes the best of a few multipliers at a size that keeps collisions rare.
fn find_hash(entries: &[FoldedEntry], is_short: bool, room: Option<usize>) -> Hash {
    let count = entries.len();
    let mut multipliers = Multipliers { state: GOLDEN ^ count as u64, is_short };
    let fewest_homes = room.unwrap_or(0).max(2);
    let bits_for = |homes: usize| homes.max(fewest_homes).next_power_of_two().ilog2() as u8;

    let smallest = bits_for(if room.is_some() { 2 * count } else { count });
    for bits in smallest..=bits_for(SPARSEST * count) {
        // About one multiplier in e^(count² / (2 × homes)) keeps all the keys apart.
        let is_hopeful = count <= MOST_KEYS_APART && count * count <= 12 << bits;
        if is_hopeful && let Some(multiplier) = keep_apart(entries, bits, &mut multipliers) {
            return Hash::Multiply { multiplier, bits };
        }
    }
    let bits = bits_for(4 * count);
    Hash::Multiply { multiplier: shortest_walks(entries, bits, &mut multipliers), bits }
}

/// A repeatable series of odd multipliers that look random.
struct Multipliers {
    state: u64,
    /// Whether they are to be short, with an odd number in the top half only.
    is_short: bool,
}

impl Multipliers {
    fn draw(&mut self) -> u64 {
        self.state = (self.state ^ self.state >> 29).wrapping_mul(GOLDEN).wrapping_add(1);
        if self.is_short { (self.state >> 32 | 1) << 32 } else { self.state.rotate_left(23) | 1 }
    }
}

/// The home of `key` under [`Hash::Multiply`].
fn home(key: u64, multiplier: u64, bits: u8) -> usize {
    (key.wrapping_mul(multiplier) >> (64 - bits)) as usize
}

/// A multiplier that gives each key a home of its own, if one is found within [`EFFORT`].
fn keep_apart(entries: &[FoldedEntry], bits: u8, multipliers: &mut Multipliers) -> Option<u64> {
    // Each home has the number of the last attempt that used it, so none needs clearing.
    let mut used_in = vec![0_u16; 1 << bits];
    let mut attempt = 0;
    let mut hashes = 0;
    'attempts: while hashes <= EFFORT * entries.len() {
        attempt += 1;
        let multiplier = multipliers.draw();
        for entry in entries {
            hashes += 1;
            let home = home(entry.key, multiplier, bits);
            if used_in[home] == attempt {
                continue 'attempts;
            }
            used_in[home] = attempt;
        }
        return Some(multiplier);
    }
    None
}

/// The multiplier, among the next [`FALLBACKS`], under which probes take the fewest steps in all.
fn shortest_walks(entries: &[FoldedEntry], bits: u8, multipliers: &mut Multipliers) -> u64 {
    let mut keys_by_home = vec![0_u32; 1 << bits];
    let total_steps = |&multiplier: &u64| {
        keys_by_home.fill(0);
        for entry in entries {
            keys_by_home[home(entry.key, multiplier, bits)] += 1;
        }
        // Each bucket keeps one key, and every other key that has come to it takes one more step.
        let mut walking = 0_u32;
        let mut steps = 0;
        for &keys in &keys_by_home {
            walking = (walking + keys).saturating_sub(1);
            steps += u64::from(walking);
        }
        steps
    };
    (0..FALLBACKS).map(|_| multipliers.draw()).min_by_key(total_steps).unwrap_or(GOLDEN)
}
