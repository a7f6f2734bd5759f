//! Converts a handler's program from an array of ops, as C writes it, to a `Program`.

use picache::{Operand, Program, Register, Role, Value};

use crate::number::narrow;
use crate::status::*;

/// The most ops in one handler.
pub const PICACHE_MAX_OPS: usize = 64;

/// A number. The default, but for an operand that the handler jumps to.
pub const PICACHE_ROLE_PLAIN: u32 = 0;
/// It may refer to an object, which a collector must keep alive.
pub const PICACHE_ROLE_REFERENCE: u32 = 1;
/// The address of code, which PICACHE_SCOPE_TARGET and picache_family_retarget find.
pub const PICACHE_ROLE_CODE: u32 = 2;
/// A key, such as the shape after a transition. picache_family_relocate shows it as PICACHE_WORD_KEY.
pub const PICACHE_ROLE_KEY: u32 = 3;

/// The integer argument at index `n`, as the call passed it.
pub const PICACHE_OP_ARG: u32 = 1;
/// The family's field base.
pub const PICACHE_OP_FIELD_BASE: u32 = 2;
/// What the caller has in register `n`, which is not scratch: a thread or a card table, say.
pub const PICACHE_OP_PINNED: u32 = 3;
/// The action's first operand, `code`. `n` is its PICACHE_ROLE_*, even if no op uses the value.
pub const PICACHE_OP_FIRST: u32 = 4;
/// The action's second operand, `word`, likewise.
pub const PICACHE_OP_SECOND: u32 = 5;
/// The action's `offset`, sign-extended.
pub const PICACHE_OP_OFFSET: u32 = 6;
/// `n`. No invalidation finds it, so if it is code, that must last as long as the family.
pub const PICACHE_OP_CONSTANT: u32 = 7;
/// `a + b`, wrapping.
pub const PICACHE_OP_ADD: u32 = 8;
/// `a & b`.
pub const PICACHE_OP_MASK: u32 = 9;
/// `a << n`, for `n` below 64.
pub const PICACHE_OP_SHIFT_LEFT: u32 = 10;
/// `a >> n` likewise, filling with zeros.
pub const PICACHE_OP_SHIFT_RIGHT: u32 = 11;
/// The byte at `a + n`, zero-extended. `n` is an int32_t, sign-extended.
pub const PICACHE_OP_LOAD8: u32 = 12;
/// 32 bits likewise.
pub const PICACHE_OP_LOAD32: u32 = 13;
/// 64 bits likewise.
pub const PICACHE_OP_LOAD64: u32 = 14;
/// Stores the low byte of `b` at `a + n`, with `n` as for a load. This op and those below have no
/// value.
pub const PICACHE_OP_STORE8: u32 = 15;
/// Stores the low 32 bits likewise.
pub const PICACHE_OP_STORE32: u32 = 16;
/// Stores 64 bits likewise.
pub const PICACHE_OP_STORE64: u32 = 17;
/// The handler ends by returning `a`.
pub const PICACHE_OP_RETURN: u32 = 18;
/// The handler ends by jumping to `a`, which then returns to the caller.
pub const PICACHE_OP_JUMP: u32 = 19;
/// The code that it jumps to gets `a` as the convention's data word.
pub const PICACHE_OP_SET_DATA: u32 = 20;
/// The code that it jumps to gets `a` as its integer argument at index `n`.
pub const PICACHE_OP_SET_ARG: u32 = 21;
// Older headers call 22 PICACHE_OP_ACQUIRE. It is refused, and a new kind of op must not take it.

/// One op of a handler. Its layout is final, and fields that its kind does not use are ignored.
///
/// Values have 64 bits. Equal ones are computed once, and unused ones never. Every load comes
/// after those of the key and before the first store, and other threads see the stores in order.
/// With neither PICACHE_OP_RETURN nor PICACHE_OP_JUMP, a handler returns and leaves the result
/// register alone.
#[repr(C)]
pub struct picache_op {
    /// One of PICACHE_OP_*.
    pub kind: u32,
    /// The index of an earlier op, which stands for its value.
    pub a: u16,
    /// The index of a second earlier op, for a kind that takes two values.
    pub b: u16,
    pub n: u64,
}

/// Converts a caller's ops to a program. The message of an error starts with the index of its op.
pub(crate) fn convert_program(ops: &[picache_op]) -> Result<Program> {
    let mut reader = Reader::default();
    for (index, op) in ops.iter().enumerate() {
        reader.read(op).map_err(|failure| failure.within(format_args!("op {index}")))?;
    }
    Ok(reader.program)
}

/// The state of a conversion, after some of the ops have been read.
#[derive(Default)]
struct Reader {
    /// The program so far. Its methods take it by value, so each change takes it out and puts it back.
    program: Program,
    /// The value of each op so far, by index. It is `None` for an op that has no value, such as a store.
    values: Vec<Option<Value>>,
    /// The role that an op has given to the first operand, if any has.
    first_role: Option<Role>,
    /// The role that an op has given to the second operand, if any has.
    second_role: Option<Role>,
    /// Whether any op so far is a store, after which loads are refused.
    has_stored: bool,
}

impl Reader {
    /// Reads the next op.
    fn read(&mut self, op: &picache_op) -> Result<()> {
        let has_value = matches!(op.kind, PICACHE_OP_ARG..=PICACHE_OP_LOAD64);
        if has_value {
            let value = self.read_value(op)?;
            self.values.push(Some(value));
        } else {
            self.read_effect(op)?;
            self.values.push(None);
        }
        Ok(())
    }

    /// Converts an op that computes a value.
    fn read_value(&mut self, op: &picache_op) -> Result<Value> {
        // A handler makes all its loads before its stores. A load that is written after a store would
        // seem to see that store, and would not.
        let is_load = matches!(op.kind, PICACHE_OP_LOAD8..=PICACHE_OP_LOAD64);
        if is_load && self.has_stored {
            return Err(invalid_handler("a load must come before the first store"));
        }
        Ok(match op.kind {
            PICACHE_OP_ARG => Value::arg(narrow("its argument's index", op.n)?),
            PICACHE_OP_FIELD_BASE => Value::field_base(),
            PICACHE_OP_PINNED => Value::pinned(Register::new(narrow("its register", op.n)?)),
            PICACHE_OP_FIRST => self.read_operand(Operand::First, op.n)?,
            PICACHE_OP_SECOND => self.read_operand(Operand::Second, op.n)?,
            PICACHE_OP_OFFSET => Operand::Offset.into(),
            PICACHE_OP_CONSTANT => op.n.into(),
            PICACHE_OP_ADD => self.a(op)?.plus(self.b(op)?),
            PICACHE_OP_MASK => self.a(op)?.mask(self.b(op)?),
            PICACHE_OP_SHIFT_LEFT => self.a(op)?.shift_left(narrow("its shift", op.n)?),
            PICACHE_OP_SHIFT_RIGHT => self.a(op)?.shift_right(narrow("its shift", op.n)?),
            PICACHE_OP_LOAD8 => self.a(op)?.load8(offset(op)?),
            PICACHE_OP_LOAD32 => self.a(op)?.load32(offset(op)?),
            PICACHE_OP_LOAD64 => self.a(op)?.load64(offset(op)?),
            other => return Err(unknown("kind of op", other)),
        })
    }

    /// Adds to the program an op that has no value: a store, an ending, or the setting of a register.
    fn read_effect(&mut self, op: &picache_op) -> Result<()> {
        let program = std::mem::take(&mut self.program);
        self.program = match op.kind {
            PICACHE_OP_STORE8 => program.store8(self.a(op)?, offset(op)?, self.b(op)?),
            PICACHE_OP_STORE32 => program.store32(self.a(op)?, offset(op)?, self.b(op)?),
            PICACHE_OP_STORE64 => program.store64(self.a(op)?, offset(op)?, self.b(op)?),
            PICACHE_OP_RETURN => program.returns(self.a(op)?),
            PICACHE_OP_JUMP => program.jumps_to(self.a(op)?),
            PICACHE_OP_SET_DATA => program.set_data(self.a(op)?),
            PICACHE_OP_SET_ARG => {
                program.set_arg(narrow("its argument's index", op.n)?, self.a(op)?)
            }
            other => return Err(unknown("kind of op", other)),
        };
        if matches!(op.kind, PICACHE_OP_STORE8..=PICACHE_OP_STORE64) {
            self.has_stored = true;
        }
        Ok(())
    }

    /// Converts an op that names the first or second operand, and records the role that it gives it.
    fn read_operand(&mut self, operand: Operand, role: u64) -> Result<Value> {
        let role = match narrow("its role", role)? {
            // The default role is not recorded, so that a jump to the operand can still make it code.
            PICACHE_ROLE_PLAIN => return Ok(operand.into()),
            PICACHE_ROLE_REFERENCE => Role::Reference,
            PICACHE_ROLE_CODE => Role::Code,
            PICACHE_ROLE_KEY => Role::Key,
            other => return Err(unknown("role", other)),
        };
        let recorded =
            if operand == Operand::First { &mut self.first_role } else { &mut self.second_role };
        if recorded.is_some_and(|earlier| earlier != role) {
            return Err(invalid_handler("an earlier op gave the operand another role"));
        }
        *recorded = Some(role);
        self.program = std::mem::take(&mut self.program).role(operand, role);
        Ok(operand.into())
    }

    /// The value that the op's field `a` refers to.
    fn a(&self, op: &picache_op) -> Result<&Value> {
        self.earlier_value("a", op.a)
    }

    /// The value that the op's field `b` refers to.
    fn b(&self, op: &picache_op) -> Result<&Value> {
        self.earlier_value("b", op.b)
    }

    /// The value of the earlier op at `index`. `field` is where the index came from, for the message.
    fn earlier_value(&self, field: &str, index: u16) -> Result<&Value> {
        let problem = match self.values.get(usize::from(index)) {
            Some(Some(value)) => return Ok(value),
            Some(None) => "is an op with no value",
            None => "is not an earlier op",
        };
        Err(invalid_handler(format_args!("`{field}` is {index}, which {problem}")))
    }
}

/// The offset of a load or a store, which is the op's `n` as a signed number.
fn offset(op: &picache_op) -> Result<i32> {
    narrow("its offset", op.n as i64)
}

/// Fails with PICACHE_ERROR_INVALID_HANDLER.
fn invalid_handler(why: impl std::fmt::Display) -> Failure {
    fail(PICACHE_ERROR_INVALID_HANDLER, why)
}
