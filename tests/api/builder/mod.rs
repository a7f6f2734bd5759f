//! Functions that a `CodeBuilder` has built.

mod calls;
mod lengths;
mod property;
mod refusals;
mod return_addresses;
mod slots;
mod watchpoints;

use picache::{BuiltCode, CodeBuilder, Engine, Error, Label, Site, SlotOptions, Watch};
use picache_testkit::asm::Assembler;
use picache_testkit::port::Method;

/// With up to this many no-ops in front of it, a sequence has every alignment.
const ALIGNMENTS: usize = 8;

/// An engine for threads, and a single-threaded one.
fn engines() -> [Engine; 2] {
    let builder = || Engine::builder().branch_protection(true);
    // SAFETY: only the test's own thread uses the engine.
    [builder().build().unwrap(), unsafe { builder().single_threaded() }.build().unwrap()]
}

fn calling() -> SlotOptions {
    SlotOptions::new().may_call(true)
}

/// An assembler and a builder, which emit one function together.
struct Jit<'a> {
    asm: Assembler,
    builder: CodeBuilder<'a>,
}

impl<'a> Jit<'a> {
    /// Starts a function that has made its frame.
    fn new(engine: &Engine) -> Jit<'a> {
        let mut asm = Assembler::function();
        asm.enter();
        Jit { asm, builder: engine.code_builder() }
    }

    fn call(&mut self, site: &'a Site) {
        self.asm.bytes(&self.builder.call(site, self.asm.offset()));
    }

    fn slot(&mut self, site: &'a Site, options: &SlotOptions) {
        self.asm.bytes(&self.builder.slot(site, self.asm.offset(), options).unwrap());
    }

    /// Returns the label to which the watchpoint leads, which is yet to be bound.
    fn watchpoint(&mut self, watch: &Watch) -> Label {
        let target = self.builder.label();
        self.asm.bytes(&self.builder.watchpoint(watch, self.asm.offset(), target));
        target
    }

    /// Emits the fallbacks so far, with a jump over them.
    fn fallbacks(&mut self) {
        let after = self.asm.label();
        self.asm.jump_to_label(after);
        self.asm.bytes(&self.builder.fallbacks(self.asm.offset()).unwrap());
        self.asm.bind(after);
    }

    fn bind(&mut self, label: Label) {
        self.builder.bind(label, self.asm.offset());
    }

    /// Ends the function with a return.
    fn finish(mut self) -> Result<BuiltCode, Error> {
        self.asm.leave();
        self.builder.finish(&self.asm.finish())
    }
}

/// A function that is just a slot for `site`, after this many no-ops.
fn slot_function(site: &Site, options: &SlotOptions, nops: usize) -> BuiltCode {
    let mut jit = Jit::new(site.family().engine());
    jit.asm.nops(nops);
    jit.slot(site, options);
    jit.finish().unwrap()
}

/// Calls a function that suits `receiver`, as each in these tests does those that it is given.
fn run(code: &BuiltCode, receiver: u64) -> u64 {
    // SAFETY: the function is a `Method`, and a family that loads its key is only given objects.
    unsafe { code.start().cast::<Method>()(receiver, 0) }
}
