//! A stub whose shape has been chosen: which cases it compares one by one, and which it finds in
//! tables. `stubs/shape.rs` makes the choice, and this file builds the tables.

use std::borrow::Cow;
use std::sync::Arc;

use crate::address::ExecAddr;
use crate::stubs::arrange::Needs;
use crate::stubs::plan::{CachedCase, Layout, OriginSource, Plan, Routine};
use crate::stubs::shape::{self, TableCases};
use crate::stubs::table::{Payload, Probe};
use crate::table::StubTable;

/// A plan that has been divided between a chain of compares and tables.
pub struct ShapedStub<'a> {
    plan: Plan<'a>,
    /// The plan's guards that are in no table.
    chain: Cow<'a, [CachedCase]>,
    /// The stub's own tables, which never change, or else one generation of its selector's.
    tables: Vec<Arc<StubTable>>,
    /// How to probe each of `tables`.
    probes: Vec<Probe>,
}

impl<'a> ShapedStub<'a> {
    /// `selector_table` is what a megamorphic plan ends in, unless the selector has no answers yet.
    #[inline]
    pub fn new(
        layout: &Layout,
        plan: Plan<'a>,
        selector_table: Option<&Arc<StubTable>>,
    ) -> ShapedStub<'a> {
        let mut chain = Cow::Borrowed(plan.cases);
        let mut tables = Vec::new();
        // Most stubs have one guard, and so no choice to make.
        if plan.cases.len() > 1 {
            let mut compared = Vec::new();
            for TableCases { payload, cases } in shape::tables_for(layout, plan, &mut compared) {
                match own_table(layout, payload, &cases) {
                    Some(table) => tables.push(Arc::new(table)),
                    None => compared.extend(cases),
                }
            }
            chain = Cow::Owned(compared);
        }
        tables.extend(selector_table.cloned());
        let probes = tables.iter().map(|table| *table.probe()).collect();
        ShapedStub { plan, chain, tables, probes }
    }

    /// The callee, if the stub is one guard that could fall through into it.
    #[inline]
    pub fn sole_callee(&self) -> Option<ExecAddr> {
        let (_, callee) = self.plan.sole_guard()?;
        Some(ExecAddr::new(callee))
    }

    /// What a backend is asked to generate. A call that the stub has no answer for goes to `miss`.
    #[inline]
    pub fn routine(&self, origin: OriginSource, miss: ExecAddr) -> Routine<'_> {
        let plan = Plan { cases: &self.chain, ..self.plan };
        Routine::Stub { plan, tables: &self.probes, origin, miss: miss.get() }
    }

    /// The tables, for the stub's record to keep allocated.
    #[inline]
    pub fn into_tables(self) -> Box<[Arc<StubTable>]> {
        self.tables.into()
    }
}

/// A table of just these cases. `None` if no hash suits their keys.
fn own_table(layout: &Layout, payload: Payload, cases: &[CachedCase]) -> Option<StubTable> {
    let entry = |case: &CachedCase| {
        (case.key, payload.value(case.action).expect("a payload that suits its cases"))
    };
    let entries = Vec::from_iter(cases.iter().map(entry));
    StubTable::new(&entries, Needs::fixed(layout, payload))
}
