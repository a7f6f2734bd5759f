//! An exit that does not fit a slot, laid out for its handler's code to read. It never changes.

use memoffset::offset_of;

use crate::stubs::action::{Exit, HandlerId, OPERANDS};
use crate::stubs::handlers::Handlers;
use crate::stubs::table::{RECORD_ENTRY, RECORD_OPERANDS};

#[repr(C, align(8))]
pub struct Record {
    operands: [u64; 3],
    entry: u64,
    handler: HandlerId,
}

const _: () = assert!(
    offset_of!(Record, operands) == RECORD_OPERANDS[0] as usize
        && offset_of!(Record, entry) == RECORD_ENTRY as usize
);

impl Record {
    pub fn new(exit: Exit, handlers: &Handlers) -> Record {
        let (handler, operands) = (exit.handler, OPERANDS.map(|operand| exit.get(operand)));
        Record { operands, entry: handlers.get(handler).1.for_records(), handler }
    }

    #[inline]
    pub fn exit(&self) -> Exit {
        let [first, second, offset] = self.operands;
        Exit { handler: self.handler, offset: offset as i32, words: [first, second] }
    }
}
