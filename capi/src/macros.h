#ifndef PICACHE_MACROS_H
#define PICACHE_MACROS_H

// The `kind` of a tagged action, which is plain data for an interpreter: a `tag` from 0 to 255 that the
// VM chooses, with any values in `code`, `word` and `offset`. Every family takes it. It is a constant
// expression, so it can label a case of a switch.
//
// Machine code cannot act on a tag, so there and in picache_family_run the action returns its `word`,
// as PICACHE_ACTION_CONSTANT would.
#define PICACHE_ACTION_TAGGED(tag) \
  PICACHE_ACTION_TAGGED_WITH_ROLES(tag, PICACHE_ROLE_PLAIN, PICACHE_ROLE_PLAIN)

// As PICACHE_ACTION_TAGGED, if an operand is one that a collector must mark or move, or that an
// invalidation must find. `first` is the PICACHE_ROLE_* of `code`, and `second` is that of `word`. The
// same tag with other roles is another kind.
#define PICACHE_ACTION_TAGGED_WITH_ROLES(tag, first, second) \
  ((0x800u + (uint32_t)(tag)) | (uint32_t)(first) << 12 | (uint32_t)(second) << 14)

// The steps of a key. PICACHE_KEY_X is the initialiser of a picache_step whose kind is PICACHE_STEP_X,
// which says what it does. An offset may be negative.
//
//     static const picache_step key[] = {PICACHE_KEY_NULL(NIL), PICACHE_KEY_LOAD32(-4)};
#define PICACHE_MAKE_STEP_(kind, a, b, key) {kind, 0, (uint64_t)(a), (uint64_t)(b), (uint64_t)(key)}
#define PICACHE_KEY_ARG(index) PICACHE_MAKE_STEP_(PICACHE_STEP_ARG, index, 0, 0)
#define PICACHE_KEY_IMMEDIATE(mask, tag, key) \
  PICACHE_MAKE_STEP_(PICACHE_STEP_IMMEDIATE, mask, tag, key)
#define PICACHE_KEY_IMMEDIATE_UNLESS(mask, tag, key) \
  PICACHE_MAKE_STEP_(PICACHE_STEP_IMMEDIATE_UNLESS, mask, tag, key)
#define PICACHE_KEY_IMMEDIATE_RANGE(first, last, key) \
  PICACHE_MAKE_STEP_(PICACHE_STEP_IMMEDIATE_RANGE, first, last, key)
#define PICACHE_KEY_NULL(key) PICACHE_MAKE_STEP_(PICACHE_STEP_NULL, 0, 0, key)
#define PICACHE_KEY_MASK(bits) PICACHE_MAKE_STEP_(PICACHE_STEP_MASK, bits, 0, 0)
#define PICACHE_KEY_OFFSET(bytes) PICACHE_MAKE_STEP_(PICACHE_STEP_OFFSET, bytes, 0, 0)
#define PICACHE_KEY_SHIFT_RIGHT(bits) PICACHE_MAKE_STEP_(PICACHE_STEP_SHIFT_RIGHT, bits, 0, 0)
#define PICACHE_KEY_LOAD32(offset) PICACHE_MAKE_STEP_(PICACHE_STEP_LOAD32, offset, 0, 0)
#define PICACHE_KEY_LOAD64(offset) PICACHE_MAKE_STEP_(PICACHE_STEP_LOAD64, offset, 0, 0)
#define PICACHE_KEY_REQUIRE(kind, key) PICACHE_MAKE_STEP_(PICACHE_STEP_REQUIRE, kind, 0, key)

// The ops of a handler. PICACHE_X is the initialiser of a picache_op whose kind is PICACHE_OP_X, which
// says what it does. Each `left`, `right`, `value`, `address`, `code`, `predicate` and `exit` is the
// index of an earlier op.
//
//     static const picache_op ops[] = {PICACHE_ARG(0), PICACHE_LOAD64(0, 16), PICACHE_RETURN(1)};
#define PICACHE_MAKE_OP_(kind, a, b, n) {kind, (uint16_t)(a), (uint16_t)(b), (uint64_t)(n)}

// Values that a handler is given.
#define PICACHE_ARG(index) PICACHE_MAKE_OP_(PICACHE_OP_ARG, 0, 0, index)
#define PICACHE_FIELD_BASE() PICACHE_MAKE_OP_(PICACHE_OP_FIELD_BASE, 0, 0, 0)
#define PICACHE_PINNED(register_number) PICACHE_MAKE_OP_(PICACHE_OP_PINNED, 0, 0, register_number)
#define PICACHE_FIRST(role) PICACHE_MAKE_OP_(PICACHE_OP_FIRST, 0, 0, role)
#define PICACHE_SECOND(role) PICACHE_MAKE_OP_(PICACHE_OP_SECOND, 0, 0, role)
#define PICACHE_OFFSET() PICACHE_MAKE_OP_(PICACHE_OP_OFFSET, 0, 0, 0)
#define PICACHE_CONSTANT(number) PICACHE_MAKE_OP_(PICACHE_OP_CONSTANT, 0, 0, number)

// Arithmetic.
#define PICACHE_ADD(left, right) PICACHE_MAKE_OP_(PICACHE_OP_ADD, left, right, 0)
#define PICACHE_SUBTRACT(left, right) PICACHE_MAKE_OP_(PICACHE_OP_SUBTRACT, left, right, 0)
#define PICACHE_MASK(left, right) PICACHE_MAKE_OP_(PICACHE_OP_MASK, left, right, 0)
#define PICACHE_OR(left, right) PICACHE_MAKE_OP_(PICACHE_OP_OR, left, right, 0)
#define PICACHE_XOR(left, right) PICACHE_MAKE_OP_(PICACHE_OP_XOR, left, right, 0)
#define PICACHE_SHIFT_LEFT(value, bits) PICACHE_MAKE_OP_(PICACHE_OP_SHIFT_LEFT, value, 0, bits)
#define PICACHE_SHIFT_RIGHT(value, bits) PICACHE_MAKE_OP_(PICACHE_OP_SHIFT_RIGHT, value, 0, bits)
#define PICACHE_SHIFT_RIGHT_SIGNED(value, bits) \
  PICACHE_MAKE_OP_(PICACHE_OP_SHIFT_RIGHT_SIGNED, value, 0, bits)

// Loads and stores. An offset may be negative.
#define PICACHE_LOAD8(address, offset) PICACHE_MAKE_OP_(PICACHE_OP_LOAD8, address, 0, offset)
#define PICACHE_LOAD16(address, offset) PICACHE_MAKE_OP_(PICACHE_OP_LOAD16, address, 0, offset)
#define PICACHE_LOAD32(address, offset) PICACHE_MAKE_OP_(PICACHE_OP_LOAD32, address, 0, offset)
#define PICACHE_LOAD64(address, offset) PICACHE_MAKE_OP_(PICACHE_OP_LOAD64, address, 0, offset)
#define PICACHE_LOAD8_SIGNED(address, offset) \
  PICACHE_MAKE_OP_(PICACHE_OP_LOAD8_SIGNED, address, 0, offset)
#define PICACHE_LOAD16_SIGNED(address, offset) \
  PICACHE_MAKE_OP_(PICACHE_OP_LOAD16_SIGNED, address, 0, offset)
#define PICACHE_LOAD32_SIGNED(address, offset) \
  PICACHE_MAKE_OP_(PICACHE_OP_LOAD32_SIGNED, address, 0, offset)
#define PICACHE_STORE8(address, offset, value) \
  PICACHE_MAKE_OP_(PICACHE_OP_STORE8, address, value, offset)
#define PICACHE_STORE16(address, offset, value) \
  PICACHE_MAKE_OP_(PICACHE_OP_STORE16, address, value, offset)
#define PICACHE_STORE32(address, offset, value) \
  PICACHE_MAKE_OP_(PICACHE_OP_STORE32, address, value, offset)
#define PICACHE_STORE64(address, offset, value) \
  PICACHE_MAKE_OP_(PICACHE_OP_STORE64, address, value, offset)

// Predicates and exits.
#define PICACHE_EQUAL(left, right) PICACHE_MAKE_OP_(PICACHE_OP_EQUAL, left, right, 0)
#define PICACHE_NOT_EQUAL(left, right) PICACHE_MAKE_OP_(PICACHE_OP_NOT_EQUAL, left, right, 0)
#define PICACHE_BELOW(left, right) PICACHE_MAKE_OP_(PICACHE_OP_BELOW, left, right, 0)
#define PICACHE_AT_LEAST(left, right) PICACHE_MAKE_OP_(PICACHE_OP_AT_LEAST, left, right, 0)
#define PICACHE_ABOVE(left, right) PICACHE_MAKE_OP_(PICACHE_OP_ABOVE, left, right, 0)
#define PICACHE_AT_MOST(left, right) PICACHE_MAKE_OP_(PICACHE_OP_AT_MOST, left, right, 0)
#define PICACHE_BOTH(left, right) PICACHE_MAKE_OP_(PICACHE_OP_BOTH, left, right, 0)
#define PICACHE_EXIT_IF(predicate, exit) PICACHE_MAKE_OP_(PICACHE_OP_EXIT_IF, predicate, exit, 0)
#define PICACHE_EXIT_WITH_DATA(exit, value) \
  PICACHE_MAKE_OP_(PICACHE_OP_EXIT_WITH_DATA, exit, value, 0)
#define PICACHE_EXIT_WITH_ARG(exit, index, value) \
  PICACHE_MAKE_OP_(PICACHE_OP_EXIT_WITH_ARG, exit, value, index)

// Endings.
#define PICACHE_RETURN(value) PICACHE_MAKE_OP_(PICACHE_OP_RETURN, value, 0, 0)
#define PICACHE_JUMP(code) PICACHE_MAKE_OP_(PICACHE_OP_JUMP, code, 0, 0)
#define PICACHE_SET_DATA(value) PICACHE_MAKE_OP_(PICACHE_OP_SET_DATA, value, 0, 0)
#define PICACHE_SET_ARG(index, value) PICACHE_MAKE_OP_(PICACHE_OP_SET_ARG, value, 0, index)

// The integer registers of the processor that is being compiled for, by the numbers that its
// instructions encode.
#if defined(__x86_64__) || defined(_M_X64)
#define PICACHE_RAX 0
#define PICACHE_RCX 1
#define PICACHE_RDX 2
#define PICACHE_RBX 3
#define PICACHE_RSP 4
#define PICACHE_RBP 5
#define PICACHE_RSI 6
#define PICACHE_RDI 7
#define PICACHE_R8 8
#define PICACHE_R9 9
#define PICACHE_R10 10
#define PICACHE_R11 11
#define PICACHE_R12 12
#define PICACHE_R13 13
#define PICACHE_R14 14
#define PICACHE_R15 15
#elif defined(__aarch64__) || defined(_M_ARM64)
#define PICACHE_X0 0
#define PICACHE_X1 1
#define PICACHE_X2 2
#define PICACHE_X3 3
#define PICACHE_X4 4
#define PICACHE_X5 5
#define PICACHE_X6 6
#define PICACHE_X7 7
#define PICACHE_X8 8
#define PICACHE_X9 9
#define PICACHE_X10 10
#define PICACHE_X11 11
#define PICACHE_X12 12
#define PICACHE_X13 13
#define PICACHE_X14 14
#define PICACHE_X15 15
#define PICACHE_X16 16
#define PICACHE_X17 17
#define PICACHE_X18 18
#define PICACHE_X19 19
#define PICACHE_X20 20
#define PICACHE_X21 21
#define PICACHE_X22 22
#define PICACHE_X23 23
#define PICACHE_X24 24
#define PICACHE_X25 25
#define PICACHE_X26 26
#define PICACHE_X27 27
#define PICACHE_X28 28
#define PICACHE_X29 29
#define PICACHE_X30 30
#endif

#endif  // PICACHE_MACROS_H
