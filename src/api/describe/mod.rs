//! What a VM tells us about its objects, calls and tables, and the checks on it.

mod convention;
mod key;
mod site_options;
mod tables;

pub use convention::{Convention, Register};
pub use key::Key;
pub use site_options::SiteOptions;
pub use tables::Tables;

use crate::Error;
use crate::stubs::plan::Layout;

/// Checks a family's description and turns it into what stubs are made from.
pub(crate) fn layout(
    key: &Key,
    field_base: Option<&Key>,
    convention: &Convention,
    tables: &Tables,
) -> Result<Layout, Error> {
    let registers = convention.registers()?;
    let arguments = registers.arguments.len();
    Ok(Layout {
        key: key.layout(arguments)?,
        field_base: match field_base {
            Some(base) => base.plain_path(arguments)?,
            None => key.untagged(),
        },
        registers,
        tables: tables.layout()?,
        has_jump_erratum: crate::arch::x86_64::erratum::affects_host(),
    })
}
