//! The collision-free hash functions of the tables that machine code probes with one comparison.

use fastrand::Rng;

/// The search for a multiplier gives up on a size after this many attempts for each key.
const ATTEMPTS_PER_KEY: usize = 256;
/// It skips a size if it expects to find fewer multipliers than this.
const HOPELESS: f64 = 0.02;

/// A key's bucket is the top `bits` bits of its 32-bit product with `multiplier`.
#[derive(Clone, Copy)]
pub struct Hash {
    pub multiplier: u32,
    pub bits: u32,
}

impl Hash {
    /// The function with the fewest buckets that a bounded search finds, under which none of `keys`
    /// collide.
    pub fn perfect(keys: &[u32]) -> Hash {
        let mut rng = Rng::with_seed(5);
        let attempts = ATTEMPTS_PER_KEY * keys.len();
        for bits in keys.len().next_power_of_two().ilog2().max(1)..=16 {
            let buckets = 1_usize << bits;
            let chance: f64 =
                (0..keys.len()).map(|taken| 1.0 - taken as f64 / buckets as f64).product();
            if chance * (attempts as f64) < HOPELESS {
                continue;
            }
            // The last attempt that used each bucket, which saves clearing them between attempts.
            let mut last_used = vec![0; buckets];
            for attempt in 1..=attempts {
                let hash = Hash { multiplier: rng.u32(..) | 1, bits };
                let collides = |&key: &u32| {
                    std::mem::replace(&mut last_used[hash.bucket(key)], attempt) == attempt
                };
                if !keys.iter().any(collides) {
                    return hash;
                }
            }
        }
        panic!("the keys are not distinct");
    }

    pub fn bucket(self, key: u32) -> usize {
        (key.wrapping_mul(self.multiplier) >> self.shift()) as usize
    }

    pub fn shift(self) -> u32 {
        32 - self.bits
    }
}
