//! A baseline compiler on Cranelift: one pass over the tree, no inlining of methods.

mod allocation;
mod arithmetic;
mod assembler;
mod emit;
mod intrinsics;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cranelift_codegen::Context;
use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::{self, ExternalName};
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{FinalizedRelocTarget, control::ControlPlane};
use cranelift_frontend::FunctionBuilderContext;
use rustc_hash::FxHashMap;

pub use assembler::Assembler;

use crate::memory::stack_position;
use crate::tree::{Function, Intrinsic, Kind, Message, Shortcut};
use crate::value::{Value, WORD, slot_offset};
use crate::vm::{fail, vm};

/// Machine code that is not yet in executable memory.
#[derive(Clone)]
pub struct Compiled {
    pub bytes: Vec<u8>,
    pub relocations: Vec<Relocation>,
}

#[derive(Clone)]
pub struct Relocation {
    pub kind: Reloc,
    pub offset: usize,
    /// What was passed to [`Assembler::import`].
    pub message: Option<Message>,
}

pub struct Jit {
    isa: OwnedTargetIsa,
    /// Kept between compilations for the sake of their buffers.
    spare_contexts: Cell<Option<Box<(Context, FunctionBuilderContext)>>>,
    /// For each arity, code that calls an address with the arguments in an array.
    invokers: RefCell<FxHashMap<usize, usize>>,
    /// The compiled functions by their addresses, with their lengths.
    functions: RefCell<BTreeMap<usize, (usize, &'static Function)>>,
    time: Cell<Duration>,
}

impl Jit {
    pub fn new() -> Result<Jit, String> {
        Ok(Jit {
            isa: host_isa(false)?,
            spare_contexts: Cell::default(),
            invokers: RefCell::default(),
            functions: RefCell::default(),
            time: Cell::default(),
        })
    }

    /// The function's machine code, compiled now if there is none yet.
    pub fn code(&self, function: &'static Function) -> usize {
        if let Some(code) = function.code.get() {
            return code;
        }
        // Cranelift lets code read its frame pointer only under a flag that would slow the rest.
        let isa = match function.kind {
            Kind::Intrinsic(Intrinsic::StackTrace, _) => host_isa(true).unwrap_or_else(|e| fail(e)),
            _ => self.isa.clone(),
        };
        let compiled = frameless(function).unwrap_or_else(|| {
            self.compile(&*isa, function.arity, |asm, arguments| match &function.kind {
                Kind::Source(source) => emit::function(asm, function, source, arguments),
                Kind::Intrinsic(which, rest) => intrinsics::emit(asm, *which, *rest, arguments),
                Kind::Native(_) => unreachable!("a native function always has code"),
            })
        });
        let code = vm().dispatch.sites.install(&compiled);
        self.functions.borrow_mut().insert(code, (compiled.bytes.len(), function));
        function.code.set(Some(code));
        code
    }

    /// Compiles a C function from `arity` words to one word.
    fn compile(
        &self,
        isa: &dyn TargetIsa,
        arity: usize,
        body: impl FnOnce(&mut Assembler, &[ir::Value]),
    ) -> Compiled {
        let (started, time_before) = (Instant::now(), self.time.get());
        let fresh = || Box::new((Context::new(), FunctionBuilderContext::new()));
        let mut contexts = self.spare_contexts.take().unwrap_or_else(fresh);
        let (context, builder_context) = &mut *contexts;
        let (mut asm, arguments) = Assembler::new(isa, &mut context.func, builder_context, arity);
        body(&mut asm, &arguments);
        let imports = asm.finish();

        let buffer = match context.compile(isa, &mut ControlPlane::default()) {
            Ok(code) => &code.buffer,
            Err(error) => fail(format!("Cranelift cannot compile a method: {:?}", error.inner)),
        };
        let relocations = buffer.relocs().iter().map(|relocation| {
            let FinalizedRelocTarget::ExternalName(ExternalName::User(name)) = relocation.target
            else {
                unreachable!("generated code refers to nothing but its imports");
            };
            let message = imports[name.as_u32() as usize];
            Relocation { kind: relocation.kind, offset: relocation.offset as usize, message }
        });
        let compiled =
            Compiled { bytes: buffer.data().to_vec(), relocations: relocations.collect() };
        context.clear();
        self.spare_contexts.set(Some(contexts));
        self.time.set(time_before + started.elapsed());
        compiled
    }

    /// Compiles a function that passes its arguments on to the code that `find` gives.
    pub fn forwarder(
        &self,
        arity: usize,
        find: impl FnOnce(&mut Assembler, ir::Value) -> ir::Value,
    ) -> Compiled {
        self.compile(&*self.isa, arity, |asm, arguments| {
            let code = find(asm, arguments[0]);
            let result = asm.call_indirect(code, arguments);
            asm.return_(result);
        })
    }

    /// Calls machine code from Rust.
    ///
    /// # Safety
    /// `code` must be that of a function for this receiver and this many arguments.
    pub unsafe fn invoke(&self, code: usize, operands: &[Value]) -> Value {
        if stack_position() < vm().stack_limit() {
            fail("stack overflow in a reflective send".into());
        }
        let arity = operands.len();
        let invoker = *self.invokers.borrow_mut().entry(arity).or_insert_with(|| {
            vm().dispatch.sites.install(&self.compile(&*self.isa, 2, |asm, arguments| {
                let load = |index| asm.load(arguments[1], (index * WORD) as i32);
                let operands: Vec<ir::Value> = (0..arity).map(load).collect();
                let result = asm.call_indirect(arguments[0], &operands);
                asm.return_(result);
            }))
        });
        // SAFETY: the invoker was compiled with this signature, and reads `arity` values.
        let invoker: extern "C" fn(usize, *const Value) -> Value =
            unsafe { std::mem::transmute(invoker) };
        invoker(code, operands.as_ptr())
    }

    pub fn function_at(&self, address: usize) -> Option<&'static Function> {
        let functions = self.functions.borrow();
        let (start, (length, function)) = functions.range(..=address).next_back()?;
        (address < start + length).then_some(function)
    }

    pub fn report(&self) -> String {
        let functions = self.functions.borrow();
        let size = functions.values().map(|(length, _)| length).sum::<usize>() >> 10;
        let milliseconds = self.time.get().as_millis();
        format!("compiled: {} functions, {size} KiB, {milliseconds} ms\n", functions.len())
    }
}

fn host_isa(frame_pointers: bool) -> Result<OwnedTargetIsa, String> {
    let mut flags = settings::builder();
    for (name, value) in [
        ("opt_level", "speed"),
        ("unwind_info", "false"),
        ("enable_verifier", &cfg!(debug_assertions).to_string()),
        ("preserve_frame_pointers", &frame_pointers.to_string()),
    ] {
        flags.set(name, value).map_err(|error| error.to_string())?;
    }
    let mut isa = cranelift_native::builder()?;
    if cfg!(target_arch = "aarch64") {
        // picache's code memory enforces landing pads where the CPU can.
        isa.enable("use_bti").map_err(|error| error.to_string())?;
    }
    isa.finish(settings::Flags::new(flags)).map_err(|error| error.to_string())
}

/// On x86-64 Cranelift gives even a getter a frame. That would handicap the data cache, which
/// calls the getters, setters and constant methods that picache answers in a stub.
fn frameless(function: &Function) -> Option<Compiled> {
    const LOAD_RESULT_FROM_RECEIVER: &[u8] = &[0x48, 0x8B, 0x87];
    const STORE_ARGUMENT_IN_RECEIVER: &[u8] = &[0x48, 0x89, 0xB7];
    const RETURN_RECEIVER: &[u8] = &[0x48, 0x89, 0xF8, 0xC3];
    const SET_RESULT: &[u8] = &[0x48, 0xB8];
    const RETURN: &[u8] = &[0xC3];
    let bytes = match function.shortcut().filter(|_| cfg!(target_arch = "x86_64"))? {
        Shortcut::Field(index) => {
            [LOAD_RESULT_FROM_RECEIVER, &slot_offset(index).to_le_bytes(), RETURN].concat()
        }
        Shortcut::SetField(index) => {
            [STORE_ARGUMENT_IN_RECEIVER, &slot_offset(index).to_le_bytes(), RETURN_RECEIVER]
                .concat()
        }
        Shortcut::Constant(value) => [SET_RESULT, &value.bits().to_le_bytes(), RETURN].concat(),
    };
    Some(Compiled { bytes, relocations: Vec::new() })
}
