//! Whether the process's unwinder is told of generated code.

/// Whether generated code is registered with the process's unwinder, so that a sampling profiler or
/// a crash reporter gets from any of its instructions to the caller.
///
/// Exceptions need none of this, since no stub is ever on a stack. Windows needs no registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnwindInfo {
    /// Nothing is registered, so the rest of the process unwinds as it would without picache. A
    /// profiler can start from [`Engine::faulting_caller`](crate::Engine::faulting_caller).
    #[default]
    None,
    /// All generated code is registered, including the guard in front of each
    /// [`Code`](crate::Code) block. That costs a registration for each block, and the VM's own
    /// unwind tables must each cover a single block.
    ///
    /// It affects the whole process. In libgcc before version 13, any registered code makes all
    /// unwinding take a lock, on which a signal handler or a forked child can hang. In 13.3 and
    /// 14.2, withdrawing a range can lose other tables. `docs/tools.md` has the details.
    All,
}
