//! What the cache makes and the linker takes, and calls and lookups read with no lock.

mod buckets;
mod case_set;
mod shared_view;
mod slots;
mod view;

pub use buckets::{Buckets, TableCell};
pub use case_set::{CaseSet, Cases, Extras, PLAIN, SetKind};
pub use slots::StubTable;
pub use view::View;
