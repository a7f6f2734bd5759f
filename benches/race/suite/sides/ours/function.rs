//! A function that is compiled by itself, with sites that have never run.

use std::ops::Range;

use picache::{Attachments, Code, Family, Site, SiteOptions};

use super::{Compiler, attach_and_publish};
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::compile_function;

pub struct Function {
    /// These come before the code, so that they are dropped first.
    pub attachments: Attachments,
    pub sites: Vec<Site>,
    pub code: Code,
}

impl Function {
    /// Compiles and publishes the function that has the sites `numbers`. Each is a slot of
    /// `slot_len` bytes, or else a call.
    pub fn compile(
        course: &Course<'_>,
        family: &Family,
        numbers: Range<usize>,
        slot_len: Option<usize>,
    ) -> Function {
        let wanted = course.workload.sites[numbers.clone()].iter();
        let wanted = wanted.map(|site| (site.selector as u64, SiteOptions::new()));
        let sites = family.sites(wanted).expect("sites");
        let compiler = Compiler { slot_len: |_| slot_len };
        let (code, offsets) = compile_function(course, &compiler, numbers);
        let attachments = attach_and_publish(course.world, &code, &sites, &offsets);
        Function { attachments, sites, code }
    }
}
