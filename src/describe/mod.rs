//! What a VM tells us about its objects, calls and tables, and the checks on it.

mod convention;
mod exit;
mod key;
mod program;
mod register;
mod site_options;
mod slot_options;
mod tables;
mod value;

pub use convention::Convention;
pub use exit::{Exit, Predicate};
pub use key::Key;
pub use program::Program;
pub use register::Register;
pub use site_options::SiteOptions;
pub use slot_options::SlotOptions;
pub use tables::Tables;
pub use value::Value;

use crate::error::Error;
use crate::stubs::plan::Layout;

/// Checks a family's description and turns it into what stubs are made from.
pub(crate) fn layout(
    key: &Key,
    second_key: Option<&Key>,
    field_base: Option<&Key>,
    convention: &Convention,
    tables: &Tables,
) -> Result<Layout, Error> {
    let registers = convention.registers()?;
    let arguments = registers.arguments.len();
    Ok(Layout {
        key: key.layout(arguments)?,
        second_key: second_key.map(|key| key.layout(arguments)).transpose()?,
        handlers: Default::default(),
        field_base: match field_base {
            Some(base) => base.plain_path(arguments)?,
            None => key.untagged(),
        },
        registers,
        vm_tables: tables.layout()?,
    })
}
