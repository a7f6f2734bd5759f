//! Containers that know nothing of inline caches.

pub mod digest;
pub mod interner;
pub mod shrink;
pub mod slab;
pub mod thread_bound;

/// Has the compiler lay out the path that calls it to one side.
#[cold]
#[inline]
pub fn seldom() {}
