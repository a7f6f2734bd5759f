//! The ways from what every engine does into machine code.
//!
//! They are pointers that only [`MACHINE_CODE`] holds. So a program whose engines are all made for
//! lookups links no encoder, no lowering, no code memory and no tools.

use std::sync::Arc;

use super::engine::EngineCore;
use super::family::FamilyCore;
use super::miss;
use super::relink::Relink;
use super::relocate::Renamed;
use super::shard::Editor;
use crate::arch::MissCallback;
use crate::link::{CodeHeap, FamilyCode};
use crate::memory::{CodeMemory, Forking, Tools};
use crate::os::{self, Host, Os};
use crate::stubs::handlers::HandlerCode;
use crate::stubs::program::CheckedProgram;
use crate::sync::{Garbage, Tick};
use crate::types::error::Error;
use crate::types::id::{PatchPointId, SiteIndex};
use crate::types::watch::WatchState;
use crate::types::words::Words;

type OpenMemory = fn(os::HostOptions, &Tools, usize, Arc<Garbage>) -> Result<CodeMemory, Error>;

pub struct Backend {
    pub(super) open_memory: OpenMemory,
    pub(super) reconcile:
        fn(&mut Editor<'_>, SiteIndex, PatchPointId, Relink) -> Option<PatchPointId>,
    pub(super) reconcile_slots: fn(&mut Editor<'_>, SiteIndex),
    pub(super) relocate: unsafe fn(&mut Editor<'_>, &mut Words, &mut Renamed),
    pub(super) make_handler:
        fn(&mut CodeHeap, &FamilyCode, &CheckedProgram) -> Result<HandlerCode, Error>,
    pub(super) miss: MissCallback,
    pub(super) remove_entry: fn(&mut Editor<'_>, PatchPointId),
    pub(super) fire: fn(&mut CodeHeap, &WatchState) -> bool,
    pub(super) reclaim_in_shard: fn(&mut Editor<'_>, Tick),
    pub(super) reclaim: unsafe fn(&EngineCore, Tick),
    pub(super) free_families: unsafe fn(&EngineCore, &[Arc<FamilyCore>]),
    pub(super) before_fork: fn(&mut CodeMemory) -> Forking,
    pub(super) after_fork_in_parent: fn(&mut CodeMemory),
    pub(super) after_fork_in_child: fn(&mut CodeMemory, Forking),
}

pub static MACHINE_CODE: Backend = Backend {
    open_memory: |options, tools, budget, garbage| {
        let host = Host::open(options);
        if let Ok(host) = &host {
            Error::check_range("the budget", budget as u64, host.page_size()..=u64::MAX)?;
        }
        let mut memory = CodeMemory::new(host, options, tools.unwind_info, budget, garbage);
        memory.open_tools(tools)?;
        Ok(memory)
    },
    reconcile: |editor, site, link, how| editor.reconcile(site, link, how),
    reconcile_slots: |editor, site| editor.reconcile_slots(site),
    // SAFETY: its caller's promise is the same.
    relocate: |editor, words, renamed| unsafe { editor.relocate_code(words, renamed) },
    make_handler: CodeHeap::make_handler,
    miss: miss::from_machine_code,
    remove_entry: |editor, entry| drop(editor.remove_link(entry)),
    fire: CodeHeap::fire,
    reclaim_in_shard: |editor, epoch| {
        editor.shard.links.reclaim(|| editor.engine.linker.lock());
        for slot in editor.shard.slots.reclaim(epoch) {
            editor.reconcile_slot(slot);
        }
    },
    reclaim: EngineCore::reclaim_code,
    free_families: EngineCore::free_code_of,
    before_fork: CodeMemory::before_fork,
    after_fork_in_parent: CodeMemory::after_fork_in_parent,
    after_fork_in_child: CodeMemory::after_fork_in_child,
};

impl EngineCore {
    /// For work on a link or a slot, which only an engine with a backend has.
    #[inline]
    pub(super) fn backend(&self) -> &Backend {
        self.backend.expect("an engine with machine code")
    }
}
