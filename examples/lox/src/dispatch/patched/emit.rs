//! Sites in compiled code: calls, inline slots and watchpoints.

use std::borrow::Borrow;

use picache::{Action, Convention, Miss, Site, SiteOptions, SlotOptions};

use super::Patched;
use super::actions::{pack, unpack};
use crate::bytecode::{Access, Selector};
use crate::dispatch::{SiteUse, Target, resolve};
use crate::heap::shapes::{ShapeId, Slot};
use crate::heap::value::NOT_OBJECT;
use crate::jit::masm::{self, Masm};
use crate::syntax::Name;
use crate::vm::Vm;

/// A collection may give a shape a higher number. If the number is at least this, it may then no
/// longer fit the shortest kind of compare, and so its slot gets some bytes to spare.
const HIGH_SHAPE: u64 = 64;
const SPARE_BYTES: u8 = 4;
/// The offset of a field, for sizing the slot of a site that has not run. It is too large for the
/// shortest instructions.
const LARGE_OFFSET: i32 = 0x1f8;

pub fn convention() -> Convention {
    Convention::c()
        .arguments(&[masm::RECEIVER, masm::ARGUMENT, masm::DATA])
        .scratch(&masm::STUB_SCRATCH)
        .data_in_arg(2)
        .result_in(masm::RESULT)
        .tag_in(masm::NOT_OBJECT, NOT_OBJECT)
}

/// The resolver for misses in compiled code, which has the VM in a register. It never collects.
pub fn resolve_call(miss: &mut Miss) -> Action {
    let vm = *miss.register_mut(masm::VM).expect("a miss in compiled code");
    // SAFETY: `Vm::enter` lent the VM to the code that is waiting for this answer.
    let vm = unsafe { &mut *(vm as *mut Vm<Patched>) };
    let selector = unpack(miss.selector());
    let shape = miss.key() as ShapeId;
    vm.dispatch.actions.encode(resolve(&mut vm.heap.shapes, vm.program, selector, shape))
}

impl Patched {
    pub(super) fn emit(&self, masm: &mut Masm, used: SiteUse<Site>) {
        let SiteUse { site, selector, constant_global } = used;
        if let Some(global) = constant_global {
            return self.emit_call_of_constant(masm, site, selector, global);
        }
        let options = self.slot_options(site, selector.access);
        let slot = masm.builder.slot(site, masm.offset(), &options);
        masm.bytes(&slot.expect("an engine that patches"));
        masm.note_return();
    }

    /// Emits a call of a global that has never changed. Until it does, the callee is always the same
    /// and needs no guard. From then on a watchpoint leads to a call through `site`, out of line.
    fn emit_call_of_constant(
        &self,
        masm: &mut Masm,
        site: &'static Site,
        selector: Selector,
        global: Name,
    ) {
        let watch = self.family.engine().watch(0);
        watch.add_token(&self.family, global.into()).expect("the same engine");
        let has_changed = masm.builder.label();
        let watchpoint = masm.builder.watchpoint(&watch, masm.offset(), has_changed);
        masm.bytes(&watchpoint);

        let bound = self.family.site_with(pack(selector), SiteOptions::new().bound());
        emit_call(masm, bound.expect("valid options"));
        let done = masm.here();
        masm.cold(move |masm| {
            masm.builder.bind(has_changed, masm.offset());
            emit_call(masm, site);
            masm.jump(done);
        });
    }

    /// The options by which the builder sizes a slot: for what the interpreter has seen at the site,
    /// or else for what is likely with its kind of access.
    fn slot_options(&self, site: &Site, access: Access) -> SlotOptions {
        let likely = match access {
            Access::Get => Target::Load(Slot::Inline(LARGE_OFFSET)),
            Access::Set => Target::Add(Slot::Inline(LARGE_OFFSET), ShapeId::MAX >> 1),
            _ => Target::Slow,
        };
        let has_high_shape = site.profile().cases.iter().any(|case| case.key >= HIGH_SHAPE);
        // Every site is like a call, whatever it turns out to do.
        SlotOptions::new()
            .may_call(true)
            .expects(self.actions.encode(likely))
            .spare_bytes(if has_high_shape { SPARE_BYTES } else { 0 })
    }
}

fn emit_call(masm: &mut Masm, site: impl Borrow<Site> + 'static) {
    let call = masm.builder.call(site, masm.offset());
    masm.bytes(&call);
    masm.note_return();
}
