//! Sites in compiled code: calls, inline slots and watchpoints.

use std::any::Any;

use picache::{
    Action, Convention, Error, Miss, Register, Sequence, Site, SiteOptions, SitePlace, SlotOptions,
    Watch,
};

use rustc_hash::FxHashMap;

use super::Patched;
use super::actions::{pack, unpack};
use crate::bytecode::Access;
use crate::dispatch::{SiteUse, Target, resolve};
use crate::heap::shapes::{ShapeId, Slot};
use crate::heap::value::NOT_OBJECT;
use crate::jit::masm::{self, Assembled, Label, Masm};
use crate::vm::Vm;

/// A collection may give a shape a higher number. If the number is at least this, it may then no
/// longer fit the shortest kind of compare, and so its slot gets some bytes to spare.
const HIGH_SHAPE: u64 = 64;
const SPARE_BYTES: usize = 4;
/// The offset at which instructions are said to start. The engine has one thread, so they need no
/// padding to align them.
const ALIGNED: usize = 0;

#[derive(Default)]
pub struct CompiledCode {
    pending: Vec<Pending>,
    /// Blocks of code and what is attached to them, which last as long as the VM.
    kept: Vec<Box<dyn Any>>,
    /// The length of the slot of a site that has not run yet, by its kind of access.
    cold_lengths: FxHashMap<u8, usize>,
}

/// What has been emitted, and is to be attached.
enum Pending {
    Call { site: &'static Site, call: Label },
    SlotAndCall { site: &'static Site, gate: Label, end: Label, fallback: Label, call: Label },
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

/// Every site is like a call, whatever it turns out to do.
fn slot_options() -> SlotOptions {
    SlotOptions::new().may_call(true)
}

/// Emits a sequence, with `branch` at the place to attach.
fn place(masm: &mut Masm, sequence: Sequence, branch: Label) {
    let (padding, rest) = sequence.bytes().split_at(sequence.branch_offset());
    masm.bytes(padding);
    masm.bind(branch);
    masm.bytes(rest);
}

fn place_call(masm: &mut Masm, call: Label) {
    place(masm, Sequence::call(ALIGNED), call);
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

        if let Some(global) = constant_global {
            self.code.pending.push(Pending::Call { site, call });
            // Until the global changes, the callee is always the same and needs no guard.
            let watch = self.family.engine().watch(0);
            watch.add_token(&self.family, global.into()).expect("the same engine");
            let bound = self.family.site_with(pack(selector), SiteOptions::new().bound());
            let (site, direct) = (Box::leak(Box::new(bound.expect("valid options"))), masm.label());
            place(masm, Sequence::gate(ALIGNED), gate);
            place_call(masm, direct);
            let target = place_cold_call(masm, call);
            self.code.pending.push(Pending::Call { site, call: direct });
            self.code.pending.push(Pending::Watchpoint { watch, gate, target });
            return;
        }

        let Some(len) = self.slot_len(site, selector.access) else {
            self.code.pending.push(Pending::Call { site, call });
            return place_call(masm, call);
        };
        place(masm, Sequence::slot(ALIGNED, len).expect("a valid length"), gate);
        // A callee of the slot's returns here, and one of the fallback's out of line.
        masm.note_return();
        let end = masm.here();
        let fallback = place_cold_call(masm, call);
        self.code.pending.push(Pending::SlotAndCall { site, gate, end, fallback, call });
    }

    /// The bytes to reserve for the site: just what the interpreter has seen there needs, unless
    /// that is nothing, or is sure to change.
    fn slot_len(&mut self, site: &Site, access: Access) -> Option<usize> {
        let cases = site.profile().cases;
        if cases.is_empty() {
            return Some(self.cold_slot_len(access));
        }
        let mut len = site.slot_len(&slot_options()).expect("an engine that patches")?;
        if cases.iter().any(|case| case.key >= HIGH_SHAPE) {
            len += SPARE_BYTES;
        }
        Some(len)
    }

    fn cold_slot_len(&mut self, access: Access) -> usize {
        const LARGE_OFFSET: i32 = 0x1f8;
        let likely = match access {
            Access::Get => Target::Load(Slot::Inline(LARGE_OFFSET)),
            Access::Set => Target::Add(Slot::Inline(LARGE_OFFSET), ShapeId::MAX >> 1),
            _ => Target::Slow,
        };
        *self.code.cold_lengths.entry(access as u8).or_insert_with(|| {
            let len = self.family.cold_slot_len(self.actions.encode(likely), &slot_options());
            len.expect("an engine that patches").expect("an action that a slot can hold")
        })
    }

    pub(super) fn attach(&mut self, assembled: &Assembled) -> Result<usize, Error> {
        let mut code = self.family.engine().allocate(assembled.bytes.len())?;
        code.write(0, &assembled.bytes)?;
        let at = |label| assembled.offset(label);
        let options = slot_options();
        let mut places = Vec::new();
        for pending in self.code.pending.drain(..) {
            match pending {
                Pending::Call { site, call } => places.push(SitePlace::call(site, at(call))),
                Pending::SlotAndCall { site, gate, end, fallback, call } => {
                    let call = SitePlace::call(site, at(call));
                    places.push(call.with_slot(at(gate)..at(end), at(fallback), &options));
                }
                Pending::Watchpoint { watch, gate, target } => {
                    let target = code.start().as_ptr().wrapping_add(at(target));
                    self.code.kept.push(Box::new(watch.attach(&code, at(gate), target)?));
                }
            }
        }
        self.code.kept.push(Box::new(code.attach_all(&places)?));
        let start = code.publish()?.addr();
        self.code.kept.push(Box::new(code));
        Ok(start)
    }
}
