//! The id of a handler. Its program is in `program`, and a family's list of them in `handlers`.

use std::fmt;

use super::{Action, Operand, Role};

/// A kind of action that the VM has defined, with [`Family::handler`](crate::Family::handler). It
/// lasts as long as its family, and means nothing in any other.
// Inside the library, calls, constants and fields have handlers too. The number is the one that the
// C API shows. It includes the operands' roles, so that an action can be indexed with no table:
//
// | owner: 16 | second's role: 2 | first's role: 2 | index: 12 |
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handler(pub(crate) u32);

impl Handler {
    /// The id of no handler. In a view, it marks an entry that is not a case.
    pub(crate) const NONE: Handler = Handler(0);
    pub(crate) const CALL: Handler = Handler(1);
    pub(crate) const CALL_WITH: Handler = Handler(2);
    pub(crate) const CONSTANT: Handler = Handler(3);
    pub(crate) const FIELD64: Handler = Handler(4);
    pub(crate) const FIELD32: Handler = Handler(5);
    /// The index of the first handler that a VM adds. Lower indexes are for the built-in handlers,
    /// which every family has.
    pub(crate) const FIRST_OF_VM: usize = 32;
    /// The index for a [tagged action](Action::tagged) whose tag is zero. Those for the other tags
    /// follow it. Every family has these handlers too, and they all have the program of a constant.
    pub(crate) const FIRST_TAGGED: usize = 0x800;

    /// Packs an id. `owner` tells this family's handlers from those of other families, and `roles`
    /// are those of the first and the second operand.
    pub(crate) const fn new(owner: u16, roles: [Role; 2], index: usize) -> Handler {
        let [first, second] = roles;
        let role_bits = (second as u32) << 2 | first as u32;
        Handler((owner as u32) << 16 | role_bits << 12 | index as u32)
    }

    /// The handler's position among those of its family, counting the built-in ones.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize & 0xfff
    }

    /// Whether this is the handler of a call, a constant or a field.
    #[inline]
    pub(crate) fn is_built_in(self) -> bool {
        self.index() < Handler::FIRST_OF_VM
    }

    /// The tag, if this is the handler of a tagged action.
    #[inline]
    pub(crate) fn tag(self) -> Option<u8> {
        let owner_and_index = self.0 as usize & !0xf000;
        owner_and_index.wrapping_sub(Handler::FIRST_TAGGED).try_into().ok()
    }

    /// The action that runs the handler with all three operands, for code that passes them on.
    /// [`Action::handler`] sets them by name.
    #[inline]
    pub fn action(self, first: u64, second: u64, offset: i32) -> Action {
        Action { handler: self, offset, words: [first, second] }
    }

    /// A number of 32 or more, from which [`Family::find_handler`](crate::Family::find_handler)
    /// gives the handler back.
    #[inline]
    pub fn number(self) -> u32 {
        self.0
    }

    /// What the operand means to the VM.
    #[inline]
    pub fn role(self, operand: Operand) -> Role {
        match (self, operand) {
            // The numbers of the built-in handlers are the C API's kinds, and have no role bits.
            (Handler::CALL | Handler::CALL_WITH, Operand::First) => Role::Code,
            (Handler::CALL_WITH | Handler::CONSTANT, Operand::Second) => Role::Reference,
            (_, Operand::Offset) => Role::Plain,
            _ => match self.0 >> (12 + 2 * operand as u32) & 3 {
                0 => Role::Plain,
                1 => Role::Reference,
                2 => Role::Code,
                _ => Role::Key,
            },
        }
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handler(#{})", self.index())
    }
}
