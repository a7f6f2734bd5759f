//! What one run of a moving collector does to each of a family's words.

use std::collections::{BTreeMap, BTreeSet};

use picache::{Action, ActionKind, Case, Operands, WordRole};

use crate::coverage::{self, Seen};
use crate::guard::Guard;
use crate::handlers::Recipe;
use crate::names::{Names, Vocabulary};
use crate::oracle::{TOKENS, Table};
use crate::scopes::Answers;
use crate::vm::{Binding, Dice, Record, Vm};

pub type Words = BTreeSet<(WordRole, u64)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    Full,
    /// No word that has been said to be old moves or dies.
    Minor,
}

/// At most one thing of each kind: an index, or for a reference its word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deaths {
    key: Option<usize>,
    selector: Option<usize>,
    token: Option<usize>,
    interface: Option<usize>,
    reference: Option<u64>,
}

impl Deaths {
    /// Often the words of the send given, since those are likely to be cached.
    fn any(dice: &Dice, table: &Table, selector: usize, class: usize) -> Deaths {
        let (method, guard) = (table.method(selector, class), table.guard);
        let either = |own, second: Option<_>| second.filter(|_| dice.one_in(2)).unwrap_or(own);
        let key = either(guard.first(class), guard.second_key(class));
        let token = (0..TOKENS).find(|&token| method.depends_on(token));
        Deaths {
            key: (dice.one_in(2) && !table.is_immediate(key)).then_some(key),
            selector: dice.one_in(5).then(|| either(selector, guard.second_selector(class))),
            token: dice.one_in(3).then(|| token.unwrap_or(0) as usize),
            interface: dice.one_in(2).then(|| Table::interface_of(selector)),
            reference: table.reference_of(method.action),
        }
    }

    /// Those of them whose words are not `pinned`.
    fn sparing(self, pinned: &Words, names: &Vocabulary) -> Deaths {
        let is_free = |role, word| !pinned.contains(&(role, word));
        let if_free = |index: Option<usize>, role, names: &Names| {
            index.filter(|&index| is_free(role, names.word(index)))
        };
        Deaths {
            key: if_free(self.key, WordRole::Key, &names.keys),
            selector: if_free(self.selector, WordRole::Selector, &names.selectors),
            token: if_free(self.token, WordRole::Token, &names.tokens),
            interface: if_free(self.interface, WordRole::Interface, &names.interfaces),
            reference: self.reference.filter(|&word| is_free(WordRole::Reference, word)),
        }
    }

    /// Whether the site's own selector or bound key is among them, so that it is of no more use.
    pub fn orphan(&self, record: &Record) -> bool {
        self.selector == Some(record.selector)
            || self.key.is_some_and(|key| record.binding == Binding::Class(key))
    }

    pub fn take_interface_of(&self, record: &Record) -> bool {
        record.overflow.get() == picache::SiteState::Itable
            && self.interface == Some(Table::interface_of(record.selector))
    }

    pub fn answers(&self) -> Answers {
        let all = [
            self.key.map(Answers::Key),
            self.selector.map(Answers::Selector),
            self.token.map(|token| Answers::Token(token as u64)),
            self.reference.map(Answers::Reference),
        ];
        Answers::AnyOf(all.into_iter().flatten().collect())
    }
}

pub struct Collection {
    pub extent: Extent,
    /// The old words, if it is minor.
    pinned: Words,
    pub deaths: Deaths,
    old: Vocabulary,
    pub new: Vocabulary,
    /// There are too many references and user words to list, so this decides where each goes.
    salt: u64,
    swapped_references: Option<(u64, u64)>,
}

impl Collection {
    pub fn any(
        vm: &Vm,
        table: &Table,
        selector: usize,
        class: usize,
        extent: Extent,
        may_kill: bool,
    ) -> Collection {
        let (dice, old) = (&vm.dice, table.vocabulary());
        let pinned = match extent {
            Extent::Full => Words::new(),
            Extent::Minor => table.old_words.borrow().clone(),
        };
        let deaths = Deaths::any(dice, table, selector, class).sparing(&pinned, &old);
        let calls = vm.calls.borrow();
        // An orphan is discarded, and the operation that is calling one would go on to use it.
        let mut running = calls.iter().filter_map(|call| call.record.as_deref());
        let is_lethal = may_kill && !running.any(|record| deaths.orphan(record));
        let deaths = if is_lethal { deaths } else { Deaths::default() };
        let moved = |names: &Names, role, dead, fresh: &dyn Fn() -> u64| {
            let is_pinned = |index| {
                (role == WordRole::Key && table.is_immediate(index))
                    || pinned.contains(&(role, names.word(index)))
            };
            names.rearranged(dice, dead, is_pinned, fresh)
        };
        let new = Vocabulary {
            keys: moved(&old.keys, WordRole::Key, deaths.key, &|| table.any_place(dice)),
            selectors: moved(&old.selectors, WordRole::Selector, deaths.selector, &|| dice.short()),
            tokens: moved(&old.tokens, WordRole::Token, deaths.token, &|| dice.short()),
            interfaces: moved(&old.interfaces, WordRole::Interface, deaths.interface, &|| {
                dice.short() | 1
            }),
        };
        let reference = |class| {
            let word = table.reference_of(table.method(selector, class).action);
            word.filter(|&word| !pinned.contains(&(WordRole::Reference, word)))
        };
        let swapped_references = reference(class).zip(reference(class ^ 1));
        Collection { extent, pinned, deaths, old, new, salt: dice.word(), swapped_references }
    }

    /// Whether the collection must be shown the site, since its selector is young.
    pub fn reaches(&self, record: &Record) -> bool {
        !self.is_pinned(WordRole::Selector, self.old.selectors.word(record.selector))
    }

    pub fn is_pinned(&self, role: WordRole, word: u64) -> bool {
        self.pinned.contains(&(role, word))
    }

    /// The word's new value, or `None` if it has died.
    pub fn fate(&self, role: WordRole, word: u64) -> Option<u64> {
        let Collection { deaths, old, new, .. } = self;
        let renamed = |old: &Names, new: &Names, dead| {
            let index = old.index_of(word);
            // A detached call keeps zero for a word that died earlier.
            assert!(index.is_some() || word == 0, "{word:#x} is no {role:?}");
            index.filter(|&index| Some(index) != dead).map(|index| new.word(index))
        };
        match role {
            _ if self.is_pinned(role, word) => Some(word),
            WordRole::Key => renamed(&old.keys, &new.keys, deaths.key),
            WordRole::Selector => renamed(&old.selectors, &new.selectors, deaths.selector),
            WordRole::Token => renamed(&old.tokens, &new.tokens, deaths.token),
            WordRole::Interface => renamed(&old.interfaces, &new.interfaces, deaths.interface),
            WordRole::UserWord => {
                assert_ne!(word, 0, "zero is shown as a user word");
                Some(self.scattered(role, word)).filter(|new| *new == word || new % 32 != 0)
            }
            WordRole::Reference if deaths.reference == Some(word) => None,
            WordRole::Reference => Some(match self.swapped_references {
                Some((one, other)) if word == one => other,
                Some((one, other)) if word == other => one,
                _ => self.scattered(role, word),
            }),
            other => panic!("{other:?} is new"),
        }
    }

    /// A word of any width, or the same. Now and then two become equal, but none takes a pinned one's
    /// value.
    fn scattered(&self, role: WordRole, word: u64) -> u64 {
        // A word may be an address, of which only the place in its page is the same in each run.
        let mut random = fastrand::Rng::with_seed((word % 4096) ^ self.salt);
        let stays = random.u64(..4) < self.salt % 5;
        let new = (random.i64(..) >> random.u32(..64)) as u64;
        if stays || self.is_pinned(role, new) { word } else { new }
    }

    pub fn user_word(&self, word: u64) -> u64 {
        if word == 0 { 0 } else { self.fate(WordRole::UserWord, word).unwrap_or(0) }
    }

    pub fn action(&self, table: &Table, action: Action) -> Option<Action> {
        let Some(old) = table.reference_of(action) else { return Some(action) };
        let new = self.fate(WordRole::Reference, old)?;
        Some(match (action.kind(), table.recipe_of(action)) {
            (ActionKind::CallWith(code, _), _) => Action::call_with(code, new),
            (ActionKind::Handler(handler, Operands { second, offset, .. }), Some(Recipe::Swap)) => {
                handler.action(new, second, offset)
            }
            (ActionKind::Handler(handler, Operands { first, offset, .. }), _) => {
                handler.action(first, new, offset)
            }
            _ => Action::constant(new),
        })
    }

    /// `None` if one of its words has died. A case does not show its tokens.
    pub fn case(&self, table: &Table, mut case: Case) -> Option<Case> {
        case.selector = self.fate(WordRole::Selector, case.selector)?;
        case.key = self.fate(WordRole::Key, case.key)?;
        case.second_key = match table.guard {
            Guard::OneWord => case.second_key,
            Guard::SecondKey => self.fate(WordRole::Key, case.second_key)?,
            Guard::SecondSelector => self.fate(WordRole::Selector, case.second_key)?,
        };
        case.action = self.action(table, case.action)?;
        Some(case)
    }
}

/// The words that the engine asked about, and what it was told.
pub type Shown = BTreeMap<(WordRole, u64), Option<u64>>;

pub fn note_coverage(shown: &Shown, extent: Extent) {
    let is_wide = |word: u64| word > u64::from(u32::MAX);
    for (&(role, old), &new) in shown.iter().filter(|&(&(_, old), &new)| new != Some(old)) {
        coverage::note_if(
            extent == Extent::Minor,
            Seen::YoungWord { role, has_died: new.is_none() },
        );
        let Some(new) = new else {
            coverage::note(Seen::Died(role));
            continue;
        };
        let predecessor = shown.get(&(role, new));
        coverage::note_if(predecessor == Some(&Some(old)), Seen::Swapped(role));
        coverage::note_if(predecessor == Some(&None), Seen::TookADeadPlace(role));
        coverage::note_if(is_wide(old) != is_wide(new), Seen::Resized(role, is_wide(new)));
    }
}
