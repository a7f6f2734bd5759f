//! How much generated code the process's unwinder is told of.

/// Which generated code is registered with the process's unwinder, so that a sampling profiler or a
/// crash reporter gets from any of its instructions to the caller.
///
/// Exceptions need none of this, since no stub is ever on a stack. A registered range never overlaps
/// a [`Code`](crate::Code) block. Windows needs no registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnwindInfo {
    /// Nothing. In libgcc before version 13, any registered code makes all unwinding take a lock.
    None,
    /// All of it while the engine has allocated no [`Code`](crate::Code), and after that at least
    /// what it had generated already. Nothing if its budget is under 1 MiB. No unwind table of
    /// the VM's may cover code on both sides of an arena's start.
    #[default]
    UntilCode,
    /// All of it, including the guard in front of each block. That costs a registration for each
    /// block, and the VM's own unwind tables must each cover a single block.
    All,
}
