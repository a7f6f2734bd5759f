//! Whose code an address is, in a form that a signal handler can read.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::MAX_ARENAS;
use super::free_list::GRANULE;

pub struct Atlas {
    arenas: [OnceLock<Chart>; MAX_ARENAS],
}

struct Chart {
    range: Range<u64>,
    /// A bit for each granule that the VM has allocated. Marking those keeps it off the miss path.
    vm_code: Box<[AtomicU64]>,
}

impl Chart {
    fn bit(&self, address: u64) -> (&AtomicU64, u64) {
        let granule = (address - self.range.start) / GRANULE;
        (&self.vm_code[granule as usize / 64], 1 << (granule % 64))
    }
}

impl Atlas {
    pub fn new() -> Atlas {
        Atlas { arenas: [const { OnceLock::new() }; MAX_ARENAS] }
    }

    pub fn add_arena(&self, arena: usize, range: Range<u64>) {
        let words = (range.end - range.start).div_ceil(GRANULE * 64) as usize;
        // SAFETY: zero bits are a valid `AtomicU64`.
        let vm_code = unsafe { Box::new_zeroed_slice(words).assume_init() };
        self.arenas[arena].get_or_init(|| Chart { range, vm_code });
    }

    /// Only the holder of the engine's lock calls this.
    pub fn mark_vm_code(&self, range: Range<u64>, is_vm_code: bool) {
        let Some(chart) = self.chart(range.start) else { return };
        for address in range.step_by(GRANULE as usize) {
            let (word, bit) = chart.bit(address);
            let others = word.load(Ordering::Relaxed) & !bit;
            word.store(if is_vm_code { others | bit } else { others }, Ordering::Relaxed);
        }
    }

    pub fn is_stub(&self, address: u64) -> bool {
        self.chart(address).is_some_and(|chart| {
            let (word, bit) = chart.bit(address);
            word.load(Ordering::Relaxed) & bit == 0
        })
    }

    fn chart(&self, address: u64) -> Option<&Chart> {
        self.arenas.iter().map_while(OnceLock::get).find(|chart| chart.range.contains(&address))
    }
}
