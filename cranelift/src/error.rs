//! Why the module refused a request.

use std::fmt;

use cranelift_module::ModuleError;

/// What a [`ModuleError::Backend`] from this crate holds, for `downcast_ref`. The module stays usable
/// after any of these.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// picache refused, as when the host has no executable memory or the budget is full.
    Engine(picache::Error),
    /// A definition refers to something that has no finalized definition, and is no symbol of the
    /// host's.
    #[non_exhaustive]
    Undefined {
        /// The name of the function, the data object or the libcall.
        name: String,
    },
    /// A function or a data object needs something that the module does not have.
    #[non_exhaustive]
    Unsupported {
        /// The name of the function or the data object.
        name: String,
        /// What it needs, for a person to read.
        why: String,
    },
    /// The epoch is another module's.
    ForeignEpoch,
}

impl Error {
    pub(crate) fn unsupported(name: impl Into<String>, why: impl Into<String>) -> Error {
        Error::Unsupported { name: name.into(), why: why.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Engine(error) => write!(f, "picache: {error}"),
            Error::Undefined { name } => {
                write!(f, "`{name}` is used, but has no definition")
            }
            Error::Unsupported { name, why } => write!(f, "`{name}`: {why}"),
            Error::ForeignEpoch => f.write_str("the epoch belongs to another module"),
        }
    }
}

impl std::error::Error for Error {}

impl From<picache::Error> for Error {
    fn from(error: picache::Error) -> Error {
        Error::Engine(error)
    }
}

impl From<Error> for ModuleError {
    fn from(error: Error) -> ModuleError {
        ModuleError::Backend(error.into())
    }
}
