//! The hashed tables, which megamorphic sites and lookups with no site use.
//!
//! Each selector has a table of its own, so that a probe compares only the key, and its hash can be
//! chosen to suit one set of keys. A table has up to two forms, since its two kinds of reader need
//! different things:
//!
//! | form | read by | a bucket holds | files |
//! |---|---|---|---|
//! | lookup table | peeks and lookups, in Rust and in C | a pointer to the answer | `buckets.rs`, `lookup_table.rs`, `spread.rs` |
//! | stub table | machine code | the key and the callee themselves, which saves a stub three dependent loads | `stub_table.rs`, `stub_table_writer.rs` |
//!
//! The lookup table is the original, and a stub table is made from it once a stub needs one.
//! Readers take no lock. The one writer is whoever holds the family's lock, and uses
//! [`HashedTables`].
//!
//! A stub has its table's address and hash in its code. So when a stub table must grow, a new
//! *generation* of it is made, and stubs for the old one go on running until they miss. A removal
//! takes the key out of every generation that still has answers (rule `table-generations`).
//!
//! The tables are a cache, and keep only what is worth its room. `admission.rs` says which answers
//! come in, `ages.rs` which go, and `room.rs` how many fit.

mod admission;
mod ages;
mod buckets;
mod directory;
mod garbage;
mod hashed_tables;
mod lookup_table;
mod room;
mod selector_table;
mod spread;
mod stub_table;
mod stub_table_writer;

pub use admission::Refusals;
pub use buckets::TableCell;
pub use directory::DirectoryReader;
pub use hashed_tables::{HashedTables, TableSearch};
pub use stub_table::StubTable;
