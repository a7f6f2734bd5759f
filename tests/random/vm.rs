//! The handles that the program holds, and what it knows of each.
//!
//! A resolver or a callee runs operations too, so nothing here stays borrowed across a call.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use picache::{
    Attachment, Cause, Code, CodePtr, Engine, Epoch, Error, Reason, Site, SiteId, SiteState,
};
use picache_testkit::block::Arena;

use crate::assumptions::{Sweep, Watcher};
use crate::call::{Call, Way};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::gated::SlotPlace;
use crate::operations::{Point, Reading};
use crate::oracle::{CLASSES, Table};
use crate::plan::Plan;
use crate::recovery::Past;
use crate::slot::Slot;

pub struct Dice(RefCell<fastrand::Rng>);

impl Dice {
    pub fn word(&self) -> u64 {
        self.0.borrow_mut().u64(..)
    }

    /// A word of any width, since a stub may encode short ones differently.
    pub fn short(&self) -> u64 {
        (self.word() as i64 >> self.below(64)) as u64
    }

    pub fn below(&self, end: usize) -> usize {
        self.0.borrow_mut().usize(..end)
    }

    pub fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn shuffle<T>(&self, items: &mut [T]) {
        self.0.borrow_mut().shuffle(items);
    }
}

/// Things to choose from. One that is removed lives on while an operation is using it.
pub struct Pool<T>(RefCell<Vec<Rc<T>>>);

impl<T> Default for Pool<T> {
    fn default() -> Pool<T> {
        Pool(RefCell::default())
    }
}

impl<T> Pool<T> {
    pub fn add(&self, item: impl Into<Rc<T>>) -> Rc<T> {
        let item = item.into();
        self.0.borrow_mut().push(Rc::clone(&item));
        item
    }

    pub fn len(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn get(&self, index: usize) -> Rc<T> {
        Rc::clone(&self.0.borrow()[index])
    }

    pub fn all(&self) -> Vec<Rc<T>> {
        self.0.borrow().clone()
    }

    pub fn any(&self, dice: &Dice) -> Option<Rc<T>> {
        (self.len() > 0).then(|| self.get(dice.below(self.len())))
    }

    pub fn find(&self, accept: impl Fn(&T) -> bool) -> Option<Rc<T>> {
        self.0.borrow().iter().find(|item| accept(item)).cloned()
    }

    pub fn remove(&self, item: &Rc<T>) {
        let mut items = self.0.borrow_mut();
        if let Some(index) = items.iter().rposition(|other| Rc::ptr_eq(other, item)) {
            items.swap_remove(index);
        }
    }

    pub fn take_all(&self) -> Vec<Rc<T>> {
        self.0.take()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    None,
    FirstReceiver,
    Class(usize),
}

/// What is known of a site, whether or not it still has a handle.
pub struct Record {
    pub table: Rc<Table>,
    pub id: SiteId,
    pub user_word: Cell<u64>,
    pub selector: usize,
    pub limit: usize,
    pub binding: Binding,
    /// Its state once it is megamorphic.
    pub overflow: Cell<SiteState>,
    /// Its usual receivers are this many classes from the first.
    pub receivers: (usize, usize),
    pub handle: Weak<Handle>,
    pub attachments: Cell<u64>,
    pub slots: Cell<u64>,
    pub is_counting: Cell<bool>,
    /// A bit for each class that it has been called with since it was reset.
    pub met: Cell<u32>,
    pub past: Past,
    /// Its number of [reviews](crate::recovery::reviews), if it was megamorphic when last seen.
    pub megamorphic_at: Cell<Option<u64>>,
    /// The resolver has given it an answer that binds, at some time.
    pub had_binding_answer: Cell<bool>,
    /// It has been seen bound by such an answer.
    pub was_bound_by_answer: Cell<bool>,
    /// Its state, going by the events.
    pub announced: Cell<SiteState>,
}

impl Record {
    pub fn any_class(&self, dice: &Dice) -> usize {
        let (first, count) = self.receivers;
        (first + dice.below(count)) % CLASSES
    }

    pub fn is_alive(&self) -> bool {
        self.handle.strong_count() > 0 || self.attachments.get() > 0 || self.slots.get() > 0
    }
}

pub struct Handle {
    pub site: Site,
    pub record: Rc<Record>,
    pub entry: Cell<Option<CodePtr>>,
}

/// A function whose one branch is attached to a site, or has been.
pub struct Caller {
    pub record: Rc<Record>,
    pub way: Way,
    /// `None` once it must not be called.
    pub function: Cell<Option<CodePtr>>,
    pub branch: usize,
    pub attachment: RefCell<Option<Attachment>>,
    /// If the branch is the fallback of an inline slot.
    pub place: Option<SlotPlace>,
    pub slot: RefCell<Option<Slot>>,
    /// `None` if it is in foreign memory, or has been dropped. Callers that were attached together
    /// share one block.
    pub code: RefCell<Option<Rc<Code>>>,
    pub is_attached: Cell<bool>,
}

impl Caller {
    /// It has no slot and no block yet.
    pub fn new(
        handle: &Handle,
        way: Way,
        function: CodePtr,
        (branch, place): (usize, Option<SlotPlace>),
        attachment: Attachment,
    ) -> Caller {
        handle.record.attachments.update(|count| count + 1);
        Caller {
            record: Rc::clone(&handle.record),
            way,
            function: Cell::new(Some(function)),
            branch,
            attachment: RefCell::new(Some(attachment)),
            place,
            slot: RefCell::new(None),
            code: RefCell::new(None),
            is_attached: Cell::new(true),
        }
    }

    /// Whether its slot has one register for the receiver and the next argument.
    pub fn passes_receiver_twice(&self) -> bool {
        self.place.as_ref().is_some_and(|place| place.form.shares_a_register())
    }
}

/// What [`Engine::stats`] should say.
#[derive(Default)]
pub struct Totals {
    pub misses: u64,
    pub retargets: u64,
    pub invalidations: HashMap<Cause, u64>,
    pub families: usize,
}

pub struct Vm {
    pub plan: Plan,
    pub dice: Dice,
    engine: RefCell<Option<Engine>>,
    pub tables: Pool<Table>,
    /// Of every site that there has been.
    pub records: Pool<Record>,
    pub records_by_id: RefCell<HashMap<SiteId, Rc<Record>>>,
    pub sites: Pool<Handle>,
    pub callers: Pool<Caller>,
    /// The calls that are under way, innermost last.
    pub calls: RefCell<Vec<Rc<Call>>>,
    /// The site that operations are to prefer, while a run of them is aimed at one.
    pub focus: RefCell<Option<Rc<Record>>>,
    /// Each with its number, from 1.
    pub epochs: RefCell<Vec<(u64, Epoch)>>,
    pub epochs_taken: Cell<u64>,
    pub latest_reclaimed: Cell<u64>,
    /// A slot's fallback makes it other than zero.
    pub fallback_mark: Cell<u64>,
    /// The next native method to run is to meddle with the innermost call.
    pub is_callee_awaited: Cell<bool>,
    pub watchers: Pool<Watcher>,
    pub points: Pool<Point>,
    pub readings: Pool<Reading>,
    pub history: RefCell<Vec<Sweep>>,
    /// Of the events that no operation has yet accounted for.
    pub reasons: RefCell<Vec<Reason>>,
    pub totals: RefCell<Totals>,
    pub is_flooded: Cell<bool>,
    /// Last, so that it outlives the attachments and gates in it.
    pub foreign: OnceCell<Arena>,
}

/// Operations prefer one site until this is dropped.
pub struct Focus<'a>(&'a Vm);

impl Drop for Focus<'_> {
    fn drop(&mut self) {
        self.0.focus.take();
    }
}

thread_local! {
    /// Resolvers and hooks must be `Send`, so they find the VM here rather than capture it.
    static CURRENT: RefCell<Weak<Vm>> = const { RefCell::new(Weak::new()) };
}

impl Vm {
    pub fn run(plan: Plan, seed: u64, body: impl FnOnce(&Vm)) {
        let mut builder = plan.builder();
        if plan.has_hook {
            builder = builder.on_event(|event| checks::event(&Vm::current(), event));
        }
        let engine = if plan.lookup_only { builder.build_for_lookups() } else { builder.build() };
        let engine = engine.unwrap();
        assert_eq!(engine.patching().err(), plan.lookup_only.then_some(Error::LookupOnly));
        let vm = Rc::new(Vm {
            plan,
            dice: Dice(RefCell::new(fastrand::Rng::with_seed(seed))),
            engine: RefCell::new(Some(engine)),
            tables: Pool::default(),
            records: Pool::default(),
            records_by_id: RefCell::default(),
            sites: Pool::default(),
            callers: Pool::default(),
            calls: RefCell::default(),
            focus: RefCell::default(),
            epochs: RefCell::default(),
            epochs_taken: Cell::new(0),
            latest_reclaimed: Cell::new(0),
            fallback_mark: Cell::new(0),
            is_callee_awaited: Cell::new(false),
            watchers: Pool::default(),
            points: Pool::default(),
            readings: Pool::default(),
            history: RefCell::default(),
            reasons: RefCell::default(),
            totals: RefCell::default(),
            is_flooded: Cell::new(false),
            foreign: OnceCell::new(),
        });
        CURRENT.set(Rc::downgrade(&vm));
        body(&vm);
        CURRENT.set(Weak::new());
    }

    pub fn current() -> Rc<Vm> {
        CURRENT.with_borrow(Weak::upgrade).expect("a VM is running")
    }

    pub fn engine(&self) -> Engine {
        self.engine.borrow().clone().expect("only the ending takes the engine")
    }

    pub fn take_engine(&self) -> Option<Engine> {
        self.engine.take()
    }

    /// The site that an event or a report names, by both of its names.
    pub fn record(&self, site: SiteId, user_word: u64) -> Rc<Record> {
        let record = Rc::clone(&self.records_by_id.borrow()[&site]);
        assert_eq!(user_word, record.user_word.get(), "the user word of {site:?}");
        record
    }

    /// Whether an answer may go uncached for want of room.
    pub fn may_be_full(&self) -> bool {
        let is_reached = |limit| self.engine().stats().hashed_answers >= limit as u64;
        !self.plan.is_roomy() || self.plan.hashed_limit.is_some_and(is_reached)
    }

    /// Whether a site may ask the resolver and leave the tables alone. One that full tables have kept
    /// turning away does so for a while, even once they have room.
    pub fn may_skip_tables(&self) -> bool {
        self.plan.hashed_limit.is_some()
    }

    /// How many resolvers and callees the running operation is inside.
    pub fn depth(&self) -> usize {
        self.calls.borrow().len()
    }

    /// Often the call that is being resolved, since meddling with that is the hard case.
    pub fn maybe_interrupted(&self) -> Option<Rc<Call>> {
        self.calls.borrow().last().filter(|_| !self.dice.one_in(3)).cloned()
    }

    pub fn focus_on(&self, record: &Rc<Record>) -> Focus<'_> {
        self.focus.replace(Some(Rc::clone(record)));
        Focus(self)
    }

    /// Often the site of the call that is being resolved, or else the one in focus.
    fn preferred_site(&self) -> Option<Rc<Record>> {
        let own = self.maybe_interrupted().and_then(|call| call.record.clone());
        own.or_else(|| self.focus.borrow().clone().filter(|_| !self.dice.one_in(8)))
    }

    pub fn any_site(&self) -> Option<Rc<Handle>> {
        let own = self.preferred_site().and_then(|record| record.handle.upgrade());
        own.or_else(|| self.sites.any(&self.dice))
    }

    pub fn any_caller(&self) -> Option<Rc<Caller>> {
        let own = self
            .preferred_site()
            .and_then(|record| self.callers.find(|caller| Rc::ptr_eq(&caller.record, &record)));
        own.or_else(|| self.callers.any(&self.dice))
    }

    /// A table, selector and class, usually ones whose answer is cached, watched or being resolved.
    pub fn any_send(&self) -> (Rc<Table>, usize, usize) {
        let dice = &self.dice;
        if let Some(call) = self.maybe_interrupted() {
            return (Rc::clone(&call.table), call.selector, call.asked_class());
        }
        if let Some(handle) = self.focus.borrow().as_ref().and_then(|it| it.handle.upgrade()) {
            let record = &handle.record;
            let met = (0..CLASSES)
                .map(|_| dice.below(CLASSES))
                .find(|it| record.met.get() >> it & 1 == 1);
            return (Rc::clone(&record.table), record.selector, met.unwrap_or(0));
        }
        if let Some(watched) =
            dice.one_in(4).then(|| self.watchers.any(dice)?.any_send(dice)).flatten()
        {
            return watched;
        }
        if let Some(handle) = self.sites.any(dice).filter(|_| !dice.one_in(8)) {
            let record = &handle.record;
            return (Rc::clone(&record.table), record.selector, record.any_class(dice));
        }
        let table = self.tables.any(dice).expect("a program starts with a family");
        let selector = dice.below(table.selectors());
        (table, selector, dice.below(CLASSES))
    }

    /// The outcome of a request for code memory, which may fail only as the plan allows.
    #[track_caller]
    pub fn granted<T>(&self, outcome: Result<T, Error>) -> Option<T> {
        match outcome {
            Ok(granted) if !self.plan.lookup_only => return Some(granted),
            Err(Error::LookupOnly) if self.plan.lookup_only => {
                coverage::note(Seen::LookupOnlyRefusal)
            }
            Err(Error::BudgetExhausted { .. }) if !self.plan.is_roomy() => {
                coverage::note(Seen::FullBudget)
            }
            other => panic!("{:?} under {:?}", other.map(drop), self.plan),
        }
        None
    }
}
