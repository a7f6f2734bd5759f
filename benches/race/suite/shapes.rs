//! Hand-emitted stubs of each shape that might be best, packed at 16 bytes.
//!
//! They are made with full knowledge of the workload, and equal ones are shared. They are as long as
//! real stubs, but their miss is a trap.

use picache::Code;
use picache_testkit::asm::Assembler;
use rustc_hash::{FxHashMap, FxHashSet};

use super::callees::{Layout, Methods};
use super::caller::Kept;
use super::code_memory::PACKING;
use super::hand::{LIMIT, Stubs};
use super::isa::{self, Exit, LINE};
use super::perfect_table::{PerfectTable, PerfectTables, Slots};
use super::workload::{Order, Send, Workload};
use super::world::{World, field_offset};

/// The longest chain that is tried, which is the highest limit that a site can have.
const LONGEST_CHAIN: usize = 16;

/// How each site's stub follows from its cases.
#[derive(Clone, Copy)]
pub struct Shape {
    /// A site with one class has a guard that falls into its callee, and not one that jumps to it.
    falls_in: bool,
    /// The most classes that a site compares one by one. With more it has a table.
    chain: usize,
    /// A table comes after a compare with the site's commonest class.
    commonest_first: bool,
    slots: Slots,
}

impl Shape {
    pub const FALLING_GUARD: Shape =
        Shape { falls_in: true, chain: 1, commonest_first: false, slots: Slots::Distances };

    /// Those that might be the fastest at `workload`, each with its name.
    pub fn candidates(world: &World, workload: &Workload) -> Vec<(String, Shape)> {
        let (methods, degree) = (world.design.methods, workload.degree());
        // The VM leaves no room in front of callees in its own memory.
        let falls_in = world.design.layout != Layout::Vm && methods != Methods::Getters;
        let tables: &[_] = match methods {
            Methods::Getters => &[("operand table", Slots::Offsets)],
            Methods::Inherited => &[("set test", Slots::Keys)],
            _ => &[("hashed/8", Slots::Distances), ("hashed/16", Slots::Addresses)],
        };
        let plain = Shape { falls_in, chain: degree, commonest_first: false, slots: tables[0].1 };
        let mut shapes = Vec::new();
        if degree == 1 {
            shapes.push(("guard".into(), Shape { falls_in: false, ..plain }));
            shapes.extend(falls_in.then(|| ("falling guard".into(), plain)));
            return shapes;
        }
        if degree <= LONGEST_CHAIN {
            shapes.push(("chain".into(), plain));
        }
        for &(name, slots) in tables {
            shapes.push((name.into(), Shape { chain: 1, slots, ..plain }));
        }
        let name = tables[0].0;
        if workload.order == Order::Skewed && degree > 2 {
            let shape = Shape { chain: 1, commonest_first: true, ..plain };
            shapes.push((format!("guard + {name}"), shape));
        }
        if workload.is_mixed() {
            let up_to = |chain| (format!("chain to {chain} or {name}"), Shape { chain, ..plain });
            shapes.extend([2, 4, LIMIT].map(up_to));
        }
        shapes
    }
}

/// Class words, commonest first, with what to do for each.
type Cases = Vec<(u32, Exit)>;

/// Emits each monomorphic site's guard and a copy of its callee, and says where both are.
fn guarded_callees(
    asm: &mut Assembler,
    world: &World,
    workload: &Workload,
    miss: u64,
) -> FxHashMap<(usize, usize), (u64, u64)> {
    let monomorphic = workload.sends.iter().filter(|send| send.classes.len() == 1);
    let pairs: FxHashSet<_> = monomorphic.map(|send| (send.selector, send.classes[0])).collect();
    let mut pairs = Vec::from_iter(pairs);
    // In the order of compilation. That of the calls would be kinder to the prefetcher than is fair.
    pairs.sort_by_key(|&(selector, class)| world.peer_case(selector, class).callee);
    let emit = |(selector, class)| {
        let guard = asm.next_function(PACKING);
        isa::guard(asm, world.class_word(class), miss);
        let callee = asm.here();
        asm.bytes(Code::landing_pad());
        isa::body(asm, world.design.methods.body(selector, class));
        ((selector, class), (guard, callee))
    };
    pairs.into_iter().map(emit).collect()
}

fn table(tables: &mut PerfectTables, slots: Slots, cases: &Cases) -> PerfectTable {
    let entry = |&(key, exit): &(u32, Exit)| match (slots, exit) {
        (Slots::Keys, _) => (key, 0),
        (_, Exit::Jump(callee)) => (key, callee),
        (_, Exit::Load(offset)) => (key, offset.into()),
    };
    tables.add(slots, cases.iter().map(entry).collect())
}

pub fn stubs(world: &World, workload: &Workload, shape: Shape) -> Stubs {
    let sends = &workload.sends;
    let room = |send: &Send| 2 * LINE + send.classes.len().min(shape.chain) * 24;
    let block = world.peer_code(LINE + sends.iter().map(room).sum::<usize>());
    let (mut asm, miss) = (block.assembler(), block.start());
    asm.trap();
    asm.align(LINE);
    let guarded = shape.falls_in.then(|| guarded_callees(&mut asm, world, workload, miss));
    let guarded = guarded.unwrap_or_default();

    let case = |selector, class| {
        let exit = match (world.design.methods, guarded.get(&(selector, class))) {
            (Methods::Getters, _) => {
                Exit::Load(field_offset(Methods::Getters.body(selector, class).field))
            }
            (_, Some(&(_, callee))) => Exit::Jump(callee),
            (_, None) => Exit::Jump(world.peer_case(selector, class).callee),
        };
        (world.class_word(class), exit)
    };
    let mut tables = PerfectTables::default();
    let plan = |send: &Send| {
        let cases: Cases = send.classes.iter().map(|&class| case(send.selector, class)).collect();
        let table = (cases.len() > shape.chain).then(|| table(&mut tables, shape.slots, &cases));
        (cases, table)
    };
    let plans: Vec<_> = sends.iter().map(plan).collect();
    let data = tables.place(world, &[]);

    let mut emit = |cases: &Cases, table: Option<PerfectTable>| {
        let entry = asm.next_function(PACKING);
        match (&cases[..], table) {
            (&[(class_word, exit)], _) => isa::one_case(&mut asm, class_word, exit, miss),
            (_, None) => {
                isa::load_class_word(&mut asm);
                cases.iter().for_each(|&(class_word, exit)| isa::case(&mut asm, class_word, exit));
                asm.jump(miss);
            }
            (_, Some(table)) => {
                let (class_word, exit) = cases[0];
                isa::load_class_word(&mut asm);
                if shape.commonest_first {
                    isa::case(&mut asm, class_word, exit);
                }
                isa::table_stub(&mut asm, data.start(), table, exit, miss);
            }
        }
        entry
    };
    let mut shared = FxHashMap::default();
    let entry = |(send, (cases, table)): (&Send, (Cases, _))| match guarded
        .get(&(send.selector, send.classes[0]))
    {
        Some(&(guard, _)) if cases.len() == 1 => guard,
        _ => *shared.entry(cases).or_insert_with_key(|cases| emit(cases, table)),
    };
    let entries = sends.iter().zip(plans).map(entry).collect();
    let _blocks = vec![block.holding(&asm.finish()), data];
    Stubs { entries, kept: Kept { _blocks, ..Kept::default() } }
}
