//! Remembers which families were made with PICACHE_FAMILY_NO_RESOLVER, so that machine code can be
//! kept from calling their sites.
//!
//! `Engine::family_without_resolver` would refuse such calls itself. But a lookup that misses there
//! panics, and a C lookup cannot catch a panic. So these families have a Rust resolver, which makes the
//! lookup fail, and a site's `Family` does not show that they differ from any other.

use std::iter::successors;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use picache::{Error, Family};

use crate::status::*;

/// One entry in the list of families with no resolver. Reading the list takes no lock, so a fork cannot
/// leave one held. `Relaxed` is enough, since a family is recorded before any other thread has it.
#[derive(Default)]
struct Entry {
    /// The family's [`identity`], or `VACANT`.
    family: AtomicUsize,
    next: OnceLock<Box<Entry>>,
}

const VACANT: usize = 0;

static FIRST: Entry = Entry { family: AtomicUsize::new(VACANT), next: OnceLock::new() };

fn entries() -> impl Iterator<Item = &'static Entry> {
    successors(Some(&FIRST), |entry| entry.next.get().map(Box::as_ref))
}

/// An address that a family's handle shares with those that its sites hold. A later family may get the
/// same, once all those handles have been dropped.
fn identity(family: &Family) -> usize {
    ptr::from_ref(family.engine()).addr()
}

/// Records whether a new family has a resolver, in place of any earlier family with its identity.
pub(crate) fn record(family: &Family, has_resolver: bool) {
    let family = identity(family);
    if let Some(earlier) = entries().find(|entry| entry.family.load(Relaxed) == family) {
        earlier.family.store(VACANT, Relaxed);
    }
    if !has_resolver {
        let mut entry = &FIRST;
        while entry.family.compare_exchange(VACANT, family, Relaxed, Relaxed).is_err() {
            entry = entry.next.get_or_init(Box::default);
        }
    }
}

/// Fails unless the family has a resolver, as one must whose sites machine code calls.
pub(crate) fn check_resolver(family: &Family) -> Result<()> {
    let family = identity(family);
    if entries().any(|entry| entry.family.load(Relaxed) == family) {
        return Err(Error::NoResolver.into());
    }
    Ok(())
}
