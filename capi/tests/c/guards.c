// Handlers with exits, and a key that requires a kind of object. Each is called through an entry, through
// an inline slot, and through a lookup and a run. Odd words are integers.
#include "slot.h"

#define INTEGER(number) ((uint64_t)(number) << 1 | 1)
enum { SLOW = 5000, HOLE = 2 };

typedef struct {
    uint64_t shape, word;
    void *pointer;
} thing;

static enum { BY_ENTRY, BY_SLOT, BY_RUN, WAYS } way;
static picache_engine *engine;
static picache_family *family;
static picache_action action;
static picache_site *site;
static sender inlined;

static uint64_t slow_path(uint64_t receiver, uint64_t argument) {
    (void)receiver;
    return SLOW + argument;
}

static void new_site_of(picache_family *owner) {
    static uint64_t selector;
    if (inlined.code) free_sender(&inlined);
    site = new_site(owner, selector++, NULL);
    inlined = new_sender(engine, site, 128, MAY_CALL);
}

// Makes a new site, whose answer runs these ops. Their exits lead to the first operand.
static void use(const picache_op *ops, size_t len, uint64_t second, int32_t offset) {
    action = (picache_action){new_handler(family, ops, len), offset, (uintptr_t)slow_path, second};
    new_site_of(family);
}

// Checks that a call gives `expected`, and that a slot serves it unless it `leaves`.
static void check_call(const void *receiver, uint64_t argument, uint64_t expected, bool leaves) {
    uint64_t args[] = {(uintptr_t)receiver, argument};
    picache_action left;
    if (way == BY_ENTRY) {
        CHECK(((method *)entry_of(site))(args[0], args[1]) == expected);
    } else if (way == BY_SLOT) {
        uint64_t detour = leaves || !is_armed(inlined.slot) ? BY_FALLBACK : 0;
        CHECK(inlined.send(args[0], args[1]) == expected + detour && is_armed(inlined.slot));
    } else {
        OK(picache_site_dispatch(site, args[0], &left));
        OK(picache_family_run(family, &left, args, 2, NULL, 0, &left));
        if (left.kind == PICACHE_ACTION_CALL_WITH) args[1] = left.word;
        CHECK((left.code ? ((method *)left.code)(args[0], args[1]) : left.word) == expected);
    }
}
#define STAYS(receiver, argument, expected) check_call(receiver, argument, expected, false)
#define LEAVES(receiver, argument) check_call(receiver, argument, SLOW + (argument), true)

// Ops 0 to 5: the object, the argument, the slow path, 0, 1, and the argument's tag.
#define START \
    PICACHE_FIELD_BASE(), PICACHE_ARG(1), PICACHE_FIRST(PICACHE_ROLE_PLAIN), PICACHE_CONSTANT(0), \
        PICACHE_CONSTANT(1), PICACHE_MASK(1, 4)
// Ops 0 to 14, which check an index against the length in `word`. The last is the element's address.
#define ELEMENT(shift) \
    START, PICACHE_EQUAL(5, 3), PICACHE_EXIT_IF(6, 2), PICACHE_SHIFT_RIGHT_SIGNED(1, 1), \
        PICACHE_LOAD64(0, 8), PICACHE_AT_LEAST(8, 9), PICACHE_EXIT_IF(10, 2), \
        PICACHE_LOAD64(0, 16), PICACHE_SHIFT_LEFT(8, shift), PICACHE_ADD(12, 13)

static void load_elements(void) {
    use(OPS(ELEMENT(3), PICACHE_LOAD64(14, 0), PICACHE_CONSTANT(HOLE), PICACHE_EQUAL(15, 16),
            PICACHE_EXIT_IF(17, 2), PICACHE_RETURN(15)), 0, 0);
    thing values = {1, 2, (uint64_t[]){HOLE, 41, 43}}, empty = {1, 0, NULL};
    STAYS(&values, INTEGER(1), 41);
    STAYS(&values, INTEGER(1), 41);
    LEAVES(&values, INTEGER(0));
    LEAVES(&values, INTEGER(2));
    LEAVES(&values, INTEGER(-1));
    LEAVES(&values, 2);
    LEAVES(&empty, INTEGER(0));
    CHECK(profile_of(site).misses == 1);

    thing narrow = {1, 1, (uint64_t[]){0x84838281}};
    struct { uint32_t load; uint64_t expected; } loads[] = {
        {PICACHE_OP_LOAD8_SIGNED, (uint64_t)(int8_t)0x81},
        {PICACHE_OP_LOAD16, 0x8281},
        {PICACHE_OP_LOAD16_SIGNED, (uint64_t)(int16_t)0x8281},
        {PICACHE_OP_LOAD32_SIGNED, (uint64_t)(int32_t)0x84838281},
    };
    for (size_t i = 0; i < LEN(loads); i++) {
        use(OPS(ELEMENT(0), {.kind = loads[i].load, .a = 14}, PICACHE_RETURN(15)), 0, 0);
        for (int twice = 0; twice < 2; twice++) STAYS(&narrow, INTEGER(0), loads[i].expected);
    }
}

static void store_element(void) {
    use(OPS(ELEMENT(1), PICACHE_SECOND(PICACHE_ROLE_PLAIN), PICACHE_STORE16(14, 0, 15),
            PICACHE_RETURN(3)), 0x71234, 0);
    uint16_t elements[4] = {0};
    thing shorts = {1, 3, elements};
    STAYS(&shorts, INTEGER(0), 0);
    STAYS(&shorts, INTEGER(2), 0);
    LEAVES(&shorts, INTEGER(3));
    CHECK(!memcmp(elements, (uint16_t[]){0x1234, 0, 0x1234, 0}, sizeof elements));
}

// The field holds objects whose shape is the second operand.
static void store_typed_field(void) {
    use(OPS(START, PICACHE_NOT_EQUAL(5, 3), PICACHE_EXIT_IF(6, 2), PICACHE_LOAD64(1, 0),
            PICACHE_SECOND(PICACHE_ROLE_KEY), PICACHE_NOT_EQUAL(8, 9), PICACHE_EXIT_IF(10, 2),
            PICACHE_STORE64(0, 16, 1), PICACHE_RETURN(3)), 7, 0);
    thing holder = {1, 0, NULL}, good = {7, 0, NULL};
    for (int twice = 0; twice < 2; twice++) STAYS(&holder, (uintptr_t)&good, 0);
    LEAVES(&holder, INTEGER(3));
    LEAVES(&holder, (uintptr_t)&holder);
    CHECK(holder.pointer == &good);
}

// `word` is an object's age. The barrier gets the field's address as its data word.
static void store_with_barrier(void) {
    use(OPS(START, PICACHE_LOAD64(0, 8), PICACHE_LOAD64(1, 8), PICACHE_EQUAL(5, 3),
            PICACHE_ABOVE(6, 7), PICACHE_BOTH(8, 9), PICACHE_OFFSET(), PICACHE_ADD(0, 11),
            PICACHE_STORE64(12, 0, 1), PICACHE_EXIT_WITH_DATA(2, 12), PICACHE_EXIT_IF(10, 14),
            PICACHE_RETURN(3)), 0, 16);
    thing old = {1, 1, NULL}, young = {1, 0, NULL};
    STAYS(&old, INTEGER(3), 0);
    STAYS(&young, (uintptr_t)&old, 0);
    STAYS(&old, (uintptr_t)&old, 0);
    check_call(&old, (uintptr_t)&young, SLOW + (uintptr_t)&old.pointer, true);
    CHECK(old.pointer == &young && young.pointer == &old);
}

// The argument points to the top of a nursery, and then its limit. The slow path gets the size instead.
static void allocate(void) {
    use(OPS(START, PICACHE_LOAD64(1, 0), PICACHE_LOAD64(1, 8), PICACHE_OFFSET(), PICACHE_ADD(6, 8),
            PICACHE_BELOW(7, 9), PICACHE_EXIT_WITH_ARG(2, 1, 8), PICACHE_EXIT_IF(10, 11),
            PICACHE_STORE64(1, 0, 9), PICACHE_SECOND(PICACHE_ROLE_KEY), PICACHE_STORE64(6, 0, 14),
            PICACHE_RETURN(6)), 9, sizeof(thing));
    thing class = {1, 0, NULL}, memory[3] = {0};
    uint64_t nursery[] = {(uintptr_t)&memory[0], (uintptr_t)&memory[2]};
    for (int i = 0; i < 2; i++) STAYS(&class, (uintptr_t)nursery, (uintptr_t)&memory[i]);
    check_call(&class, (uintptr_t)nursery, SLOW + sizeof(thing), true);
    CHECK(nursery[0] == nursery[1] && memory[0].shape == 9 && memory[1].shape == 9 && memory[2].shape == 0);
}

static void compute(void) {
    use(OPS(START, PICACHE_SECOND(PICACHE_ROLE_PLAIN), PICACHE_AT_MOST(1, 4), PICACHE_EXIT_IF(7, 2),
            PICACHE_SUBTRACT(6, 1), PICACHE_XOR(9, 6), PICACHE_OR(10, 1), PICACHE_RETURN(11)), 0xf0, 0);
    thing any = {1, 0, NULL};
    for (int twice = 0; twice < 2; twice++) STAYS(&any, 6, ((0xf0 - 6) ^ 0xf0) | 6);
    LEAVES(&any, 1);
}

enum { CLOSURE = 4, NOT_CALLABLE = 0 };

static uint64_t add_captured(uint64_t closure, uint64_t argument) { return ((thing *)closure)->word + argument; }

static void call_code(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    answer(miss, PICACHE_ACTION_CALL, question->key == NOT_CALLABLE ? (uintptr_t)slow_path : question->key, 0);
}

static void call_closures(void) {
    static const picache_step code[] = {
        PICACHE_KEY_IMMEDIATE(1, 1, NOT_CALLABLE), PICACHE_KEY_LOAD64(0),
        PICACHE_KEY_REQUIRE(CLOSURE, NOT_CALLABLE), PICACHE_KEY_LOAD64(16), PICACHE_KEY_LOAD64(0),
    };
    new_site_of(FAMILY(engine, .resolver = call_code, .key = code, .key_len = LEN(code)));
    uint64_t function = (uintptr_t)add_captured;
    for (uint64_t captured = 0; captured < 1000; captured++) STAYS((&(thing){CLOSURE, captured, &function}), 3, captured + 3);
    CHECK(profile_of(site).misses == 1);
    LEAVES((&(thing){CLOSURE + 1, 0, NULL}), 3);
    LEAVES((void *)INTEGER(8), 3);
}

int main(void) {
    for (way = 0; way < WAYS; way++) {
        engine = new_engine(NULL);
        family = FAMILY(engine, .resolver = fixed, .context = &action,
                        .convention = SIZED(convention, .data_in = PICACHE_IN_ARG, .data = 1));
        load_elements();
        store_element();
        store_typed_field();
        store_with_barrier();
        allocate();
        compute();
        call_closures();
    }
}
