//! Converts a handler's program from an array of ops, as C writes it, to a `Program`.

use picache::{Exit, Operand, Predicate, Program, Register, Role, Value};

use crate::number::narrow;
use crate::op::*;
use crate::status::*;

/// Converts a caller's ops to a program. The message of an error starts with the index of its op.
pub(crate) fn convert_program(ops: &[picache_op]) -> Result<Program> {
    let mut reader = Reader::default();
    for (index, op) in ops.iter().enumerate() {
        reader.read(op).map_err(|failure| failure.within(format_args!("op {index}")))?;
    }
    Ok(reader.program)
}

/// What an op stands for, when a later one refers to it.
enum Meaning {
    Value(Value),
    Predicate(Predicate),
    Exit(Exit),
    /// The op has been added to the program, as a store is, and no other may refer to it.
    Nothing,
}

/// The state of a conversion, after some of the ops have been read.
#[derive(Default)]
struct Reader {
    /// The program so far. Its methods take it by value, so each change takes it out and puts it back.
    program: Program,
    /// What each op so far stands for, by index.
    meanings: Vec<Meaning>,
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
        let meaning = match op.kind {
            PICACHE_OP_ARG..=PICACHE_OP_SHIFT_RIGHT
            | PICACHE_OP_SUBTRACT..=PICACHE_OP_SHIFT_RIGHT_SIGNED => {
                Meaning::Value(self.read_value(op)?)
            }
            PICACHE_OP_LOAD8..=PICACHE_OP_LOAD64 | PICACHE_OP_LOAD16..=PICACHE_OP_LOAD32_SIGNED => {
                Meaning::Value(self.read_load(op)?)
            }
            PICACHE_OP_EQUAL..=PICACHE_OP_BOTH => Meaning::Predicate(self.read_predicate(op)?),
            PICACHE_OP_EXIT_WITH_DATA => Meaning::Exit(self.exit("a", op.a)?.set_data(self.b(op)?)),
            PICACHE_OP_EXIT_WITH_ARG => {
                let index = narrow("its argument's index", op.n)?;
                Meaning::Exit(self.exit("a", op.a)?.set_arg(index, self.b(op)?))
            }
            _ => {
                self.read_effect(op)?;
                Meaning::Nothing
            }
        };
        self.meanings.push(meaning);
        Ok(())
    }

    /// Converts an op that computes a value, and is not a load.
    fn read_value(&mut self, op: &picache_op) -> Result<Value> {
        let bits = || narrow("its shift", op.n);
        Ok(match op.kind {
            PICACHE_OP_ARG => Value::arg(narrow("its argument's index", op.n)?),
            PICACHE_OP_FIELD_BASE => Value::field_base(),
            PICACHE_OP_PINNED => Value::pinned(Register::new(narrow("its register", op.n)?)),
            PICACHE_OP_FIRST => self.read_operand(Operand::First, op.n)?,
            PICACHE_OP_SECOND => self.read_operand(Operand::Second, op.n)?,
            PICACHE_OP_OFFSET => Operand::Offset.into(),
            PICACHE_OP_CONSTANT => op.n.into(),
            PICACHE_OP_ADD => self.a(op)?.plus(self.b(op)?),
            PICACHE_OP_SUBTRACT => self.a(op)?.minus(self.b(op)?),
            PICACHE_OP_MASK => self.a(op)?.mask(self.b(op)?),
            PICACHE_OP_OR => self.a(op)?.or(self.b(op)?),
            PICACHE_OP_XOR => self.a(op)?.xor(self.b(op)?),
            PICACHE_OP_SHIFT_LEFT => self.a(op)?.shift_left(bits()?),
            PICACHE_OP_SHIFT_RIGHT => self.a(op)?.shift_right(bits()?),
            PICACHE_OP_SHIFT_RIGHT_SIGNED => self.a(op)?.shift_right_signed(bits()?),
            other => return Err(unknown("kind of op", other)),
        })
    }

    fn read_load(&self, op: &picache_op) -> Result<Value> {
        // A handler makes all its loads before its stores. A load that is written after a store would
        // seem to see that store, and would not.
        if self.has_stored {
            return Err(invalid_handler("a load must come before the first store"));
        }
        let load = match op.kind {
            PICACHE_OP_LOAD8 => Value::load8,
            PICACHE_OP_LOAD16 => Value::load16,
            PICACHE_OP_LOAD32 => Value::load32,
            PICACHE_OP_LOAD64 => Value::load64,
            PICACHE_OP_LOAD8_SIGNED => Value::load8_signed,
            PICACHE_OP_LOAD16_SIGNED => Value::load16_signed,
            PICACHE_OP_LOAD32_SIGNED => Value::load32_signed,
            other => return Err(unknown("kind of op", other)),
        };
        Ok(load(self.a(op)?, offset(op)?))
    }

    fn read_predicate(&self, op: &picache_op) -> Result<Predicate> {
        Ok(match op.kind {
            PICACHE_OP_EQUAL => self.a(op)?.equals(self.b(op)?),
            PICACHE_OP_NOT_EQUAL => self.a(op)?.differs_from(self.b(op)?),
            PICACHE_OP_BELOW => self.a(op)?.is_below(self.b(op)?),
            PICACHE_OP_AT_LEAST => self.a(op)?.is_at_least(self.b(op)?),
            PICACHE_OP_ABOVE => self.a(op)?.is_above(self.b(op)?),
            PICACHE_OP_AT_MOST => self.a(op)?.is_at_most(self.b(op)?),
            PICACHE_OP_BOTH => self.predicate("a", op.a)?.and(self.predicate("b", op.b)?),
            other => return Err(unknown("kind of op", other)),
        })
    }

    /// Adds to the program an op that stands for nothing: a store, an exit, an ending, or the setting
    /// of a register.
    fn read_effect(&mut self, op: &picache_op) -> Result<()> {
        let program = std::mem::take(&mut self.program);
        self.program = match op.kind {
            PICACHE_OP_STORE8 => program.store8(self.a(op)?, offset(op)?, self.b(op)?),
            PICACHE_OP_STORE16 => program.store16(self.a(op)?, offset(op)?, self.b(op)?),
            PICACHE_OP_STORE32 => program.store32(self.a(op)?, offset(op)?, self.b(op)?),
            PICACHE_OP_STORE64 => program.store64(self.a(op)?, offset(op)?, self.b(op)?),
            PICACHE_OP_EXIT_IF => {
                program.exit_if(self.predicate("a", op.a)?, self.exit("b", op.b)?)
            }
            PICACHE_OP_RETURN => program.returns(self.a(op)?),
            PICACHE_OP_JUMP => program.jumps_to(self.a(op)?),
            PICACHE_OP_SET_DATA => program.set_data(self.a(op)?),
            PICACHE_OP_SET_ARG => {
                program.set_arg(narrow("its argument's index", op.n)?, self.a(op)?)
            }
            other => return Err(unknown("kind of op", other)),
        };
        if matches!(op.kind, PICACHE_OP_STORE8..=PICACHE_OP_STORE64 | PICACHE_OP_STORE16) {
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
        self.value("a", op.a)
    }

    /// The value that the op's field `b` refers to.
    fn b(&self, op: &picache_op) -> Result<&Value> {
        self.value("b", op.b)
    }

    /// The value of the earlier op at `index`. `field` is where the index came from, for the message.
    fn value(&self, field: &str, index: u16) -> Result<&Value> {
        match self.earlier(field, index)? {
            Meaning::Value(value) => Ok(value),
            _ => Err(bad_reference(field, index, "is an op with no value")),
        }
    }

    /// As [`value`](Self::value), for a predicate.
    fn predicate(&self, field: &str, index: u16) -> Result<Predicate> {
        match self.earlier(field, index)? {
            Meaning::Predicate(predicate) => Ok(predicate.clone()),
            _ => Err(bad_reference(field, index, "is not a predicate")),
        }
    }

    /// As [`value`](Self::value), for an exit. A value stands for an exit to that address.
    fn exit(&self, field: &str, index: u16) -> Result<Exit> {
        match self.earlier(field, index)? {
            Meaning::Exit(exit) => Ok(exit.clone()),
            Meaning::Value(code) => Ok(Exit::to(code)),
            _ => Err(bad_reference(field, index, "is neither an exit nor a value")),
        }
    }

    fn earlier(&self, field: &str, index: u16) -> Result<&Meaning> {
        let meaning = self.meanings.get(usize::from(index));
        meaning.ok_or_else(|| bad_reference(field, index, "is not an earlier op"))
    }
}

/// Fails because an op's `field` has the `index` of an op that it cannot use.
fn bad_reference(field: &str, index: u16, problem: &str) -> Failure {
    invalid_handler(format_args!("`{field}` is {index}, which {problem}"))
}

/// The offset of a load or a store, which is the op's `n` as a signed number.
fn offset(op: &picache_op) -> Result<i32> {
    narrow("its offset", op.n as i64)
}

/// Fails with PICACHE_ERROR_INVALID_HANDLER.
fn invalid_handler(why: impl std::fmt::Display) -> Failure {
    fail(PICACHE_ERROR_INVALID_HANDLER, why)
}
