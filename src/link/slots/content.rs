//! What an inline slot holds, and whether that is still right for its site.

use std::sync::Arc;

use super::tables::SlotTable;
use crate::link::FamilyCode;
use crate::stubs::dispatch::Route;
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Otherwise, Plan};
use crate::stubs::slot::{Admits, InlineCase, SlotStep};
use crate::table::StubTable;
use crate::words::WordMapper;

/// The body of a slot, with the table that it keeps allocated. It must be
/// [released](Self::release), and not just dropped.
pub enum Content {
    /// No-ops that lead into the fallback, which comes next. They are right for any site, and a few
    /// of them are quicker than the jump of a closed gate.
    NoOps,
    /// One of the site's cases, or its binding.
    Case(InlineCase, Admits),
    /// A probe for several of the site's cases.
    OwnTable(Arc<SlotTable>),
    /// A probe of one generation of the table of a megamorphic site's selector.
    SelectorTable(Arc<StubTable>),
    /// A megamorphic site's call through the VM's vtable or itable.
    VmTable(Route),
    /// Guards and probes that are tried in turn, for a site whose cases have different handlers.
    Several(Box<[Content]>),
}

impl Content {
    /// What a backend is asked to generate.
    pub fn body(&self) -> Vec<SlotStep> {
        let step = match *self {
            Content::NoOps => return Vec::new(),
            Content::Several(ref parts) => return parts.iter().flat_map(Content::body).collect(),
            Content::Case(case, admits) => SlotStep::Case { case, admits },
            Content::OwnTable(ref table) => SlotStep::Probe(table.probe),
            Content::SelectorTable(ref table) => SlotStep::Probe(*table.probe()),
            Content::VmTable(route) => SlotStep::VmTable(route),
        };
        vec![step]
    }

    /// The key of its guard, if it has just one.
    pub fn sole_key(&self) -> Option<Keys> {
        if let Content::Case(case, _) = self { case.key } else { None }
    }

    /// Whether a stub for `plan` would do the same for each call that this serves.
    ///
    /// A megamorphic site's plan lacks the cases that it keeps only for its profile. So those do
    /// not count, since they may be answers that have been removed from the table.
    pub fn is_right_for(&self, plan: Plan<'_>) -> bool {
        let has = |key, action| plan.cases.contains(&CachedCase { key, action, counter: None });
        match *self {
            Content::NoOps => true,
            _ if plan.counts() => false,
            Content::Case(InlineCase { key: Some(key), action }, _) => has(key, action),
            Content::Case(InlineCase { key: None, action }, _) => {
                plan.otherwise == Otherwise::Action(action)
            }
            Content::OwnTable(ref table) => {
                let is_kept = |case: &CachedCase| has(case.key, case.action);
                mutant!("probe-outlives-a-case", { return table.cases.iter().any(is_kept) });
                table.cases.iter().all(is_kept)
            }
            // Every generation is kept right, or else emptied (rule `table-generations`).
            Content::SelectorTable(_) => plan.otherwise == Otherwise::Megamorphic(Route::Hashed),
            Content::VmTable(route) => plan.otherwise == Otherwise::Megamorphic(route),
            Content::Several(ref parts) => parts.iter().all(|part| part.is_right_for(plan)),
        }
    }

    /// Whether it serves calls, and will serve the same after a relocation with `mapper`.
    pub fn survives(&self, mapper: &mut WordMapper<'_>) -> bool {
        match *self {
            // A case that was too long may fit with its new words. A selector's table may have been
            // emptied.
            Content::NoOps | Content::SelectorTable(_) => false,
            Content::Case(case, _) => mapper.inline_case(case) == case,
            Content::OwnTable(ref table) => {
                table.cases.iter().all(|&case| mapper.case(case) == case)
            }
            Content::VmTable(route) => mapper.route(route) == route,
            Content::Several(ref parts) => parts.iter().all(|part| part.survives(mapper)),
        }
    }

    /// The heap memory that releasing it may give back. `None` if it can have no table.
    pub fn table_bytes(&self) -> Option<usize> {
        match self {
            Content::OwnTable(table) => Some(table.heap_bytes()),
            Content::SelectorTable(_) => Some(0),
            Content::Several(parts) => Some(parts.iter().filter_map(Content::table_bytes).sum()),
            Content::NoOps | Content::Case(..) | Content::VmTable(_) => None,
        }
    }

    /// Lets go of its tables. No thread can be running it.
    pub fn release(self, family: &FamilyCode) {
        match self {
            Content::OwnTable(table) => family.slot_tables.lock().release(table),
            Content::Several(parts) => {
                for part in parts {
                    part.release(family);
                }
            }
            _ => {}
        }
    }
}
