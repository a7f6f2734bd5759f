//! The VM's words that a family holds, which a moving collector may change: keys, selectors, tokens
//! and the like. `relocate.rs` has the operation.

mod young;

pub use young::YoungWords;

use crate::id::MissSite;
use crate::stubs::action::{Action, OPERANDS, Operand, Role};
use crate::stubs::dispatch::Route;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::{CachedCase, Otherwise};
use crate::stubs::slot::InlineCase;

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

/// One of the VM's words, in one role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Word {
    pub role: WordRole,
    pub value: u64,
}

/// The records that a relocation goes through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    All,
    /// Those that have a young word.
    Young,
}

/// Each distinct word that `walk` shows to its mapper, in order.
pub fn list_words(second_word: SecondWord, walk: impl FnOnce(&mut WordMapper<'_>)) -> Vec<Word> {
    let mut words = Vec::new();
    walk(&mut WordMapper::new(second_word, &mut |role, value| {
        words.push(Word { role, value });
        value
    }));
    words.sort_unstable();
    words.dedup();
    words
}

/// Each distinct action that `walk` shows to its mapper, in order.
pub fn list_actions(
    second_word: SecondWord,
    walk: impl FnOnce(&mut WordMapper<'_>),
) -> Vec<Action> {
    let mut actions = Vec::new();
    walk(&mut WordMapper { second_word, map: &mut |_, value| value, actions: Some(&mut actions) });
    actions.sort_unstable_by_key(|action| action.sort_key());
    actions.dedup();
    actions
}

/// The operands of `action` that a collector may move, each with the role that it is shown in.
pub fn movable_operands(action: Action) -> impl Iterator<Item = (Operand, WordRole)> {
    OPERANDS.into_iter().filter_map(move |operand| match action.handler.role(operand) {
        Role::Reference => Some((operand, WordRole::Reference)),
        Role::Key => Some((operand, WordRole::Key)),
        Role::Plain | Role::Code => None,
    })
}

/// A visitor of the VM's words. It is shown each word of a record, and gives the word to store
/// there.
///
/// Each part of a family has one walk, called `map_words`, that shows a mapper all of its words. A
/// relocation makes that walk twice: with a mapper that only notes each word and gives it back, and
/// then with one that gives its new value. So the words that are listed and those that are moved
/// cannot differ.
pub struct WordMapper<'a> {
    /// What the second word of the family's keys is.
    second_word: SecondWord,
    map: &'a mut dyn FnMut(WordRole, u64) -> u64,
    /// Where to note each action that is shown, if anywhere.
    actions: Option<&'a mut Vec<Action>>,
}

impl<'a> WordMapper<'a> {
    pub fn new(
        second_word: SecondWord,
        map: &'a mut dyn FnMut(WordRole, u64) -> u64,
    ) -> WordMapper<'a> {
        WordMapper { second_word, map, actions: None }
    }

    pub fn word(&mut self, role: WordRole, word: u64) -> u64 {
        (self.map)(role, word)
    }

    /// A user word of zero means that there is none.
    pub fn user_word(&mut self, word: u64) -> u64 {
        if word == 0 { 0 } else { self.word(WordRole::UserWord, word) }
    }

    pub fn tokens(&mut self, tokens: &[u64]) -> Box<[u64]> {
        tokens.iter().map(|&token| self.word(WordRole::Token, token)).collect()
    }

    pub fn keys(&mut self, keys: Keys) -> Keys {
        let first = self.word(WordRole::Key, keys.first);
        let second = match self.second_word {
            SecondWord::Absent => keys.second,
            SecondWord::Key => self.word(WordRole::Key, keys.second),
            SecondWord::Selector => self.word(WordRole::Selector, keys.second),
        };
        Keys { first, second }
    }

    pub fn action(&mut self, action: Action) -> Action {
        if let Some(actions) = &mut self.actions {
            actions.push(action);
        }
        let mut mapped = action;
        for (operand, role) in movable_operands(action) {
            mapped = mapped.with(operand, self.word(role, action.get(operand)));
        }
        mapped
    }

    pub fn case(&mut self, case: CachedCase) -> CachedCase {
        CachedCase { key: self.keys(case.key), action: self.action(case.action), ..case }
    }

    pub fn inline_case(&mut self, case: InlineCase) -> InlineCase {
        InlineCase { key: case.key.map(|key| self.keys(key)), action: self.action(case.action) }
    }

    pub fn route(&mut self, route: Route) -> Route {
        match route {
            Route::FixedKey(key) => Route::FixedKey(self.word(WordRole::Key, key)),
            Route::Itable { interface, slot } => {
                Route::Itable { interface: self.word(WordRole::Interface, interface), slot }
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

    pub fn miss_site(&mut self, site: MissSite) -> MissSite {
        MissSite {
            selector: self.word(WordRole::Selector, site.selector),
            user_word: self.user_word(site.user_word),
            fixed_key: site.fixed_key.map(|key| self.word(WordRole::Key, key)),
            ..site
        }
    }
}
