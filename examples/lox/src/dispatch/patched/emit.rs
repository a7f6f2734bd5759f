//! Sites in compiled code: calls, inline slots and watchpoints.

use std::any::Any;

use picache::{
    Action, Convention, Error, Miss, Register, Sequence, Site, SiteOptions, SiteState, Watch,
};

use super::Patched;
use super::actions::{pack, unpack};
use crate::bytecode::Access;
use crate::dispatch::{SiteUse, Target, resolve};
use crate::heap::shapes::{ShapeId, Slot};
use crate::heap::value::NOT_OBJECT;
use crate::jit::masm::{self, Assembled, Label, Masm};
use crate::vm::Vm;

/// What a slot is made long enough for, if its site has not run yet.
const LARGE_SHAPE: ShapeId = 0x7fff;
const LARGE_OFFSET: i32 = 0x1f8;

#[derive(Default)]
pub struct CompiledCode {
    pending: Vec<Pending>,
    /// Blocks of code and what is attached to them, which last as long as the VM.
    kept: Vec<Box<dyn Any>>,
}

/// What has been emitted, and is to be attached.
enum Pending {
    Call { site: &'static Site, call: Label },
    Slot { site: &'static Site, gate: Label, end: Label, fallback: Label },
    Watchpoint { watch: Watch, gate: Label, target: Label },
}

pub fn convention() -> Convention {
    Convention::c()
        .arguments(&[masm::RECEIVER, masm::ARGUMENT, masm::DATA].map(Register::new))
        .scratch(&masm::STUB_SCRATCH.map(Register::new))
        .data_in_arg(2)
        .result_in(Register::new(masm::RESULT))
        .tag_in(Register::new(masm::NOT_OBJECT), NOT_OBJECT)
}

/// The resolver for misses in compiled code, which has the VM in a register. It never collects.
pub fn resolve_call(miss: &mut Miss) -> Action {
    let vm = *miss.register_mut(Register::new(masm::VM)).expect("a miss in compiled code");
    // SAFETY: `Vm::enter` lent the VM to the code that is waiting for this answer.
    let vm = unsafe { &mut *(vm as *mut Vm<Patched>) };
    let (selector, shape) = (unpack(miss.selector()), miss.key() as ShapeId);
    vm.dispatch.actions.encode(resolve(&mut vm.heap.shapes, vm.program, selector, shape))
}

/// Emits a sequence, with `branch` at the place to attach.
fn place(masm: &mut Masm, sequence: Sequence, branch: Label) {
    let (padding, rest) = sequence.bytes().split_at(sequence.branch_offset());
    masm.bytes(padding);
    masm.bind(branch);
    masm.bytes(rest);
}

fn place_call(masm: &mut Masm, call: Label) {
    place(masm, Sequence::call(masm.offset()), call);
    masm.note_return();
}

/// Emits a call out of line, which starts at the label given and comes back here.
fn place_cold_call(masm: &mut Masm, call: Label) -> Label {
    let back = masm.here();
    masm.cold(move |masm| {
        place_call(masm, call);
        masm.jump(back);
    })
}

impl Patched {
    pub(super) fn emit(&mut self, masm: &mut Masm, used: SiteUse<Site>) {
        let SiteUse { site, selector, constant_global } = used;
        let (gate, call) = (masm.label(), masm.label());
        self.code.pending.push(Pending::Call { site, call });

        if let Some(global) = constant_global {
            // Until the global changes, the callee is always the same and needs no guard.
            let watch = self.family.engine().watch(0);
            watch.add_token(&self.family, global.into()).expect("the same engine");
            let bound = self.family.site_with(pack(selector), SiteOptions::new().bound());
            let (site, direct) = (Box::leak(Box::new(bound.expect("valid options"))), masm.label());
            place(masm, Sequence::gate(masm.offset()), gate);
            place_call(masm, direct);
            let target = place_cold_call(masm, call);
            self.code.pending.push(Pending::Call { site, call: direct });
            self.code.pending.push(Pending::Watchpoint { watch, gate, target });
            return;
        }

        let profile = site.profile();
        let is_warm = profile.state == SiteState::Monomorphic;
        let (shape, expected) = match (&profile.cases[..], selector.access) {
            ([case], access) => (case.key, self.actions.decode(case.action, access)),
            ([], Access::Get) => (LARGE_SHAPE.into(), Target::Load(Slot::Overflow(LARGE_OFFSET))),
            ([], Access::Set) => {
                (LARGE_SHAPE.into(), Target::Add(Slot::Overflow(LARGE_OFFSET), LARGE_SHAPE))
            }
            _ => return place_call(masm, call),
        };
        // The slot should still hold its case when the collector has given the shape a higher number.
        let Some(len) = self.family.slot_len(2 * shape, 0, self.actions.encode(expected)) else {
            // The target jumps to other code.
            return place_call(masm, call);
        };
        place(masm, Sequence::slot(masm.offset(), len).expect("a valid length"), gate);
        // A site that has stayed monomorphic so far will seldom need its call.
        let (end, fallback) = if is_warm {
            (masm.here(), place_cold_call(masm, call))
        } else {
            place_call(masm, call);
            (call, call)
        };
        self.code.pending.push(Pending::Slot { site, gate, end, fallback });
    }

    pub(super) fn attach(&mut self, assembled: &Assembled) -> Result<usize, Error> {
        let mut code = self.family.engine().allocate(assembled.bytes.len())?;
        code.write(0, &assembled.bytes)?;
        let at = |label| assembled.offset(label);
        for pending in self.code.pending.drain(..) {
            self.code.kept.push(match pending {
                Pending::Call { site, call } => Box::new(site.attach(&code, at(call))?),
                Pending::Slot { site, gate, end, fallback } => {
                    Box::new(site.attach_slot(&code, at(gate)..at(end), at(fallback))?)
                }
                Pending::Watchpoint { watch, gate, target } => {
                    let target = code.start().as_ptr().wrapping_add(at(target));
                    Box::new(watch.attach(&code, at(gate), target)?)
                }
            });
        }
        let start = code.publish()?.addr();
        self.code.kept.push(Box::new(code));
        Ok(start)
    }
}
