//! The names that the VM has given to one family's selectors and keys.
//!
//! The VM gives them beforehand, rather than through a callback, since a stub is named under locks
//! where none of the VM's code may run.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::Plan;
use crate::util::shrink::shrink_map;

/// A word that can have a name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Named {
    Selector(u64),
    Key(u64),
}

impl Named {
    /// The one or two words that a guard compares.
    pub fn in_guard(keys: Keys, second_word: SecondWord) -> impl Iterator<Item = Named> {
        let second = match second_word {
            SecondWord::Absent => None,
            SecondWord::Key => Some(Named::Key(keys.second)),
            SecondWord::Selector => Some(Named::Selector(keys.second)),
        };
        [Named::Key(keys.first)].into_iter().chain(second)
    }

    pub fn word(self) -> u64 {
        let (Named::Selector(word) | Named::Key(word)) = self;
        word
    }
}

/// One family's names.
#[derive(Default)]
pub struct Names(FxHashMap<Named, Box<str>>);

impl Names {
    /// Gives a word a name. An empty name removes the one that it had.
    pub fn set(&mut self, named: Named, name: &str) {
        if name.is_empty() {
            self.0.remove(&named);
            shrink_map(&mut self.0);
        } else {
            // A newline would end the name in a perf map, and a zero byte anywhere else.
            self.0.insert(named, name.escape_debug().to_string().into());
        }
    }

    pub fn get(&self, named: Named) -> Option<&str> {
        Some(self.0.get(&named)?)
    }

    /// Gives the name of each word in `moves` to what that has become, or drops the name if the
    /// word has become nothing.
    pub fn relocate(&mut self, moves: impl Iterator<Item = (Named, Option<Named>)>) {
        if self.0.is_empty() {
            return;
        }
        // All are taken out before any is put back, since two words may swap.
        let taken =
            Vec::from_iter(moves.filter_map(|(old, new)| Some((new, self.0.remove(&old)?))));
        for (new, name) in taken {
            if let Some(new) = new {
                self.0.insert(new, name);
            }
        }
        shrink_map(&mut self.0);
    }

    /// What follows the kind in a stub's name, such as ` area [Circle | Square]`. It has no commas,
    /// at which GDB would stop. The selector is left out if it has no name, and the keys if none has.
    pub fn of_stub(&self, selector: u64, plan: &Plan<'_>, second_word: SecondWord) -> String {
        let mut text = String::new();
        if let Some(name) = self.get(Named::Selector(selector)) {
            text += &format!(" {name}");
        }
        let guards = || plan.cases.iter().map(|case| Named::in_guard(case.key, second_word));
        if guards().flatten().any(|word| self.get(word).is_some()) {
            let show = |named: Named| match self.get(named) {
                Some(name) => name.to_owned(),
                None => format!("{:#x}", named.word()),
            };
            let guards = guards().map(|words| Vec::from_iter(words.map(show)).join(" and "));
            text += &format!(" [{}]", Vec::from_iter(guards).join(" | "));
        }
        text
    }
}
