//! An *action record*: an action that is too large for a table's bucket, laid out for machine code.
//!
//! The bucket points to the record, and the action's handler reads the operands from there. If all
//! of a table's actions have one handler, its code follows the probe. Otherwise the probe jumps to
//! the handler's standalone code, which the record leads to.

use memoffset::offset_of;

use crate::stubs::action::{Action, Handler, OPERANDS};
use crate::stubs::handlers::Handlers;
use crate::stubs::table::{RECORD_ENTRY, RECORD_OPERANDS};

/// An action record. It never changes once it is made.
#[repr(C, align(8))]
pub struct ActionRecord {
    /// The first operand, the second, and the sign-extended offset.
    operands: [u64; 3],
    /// The address of a pointer to the handler's standalone code.
    entry: u64,
    /// Only Rust reads this, to get the action back.
    handler: Handler,
}

const _: () = assert!(
    offset_of!(ActionRecord, operands) == RECORD_OPERANDS[0] as usize
        && offset_of!(ActionRecord, entry) == RECORD_ENTRY as usize
);

impl ActionRecord {
    pub fn new(action: Action, handlers: &Handlers) -> ActionRecord {
        let (_, code) = handlers.get(action.handler);
        ActionRecord {
            operands: OPERANDS.map(|operand| action.get(operand)),
            entry: code.for_records(),
            handler: action.handler,
        }
    }

    #[inline]
    pub fn action(&self) -> Action {
        let [first, second, offset] = self.operands;
        Action { handler: self.handler, offset: offset as i32, words: [first, second] }
    }
}
