//! Inline data caches, already filled: what a JIT that does not patch would emit.
//!
//! A site has a way, which is one entry of its own, or it probes its selector's collision-free
//! table, or it does both.

use picache_testkit::asm::{Assembler, DynamicLabel};
use rustc_hash::FxHashMap;

use super::Peer;
use super::data::{Data, Draft, Table, Width};
use crate::suite::isa::{self, Receiver};
use crate::suite::vm::course::Course;
use crate::suite::vm::runner::{Runner, SiteCompiler};
use crate::suite::vm::world::{Target, World};
use crate::suite::workload::{Order, Site};

/// What the JIT knew when it compiled the sites.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Knowledge {
    /// It knew each site's classes. So it reads getters in line, and a table's address and hash
    /// function are constants in the code.
    Profile,
    /// It knew nothing. So it calls getters, and loads a table's address and hash function.
    Nothing,
}

#[derive(Clone, Copy)]
enum Strategy {
    /// Every site probes the table in line.
    Table,
    /// A monomorphic site has a way, and any other probes the table in line.
    WayOrTable,
    /// Every site has a way with its commonest class, and probes the table out of line.
    WayThenTable,
}

/// One design of data cache. The widths are for calls, since a field's entries are always narrow.
#[derive(Clone, Copy)]
struct Cache {
    strategy: Strategy,
    way: Width,
    bucket: Width,
}

/// The parts that one site has.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Parts {
    way: Option<Width>,
    table: Option<Width>,
}

/// The data caches that might be the fastest on `course`.
pub fn peers<'a>(course: &'a Course<'a>, knowledge: Knowledge) -> Vec<Peer<'a>> {
    use Width::{Narrow, Wide};
    let cache = |strategy, way, bucket| Cache { strategy, way, bucket };
    let mut caches =
        vec![cache(Strategy::Table, Narrow, Narrow), cache(Strategy::Table, Wide, Wide)];
    if knowledge == Knowledge::Profile {
        for (way, bucket) in [(Narrow, Narrow), (Wide, Narrow), (Wide, Wide)] {
            caches.push(cache(Strategy::WayOrTable, way, bucket));
        }
    }
    if matches!(course.workload.order, Order::Skewed | Order::Runs) {
        caches.push(cache(Strategy::WayThenTable, Narrow, Narrow));
        caches.push(cache(Strategy::WayThenTable, Wide, Wide));
    }

    let mut peers = Vec::new();
    // Designs that come out the same on this course are raced once.
    let mut raced = Vec::new();
    for cache in caches {
        let parts_of = |site| cache.parts(site, knowledge.first_target(course.world, site));
        let parts: Vec<_> = course.workload.sites.iter().map(parts_of).collect();
        if !raced.contains(&parts) {
            let compiler = Compiler::new(course, knowledge, &parts);
            let (mut runner, _) = Runner::compile(course, &compiler);
            runner.data = Some(compiler.data.block);
            peers.push(Peer { name: cache.name(), runner });
            raced.push(parts);
        }
    }
    peers
}

impl Knowledge {
    fn target(self, world: &World, selector: usize, class: usize) -> Target {
        match self {
            Knowledge::Profile => world.target(selector, class),
            Knowledge::Nothing => Target::Call(world.method(selector, class)),
        }
    }

    /// The target of the site's commonest class. Its other targets are of the same kind.
    fn first_target(self, world: &World, site: &Site) -> Target {
        self.target(world, site.selector, site.classes[0])
    }
}

impl Cache {
    /// The numbers in a name are the bytes in an entry.
    fn name(self) -> String {
        let way = self.way.bytes();
        let bucket = self.bucket.bytes();
        match self.strategy {
            Strategy::Table => format!("table/{bucket}"),
            Strategy::WayOrTable => format!("way/{way} or table/{bucket}"),
            Strategy::WayThenTable => format!("way/{way} then table/{bucket}"),
        }
    }

    fn parts(self, site: &Site, target: Target) -> Parts {
        let calls = matches!(target, Target::Call(_));
        let way = Some(if calls { self.way } else { Width::Narrow });
        let table = Some(if calls { self.bucket } else { Width::Narrow });
        match self.strategy {
            Strategy::Table => Parts { way: None, table },
            // A monomorphic site would never reach its table.
            _ if site.classes.len() == 1 => Parts { way, table: None },
            Strategy::WayOrTable => Parts { way: None, table },
            Strategy::WayThenTable => Parts { way, table },
        }
    }
}

struct Compiler<'a> {
    course: &'a Course<'a>,
    knowledge: Knowledge,
    /// The parts of each site.
    parts: &'a [Parts],
    data: Data,
    /// The offset of each way, by site.
    ways: FxHashMap<usize, usize>,
    /// By selector.
    tables: FxHashMap<usize, Table>,
    /// The offset of each table's header, by selector, if the JIT knew nothing.
    headers: FxHashMap<usize, usize>,
}

impl<'a> Compiler<'a> {
    fn new(course: &'a Course<'a>, knowledge: Knowledge, parts: &'a [Parts]) -> Compiler<'a> {
        let world = course.world;
        let sites = &course.workload.sites;
        let entry = |width: Width, selector, class| {
            width.entry(world, class, knowledge.target(world, selector, class))
        };
        let mut draft = Draft::default();
        let mut ways = FxHashMap::default();
        let mut tables = FxHashMap::default();
        // One width at a time, so that no padding comes between entries.
        for width in [Width::Wide, Width::Narrow] {
            let mut probing = Vec::new();
            for (number, site) in sites.iter().enumerate() {
                if parts[number].way == Some(width) {
                    ways.insert(number, draft.add(&entry(width, site.selector, site.classes[0])));
                }
                if parts[number].table == Some(width) {
                    probing.push(site);
                }
            }
            let bucket = |selector, class| entry(width, selector, class);
            tables.extend(draft.add_selector_tables(world, probing.into_iter(), bucket));
        }

        let mut headers = FxHashMap::default();
        if knowledge == Knowledge::Nothing {
            for site in sites {
                if let Some(&table) = tables.get(&site.selector) {
                    headers.entry(site.selector).or_insert_with(|| draft.add_header(table));
                }
            }
        }
        Compiler { course, knowledge, parts, data: draft.finish(world), ways, tables, headers }
    }

    fn receiver(&self) -> Receiver {
        Receiver::of(self.course.world.design.operation)
    }

    /// Finishes a dispatch whose narrow entry has been found and checked.
    fn use_entry(&self, asm: &mut Assembler, site: &Site) {
        isa::use_entry(asm, self.receiver(), self.knowledge.first_target(self.course.world, site));
    }

    fn through_way(&self, asm: &mut Assembler, number: usize, width: Width, other: DynamicLabel) {
        let way = self.data.place(self.ways[&number]);
        match width {
            Width::Wide => isa::call_wide_way(asm, way, other),
            Width::Narrow => {
                isa::check_way(asm, self.receiver(), way, other);
                self.use_entry(asm, &self.course.workload.sites[number]);
            }
        }
    }

    fn through_table(&self, asm: &mut Assembler, number: usize, width: Width, miss: DynamicLabel) {
        let site = &self.course.workload.sites[number];
        let Table { hash, offset } = self.tables[&site.selector];
        let table = self.data.place(offset);
        let header = self.headers.get(&site.selector).map(|&offset| self.data.place(offset));
        match (width, header) {
            (Width::Wide, None) => isa::call_wide_bucket(asm, hash, table, miss),
            (Width::Wide, Some(header)) => isa::call_wide_bucket_by_header(asm, header, miss),
            (Width::Narrow, None) => isa::check_bucket(asm, self.receiver(), hash, table, miss),
            (Width::Narrow, Some(header)) => isa::check_bucket_by_header(asm, header, miss),
        }
        if width == Width::Narrow {
            self.use_entry(asm, site);
        }
    }
}

/// A probe that is yet to be emitted out of line.
struct LaterProbe {
    number: usize,
    width: Width,
    start: DynamicLabel,
}

impl SiteCompiler for Compiler<'_> {
    type Site = Option<LaterProbe>;

    fn in_line(&self, asm: &mut Assembler, number: usize, miss: DynamicLabel) -> Self::Site {
        if self.receiver() == Receiver::Boxed {
            isa::unbox(asm, miss);
        }
        match self.parts[number] {
            Parts { way: Some(way), table: Some(width) } => {
                let start = asm.label();
                self.through_way(asm, number, way, start);
                return Some(LaterProbe { number, width, start });
            }
            Parts { way: Some(way), table: None } => self.through_way(asm, number, way, miss),
            Parts { way: None, table } => {
                self.through_table(asm, number, table.expect("a way or a table"), miss);
            }
        }
        None
    }

    fn out_of_line(
        &self,
        asm: &mut Assembler,
        site: &mut Self::Site,
        resume: u64,
        miss: DynamicLabel,
    ) {
        if let Some(probe) = site {
            asm.bind(probe.start);
            self.through_table(asm, probe.number, probe.width, miss);
            asm.jump(resume);
        }
    }
}
