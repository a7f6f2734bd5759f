//! Making and dropping families and sites.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use picache::{Action, Convention, Error, Key, Reason, Site, SiteOptions, SiteState};

use super::{calls, changes, defining, links};
use crate::call::{self, Mischief, Target, Way};
use crate::checks;
use crate::guard::Guard;
use crate::oracle::{CLASSES, Table};
use crate::recovery::Past;
use crate::vm::{Binding, Handle, Record, Vm};

const MAX_FAMILIES: usize = 4;
/// The most sites that are made in place of those that are discarded.
const MAX_REPLENISHED: usize = 24;

/// A family has up to this many shards, and each takes this many new sites in its turn.
const SHARDS: usize = 8;
const SITES_PER_TURN: usize = 256;

/// The program that the operations start from.
pub fn populate(vm: &Vm) {
    for _ in 0..=vm.dice.below(2) {
        new_family(vm);
    }
    for _ in 0..4 {
        changes::compile_method(vm);
    }
    for _ in 0..vm.plan.sites {
        add_callers(vm, &add_site(vm).expect("each family has its handle"));
    }
    calls::sweep(vm);
}

fn add_callers(vm: &Vm, handle: &Handle) {
    for _ in 0..vm.dice.below(3) {
        links::add(vm, handle, links::any_way(vm));
    }
    if vm.dice.one_in(4) {
        calls::entry_of(vm, handle);
    }
}

/// Drops some of a family's sites and all that calls them. Returns how many had a handle.
pub fn discard(vm: &Vm, table: &Rc<Table>, accept: impl Fn(&Record) -> bool) -> usize {
    let goes = |record: &Record| Rc::ptr_eq(&record.table, table) && accept(record);
    let (callers, readings, handles) = (vm.callers.all(), vm.readings.all(), vm.sites.all());
    callers.iter().filter(|it| goes(&it.record)).for_each(|it| links::discard(vm, it));
    readings.iter().filter(|it| goes(&it.record)).for_each(|it| vm.readings.remove(it));
    handles.iter().filter(|it| goes(&it.record)).for_each(|it| vm.sites.remove(it));
    handles.len() - vm.sites.len()
}

/// Keeps the program from dwindling.
pub fn replenish(vm: &Vm, table: &Rc<Table>, discarded: usize) {
    let handles = (0..discarded.min(MAX_REPLENISHED)).filter_map(|_| site_in(vm, Rc::clone(table)));
    handles.for_each(|handle| add_callers(vm, &handle));
}

pub fn new_family(vm: &Vm) -> Option<()> {
    (vm.tables.len() < MAX_FAMILIES).then(|| _ = add_family(vm))
}

pub fn add_family(vm: &Vm) -> Rc<Table> {
    let index = vm.totals.borrow().families;
    vm.totals.borrow_mut().families += 1;
    let guard = Guard::ALL[(vm.plan.first_guard + index) % Guard::ALL.len()];
    let table = vm.tables.add(Table::new(&vm.dice, vm.plan.selectors, guard));
    let ((key, tables), identity) = (table.describe(0), Arc::clone(&table.identity));
    let family = (vm.engine().family(key, move |miss| call::resolve(&identity, miss)))
        .convention(Convention::c().data_in_arg(1))
        .tables(tables)
        .recovery(table.recovers)
        .relink_limit(table.relink_limit.into());
    let family = match table.guard {
        Guard::OneWord => family,
        Guard::SecondKey => family.second_key(table.describe(1).0),
        Guard::SecondSelector => family.second_selector(Key::arg(1)),
    };
    let family = match vm.plan.hashed_limit {
        Some(limit) => family.hashed_limit(limit),
        None => family,
    };
    let family = family.build().unwrap();
    // Handlers would leave the smallest budgets no room for stubs.
    for _ in 0..if vm.plan.is_roomy() { 8 } else { 2 } {
        defining::add_handler(vm, &family, &table);
    }
    (0..table.selectors()).for_each(|selector| table.define_all(&vm.dice, selector));
    table.handle.replace(Some(family));

    if vm.plan.direct_calls_only {
        make_lasting_code(vm, &table);
    }
    table
}

/// Has the family make and count all the code that it keeps until it is retired. That is a miss entry
/// at its first attachment, and a cold stub for each shard when a site there gains a second case.
fn make_lasting_code(vm: &Vm, table: &Rc<Table>) {
    let family = table.family().expect("the family has its handle");
    let count_lasting = |step: &dyn Fn()| {
        let before = vm.engine().stats().stub_bytes;
        step();
        table.lasting_stub_bytes.update(|total| total + vm.engine().stats().stub_bytes - before);
    };
    let mut padding = Vec::new();
    for _ in 0..SHARDS {
        let handle = make(vm, table, &Blueprint::plain(0)).expect("the family has its handle");
        let gain = |key| _ = handle.site.lookup2_with(key, 0, |_| Action::constant(0));
        count_lasting(&|| _ = links::add(vm, &handle, Way::Aligned));
        gain(1);
        count_lasting(&|| gain(2));
        vm.totals.borrow_mut().misses += 2;
        padding.extend(family.sites([(0, SiteOptions::new()); SITES_PER_TURN - 1]).unwrap());
    }
    checks::reasons(vm, &[Reason::Miss]);
    discard(vm, table, |_| true);
}

/// Its sites go on working, and a site or a miss can give the handle back.
pub fn drop_family(vm: &Vm) -> Option<()> {
    vm.any_send().0.handle.take().map(drop)
}

pub fn new_site(vm: &Vm) -> Option<()> {
    add_site(vm).map(drop)
}

/// [`Family::site`](picache::Family::site) takes no user word, so the site cannot be followed by
/// events and reports. It starts unlinked, with a name of its own, and goes again.
pub fn plain_site(vm: &Vm) -> Option<()> {
    let (table, selector, _) = vm.any_send();
    let site = table.family()?.site(table.selector_word(selector));
    let profile = site.profile();
    assert_eq!(
        (profile.state, profile.misses, profile.other_calls),
        (SiteState::Unlinked, 0, None)
    );
    assert!(vm.records.find(|record| record.is_alive() && record.id == site.id()).is_none());
    Some(())
}

pub fn add_site(vm: &Vm) -> Option<Rc<Handle>> {
    site_in(vm, vm.tables.any(&vm.dice)?)
}

/// What a site is to be made with, but for its user word.
#[derive(Clone, Copy)]
pub struct Blueprint {
    pub selector: usize,
    pub options: SiteOptions,
    pub limit: usize,
    pub is_counting: bool,
    binding: Binding,
    overflow: SiteState,
}

impl Blueprint {
    /// A site that has two cases at most, and then uses the hashed table.
    pub fn plain(selector: usize) -> Blueprint {
        Blueprint {
            selector,
            options: SiteOptions::new().limit(2),
            limit: 2,
            is_counting: false,
            binding: Binding::None,
            overflow: SiteState::Hashed,
        }
    }

    pub fn any(vm: &Vm, table: &Table) -> Blueprint {
        let dice = &vm.dice;
        let selector = dice.below(table.selectors());
        let (limit, is_counting) = (dice.pick(&[1, 1, 2, 2, 3, 4, 8, 16]), dice.one_in(4));
        let options = SiteOptions::new().limit(limit).counting(is_counting);
        let (options, overflow) = match dice.below(3) {
            0 => (Table::with_vtable(options, selector), SiteState::Vtable),
            1 => (table.with_itable(options, selector), SiteState::Itable),
            _ => (options, SiteState::Hashed),
        };
        let class = dice.below(CLASSES);
        let (options, binding, overflow) = match dice.below(10) {
            0 => (options.bound(), Binding::FirstReceiver, overflow),
            1 if table.guard != Guard::OneWord => {
                if let Some(family) = table.family() {
                    let refusal = family.site_with(0, options.bound_to_key(table.key(class)));
                    assert!(matches!(refusal, Err(Error::InvalidKey { .. })), "{refusal:?}");
                }
                (options.bound(), Binding::FirstReceiver, overflow)
            }
            // The receiver's tables say nothing of the key that the site is bound to.
            1 => (options.bound_to_key(table.key(class)), Binding::Class(class), SiteState::Hashed),
            _ => (options, Binding::None, overflow),
        };
        Blueprint { selector, options, limit, is_counting, binding, overflow }
    }
}

fn site_in(vm: &Vm, table: Rc<Table>) -> Option<Rc<Handle>> {
    make(vm, &table, &Blueprint::any(vm, &table))
}

pub fn make(vm: &Vm, table: &Rc<Table>, blueprint: &Blueprint) -> Option<Rc<Handle>> {
    let options = blueprint.options.user_word(vm.records.len() as u64);
    let site = table.family()?.site_with(table.selector_word(blueprint.selector), options);
    Some(adopt(vm, table, site.unwrap(), blueprint))
}

/// Gives a new site its record. Its user word must be the number of records so far.
pub fn adopt(vm: &Vm, table: &Rc<Table>, site: Site, blueprint: &Blueprint) -> Rc<Handle> {
    let &Blueprint { selector, limit, is_counting, binding, overflow, .. } = blueprint;
    let past = Past::default();
    past.has_counted.set(is_counting);
    if let Binding::Class(class) = binding {
        past.ever_met.set(1 << class);
    }
    // Few first classes, so that sites often have the same cases.
    let receivers = (vm.dice.pick(&[0, 0, 1, 7, 20]), vm.dice.pick(&[1, 2, 3, 5, 9, CLASSES]));
    vm.sites.add(Rc::new_cyclic(|handle| {
        let record = vm.records.add(Record {
            table: Rc::clone(table),
            id: site.id(),
            user_word: Cell::new(vm.records.len() as u64),
            selector,
            limit,
            binding,
            overflow: Cell::new(overflow),
            receivers,
            handle: handle.clone(),
            attachments: Cell::new(0),
            slots: Cell::new(0),
            is_counting: Cell::new(is_counting),
            met: Cell::new(0),
            past,
            megamorphic_at: Cell::new(None),
            had_binding_answer: Cell::new(false),
            was_bound_by_answer: Cell::new(false),
            announced: Cell::new(SiteState::Unlinked),
        });
        let namesake = vm.records_by_id.borrow_mut().insert(site.id(), Rc::clone(&record));
        assert!(namesake.is_none(), "{:?} repeats", site.id());
        Handle { site, record, entry: Cell::new(None) }
    }))
}

pub fn drop_site(vm: &Vm) -> Option<()> {
    let handle = vm.any_site()?;
    if vm.dice.one_in(2) {
        handle.record.table.handle.replace(Some(handle.site.family().clone()));
    }
    vm.sites.remove(&handle);
    Some(())
}

/// Makes a site whose first miss drops it. Most other sites have an attachment that keeps them alive.
pub fn drop_in_resolver(vm: &Vm) -> Option<()> {
    let handle = add_site(vm)?;
    let target = Target::entry(calls::entry_of(vm, &handle)?, &handle.record);
    drop(handle);
    call::perform(vm, &target, Way::Entry, vm.dice.below(CLASSES), Mischief::dropping_site(vm));
    Some(())
}
