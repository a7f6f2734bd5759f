//! A table of keys that a stub probes, with its address and its hash baked in.
//!
//! ```text
//! narrow slot   | key: 32 | value - base: 32 |
//! wide slot     | key: 64 | value: 64 |            with no value if every key has the same action
//! paired slot   | both words, folded: 64 | value: 64 | second word: 64 |
//! ```
//!
//! A probe starts at the key's *home* and, if keys may collide, walks upwards until it meets the
//! key or a zero. No key is reserved: a slot with no answer holds a key that no probe for that key
//! can reach. Slots never go back to zero, and the key zero lives only in slot 0 (rule `table-generations`).

use crate::address::CodePtr;
use std::fmt;

use super::action::{Action, Handler, OPERANDS, Operand};
use super::eval::Memory;
use super::key::Keys;

/// Marks the value of a [`Payload::Mixed`] slot as a record's address, shifted right by one.
pub const RECORD_TAG: u64 = 1 << 63;
/// In a record, the offsets of its operands, which have 64 bits each.
pub const RECORD_OPERANDS: [i32; 3] = [0, 8, 16];
/// In a record, the offset of a pointer to the address of its handler's code.
pub const RECORD_ENTRY: i32 = 24;
/// The offset of the second word in a paired slot.
pub const BUCKET_SECOND: i32 = 16;

/// Folds two words into one, from which the second gives back the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pairing {
    pub salt: i32,
    pub rotation: u8,
}

impl Pairing {
    #[inline]
    fn mix(self, second: u64) -> u64 {
        second.wrapping_mul(self.salt as u64).rotate_left(self.rotation.into())
    }

    #[inline]
    pub fn fold(self, key: Keys) -> u64 {
        key.first.wrapping_add(self.mix(key.second))
    }
}

/// From a key to its home.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// The key itself, if it is below `len`.
    Dense { len: u32 },
    /// The top `bits` of the product. In a narrow table only the multiplier's top half is used.
    Multiply { multiplier: u64, bits: u8 },
}

/// What all the actions in a table have in common. A slot's value is the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// A *set test*: the value is nothing.
    Same(Action),
    /// The value is one operand of this action, in which that is zero. Unless it is the code of a
    /// call, this is an *operand table*, in which no branch depends on the key.
    Operand(Action, Operand),
    /// The code of a plain call, or else a tagged record. Always in a wide table.
    Mixed,
}

impl Payload {
    pub const CODE: Payload = Payload::Operand(
        Action { handler: Handler::CALL, offset: 0, words: [0; 2] },
        Operand::First,
    );

    /// The least general one for all of `actions`, which are not taken for the same.
    pub fn of(mut actions: impl Iterator<Item = Action> + Clone) -> Payload {
        let Some(first) = actions.next() else { return Payload::Mixed };
        // If none differs yet, this one is the likeliest to.
        let likeliest = match first.handler {
            Handler::CALL => Operand::First,
            Handler::CALL_WITH | Handler::CONSTANT => Operand::Second,
            _ => Operand::Offset,
        };
        let candidates = [likeliest].into_iter().chain(OPERANDS);
        let suits = |it: &Payload| actions.clone().all(|action| it.value(action).is_some());
        let found = candidates.map(|it| Payload::Operand(first.with(it, 0), it)).find(suits);
        found.unwrap_or(Payload::Mixed)
    }

    /// The value that stands for `action`, if one does without a record.
    pub fn value(self, action: Action) -> Option<u64> {
        match self {
            Payload::Same(same) => (action == same).then_some(0),
            Payload::Operand(rest, it) => (action.with(it, 0) == rest).then_some(action.get(it)),
            Payload::Mixed => action.callee().filter(|&code| code < RECORD_TAG),
        }
    }

    /// Whether a hit takes no branch that depends on the key.
    pub fn is_operand_table(self) -> bool {
        matches!(self, Payload::Operand(..)) && self != Payload::CODE
    }

    #[inline(always)]
    fn action(self, value: u64, memory: &impl Memory) -> Action {
        match self {
            Payload::Same(action) => action,
            Payload::Operand(rest, operand) => rest.with(operand, value),
            Payload::Mixed if value >= RECORD_TAG => memory.record(value << 1),
            Payload::Mixed => Action::call(CodePtr(value)),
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
    /// For keys of two words. The table is then wide, and no two of its keys fold alike.
    pub pairing: Option<Pairing>,
}

impl Probe {
    /// The 64-bit words in a slot.
    #[inline]
    pub fn slot_words(&self) -> usize {
        match self.pairing {
            Some(_) => 3,
            None if self.is_narrow || matches!(self.payload, Payload::Same(_)) => 1,
            None => 2,
        }
    }

    /// The one word that the table knows `key` by. The methods that take a word mean this.
    #[inline]
    pub fn fold(&self, key: Keys) -> u64 {
        self.pairing.map_or(key.first, |pairing| pairing.fold(key))
    }

    /// The key in `slot`, whose first word is `word`.
    pub fn unfold(&self, slot: usize, word: u64, memory: &impl Memory) -> Keys {
        let Some(pairing) = self.pairing else { return self.key(word).into() };
        let second = memory.table_word(self.slots, 3 * slot + 2);
        Keys { first: word.wrapping_sub(pairing.mix(second)), second }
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
    pub fn encode(&self, key: Keys, value: u64) -> Option<[u64; 3]> {
        match self.is_narrow {
            true => i32::try_from(value.wrapping_sub(self.base) as i64).ok(),
            false => return Some([self.fold(key), value, key.second]),
        }
        .map(|value| [key.first | (value as u64) << 32, 0, 0])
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
    pub fn locate(&self, key: Keys, memory: &impl Memory) -> Option<(usize, u64)> {
        self.locate_folded(self.fold(key), memory).filter(|&(slot, _)| {
            self.pairing.is_none() || memory.table_word(self.slots, 3 * slot + 2) == key.second
        })
    }

    #[inline(always)]
    pub fn locate_folded(&self, key: u64, memory: &impl Memory) -> Option<(usize, u64)> {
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

    /// The action in `slot`, whose first word is `word`.
    #[inline(always)]
    pub fn action(&self, slot: usize, word: u64, memory: &impl Memory) -> Action {
        let value = match self.slot_words() {
            1 => self.base.wrapping_add_signed(word as i64 >> 32),
            words => memory.table_word(self.slots, words * slot + 1),
        };
        self.payload.action(value, memory)
    }

    #[allow(dead_code, reason = "for tests and the model")]
    pub fn find(&self, key: Keys, memory: &impl Memory) -> Option<Action> {
        self.locate(key, memory).map(|(slot, word)| self.action(slot, word, memory))
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = match self.payload {
            Payload::Same(_) => "set test",
            Payload::CODE => "table of callees",
            Payload::Operand(..) => "operand table",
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
