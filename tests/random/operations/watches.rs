//! Watches, and the cases that are read from profiles and added to them later.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use picache::{Case, Error};

use super::changes;
use crate::assumptions::{Assumed, Sweep, Verdict, Watcher};
use crate::call::{self, Mischief, Target, Way};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::TOKENS;
use crate::scopes::Answers;
use crate::vm::{Binding, Handle, Record, Vm};

const MAX_WATCHES: usize = 10;
const MAX_READINGS: usize = 6;
/// After this many invalidations a case may be refused, whatever they were.
const REMEMBERED: usize = 256;

/// A case that a compiler has read, and has yet to watch.
pub struct Reading {
    pub record: Rc<Record>,
    pub case: Case,
    /// The length of [`Vm::history`] then.
    time: usize,
}

pub fn new_watch(vm: &Vm) -> Option<()> {
    // Those that have fired make way, or they would crowd out the rest.
    if vm.watchers.len() >= MAX_WATCHES {
        let spent = vm.watchers.find(|watcher| watcher.has_fired.get());
        forget(vm, &spent.or_else(|| vm.watchers.any(&vm.dice))?);
    }
    let user_word = vm.dice.word();
    let watch = vm.engine().watch(user_word);
    assert!(!watch.has_fired());
    vm.watchers.add(Watcher {
        user_word,
        handle: RefCell::new(Some(watch)),
        cases: RefCell::default(),
        tokens: RefCell::default(),
        has_fired: Cell::new(false),
    });
    Some(())
}

/// Usually one that has yet to fire.
pub fn any_watcher(vm: &Vm) -> Option<Rc<Watcher>> {
    let watcher = vm.watchers.any(&vm.dice);
    if watcher.as_ref().is_some_and(|it| !it.has_fired.get() || vm.dice.one_in(4)) {
        return watcher;
    }
    new_watch(vm)?;
    Some(vm.watchers.get(vm.watchers.len() - 1))
}

/// Its watchpoints keep it alive, if it has any.
pub fn drop_watch(vm: &Vm) -> Option<()> {
    let watcher = vm.watchers.any(&vm.dice)?;
    if watcher.is_plain() {
        _ = watcher.handle.take()
    } else {
        forget(vm, &watcher)
    }
    forget_if_gone(vm, &watcher);
    Some(())
}

fn forget(vm: &Vm, watcher: &Rc<Watcher>) {
    while let Some(point) = vm.points.find(|point| Rc::ptr_eq(&point.watcher, watcher)) {
        vm.points.remove(&point);
    }
    vm.watchers.remove(watcher);
}

/// No report may name a watch that nothing holds.
pub fn forget_if_gone(vm: &Vm, watcher: &Rc<Watcher>) {
    let point = vm.points.find(|it| Rc::ptr_eq(&it.watcher, watcher) && it.holds_its_watch());
    if point.is_none() && watcher.handle.borrow().is_none() {
        forget(vm, watcher);
    }
}

pub fn add_token(vm: &Vm) -> Option<()> {
    let (watcher, table, token) = (any_watcher(vm)?, vm.any_send().0, vm.dice.word() % TOKENS);
    watcher.watch()?.add_token(&table.family()?, table.token_word(token)).unwrap();
    watcher.tokens.borrow_mut().push((table, token));
    Some(())
}

fn read(vm: &Vm) -> Option<Reading> {
    let handle = vm.any_site()?;
    let cases = Some(checks::profile(vm, &handle).cases).filter(|cases| !cases.is_empty())?;
    let (case, time) = (vm.dice.pick(&cases), vm.history.borrow().len());
    Some(Reading { record: Rc::clone(&handle.record), case, time })
}

pub fn read_case(vm: &Vm) -> Option<()> {
    let reading = read(vm)?;
    if vm.readings.len() >= MAX_READINGS {
        vm.readings.remove(&vm.readings.any(&vm.dice)?);
    }
    vm.readings.add(reading);
    Some(())
}

pub fn add_case_now(vm: &Vm) -> Option<()> {
    add(vm, &read(vm)?)
}

/// Has a new watch hold the site's case for `class`, if the site has one.
pub fn add_class(vm: &Vm, handle: &Handle, class: usize) -> Option<()> {
    let record = Rc::clone(&handle.record);
    let cases = checks::profile(vm, handle).cases;
    let case = cases.into_iter().find(|case| record.table.class_of(case) == class)?;
    let time = vm.history.borrow().len();
    new_watch(vm)?;
    let watcher = vm.watchers.get(vm.watchers.len() - 1);
    add_to(vm, &watcher, &Reading { record, case, time })?;
    (!watcher.is_empty()).then_some(())
}

pub fn add_case_later(vm: &Vm) -> Option<()> {
    let reading = vm.readings.any(&vm.dice)?;
    if !vm.dice.one_in(3) {
        vm.readings.remove(&reading);
    }
    // A site that has the case again looks as if nothing had happened.
    if let Some(handle) = reading.record.handle.upgrade().filter(|_| vm.dice.one_in(2)) {
        let class = reading.record.table.class_of(&reading.case);
        call::perform(vm, &Target::Site(handle), Way::Lookup, class, Mischief::none());
    }
    add(vm, &reading)
}

/// Reads a case, invalidates it, and has the site learn it again before the case is added.
pub fn add_case_after_relinking(vm: &Vm) -> Option<()> {
    let reading = read(vm)?;
    let Record { table, selector, handle, .. } = &*reading.record;
    let class = table.class_of(&reading.case);
    changes::redefine_some(vm, table, &Answers::Pair(*selector, table.guard.first(class)))?;
    call::perform(vm, &Target::Site(handle.upgrade()?), Way::Lookup, class, Mischief::none());
    add(vm, &reading)
}

fn add(vm: &Vm, reading: &Reading) -> Option<()> {
    add_to(vm, &*any_watcher(vm)?, reading)
}

fn add_to(vm: &Vm, watcher: &Watcher, &Reading { ref record, case, time }: &Reading) -> Option<()> {
    let (handle, table) = (record.handle.upgrade()?, &record.table);
    let is_at_site = (checks::answers(&handle.site.profile()))
        .contains(&((case.key, case.second_key), case.action));
    let outcome = watcher.watch()?.add_case(&handle.site, &case);
    assert!(matches!(outcome, Ok(()) | Err(Error::StaleCase)), "{outcome:?}");

    let Some(assumed) = Assumed::new(record, case, is_at_site) else {
        assert!(outcome.is_err(), "{case:x?} is watched, though it has been redefined");
        coverage::note(Seen::RedefinedCaseRefused);
        return Some(());
    };
    let history = vm.history.borrow();
    let since = history[time..].iter().filter(|sweep| Rc::ptr_eq(&sweep.table, table));
    // A case does not say what its tokens or its binding were, so any of those may make it stale.
    let could_be_its_own = |it: &Sweep| match it.answers {
        Answers::Token(_) => true,
        Answers::Key(_) | Answers::Pair(..) => {
            record.binding != Binding::None || record.had_binding_answer.get()
        }
        _ => false,
    };
    let is_in_doubt = since.clone().any(could_be_its_own);
    let since = Vec::from_iter(since.map(|it| (assumed.verdict(table, &it.answers), it.fires)));
    if since.contains(&(Verdict::Yes, true)) {
        assert!(outcome.is_err(), "{case:x?} is watched, though it has been invalidated");
        // The site has it again, so only the history could tell.
        coverage::note_if(is_at_site, Seen::RelinkedCaseRefused);
    } else if is_at_site
        && !is_in_doubt
        && since.len() < REMEMBERED
        && since.iter().all(|it| it.0 == Verdict::No)
    {
        assert!(outcome.is_ok(), "{case:x?} is refused, though nothing has touched it");
        coverage::note_if(!since.is_empty(), Seen::CaseOutlastedASweep);
    }
    if outcome.is_ok() {
        coverage::note(Seen::WatchedCase(table.guard));
        watcher.cases.borrow_mut().push((Rc::clone(table), assumed));
    }
    Some(())
}
