//! The toy VM and the assembler that picache's tests and benchmarks share.
//!
//! The VM has three layers. A program starts from the highest one that suits it.
//!
//! | layer | what it adds | who builds on it |
//! |---|---|---|
//! | [`classes`] | classes with vtables and itables, which a collector can move | the random test, the race |
//! | [`methods`] | a method for each class and selector, and a family that calls them | the stress program |
//! | [`world`] | objects, methods that can be redefined, and a resolver | the API, fault and Windows tests |
//!
//! A test that needs no objects uses a family from [`numbers`] instead. [`port`] calls a site of any
//! family by each of the ways that the target has. [`rounds`] reclaims.
//!
//! The other modules exist only on targets with machine code. `asm` assembles a function, `block`
//! puts it in the engine's memory or in `foreign` memory, and `gates` attaches its inline slot or
//! watchpoint. `grid` makes a site in every stage for every way in.

#[cfg(machine_code)]
pub mod asm;
#[cfg(machine_code)]
pub mod block;
pub mod classes;
#[cfg(machine_code)]
pub mod foreign;
#[cfg(machine_code)]
pub mod gates;
#[cfg(machine_code)]
pub mod grid;
pub mod methods;
pub mod numbers;
pub mod port;
pub mod rounds;
pub mod world;
