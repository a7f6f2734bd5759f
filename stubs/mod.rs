//! What a stub does, as plain data, and the evaluator that says what that data means.
//!
//! A *stub* is the code that a call site jumps to. It computes the receiver's *key*, chooses the
//! *action* that is cached for that key, and carries it out. A [`plan::Plan`] describes one stub.
//! Three things can execute a plan: the two backends in `arch`, which *lower* it to instructions,
//! and [`eval`], which the backends are tested against.
//!
//! The files, in the order of reading:
//!
//! ```text
//! key        how a key is computed from an argument
//! action     what is done for a key: a handler, and three operands
//! plan       a whole stub, and the other routines that a backend generates
//! slot       the body of an inline slot
//! eval       the evaluator's first half, which chooses the action
//! program    the program of a handler
//! operator   the arithmetic and the comparisons in such a program
//! run        the evaluator's second half, which runs that program
//! handlers   the list of a family's handlers
//! dispatch   the layout of the VM's vtables and itables
//! shape      which cases a stub compares one by one, and which it finds in a table
//! table      the format of such a table, and how it is probed
//! arrange    how a table's size and hash are chosen
//! record     an action that is too large for a table's bucket
//! cold       the table that serves sites which have no stub yet
//! ```
#![forbid(unsafe_code)]

pub mod action;
pub mod arrange;
pub mod cold;
pub mod dispatch;
pub mod eval;
pub mod handlers;
pub mod key;
pub mod operator;
pub mod plan;
pub mod program;
pub mod record;
pub mod run;
pub mod shape;
pub mod slot;
pub mod table;
