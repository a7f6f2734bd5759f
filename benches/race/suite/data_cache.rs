//! Inline data caches, already filled: what a JIT that does not patch would emit.
//!
//! All sites have the same code, since a JIT cannot know what each will see. But they have no more
//! ways than the workload needs, and a table's address and multiplier are constants in the code.

use std::collections::BTreeMap;
use std::fmt;

use picache_testkit::asm::{Assembler, DynamicLabel};

use super::caller::{Caller, Course, Kept};
use super::hash_table::{Hash, HashTable, SLOT_BYTES, Slot};
use super::isa::{self, LINE};
use super::perfect_table::{PerfectTable, PerfectTables, Slots};
use super::workload::{Order, Workload};

const MOST_WAYS: usize = 8;
/// Out-of-line code is emitted after so many sites, to stay in reach of aarch64's `b.ne`.
const SITES_PER_ISLAND: usize = 2048;

/// The first way is in line and the others are out of line, each with a call of its own so that the
/// call is predictable. With no ways, the overflow is in line.
#[derive(Clone, Copy)]
pub struct DataCache {
    ways: usize,
    overflow: Overflow,
    /// The later ways' compares come together, ahead of their calls: at most two taken branches
    /// reach any call, where otherwise the second way takes one and the eighth seven.
    fanned: bool,
}

/// Where a class that is in no way is found.
#[derive(Clone, Copy)]
enum Overflow {
    /// There is no such class.
    Never,
    /// A collision-free table for each selector, probed with no call.
    Table(Slots),
    /// One hash table for all selectors.
    Global,
}

impl DataCache {
    /// Those that might be the fastest at `workload`.
    pub fn candidates(workload: &Workload) -> Vec<DataCache> {
        let cache = |ways, overflow| DataCache { ways, overflow, fanned: false };
        let fanned = |ways, overflow| DataCache { ways, overflow, fanned: true };
        let (wide, narrow) = (Overflow::Table(Slots::Addresses), Overflow::Table(Slots::Distances));
        let degree = workload.degree();
        let mut caches = vec![cache(0, wide), cache(0, narrow)];
        if degree <= MOST_WAYS {
            caches.push(cache(degree, Overflow::Never));
            caches.extend((degree > 2).then(|| fanned(degree, Overflow::Never)));
        }
        if degree > 2 && workload.order == Order::Skewed || workload.is_mixed() {
            caches.extend([cache(1, wide), cache(1, narrow)]);
            caches.extend((degree > MOST_WAYS).then(|| fanned(MOST_WAYS, narrow)));
        }
        if workload.is_mixed() {
            caches.extend([
                cache(4, narrow),
                cache(4, Overflow::Global),
                cache(1, Overflow::Global),
            ]);
        }
        caches
    }

    /// The offset of a way. First ways are packed together: most sites read nothing else.
    fn way(self, sites: usize, site: usize, way: usize) -> u32 {
        let index = if way == 0 { site } else { sites + site * (self.ways - 1) + way - 1 };
        index as u32 * SLOT_BYTES
    }

    fn filled_ways(self, Course { world, workload, .. }: &Course<'_>) -> Vec<u8> {
        let sites = workload.sends.len();
        let mut bytes = vec![0; sites * self.ways * SLOT_BYTES as usize];
        for (site, send) in workload.sends.iter().enumerate() {
            // Ways that would catch few calls stay empty, so that the site overflows predictably.
            if send.classes.len() > self.ways && workload.order != Order::Skewed {
                continue;
            }
            for (way, &class) in send.classes.iter().take(self.ways).enumerate() {
                let slot = world.peer_case(send.selector, class).to_bytes();
                bytes[self.way(sites, site, way) as usize..][..slot.len()].copy_from_slice(&slot);
            }
        }
        bytes
    }
}

impl fmt::Display for DataCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ways = match (self.ways, self.fanned) {
            (0, _) => None,
            (1, _) => Some("1 way".into()),
            (ways, false) => Some(format!("{ways} ways")),
            (ways, true) => Some(format!("{ways} fanned ways")),
        };
        let overflow = match self.overflow {
            Overflow::Never => None,
            Overflow::Table(slots) => Some(format!("table/{}", slots.bytes())),
            Overflow::Global => Some("global hash".into()),
        };
        f.pad(&ways.into_iter().chain(overflow).collect::<Vec<String>>().join(" + "))
    }
}

/// XOR the class word, it is the tag in the global hash.
fn selector_tag(selector: usize) -> u32 {
    u32::from(u16::try_from(selector).expect("a selector of 16 bits")) << 16
}

fn global_table(Course { world, workload, .. }: &Course<'_>) -> HashTable {
    let entry = |(selector, class)| {
        let case = world.peer_case(selector, class);
        assert!(case.tag < 1 << 16, "tags would collide");
        Slot { tag: case.tag ^ selector_tag(selector), ..case }
    };
    let entries: Vec<_> = workload.pairs().into_iter().map(entry).collect();
    let tags: Vec<_> = entries.iter().map(|entry| entry.tag).collect();
    HashTable::new(Hash::for_tags(&tags), &entries)
}

/// Each selector's table, which has every class that the selector is sent to.
fn selector_tables(
    Course { world, workload, .. }: &Course<'_>,
    slots: Slots,
    tables: &mut PerfectTables,
) -> BTreeMap<usize, PerfectTable> {
    let mut entries = BTreeMap::<_, Vec<_>>::new();
    for (selector, class) in workload.pairs() {
        let Slot { tag, callee } = world.peer_case(selector, class);
        entries.entry(selector).or_default().push((tag, callee));
    }
    entries.into_iter().map(|(selector, entries)| (selector, tables.add(slots, entries))).collect()
}

/// Emits one competitor's sites.
struct Emitter<'a> {
    cache: DataCache,
    workload: &'a Workload,
    tables: BTreeMap<usize, PerfectTable>,
    data: u64,
    miss: u64,
    global_probe: u64,
    /// Sites whose out-of-line code is yet to come, with where it starts and where it returns.
    pending: Vec<(usize, DynamicLabel, DynamicLabel)>,
}

impl Emitter<'_> {
    fn in_line(&mut self, asm: &mut Assembler, site: usize) {
        if self.pending.len() == SITES_PER_ISLAND {
            let past = asm.label();
            asm.jump_to_label(past);
            self.out_of_line(asm);
            asm.bind(past);
        }
        isa::load_class_word(asm);
        if self.cache.ways == 0 {
            return self.overflow(asm, site);
        }
        let (others, done) = (asm.label(), asm.label());
        isa::first_way(asm, self.cache.way(self.workload.sends.len(), site, 0), others);
        asm.bind(done);
        self.pending.push((site, others, done));
    }

    fn out_of_line(&mut self, asm: &mut Assembler) {
        for (site, others, done) in std::mem::take(&mut self.pending) {
            asm.bind(others);
            let mut calls = Vec::new();
            for way in 1..self.cache.ways {
                let way = self.cache.way(self.workload.sends.len(), site, way);
                if self.cache.fanned {
                    let call = asm.label();
                    isa::branch_if_way(asm, way, call);
                    calls.push((call, way));
                } else {
                    isa::later_way(asm, way, done);
                }
            }
            self.overflow(asm, site);
            if !matches!(self.cache.overflow, Overflow::Never) {
                asm.jump_to_label(done);
            }
            for (call, way) in calls {
                asm.bind(call);
                isa::call_way(asm, way);
                asm.jump_to_label(done);
            }
        }
    }

    fn overflow(&self, asm: &mut Assembler, site: usize) {
        let selector = self.workload.sends[site].selector;
        match self.cache.overflow {
            Overflow::Never => asm.trap(),
            Overflow::Table(_) => {
                isa::table_call(asm, self.data, self.tables[&selector], self.miss)
            }
            Overflow::Global => isa::global_call(asm, selector_tag(selector), self.global_probe),
        }
    }
}

pub fn caller<'a>(course: &'a Course<'a>, cache: DataCache) -> Caller<'a> {
    let Course { world, workload, .. } = *course;
    let ways = cache.filled_ways(course);
    let mut all_tables = PerfectTables::after(ways.len());
    let tables = match cache.overflow {
        Overflow::Table(slots) => selector_tables(course, slots, &mut all_tables),
        _ => BTreeMap::new(),
    };
    let data = all_tables.place(world, &ways);

    let routines = world.peer_code(4 * LINE);
    let mut asm = routines.assembler();
    asm.trap();
    let global_probe = asm.align(LINE);
    let global = matches!(cache.overflow, Overflow::Global).then(|| global_table(course));
    global.iter().for_each(|table| isa::probe(&mut asm, table));
    let routines = routines.holding(&asm.finish());

    let (start, miss, pending) = (data.start(), routines.start(), Vec::new());
    let mut emitter = Emitter { cache, workload, tables, data: start, miss, global_probe, pending };
    let block = world.peer_code(course.loop_bytes(96 + 40 * cache.ways));
    let mut asm = course.emit(&block, |asm, site| emitter.in_line(asm, site));
    emitter.out_of_line(&mut asm);
    let kept = Kept { data: start, _blocks: vec![data, routines], _tables: Vec::from_iter(global) };
    course.caller(block.holding(&asm.finish()), kept)
}
