//! The model's processor. It follows one call from routine to routine, and the evaluator stands in
//! for each stub's machine code.

use std::rc::Rc;

use crate::address::CodePtr;
use crate::arch::host::abi;
use crate::arch::host::site::{self, BRANCH_BYTES, THUNK_ORIGIN};
use crate::arch::{Branch, Frame};
use crate::family::FamilyCore;
use crate::host_memory::HostMemory;
use crate::miss;
use crate::os::cpu::returner;
use crate::os::host::explore::{choose, order_any_table, order_table, step, with_memory};
use crate::os::host::memory::{Fetched, OwnedColdStub, OwnedRoutine, OwnedStub, Stage};
use crate::stubs::action::Action;
use crate::stubs::eval::{self, Keyed};
use crate::stubs::plan::{Layout, OperandSource, OriginSource, Otherwise, Plan};
use crate::stubs::run;
use crate::stubs::slot;
use crate::stubs::table::{Payload, Probe};
use crate::sync::Ordering;

/// Fails the model, because a thread came to `address` and could not run what it `found` there.
fn fault(address: u64, found: &Fetched) -> ! {
    match found {
        Fetched::Trap => {
            panic!("a thread ran a trap at {address:#x}: freed, unflushed or unpublished code")
        }
        _ => panic!("a thread ran the wrong kind of code at {address:#x}: {found:x?}"),
    }
}

/// Whether `address` is in the model's code memory.
fn is_mapped(address: u64) -> bool {
    with_memory(|memory| memory.mapped.contains(&address))
}

/// Fetches the code at `address`, which may be as stale as `floor` allows.
///
/// A patch counts here as just more of the VM's code. [`follow`] chooses which patch a branch
/// holds.
fn fetch(address: u64, floor: Stage) -> Fetched {
    let mut versions = with_memory(|memory| memory.fetchable(address, floor));
    // Miss entries and handlers' code live as long as their family. It does not matter when they
    // are fetched, so loom is spared a step.
    let lives_with_family = |version: &Fetched| {
        let routine = version.routine_at(address);
        matches!(routine, Some(OwnedRoutine::MissEntry { .. } | OwnedRoutine::Handler(_)))
    };
    if !versions.iter().all(lives_with_family) {
        versions = step(|memory| memory.fetchable(address, floor));
    }
    choose(versions.into_iter().map(|version| match version {
        Fetched::Patch(_) | Fetched::OpenSlot { .. } => Fetched::VmCode,
        other => other,
    }))
}

/// Where the patch point that ends at `origin` goes. This makes no step of its own, since it is
/// part of the fetch that found the instruction.
fn follow(origin: u64) -> u64 {
    match choose(with_memory(|memory| memory.fetchable(origin - 4, Stage::Settled))) {
        Fetched::Patch(patch) => site::target(patch, origin),
        Fetched::VmCode => panic!("the branch before {origin:#x} is not attached and published"),
        other => fault(origin - 4, &other),
    }
}

/// The registers of a call on its way to its action.
struct CallInFlight<'a> {
    arguments: &'a [u64],
    /// The return address, which the model knows only for an attached call.
    return_address: Option<u64>,
    /// The origin that a thunk or a tail call has left in its scratch register.
    origin_register: Option<u64>,
}

/// Calls the entry or attached branch at `start`, and returns the action that it ends in.
///
/// # Safety
/// The engine outlives the call, and the receiver is as its family describes.
pub unsafe fn execute(start: u64, arguments: &[u64]) -> Action {
    let mut call = CallInFlight::new(arguments);
    let mut next = match fetch(start, Stage::Settled) {
        Fetched::VmCode => call.follow_branch(start),
        thunk if thunk.routine_at(start) == Some(&OwnedRoutine::Thunk) => call.follow_thunk(start),
        other => fault(start, &other),
    };
    // A bound site's patch point goes straight to its callee, which may be anywhere.
    while is_mapped(next) {
        let address = next;
        let code = fetch(address, Stage::Flushed);
        next = match code.routine_at(address) {
            Some(OwnedRoutine::Thunk) => call.follow_thunk(address),
            Some(OwnedRoutine::Stub(stub)) => {
                // Other threads can run before and between the loads from a table, so the stub is
                // checked both before and after it runs.
                let check_intact = || {
                    let now = with_memory(|memory| memory.newest(address));
                    assert!(now == code, "the stub at {address:#x} was freed while it ran");
                };
                order_table(&stub.tables, Ordering::Acquire);
                check_intact();
                // SAFETY: the engine is alive, the receiver is as its family describes, and the
                // stub has just been found intact.
                let action = unsafe { call.run_stub(stub) };
                check_intact();
                match action {
                    Some(action) => return arrive(action, Stage::Settled),
                    None => stub.miss,
                }
            }
            Some(&OwnedRoutine::ColdStub(stub)) => {
                order_any_table(Ordering::Acquire);
                // SAFETY: the engine is alive, and the receiver is as its family describes.
                match unsafe { call.run_cold_stub(stub) } {
                    Some(action) => return arrive(action, Stage::Settled),
                    None => stub.miss,
                }
            }
            Some(&OwnedRoutine::MissEntry { origin, context }) => {
                // SAFETY: the engine is alive, the receiver is as its family describes, and the
                // context comes from a miss entry.
                let action = unsafe { call.run_miss(origin, context) };
                // The trampoline discards what its own core had fetched
                // (rule `barrier-before-pointer`).
                return arrive(action, Stage::Flushed);
            }
            None if code == Fetched::VmCode => break,
            _ => fault(address, &code),
        };
    }
    Action::call(CodePtr(next))
}

/// Returns `action`, after checking that each of its callees that is in code memory is there to be
/// run. A callee may be another site's entry.
fn arrive(action: Action, floor: Stage) -> Action {
    for callee in action.codes().filter(|&callee| is_mapped(callee)) {
        let code = fetch(callee, floor);
        if code != Fetched::VmCode && code.routine_at(callee) != Some(&OwnedRoutine::Thunk) {
            fault(callee, &code);
        }
    }
    action
}

/// Checks that `address` has the code of a handler that takes its operands from `source`.
fn arrive_at_handler(address: u64, source: OperandSource, floor: Stage) {
    let code = fetch(address, floor);
    if code.routine_at(address) != Some(&OwnedRoutine::Handler(source)) {
        fault(address, &code);
    }
}

/// From a mixed table, any action but a plain call goes through its handler's own code. Checks that
/// this is there to be run.
fn arrive_at_record(layout: &Layout, tables: &[Probe], action: Action) {
    if tables.iter().any(|table| table.payload == Payload::Mixed) {
        arrive_from_mixed_table(layout, action);
    }
}

fn arrive_from_mixed_table(layout: &Layout, action: Action) {
    if action.callee().is_none() {
        let (_, entries) = layout.handlers.get(action.handler);
        let entry = entries.get(OperandSource::InRecord);
        arrive_at_handler(entry, OperandSource::InRecord, Stage::Settled);
    }
}

/// The layout of the family that a miss entry's `context` names.
///
/// # Safety
/// `context` is a miss entry's, and its engine outlives `'a`.
unsafe fn layout<'a>(context: u64) -> &'a Layout {
    // SAFETY: a context is a family's core, which the engine keeps alive.
    unsafe { (*(context as *const FamilyCore)).layout() }
}

impl<'a> CallInFlight<'a> {
    fn new(arguments: &'a [u64]) -> CallInFlight<'a> {
        CallInFlight { arguments, return_address: None, origin_register: None }
    }

    /// Follows the attached call or jump at `address` in the VM's code, and returns its target.
    fn follow_branch(&mut self, address: u64) -> u64 {
        let mut bytes = [0; BRANCH_BYTES];
        with_memory(|memory| memory.read(address, &mut bytes));
        let Some(branch) = site::decode(&bytes) else { return self.follow_tail_call(address) };
        let end = address + BRANCH_BYTES as u64;
        if branch == Branch::Call {
            self.return_address = Some(end);
        }
        follow(end)
    }

    /// Follows a tail call: a load of its origin into any register, and then a jump.
    fn follow_tail_call(&mut self, address: u64) -> u64 {
        let mut found = site::origin_load(0);
        with_memory(|memory| memory.read(address, &mut found));
        let is_a_load =
            (0..abi::LINUX.names.len() as u8).any(|register| site::origin_load(register) == found);
        assert!(is_a_load, "no branch at {address:#x}");
        let origin = address + (found.len() + BRANCH_BYTES) as u64;
        self.origin_register = Some(origin);
        follow(origin)
    }

    /// Follows the thunk at `address`, which loads its origin and jumps.
    fn follow_thunk(&mut self, address: u64) -> u64 {
        let origin = address + THUNK_ORIGIN as u64;
        self.origin_register = Some(origin);
        follow(origin)
    }

    /// Computes the call's keys from its arguments.
    ///
    /// # Safety
    /// The receiver is as `layout` describes.
    unsafe fn load_keys(&self, layout: &Layout) -> Keyed {
        let registers = layout.registers.arguments.len();
        assert!(self.arguments.len() <= registers, "only {registers} arguments fit in registers");
        let argument = |index: usize| self.arguments.get(index).copied().unwrap_or(0);
        // SAFETY: only the keys' loads are made, and the receiver has what they read.
        eval::keys(layout, argument, &unsafe { HostMemory::new() })
    }

    /// Evaluates a stub. Returns its action, or `None` if it misses.
    ///
    /// # Safety
    /// As for [`execute`], and the stub has not been freed.
    unsafe fn run_stub(&self, stub: &OwnedStub) -> Option<Action> {
        // SAFETY: a stub has the context of its miss entry, and the engine outlives the call.
        let layout = unsafe { layout(stub.context) };
        let is_bound = stub.cases.is_empty() && matches!(stub.otherwise, Otherwise::Action(_));
        let receiver = if is_bound {
            // The stub of a bound site never looks at the receiver.
            Keyed { key: 0.into(), has_class: false }
        } else {
            // SAFETY: the receiver is as its family describes.
            unsafe { self.load_keys(layout) }
        };

        let plan =
            Plan { cases: &stub.cases, otherwise: stub.otherwise, remainder: stub.remainder };
        // SAFETY: the receiver's class and tables are as its family describes. The stub has not
        // been freed, so neither have its own tables and counters.
        let memory = unsafe { HostMemory::new() };
        let action = eval::dispatch(layout, plan, &stub.tables, receiver, &memory)?;

        arrive_at_record(layout, &stub.tables, action);
        Some(action)
    }

    /// Evaluates a cold stub. Returns its action, or `None` if it misses.
    ///
    /// # Safety
    /// As for [`execute`].
    unsafe fn run_cold_stub(&self, stub: OwnedColdStub) -> Option<Action> {
        // SAFETY: a stub has the context of its miss entry, and the engine outlives the call.
        let layout = unsafe { layout(stub.context) };
        // SAFETY: the receiver is as its family describes.
        let receiver = unsafe { self.load_keys(layout) };
        // SAFETY: a cold case is freed only after a grace period, unless a mutant does so, and then
        // the tests' allocator has poisoned it.
        let memory = unsafe { HostMemory::new() };
        let action = stub.table.find(self.origin(stub.origin), receiver.key, &memory)?;
        arrive_from_mixed_table(layout, action);
        Some(action)
    }

    /// The call's origin, for a routine that expects it in `source`.
    fn origin(&self, source: OriginSource) -> u64 {
        let origin = match source {
            OriginSource::ReturnAddress => self.return_address,
            OriginSource::Register => self.origin_register,
        };
        origin.expect("a call reached the code for another kind of patch point")
    }

    /// Does the work of a miss entry and the trampoline.
    ///
    /// # Safety
    /// As for [`execute`], and `context` is a miss entry's.
    unsafe fn run_miss(&self, origin: OriginSource, context: u64) -> Action {
        // SAFETY: the context is a miss entry's, and the engine outlives the call.
        let layout = unsafe { layout(context) };
        // SAFETY: the receiver is as its family describes.
        let receiver = unsafe { self.load_keys(layout) };
        let mut frame = Frame {
            registers: [0; _],
            context,
            origin: self.origin(origin),
            key: receiver.key.first,
            return_address: self.return_address.unwrap_or(0),
            caller_stack: 0,
            resume: 0,
        };
        for (&register, &argument) in layout.registers.arguments.iter().zip(self.arguments) {
            frame.registers[usize::from(register)] = argument;
        }
        let before = frame.registers;
        // SAFETY: the frame is filled in as the trampoline would.
        let answer = unsafe { miss::serve_call(&mut frame) };
        assert!(
            carries_out(layout, answer, &before, &frame),
            "the trampoline would not carry out {answer:x?}"
        );
        answer
    }
}

/// Whether the trampoline would carry out `answer` by restoring `frame`. `before` has the registers
/// as they were when the call missed.
fn carries_out(layout: &Layout, answer: Action, before: &[u64], frame: &Frame) -> bool {
    let holds = |register: u8, value: u64| frame.registers[usize::from(register)] == value;
    let (program, entries) = layout.handlers.get(answer.handler);
    if program.touches_memory() {
        // The program may fault, so the miss leaves it to the handler's own code.
        arrive_at_handler(frame.resume, OperandSource::ByMiss, Stage::Flushed);
        let handover = abi::hand_over(&layout.registers, answer);
        let mut operands = handover.registers.into_iter().flatten();
        operands.all(|(register, value)| holds(register, value))
            && frame.resume == entries.get(OperandSource::ByMiss)
            && frame.key == handover.spilled
    } else {
        // The miss has run the program itself, and must have left its outputs in the frame.
        let register_before = |register| before[usize::from(register)];
        // SAFETY: the program makes no load or store.
        let memory = unsafe { HostMemory::new() };
        let ending = run::run(layout, program, answer, register_before, &memory);
        ending.outputs().all(|(output, value)| holds(layout.registers.of(output), value))
            && frame.resume == ending.target.unwrap_or_else(returner)
    }
}

/// What a thread finds at the gate at `address`.
fn fetch_gate(address: u64) -> Fetched {
    match choose(step(|memory| memory.fetchable(address, Stage::Settled))) {
        gate @ (Fetched::Patch(_) | Fetched::OpenSlot { .. }) => gate,
        Fetched::VmCode => panic!("the gate at {address:#x} is not attached and published"),
        other => fault(address, &other),
    }
}

/// Whether a thread at the watchpoint at `address` falls through it.
pub fn passes(address: u64) -> bool {
    fetch_gate(address) == Fetched::Patch(site::OPEN_WATCHPOINT)
}

/// Runs the inline slot whose gate is at `gate`. Returns its action, or `None` if it goes to its
/// fallback.
///
/// # Safety
/// The arguments are as `layout` describes.
pub unsafe fn execute_slot(layout: &Layout, gate: u64, arguments: &[u64]) -> Option<Action> {
    let Fetched::OpenSlot { body, len } = fetch_gate(gate) else { return None };
    // The gate is the start of a body, so the rest must be of that same body. The shortest slot has
    // no rest.
    let address = gate + BRANCH_BYTES as u64;
    let rest = (len > BRANCH_BYTES).then(|| fetch(address, Stage::Flushed));
    if let Some(rest) = &rest
        && rest.routine_at(address) != Some(&OwnedRoutine::Slot(body.clone()))
    {
        fault(address, rest);
    }

    let tables = slot::tables(&body);
    order_table(&tables, Ordering::Acquire);
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    // SAFETY: the arguments are as `layout` describes. A table is freed only after a grace period,
    // unless a mutant does so, and then the tests' allocator has poisoned it.
    let action = slot::dispatch(layout, &body, argument, &unsafe { HostMemory::new() });
    if let Some(rest) = &rest {
        let now = step(|memory| memory.newest(address));
        assert!(is_same_write(rest, &now), "the slot at {gate:#x} was rewritten while it ran");
    }
    let action = action?;
    arrive_at_record(layout, &tables, action);
    Some(arrive(action, Stage::Settled))
}

/// Whether two fetches found the very same write of a routine. Equality would not do, since not
/// even the same bytes may be written again under a running thread.
fn is_same_write(first: &Fetched, second: &Fetched) -> bool {
    match (first, second) {
        (Fetched::Routine { routine: first, .. }, Fetched::Routine { routine: second, .. }) => {
            Rc::ptr_eq(first, second)
        }
        _ => false,
    }
}
