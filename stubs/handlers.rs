//! A family's handlers. They are only ever added, so anyone may read them with no lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::action::Handler;
use super::plan::OperandSource;
use super::program::{BUILT_IN, CheckedProgram};

/// The most that a VM can add to one family.
pub const MAX_HANDLERS: usize = 1024;
const CHUNK: usize = 32;

/// The addresses of a handler's own code, by where that finds its operands. Zero until it is made.
#[derive(Debug, Default)]
pub struct HandlerCode([AtomicU64; 2]);

impl HandlerCode {
    #[inline]
    pub fn get(&self, source: OperandSource) -> u64 {
        self.0[source as usize].load(Ordering::Acquire)
    }

    pub fn set(&self, source: OperandSource, address: u64) {
        self.0[source as usize].store(address, Ordering::Release);
    }

    /// The address of the word that a stub jumps through to carry out a record.
    pub fn for_records(&self) -> u64 {
        self.0[OperandSource::InRecord as usize].as_ptr() as u64
    }
}

#[derive(Debug)]
struct Added {
    id: Handler,
    program: CheckedProgram,
    code: HandlerCode,
}

type Chunk = [OnceLock<Box<Added>>; CHUNK];

#[derive(Debug, Default)]
pub struct Handlers {
    built_in: [HandlerCode; BUILT_IN.len()],
    added: [OnceLock<Box<Chunk>>; MAX_HANDLERS / CHUNK],
}

impl Handlers {
    pub fn built_in() -> impl Iterator<Item = Handler> {
        (1..=BUILT_IN.len() as u32).map(Handler)
    }

    #[inline]
    fn at(&self, position: usize) -> Option<&Added> {
        Some(self.added.get(position / CHUNK)?.get()?[position % CHUNK].get()?)
    }

    /// `None` for a handler of another family.
    #[inline]
    pub fn find(&self, id: Handler) -> Option<(&CheckedProgram, &HandlerCode)> {
        match id.index().checked_sub(Handler::FIRST_OF_VM) {
            None => BUILT_IN.iter().zip(&self.built_in).nth(id.index().checked_sub(1)?),
            Some(position) => {
                self.at(position).filter(|it| it.id == id).map(|it| (&it.program, &it.code))
            }
        }
    }

    #[inline]
    pub fn has(&self, id: Handler) -> bool {
        id.is_built_in() || self.find(id).is_some()
    }

    /// Of an action that has been cached, and so is the family's own.
    pub fn get(&self, id: Handler) -> (&CheckedProgram, &HandlerCode) {
        self.find(id).expect("a handler of this family")
    }

    /// For the one writer. `position` is how many handlers the VM has added so far, and is below the
    /// limit. `owner` tells these from other families' handlers.
    pub fn add(
        &self,
        owner: u16,
        position: usize,
        program: CheckedProgram,
        code: HandlerCode,
    ) -> Handler {
        let id = Handler::new(owner, program.roles, Handler::FIRST_OF_VM + position);
        let chunk = self.added[position / CHUNK].get_or_init(Box::default);
        chunk[position % CHUNK].get_or_init(|| Box::new(Added { id, program, code })).id
    }
}
