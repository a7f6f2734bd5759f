//! The protocol's models. `scripts/loom` runs them.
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
