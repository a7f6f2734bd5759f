//! Changing methods, and checking what each invalidation reports and leaves behind.

use std::collections::BTreeSet;
use std::rc::Rc;

use picache::{
    Action, Affected, Batch, Case, CodePtr, Family, Profile, Reason, Report, SiteId, SiteState,
};
use picache_testkit::asm;

use super::watchpoints;
use crate::assumptions::{self, Means};
use crate::checks;
use crate::coverage::{self, Seen};
use crate::oracle::Table;
use crate::recovery;
use crate::reports::Expected;
use crate::scopes::Answers;
use crate::vm::{Binding, Handle, Vm};

/// In a crowded program, a change is checked at about this many sites.
const WATCHED: usize = 24;

pub fn redefine(vm: &Vm) -> Option<()> {
    Change::alone(vm, |change| change.redefine())
}

pub fn retarget(vm: &Vm) -> Option<()> {
    Change::alone(vm, |change| change.retarget())
}

pub fn replace(vm: &Vm) -> Option<()> {
    Change::alone(vm, |change| change.replace())
}

pub fn reset(vm: &Vm) -> Option<()> {
    reset_site(vm, vm.any_site()?)
}

pub fn reset_site(vm: &Vm, handle: Rc<Handle>) -> Option<()> {
    Change::alone(vm, |change| change.reset(handle))
}

/// Redefines all of a selector's methods, so that they are `like` one action.
pub fn make_alike(vm: &Vm, table: &Rc<Table>, selector: usize, like: Action) -> Option<()> {
    Change::alone(vm, |change| {
        change.invalidate(&table.family()?, table, &Answers::Selector(selector), true)?;
        // Nothing has been cached since, so the methods may change again.
        table.define_alike(&vm.dice, selector, like);
        Some(())
    })
}

/// Invalidates `answers`, and redefines all of them.
pub fn redefine_all(vm: &Vm, table: &Rc<Table>, answers: &Answers) -> Option<()> {
    Change::alone(vm, |change| change.invalidate(&table.family()?, table, answers, true))
}

/// Invalidates `answers`, of which some stay as they were. Returns the sites that are reported.
pub fn redefine_some(vm: &Vm, table: &Rc<Table>, answers: &Answers) -> Option<Vec<SiteId>> {
    let mut reported = Vec::new();
    Change::alone(vm, |change| {
        change.invalidate(&table.family()?, table, answers, false)?;
        reported.extend(change.reported.iter().map(|affected| affected.site));
        Some(())
    })?;
    Some(reported)
}

pub fn batch(vm: &Vm) -> Option<()> {
    Change::batched(vm, |change| {
        let steps = (0..vm.dice.below(5) + 1).filter_map(|_| match vm.dice.below(7) {
            0 => change.retarget(),
            1 => change.replace(),
            2 => change.reset(vm.any_site()?),
            3 => change.redefine_site_by_site(),
            _ => change.redefine(),
        });
        (steps.count() > 0).then_some(())
    })
}

/// A method gets a block of its own, in front of which the engine may put a guard.
pub fn compile_method(vm: &Vm) -> Option<()> {
    let (table, selector, class) = vm.any_send();
    let family = table.family()?;
    let code = vm.granted(asm::install(&vm.engine(), &asm::returning(vm.dice.word() as u32)))?;
    let new = Action::call(table.compiled.add(code).start());
    let old = table.method(selector, class).action;
    Change::alone(vm, |change| change.replace_action(&family, &table, old, new))
}

/// Moves every call off a block, and then drops it.
pub fn free_method(vm: &Vm) -> Option<()> {
    let (table, selector, class) = vm.any_send();
    let family = table.family()?;
    let in_use = table.code_of(table.method(selector, class).action);
    let code = in_use.or_else(|| table.compiled.any(&vm.dice))?;
    table.compiled.remove(&code);
    Change::alone(vm, |change| {
        if vm.dice.one_in(2) {
            return change.move_code(&family, &table, code.start(), table.any_code(&vm.dice));
        }
        change.invalidate(&family, &table, &Answers::Target(code.start()), true)
    })
}

/// A site as it was before a change.
struct Watched {
    handle: Rc<Handle>,
    before: Profile,
    /// The classes whose cases the change has not named.
    spared: Vec<usize>,
    is_reset: bool,
    reviews: u64,
}

impl Watched {
    /// Whether tidying has made the site forget cases as the change ended.
    fn is_reviewed(&self, vm: &Vm) -> bool {
        recovery::reviews(vm, &self.handle.record) != self.reviews
    }
}

struct Change<'a> {
    vm: &'a Vm,
    /// With none, a step goes through the method of its family or site.
    batch: Option<Batch<'a>>,
    watched: Vec<Watched>,
    reported: Vec<Affected>,
    expected: Expected,
    /// The watches that the report names, and those that it should.
    named: Vec<u64>,
    fired: Vec<u64>,
    reasons: Vec<Reason>,
}

impl<'a> Change<'a> {
    fn new(vm: &'a Vm, batch: Option<Batch<'a>>) -> Change<'a> {
        let watch = |handle: Rc<Handle>| {
            let before = checks::profile(vm, &handle);
            let spared = before.cases.iter().map(|case| handle.record.table.class_of(case));
            let reviews = recovery::reviews(vm, &handle.record);
            Watched { spared: spared.collect(), handle, before, is_reset: false, reviews }
        };
        let stride = vm.sites.len() / WATCHED + 1;
        let indexes = (vm.dice.below(stride)..vm.sites.len()).step_by(stride);
        let watched = indexes.map(|index| watch(vm.sites.get(index))).collect();
        Change {
            vm,
            batch,
            watched,
            reported: Vec::new(),
            expected: Expected::default(),
            named: Vec::new(),
            fired: Vec::new(),
            reasons: Vec::new(),
        }
    }

    fn alone(vm: &Vm, step: impl FnOnce(&mut Change<'_>) -> Option<()>) -> Option<()> {
        let mut change = Change::new(vm, None);
        step(&mut change)?;
        change.check_report(true);
        change.check_sites();
        Some(())
    }

    fn batched(vm: &Vm, steps: impl FnOnce(&mut Change<'_>) -> Option<()>) -> Option<()> {
        let engine = vm.engine();
        let mut change = Change::new(vm, Some(engine.batch()));
        steps(&mut change)?;
        // Dropping a batch finishes it too.
        if let Some(batch) = change.batch.take().filter(|_| !vm.dice.one_in(4)) {
            change.receive(batch.finish().unwrap());
            change.check_report(false);
        } else {
            change.expected.note_unread(vm);
        }
        change.check_sites();
        Some(())
    }

    fn receive(&mut self, report: Report) {
        (self.reported, self.named) = (report.sites, report.watches);
    }

    /// Notes which watched sites a sweep for `answers` is to report. The methods have yet to change.
    fn expect_reports(&mut self, table: &Rc<Table>, answers: &Answers) {
        self.expected.add(self.vm, table, answers, self.watched.iter().map(|it| &it.handle));
    }

    fn redefine(&mut self) -> Option<()> {
        let (table, selector, class) = self.vm.any_send();
        let answers = Answers::any(self.vm, &table, selector, class)?;
        self.invalidate(&table.family()?, &table, &answers, self.vm.dice.one_in(2))
    }

    /// Redefines all or some of the methods that `answers` cover, and invalidates.
    fn invalidate(
        &mut self,
        family: &Family,
        table: &Rc<Table>,
        answers: &Answers,
        redefines_all: bool,
    ) -> Option<()> {
        self.expect_reports(table, answers);
        let dice = &self.vm.dice;
        for Watched { handle, spared, .. } in &mut self.watched {
            let selector = handle.record.selector;
            if matches!(answers, Answers::Site(site) if Rc::ptr_eq(site, handle)) {
                spared.clear();
            } else if Rc::ptr_eq(&handle.record.table, table) {
                spared.retain(|&class| {
                    let method = table.method(selector, class);
                    let is_covered = answers.cover(table, selector, class, method);
                    if is_covered && answers.need_second_word(table, selector, class) {
                        coverage::note(Seen::RemovedBySecondWord(table.guard));
                    } else if is_covered && matches!(answers, Answers::Target(_)) {
                        let is_handler = table.recipe_of(method.action).is_some();
                        coverage::note_if(is_handler, Seen::HandlerInvalidated);
                    }
                    !is_covered
                });
            }
        }
        // Classes often come to share the new method, as subclasses would.
        let mut successor = table.new_method(dice);
        let sealed = answers.sealed_after(table);
        table.update(|selector, class, method| {
            if !answers.cover(table, selector, class, method) || sealed.contains(&selector) {
                return None;
            }
            if !redefines_all && !method.is_for_every_receiver && dice.one_in(2) {
                return None;
            }
            if dice.one_in(2) {
                successor = table.new_method(dice);
            }
            Some(successor)
        });
        if let Answers::Selector(selector) = *answers
            && selector < table.selectors()
            && dice.one_in(2)
        {
            table.seal(dice, selector);
        }

        let accept = |case: &Case| {
            let (selector, class) = (table.selector_of(case.selector), table.class_of(case));
            answers.cover(table, selector, class, table.method(selector, class))
        };
        let (scope, cause) = answers.scope(table, &accept);
        match &mut self.batch {
            Some(batch) => batch.invalidate(family, scope).unwrap(),
            None => self.receive(family.invalidate(scope).unwrap()),
        }
        self.fired.extend(assumptions::swept(self.vm, table, answers, Means::Invalidate(cause)));
        *self.vm.totals.borrow_mut().invalidations.entry(cause).or_default() += 1;
        self.reasons.extend([Reason::Invalidated(cause), Reason::Storm]);
        Some(())
    }

    /// The scopes of all of a selector's sites together cover its hashed answers too.
    fn redefine_site_by_site(&mut self) -> Option<()> {
        let own = Rc::clone(&self.vm.any_site()?.record);
        let (table, family) = (&own.table, own.table.family()?);
        // A site that is bound to a key answers only for that key's place in the hashed table.
        if matches!(own.binding, Binding::Class(_)) {
            return None;
        }
        let mut records = self.vm.records.all();
        records.retain(|of| {
            of.is_alive() && of.selector == own.selector && Rc::ptr_eq(&of.table, table)
        });
        let handles: Option<Vec<_>> =
            records.iter().map(|record| record.handle.upgrade()).collect();
        let handles = handles?;
        table.update(|selector, _, _| {
            (selector == own.selector).then(|| table.new_method(&self.vm.dice))
        });
        handles
            .into_iter()
            .try_for_each(|of| self.invalidate(&family, table, &Answers::Site(of), false))
    }

    fn retarget(&mut self) -> Option<()> {
        let (table, selector, class) = self.vm.any_send();
        let old = table.any_code_of(&self.vm.dice, table.method(selector, class).action)?;
        let new = Some(table.any_code(&self.vm.dice)).filter(|&new| new != old)?;
        self.move_code(&table.family()?, &table, old, new)
    }

    fn move_code(
        &mut self,
        family: &Family,
        table: &Rc<Table>,
        old: CodePtr,
        new: CodePtr,
    ) -> Option<()> {
        for Watched { handle, before, .. } in &self.watched {
            let mut actions = before.cases.iter().map(|case| case.action);
            let is_moved = |it| table.recipe_of(it).and(table.retargeted(it, old, new)).is_some();
            let is_own = Rc::ptr_eq(&handle.record.table, table);
            coverage::note_if(is_own && actions.any(is_moved), Seen::HandlerRetargeted);
        }
        self.expect_reports(table, &Answers::Target(old));
        self.remap(table, |action| table.retargeted(action, old, new));
        match &mut self.batch {
            Some(batch) => batch.retarget(family, old, new).unwrap(),
            None => self.receive(family.retarget(old, new).unwrap()),
        }
        self.fired.extend(assumptions::swept(
            self.vm,
            table,
            &Answers::Target(old),
            Means::Retarget,
        ));
        Some(())
    }

    fn replace(&mut self) -> Option<()> {
        let (table, selector, class) = self.vm.any_send();
        let old = table.method(selector, class).action;
        let new = Some(table.new_action(&self.vm.dice)).filter(|&new| new != old)?;
        self.replace_action(&table.family()?, &table, old, new)
    }

    fn replace_action(
        &mut self,
        family: &Family,
        table: &Rc<Table>,
        old: Action,
        new: Action,
    ) -> Option<()> {
        self.expect_reports(table, &Answers::Exactly(old));
        self.remap(table, |action| (action == old).then_some(new));
        match &mut self.batch {
            Some(batch) => batch.replace(family, old, new).unwrap(),
            None => self.receive(family.replace(old, new).unwrap()),
        }
        self.fired.extend(assumptions::swept(
            self.vm,
            table,
            &Answers::Exactly(old),
            Means::Replace,
        ));
        Some(())
    }

    /// Methods keep their tokens, as cached answers must.
    fn remap(&mut self, table: &Table, successor: impl Fn(Action) -> Option<Action>) {
        table.update(|_, _, mut method| {
            method.action = successor(method.action)?;
            Some(method)
        });
        self.vm.totals.borrow_mut().retargets += 1;
        self.reasons.push(Reason::Retarget);
    }

    fn reset(&mut self, handle: Rc<Handle>) -> Option<()> {
        match &mut self.batch {
            Some(batch) => batch.reset(&handle.site).unwrap(),
            None => self.receive(handle.site.reset().unwrap()),
        }
        assumptions::disturb(
            self.vm,
            &handle.record.table,
            Answers::within_reach_of(&handle.record),
        );
        handle.record.megamorphic_at.set(None);
        // The report of a reset stands for all that the site has shown.
        handle.record.past.shown.set(0);
        // A call that is under way may yet give the site a case.
        if self.vm.depth() == 0 {
            handle.record.met.set(0);
        }
        self.reasons.push(Reason::Reset);
        let profile = handle.site.profile();
        assert!(profile.cases.is_empty() && !profile.state.is_megamorphic(), "{profile:x?}");
        assert_eq!(checks::calls_counted(&profile), 0);
        if let Some(watched) = self.watched.iter_mut().find(|of| Rc::ptr_eq(&of.handle, &handle)) {
            watched.spared.clear();
            watched.is_reset = true;
        }
        Some(())
    }

    fn check_report(&mut self, is_one_step: bool) {
        self.named.sort_unstable();
        self.fired.sort_unstable();
        assert_eq!(self.named, self.fired, "a report names just the watches that it fired");
        let reported = checks::reported_sites(self.vm, &self.reported);
        self.expected.check(self.vm, &reported);
        for watched in self.watched.iter().filter(|it| !it.is_reviewed(self.vm)) {
            let Watched { handle, before, is_reset, .. } = watched;
            let (after, is_reported) =
                (handle.site.profile(), reported.contains(&handle.record.id));
            let has_changed = checks::answers(before) != checks::answers(&after);
            // A later step can undo an earlier one.
            let may_be_reported = *is_reset
                || (!is_one_step && !before.cases.is_empty())
                || self.expected.excuses(&handle.record);
            assert!(
                is_reported == has_changed || (is_reported && may_be_reported),
                "reported: {is_reported}, but {before:x?} became {after:x?}"
            );
        }
    }

    /// No stale case is left, and no other has gone.
    fn check_sites(&self) {
        checks::reasons(self.vm, &self.reasons);
        assumptions::check_nothing_is_lost(self.vm);
        watchpoints::check_all(self.vm);
        for watched @ Watched { handle, before, spared, .. } in &self.watched {
            let (record, after) = (&handle.record, checks::profile(self.vm, handle));
            let is_storm = after.state.is_megamorphic() && !before.state.is_megamorphic();
            // With no room, retargeting may remove. A bound site's cases go with its binding.
            let is_bound = record.binding != Binding::None || before.state == SiteState::Bound;
            if is_storm || !self.vm.plan.is_roomy() || is_bound || watched.is_reviewed(self.vm) {
                continue;
            }
            let kept: BTreeSet<_> =
                after.cases.iter().map(|case| (case.key, case.second_key)).collect();
            let spared = spared.iter().map(|&class| record.table.keys(class)).collect();
            assert_eq!(kept, spared, "{before:x?} became {after:x?}");
        }
    }
}
