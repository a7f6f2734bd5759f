//! Where a family keeps its resolver, so that retiring can take it out and a miss needs no lock.

use std::cell::UnsafeCell;

use crate::answer::Answer;
use crate::miss::Miss;

/// The VM's function that answers a family's misses.
pub type Resolver = Box<dyn Fn(&mut Miss<'_>) -> Answer + Send + Sync>;

/// A resolver that any thread may call, and that is taken out once.
pub struct ResolverCell(UnsafeCell<Resolver>);

// SAFETY: a resolver is `Sync`, and the cell is written only while no one reads it.
unsafe impl Sync for ResolverCell {}

impl ResolverCell {
    pub fn new(resolver: Resolver) -> ResolverCell {
        ResolverCell(UnsafeCell::new(resolver))
    }

    #[inline]
    pub fn get(&self) -> &Resolver {
        // SAFETY: the caller of `take` vouches that this does not overlap it.
        unsafe { &*self.0.get() }
    }

    /// Takes out the resolver, and leaves one that panics.
    ///
    /// # Safety
    /// Nothing from [`get`](Self::get) is in use, and no other thread calls either meanwhile.
    pub unsafe fn take(&self) -> Resolver {
        let none: Resolver = Box::new(|_| panic!("picache: a retired family was called"));
        // SAFETY: no other thread uses the cell meanwhile.
        unsafe { self.0.get().replace(none) }
    }
}
