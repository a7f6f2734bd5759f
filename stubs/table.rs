//! The format of a hashed table that a stub probes, and the probe itself as the evaluator makes it.
//!
//! The table's address and its hash are baked into the stub. It is an array of *buckets*, each with
//! a key and a *value*, which is the part of the action that differs between keys:
//!
//! ```text
//! narrow bucket   | key: 32 | value - base: 32 |
//! wide bucket     | key: 64 | value: 64 |          with no value if every key has the same action
//! paired bucket   | both words, folded: 64 | value: 64 | second word: 64 |
//! ```
//!
//! A probe starts at the key's *home*, the bucket that its hash names. If keys may collide, it
//! walks upwards until it meets the key or a zero.
//!
//! No key is reserved as a marker. A bucket whose answer has been removed holds a *tombstone*: an
//! ordinary key, chosen so that a probe for it never comes to that bucket. Buckets never go back to
//! zero, and the key zero can only be in bucket 0 (rule `table-generations`).

use std::fmt;

use super::action::{Action, Handler, OPERANDS, Operand};
use super::eval::ReadableMemory;
use super::key::Keys;
use super::plan::CachedCase;
use crate::address::CodePtr;

/// The bit that marks a value in a [`Payload::Mixed`] table as the address of an action record. The
/// other bits are that address, shifted right by one.
pub const RECORD_TAG: u64 = 1 << 63;
/// The offsets in an action record of its operands, which have 64 bits each.
pub const RECORD_OPERANDS: [i32; 3] = [0, 8, 16];
/// The offset in an action record of a pointer to the address of its handler's code.
pub const RECORD_ENTRY: i32 = 24;
/// The offset of the second word in a paired bucket.
pub const BUCKET_SECOND: i32 = 16;

/// A way to *fold* a key of two words into one: `first + (second * salt).rotate_left(rotation)`.
///
/// The folded word and the second word together give the first word back, so a bucket need not
/// store that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pairing {
    pub salt: i32,
    pub rotation: u8,
}

impl Pairing {
    /// The cheapest pairing, which only adds the two words.
    pub const SUM: Pairing = Pairing { salt: 1, rotation: 0 };

    /// What folding adds to the first word.
    #[inline]
    fn mix(self, second: u64) -> u64 {
        second.wrapping_mul(self.salt as u64).rotate_left(self.rotation.into())
    }

    #[inline]
    pub fn fold(self, key: Keys) -> u64 {
        key.first.wrapping_add(self.mix(key.second))
    }
}

/// The function from a key to its home.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// The home is the key itself. A key of `len` or more is not in the table.
    Dense { len: u32 },
    /// The home is `bits` of the key's low half, from the bit `shift` up. This is quicker than a
    /// multiplication, but suits only a few keys that are known in advance.
    BitField { shift: u8, bits: u8 },
    /// The home is the top `bits` of `key * multiplier`. A narrow table's multiplier is always
    /// [short](short_multiplier), and a wide one's is if the keys differ in their low halves.
    Multiply { multiplier: u64, bits: u8 },
}

impl Hash {
    /// The number of buckets at which a probe can start.
    pub fn homes(self) -> usize {
        match self {
            Hash::Dense { len } => len as usize,
            Hash::BitField { bits, .. } | Hash::Multiply { bits, .. } => 1 << bits,
        }
    }
}

/// The top half of a *short* multiplier, which is one whose low half is zero. Only the low half of
/// a key then matters, so a 32-bit multiplication will do.
#[inline]
pub fn short_multiplier(multiplier: u64) -> Option<u32> {
    (multiplier as u32 == 0).then_some((multiplier >> 32) as u32)
}

/// What all the actions in a table have in common. A bucket's value supplies the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// Every key has this action, so the table is a *set test*, and needs no values.
    Same(Action),
    /// Every key has this action but for this operand, which is zero here and is the bucket's
    /// value. Unless the operand is the code of a call, the table is an *operand table*, in which
    /// no branch depends on the key.
    Operand(Action, Operand),
    /// The actions have this handler, and differ in several operands. A value is the address of an
    /// action record, from which the handler's code, in line, loads its operands.
    Record(Handler),
    /// The actions have nothing in common. A value is the code of a plain call, or else the address
    /// of an action record with [`RECORD_TAG`]. Such a table is never narrow.
    Mixed,
}

impl Payload {
    /// The payload of a *table of callees*: every action is a plain call, and the value is its
    /// code.
    pub const CODE: Payload = Payload::Operand(
        Action { handler: Handler::CALL, offset: 0, words: [0; 2] },
        Operand::First,
    );

    /// The most specific payload that can hold all of `actions`. It is never [`Payload::Same`], so
    /// a table with this payload can take other actions later.
    pub fn of(mut actions: impl Iterator<Item = Action> + Clone) -> Payload {
        let Some(first) = actions.next() else { return Payload::Mixed };
        // If the actions are all equal so far, this is the operand that is likeliest to differ.
        let likeliest = match first.handler {
            Handler::CALL => Operand::First,
            Handler::CALL_WITH | Handler::CONSTANT => Operand::Second,
            _ => Operand::Offset,
        };
        for operand in [likeliest].into_iter().chain(OPERANDS) {
            let payload = Payload::Operand(first.with(operand, 0), operand);
            if actions.clone().all(|action| payload.value(action).is_some()) {
                return payload;
            }
        }
        if actions.all(|action| action.handler == first.handler) {
            Payload::Record(first.handler)
        } else {
            Payload::Mixed
        }
    }

    /// The payload for a table of `cases` that will never change.
    pub fn of_fixed(cases: &[CachedCase]) -> Payload {
        match cases {
            [first, rest @ ..] if rest.iter().all(|case| case.action == first.action) => {
                Payload::Same(first.action)
            }
            _ => Payload::of(cases.iter().map(|case| case.action)),
        }
    }

    /// The handler that every action has. `None` for a mixed table.
    pub fn handler(self) -> Option<Handler> {
        match self {
            Payload::Same(action) | Payload::Operand(action, _) => Some(action.handler),
            Payload::Record(handler) => Some(handler),
            Payload::Mixed => None,
        }
    }

    /// The value that stands for `action` in a bucket. It is `None` if the action does not suit the
    /// payload, or needs an action record.
    pub fn value(self, action: Action) -> Option<u64> {
        match self {
            Payload::Same(same) => (action == same).then_some(0),
            Payload::Operand(rest, operand) => {
                (action.with(operand, 0) == rest).then_some(action.get(operand))
            }
            Payload::Record(_) => None,
            Payload::Mixed => action.callee().filter(|&code| code < RECORD_TAG),
        }
    }

    /// Whether a table with this payload holds `action` as the address of an action record.
    pub fn needs_record(self, action: Action) -> bool {
        match self {
            Payload::Same(_) | Payload::Operand(..) => false,
            Payload::Record(handler) => action.handler == handler,
            Payload::Mixed => self.value(action).is_none(),
        }
    }

    /// The value that stands for the action record at `address`.
    pub fn value_of_record(self, address: u64) -> u64 {
        if self == Payload::Mixed { address >> 1 | RECORD_TAG } else { address }
    }

    /// Whether this is the payload of an operand table, where a hit takes no branch that depends on
    /// the key.
    pub fn is_operand_table(self) -> bool {
        matches!(self, Payload::Operand(..)) && self != Payload::CODE
    }

    /// The action that a bucket's `value` stands for.
    #[inline]
    pub fn action(self, value: u64, memory: &impl ReadableMemory) -> Action {
        match self {
            Payload::Same(action) => action,
            Payload::Operand(rest, operand) => rest.with(operand, value),
            Payload::Record(_) => memory.record(value),
            Payload::Mixed if value >= RECORD_TAG => memory.record(value << 1),
            Payload::Mixed => Action::call(CodePtr(value)),
        }
    }
}

/// Everything that a stub needs to know to probe one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The address of the first bucket, which is a multiple of 8.
    pub buckets: u64,
    pub hash: Hash,
    pub payload: Payload,
    /// Whether the buckets are narrow. A dense table's always are. A narrow table that is hashed
    /// compares only 32 bits, so it is used only for keys that have no more.
    pub is_narrow: bool,
    /// The number that is added to a narrow bucket's value, which is signed.
    pub base: u64,
    /// Whether a key may be away from its home, so that a probe must walk.
    pub may_collide: bool,
    /// How keys of two words are folded. Such a table has paired buckets, and no two of its keys
    /// fold to the same word.
    pub pairing: Option<Pairing>,
}

impl Probe {
    /// A number from which each of `values` is a signed 32-bit distance away, if there is one: the
    /// `base` of a narrow table. `pinned` is the address in the VM's base register.
    pub fn narrow_base(
        values: impl Iterator<Item = u64> + Clone,
        pinned: Option<u64>,
    ) -> Option<u64> {
        let reaches_all = |&base: &u64| {
            values.clone().all(|value| i32::try_from(value.wrapping_sub(base) as i64).is_ok())
        };
        // The first value makes a good base for code, since later code is as likely below as above.
        [Some(0), pinned, values.clone().next()].into_iter().flatten().find(reaches_all)
    }

    /// The number of 64-bit words in a bucket.
    #[inline]
    pub fn bucket_words(&self) -> usize {
        match self.pairing {
            Some(_) => 3,
            None if self.is_narrow || matches!(self.payload, Payload::Same(_)) => 1,
            None => 2,
        }
    }

    /// The one word by which the table knows `key`. A key of one word is its own folded form.
    #[inline]
    pub fn fold(&self, key: Keys) -> u64 {
        self.pairing.map_or(key.first, |pairing| pairing.fold(key))
    }

    /// The whole key in `bucket`, given the `head` of that bucket, which is its first word.
    pub fn unfold(&self, bucket: usize, head: u64, memory: &impl ReadableMemory) -> Keys {
        let Some(pairing) = self.pairing else { return self.key(head).into() };
        let second = self.second_word_in(bucket, memory);
        Keys { first: head.wrapping_sub(pairing.mix(second)), second }
    }

    /// Reads the second word of the key in a paired bucket.
    fn second_word_in(&self, bucket: usize, memory: &impl ReadableMemory) -> u64 {
        memory.table_word(self.buckets, 3 * bucket + 2)
    }

    /// The bucket at which a probe for the folded `key` starts, or `None` if the key cannot be in
    /// the table.
    #[inline]
    pub fn home(&self, key: u64) -> Option<usize> {
        match self.hash {
            Hash::Dense { len } => (key < len.into()).then_some(key as usize),
            _ if self.is_narrow && key > u32::MAX.into() => None,
            Hash::BitField { shift, .. } => Some((key >> shift) as usize % self.hash.homes()),
            Hash::Multiply { multiplier, bits } => {
                Some((key.wrapping_mul(multiplier) >> (64 - bits)) as usize)
            }
        }
    }

    /// The folded key in `head`, which is the first word of a bucket.
    #[inline]
    pub fn key(&self, head: u64) -> u64 {
        if self.is_narrow { head & u64::from(u32::MAX) } else { head }
    }

    /// The words of a bucket with `key` and `value`, or `None` if the value is too far from the
    /// base for a narrow bucket. Words past the end of the bucket are to be ignored.
    pub fn encode(&self, key: Keys, value: u64) -> Option<[u64; 3]> {
        if !self.is_narrow {
            return Some([self.fold(key), value, key.second]);
        }
        let from_base = i32::try_from(value.wrapping_sub(self.base) as i64).ok()?;
        Some([key.first | (from_base as u64) << 32, 0, 0])
    }

    /// The key to put in `bucket` when its answer is removed: one whose probe never comes there.
    ///
    /// Bucket 0 also has its tombstone until it has an answer, or the key zero would match there.
    pub fn tombstone(&self, bucket: usize) -> u64 {
        let (multiplier, bits) = match self.hash {
            // A probe of these tables looks only in the home, which is bucket 0 for the key zero.
            Hash::Dense { .. } | Hash::BitField { .. } if bucket > 0 => return 0,
            Hash::Dense { .. } => return 1,
            Hash::BitField { shift, .. } => return 1 << shift,
            Hash::Multiply { multiplier, bits } => (multiplier, bits),
        };
        let inverse = inverse_of(short_multiplier(multiplier).map_or(multiplier, u64::from));
        let last_home = (1 << bits) - 1;
        if bucket < last_home {
            // This key times the multiplier is all ones. So its probe starts at the last home, and
            // walks away from this bucket.
            self.key(inverse.wrapping_neg())
        } else {
            // This key times the multiplier is one. So its probe starts at bucket 0, and meets a
            // zero long before this bucket.
            self.key(inverse)
        }
    }

    /// Finds `key`. Returns the number of its bucket, and that bucket's first word.
    #[inline]
    pub fn locate(&self, key: Keys, memory: &impl ReadableMemory) -> Option<(usize, u64)> {
        let (bucket, head) = self.locate_folded(self.fold(key), memory)?;
        if self.pairing.is_some() && self.second_word_in(bucket, memory) != key.second {
            return None;
        }
        Some((bucket, head))
    }

    /// As [`locate`](Self::locate), for any key that folds to the word `key`.
    #[inline]
    pub fn locate_folded(&self, key: u64, memory: &impl ReadableMemory) -> Option<(usize, u64)> {
        let home = self.home(key)?;
        let mut bucket = home;
        loop {
            let head = memory.table_word(self.buckets, bucket * self.bucket_words());
            let found = self.key(head);
            // A zero ends a walk. A zero at the home does not, as it may be the key in bucket 0.
            if found == 0 && bucket > home {
                return None;
            }
            if found == key {
                return Some((bucket, head));
            }
            if !self.may_collide {
                return None;
            }
            bucket += 1;
        }
    }

    /// The action in `bucket`, given the `head` of that bucket, which is its first word.
    #[inline]
    pub fn action(&self, bucket: usize, head: u64, memory: &impl ReadableMemory) -> Action {
        let value = match self.bucket_words() {
            1 => self.base.wrapping_add_signed(head as i64 >> 32),
            words => memory.table_word(self.buckets, words * bucket + 1),
        };
        self.payload.action(value, memory)
    }

    /// The action that the table has for `key`.
    #[allow(dead_code, reason = "for tests and the model")]
    pub fn find(&self, key: Keys, memory: &impl ReadableMemory) -> Option<Action> {
        let (bucket, head) = self.locate(key, memory)?;
        Some(self.action(bucket, head, memory))
    }
}

/// The number that gives 1 when it is multiplied by `odd`, modulo 2⁶⁴.
fn inverse_of(odd: u64) -> u64 {
    // This is Newton's method. The first guess has three right bits, and each round doubles them.
    let mut inverse = odd;
    for _ in 0..5 {
        inverse = inverse.wrapping_mul(2_u64.wrapping_sub(odd.wrapping_mul(inverse)));
    }
    inverse
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = match self.payload {
            Payload::Same(_) => "set test",
            Payload::CODE => "table of callees",
            Payload::Operand(..) => "operand table",
            Payload::Record(_) => "table of records",
            Payload::Mixed => "table of mixed actions",
        };
        let how = if matches!(self.hash, Hash::Dense { .. }) { "dense" } else { "hashed" };
        let homes = self.hash.homes();
        write!(
            f,
            "{shape}, {how}, {homes} buckets of {} bytes at {:#x}",
            8 * self.bucket_words(),
            self.buckets
        )
    }
}
