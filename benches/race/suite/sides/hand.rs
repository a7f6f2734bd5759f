//! Hand-emitted code: the best patched code for each site, made with full knowledge of the workload.
//!
//! A monomorphic site is a guard and its target, as constants. Any other site probes its selector's
//! table in line. This is about the limit for any library that patches.

use picache::Sequence;
use picache_testkit::asm::{Assembler, DynamicLabel};
use rustc_hash::FxHashMap;

use super::data::{Data, Draft, Table, Width};
use super::keyed::{self, Branches};
use crate::suite::isa::{self, Receiver};
use crate::suite::vm::course::Course;
use crate::suite::vm::operation::Operation;
use crate::suite::vm::runner::{Runner, SiteCompiler};

pub fn compile<'a>(course: &'a Course<'a>) -> Runner<'a> {
    let world = course.world;
    if world.design.operation == Operation::Keyed {
        // Patching has nothing to add to a data cache whose constants are already in its code.
        return keyed::compile(course, Branches::Two);
    }
    let sites = course.workload.sites.iter();
    let probing = sites.filter(|site| site.classes.len() > 1 && !world.is_unguarded(site.selector));
    let entry = |selector, class| Width::Narrow.entry(world, class, world.target(selector, class));
    let mut draft = Draft::default();
    let tables = draft.add_selector_tables(world, probing, entry);
    let compiler = Compiler { course, data: draft.finish(world), tables };
    let (mut runner, _) = Runner::compile(course, &compiler);
    runner.data = Some(compiler.data.block);
    runner
}

struct Compiler<'a> {
    course: &'a Course<'a>,
    data: Data,
    /// By selector.
    tables: FxHashMap<usize, Table>,
}

impl SiteCompiler for Compiler<'_> {
    type Site = ();

    fn in_line(&self, asm: &mut Assembler, number: usize, miss: DynamicLabel) {
        let world = self.course.world;
        let site = &self.course.workload.sites[number];
        let receiver = Receiver::of(world.design.operation);
        let target = world.target(site.selector, site.classes[0]);

        // Code that can be patched must start where a gate could, so it takes a gate's padding.
        let gate = Sequence::gate(asm.offset());
        asm.bytes(&gate.bytes()[..gate.branch_offset()]);
        if receiver == Receiver::Boxed {
            isa::unbox(asm, miss);
        }
        if world.is_unguarded(site.selector) {
            isa::perform(asm, receiver, target);
        } else if let [class] = site.classes[..] {
            isa::guard(asm, receiver, world.heap.class_word(class), miss);
            isa::perform(asm, receiver, target);
        } else {
            let Table { hash, offset } = self.tables[&site.selector];
            isa::check_bucket(asm, receiver, hash, self.data.place(offset), miss);
            if world.has_one_implementation(site.selector) {
                isa::perform(asm, receiver, target);
            } else {
                isa::use_entry(asm, receiver, target);
            }
        }
    }
}
