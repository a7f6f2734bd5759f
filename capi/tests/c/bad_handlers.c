// Ops that make no handler, and kinds of action that are not the family's.
#include "vm.h"

static picache_family *family;
static uint32_t kind;
#define REFUSED(error, text, ...) FAILS(error, text, picache_family_handler(family, OPS(__VA_ARGS__), &kind))

static void bad_ops(void) {
    REFUSED(INVALID_ARGUMENT, "op 0: 0 is not a known kind of op", {.kind = 0});
    REFUSED(INVALID_ARGUMENT, "op 1: 99 is not a known kind of op", PICACHE_ARG(0), {.kind = 99});
    REFUSED(INVALID_ARGUMENT, "op 0: 4 is not a known role", PICACHE_FIRST(4));
    REFUSED(INVALID_HANDLER, "op 0: `a` is 0, which is not an earlier op", PICACHE_RETURN(0));
    REFUSED(INVALID_HANDLER, "op 1: `b` is 2, which is not an earlier op", PICACHE_ARG(0), PICACHE_ADD(0, 2), PICACHE_ARG(0));
    REFUSED(INVALID_HANDLER, "op 2: `a` is 1, which is an op with no value", PICACHE_ARG(0), PICACHE_STORE8(0, 0, 0), PICACHE_JUMP(1));
    REFUSED(INVALID_HANDLER, "op 2: a load must come before", PICACHE_ARG(0), PICACHE_STORE8(0, 0, 0), PICACHE_LOAD8(0, 0));
    REFUSED(INVALID_HANDLER, "op 2: a load must come before", PICACHE_ARG(0), PICACHE_STORE16(0, 0, 0), PICACHE_LOAD16_SIGNED(0, 0));
    REFUSED(INVALID_HANDLER, "op 1: `a` is 0, which is not a predicate", PICACHE_ARG(0), PICACHE_EXIT_IF(0, 0));
    REFUSED(INVALID_HANDLER, "op 2: `a` is 1, which is an op with no value", PICACHE_ARG(0), PICACHE_EQUAL(0, 0), PICACHE_RETURN(1));
    REFUSED(INVALID_HANDLER, "op 2: `b` is 1, which is neither an exit", PICACHE_ARG(0), PICACHE_EQUAL(0, 0), PICACHE_EXIT_IF(1, 1));
    REFUSED(INVALID_HANDLER, "another role", PICACHE_FIRST(PICACHE_ROLE_CODE), PICACHE_FIRST(PICACHE_ROLE_REFERENCE));
    REFUSED(INVALID_HANDLER, "not code", PICACHE_FIRST(PICACHE_ROLE_REFERENCE), PICACHE_JUMP(0));
    REFUSED(INVALID_HANDLER, "more than once", PICACHE_ARG(0), PICACHE_RETURN(0), PICACHE_JUMP(0));
    REFUSED(INVALID_HANDLER, "below 64", PICACHE_ARG(0), PICACHE_SHIFT_LEFT(0, 64), PICACHE_RETURN(1));
    REFUSED(INVALID_HANDLER, "not passed in a register", PICACHE_ARG(8), PICACHE_RETURN(0));
#if defined(__x86_64__) || defined(__aarch64__) // No other processor has scratch registers.
    REFUSED(INVALID_HANDLER, "scratch", PICACHE_PINNED(10), PICACHE_RETURN(0));
#endif
    REFUSED(OUT_OF_RANGE, "op 0: its register", PICACHE_PINNED(256));
    REFUSED(OUT_OF_RANGE, "op 1: its offset", PICACHE_ARG(0), PICACHE_LOAD64(0, 1u << 31));

    picache_op chain[PICACHE_MAX_OPS + 1] = {PICACHE_ARG(0)};
    for (size_t i = 1; i < LEN(chain); i++) chain[i] = (picache_op)PICACHE_ADD(i - 1, i - 1);
    OK(picache_family_handler(family, chain, PICACHE_MAX_OPS, &kind));
    FAILS(OUT_OF_RANGE, "`ops_len` is 65", picache_family_handler(family, chain, LEN(chain), &kind));
    FAILS(OUT_OF_RANGE, "`ops_len`", picache_family_handler(family, chain, SIZE_MAX, &kind));
    chain[PICACHE_MAX_OPS - 1].kind = PICACHE_OP_RETURN;
    FAILS(OUT_OF_RANGE, "number of values", picache_family_handler(family, chain, PICACHE_MAX_OPS, &kind));

    // Each op doubles the predicate.
    for (size_t i = 2; i < LEN(chain); i++) chain[i].kind = PICACHE_OP_BOTH;
    chain[1].kind = PICACHE_OP_EQUAL;
    chain[PICACHE_MAX_OPS - 1] = (picache_op)PICACHE_EXIT_IF(PICACHE_MAX_OPS - 2, 0);
    FAILS(OUT_OF_RANGE, "number of comparisons", picache_family_handler(family, chain, PICACHE_MAX_OPS, &kind));
}

#define UNKNOWN(...) FAILS(INVALID_ARGUMENT, "not a known", picache_##__VA_ARGS__)

static void misled(void *action, const picache_question *question, picache_miss *miss) {
    (void)question;
    UNKNOWN(miss_answer(miss, action));
}

static void bad_kinds(picache_engine *engine) {
    uint32_t own = new_handler(family, NULL, 0), role;
    uint32_t kinds[] = {PICACHE_ACTION_NONE, 6, own + 1, UINT32_MAX, new_handler(FAMILY(engine, .flags = 0), NULL, 0)};
    picache_batch *batch;
    OK(picache_batch_new(engine, &batch));
    for (size_t i = 0; i < LEN(kinds); i++) {
        picache_action bad = {.kind = kinds[i]}, good = {.kind = own}, found;
        size_t len;
        FAILS(NO_ANSWER, "no answer", picache_family_lookup_with(family, 0, 0, misled, &bad, &found));
        UNKNOWN(family_replace(family, &good, &bad, NULL, NULL));
        UNKNOWN(batch_replace(batch, family, &bad, &good));
        UNKNOWN(family_run(family, &bad, NULL, 0, NULL, 0, &found));
        UNKNOWN(family_slot_len(family, 0, 0, &bad, &len));
        UNKNOWN(family_handler_roles(family, bad.kind, &role, &kind));
    }
    picache_batch_free(batch);
}

int main(void) {
    picache_engine *engine = new_engine(NULL);
    family = FAMILY(engine, .context = NULL);
    bad_ops();
    bad_kinds(engine);
}
