//! A table of keys that a stub probes, with its address and its hash baked in.
//!
//! ```text
//! narrow slot   | key: 32 | value - base: 32 |
//! wide slot     | key: 64 | value: 64 |            with no value if every key has the same exit
//! ```
//!
//! A probe starts at the key's *home* and, if keys may collide, walks upwards until it meets the
//! key or a zero. No key is reserved: a slot with no answer holds a key that no probe for that key
//! can reach. Slots never go back to zero, and the key zero lives only in slot 0 (rule 7).

use std::fmt;

use super::action::{Exit, ExitKind};
use super::eval::Memory;
use super::key::Width;

/// Marks the value of a [`Payload::Mixed`] slot as a record's address, shifted right by one.
pub const RECORD_TAG: u64 = 1 << 63;
/// Offsets in a record. The kind has 32 bits.
pub const RECORD_CODE: i32 = 0;
pub const RECORD_OPERAND: i32 = 8;
pub const RECORD_KIND: i32 = 16;

/// From a key to its home.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// The key itself, if it is below `len`.
    Dense { len: u32 },
    /// The top `bits` of the product. In a narrow table only the multiplier's top half is used.
    Multiply { multiplier: u64, bits: u8 },
}

/// What all the exits in a table have in common. A slot's value is the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// A *set test*: the value is nothing.
    Same(Exit),
    Code,
    /// These three are *operand tables*, in which no branch depends on the key.
    Data {
        code: u64,
    },
    Constant,
    Field(Width),
    /// The code of a plain call, or else a tagged record. Always in a wide table.
    Mixed,
}

impl Payload {
    /// The least general one for all of `exits`, which are not taken for the same.
    pub fn of(mut exits: impl Iterator<Item = Exit>) -> Payload {
        let of_one = |exit| match exit {
            Exit::Call { .. } => Payload::Code,
            Exit::CallWithData { code, .. } => Payload::Data { code },
            Exit::Constant { .. } => Payload::Constant,
            Exit::Field { width, .. } => Payload::Field(width),
        };
        let first = exits.next().map_or(Payload::Mixed, of_one);
        if exits.all(|exit| of_one(exit) == first) { first } else { Payload::Mixed }
    }

    /// The value that stands for `exit`, if one does without a record.
    pub fn value(self, exit: Exit) -> Option<u64> {
        match (self, exit.to_parts()) {
            (Payload::Same(same), _) => (exit == same).then_some(0),
            (Payload::Mixed, (ExitKind::Call, code, _)) => (code < RECORD_TAG).then_some(code),
            (Payload::Mixed, _) => None,
            _ if Payload::of([exit].into_iter()) != self => None,
            (Payload::Code, (_, code, _)) => Some(code),
            (_, (_, _, operand)) => Some(operand),
        }
    }

    #[inline(always)]
    fn exit(self, value: u64, memory: &impl Memory) -> Exit {
        match self {
            Payload::Same(exit) => exit,
            Payload::Mixed if value >= RECORD_TAG => memory.record(value << 1),
            Payload::Code | Payload::Mixed => Exit::Call { code: value },
            Payload::Data { code } => Exit::CallWithData { code, data: value },
            Payload::Constant => Exit::Constant { value },
            Payload::Field(width) => Exit::Field { width, offset: value as i32 },
        }
    }
}

/// All that a stub knows of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The address of the first slot, a multiple of 8.
    pub slots: u64,
    pub hash: Hash,
    pub payload: Payload,
    /// A dense table always is. A stub gives any other only keys that fit.
    pub is_narrow: bool,
    /// Added to a narrow value, which is signed.
    pub base: u64,
    pub may_collide: bool,
}

impl Probe {
    /// The 64-bit words in a slot.
    #[inline]
    pub fn slot_words(&self) -> usize {
        if self.is_narrow || matches!(self.payload, Payload::Same(_)) { 1 } else { 2 }
    }

    /// `None` for a key that cannot be in the table.
    #[inline]
    pub fn home(&self, key: u64) -> Option<usize> {
        match self.hash {
            Hash::Dense { len } => (key < len.into()).then_some(key as usize),
            Hash::Multiply { .. } if self.is_narrow && key > u32::MAX.into() => None,
            Hash::Multiply { multiplier, bits } => {
                Some((key.wrapping_mul(multiplier) >> (64 - bits)) as usize)
            }
        }
    }

    /// The key in a slot's first word.
    #[inline]
    pub fn key(&self, word: u64) -> u64 {
        if self.is_narrow { word & u64::from(u32::MAX) } else { word }
    }

    /// The words of a slot, if `value` fits one.
    pub fn encode(&self, key: u64, value: u64) -> Option<[u64; 2]> {
        match self.is_narrow {
            true => i32::try_from(value.wrapping_sub(self.base) as i64).ok(),
            false => return Some([key, value]),
        }
        .map(|value| [key | (value as u64) << 32, 0])
    }

    /// The key of a slot whose answer has been removed, and of slot 0 until it has one.
    pub fn tombstone(&self, slot: usize) -> u64 {
        let Hash::Multiply { multiplier, bits } = self.hash else { return (slot == 0).into() };
        let odd = multiplier >> if self.is_narrow { 32 } else { 0 };
        // Newton's method, which doubles the right bits each time.
        let inverse =
            (0..5).fold(odd, |x, _| x.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(x))));
        // The product of the first is -1, so its probe starts at the last home. That of the second
        // is 1, and its probe ends at a zero long before there.
        self.key(if slot < (1 << bits) - 1 { inverse.wrapping_neg() } else { inverse })
    }

    /// The slot with `key`, and its first word.
    #[inline(always)]
    pub fn locate(&self, key: u64, memory: &impl Memory) -> Option<(usize, u64)> {
        let home = self.home(key)?;
        for slot in home.. {
            let word = memory.table_word(self.slots, slot * self.slot_words());
            match self.key(word) {
                0 if slot > home => break,
                found if found == key => return Some((slot, word)),
                _ if !self.may_collide => break,
                _ => {}
            }
        }
        None
    }

    /// The exit in `slot`, whose first word is `word`.
    #[inline(always)]
    pub fn exit(&self, slot: usize, word: u64, memory: &impl Memory) -> Exit {
        let value = match self.slot_words() {
            1 => self.base.wrapping_add_signed(word as i64 >> 32),
            _ => memory.table_word(self.slots, 2 * slot + 1),
        };
        self.payload.exit(value, memory)
    }

    #[inline(always)]
    pub fn find(&self, key: u64, memory: &impl Memory) -> Option<Exit> {
        self.locate(key, memory).map(|(slot, word)| self.exit(slot, word, memory))
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = match self.payload {
            Payload::Same(_) => "set test",
            Payload::Code => "table of callees",
            Payload::Data { .. } | Payload::Constant | Payload::Field(_) => "operand table",
            Payload::Mixed => "table of mixed actions",
        };
        let (how, homes) = match self.hash {
            Hash::Dense { len } => ("dense", u64::from(len)),
            Hash::Multiply { bits, .. } => ("hashed", 1 << bits),
        };
        write!(
            f,
            "{shape}, {how}, {homes} slots of {} bytes at {:#x}",
            8 * self.slot_words(),
            self.slots
        )
    }
}
