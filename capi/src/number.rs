//! Checks the numbers and flags that a C caller passes.

use std::fmt::Display;

use crate::status::*;

/// A caller's flags, all of which this version of the library knows.
#[derive(Clone, Copy)]
pub(crate) struct Flags(u32);

impl Flags {
    /// Checks that `given` has no bit outside `known`. `owner` says in the message whose flags they are.
    pub(crate) fn new(owner: &str, given: u32, known: u32) -> Result<Flags> {
        let unknown_bits = given & !known;
        if unknown_bits != 0 {
            return Err(invalid(format_args!("{unknown_bits:#x} is not a known {owner} flag")));
        }
        Ok(Flags(given))
    }

    pub(crate) fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}

/// Converts an integer to the narrower type that the Rust API takes, and refuses a value that does not
/// fit. `what` names the value in the message.
pub(crate) fn narrow<Narrow, Wide>(what: &str, value: Wide) -> Result<Narrow>
where
    Narrow: TryFrom<Wide>,
    Wide: Copy + Display,
{
    Narrow::try_from(value).map_err(|_| {
        let bits = 8 * size_of::<Narrow>();
        let message = format_args!("{what} is {value}, which is past {bits} bits");
        fail(PICACHE_ERROR_OUT_OF_RANGE, message)
    })
}

/// Refuses a length that is greater than `most`. `name` is the length's parameter.
pub(crate) fn check_at_most(name: &str, len: usize, most: usize) -> Result<()> {
    if len > most {
        let message = format_args!("`{name}` is {len}, but must be at most {most}");
        return Err(fail(PICACHE_ERROR_OUT_OF_RANGE, message));
    }
    Ok(())
}

/// Refuses a `reserved` field that is not zero, so that a later version can give the field a meaning.
pub(crate) fn check_reserved(what: &str, reserved: u32) -> Result<()> {
    if reserved != 0 {
        return Err(invalid(format_args!("{what} is not zero")));
    }
    Ok(())
}
