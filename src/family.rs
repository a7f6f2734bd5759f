//! A family: sites that share a key, a calling convention, a resolver and hashed tables.
//!
//! An answer depends only on the family, the selector and the key. This file has the handle, and
//! `family/core.rs` what it is a handle to. `family/shard.rs` has the one way in which a site
//! changes.

mod builder;
mod core;
mod handlers;
mod lookup;
mod names;
mod resolver;
mod retire;
mod shard;

pub use builder::FamilyBuilder;
pub use core::{FamilyCore, FamilySpec, FamilyState, FrozenFamily};
pub use handlers::Ending;
pub use retire::NotRetired;
pub use shard::Shard;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::describe::SiteOptions;
use crate::engine::{Engine, EngineCore};
use crate::error::Error;
use crate::host_memory::HostMemory;
use crate::site::Site;
use crate::stubs::eval;
use crate::stubs::key::SecondWord;

/// Sites that share a [`Key`](crate::Key), a [`Convention`](crate::Convention), a resolver and a
/// hashed table: a VM's methods, say, or its properties. Clones are handles to the same family.
#[derive(Clone)]
#[repr(transparent)]
pub struct Family(Arc<Handles>);

/// What clones of one handle share. It is behind one pointer, which is all that a site's cell has
/// room for.
struct Handles {
    engine: Engine,
    core: Arc<FamilyCore>,
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.core.handles.fetch_sub(1, Ordering::Release);
    }
}

impl Family {
    pub(crate) fn new(engine: Engine, core: Arc<FamilyCore>) -> Family {
        core.handles.fetch_add(1, Ordering::Relaxed);
        Family(Arc::new(Handles { engine, core }))
    }

    /// Whether this is the family's only handle. Each site, attachment and slot holds one too.
    fn is_only_handle(&mut self) -> bool {
        let has_clones = Arc::get_mut(&mut self.0).is_none();
        !has_clones && self.core().handles.load(Ordering::Acquire) == 1
    }

    #[inline]
    pub(crate) fn core(&self) -> &FamilyCore {
        &self.0.core
    }

    pub(crate) fn engine_core(&self) -> &Arc<EngineCore> {
        &self.0.engine.core
    }

    /// The engine that owns the family.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// A new, unlinked site for `selector`, with the default options. It generates no code.
    pub fn site(&self, selector: u64) -> Site {
        Site::new(self, selector, &SiteOptions::new())
    }

    /// As [`site`](Self::site), unless `options` are out of range or need tables that the family
    /// does not describe.
    pub fn site_with(&self, selector: u64, options: SiteOptions) -> Result<Site, Error> {
        options.check(self.core().layout())?;
        Ok(Site::new(self, selector, &options))
    }

    /// A site for each selector with its options, in order. This is quicker than making a
    /// function's sites one by one. If [`site_with`](Self::site_with) would refuse any, none is made.
    pub fn sites(
        &self,
        wanted: impl IntoIterator<Item = (u64, SiteOptions)>,
    ) -> Result<Vec<Site>, Error> {
        let mut specs = Vec::new();
        for (selector, options) in wanted {
            options.check(self.core().layout())?;
            specs.push(options.spec(selector));
        }
        Ok(Site::several(self, &specs))
    }

    /// Whether guards have a second word, from [`second_key`](FamilyBuilder::second_key) or
    /// [`second_selector`](FamilyBuilder::second_selector). Lookups must then give both words.
    #[inline]
    pub fn has_second_key(&self) -> bool {
        self.core().second_word() != SecondWord::Absent
    }

    /// The key of `receiver`, as a stub computes it.
    ///
    /// # Safety
    /// Unless `receiver` is an immediate, the memory that the family's [`Key`](crate::Key) loads is
    /// readable.
    #[inline]
    pub unsafe fn key_of(&self, receiver: u64) -> u64 {
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::key(&self.core().layout().key, receiver, &unsafe { HostMemory::new() }).key.first
    }

    /// The second word of the guard for the argument `value`, or zero in a family with one word.
    ///
    /// # Safety
    /// As for [`key_of`](Self::key_of), with the family's [second key](FamilyBuilder::second_key).
    #[inline]
    pub unsafe fn second_key_of(&self, value: u64) -> u64 {
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::second_key(self.core().layout(), |_| value, &unsafe { HostMemory::new() })
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Family").field(&self.core().id().0).finish()
    }
}
