//! Chooses what an inline slot should hold.
//!
//! A site's state gives a list of *candidates*, the best first, and the slot takes the first that
//! fits. Whatever a candidate does not serve goes to the slot's fallback.
//!
//! | the site | the candidates |
//! |---|---|
//! | one case, or bound | that |
//! | several cases | a probe or a guard for each handler; that for the hottest handler; the hottest case |
//! | megamorphic | the VM's table, or a probe of the selector's; a case that it compares first |
//! | unlinked, or counting | none |
//!
//! Cases with one handler share a probe, since a chain of guards mispredicts whenever the key does.

use std::cmp::Reverse;
use std::sync::Arc;

use super::content::Content;
use crate::arch::handler::Placement;
use crate::arch::host::lower::{self, Lowering};
use crate::link::{FamilyCode, SiteToLink};
use crate::stubs::action::Handler;
use crate::stubs::dispatch::Route;
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Layout, Otherwise};
use crate::stubs::program::{CheckedProgram, Node, Output};
use crate::stubs::slot::{Admits, InlineCase, SlotForm};
use crate::stubs::table::Payload;
use crate::table::StubTable;

/// Something that a slot could hold. Unlike a [`Content`], it costs next to nothing to make.
pub enum Candidate<'a> {
    Case(InlineCase),
    /// A probe for these cases, which are sorted by key.
    OwnTable(Vec<CachedCase>),
    SelectorTable(&'a Arc<StubTable>),
    VmTable(Route),
    /// These in turn. Only the last may call.
    Several(Vec<Candidate<'a>>),
}

impl<'a> Candidate<'a> {
    /// A guard for one case, or else a probe for `cases`, which are sorted by key.
    fn for_cases(cases: Vec<CachedCase>) -> Candidate<'a> {
        match cases[..] {
            [CachedCase { key, action, .. }] => {
                Candidate::Case(InlineCase { key: Some(key), action })
            }
            _ => Candidate::OwnTable(cases),
        }
    }

    pub fn is_held_as(&self, content: &Content) -> bool {
        match (self, content) {
            (Candidate::Case(case), Content::Case(held, _)) => case == held,
            (Candidate::OwnTable(cases), Content::OwnTable(table)) => **cases == *table.cases,
            (Candidate::SelectorTable(table), Content::SelectorTable(held)) => {
                Arc::ptr_eq(table, held)
            }
            (Candidate::VmTable(route), Content::VmTable(held)) => route == held,
            (Candidate::Several(parts), Content::Several(held)) => {
                parts.len() == held.len() && parts.iter().zip(held).all(|(a, b)| a.is_held_as(b))
            }
            _ => false,
        }
    }

    /// Finds or makes any table that the candidate needs. `None` if no hash suits its keys.
    pub fn content(&self, family: &FamilyCode, admits: Admits) -> Option<Content> {
        Some(match *self {
            Candidate::Case(case) => Content::Case(case, admits),
            Candidate::OwnTable(ref cases) => {
                Content::OwnTable(family.slot_tables.lock().share(&family.layout, cases)?)
            }
            Candidate::SelectorTable(table) => Content::SelectorTable(Arc::clone(table)),
            Candidate::VmTable(route) => Content::VmTable(route),
            Candidate::Several(ref parts) => {
                let contents =
                    Vec::from_iter(parts.iter().map_while(|part| part.content(family, admits)));
                let is_whole = contents.len() == parts.len();
                let several = Content::Several(contents.into());
                if !is_whole {
                    several.release(family);
                    return None;
                }
                several
            }
        })
    }
}

/// A kind of slot in one family: what it may do, and the registers that it has.
pub struct Chooser<'a> {
    family: &'a FamilyCode,
    form: &'a SlotForm,
    /// The family's layout, with the slot's own registers if it has any.
    layout: Arc<Layout>,
}

impl<'a> Chooser<'a> {
    pub fn new(family: &'a FamilyCode, form: &'a SlotForm) -> Chooser<'a> {
        let layout = match &form.registers {
            None => Arc::clone(&family.layout),
            Some(own) => {
                Arc::new(Layout { registers: (**own).clone(), ..(*family.layout).clone() })
            }
        };
        Chooser { family, form, layout }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// A backend for the slot's registers.
    pub fn lowering(&self) -> Lowering {
        Lowering::new(Arc::clone(&self.layout))
    }

    /// Whether the slot can carry out actions of this handler. Its exits make no difference, since
    /// the slot leaves those to its fallback.
    pub fn can_hold(&self, handler: Handler) -> bool {
        let Some((program, _)) = self.layout.handlers.find(handler) else { return false };
        if program.target.is_some() {
            return self.form.may_call;
        }
        self.form.registers.is_none() || self.suits_own_registers(program)
    }

    /// Whether `program` does the same with the slot's own registers as with the family's.
    fn suits_own_registers(&self, program: &CheckedProgram) -> bool {
        let own = &self.layout.registers;
        let can_read = |node: Node| match node {
            Node::Argument(index) => index < own.arguments.len(),
            Node::Pinned(register) => {
                !own.scratch.contains(&register)
                    && !self.family.layout.registers.arguments.contains(&register)
            }
            _ => true,
        };
        program.nodes_in_slot().all(can_read)
            && program.outputs.iter().all(|&(output, _)| output == Output::Result)
            && lower::handler::check(&self.layout, program, Placement::Slot).is_ok()
    }

    /// Whether the slot can carry out what it finds in a table with this payload.
    fn can_probe(&self, payload: Payload) -> bool {
        payload.handler().map_or(self.form.may_call, |handler| self.can_hold(handler))
    }

    /// What the slot could hold for `site`, the best first. `held_key` is the key that it last had
    /// a guard for, which stands for the hottest if the site has no counts.
    pub fn candidates<'s>(
        &self,
        site: SiteToLink<'s>,
        held_key: Option<Keys>,
    ) -> Vec<Candidate<'s>> {
        let plan = site.cases.cases().plan();
        if plan.counts() {
            return Vec::new();
        }
        let cases = self.holdable(plan.cases);
        let with_key = |key: Option<Keys>| cases.iter().find(|case| Some(case.key) == key);
        let counted = with_key(site.hottest.map(|hottest| hottest.key));
        let hottest = counted.or(with_key(held_key)).or(cases.first());

        let mut candidates = match plan.otherwise {
            Otherwise::Miss if cases.len() > 1 => self.polymorphic(&cases, counted),
            Otherwise::Miss => Vec::new(),
            Otherwise::Action(action) if self.can_hold(action.handler) => {
                vec![Candidate::Case(InlineCase { key: None, action })]
            }
            Otherwise::Action(_) => Vec::new(),
            Otherwise::Megamorphic(route) => self.megamorphic(site, route, counted),
        };
        // The first case is the one that `Site::slot_len` measures, and it may be the shorter.
        let first = cases.first().filter(|&first| Some(first) != hottest);
        let single = hottest.into_iter().chain(first);
        candidates.extend(single.map(|&case| Candidate::for_cases(vec![case])));
        candidates
    }

    /// Those of `cases` that the slot can carry out.
    fn holdable(&self, cases: &[CachedCase]) -> Vec<CachedCase> {
        let mut holdable = Vec::with_capacity(cases.len());
        // Neighbours nearly always have one handler, which is then checked once.
        for alike in cases.chunk_by(|a, b| a.action.handler == b.action.handler) {
            if self.can_hold(alike[0].action.handler) {
                holdable.extend_from_slice(alike);
            }
        }
        holdable
    }

    /// The candidates that serve more than one of `cases`.
    fn polymorphic<'s>(
        &self,
        cases: &[CachedCase],
        hottest: Option<&CachedCase>,
    ) -> Vec<Candidate<'s>> {
        let mut groups =
            Vec::from_iter(self.groups(cases).iter().filter_map(|group| self.servable(group)));
        groups.sort_by_key(|group| {
            Reverse((hottest.is_some_and(|case| group.contains(case)), group.len()))
        });

        let mut candidates = Vec::new();
        let likeliest = groups.first().filter(|group| group.len() > 1).cloned();
        if groups.len() > 1 {
            groups.sort_by_key(|group| self.returning_handler(&group[0]).is_none());
            let parts = groups.into_iter().map(Candidate::for_cases);
            candidates.push(Candidate::Several(parts.collect()));
        }
        candidates.extend(likeliest.map(Candidate::OwnTable));
        candidates
    }

    /// Divides `cases` into *groups*, each of which is for one step, and is sorted by key. The cases
    /// of each handler that returns are a group. All the others are one more, since a slot has only
    /// one call.
    fn groups(&self, cases: &[CachedCase]) -> Vec<Vec<CachedCase>> {
        let mut sorted = cases.to_vec();
        sorted.sort_unstable_by_key(|case| (self.returning_handler(case), case.key));
        let are_alike = |a: &_, b: &_| self.returning_handler(a) == self.returning_handler(b);
        sorted.chunk_by(are_alike).map(<[_]>::to_vec).collect()
    }

    /// The number of the case's handler, unless that calls.
    fn returning_handler(&self, case: &CachedCase) -> Option<u32> {
        let handler = case.action.handler;
        self.layout.handlers.program(handler).target.is_none().then_some(handler.0)
    }

    /// The cases of `group` that one step can serve, if it can serve any. A guard serves any case,
    /// but a probe only those of objects.
    fn servable(&self, group: &[CachedCase]) -> Option<Vec<CachedCase>> {
        let mut cases = group.to_vec();
        if cases.len() > 1 {
            cases.retain(|case| !self.has_immediate(case));
        }
        (!cases.is_empty()).then_some(cases)
    }

    /// Whether the site is quicker with no slot, because a slot would turn away half of its cases
    /// for being those of immediates, and no one case is known to have most of the calls.
    pub fn is_better_in_a_stub(&self, site: SiteToLink<'_>) -> bool {
        let plan = site.cases.cases().plan();
        let turned_away: usize = self
            .groups(plan.cases)
            .iter()
            .map(|group| group.len() - self.servable(group).map_or(0, |cases| cases.len()))
            .sum();
        plan.otherwise == Otherwise::Miss
            && turned_away > 0
            && 2 * turned_away >= plan.cases.len()
            && !site.hottest.is_some_and(|hottest| hottest.has_most_calls)
    }

    /// The ways in which the slot could find a megamorphic site's answers. `hottest` is its hottest
    /// case, if it compares that first.
    fn megamorphic<'s>(
        &self,
        site: SiteToLink<'s>,
        route: Route,
        hottest: Option<&CachedCase>,
    ) -> Vec<Candidate<'s>> {
        if self.form.may_call && self.layout.vm_tables.has_table_for(route) {
            return vec![Candidate::VmTable(route)];
        }
        let table = match (route, site.table) {
            (Route::Hashed, Some(table)) if self.can_probe(table.probe().payload) => table,
            _ => return Vec::new(),
        };
        // A case that the site compares need not be in the table. If it has most of the calls, a
        // guard for it then serves more than the probe.
        let has_most_calls = site.hottest.is_some_and(|hottest| hottest.has_most_calls);
        if has_most_calls && hottest.is_some_and(|case| !table.has_at_home(case.key)) {
            return Vec::new();
        }
        vec![Candidate::SelectorTable(table)]
    }

    /// Whether a word of the case's key is the key of an immediate.
    fn has_immediate(&self, case: &CachedCase) -> bool {
        let Layout { key, second_key, .. } = &*self.layout;
        key.is_immediates(case.key.first)
            || second_key.as_ref().is_some_and(|key| key.is_immediates(case.key.second))
    }
}
