//! The models of the protocol (`docs/protocol.md`) and of the features' rules. `docs/loom.md` says
//! what is modelled.
//!
//! `scripts/loom` runs them with no bound on preemptions, and CI allows five. Most models run
//! through an entry, an attached call, a thunked tail call, a guard in a prefix and a directly
//! bound call. Some also run through a tail call that is patched in place.
//!
//! Each file has the races of one subject:
//!
//! - `linking.rs`: misses on one site; going megamorphic; detaching and freeing code against a
//!   patch.
//! - `tables.rs`: adding a key and reusing a bucket against a reader; an outgrown table against an
//!   invalidation and a reclaim.
//! - `cold.rs`: a caller against a cold site that grows, becomes hot or is invalidated, and against
//!   a cold table that loses cases.
//! - `trials.rs`: a trial's start and verdict against calls, lookups and invalidations; forgetting
//!   a rare case against `visit`.
//! - `eviction.rs`: hiding, showing and evicting an answer against calls, lookups and
//!   invalidations.
//! - `tidying.rs`: a single-threaded engine's own reclaim against its stale fetches; the same miss
//!   in any other engine against a caller.
//! - `invalidation.rs`: an invalidation against a miss, a hit, a table's reader, a lookup and
//!   another invalidation; a retarget against a caller.
//! - `reclamation.rs`: freeing and reusing stubs, methods and entries against a caller; new
//!   garbage, or a new answer to review, against a reclaim.
//! - `sharding.rs`: a sweep against moving answers, new shards and changing sites; two shards that
//!   want one stub; two families that want one prefix; an epoch against a transition; a retarget
//!   against the invalidation of its new target.
//! - `gates.rs`: arming and disarming a slot against a caller and an invalidation; a signal handler
//!   against a growing map of slots.
//! - `slots.rs`: rewriting or dropping a slot that calls or probes a table, against callers, misses
//!   and invalidations; slots whose sites go on trial or become hot.
//! - `watches.rs`: adding to a watch, and attaching or dropping a watchpoint, against invalidations
//!   and callers.
//! - `handlers.rs`: a new handler's code, and a new key of two words, against a table's reader; a
//!   handler in a cold case.
//! - `ordering.rs`: `Family::run` against a thread that adds a property.
//! - `peeks.rs`: a peek against an invalidation, a reclaim and a table that grows.
//! - `relocation.rs`: a collection against a stopped caller and a waiting miss; a minor collection
//!   against a new case, answer or condition.
//! - `retiring.rs`: retiring a family, and making the next, against a reclaim and a watch that is
//!   dropped.
//!
//! Two files show that the models can fail. `machine.rs` checks that the simulated machine fails
//! where a real one could. `mutants.rs` turns off the library's safeguards one at a time, and
//! passes only if a model reports the expected fault for each. A safeguard is a flush, a barrier, a
//! fence, the grace period, the order of a sweep or of the locks, or a check that is made again
//! after a lock was let go. To watch a model fail, run
//! `PICACHE_MUTANT=gate-left-open scripts/loom disarming`.
#![cfg(picache_loom)]

mod cold;
mod eviction;
mod gates;
mod handlers;
mod invalidation;
mod linking;
mod machine;
mod mutants;
mod ordering;
mod peeks;
mod poison;
mod reclamation;
mod relocation;
mod retiring;
mod sharding;
mod slots;
mod tables;
mod tidying;
mod trials;
mod vm;
mod watches;
