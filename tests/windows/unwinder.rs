//! The system's unwinder, and tables that tell it of the tests' generated functions.

use std::ptr::null_mut;

use picache::{Code, CodePtr, Engine};
use picache_testkit::asm::{ENTER, Forwarder};
use picache_testkit::foreign::ForeignCode;
use picache_testkit::port::{Port, Way};
use windows_sys::Win32::System::Diagnostics::Debug::{
    CONTEXT, IMAGE_RUNTIME_FUNCTION_ENTRY, IMAGE_RUNTIME_FUNCTION_ENTRY_0, RtlAddFunctionTable,
    RtlDeleteFunctionTable, RtlLookupFunctionEntry, RtlVirtualUnwind, UNW_FLAG_NHANDLER,
};

/// The numbers of `rbx`, `rbp`, `rsi`, `rdi` and `r12` to `r15`.
pub const CALLEE_SAVED: [u8; 8] = [3, 5, 6, 7, 12, 13, 14, 15];

/// A thread's registers, aligned as the system needs.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
pub struct Context(pub CONTEXT);

impl Context {
    pub fn register(&self, number: u8) -> u64 {
        let it = &self.0;
        let low = [it.Rax, it.Rcx, it.Rdx, it.Rbx, it.Rsp, it.Rbp, it.Rsi, it.Rdi];
        let high = [it.R8, it.R9, it.R10, it.R11, it.R12, it.R13, it.R14, it.R15];
        [low, high][usize::from(number / 8)][usize::from(number % 8)]
    }

    /// `xmm6` to `xmm15`.
    pub fn callee_saved_vectors(&self) -> [(u64, i64); 10] {
        // SAFETY: both halves of the union are plain numbers.
        let all = unsafe { self.0.Anonymous.FltSave.XmmRegisters };
        std::array::from_fn(|index| (all[6 + index].Low, all[6 + index].High))
    }

    /// Becomes the caller's context.
    ///
    /// # Safety
    /// The frame is on this thread's stack.
    pub unsafe fn unwind(&mut self) {
        let (context, mut base, mut data, mut frame) = (&mut self.0, 0, null_mut(), 0);
        // SAFETY: each pointer is to a place for an answer, and the caller vouches for the stack.
        unsafe {
            let (pc, kind) = (context.Rip, UNW_FLAG_NHANDLER);
            let entry = RtlLookupFunctionEntry(pc, &mut base, null_mut());
            if entry.is_null() {
                (context.Rip, context.Rsp) = (*(context.Rsp as *const u64), context.Rsp + 8);
            } else {
                RtlVirtualUnwind(kind, base, pc, entry, context, &mut data, &mut frame, null_mut());
            }
        }
    }
}

/// For a function that starts with a landing pad and [`ENTER`], registered as a JIT would.
pub struct FunctionTable {
    entry: Box<IMAGE_RUNTIME_FUNCTION_ENTRY>,
    _info: ForeignCode,
}

impl FunctionTable {
    pub fn register(engine: &Engine, function: CodePtr, len: usize) -> FunctionTable {
        // The description must lie less than 4 GiB above the function.
        let start = function.as_ptr() as usize;
        let places = (start.next_multiple_of(1 << 16)..).step_by(1 << 20);
        let info = places.take(4000).find_map(|at| ForeignCode::at(at, 8)).expect("a free page");
        // Version 1, and one step of prologue: `UWOP_ALLOC_SMALL` of 8 × 4 + 8 bytes.
        let prologue = (Code::landing_pad().len() + ENTER.len()) as u8;
        info.write(engine, 0, &[1, prologue, 1, 0, prologue, 4 << 4 | 2, 0, 0]);
        let entry = Box::new(IMAGE_RUNTIME_FUNCTION_ENTRY {
            BeginAddress: 0,
            EndAddress: len as u32,
            Anonymous: IMAGE_RUNTIME_FUNCTION_ENTRY_0 {
                UnwindData: (info.address(0) as usize - start) as u32,
            },
        });
        // SAFETY: the table is well formed, and is deleted before it is freed.
        assert!(unsafe { RtlAddFunctionTable(&*entry, 1, start as u64) });
        FunctionTable { entry, _info: info }
    }

    /// `None` if the way has no frame, and so needs no table.
    pub fn for_port(port: &Port<'_>, way: Way) -> Option<FunctionTable> {
        let forwarder = match way {
            Way::Attached | Way::Foreign => Forwarder::aligned(),
            Way::Unaligned => Forwarder::unaligned(),
            _ => return None,
        };
        let engine = port.site.family().engine();
        Some(FunctionTable::register(engine, port.function?, forwarder.bytes.len()))
    }
}

impl Drop for FunctionTable {
    fn drop(&mut self) {
        // SAFETY: `register` added it.
        unsafe { RtlDeleteFunctionTable(&*self.entry) };
    }
}
