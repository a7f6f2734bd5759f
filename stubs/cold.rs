//! The format of a *cold table*, and its search as the evaluator makes it (rule `cold-table`).
//!
//! A stub for several cases takes microseconds to make, and is wasted if its site gains another
//! case or is seldom called. So until it is hot, such a site has no code of its own. Its patch
//! points go to the *cold stub*, which many sites share, and which finds their cases in a table.
//!
//! The call's origin chooses a bucket, which starts a chain of *cold cases*. Each is for one patch
//! point and one key, and has these words:
//!
//! ```text
//! | calls | origin | key | second word | next | value |
//! ```
//!
//! The value is that of a [mixed](Payload::Mixed) table. A case serves only [`COLD_CALLS`] calls,
//! and then misses. That is how the engine learns that the patch point is hot.

use super::action::Action;
use super::eval::{ReadableMemory, displace};
use super::key::{Keys, Width};
use super::plan::Counter;
use super::table::Payload;

/// The offset in a cold case of the number of calls that it has served.
pub const CASE_CALLS: i32 = 0;
/// The offset of its patch point's origin.
pub const CASE_ORIGIN: i32 = 8;
/// The offset of its key's first word.
pub const CASE_KEY: i32 = 16;
/// The offset of its key's second word.
pub const CASE_SECOND: i32 = 24;
/// The offset of the address of the next case in its chain, or zero.
pub const CASE_NEXT: i32 = 32;
/// The offset of its value.
pub const CASE_VALUE: i32 = 40;

/// The calls that a cold case serves. A site's cases take about as long over that many as making
/// its stub does, so neither choice costs much more than the better one would have. A loom model
/// must get there in a few steps.
pub const COLD_CALLS: u64 = if cfg!(picache_loom) { 1 } else { 128 };

/// The odd number by which the low half of an origin is multiplied, to hash it.
pub const ORIGIN_MULTIPLIER: u32 = 0x9e37_79b1;

/// Everything that a cold stub needs to know of its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ColdProbe {
    /// The address of the first bucket. A bucket is the address of a cold case, or zero.
    pub buckets: u64,
    /// The number of buckets is two to this power, which is from 1 to 31.
    pub bits: u8,
}

impl ColdProbe {
    /// The bucket that has the cases of the patch point with this origin.
    #[inline]
    pub fn bucket(self, origin: u64) -> usize {
        ((origin as u32).wrapping_mul(ORIGIN_MULTIPLIER) >> (32 - self.bits)) as usize
    }

    /// The action that the cold stub takes for a call, or `None` for a miss.
    #[allow(dead_code, reason = "for tests and the model")]
    pub fn find(self, origin: u64, key: Keys, memory: &impl ReadableMemory) -> Option<Action> {
        let mut case = memory.table_word(self.buckets, self.bucket(origin));
        while case != 0 {
            // The next case and the value are read as an array of a table's words.
            let linked = displace(case, CASE_NEXT);
            let word = |offset| memory.load(displace(case, offset), Width::Bits64);
            let own_key = Keys { first: word(CASE_KEY), second: word(CASE_SECOND) };
            if word(CASE_ORIGIN) == origin && own_key == key {
                let calls = Counter::new(displace(case, CASE_CALLS))?;
                if memory.counter(calls.get()) >= COLD_CALLS {
                    return None;
                }
                memory.count(calls);
                return Some(Payload::Mixed.action(memory.table_word(linked, 1), memory));
            }
            case = memory.table_word(linked, 0);
        }
        None
    }
}
