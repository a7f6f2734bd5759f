//! What a resolver answers: an action, and the terms on which it is cached.

use crate::stubs::action::Action;

/// An [`Action`] with the terms on which it is cached. A bare action is cached until invalidated.
#[derive(Clone, Debug)]
pub struct Answer {
    pub(crate) action: Action,
    /// False for an answer that serves only the call which asked for it.
    pub(crate) cache: bool,
    pub(crate) tokens: Vec<u64>,
}

impl Answer {
    /// Adds a dependency token. An answer can have any number.
    #[must_use]
    pub fn depends_on(mut self, token: u64) -> Answer {
        self.tokens.push(token);
        self
    }
}

impl From<Action> for Answer {
    #[inline]
    fn from(action: Action) -> Answer {
        Answer { action, cache: true, tokens: Vec::new() }
    }
}

impl Action {
    /// An answer for this call only, which is not cached.
    pub fn once(self) -> Answer {
        Answer { cache: false, ..self.into() }
    }

    /// An answer that invalidating [`Scope::token`](crate::Scope::token) removes.
    pub fn depends_on(self, token: u64) -> Answer {
        Answer::from(self).depends_on(token)
    }
}
