//! The state of a running program, and calls between its tiers.
//!
//! The unsafe functions here and in the submodules share one contract. A `Frame` is that of the
//! function it comes with, or is about to be. Every slot of the stack, up to that frame's live
//! registers, holds a live value. A value that is not on the stack or in a global is dead after
//! anything that allocates.

mod interpreter;
mod slow_paths;

use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::process::exit;
use std::time::Instant;

use crate::bytecode::{Function, Program, Reg};
use crate::dispatch::{Dispatch, Target};
use crate::heap::shapes::{self, ShapeId};
use crate::heap::value::{Value, word};
use crate::heap::{Heap, immortal, size_for};
use crate::syntax::{self, FunctionKind, Name};

/// In bytes. Compiled code and slow paths recurse on it.
pub const NATIVE_STACK: usize = 128 << 20;
/// What is kept of it for the work of the deepest call.
const NATIVE_RESERVE: usize = 4 << 20;
/// A frame that starts past so many slots is a stack overflow.
const STACK_SLOTS: usize = 1 << 18;
/// In `Tier::Auto`, a function is compiled after so many calls and turns of its loops.
const HOT: u32 = 500;

#[derive(Clone, Copy, PartialEq)]
pub enum Tier {
    Interpreter,
    Jit,
    Auto,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub tier: Tier,
    pub shows_stats: bool,
    pub collects_always: bool,
}

/// The address of a function's register 0.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
#[repr(transparent)]
pub struct Frame(*mut Value);

impl Frame {
    /// The frame that starts at a register of this one.
    fn at(self, register: Reg) -> Frame {
        Frame(self.0.wrapping_add(register.into()))
    }

    unsafe fn get(self, register: Reg) -> Value {
        // SAFETY: the stack has room for any register of any frame.
        unsafe { *self.at(register).0 }
    }

    unsafe fn set(self, register: Reg, value: Value) {
        // SAFETY: as for `get`.
        unsafe { *self.at(register).0 = value }
    }
}

pub type Code<D> = &'static Function<<D as Dispatch>::Site>;
/// A function, and the index of one of its instructions.
pub type Position<D> = (Code<D>, usize);

pub struct Vm<D: Dispatch> {
    pub heap: Heap,
    pub program: &'static Program<D::Site>,
    pub dispatch: D,
    /// By name.
    pub globals: Vec<Value>,
    /// By name: whether the global may have changed since it was defined.
    pub is_variable: Vec<bool>,
    /// The instruction that last left a fast path, which an error is reported at.
    pub position: Position<D>,
    pub stack_limit: Frame,
    #[cfg(jit)]
    pub jit: crate::jit::Jit<D>,
    stack: Frame,
    native_limit: usize,
    callers: Vec<interpreter::Caller<D>>,
    /// The heat above which a function is compiled.
    hot: u32,
    output: BufWriter<Stdout>,
    is_interactive: bool,
    started: Instant,
    shows_stats: bool,
}

impl<D: Dispatch> Vm<D> {
    /// Runs the script and ends the process, on a thread whose stack is `NATIVE_STACK` long.
    pub fn run(program: Program<D::Site>, dispatch: D, options: Options) -> ! {
        let program = &*Box::leak(Box::new(program));
        let script = program.functions.last().expect("a script");
        // A function that makes no calls need not check for overflow, so there is room for two.
        let slots = STACK_SLOTS + 2 * (usize::from(Reg::MAX) + 2);
        let stack = Frame(vec![0u64; slots].leak().as_mut_ptr().cast());
        let vm = Box::leak(Box::new(Vm {
            heap: Heap::new(program.functions.len(), options.collects_always),
            program,
            dispatch,
            globals: vec![Value::UNDEFINED; program.names.count()],
            is_variable: vec![false; program.names.count()],
            position: (script, 0),
            stack_limit: Frame(stack.0.wrapping_add(STACK_SLOTS)),
            #[cfg(jit)]
            jit: Default::default(),
            stack,
            native_limit: native_stack_pointer() - (NATIVE_STACK - NATIVE_RESERVE),
            callers: Vec::new(),
            hot: match options.tier {
                Tier::Interpreter => u32::MAX,
                Tier::Jit => 0,
                Tier::Auto => HOT,
            },
            output: BufWriter::new(io::stdout()),
            is_interactive: io::stdout().is_terminal(),
            started: Instant::now(),
            shows_stats: options.shows_stats,
        }));
        vm.globals[syntax::CLOCK as usize] = immortal(shapes::CLOCK, size_for(0));
        #[cfg(jit)]
        if options.tier != Tier::Interpreter {
            vm.start_jit();
        }
        // SAFETY: the script takes no arguments, and its closure is its receiver.
        unsafe {
            stack.set(0, script.prototype);
            vm.call(script.prototype, stack);
        }
        vm.exit(0, None)
    }

    /// Runs a closure in whichever tier suits it. The frame has its receiver and arguments.
    unsafe fn call(&mut self, closure: Value, frame: Frame) -> Value {
        if frame > self.stack_limit || native_stack_pointer() < self.native_limit {
            self.overflow();
        }
        // SAFETY: the module's contract.
        unsafe {
            let function = self.function_of(closure);
            frame.set(function.closure_register(), closure);
            if self.warm(function)
                && let Some(entry) = self.compiled_entry(function, None)
            {
                return self.enter(entry, closure, frame);
            }
            self.interpret(function, frame)
        }
    }

    /// Carries out a site's `Target::Interpret`, or its `Target::Construct`.
    pub unsafe fn call_from_site(
        &mut self,
        closure: Value,
        constructs: bool,
        frame: Frame,
    ) -> Value {
        // SAFETY: the module's contract.
        unsafe {
            let function = self.function_of(closure);
            if function.heat.get() >= self.hot {
                let target = if constructs { Target::Construct } else { Target::Interpret };
                self.promote(function, target(closure));
            }
            let closure = if constructs { self.instantiate(closure, frame) } else { closure };
            self.call(closure, frame)
        }
    }

    /// Replaces the class in register 0 by a new instance. Gives back the initializer, which may move.
    #[inline]
    unsafe fn instantiate(&mut self, initializer: Value, frame: Frame) -> Value {
        // SAFETY: the module's contract.
        unsafe {
            let kept = self.function_of(initializer).closure_register();
            frame.set(kept, initializer);
            self.reserve(frame.get(0).get(word(0)).size(), frame.at(kept + 1));
            let template = frame.get(0).get(word(0));
            let instance = self.heap.allocate(template.shape(), template.size());
            instance.set(word(0), Value::NIL);
            frame.set(0, instance);
            frame.get(kept)
        }
    }

    #[inline]
    unsafe fn function_of(&self, closure: Value) -> Code<D> {
        // SAFETY: the closure is live, and each function has a shape.
        unsafe { self.program.function(closure.shape()).unwrap_unchecked() }
    }

    /// Counts a call or a turn of a loop, and says whether the function is hot.
    #[inline]
    fn warm(&self, function: Code<D>) -> bool {
        function.heat.set(function.heat.get().saturating_add(1));
        function.heat.get() > self.hot
    }

    /// Makes room for `size` bytes. The roots are the globals, and the stack below `top`.
    #[inline]
    unsafe fn reserve(&mut self, size: usize, top: Frame) {
        if !self.heap.has_room(size) {
            // SAFETY: the module's contract.
            unsafe { self.collect(size, top) }
        }
    }

    #[cold]
    unsafe fn collect(&mut self, size: usize, top: Frame) {
        // SAFETY: the module's contract.
        let outcome = unsafe {
            let live = top.0.offset_from_unsigned(self.stack.0);
            let stack = std::slice::from_raw_parts_mut(self.stack.0, live);
            let roots = stack.iter_mut().chain(&mut self.globals);
            self.heap.collect(size, roots, |moves| self.dispatch.relocate(moves))
        };
        if outcome.is_err() {
            self.fail("Out of memory.");
        }
    }

    unsafe fn allocate(&mut self, shape: ShapeId, words: usize, top: Frame) -> Value {
        // SAFETY: the module's contract.
        unsafe { self.reserve(size_for(words), top) };
        self.heap.allocate(shape, size_for(words))
    }

    /// From now on, compiled code may not assume that the global is constant.
    pub fn make_variable(&mut self, name: Name) {
        if !std::mem::replace(&mut self.is_variable[name as usize], true) {
            self.dispatch.global_changed(name);
        }
    }

    pub fn overflow(&mut self) -> ! {
        self.fail("Stack overflow.")
    }

    /// Lox cannot catch an error, so no frame of either tier ever has to be unwound.
    #[cold]
    pub fn fail(&mut self, message: &str) -> ! {
        let (function, index) = self.position;
        let (line, name) = (function.notes[index].line, self.program.names.text(function.name));
        let parentheses = if function.kind == FunctionKind::Script { "" } else { "()" };
        let report = format!("{message}\n[line {line}] in {name}{parentheses}");
        self.exit(crate::RUNTIME_ERROR, Some(&report))
    }

    fn print(&mut self, text: &str) {
        let written = writeln!(self.output, "{text}");
        check_output(written.and_then(|()| match self.is_interactive {
            true => self.output.flush(),
            false => Ok(()),
        }));
    }

    fn exit(&mut self, status: i32, report: Option<&str>) -> ! {
        check_output(self.output.flush());
        report.inspect(|report| eprintln!("{report}"));
        if self.shows_stats {
            let compiled = self.program.functions.iter().filter(|it| it.entries.get().is_some());
            for (state, sites) in self.dispatch.sites_by_state() {
                eprintln!("{sites:>8} {state} sites");
            }
            eprintln!("{:>8} compiled functions", compiled.count());
            eprintln!("{:>8} collections", self.heap.collections);
        }
        exit(status)
    }
}

#[cfg(not(jit))]
impl<D: Dispatch> Vm<D> {
    fn compiled_entry(&mut self, _: Code<D>, _: Option<u32>) -> Option<usize> {
        None
    }

    unsafe fn promote(&mut self, _: Code<D>, _: Target) {}

    unsafe fn enter(&mut self, _: usize, _: Value, _: Frame) -> Value {
        unreachable!("nothing is compiled without a JIT")
    }
}

fn check_output(outcome: io::Result<()>) {
    if let Err(cause) = outcome {
        eprintln!("lox: cannot write the output: {cause}");
        exit(crate::IO_ERROR);
    }
}

#[inline(always)]
fn native_stack_pointer() -> usize {
    let marker = 0u8;
    &raw const marker as usize
}
