//! A family: its shards, and the hashed tables, history and watches that they share.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::resolver::ResolverCell;
use super::shard::{Editor, Shard};
use crate::answer::Answer;
use crate::arch::MissCallback;
use crate::cache::{FamilyRules, SHARDS, SiteCache, SiteCell, SiteSpec};
use crate::engine::{EngineCore, ListedLock, Part, PartRef};
use crate::id::{FamilyId, ShardId};
use crate::link::FamilyCode;
use crate::miss::{Call, Question};
use crate::observe::{CAUSES, Profile, Stats};
use crate::selection::{History, Selection, Subject};
use crate::stubs::action::Handler;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::Layout;
use crate::stubs::program::CheckedProgram;
use crate::sync::{AtomicU64, Ordering, Tick};
use crate::table::{Directory, HashedTables};
use crate::util::interner::Digest;
use crate::watch::Watches;

pub type Resolver = Box<dyn Fn(&FamilyCore, &mut Question, Call<'_>) -> Answer + Send + Sync>;

pub struct FamilySpec {
    pub layout: Layout,
    pub resolver: Resolver,
    pub rules: FamilyRules,
    pub hashed_limit: usize,
}

/// It lasts until it is retired and reclaimed, or its engine ends. Miss entries hold its address.
#[repr(C)]
pub struct FamilyCore {
    /// First, where the trampoline looks for it.
    callback: Option<MissCallback>,
    engine: Weak<EngineCore>,
    pub(crate) linkage: FamilyCode,
    pub(crate) resolver: ResolverCell,
    rules: FamilyRules,
    directory: Directory,
    /// Made in order, as they are needed.
    shards: [OnceLock<Box<ListedLock<Shard>>>; SHARDS],
    /// The shard that gets new sites.
    turn: AtomicU8,
    /// The length of the history, so that a miss needs no lock to see that it has not grown.
    pub(crate) invalidations: AtomicU64,
    pub(crate) state: ListedLock<FamilyState>,
    /// Unlike its id, it never repeats in an engine.
    pub(crate) serial: u64,
    pub(crate) handles: AtomicUsize,
}

/// What the family's own lock protects.
pub struct FamilyState {
    pub tables: HashedTables,
    pub history: History,
    pub watches: Watches,
    /// The handlers that the VM has added, so that the same program gets the same one again.
    pub handler_ids: FxHashMap<CheckedProgram, Handler>,
    /// A sweep reads this as it starts. Sites in a later shard have only answers that follow it.
    pub shard_count: u8,
    pub by_cause: [u64; CAUSES],
    pub retargets: u64,
    /// Those that no shard counts.
    pub misses: u64,
    pub overtaken: u64,
}

impl FamilyState {
    pub fn add_stats(&self, stats: &mut Stats) {
        stats.invalidations.iter_mut().zip(self.by_cause).for_each(|(total, own)| *total += own);
        stats.hashed_answers += self.tables.len() as u64;
        stats.retargets += self.retargets;
        stats.misses += self.misses;
        stats.overtaken += self.overtaken;
    }
}

impl FamilyCore {
    pub(crate) fn new(
        engine: &Arc<EngineCore>,
        id: FamilyId,
        serial: u64,
        spec: FamilySpec,
    ) -> Arc<FamilyCore> {
        let tables = HashedTables::new(
            &spec.layout,
            spec.rules.second_word,
            spec.hashed_limit,
            Arc::clone(&engine.garbage),
        );
        let (history, watches, shard_count, by_cause, retargets, misses, overtaken) =
            Default::default();
        let state = FamilyState {
            tables,
            history,
            watches,
            handler_ids: FxHashMap::default(),
            shard_count,
            by_cause,
            retargets,
            misses,
            overtaken,
        };
        let part = PartRef { family: id, serial, part: Part::State };
        Arc::new_cyclic(|this| FamilyCore {
            callback: engine.backend.map(|it| it.miss),
            engine: Arc::downgrade(engine),
            linkage: FamilyCode::new(
                id,
                spec.layout,
                this.as_ptr() as u64,
                Arc::clone(&engine.arenas),
                engine.is_profiled,
            ),
            resolver: ResolverCell::new(spec.resolver),
            serial,
            handles: AtomicUsize::new(0),
            rules: spec.rules,
            directory: state.tables.directory(),
            shards: Default::default(),
            turn: AtomicU8::new(0),
            invalidations: AtomicU64::new(0),
            state: ListedLock::new(state, part, &engine.worklist),
        })
    }

    pub fn id(&self) -> FamilyId {
        self.linkage.id()
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        self.linkage.layout()
    }

    #[inline]
    pub fn second_word(&self) -> SecondWord {
        self.rules.second_word
    }

    pub(crate) fn subject(&self, selector: u64, key: Keys) -> Subject {
        Subject { selector, key, second_word: self.rules.second_word }
    }

    /// A family with one word ignores the second.
    #[inline]
    pub fn keys(&self, first: u64, second: u64) -> Keys {
        Keys { first, second: if self.layout().second_key.is_some() { second } else { 0 } }
    }

    pub fn origin_load(&self) -> Vec<u8> {
        self.linkage.origin_load()
    }

    #[inline]
    pub fn resolver(&self) -> &Resolver {
        self.resolver.get()
    }

    #[inline]
    pub fn directory(&self) -> Directory {
        self.directory
    }

    pub fn engine(&self) -> &Weak<EngineCore> {
        &self.engine
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = &ListedLock<Shard>> {
        self.shards.iter().map_while(|shard| shard.get().map(|it| &**it))
    }

    #[inline]
    pub(crate) fn shard(&self, number: u8) -> &ListedLock<Shard> {
        self.shards[usize::from(number)].get().expect("a shard that has had a site")
    }

    /// Locks a shard for `edit`, and afterwards tells the hook what that did.
    #[inline(always)]
    pub(crate) fn edit<T>(
        &self,
        engine: &EngineCore,
        shard: u8,
        edit: impl FnOnce(&mut Editor<'_>) -> T,
    ) -> T {
        engine.with_events(|events| edit(&mut Editor::lock(engine, self, shard, events)))
    }

    /// The cell lasts as long as the site.
    pub fn create_site(&self, engine: &EngineCore, spec: &SiteSpec) -> NonNull<SiteCell> {
        let number = self.turn.load(Ordering::Relaxed);
        if self.shards[usize::from(number)].get().is_none() {
            self.add_shards(engine, number);
        }
        let mut shard = self.shard(number).lock();
        let serial = engine.next_site_serial();
        let cell = shard.cache.create(spec, serial).into();
        if shard.cache.has_had_its_turn() {
            // Once all exist they take turns at random, or threads that run equally far apart
            // through the program would meet in every one.
            let all_exist = self.shards[SHARDS - 1].get().is_some();
            let skipped = if all_exist {
                Digest::default().with(serial).with(0).bucket(SHARDS - 1)
            } else {
                0
            };
            self.turn
                .store(((usize::from(number) + 1 + skipped) % SHARDS) as u8, Ordering::Relaxed);
        }
        cell
    }

    #[cold]
    fn add_shards(&self, engine: &EngineCore, last: u8) {
        let (_families, mut state) = (engine.families.lock(), self.state.lock());
        for number in state.shard_count..=last {
            let id = ShardId { family: self.id(), number };
            let cache = SiteCache::new(id, self.rules, Arc::clone(&engine.garbage));
            let part =
                PartRef { family: self.id(), serial: self.serial, part: Part::Shard(number) };
            let shard = ListedLock::new(Shard::new(cache), part, &engine.worklist);
            self.shards[usize::from(number)].get_or_init(|| Box::new(shard));
            state.shard_count += 1;
        }
    }

    pub fn profile(&self, site: &SiteCell) -> Profile {
        let shard = self.shard(site.shard()).lock();
        shard.cache.profile(site.slot(), self.invalidations.load(Ordering::Acquire))
    }

    /// Keeps the answers in `selection` that are being resolved from being cached (rule `invalidation-completes`). Returns
    /// how many invalidations there have been.
    pub(crate) fn overtake(&self, state: &mut FamilyState, selection: &Selection) -> u64 {
        let count = state.history.record(selection);
        self.invalidations.store(count, Ordering::Release);
        count
    }

    /// Frees what the hashed tables retired by `epoch`, and shrinks them and the watches.
    pub(crate) fn reclaim_state(&self, engine: &EngineCore, epoch: Tick) {
        let mut state = self.state.lock();
        state.tables.reclaim(epoch);
        state.watches.shrink();
        let shrunk = state.tables.shrink();
        if !state.tables.has_garbage() {
            if mutant!("tables-unlisted-unlocked") {
                drop(state);
                state = self.state.lock();
            }
            self.state.leave_worklist(&state);
        }
        let shards = state.shard_count;
        drop(state);
        for selector in shrunk {
            for number in 0..shards {
                self.edit(engine, number, |editor| editor.follow_table(selector));
            }
        }
    }

    /// Frees what the shard retired by `epoch`, and arms the inline slots that waited for that.
    pub(crate) fn reclaim_shard(&self, engine: &EngineCore, number: u8, epoch: Tick) {
        self.edit(engine, number, |editor| {
            let has_fewer_sites = editor.shard.cache.reclaim(epoch);
            if has_fewer_sites {
                editor.shard.links.trim_sites();
            }
            if let Some(backend) = engine.backend {
                (backend.reclaim_in_shard)(editor, epoch);
            }
            if !editor.shard.has_garbage() || mutant!("shard-unlisted-with-garbage") {
                self.shard(number).leave_worklist(&editor.shard);
            }
        });
    }
}
