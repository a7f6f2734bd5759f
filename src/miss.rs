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
//! 6. A stub for that set is found, or made.
//! 7. The site's calls are patched to go to that stub.
//! 8. The trampoline restores the registers, and goes on to the answer's callee or handler.
//!
//! [`serve`] has steps 2 to 7 in order. The shard's lock is held for 2 and 3, and again for 5 to 7.

mod handle;
mod resume;

pub use handle::Miss;

use crate::address::ExecAddr;
use crate::answer::Answer;
use crate::arch::Frame;
use crate::cache::{Input, SiteCell, SiteKnows};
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
    source: Source<'_>,
    key: Keys,
    resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
) -> Action {
    Host::around_miss(|| serve(family, source, key, None, resolver))
}

/// Where a miss comes from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// A call in machine code, through the patch point that ends at `origin`.
    Call { origin: ExecAddr },
    /// A lookup at a site.
    Site(&'a SiteCell),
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
    source: Source<'_>,
    key: Keys,
    frame: Option<&'a mut Frame>,
    resolver: impl FnOnce(&mut Miss<'_>) -> Answer,
) -> Action {
    // Steps 2 and 3.
    let mut miss = match sync::abort_on_panic(|| recall(family, source, key)) {
        Recall::Known { action, event } => {
            family.shared().notify(event.as_slice());
            return action;
        }
        Recall::Unknown(miss) => miss,
    };

    // Step 4. The resolver may do anything: call through sites, invalidate, collect, or drop this
    // site.
    miss.frame = frame;
    let answer = resolver(&mut miss);

    // Steps 5 to 7.
    let event = sync::abort_on_panic(|| cache_answer(&miss, &answer));
    family.shared().notify(event.as_slice());

    // The call goes on with its answer even if that was not cached. It began before any
    // invalidation that overtook the answer, so it may still run the old method.
    answer.action
}

/// Asks the resolver that the family was built with.
pub fn ask_family(miss: &mut Miss<'_>) -> Answer {
    let resolver = miss.family.resolver();
    resolver(miss)
}

/// The outcome of steps 2 and 3.
enum Recall<'a> {
    /// The engine had the answer, and has done steps 5 to 7 with it. There is an event if that
    /// changed the site.
    Known { action: Action, event: Option<Event> },
    /// The resolver must be asked.
    Unknown(Miss<'a>),
}

/// Steps 2 and 3: finds the site, and looks for an answer that the engine already has.
fn recall<'a>(family: &'a FamilyCore, source: Source<'_>, key: Keys) -> Recall<'a> {
    match source {
        Source::Call { origin } => recall_for_call(family, origin, key),
        Source::Site(cell) => {
            recall_at_site(family, &mut family.lock_shard(cell.shard()), cell.index(), key, None)
        }
        Source::Family { selector } => {
            let mut state = family.lock_state();
            if let Some(known) = state.tables.get(selector, key) {
                return Recall::Known { action: known.case.action, event: None };
            }
            state.misses += 1;
            let site = MissSite { site: None, selector, user_word: 0, fixed_key: None };
            Recall::Unknown(Miss::new(family, site, key, None))
        }
    }
}

/// Step 2 for a call: from its origin to its patch point, and so to its site.
///
/// Another thread may detach the call at any moment, and attach something else in its place.
fn recall_for_call(family: &FamilyCore, origin: ExecAddr, key: Keys) -> Recall<'_> {
    let code = family.linker().machine_code().expect("a call that came from machine code");
    let mut not_ours = None;
    loop {
        match code.at_origin(family.id(), origin, not_ours) {
            Some(AtOrigin::Attached(found)) => {
                // The shard was not locked until now, so the id may name another patch point
                // already.
                let mut shard = family.lock_shard(found.shard.number);
                let Some(point) = shard.code.patch_points.get(found.id) else { continue };
                let Some(site) = point.site else { continue };
                if safeguard!("miss-trusts-its-patch-point", point.origin == origin, mutant = true)
                {
                    return recall_at_site(family, &mut shard, site, key, Some(found.id));
                }
                // A branch that goes through a thunk leaves the thunk's origin, and never its own
                // end. So this one was attached after our call had started.
                if point.branch_end() == Some(origin) {
                    not_ours = Some(found);
                }
            }
            Some(AtOrigin::Detached(site)) => {
                family.lock_state().misses += 1;
                return Recall::Unknown(Miss::new(family, site, key, None));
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

/// Step 3 at a site. `point` is the patch point that a call came through.
fn recall_at_site<'a>(
    family: &'a FamilyCore,
    shard: &mut Shard,
    site: SiteIndex,
    key: Keys,
    point: Option<PatchPointId>,
) -> Recall<'a> {
    let mut miss = Miss::new(family, shard.cache.miss_site(site), key, point);
    // A lookup at a megamorphic site has just probed the table, and its answer will change nothing
    // but that. Classes that come and go miss here for ever, so it is worth sparing them two locks.
    if point.is_none() && shard.cache.only_probes_table(site) {
        miss.is_only_for_table = true;
        shard.misses += 1;
        return Recall::Unknown(miss);
    }
    let known =
        match shard.cache.knows(site, key) {
            SiteKnows::Answer(action) => Some(Answer::from(action)),
            // The shard stays locked while the answer is copied from the table to the site, so a
            // sweep finds it in one or the other.
            SiteKnows::TableMay => {
                family.lock_state().tables.get(miss.selector(), miss.asked_key()).map(|known| {
                    Answer { action: known.case.action, cache: true, tokens: known.tokens.to_vec() }
                })
            }
            SiteKnows::Nothing => {
                shard.cache.count_question(site);
                None
            }
        };
    let Some(answer) = known else {
        shard.misses += 1;
        return Recall::Unknown(miss);
    };

    // The site may still want this answer as a case, and the patch point may lag behind the site.
    let mut event = None;
    if may_cache(family, &answer) {
        event = shard.change_cases(family, site, answer_input(&miss, &answer));
    }
    link(shard, site, &miss, event.is_some());
    Recall::Known { action: answer.action, event }
}

/// Steps 5 to 7, with the resolver's answer. Returns an event if the site changed.
fn cache_answer(miss: &Miss<'_>, answer: &Answer) -> Option<Event> {
    let family = miss.family;
    let site = match miss.site.site {
        Some(site) if !miss.is_only_for_table => site,
        _ => {
            add_to_table(miss, miss.asked_key(), answer);
            return None;
        }
    };
    let shard = &mut *family.lock_shard(site.shard);
    // The history is read with the shard locked. An invalidation that it does not show yet has
    // still to sweep this shard, and will then find the answer in the site.
    let is_overtaken =
        family.invalidations() != miss.seen && miss.is_overtaken(answer, &family.lock_state());
    if is_overtaken {
        shard.overtaken += 1;
    }
    // The site may have been dropped while the resolver ran.
    let site = shard.cache.find(site)?;

    // Step 5.
    let mut event = None;
    if may_cache(family, answer) && !safeguard!("overtaken-answer-cached", is_overtaken) {
        let decision = shard.cache.decide(site, answer_input(miss, answer));
        if let Some(key) = decision.add_to_table {
            add_to_table(miss, key, answer);
        }
        event = shard.commit(family, site, &decision);
    }
    link(shard, site, miss, event.is_some());
    event
}

/// Steps 6 and 7, which `link/relink.rs` carries out. It also counts the call, which no stub has
/// done.
fn link(shard: &mut Shard, site: SiteIndex, miss: &Miss<'_>, has_site_changed: bool) {
    shard.cache.count_call(site, miss.receiver_key);
    if has_site_changed {
        shard.relink(miss.family, site, Relink::Grow);
    } else if let Some(id) = miss.patch_point
        && shard.code.patch_points.get(id).is_some_and(|point| point.site == Some(site))
    {
        shard.relink(miss.family, site, Relink::CatchUp(id));
    }
}

/// Adds the resolver's answer to its selector's hashed table, unless an invalidation has overtaken
/// it.
fn add_to_table(miss: &Miss<'_>, key: Keys, answer: &Answer) {
    let mut state = miss.family.lock_state();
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

/// What the policy is told of an answer.
fn answer_input<'a>(miss: &Miss<'_>, answer: &'a Answer) -> Input<'a> {
    Input::Answer { key: miss.receiver_key, action: answer.action, tokens: &answer.tokens }
}
