//! Unwind information for the tests' own generated code, registered as a JIT would.

use picache::CodePtr;

unsafe extern "C" {
    fn __register_frame(eh_frame: *const u64);
    fn __deregister_frame(eh_frame: *const u64);
}

/// Where the first FDE starts, in words. GCC's unwinder takes a list from there on, and LLVM's that one.
const FDE: usize = 3;

/// One table, which describes forwarders as they are at their calls.
pub struct Frames(Vec<u64>);

impl Frames {
    pub fn register(functions: &[CodePtr], len: usize) -> Frames {
        let (sp, return_address) = if cfg!(target_arch = "x86_64") { (7, 16) } else { (31, 30) };
        // Version 1, no augmentation, slots of -8 bytes. The frame is 16 bytes, and its first slot
        // has the return address.
        let rules = [1, 0, 1, 0x78, return_address, 0x0c, sp, 16];
        let saved = [0x80 | return_address, 1, 0, 0, 0, 0, 0, 0];
        let mut words = vec![20, u64::from_le_bytes(rules), u64::from_le_bytes(saved)];
        for function in functions {
            let back_to_rules = 8 * words.len() as u64 + 4;
            words.extend([20 | back_to_rules << 32, function.as_ptr() as u64, len as u64]);
        }
        words.push(0);
        // SAFETY: the table is well formed, and is deregistered before it is freed.
        unsafe { __register_frame(words[FDE..].as_ptr()) };
        Frames(words)
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        // SAFETY: `register` registered it.
        unsafe { __deregister_frame(self.0[FDE..].as_ptr()) };
    }
}
