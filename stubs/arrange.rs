//! Chooses a table's size and hash to suit its keys, and puts them in slots.

use rustc_hash::FxHashSet;

use super::key::Keys;
use super::plan::Layout;
use super::table::{Hash, Pairing, Payload, Probe};

/// Past this many keys, no multiplier that keeps them all apart is worth looking for.
pub const MOST_KEYS_APART: usize = 110;
/// A table has at most this many homes for each key, rounded up to a power of two.
const SPARSEST: usize = 8;
/// The keys that a search may hash at each size, for each key in the table.
const EFFORT: usize = 96;
/// Multipliers tried when some keys must collide.
const FALLBACKS: usize = 6;
/// Slots past the last that is in use or a home, for later keys to overflow into.
const TAIL: usize = 4;
/// Ways to fold two words that are tried.
const PAIRINGS: u64 = 32;
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// What is known of the keys that a family's stubs compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// They have 32 bits.
    Narrow,
    Wide,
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
    /// For a table that will gain keys: the fewest homes to give it.
    pub room: Option<usize>,
}

/// A probe with no address yet, and the words to put there. `whole` has distinct keys with their
/// values, and there is at least one. `None` if they have two words, and no pairing keeps them apart.
pub fn arrange(whole: &[(Keys, u64)], needs: Needs) -> Option<(Probe, Vec<u64>)> {
    let Needs { payload, keys, room } = needs;
    let pairing = if keys == KeyKind::Paired { Some(pairing_for(whole)?) } else { None };
    let fold = |key: Keys| pairing.map_or(key.first, |it| it.fold(key));
    let entries = &Vec::from_iter(whole.iter().map(|&(key, value)| (fold(key), value)))[..];
    let fits =
        |base: u64| entries.iter().all(|it| i32::try_from(it.1.wrapping_sub(base) as i64).is_ok());
    // Code that comes later is as likely to be below the first as above.
    let may_be_narrow = payload != Payload::Mixed && pairing.is_none();
    let base = [0, entries[0].1].into_iter().find(|&base| may_be_narrow && fits(base));
    let highest = entries.iter().map(|&(key, _)| key).max().unwrap_or(0);
    let is_dense = base.is_some() && highest < (SPARSEST * entries.len()).max(32) as u64;
    let is_narrow =
        is_dense || (base.is_some() && keys == KeyKind::Narrow && highest <= u32::MAX.into());
    let hash = match room {
        _ if !is_dense => search(entries, is_narrow, room),
        None => Hash::Dense { len: highest as u32 + 1 },
        Some(_) => Hash::Dense { len: (2 * highest as u32 + 1).next_power_of_two().max(32) },
    };
    let base = base.filter(|_| is_narrow).unwrap_or(0);
    let mut probe = Probe { slots: 0, hash, payload, is_narrow, base, may_collide: false, pairing };

    let mut slots = match hash {
        Hash::Dense { len } => vec![None; len as usize],
        Hash::Multiply { bits, .. } => vec![None; 1 << bits],
    };
    // The key zero must have its home.
    let is_zero = |it: &&(Keys, u64)| fold(it.0) == 0;
    let zero_first = whole.iter().filter(is_zero).chain(whole.iter().filter(|it| !is_zero(it)));
    for &(key, value) in zero_first {
        let home = probe.home(fold(key)).expect("a hash that suits the keys");
        let slot =
            (home..).find(|&slot| slots.get(slot).is_none_or(Option::is_none)).unwrap_or(home);
        probe.may_collide |= slot != home;
        slots.resize(slots.len().max(slot + 1), None);
        slots[slot] = probe.encode(key, value);
    }
    probe.may_collide |= room.is_some() && !is_dense;
    slots.resize(slots.len() + if probe.may_collide { TAIL } else { 0 }, None);
    slots[0].get_or_insert([probe.tombstone(0), 0, 0]);
    let words = slots
        .into_iter()
        .flat_map(|slot| slot.unwrap_or_default().into_iter().take(probe.slot_words()));
    Some((probe, words.collect()))
}

/// The first is the cheapest. The others rotate, since a product keeps high bits where they were.
fn pairing_for(entries: &[(Keys, u64)]) -> Option<Pairing> {
    let nth = |attempt: u64| Pairing {
        salt: (GOLDEN.wrapping_mul(attempt + 1) >> 32) as i32 | 1,
        rotation: (attempt * 25 % 64) as u8,
    };
    let mut seen = FxHashSet::default();
    (0..PAIRINGS).map(nth).find(|pairing| {
        seen.clear();
        entries.iter().all(|&(key, _)| seen.insert(pairing.fold(key)))
    })
}

/// The smallest size at which a bounded search finds no collision, or else the best of a few
/// multipliers at a size that keeps collisions rare.
fn search(entries: &[(u64, u64)], is_narrow: bool, room: Option<usize>) -> Hash {
    let count = entries.len();
    let mut state = GOLDEN ^ count as u64;
    let mut next_multiplier = || {
        state = (state ^ state >> 29).wrapping_mul(GOLDEN).wrapping_add(1);
        if is_narrow { (state >> 32 | 1) << 32 } else { state.rotate_left(23) | 1 }
    };
    let bits_for =
        |homes: usize| homes.max(room.unwrap_or(0)).max(2).next_power_of_two().ilog2() as u8;
    let homes = |multiplier: u64, bits: u8| {
        entries.iter().map(move |it| (it.0.wrapping_mul(multiplier) >> (64 - bits)) as usize)
    };

    let smallest = bits_for(if room.is_some() { 2 * count } else { count });
    // All keys fall apart about once in e^(count² / 2·homes) tries.
    let is_hopeful = |&bits: &u8| count <= MOST_KEYS_APART && count * count <= 12 << bits;
    for bits in (smallest..=bits_for(SPARSEST * count)).filter(is_hopeful) {
        let (mut taken_in, mut hashed) = (vec![0_u16; 1 << bits], 0);
        for attempt in 1.. {
            let multiplier = next_multiplier();
            let is_new = |&home: &usize| std::mem::replace(&mut taken_in[home], attempt) != attempt;
            let apart = homes(multiplier, bits).take_while(is_new).count();
            hashed += apart + 1;
            if apart == count {
                return Hash::Multiply { multiplier, bits };
            } else if hashed > EFFORT * count {
                break;
            }
        }
    }

    let bits = bits_for(4 * count);
    let mut keys_at = vec![0_u32; 1 << bits];
    let steps = |&multiplier: &u64| {
        keys_at.fill(0);
        homes(multiplier, bits).for_each(|home| keys_at[home] += 1);
        let pass = |(carried, steps): (u32, u64), &own: &u32| {
            let carried = (carried + own).saturating_sub(1);
            (carried, steps + u64::from(carried))
        };
        keys_at.iter().fold((0, 0), pass).1
    };
    let multiplier = (0..FALLBACKS).map(|_| next_multiplier()).min_by_key(steps).unwrap_or(GOLDEN);
    Hash::Multiply { multiplier, bits }
}
