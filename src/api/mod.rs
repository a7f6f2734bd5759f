//! The public handles.

pub mod attach;
pub mod code;
pub mod describe;
pub mod engine;
pub mod family;
pub mod invalidate;
pub mod miss;
pub mod observe;
pub mod site;
