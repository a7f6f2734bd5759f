//! This process's memory, for the evaluator.
//!
//! `stubs/` defines what a stub does, with no unsafe code, by loading and storing through two
//! traits. This is their implementation for real addresses.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use crate::stubs::action::Action;
use crate::stubs::eval::ReadableMemory;
use crate::stubs::key::Width;
use crate::stubs::plan::Counter;
use crate::stubs::program::Size;
use crate::stubs::record::ActionRecord;
use crate::stubs::run::WritableMemory;
use crate::sync;

/// Permission to load from, and store to, any address that the evaluator computes.
pub struct HostMemory(());

impl HostMemory {
    /// # Safety
    /// Every address that the evaluator loads from is readable, and every one that it stores to is
    /// writable. Every table and counter that it is given stays allocated while this is used.
    #[inline]
    pub unsafe fn new() -> HostMemory {
        HostMemory(())
    }
}

impl ReadableMemory for HostMemory {
    #[inline]
    fn load(&self, address: u64, width: Width) -> u64 {
        self.read(address, width.into())
    }

    #[inline]
    fn table_word(&self, slots: u64, index: usize) -> u64 {
        // SAFETY: allocated by the contract of `new`, and a probe stays inside its table.
        unsafe { &*(slots as *const sync::AtomicU64).add(index) }.load(Ordering::Acquire)
    }

    #[inline]
    fn record(&self, address: u64) -> Action {
        // SAFETY: allocated by the contract of `new`, and records never change.
        unsafe { &*(address as *const ActionRecord) }.action()
    }

    #[inline]
    fn counter(&self, address: u64) -> u64 {
        // SAFETY: allocated by the contract of `new`; counters are `AtomicU64`s.
        unsafe { &*(address as *const AtomicU64) }.load(Ordering::Relaxed)
    }

    #[inline]
    fn count(&self, counter: Counter) {
        // SAFETY: allocated by the contract of `new`; counters are `AtomicU64`s.
        add_to_counter(unsafe { &*(counter.get() as *const AtomicU64) }, 1);
    }
}

impl WritableMemory for HostMemory {
    /// Loom sees this fence, since the load before it is the VM's own. It does not see the others
    /// in this file, nor the loads and stores that they order.
    #[inline]
    fn order_loads(&self) {
        safeguard!("no-fence-after-key", sync::fence(Ordering::Acquire));
    }

    /// An aligned load is atomic, as a stub's is, so the VM may be storing to the word.
    #[inline]
    fn read(&self, address: u64, size: Size) -> u64 {
        // SAFETY: readable by the contract of `new`, and each atomic's alignment is checked.
        let bits = unsafe {
            match size {
                Size::Bits8 => (*(address as *const AtomicU8)).load(Ordering::Relaxed).into(),
                Size::Bits16 if address.is_multiple_of(2) => {
                    (*(address as *const AtomicU16)).load(Ordering::Relaxed).into()
                }
                Size::Bits32 if address.is_multiple_of(4) => {
                    (*(address as *const AtomicU32)).load(Ordering::Relaxed).into()
                }
                Size::Bits64 if address.is_multiple_of(8) => {
                    (*(address as *const AtomicU64)).load(Ordering::Relaxed)
                }
                Size::Bits16 => (address as *const u16).read_unaligned().into(),
                Size::Bits32 => (address as *const u32).read_unaligned().into(),
                Size::Bits64 => (address as *const u64).read_unaligned(),
            }
        };
        // The fence keeps the loads of an action after those of its key, and of its exits' tests
        // (rule `key-before-action`). An acquire load would too, but only a relaxed one is allowed
        // on read-only memory, where vtables often are.
        std::sync::atomic::fence(Ordering::Acquire);
        bits
    }

    /// An aligned store is atomic, as a stub's is.
    #[inline]
    fn write(&self, address: u64, size: Size, value: u64) {
        std::sync::atomic::fence(Ordering::Release);
        // SAFETY: writable by the contract of `new`, and each atomic's alignment is checked.
        unsafe {
            match size {
                Size::Bits8 => {
                    (*(address as *const AtomicU8)).store(value as u8, Ordering::Relaxed)
                }
                Size::Bits16 if address.is_multiple_of(2) => {
                    (*(address as *const AtomicU16)).store(value as u16, Ordering::Relaxed);
                }
                Size::Bits32 if address.is_multiple_of(4) => {
                    (*(address as *const AtomicU32)).store(value as u32, Ordering::Relaxed);
                }
                Size::Bits64 if address.is_multiple_of(8) => {
                    (*(address as *const AtomicU64)).store(value, Ordering::Relaxed);
                }
                Size::Bits16 => (address as *mut u16).write_unaligned(value as u16),
                Size::Bits32 => (address as *mut u32).write_unaligned(value as u32),
                Size::Bits64 => (address as *mut u64).write_unaligned(value),
            }
        }
    }
}

/// Adds to a call counter as a stub does, with no atomic operation: racing threads may lose counts.
#[inline]
pub fn add_to_counter(counter: &AtomicU64, calls: u64) {
    counter.store(counter.load(Ordering::Relaxed).wrapping_add(calls), Ordering::Relaxed);
}
