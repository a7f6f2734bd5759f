//! What a [`Family`](super::Family) is a handle to: its shards, and the state that they share.
//!
//! This file has two kinds of lock. Each shard has one for its sites. The *family's lock* guards
//! only what the shards share, the [`FamilyState`], and not the shards themselves. A thread that
//! needs both takes the shard's first. The family's stubs, names and slots' tables have three more
//! locks, which belong to `link`.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::resolver::{Resolver, ResolverCell};
use super::shard::Shard;
use crate::arch::MissCallback;
use crate::cache::{FamilyRules, SHARDS, SiteCache, SiteCell, SiteSpec};
use crate::engine::{After, EngineCore, FamilyRef, ListedLock, Part, PartRef, Shared};
use crate::error::Error;
use crate::id::{FamilyId, ShardId};
use crate::jit::ColdSlotLens;
use crate::link::{FamilyCode, FamilyCodeLocks, Linker, Relink, ShardCode};
use crate::observe::{CAUSES, Stats};
use crate::selection::{History, Selection, Subject};
use crate::stubs::action::Handler;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::Layout;
use crate::stubs::program::CheckedProgram;
use crate::sync::{AtomicU64, Locked, Ordering, Tick};
use crate::table::{DirectoryReader, HashedTables};
use crate::util::digest::Digest;
use crate::watch::Conditions;

/// A family as the VM has asked for it, once its description has been checked.
pub struct FamilySpec {
    pub layout: Layout,
    pub resolver: Resolver,
    /// False if `resolver` only stands in for one, to report a lookup that brought none.
    pub has_resolver: bool,
    pub rules: FamilyRules,
    /// The most answers that its hashed tables hold.
    pub hashed_limit: usize,
}

/// A family. It lasts until it has been retired and reclaimed, or its engine ends. Its miss entries
/// have its address in their code.
#[repr(C)]
pub struct FamilyCore {
    /// The function that the trampoline calls. It comes first, where the trampoline looks for it.
    on_miss: Option<MissCallback>,
    shared: Arc<Shared>,
    /// The engine, for a resolver that asks for a handle.
    engine: Weak<EngineCore>,
    code: Arc<FamilyCode>,
    pub(super) resolver: ResolverCell,
    has_resolver: bool,
    rules: FamilyRules,
    directory: DirectoryReader,
    /// The shards, which are made in order as they are needed.
    shards: [OnceLock<Box<ListedLock<Shard>>>; SHARDS],
    /// The number of the shard that gets the next site.
    turn: AtomicU8,
    /// A copy of the history's count, so that a miss needs no lock to see that no invalidation has
    /// come.
    invalidations: AtomicU64,
    state: ListedLock<FamilyState>,
    /// A number that no other family of the engine ever has, as another may have its id.
    serial: u64,
    /// The number of `Family` handles, where clones of one handle count as one.
    pub(super) handles: AtomicUsize,
}

/// What the family's lock guards.
pub struct FamilyState {
    pub tables: HashedTables,
    pub history: History,
    pub conditions: Conditions,
    /// The handlers that the VM has added, so that the same program gets the same handler again.
    pub handlers: FxHashMap<CheckedProgram, Handler>,
    pub cold_slot_lens: ColdSlotLens,
    /// The number of invalidations with each [`Cause`](crate::Cause).
    pub by_cause: [u64; CAUSES],
    pub retargets: u64,
    /// The number of questions to the resolver that came from no live site.
    pub misses: u64,
    /// The number of answers that an invalidation overtook on their way to a table.
    pub overtaken: u64,
    /// The family has had a minor collection, and so keeps track of its young words.
    pub has_young_words: bool,
}

impl FamilyCore {
    pub fn new(
        engine: &Arc<EngineCore>,
        id: FamilyId,
        serial: u64,
        spec: FamilySpec,
    ) -> Arc<FamilyCore> {
        let FamilySpec { layout, resolver, has_resolver, rules, hashed_limit } = spec;
        let shared = Arc::clone(&engine.shared);
        let layout = Arc::new(layout);
        let state = FamilyState {
            tables: HashedTables::new(
                Arc::clone(&layout),
                rules.second_word,
                hashed_limit,
                Arc::clone(&shared.garbage),
            ),
            history: History::default(),
            conditions: Conditions::new(rules.second_word),
            handlers: FxHashMap::default(),
            cold_slot_lens: ColdSlotLens::default(),
            by_cause: [0; CAUSES],
            retargets: 0,
            misses: 0,
            overtaken: 0,
            has_young_words: false,
        };
        let part = PartRef { family: FamilyRef { id, serial }, part: Part::State };
        Arc::new_cyclic(|own_address| FamilyCore {
            on_miss: shared.on_miss,
            engine: Arc::downgrade(engine),
            code: Arc::new(FamilyCode::new(
                id,
                layout,
                rules.second_word,
                own_address.as_ptr() as u64,
            )),
            resolver: ResolverCell::new(resolver),
            has_resolver,
            rules,
            directory: state.tables.directory(),
            shards: Default::default(),
            turn: AtomicU8::new(0),
            invalidations: AtomicU64::new(0),
            state: ListedLock::new(state, part, &shared.worklist),
            serial,
            handles: AtomicUsize::new(0),
            shared,
        })
    }

    pub fn id(&self) -> FamilyId {
        self.code.id
    }

    /// A name for the family that can be kept with no handle.
    pub fn reference(&self) -> FamilyRef {
        FamilyRef { id: self.id(), serial: self.serial }
    }

    /// The family's keys, calling convention, tables and handlers.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.code.layout
    }

    #[inline]
    pub fn second_word(&self) -> SecondWord {
        self.rules.second_word
    }

    /// The key with these words. A family whose keys have one word ignores the second.
    #[inline]
    pub fn keys(&self, first: u64, second: u64) -> Keys {
        Keys { first, second: if self.second_word() == SecondWord::Absent { 0 } else { second } }
    }

    pub fn subject(&self, selector: u64, key: Keys) -> Subject {
        Subject { selector, key, second_word: self.second_word() }
    }

    /// The handler that the VM added with this number, if it added one to this family.
    pub fn find_handler(&self, number: u32) -> Option<Handler> {
        let handler = Handler(number);
        let is_in_every_family = handler.is_built_in() || handler.tag().is_some();
        (!is_in_every_family && self.layout().handlers.has(handler)).then_some(handler)
    }

    #[inline]
    pub fn resolver(&self) -> &Resolver {
        self.resolver.get()
    }

    /// Fails unless the family has a resolver, as one must whose sites machine code calls.
    pub fn check_resolver(&self) -> Result<(), Error> {
        if self.has_resolver { Ok(()) } else { Err(Error::NoResolver) }
    }

    #[inline]
    pub fn directory(&self) -> DirectoryReader {
        self.directory
    }

    #[inline]
    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    #[inline]
    pub fn linker(&self) -> &dyn Linker {
        &*self.shared.linker
    }

    pub fn code(&self) -> &FamilyCode {
        &self.code
    }

    pub fn engine(&self) -> Arc<EngineCore> {
        self.engine.upgrade().expect("an engine outlives calls through it")
    }

    /// As [`EngineCore::tidy_if_due`], for a caller that has no handle.
    #[inline]
    pub fn tidy_if_due(&self, after: After) {
        if self.shared.tidying.is_due(&self.shared.garbage, after) {
            self.engine().tidy_if_due(after);
        }
    }

    /// Takes the family's lock. Any shard's lock must be taken before it.
    #[inline]
    pub fn lock(&self) -> Locked<'_, FamilyState> {
        self.state.lock()
    }

    /// Takes the lock of a shard that exists.
    #[inline]
    pub fn lock_shard(&self, number: u8) -> Locked<'_, Shard> {
        self.shard(number).lock()
    }

    #[inline]
    fn shard(&self, number: u8) -> &ListedLock<Shard> {
        self.shards[usize::from(number)].get().expect("a shard that has had a site")
    }

    fn shards(&self) -> impl Iterator<Item = &ListedLock<Shard>> {
        self.shards.iter().map_while(|shard| Some(&**shard.get()?))
    }

    /// The number of shards. It grows only with the family's lock held.
    pub fn shard_count(&self) -> u8 {
        self.shards().count() as u8
    }

    /// Lets threads that are asleep on a shard's lock, or on the code heap's, go first.
    pub fn give_way(&self, shard: u8) {
        self.shard(shard).unlisted().give_way();
        self.linker().give_way();
    }

    /// The number of invalidations that the history has recorded.
    #[inline]
    pub fn invalidations(&self) -> u64 {
        self.invalidations.load(Ordering::Acquire)
    }

    /// Adds an invalidation to the history, and returns how many that has had. The answers in
    /// `selection` that are being resolved now are thereby overtaken, and will not be cached.
    pub fn add_to_history(&self, state: &mut FamilyState, selection: &Selection) -> u64 {
        let count = state.history.record(selection);
        self.invalidations.store(count, Ordering::Release);
        count
    }

    /// Makes an unlinked site for each of `specs`, in the shards whose turn it is, and shows its
    /// cell to `made`. A cell lasts as long as its site.
    #[inline]
    pub fn create_sites(
        &self,
        engine: &EngineCore,
        specs: &[SiteSpec],
        mut made: impl FnMut(NonNull<SiteCell>),
    ) {
        let mut specs = specs.iter();
        while specs.len() > 0 {
            let number = self.turn.load(Ordering::Relaxed);
            if self.shards[usize::from(number)].get().is_none() {
                self.add_shards_up_to(engine, number);
            }
            let mut shard = self.lock_shard(number);
            for spec in &mut specs {
                let serial = engine.next_site_serial();
                made(NonNull::from(shard.cache.create(spec, serial)));
                if shard.cache.has_had_its_turn() {
                    self.turn.store(self.next_turn(number, serial), Ordering::Relaxed);
                    break;
                }
            }
        }
    }

    /// The shard that gets new sites after the shard `number`.
    fn next_turn(&self, number: u8, seed: u64) -> u8 {
        // Once all shards exist they take turns at random. In a fixed order, two threads that ran
        // the same distance apart through the program would meet in every shard.
        let all_exist = usize::from(self.shard_count()) == SHARDS;
        let skipped =
            if all_exist { Digest::default().with(seed).with(0).bucket(SHARDS - 1) } else { 0 };
        ((usize::from(number) + 1 + skipped) % SHARDS) as u8
    }

    #[cold]
    fn add_shards_up_to(&self, engine: &EngineCore, last: u8) {
        // A fork holds the list of families while it finds every lock, so no new one may appear
        // meanwhile.
        let _families = engine.lock_families();
        // A sweep counts the shards with the family locked.
        let state = self.lock();
        for number in self.shard_count()..=last {
            let id = ShardId { family: self.id(), number };
            let mut cache = SiteCache::new(id, self.rules, Arc::clone(&self.shared.garbage));
            if state.has_young_words {
                cache.start_young_words();
            }
            let shard = Shard::new(cache, ShardCode::new(id, Arc::clone(&self.code)));
            let part = PartRef { family: self.reference(), part: Part::Shard(number) };
            self.shards[usize::from(number)]
                .get_or_init(|| Box::new(ListedLock::new(shard, part, &self.shared.worklist)));
        }
    }
}

/// Reclaiming. Each part sets its alarm, and leaves the worklist if it has no garbage left, before
/// its lock is let go (rule `worklist`).
impl FamilyCore {
    /// Frees what the hashed tables retired before `epoch` was taken, and shrinks them and the
    /// watches.
    pub fn reclaim_state(&self, epoch: Tick) {
        let mut state = self.lock();
        let shrunk_selectors = state.tables.reclaim(epoch);
        state.conditions.shrink();
        let next_review = state.tables.next_review().filter(|_| self.rules.recovers);
        self.state.set_alarm(next_review, &state);
        if !state.tables.has_garbage() {
            mutant!("tables-unlisted-unlocked", {
                drop(state);
                state = self.lock();
            });
            self.state.leave_worklist(&state);
        }
        drop(state);

        for selector in shrunk_selectors {
            for number in 0..self.shard_count() {
                let mut shard = self.lock_shard(number);
                for site in shard.cache.sites_probing(selector) {
                    shard.relink(self, site, Relink::FollowTable);
                }
            }
        }
    }

    /// Frees what a shard retired before `epoch` was taken, and arms the inline slots that were
    /// closed by then.
    ///
    /// # Safety
    /// A grace period has passed since `epoch` was taken.
    pub unsafe fn reclaim_shard(&self, number: u8, epoch: Tick) {
        let mut shard = self.lock_shard(number);
        let Shard { cache, code, .. } = &mut *shard;
        let has_fewer_sites = cache.reclaim(epoch);
        if has_fewer_sites {
            code.patch_points.trim_sites();
        }
        // SAFETY: the caller vouches for the grace period.
        let vacated = unsafe { self.linker().reclaim_shard(code, epoch) };
        shard.arm_slots(self, vacated);
        self.shard(number).set_alarm(shard.cache.next_review(), &shard);
        if !safeguard!("shard-unlisted-with-garbage", shard.has_garbage()) {
            self.shard(number).leave_worklist(&shard);
        }
    }
}

/// Holding a whole family still, for a fork or for statistics. This puts nothing on the worklist.
impl FamilyCore {
    pub fn freeze(&self) -> FrozenFamily<'_> {
        let shards = self.shards().map(|shard| shard.unlisted().lock()).collect();
        let state = self.state.unlisted().lock();
        FrozenFamily { family: self, code: self.code.lock_all(), state, shards }
    }
}

/// Every lock of one family.
pub struct FrozenFamily<'a> {
    family: &'a FamilyCore,
    code: FamilyCodeLocks<'a>,
    state: Locked<'a, FamilyState>,
    shards: Vec<Locked<'a, Shard>>,
}

impl FrozenFamily<'_> {
    pub fn add_stats(&self, stats: &mut Stats) {
        for shard in &self.shards {
            shard.add_stats(stats);
        }
        self.code.add_stats(stats);
        for (total, own) in stats.invalidations.iter_mut().zip(self.state.by_cause) {
            *total += own;
        }
        self.state.tables.add_stats(stats);
        stats.retargets += self.state.retargets;
        stats.misses += self.state.misses;
        stats.overtaken += self.state.overtaken;
    }

    /// Tells the locks that the threads which slept on them do not exist in a forked child.
    pub fn forget_sleepers(&self) {
        for shard in self.family.shards() {
            shard.unlisted().forget_sleepers();
        }
    }
}
