//! What only a JIT uses: code memory of its own, and the calls and inline slots that it attaches
//! there.
//!
//! These are the handles. `link/attach.rs` does the work on the machine code.

mod attachment;
mod bulk;
mod code;
mod inline_slot;
mod sequence;
mod slot_len;

pub use attachment::Attachment;
pub use bulk::{Attachments, SitePlace};
pub use code::Code;
pub use inline_slot::InlineSlot;
pub use sequence::Sequence;
