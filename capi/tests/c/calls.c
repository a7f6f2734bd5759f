// Keys, actions, conventions, tables, lookups and what a resolver can do.
#define _GNU_SOURCE
#include <unistd.h>

#include "vm.h"

static picache_engine *engine;

static void keys(void) {
    picache_step steps[] = {
        PICACHE_KEY_NULL(10),
        PICACHE_KEY_IMMEDIATE(7, 1, 11),
        PICACHE_KEY_IMMEDIATE_RANGE(16, 32, 12),
        PICACHE_KEY_IMMEDIATE_UNLESS(1, 0, 13),
        PICACHE_KEY_MASK(~(uint64_t)7),
        PICACHE_KEY_OFFSET(16),
        PICACHE_KEY_LOAD32(-8),
        PICACHE_KEY_SHIFT_RIGHT(4),
    };
    picache_family *family = FAMILY(engine, .key = steps, .key_len = LEN(steps));
    picache_site *site = new_site(family, 100, NULL);
    uint64_t receivers[] = {0, 9, 32, 35, OBJECT(0, .field = 0xff000000e5) + 2}, key;
    for (size_t i = 0; i < LEN(receivers); i++) {
        OK(picache_family_key_of(family, receivers[i], &key));
        CHECK(key == 10 + i && call(site, receivers[i]) == 110 + i);
    }
    picache_step second = PICACHE_KEY_ARG(1);
    site = new_site(FAMILY(engine, .key = &second, .key_len = 1), 100, NULL);
    CHECK(((method *)entry_of(site))(1, 5) == 105);
}

static void actions(void) {
    picache_convention *convention = SIZED(convention, .data_in = PICACHE_IN_ARG, .data = 1);
    picache_action given[] = {
        *ACTION(CALL, .code = (uintptr_t)second_argument),
        *ACTION(CALL_WITH, .code = (uintptr_t)second_argument, .word = 8),
        *ACTION(CONSTANT, .word = 9),
        *ACTION(FIELD64, .offset = 8),
        *ACTION(FIELD32, .offset = 8),
    }, found;
    uint64_t results[] = {0, 8, 9, 0x500000006, 6};
    for (size_t i = 0; i < LEN(given); i++) {
        picache_site *site = new_site(
            FAMILY(engine, .resolver = fixed, .context = &given[i], .convention = convention), 0, NULL);
        for (int hit = 0; hit < 2; hit++) CHECK(call(site, OBJECT(1, 0x500000006)) == results[i]);
        OK(picache_site_lookup(site, 1, &found));
        CHECK(!memcmp(&found, &given[i], sizeof found));
    }
    picache_step base = PICACHE_KEY_ARG(1);
    picache_family *family = FAMILY(engine, .resolver = fixed, .context = &given[3],
                                    .field_base = &base, .field_base_len = 1);
    CHECK(((method *)entry_of(new_site(family, 0, NULL)))(OBJECT(1, 2), OBJECT(3, 4)) == 4);
}

#if defined _WIN32
static const uint8_t first = 1, second = 2, result = 0, scratch[] = {10, 11, 9};
#elif defined __x86_64__
static const uint8_t first = 7, second = 6, result = 0, scratch[] = {10, 11, 9};
#else
static const uint8_t first = 0, second = 1, result = 0, scratch[] = {9, 10, 11, 16, 17};
#endif

static void conventions(void) {
    uint8_t swapped[] = {second, first};
    picache_convention *convention =
        SIZED(convention, .arguments = swapped, .arguments_len = 2, .scratch = scratch,
              .scratch_len = LEN(scratch), .data_in = PICACHE_IN_REGISTER, .data = second,
              .result_in = PICACHE_IN_REGISTER, .result = result);
    picache_site *site = new_site(FAMILY(engine, .convention = convention), 100, NULL);
    CHECK(((method *)entry_of(site))(0, OBJECT(3)) == 103);
    picache_action *with = ACTION(CALL_WITH, .code = (uintptr_t)second_argument, .word = 8);
    OK(picache_site_lookup_with(site, 4, fixed, with, with));
    CHECK(((method *)entry_of(site))(0, OBJECT(4)) == 8);
}

typedef struct {
    uint64_t header;
    method *code;
} record;
typedef struct {
    record **behind;
    struct {
        uint32_t slots, unused;
        uint64_t interface_word;
    } rows[2];
    record *slots[2];
} class;

// The resolver gives constants, so a result that is a record's address came through the tables.
static void tables(void) {
    static record target = {0, second_argument};
    static class classes[3], *array[] = {&classes[0], &classes[1], &classes[2]};
    for (int i = 0; i < 3; i++) {
        classes[i] = (class){classes[i].slots, {{offsetof(class, slots), 0, 77}}, {NULL, &target}};
    }
    picache_tables *tables = SIZED(
        tables, .vtable = PICACHE_TABLE_BEHIND, .vtable_offset = 8, .itable = PICACHE_TABLE_INLINE,
        .itable_offset = offsetof(class, rows), .row_stride = 16, .row_interface = 8,
        .record_code = offsetof(record, code),
        .flags = PICACHE_TABLES_ITABLE_OFFSETS32 | PICACHE_TABLES_METHOD_RECORDS |
                 PICACHE_TABLES_PASS_RECORD);
    picache_convention *convention = SIZED(convention, .data_in = PICACHE_IN_ARG, .data = 1);
    for (int way = 0; way < 4; way++) {
        bool indexed = way & 1, itable = way & 2;
        tables->classes = indexed ? PICACHE_CLASSES_ARRAY : PICACHE_CLASSES_COMPRESSED;
        tables->class_base = indexed ? (uintptr_t)array : (uintptr_t)classes;
        tables->class_shift = 3;
        picache_site *site = new_site(
            FAMILY(engine, .tables = tables, .convention = convention), 0,
            SIZED(site_options, .limit = 1, .interface_word = 77, .slot = itable,
                  .fallback = itable ? PICACHE_FALLBACK_ITABLE : PICACHE_FALLBACK_VTABLE));
        uint64_t stride = indexed ? 1 : sizeof(class) / 8;
        call(site, OBJECT(0)), call(site, OBJECT(stride));
        CHECK(profile_of(site).state == (itable ? PICACHE_STATE_ITABLE : PICACHE_STATE_VTABLE));
        CHECK(call(site, OBJECT(2 * stride)) == (uintptr_t)&target);
        picache_action found;
        OK(picache_site_dispatch(site, OBJECT(2 * stride), &found));
        CHECK(found.kind == PICACHE_ACTION_CALL_WITH && found.word == (uintptr_t)&target);
    }
}

static void lookups(picache_engine *host) {
    picache_family *family = FAMILY(host, .context = (void *)1000);
    picache_site *site = new_site(family, 100, SIZED(site_options, .user_word = 42));
    picache_action found;
    uint64_t id;
    questions = 0;
    OK(picache_site_id(site, &id));
    for (int hit = 0; hit < 2; hit++) {
        CHECK(!picache_site_lookup(site, 1, &found) && found.word == 1101);
        CHECK(!picache_site_lookup_with(site, 2, sum, (void *)2000, &found) && found.word == 2102);
        CHECK(!picache_site_dispatch(site, OBJECT(3), &found) && found.word == 1103);
        CHECK(hit || (asked.site_id == id && asked.user_word == 42 && !asked.return_address));
        CHECK(!picache_family_lookup(family, 200, 1, &found) && found.word == 1201);
        CHECK(!picache_family_lookup_with(family, 200, 2, sum, NULL, &found) && found.word == 202);
    }
    CHECK(questions == 5 && asked.site_id == PICACHE_NO_SITE && asked.size == sizeof asked);
    // A site keeps its family and engine alive.
    picache_engine_free(host);
    picache_family_free(family);
    CHECK(!picache_site_lookup(site, 4, &found) && found.word == 1104);
    picache_site_free(site);
}

static void bound_sites(void) {
    picache_family *family = FAMILY(engine, .context = NULL);
    picache_site *site = new_site(family, 100, SIZED(site_options, .flags = PICACHE_SITE_BOUND));
    CHECK(call(site, OBJECT(1)) == 101 && call(site, OBJECT(2)) == 101);
    site = new_site(family, 100, SIZED(site_options, .flags = PICACHE_SITE_BOUND_TO_KEY, .bound_key = 9));
    CHECK(call(site, OBJECT(1)) == 109 && profile_of(site).state == PICACHE_STATE_BOUND);
}

static void collect(void *context, const picache_question *question, picache_miss *miss) {
    uint64_t *argument, *same, frame = (uintptr_t)__builtin_frame_address(0);
    CHECK(question->return_address && question->stack_pointer > frame && !context);
    OK(picache_miss_arg(miss, 1, &argument));
    OK(picache_miss_register(miss, second, &same));
    CHECK(argument == same);
    *argument += 1;
    FAILS(OUT_OF_RANGE, "argument", picache_miss_arg(miss, 8, &same));
    FAILS(OUT_OF_RANGE, "register", picache_miss_register(miss, 256, &same));
    answer(miss, PICACHE_ACTION_CALL, (uintptr_t)second_argument, 0);
    OK(picache_miss_once(miss));
}

static void saved_arguments(void) {
    picache_site *site = new_site(FAMILY(engine, .resolver = collect), 0, NULL);
    for (int again = 0; again < 2; again++) CHECK(((method *)entry_of(site))(OBJECT(1), 5) == 6);
    CHECK(profile_of(site).state == PICACHE_STATE_UNLINKED);
}

static void engine_flags(void) {
    uint32_t flags[] = {PICACHE_ENGINE_AVOID_MEMFD, PICACHE_ENGINE_SINGLE_THREADED,
                        PICACHE_ENGINE_NO_BRANCH_PROTECTION, PICACHE_ENGINE_PERF_MAP};
    for (size_t i = 0; i < LEN(flags); i++) {
        picache_engine *other = new_engine(SIZED(engine_options, .flags = flags[i]));
        OK(picache_engine_patching(other));
        CHECK(call(new_site(FAMILY(other, .context = NULL), 100, NULL), OBJECT(1)) == 101);
    }
#ifdef __linux__
    char map[32];
    snprintf(map, sizeof map, "/tmp/perf-%d.map", (int)getpid());
    bool named = !remove(map);
    CHECK(named);
#endif
}

int main(void) {
    engine = new_engine(NULL);
    keys();
    actions();
    conventions();
    tables();
    lookups(new_engine(NULL));
    lookups(new_engine(SIZED(engine_options, .flags = PICACHE_ENGINE_LOOKUP_ONLY)));
    bound_sites();
    saved_arguments();
    engine_flags();
    unsigned major, minor, patch;
    CHECK(sscanf(picache_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
}
