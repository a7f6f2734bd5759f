//! The VM's own code memory, for the layouts that keep some code out of the engine's.

use picache_testkit::block::Arena;

/// The alignment that a compiler gives to functions.
pub const PACKING: usize = 16;

/// The room for code, which is well within the reach of aarch64's branches.
const CODE_BYTES: usize = 64 << 20;
/// The room for data. Only the pages that are written take memory.
const DATA_BYTES: usize = 448 << 20;

/// One mapping, with code and then constant data.
pub struct VmMemory {
    pub code: Arena,
    pub data: Arena,
}

impl VmMemory {
    pub fn new() -> VmMemory {
        let mut code = Arena::new(CODE_BYTES + DATA_BYTES);
        let data = code.split_off(CODE_BYTES);
        VmMemory { code, data }
    }
}
