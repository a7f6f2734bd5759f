//! What it costs to build a function's IR, define it and finalize it.

use cranelift_module::FuncId;
use fastrand::Rng;

use crate::program::{Body, Compiler, Jit, Ours, Theirs, declare};
use crate::{Effort, time};

const FUNCTIONS: usize = 500;

/// When a program finalizes.
#[derive(Clone, Copy, PartialEq)]
enum Habit {
    Once,
    AfterEachFunction,
    /// It makes a module for each function too, and frees that.
    ModuleForEachFunction,
}

/// The nanoseconds for each function of `bodies`, and the last one's result.
fn compile<M: Jit>(bodies: &[Body], opt_level: &str, habit: Habit) -> (f64, i64) {
    let compiler = &mut Compiler::new();
    let in_module = if habit == Habit::ModuleForEachFunction { 1 } else { bodies.len() };
    let mut latest: Option<M> = None;
    let nanoseconds = time(bodies.len(), || {
        for bodies in bodies.chunks(in_module) {
            if let Some(earlier) = latest.take() {
                // SAFETY: its functions are never called.
                unsafe { earlier.free() };
            }
            let module = latest.insert(M::open(opt_level));
            for (id, body) in declare(module, bodies.len()).into_iter().zip(bodies) {
                compiler.define(module, id, body);
                if habit == Habit::AfterEachFunction {
                    module.finalize();
                }
            }
            module.finalize();
        }
    });
    let module = latest.unwrap();
    let result = module.pointer(FuncId::from_u32(in_module as u32 - 1))(1);
    // SAFETY: its functions are not used again.
    unsafe { module.free() };
    (nanoseconds, result)
}

pub fn run(effort: Effort) {
    println!("| compiling | finalized | `opt_level` | cranelift-jit, µs | ratio |");
    println!("|---|---|---|--:|--:|");
    let habits = [
        (Habit::Once, "all at once"),
        (Habit::AfterEachFunction, "one by one"),
        (Habit::ModuleForEachFunction, "each in a new module"),
    ];
    for (habit, habit_name) in habits {
        for (operations, calls) in [(1, 0), (16, 4), (8, 16), (200, 20)] {
            if habit == Habit::ModuleForEachFunction && calls > 0 {
                continue;
            }
            // The first tenth are leaves, and the others call those.
            let rng = &mut Rng::with_seed(1);
            let count = FUNCTIONS / effort.divisor;
            let leaves = count.div_ceil(10);
            let bodies = Vec::from_iter((0..count).map(|number| {
                let callees =
                    (0..if number < leaves { 0 } else { calls }).map(|_| rng.usize(..leaves));
                Body { operations, callees: callees.collect(), seed: rng.u64(..) }
            }));
            for opt_level in ["none", "speed"] {
                let (_, expected) = compile::<Theirs>(&bodies, opt_level, habit);
                let checked = |(nanoseconds, result)| {
                    assert_eq!(result, expected);
                    nanoseconds
                };
                let times = effort.race(&mut [
                    &mut || checked(compile::<Theirs>(&bodies, opt_level, habit)),
                    &mut || checked(compile::<Ours>(&bodies, opt_level, habit)),
                ]);
                println!(
                    "| {} operations, {calls} calls | {habit_name} | {opt_level} | {:.1} | {:.2} |",
                    2 * operations,
                    times[0] / 1000.0,
                    times[1] / times[0]
                );
            }
        }
    }
}
