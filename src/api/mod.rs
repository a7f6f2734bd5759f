//! The public handles. They check and convert what the VM gives them, and hold no logic.

mod attach;
mod code;
mod describe;
mod dump;
mod engine;
mod family;
mod invalidate;
mod miss;
mod site;

pub use attach::{Attachment, Sequence};
pub use code::Code;
pub use describe::{Convention, Key, Register, SiteOptions, Tables};
pub use engine::{Caller, Engine, EngineBuilder, Epoch};
pub use family::{Family, FamilyBuilder};
pub use invalidate::{Batch, Report, Scope};
pub use miss::Miss;
pub use site::Site;
