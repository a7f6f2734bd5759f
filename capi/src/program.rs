//! A handler's program, as an array of ops.

use picache::{Operand, Program, Register, Role, Value};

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
// A program built against an older header may pass 22, so a new kind of op must not take it.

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
    /// Another.
    pub b: u16,
    pub n: u64,
}

pub(crate) fn program(ops: &[picache_op]) -> Result<Program> {
    let mut reader = Reader::default();
    for (index, op) in ops.iter().enumerate() {
        let value = reader.read(op).map_err(|it| it.within(format_args!("op {index}")))?;
        reader.values.push(value);
    }
    Ok(reader.program)
}

#[derive(Default)]
struct Reader {
    program: Program,
    /// One for each op so far.
    values: Vec<Option<Value>>,
    roles: [Option<Role>; 2],
    has_stored: bool,
}

impl Reader {
    fn read(&mut self, &picache_op { kind, a, b, n }: &picache_op) -> Result<Option<Value>> {
        let a = || earlier(&self.values, "a", a);
        let b = || earlier(&self.values, "b", b);
        let offset = || narrow("its offset", n as i64);
        let (index, bits) = (|| narrow("its argument's index", n), || narrow("its shift", n));
        Ok(Some(match kind {
            PICACHE_OP_ARG => Value::arg(index()?),
            PICACHE_OP_FIELD_BASE => Value::field_base(),
            PICACHE_OP_PINNED => Value::pinned(Register::new(narrow("its register", n)?)),
            PICACHE_OP_FIRST => self.operand(Operand::First, n)?,
            PICACHE_OP_SECOND => self.operand(Operand::Second, n)?,
            PICACHE_OP_OFFSET => Operand::Offset.into(),
            PICACHE_OP_CONSTANT => n.into(),
            PICACHE_OP_ADD => a()?.plus(b()?),
            PICACHE_OP_MASK => a()?.mask(b()?),
            PICACHE_OP_SHIFT_LEFT => a()?.shift_left(bits()?),
            PICACHE_OP_SHIFT_RIGHT => a()?.shift_right(bits()?),
            // It would seem to see the store, and would not.
            PICACHE_OP_LOAD8..=PICACHE_OP_LOAD64 if self.has_stored => {
                return Err(impossible("a load must come before the first store"));
            }
            PICACHE_OP_LOAD8 => a()?.load8(offset()?),
            PICACHE_OP_LOAD32 => a()?.load32(offset()?),
            PICACHE_OP_LOAD64 => a()?.load64(offset()?),
            _ => {
                let program = std::mem::take(&mut self.program);
                self.program = match kind {
                    PICACHE_OP_STORE8 => program.store8(a()?, offset()?, b()?),
                    PICACHE_OP_STORE32 => program.store32(a()?, offset()?, b()?),
                    PICACHE_OP_STORE64 => program.store64(a()?, offset()?, b()?),
                    PICACHE_OP_RETURN => program.returns(a()?),
                    PICACHE_OP_JUMP => program.jumps_to(a()?),
                    PICACHE_OP_SET_DATA => program.set_data(a()?),
                    PICACHE_OP_SET_ARG => program.set_arg(index()?, a()?),
                    _ => return Err(unknown("kind of op", kind)),
                };
                self.has_stored |= matches!(kind, PICACHE_OP_STORE8..=PICACHE_OP_STORE64);
                return Ok(None);
            }
        }))
    }

    fn operand(&mut self, operand: Operand, role: u64) -> Result<Value> {
        let role = match narrow("its role", role)? {
            // Left unsaid, so that a jump can make it code.
            PICACHE_ROLE_PLAIN => return Ok(operand.into()),
            PICACHE_ROLE_REFERENCE => Role::Reference,
            PICACHE_ROLE_CODE => Role::Code,
            PICACHE_ROLE_KEY => Role::Key,
            other => return Err(unknown("role", other)),
        };
        if *self.roles[usize::from(operand == Operand::Second)].get_or_insert(role) != role {
            return Err(impossible("an earlier op gave the operand another role"));
        }
        self.program = std::mem::take(&mut self.program).role(operand, role);
        Ok(operand.into())
    }
}

fn earlier<'a>(values: &'a [Option<Value>], field: &str, index: u16) -> Result<&'a Value> {
    let refuse = |why| impossible(format_args!("`{field}` is {index}, which {why}"));
    let value = values.get(usize::from(index)).ok_or_else(|| refuse("is not an earlier op"))?;
    value.as_ref().ok_or_else(|| refuse("is an op with no value"))
}

fn impossible(why: impl std::fmt::Display) -> Failure {
    fail(PICACHE_ERROR_INVALID_HANDLER, why)
}
