//! Where a family keeps its resolver, so that retiring can take it out and a miss needs no lock.

use std::cell::UnsafeCell;

use crate::answer::Answer;
use crate::miss::Miss;

/// The VM's function that answers a family's misses.
pub type Resolver = Box<dyn Fn(&mut Miss<'_>) -> Answer + Send + Sync>;

/// A family's resolver, if it has one. Any thread may call it, and it is taken out once.
pub struct ResolverCell(UnsafeCell<Option<Resolver>>);

// SAFETY: a resolver is `Sync`, and the cell is written only while no one reads it.
unsafe impl Sync for ResolverCell {}

impl ResolverCell {
    pub fn new(resolver: Option<Resolver>) -> ResolverCell {
        ResolverCell(UnsafeCell::new(resolver))
    }

    #[inline]
    pub fn get(&self) -> Option<&Resolver> {
        // SAFETY: the caller of `take` vouches that this does not overlap it.
        unsafe { &*self.0.get() }.as_ref()
    }

    /// Takes out the resolver.
    ///
    /// # Safety
    /// Nothing from [`get`](Self::get) is in use, and no other thread calls either meanwhile.
    pub unsafe fn take(&self) -> Option<Resolver> {
        // SAFETY: no other thread uses the cell meanwhile.
        unsafe { self.0.get().replace(None) }
    }
}
