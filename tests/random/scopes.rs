//! Which answers an invalidation names, in the oracle's terms.

use std::rc::Rc;

use picache::{Action, Case, Cause, CodePtr, Scope};

use crate::oracle::{CLASSES, Method, TOKENS, Table};
use crate::vm::{Binding, Handle, Record, Vm};

/// A [`Scope`], or what a retarget or a replace looks for. A key is a receiver's own class.
#[derive(Clone)]
pub enum Answers {
    All,
    Key(usize),
    Selector(usize),
    Pair(usize, usize),
    Target(CodePtr),
    Token(u64),
    Site(Rc<Handle>),
    /// Where the bit for the sum of selector and class is set.
    Matching(u64),
    /// Only a replace names these.
    Exactly(Action),
    /// Only a relocation names these two.
    Reference(u64),
    AnyOf(Vec<Answers>),
}

impl Answers {
    pub fn any(vm: &Vm, table: &Rc<Table>, selector: usize, class: usize) -> Option<Answers> {
        let (method, guard) = (table.method(selector, class), table.guard);
        let either = |own, second: Option<_>| second.filter(|_| vm.dice.one_in(2)).unwrap_or(own);
        let key = either(guard.first(class), guard.second_key(class));
        let selector = either(selector, guard.second_selector(class));
        Some(match vm.dice.below(15) {
            0 => Answers::All,
            1 | 2 => Answers::Key(key),
            3 | 4 => Answers::Selector(selector),
            5 | 6 => Answers::Pair(selector, key),
            7 | 8 => Answers::Target(table.any_code_of(&vm.dice, method.action)?),
            9 | 10 => {
                let own = (0..TOKENS).rfind(|&token| method.depends_on(token));
                Answers::Token(own.unwrap_or(vm.dice.word() % TOKENS))
            }
            11 | 12 => {
                Answers::Site(vm.any_site().filter(|of| Rc::ptr_eq(&of.record.table, table))?)
            }
            _ => Answers::Matching(vm.dice.word() & vm.dice.word()),
        })
    }

    /// Every answer that the site could be given.
    pub fn within_reach_of(record: &Record) -> Answers {
        match record.binding {
            Binding::Class(class) => Answers::Pair(record.selector, class),
            Binding::None | Binding::FirstReceiver => Answers::Selector(record.selector),
        }
    }

    /// Whether it removes this method's answer from the whole family.
    pub fn cover(&self, table: &Table, selector: usize, class: usize, method: Method) -> bool {
        let guard = table.guard;
        let has_key = |key| guard.first(class) == key || guard.second_key(class) == Some(key);
        let has_selector = |own| selector == own || guard.second_selector(class) == Some(own);
        match *self {
            Answers::All => true,
            Answers::Key(key) => has_key(key),
            Answers::Selector(own) => has_selector(own),
            Answers::Pair(own, key) => has_selector(own) && has_key(key),
            Answers::Target(code) => table.codes_of(method.action).contains(&Some(code)),
            Answers::Token(token) => method.depends_on(token),
            Answers::Site(_) => false,
            Answers::Matching(bits) => bits >> ((selector + class) % 64) & 1 == 1,
            Answers::Exactly(action) => method.action == action,
            Answers::Reference(word) => table.reference_of(method.action) == Some(word),
            Answers::AnyOf(ref all) => {
                all.iter().any(|it| it.cover(table, selector, class, method))
            }
        }
    }

    /// The sealed selectors that must keep their method, since it does not remove every answer that
    /// they may have. A site that such a method has bound knows only one of the keys.
    pub fn sealed_after(&self, table: &Table) -> Vec<usize> {
        let covers_all = |selector| {
            (0..CLASSES)
                .all(|class| self.cover(table, selector, class, table.method(selector, class)))
        };
        Vec::from_iter((0..table.selectors()).filter(|&it| table.is_sealed(it) && !covers_all(it)))
    }

    /// Whether it fires a watch that holds the token.
    pub fn name_token(&self, token: u64) -> bool {
        match self {
            Answers::Token(named) => *named == token,
            Answers::AnyOf(all) => all.iter().any(|it| it.name_token(token)),
            _ => matches!(self, Answers::All),
        }
    }

    /// Given that it covers the answer, whether that is only for the guard's second word.
    pub fn need_second_word(&self, table: &Table, selector: usize, class: usize) -> bool {
        let first = table.guard.first(class);
        match *self {
            Answers::Key(key) => key != first,
            Answers::Selector(own) => own != selector,
            Answers::Pair(own, key) => (own, key) != (selector, first),
            _ => false,
        }
    }

    pub fn scope<'a>(
        &'a self,
        table: &Table,
        accept: &'a dyn Fn(&Case) -> bool,
    ) -> (Scope<'a>, Cause) {
        match *self {
            Answers::All => (Scope::all(), Cause::All),
            Answers::Key(key) => (Scope::key(table.key(key)), Cause::Key),
            Answers::Selector(own) => (Scope::selector(table.selector_word(own)), Cause::Selector),
            Answers::Pair(selector, key) => {
                (Scope::pair(table.selector_word(selector), table.key(key)), Cause::Pair)
            }
            Answers::Target(code) => (Scope::target(code), Cause::Target),
            Answers::Token(token) => (Scope::token(table.token_word(token)), Cause::Token),
            Answers::Site(ref handle) => (Scope::site(&handle.site), Cause::Site),
            Answers::Matching(_) => (Scope::matching(accept), Cause::Matching),
            Answers::Exactly(_) | Answers::Reference(_) | Answers::AnyOf(_) => {
                unreachable!("no scope names these")
            }
        }
    }
}
