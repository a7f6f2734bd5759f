//! Runs a call one instruction at a time, and checks Windows' rules at each.

use std::arch::{asm, naked_asm};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Once;

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use picache::CodePtr;
use picache_testkit::gates::Inlined;
use picache_testkit::port::Method;
use windows_sys::Win32::Foundation::{EXCEPTION_ILLEGAL_INSTRUCTION, EXCEPTION_SINGLE_STEP};
use windows_sys::Win32::System::Diagnostics::Debug::{
    AddVectoredExceptionHandler, CONTEXT, EXCEPTION_CONTINUE_EXECUTION, EXCEPTION_CONTINUE_SEARCH,
    EXCEPTION_POINTERS,
};

use crate::unwinder::{CALLEE_SAVED, Context};

const TRAP_FLAG: u32 = 0x100;
/// An address less than this below the stack pointer is taken to be on the stack.
const STACK_BYTES: u64 = 1 << 16;

/// What a stepped call did.
#[derive(Debug, Default)]
pub struct Trace {
    pub result: u64,
    /// Each rule that was broken, and where.
    pub faults: Vec<String>,
    /// The address of each instruction, but those of the Rust code that a miss runs.
    pub addresses: Vec<u64>,
    pub misses: usize,
    /// The offsets from the stack pointer that were accessed before any miss.
    pub stack_offsets: BTreeSet<u64>,
}

#[derive(Default)]
struct Stepper {
    function: u64,
    /// The end of the function's inline slot if that may call, and otherwise zero.
    slot_end: u64,
    /// As the function must leave it. `None` until the function is reached.
    caller: Option<Context>,
    previous: Instruction,
    /// Where the trampoline goes on, while Rust runs at full speed.
    after_miss: u64,
    trace: Trace,
}

thread_local! {
    static STEPPER: RefCell<Option<Stepper>> = const { RefCell::new(None) };
}

/// # Safety
/// `function` is a [`Method`] that the arguments suit.
pub unsafe fn step_through(function: CodePtr, receiver: u64, argument: u64) -> Trace {
    let stepper = Stepper { function: function.addr() as u64, ..Stepper::default() };
    // SAFETY: the caller's promise is the same.
    unsafe { run(stepper, function, receiver, argument) }
}

/// As [`step_through`], for a function whose inline slot may call. Its callee is stepped too.
///
/// # Safety
/// As for [`step_through`].
pub unsafe fn step_through_slot(code: &Inlined, receiver: u64, argument: u64) -> Trace {
    let function = code.start.addr() as u64;
    let slot_end = function + code.layout.slot.end as u64;
    // SAFETY: the caller's promise is the same.
    unsafe {
        run(Stepper { function, slot_end, ..Stepper::default() }, code.start, receiver, argument)
    }
}

/// # Safety
/// As for [`step_through`].
unsafe fn run(stepper: Stepper, function: CodePtr, receiver: u64, argument: u64) -> Trace {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler takes only the exceptions that this module causes.
    HANDLER.call_once(|| _ = unsafe { AddVectoredExceptionHandler(1, Some(on_exception)) });
    STEPPER.set(Some(stepper));
    // SAFETY: the caller vouches for the call, and the handler clears the flag when that returns.
    let result = unsafe {
        let function: Method = function.cast();
        asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG);
        function(receiver, argument)
    };
    Trace { result, ..STEPPER.take().unwrap().trace }
}

/// A miss's Rust code returns here.
#[unsafe(naked)]
extern "C" fn step_again() {
    naked_asm!("ud2")
}

unsafe extern "system" fn on_exception(exception: *mut EXCEPTION_POINTERS) -> i32 {
    // SAFETY: the system passes valid records.
    let (code, context) = unsafe {
        ((*(*exception).ExceptionRecord).ExceptionCode, &mut *(*exception).ContextRecord)
    };
    let is_back =
        code == EXCEPTION_ILLEGAL_INSTRUCTION && context.Rip == step_again as *const () as u64;
    if code != EXCEPTION_SINGLE_STEP && !is_back {
        return EXCEPTION_CONTINUE_SEARCH;
    }
    STEPPER.with_borrow_mut(|stepper| {
        let stepper = stepper.as_mut().expect("only a stepper sets the trap flag");
        if is_back {
            context.Rip = stepper.after_miss;
        }
        // SAFETY: the thread is stopped there.
        let goes_on = unsafe { stepper.step(context) };
        context.EFlags = context.EFlags & !TRAP_FLAG | if goes_on { TRAP_FLAG } else { 0 };
    });
    EXCEPTION_CONTINUE_EXECUTION
}

impl Stepper {
    /// Returns whether to stop at the next instruction too.
    unsafe fn step(&mut self, context: &CONTEXT) -> bool {
        let (now, top) = (Context(*context), context.Rsp as *mut u64);
        if self.caller.is_none() && context.Rip == self.function {
            // SAFETY: a function has just been called.
            let (return_address, stack) = (unsafe { *top }, context.Rsp + 8);
            self.caller = Some(Context(CONTEXT { Rip: return_address, Rsp: stack, ..*context }));
        }
        let Some(caller) = self.caller else { return true };
        // SAFETY: the frames are this thread's.
        unsafe { self.check_unwinding(now, &caller) };
        if context.Rip == caller.0.Rip {
            return false;
        }
        // Only the trampoline and a slot make an indirect call.
        let previous = std::mem::take(&mut self.previous);
        if previous.code() == Code::Call_rm64 && previous.next_ip() != self.slot_end {
            self.trace.misses += 1;
            // SAFETY: that call has just pushed its return address.
            self.after_miss = unsafe { top.replace(step_again as *const () as u64) };
            return false;
        }
        // SAFETY: the instruction is about to run, and no test's code ends where its mapping does.
        let bytes = unsafe { *(context.Rip as *const [u8; 15]) };
        self.previous = Decoder::with_ip(64, &bytes, context.Rip, DecoderOptions::NONE).decode();
        self.trace.addresses.push(context.Rip);
        self.check_access(&now, self.previous);
        true
    }

    /// An exception here must find the caller's registers. For a stub, which has no table, that holds
    /// only if it has changed neither `rsp` nor a callee-saved register.
    unsafe fn check_unwinding(&mut self, mut context: Context, caller: &Context) {
        let pc = context.0.Rip;
        while context.0.Rsp < caller.0.Rsp {
            // SAFETY: the caller's promise is the same.
            unsafe { context.unwind() };
        }
        let kept = |it: &Context| {
            let integers = CALLEE_SAVED.map(|number| it.register(number));
            (it.0.Rip, it.0.Rsp, integers, it.callee_saved_vectors())
        };
        if kept(&context) != kept(caller) {
            let (found, wanted) = (kept(&context), kept(caller));
            self.trace.faults.push(format!("{pc:#x} unwinds to {found:x?}, not {wanted:x?}"));
        }
    }

    fn check_access(&mut self, context: &Context, instruction: Instruction) {
        let value = |register: Register, _, _| {
            let is_general = (Register::RAX..=Register::R15).contains(&register);
            Some(if is_general {
                context.register(register as u8 - Register::RAX as u8)
            } else {
                0
            })
        };
        let mut operands = 0..instruction.op_count();
        let address = operands
            .find(|&operand| instruction.op_kind(operand) == OpKind::Memory)
            .filter(|_| !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop))
            .and_then(|operand| instruction.virtual_address(operand, 0, value));
        let (Some(address), stack) = (address, context.0.Rsp) else { return };
        if (stack - STACK_BYTES..stack).contains(&address) {
            let (pc, depth) = (instruction.ip(), stack - address);
            self.trace
                .faults
                .push(format!("{pc:#x} touches {depth} bytes below the stack pointer"));
        } else if instruction.memory_base() == Register::RSP && self.trace.misses == 0 {
            self.trace.stack_offsets.insert(address - stack);
        }
    }
}
