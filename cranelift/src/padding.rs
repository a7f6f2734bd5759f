//! Room in a function for a gate, and for aligning its calls.
//!
//! Cranelift cannot be asked for spare bytes. But a call that takes nothing and destroys nothing is just
//! one instruction, so the module adds such *padding calls* before it compiles, and then turns each into
//! a no-op or moves it:
//!
//! ```text
//! for a gate       prologue  padding  body       becomes    gate   prologue  body
//! for alignment    call  moves  padding          becomes    no-op  call  moves
//! ```
//!
//! The bytes after each padding call stay where they are. So the offsets in Cranelift's stack maps,
//! traps and exception tables are still right, for the module and for a VM that reads the `Context`.

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    ExtFuncData, ExternalName, FuncRef, Function, Inst, InstBuilder, InstructionData, Opcode,
    Signature, TrapCode, UserExternalName,
};
use cranelift_codegen::isa::{CallConv, TargetIsa};
use picache::Sequence;

use crate::definition::Tables;
use crate::fixup::{Fixup, Form, PADDING, Target};
use crate::isa::{self, BRANCH_BYTES, LANDING_PAD, NO_OP};

/// The offset of a function's gate.
pub const GATE: usize = LANDING_PAD.len();

/// The padding calls that have been added to one function.
#[derive(Default)]
pub struct Padding {
    callee: Option<FuncRef>,
    calls: Vec<Inst>,
    /// How many of the calls are for the function's start. They come first in the code.
    for_start: usize,
    /// The function starts by signing its return address, where Cranelift puts no landing pad.
    lacks_landing_pad: bool,
}

/// Whether a call at `offset` can be patched where it is while other threads run it.
pub fn is_aligned(offset: usize) -> bool {
    Sequence::call(offset).branch_offset() == 0
}

impl Padding {
    /// Makes room at the start of `function` for any gate, and for a landing pad if it would lack one.
    pub fn add_for_start(&mut self, function: &mut Function, isa: &dyn TargetIsa, has_gate: bool) {
        let Some(entry) = function.layout.entry_block() else { return };
        self.lacks_landing_pad = isa::signs_return_addresses(isa);
        self.for_start = usize::from(self.lacks_landing_pad) + usize::from(has_gate);
        for _ in 0..self.for_start {
            self.insert(&mut FuncCursor::new(function).at_first_insertion_point(entry));
        }
    }

    /// Makes room to align each call of one of `callees`.
    ///
    /// A `try_call` or a tail call ends its block, so nothing can come after it. A call with debug tags
    /// must not move away from them.
    pub fn add_for_calls(&mut self, function: &mut Function, callees: impl Fn(FuncRef) -> bool) {
        let mut cursor = FuncCursor::new(function);
        while cursor.next_block().is_some() {
            while let Some(call) = cursor.next_inst() {
                let InstructionData::Call { opcode: Opcode::Call, func_ref, .. } =
                    cursor.func.dfg.insts[call]
                else {
                    continue;
                };
                if !callees(func_ref) || cursor.func.debug_tags.has(call) {
                    continue;
                }
                // If the call is moved, it ends where the padding did. So that has the call's stack map
                // and source location.
                let source = cursor.func.srcloc(call);
                let stack_map =
                    cursor.func.dfg.user_stack_map_entries(call).unwrap_or(&[]).to_vec();
                let after = &mut FuncCursor::new(cursor.func).after_inst(call).with_srcloc(source);
                let padding = self.insert(after);
                cursor.func.dfg.append_user_stack_map_entries(padding, stack_map);
                cursor.goto_inst(padding);
            }
        }
    }

    fn insert(&mut self, cursor: &mut FuncCursor<'_>) -> Inst {
        let callee = *self.callee.get_or_insert_with(|| {
            let name =
                cursor.func.declare_imported_user_function(UserExternalName::new(PADDING, 0));
            let signature = cursor.func.import_signature(Signature::new(CallConv::PreserveAll));
            let name = ExternalName::user(name);
            cursor.func.import_function(ExtFuncData {
                name,
                signature,
                colocated: true,
                patchable: false,
            })
        });
        let call = cursor.ins().call(callee, &[]);
        self.calls.push(call);
        call
    }

    /// Takes the padding calls out of `function` again, since the VM may go on to use it.
    pub fn remove(&self, function: &mut Function) {
        for &call in &self.calls {
            // Compiling has removed any that could not be reached.
            if function.layout.inst_block(call).is_some() {
                function.layout.remove_inst(call);
            }
        }
    }

    /// Uses the room in the compiled `bytes`, and takes the padding calls out of their `fixups`, which
    /// are in order. The gate is left as a no-op.
    pub fn rearrange(&self, bytes: &mut [u8], fixups: &mut Vec<Fixup>, tables: &Tables) {
        let mut left_for_start = self.for_start;
        for index in 0..fixups.len() {
            let Fixup { target: Target::Padding, offset, .. } = fixups[index] else { continue };
            bytes[offset..][..BRANCH_BYTES].copy_from_slice(NO_OP);
            if left_for_start > 0 {
                left_for_start -= 1;
                move_to_start(bytes, offset, &mut fixups[..index], tables);
            } else if let Some(call) = fixups[..index].last_mut() {
                align(bytes, offset, call, tables);
            }
        }
        if self.lacks_landing_pad {
            // The no-ops have gone after the instruction that signs, which must come after them.
            bytes[..(1 + self.for_start) * BRANCH_BYTES].rotate_left(BRANCH_BYTES);
        }
        bytes[..LANDING_PAD.len()].copy_from_slice(LANDING_PAD);
        fixups.retain(|fixup| fixup.target != Target::Padding);
    }
}

/// Makes a no-op of each padding call in `bytes`, and takes those calls out of their `fixups`.
pub fn blank_out(bytes: &mut [u8], fixups: &mut Vec<Fixup>) {
    for padding in fixups.extract_if(.., |fixup| fixup.target == Target::Padding) {
        bytes[padding.offset..][..BRANCH_BYTES].copy_from_slice(NO_OP);
    }
}

/// Moves the no-op at `offset` to the gate's place, and the prologue on to make way. `fixups` are the
/// prologue's.
fn move_to_start(bytes: &mut [u8], offset: usize, fixups: &mut [Fixup], tables: &Tables) {
    // A check of the stack limit is the only branch that leaves a prologue.
    for at in GATE..offset {
        let target = isa::stack_check_target(&bytes[..offset], at);
        if target.and_then(|target| tables.trap(target)) == Some(TrapCode::STACK_OVERFLOW) {
            isa::shorten_stack_check(bytes, at, BRANCH_BYTES);
        }
    }
    bytes[GATE..offset + BRANCH_BYTES].rotate_right(BRANCH_BYTES);
    for fixup in fixups {
        fixup.offset += BRANCH_BYTES;
    }
}

/// Moves the no-op at `offset` in front of `call`, if that is not aligned. Five bytes on, it always is.
///
/// Between the two there can be only the register allocator's moves, which run as well at any address.
/// But if there are any, the call would not end at a stack map, so one that needs a map stays.
fn align(bytes: &mut [u8], offset: usize, call: &mut Fixup, tables: &Tables) {
    let end = call.offset + BRANCH_BYTES;
    let can_move = call.form == Form::Call && (end == offset || tables.stack_map(end).is_none());
    if can_move && !is_aligned(call.offset) {
        bytes[call.offset..offset + BRANCH_BYTES].rotate_right(BRANCH_BYTES);
        call.offset += BRANCH_BYTES;
    }
}
