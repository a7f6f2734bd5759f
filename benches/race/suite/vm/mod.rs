//! The VM with a JIT, in which every side that is machine code runs.
//!
//! A [`World`](world::World) has the objects and methods that a workload needs, and a
//! [`Course`](course::Course) has the workload's operands and the results that they must give. All
//! sides share both. A [`Runner`](runner::Runner) is one side's code for the workload.

pub mod arrays;
pub mod boxes;
pub mod callees;
pub mod closures;
pub mod course;
pub mod heap;
pub mod operation;
pub mod runner;
pub mod world;
