//! An action that does not fit a slot, laid out for its handler's code to read. It never changes.

use memoffset::offset_of;

use crate::stubs::action::{Action, Handler, OPERANDS};
use crate::stubs::handlers::Handlers;
use crate::stubs::table::{RECORD_ENTRY, RECORD_OPERANDS};

#[repr(C, align(8))]
pub struct Record {
    operands: [u64; 3],
    entry: u64,
    handler: Handler,
}

const _: () = assert!(
    offset_of!(Record, operands) == RECORD_OPERANDS[0] as usize
        && offset_of!(Record, entry) == RECORD_ENTRY as usize
);

impl Record {
    pub fn new(action: Action, handlers: &Handlers) -> Record {
        let (handler, operands) = (action.handler, OPERANDS.map(|operand| action.get(operand)));
        Record { operands, entry: handlers.get(handler).1.for_records(), handler }
    }

    #[inline]
    pub fn action(&self) -> Action {
        let [first, second, offset] = self.operands;
        Action { handler: self.handler, offset: offset as i32, words: [first, second] }
    }
}
