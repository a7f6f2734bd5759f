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

pub struct Actions {
    load_overflow: Handler,
    store_inline: Handler,
    store_overflow: Handler,
    /// These two store to a new field, and then store the first operand as the receiver's shape.
    add_inline: Handler,
    add_overflow: Handler,
    pub routines: Routines,
}

impl Actions {
    pub fn new(family: &Family) -> Result<Actions, Error> {
        let receiver = picache::Value::field_base();
        let value = picache::Value::arg(1);
        let inline = receiver.plus(Operand::Offset);
        let overflow = receiver.load64(word(0)).plus(Operand::Offset);
        let store = |slot| Program::new().store64(slot, 0, &value);
        let add = |slot| {
            let reshape = store(slot).store32(&receiver, SHAPE, Operand::First);
            reshape.role(Operand::First, Role::Key)
        };
        Ok(Actions {
            load_overflow: family.handler(&Program::new().returns(overflow.load64(0)))?,
            store_inline: family.handler(&store(&inline))?,
            store_overflow: family.handler(&store(&overflow))?,
            add_inline: family.handler(&add(&inline))?,
            add_overflow: family.handler(&add(&overflow))?,
            routines: Routines::ABSENT,
        })
    }

    pub fn encode(&self, target: Target) -> Action {
        let code = |address| address as *const ();
        let access = |handler, offset| Action::handler(handler).offset(offset);
        match target {
            Target::Load(Slot::Inline(offset)) => Action::field64(offset),
            Target::Load(Slot::Overflow(offset)) => access(self.load_overflow, offset),
            Target::Store(Slot::Inline(offset)) => access(self.store_inline, offset),
            Target::Store(Slot::Overflow(offset)) => access(self.store_overflow, offset),
            Target::Add(Slot::Inline(offset), shape) => {
                access(self.add_inline, offset).first(shape.into())
            }
            Target::Add(Slot::Overflow(offset), shape) => {
                access(self.add_overflow, offset).first(shape.into())
            }
            Target::Constant(value) => Action::constant(value.0),
            Target::Interpret(it) => Action::call_with(code(self.routines.interpret), it.0),
            Target::Construct(it) => Action::call_with(code(self.routines.construct), it.0),
            Target::Compiled(entry, Value::NIL) => Action::call(code(entry)),
            Target::Compiled(entry, closure) => Action::call_with(code(entry), closure.0),
            Target::Slow => Action::call(code(self.routines.slow)),
        }
    }

    /// The interpreter's `access` is a constant, so each instruction tests only for its own kinds.
    #[inline(always)]
    pub fn decode(&self, action: Action, access: Access) -> Target {
        let Routines { interpret, construct, slow } = &self.routines;
        match (access, action.kind()) {
            (Access::Set, ActionKind::Handler(handler, Operands { first, offset, .. })) => {
                if handler == self.store_inline {
                    Target::Store(Slot::Inline(offset))
                } else if handler == self.add_inline {
                    Target::Add(Slot::Inline(offset), first as ShapeId)
                } else if handler == self.store_overflow {
                    Target::Store(Slot::Overflow(offset))
                } else {
                    Target::Add(Slot::Overflow(offset), first as ShapeId)
                }
            }
            (Access::Set, _) => Target::Slow,
            (_, ActionKind::Field64(offset)) => Target::Load(Slot::Inline(offset)),
            (_, ActionKind::Handler(_, it)) => Target::Load(Slot::Overflow(it.offset)),
            (Access::Get, _) => Target::Slow,
            (_, ActionKind::Constant(value)) => Target::Constant(Value(value)),
            (_, ActionKind::CallWith(code, closure)) => match code.addr() {
                code if code == *interpret => Target::Interpret(Value(closure)),
                code if code == *construct => Target::Construct(Value(closure)),
                entry => Target::Compiled(entry, Value(closure)),
            },
            (_, ActionKind::Call(code)) if code.addr() != *slow => {
                Target::Compiled(code.addr(), Value::NIL)
            }
            _ => Target::Slow,
        }
    }
}
