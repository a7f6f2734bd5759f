//! A miss: what is done under locks before the resolver is asked, and after it has answered.

mod handle;

pub use handle::Miss;

use crate::address::ExecAddr;
use crate::answer::Answer;
use crate::arch::Frame;
use crate::cache::{Input, Recalled, SiteCell};
use crate::engine::EngineCore;
use crate::family::{Editor, FamilyCore, FamilyState, Relink};
use crate::host_memory::HostMemory;
use crate::id::{MissSite, PatchPointId, SiteIndex};
use crate::link::PatchPointRef;
use crate::os::{Host, Os};
use crate::selection::Selection;
use crate::stubs::action::Action;
use crate::stubs::eval;
use crate::stubs::key::Keys;
use crate::sync::{self, Ordering};

/// The saved registers of a call that missed. `None` for a lookup.
pub type Call<'a> = Option<&'a mut Frame>;

/// All that is kept while the resolver runs. It owns and borrows nothing, so the resolver may do
/// anything, including never return.
#[derive(Clone, Copy)]
pub struct Question {
    miss_site: MissSite,
    receiver_key: Keys,
    /// The word that missed, unless it has been removed since.
    link: Option<PatchPointId>,
    /// How many invalidations the family had had.
    seen: u64,
}

impl Question {
    pub fn miss_site(&self) -> &MissSite {
        &self.miss_site
    }

    pub fn key(&self) -> Keys {
        self.miss_site.fixed_key.map_or(self.receiver_key, Keys::from)
    }

    fn is_overtaken(&self, answer: &Answer, family: &FamilyCore, state: &FamilyState) -> bool {
        let subject = family.subject(self.miss_site.selector, self.key());
        let removes =
            |it: &Selection| it.matches(subject, answer.action, answer.tokens.iter().copied());
        state.history.overtook(self.seen, removes)
    }
}

/// The answer if the engine has it, or else what to ask the resolver.
type Begun = Result<Action, Question>;

impl FamilyCore {
    #[inline]
    fn question(
        &self,
        miss_site: MissSite,
        receiver_key: Keys,
        link: Option<PatchPointId>,
    ) -> Question {
        Question { miss_site, receiver_key, link, seen: self.invalidations.load(Ordering::Acquire) }
    }

    /// # Safety
    /// The call's arguments are as the family's keys describe.
    pub unsafe fn keys_in(&self, frame: &Frame) -> Keys {
        let layout = self.layout();
        let argument =
            |index: usize| frame.registers[usize::from(layout.registers.arguments[index])];
        // SAFETY: only the keys' loads are made, which the caller vouches for.
        eval::keys(layout, argument, &unsafe { HostMemory::new() }).key
    }

    /// Makes the question what it would be if the miss began now (rule `stopped-world`). With no site to read a
    /// selector from, it stays as old as it was.
    pub fn refresh(&self, question: &mut Question, key: Keys) {
        question.receiver_key = key;
        let Some(site) = question.miss_site.site else { return };
        let shard = self.shard(site.shard.number).lock();
        match shard.cache.find(site) {
            Some(slot) => {
                *question = self.question(shard.cache.miss_site(slot), key, question.link)
            }
            None => question.miss_site.site = None,
        }
    }

    #[cold]
    #[inline(never)]
    pub fn lookup_missed(
        &self,
        engine: &EngineCore,
        site: &SiteCell,
        key: Keys,
        resolver: impl FnOnce(&mut Question, Call<'_>) -> Answer,
    ) -> Action {
        Host::around_miss(|| {
            let (mut begun, is_for_table) = self.step(engine, site.shard(), |editor| {
                let (shard, slot) = (&mut *editor.shard, site.slot());
                if !shard.cache.relies_on_table(slot) {
                    return (editor.begin(slot, key, None), false);
                }
                shard.misses += 1;
                (Err(self.question(shard.cache.miss_site(slot), key, None)), true)
            });
            // Classes that come and go miss here for ever. The lookup has just asked the table, and its
            // answer would leave the site as it is.
            if let (Err(question), true) = (&mut begun, is_for_table) {
                let answer = self.ask(question, None, resolver);
                sync::abort_on_panic(|| {
                    self.add_to_table(engine, question, question.key(), &answer)
                });
                return answer.action;
            }
            self.resolve(engine, begun, None, resolver)
        })
    }

    #[cold]
    #[inline(never)]
    pub fn siteless_lookup_missed(
        &self,
        engine: &EngineCore,
        selector: u64,
        key: Keys,
        resolver: impl FnOnce(&mut Question, Call<'_>) -> Answer,
    ) -> Action {
        Host::around_miss(|| {
            let begun = sync::abort_on_panic(|| {
                let mut state = self.state.lock();
                let known = state.tables.get(selector, key).map(|answer| answer.case.action);
                state.misses += u64::from(known.is_none());
                let miss_site = MissSite { site: None, selector, user_word: 0, fixed_key: None };
                known.ok_or_else(|| self.question(miss_site, key, None))
            });
            self.resolve(engine, begun, None, resolver)
        })
    }

    /// `None` if no link of this family, live or lately detached, has that origin.
    #[inline(always)]
    fn begin_at(&self, engine: &EngineCore, origin: ExecAddr, key: Keys) -> Option<Begun> {
        // A link whose branch ends at `origin` but whose word is elsewhere came after this call.
        let mut thunked = None;
        loop {
            let origins = engine.origins(origin);
            let is_ours = |found: &PatchPointRef| found.shard.family == self.id();
            let Some(found @ PatchPointRef { shard, link }) =
                origins.link_at(origin).filter(|it| is_ours(it) && Some(*it) != thunked)
            else {
                let miss_site = origins.detached_at(self.id(), origin)?;
                drop(origins);
                self.state.lock().misses += 1;
                return Some(Err(self.question(miss_site, key, None)));
            };
            let _held = mutant!("shard-locked-after-origins").then_some(origins);
            // Between the two locks the link may have been detached, and its id used again.
            let begun = self.step(engine, shard.number, |editor| {
                let view = editor.shard.links.get(link).filter(|it| it.site.is_some())?;
                thunked = (view.branch_end == Some(origin)).then_some(found);
                let site = view
                    .site
                    .filter(|_| view.origin == origin || mutant!("miss-trusts-its-patch-point"))?;
                Some(editor.begin(site, key, Some(link)))
            });
            if begun.is_some() {
                return begun;
            }
        }
    }

    /// Our own work on either side of the resolver. A C caller cannot catch panics around a miss,
    /// since its resolver may throw or `longjmp`, so one of ours must not unwind into it.
    #[inline(always)]
    fn step<T>(
        &self,
        engine: &EngineCore,
        shard: u8,
        work: impl FnOnce(&mut Editor<'_>) -> T,
    ) -> T {
        self.edit(engine, shard, |editor| sync::abort_on_panic(|| work(editor)))
    }

    /// Nothing with a destructor is live while `resolver` runs, so it may `longjmp` over this frame.
    #[inline(always)]
    fn resolve(
        &self,
        engine: &EngineCore,
        begun: Begun,
        call: Call<'_>,
        resolver: impl FnOnce(&mut Question, Call<'_>) -> Answer,
    ) -> Action {
        begun.unwrap_or_else(|mut question| {
            let answer = self.ask(&mut question, call, resolver);
            self.finish(engine, &question, &answer);
            answer.action
        })
    }

    #[inline(always)]
    fn ask(
        &self,
        question: &mut Question,
        call: Call<'_>,
        resolver: impl FnOnce(&mut Question, Call<'_>) -> Answer,
    ) -> Answer {
        let mut answer = resolver(question, call);
        answer.cache &= self.layout().handlers.has(answer.action.handler);
        answer
    }

    /// Caches the resolver's answer, unless an invalidation overtook it (rule `invalidation-completes`).
    fn finish(&self, engine: &EngineCore, question: &Question, answer: &Answer) {
        match question.miss_site.site {
            Some(site) => self.step(engine, site.shard.number, |it| it.finish(question, answer)),
            None => {
                sync::abort_on_panic(|| self.add_to_table(engine, question, question.key(), answer))
            }
        }
    }

    /// The tables are swept before the shards, so holding a shard's lock says nothing of them.
    fn add_to_table(&self, engine: &EngineCore, question: &Question, key: Keys, answer: &Answer) {
        let mut state = self.state.lock();
        let is_checked =
            !(mutant!("overtaken-answer-in-table") && question.miss_site.site.is_some());
        if is_checked && question.is_overtaken(answer, self, &state) {
            state.overtaken += 1;
        } else if answer.cache && !engine.garbage.is_over_limit() {
            state.tables.add(question.miss_site.selector, key, answer.action, &answer.tokens);
        }
    }
}

impl Editor<'_> {
    #[inline(always)]
    fn begin(&mut self, site: SiteIndex, key: Keys, link: Option<PatchPointId>) -> Begun {
        let recalled = self.shard.cache.recall(site, key);
        if !matches!(recalled, Recalled::Nothing)
            && let Some(action) = self.serve_again(site, key, link, recalled)
        {
            return Ok(action);
        }
        self.shard.misses += 1;
        Err(self.family.question(self.shard.cache.miss_site(site), key, link))
    }

    /// Serves a miss from what the engine already knows.
    #[inline(never)]
    fn serve_again(
        &mut self,
        site: SiteIndex,
        key: Keys,
        link: Option<PatchPointId>,
        recalled: Recalled,
    ) -> Option<Action> {
        let (action, tokens) = if let Recalled::Action(action) = recalled {
            (action, Box::default())
        } else {
            // The shard stays locked while the answer moves, so a sweep finds it here or there.
            let (miss_site, state) = (self.shard.cache.miss_site(site), self.family.state.lock());
            let answer = state
                .tables
                .get(miss_site.selector, miss_site.fixed_key.map_or(key, Keys::from))?;
            (answer.case.action, answer.tokens.clone())
        };
        // The policy may ask for the answer to go in the table, which has it already.
        let has_changed = !self.engine.garbage.is_over_limit()
            && self.apply(site, Input::Answer { key, action, tokens: &tokens }).is_some();
        self.conclude(site, key, link.filter(|_| !has_changed));
        Some(action)
    }

    #[inline(always)]
    fn finish(&mut self, question: &Question, answer: &Answer) {
        // An invalidation that this does not show has yet to sweep the shard.
        let overtaken = self.family.invalidations.load(Ordering::Acquire) != question.seen
            && question.is_overtaken(answer, self.family, &self.family.state.lock());
        self.shard.overtaken += u64::from(overtaken);
        let Some(site) = question.miss_site.site.and_then(|it| self.shard.cache.find(it)) else {
            return;
        };
        let (key, mut link) = (question.receiver_key, question.link);
        if answer.cache
            && (!overtaken || mutant!("overtaken-answer-cached"))
            && !self.engine.garbage.is_over_limit()
        {
            let input = Input::Answer { key, action: answer.action, tokens: &answer.tokens };
            let (engine, family) = (self.engine, self.family);
            let add_to_table = |key| family.add_to_table(engine, question, key, answer);
            let has_changed = self.apply_inline(site, input, add_to_table).is_some();
            link = link.filter(|_| !has_changed);
        }
        self.conclude(site, key, link);
    }

    /// Counts the call, and reconciles its word if no change of the site's has done that (rule `flush-before-patch`).
    #[inline(always)]
    fn conclude(&mut self, site: SiteIndex, key: Keys, link: Option<PatchPointId>) {
        self.shard.cache.count(site, key);
        if let Some(link) = link
            && self.shard.links.get(link).is_some_and(|link| link.site == Some(site))
        {
            (self.engine.backend().reconcile)(self, site, link, Relink::Refresh);
        }
    }
}

/// [`serve`], as the trampoline calls it.
pub unsafe extern "C-unwind" fn from_machine_code(frame: *mut Frame) {
    // SAFETY: the trampoline has filled in the frame, and an engine outlives calls through it.
    Host::around_miss(|| Host::keeping_floats(|| _ = unsafe { serve(frame) }));
}

/// Finds the answer, and sets up `frame` so that the trampoline carries it out.
///
/// # Safety
/// `frame` was filled in for a miss entry of an engine that outlives the call.
#[inline(always)]
pub unsafe fn serve(frame: *mut Frame) -> Action {
    // SAFETY: the frame is the trampoline's own, a miss entry's context is its family's core, and
    // the engine keeps that alive.
    let (frame, family, engine) = unsafe {
        let family = &*((*frame).context as *const FamilyCore);
        (&mut *frame, family, &*family.engine().as_ptr())
    };
    let origin = ExecAddr::new(frame.origin);
    let argument =
        |index: usize| frame.registers[usize::from(family.layout().registers.arguments[index])];
    // SAFETY: only the second key's loads are made, and the miss entry has just made the same.
    let second = eval::second_key(family.layout(), argument, &unsafe { HostMemory::new() });
    let Some(begun) = family.begin_at(engine, origin, Keys { first: frame.key, second }) else {
        // There is no selector to resolve and no caller to give an error to.
        sync::abort_on_panic(|| {
            eprintln!("picache: the call before {origin:?} was detached or moved, and still ran")
        });
        std::process::abort();
    };
    let resolver =
        |question: &mut Question, call: Call<'_>| family.resolver()(family, question, call);
    let action = family.resolve(engine, begun, Some(&mut *frame), resolver);
    family.resume_with(action, frame);
    action
}
