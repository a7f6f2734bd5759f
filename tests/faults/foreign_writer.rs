//! What a VM's own `CodeWriter` is asked to store for an inline slot that lies across two pages.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use picache::{CodePtr, CodeWriter, Engine, Patch};
use picache_testkit::asm::{Form, JUMP, NOP, SlotFunction};
use picache_testkit::foreign::ForeignCode;
use picache_testkit::grid::reclaim;
use picache_testkit::numbers;
use picache_testkit::port::Method;

const PAGE_BYTES: usize = 4096;
const SLOT_BYTES: usize = 96;
/// The number of bytes on each side of a patch that are checked to be as they were.
const MARGIN: usize = 8;

/// The offsets of each patch that a writer has stored.
type Log = Arc<Mutex<Vec<Range<usize>>>>;

/// A writer that logs its patches, and checks that each store changes only the patch's own bytes.
fn logging_writer(memory: &ForeignCode, log: &Log) -> CodeWriter {
    let store = memory.store();
    let start = memory.address(0).addr();
    let log = Arc::clone(log);
    CodeWriter::new(move |patch: &Patch| {
        // SAFETY: the function is far from both ends of the mapping.
        let margins = || unsafe {
            [patch.address().sub(MARGIN), patch.address().add(patch.size())]
                .map(|at| at.cast::<[u8; MARGIN]>().read_volatile())
        };
        let before = margins();
        store(patch);
        assert_eq!(margins(), before, "{patch:x?} changed its neighbours");
        let offset = patch.address().addr() - start;
        log.lock().unwrap().push(offset..offset + patch.size());
    })
}

/// Takes a slot at the offset `gate` through one case, a probe and its end. Returns the patches to it.
fn patches_in_life_of_slot(engine: &Engine, gate: usize) -> Vec<Range<usize>> {
    let function = SlotFunction::new(Form::Plain, SLOT_BYTES);
    let layout = SlotFunction { remainder: Some(gate % 8), ..function }.assemble();
    let origin = gate - layout.slot.start;
    let memory = ForeignCode::new(2 * PAGE_BYTES);
    memory.write(engine, origin, &layout.bytes);
    let log = Log::default();
    let writer = logging_writer(&memory, &log);
    let site = numbers::adding(engine, 100).build().unwrap().site(0);
    let at = |offset| memory.address(origin + offset);
    // SAFETY: the function has yet to run, and both handles are dropped before its memory.
    let (_call, slot) = unsafe {
        let call = site.attach_foreign(at(layout.branch), &writer).unwrap();
        let slot = site.attach_slot_foreign(
            at(layout.slot.start),
            SLOT_BYTES,
            at(layout.fallback),
            &writer,
        );
        engine.publish(at(0), layout.bytes.len()).unwrap();
        (call, slot.unwrap())
    };
    let is_served = |key: u64| {
        let mut mark = 0_u64;
        // SAFETY: the key is the argument, every action is a constant, and the fallback sets the mark.
        let result = unsafe { CodePtr::from(at(0)).cast::<Method>()(key, &raw mut mark as u64) };
        assert_eq!(result, key + 100);
        mark == 0
    };

    assert_eq!([1, 1, 2, 2].map(is_served), [false, true, false, false], "at {gate}");
    reclaim(engine);
    assert_eq!([1, 2].map(is_served), [true, true], "at {gate}");
    drop(slot);
    assert_eq!([1, 2].map(is_served), [false, false], "at {gate}");

    let mut patches = log.lock().unwrap().clone();
    patches.retain(|patch| (gate..gate + SLOT_BYTES).contains(&patch.start));
    patches
}

/// The starts from which a slot reaches the end of the first page, with its gate or with its body.
fn gates_near_page_end() -> impl Iterator<Item = usize> {
    (PAGE_BYTES - 16..PAGE_BYTES + 8).step_by(NOP.len())
}

#[track_caller]
fn assert_none_crosses_a_page(patches: &[Range<usize>]) {
    let crossing = patches.iter().find(|it| it.start / PAGE_BYTES != (it.end - 1) / PAGE_BYTES);
    assert_eq!(crossing, None, "among {patches:?}");
}

#[test]
fn a_gate_is_one_patch_and_no_patch_crosses_a_page() {
    let engine = Engine::new().unwrap();
    for gate in gates_near_page_end().filter(|gate| gate % 8 <= 4) {
        let patches = patches_in_life_of_slot(&engine, gate);
        assert_none_crosses_a_page(&patches);
        // It is closed at first, and then opened and closed for each of two bodies.
        let stored = if gate % 8 + JUMP.len() <= 8 { JUMP.len() } else { 4 };
        let sizes = patches.iter().filter(|patch| patch.start == gate).map(Range::len);
        assert_eq!(Vec::from_iter(sizes), [stored; 5], "at {gate}");
    }
}

#[test]
fn no_patch_crosses_a_page_with_one_thread_and_a_gate_anywhere() {
    // SAFETY: only this thread uses the engine.
    let engine = unsafe { Engine::builder().single_threaded() }.build().unwrap();
    for gate in gates_near_page_end() {
        assert_none_crosses_a_page(&patches_in_life_of_slot(&engine, gate));
    }
}
