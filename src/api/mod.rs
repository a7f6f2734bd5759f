//! The public handles. They check and convert what the VM gives them, and hold no logic.

mod attach;
mod code;
mod describe;
mod dump;
mod engine;
mod family;
mod handler;
mod inline_slot;
mod invalidate;
mod lookup;
mod miss;
mod names;
mod retire;
mod site;
mod watch;

pub use attach::{Attachment, Sequence};
pub use code::Code;
pub use describe::{Convention, Key, Program, Register, SiteOptions, Tables, Value};
pub use engine::{Caller, Engine, EngineBuilder, Epoch};
pub use family::{Family, FamilyBuilder};
pub use handler::Ending;
pub use inline_slot::{InlineSlot, SlotFault};
pub use invalidate::{Batch, Report, Scope};
pub use miss::Miss;
pub use retire::NotRetired;
pub use site::Site;
pub use watch::{Watch, Watchpoint};
