//! One inline slot: its state, and the writing of its body (rule `slot-bodies`).
//!
//! A body is many bytes, so it can be rewritten only when no thread can be in it:
//!
//! ```text
//!                                   ┌──the body is no longer right──▶ closed ───┐
//! vacant ──write a body, open──▶ open ◀──────it is right again─────────┘        │ barrier,
//!    ▲                              └──an epoch finds a better one──▶ outdone ──┤ grace period
//!    └──────────────────────────────────────────────────────────────────────────┘
//! ```

use std::ops::Range;
use std::sync::Arc;

use super::choice::{Candidate, Chooser};
use super::content::Content;
use super::lengths::Ruler;
use crate::address::ExecAddr;
use crate::arch::host::lower::Lowering;
use crate::arch::host::site::{BRANCH_BYTES, LONGEST_NO_OP_BODY};
use crate::id::{InlineSlotId, SiteIndex};
use crate::link::gates::Gate;
use crate::link::{FamilyCode, MachineCode, SiteToLink, routines};
use crate::stubs::key::Keys;
use crate::stubs::plan::Routine;
use crate::stubs::slot::{self, Admits, Fallback, SlotForm};
use crate::stubs::table::Probe;
use crate::util::slab::{ListNode, Listed};

/// Where a slot is in its life. Only an open one has its gate open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlotState {
    /// No thread can be in the body.
    Vacant,
    Open,
    /// The body is wrong for the site. A thread may be in it until an epoch that follows the
    /// closing is reclaimed.
    Closed,
    /// As [`Closed`](Self::Closed), but the body is only worse than another. So it stays closed
    /// even though it is right.
    Outdone,
}

/// A content, with its machine code for one slot.
pub struct Encoded {
    pub content: Content,
    /// All the slot's bytes, from its open gate on.
    bytes: Vec<u8>,
}

/// The result of looking for a slot's best content.
pub struct Choice {
    /// `None` if nothing that fits is better than what the slot has.
    pub better: Option<Encoded>,
    /// The site's best candidate does not fit.
    pub is_too_small: bool,
}

/// The record of one inline slot.
pub struct Slot {
    pub site: SiteIndex,
    /// The number that tells this slot from a later one with the same id or address.
    pub serial: u64,
    pub(super) gate: Gate,
    form: SlotForm,
    pub(super) state: SlotState,
    /// What the body is. `None` exactly while the slot is vacant.
    pub(super) content: Option<Content>,
    /// The first bytes of that body, which are its gate while it is open.
    open_gate: [u8; BRANCH_BYTES],
    /// The key that it last had a guard for.
    pub(super) held_key: Option<Keys>,
    pub(super) is_too_small: bool,
    /// Its place among the slots of the same site.
    node: ListNode<InlineSlotId>,
}

impl Slot {
    /// A vacant slot.
    pub(super) fn new(site: SiteIndex, serial: u64, gate: Gate, form: SlotForm) -> Slot {
        Slot {
            site,
            serial,
            gate,
            form,
            state: SlotState::Vacant,
            content: None,
            open_gate: [0; BRANCH_BYTES],
            held_key: None,
            is_too_small: false,
            node: ListNode::ALONE,
        }
    }

    /// The slot's bytes, from its gate on.
    pub fn range(&self) -> Range<ExecAddr> {
        self.gate.range()
    }

    /// Whether a thread that comes to the slot may be served there.
    pub fn is_armed(&self) -> bool {
        self.state == SlotState::Open && !matches!(self.content, Some(Content::NoOps))
    }

    /// The tables that the slot probes, if it is armed.
    pub fn tables(&self) -> Vec<Probe> {
        match &self.content {
            Some(content) if self.is_armed() => slot::tables(&content.body()),
            _ => Vec::new(),
        }
    }

    /// Where a callee of the slot's returns to, if the slot may make a call.
    pub fn return_address(&self) -> Option<ExecAddr> {
        self.form.may_call.then(|| self.range().end)
    }

    /// Looks for the best content that fits. `lowering` is for the family's registers.
    pub(super) fn choose(
        &self,
        family: &FamilyCode,
        lowering: &mut Lowering,
        site: SiteToLink<'_>,
    ) -> Choice {
        let chooser = Chooser::new(family, &self.form);
        let mut own_lowering = self.form.registers.is_some().then(|| chooser.lowering());
        let lowering = own_lowering.as_mut().unwrap_or(lowering);

        let mut is_too_small = false;
        for candidate in chooser.candidates(site, self.held_key) {
            if self.has_as_good_as(&candidate, is_too_small) {
                return Choice { better: None, is_too_small };
            }
            if let Some(encoded) = self.encode(family, lowering, &candidate) {
                return Choice { better: Some(encoded), is_too_small };
            }
            is_too_small = true;
        }
        // A site that is unlinked or counting may soon have a case, so its slot is kept vacant.
        let plan = site.cases.cases().plan();
        let is_settled = !plan.always_misses() && !plan.counts();
        let mut better = None;
        if self.state == SlotState::Vacant && is_settled && self.are_no_ops_quicker() {
            better = self.lower(family, lowering, Content::NoOps);
        }
        Choice { better, is_too_small }
    }

    /// Whether the slot is open, and no candidate for `site` is better than its body. Unlike
    /// [`choose`](Self::choose) it encodes nothing, and so does not know which would fit.
    pub(super) fn has_best_body(&self, family: &FamilyCode, site: SiteToLink<'_>) -> bool {
        let candidates = Chooser::new(family, &self.form).candidates(site, self.held_key);
        self.state == SlotState::Open
            && candidates.first().is_none_or(|best| self.has_as_good_as(best, false))
    }

    /// Whether it is shorter than `Site::slot_len` would have it. If not, no longer slot holds more.
    pub(super) fn is_shorter_than_asked(&self, family: &FamilyCode, site: SiteToLink<'_>) -> bool {
        let place = self.gate.place();
        let idle_bytes = if place.can_change_whole_gate { 0 } else { BRANCH_BYTES };
        let asked = Ruler::new(family, &self.form, self.range().start).for_site(site);
        asked.is_some_and(|len| place.len < len + idle_bytes)
    }

    /// Whether the slot's body is `candidate`. A body for several of the site's cases is as good as
    /// one case too, if that `is_last_resort`.
    fn has_as_good_as(&self, candidate: &Candidate<'_>, is_last_resort: bool) -> bool {
        match (&self.content, candidate) {
            (Some(Content::OwnTable(_) | Content::Several(_)), Candidate::Case(_)) => {
                is_last_resort
            }
            (Some(content), _) => candidate.is_held_as(content),
            (None, _) => false,
        }
    }

    /// Whether the slot probes a generation of its selector's table that is not the newest.
    pub(super) fn probes_other_generation_than(&self, site: SiteToLink<'_>) -> bool {
        let Some(Content::SelectorTable(table)) = &self.content else { return false };
        !site.table.is_some_and(|newest| Arc::ptr_eq(table, newest))
    }

    #[allow(clippy::reversed_empty_ranges, reason = "on some ISAs no-ops are never quicker")]
    fn are_no_ops_quicker(&self) -> bool {
        let place = self.gate.place();
        place.fallback == Fallback::Next && (1..=LONGEST_NO_OP_BODY).contains(&place.len)
    }

    /// `None` if the candidate is too long, even with the shorter kind of guard.
    fn encode(
        &self,
        family: &FamilyCode,
        lowering: &mut Lowering,
        candidate: &Candidate<'_>,
    ) -> Option<Encoded> {
        let has_guard = matches!(candidate, Candidate::Case(_) | Candidate::Several(_));
        let mut lower = |admits| self.lower(family, lowering, candidate.content(family, admits)?);
        lower(Admits::WholeKey)
            .or_else(|| if has_guard { lower(Admits::OnlyImmediates) } else { None })
    }

    /// `None`, and `content` is released, if it is too long.
    fn lower(
        &self,
        family: &FamilyCode,
        lowering: &mut Lowering,
        content: Content,
    ) -> Option<Encoded> {
        let Some(bytes) = lowering.lower_slot(&content.body(), self.gate.place()) else {
            content.release(family);
            return None;
        };
        Some(Encoded { content, bytes })
    }

    /// Writes and flushes the body of a vacant slot, and then opens its gate.
    pub(super) fn arm(&mut self, code: &MachineCode, encoded: Encoded) {
        let Encoded { content, bytes } = encoded;
        let body = content.body();
        let routine = Routine::Slot { body: &body, fallback: self.gate.place().fallback };
        self.open_gate.copy_from_slice(&bytes[..BRANCH_BYTES]);
        self.held_key = content.sole_key().or(self.held_key);
        self.content = Some(content);
        mutant!("gate-opened-before-body", { self.open(code) });

        // Threads may be running the closed gate, so its bytes are left for one store to change.
        let skipped = safeguard!("gate-written-with-body", BRANCH_BYTES, mutant = 0);
        let at = self.range().start + skipped as u64;
        let rest = &bytes[skipped..];
        match self.gate.writer() {
            // SAFETY: the gate holds the right to these bytes, and no thread is in a vacant slot.
            Some(writer) => unsafe { code.heap.lock().memory.write(Some(writer), at, rest) },
            None => {
                let arena =
                    code.arenas.containing(self.range().start).expect("a slot in our memory");
                // SAFETY: as above.
                unsafe { routines::install_slot_body(arena, at, rest, &routine) }
            }
        }
        self.open(code);
    }

    /// Opens the gate onto the body that was last written.
    pub(super) fn open(&mut self, code: &MachineCode) {
        let body = self.content.as_ref().expect("a slot that has a body").body();
        self.gate.open_onto_body(&mut code.heap.lock().memory, self.open_gate, &body);
        self.state = SlotState::Open;
    }

    /// Forgets the body, which no thread can be in.
    pub(super) fn vacate(&mut self, family: &FamilyCode) {
        if let Some(content) = self.content.take() {
            content.release(family);
        }
        self.state = SlotState::Vacant;
    }
}

impl Listed<InlineSlotId> for Slot {
    fn node(&self) -> ListNode<InlineSlotId> {
        self.node
    }

    fn node_mut(&mut self) -> &mut ListNode<InlineSlotId> {
        &mut self.node
    }
}
