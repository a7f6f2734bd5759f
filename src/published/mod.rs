//! What the cache makes and the linker takes, and calls and lookups read with no lock.

mod buckets;
mod case_set;
mod shared_view;
mod slots;
mod view;

pub use buckets::{Buckets, TableCell};
pub use case_set::{CaseSet, Cases, Extras, Kind, PLAIN};
pub use slots::Slots;
pub use view::View;
