//! What a call between two functions costs: as they were first defined, and once they have changed.

use cranelift_module::FuncId;
use fastrand::Rng;

use crate::program::{Body, Compiler, Jit, Ours, Theirs, Unary, declare};
use crate::{Effort, time};

/// How many programs of each kind are timed, since the place of each call matters.
const PROGRAMS: u64 = 5;
const CALLS_IN_ROUND: usize = 1_000_000;
const CALLS_IN_CALLER: usize = 16;

/// Leaves, then callers of those, and last a function that calls each caller.
struct Program {
    bodies: Vec<Body>,
    leaves: usize,
    /// How many calls the last function makes in all.
    calls: usize,
}

impl Program {
    fn new(leaves: usize, callers: usize, operations: usize, seed: u64) -> Program {
        let rng = &mut Rng::with_seed(seed);
        let mut bodies = Vec::new();
        for _ in 0..leaves {
            bodies.push(Body { operations, callees: Vec::new(), seed: rng.u64(..) });
        }
        for _ in 0..callers {
            let callees = (0..CALLS_IN_CALLER).map(|_| rng.usize(..leaves)).collect();
            bodies.push(Body { operations: CALLS_IN_CALLER, callees, seed: rng.u64(..) });
        }
        bodies.push(Body { operations: 0, callees: (leaves..leaves + callers).collect(), seed });
        Program { bodies, leaves, calls: 1 + callers * (1 + CALLS_IN_CALLER) }
    }

    fn compile<M: Jit>(&self) -> M {
        let mut module = M::open("speed");
        let compiler = &mut Compiler::new();
        for (id, body) in declare(&mut module, self.bodies.len()).into_iter().zip(&self.bodies) {
            compiler.define(&mut module, id, body);
        }
        module.finalize();
        module
    }

    /// Ours, after each of the first `count` functions has been defined again.
    fn redefined(&self, count: usize) -> Ours {
        let mut module: Ours = self.compile();
        let compiler = &mut Compiler::new();
        for (id, body) in (0..).map(FuncId::from_u32).zip(&self.bodies[..count]) {
            module.prepare_for_function_redefine(id).unwrap();
            compiler.define(&mut module, id, body);
        }
        module.finalize();
        module
    }

    /// Ours, with each function compiled at its first call.
    fn lazy(&self) -> Ours {
        let shared = Ours::open("speed").into_shared();
        let mut module = shared.lock();
        for (id, body) in
            declare(&mut *module, self.bodies.len()).into_iter().zip(self.bodies.clone())
        {
            let compile = move |module: &mut Ours| {
                Compiler::new().define(module, id, &body);
                Ok(())
            };
            module.define_function_lazily(id, compile).unwrap();
        }
        let main = self.main(&*module);
        drop(module);
        main(0);
        shared.into_inner().unwrap()
    }

    fn main(&self, module: &impl Jit) -> Unary {
        module.pointer(FuncId::from_u32(self.bodies.len() as u32 - 1))
    }

    /// The nanoseconds per call of cranelift-jit, and then of each form of ours.
    fn race(&self, effort: Effort) -> Vec<f64> {
        let theirs: Theirs = self.compile();
        let ours = [
            self.compile(),
            self.redefined(self.leaves),
            self.redefined(self.bodies.len()),
            self.lazy(),
        ];
        let mains =
            [self.main(&theirs)].into_iter().chain(ours.iter().map(|module| self.main(module)));
        let expected = self.main(&theirs)(3);
        let passes = (CALLS_IN_ROUND / effort.divisor).div_ceil(self.calls);
        let mut sides = Vec::from_iter(mains.map(|main| {
            move || {
                time(passes * self.calls, || {
                    (0..passes).for_each(|_| assert_eq!(main(3), expected))
                })
            }
        }));
        let times = effort.race(&mut Vec::from_iter(sides.iter_mut().map(|side| side as _)));
        // SAFETY: the functions are not used again.
        unsafe {
            theirs.free();
            ours.into_iter().for_each(|module| module.free());
        }
        times
    }
}

pub fn run(effort: Effort) {
    println!(
        "| calls of | cranelift-jit, ns | first definitions | callees redefined | all redefined | lazy |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for (leaves, callers, operations) in
        [(4, 4, 1), (4, 4, 8), (256, 64, 1), (256, 64, 8), (4096, 1024, 8)]
    {
        if leaves * effort.divisor > 4096 {
            continue;
        }
        let mut totals = [0.0; 5];
        for seed in 0..PROGRAMS {
            let times = Program::new(leaves, callers, operations, seed).race(effort);
            for (total, time) in totals.iter_mut().zip(times) {
                *total += time / PROGRAMS as f64;
            }
        }
        let [theirs, ours @ ..] = totals;
        let ratios = ours.map(|time| format!("{:.2}", time / theirs)).join(" | ");
        println!(
            "| {leaves} functions of {} operations | {theirs:.2} | {ratios} |",
            2 * operations
        );
    }
}
