//! Step 8 of a miss: telling the trampoline how to go on with the call.
//!
//! The trampoline reloads every register from the frame, and then jumps to the frame's `resume`.

use crate::arch::Frame;
use crate::arch::host::abi;
use crate::host_memory::HostMemory;
use crate::os::cpu;
use crate::stubs::action::{Action, ActionKind};
use crate::stubs::plan::{Layout, OperandSource};
use crate::stubs::run;

/// Sets up `frame` so that the trampoline carries out `action`.
///
/// # Panics
/// If the action's handler is another family's. The call has nowhere to go, so this counts as a
/// panic of the resolver's.
#[inline]
pub fn prepare(layout: &Layout, action: Action, frame: &mut Frame) {
    match action.kind() {
        ActionKind::Call(callee) => frame.resume = callee.0,
        ActionKind::CallWith(callee, data) => {
            frame.registers[usize::from(layout.registers.data)] = data;
            frame.resume = callee.0;
        }
        _ => prepare_for_handler(layout, action, frame),
    }
}

fn prepare_for_handler(layout: &Layout, action: Action, frame: &mut Frame) {
    let handler = layout.handlers.find(action.handler);
    let (program, code) =
        handler.expect("picache: a resolver answered with another family's handler");
    if program.touches_memory() {
        // A load or store may fault, and a VM's signal handler expects that only in generated code.
        // So the call goes on to the handler's own code, with the operands in scratch registers.
        let handover = abi::hand_over(&layout.registers, action);
        for (register, value) in handover.registers.into_iter().flatten() {
            frame.registers[usize::from(register)] = value;
        }
        frame.key = handover.spilled;
        frame.resume = code.get(OperandSource::ByMiss);
    } else {
        // The handler only computes, so it is run here, on the saved registers.
        let saved = |register| frame.registers[usize::from(register)];
        // SAFETY: the program makes no load or store.
        let outcome = run::run(layout, program, action, saved, &unsafe { HostMemory::new() });
        for (output, value) in outcome.outputs() {
            frame.registers[usize::from(layout.registers.of(output))] = value;
        }
        frame.resume = outcome.target.unwrap_or_else(cpu::returner);
    }
}
