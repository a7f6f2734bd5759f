//! What a JIT uses: code memory, attached calls and inline slots.

mod attach;
mod attachment;
mod code;
mod gates;
mod inline_slot;

pub use attach::{Bytes, Home, Listing};
pub use attachment::{Attachment, Sequence};
pub use code::Code;
pub use inline_slot::{InlineSlot, SlotFault};
