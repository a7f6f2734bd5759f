//! One call or lookup, the resolver that it may reach, and the check of its result.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use picache::{Action, Answer, Code, CodePtr, Family, Miss, Reason, SiteState};
use picache_testkit::port;

use crate::coverage::{self, Seen};
use crate::guard::Guard;
use crate::operations::Meddler;
use crate::oracle::{Fields, Method, Table};
use crate::vm::{Binding, Caller, Handle, Record, Vm};
pub use crate::way::Way;
use crate::{checks, operations, recovery};

const MAX_DEPTH: usize = 3;
const COLLECTION_ODDS: usize = 16;

/// What is called.
pub enum Target {
    /// With this selector.
    Family(Family, Rc<Table>, usize),
    Site(Rc<Handle>),
    /// It does not hold the site, which the resolver is free to drop.
    Function {
        function: CodePtr,
        record: Rc<Record>,
        is_attached: bool,
        /// The function takes the receiver for its next argument too.
        passes_receiver_twice: bool,
    },
}

impl Target {
    pub fn entry(function: CodePtr, record: &Rc<Record>) -> Target {
        let record = Rc::clone(record);
        Target::Function { function, record, is_attached: true, passes_receiver_twice: false }
    }
}

/// What the resolver does besides answering, or the callee besides returning.
#[derive(Clone, Default)]
pub struct Mischief {
    /// It drops the handle of its own site.
    drops_site: bool,
    /// It begins by relocating its own family.
    collects: bool,
    /// Operations to run before it chooses its answer.
    before: usize,
    /// It then has the miss's words read again.
    refreshes: bool,
    /// Operations to run after it has chosen, when they can make the answer stale.
    after: usize,
    panics: bool,
    /// Which of the two rewrites the slot of this caller. A callee then runs the `after` operations.
    rewrites: Option<(Meddler, Weak<Caller>)>,
}

impl Mischief {
    pub fn none() -> Mischief {
        Mischief::default()
    }

    pub fn any(vm: &Vm, way: Way) -> Mischief {
        let operations = || if vm.depth() < MAX_DEPTH { vm.dice.pick(&[0, 0, 1, 2, 4]) } else { 0 };
        let panics = way.can_unwind() && vm.dice.one_in(6);
        let (collects, refreshes) = (vm.dice.one_in(COLLECTION_ODDS), vm.dice.one_in(2));
        Mischief {
            collects,
            before: operations() / 2,
            refreshes,
            after: operations(),
            panics,
            ..Mischief::none()
        }
    }

    pub fn dropping_site(vm: &Vm) -> Mischief {
        Mischief { drops_site: true, ..Mischief::any(vm, Way::Entry) }
    }

    pub fn rewriting(vm: &Vm, meddler: Meddler, caller: Weak<Caller>) -> Mischief {
        let usual = Mischief::any(vm, Way::Slot);
        Mischief { rewrites: Some((meddler, caller)), ..usual }
    }
}

/// What a mischievous resolver unwinds with.
struct Thrown;

pub struct Call {
    pub table: Rc<Table>,
    pub record: Option<Rc<Record>>,
    pub selector: usize,
    class: usize,
    way: Way,
    is_detached: bool,
    mischief: Mischief,
    /// Going by the events, as the call began.
    state: Option<SiteState>,
    /// Which of its class's two objects the receiver is.
    which: Cell<usize>,
    /// Those of both, when the test's own code last ran.
    fields: Cell<[Fields; 2]>,
    argument: Cell<u64>,
    /// Nothing has happened since a refresh that could keep its answer from being cached.
    is_fresh: Cell<bool>,
    /// Its site was megamorphic when the resolver began.
    was_megamorphic: Cell<bool>,
    /// Its site's number of reviews, as the call began.
    reviews: Option<u64>,
    answer: Cell<Option<Method>>,
    /// What a meddling callee is about to return. It has been checked already.
    callees_result: Cell<Option<u64>>,
    /// A resolver that passes a safepoint must keep its answer's code alive.
    answers_code: RefCell<Option<Rc<Code>>>,
}

#[derive(Debug, PartialEq, Eq)]
enum Outcome {
    Action(Action),
    Result(u64),
}

/// Makes the call and checks its outcome. Returns what the resolver chose, if it was asked.
pub fn perform(
    vm: &Vm,
    target: &Target,
    way: Way,
    class: usize,
    mischief: Mischief,
) -> Option<Method> {
    let call = Rc::new(Call::new(vm, target, way, class, mischief));
    vm.calls.borrow_mut().push(Rc::clone(&call));
    vm.is_callee_awaited.set(matches!(call.mischief.rewrites, Some((Meddler::Callee, _))));
    let outcome = catch_unwind(AssertUnwindSafe(|| call.enter(vm, target)));
    vm.is_callee_awaited.set(false);
    vm.calls.borrow_mut().pop();
    // A sample may change the cases of a site that counts.
    let is_counting = call.record.as_ref().is_some_and(|record| record.is_counting.get());
    checks::reasons(
        vm,
        if is_counting { &[Reason::Miss, Reason::Relearn] } else { &[Reason::Miss] },
    );
    match outcome {
        Ok(Outcome::Result(result)) if call.callees_result.get().is_some() => {
            assert_eq!(Some(result), call.callees_result.get(), "a callee's result was lost");
        }
        Ok(outcome) => {
            call.check(target, &outcome);
            call.check_cached_if_fresh(vm);
        }
        Err(payload) if payload.is::<Thrown>() => coverage::note(Seen::Panic(way)),
        Err(failure) => resume_unwind(failure),
    }
    call.answer.get()
}

/// The resolver of the family whose table has that `identity`.
pub fn resolve(identity: &Arc<()>, miss: &mut Miss<'_>) -> Answer {
    let vm = Vm::current();
    let call = Rc::clone(vm.calls.borrow().last().expect("only a call or a lookup resolves"));
    assert!(Arc::ptr_eq(&call.table.identity, identity), "another family's resolver ran");
    assert_ne!(call.way, Way::LookupWith, "the resolver that stands in was passed over");
    call.resolve(&vm, miss)
}

/// Each native method calls this before it returns `result`.
pub fn reach_callee(result: u64) {
    let vm = Vm::current();
    if !vm.is_callee_awaited.take() {
        return;
    }
    let call = Rc::clone(vm.calls.borrow().last().expect("a call awaits its callee"));
    // The result can be checked only while the table is as it was.
    call.action_for(&Outcome::Result(result));
    call.callees_result.set(Some(result));
    call.rewrite_slot_if(&vm, Meddler::Callee);
    for _ in 0..call.mischief.after {
        operations::any(&vm);
    }
}

impl Call {
    fn new(vm: &Vm, target: &Target, way: Way, class: usize, mischief: Mischief) -> Call {
        let (table, selector, record) = match target {
            Target::Family(_, table, selector) => (table, *selector, None),
            Target::Site(handle) => {
                (&handle.record.table, handle.record.selector, Some(&handle.record))
            }
            Target::Function { record, .. } => (&record.table, record.selector, Some(record)),
        };
        if let Some(record) = record {
            record.met.set(record.met.get() | 1 << class);
            record.past.ever_met.update(|classes| classes | 1 << class);
        }
        let which = vm.dice.below(2);
        let argument = match target {
            Target::Function { passes_receiver_twice: true, .. } => table.receiver(class, which),
            _ => table.argument(&vm.dice, class),
        };
        Call {
            table: Rc::clone(table),
            record: record.cloned(),
            selector,
            class,
            way,
            is_detached: matches!(target, Target::Function { is_attached: false, .. }),
            mischief,
            state: record.filter(|_| vm.plan.has_hook).map(|record| record.announced.get()),
            which: Cell::new(which),
            fields: Cell::new([0, 1].map(|which| table.fields(class, which))),
            argument: Cell::new(argument),
            is_fresh: Cell::new(false),
            was_megamorphic: Cell::new(false),
            reviews: record.map(|record| recovery::reviews(vm, record)),
            answer: Cell::new(None),
            callees_result: Cell::new(None),
            answers_code: RefCell::new(None),
        }
    }

    fn binding(&self) -> Binding {
        self.record.as_ref().map_or(Binding::None, |record| record.binding)
    }

    /// The class that the resolver is asked about.
    pub fn asked_class(&self) -> usize {
        match self.binding() {
            Binding::Class(class) => class,
            Binding::None | Binding::FirstReceiver => self.class,
        }
    }

    fn receiver(&self) -> u64 {
        self.table.receiver(self.class, self.which.get())
    }

    fn fields_now(&self) -> [Fields; 2] {
        [0, 1].map(|which| self.table.fields(self.class, which))
    }

    fn enter(&self, vm: &Vm, target: &Target) -> Outcome {
        let ((key, own_second), receiver) = (self.table.keys(self.class), self.receiver());
        let selector = self.table.selector_word(self.selector);
        let stand_in = |miss: &mut Miss<'_>| self.resolve(&Vm::current(), miss);
        // A family with one word ignores the second.
        let second = match self.table.guard {
            Guard::OneWord => vm.dice.one_in(4).then_some(self.argument.get()),
            _ => Some(own_second),
        };
        Outcome::Action(match (target, self.way, second) {
            (Target::Family(family, ..), Way::Lookup, None) => family.lookup(selector, key),
            (Target::Family(family, ..), Way::Lookup, Some(second)) => {
                family.lookup2(selector, key, second)
            }
            (Target::Family(family, ..), _, None) => family.lookup_with(selector, key, stand_in),
            (Target::Family(family, ..), _, Some(second)) => {
                family.lookup2_with(selector, key, second, stand_in)
            }
            (Target::Site(handle), Way::Lookup, None) => handle.site.lookup(key),
            (Target::Site(handle), Way::Lookup, Some(second)) => handle.site.lookup2(key, second),
            (Target::Site(handle), Way::LookupWith, None) => handle.site.lookup_with(key, stand_in),
            (Target::Site(handle), Way::LookupWith, Some(second)) => {
                handle.site.lookup2_with(key, second, stand_in)
            }
            // SAFETY: the receiver is an object of the family's table, and so is the argument if a
            // key is loaded from it.
            (Target::Site(handle), ..) => unsafe {
                let (site, family) = (&handle.site, handle.site.family());
                let keys = (family.key_of(receiver), family.second_key_of(self.argument.get()));
                assert_eq!(keys, (key, own_second));
                match second {
                    None => site.dispatch(receiver),
                    Some(_) => site.dispatch2(receiver, self.argument.get()),
                }
            },
            (Target::Function { function, .. }, ..) => {
                type Marking = unsafe extern "C-unwind" fn(u64, u64, *mut u64) -> u64;
                let mark = vm.fallback_mark.as_ptr();
                // SAFETY: so are these, and the table's actions suit a `port::Method`, which ignores
                // the mark. The function has not been reclaimed, and the resolver unwinds only through
                // ways that can.
                let result =
                    unsafe { function.cast::<Marking>()(receiver, self.argument.get(), mark) };
                return Outcome::Result(result);
            }
        })
    }

    fn resolve(&self, vm: &Vm, miss: &mut Miss<'_>) -> Answer {
        assert!(self.answer.get().is_none(), "one call asked twice");
        assert!(!vm.is_callee_awaited.get(), "a slot no longer serves a call that it just did");
        vm.totals.borrow_mut().misses += 1;
        checks::reasons(vm, &[Reason::Miss]);
        self.check_question(miss);
        assert_eq!(self.fields_now(), self.fields.get(), "a call stored before it missed");
        coverage::note_if(self.table.family().is_none(), Seen::FamilyWithNoHandle);
        if vm.dice.one_in(4) {
            self.table.handle.replace(Some(miss.family()));
        }

        if let Some(handle) = self.record.as_ref().and_then(|record| record.handle.upgrade()) {
            self.was_megamorphic.set(handle.site.profile().state.is_megamorphic());
            if self.mischief.drops_site {
                vm.sites.remove(&handle);
            }
        }
        if self.mischief.collects {
            operations::collect(vm, &self.table, self.selector, self.asked_class());
        }
        self.rewrite_slot_if(vm, Meddler::Resolver);
        (0..self.mischief.before).for_each(|_| operations::any(vm));
        if self.mischief.refreshes {
            self.refresh(miss);
        }
        let current = || self.table.method(self.selector, self.asked_class());
        let method = current();
        self.answer.set(Some(method));
        if let Some(record) =
            self.record.as_ref().filter(|_| self.table.answer_binds(self.selector))
        {
            record.had_binding_answer.set(true);
        }
        self.answers_code.replace(self.table.code_of(method.action));
        (0..self.mischief.after).for_each(|_| operations::any(vm));
        if self.mischief.panics {
            resume_unwind(Box::new(Thrown));
        }

        // As a moving collector would.
        if let Some(receiver) = miss.arg_mut(0) {
            let which = vm.dice.below(2);
            coverage::note_if(self.which.replace(which) != which, Seen::MovedReceiver);
            *receiver = self.receiver();
        }
        self.fields.set(self.fields_now());
        let is_gone = self.record.as_ref().is_some_and(|record| !record.is_alive());
        coverage::note_if(is_gone && !self.is_detached, Seen::SiteDroppedInItsResolver);
        coverage::note_if(current().action != method.action, Seen::OvertakenAnswer);
        coverage::note_if(method.once, Seen::OnceAnswer);
        coverage::note_if(self.has_moved(miss), Seen::AnswerWithOldWords);
        method.answer(&self.table)
    }

    /// Rewrites the slot that the call went through, if that is the task of `meddler`.
    fn rewrite_slot_if(&self, vm: &Vm, meddler: Meddler) {
        if let Some((chosen, caller)) = &self.mischief.rewrites
            && *chosen == meddler
            && let Some(caller) = caller.upgrade()
        {
            operations::rewrite(vm, self, &caller, meddler);
        }
    }

    fn has_moved(&self, miss: &Miss<'_>) -> bool {
        (miss.key(), miss.second_key()) != self.table.keys(self.asked_class())
    }

    fn refresh(&self, miss: &mut Miss<'_>) {
        let ((key, second), has_moved) = (self.table.keys(self.class), self.has_moved(miss));
        if self.table.guard == Guard::SecondSelector {
            self.argument.set(second);
        }
        let in_machine_code = miss.arg_mut(1).map(|it| *it = self.argument.get()).is_some();
        if in_machine_code {
            // SAFETY: the arguments are as they were described to the family.
            unsafe { miss.refresh() }
        } else {
            miss.refresh_with(key, second);
        }
        // With no site to read them from, the other words stay as they were.
        if self.record.as_ref().is_some_and(|record| record.is_alive()) {
            self.check_question(miss);
            self.is_fresh.set(self.mischief.after == 0);
            coverage::note_if(has_moved, Seen::Refreshed { in_machine_code });
        }
    }

    fn check_cached_if_fresh(&self, vm: &Vm) {
        let is_due = self.is_fresh.get() && self.answer.get().is_some_and(|answer| !answer.once);
        let handle = self.record.as_ref().and_then(|record| record.handle.upgrade());
        let Some(handle) = handle.filter(|_| is_due && !vm.may_be_full()) else { return };
        if self.was_megamorphic.get() && vm.may_skip_tables() {
            return;
        }
        // A review may have taken the answer away again.
        if vm.plan.tidies && self.reviews != Some(recovery::reviews(vm, &handle.record)) {
            return;
        }
        let asks =
            |target, class| perform(vm, &target, Way::Lookup, class, Mischief::none()).is_some();
        // A megamorphic site's answer goes to the selector's table. If the resolver has reset the site,
        // or brought it to a verdict, then the site no longer looks there.
        let has_left_table =
            self.was_megamorphic.get() && !handle.site.profile().state.is_megamorphic();
        let family =
            Target::Family(handle.site.family().clone(), Rc::clone(&self.table), self.selector);
        if asks(Target::Site(handle), self.class) {
            let is_in_table = has_left_table && !asks(family, self.asked_class());
            assert!(is_in_table, "a refreshed answer was not cached");
        }
    }

    fn check_question(&self, miss: &Miss<'_>) {
        assert_eq!(miss.selector(), self.table.selector_word(self.selector));
        assert_eq!((miss.key(), miss.second_key()), self.table.keys(self.asked_class()));
        if !self.is_detached {
            assert_eq!(miss.site(), self.record.as_ref().map(|record| record.id));
            assert_eq!(
                miss.user_word(),
                self.record.as_ref().map_or(0, |record| record.user_word.get())
            );
        }
        let is_call = self.way.runs_machine_code();
        let arguments = [self.receiver(), self.argument.get()].map(|word| is_call.then_some(word));
        assert_eq!(([miss.arg(0), miss.arg(1)], miss.caller().is_some()), (arguments, is_call));
    }

    /// Whether `action` would give this result, and leave the objects as they are now.
    fn explains(&self, action: Action, result: u64) -> bool {
        let (which, before, after) = (self.which.get(), self.fields.get(), self.fields_now());
        let arguments = [self.receiver(), self.argument.get()];
        // SAFETY: the action is in the table now, or is the answer, whose code this call keeps.
        let effect = unsafe { self.table.effect_of(action, arguments, before[which]) };
        effect.explains(result, after[which]) && before[1 - which] == after[1 - which]
    }

    /// Carries out what a lookup gave, as an interpreter would.
    fn interpret(&self, family: &Family, action: Action) {
        let arguments = [self.receiver(), self.argument.get()];
        // SAFETY: the action is as in `explains`. It touches only the receiver's fields, and any
        // code that it names is a `port::Method`.
        let result = unsafe { port::interpret(family, action, arguments) };
        assert!(self.explains(action, result), "running {action:x?} gave {result:#x}");
    }

    /// The action that the call took. One that asked goes on with its answer. In any other, the table
    /// has not changed.
    fn action_for(&self, outcome: &Outcome) -> Action {
        let answer = self.answer.get();
        let allowed = match (answer, &self.record) {
            (Some(answer), _) => vec![answer.action],
            (None, Some(record)) => checks::cacheable_at(record, self.class),
            (None, None) => checks::cacheable(&self.table, self.selector, 1 << self.class),
        };
        let Some(&action) = allowed.iter().find(|&&action| match *outcome {
            Outcome::Action(found) => found == action,
            Outcome::Result(result) => self.explains(action, result),
        }) else {
            let (way, class, site) = (self.way, self.class, self.record.as_ref().map(|of| of.id));
            panic!("{way:?} at {site:?} with class {class} gave {outcome:x?}, not {allowed:x?}");
        };
        action
    }

    fn check(&self, target: &Target, outcome: &Outcome) {
        let answer = self.answer.get();
        assert!(answer.is_none() || !self.mischief.panics, "the resolver's panic was swallowed");
        let action = self.action_for(outcome);
        match target {
            Target::Family(family, ..) => self.interpret(family, action),
            Target::Site(handle) => self.interpret(handle.site.family(), action),
            Target::Function { .. } => {}
        }
        if let Some(state) = self.state.filter(|_| !self.is_detached) {
            let recipe = self.table.recipe_of(action);
            coverage::note_call(self.way, state, self.table.guard, recipe);
        }
        coverage::note(Seen::Action {
            kind: coverage::name_of(action.kind()),
            in_machine_code: self.way.runs_machine_code(),
            cached: answer.is_none(),
        });
    }
}
