//! The ways from what every engine does into machine code.
//!
//! They are pointers that only [`MACHINE_CODE`] holds. So a program whose engines are all made for
//! lookups links no encoder, no lowering, no code memory and no tools.

use std::sync::Arc;

use super::core::EngineCore;
use crate::arch::MissCallback;
use crate::error::Error;
use crate::family::{Editor, FamilyCore, Relink};
use crate::id::{PatchPointId, SiteIndex};
use crate::link::{CodeHeap, FamilyCode, WatchState};
use crate::memory::{CodeMemory, Forking, Tools};
use crate::miss;
use crate::os::{self, Host, Os};
use crate::relocate::Renamed;
use crate::stubs::handlers::HandlerCode;
use crate::stubs::program::CheckedProgram;
use crate::sync::{Garbage, Tick};
use crate::words::Words;

type OpenMemory = fn(os::HostOptions, &Tools, usize, Arc<Garbage>) -> Result<CodeMemory, Error>;

pub struct Backend {
    pub(crate) open_memory: OpenMemory,
    pub(crate) reconcile:
        fn(&mut Editor<'_>, SiteIndex, PatchPointId, Relink) -> Option<PatchPointId>,
    pub(crate) reconcile_slots: fn(&mut Editor<'_>, SiteIndex),
    pub(crate) relocate: unsafe fn(&mut Editor<'_>, &mut Words, &mut Renamed),
    pub(crate) make_handler:
        fn(&mut CodeHeap, &FamilyCode, &CheckedProgram) -> Result<HandlerCode, Error>,
    pub(crate) miss: MissCallback,
    pub(crate) remove_entry: fn(&mut Editor<'_>, PatchPointId),
    pub(crate) fire: fn(&mut CodeHeap, &WatchState) -> bool,
    pub(crate) reclaim_in_shard: fn(&mut Editor<'_>, Tick),
    pub(crate) reclaim: unsafe fn(&EngineCore, Tick),
    pub(crate) free_families: unsafe fn(&EngineCore, &[Arc<FamilyCore>]),
    pub(crate) before_fork: fn(&mut CodeMemory) -> Forking,
    pub(crate) after_fork_in_parent: fn(&mut CodeMemory),
    pub(crate) after_fork_in_child: fn(&mut CodeMemory, Forking),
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
    pub(crate) fn backend(&self) -> &Backend {
        self.backend.expect("an engine with machine code")
    }
}
