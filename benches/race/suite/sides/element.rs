//! The peers for `array[index]`, which know the kinds of array that each site sees.
//!
//! A site has a way for each kind, which holds a class word, and code of its own for that kind. It
//! checks the index once, before the kind. That is sound in a VM whose every object is at least as
//! long as an array's header.

use picache_testkit::asm::{Assembler, DynamicLabel};

use super::Peer;
use super::data::{Data, Draft};
use crate::suite::isa;
use crate::suite::vm::arrays::ARRAY_KINDS;
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{Runner, SiteCompiler};

/// Where a site has the code for all its kinds but the first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OtherKinds {
    InLine,
    OutOfLine,
}

pub fn peers<'a>(course: &'a Course<'a>) -> Vec<Peer<'a>> {
    let peer =
        |name: &str, other_kinds| Peer { name: name.into(), runner: compile(course, other_kinds) };
    let mut peers = vec![peer("in line", OtherKinds::InLine)];
    if course.workload.degree() > 1 {
        peers.push(peer("out of line", OtherKinds::OutOfLine));
    }
    peers
}

fn compile<'a>(course: &'a Course<'a>, other_kinds: OtherKinds) -> Runner<'a> {
    let mut draft = Draft::default();
    let mut ways = Vec::new();
    for site in &course.workload.sites {
        let way = |&class: &usize| Way {
            class,
            offset: draft.add(&[course.world.heap.class_word(class).into()]),
        };
        ways.push(site.classes.iter().map(way).collect());
    }
    let stores = course.world.design.operation.stores();
    let compiler = Compiler { stores, other_kinds, ways, data: draft.finish(course.world) };
    let (mut runner, _) = Runner::compile(course, &compiler);
    runner.data = Some(compiler.data.block);
    runner
}

#[derive(Clone, Copy)]
struct Way {
    class: usize,
    /// The offset of the class word in the data.
    offset: usize,
}

struct Compiler {
    stores: bool,
    other_kinds: OtherKinds,
    /// The ways of each site.
    ways: Vec<Vec<Way>>,
    data: Data,
}

/// The ways that a site has yet to emit out of line, and the label of the first.
struct Pending {
    ways: Vec<Way>,
    start: DynamicLabel,
}

impl Compiler {
    fn access(&self, asm: &mut Assembler, way: Way, miss: DynamicLabel) {
        let emit = if self.stores { isa::set_element } else { isa::get_element };
        emit(asm, ARRAY_KINDS[way.class], miss);
    }

    /// Emits `ways` one after another. Each ends up after the last.
    fn all_in_line(&self, asm: &mut Assembler, ways: &[Way], miss: DynamicLabel) {
        let (&last, earlier) = ways.split_last().expect("a way");
        let end = asm.label();
        for &way in earlier {
            let next = asm.label();
            isa::check_kind_in_line(asm, self.data.place(way.offset), next);
            self.access(asm, way, miss);
            isa::skip_other_kinds(asm, end);
            asm.bind(next);
        }
        isa::check_kind(asm, self.data.place(last.offset), miss);
        self.access(asm, last, miss);
        asm.bind(end);
    }
}

impl SiteCompiler for Compiler {
    type Site = Option<Pending>;

    fn in_line(&self, asm: &mut Assembler, number: usize, miss: DynamicLabel) -> Option<Pending> {
        let ways = &self.ways[number];
        isa::unbox(asm, miss);
        isa::load_kind(asm);
        isa::check_index(asm, miss);
        if self.other_kinds == OtherKinds::InLine {
            self.all_in_line(asm, ways, miss);
            return None;
        }
        let start = asm.label();
        isa::check_kind(asm, self.data.place(ways[0].offset), start);
        self.access(asm, ways[0], miss);
        Some(Pending { ways: ways[1..].to_vec(), start })
    }

    fn out_of_line(
        &self,
        asm: &mut Assembler,
        site: &mut Option<Pending>,
        resume: u64,
        miss: DynamicLabel,
    ) {
        let Some(Pending { ways, start }) = site else { return };
        let mut start = *start;
        for (index, &way) in ways.iter().enumerate() {
            let next = if index + 1 < ways.len() { asm.label() } else { miss };
            asm.bind(start);
            isa::check_kind(asm, self.data.place(way.offset), next);
            self.access(asm, way, miss);
            asm.jump(resume);
            start = next;
        }
    }
}
