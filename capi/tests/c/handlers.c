// The handlers that most VMs need, each through an entry and through a lookup and a run.
#include "vm.h"

typedef struct {
    uint64_t shape, *slots;
} thing;

static picache_family *family;
static picache_action action;
static bool interpreting;

// Ops 0 to 3. The last is the address of an out-of-line slot.
#define SLOT PICACHE_FIELD_BASE(), PICACHE_LOAD64(0, 8), PICACHE_OFFSET(), PICACHE_ADD(1, 2)
// Ops 0 to 5, which store argument 1 there.
#define STORE SLOT, PICACHE_ARG(1), PICACHE_STORE64(3, 0, 4)

static bool same(picache_action a, picache_action b) { return !memcmp(&a, &b, sizeof a); }

static picache_site *site_for(uint32_t kind, uintptr_t first, uint64_t second, int32_t offset) {
    static uint64_t selector;
    CHECK(kind >= 32);
    action = (picache_action){kind, offset, first, second};
    return new_site(family, selector++, NULL);
}

static uint64_t send(const picache_site *site, thing *receiver, uint64_t argument) {
    uint64_t args[] = {(uintptr_t)receiver, argument};
    if (!interpreting) return ((method *)entry_of(site))(args[0], args[1]);
    picache_action found;
    OK(picache_site_lookup(site, receiver->shape, &found));
    CHECK(same(found, action));
    OK(picache_family_run(family, &found, args, 2, NULL, 0, &found));
    if (found.kind == PICACHE_ACTION_CALL_WITH) args[1] = found.word;
    if (found.code) return ((method *)found.code)(args[0], args[1]);
    CHECK(found.kind == PICACHE_ACTION_CONSTANT || found.kind == PICACHE_ACTION_NONE);
    return found.word;
}

// In each of these the first send misses, and the second hits.
#define TWICE for (uint64_t i = 1; i <= 2; i++)

static void load_slot(void) {
    uint32_t kind = new_handler(family, OPS(SLOT, PICACHE_LOAD64(3, 0), PICACHE_RETURN(4)));
    picache_site *site = site_for(kind, 0, 0, 8);
    TWICE CHECK(send(site, &(thing){1, (uint64_t[]){0, 40 + i}}, 0) == 40 + i);
    CHECK(profile_of(site).misses == 1 && same(last_case(site).action, action));
}

static void load_from_prototype(void) {
    uint32_t kind = new_handler(family, OPS(PICACHE_SECOND(PICACHE_ROLE_REFERENCE), PICACHE_LOAD64(0, 8),
                                            PICACHE_OFFSET(), PICACHE_ADD(1, 2), PICACHE_LOAD64(3, 0),
                                            PICACHE_RETURN(4)));
    thing prototype = {9, (uint64_t[]){0, 0, 0}}, moved = {9, (uint64_t[]){0, 0, 77}};
    picache_site *site = site_for(kind, 0, (uintptr_t)&prototype, 16);
    TWICE prototype.slots[2] = i, CHECK(send(site, &(thing){1, NULL}, 0) == i);

    uint32_t first, second;
    OK(picache_family_handler_roles(family, kind, &first, &second));
    CHECK(first == PICACHE_ROLE_PLAIN && second == PICACHE_ROLE_REFERENCE);
    picache_action before = action;
    action.word = (uintptr_t)&moved;
    OK(picache_family_replace(family, &before, &action, NULL, NULL));
    CHECK(send(site, &(thing){1, NULL}, 0) == 77 && profile_of(site).misses == 1);
}

static void store_and_mark_card(void) {
    static uint8_t cards[256];
    uint32_t kind = new_handler(family, OPS(STORE, PICACHE_SHIFT_RIGHT(0, 9), PICACHE_CONSTANT(255),
                                            PICACHE_MASK(6, 7), PICACHE_CONSTANT((uintptr_t)cards),
                                            PICACHE_ADD(9, 8), PICACHE_CONSTANT(0x101),
                                            PICACHE_STORE8(10, 0, 11)));
    picache_site *site = site_for(kind, 0, 0, 8);
    thing it = {1, (uint64_t[]){0, 0}};
    TWICE {
        memset(cards, 0, sizeof cards);
        send(site, &it, i);
        CHECK(it.slots[1] == i);
        for (size_t card = 0; card < 256; card++) CHECK(cards[card] == (card == ((uintptr_t)&it >> 9 & 255)));
    }
}

static uint64_t barrier(uint64_t receiver, uint64_t slot) {
    CHECK(slot == (uintptr_t)((thing *)receiver)->slots);
    return 1000 + *(uint64_t *)slot;
}

static void store_and_jump_to_barrier(void) {
    uint32_t kind = new_handler(family, OPS(STORE, PICACHE_SET_ARG(1, 3),
                                            PICACHE_CONSTANT((uintptr_t)barrier), PICACHE_JUMP(7)));
    picache_site *site = site_for(kind, 0, 0, 0);
    TWICE CHECK(send(site, &(thing){1, (uint64_t[]){0}}, i) == 1000 + i);
}

static void add_property(void) {
    uint32_t kind = new_handler(family, OPS(STORE, PICACHE_FIRST(PICACHE_ROLE_KEY), PICACHE_STORE64(0, 0, 6)));
    uint32_t first, second;
    OK(picache_family_handler_roles(family, kind, &first, &second));
    CHECK(first == PICACHE_ROLE_KEY && second == PICACHE_ROLE_PLAIN);
    picache_site *site = site_for(kind, 2, 0, 8);
    TWICE {
        thing it = {1, (uint64_t[]){0, 0}};
        send(site, &it, i);
        CHECK(it.shape == 2 && it.slots[0] == 0 && it.slots[1] == i);
    }
}

static uint64_t getter(uint64_t receiver, uint64_t data) { return ((thing *)receiver)->shape + data; }

static void call_getter(void) {
    uint32_t kind = new_handler(family, OPS(PICACHE_FIRST(PICACHE_ROLE_PLAIN), PICACHE_SECOND(PICACHE_ROLE_PLAIN),
                                            PICACHE_SET_DATA(1), PICACHE_JUMP(0)));
    picache_site *site = site_for(kind, (uintptr_t)getter, 1ull << 40, 0);
    TWICE CHECK(send(site, &(thing){1, NULL}, 0) == (1ull << 40) + 1);

    // The jump made its operand code.
    uint32_t first, second;
    OK(picache_family_handler_roles(family, kind, &first, &second));
    CHECK(first == PICACHE_ROLE_CODE && second == PICACHE_ROLE_PLAIN);
    action.code = (uintptr_t)second_argument;
    OK(picache_family_retarget(family, (uintptr_t)getter, action.code, NULL, NULL));
    CHECK(send(site, &(thing){1, NULL}, 0) == 1ull << 40 && profile_of(site).misses == 1);
}

static void narrow_accesses(void) {
    uint32_t kind = new_handler(family, OPS(SLOT, PICACHE_LOAD8(3, -8), PICACHE_LOAD32(3, -8),
                                            PICACHE_SHIFT_LEFT(4, 32), PICACHE_ADD(6, 5),
                                            PICACHE_STORE32(3, 0, 7), PICACHE_RETURN(7)));
    picache_site *site = site_for(kind, 0, 0, 8);
    TWICE {
        thing it = {1, (uint64_t[]){0x1122334485667788, UINT64_MAX}};
        CHECK(send(site, &it, 0) == 0x8885667788 && it.slots[1] == 0xffffffff85667788);
    }
}

static void running(void) {
#ifdef __x86_64__
    enum { THREAD = 15 };
#else
    enum { THREAD = 28 };
#endif
    picache_action left, pinned = {.kind = new_handler(family, OPS(PICACHE_PINNED(THREAD), PICACHE_RETURN(0)))};
    uint64_t registers[33] = {[THREAD] = 7}, receiver = OBJECT(1, 5);
    OK(picache_family_run(family, &pinned, NULL, 0, registers, THREAD + 1, &left));
    CHECK(same(left, *ACTION(CONSTANT, .word = 7)));
    FAILS(INVALID_HANDLER, "not given", picache_family_run(family, &pinned, NULL, 0, registers, THREAD, &left));
    FAILS(OUT_OF_RANGE, "`pinned_len`", picache_family_run(family, &pinned, NULL, 0, registers, 33, &left));

    OK(picache_family_run(family, ACTION(FIELD64, .offset = 8), &receiver, 1, NULL, 0, &left));
    CHECK(same(left, *ACTION(CONSTANT, .word = 5)));
    picache_action nothing = {.kind = new_handler(family, NULL, 0)};
    OK(picache_family_run(family, &nothing, NULL, 0, NULL, 0, &left));
    CHECK(same(left, *ACTION(NONE, )) && new_handler(family, NULL, 0) == nothing.kind);
}

int main(void) {
    // The last round has no machine code at all.
    for (int round = 0; round < 3; round++) {
        interpreting = round > 0;
        picache_engine *engine = new_engine(SIZED(engine_options, .flags = round == 2 ? PICACHE_ENGINE_LOOKUP_ONLY : 0));
        family = FAMILY(engine, .resolver = fixed, .context = &action,
                        .convention = SIZED(convention, .data_in = PICACHE_IN_ARG, .data = 1));
        load_slot();
        load_from_prototype();
        store_and_mark_card();
        store_and_jump_to_barrier();
        add_property();
        call_getter();
        narrow_accesses();
        running();
    }
}
