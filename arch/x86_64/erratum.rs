//! Intel's JCC erratum. With its microcode fix, a Skylake-derived core does not cache the decoded
//! form of a jump that crosses a 32-byte boundary or ends on one, nor of a compare fused with it.

/// Whether this processor has the erratum. No other pays for the padding.
pub fn affects_host() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        use std::sync::atomic::{AtomicU8, Ordering};

        // A hypervisor traps the instruction. No lock guards this, since a child could inherit it.
        static KNOWN: AtomicU8 = AtomicU8::new(0);
        if KNOWN.load(Ordering::Relaxed) == 0 {
            let (is_intel, version) = (__cpuid(0).ebx.to_le_bytes() == *b"Genu", __cpuid(1).eax);
            let (family, model) = (version >> 8 & 0xf, version >> 4 & 0xf | version >> 12 & 0xf0);
            let is_skylake = family == 6
                && matches!(model, 0x4e | 0x55 | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6 | 0xae);
            KNOWN.store(1 + u8::from(is_intel && is_skylake), Ordering::Relaxed);
        }
        KNOWN.load(Ordering::Relaxed) == 2
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}
