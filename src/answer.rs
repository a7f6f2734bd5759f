//! What a resolver answers: an action, and the terms on which it is cached.

use crate::stubs::action::Action;

/// An [`Action`] with the terms on which it is cached. A bare action may be cached until it is
/// invalidated.
#[derive(Clone, Debug)]
pub struct Answer {
    pub(crate) action: Action,
    /// False for an answer that serves only the call which asked for it.
    pub(crate) cache: bool,
    /// The action is right for every receiver, so a site that has no case needs no guard.
    pub(crate) is_for_every_receiver: bool,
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
        Answer { action, cache: true, is_for_every_receiver: false, tokens: Vec::new() }
    }
}

impl Action {
    /// An answer for this call only, which is not cached.
    pub fn once(self) -> Answer {
        Answer { cache: false, ..self.into() }
    }

    /// An answer that is right for every receiver of the selector, immediates included, until
    /// [`Scope::token`](crate::Scope::token) invalidates `token`. Class hierarchy analysis finds
    /// such answers: a method that nothing overrides.
    ///
    /// An unlinked site that gets it is [bound](crate::SiteState::Bound), and has no guard. Any
    /// other site caches it for this key alone, as does every site whose keys have two words. Once
    /// it is invalidated the site is unlinked again, and can learn ordinary cases.
    ///
    /// The site knows only the key that was asked about. So before another receiver needs another
    /// action, invalidate the token or the selector: that receiver's key would find nothing.
    pub fn for_every_receiver(self, token: u64) -> Answer {
        Answer { is_for_every_receiver: true, ..self.depends_on(token) }
    }

    /// An answer that invalidating [`Scope::token`](crate::Scope::token) removes.
    pub fn depends_on(self, token: u64) -> Answer {
        Answer::from(self).depends_on(token)
    }
}
