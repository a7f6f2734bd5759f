//! The list of a family's handlers, each with its program and the addresses of its code.
//!
//! Handlers are only ever added, and never move, so any thread may read the list with no lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::action::Handler;
use super::plan::OperandSource;
use super::program::{BUILT_IN, CheckedProgram};

/// The most handlers that a VM can add to one family.
pub const MAX_HANDLERS: usize = 1024;
const _: () = assert!(Handler::FIRST_OF_VM + MAX_HANDLERS <= Handler::FIRST_TAGGED);
/// How many added handlers share one allocation of pointers.
const CHUNK: usize = 32;

/// The addresses of a handler's standalone code, which has one version for each [`OperandSource`].
#[derive(Debug, Default)]
pub struct HandlerCode {
    by_source: [AtomicU64; 2],
}

impl HandlerCode {
    /// The address of one version, or zero if that has not been generated.
    #[inline]
    pub fn get(&self, source: OperandSource) -> u64 {
        self.by_source[source as usize].load(Ordering::Acquire)
    }

    pub fn set(&self, source: OperandSource, address: u64) {
        self.by_source[source as usize].store(address, Ordering::Release);
    }

    /// The address of the pointer that a stub jumps through to carry out an action record. Records
    /// hold this, and not the code's own address, so they can be made before the code is.
    pub fn for_records(&self) -> u64 {
        self.by_source[OperandSource::InRecord as usize].as_ptr() as u64
    }
}

/// A handler that the VM has added.
#[derive(Debug)]
struct Added {
    id: Handler,
    program: CheckedProgram,
    code: HandlerCode,
}

type Chunk = [OnceLock<Box<Added>>; CHUNK];

/// All the handlers of one family.
#[derive(Debug, Default)]
pub struct Handlers {
    /// The code of the handlers whose programs are in [`BUILT_IN`].
    built_in: [HandlerCode; BUILT_IN.len()],
    /// The VM's handlers, in the order of adding. A chunk is allocated when it is first needed.
    added: [OnceLock<Box<Chunk>>; MAX_HANDLERS / CHUNK],
}

impl Handlers {
    /// The ids of the handlers that every family has.
    pub fn built_in() -> impl Iterator<Item = Handler> {
        (1..=BUILT_IN.len() as u32).map(Handler)
    }

    /// The handler that the VM added after `position` others.
    #[inline]
    fn added_at(&self, position: usize) -> Option<&Added> {
        let chunk = self.added.get(position / CHUNK)?.get()?;
        Some(chunk[position % CHUNK].get()?)
    }

    /// The program and the code of a handler, or `None` if it is not one of this family's.
    #[inline]
    pub fn find(&self, id: Handler) -> Option<(&CheckedProgram, &HandlerCode)> {
        let id = if id.tag().is_some() { Handler::CONSTANT } else { id };
        if id.is_built_in() {
            // Index zero is that of `Handler::NONE`.
            let position = id.index().checked_sub(1)?;
            return Some((BUILT_IN.get(position)?, self.built_in.get(position)?));
        }
        let added = self.added_at(id.index() - Handler::FIRST_OF_VM)?;
        (added.id == id).then_some((&added.program, &added.code))
    }

    /// Whether `id` is built in or a tag's, or was added to this family.
    #[inline]
    pub fn has(&self, id: Handler) -> bool {
        id.is_built_in() || self.find(id).is_some()
    }

    /// The program and the code of a handler that is known to be this family's, as that of any
    /// cached action is.
    pub fn get(&self, id: Handler) -> (&CheckedProgram, &HandlerCode) {
        self.find(id).expect("a handler of this family")
    }

    /// The program of a handler that is known to be this family's.
    pub fn program(&self, id: Handler) -> &CheckedProgram {
        let (program, _) = self.get(id);
        program
    }

    /// Adds a handler, and returns its id. Only one thread may add at a time.
    ///
    /// `position` is how many handlers the VM has added so far, and is below [`MAX_HANDLERS`].
    /// `owner` goes into the id, to tell it from the ids of other families.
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
