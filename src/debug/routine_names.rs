//! What profilers and debuggers call each kind of routine.

use crate::stubs::dispatch::Route;
use crate::stubs::plan::{OperandSource, Otherwise, Plan, Routine};

/// The first part of a stub's name. The VM's names for its selector and keys may follow.
pub fn stub_kind(plan: &Plan<'_>) -> &'static str {
    match plan.otherwise {
        Otherwise::Miss if plan.cases.len() == 1 => "picache::monomorphic",
        Otherwise::Miss => "picache::polymorphic",
        Otherwise::Action(_) => "picache::bound",
        Otherwise::Megamorphic(Route::Vtable { .. }) => "picache::vtable",
        Otherwise::Megamorphic(Route::Itable { .. }) => "picache::itable",
        Otherwise::Megamorphic(_) => "picache::hashed",
    }
}

/// The name of a routine. An inline slot's body has none, since it is part of a function of the
/// VM's.
pub fn routine_kind(routine: &Routine<'_>) -> Option<&'static str> {
    match routine {
        Routine::MissEntry { .. } => Some("picache::miss"),
        // A handler's own code is named after what leads to it.
        Routine::Handler { source: OperandSource::ByMiss, .. } => Some("picache::miss"),
        Routine::Handler { source: OperandSource::InRecord, .. } => Some("picache::hashed"),
        Routine::Thunk { .. } => Some("picache::entry"),
        Routine::Stub { plan, .. } => Some(stub_kind(plan)),
        Routine::ColdStub { .. } => Some("picache::cold"),
        Routine::Slot { .. } => None,
    }
}
