//! How long an inline slot should be, for a JIT that is about to emit one.
//!
//! Spare bytes cost time, so there are three answers: for a site's present cases, for any one case
//! up to a given size, and for a site of which nothing is known yet.

use super::choice::Chooser;
use super::map::MAX_SLOT_BYTES;
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::link::{FamilyCode, SiteToLink};
use crate::stubs::action::{Action, OPERANDS, Operand};
use crate::stubs::arrange::KeyKind;
use crate::stubs::key::Keys;
use crate::stubs::plan::Layout;
use crate::stubs::program::Node;
use crate::stubs::slot::{Admits, Fallback, InlineCase, SlotForm, SlotStep};
use crate::stubs::table::{Hash, Pairing, Payload, Probe};

const LONGEST: usize = MAX_SLOT_BYTES as usize;
/// An address that takes as many bytes of code as any. It stands for those of tables and records,
/// which depend on when, and by which thread, the slot is armed.
const FAR: u64 = 0x5555_5555_5555_5550;

/// Measures the bodies of one kind of slot.
pub struct Ruler<'a> {
    family: &'a FamilyCode,
    form: &'a SlotForm,
    chooser: Chooser<'a>,
    lowering: Lowering,
    /// About where the slot will be.
    near: ExecAddr,
}

impl<'a> Ruler<'a> {
    pub fn new(family: &'a FamilyCode, form: &'a SlotForm, near: ExecAddr) -> Ruler<'a> {
        let chooser = Chooser::new(family, form);
        Ruler { family, form, lowering: chooser.lowering(), chooser, near }
    }

    /// The length of a slot that holds the best body for `site` as it is now. `None` if no slot can
    /// hold any, or the site is better off with none.
    pub fn for_site(&mut self, site: SiteToLink<'_>) -> Option<usize> {
        if self.chooser.is_better_in_a_stub(site) {
            return None;
        }
        for candidate in self.chooser.candidates(site, None) {
            let Some(content) = candidate.content(self.family, Admits::OnlyImmediates) else {
                continue;
            };
            let body = Vec::from_iter(content.body().into_iter().map(with_room_for_any_table));
            let len = self.measure(&body);
            content.release(self.family);
            if len <= LONGEST {
                return Some(len);
            }
        }
        None
    }

    /// The length of a slot that holds `case`, and those like it whose numbers have no more bits.
    /// If those may need more than any slot has, or cannot be measured, it is the longest slot.
    /// `None` if not even `case` fits that.
    pub fn for_cases_up_to(&mut self, case: InlineCase) -> Option<usize> {
        if !self.chooser.can_hold(case.action.handler) {
            return None;
        }
        if let Some(len) = self.lowering.longest_slot(case).filter(|&len| len <= LONGEST) {
            return Some(len);
        }
        let len = self.measure(&[SlotStep::Case { case, admits: Admits::OnlyImmediates }]);
        (len <= LONGEST).then_some(LONGEST)
    }

    /// The length of a slot that holds one case with any key, or the usual probes, for actions like
    /// `action`. `None` if no slot can hold such an action.
    pub fn for_cold_site(&mut self, action: Action) -> Option<usize> {
        if !self.chooser.can_hold(action.handler) {
            return None;
        }
        let layout = &self.family.layout;
        // These bits make every instruction that holds the key as long as it can be.
        let word = |is_narrow| if is_narrow { 0x5555_5554 } else { 0x5555_5555_5554 };
        let second = layout.second_key.as_ref().map_or(0, |key| word(key.is_narrow()));
        let key = Some(Keys { first: word(layout.key.is_narrow()), second });
        let case = InlineCase { key, action };
        let mut longest = self.measure(&[SlotStep::Case { case, admits: Admits::OnlyImmediates }]);
        if longest > LONGEST {
            return None;
        }
        for table in usual_probes(self.chooser.layout(), action) {
            longest = longest.max(self.measure(&[SlotStep::Probe(table)]));
        }
        Some(longest.min(LONGEST))
    }

    /// The length of the shortest slot that holds `body`, wherever its fallback may be.
    fn measure(&mut self, body: &[SlotStep]) -> usize {
        let at = self.near.get();
        let len = self.lowering.shortest_slot(body, Fallback::At(at), at);
        if self.form.needs_call_out_of_line {
            return len;
        }
        len.max(self.lowering.shortest_slot(body, Fallback::Next, at))
    }
}

/// The same step, with any table and its records at [`FAR`]. It has room for a multiplication too,
/// since a bit field seldom suits one more key.
fn with_room_for_any_table(mut step: SlotStep) -> SlotStep {
    if let SlotStep::Probe(table) = &mut step {
        table.buckets = FAR;
        if let Hash::BitField { bits, .. } = table.hash {
            table.hash = Hash::Multiply { multiplier: FAR << 32, bits };
        }
        if table.is_narrow && matches!(table.payload, Payload::Record(_)) {
            table.base = FAR;
        }
    }
    step
}

/// A table in each format that sites whose actions are like `action` commonly have. The tables are
/// only to be measured, and have no buckets.
fn usual_probes(layout: &Layout, action: Action) -> Vec<Probe> {
    let pinned = layout.registers.base.map(|(_, address)| address);
    let keys = KeyKind::of(layout);
    // Only wide keys can need a long multiplier.
    let multiplier = if keys == KeyKind::Narrow { FAR << 32 } else { FAR };

    let mut probes = Vec::new();
    for payload in usual_payloads(layout, action) {
        let value = if payload.needs_record(action) { Some(FAR) } else { payload.value(action) };
        let value = value.expect("a payload that suits the action");
        let wide = Probe {
            buckets: FAR,
            hash: Hash::Multiply { multiplier, bits: 4 },
            payload,
            is_narrow: false,
            base: 0,
            may_collide: false,
            pairing: (keys == KeyKind::Paired)
                .then_some(Pairing { salt: 0x5555_5554, rotation: 1 }),
        };
        let base = Probe::narrow_base([value].into_iter(), pinned).unwrap_or(value);
        let narrow = Probe { is_narrow: true, base, ..wide };
        let dense = Probe { hash: Hash::Dense { len: 1 << 10 }, ..narrow };
        // Offsets always fit a narrow bucket.
        let may_be_wide =
            !matches!(payload, Payload::Same(_) | Payload::Operand(_, Operand::Offset));
        match keys {
            KeyKind::Narrow if may_be_wide => probes.extend([dense, narrow, wide]),
            KeyKind::Narrow => probes.extend([dense, narrow]),
            KeyKind::Wide => probes.extend([dense, wide]),
            KeyKind::Paired => probes.push(wide),
        }
    }
    probes
}

/// What actions like `action` may have in common: everything, all but one of the operands that
/// their handler reads, or only the handler.
fn usual_payloads(layout: &Layout, action: Action) -> Vec<Payload> {
    let nodes = Vec::from_iter(layout.handlers.program(action.handler).nodes_in_slot());
    let mut payloads = vec![Payload::Same(action)];
    let mut operands_read = 0;
    for operand in OPERANDS {
        if nodes.contains(&Node::Operand(operand)) {
            payloads.push(Payload::Operand(action.with(operand, 0), operand));
            operands_read += 1;
        }
    }
    if operands_read > 1 {
        payloads.push(Payload::Record(action.handler));
    }
    payloads
}
