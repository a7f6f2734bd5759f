//! The peers for `object[name]`, which probe one global table in line.
//!
//! A bucket is a name, and then a class word with a field's offset above it. The table is as large
//! as it takes for no two pairs to collide, which is the best that a real one could do.

use picache_testkit::asm::{Assembler, DynamicLabel};

use super::data::Draft;
use super::{Hash, Peer, Place};
use crate::suite::isa;
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{Runner, SiteCompiler};
use crate::suite::vm::world::Target;

/// The number of branches that check a bucket's two words.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Branches {
    One,
    Two,
}

pub fn peers<'a>(course: &'a Course<'a>) -> Vec<Peer<'a>> {
    let peer = |name: &str, branches| Peer { name: name.into(), runner: compile(course, branches) };
    vec![peer("one branch", Branches::One), peer("two branches", Branches::Two)]
}

pub fn compile<'a>(course: &'a Course<'a>, branches: Branches) -> Runner<'a> {
    let world = course.world;
    let mut entries = Vec::new();
    for &(selector, pair) in &world.meetings {
        let [class_word, name] = world.keys(pair);
        let Target::Load(offset) = world.target(selector, pair) else { unreachable!("a read") };
        entries
            .push(((class_word + name) as u32, vec![name, u64::from(offset) << 32 | class_word]));
    }
    let mut draft = Draft::default();
    let table = draft.add_table(entries, 0);
    let data = draft.finish(world);
    let compiler = Compiler { branches, hash: table.hash, table: data.place(table.offset) };
    let (mut runner, _) = Runner::compile(course, &compiler);
    runner.data = Some(data.block);
    runner
}

struct Compiler {
    branches: Branches,
    hash: Hash,
    table: Place,
}

impl SiteCompiler for Compiler {
    type Site = ();

    fn in_line(&self, asm: &mut Assembler, _number: usize, miss: DynamicLabel) {
        isa::unbox(asm, miss);
        isa::keyed_load(asm, self.hash, self.table, self.branches, miss);
    }
}
