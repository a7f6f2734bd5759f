// What a builder and its code refuse.
#include "builder.h"

#define NEEDS(name, ...) FAILS(INVALID_ARGUMENT, "`" #name "` is null", picache_##__VA_ARGS__)

static picache_engine *engine;
static picache_site *site;
static picache_watch *watch;
static picache_bytes bytes;
static picache_built_code *code;

// A function that has begun with a call through `site`.
static assembler begin(void) {
    assembler to = new_assembler(engine, 0);
    PUT(&to, prologue);
    put_call(&to, site);
    return to;
}

// Finishing fails, stores a null handle, and leaves nothing attached.
#define CANNOT_FINISH(error, text, to) \
    do { \
        memset(&code, 0xff, sizeof code); \
        FAILS(error, text, picache_builder_finish(to.builder, to.bytes, to.at, &code)); \
        CHECK(!code && stats_of(engine).links == 0); \
    } while (0)

static void never_fill(void *context, uintptr_t start, uint8_t *buffer, size_t len) {
    (void)context, (void)start, (void)buffer, (void)len;
    CHECK(false);
}

static void null_pointers(void) {
    picache_builder *builder;
    NEEDS(engine, builder_new(NULL, 0, &builder));
    NEEDS(out, builder_new(engine, 0, NULL));
    FAILS(INVALID_ARGUMENT, "not a known builder flag", picache_builder_new(engine, 2, &builder));
    CHECK(!builder);

    picache_label label;
    NEEDS(builder, builder_call(NULL, site, 0, &bytes));
    NEEDS(builder, builder_tail_call(NULL, site, 0, &bytes));
    NEEDS(builder, builder_slot(NULL, site, 0, NULL, &bytes));
    NEEDS(builder, builder_slot_with_fallback(NULL, site, 0, NULL, 1, &bytes));
    NEEDS(builder, builder_watchpoint(NULL, watch, 0, 1, &bytes));
    NEEDS(builder, builder_label(NULL, &label));
    NEEDS(builder, builder_bind(NULL, 1, 0));
    NEEDS(builder, builder_fallbacks(NULL, 0, &bytes));
    NEEDS(builder, builder_finish(NULL, "", 1, &code));
    NEEDS(builder, builder_finish_with(NULL, 1, never_fill, NULL, &code));
    NEEDS(bytes, builder_finish(begin().builder, NULL, 16, &code));
    NEEDS(out, builder_finish(begin().builder, "", 1, NULL));
    NEEDS(fill, builder_finish_with(begin().builder, 16, NULL, NULL, &code));
    NEEDS(out, builder_finish_with(begin().builder, 16, never_fill, NULL, NULL));
    picache_builder_free(NULL);

    uintptr_t address;
    size_t len;
    bool holds;
    NEEDS(code, built_code_start(NULL, &address));
    NEEDS(code, built_code_at(NULL, 0, &address));
    NEEDS(code, built_code_contains(NULL, 0, &holds));
    NEEDS(code, built_code_return_addresses(NULL, NULL, 0, &len));
    NEEDS(code, built_code_slot_count(NULL, &len));
    NEEDS(code, built_code_slot_is_armed(NULL, 0, &holds));
    picache_built_code_free(NULL);
}

static void what_is_refused_is_not_recorded(void) {
    assembler to = begin();
    picache_builder *builder = to.builder;
    picache_label label = new_label(&to);
    NEEDS(site, builder_call(builder, NULL, 0, &bytes));
    NEEDS(site, builder_tail_call(builder, NULL, 0, &bytes));
    NEEDS(site, builder_slot(builder, NULL, 0, NULL, &bytes));
    NEEDS(site, builder_slot_with_fallback(builder, NULL, 0, NULL, label, &bytes));
    NEEDS(watch, builder_watchpoint(builder, NULL, 0, label, &bytes));
    NEEDS(out, builder_call(builder, site, 0, NULL));
    NEEDS(out, builder_label(builder, NULL));

    const picache_label strangers[] = {0, label + 1, SIZE_MAX};
    for (size_t i = 0; i < LEN(strangers); i++) {
        FAILS(INVALID_ARGUMENT, "not a label", picache_builder_bind(builder, strangers[i], 0));
        FAILS(INVALID_ARGUMENT, "not a label", picache_builder_watchpoint(builder, watch, 0, strangers[i], &bytes));
        FAILS(INVALID_ARGUMENT, "not a label",
              picache_builder_slot_with_fallback(builder, site, 0, NULL, strangers[i], &bytes));
    }

#define SLOT(...) picache_builder_slot(builder, site, 0, SIZED(slot_options, __VA_ARGS__), &bytes)
    FAILS(INVALID_GATE, "registers of its own", SLOT(.result_in = PICACHE_IN_REGISTER));
    FAILS(INVALID_ARGUMENT, "not a known kind of action", SLOT(.expects = &(picache_action){.kind = 99}));
    FAILS(OUT_OF_RANGE, "`spare_bytes` is 256", SLOT(.spare_bytes = 256));

    PUT(&to, epilogue);
    code = finish(&to);
    CHECK(run(code, OBJECT(1)) == 101);

    uintptr_t address;
    bool armed;
    size_t len;
    FAILS(OUT_OF_RANGE, "", picache_built_code_at(code, to.at, &address));
    FAILS(OUT_OF_RANGE, "has 0 slots", picache_built_code_slot_is_armed(code, 0, &armed));
    NEEDS(buffer, built_code_return_addresses(code, NULL, 1, &len));
    NEEDS(len, built_code_return_addresses(code, NULL, 0, NULL));
    picache_built_code_free(code);
}

static void a_site_with_no_resolver(void) {
    picache_family *family;
    OK(picache_family_new(engine, SIZED(family_options, .flags = PICACHE_FAMILY_NO_RESOLVER), &family));
    assembler to = begin();
    put_slot(&to, new_site(family, 100, NULL), NULL);
    CANNOT_FINISH(NO_RESOLVER, "no resolver", to);
}

static void labels_that_lead_nowhere(void) {
    assembler to = begin();
    put_watchpoint(&to, watch);
    CANNOT_FINISH(INVALID_CODE, "has not been bound", to);

    to = begin();
    OK(picache_builder_slot_with_fallback(to.builder, site, to.at, NULL, new_label(&to), &bytes));
    put_bytes(&to, bytes);
    CANNOT_FINISH(INVALID_CODE, "has not been bound", to);

    to = begin();
    OK(picache_builder_bind(to.builder, put_watchpoint(&to, watch), sizeof to.bytes));
    CANNOT_FINISH(INVALID_CODE, "past the end", to);
}

static void bytes_at_a_wrong_offset(void) {
    assembler to = begin();
    OK(picache_builder_call(to.builder, site, to.at, &bytes));
    PUT(&to, prologue);
    put_bytes(&to, bytes);
    CANNOT_FINISH(INVALID_CODE, "are not there", to);

    // These are never emitted.
    const size_t offsets[] = {0, 1000, SIZE_MAX - 3, SIZE_MAX};
    for (size_t i = 0; i < LEN(offsets); i++) {
        to = begin();
        OK(picache_builder_call(to.builder, site, offsets[i], &bytes));
        CANNOT_FINISH(INVALID_CODE, "are not there", to);
        to = begin();
        OK(picache_builder_slot(to.builder, site, offsets[i], NULL, &bytes));
        CANNOT_FINISH(INVALID_CODE, "offset", to);
    }

    to = begin();
    put_slot(&to, site, NULL);
    FAILS(INVALID_CODE, "no jump", picache_builder_fallbacks(to.builder, SIZE_MAX, &bytes));
    OK(picache_builder_fallbacks(to.builder, to.at, &bytes));
    CANNOT_FINISH(INVALID_CODE, "are not there", to);
}

static void impossible_lengths(void) {
    FAILS(OUT_OF_RANGE, "", picache_builder_finish(begin().builder, NULL, 0, &code));
    FAILS(OUT_OF_RANGE, "", picache_builder_finish_with(begin().builder, SIZE_MAX, never_fill, NULL, &code));
}

static void another_engines_site_and_watch(void) {
    picache_engine *other = new_engine(NULL);
    assembler to = begin();
    put_call(&to, new_site(FAMILY(other, .flags = 0), 100, NULL));
    CANNOT_FINISH(WRONG_OWNER, "engine", to);

    picache_watch *stranger;
    OK(picache_watch_new(other, 0, &stranger));
    to = begin();
    OK(picache_builder_bind(to.builder, put_watchpoint(&to, stranger), 0));
    CANNOT_FINISH(WRONG_OWNER, "engine", to);
}

static void an_engine_for_lookups(void) {
    picache_engine *for_lookups = new_engine(SIZED(engine_options, .flags = PICACHE_ENGINE_LOOKUP_ONLY));
    picache_site *its_site = new_site(FAMILY(for_lookups, .flags = 0), 100, NULL);
    assembler to = new_assembler(for_lookups, 0);
    FAILS(LOOKUP_ONLY, "", picache_builder_slot(to.builder, its_site, to.at, NULL, &bytes));
    CANNOT_FINISH(LOOKUP_ONLY, "", to);
}

int main(void) {
    engine = new_engine(NULL);
    site = new_site(FAMILY(engine, .flags = 0), 100, NULL);
    OK(picache_watch_new(engine, 0, &watch));
    null_pointers();
    what_is_refused_is_not_recorded();
    a_site_with_no_resolver();
    labels_that_lead_nowhere();
    bytes_at_a_wrong_offset();
    impossible_lengths();
    another_engines_site_and_watch();
    an_engine_for_lookups();
}
