//! Keeps a handler's loads after the loads of the key, and after those of its own earlier tests.
//!
//! A processor may run a load before the compare and the branch that lead to it, but not before its
//! address is known. So the address of each load must depend on those earlier loads. Where it does
//! not already, the code adds the *anchor* to it: a zero that is computed from them.
//!
//! ```text
//! ldr  x17, [x0]          the key
//! cmp  x17, #7
//! b.ne miss
//! eor  x10, x17, x17      the anchor: zero, but only once the key has been loaded
//! add  x17, x0, x10
//! ldr  x9, [x17, #8]      the length of an array
//! and  x10, x10, x9       still zero, but only once the length has been loaded too
//! cmp  x1, x9
//! b.hs out_of_bounds
//! add  x17, x0, x10
//! ldr  x9, [x17, #16]     the address of the elements
//! ldr  x0, [x9, x1, lsl #3]
//! ```
//!
//! The anchor is in a scratch register that the handler does not use. If it uses them all, there is
//! a barrier wherever the anchor would have been computed.
//!
//! # Rule `key-before-action`
//!
//! This rule holds on every platform. It is here because aarch64 takes the most work to keep it.
//!
//! **An action's loads come after the loads of the key that chose it**, both words if the key has
//! two. So if one thread fills a field and then stores the object's new shape with release, a
//! thread that finds the shape finds the field.
//!
//! **They also come after the loads that the action's earlier exits have tested.** So a thread that
//! finds an array's new length finds its new elements. The load of an object's kind
//! (`Key::require`) orders nothing, since a kind does not change.
//!
//! - x86-64 keeps loads in order by itself.
//! - On aarch64 the address of each load *depends* on the key. It is computed from the loaded key,
//!   or from something that was loaded through such an address, such as an operand in a table. Any
//!   other address has the anchor added to it, which is computed from the key and from each loaded
//!   value that has been tested. With no register for the anchor, there is a `DMB ISHLD`.
//! - After a miss, the `DSB ISHLD` that ends the trampoline (rule `barrier-before-pointer`) comes
//!   between the key's loads and the action's.
//! - In Rust, an acquire fence follows each load that is made for a key or an action. `Family::run`
//!   also makes one before its first load, since there the VM has loaded the key.
//! - An action's stores come after the key's loads too, and for that the branch is enough. Each
//!   store also comes after the store before it: on aarch64 a `DMB ISHST` lies between them.
//!
//! ## Why an action never reads a field that is older than its shape
//!
//! The writer's store of the field is ordered before its store of the shape. The reader's load of
//! the shape is ordered before its load of the field. To see the new shape and the old field would
//! make a cycle of those two orders, which Arm's memory model forbids.
//!
//! In the terms of that model (`aarch64.cat` in herdtools7), `dob` includes `addr` and `ctrl; [W]`
//! but not `ctrl; [R]`, and is transitive as part of `lob`. A dependency is a matter of which
//! registers an instruction reads, so it holds even though `key ^ key` is always zero.
//!
//! A stub may load a key twice, once for its chain of guards and once for its table. The later load
//! is the one that chooses the action.
//!
//! Neither loom nor QEMU reorders the loads of machine code. So a test,
//! `arch/tests/machine_code/ordering.rs`, steps through the aarch64 code of random plans. It checks
//! that each address depends on the key's loads, and on those of each earlier exit.

use super::unordered_loads::{Carriers, OrderingNeed, ordering_needs};
use super::{Emitter, WORK};
use crate::arch::aarch64::abi::{JUMP, for_handlers};
use crate::arch::aarch64::encode::{Label, Op, Reg, Transfer, instruction};
use crate::arch::handler::{Address, Instruction};
use crate::stubs::action::Action;
use crate::stubs::plan::Layout;
use crate::stubs::program::Size;

/// Where a handler finds something that depends on the key, as it starts.
#[derive(Clone, Copy)]
pub(super) enum Dependency {
    /// No key was loaded, or a barrier has come since.
    NotNeeded,
    /// This register depends on each word of the key that was loaded.
    One(Reg),
    /// One of these registers depends on the first word, and the other on the second.
    Two(Reg, Reg),
}

/// Whether the offset of a load fits no immediate, and is therefore built in [`JUMP`].
fn has_offset_in_jump(size: Size, address: Address<Reg>) -> bool {
    let encoded = match address.index {
        None => instruction::transfer(Transfer::Load, size, JUMP, JUMP, address.offset.into()),
        Some(_) => instruction::immediate(Op::Add, JUMP, JUMP, address.offset as u64),
    };
    encoded.is_none()
}

/// Whether computing the second word of the family's key involves a load.
fn loads_second_word(layout: &Layout) -> bool {
    layout.second_key.as_ref().is_some_and(|key| key.path.has_load())
}

impl Emitter<'_> {
    /// Whether a guard of two words that leads to `actions` must copy its first word to `temp2`,
    /// since the second word is then computed in the same register.
    pub(super) fn must_keep_first_word(&self, mut actions: impl Iterator<Item = Action>) -> bool {
        let layout = self.layout;
        layout.second_key.is_some()
            && layout.key.path.has_load()
            && actions
                .any(|action| layout.handlers.program(action.handler).has_load(&layout.field_base))
    }

    /// The dependency at an action whose operands are baked in. A chain has left the word that it
    /// compared last in [`WORK`], and the first of two words in `temp2`. A set test shares these
    /// actions, and has left in both registers something that depends on the whole key.
    pub(super) fn dependency_after_guard(&self) -> Dependency {
        if !self.follows_a_load() {
            Dependency::NotNeeded
        } else if self.layout.second_key.is_none() || !self.layout.key.path.has_load() {
            Dependency::One(WORK)
        } else if loads_second_word(self.layout) {
            Dependency::Two(self.temp2, WORK)
        } else {
            Dependency::One(self.temp2)
        }
    }

    /// The dependency of a handler that has in `register` something from a table's bucket. The
    /// address of that bucket was computed from both words.
    pub(super) fn dependency_through_table(&self, register: Reg) -> Dependency {
        if self.follows_a_load() { Dependency::One(register) } else { Dependency::NotNeeded }
    }

    /// Whether the action was chosen by a key that involves a load, in either of its words.
    fn follows_a_load(&self) -> bool {
        self.is_keyed && (self.layout.key.path.has_load() || loads_second_word(self.layout))
    }

    /// Emits a handler's `instructions`, and all that keeps their loads in order.
    pub(super) fn emit_in_order(
        &mut self,
        instructions: &[Instruction],
        dependency: Dependency,
        labels: &[Label],
    ) {
        let carriers = match dependency {
            Dependency::NotNeeded => Carriers::ALL,
            Dependency::One(register) => Carriers::only(register),
            Dependency::Two(..) => Carriers::NONE,
        };
        let needs = ordering_needs(instructions, carriers);
        let mut scratch = for_handlers(&self.layout.registers);
        let anchor = scratch.find(|&register| !instructions.iter().any(|it| it.names(register)));

        if needs.contains(&OrderingNeed::Anchor) {
            self.make_anchor(anchor, dependency);
        }
        for (mut instruction, need) in instructions.iter().copied().zip(needs) {
            match (need, anchor) {
                (OrderingNeed::Nothing, _) | (OrderingNeed::Anchor, None) => {}
                (OrderingNeed::Anchor, Some(anchor)) => self.add_anchor(&mut instruction, anchor),
                (OrderingNeed::Note(tested), Some(anchor)) => {
                    for register in tested.into_iter().flatten() {
                        self.asm.emit(instruction::registers(Op::And, anchor, anchor, register, 0));
                    }
                }
                (OrderingNeed::Note(_), None) => self.asm.emit(instruction::ORDER_LOADS),
            }
            self.instruction(instruction, labels);
        }
    }

    /// Puts in `anchor` a zero that depends on the key. With no such register, emits a barrier.
    fn make_anchor(&mut self, anchor: Option<Reg>, dependency: Dependency) {
        let with = |op, anchor, left, right| instruction::registers(op, anchor, left, right, 0);
        match (dependency, anchor) {
            (Dependency::NotNeeded, None) => {}
            (_, None) => self.asm.emit(instruction::ORDER_LOADS),
            (Dependency::NotNeeded, Some(anchor)) => self.asm.constant(anchor, 0),
            (Dependency::One(key), Some(anchor)) => self.asm.emit(with(Op::Eor, anchor, key, key)),
            (Dependency::Two(first, second), Some(anchor)) => {
                self.asm.emit(with(Op::And, anchor, first, second));
                self.asm.emit(with(Op::Eor, anchor, anchor, anchor));
            }
        }
    }

    /// Emits the sum of the base of `load` and the anchor, and has the load use that instead.
    fn add_anchor(&mut self, load: &mut Instruction, anchor: Reg) {
        let Instruction::Load { size, address, .. } = load else {
            unreachable!("only a load needs the anchor")
        };
        // Adding zero to the base in place leaves its value as it is. That is the last resort,
        // since the VM's later uses of that register would wait for the key too.
        let sum = if has_offset_in_jump(*size, *address) { address.base } else { JUMP };
        self.asm.emit(instruction::registers(Op::Add, sum, address.base, anchor, 0));
        address.base = sum;
    }
}
