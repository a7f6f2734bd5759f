//! The names of records. Each kind has a type of its own.

use std::fmt;
use std::hash::Hash;
use std::num::NonZeroU32;

/// An index into a `Slab`. An `Option` of one is no larger.
pub trait Id: Copy + Eq + Hash {
    fn at(index: usize) -> Self;
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(NonZeroU32);

        impl Id for $name {
            #[inline]
            fn at(index: usize) -> $name {
                // That many records take hundreds of gigabytes, so this is treated as running out
                // of memory.
                let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
                $name(number.expect("picache holds at most 2^32 - 1 records of a kind"))
            }

            #[inline]
            fn index(self) -> usize {
                self.0.get() as usize - 1
            }
        }
    )+};
}

ids! {
    /// A site's place in its shard. A later site may get the same.
    SiteIndex;
    /// A case set, in its shard.
    CaseSetId;
    /// The patch point of an attachment or an entry, in its site's shard.
    PatchPointId;
    /// An inline slot, in its site's shard.
    InlineSlotId;
    /// A cold table, in its shard.
    ColdTableId;
    /// An answer in a family's hashed tables.
    AnswerId;
    /// A stub, in its family.
    StubId;
    /// One answer or token that a watch holds, in its family.
    ConditionId;
}

/// A family, in its engine. Once it has been freed, a later family may get the same id (rule
/// `retiring-families`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FamilyId(pub u16);

impl Id for FamilyId {
    fn at(index: usize) -> FamilyId {
        FamilyId(index.try_into().expect("a number of families that has been checked"))
    }

    fn index(self) -> usize {
        self.0.into()
    }
}

/// One of the parts into which a family's sites are divided, each under a lock of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardId {
    pub family: FamilyId,
    pub number: u8,
}

/// One mapping of code memory, in its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArenaId(pub u8);

/// Names a site in misses, events and reports. No two sites of an engine ever have the same.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteId(pub(crate) u64);

impl From<SiteId> for u64 {
    fn from(id: SiteId) -> u64 {
        id.0
    }
}

impl fmt::Debug for SiteId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Finds a site of some family again, or shows that it is gone: a site's id never repeats.
#[derive(Clone, Copy)]
pub struct SiteRef {
    /// The number of its shard.
    pub shard: u8,
    pub index: SiteIndex,
    pub id: SiteId,
}

/// What the resolver is told of the site that missed. It is a copy, and outlives the site.
#[derive(Clone, Copy)]
pub struct MissSite {
    /// `None` for a lookup in the family itself, which has no site.
    pub reference: Option<SiteRef>,
    pub selector: u64,
    pub user_word: u64,
    /// The key that the resolver is asked about whatever the receiver, if the site is bound to one.
    pub fixed_key: Option<u64>,
}
