//! Stack maps, source locations, traps and exception tables, checked against what the code really does.
//! Each is checked in the module's copy and in Cranelift's `Context`, for a first definition and a later
//! one.

use std::cell::RefCell;
use std::sync::Arc;

use cranelift_codegen::FinalizedMachExceptionHandler;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    BlockArg, BlockCall, ExceptionTableData, ExceptionTableItem, FuncRef, InstBuilder,
    MemFlagsData, SourceLoc,
};
use cranelift_codegen::isa::CallConv;
use cranelift_module::{FuncId, Linkage, Module};
use picache::{Action, Key};
use picache_cranelift::JITModule;

use crate::support::*;

/// What the test does when a spy is called. It is given the return address, and the caller's stack
/// pointer and frame pointer.
type Observer = Box<dyn FnMut(usize, usize, usize) -> Option<Throw>>;

/// Where to go on instead of returning: a program counter, a stack pointer and a frame pointer.
type Throw = [usize; 3];

thread_local! {
    static OBSERVER: RefCell<Option<Observer>> = const { RefCell::new(None) };
}

extern "C" fn observe(return_address: usize, frame: *const usize) -> i64 {
    // SAFETY: a frame pointer leads to the caller's, and the return address comes after that.
    let callers_frame = unsafe { *frame };
    let stack = frame as usize + 16;
    let throw =
        OBSERVER.with_borrow_mut(|it| it.as_mut().unwrap()(return_address, stack, callers_frame));
    let Some([pc, stack, frame]) = throw else { return 0 };
    // SAFETY: the frames that are left have nothing to drop, and the handler expects no register to have
    // been kept. Its first payload is 42.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov rsp, rsi", "mov rbp, rdi", "jmp rcx",
            in("rcx") pc, in("rsi") stack, in("rdi") frame, in("rax") 42, options(noreturn));
        // A return needs no landing pad.
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mov sp, x2", "mov x29, x3", "ret x4",
            in("x4") pc, in("x2") stack, in("x3") frame, in("x0") 42, options(noreturn));
    }
}

/// A module with a *spy*: a function that shows the observer its caller's frame.
fn with_spy(setup: Setup, convention: Option<CallConv>) -> (JITModule, FuncId) {
    let mut builder = setup.builder();
    builder.symbol("observe", observe as *const u8);
    let mut module = JITModule::new(builder);
    let signature = words(&module, 2);
    let host = module.declare_function("observe", Linkage::Import, &signature).unwrap();
    let mut signature = words(&module, 1);
    signature.call_conv = convention.unwrap_or(signature.call_conv);
    let spy = module.declare_function("spy", Linkage::Local, &signature).unwrap();
    define(&mut module, spy, |body, x| {
        let return_address = body.builder.ins().get_return_address(I64);
        let frame = body.builder.ins().get_frame_pointer(I64);
        let host = body.import(host);
        body.call_ref(host, &[return_address, frame]);
        x
    });
    module.finalize_definitions().unwrap();
    (module, spy)
}

/// A send whose every receiver runs the spy.
fn send_to(body: &mut Body<JITModule>, spy: FuncId) -> FuncRef {
    let pointer = body.module.get_finalized_function(spy) as usize;
    let family =
        body.module.engine().family(Key::arg(0), move |_| Action::call(pointer as *const u8));
    let signature = body.module.declarations().get_function_decl(spy).signature.clone();
    let site = Arc::new(family.build().unwrap().site(0));
    body.module.declare_send_in_func(site, &signature, body.builder.func).unwrap()
}

#[test]
fn each_call_returns_to_its_stack_map_and_source_location() {
    const CALLS: usize = 24;
    for setup in Setup::all() {
        let (mut module, spy) = with_spy(setup, None);
        let id = declare(&mut module, "f");
        for is_first in [true, false] {
            if !is_first {
                module.prepare_for_function_redefine(id).unwrap();
            }
            // Each call has one more reference live than the last. A quarter of them have none.
            let context = define(&mut module, id, |body, x| {
                let callees = [body.import(spy), send_to(body, spy), send_to(body, spy)];
                let mut live = Vec::new();
                let mut sum = x;
                for index in 0..CALLS {
                    body.builder.set_srcloc(SourceLoc::new(index as u32 + 1));
                    let result = body.call_ref(callees[index % 3], &[x]);
                    body.builder.set_srcloc(SourceLoc::new(999));
                    sum = body.builder.ins().iadd(sum, result);
                    if index >= CALLS / 4 - 1 {
                        let flags = MemFlagsData::trusted();
                        let reference = body.builder.ins().load(I64, flags, x, 8 * index as i32);
                        body.builder.declare_value_needs_stack_map(reference);
                        live.push(reference);
                    }
                }
                live.into_iter().fold(sum, |sum, it| body.builder.ins().bxor(sum, it))
            });
            module.finalize_definitions().unwrap();

            // Each call's return address, with a copy of its frame.
            let seen = std::rc::Rc::new(RefCell::new(Vec::new()));
            let frames = std::rc::Rc::clone(&seen);
            OBSERVER.set(Some(Box::new(move |return_address, stack, frame| {
                // SAFETY: the caller's frame lies between its two pointers.
                let words = unsafe {
                    std::slice::from_raw_parts(stack as *const usize, (frame - stack) / 8)
                };
                frames.borrow_mut().push((return_address, words.to_vec()));
                None
            })));
            let references = Vec::from_iter(5000..5000 + CALLS);
            unary(&module, id)(references.as_ptr() as i64);

            let definition = module.definition(id).unwrap();
            assert_eq!(is_first, definition.start() == module.get_finalized_function(id));
            let buffer = &context.compiled_code().unwrap().buffer;
            assert_eq!(seen.borrow().len(), CALLS);
            for (index, (return_address, frame)) in seen.borrow().iter().enumerate() {
                let offset = (return_address - definition.start() as usize) as u32;
                let in_context = buffer.user_stack_maps().iter().find(|(end, ..)| *end == offset);
                let map = definition.stack_map(*return_address);
                assert_eq!(map, in_context.map(|(_, _, map)| map));
                let entries = map.into_iter().flat_map(|map| map.entries());
                let mut found = Vec::from_iter(entries.map(|(_, at)| frame[at as usize / 8]));
                found.sort_unstable();
                assert_eq!(found, references[(CALLS / 4 - 1).min(index)..index], "call {index}");
                let source = definition.source_location(return_address - 1);
                assert_eq!(source, Some(SourceLoc::new(index as u32 + 1)));
            }
        }
    }
}

#[test]
fn an_exception_finds_its_handler() {
    for setup in Setup::all() {
        let (mut module, spy) = with_spy(setup, Some(CallConv::Tail));
        let id = declare(&mut module, "f");
        for (round, is_send) in [false, true, false, true, true, true].into_iter().enumerate() {
            // There a send cannot have the tail convention.
            let is_send = is_send && !cfg!(windows);
            if round > 0 {
                module.prepare_for_function_redefine(id).unwrap();
            }
            let mut context = build(&mut module, id, |body| {
                let x = body.arguments[0];
                let callee = if is_send { send_to(body, spy) } else { body.import(spy) };
                let signature = body.builder.func.dfg.ext_funcs[callee].signature;
                let [returned, caught] = [(); 2].map(|()| body.builder.create_block());
                let payload = body.builder.append_block_param(caught, I64);
                let pool = &mut body.builder.func.dfg.value_lists;
                let normal = BlockCall::new(returned, [], pool);
                let handler = BlockCall::new(caught, [BlockArg::TryCallExn(0)], pool);
                let table = ExceptionTableData::new(
                    signature,
                    normal,
                    [ExceptionTableItem::Default(handler)],
                );
                let table = body.builder.func.dfg.exception_tables.push(table);
                for _ in 0..round {
                    body.builder.ins().fence();
                }
                body.builder.ins().try_call(callee, &[x], table);
                body.builder.switch_to_block(returned);
                body.return_(x);
                body.builder.switch_to_block(caught);
                let sum = body.builder.ins().iadd(x, payload);
                body.return_(sum);
            });
            module.define_function(id, &mut context).unwrap();
            module.finalize_definitions().unwrap();

            let returns_to = std::rc::Rc::new(std::cell::Cell::new(0));
            let noted = std::rc::Rc::clone(&returns_to);
            OBSERVER.set(Some(Box::new(move |return_address, _, _| {
                noted.set(return_address);
                None
            })));
            assert_eq!(unary(&module, id)(7), 7);

            let definition = module.definition_at(returns_to.get()).unwrap();
            let call = definition.try_call(returns_to.get()).unwrap();
            assert!(context.compiled_code().unwrap().buffer.call_sites().any(|it| it == call));
            assert_eq!(definition.try_call(returns_to.get() + 1), None);
            let [FinalizedMachExceptionHandler::Default(offset)] = *call.exception_handlers else {
                panic!("{call:?}");
            };
            #[cfg(feature = "wasmtime-unwinder")]
            {
                let (start, table) =
                    module.lookup_wasmtime_exception_data(returns_to.get()).unwrap();
                let (_, mut handlers) = table.lookup_pc((returns_to.get() - start) as u32);
                assert_eq!(handlers.next().unwrap().handler_offset, offset);
            }
            let handler = definition.start() as usize + offset as usize;
            let frame_len = call.frame_offset.unwrap() as usize;
            OBSERVER
                .set(Some(Box::new(move |_, _, frame| Some([handler, frame - frame_len, frame]))));
            assert_eq!(unary(&module, id)(7), 49);
        }
    }
}

#[cfg(target_os = "linux")]
mod traps {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use cranelift_codegen::ir::{
        AbiParam, ArgumentPurpose, GlobalValueData, StackSlotData, StackSlotKind, TrapCode,
    };
    use cranelift_module::default_libcall_names;
    use picache_cranelift::JITBuilder;

    use super::*;

    static TRAPPED_AT: AtomicUsize = AtomicUsize::new(0);

    /// Notes where the trap was, and returns from the function that has it. That has made its frame, and
    /// changed no register that it must keep.
    extern "C" fn on_trap(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
        // SAFETY: the system gives a valid context, and a frame pointer leads to two words.
        unsafe {
            let machine = &mut (*context).uc_mcontext;
            #[cfg(target_arch = "x86_64")]
            let [pc, stack, frame] = machine
                .gregs
                .get_disjoint_mut(
                    [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP].map(|it| it as usize),
                )
                .unwrap();
            #[cfg(target_arch = "aarch64")]
            let [pc, stack, frame] = [&mut machine.pc, &mut machine.sp, &mut machine.regs[29]];
            TRAPPED_AT.store(*pc as usize, SeqCst);
            *stack = *frame + 16;
            [*frame, *pc] = *(*frame as *const [_; 2]);
            // A return address may have been signed in its top bits.
            *pc &= (1 << 48) - 1;
        }
    }

    extern "C" fn probe_nothing() {}

    fn check_traps(setup: Setup, frame_len: u32, probes: &str) {
        let isa = setup.isa(&[("enable_probestack", "true"), ("probestack_strategy", probes)]);
        let mut builder = JITBuilder::with_isa(isa, default_libcall_names());
        builder.engine(setup.engine()).symbol("__cranelift_probestack", probe_nothing as *const u8);
        let mut module = JITModule::new(builder);
        // The second argument is the stack's limit.
        let mut signature = words(&module, 1);
        signature.params.push(AbiParam::special(I64, ArgumentPurpose::VMContext));
        let id = module.declare_function("f", Linkage::Local, &signature).unwrap();
        for is_first in [true, false] {
            if !is_first {
                module.prepare_for_function_redefine(id).unwrap();
            }
            let context = define(&mut module, id, |body, x| {
                let limit = body.builder.create_global_value(GlobalValueData::VMContext);
                body.builder.func.stack_limit = Some(limit);
                let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, frame_len, 3);
                body.builder.create_sized_stack_slot(slot);
                body.builder.ins().trapz(x, TrapCode::unwrap_user(3));
                x
            });
            module.finalize_definitions().unwrap();
            type Limited = extern "C" fn(i64, usize) -> i64;
            // SAFETY: that is its signature.
            let function = unsafe {
                std::mem::transmute::<*const u8, Limited>(module.get_finalized_function(id))
            };

            assert_eq!(function(5, 0), 5);
            let mut traps =
                vec![(0, 0, TrapCode::unwrap_user(3)), (5, 1 << 62, TrapCode::STACK_OVERFLOW)];
            if frame_len > 32 << 10 {
                // A large frame has a second check, which allows for the frame itself.
                traps.push((
                    5,
                    &raw const signature as usize - (20 << 10),
                    TrapCode::STACK_OVERFLOW,
                ));
            }
            for (x, limit, code) in traps {
                function(x, limit);
                let pc = TRAPPED_AT.swap(0, SeqCst);
                let definition = module.definition_at(pc).unwrap();
                assert_eq!(definition.trap(pc), Some(code));
                let offset = (pc - definition.start() as usize) as u32;
                let in_context = context.compiled_code().unwrap().buffer.traps();
                assert!(in_context.iter().any(|trap| trap.offset == offset && trap.code == code));
            }
        }
    }

    #[test]
    fn a_trap_has_its_code_even_if_the_prologue_has_moved() {
        let child = in_child(|| {
            // SAFETY: a zeroed action is valid, and the handler has the signature that the flag asks for.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = on_trap as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO;
                libc::sigaction(libc::SIGILL, &action, std::ptr::null_mut());
            }
            for setup in Setup::all() {
                check_traps(setup, 64, "inline");
                check_traps(setup, 40_000, "inline");
                if cfg!(target_arch = "x86_64") {
                    check_traps(setup, 40_000, "outline");
                }
            }
        });
        assert!(child.status.success(), "{child:?}");
    }
}
