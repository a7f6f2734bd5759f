//! The inline vtable call, as a C++ compiler emits it.

use picache_testkit::asm::{Assembler, DynamicLabel};

use super::Peer;
use crate::suite::isa;
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{Runner, SiteCompiler};
use crate::suite::workload::Workload;

pub fn peers<'a>(course: &'a Course<'a>) -> Vec<Peer<'a>> {
    let (runner, _) = Runner::compile(course, &Compiler(course.workload));
    vec![Peer { name: "inline vtable".into(), runner }]
}

struct Compiler<'a>(&'a Workload);

impl SiteCompiler for Compiler<'_> {
    type Site = ();

    fn in_line(&self, asm: &mut Assembler, number: usize, _miss: DynamicLabel) {
        isa::vtable_call(asm, 8 * self.0.sites[number].selector as u32);
    }
}
