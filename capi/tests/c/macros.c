// The macros for tags, steps, ops and registers, in constant expressions. It is C99, C11 and C++17.
#include "check.h"

// Each macro, and then the fields that it must give.
static const picache_step steps[][2] = {
    {PICACHE_KEY_ARG(1), {PICACHE_STEP_ARG, 0, 1, 0, 0}},
    {PICACHE_KEY_IMMEDIATE(1, 2, 3), {PICACHE_STEP_IMMEDIATE, 0, 1, 2, 3}},
    {PICACHE_KEY_IMMEDIATE_UNLESS(1, 2, 3), {PICACHE_STEP_IMMEDIATE_UNLESS, 0, 1, 2, 3}},
    {PICACHE_KEY_IMMEDIATE_RANGE(1, 2, 3), {PICACHE_STEP_IMMEDIATE_RANGE, 0, 1, 2, 3}},
    {PICACHE_KEY_NULL(1), {PICACHE_STEP_NULL, 0, 0, 0, 1}},
    {PICACHE_KEY_MASK(1), {PICACHE_STEP_MASK, 0, 1, 0, 0}},
    {PICACHE_KEY_OFFSET(-8), {PICACHE_STEP_OFFSET, 0, UINT64_MAX - 7, 0, 0}},
    {PICACHE_KEY_SHIFT_RIGHT(1), {PICACHE_STEP_SHIFT_RIGHT, 0, 1, 0, 0}},
    {PICACHE_KEY_LOAD32(-8), {PICACHE_STEP_LOAD32, 0, UINT64_MAX - 7, 0, 0}},
    {PICACHE_KEY_LOAD64(-8), {PICACHE_STEP_LOAD64, 0, UINT64_MAX - 7, 0, 0}},
    {PICACHE_KEY_REQUIRE(1, 2), {PICACHE_STEP_REQUIRE, 0, 1, 0, 2}},
};

static const picache_op ops[][2] = {
    {PICACHE_ARG(1), {PICACHE_OP_ARG, 0, 0, 1}},
    {PICACHE_FIELD_BASE(), {PICACHE_OP_FIELD_BASE, 0, 0, 0}},
    {PICACHE_PINNED(1), {PICACHE_OP_PINNED, 0, 0, 1}},
    {PICACHE_FIRST(1), {PICACHE_OP_FIRST, 0, 0, 1}},
    {PICACHE_SECOND(1), {PICACHE_OP_SECOND, 0, 0, 1}},
    {PICACHE_OFFSET(), {PICACHE_OP_OFFSET, 0, 0, 0}},
    {PICACHE_CONSTANT(1), {PICACHE_OP_CONSTANT, 0, 0, 1}},
    {PICACHE_ADD(1, 2), {PICACHE_OP_ADD, 1, 2, 0}},
    {PICACHE_SUBTRACT(1, 2), {PICACHE_OP_SUBTRACT, 1, 2, 0}},
    {PICACHE_MASK(1, 2), {PICACHE_OP_MASK, 1, 2, 0}},
    {PICACHE_OR(1, 2), {PICACHE_OP_OR, 1, 2, 0}},
    {PICACHE_XOR(1, 2), {PICACHE_OP_XOR, 1, 2, 0}},
    {PICACHE_SHIFT_LEFT(1, 2), {PICACHE_OP_SHIFT_LEFT, 1, 0, 2}},
    {PICACHE_SHIFT_RIGHT(1, 2), {PICACHE_OP_SHIFT_RIGHT, 1, 0, 2}},
    {PICACHE_SHIFT_RIGHT_SIGNED(1, 2), {PICACHE_OP_SHIFT_RIGHT_SIGNED, 1, 0, 2}},
    {PICACHE_LOAD8(1, -8), {PICACHE_OP_LOAD8, 1, 0, UINT64_MAX - 7}},
    {PICACHE_LOAD16(1, -8), {PICACHE_OP_LOAD16, 1, 0, UINT64_MAX - 7}},
    {PICACHE_LOAD32(1, -8), {PICACHE_OP_LOAD32, 1, 0, UINT64_MAX - 7}},
    {PICACHE_LOAD64(1, -8), {PICACHE_OP_LOAD64, 1, 0, UINT64_MAX - 7}},
    {PICACHE_LOAD8_SIGNED(1, -8), {PICACHE_OP_LOAD8_SIGNED, 1, 0, UINT64_MAX - 7}},
    {PICACHE_LOAD16_SIGNED(1, -8), {PICACHE_OP_LOAD16_SIGNED, 1, 0, UINT64_MAX - 7}},
    {PICACHE_LOAD32_SIGNED(1, -8), {PICACHE_OP_LOAD32_SIGNED, 1, 0, UINT64_MAX - 7}},
    {PICACHE_STORE8(1, -8, 3), {PICACHE_OP_STORE8, 1, 3, UINT64_MAX - 7}},
    {PICACHE_STORE16(1, -8, 3), {PICACHE_OP_STORE16, 1, 3, UINT64_MAX - 7}},
    {PICACHE_STORE32(1, -8, 3), {PICACHE_OP_STORE32, 1, 3, UINT64_MAX - 7}},
    {PICACHE_STORE64(1, -8, 3), {PICACHE_OP_STORE64, 1, 3, UINT64_MAX - 7}},
    {PICACHE_EQUAL(1, 2), {PICACHE_OP_EQUAL, 1, 2, 0}},
    {PICACHE_NOT_EQUAL(1, 2), {PICACHE_OP_NOT_EQUAL, 1, 2, 0}},
    {PICACHE_BELOW(1, 2), {PICACHE_OP_BELOW, 1, 2, 0}},
    {PICACHE_AT_LEAST(1, 2), {PICACHE_OP_AT_LEAST, 1, 2, 0}},
    {PICACHE_ABOVE(1, 2), {PICACHE_OP_ABOVE, 1, 2, 0}},
    {PICACHE_AT_MOST(1, 2), {PICACHE_OP_AT_MOST, 1, 2, 0}},
    {PICACHE_BOTH(1, 2), {PICACHE_OP_BOTH, 1, 2, 0}},
    {PICACHE_EXIT_IF(1, 2), {PICACHE_OP_EXIT_IF, 1, 2, 0}},
    {PICACHE_EXIT_WITH_DATA(1, 2), {PICACHE_OP_EXIT_WITH_DATA, 1, 2, 0}},
    {PICACHE_EXIT_WITH_ARG(1, 2, 3), {PICACHE_OP_EXIT_WITH_ARG, 1, 3, 2}},
    {PICACHE_RETURN(1), {PICACHE_OP_RETURN, 1, 0, 0}},
    {PICACHE_JUMP(1), {PICACHE_OP_JUMP, 1, 0, 0}},
    {PICACHE_SET_DATA(1), {PICACHE_OP_SET_DATA, 1, 0, 0}},
    {PICACHE_SET_ARG(1, 2), {PICACHE_OP_SET_ARG, 2, 0, 1}},
};

// The registers in the order of their numbers.
#ifdef __x86_64__
static const uint8_t registers[] = {
    PICACHE_RAX, PICACHE_RCX, PICACHE_RDX, PICACHE_RBX, PICACHE_RSP, PICACHE_RBP, PICACHE_RSI, PICACHE_RDI,
    PICACHE_R8,  PICACHE_R9,  PICACHE_R10, PICACHE_R11, PICACHE_R12, PICACHE_R13, PICACHE_R14, PICACHE_R15,
};
#elif defined(__aarch64__)
static const uint8_t registers[] = {
    PICACHE_X0,  PICACHE_X1,  PICACHE_X2,  PICACHE_X3,  PICACHE_X4,  PICACHE_X5,  PICACHE_X6,  PICACHE_X7,
    PICACHE_X8,  PICACHE_X9,  PICACHE_X10, PICACHE_X11, PICACHE_X12, PICACHE_X13, PICACHE_X14, PICACHE_X15,
    PICACHE_X16, PICACHE_X17, PICACHE_X18, PICACHE_X19, PICACHE_X20, PICACHE_X21, PICACHE_X22, PICACHE_X23,
    PICACHE_X24, PICACHE_X25, PICACHE_X26, PICACHE_X27, PICACHE_X28, PICACHE_X29, PICACHE_X30,
};
#endif

// C++ refuses to narrow a variable between braces, so each macro must convert its arguments.
static void arguments_may_be_variables(int offset, size_t index) {
    picache_step step = PICACHE_KEY_LOAD32(offset);
    picache_op op = PICACHE_STORE64(index, offset, index + 1);
    CHECK((int64_t)step.a == offset);
    CHECK(op.a == index && op.b == index + 1 && (int64_t)op.n == offset);
}

static int tag_of(uint32_t kind) {
    switch (kind) {
    case PICACHE_ACTION_TAGGED(0): return 0;
    case PICACHE_ACTION_TAGGED_WITH_ROLES(255, PICACHE_ROLE_REFERENCE, PICACHE_ROLE_CODE): return 255;
    default: return -1;
    }
}

int main(void) {
    // These numbers are compiled into programs, so they can never change.
    CHECK(tag_of(0x800) == 0 && tag_of(0x98ff) == 255 && tag_of(PICACHE_ACTION_CALL) == -1);
    for (size_t i = 0; i < LEN(steps); i++) CHECK(!memcmp(&steps[i][0], &steps[i][1], sizeof(picache_step)));
    for (size_t i = 0; i < LEN(ops); i++) CHECK(!memcmp(&ops[i][0], &ops[i][1], sizeof(picache_op)));
#if defined(__x86_64__) || defined(__aarch64__)
    for (size_t i = 0; i < LEN(registers); i++) CHECK(registers[i] == i);
#endif
    arguments_may_be_variables(-4, 3);
}
