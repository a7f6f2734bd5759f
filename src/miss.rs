//! A miss: a call or a lookup that found no answer cached.
//!
//! 1. The call goes to its family's miss entry, which computes the key and enters the trampoline.
//!    That saves every register and calls [`from_machine_code`]. A lookup comes to [`from_lookup`]
//!    instead.
//! 2. The site is found. A shared stub cannot name its site, so a call brings its *origin*, the
//!    address just past its patch point.
//! 3. Perhaps the engine has the answer after all: another thread has just cached it, or the hashed
//!    table has it. Then the miss skips step 4.
//! 4. The resolver is asked, with no lock held.
//! 5. Unless an invalidation has overtaken the answer, the policy gives the site its next case set.
//! 6. A stub for that set is found, or made. A site that is still growing shares the cold stub.
//! 7. The site's calls are patched to go to that stub.
//! 8. The trampoline restores the registers, and goes on to the answer's callee or handler.
//!
//! [`serve`] has steps 2 to 7 in order. Where the answer goes, and which locks that takes, depends
//! on who asks:
//!
//! | who misses | the answer is cached in | locks for step 3 | locks for steps 5 to 7 |
//! |---|---|---|---|
//! | a site with room for a case | the site | the shard's | the shard's |
//! | a call at a megamorphic site | the hashed table | the shard's, then the family's | the same two |
//! | a lookup at a megamorphic site | the hashed table | the shard's, then the family's | the family's |
//! | a lookup with no site | the hashed table | the family's | the family's |
//! | any of those three, if the table does not want the answer | nowhere | the same | none |
//!
//! Those are the outer locks. Steps 6 and 7 take the later ones of `link` as they need them. A call
//! that was detached on its way here skips step 3, and its answer goes to its old site, if that
//! still exists.
//!
//! An invalidation *overtakes* an answer if it comes while the resolver is running, and would have
//! removed the answer had that been cached already.
//!
//! # Rule `miss-leaves-no-trace`
//!
//! **A miss leaves its thread as it found it**, since the caller did not expect a call into Rust.
//!
//! - Before it takes a lock, a miss probes the stack as far as it will need. So a stack overflow
//!   finds no lock held.
//! - When a miss returns, `errno` and Windows' last error are as they were. After a call in machine
//!   code, so is the floating-point environment.

mod handle;
mod resume;

pub use handle::Miss;

use crate::address::ExecAddr;
use crate::answer::Answer;
use crate::arch::Frame;
use crate::cache::{ChangedBy, Input, SiteKnows};
use crate::engine::After;
use crate::family::{FamilyCore, Shard};
use crate::host_memory::HostMemory;
use crate::id::{MissSite, PatchPointId, SiteIndex};
use crate::link::{AtOrigin, Relink};
use crate::observe::Event;
use crate::os::{Host, Os, cpu};
use crate::stubs::action::Action;
use crate::stubs::eval;
use crate::stubs::key::Keys;
use crate::sync;
use crate::table::TableSearch;

/// Step 1, for a call. The trampoline calls this with the registers that it has saved.
///
/// # Safety
/// `frame` was filled in for a miss entry of an engine that outlives the call.
pub unsafe extern "C-unwind" fn from_machine_code(frame: *mut Frame) {
    // The caller did not expect a call into Rust, so `errno` and the floating-point environment
    // must come back as they were (rule `miss-leaves-no-trace`).
    Host::around_miss(|| {
        cpu::keeping_floats(|| {
            // SAFETY: the frame is the trampoline's own, and nothing else uses it until we return.
            unsafe { serve_call(&mut *frame) };
        })
    });
}

/// Finds the action for a call, and sets up `frame` so that the trampoline carries it out.
///
/// # Safety
/// As for [`from_machine_code`].
pub unsafe fn serve_call(frame: &mut Frame) -> Action {
    // SAFETY: a miss entry's context is the address of its family, which the engine keeps alive.
    let family = unsafe { &*(frame.context as *const FamilyCore) };
    // The miss entry has computed the key, but passes on only its first word.
    let argument = |index| frame.registers[usize::from(family.layout().registers.arguments[index])];
    // SAFETY: only the second key's loads are made, and the miss entry has just made the same.
    let second = eval::second_key(family.layout(), argument, &unsafe { HostMemory::new() });
    let key = Keys { first: frame.key, second };

    let source = Source::Call { origin: ExecAddr::new(frame.origin) };
    let action = serve(family, source, key, Some(&mut *frame), ask_family);
    // Step 8.
    resume::prepare(family.layout(), action, frame);
    action
}

/// Step 1, for a lookup. `resolver` is [`ask_family`], or one that the VM gave for this lookup.
#[cold]
#[inline(never)]
pub fn from_lookup(
    family: &FamilyCore,
    source: Source,
    key: Keys,
    resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
) -> Action {
    Host::around_miss(|| serve(family, source, key, None, resolver))
}

/// Where a miss comes from.
#[derive(Clone, Copy)]
pub enum Source {
    /// A call in machine code, through the patch point that ends at `origin`.
    Call { origin: ExecAddr },
    /// A lookup at the site with this index, in the shard with this number.
    Site { shard: u8, index: SiteIndex },
    /// A lookup in the family itself, which has no site and uses only the hashed tables.
    Family { selector: u64 },
}

/// Steps 2 to 7: finds the action for `key`, and caches it.
///
/// Our own work on either side of the resolver must not unwind: a C caller cannot put a catch
/// around a miss, since its resolver may throw or `longjmp`. For the same reason, nothing that has
/// a destructor is live while the resolver runs.
#[inline]
fn serve<'a>(
    family: &'a FamilyCore,
    source: Source,
    key: Keys,
    frame: Option<&'a mut Frame>,
    resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
) -> Action {
    // Steps 2 and 3.
    let mut miss = match sync::abort_on_panic(|| search_caches(family, source, key)) {
        Search::Found { action, event } => {
            finish(family, event);
            return action;
        }
        Search::NotFound(miss) => miss,
    };

    // Step 4. The resolver may do anything: call through sites, invalidate, collect, or drop this
    // site.
    miss.frame = frame;
    let answer = resolver(&mut miss);

    // Steps 5 to 7.
    let event = sync::abort_on_panic(|| cache_answer(&miss, &answer));
    finish(family, event);

    // The call goes on with its answer even if that was not cached. It began before any
    // invalidation that overtook the answer, so it may still run the old method.
    answer.action
}

/// What a miss does last, with no lock held.
#[inline]
fn finish(family: &FamilyCore, event: Option<Event>) {
    family.shared().notify(event.as_slice());
    family.tidy_if_due(After::Miss);
}

/// Asks the resolver that the family was built with.
pub fn ask_family(miss: &mut Miss<'_>) -> Answer {
    let resolver = miss.family.resolver();
    resolver(miss)
}

/// The outcome of steps 2 and 3.
enum Search<'a> {
    /// The engine had the answer, and has done steps 5 to 7 with it. There is an event if that
    /// changed the site.
    Found { action: Action, event: Option<Event> },
    /// The resolver must be asked.
    NotFound(Miss<'a>),
}

/// Steps 2 and 3: finds the site, and looks for an answer that the engine already has.
fn search_caches<'a>(family: &'a FamilyCore, source: Source, key: Keys) -> Search<'a> {
    match source {
        Source::Call { origin } => search_for_call(family, origin, key),
        Source::Site { shard, index } => {
            search_at_site(family, &mut family.lock_shard(shard), index, key, None)
        }
        Source::Family { selector } => {
            let mut state = family.lock();
            let site = MissSite { reference: None, selector, user_word: 0, fixed_key: None };
            let mut miss = Miss::new(family, site, key, None);
            match state.tables.search(None, selector, key) {
                TableSearch::Found(known) => {
                    return Search::Found { action: known.case.action, event: None };
                }
                TableSearch::Wanted => {}
                TableSearch::Unwanted => miss.is_for_table = false,
            }
            state.misses += 1;
            Search::NotFound(miss)
        }
    }
}

/// Step 2 for a call: from its origin to its patch point, and so to its site.
///
/// Another thread may detach the call at any moment, and attach something else in its place. The
/// origin is looked up before the shard is locked, since only it tells which shard to lock. So what
/// was found is checked again under the lock. If it has changed, the loop looks the origin up
/// again, and then finds the call's new patch point, or the record that it was detached.
fn search_for_call(family: &FamilyCore, origin: ExecAddr, key: Keys) -> Search<'_> {
    if let Some((number, id)) = family.code().recent_origins.guess(origin) {
        let mut shard = family.lock_shard(number);
        if let Some(site) = site_at(&shard, id, origin) {
            return search_at_site(family, &mut shard, site, key, Some(id));
        }
    }
    let code = family.linker().machine_code().expect("a call that came from machine code");
    let mut not_ours = None;
    loop {
        match code.at_origin(family.id(), origin, not_ours) {
            Some(AtOrigin::Attached(found)) => {
                // The shard was not locked until now, so the id may name another patch point
                // already.
                let mut shard = family.lock_shard(found.shard.number);
                if let Some(site) = site_at(&shard, found.id, origin) {
                    // Only a megamorphic site is likely to miss again and again.
                    if shard.cache.only_probes_table(site) {
                        family.code().recent_origins.note(origin, found);
                    }
                    return search_at_site(family, &mut shard, site, key, Some(found.id));
                }
                // A thunked patch point is in the map under two addresses: the VM's branch, and the
                // thunk's jump. Its calls always bring the second. If we matched the first, then
                // our call was detached, and the branch was attached again through a thunk. The
                // next round passes over that patch point.
                let point = shard.code.patch_points.get(found.id);
                if point.is_some_and(|it| it.site.is_some() && it.branch_end() == Some(origin)) {
                    not_ours = Some(found);
                }
            }
            Some(AtOrigin::Detached(site)) => {
                family.lock().misses += 1;
                return Search::NotFound(Miss::new(family, site, key, None));
            }
            None => {
                // There is no selector to resolve, and no caller to give an error to.
                eprintln!(
                    "picache: the call before {origin:?} was detached or moved, and still ran"
                );
                std::process::abort();
            }
        }
    }
}

/// The site of the patch point `id`, if that is attached and has this origin.
#[inline]
fn site_at(shard: &Shard, id: PatchPointId, origin: ExecAddr) -> Option<SiteIndex> {
    let point = shard.code.patch_points.get(id)?;
    let has_origin =
        safeguard!("miss-trusts-its-patch-point", point.origin == origin, mutant = true);
    point.site.filter(|_| has_origin)
}

/// Step 3 at a site. `point` is the patch point that a call came through.
fn search_at_site<'a>(
    family: &'a FamilyCore,
    shard: &mut Shard,
    site: SiteIndex,
    key: Keys,
    point: Option<PatchPointId>,
) -> Search<'a> {
    let mut miss = Miss::new(family, shard.cache.miss_site(site), key, point);
    let known = match shard.cache.knows(site, key) {
        SiteKnows::Answer(action) => Some(Answer::from(action)),
        // The shard stays locked while the answer is copied from the table to the site, so a
        // sweep finds it in one or the other.
        SiteKnows::TableMay => search_table(shard, site, &mut miss),
        SiteKnows::Nothing => {
            shard.cache.count_miss(site);
            None
        }
    };
    let Some(answer) = known else {
        // An answer leaves a site that only probes its table as it is. So the shard need not be
        // locked again, unless the call must then be pointed at a table that has grown.
        let may_need_patch = point.is_some() && miss.is_for_table;
        miss.is_for_site = may_need_patch || !shard.cache.only_probes_table(site);
        shard.misses += 1;
        return Search::NotFound(miss);
    };

    // The site may want this answer as a case, and the patch point may lag behind the site. Nothing
    // is added to the table: the answer came from there, or the site has it.
    miss.is_for_table = false;
    let event = update_site(shard, site, &miss, may_cache(family, &answer).then_some(&answer));
    Search::Found { action: answer.action, event }
}

/// Step 3 in the hashed table. If that lacks the answer, `miss` is told whether it wants it.
#[inline]
fn search_table(shard: &mut Shard, site: SiteIndex, miss: &mut Miss<'_>) -> Option<Answer> {
    let refusals = shard.cache.refusals(site);
    if !refusals.should_ask(miss.asked_key(), shard.misses) {
        miss.is_for_table = false;
        return None;
    }
    let mut state = miss.family.lock();
    let search = state.tables.search(miss.site(), miss.selector(), miss.asked_key());
    miss.is_for_table = !matches!(search, TableSearch::Unwanted);
    refusals.note(!miss.is_for_table);
    let TableSearch::Found(known) = search else { return None };
    Some(Answer { tokens: known.tokens.to_vec(), ..known.case.action.into() })
}

/// Steps 5 to 7, with the resolver's answer. Returns an event if the site changed.
#[inline]
fn cache_answer(miss: &Miss<'_>, answer: &Answer) -> Option<Event> {
    let family = miss.family;
    let site = match miss.site.reference {
        Some(site) if miss.is_for_site => site,
        _ => {
            if miss.is_for_table {
                add_to_table(miss, miss.asked_key(), answer);
            }
            return None;
        }
    };
    let shard = &mut *family.lock_shard(site.shard);
    // The history is read with the shard locked. An invalidation that it does not show yet has
    // still to sweep this shard, and will then find the answer in the site.
    let is_overtaken = family.invalidations() != miss.invalidations_seen
        && miss.is_overtaken(answer, &family.lock());
    if is_overtaken {
        shard.overtaken += 1;
    }
    // The site may have been dropped while the resolver ran.
    let site = shard.cache.find(site)?;
    let is_kept = may_cache(family, answer) && !safeguard!("overtaken-answer-cached", is_overtaken);
    update_site(shard, site, miss, is_kept.then_some(answer))
}

/// Steps 5 to 7 at a site. `answer` is `None` if it must not be cached.
#[inline]
fn update_site(
    shard: &mut Shard,
    site: SiteIndex,
    miss: &Miss<'_>,
    answer: Option<&Answer>,
) -> Option<Event> {
    let family = miss.family;
    let key = miss.receiver_key;
    let sample = shard.cache.sample_call(site, key);

    // Step 5.
    let input = match answer {
        Some(answer) => Input::Answer { key, answer, sample: sample.as_ref() },
        None => Input::Uncached,
    };
    let decision = shard.cache.decide(site, input);
    if let (Some(key), Some(answer)) = (decision.add_to_table, answer)
        && miss.is_for_table
    {
        add_to_table(miss, key, answer);
    }
    let changed_by = if miss.patch_point.is_some() { ChangedBy::Call } else { ChangedBy::Other };
    let change = shard.commit(family, site, decision, changed_by);
    if change.is_none() {
        shard.cache.publish(site);
    }
    // No stub has counted this call.
    shard.cache.count_call(site, key);

    // Steps 6 and 7, which `link/relink.rs` carries out. A site that has changed has all of its
    // calls patched. Otherwise only the call that missed may need it.
    if let Some(change) = change {
        shard.relink(family, site, Relink::after(change.reason));
    } else if let Some(id) = miss.patch_point
        && shard.code.patch_points.get(id).is_some_and(|point| point.site == Some(site))
    {
        shard.relink(family, site, Relink::CatchUp(id));
    }
    change?.event
}

/// Adds the resolver's answer to its selector's hashed table, unless an invalidation has overtaken
/// it.
fn add_to_table(miss: &Miss<'_>, key: Keys, answer: &Answer) {
    let mut state = miss.family.lock();
    // A sweep comes to the tables before the shards. So it may have passed the tables since the
    // history was last read, even though the shard has been locked all along.
    if safeguard!("overtaken-answer-in-table", miss.is_overtaken(answer, &state)) {
        state.overtaken += 1;
    } else if may_cache(miss.family, answer) {
        state.tables.add(miss.selector(), key, answer.action, &answer.tokens);
    }
}

/// Whether the answer may be cached at all. It may not if the resolver said so, if its handler is
/// another family's, or if the VM has left so much garbage unreclaimed that we must make no more.
fn may_cache(family: &FamilyCore, answer: &Answer) -> bool {
    answer.cache
        && family.layout().handlers.has(answer.action.handler)
        && !family.shared().garbage.is_over_limit()
}
