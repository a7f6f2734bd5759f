//! Loops in which each site is a tail call, in a function of its own that the loop calls directly.

use picache_testkit::asm::Assembler;
use picache_testkit::block::Block;

use super::caller::{Caller, Course, Kept};
use super::code_memory::PACKING;
use super::hand::Stubs;
use super::isa;

/// A call in the loop, and the function that it calls.
const SITE_BYTES: usize = 24 + 2 * PACKING;

impl Course<'_> {
    pub fn unattached_tail_calls(&self) -> Caller<'_> {
        // The world's families all have the same scratch registers.
        let (mut branches, family) = (Vec::new(), self.world.methods());
        let block = self.world.our_code(self.loop_bytes(SITE_BYTES));
        let block =
            self.forwarding(block, |asm, _| branches.push(asm.patchable_tail_call(&family)));
        self.caller(block, Kept::default()).with_branches(branches)
    }

    /// Jumps to the one callee of each site, with no check.
    pub fn direct_jumps(&self) -> Caller<'_> {
        let block = self.world.peer_code(self.loop_bytes(SITE_BYTES));
        let block = self.forwarding(block, |asm, site| asm.jump(self.only_callee(site)));
        self.caller(block, Kept::default())
    }

    /// Jumps that could be patched in place, since each tells its stub where it came from.
    pub fn tail_calls_through(&self, Stubs { entries, kept }: Stubs) -> Caller<'_> {
        let block = self.world.peer_code(self.loop_bytes(SITE_BYTES));
        let block = self.forwarding(block, |asm, site| isa::jump_with_origin(asm, entries[site]));
        self.caller(block, kept)
    }

    fn forwarding(&self, block: Block, mut jump: impl FnMut(&mut Assembler, usize)) -> Block {
        let mut functions = Vec::new();
        let mut asm = self.emit(&block, |asm, site| {
            let function = asm.label();
            asm.call_label(function);
            functions.push((site, function));
        });
        for (site, function) in functions {
            asm.next_function(PACKING);
            asm.bind(function);
            jump(&mut asm, site);
        }
        block.holding(&asm.finish())
    }
}
