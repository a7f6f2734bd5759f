//! What a [`CodeBuilder`](super::CodeBuilder) ends with: published code, and all that is attached to
//! it.

use super::attachment::Attachment;
use super::code::Code;
use super::inline_slot::InlineSlot;
use crate::address::CodePtr;
use crate::error::Error;
use crate::watch::Watchpoint;

/// A function's published code, with its calls, inline slots and watchpoints.
///
/// Keep it for as long as the code can run. Dropping it is as dropping a [`Code`].
#[derive(Debug)]
#[must_use = "dropping it detaches the calls and frees the code"]
pub struct BuiltCode {
    pub(super) slots: Vec<InlineSlot>,
    pub(super) calls: Vec<Attachment>,
    pub(super) watchpoints: Vec<Watchpoint>,
    /// The offset that each callee can return to, and the offset at which the VM's own code then
    /// goes on.
    pub(super) returns: Vec<(usize, usize)>,
    pub(super) code: Code,
}

impl BuiltCode {
    /// Code with nothing attached yet.
    pub(super) fn new(code: Code) -> BuiltCode {
        BuiltCode {
            slots: Vec::new(),
            calls: Vec::new(),
            watchpoints: Vec::new(),
            returns: Vec::new(),
            code,
        }
    }

    /// The address of the first byte, which any thread may now call.
    pub fn start(&self) -> CodePtr {
        self.code.start()
    }

    /// The address of the byte at `offset`, unless that is past the end.
    pub fn at(&self, offset: usize) -> Result<CodePtr, Error> {
        self.code.at(offset)
    }

    /// Whether `address`, a program counter say, is in the code.
    pub fn contains(&self, address: usize) -> bool {
        self.code.contains(address)
    }

    /// The inline slots, in the order in which they were recorded. A site that got a plain call in
    /// place of a slot has none here.
    pub fn slots(&self) -> &[InlineSlot] {
        &self.slots
    }

    /// Each address that a callee or a resolver can return to, for the VM's stack maps and exception
    /// handlers. With it is the offset at which the bytes of that call or slot ended.
    ///
    /// A slot with the builder's own fallback has that fallback's address, and its own end too if it
    /// [may call](crate::SlotOptions::may_call). Both come with the offset of its end.
    pub fn return_addresses(&self) -> impl Iterator<Item = (CodePtr, usize)> {
        let start = self.start().0;
        self.returns.iter().map(move |&(at, end)| (CodePtr(start + at as u64), end))
    }
}
