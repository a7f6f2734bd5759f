//! What the cache makes and the linker takes, and calls and lookups read with no lock.

mod case_set;
mod slots;

pub use case_set::{CaseSet, Cases, Extras, Kind, PLAIN};
pub use slots::Slots;
