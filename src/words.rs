//! The VM's words that a family holds, and where a collector has moved them.

use rustc_hash::FxHashMap;

use crate::id::MissSite;
use crate::stubs::action::{Action, OPERANDS, Operand, Role};
use crate::stubs::dispatch::Route;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::{CachedCase, InlineCase, Otherwise};

/// What a word that [`relocate`](crate::Family::relocate) shows is used as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum WordRole {
    /// A receiver's key, a [second key](crate::FamilyBuilder::second_key), or one that a site is
    /// [bound to](crate::SiteOptions::bound_to_key). An immediate's key is shown too, and so is an
    /// operand that is a [key](Role::Key).
    Key,
    /// A site's selector, or one that [came in a register](crate::FamilyBuilder::second_selector).
    Selector,
    /// What an answer [depends on](crate::Action::depends_on), or a watch holds.
    Token,
    /// A site's [user word](crate::SiteOptions::user_word), unless that is zero.
    UserWord,
    /// What a site looks for in an [itable](crate::SiteOptions::itable).
    Interface,
    /// A constant, a data word, or an operand that is a [reference](Role::Reference).
    Reference,
}

pub const WORD_ROLES: [WordRole; 6] = {
    use WordRole::*;
    [Key, Selector, Token, UserWord, Interface, Reference]
};

/// The operands that a collector is shown, each with the role that it is shown in.
#[inline]
pub fn movable(action: Action) -> impl Iterator<Item = (Operand, WordRole)> {
    OPERANDS.into_iter().filter_map(move |operand| match action.handler.role(operand) {
        Role::Reference => Some((operand, WordRole::Reference)),
        Role::Key => Some((operand, WordRole::Key)),
        Role::Plain | Role::Code => None,
    })
}

/// Each word that has been asked for, with its new value, which starts out the same. So one walk
/// over the family first lists its words and later moves them, and the two cannot disagree.
pub struct Words {
    by_role: [FxHashMap<u64, u64>; WORD_ROLES.len()],
    second_word: SecondWord,
}

impl Words {
    pub fn new(second_word: SecondWord) -> Words {
        Words { by_role: Default::default(), second_word }
    }

    pub fn second_word(&self) -> SecondWord {
        self.second_word
    }

    pub fn of(&mut self, role: WordRole) -> &mut FxHashMap<u64, u64> {
        &mut self.by_role[role as usize]
    }

    #[inline]
    pub fn moved(&mut self, role: WordRole, word: u64) -> u64 {
        *self.of(role).entry(word).or_insert(word)
    }

    #[inline]
    pub fn user_word(&mut self, word: u64) -> u64 {
        if word == 0 { 0 } else { self.moved(WordRole::UserWord, word) }
    }

    pub fn tokens(&mut self, tokens: &mut [u64]) {
        tokens.iter_mut().for_each(|token| *token = self.moved(WordRole::Token, *token));
    }

    #[inline]
    pub fn keys(&mut self, Keys { first, second }: Keys) -> Keys {
        let second = match self.second_word {
            SecondWord::Absent => second,
            SecondWord::Key => self.moved(WordRole::Key, second),
            SecondWord::Selector => self.moved(WordRole::Selector, second),
        };
        Keys { first: self.moved(WordRole::Key, first), second }
    }

    #[inline]
    pub fn action(&mut self, action: Action) -> Action {
        movable(action)
            .fold(action, |new, (it, role)| new.with(it, self.moved(role, action.get(it))))
    }

    #[inline]
    pub fn guard(&mut self, guard: CachedCase) -> CachedCase {
        CachedCase { key: self.keys(guard.key), action: self.action(guard.action), ..guard }
    }

    pub fn inline(&mut self, case: InlineCase) -> InlineCase {
        InlineCase { key: case.key.map(|key| self.keys(key)), action: self.action(case.action) }
    }

    #[inline]
    pub fn route(&mut self, route: Route) -> Route {
        match route {
            Route::FixedKey(key) => Route::FixedKey(self.moved(WordRole::Key, key)),
            Route::Itable { interface, slot } => {
                Route::Itable { interface: self.moved(WordRole::Interface, interface), slot }
            }
            Route::Hashed | Route::Vtable { .. } => route,
        }
    }

    pub fn otherwise(&mut self, otherwise: Otherwise) -> Otherwise {
        match otherwise {
            Otherwise::Miss => otherwise,
            Otherwise::Action(action) => Otherwise::Action(self.action(action)),
            Otherwise::Megamorphic(route) => Otherwise::Megamorphic(self.route(route)),
        }
    }

    pub fn miss_site(&mut self, miss_site: MissSite) -> MissSite {
        MissSite {
            selector: self.moved(WordRole::Selector, miss_site.selector),
            user_word: self.user_word(miss_site.user_word),
            fixed_key: miss_site.fixed_key.map(|key| self.moved(WordRole::Key, key)),
            ..miss_site
        }
    }
}
