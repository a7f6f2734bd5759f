//! Selectors as picache's words, and targets as its actions.

use picache::{Action, ActionKind, Error, Family, Handler, Operand, Operands, Program, Role};

use crate::bytecode::{Access, Selector};
use crate::dispatch::{Routines, Target};
use crate::heap::shapes::{ShapeId, Slot};
use crate::heap::value::{SHAPE, Value, word};

pub fn pack(Selector { access, name, arguments }: Selector) -> u64 {
    u64::from(name) << 16 | u64::from(arguments) << 8 | access as u64
}

pub fn unpack(selector: u64) -> Selector {
    use Access::{Call, Get, Invoke, Set, Super};
    let access = [Get, Set, Call, Invoke, Super][usize::from(selector as u8)];
    Selector { access, name: (selector >> 16) as u32, arguments: (selector >> 8) as u8 }
}

// Which handler an action has. Its second operand says so too, for the interpreter to match on.
const LOAD_OVERFLOW: u64 = 0;
const STORE_INLINE: u64 = 1;
const STORE_OVERFLOW: u64 = 2;
const ADD_INLINE: u64 = 3;
const ADD_OVERFLOW: u64 = 4;

/// Tells a shape from a value among the references that the collector is shown. No value has this
/// bit alone, and a handler's 32-bit store drops it.
pub const IS_SHAPE: u64 = 1 << 48;

pub struct Actions {
    handlers: [Handler; 5],
    pub routines: Routines,
}

impl Actions {
    pub fn new(family: &Family) -> Result<Actions, Error> {
        let (receiver, value) = (picache::Value::field_base(), picache::Value::arg(1));
        let inline = receiver.plus(Operand::Offset);
        let overflow = receiver.load64(word(0)).plus(Operand::Offset);
        let store = |slot| Program::new().store64(slot, 0, &value);
        let add = |slot| {
            let reshape = store(slot).store32(&receiver, SHAPE, Operand::First);
            reshape.role(Operand::First, Role::Reference)
        };
        let handlers = [
            family.handler(&Program::new().returns(overflow.load64(0)))?,
            family.handler(&store(&inline))?,
            family.handler(&store(&overflow))?,
            family.handler(&add(&inline))?,
            family.handler(&add(&overflow))?,
        ];
        Ok(Actions { handlers, routines: Routines::ABSENT })
    }

    pub fn encode(&self, target: Target) -> Action {
        let handle = |kind, first, offset| self.handlers[kind as usize].action(first, kind, offset);
        let code = |address| address as *const ();
        let reference = |shape| IS_SHAPE | u64::from(shape);
        match target {
            Target::Load(Slot::Inline(offset)) => Action::field64(offset),
            Target::Load(Slot::Overflow(offset)) => handle(LOAD_OVERFLOW, 0, offset),
            Target::Store(Slot::Inline(offset)) => handle(STORE_INLINE, 0, offset),
            Target::Store(Slot::Overflow(offset)) => handle(STORE_OVERFLOW, 0, offset),
            Target::Add(Slot::Inline(offset), to) => handle(ADD_INLINE, reference(to), offset),
            Target::Add(Slot::Overflow(offset), to) => handle(ADD_OVERFLOW, reference(to), offset),
            Target::Constant(value) => Action::constant(value.0),
            Target::Interpret(it) => Action::call_with(code(self.routines.interpret), it.0),
            Target::Construct(it) => Action::call_with(code(self.routines.construct), it.0),
            Target::Compiled(entry, Value::NIL) => Action::call(code(entry)),
            Target::Compiled(entry, closure) => Action::call_with(code(entry), closure.0),
            Target::Slow => Action::call(code(self.routines.slow)),
        }
    }

    #[inline(always)]
    pub fn decode(&self, action: Action) -> Target {
        let Routines { interpret, construct, slow } = &self.routines;
        match action.kind() {
            ActionKind::Field64(offset) => Target::Load(Slot::Inline(offset)),
            ActionKind::Handler(_, Operands { first, second, offset }) => match second {
                LOAD_OVERFLOW => Target::Load(Slot::Overflow(offset)),
                STORE_INLINE => Target::Store(Slot::Inline(offset)),
                STORE_OVERFLOW => Target::Store(Slot::Overflow(offset)),
                ADD_INLINE => Target::Add(Slot::Inline(offset), first as ShapeId),
                _ => Target::Add(Slot::Overflow(offset), first as ShapeId),
            },
            ActionKind::Constant(value) => Target::Constant(Value(value)),
            ActionKind::CallWith(code, closure) => match code.addr() {
                code if code == *interpret => Target::Interpret(Value(closure)),
                code if code == *construct => Target::Construct(Value(closure)),
                entry => Target::Compiled(entry, Value(closure)),
            },
            ActionKind::Call(code) if code.addr() != *slow => {
                Target::Compiled(code.addr(), Value::NIL)
            }
            _ => Target::Slow,
        }
    }
}
