//! Our side: picache's sites, used as a JIT would use them.

use std::sync::{Arc, OnceLock};

use picache::{
    Action, Attachment, Family, Handler, InlineSlot, Key, Operand, Program, Site, SiteOptions,
    Value,
};
use picache_testkit::asm::{Assembler, DynamicLabel};
use rustc_hash::FxHashMap;

use crate::suite::isa;
use crate::suite::vm::boxes::{self, OBJECT_TAG};
use crate::suite::vm::course::Course;
use crate::suite::vm::heap::{FIELDS, OTHER_SPACE, field_offset};
use crate::suite::vm::operation::Operation;
use crate::suite::vm::runner::{Runner, SiteCompiler};
use crate::suite::vm::world::{Target, World};

/// How our sites are compiled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// An interpreter has warmed each site, and its slot has exactly the length that it asks for.
    ExactSlot,
    /// The sites are cold, and all their slots have the family's general length.
    ColdSlot,
    /// The sites are cold, and their slots have room for one case. Each then meets a stray class.
    OneCaseSlot,
    /// An interpreter has warmed each site, which is an attached call with no slot.
    Call,
}

impl Form {
    pub fn name(self) -> &'static str {
        match self {
            Form::ExactSlot => "ours",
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

/// A new family for the world's operation, whose resolver looks its answer up in a hash map.
pub fn family(world: &World) -> Family {
    let operation = world.design.operation;
    let mut targets = FxHashMap::default();
    for &(selector, class) in &world.meetings {
        targets.insert((selector as u64, world.keys(class)), world.target(selector, class));
    }
    // The handler belongs to the family, so it can only be made after the resolver.
    let store = Arc::new(OnceLock::new());
    let store_in_resolver = Arc::clone(&store);
    let key = if operation.is_boxed() { boxes::key(0) } else { Key::arg(0).load32(0) };
    let builder = world.engine.family(key, move |miss| {
        // A class has the same answers wherever a collection has put it.
        let key = miss.key() & !u64::from(OTHER_SPACE);
        let second_key = if operation.has_two_operands() { miss.second_key() } else { 0 };
        let target = targets[&(miss.selector(), [key, second_key])];
        action(target, *store_in_resolver.get().expect("a handler"))
    });
    let builder = match operation {
        Operation::Keyed => builder.second_selector(Key::arg(1)),
        Operation::Operator => builder.second_key(boxes::key(1)),
        _ => builder,
    };
    let convention = isa::convention().tag_in(isa::TAG_REGISTER, OBJECT_TAG);
    let builder = builder.convention(convention).relink_limit(0);
    let builder =
        if operation.is_boxed() { builder } else { builder.tables(world.heap.classes.tables()) };
    let family = builder.build().expect("a family");
    store.get_or_init(|| store_handler(&family));
    family
}

/// The handler that stores the second operand in a field.
fn store_handler(family: &Family) -> Handler {
    let field = Value::field_base().plus(Operand::Offset);
    family.handler(&Program::new().store64(&field, 0, Value::arg(1))).expect("a handler")
}

fn action(target: Target, store: Handler) -> Action {
    match target {
        Target::Call(callee) => Action::call(callee as *const ()),
        Target::Load(offset) => Action::field64(offset as i32),
        Target::Store(offset) => store.action(0, 0, offset as i32),
    }
}

/// An action with the largest operand that the world's sites can have.
fn largest_action(world: &World, family: &Family) -> Action {
    let last_offset = field_offset(FIELDS - 1);
    let target = match world.design.operation {
        Operation::Set => Target::Store(last_offset),
        operation if operation.calls() => {
            let (selector, class) = world.meetings[0];
            Target::Call(world.method(selector, class))
        }
        _ => Target::Load(last_offset),
    };
    action(target, store_handler(family))
}

/// Our code for a course, with the sites that are attached to it.
pub struct Ours<'a> {
    /// The slots and the attachments come before the runner, so that they are dropped first.
    slots: Vec<InlineSlot>,
    attachments: Vec<Attachment>,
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
        if matches!(form, Form::ExactSlot | Form::Call) {
            interpret(course, &sites);
        }
        let one_case = family.slot_len(i32::MAX as u64, 0, largest_action(world, family));
        let slot_lens = match form {
            Form::ExactSlot => {
                let len = |site: &crate::suite::workload::Site| {
                    let is_load =
                        !matches!(world.target(site.selector, site.classes[0]), Target::Call(_));
                    let has_one_word = !world.design.operation.has_two_operands();
                    if is_load && has_one_word && site.classes.len() == 1 {
                        let class = site.classes[0];
                        let target =
                            action(world.target(site.selector, class), store_handler(family));
                        family.slot_len(world.keys(class)[0], 0, target)
                    } else {
                        None
                    }
                };
                course.workload.sites.iter().map(len).collect()
            }
            Form::OneCaseSlot => vec![one_case; sites.len()],
            Form::ColdSlot | Form::Call => vec![None; sites.len()],
        };
        let mut ours = Ours::unattached(course, slot_lens);
        ours.attach(sites);

        // The second pass fills in the classes that a site met before it was megamorphic.
        ours.runner.pass();
        ours.runner.pass();
        if form == Form::OneCaseSlot {
            ours.runner.pass_of(&Course::new(world, &course.workload.strays()));
        }
        if matches!(form, Form::ColdSlot | Form::OneCaseSlot) {
            reclaim(world);
            ours.runner.pass();
        }
        ours
    }

    /// Calls with no slots, which must be attached before they run.
    pub fn unattached_calls(course: &'a Course<'a>) -> Ours<'a> {
        Ours::unattached(course, vec![None; course.workload.sites.len()])
    }

    fn unattached(course: &'a Course<'a>, slot_lens: Vec<Option<usize>>) -> Ours<'a> {
        let (runner, offsets) = Runner::compile(course, &Compiler { slot_lens });
        Ours { slots: Vec::new(), attachments: Vec::new(), sites: Vec::new(), offsets, runner }
    }

    /// Attaches one of `sites` to each place in the code.
    pub fn attach(&mut self, sites: Vec<Site>) {
        let code = &self.runner.code;
        self.attachments.reserve_exact(sites.len());
        for (site, offsets) in sites.iter().zip(&self.offsets) {
            self.attachments.push(site.attach(code, offsets.call).expect("an attachment"));
            if let Some(slot) = offsets.slot.clone() {
                let slot = site.attach_slot(code, slot, offsets.fallback);
                self.slots.push(slot.expect("an inline slot"));
            }
        }
        code.publish().expect("a barrier");
        self.sites = sites;
    }
}

/// An unlinked site for each of the workload's.
pub fn new_sites(course: &Course<'_>, family: &Family, options: OptionsOfSite) -> Vec<Site> {
    let selectors = course.workload.sites.iter().map(|site| site.selector);
    let site = |selector| family.site_with(selector as u64, options(selector)).expect("a site");
    selectors.map(site).collect()
}

/// Looks up each class that each site will see, as an interpreter would have done by now.
fn interpret(course: &Course<'_>, sites: &[Site]) {
    let world = course.world;
    for (site, profile) in sites.iter().zip(&course.workload.sites) {
        // The second time fills in the classes that the site met before it was megamorphic.
        for &class in profile.classes.iter().chain(&profile.classes) {
            let [key, second_key] = world.keys(class);
            if world.design.operation.has_two_operands() {
                site.lookup2(key, second_key);
            } else {
                site.lookup(key);
            }
        }
    }
}

pub fn reclaim(world: &World) {
    let epoch = world.engine.epoch().expect("a barrier");
    // SAFETY: only this thread uses the engine, and it is not running the world's code.
    unsafe { world.engine.reclaim(epoch) }.expect("our own epoch");
}

struct Compiler {
    /// The length of each site's slot, if it has one.
    slot_lens: Vec<Option<usize>>,
}

/// Where the parts of one site are in the code.
struct Offsets {
    slot: Option<std::ops::Range<usize>>,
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

impl SiteCompiler for Compiler {
    type Site = Offsets;

    fn in_line(&self, asm: &mut Assembler, number: usize, _miss: DynamicLabel) -> Offsets {
        let mut offsets = Offsets { slot: None, fallback: 0, call: 0 };
        match self.slot_lens[number] {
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
