//! Which calls an inline slot serves, and what that shows its body to be.

use picache::{Action, ActionKind, Case, Profile, SiteState};
use picache_testkit::asm::Form;

use crate::call::{self, Mischief, Target};
use crate::coverage::{self, Seen};
use crate::gated::FormKind;
use crate::guard::Guard;
use crate::handlers::Recipe;
use crate::oracle::{CLASSES, Table};
use crate::slot::Standing;
use crate::vm::{Binding, Caller, Vm};

/// What a slot holds, going by the calls that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Body {
    Case,
    /// One case of several, for want of room or of an epoch.
    CaseOfSeveral,
    /// The action of a site that was made bound.
    Binding,
    /// The action of a site that an answer has bound.
    ForEveryReceiver,
    SetTest,
    OperandTable,
    Callees,
    Records,
    /// A table of calls that have different handlers.
    Mixed,
    /// A guard or a probe for each of several handlers.
    Steps,
    SelectorTable,
    Vtable,
    Itable,
}

impl Body {
    /// Those that a slot can hold without a call.
    pub const WITH_NO_CALL: [Body; 9] = {
        use Body::*;
        [
            Case,
            CaseOfSeveral,
            Binding,
            ForEveryReceiver,
            SetTest,
            OperandTable,
            Records,
            Steps,
            SelectorTable,
        ]
    };
    pub const ONLY_WITH_A_CALL: [Body; 4] =
        [Body::Callees, Body::Mixed, Body::Vtable, Body::Itable];
}

/// Makes a call through the caller's slot, and returns whether the slot served it.
pub fn is_served(vm: &Vm, caller: &Caller, target: &Target, class: usize) -> bool {
    vm.fallback_mark.set(0);
    call::perform(vm, target, caller.way, class, Mischief::none());
    vm.fallback_mark.get() == 0
}

/// The bytes of the caller's slot, if it has one that is armed.
pub fn body_of(caller: &Caller) -> Option<Vec<u8>> {
    caller.slot.borrow().as_ref()?.body()
}

/// Calls the slot with enough classes to show what it holds, and returns those that it served. It
/// returns none if those calls made an engine with one thread rewrite the slot.
pub fn survey(vm: &Vm, caller: &Caller, target: &Target, standing: &Standing) -> Vec<usize> {
    let Standing { profile, trial, is_armed, .. } = standing;
    let table = &caller.record.table;
    let seen = trial.as_ref().map(|trial| trial.seen.clone().unwrap_or_default());
    let classes = match profile.state {
        _ if seen.is_some() => seen.clone().unwrap_or_default(),
        SiteState::Bound => vec![vm.dice.below(CLASSES), vm.dice.below(CLASSES)],
        state if state.is_megamorphic() && *is_armed => Vec::from_iter(0..CLASSES),
        _ => Vec::from_iter(profile.cases.iter().map(|case| table.class_of(case))),
    };
    // A miss may arm a slot that is vacant, so only the first call tells of one that is closed.
    if !is_armed {
        let is_served = classes.first().is_some_and(|&class| is_served(vm, caller, target, class));
        assert!(!is_served, "a closed slot served a call at {profile:x?}");
        return Vec::new();
    }
    let body = body_of(caller);
    let mut served = Vec::new();
    for &class in &classes {
        if is_served(vm, caller, target, class) {
            served.push(class);
        } else if vm.plan.single_threaded && body_of(caller) != body {
            return Vec::new();
        }
    }
    if let Some(seen) = seen {
        // Peeks may have shown none of what the site has seen.
        assert!(
            seen.is_empty() || !served.is_empty(),
            "an armed slot serves none of {seen:?} at {profile:x?}"
        );
        coverage::note_if(!served.is_empty(), Seen::SlotOnTrial);
        return served;
    }

    let body = match profile.state {
        SiteState::Bound => {
            assert_eq!(served, classes, "a bound site's slot has a guard");
            let is_made_bound = caller.record.binding != Binding::None;
            Some(if is_made_bound { Body::Binding } else { Body::ForEveryReceiver })
        }
        state if state.is_megamorphic() => check_megamorphic(caller, standing, &served),
        _ => Some(check_cases(caller, standing, &served)),
    };
    if let Some(body) = body {
        note_coverage(caller, body, &served);
    }
    served
}

fn form_of(caller: &Caller) -> &Form {
    &caller.place.as_ref().expect("a caller with a slot").form
}

fn check_cases(caller: &Caller, standing: &Standing, served: &[usize]) -> Body {
    let Standing { profile, is_best, .. } = standing;
    let table = &caller.record.table;
    let mut cases = profile.cases.clone();
    cases.retain(|case| served.contains(&table.class_of(case)));
    let actions = Vec::from_iter(cases.iter().map(|case| case.action));
    assert!(!actions.is_empty(), "an armed slot serves none of {profile:x?}");
    if *is_best {
        check_best(caller, profile, &cases);
    }
    body_for(table, profile, &actions)
}

/// A slot has a *step* for each handler that returns, and one for all calls, which is `None`.
fn step_of(table: &Table, case: &Case) -> Option<(&'static str, Option<Recipe>)> {
    case.action.code().is_none().then(|| handler_of(table, case.action))
}

/// Whether the case is an immediate's and shares a step, which is then a probe for objects.
fn is_turned_away(table: &Table, profile: &Profile, case: &Case) -> bool {
    let class = table.class_of(case);
    let classes = [Some(table.guard.first(class)), table.guard.second_key(class)];
    let shares_step = |other| other != case && step_of(table, other) == step_of(table, case);
    classes.into_iter().flatten().any(|class| table.is_immediate(class))
        && profile.cases.iter().any(shares_step)
}

/// Whether a slot would turn away half of the site's cases, so that the site may ask for none.
pub fn may_prefer_a_stub(table: &Table, profile: &Profile) -> bool {
    let turned_away = profile.cases.iter().filter(|case| is_turned_away(table, profile, case));
    profile.state == SiteState::Polymorphic && 2 * turned_away.count() >= profile.cases.len()
}

/// The best body serves every case that a slot of its form can hold, and that it does not turn away.
/// If no slot is long enough for that, it is one whole step.
fn check_best(caller: &Caller, profile: &Profile, served: &[Case]) {
    let table = &caller.record.table;
    if may_prefer_a_stub(table, profile) {
        return;
    }
    let may_call = *form_of(caller) == Form::Calling;
    let step = |case: &Case| step_of(table, case);
    let mut due = profile.cases.clone();
    due.retain(|case| (may_call || step(case).is_some()) && !is_turned_away(table, profile, case));

    let mut steps = Vec::new();
    for case in &due {
        if !steps.contains(&step(case)) {
            steps.push(step(case));
        }
    }
    // A step takes less than half of the longest slot, unless it has two words or immediates to test.
    let is_plain = table.guard == Guard::OneWord && table.immediate_class().is_none();
    let surely_fit = if is_plain { 2 } else { 1 };
    let may_be_one_step = steps.len() > surely_fit && served != due;
    let has_no_probe = steps.len() == due.len();
    if (due.len() <= 1 && profile.cases.len() > 1) || (may_be_one_step && has_no_probe) {
        // Any one case will do, or an older body that has several.
        return;
    }
    if may_be_one_step {
        due.retain(|case| step(case) == step(&served[0]));
    }
    assert_eq!(served, due, "what {:?} serves of {profile:x?}", caller.place);
}

/// The kind of a built-in action, or the recipe of any other.
fn handler_of(table: &Table, action: Action) -> (&'static str, Option<Recipe>) {
    (coverage::name_of(action.kind()), table.recipe_of(action))
}

pub fn have_one_handler(table: &Table, one: Action, other: Action) -> bool {
    handler_of(table, one) == handler_of(table, other)
}

fn body_for(table: &Table, profile: &Profile, actions: &[Action]) -> Body {
    let first = actions[0];
    let varies = |&operand: &usize| {
        actions.iter().any(|&action| operands(action)[operand] != operands(first)[operand])
    };
    if actions.len() == 1 {
        return if profile.cases.len() == 1 { Body::Case } else { Body::CaseOfSeveral };
    }
    if !actions.iter().all(|&action| have_one_handler(table, action, first)) {
        let all_call = actions.iter().all(|action| action.code().is_some());
        return if all_call { Body::Mixed } else { Body::Steps };
    }
    match (0..3).filter(varies).count() {
        0 => Body::SetTest,
        1 if matches!(first.kind(), ActionKind::Call(_)) => Body::Callees,
        1 => Body::OperandTable,
        _ => Body::Records,
    }
}

/// The action's two long operands and its offset.
pub fn operands(action: Action) -> [u64; 3] {
    match action.kind() {
        ActionKind::Call(code) => [code.addr() as u64, 0, 0],
        ActionKind::CallWith(code, data) => [code.addr() as u64, data, 0],
        ActionKind::Constant(value) => [0, value, 0],
        ActionKind::Field64(offset) | ActionKind::Field32(offset) => [0, 0, offset as u64],
        ActionKind::Handler(_, it) => [it.first, it.second, it.offset as u64],
        other => panic!("{other:?} is new"),
    }
}

/// The best body finds whatever the VM's tables have. Returns `None` if the body may be one case.
fn check_megamorphic(caller: &Caller, standing: &Standing, served: &[usize]) -> Option<Body> {
    let record = &caller.record;
    let body = match standing.profile.state {
        SiteState::Vtable => Body::Vtable,
        SiteState::Itable => Body::Itable,
        _ => Body::SelectorTable,
    };
    if standing.is_best && body != Body::SelectorTable && *form_of(caller) == Form::Calling {
        let is_in_tables = |&class: &usize| {
            let first = record.table.guard.first(class);
            !record.table.is_immediate(first)
                && record.table.vtable_slot(record.selector, first) != 0
                && (body == Body::Vtable || Table::has_interface(first, record.selector))
        };
        let due = Vec::from_iter((0..CLASSES).filter(is_in_tables));
        assert_eq!(served, due, "what a slot serves of {:x?}", standing.profile);
    }
    (served.len() > 1).then_some(body)
}

fn note_coverage(caller: &Caller, body: Body, served: &[usize]) {
    let record = &caller.record;
    let is_foreign = caller.way.is_foreign();
    let form = FormKind::of(form_of(caller));
    coverage::note(Seen::BodyInMemory { body, is_foreign });
    coverage::note(Seen::BodyInForm(body, form));
    coverage::note(Seen::FormInMemory { form, is_foreign });
    coverage::note_if(form_of(caller).shares_a_register(), Seen::SharedRegister { is_foreign });
    if !matches!(body, Body::Binding | Body::ForEveryReceiver) {
        coverage::note(Seen::SlotGuard { guard: record.table.guard, is_probe: served.len() > 1 });
    }
    for &class in served.iter().filter(|_| body != Body::Binding) {
        let recipe = record.table.recipe_of(record.table.method(record.selector, class).action);
        for &work in recipe.iter().flat_map(|recipe| recipe.work()) {
            coverage::note(Seen::HandlerInSlot { work, is_foreign });
        }
    }
}
