//! A baseline JIT: when to compile, and the ways between compiled code and the runtime.

mod compiler;
pub mod masm;

use rustc_hash::FxHashMap;

use self::masm::{
    ARGUMENT, FRAME, Installed, Label, MAX_INSTRUCTIONS, Masm, Mem, NOT_OBJECT, NUMBER_TAG,
    RECEIVER, SPARE, TEMP, VM,
};
use crate::bytecode::{Entries, Op};
use crate::dispatch::{Dispatch, Routines, Target, prefer_compiled};
use crate::heap::value::{self, Value};
use crate::vm::{Code, Frame, Position, Vm};

pub struct Jit<D: Dispatch> {
    routines: Routines,
    enter: usize,
    overflow: usize,
    /// All compiled code, which lasts as long as the VM.
    installed: Vec<Installed>,
    /// By return address.
    positions: FxHashMap<usize, Position<D>>,
    /// By the address of the loop's first instruction.
    loop_entries: FxHashMap<*const Op<D::Site>, usize>,
}

impl<D: Dispatch> Default for Jit<D> {
    fn default() -> Self {
        Jit {
            routines: Routines::ABSENT,
            enter: 0,
            overflow: 0,
            installed: Vec::new(),
            positions: FxHashMap::default(),
            loop_entries: FxHashMap::default(),
        }
    }
}

impl<D: Dispatch> Vm<D> {
    /// Makes the routines that all compiled code shares. The VM must not move afterwards.
    pub fn start_jit(&mut self) {
        let mut masm = Masm::new(&raw const *self as usize, self.dispatch.code_builder());
        let enter = emit_enter(&mut masm);
        let interpret = emit_exit(&mut masm, Self::on_interpret as *const (), ARGUMENT);
        let construct = emit_exit(&mut masm, Self::on_construct as *const (), ARGUMENT);
        let slow = emit_exit(&mut masm, Self::on_slow_path as *const (), FRAME);
        let overflow = emit_exit(&mut masm, Self::on_overflow as *const (), ARGUMENT);
        let code = self.install(masm);
        let at = |label| code.address(label);
        self.jit.enter = at(enter);
        self.jit.overflow = at(overflow);
        self.jit.routines =
            Routines { interpret: at(interpret), construct: at(construct), slow: at(slow) };
        self.jit.installed.push(code);
        self.dispatch
            .start_jit(self.jit.routines)
            .unwrap_or_else(|cause| self.cannot_compile(&cause));
    }

    /// Where to enter the function, at its start or at a loop's. `None` if it is too long to compile.
    #[cold]
    pub fn compiled_entry(&mut self, function: Code<D>, at_loop: Option<u32>) -> Option<usize> {
        if function.entries.get().is_none() && function.code.len() <= MAX_INSTRUCTIONS {
            self.compile(function);
        }
        let entries = function.entries.get()?;
        Some(at_loop.map_or(entries.call, |index| {
            self.jit.loop_entries[&&raw const function.code[index as usize]]
        }))
    }

    fn compile(&mut self, function: Code<D>) {
        // Compiled code assigns with no check of whether anything was assumed.
        for op in &function.code {
            if let Op::SetGlobal { name, .. } = op {
                self.make_variable(*name);
            }
        }
        let compiler::Compiled { masm, call, construct, loops } = compiler::compile(self, function);
        let code = self.install(masm);
        let at = |label| code.address(label);
        function.entries.set(Some(Entries { call: at(call), construct: at(construct) }));
        for (address, index) in code.return_addresses() {
            self.jit.positions.insert(address, (function, index));
        }
        for (index, entry) in loops {
            self.jit.loop_entries.insert(&function.code[index], at(entry));
        }
        self.jit.installed.push(code);
    }

    /// Compiles a hot function that the current site has called, and has the site go straight there.
    ///
    /// # Safety
    /// The target's closure is live, and is of this function.
    pub unsafe fn promote(&mut self, function: Code<D>, target: Target) {
        if self.compiled_entry(function, None).is_some()
            && let Op::Call { site, .. } = &self.position.0.code[self.position.1]
        {
            // SAFETY: the caller's promise.
            self.dispatch.replace(site, target, unsafe { prefer_compiled(self.program, target) });
        }
    }

    fn install(&mut self, masm: Masm) -> Installed {
        masm.install().unwrap_or_else(|cause| self.cannot_compile(&cause.to_string()))
    }

    fn cannot_compile(&mut self, cause: &str) -> ! {
        self.fail(&format!("Cannot compile: {cause}."))
    }

    /// Runs compiled code.
    ///
    /// # Safety
    /// As for `Vm::call`, and `entry` is the closure's, or that of the loop that the frame has reached.
    pub unsafe fn enter(&mut self, entry: usize, closure: Value, frame: Frame) -> Value {
        type Enter<D> = unsafe extern "C" fn(*mut Vm<D>, Frame, Value, usize) -> Value;
        // SAFETY: that is what `emit_enter` made.
        unsafe {
            std::mem::transmute::<usize, Enter<D>>(self.jit.enter)(self, frame, closure, entry)
        }
    }

    /// Where the caller was not compiled code, it has set the position itself.
    fn locate(&mut self, return_address: usize) {
        self.position = *self.jit.positions.get(&return_address).unwrap_or(&self.position);
    }

    unsafe extern "C" fn on_interpret(
        &mut self,
        frame: Frame,
        closure: Value,
        from: usize,
    ) -> Value {
        self.locate(from);
        // SAFETY: compiled code keeps its frames as the interpreter does.
        unsafe { self.call_from_site(closure, false, frame) }
    }

    unsafe extern "C" fn on_construct(
        &mut self,
        frame: Frame,
        closure: Value,
        from: usize,
    ) -> Value {
        self.locate(from);
        // SAFETY: as for `on_interpret`.
        unsafe { self.call_from_site(closure, true, frame) }
    }

    unsafe extern "C" fn on_slow_path(&mut self, frame: Frame, _: Value, from: usize) -> Value {
        // SAFETY: as for `on_interpret`.
        unsafe { self.slow_path(self.jit.positions[&from], frame) }
    }

    extern "C" fn on_overflow(&mut self, _: Frame, _: Value, from: usize) -> Value {
        self.locate(from);
        self.overflow()
    }
}

/// A C function of the VM, a frame, a closure and an entry, which sets the fixed registers.
fn emit_enter(masm: &mut Masm) -> Label {
    let entry = masm.entry();
    masm.push_frame();
    masm.push_pair(VM, SPARE);
    masm.push_pair(NUMBER_TAG, NOT_OBJECT);
    masm.copy(VM, RECEIVER);
    masm.constant(NUMBER_TAG, value::NUMBER_TAG);
    masm.constant(NOT_OBJECT, value::NOT_OBJECT);
    masm.load(RECEIVER, Mem(ARGUMENT, 0));
    masm.call_register(TEMP);
    masm.pop_pair(NUMBER_TAG, NOT_OBJECT);
    masm.pop_pair(VM, SPARE);
    masm.pop_frame();
    masm.return_to_rust();
    entry
}

/// A callee that passes `function` the VM, `frame`, `DATA` and its return address.
fn emit_exit(masm: &mut Masm, function: *const (), frame: masm::Register) -> Label {
    let entry = masm.entry();
    masm.return_address(TEMP);
    masm.push_frame();
    masm.copy(RECEIVER, VM);
    masm.copy(ARGUMENT, frame);
    masm.call_rust(function);
    masm.pop_frame();
    masm.ret();
    entry
}
