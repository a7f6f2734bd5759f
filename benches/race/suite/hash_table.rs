//! The table that the peers' machine code probes.

/// A tag of zero marks an empty slot.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Slot {
    pub tag: u32,
    pub callee: u64,
}

impl Slot {
    pub fn to_bytes(self) -> Vec<u8> {
        [&self.tag.to_ne_bytes()[..], &[0; 4], &self.callee.to_ne_bytes()].concat()
    }
}

pub const SLOT_BYTES: u32 = size_of::<Slot>() as u32;
pub const SLOT_CALLEE: u32 = memoffset::offset_of!(Slot, callee) as u32;

/// Open addressing, at most a quarter full. Probes run on past the last home slot, never wrapping.
pub struct HashTable {
    pub hash: Hash,
    pub slots: Vec<Slot>,
}

/// A tag's home is the top `bits` bits of its 32-bit product with `multiplier`.
#[derive(Clone, Copy)]
pub struct Hash {
    pub multiplier: u32,
    pub bits: u32,
}

impl Hash {
    /// The one of many multipliers under which the fewest of `tags` collide.
    pub fn for_tags(tags: &[u32]) -> Hash {
        let bits = (4 * tags.len()).next_power_of_two().ilog2();
        let mut rng = fastrand::Rng::with_seed(4);
        let candidates = (0..(1 << 16) / tags.len()).map(|_| rng.u32(..) | 1);
        let homes_used = |hash: &Hash| {
            let mut used = vec![false; 1 << bits];
            tags.iter().filter(|&&tag| !std::mem::replace(&mut used[hash.home(tag)], true)).count()
        };
        let hashes = candidates.map(|multiplier| Hash { multiplier, bits });
        hashes.max_by_key(homes_used).expect("a candidate")
    }

    /// The smallest that a bounded search finds under which none of `tags` collide.
    pub fn perfect(tags: &[u32]) -> Hash {
        let mut rng = fastrand::Rng::with_seed(5);
        let fewest = tags.len().next_power_of_two().ilog2().max(1);
        let with_bits = |bits: u32| {
            let mut last_used = vec![0; 1 << bits];
            (1..=256 * tags.len()).find_map(|attempt| {
                let hash = Hash { multiplier: rng.u32(..) | 1, bits };
                let mut homes = tags.iter().map(|&tag| hash.home(tag));
                let is_free =
                    |home: usize| std::mem::replace(&mut last_used[home], attempt) != attempt;
                homes.all(is_free).then_some(hash)
            })
        };
        (fewest..=16).find_map(with_bits).expect("distinct tags")
    }

    pub fn home(self, tag: u32) -> usize {
        (tag.wrapping_mul(self.multiplier) >> (32 - self.bits)) as usize
    }
}

impl HashTable {
    pub fn new(hash: Hash, entries: &[Slot]) -> HashTable {
        let mut slots = vec![Slot::default(); (1 << hash.bits) + entries.len()];
        for entry in entries {
            let free = slots[hash.home(entry.tag)..].iter_mut().find(|slot| slot.tag == 0);
            *free.expect("room past the end") = *entry;
        }
        HashTable { hash, slots }
    }
}
