//! What only a JIT uses: code memory of its own, and the calls and inline slots that it attaches
//! there.
//!
//! A JIT with an assembler uses `builder`, which is made of the other files here. One whose compiler
//! emits the calls, or that has its own code memory, uses those directly. `link/attach.rs` does the
//! work on the machine code.

mod attachment;
mod builder;
mod built_code;
mod code;
mod inline_slot;
mod sequence;
mod slot_len;

pub use attachment::Attachment;
pub use builder::{CodeBuilder, Label};
pub use built_code::BuiltCode;
pub use code::Code;
pub use inline_slot::InlineSlot;
pub use sequence::Sequence;
pub use slot_len::ColdSlotLens;
