//! The protocol's models. `scripts/loom` runs them.
#![cfg(picache_loom)]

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
mod vm;
mod watches;
