//! Hand-emitted stubs of one fixed shape for each state, for rows whose sides share their callees.
//!
//! They are made with full knowledge of the workload, are shared wherever they can be, and trap
//! where a real stub would miss.

use rustc_hash::FxHashMap;

use super::callees::Methods;
use super::caller::Kept;
use super::hash_table::{Hash, HashTable};
use super::isa::{self, LINE};
use super::workload::{Send, Workload};
use super::world::World;

/// The most classes that a chain compares, as in picache by default.
pub const LIMIT: usize = 8;

/// Where a site with more than [`LIMIT`] classes goes.
#[derive(Clone, Copy)]
pub enum Fallback {
    Vtable,
    Hashed,
}

pub struct Stubs {
    /// For each site.
    pub entries: Vec<u64>,
    pub kept: Kept,
}

pub fn stubs(world: &World, workload: &Workload, fallback: Fallback) -> Stubs {
    let block = world.peer_code(workload.sends.len() * 4 * LINE);
    let mut asm = block.assembler();
    let (mut shared, mut hashes) = (FxHashMap::default(), FxHashMap::default());
    let mut tables = Vec::new();
    let mut emit = |Send { selector, classes }: &Send| {
        let entry = asm.align(LINE);
        let case = |&class: &usize| world.peer_case(*selector, class);
        let cases: Vec<_> = classes.iter().map(case).collect();
        match (cases.len(), fallback) {
            // The bytes in front of the callee are the engine's, so the guard falls into a copy.
            (1, _) => {
                let body = world.design.methods.body(*selector, classes[0]);
                match world.design.methods {
                    Methods::NamedFields => isa::body(&mut asm, body),
                    _ => isa::guarded_body(&mut asm, cases[0].tag, body),
                }
            }
            (..=LIMIT, _) => isa::chain(&mut asm, &cases),
            (_, Fallback::Vtable) => {
                assert!(world.has_vtables());
                isa::vtable_stub(&mut asm, world.class_base() + 8 * *selector as u64);
            }
            (_, Fallback::Hashed) => {
                let tags: Vec<_> = cases.iter().map(|case| case.tag).collect();
                let hash = hashes.entry(tags).or_insert_with_key(|tags| Hash::for_tags(tags));
                let table = HashTable::new(*hash, &cases);
                isa::load_class_word(&mut asm);
                isa::probe(&mut asm, &table);
                tables.push(table);
            }
        }
        entry
    };
    let sends = workload.sends.iter();
    let entries = sends.map(|send| *shared.entry(send).or_insert_with(|| emit(send))).collect();
    let _blocks = vec![block.holding(&asm.finish())];
    Stubs { entries, kept: Kept { _blocks, _tables: tables, data: 0 } }
}
