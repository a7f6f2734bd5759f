//! The handlers that families define, and what every action does, worked out in plain Rust.

use picache::{Action, ActionKind, CodePtr, Handler, Operand, Operands, Program, Role, Value};
use picache_testkit::port::Method as Function;

use crate::oracle::{FIELDS_START, Fields, Table};
use crate::vm::Dice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe {
    /// It touches no memory, so a miss carries it out with no generated code.
    Sum,
    Get,
    /// It leaves the result register alone.
    Set,
    /// It returns what it overwrote, and its two stores overlap.
    Swap,
    /// Its data word may look like code, and is not.
    Forward,
    /// Both operands are code, and it jumps to the second.
    Barrier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    Loads,
    Stores,
    Jumps,
}

impl Recipe {
    pub const ALL: [Recipe; 6] = {
        use Recipe::*;
        [Sum, Get, Set, Swap, Forward, Barrier]
    };

    pub fn program(self) -> Program {
        use Operand::{First, Offset, Second};
        let (new, field, argument) =
            (Program::new(), Value::field_base().plus(Offset), Value::arg(1));
        match self {
            Recipe::Sum => new.returns(argument.shift_right(3).plus(First).mask(Second)),
            Recipe::Get => new.returns(field.load64(0).plus(First)),
            Recipe::Set => new.store64(&field, 0, argument.plus(Second)),
            Recipe::Swap => (new.store64(&field, 0, First).store8(&field, 1, argument))
                .returns(field.load32(4).shift_left(5))
                .role(First, Role::Reference),
            Recipe::Forward => new.set_data(Second).jumps_to(First).role(Second, Role::Reference),
            Recipe::Barrier => (new.store32(&field, 0, argument).set_arg(1, field.load8(2)))
                .jumps_to(Second)
                .role(First, Role::Code),
        }
    }

    pub fn work(self) -> &'static [Work] {
        match self {
            Recipe::Sum => &[],
            Recipe::Get => &[Work::Loads],
            Recipe::Set => &[Work::Stores],
            Recipe::Swap => &[Work::Loads, Work::Stores],
            Recipe::Forward => &[Work::Jumps],
            Recipe::Barrier => &[Work::Loads, Work::Stores, Work::Jumps],
        }
    }

    /// Whether each of the two long operands is code.
    pub fn code_operands(self) -> [bool; 2] {
        [matches!(self, Recipe::Forward | Recipe::Barrier), self == Recipe::Barrier]
    }
}

/// What a call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effect {
    /// `None` if it could be anything.
    pub result: Option<u64>,
    /// The receiver's, afterwards.
    pub fields: Fields,
}

impl Effect {
    pub fn explains(&self, result: u64, fields: Fields) -> bool {
        self.result.is_none_or(|own| own == result) && self.fields == fields
    }
}

fn code_at(address: u64) -> CodePtr {
    (address as *const ()).into()
}

impl Table {
    pub fn recipe_of(&self, action: Action) -> Option<Recipe> {
        let ActionKind::Handler(handler, _) = action.kind() else { return None };
        let known = self.handlers.borrow().iter().find(|it| it.0 == handler).map(|it| it.1);
        Some(known.expect("a handler of this family"))
    }

    pub fn any_handler_action(&self, dice: &Dice) -> Option<Action> {
        let known = self.handlers.borrow();
        let (handler, recipe): (Handler, _) = (!known.is_empty()).then(|| dice.pick(&known))?;
        let [first, second] = recipe.code_operands().map(|is_code| {
            if is_code || dice.one_in(4) { self.any_code(dice).addr() as u64 } else { dice.short() }
        });
        Some(handler.action(first, second, Table::any_field(dice)))
    }

    /// What `Scope::target` finds the action by.
    pub fn codes_of(&self, action: Action) -> [Option<CodePtr>; 2] {
        match (action.kind(), self.recipe_of(action).map(Recipe::code_operands)) {
            (ActionKind::Call(code) | ActionKind::CallWith(code, _), _) => [Some(code), None],
            (ActionKind::Handler(_, Operands { first, second, .. }), Some([one, two])) => {
                [one.then(|| code_at(first)), two.then(|| code_at(second))]
            }
            _ => [None; 2],
        }
    }

    /// The word of the action that a collector may move, if it has one.
    pub fn reference_of(&self, action: Action) -> Option<u64> {
        match (action.kind(), self.recipe_of(action)) {
            (ActionKind::Constant(word) | ActionKind::CallWith(_, word), _) => Some(word),
            (ActionKind::Handler(_, operands), Some(Recipe::Swap)) => Some(operands.first),
            (ActionKind::Handler(_, operands), Some(Recipe::Forward)) => Some(operands.second),
            _ => None,
        }
    }

    /// What a retarget makes of the action, if it finds it.
    pub fn retargeted(&self, action: Action, old: CodePtr, new: CodePtr) -> Option<Action> {
        let is_old = self.codes_of(action).map(|code| code == Some(old));
        let moved = |index: usize, word| if is_old[index] { new.addr() as u64 } else { word };
        is_old.contains(&true).then(|| match action.kind() {
            ActionKind::CallWith(_, data) => Action::call_with(new, data),
            ActionKind::Handler(handler, Operands { first, second, offset }) => {
                handler.action(moved(0, first), moved(1, second), offset)
            }
            _ => Action::call(new),
        })
    }

    /// What a call that takes `action` does to a receiver that has `fields`.
    ///
    /// # Safety
    /// `action` is one of the table's, and its code is alive.
    pub unsafe fn effect_of(
        &self,
        action: Action,
        [receiver, argument]: [u64; 2],
        mut fields: Fields,
    ) -> Effect {
        // SAFETY: every method is a `Function` that reads no memory.
        let jump = |code: CodePtr, word| unsafe { code.cast::<Function>()(receiver, word) };
        let index = |offset: i32| (offset - FIELDS_START) as usize / 8;
        let result = match (action.kind(), self.recipe_of(action)) {
            (ActionKind::Call(code), _) => Some(jump(code, argument)),
            (ActionKind::CallWith(code, data), _) => Some(jump(code, data)),
            (ActionKind::Constant(value), _) => Some(value),
            (ActionKind::Field64(offset), _) => Some(fields[index(offset)]),
            (ActionKind::Field32(offset), _) => {
                Some(fields[index(offset)] >> (offset % 8 * 8) & 0xffff_ffff)
            }
            (ActionKind::Handler(_, Operands { first, second, offset }), Some(recipe)) => {
                let old = fields[index(offset)];
                let (result, new) = match recipe {
                    Recipe::Sum => (Some((argument >> 3).wrapping_add(first) & second), old),
                    Recipe::Get => (Some(old.wrapping_add(first)), old),
                    Recipe::Set => (None, argument.wrapping_add(second)),
                    Recipe::Swap => {
                        (Some(old >> 32 << 5), first & !0xff00 | (argument & 0xff) << 8)
                    }
                    Recipe::Forward => (Some(jump(code_at(first), second)), old),
                    Recipe::Barrier => (
                        Some(jump(code_at(second), old >> 16 & 0xff)),
                        old & !0xffff_ffff | argument & 0xffff_ffff,
                    ),
                };
                fields[index(offset)] = new;
                result
            }
            (other, _) => panic!("{other:?} is new"),
        };
        Effect { result, fields }
    }
}
