//! A function that is compiled by itself, with sites that have never run.

use std::cell::RefCell;
use std::ops::Range;

use picache::{BuiltCode, CodeBuilder, Family, Site, SiteOptions, SlotOptions};
use picache_testkit::asm::{Assembler, DynamicLabel};

use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{SiteCompiler, assemble_function};

pub struct Function {
    pub code: BuiltCode,
    pub sites: Vec<Site>,
}

impl Function {
    /// Compiles and publishes the function that has the sites `numbers`. Each is a slot if there are
    /// options for one, or else a call.
    pub fn compile(
        course: &Course<'_>,
        family: &Family,
        numbers: Range<usize>,
        slot_options: Option<&SlotOptions>,
    ) -> Function {
        let wanted = course.workload.sites[numbers.clone()].iter();
        let wanted = wanted.map(|site| (site.selector as u64, SiteOptions::new()));
        let sites = family.sites(wanted).expect("sites");
        let compiler = FunctionCompiler {
            builder: RefCell::new(family.engine().code_builder()),
            sites: &sites,
            first_number: numbers.start,
            slot_options,
        };
        let bytes = assemble_function(course, &compiler, numbers);
        let code = compiler.finish(&bytes);
        Function { code, sites }
    }
}

/// Emits the sites of one function through its builder.
struct FunctionCompiler<'a> {
    builder: RefCell<CodeBuilder<'a>>,
    sites: &'a [Site],
    /// The number that the first of `sites` has in the workload.
    first_number: usize,
    slot_options: Option<&'a SlotOptions>,
}

impl FunctionCompiler<'_> {
    fn finish(self, bytes: &[u8]) -> BuiltCode {
        self.builder.into_inner().finish(bytes).expect("a function")
    }
}

impl SiteCompiler for FunctionCompiler<'_> {
    type Site = ();

    fn in_line(&self, asm: &mut Assembler, number: usize, _miss: DynamicLabel) {
        let site = &self.sites[number - self.first_number];
        let mut builder = self.builder.borrow_mut();
        let bytes = match self.slot_options {
            Some(options) => builder.slot(site, asm.offset(), options).expect("a slot"),
            None => builder.call(site, asm.offset()),
        };
        asm.bytes(&bytes);
    }

    /// The first call emits every fallback, where the other sides have their code out of line.
    fn out_of_line(&self, asm: &mut Assembler, _site: &mut (), _resume: u64, _miss: DynamicLabel) {
        asm.bytes(&self.builder.borrow_mut().fallbacks(asm.offset()).expect("fallbacks"));
    }
}
