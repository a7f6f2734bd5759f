//! Computes each value when it is first needed, in a scratch register. With none free, another value
//! is parked. A constant is made afresh for each use.

use super::fold::{Folded, Term, TermId};
use super::guess::Guesses;
use super::{Address, Instruction, NoRoom, Purpose, RegOrImm, Resources};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Location {
    /// It has yet to be computed, or is no longer needed.
    Nowhere,
    Register(u8),
    Spilled(u8),
}

#[derive(Default)]
pub struct Allocator {
    instructions: Vec<Instruction>,
    /// By value: where it is, and how many uses it has left.
    states: Vec<(Location, u8)>,
}

impl Allocator {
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
        self.start(folded);
        let Allocator { instructions, states } = self;
        Pass { folded, resources, guesses, instructions, states, held: 0 }.run()
    }

    /// Counts uses, and places what the handler is given.
    fn start(&mut self, folded: &Folded) {
        let states = &mut self.states;
        states.clear();
        states.resize(folded.terms.len(), (Location::Nowhere, 0));
        let stored =
            folded.stores.iter().flat_map(|&(_, to, it)| [Some(to.base), to.index, Some(it)]);
        let ending = folded.outputs.iter().map(|&(_, id)| id).chain(folded.target);
        stored.flatten().chain(ending).for_each(|id| states[id].1 += 1);
        for (id, value) in folded.terms.iter().enumerate().rev() {
            if states[id].1 > 0 {
                value.inputs().into_iter().flatten().for_each(|input| states[input].1 += 1);
                states[id].0 = match *value {
                    Term::InRegister(number) => Location::Register(number),
                    Term::Spilled(word) => Location::Spilled(word),
                    _ => Location::Nowhere,
                };
            }
        }
    }
}

struct Pass<'a> {
    folded: &'a Folded,
    resources: &'a Resources,
    guesses: &'a mut Guesses,
    instructions: &'a mut Vec<Instruction>,
    states: &'a mut [(Location, u8)],
    /// A bit for each register that must stay as it is: an input of the next instruction, or an output.
    held: u32,
}

impl Pass<'_> {
    fn run(&mut self) -> Result<(), NoRoom> {
        let Folded { terms, loads, stores, outputs, target } = self.folded;
        // A load that is the last thing to happen can go straight to its register.
        let is_last = |&load: &TermId| {
            matches!(outputs[..], [(_, id)] if id == load)
                && stores.is_empty()
                && target.is_none_or(|id| terms[id].constant().is_some())
        };
        loads.iter().filter(|load| !is_last(load)).try_for_each(|&id| self.compute(id))?;

        for (index, &(size, address, value)) in stores.iter().enumerate() {
            let inputs = [Some(address.base), address.index, Some(value)];
            inputs.into_iter().flatten().try_for_each(|id| self.compute(id))?;
            let (address, value) =
                (self.address(address)?, self.input(value, Purpose::Store(size))?);
            self.release(&inputs);
            self.instructions.extend((index > 0).then_some(Instruction::OrderStores));
            self.instructions.push(Instruction::Store { size, address, value });
        }

        target.map_or(Ok(()), |id| self.compute(id))?;
        let mut set = 0;
        for &(register, id) in outputs {
            if is_last(&id) && loads.contains(&id) {
                self.emit(id, Some(register))?;
            } else {
                self.set(register, id)?;
            }
            set |= 1 << register;
        }
        self.held = set;
        let ending = match target.map(|id| (id, terms[id].constant())) {
            None => Instruction::Return,
            Some((_, Some(address))) => Instruction::Jump(RegOrImm::Immediate(address)),
            Some((id, None)) => Instruction::Jump(RegOrImm::Register(self.fetch(id)?)),
        };
        self.instructions.push(ending);
        Ok(())
    }

    /// Gives `id` a place, unless it is a constant.
    fn compute(&mut self, id: TermId) -> Result<(), NoRoom> {
        if self.states[id].0 != Location::Nowhere || self.folded.terms[id].constant().is_some() {
            return Ok(());
        }
        self.emit(id, None)
    }

    fn emit(&mut self, id: TermId, into: Option<u8>) -> Result<(), NoRoom> {
        let (value, inputs) = (self.folded.terms[id], self.folded.terms[id].inputs());
        inputs.into_iter().flatten().try_for_each(|input| self.compute(input))?;
        let destination = |this: &mut Self| {
            let read = this.release(&inputs);
            let to = into.map_or_else(|| this.free_register(read), Ok)?;
            this.states[id].0 = Location::Register(to);
            Ok(to)
        };
        let instruction = match value {
            Term::Arithmetic(operator, left, right) => {
                let (left, right) =
                    (self.fetch(left)?, self.input(right, Purpose::Arithmetic(operator))?);
                Instruction::Arithmetic { operator, to: destination(self)?, left, right }
            }
            Term::Load(size, address) => {
                let address = self.address(address)?;
                Instruction::Load { size, to: destination(self)?, address }
            }
            _ => unreachable!("the others have a location from the start, or need none"),
        };
        self.instructions.push(instruction);
        Ok(())
    }

    /// Puts `id` in the output `register`, and keeps what that had if it is still needed.
    fn set(&mut self, register: u8, id: TermId) -> Result<(), NoRoom> {
        self.compute(id)?;
        if let Some(other) = self.occupant(Location::Register(register)).filter(|&it| it != id) {
            match self.unused_register(0) {
                Some(to) => {
                    self.instructions
                        .push(Instruction::Move { to, from: RegOrImm::Register(register) });
                    self.states[other].0 = Location::Register(to);
                }
                None => self.spill(other, register)?,
            }
        }
        self.copy(id, register);
        self.release(&[Some(id)]);
        Ok(())
    }

    fn copy(&mut self, id: TermId, to: u8) {
        self.instructions.push(match (self.states[id].0, self.folded.terms[id].constant()) {
            (Location::Register(from), _) => {
                Instruction::Move { to, from: RegOrImm::Register(from) }
            }
            (Location::Spilled(word), _) => Instruction::Reload { to, word },
            (Location::Nowhere, constant) => Instruction::Move {
                to,
                from: RegOrImm::Immediate(constant.expect("a computed value")),
            },
        });
    }

    fn address(
        &mut self,
        Address { base, index, offset }: Address<TermId>,
    ) -> Result<Address<u8>, NoRoom> {
        // Neither is parked to make room for the other.
        if let Some(Location::Register(register)) = index.map(|id| self.states[id].0) {
            self.held |= 1 << register;
        }
        let base = self.fetch(base)?;
        Ok(Address { base, index: index.map(|id| self.fetch(id)).transpose()?, offset })
    }

    fn input(&mut self, id: TermId, purpose: Purpose) -> Result<RegOrImm, NoRoom> {
        if let Term::Constant(constant) = self.folded.terms[id]
            && let Some(word) = self.guesses.immediate(constant, purpose, self.resources)
        {
            return Ok(RegOrImm::Immediate(word));
        }
        self.fetch(id).map(RegOrImm::Register)
    }

    /// A register that has `id`, and keeps it until the next [`release`](Self::release).
    fn fetch(&mut self, id: TermId) -> Result<u8, NoRoom> {
        let register = match self.states[id].0 {
            Location::Register(register) => register,
            Location::Spilled(_) | Location::Nowhere => {
                let register = self.free_register(0)?;
                self.copy(id, register);
                self.states[id].0 = Location::Register(register);
                register
            }
        };
        self.held |= 1 << register;
        Ok(register)
    }

    /// Counts a use of each, and returns the registers that were held for them.
    fn release(&mut self, inputs: &[Option<TermId>]) -> u32 {
        for &id in inputs.iter().flatten() {
            let (location, uses) = &mut self.states[id];
            *uses -= 1;
            if *uses == 0 || self.folded.terms[id].constant().is_some() {
                *location = Location::Nowhere;
            }
        }
        std::mem::take(&mut self.held)
    }

    fn occupant(&self, location: Location) -> Option<TermId> {
        self.states.iter().position(|state| state.0 == location)
    }

    fn candidates(&self) -> impl Iterator<Item = u8> {
        self.resources.scratch.iter().copied().filter(|register| self.held & 1 << register == 0)
    }

    fn unused_register(&self, preferred: u32) -> Option<u8> {
        let unused =
            self.candidates().filter(|&it| self.occupant(Location::Register(it)).is_none());
        unused.min_by_key(|register| preferred & 1 << register == 0)
    }

    /// Parking leaves the register as it was, so the next instruction may still read it.
    fn free_register(&mut self, preferred: u32) -> Result<u8, NoRoom> {
        if let Some(register) = self.unused_register(preferred) {
            return Ok(register);
        }
        let register = self.candidates().next().ok_or(NoRoom)?;
        self.spill(self.occupant(Location::Register(register)).ok_or(NoRoom)?, register)?;
        Ok(register)
    }

    fn spill(&mut self, id: TermId, from: u8) -> Result<(), NoRoom> {
        let is_free = |&word: &u8| self.occupant(Location::Spilled(word)).is_none();
        let word = (0..self.resources.spill_words).find(is_free).ok_or(NoRoom)?;
        self.instructions.push(Instruction::Spill { word, from });
        self.states[id].0 = Location::Spilled(word);
        Ok(())
    }
}
