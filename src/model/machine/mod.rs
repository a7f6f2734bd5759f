//! The host under loom, which `os` uses in place of a real one. Nothing is mapped and no machine
//! code runs: [`memory`] keeps what was written, and [`explore`] tries every stale fetch.

pub mod explore;
pub mod memory;

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::AtomicU8;

use explore::{is_exploring, order_table, step, with_memory};
pub use loom::sync;
use memory::{Fetched, OwnedRoutine};

use super::{CodeMapping, DataMapping, HostOptions, Os, Placement};
use crate::address::ExecAddr;
use crate::arch::Abi;
use crate::arch::host::site::{REACH, THUNK_ORIGIN};
use crate::error::Error;
use crate::stubs::plan::Routine;
use crate::stubs::slot::{self, OpenedSlot};

/// Where the model's code memory starts. That is the same in every execution, and out of branch
/// range of any real address.
const FIRST_MAPPING: u64 = super::cpu::trampoline() + PAGE_BYTES;
const PAGE_BYTES: u64 = 4096;
/// The usual size of a mapping. It is small, since every execution makes a new engine.
const MAPPING_BYTES: u64 = 1 << 18;

/// The modelled machine. It exists only inside `picache::model::check`.
pub struct Host(());

impl Os for Host {
    type Mapping = Mapping;
    type Data = Data;
    type Forking = super::NeverForks;

    const ABI: &'static Abi = &crate::arch::host::abi::LINUX;
    const IS_MODEL: bool = true;

    /// No option changes the model: on a single thread a flush does what the barrier would.
    fn open(_: HostOptions) -> Result<Host, Error> {
        if !is_exploring() {
            let why = "the engine was not made inside `picache::model::check`";
            return Err(Error::WrongOwner { why });
        }
        Ok(Host(()))
    }

    fn page_size(&self) -> u64 {
        PAGE_BYTES
    }

    fn map(&self, needed: u64, _: u64, placement: Placement) -> Result<Mapping, Error> {
        with_memory(|memory| {
            let start = ExecAddr::new(memory.mapped.end);
            let end = start + needed.max(MAPPING_BYTES);
            match placement {
                // No real address is in reach, so this refuses every call in the VM's own memory.
                Placement::Near(at) if at.distance(end) > REACH => {
                    Err(Error::OutOfReach { address: at.get() as usize })
                }
                _ => {
                    memory.mapped.end = end.get();
                    Ok(Mapping(start..end))
                }
            }
        })
    }

    fn let_model_switch() {
        step(|_| ());
    }

    fn barrier(_: HostOptions) -> Result<(), Error> {
        step(|memory| memory.barrier());
        Ok(())
    }

    /// This is called only for the VM's own memory, from which the model never fetches.
    unsafe fn flush(_: Range<ExecAddr>) {}
}

/// A range of model addresses.
///
/// Loom cannot switch threads at a write, only at its flush. That loses nothing, since until the
/// flush a fetch can find either version.
pub struct Mapping(Range<ExecAddr>);

impl CodeMapping for Mapping {
    fn range(&self) -> Range<ExecAddr> {
        self.0.clone()
    }

    fn read(&self, at: ExecAddr, bytes: &mut [u8]) {
        with_memory(|memory| memory.read(at.get(), bytes));
    }

    unsafe fn write(&self, at: ExecAddr, bytes: &[u8]) {
        with_memory(|memory| memory.write(at.get(), bytes, Fetched::VmCode));
    }

    unsafe fn install(&self, at: ExecAddr, bytes: &[u8], entry: ExecAddr, routine: &Routine<'_>) {
        match routine {
            Routine::Stub { tables, .. } => order_table(tables, sync::atomic::Ordering::Release),
            Routine::ColdStub { .. } => explore::order_any_table(sync::atomic::Ordering::Release),
            Routine::Slot { body, .. } => {
                order_table(&slot::tables(body), sync::atomic::Ordering::Release);
            }
            _ => {}
        }
        with_memory(|memory| {
            let owned = Rc::new(OwnedRoutine::new(*routine, memory));
            memory.write(at.get(), bytes, Fetched::Routine { entry: entry.get(), routine: owned });
            if let Routine::Thunk { .. } = routine {
                // A thunk's jump is a patch point, so its first patch is a version of its own.
                let patch = bytes[..THUNK_ORIGIN].last_chunk().expect("a thunk has a patch point");
                memory.store_patch(at.get() + THUNK_ORIGIN as u64 - 4, u32::from_le_bytes(*patch));
            }
        });
    }

    unsafe fn fill(&self, range: Range<ExecAddr>, byte: u8) {
        let bytes = vec![byte; (range.end - range.start) as usize];
        with_memory(|memory| memory.write(range.start.get(), &bytes, Fetched::Trap));
    }

    unsafe fn store_patch(&self, at: ExecAddr, patch: u32) {
        with_memory(|memory| memory.store_patch(at.get(), patch));
    }

    unsafe fn store_gate(&self, at: ExecAddr, bytes: &[u8], opened: Option<OpenedSlot<'_>>) {
        let content = match opened {
            Some(OpenedSlot { body, len }) => Fetched::OpenSlot { body: body.into(), len },
            None => Fetched::Patch(u32::from_le_bytes(*bytes.first_chunk().expect("a whole gate"))),
        };
        with_memory(|memory| memory.write(at.get(), bytes, content));
    }

    fn flush(&self, range: Range<ExecAddr>) {
        step(|memory| memory.flush(range.start.get()..range.end.get()));
    }

    fn prepare_up_to(&self, _: ExecAddr) -> Result<(), Error> {
        Ok(())
    }

    /// The model has no pages to give back.
    unsafe fn discard(&self, _: Range<ExecAddr>) -> bool {
        false
    }
}

/// The engine's own data. It is plain heap memory, since the model gives no pages back.
pub struct Data(Box<[AtomicU8]>);

impl DataMapping for Data {
    fn zeroed(len: usize) -> Result<Data, Error> {
        // SAFETY: zero bits are a valid `AtomicU8`.
        Ok(Data(unsafe { Box::new_zeroed_slice(len).assume_init() }))
    }

    fn bytes(&self) -> &[AtomicU8] {
        &self.0
    }

    unsafe fn release(&self, _: Range<usize>) {}
}
