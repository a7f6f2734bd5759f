//! The handler compiler's second pass, which gives terms registers and emits the instructions.
//!
//! Each term is computed when it is first needed, in a scratch register. If none is free, another
//! term is spilled to memory.

use super::exits::ExitCode;
use super::folded::{Baked, Folded, FoldedFinish, FoldedStore, FoldedTerm, TermId};
use super::guess::Guesses;
use super::places::{Location, Places, RegisterSet};
use super::{Address, ConstantUse, Instruction, RegOrImm, Resources, Unfit};

/// Replaces `instructions` with those for `folded`.
pub fn allocate(
    folded: &Folded,
    resources: &Resources,
    guesses: &mut Guesses,
    instructions: &mut Vec<Instruction>,
) -> Result<(), Unfit> {
    instructions.clear();
    let of_exits = folded.exits.iter().flat_map(|exit| exit.inputs_after(0));
    let places = Places::new(&folded.terms, of_exits.chain(folded.finish.inputs()));
    let exit_code = ExitCode::default();
    let mut pass = Pass { folded, resources, guesses, instructions, places, held: 0, exit_code };
    for exit in &folded.exits {
        pass.exit(exit)?;
    }
    pass.finish(&folded.finish)?;
    pass.exit_code.append_to(pass.instructions);
    Ok(())
}

/// The state of the pass over one handler.
pub struct Pass<'a> {
    pub folded: &'a Folded,
    pub resources: &'a Resources,
    pub guesses: &'a mut Guesses,
    pub instructions: &'a mut Vec<Instruction>,
    pub places: Places<'a>,
    /// The registers that must keep their values: the inputs of the next instruction, or at the end
    /// the outputs.
    pub held: RegisterSet,
    pub exit_code: ExitCode,
}

impl Pass<'_> {
    /// Emits the four phases of a finish: its loads, its stores, its outputs and its jump or
    /// return. No other reads may be left.
    pub fn finish(&mut self, finish: &FoldedFinish) -> Result<(), Unfit> {
        let final_load = self.final_load(finish);
        for &id in &self.folded.loads {
            if Some(id) != final_load {
                self.compute(id)?;
            }
        }

        for (index, &store) in finish.stores.iter().enumerate() {
            self.store(store, index == 0)?;
        }

        // The target is computed first, since it may need a register that an output overwrites.
        if let Some(id) = finish.target {
            self.compute(id)?;
        }
        let mut output_registers = 0;
        for &(register, id) in &finish.outputs {
            if Some(id) == final_load {
                self.emit(id, Some(register))?;
            } else {
                self.set_output(register, id)?;
            }
            output_registers |= 1 << register;
        }

        self.held = output_registers;
        let ending = match finish.target {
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
    fn final_load(&self, finish: &FoldedFinish) -> Option<TermId> {
        let Folded { terms, loads, .. } = self.folded;
        let FoldedFinish { stores, outputs, target } = finish;
        let [(_, id)] = outputs[..] else { return None };
        let is_load_to_come = loads.contains(&id) && self.places.is_wanted(id);
        let has_fixed_ending = target.is_none_or(|target| terms[target].constant().is_some());
        (is_load_to_come && stores.is_empty() && has_fixed_ending).then_some(id)
    }

    /// Emits a store, which other threads will see after any earlier one.
    fn store(&mut self, store: FoldedStore, is_first: bool) -> Result<(), Unfit> {
        for id in store.inputs() {
            self.compute(id)?;
        }
        let address = self.fetch_address(store.address)?;
        let value = self.register_or_immediate(store.value, ConstantUse::Store(store.size))?;
        self.release(store.inputs());
        if !is_first {
            self.instructions.push(Instruction::OrderStores);
        }
        self.instructions.push(Instruction::Store { size: store.size, address, value });
        Ok(())
    }

    /// Computes a term, if it is wanted. A constant is left until it is used.
    pub fn compute(&mut self, id: TermId) -> Result<(), Unfit> {
        if self.places.is_wanted(id) { self.emit(id, None) } else { Ok(()) }
    }

    /// Emits the instructions that compute a term, in the register `into` or else in any scratch
    /// one.
    fn emit(&mut self, id: TermId, into: Option<u8>) -> Result<(), Unfit> {
        let term = self.folded.terms[id];
        for input in term.inputs() {
            self.compute(input)?;
        }
        let instruction = match term {
            FoldedTerm::Arithmetic(operator, left, right) => {
                let left = self.fetch(left)?;
                let right = self.register_or_immediate(right, ConstantUse::Arithmetic(operator))?;
                Instruction::Arithmetic { operator, to: self.destination(id, into)?, left, right }
            }
            FoldedTerm::Load(size, extension, address) => {
                let address = self.fetch_address(address)?;
                Instruction::Load { size, extension, to: self.destination(id, into)?, address }
            }
            _ => unreachable!("the others have a location from the start, or need none"),
        };
        self.instructions.push(instruction);
        Ok(())
    }

    /// Releases the inputs of a term, and chooses the register for its result. Unless that must be
    /// `into`, the register where the value will end up is preferred, and then that of an input.
    fn destination(&mut self, id: TermId, into: Option<u8>) -> Result<u8, Unfit> {
        self.places.mark_computed(id);
        let input_registers = std::mem::take(&mut self.held);
        let register = match into.or_else(|| self.free_output_register_for(id)) {
            Some(register) => register,
            None => self.free_register(input_registers)?,
        };
        self.places.put(id, Location::Register(register));
        Ok(register)
    }

    /// The register of the program's only output, if that is a free scratch register, and the term
    /// is that output or one operation short of it. Computing the term there saves a move.
    fn free_output_register_for(&self, id: TermId) -> Option<u8> {
        let [(register, output)] = self.folded.finish.outputs[..] else { return None };
        let leads_there = match self.folded.terms[output] {
            FoldedTerm::Arithmetic(_, left, _) => id == output || id == left,
            _ => id == output,
        };
        let is_free = self.resources.scratch.contains(&register)
            && self.places.is_free(Location::Register(register));
        (leads_there && is_free && self.folded.baked == Baked::Folded).then_some(register)
    }

    /// Puts a term in an output register. If that holds a term which is still needed, moves it
    /// away.
    fn set_output(&mut self, register: u8, id: TermId) -> Result<(), Unfit> {
        self.compute(id)?;
        if let Some(other) = self.places.occupant(Location::Register(register))
            && other != id
        {
            match self.unused_register(0) {
                Some(to) => {
                    self.copy(other, to);
                    self.places.put(other, Location::Register(to));
                }
                None => self.spill(register)?,
            }
        }
        self.copy(id, register);
        self.release([id]);
        Ok(())
    }

    /// Emits a copy of a constant, or of a term that has been computed, to the register `to`.
    fn copy(&mut self, id: TermId, to: u8) {
        let instruction = match self.places.location(id) {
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
    pub fn fetch_address(&mut self, address: Address<TermId>) -> Result<Address<u8>, Unfit> {
        // The index must not be spilled to make room for the base.
        if let Some(index) = address.index
            && let Location::Register(register) = self.places.location(index)
        {
            self.held |= 1 << register;
        }
        let base = self.fetch(address.base)?;
        let index = match address.index {
            Some(index) => Some(self.fetch(index)?),
            None => None,
        };
        Ok(Address { base, index, shift: address.shift, offset: address.offset })
    }

    /// A term as an immediate if it can be one for `purpose`, and otherwise [fetched](Self::fetch).
    pub fn register_or_immediate(
        &mut self,
        id: TermId,
        purpose: ConstantUse,
    ) -> Result<RegOrImm, Unfit> {
        if let FoldedTerm::Constant(constant) = self.folded.terms[id]
            && let Some(word) = self.guesses.immediate(constant, purpose, self.resources)
        {
            return Ok(RegOrImm::Immediate(word));
        }
        Ok(RegOrImm::Register(self.fetch(id)?))
    }

    /// Brings a term into a register, and holds it there until the next [`release`](Self::release).
    pub fn fetch(&mut self, id: TermId) -> Result<u8, Unfit> {
        let register = match self.places.location(id) {
            Location::Register(register) => register,
            Location::Spilled(_) | Location::Nowhere => {
                let register = self.free_register(0)?;
                self.copy(id, register);
                self.places.put(id, Location::Register(register));
                register
            }
        };
        self.held |= 1 << register;
        Ok(register)
    }

    /// Notes that the next instruction makes these `reads`, and that no register is held after it.
    pub fn release(&mut self, reads: impl IntoIterator<Item = TermId>) {
        self.places.cross_off(reads);
        self.held = 0;
    }

    /// The scratch registers that are neither held nor reserved.
    fn candidates(&self) -> impl Iterator<Item = u8> {
        self.resources.scratch.iter().copied().filter(|&register| {
            self.held & (1 << register) == 0
                && !self.places.is_reserved(Location::Register(register))
        })
    }

    /// A scratch register that has no term in it, from among the `preferred` if possible.
    fn unused_register(&self, preferred: RegisterSet) -> Option<u8> {
        let is_unused = |&register: &u8| self.places.is_free(Location::Register(register));
        let is_preferred = |&register: &u8| preferred & (1 << register) != 0;
        let unused = || self.candidates().filter(is_unused);
        unused().find(is_preferred).or_else(|| unused().next())
    }

    /// A scratch register that may be overwritten. If each has a term, one of those is spilled.
    fn free_register(&mut self, preferred: RegisterSet) -> Result<u8, Unfit> {
        if let Some(register) = self.unused_register(preferred) {
            return Ok(register);
        }
        let register = self.candidates().next().ok_or(Unfit::NoRoom)?;
        self.spill(register)?;
        Ok(register)
    }

    /// Moves the term in the register `from` to a free spill word. That leaves the register as it
    /// was, so the next instruction may still read it.
    pub fn spill(&mut self, from: u8) -> Result<(), Unfit> {
        let id = self.places.occupant(Location::Register(from)).expect("a term to spill");
        let is_free = |&word: &u8| self.places.is_free(Location::Spilled(word));
        let word = (0..self.resources.spill_words).find(is_free).ok_or(Unfit::NoRoom)?;
        self.instructions.push(Instruction::Spill { word, from });
        self.places.put(id, Location::Spilled(word));
        Ok(())
    }
}
