//! The oracle for watches: what each holds, and which sweeps must fire it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use picache::{Case, Cause, Watch};

use crate::collection::Collection;
use crate::coverage::{self, Seen};
use crate::oracle::{CLASSES, Method, Table};
use crate::scopes::Answers;
use crate::vm::{Binding, Dice, Record, Vm};

/// Whether a sweep matches something.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    No,
    /// The oracle does not know which receiver bound a site.
    Perhaps,
    Yes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Means {
    Invalidate(Cause),
    Retarget,
    Replace,
    Relocate,
}

/// Something that a family's history has.
pub struct Sweep {
    pub table: Rc<Table>,
    pub answers: Answers,
    /// A visit or a reset may make a case stale, but fires nothing.
    pub fires: bool,
}

/// A case, and the methods that it may have come from.
pub struct Assumed {
    pub case: Case,
    selector: usize,
    class: usize,
    sources: Vec<(usize, Method)>,
}

impl Assumed {
    /// `None` if no method has the case's action now. Away from its site, a case has no binding.
    pub fn new(record: &Record, case: Case, is_at_site: bool) -> Option<Assumed> {
        let (table, selector) = (&record.table, record.selector);
        let class = table.class_of(&case);
        let classes = match record.binding {
            Binding::FirstReceiver if is_at_site => record.met.get(),
            Binding::None if is_at_site && table.answer_binds(selector) => record.met.get(),
            Binding::Class(own) if is_at_site => 1 << own,
            _ => 1 << class,
        };
        let classes = (0..CLASSES).filter(|class| classes >> class & 1 == 1);
        let mut sources = Vec::from_iter(classes.map(|it| (it, table.method(selector, it))));
        sources.retain(|(_, method)| method.action == case.action && !method.once);
        (!sources.is_empty()).then_some(Assumed { case, selector, class, sources })
    }

    pub fn verdict(&self, table: &Table, answers: &Answers) -> Verdict {
        let cover = |&(class, method): &_| answers.cover(table, self.selector, class, method);
        if self.sources.iter().all(cover) {
            Verdict::Yes
        } else if self.sources.iter().any(cover) || cover(&(self.class, self.sources[0].1)) {
            Verdict::Perhaps
        } else {
            Verdict::No
        }
    }

    /// Whether no verdict on it is ever in doubt.
    fn is_plain(&self) -> bool {
        self.sources.iter().all(|&(class, _)| class == self.class)
    }

    fn still_holds(&self, table: &Table) -> bool {
        let mut methods = self.sources.iter().map(|&(class, _)| table.method(self.selector, class));
        methods.any(|method| method.action == self.case.action)
    }
}

/// What is known of a watch.
pub struct Watcher {
    pub user_word: u64,
    /// `None` while only watchpoints keep the watch alive.
    pub handle: RefCell<Option<Watch>>,
    pub cases: RefCell<Vec<(Rc<Table>, Assumed)>>,
    pub tokens: RefCell<Vec<(Rc<Table>, u64)>>,
    pub has_fired: Cell<bool>,
}

impl Watcher {
    pub fn watch(&self) -> Option<Watch> {
        self.handle.borrow().clone()
    }

    /// Whether the oracle can follow it without asking.
    pub fn is_plain(&self) -> bool {
        self.cases.borrow().iter().all(|(_, assumed)| assumed.is_plain())
    }

    /// The table, selector and class of one of its cases, unless it has fired.
    pub fn any_send(&self, dice: &Dice) -> Option<(Rc<Table>, usize, usize)> {
        let cases =
            Some(self.cases.borrow()).filter(|it| !it.is_empty() && !self.has_fired.get())?;
        let (table, assumed) = &cases[dice.below(cases.len())];
        Some((Rc::clone(table), assumed.selector, assumed.class))
    }

    pub fn is_empty(&self) -> bool {
        self.cases.borrow().is_empty() && self.tokens.borrow().is_empty()
    }

    /// Moves the words of its cases, unless it has fired.
    pub fn follow(&self, table: &Rc<Table>, collection: &Collection) {
        let mut cases = self.cases.borrow_mut();
        let own = cases.iter_mut().filter(|(of, _)| Rc::ptr_eq(of, table) && !self.has_fired.get());
        for (_, Assumed { case, sources, .. }) in own {
            let moved = collection.case(table, *case).expect("a watch outlived one of its words");
            coverage::note_if(moved != *case, Seen::WatchedCaseMoved);
            *case = moved;
            sources.iter_mut().for_each(|(_, method)| method.action = moved.action);
        }
    }

    /// It loses what it held of a family that is retired, and does not fire.
    pub fn forget(&self, table: &Rc<Table>) {
        self.cases.borrow_mut().retain(|(of, _)| !Rc::ptr_eq(of, table));
        self.tokens.borrow_mut().retain(|(of, _)| !Rc::ptr_eq(of, table));
        assert!(self.watch().is_none_or(|watch| watch.has_fired() == self.has_fired.get()));
    }

    /// On its cases, and on its tokens.
    fn verdicts(&self, table: &Rc<Table>, answers: &Answers) -> (Verdict, bool) {
        let (cases, tokens) = (self.cases.borrow(), self.tokens.borrow());
        let cases = cases.iter().filter(|(of, _)| Rc::ptr_eq(of, table));
        let mut tokens = tokens.iter().filter(|(of, _)| Rc::ptr_eq(of, table));
        let verdict = cases.map(|(_, assumed)| assumed.verdict(table, answers)).max();
        (verdict.unwrap_or(Verdict::No), tokens.any(|&(_, token)| answers.name_token(token)))
    }
}

/// Notes what may make a case stale and fires nothing.
pub fn disturb(vm: &Vm, table: &Rc<Table>, answers: Answers) {
    vm.history.borrow_mut().push(Sweep { table: Rc::clone(table), answers, fires: false });
}

/// Checks that a sweep fired just the watches that it matches, and returns their user words.
pub fn swept(vm: &Vm, table: &Rc<Table>, answers: &Answers, means: Means) -> Vec<u64> {
    let answers = match answers {
        // Whichever site a watch's answer came from, this one could have had it too.
        Answers::Site(handle) => Answers::within_reach_of(&handle.record),
        other => other.clone(),
    };
    let mut fired = Vec::new();
    for watcher in vm.watchers.all() {
        let (verdict, by_token) = watcher.verdicts(table, &answers);
        let said = watcher.watch().map(|watch| watch.has_fired());
        let is_due = by_token
            || verdict == Verdict::Yes
            || (verdict, said) == (Verdict::Perhaps, Some(true));
        if watcher.has_fired.get() {
            coverage::note_if(is_due, Seen::WatchMatchedAgain);
        } else if is_due {
            watcher.has_fired.set(true);
            fired.push(watcher.user_word);
            coverage::note(if by_token { Seen::FiredByToken } else { Seen::Fired(means) });
            coverage::note_if(said.is_none(), Seen::FiredWithNoHandle);
        } else {
            coverage::note_if(!watcher.is_empty(), Seen::WatchSpared(means));
        }
        let (word, expected) = (watcher.user_word, watcher.has_fired.get());
        assert!(said.is_none_or(|it| it == expected), "after {means:?}, watch {word}: {said:?}");
    }
    if matches!(answers, Answers::Matching(_)) {
        disturb(vm, table, Answers::All);
    }
    vm.history.borrow_mut().push(Sweep { table: Rc::clone(table), answers, fires: true });
    fired
}

/// What watches are for, said without reference to scopes.
pub fn check_nothing_is_lost(vm: &Vm) {
    for watcher in vm.watchers.all().iter().filter(|watcher| !watcher.has_fired.get()) {
        for (table, assumed) in watcher.cases.borrow().iter() {
            assert!(assumed.still_holds(table), "{:x?} was redefined unnoticed", assumed.case);
        }
    }
}

/// The cases of the family's watches that have not fired.
pub fn watched_cases(vm: &Vm, table: &Rc<Table>) -> Vec<Case> {
    let mut all = Vec::new();
    for watcher in vm.watchers.all().iter().filter(|watcher| !watcher.has_fired.get()) {
        let cases = watcher.cases.borrow();
        all.extend(cases.iter().filter(|(of, _)| Rc::ptr_eq(of, table)).map(|it| it.1.case));
    }
    all
}
