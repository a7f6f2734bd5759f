//! Our side: picache's sites, used as a JIT would use them.

mod elements;
mod family;
mod function;

use std::ops::Range;

use picache::{Attachment, Family, InlineSlot, Site, SiteOptions, SlotOptions};
use picache_testkit::asm::{Assembler, DynamicLabel};

use family::largest_action;
pub use family::{family, family_with};
pub use function::Function;

use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{Runner, SiteCompiler};
use crate::suite::vm::world::World;

/// The largest class word that a JIT expects.
const LARGEST_KEY: u64 = i32::MAX as u64;

/// A site that has gained a case has its best code once one class has made this many calls: one
/// that adds the class, 128 that the cold stub serves, and one that finds the site hot.
const CALLS_UNTIL_HOT: usize = 130;

/// How our sites are compiled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// An interpreter has warmed each site, and its slot has exactly the length that it asks for.
    ExactSlot,
    /// As `ExactSlot`, but the interpreter has counted its calls, so the engine knows the hottest
    /// case.
    ProfiledSlot,
    /// The sites are cold, and all their slots have the family's general length.
    ColdSlot,
    /// The sites are cold, and their slots have room for one case. Each then meets a stray class.
    OneCaseSlot,
    /// An interpreter has warmed each site, which is an attached call with no slot.
    Call,
}

impl Form {
    /// Whether each slot has the length that its warm site asks for.
    fn is_exact(self) -> bool {
        matches!(self, Form::ExactSlot | Form::ProfiledSlot)
    }

    pub fn name(self) -> &'static str {
        match self {
            Form::ExactSlot => "ours",
            Form::ProfiledSlot => "ours: profiled",
            Form::ColdSlot => "ours: cold slot",
            Form::OneCaseSlot => "ours: one-case slot",
            Form::Call => "ours: call",
        }
    }
}

/// The options of a site, given its selector.
pub type OptionsOfSite = fn(usize) -> SiteOptions;

pub fn default_options(_selector: usize) -> SiteOptions {
    SiteOptions::new()
}

/// Our code for a course, with the sites that are attached to it.
pub struct Ours<'a> {
    /// These come before the runner, so that they are dropped first.
    slots: Vec<InlineSlot>,
    calls: Vec<Attachment>,
    pub sites: Vec<Site>,
    /// The offsets at which each site is to be attached.
    offsets: Vec<Offsets>,
    pub runner: Runner<'a>,
}

impl<'a> Ours<'a> {
    /// Sites in `form` that have met all their classes, and so are ready to be timed.
    pub fn warm(
        course: &'a Course<'a>,
        family: &Family,
        form: Form,
        options: OptionsOfSite,
    ) -> Ours<'a> {
        let world = course.world;
        let sites = new_sites(course, family, options);
        if form.is_exact() || form == Form::Call {
            interpret(course, &sites);
        }
        if form == Form::ProfiledSlot {
            profile(course, &sites);
        }
        let small_slots = world.engine.stats().small_slots;
        let mut ours = Ours::unattached(course, slot_lens(world, family, form, &sites));
        ours.attach(sites);

        ours.runner.pass();
        if form == Form::ColdSlot {
            ours.heat();
        }
        // This pass fills in the classes that a site met before it was megamorphic.
        ours.runner.pass();
        if form == Form::OneCaseSlot {
            ours.runner.pass_of(&Course::new(world, &course.workload.strays()));
        }
        if matches!(form, Form::ColdSlot | Form::OneCaseSlot) {
            reclaim(world);
            ours.runner.pass();
        }
        if form.is_exact() {
            assert_eq!(world.engine.stats().small_slots, small_slots, "an exact slot is too small");
            assert!(ours.slots.iter().all(InlineSlot::is_armed), "an exact slot is not armed");
        }
        ours
    }

    /// Attached sites that have never run. Each is a slot of the cold length, or else a call.
    pub fn cold(course: &'a Course<'a>, family: &Family, has_slots: bool) -> Ours<'a> {
        let slot_len = has_slots.then(|| cold_slot_len(course.world, family));
        let mut ours = Ours::unattached(course, vec![slot_len; course.workload.sites.len()]);
        ours.attach(new_sites(course, family, default_options));
        ours
    }

    /// Takes every site off the cold stub, however seldom a pass calls it. It needs two classes for
    /// each, since the site's slot may serve one of them.
    fn heat(&self) {
        let Course { world, workload, .. } = self.runner.course;
        let workload = workload.first_classes(2);
        let course = Course::new(world, &workload);
        for _ in 0..CALLS_UNTIL_HOT {
            self.runner.pass_of(&course);
        }
    }

    /// Calls with no slots, which must be attached before they run.
    pub fn unattached_calls(course: &'a Course<'a>) -> Ours<'a> {
        Ours::unattached(course, vec![None; course.workload.sites.len()])
    }

    fn unattached(course: &'a Course<'a>, slot_lens: Vec<Option<usize>>) -> Ours<'a> {
        let (runner, offsets) =
            Runner::compile(course, &Compiler { slot_len: |number| slot_lens[number] });
        Ours { slots: Vec::new(), calls: Vec::new(), sites: Vec::new(), offsets, runner }
    }

    /// Attaches one of `sites` to each place in the code, and publishes that.
    pub fn attach(&mut self, sites: Vec<Site>) {
        let Runner { course, code, .. } = &self.runner;
        let options = slot_options(course.world);
        self.calls.reserve_exact(sites.len());
        for (site, offsets) in sites.iter().zip(&self.offsets) {
            self.calls.push(site.attach(code, offsets.call).expect("a call"));
            if let Some(bytes) = offsets.slot.clone() {
                let slot = site.attach_slot_with(code, bytes, offsets.fallback, &options);
                self.slots.push(slot.expect("a slot"));
            }
        }
        code.publish().expect("a barrier");
        self.sites = sites;
    }
}

/// An unlinked site for each of the workload's.
pub fn new_sites(course: &Course<'_>, family: &Family, options: OptionsOfSite) -> Vec<Site> {
    let selectors = course.workload.sites.iter().map(|site| site.selector);
    family.sites(selectors.map(|selector| (selector as u64, options(selector)))).expect("sites")
}

/// Looks up each class that each site will see, as an interpreter would have done by now.
fn interpret(course: &Course<'_>, sites: &[Site]) {
    let world = course.world;
    for (site, profile) in sites.iter().zip(&course.workload.sites) {
        // The second time fills in the classes that the site met before it was megamorphic.
        for &class in profile.classes.iter().chain(&profile.classes) {
            let [key, second_key] = world.keys(class);
            if world.design.operation.has_two_keys() {
                site.lookup2(key, second_key);
            } else {
                site.lookup(key);
            }
        }
    }
}

/// Has each site count the lookups of one pass, and then put its hottest case first.
fn profile(course: &Course<'_>, sites: &[Site]) {
    for (site, classes) in sites.iter().zip(course.workload.classes_by_site()) {
        site.set_counting(true);
        for class in classes {
            site.lookup(course.world.keys(class)[0]);
        }
        site.reorder();
        site.set_counting(false);
    }
}

fn slot_options(world: &World) -> SlotOptions {
    SlotOptions::new().may_call(world.design.operation.calls())
}

/// The length of the slot for each of `sites`, if it is to have one.
fn slot_lens(world: &World, family: &Family, form: Form, sites: &[Site]) -> Vec<Option<usize>> {
    let options = slot_options(world);
    let common_len = match form {
        Form::ExactSlot | Form::ProfiledSlot => {
            return sites.iter().map(|site| site.slot_len(&options).expect("a length")).collect();
        }
        Form::ColdSlot => Some(cold_slot_len(world, family)),
        Form::OneCaseSlot => family.slot_len(LARGEST_KEY, 0, largest_action(world, family)),
        Form::Call => None,
    };
    assert!(common_len.is_some() || form == Form::Call, "no slot can hold the action");
    vec![common_len; sites.len()]
}

/// The options with which a builder gives a slot the [cold length](cold_slot_len).
pub fn cold_slot_options(world: &World, family: &Family) -> SlotOptions {
    slot_options(world).expects(largest_action(world, family))
}

/// The length of a slot whose site has not run yet.
fn cold_slot_len(world: &World, family: &Family) -> usize {
    let len = family.cold_slot_len(largest_action(world, family), &slot_options(world));
    len.expect("a length").expect("an action that a slot can hold")
}

pub fn reclaim(world: &World) {
    let epoch = world.engine.epoch().expect("a barrier");
    // SAFETY: only this thread uses the engine, and it is not running the world's code.
    unsafe { world.engine.reclaim(epoch) }.expect("our own epoch");
}

struct Compiler<F: Fn(usize) -> Option<usize>> {
    /// Gives the length of the slot of the site with this number, if it has one.
    slot_len: F,
}

/// Where the parts of one site are in the code.
struct Offsets {
    slot: Option<Range<usize>>,
    /// The start of the call, counting any padding in front of it.
    fallback: usize,
    call: usize,
}

impl Offsets {
    fn emit_call(&mut self, asm: &mut Assembler) {
        self.fallback = asm.offset();
        self.call = asm.patchable_call();
    }
}

impl<F: Fn(usize) -> Option<usize>> SiteCompiler for Compiler<F> {
    type Site = Offsets;

    fn in_line(&self, asm: &mut Assembler, number: usize, _miss: DynamicLabel) -> Offsets {
        let mut offsets = Offsets { slot: None, fallback: 0, call: 0 };
        match (self.slot_len)(number) {
            Some(len) => {
                let start = asm.slot(len);
                offsets.slot = Some(start..start + len);
            }
            None => offsets.emit_call(asm),
        }
        offsets
    }

    fn out_of_line(
        &self,
        asm: &mut Assembler,
        site: &mut Offsets,
        resume: u64,
        _miss: DynamicLabel,
    ) {
        if site.slot.is_some() {
            site.emit_call(asm);
            asm.jump(resume);
        }
    }
}
