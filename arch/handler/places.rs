//! Where each term is at one point in a handler's code, and which registers and spill words are
//! free there. This only keeps the books: [`allocate`](mod@super::allocate) emits the instructions.
//!
//! A term is *needed* if a comparison or a finish that is still to come reads it, or if a needed
//! term has yet to be computed from it. A term gives up its place as soon as it is not needed.

use super::folded::{FoldedTerm, TermId};

/// Where a term's value is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Location {
    /// The value has yet to be computed, or is no longer needed.
    Nowhere,
    Register(u8),
    /// The value is in the spill word with this index.
    Spilled(u8),
}

/// A set of registers, with a bit for each hardware number.
pub type RegisterSet = u32;

#[derive(Clone, Copy)]
struct TermState {
    location: Location,
    /// How often the comparisons and finishes that are still to come read the term itself.
    reads_left: u8,
    /// Whether the term's value is known, so that its inputs are not needed for it.
    is_computed: bool,
    is_needed: bool,
}

/// The places of all the terms of one handler.
#[derive(Clone)]
pub struct Places<'a> {
    terms: &'a [FoldedTerm],
    /// The state of each term, indexed by [`TermId`].
    states: Vec<TermState>,
    /// The places that must not be written, since code that this path will join has terms there.
    reserved: Vec<Location>,
}

impl<'a> Places<'a> {
    /// The places as a handler starts, which will read each term in `reads`.
    pub fn new(terms: &'a [FoldedTerm], reads: impl Iterator<Item = TermId>) -> Places<'a> {
        let state = |term: &FoldedTerm| {
            let location = match *term {
                FoldedTerm::InRegister(number) => Location::Register(number),
                FoldedTerm::Spilled(word) => Location::Spilled(word),
                _ => Location::Nowhere,
            };
            let is_computed = location != Location::Nowhere || term.constant().is_some();
            TermState { location, reads_left: 0, is_computed, is_needed: true }
        };
        let states = terms.iter().map(state).collect();
        let mut places = Places { terms, states, reserved: Vec::new() };
        places.expect_only(reads);
        places
    }

    /// The places on a path that branches off here, and will read only the terms in `reads`. It
    /// must leave alone what is in the places of `rejoins`, if it may go on there.
    pub fn branch(
        &self,
        reads: impl Iterator<Item = TermId>,
        rejoins: Option<&Places<'_>>,
    ) -> Places<'a> {
        let kept = rejoins.iter().flat_map(|places| &places.states).map(|state| state.location);
        let mut branch = Places { reserved: kept.collect(), ..self.clone() };
        branch.expect_only(reads);
        branch
    }

    fn expect_only(&mut self, reads: impl Iterator<Item = TermId>) {
        for state in &mut self.states {
            state.reads_left = 0;
        }
        for id in reads {
            self.states[id].reads_left += 1;
        }
        self.free_unneeded();
    }

    /// Notes that these reads have been made, or never will be.
    pub fn cross_off(&mut self, reads: impl IntoIterator<Item = TermId>) {
        for id in reads {
            self.states[id].reads_left -= 1;
        }
        self.free_unneeded();
    }

    /// Notes that the next instruction computes a term, which may free the places of its inputs.
    pub fn mark_computed(&mut self, id: TermId) {
        self.states[id].is_computed = true;
        self.free_unneeded();
    }

    /// Frees the place of each term that is not needed. A constant keeps no place either: it is
    /// made afresh for each use.
    fn free_unneeded(&mut self) {
        for state in &mut self.states {
            state.is_needed = state.reads_left > 0;
        }
        // A term is an input only of later ones, so its need is known when this loop comes to it.
        for (id, term) in self.terms.iter().enumerate().rev() {
            if self.is_wanted(id) {
                for input in term.inputs() {
                    self.states[input].is_needed = true;
                }
            }
            if !self.states[id].is_needed || term.constant().is_some() {
                self.states[id].location = Location::Nowhere;
            }
        }
    }

    /// Whether a term is needed, and has yet to be computed.
    pub fn is_wanted(&self, id: TermId) -> bool {
        self.states[id].is_needed && !self.states[id].is_computed
    }

    /// Whether a term is wanted for just one read, and no other term is to be computed from it.
    pub fn is_wanted_once(&self, id: TermId) -> bool {
        let is_input_of = |other: TermId| self.terms[other].inputs().any(|input| input == id);
        self.is_wanted(id)
            && self.states[id].reads_left == 1
            && !(0..self.terms.len()).any(|other| self.is_wanted(other) && is_input_of(other))
    }

    pub fn location(&self, id: TermId) -> Location {
        self.states[id].location
    }

    pub fn put(&mut self, id: TermId, location: Location) {
        self.states[id].location = location;
    }

    /// The term that is at `location`, if any is.
    pub fn occupant(&self, location: Location) -> Option<TermId> {
        self.states.iter().position(|state| state.location == location)
    }

    pub fn is_reserved(&self, location: Location) -> bool {
        self.reserved.contains(&location)
    }

    /// Whether `location` may be written, with no term moved out of the way.
    pub fn is_free(&self, location: Location) -> bool {
        self.occupant(location).is_none() && !self.is_reserved(location)
    }
}
