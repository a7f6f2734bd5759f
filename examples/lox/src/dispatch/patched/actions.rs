//! Selectors as picache's words, and targets as its actions.

use picache::{Action, ActionKind, Error, Family, Handler, Operand, Operands, Program, Role};

use crate::bytecode::{Access, Selector};
use crate::dispatch::{Routines, Target};
use crate::heap::shapes::{IMMEDIATE, ShapeId, Slot};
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
    /// For an inline slot, and for an overflow slot. The index is also the second operand, which only
    /// the interpreter reads.
    store: [Handler; 2],
    add: [Handler; 2],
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
            reshape.role(Operand::First, Role::Key)
        };
        Ok(Actions {
            load_overflow: family.handler(&Program::new().returns(overflow.load64(0)))?,
            store: [family.handler(&store(&inline))?, family.handler(&store(&overflow))?],
            add: [family.handler(&add(&inline))?, family.handler(&add(&overflow))?],
            routines: Routines::ABSENT,
        })
    }

    pub fn encode(&self, target: Target) -> Action {
        let code = |address| address as *const ();
        let write = |[inline, overflow]: [Handler; 2], slot, first| match slot {
            Slot::Inline(offset) => inline.action(first, 0, offset),
            Slot::Overflow(offset) => overflow.action(first, 1, offset),
        };
        match target {
            Target::Load(Slot::Inline(offset)) => Action::field64(offset),
            Target::Load(Slot::Overflow(offset)) => self.load_overflow.action(0, 0, offset),
            Target::Store(slot) => write(self.store, slot, IMMEDIATE.into()),
            Target::Add(slot, shape) => write(self.add, slot, shape.into()),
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
            (Access::Set, ActionKind::Handler(_, Operands { first, second, offset })) => {
                let slot = if second == 0 { Slot::Inline(offset) } else { Slot::Overflow(offset) };
                match first as ShapeId {
                    IMMEDIATE => Target::Store(slot),
                    next => Target::Add(slot, next),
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
