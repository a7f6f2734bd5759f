//! A stub that may have tables: its own, which never change, or a generation of its selector's.

use std::sync::Arc;

use super::FamilyCode;
use super::stubs::Content;
use crate::cache::{CaseSet, Cases, Extras, PLAIN};
use crate::stubs::arrange::{KeyKind, Needs};
use crate::stubs::plan::{CachedCase, Plan};
use crate::stubs::shape;
use crate::stubs::table::Probe;
use crate::table::StubTable;

pub struct ShapedStub<'a> {
    content: Content<'a>,
    chain: Vec<CachedCase>,
    slots: Vec<Arc<StubTable>>,
    probes: Vec<Probe>,
}

impl<'a> ShapedStub<'a> {
    /// Chooses the shape. `content` names `generation`.
    pub fn new(
        family: &FamilyCode,
        content: Content<'a>,
        generation: Option<Arc<StubTable>>,
    ) -> ShapedStub<'a> {
        let (mut chain, mut slots) = (Vec::new(), Vec::new());
        for (payload, cases) in shape::tables_for(&family.layout, *content.plan, &mut chain) {
            let entry = |case: &CachedCase| Some((case.key, payload.value(case.action)?));
            let entries: Option<Vec<_>> = cases.iter().map(entry).collect();
            let needs = Needs { payload, keys: KeyKind::of(&family.layout), room: None };
            match StubTable::new(&entries.expect("a payload that suits its cases"), needs) {
                Some(table) => slots.push(Arc::new(table)),
                None => chain.extend(cases),
            }
        }
        slots.extend(generation);
        ShapedStub { content, chain, probes: slots.iter().map(|it| *it.probe()).collect(), slots }
    }

    /// What is left of the plan, and the tables that follow its guards.
    pub fn shaped(&self) -> (Plan<'_>, &[Probe]) {
        (Plan { guards: &self.chain, ..*self.content.plan }, &self.probes)
    }

    /// What the stub is known by, which also keeps its tables alive. `cases` are its site's.
    pub fn into_case_set(self, cases: &CaseSet) -> CaseSet {
        let Content { plan: &Plan { guards, otherwise, remainder }, table, digest } = self.content;
        if self.slots.is_empty() && cases.cases().table().is_none() {
            return cases.clone();
        }
        let slots = if mutant!("stub-drops-its-tables") { Vec::new() } else { self.slots };
        let extras = Extras { otherwise, remainder, table, slots, ..PLAIN.clone() };
        CaseSet::new(Cases { selector: 0, list: guards, extras: Some(&extras) }, [digest; 2])
    }
}
