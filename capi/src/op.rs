//! The ops in which C writes a handler's program.

/// The most ops in one handler.
pub const PICACHE_MAX_OPS: usize = 64;

/// A number. The default, but for an operand that the handler or an exit jumps to.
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
/// Stores the low byte of `b` at `a + n`, with `n` as for a load. This op and the next six have no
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
/// `a - b`, wrapping.
pub const PICACHE_OP_SUBTRACT: u32 = 23;
/// `a | b`.
pub const PICACHE_OP_OR: u32 = 24;
/// `a ^ b`.
pub const PICACHE_OP_XOR: u32 = 25;
/// As PICACHE_OP_SHIFT_RIGHT, but filling with copies of the top bit.
pub const PICACHE_OP_SHIFT_RIGHT_SIGNED: u32 = 26;
/// As PICACHE_OP_LOAD8, for 16 bits.
pub const PICACHE_OP_LOAD16: u32 = 27;
/// As PICACHE_OP_LOAD8, but sign-extended.
pub const PICACHE_OP_LOAD8_SIGNED: u32 = 28;
/// 16 bits likewise.
pub const PICACHE_OP_LOAD16_SIGNED: u32 = 29;
/// 32 bits likewise.
pub const PICACHE_OP_LOAD32_SIGNED: u32 = 30;
/// As PICACHE_OP_STORE8, for the low 16 bits.
pub const PICACHE_OP_STORE16: u32 = 31;
/// The predicate `a == b`. A predicate is not a value, and serves only as the test of an exit.
pub const PICACHE_OP_EQUAL: u32 = 32;
/// The predicate `a != b`.
pub const PICACHE_OP_NOT_EQUAL: u32 = 33;
/// The predicate `a < b`. This and the next three are unsigned.
pub const PICACHE_OP_BELOW: u32 = 34;
/// The predicate `a >= b`.
pub const PICACHE_OP_AT_LEAST: u32 = 35;
/// The predicate `a > b`.
pub const PICACHE_OP_ABOVE: u32 = 36;
/// The predicate `a <= b`.
pub const PICACHE_OP_AT_MOST: u32 = 37;
/// The predicate `a && b`, of two predicates. `b` makes its loads only if `a` holds. If the exit is
/// not taken, and a later op needs one of those, it loads again.
pub const PICACHE_OP_BOTH: u32 = 38;
/// If the predicate `a` holds, the handler makes the stores before this op and leaves by the exit `b`.
/// It then makes no load that only later ops need. An exit is the address of code, which then returns
/// to the caller, or else one of the next two ops. Taking one is not a miss.
pub const PICACHE_OP_EXIT_IF: u32 = 39;
/// The exit `a`, whose code also gets `b` as the convention's data word.
pub const PICACHE_OP_EXIT_WITH_DATA: u32 = 40;
/// The exit `a`, whose code also gets `b` as its integer argument at index `n`.
pub const PICACHE_OP_EXIT_WITH_ARG: u32 = 41;

/// One op of a handler. Its layout is final, and fields that its kind does not use are ignored. Write
/// one with a macro, such as PICACHE_STORE64(3, 0, 4).
///
/// Values have 64 bits. Each is computed when a test, a store or the ending first needs it, and is
/// then kept, except as PICACHE_OP_BOTH says.
/// Every load comes after those of the key and of earlier exits, and before the first store. Other
/// threads see the stores in order.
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
