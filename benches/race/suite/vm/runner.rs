//! One side's machine code for a workload. Sides differ only in the instructions that dispatch.

use std::ops::Range;

use picache::Code;
use picache_testkit::asm::{self, Assembler, DynamicLabel};

use super::callees::FUNCTION_ALIGNMENT;
use super::course::Course;
use super::operation::Operation;
use crate::suite::isa::{self, LINE};
use crate::suite::timing::{Effort, Side, interleave, time};
use crate::suite::workload::Activation;

/// The part of a JIT that emits the sites of one side.
pub trait SiteCompiler {
    /// What is known of a site once its code in line has been emitted.
    type Site;

    /// Emits the dispatch of the site with this number. `miss` leads to a trap.
    fn in_line(&self, asm: &mut Assembler, number: usize, miss: DynamicLabel) -> Self::Site;

    /// Emits any code that the site has after its function. That code jumps back to `resume`.
    fn out_of_line(
        &self,
        _asm: &mut Assembler,
        _site: &mut Self::Site,
        _resume: u64,
        _miss: DynamicLabel,
    ) {
    }
}

/// An activation, as the driver reads it.
#[repr(C)]
struct Step {
    /// The function's distance from the base.
    function: i32,
    trips: u32,
}

impl Step {
    /// The steps of one pass of `course`, whose functions are at these addresses.
    fn all(course: &Course<'_>, functions: &[u64]) -> Vec<Step> {
        let step = |activation: &Activation| Step {
            function: course.world.distance(functions[activation.function]),
            trips: activation.trips as u32,
        };
        course.workload.activations.iter().map(step).collect()
    }
}

pub struct Runner<'a> {
    pub course: &'a Course<'a>,
    /// The driver, and then the workload's functions unless each has a block of its own.
    pub code: Code,
    /// The block with the side's caches, if it has one.
    pub data: Option<Code>,
    /// The address of each function.
    functions: Vec<u64>,
    /// The steps of one pass.
    steps: Vec<Step>,
}

impl<'a> Runner<'a> {
    /// The published code, and what `compiler` knows of each site.
    pub fn compile<C: SiteCompiler>(
        course: &'a Course<'a>,
        compiler: &C,
    ) -> (Runner<'a>, Vec<C::Site>) {
        let world = course.world;
        // The code depends on its address, so a first draft finds out how large a block it needs.
        let len = Listing::emit(course, compiler, world.base()).bytes.len() + LINE;
        let mut code = world.engine.allocate(len).expect("code memory");
        let listing = Listing::emit(course, compiler, code.start().addr() as u64);
        code.write(0, &listing.bytes).expect("enough capacity");
        code.publish().expect("a barrier");

        let steps = Step::all(course, &listing.functions);
        (Runner { course, code, data: None, functions: listing.functions, steps }, listing.sites)
    }

    /// A runner for functions that are each in a block of their own, from [`assemble_function`].
    ///
    /// # Safety
    /// `functions` has the address of each of the course's, and they are published. They and all
    /// that they use are kept for as long as the runner runs.
    pub unsafe fn of_functions(course: &'a Course<'a>, functions: Vec<u64>) -> Runner<'a> {
        let mut asm = Assembler::function();
        isa::driver(&mut asm);
        let code = asm::install(&course.world.engine, &asm.finish()).expect("a driver");
        let steps = Step::all(course, &functions);
        Runner { course, code, data: None, functions, steps }
    }

    /// Makes one pass, and checks its results.
    pub fn pass(&self) {
        self.course.checking_stores(|| self.check_sum());
    }

    /// Makes one pass of a course that has the same functions, and other receivers.
    pub fn pass_of(&self, course: &Course<'_>) {
        assert!(course.workload.functions == self.course.workload.functions);
        let steps = Step::all(course, &self.functions);
        let sum = course.checking_stores(|| self.run(&steps, &course.operands));
        assert_eq!(sum, course.sum, "a wrong result");
    }

    /// Nanoseconds per call, once caches and predictors have got over the side that ran last.
    fn round(&self) -> f64 {
        let workload = self.course.workload;
        let len = self.steps.len();
        let warm_up = if workload.passes == 1 { len.div_ceil(4) } else { len };
        self.run(&self.steps[..warm_up], &self.course.operands);
        let passes = || {
            for _ in 0..workload.passes {
                self.check_sum();
            }
        };
        self.course.checking_stores(|| time(workload.calls_in_round(), passes).0)
    }

    fn check_sum(&self) {
        assert_eq!(self.run(&self.steps, &self.course.operands), self.course.sum, "a wrong result");
    }

    fn run(&self, steps: &[Step], operands: &[u64]) -> u64 {
        type Driver = unsafe extern "C" fn(*const Step, *const Step, *const u64, u64) -> u64;
        let steps = steps.as_ptr_range();
        let base = self.course.world.base();
        // SAFETY: the block starts with a driver, and is published. `operands` has all that these
        // steps load, and the world keeps every object and callee that the code can reach.
        unsafe {
            self.code.start().cast::<Driver>()(steps.start, steps.end, operands.as_ptr(), base)
        }
    }
}

/// The nanoseconds per call of each runner, and then of each of `others`. No call may miss.
pub fn race(effort: &Effort, runners: &[&Runner<'_>], others: &[Side<'_>]) -> Vec<f64> {
    let engine = &runners[0].course.world.engine;
    let rounds: Vec<_> = runners.iter().map(|runner| || runner.round()).collect();
    let mut sides: Vec<_> = rounds.iter().map(|round| round as Side<'_>).collect();
    sides.extend(others);
    let misses = engine.stats().misses;
    let times = interleave(effort.rounds, &sides);
    assert_eq!(engine.stats().misses, misses, "a timed call missed");
    times
}

/// A workload's code for one address.
struct Listing<S> {
    bytes: Vec<u8>,
    /// The address of each function.
    functions: Vec<u64>,
    sites: Vec<S>,
}

impl<S> Listing<S> {
    fn emit(course: &Course<'_>, compiler: &impl SiteCompiler<Site = S>, start: u64) -> Listing<S> {
        let mut listing = Listing { bytes: Vec::new(), functions: Vec::new(), sites: Vec::new() };
        let mut asm = Assembler::at(start);
        asm.bytes(Code::landing_pad());
        isa::driver(&mut asm);
        asm.next_function(LINE);
        for function in &course.workload.functions {
            listing.functions.push(asm.next_function(FUNCTION_ALIGNMENT));
            listing.sites.extend(emit_function(&mut asm, course, compiler, function.clone()));
        }
        listing.bytes = asm.finish();
        listing
    }
}

/// The bytes of the function that has the sites `numbers`, for a block of its own. The code for a site
/// must not depend on its address.
pub fn assemble_function(
    course: &Course<'_>,
    compiler: &impl SiteCompiler,
    numbers: Range<usize>,
) -> Vec<u8> {
    let mut asm = Assembler::at(0);
    emit_function(&mut asm, course, compiler, numbers);
    asm.finish()
}

/// Emits the function that has the sites `numbers`, and returns what `compiler` knows of each.
fn emit_function<C: SiteCompiler>(
    asm: &mut Assembler,
    course: &Course<'_>,
    compiler: &C,
    numbers: Range<usize>,
) -> Vec<C::Site> {
    let operation = course.world.design.operation;
    asm.bytes(Code::landing_pad());
    asm.enter();
    if operation.is_on_elements() {
        isa::load_int_tag(asm);
    }
    let top = asm.here();
    let miss = asm.label();
    let mut loaded = 0;
    let mut emitted = Vec::with_capacity(numbers.len());
    let mut resumes = Vec::with_capacity(numbers.len());
    for number in numbers {
        let site = &course.workload.sites[number];
        isa::other_work(asm, site.other_work);
        if !site.keeps_receiver {
            isa::load_receiver(asm, loaded);
            loaded += 1;
        }
        if operation.has_two_operands() {
            isa::load_second_operand(asm, loaded);
            loaded += 1;
        }
        match operation {
            Operation::Set => isa::next_value(asm),
            Operation::SetElement => isa::next_element_value(asm),
            _ => {}
        }
        emitted.push(compiler.in_line(asm, number, miss));
        resumes.push(asm.here());
        if !operation.stores() {
            isa::add_result(asm);
        }
    }
    isa::end_trip(asm, loaded, top);
    asm.leave();

    for (site, resume) in emitted.iter_mut().zip(resumes) {
        compiler.out_of_line(asm, site, resume, miss);
    }
    asm.bind(miss);
    asm.trap();
    emitted
}
