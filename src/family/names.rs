//! Names for a family's selectors and keys.

use super::Family;
use crate::debug::Named;
use crate::error::Error;

const MAX_NAME_BYTES: u64 = 1024;

impl Family {
    /// Gives `selector` a name of up to 1,024 bytes, for [dumps](crate::Site::dump), and for what
    /// profilers and debuggers call the stubs that are made from now on. A resolver may call this.
    ///
    /// The name is kept until it is replaced, or removed by an empty one. Control characters,
    /// quotes and backslashes are shown escaped.
    pub fn name_selector(&self, selector: u64, name: &str) -> Result<(), Error> {
        self.set_name(Named::Selector(selector), name)
    }

    /// As [`name_selector`](Self::name_selector), for a key.
    pub fn name_key(&self, key: u64, name: &str) -> Result<(), Error> {
        self.set_name(Named::Key(key), name)
    }

    fn set_name(&self, named: Named, name: &str) -> Result<(), Error> {
        Error::check_range("the length of a name", name.len() as u64, 0..=MAX_NAME_BYTES)?;
        self.core().code().lock_names().set(named, name);
        Ok(())
    }

    /// The word as a dump shows it: its number, and then any name.
    pub(crate) fn show(&self, named: Named) -> String {
        match self.core().code().lock_names().get(named) {
            Some(name) => format!("{:#x} ({name})", named.word()),
            None => format!("{:#x}", named.word()),
        }
    }
}
