//! Inline slots and attached calls with no byte between them, so that they share aligned words.
//!
//! A *row* is a function that passes a number through each of them in turn. Neighbours belong to
//! different families, so no family's lock keeps apart two threads that write one word.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use picache::{
    Action, Attachment, CodePtr, Convention, Engine, Error, Family, InlineSlot, Key, Register,
    Site, SiteOptions,
};
use picache_testkit::asm::{ARGUMENTS, Assembler, CALL, NOP, RESULT};
use picache_testkit::block::{Block, MEMORIES, Memory};
use picache_testkit::gates::slot_body;

use crate::forms::{LastBody, SlotKind};
use crate::method;
use crate::vm::Vm;

const FAMILIES: usize = 3;
const SLOTS_PER_ROW: usize = 10;
/// Every number that a row passes on is less than this prime.
const NUMBERS: u64 = 1009;
const CALLS_PER_BURST: usize = 32;
/// A slot of this length has room for a probe.
const SHORTEST_SLOT: usize = 72;

/// What a site with this selector answers.
fn next_number(number: u64, selector: u64) -> u64 {
    (number * 31 + selector) % NUMBERS
}

/// A word for each slot of a row, which its fallback sets to other than zero.
type Marks = [u64; SLOTS_PER_ROW];

/// Where a row's parts are.
struct Layout {
    bytes: Vec<u8>,
    steps: Vec<Step>,
}

/// One site's part of a row.
struct Step {
    /// The offsets of its slot, and of that slot's fallback. `None` for a bare call.
    slot: Option<(Range<usize>, usize)>,
    call: usize,
}

impl Layout {
    /// On x86-64 the slots start at every remainder by 8 that is allowed, from 0 to 4.
    fn new(random: &mut Rng) -> Layout {
        let mut asm = Assembler::function();
        asm.enter();
        asm.align(8);
        let mut steps = Vec::new();
        let mut ends = Vec::new();
        for index in 0..SLOTS_PER_ROW {
            let call_bytes = if random.bool() { CALL.len() } else { 0 };
            let next_remainder = (index + 1) % 5 / NOP.len() * NOP.len();
            let mut len = SHORTEST_SLOT;
            while (asm.offset() + len + call_bytes) % 8 != next_remainder {
                len += NOP.len();
            }
            let start = asm.bare_slot(len);
            let end = asm.label();
            asm.bind(end);
            ends.push((steps.len(), start..start + len, end));
            // The fallback comes later, and fills this in.
            steps.push(Step { slot: None, call: 0 });
            if call_bytes > 0 {
                steps.push(Step { slot: None, call: asm.bare_call() });
            }
        }
        asm.copy_register(RESULT, ARGUMENTS[0]);
        asm.leave();

        for (mark, (step, range, end)) in (0..).zip(ends) {
            let fallback = asm.offset();
            asm.mark_through(1, 8 * mark);
            steps[step] = Step { slot: Some((range, fallback)), call: asm.patchable_call() };
            asm.jump_to_label(end);
        }
        Layout { bytes: asm.finish(), steps }
    }
}

struct Slot {
    _inline: InlineSlot,
    range: Range<usize>,
    last_body: LastBody,
}

/// Fields drop in order, so the memory goes last.
struct Row {
    /// The selector of each is its index.
    sites: Vec<Site>,
    slots: Vec<Slot>,
    _calls: Vec<Attachment>,
    start: CodePtr,
    /// It is called with this number and the next.
    input: AtomicU64,
    _block: Block,
}

impl Row {
    fn new(families: &[Family], memory: Memory, random: &mut Rng) -> Result<Row, Error> {
        let Layout { bytes, steps } = Layout::new(random);
        let block = Block::install(families[0].engine(), memory, &bytes)?;
        let mut sites = Vec::new();
        let mut slots = Vec::new();
        let mut calls = Vec::new();
        for (index, step) in steps.into_iter().enumerate() {
            let site =
                families[index % FAMILIES].site_with(index as u64, SiteOptions::new().limit(8))?;
            // SAFETY: the block holds the row and has yet to run, and the call is dropped before it.
            calls.push(unsafe { block.attach(&site, step.call) }?);
            if let Some((range, fallback)) = step.slot {
                // SAFETY: the same is true of the slot.
                let inline = unsafe { block.attach_slot(&site, range.clone(), fallback) }?;
                slots.push(Slot { _inline: inline, range, last_body: LastBody::default() });
            }
            sites.push(site);
        }
        let start = block.publish()?;
        Ok(Row { sites, slots, _calls: calls, start, input: AtomicU64::new(0), _block: block })
    }

    /// Calls the row and checks its result.
    fn call(&self, number: u64) -> Marks {
        let mut marks = Marks::default();
        // SAFETY: the row takes a number and its marks, and every action is a constant.
        let result = unsafe {
            self.start.cast::<extern "C" fn(u64, &mut Marks) -> u64>()(number, &mut marks)
        };
        if result != (0..self.sites.len() as u64).fold(number, next_number) {
            method::wrong(&("a row of neighbours with", number), &result);
        }
        marks
    }
}

pub struct Neighbours {
    rows: Vec<Row>,
}

fn family(engine: &Engine) -> Result<Family, Error> {
    engine
        .family(Key::arg(0), |miss| Action::constant(next_number(miss.key(), miss.selector())))
        // One step's result is the next one's argument, with no instruction between them.
        .convention(Convention::c().result_in(Register::new(ARGUMENTS[0])))
        .build()
}

impl Neighbours {
    pub fn new(vm: &Vm, random: &mut Rng) -> Result<Neighbours, Error> {
        let families: Vec<_> =
            (0..FAMILIES).map(|_| family(vm.engine())).collect::<Result<_, _>>()?;
        let mut rows = Vec::new();
        for memory in MEMORIES {
            rows.push(Row::new(&families, memory, random)?);
        }
        Ok(Neighbours { rows })
    }

    pub fn burst(&self, vm: &Vm, random: &mut Rng) {
        let row = &self.rows[random.usize(..self.rows.len())];
        let mut served = [0; SLOTS_PER_ROW];
        for _ in 0..CALLS_PER_BURST {
            let marks = row.call(row.input.load(Ordering::Relaxed) + random.u64(..2));
            for (count, mark) in served.iter_mut().zip(marks) {
                *count += u64::from(mark == 0);
            }
        }
        for (slot, count) in row.slots.iter().zip(served).filter(|&(_, count)| count > 0) {
            vm.counts.slots.note_served(SlotKind::Neighbour, count);
            // SAFETY: the row keeps its memory.
            if slot.last_body.is_replaced_by(&unsafe { slot_body(row.start, &slot.range) }) {
                vm.counts.slots.note_rewritten(SlotKind::Neighbour);
            }
        }
    }

    /// A mutator's step. It resets one site, or seldom gives every site of a row other numbers.
    pub fn change(&self, random: &mut Rng) -> Result<(), Error> {
        let row = &self.rows[random.usize(..self.rows.len())];
        if random.u8(..16) > 0 {
            return row.sites[random.usize(..row.sites.len())].reset().map(drop);
        }
        row.input.store(random.u64(..NUMBERS - 1), Ordering::Relaxed);
        for site in &row.sites {
            site.reset()?;
        }
        Ok(())
    }
}
