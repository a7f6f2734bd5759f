//! The peer for closures, which checks that the value is one, and calls the code that it points to.

use picache_testkit::asm::{Assembler, DynamicLabel};

use super::Peer;
use crate::suite::isa::{self, Receiver};
use crate::suite::vm::closures::CLOSURE_CLASS_WORD;
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{Runner, SiteCompiler};

pub fn peers<'a>(course: &'a Course<'a>) -> Vec<Peer<'a>> {
    let (runner, _) = Runner::compile(course, &Compiler);
    vec![Peer { name: "indirect call".into(), runner }]
}

struct Compiler;

impl SiteCompiler for Compiler {
    type Site = ();

    fn in_line(&self, asm: &mut Assembler, _number: usize, miss: DynamicLabel) {
        isa::unbox(asm, miss);
        isa::guard(asm, Receiver::Boxed, CLOSURE_CLASS_WORD, miss);
        isa::closure_call(asm);
    }
}
