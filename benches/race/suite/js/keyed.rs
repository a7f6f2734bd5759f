//! `object[name]`, where a name is the address of an interned string.

use fastrand::Rng;
use picache::{Action, Engine, Key};
use rustc_hash::FxHashMap;

use super::runner::{self, Draft, Runner, Times};
use super::script::Script;
use super::values::{self, Heap, Shape, Unbox};
use crate::suite::hash_table::Hash;
use crate::suite::isa::{self, js};
use crate::suite::timing::Effort;
use crate::suite::workload::{SELECTORS, Workload};

/// At each site. The workload has a class for each shape and name.
pub const SHAPES: usize = 4;
pub const NAMES: usize = 4;

/// By shape word and name.
type Offsets = FxHashMap<(u64, u64), u32>;

/// One build of a cell.
pub fn race(effort: &Effort, workload: &Workload, seed: u64) -> Times {
    let mut rng = Rng::with_seed(seed);
    let shapes = Shape::many(SHAPES, &mut rng);
    let heap = Heap::new(shapes.iter().map(|shape| shape.word), &mut rng);
    let mut address = 0x5555_4000_0000;
    let mut intern = |_| {
        address += 16 * rng.u64(2..1 << 12);
        address
    };
    let names: Vec<_> = (0..SELECTORS).map(&mut intern).collect();
    let mut offsets = Offsets::default();
    for shape in &shapes {
        let keys = names.iter().map(|&name| (shape.word.into(), name));
        offsets.extend(keys.zip(shape.offsets.iter().copied()));
    }

    let split = |(first, class)| (class % SHAPES, (first + class / SHAPES) % SELECTORS);
    let reads: Vec<(usize, usize)> = workload.calls().map(split).collect();
    let operands = reads.iter().flat_map(|&(object, name)| [heap.boxed(object), names[name]]);
    let script = Script::new(workload, &heap, operands.collect(), |at, _| {
        let (object, name) = reads[at];
        heap.word(object, shapes[object].offsets[name]).get()
    });

    let engine = Engine::new().expect("an engine");
    let (hash, table) = global_table(&offsets);
    let named = |unbox: Unbox| (unbox.to_string(), peer(&engine, &script, unbox, hash, &table));
    let peers = Unbox::ALL.map(named);
    runner::race(effort, &engine, &script, &[ours(&engine, &script, offsets)], &peers)
}

fn ours(engine: &Engine, script: &Script<'_>, offsets: Offsets) -> Runner {
    let family = engine.family(values::key(0), move |miss| {
        Action::field64(offsets[&(miss.key(), miss.second_key())] as i32)
    });
    let family = family
        .second_selector(Key::arg(1))
        .convention(values::convention())
        .build()
        .expect("a family");
    // The name is the second word, so all sites have one selector and share their answers.
    runner::binary_calls(&family, script, |_| 0)
}

/// A slot is a name, and then a shape with an offset above it. The table is as large as it takes
/// for no two to collide, which is the best that a real one could do.
fn global_table(offsets: &Offsets) -> (Hash, Vec<u64>) {
    let tag = |&(shape, name): &(u64, u64)| (shape + name) as u32;
    let hash = Hash::perfect(&offsets.keys().map(tag).collect::<Vec<_>>());
    let mut table = vec![0; 2 << hash.bits];
    for (key @ &(shape, name), &offset) in offsets {
        let slot = [name, u64::from(offset) << 32 | shape];
        table[2 * hash.home(tag(key))..][..2].copy_from_slice(&slot);
    }
    (hash, table)
}

fn peer(engine: &Engine, script: &Script<'_>, unbox: Unbox, hash: Hash, table: &[u64]) -> Runner {
    let mut draft = Draft::new(engine, script);
    let mut pending = Vec::new();
    for _ in &script.workload.sends {
        let asm = &mut draft.asm;
        let slow = asm.label();
        js::next_operands(asm);
        js::unbox(asm, unbox, slow);
        js::load_shape(asm);
        js::keyed_get(asm, hash, slow);
        pending.push((slow, asm.here()));
        isa::add_result(asm);
    }
    draft.end_lap();
    for (slow, done) in pending {
        draft.asm.bind(slow);
        draft.asm.call(draft.runtime);
        draft.asm.jump(done);
    }
    draft.finish(table.to_vec()).ready(script)
}
