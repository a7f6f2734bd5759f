//! One call, followed from routine to routine as a processor would, with the evaluator standing in
//! for each stub.

use crate::address::CodePtr;
use std::rc::Rc;

use crate::arch::host::abi;
use crate::arch::host::site::{self, BRANCH_BYTES, THUNK_ORIGIN};
use crate::arch::{Branch, Frame};
use crate::family::FamilyCore;
use crate::host_memory::HostMemory;
use crate::miss;
use crate::os::host::explore::{choose, order_table, peek, step};
use crate::os::host::memory::{Content, Program, Stage, Stub};
use crate::os::{Host, Os};
use crate::stubs::action::Action;
use crate::stubs::eval::{self, Keyed};
use crate::stubs::plan::{Layout, OperandSource, Origin, Otherwise, Plan};
use crate::stubs::run;
use crate::stubs::table::Payload;
use crate::sync::Ordering;

fn fault(address: u64, found: &Content) -> ! {
    match found {
        Content::Trap => {
            panic!("a thread ran a trap at {address:#x}: freed, unflushed or unpublished code")
        }
        _ => panic!("a thread ran the wrong kind of code at {address:#x}: {found:x?}"),
    }
}

fn is_mapped(address: u64) -> bool {
    peek(|memory| memory.mapped.contains(&address))
}

/// The code at `address`. Which word a branch in the VM's code holds is left to `follow`.
fn fetch(address: u64, floor: Stage) -> Content {
    let mut versions = peek(|memory| memory.fetchable(address, floor));
    // These are never freed, so it does not matter when they are fetched.
    let is_lasting = |it: &Content| {
        matches!(it.program(address), Some(Program::MissEntry { .. } | Program::Handler(_)))
    };
    if !versions.iter().all(is_lasting) {
        versions = step(|memory| memory.fetchable(address, floor));
    }
    choose(versions.into_iter().map(|content| match content {
        Content::Word(_) => Content::VmCode,
        other => other,
    }))
}

/// Where the branch that ends at `origin` goes. Its instruction was fetched in this same step.
fn follow(origin: u64) -> u64 {
    match choose(peek(|memory| memory.fetchable(origin - 4, Stage::Settled))) {
        Content::Word(word) => site::target(word, origin),
        Content::VmCode => panic!("the branch before {origin:#x} is not attached and published"),
        other => fault(origin - 4, &other),
    }
}

/// The registers of a call in flight.
struct Call<'a> {
    arguments: &'a [u64],
    /// Known only for an attached call.
    return_address: Option<u64>,
    /// What a thunk or a tail call has left in its scratch register.
    thunk_origin: Option<u64>,
}

/// Calls the entry or attached branch at `start`, and returns the way out that it takes.
///
/// # Safety
/// The engine outlives the call, and the receiver is as its family describes.
pub unsafe fn execute(start: u64, arguments: &[u64]) -> Action {
    let mut call = Call { arguments, return_address: None, thunk_origin: None };
    let mut next = match fetch(start, Stage::Settled) {
        Content::VmCode => call.branch(start),
        thunk if thunk.program(start) == Some(&Program::Thunk) => call.thunk(start),
        other => fault(start, &other),
    };
    // A bound site's word goes straight to its callee, which may be anywhere.
    while is_mapped(next) {
        let (address, code) = (next, fetch(next, Stage::Flushed));
        next = match code.program(address) {
            Some(Program::Thunk) => call.thunk(address),
            Some(Program::Stub(stub)) => {
                // Other threads can run before and between the loads from a table.
                let check_intact = || {
                    let now = peek(|memory| memory.newest(address));
                    assert!(now == code, "the stub at {address:#x} was freed while it ran");
                };
                order_table(&stub.tables, Ordering::Acquire);
                check_intact();
                // SAFETY: the caller vouches for the engine and the receiver.
                let action = unsafe { call.stub(stub) };
                check_intact();
                match action {
                    Some(action) => return arrive(action, Stage::Settled),
                    None => stub.miss,
                }
            }
            Some(&Program::MissEntry { origin, context }) => {
                // SAFETY: as for a stub.
                let action = unsafe { call.miss(origin, context) };
                // The trampoline discards what its own core had fetched (rule `barrier-before-pointer`).
                return arrive(action, Stage::Flushed);
            }
            None if code == Content::VmCode => break,
            _ => fault(address, &code),
        };
    }
    Action::call(CodePtr(next))
}

/// Checks that a callee in code memory is there to be run. It may be another site's entry.
fn arrive(action: Action, floor: Stage) -> Action {
    for callee in action.codes().filter(|&callee| is_mapped(callee)) {
        let code = fetch(callee, floor);
        if code != Content::VmCode && code.program(callee) != Some(&Program::Thunk) {
            fault(callee, &code);
        }
    }
    action
}

fn arrive_at_handler(address: u64, given: OperandSource, floor: Stage) {
    let code = fetch(address, floor);
    if code.program(address) != Some(&Program::Handler(given)) {
        fault(address, &code);
    }
}

/// # Safety
/// `context` is a miss entry's, and its engine outlives `'a`.
unsafe fn layout<'a>(context: u64) -> &'a Layout {
    // SAFETY: a context is a family's core, which the engine keeps alive.
    unsafe { (*(context as *const FamilyCore)).layout() }
}

impl Call<'_> {
    fn branch(&mut self, address: u64) -> u64 {
        let mut bytes = [0; BRANCH_BYTES];
        peek(|memory| memory.read(address, &mut bytes));
        let Some(branch) = site::decode(&bytes) else { return self.tail_call(address) };
        let end = address + BRANCH_BYTES as u64;
        self.return_address = (branch == Branch::Call).then_some(end);
        follow(end)
    }

    /// Follows a jump that comes after a load of its origin, into whichever register.
    fn tail_call(&mut self, address: u64) -> u64 {
        let mut found = site::origin_load(0);
        peek(|memory| memory.read(address, &mut found));
        let is_a_load =
            (0..abi::LINUX.names.len() as u8).any(|register| site::origin_load(register) == found);
        assert!(is_a_load, "no branch at {address:#x}");
        follow(*self.thunk_origin.insert(address + (found.len() + BRANCH_BYTES) as u64))
    }

    fn thunk(&mut self, address: u64) -> u64 {
        follow(*self.thunk_origin.insert(address + THUNK_ORIGIN as u64))
    }

    /// # Safety
    /// The receiver is as `layout` describes.
    unsafe fn key(&self, layout: &Layout) -> Keyed {
        let registers = layout.registers.arguments.len();
        assert!(self.arguments.len() <= registers, "only {registers} arguments fit in registers");
        let argument = |index: usize| self.arguments.get(index).copied().unwrap_or(0);
        // SAFETY: only the key's loads are made, which the caller vouches for.
        eval::keys(layout, argument, &unsafe { HostMemory::new() })
    }

    /// # Safety
    /// As for [`execute`].
    unsafe fn stub(&self, stub: &Stub) -> Option<Action> {
        let Stub { ref cases, ref tables, otherwise, remainder, context, .. } = *stub;
        // SAFETY: the caller vouches for the engine and the receiver, and the stub has not been
        // freed, so neither have its table and counters.
        unsafe {
            let layout = layout(context);
            let receiver = match (cases.is_empty(), otherwise) {
                (true, Otherwise::Action(_)) => Keyed { key: 0.into(), has_class: false },
                _ => self.key(layout),
            };
            let plan = Plan { cases, otherwise, remainder };
            let action = eval::dispatch(layout, plan, tables, receiver, &HostMemory::new())?;
            if action.callee().is_none()
                && tables.iter().any(|table| table.payload == Payload::Mixed)
            {
                let entry = layout.handlers.get(action.handler).1.get(OperandSource::InRecord);
                arrive_at_handler(entry, OperandSource::InRecord, Stage::Settled);
            }
            Some(action)
        }
    }

    /// Does the work of a miss entry and the trampoline.
    ///
    /// # Safety
    /// As for [`execute`], and `context` is a miss entry's.
    unsafe fn miss(&self, origin: Origin, context: u64) -> Action {
        let origin = match origin {
            Origin::ReturnAddress => self.return_address,
            Origin::Register => self.thunk_origin,
        };
        // SAFETY: the caller vouches for the engine and the receiver.
        let (layout, key) = unsafe { (layout(context), self.key(layout(context))) };
        let mut frame = Frame {
            registers: [0; _],
            context,
            origin: origin.expect("a call reached the miss entry for another kind of word"),
            key: key.key.first,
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

        let (program, entries) = layout.handlers.get(answer.handler);
        let left = |(register, value): (u8, u64)| frame.registers[usize::from(register)] == value;
        let is_carried_out = if program.touches_memory() {
            arrive_at_handler(frame.resume, OperandSource::ByMiss, Stage::Flushed);
            let handover = abi::hand_over(&layout.registers, answer);
            handover.registers.into_iter().flatten().all(left)
                && (frame.resume, frame.key)
                    == (entries.get(OperandSource::ByMiss), handover.spilled)
        } else {
            let before = |register| before[usize::from(register)];
            // SAFETY: the program makes no load or store.
            let ending = run::run(layout, program, answer, before, &unsafe { HostMemory::new() });
            ending.outputs().map(|(output, value)| (layout.registers.of(output), value)).all(left)
                && frame.resume == ending.target.unwrap_or_else(|| Host::returner().get())
        };
        assert!(is_carried_out, "the trampoline would not carry out {answer:x?}");
        answer
    }
}

/// Whether a thread at the gate at `address` falls through it.
pub fn passes(address: u64) -> bool {
    match choose(step(|memory| memory.fetchable(address, Stage::Settled))) {
        Content::Word(word) => [site::OPEN_GATE, site::OPEN_WATCHPOINT].contains(&word),
        Content::VmCode => panic!("the gate at {address:#x} is not attached and published"),
        other => fault(address, &other),
    }
}

/// Runs the inline slot whose gate is at `gate`. `None` if it goes to its fallback.
///
/// # Safety
/// The arguments are as `layout` describes.
pub unsafe fn execute_slot(layout: &Layout, gate: u64, arguments: &[u64]) -> Option<Action> {
    let address = passes(gate).then_some(gate + BRANCH_BYTES as u64)?;
    let body = fetch(address, Stage::Flushed);
    let Some(&Program::Slot(case)) = body.program(address) else { fault(address, &body) };
    let call = Call { arguments, return_address: None, thunk_origin: None };
    // SAFETY: the caller's promise is the same.
    let hit = case.filter(|it| it.key.is_none_or(|key| key == unsafe { call.key(layout) }.key));
    let now = step(|memory| memory.newest(address));
    // Not by equality, since writing the same bytes again is no more allowed.
    let is_same = matches!((&now, &body), (Content::Routine { program: a, .. }, Content::Routine { program: b, .. }) if Rc::ptr_eq(a, b));
    assert!(is_same, "the slot at {gate:#x} was rewritten while it ran");
    hit.map(|case| case.action)
}
