//! What the VM calls its selectors and keys. It tells us beforehand, since a stub is named under
//! locks, where none of its code may run.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

use crate::id::FamilyId;
use crate::stubs::key::{Keys, SecondWord};
use crate::stubs::plan::Plan;
use crate::util::shrink::shrink_map;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Named {
    Selector(u64),
    Key(u64),
}

impl Named {
    /// The words of a guard.
    pub fn in_guard(keys: Keys, second_word: SecondWord) -> impl Iterator<Item = Named> {
        let second = match second_word {
            SecondWord::Absent => None,
            SecondWord::Key => Some(Named::Key(keys.second)),
            SecondWord::Selector => Some(Named::Selector(keys.second)),
        };
        [Named::Key(keys.first)].into_iter().chain(second)
    }

    pub fn number(self) -> u64 {
        let (Named::Selector(number) | Named::Key(number)) = self;
        number
    }
}

/// Each family has a map of its own, so that relocating or freeing one leaves the others alone.
#[derive(Default)]
pub struct Names(FxHashMap<FamilyId, FxHashMap<Named, Box<str>>>);

impl Names {
    /// An empty name is none.
    pub fn set(&mut self, family: FamilyId, named: Named, name: &str) {
        let names = self.0.entry(family).or_default();
        if name.is_empty() {
            names.remove(&named);
            shrink_map(names);
        } else {
            // A newline would end the name in a perf map, and a zero byte anywhere else.
            names.insert(named, name.escape_debug().to_string().into());
        }
    }

    /// Gives each of the family's names to what its word has become, or drops it if that has died.
    pub fn relocate(&mut self, family: FamilyId, mut moved: impl FnMut(Named) -> Option<Named>) {
        let Some(names) = self.0.get_mut(&family) else { return };
        // All are taken out before any is put back, since two words may swap.
        let taken = Vec::from_iter(names.extract_if(|&named, _| moved(named) != Some(named)));
        for (named, name) in taken {
            if let Some(new) = moved(named) {
                names.insert(new, name);
            }
        }
        shrink_map(names);
    }

    /// Its id may go to another family.
    pub fn forget(&mut self, family: FamilyId) {
        self.0.remove(&family);
        shrink_map(&mut self.0);
    }

    pub fn get(&self, family: FamilyId, named: Named) -> Option<&str> {
        Some(self.0.get(&family)?.get(&named)?)
    }

    /// What follows the kind in a stub's name, such as ` area [Circle | Square]`, since GDB would stop
    /// at a comma. The selector is left out if it has no name, and the keys if none has.
    pub fn of_stub(
        &self,
        family: FamilyId,
        selector: u64,
        plan: &Plan<'_>,
        second_word: SecondWord,
    ) -> String {
        let name = |named| self.get(family, named);
        let guards = || plan.guards.iter().map(|guard| Named::in_guard(guard.key, second_word));
        let mut text = name(Named::Selector(selector)).map_or(String::new(), |it| format!(" {it}"));
        if guards().flatten().any(|word| name(word).is_some()) {
            let show = |it: Named| name(it).map_or(format!("{:#x}", it.number()), str::to_owned);
            let guards = guards().map(|words| Vec::from_iter(words.map(show)).join(" and "));
            text += &format!(" [{}]", Vec::from_iter(guards).join(" | "));
        }
        text
    }
}
