//! Keeps a handler's loads after the loads of the key (rule `key-before-action`).
//!
//! A processor may run a load before the compare and the branch that lead to it, but not before its
//! address is known. So the address of each load must depend on the key. Where it does not already,
//! the code adds a zero to it that is computed from the key:
//!
//! ```text
//! ldr  x17, [x0]          the key
//! cmp  x17, #7
//! b.ne miss
//! eor  x17, x17, x17      zero, but only once the key has been loaded
//! add  x17, x0, x17
//! ldr  x0, [x17, #16]     the field
//! ```
//!
//! The zero is made in [`JUMP`], which never holds a handler's values. So a handler needs no more
//! registers for this.

use super::{Emitter, WORK};
use crate::arch::aarch64::abi::JUMP;
use crate::arch::aarch64::encode::{Op, Reg, Transfer, instruction};
use crate::arch::handler::{Address, Instruction, Operator, RegOrImm};
use crate::stubs::action::Action;
use crate::stubs::plan::Layout;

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

/// The *carriers* are the registers whose values depend on the whole key. The oldest comes first,
/// since it is the likeliest to be ready.
#[derive(Clone)]
struct Carriers {
    registers: Vec<Reg>,
}

impl Carriers {
    fn has(&self, register: Reg) -> bool {
        self.registers.contains(&register)
    }

    /// Whether `input` is a carrier.
    fn has_input(&self, input: RegOrImm) -> bool {
        matches!(input, RegOrImm::Register(register) if self.has(register))
    }

    /// Whether the base or the index of `address` is a carrier.
    fn has_part_of(&self, address: Address<Reg>) -> bool {
        self.has(address.base) || address.index.is_some_and(|index| self.has(index))
    }

    /// Notes that `register` has been written.
    fn set(&mut self, register: Reg, is_carrier: bool) {
        self.registers.retain(|&other| other != register);
        if is_carrier {
            self.registers.push(register);
        }
    }

    /// Notes what `instruction` writes. The result of a load is a carrier, since by now its address
    /// depends on the key.
    fn follow(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Move { to, from } => self.set(to, self.has_input(from)),
            Instruction::Arithmetic { to, left, right, .. } => {
                self.set(to, self.has(left) || self.has_input(right));
            }
            Instruction::Load { to, address, .. } => {
                self.set(to, true);
                // The backend may add up such an address in `JUMP`.
                if address.index.is_some() {
                    self.set(JUMP, false);
                }
            }
            _ => {}
        }
        if has_constant_in_jump(instruction) {
            self.set(JUMP, false);
        }
    }

    /// Whether `instructions` have a load, and the address of the first does not depend on the key.
    fn first_load_is_unordered(mut self, instructions: &[Instruction]) -> bool {
        for &instruction in instructions {
            if let Instruction::Load { address, .. } = instruction {
                return !self.has_part_of(address);
            }
            self.follow(instruction);
        }
        false
    }
}

/// Whether an arithmetic instruction or a load has a constant that fits no immediate, and is
/// therefore built in [`JUMP`].
fn has_constant_in_jump(instruction: Instruction) -> bool {
    let fits = |op, value| instruction::immediate(op, JUMP, JUMP, value).is_some();
    match instruction {
        Instruction::Arithmetic { operator, right: RegOrImm::Immediate(value), .. } => {
            match operator {
                Operator::Add => !fits(Op::Add, value),
                Operator::And => !fits(Op::And, value),
                Operator::ShiftLeft | Operator::ShiftRight => false,
            }
        }
        Instruction::Load { size, to, address: Address { base, index: None, offset } } => {
            instruction::transfer(Transfer::Load, size, to, base, offset.into()).is_none()
        }
        Instruction::Load { address, .. } => !fits(Op::Add, address.offset as u64),
        _ => false,
    }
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

    /// Emits a handler's `instructions`, with an address dependency for each load that lacks one.
    pub(super) fn emit_in_order(&mut self, instructions: &[Instruction], dependency: Dependency) {
        let has_load =
            instructions.iter().any(|instruction| matches!(instruction, Instruction::Load { .. }));
        match dependency {
            Dependency::One(register) if has_load => self.emit_depending_on(register, instructions),
            Dependency::Two(first, second) if has_load => {
                self.asm.emit(instruction::registers(Op::Eor, JUMP, first, second, 0));
                self.emit_depending_on(JUMP, instructions);
            }
            _ => {
                for &instruction in instructions {
                    self.instruction(instruction);
                }
            }
        }
    }

    /// Emits `instructions` so that the address of each load depends on the register `source`.
    fn emit_depending_on(&mut self, source: Reg, instructions: &[Instruction]) {
        // The handler may overwrite `source`, and a constant may overwrite the zero. So the zero is
        // made at once, and goes into the first arithmetic or load. The compiler starts with the
        // address of the first load, so that is where it ends up. From then on some value that
        // the handler still needs is a carrier, until all its loads are done.
        let mut carriers = Carriers { registers: vec![source] };
        let mut has_zero = carriers.clone().first_load_is_unordered(instructions);
        if has_zero {
            self.zero_from_key(&mut carriers);
        }
        for mut instruction in instructions.iter().copied() {
            let is_jump_free = !has_constant_in_jump(instruction);
            match &mut instruction {
                Instruction::Arithmetic { to, left, right, .. } if has_zero => {
                    // A right operand in a register may be in `to`.
                    let sum = if matches!(right, RegOrImm::Register(_)) { JUMP } else { *to };
                    self.add_zero(sum, *left);
                    carriers.set(sum, true);
                    *left = sum;
                    has_zero = false;
                }
                Instruction::Load { address, .. } if !carriers.has_part_of(*address) => {
                    if !has_zero {
                        self.zero_from_key(&mut carriers);
                    }
                    // Adding zero to the base in place leaves its value as it is. That is the last
                    // resort, since the VM's later uses of that register would wait for the key
                    // too.
                    let sum = if is_jump_free { JUMP } else { address.base };
                    self.add_zero(sum, address.base);
                    address.base = sum;
                    has_zero = false;
                }
                _ => {}
            }
            self.instruction(instruction);
            carriers.follow(instruction);
        }
    }

    /// Puts in [`JUMP`] a zero that depends on the key.
    fn zero_from_key(&mut self, carriers: &mut Carriers) {
        let carrier = *carriers.registers.first().expect("a value that depends on the key");
        self.asm.emit(instruction::registers(Op::Eor, JUMP, carrier, carrier, 0));
        if carrier != JUMP {
            carriers.set(JUMP, true);
        }
    }

    /// Emits `to = from + zero`, where the zero is in [`JUMP`].
    fn add_zero(&mut self, to: Reg, from: Reg) {
        self.asm.emit(instruction::registers(Op::Add, to, from, JUMP, 0));
    }
}
