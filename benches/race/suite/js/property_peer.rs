//! Data caches for named properties, already filled: one way in line, and the rest out of line.

use picache::Engine;

use super::property::{Access, Case, Cases};
use super::runner::{Draft, Peer, Runner};
use super::script::Script;
use super::values::Unbox;
use crate::suite::hash_table::Hash;
use crate::suite::isa::{LINE, js};

/// Every table has one size, since the code is emitted before the shapes are known.
pub const TABLE_BITS: u32 = 4;

/// What is behind the way in line.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Behind {
    /// No more ways than the workload needs.
    Ways,
    /// A collision-free table for each name. The way in line is empty, so every branch is predictable.
    Table,
}

/// Where a site's first way is, as offsets in the data. The parts are apart so that none is padded.
#[derive(Clone, Copy)]
pub struct Way {
    /// 64 bits: a shape and above it an offset, or the address of a prototype's slot.
    pub wide: u32,
    /// 32 bits: the next shape, or the shape that has the prototype.
    pub narrow: u32,
}

pub fn candidates(
    engine: &Engine,
    script: &Script<'_>,
    access: Access,
    cases: &Cases,
) -> Vec<Peer> {
    let behind: &[_] = match script.workload.degree() {
        1 => &[(Behind::Ways, "1 way")],
        _ => &[(Behind::Ways, "ways"), (Behind::Table, "table")],
    };
    let mut peers = Vec::new();
    for &(behind, name) in behind {
        for unbox in Unbox::ALL {
            let runner = peer(engine, script, access, cases, behind, unbox);
            peers.push((format!("{name}, {unbox}"), runner));
        }
    }
    peers
}

fn entry(case: &Case) -> u64 {
    u64::from(case.offset) << 32 | u64::from(case.shape)
}

/// Adds a table, and returns its multiplier and above that its index in `data`.
fn add_table(data: &mut Vec<u64>, cases: &[Case]) -> u64 {
    let mut rng = fastrand::Rng::with_seed(6);
    let is_perfect = |hash: &Hash| {
        let homes = cases.iter().fold(0_u32, |homes, case| homes | 1 << hash.home(case.shape));
        homes.count_ones() as usize == cases.len()
    };
    let mut hashes = (0..1 << 16).map(|_| Hash { multiplier: rng.u32(..) | 1, bits: TABLE_BITS });
    let hash = hashes.find(is_perfect).expect("distinct shapes");
    let start = data.len().next_multiple_of(LINE / 8);
    data.resize(start + (1 << TABLE_BITS), 0);
    cases.iter().for_each(|case| data[start + hash.home(case.shape)] = entry(case));
    (start as u64) << 32 | u64::from(hash.multiplier)
}

fn peer(
    engine: &Engine,
    script: &Script<'_>,
    access: Access,
    cases: &Cases,
    behind: Behind,
    unbox: Unbox,
) -> Runner {
    let sends = &script.workload.sends;
    let sites = sends.len();
    let mut data = vec![0; sites + sites.div_ceil(2)];
    let tables: Vec<_> = match behind {
        Behind::Ways => Vec::new(),
        Behind::Table => cases.iter().map(|cases| add_table(&mut data, cases)).collect(),
    };

    let mut draft = Draft::new(engine, script);
    let mut pending = Vec::new();
    for (site, send) in sends.iter().enumerate() {
        let first = &cases[send.selector][0];
        let (wide, narrow) = match access {
            _ if behind == Behind::Table => (0, 0),
            Access::Inherit => (first.operand, first.shape.into()),
            _ => (entry(first), first.operand),
        };
        data[site] = wide;
        data[sites + site / 2] |= narrow << (site % 2 * 32);
        let way = Way { wide: 8 * site as u32, narrow: (8 * sites + 4 * site) as u32 };
        pending.push(access.site(&mut draft.asm, |asm| {
            let [others, slow, hit] = [(); 3].map(|()| asm.label());
            js::unbox(asm, unbox, slow);
            js::guard_shape(asm, access, way, others);
            asm.bind(hit);
            js::access(asm, access, way);
            (others, slow, hit, asm.here())
        }));
    }
    draft.end_lap();

    let asm = &mut draft.asm;
    for (send, (others, slow, hit, done)) in sends.iter().zip(pending) {
        let mut place = |word| {
            data.push(word);
            8 * (data.len() - 1) as u32
        };
        asm.bind(others);
        js::load_shape(asm);
        match behind {
            Behind::Ways => {
                let later = &cases[send.selector][1..];
                later.iter().for_each(|case| js::try_way(asm, place(entry(case)), hit));
            }
            Behind::Table => js::try_table(asm, place(tables[send.selector]), hit),
        }
        asm.bind(slow);
        asm.call(draft.runtime);
        asm.jump(done);
    }
    draft.finish(data).ready(script)
}
