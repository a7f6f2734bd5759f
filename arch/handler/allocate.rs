//! The handler compiler's second pass, which gives terms registers and emits the instructions.
//!
//! Each term is computed when it is first needed, in a scratch register. If none is free, another
//! term is spilled to memory. A constant keeps no register: it is made afresh for each use.

use super::fold::{Folded, FoldedStore, FoldedTerm, TermId};
use super::guess::Guesses;
use super::{Address, ConstantUse, Instruction, NoRoom, RegOrImm, Resources};

/// Where a term's value is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Location {
    /// The value has yet to be computed, or is no longer needed.
    Nowhere,
    Register(u8),
    /// The value is in the spill word with this index.
    Spilled(u8),
}

/// What the pass knows of one term, at the current instruction.
#[derive(Clone, Copy)]
struct TermState {
    location: Location,
    uses_left: u8,
}

/// A set of registers, with a bit for each hardware number.
type RegisterSet = u32;

/// The buffers of the pass, which are reused from one handler to the next.
#[derive(Default)]
pub struct Allocator {
    instructions: Vec<Instruction>,
    /// The state of each term, indexed by [`TermId`].
    states: Vec<TermState>,
}

impl Allocator {
    /// The result of the latest [`allocate`](Self::allocate).
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    pub fn allocate(
        &mut self,
        folded: &Folded,
        resources: &Resources,
        guesses: &mut Guesses,
    ) -> Result<(), NoRoom> {
        self.instructions.clear();
        self.reset_states(folded);
        let Allocator { instructions, states } = self;
        Pass { folded, resources, guesses, instructions, states, held: 0 }.run()
    }

    /// Counts the uses of each term, and notes where those are that the handler starts with.
    fn reset_states(&mut self, folded: &Folded) {
        let states = &mut self.states;
        states.clear();
        states.resize(folded.terms.len(), TermState { location: Location::Nowhere, uses_left: 0 });
        for store in &folded.stores {
            for id in store.inputs().into_iter().flatten() {
                states[id].uses_left += 1;
            }
        }
        for &(_, id) in &folded.outputs {
            states[id].uses_left += 1;
        }
        if let Some(id) = folded.target {
            states[id].uses_left += 1;
        }
        // A term is used only by later ones, so its count is complete when this loop comes to it.
        for (id, term) in folded.terms.iter().enumerate().rev() {
            if states[id].uses_left == 0 {
                continue;
            }
            for input in term.inputs().into_iter().flatten() {
                states[input].uses_left += 1;
            }
            states[id].location = match *term {
                FoldedTerm::InRegister(number) => Location::Register(number),
                FoldedTerm::Spilled(word) => Location::Spilled(word),
                _ => Location::Nowhere,
            };
        }
    }
}

/// The state of the pass over one handler.
struct Pass<'a> {
    folded: &'a Folded,
    resources: &'a Resources,
    guesses: &'a mut Guesses,
    instructions: &'a mut Vec<Instruction>,
    states: &'a mut [TermState],
    /// The registers that must keep their values: the inputs of the next instruction, or at the end
    /// the outputs.
    held: RegisterSet,
}

impl Pass<'_> {
    /// Emits the four phases of a program: its loads, its stores, its outputs and its ending.
    fn run(&mut self) -> Result<(), NoRoom> {
        let Folded { loads, stores, outputs, target, .. } = self.folded;
        let final_load = self.final_load();
        for &id in loads {
            if Some(id) != final_load {
                self.compute(id)?;
            }
        }

        for (index, &store) in stores.iter().enumerate() {
            self.store(store, index == 0)?;
        }

        // The target is computed first, since it may need a register that an output overwrites.
        if let Some(id) = *target {
            self.compute(id)?;
        }
        let mut output_registers = 0;
        for &(register, id) in outputs {
            if Some(id) == final_load {
                self.emit(id, Some(register))?;
            } else {
                self.set_output(register, id)?;
            }
            output_registers |= 1 << register;
        }

        self.held = output_registers;
        let ending = match *target {
            None => Instruction::Return,
            Some(id) => match self.folded.terms[id].constant() {
                Some(address) => Instruction::Jump(RegOrImm::Immediate(address)),
                None => Instruction::Jump(RegOrImm::Register(self.fetch(id)?)),
            },
        };
        self.instructions.push(ending);
        Ok(())
    }

    /// The load that gives the only output, if nothing else is left to do after it. Nothing can
    /// fault later, so that load can go straight to its output register.
    fn final_load(&self) -> Option<TermId> {
        let Folded { terms, loads, stores, outputs, target } = self.folded;
        let [(_, id)] = outputs[..] else { return None };
        let has_fixed_ending = target.is_none_or(|target| terms[target].constant().is_some());
        (loads.contains(&id) && stores.is_empty() && has_fixed_ending).then_some(id)
    }

    /// Emits a store, which other threads will see after any earlier one.
    fn store(&mut self, store: FoldedStore, is_first: bool) -> Result<(), NoRoom> {
        let inputs = store.inputs();
        for id in inputs.into_iter().flatten() {
            self.compute(id)?;
        }
        let address = self.fetch_address(store.address)?;
        let value = self.register_or_immediate(store.value, ConstantUse::Store(store.size))?;
        self.release(&inputs);
        if !is_first {
            self.instructions.push(Instruction::OrderStores);
        }
        self.instructions.push(Instruction::Store { size: store.size, address, value });
        Ok(())
    }

    /// Makes sure that a term has been computed. A constant is left until it is used.
    fn compute(&mut self, id: TermId) -> Result<(), NoRoom> {
        let is_computed = self.states[id].location != Location::Nowhere;
        if is_computed || self.folded.terms[id].constant().is_some() {
            return Ok(());
        }
        self.emit(id, None)
    }

    /// Emits the instructions that compute a term, in the register `into` or else in any scratch
    /// one.
    fn emit(&mut self, id: TermId, into: Option<u8>) -> Result<(), NoRoom> {
        let term = self.folded.terms[id];
        for input in term.inputs().into_iter().flatten() {
            self.compute(input)?;
        }
        let instruction = match term {
            FoldedTerm::Arithmetic(operator, left, right) => {
                let left = self.fetch(left)?;
                let right = self.register_or_immediate(right, ConstantUse::Arithmetic(operator))?;
                Instruction::Arithmetic { operator, to: self.destination(id, into)?, left, right }
            }
            FoldedTerm::Load(size, address) => {
                let address = self.fetch_address(address)?;
                Instruction::Load { size, to: self.destination(id, into)?, address }
            }
            _ => unreachable!("the others have a location from the start, or need none"),
        };
        self.instructions.push(instruction);
        Ok(())
    }

    /// Releases the inputs of a term, and chooses the register for its result. Unless that must be
    /// `into`, the register of an input is preferred.
    fn destination(&mut self, id: TermId, into: Option<u8>) -> Result<u8, NoRoom> {
        let input_registers = self.release(&self.folded.terms[id].inputs());
        let register = match into {
            Some(register) => register,
            None => self.free_register(input_registers)?,
        };
        self.states[id].location = Location::Register(register);
        Ok(register)
    }

    /// Puts a term in an output register. If that holds a term which is still needed, moves it
    /// away.
    fn set_output(&mut self, register: u8, id: TermId) -> Result<(), NoRoom> {
        self.compute(id)?;
        if let Some(other) = self.occupant(Location::Register(register))
            && other != id
        {
            match self.unused_register(0) {
                Some(to) => {
                    self.copy(other, to);
                    self.states[other].location = Location::Register(to);
                }
                None => self.spill(other, register)?,
            }
        }
        self.copy(id, register);
        self.release(&[Some(id)]);
        Ok(())
    }

    /// Emits a copy of a constant, or of a term that has been computed, to the register `to`.
    fn copy(&mut self, id: TermId, to: u8) {
        let instruction = match self.states[id].location {
            Location::Register(from) => Instruction::Move { to, from: RegOrImm::Register(from) },
            Location::Spilled(word) => Instruction::Reload { to, word },
            Location::Nowhere => {
                let constant = self.folded.terms[id].constant().expect("a computed value");
                Instruction::Move { to, from: RegOrImm::Immediate(constant) }
            }
        };
        self.instructions.push(instruction);
    }

    /// [Fetches](Self::fetch) the base and the index of an address.
    fn fetch_address(&mut self, address: Address<TermId>) -> Result<Address<u8>, NoRoom> {
        // The index must not be spilled to make room for the base.
        if let Some(index) = address.index
            && let Location::Register(register) = self.states[index].location
        {
            self.held |= 1 << register;
        }
        let base = self.fetch(address.base)?;
        let index = match address.index {
            Some(index) => Some(self.fetch(index)?),
            None => None,
        };
        Ok(Address { base, index, offset: address.offset })
    }

    /// A term as an immediate if it can be one for `purpose`, and otherwise [fetched](Self::fetch).
    fn register_or_immediate(
        &mut self,
        id: TermId,
        purpose: ConstantUse,
    ) -> Result<RegOrImm, NoRoom> {
        if let FoldedTerm::Constant(constant) = self.folded.terms[id]
            && let Some(word) = self.guesses.immediate(constant, purpose, self.resources)
        {
            return Ok(RegOrImm::Immediate(word));
        }
        Ok(RegOrImm::Register(self.fetch(id)?))
    }

    /// Brings a term into a register, and holds it there until the next [`release`](Self::release).
    fn fetch(&mut self, id: TermId) -> Result<u8, NoRoom> {
        let register = match self.states[id].location {
            Location::Register(register) => register,
            Location::Spilled(_) | Location::Nowhere => {
                let register = self.free_register(0)?;
                self.copy(id, register);
                self.states[id].location = Location::Register(register);
                register
            }
        };
        self.held |= 1 << register;
        Ok(register)
    }

    /// Counts one use of each of an instruction's `inputs`, and frees those that have no more.
    /// Returns the registers that were held, and are no longer.
    fn release(&mut self, inputs: &[Option<TermId>]) -> RegisterSet {
        for &id in inputs.iter().flatten() {
            let state = &mut self.states[id];
            state.uses_left -= 1;
            if state.uses_left == 0 || self.folded.terms[id].constant().is_some() {
                state.location = Location::Nowhere;
            }
        }
        std::mem::take(&mut self.held)
    }

    /// The term that is at `location`, if any is.
    fn occupant(&self, location: Location) -> Option<TermId> {
        self.states.iter().position(|state| state.location == location)
    }

    /// The scratch registers that are not held.
    fn candidates(&self) -> impl Iterator<Item = u8> {
        self.resources.scratch.iter().copied().filter(|register| self.held & (1 << register) == 0)
    }

    /// A scratch register that has no term in it, from among the `preferred` if possible.
    fn unused_register(&self, preferred: RegisterSet) -> Option<u8> {
        let is_unused = |&register: &u8| self.occupant(Location::Register(register)).is_none();
        let is_preferred = |&register: &u8| preferred & (1 << register) != 0;
        let unused = || self.candidates().filter(is_unused);
        unused().find(is_preferred).or_else(|| unused().next())
    }

    /// A scratch register that may be overwritten. If each has a term, one of those is spilled.
    /// That leaves the register as it was, so the next instruction may still read it.
    fn free_register(&mut self, preferred: RegisterSet) -> Result<u8, NoRoom> {
        if let Some(register) = self.unused_register(preferred) {
            return Ok(register);
        }
        let register = self.candidates().next().ok_or(NoRoom)?;
        let occupant = self.occupant(Location::Register(register)).ok_or(NoRoom)?;
        self.spill(occupant, register)?;
        Ok(register)
    }

    /// Moves a term from the register `from` to a free spill word.
    fn spill(&mut self, id: TermId, from: u8) -> Result<(), NoRoom> {
        let is_free = |&word: &u8| self.occupant(Location::Spilled(word)).is_none();
        let word = (0..self.resources.spill_words).find(is_free).ok_or(NoRoom)?;
        self.instructions.push(Instruction::Spill { word, from });
        self.states[id].location = Location::Spilled(word);
        Ok(())
    }
}
