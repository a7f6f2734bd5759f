//! The ways into a site.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    Lookup,
    LookupWith,
    Dispatch,
    Entry,
    Aligned,
    /// Whatever alignment a compiler happened to give it.
    Unaligned,
    Tail,
    Foreign,
    ForeignTail,
    /// An inline slot, and the call that it falls back to.
    Slot,
    ForeignSlot,
}

impl Way {
    pub const ATTACHED: [Way; 7] = {
        use Way::*;
        [Aligned, Unaligned, Tail, Foreign, ForeignTail, Slot, ForeignSlot]
    };
    pub const INTO_A_SITE: [Way; 11] = {
        let [a, b, c, d, e, f, g] = Way::ATTACHED;
        [Way::Lookup, Way::LookupWith, Way::Dispatch, Way::Entry, a, b, c, d, e, f, g]
    };

    pub fn is_foreign(self) -> bool {
        matches!(self, Way::Foreign | Way::ForeignTail | Way::ForeignSlot)
    }

    pub fn runs_machine_code(self) -> bool {
        !matches!(self, Way::Lookup | Way::LookupWith | Way::Dispatch)
    }

    /// The others return to a frame of generated code, which has no unwind information.
    pub fn can_unwind(self) -> bool {
        !matches!(self, Way::Aligned | Way::Unaligned | Way::Foreign | Way::Slot | Way::ForeignSlot)
    }
}
