//! One call or lookup, the resolver that it may reach, and the check of its result.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use picache::{Action, Answer, Code, CodePtr, Family, Miss, Reason};

use crate::coverage::{self, Seen};
use crate::oracle::{self, Method, Table};
use crate::support::port::Method as Function;
use crate::vm::{Binding, Handle, Record, Vm};
use crate::{checks, operations};

const MAX_DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    Lookup,
    LookupWith,
    Dispatch,
    Entry,
    Aligned,
    /// Whatever alignment a compiler happened to give it.
    Unaligned,
    Tail,
    Foreign,
    ForeignTail,
}

impl Way {
    pub const ATTACHED: [Way; 5] =
        [Way::Aligned, Way::Unaligned, Way::Tail, Way::Foreign, Way::ForeignTail];
    pub const INTO_A_SITE: [Way; 9] = {
        let [a, b, c, d, e] = Way::ATTACHED;
        [Way::Lookup, Way::LookupWith, Way::Dispatch, Way::Entry, a, b, c, d, e]
    };

    fn runs_machine_code(self) -> bool {
        !matches!(self, Way::Lookup | Way::LookupWith | Way::Dispatch)
    }

    /// The others return to a frame of generated code, which has no unwind information.
    pub fn can_unwind(self) -> bool {
        !matches!(self, Way::Aligned | Way::Unaligned | Way::Foreign)
    }
}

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
    },
}

/// What the resolver does besides answering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mischief {
    /// Operations to run before it chooses its answer.
    before: usize,
    /// And after, when they can make the answer stale.
    after: usize,
    panics: bool,
}

impl Mischief {
    pub fn none() -> Mischief {
        Mischief::default()
    }

    pub fn any(vm: &Vm, way: Way) -> Mischief {
        let operations = || if vm.depth() < MAX_DEPTH { vm.dice.pick(&[0, 0, 1, 2, 4]) } else { 0 };
        let panics = way.can_unwind() && vm.dice.one_in(6);
        Mischief { before: operations() / 2, after: operations(), panics }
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
    receiver: Cell<u64>,
    argument: u64,
    answer: Cell<Option<Method>>,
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
    let outcome = catch_unwind(AssertUnwindSafe(|| call.enter(target)));
    vm.calls.borrow_mut().pop();
    checks::reasons(vm, &[Reason::Miss]);
    match outcome {
        Ok(outcome) => call.check(&outcome),
        Err(payload) if payload.is::<Thrown>() => coverage::note(Seen::Panic(way)),
        Err(failure) => resume_unwind(failure),
    }
    call.answer.get()
}

/// The resolver of the family that is at `index` in [`Vm::tables`].
pub fn resolve(index: usize, miss: &mut Miss<'_>) -> Answer {
    let vm = Vm::current();
    let call = Rc::clone(vm.calls.borrow().last().expect("only a call or a lookup resolves"));
    assert!(Rc::ptr_eq(&call.table, &vm.tables.get(index)), "another family's resolver ran");
    assert_ne!(call.way, Way::LookupWith, "the resolver that stands in was passed over");
    call.resolve(&vm, miss)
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
        }
        Call {
            table: Rc::clone(table),
            record: record.cloned(),
            selector,
            class,
            way,
            is_detached: matches!(target, Target::Function { is_attached: false, .. }),
            mischief,
            receiver: Cell::new(table.receiver(class, vm.dice.below(2))),
            argument: vm.dice.word(),
            answer: Cell::new(None),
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

    fn enter(&self, target: &Target) -> Outcome {
        let (key, receiver) = (self.table.key(self.class), self.receiver.get());
        let selector = self.table.selector_word(self.selector);
        let stand_in = |miss: &mut Miss<'_>| self.resolve(&Vm::current(), miss);
        Outcome::Action(match (target, self.way) {
            (Target::Family(family, ..), Way::Lookup) => family.lookup(selector, key),
            (Target::Family(family, ..), _) => family.lookup_with(selector, key, stand_in),
            (Target::Site(handle), Way::Lookup) => handle.site.lookup(key),
            (Target::Site(handle), Way::LookupWith) => handle.site.lookup_with(key, stand_in),
            // SAFETY: the receiver is an object of the family's table.
            (Target::Site(handle), _) => unsafe {
                assert_eq!(handle.site.family().key_of(receiver), key);
                handle.site.dispatch(receiver)
            },
            (Target::Function { function, .. }, _) => {
                // SAFETY: so is this one, and the table's actions suit a `Function`. The function
                // has not been reclaimed, and the resolver unwinds only through ways that can.
                let result = unsafe { function.cast::<Function>()(receiver, self.argument) };
                return Outcome::Result(result);
            }
        })
    }

    fn resolve(&self, vm: &Vm, miss: &mut Miss<'_>) -> Answer {
        assert!(self.answer.get().is_none(), "one call asked twice");
        vm.totals.borrow_mut().misses += 1;
        checks::reasons(vm, &[Reason::Miss]);
        self.check_question(miss);
        coverage::note_if(self.table.family().is_none(), Seen::FamilyWithNoHandle);
        if vm.dice.one_in(4) {
            self.table.handle.replace(Some(miss.family()));
        }

        (0..self.mischief.before).for_each(|_| operations::any(vm));
        let current = || self.table.method(self.selector, self.asked_class());
        let method = current();
        self.answer.set(Some(method));
        self.answers_code.replace(self.table.code_of(method.action));
        (0..self.mischief.after).for_each(|_| operations::any(vm));
        if self.mischief.panics {
            resume_unwind(Box::new(Thrown));
        }

        // As a moving collector would.
        if let Some(receiver) = miss.arg_mut(0) {
            *receiver = self.table.receiver(self.class, vm.dice.below(2));
            coverage::note_if(self.receiver.replace(*receiver) != *receiver, Seen::MovedReceiver);
        }
        let is_gone = self.record.as_ref().is_some_and(|record| !record.is_alive());
        coverage::note_if(is_gone && !self.is_detached, Seen::SiteDroppedInItsResolver);
        coverage::note_if(current().action != method.action, Seen::OvertakenAnswer);
        coverage::note_if(method.once, Seen::OnceAnswer);
        method.answer()
    }

    fn check_question(&self, miss: &Miss<'_>) {
        assert_eq!(miss.selector(), self.table.selector_word(self.selector));
        assert_eq!(miss.key(), self.table.key(self.asked_class()));
        if !self.is_detached {
            assert_eq!(miss.site(), self.record.as_ref().map(|record| record.id));
            assert_eq!(miss.user_word(), self.record.as_ref().map_or(0, |record| record.user_word));
        }
        let is_call = self.way.runs_machine_code();
        let arguments = [self.receiver.get(), self.argument].map(|word| is_call.then_some(word));
        assert_eq!(([miss.arg(0), miss.arg(1)], miss.caller().is_some()), (arguments, is_call));
    }

    fn outcome_of(&self, action: Action) -> Outcome {
        if !self.way.runs_machine_code() {
            return Outcome::Action(action);
        }
        // SAFETY: the action is in the table now, or is the answer, whose code this call keeps.
        Outcome::Result(unsafe { oracle::result_of(action, self.receiver.get(), self.argument) })
    }

    /// A call that asked goes on with its answer. In any other, the table has not changed.
    fn check(&self, outcome: &Outcome) {
        let answer = self.answer.get();
        assert!(answer.is_none() || !self.mischief.panics, "the resolver's panic was swallowed");
        let allowed = match (answer, &self.record) {
            (Some(answer), _) => vec![answer.action],
            (None, Some(record)) => checks::cacheable_at(record, self.class),
            (None, None) => checks::cacheable(&self.table, self.selector, 1 << self.class),
        };
        let Some(action) = allowed.iter().find(|&&action| self.outcome_of(action) == *outcome)
        else {
            let (way, class, site) = (self.way, self.class, self.record.as_ref().map(|of| of.id));
            panic!("{way:?} at {site:?} with class {class} gave {outcome:x?}, not {allowed:x?}");
        };
        coverage::note(Seen::Action {
            kind: coverage::name_of(action.kind()),
            in_machine_code: self.way.runs_machine_code(),
            cached: answer.is_none(),
        });
    }
}
