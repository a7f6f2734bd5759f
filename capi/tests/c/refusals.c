// Null pointers, unknown constants, impossible descriptions and resolvers that give no answer.
#include <pthread.h>

#include "foreign.h"
#include "vm.h"

#define NEEDS(name, ...) FAILS(INVALID_ARGUMENT, "`" #name "` is null", picache_##__VA_ARGS__)
#define UNKNOWN(...) FAILS(INVALID_ARGUMENT, "not a known", __VA_ARGS__)

static picache_engine *engine, *no_engine;
static picache_family *family, *no_family;
static picache_site *site, *no_site;
static picache_code *code, *no_code;
static picache_batch *batch, *no_batch;
static picache_attachment *no_attachment;
static picache_slot *no_slot;
static picache_watch *watch, *no_watch;
static picache_watchpoint *no_watchpoint;
static picache_epoch *epoch;
static picache_action found, constant = {.kind = PICACHE_ACTION_CONSTANT};
static picache_scope all = {.size = sizeof all, .kind = PICACHE_SCOPE_ALL};
static uint64_t word, *place;
static uintptr_t address;
static size_t len;
static uint32_t kind;
static bool flag;
static uint8_t bytes[32];

static void null_handles(void) {
    NEEDS(engine, engine_patching(NULL));
    NEEDS(engine, engine_publish(NULL, 8, 0));
    NEEDS(engine, engine_stats(NULL, SIZED(stats, )));
    NEEDS(engine, engine_reclaim(NULL, NULL));
    NEEDS(engine, engine_wants_reclaim(NULL, &flag));
    NEEDS(engine, epoch_new(NULL, &epoch));
    NEEDS(engine, batch_new(NULL, &no_batch));
    NEEDS(engine, code_new(NULL, 8, &no_code));
    NEEDS(engine, family_new(NULL, SIZED(family_options, .resolver = sum), &no_family));
    NEEDS(family, family_key_of(NULL, 0, &word));
    NEEDS(family, family_lookup(NULL, 0, 0, &found));
    NEEDS(family, family_lookup_with(NULL, 0, 0, sum, NULL, &found));
    NEEDS(family, family_invalidate(NULL, &all, NULL, NULL));
    NEEDS(family, family_retarget(NULL, 8, 8, NULL, NULL));
    NEEDS(family, family_replace(NULL, &constant, &constant, NULL, NULL));
    NEEDS(family, family_visit(NULL, NULL, NULL));
    NEEDS(family, site_new(NULL, 0, NULL, &no_site));
    NEEDS(family, batch_invalidate(batch, NULL, &all));
    NEEDS(site, site_id(NULL, &word));
    NEEDS(site, site_entry(NULL, &address));
    NEEDS(site, site_lookup(NULL, 0, &found));
    NEEDS(site, site_lookup_with(NULL, 0, sum, NULL, &found));
    NEEDS(site, site_dispatch(NULL, 0, &found));
    NEEDS(site, site_set_counting(NULL, true));
    NEEDS(site, site_reorder(NULL));
    NEEDS(site, site_reset(NULL, NULL, NULL));
    NEEDS(site, site_profile(NULL, NULL, NULL, SIZED(profile, )));
    NEEDS(site, site_dump(NULL, NULL, 0, &len));
    NEEDS(site, site_attach(NULL, code, 0, &no_attachment));
    NEEDS(site, site_attach_foreign(NULL, 8, write_text, NULL, &no_attachment));
    NEEDS(site, batch_reset(batch, NULL));
    NEEDS(code, site_attach(site, NULL, 0, &no_attachment));
    NEEDS(code, code_start(NULL, &address));
    NEEDS(code, code_write(NULL, 0, bytes, 1));
    NEEDS(code, code_publish(NULL));
    NEEDS(batch, batch_invalidate(NULL, family, &all));
    NEEDS(batch, batch_retarget(NULL, family, 8, 8));
    NEEDS(batch, batch_replace(NULL, family, &constant, &constant));
    NEEDS(batch, batch_reset(NULL, site));
    NEEDS(batch, batch_finish(NULL, NULL, NULL));
    NEEDS(miss, miss_answer(NULL, &constant));
    NEEDS(miss, miss_once(NULL));
    NEEDS(miss, miss_depends_on(NULL, 0));
    NEEDS(miss, miss_for_every_receiver(NULL, 0));
    NEEDS(miss, miss_arg(NULL, 0, &place));
    NEEDS(miss, miss_register(NULL, 0, &place));
    NEEDS(patch, patch_store(NULL, bytes));
    NEEDS(family, family_handler(NULL, NULL, 0, &kind));
    NEEDS(family, family_handler_roles(NULL, 32, &kind, &kind));
    NEEDS(family, family_run(NULL, &constant, NULL, 0, NULL, 0, &found));
    NEEDS(family, family_second_key_of(NULL, 0, &word));
    NEEDS(family, family_lookup2(NULL, 0, 0, 0, NULL, NULL, &found));
    NEEDS(site, site_lookup2(NULL, 0, 0, NULL, NULL, &found));
    NEEDS(site, site_dispatch2(NULL, 0, 0, &found));
    NEEDS(family, family_slot_len(NULL, 0, 0, &constant, &len));
    NEEDS(site, site_attach_slot(NULL, code, 0, 8, 8, &no_slot));
    NEEDS(code, site_attach_slot(site, NULL, 0, 8, 8, &no_slot));
    NEEDS(site, site_attach_slot_foreign(NULL, 8, 8, 16, write_text, NULL, &no_slot));
    NEEDS(site, site_attach_slot_with(NULL, code, 0, 8, 8, NULL, &no_slot));
    NEEDS(code, site_attach_slot_with(site, NULL, 0, 8, 8, NULL, &no_slot));
    NEEDS(site, site_attach_slot_foreign_with(NULL, 8, 8, 16, write_text, NULL, NULL, &no_slot));
    NEEDS(site, site_slot_len(NULL, NULL, &len));
    NEEDS(family, family_cold_slot_len(NULL, &constant, NULL, &len));
    NEEDS(site, site_return_addresses(NULL, NULL, 0, &len));
    NEEDS(slot, slot_is_armed(NULL, &flag));
    NEEDS(engine, watch_new(NULL, 0, &no_watch));
    NEEDS(watch, watch_add_case(NULL, site, SIZED(case, )));
    NEEDS(site, watch_add_case(watch, NULL, SIZED(case, )));
    NEEDS(watch, watch_add_token(NULL, family, 0));
    NEEDS(family, watch_add_token(watch, NULL, 0));
    NEEDS(watch, watch_has_fired(NULL, &flag));
    NEEDS(watch, watch_attach(NULL, code, 0, 8, &no_watchpoint));
    NEEDS(code, watch_attach(watch, NULL, 0, 8, &no_watchpoint));
    NEEDS(watch, watch_attach_foreign(NULL, 8, 16, write_text, NULL, &no_watchpoint));
    NEEDS(epoch, engine_reclaim(engine, NULL));
    CHECK(!picache_engine_is_stub(NULL, 0));
    CHECK(!picache_engine_faulting_caller(NULL, 0, 8, 0, &address, &address));
    CHECK(!picache_engine_faulting_slot(NULL, 0, &word, &word, &address));
    picache_slot_free(NULL), picache_watch_free(NULL), picache_watchpoint_free(NULL);
    picache_engine_free(NULL), picache_family_free(NULL), picache_site_free(NULL);
    picache_code_free(NULL), picache_attachment_free(NULL);
    picache_epoch_free(NULL), picache_batch_free(NULL);
}

static void other_nulls(void) {
    NEEDS(out, engine_new(NULL, NULL));
    NEEDS(out, engine_stats(engine, NULL));
    NEEDS(out, engine_wants_reclaim(engine, NULL));
    NEEDS(out, site_entry(site, NULL));
    NEEDS(out, site_lookup(site, 0, NULL));
    NEEDS(options, family_new(engine, NULL, &no_family));
    NEEDS(resolver, family_new(engine, SIZED(family_options, ), &no_family));
    NEEDS(resolver, site_lookup_with(site, 0, NULL, NULL, &found));
    NEEDS(resolver, family_lookup_with(family, 0, 0, NULL, NULL, &found));
    NEEDS(visitor, family_visit(family, NULL, NULL));
    NEEDS(scope, family_invalidate(family, NULL, NULL, NULL));
    NEEDS(site, batch_invalidate(batch, family, SIZED(scope, .kind = PICACHE_SCOPE_SITE)));
    NEEDS(target, batch_invalidate(batch, family, SIZED(scope, .kind = PICACHE_SCOPE_TARGET)));
    NEEDS(predicate, batch_invalidate(batch, family, SIZED(scope, .kind = PICACHE_SCOPE_MATCHING)));
    NEEDS(to, family_retarget(family, 8, 0, NULL, NULL));
    NEEDS(from, family_replace(family, NULL, &constant, NULL, NULL));
    NEEDS(code, batch_replace(batch, family, &constant, ACTION(CALL_WITH, )));
    NEEDS(bytes, code_write(code, 0, NULL, 1));
    NEEDS(start, engine_publish(engine, 0, 1));
    NEEDS(branch, site_attach_foreign(site, 0, write_text, NULL, &no_attachment));
    NEEDS(writer, site_attach_foreign(site, 8, NULL, NULL, &no_attachment));
    NEEDS(buffer, sequence(PICACHE_SEQUENCE_CALL, 0, NULL, 32, &len, NULL));
    NEEDS(len, sequence(PICACHE_SEQUENCE_CALL, 0, bytes, 32, NULL, NULL));
    NEEDS(ops, family_handler(family, NULL, 1, &kind));
    NEEDS(action, family_run(family, NULL, NULL, 0, NULL, 0, &found));
    NEEDS(arguments, family_run(family, &constant, NULL, 1, NULL, 0, &found));
    NEEDS(pinned, family_run(family, &constant, NULL, 0, NULL, 1, &found));
    NEEDS(out, family_run(family, &constant, NULL, 0, NULL, 0, NULL));
    NEEDS(action, family_slot_len(family, 0, 0, NULL, &len));
    NEEDS(gate, site_attach_slot_foreign(site, 0, 8, 16, write_text, NULL, &no_slot));
    NEEDS(fallback, site_attach_slot_foreign(site, 8, 8, 0, write_text, NULL, &no_slot));
    NEEDS(writer, site_attach_slot_foreign(site, 8, 8, 16, NULL, NULL, &no_slot));
    NEEDS(gate, site_attach_slot_foreign_with(site, 0, 8, 16, write_text, NULL, NULL, &no_slot));
    NEEDS(fallback, site_attach_slot_foreign_with(site, 8, 8, 0, write_text, NULL, NULL, &no_slot));
    NEEDS(writer, site_attach_slot_foreign_with(site, 8, 8, 16, NULL, NULL, NULL, &no_slot));
    NEEDS(out, site_attach_slot_with(site, code, 0, 8, 8, NULL, NULL));
    NEEDS(out, site_slot_len(site, NULL, NULL));
    NEEDS(like, family_cold_slot_len(family, NULL, NULL, &len));
    NEEDS(out, family_cold_slot_len(family, &constant, NULL, NULL));
    NEEDS(buffer, site_return_addresses(site, NULL, 1, &len));
    NEEDS(len, site_return_addresses(site, &address, 1, NULL));
    NEEDS(answer, watch_add_case(watch, site, NULL));
    NEEDS(target, watch_attach(watch, code, 0, 0, &no_watchpoint));
    NEEDS(gate, watch_attach_foreign(watch, 0, 16, write_text, NULL, &no_watchpoint));
    NEEDS(writer, watch_attach_foreign(watch, 8, 16, NULL, NULL, &no_watchpoint));
    NEEDS(len, site_dump(site, NULL, 0, NULL));
}

#define ENGINE(...) picache_engine_new(SIZED(engine_options, __VA_ARGS__), &no_engine)
#define DESCRIBE(...) \
    picache_family_new(engine, SIZED(family_options, .resolver = sum, __VA_ARGS__), &no_family)
#define KEY(...) \
    DESCRIBE(.key = (picache_step[]){__VA_ARGS__}, .key_len = LEN(((picache_step[]){__VA_ARGS__})))
#define CONVENTION(...) DESCRIBE(.convention = SIZED(convention, __VA_ARGS__))
#define TABLES(...) DESCRIBE(.tables = SIZED(tables, __VA_ARGS__))
#define SITE(...) picache_site_new(family, 0, SIZED(site_options, __VA_ARGS__), &no_site)

static void bad_values(void) {
    UNKNOWN(ENGINE(.flags = 256));
    // Older headers call this flag PICACHE_ENGINE_NO_UNWIND_INFO.
    UNKNOWN(ENGINE(.flags = 64));
    UNKNOWN(DESCRIBE(.flags = 16));
    UNKNOWN(KEY({.kind = 0}));
    UNKNOWN(CONVENTION(.data_in = 3));
    UNKNOWN(CONVENTION(.result_in = PICACHE_IN_ARG));
    FAILS(INVALID_CONVENTION, "twice",
          CONVENTION(.tag_registers = (uint8_t[]){3, 3}, .tags = (uint64_t[]){1, 2}, .tags_len = 2));
    UNKNOWN(TABLES(.classes = 3));
    UNKNOWN(TABLES(.vtable = 3));
    UNKNOWN(TABLES(.itable = 3));
    UNKNOWN(TABLES(.flags = 8));
    UNKNOWN(SITE(.flags = 8));
    UNKNOWN(SITE(.fallback = 3));
    UNKNOWN(picache_family_invalidate(family, SIZED(scope, ), NULL, NULL));
    UNKNOWN(picache_family_replace(family, &constant, &(picache_action){.kind = 6}, NULL, NULL));
    UNKNOWN(picache_sequence(0, 0, bytes, 32, &len, NULL));
    // Older headers call this number PICACHE_SEQUENCE_TAIL_CALL.
    FAILS(INVALID_ARGUMENT, "use picache_family_tail_call", picache_sequence(2, 0, bytes, 32, &len, NULL));
    FAILS(INVALID_ARGUMENT, "reserved", ENGINE(.reserved = 1));
    FAILS(INVALID_ARGUMENT, "reserved", TABLES(.reserved = 1));
    FAILS(INVALID_ARGUMENT, "reserved", KEY({.kind = PICACHE_STEP_NULL, .reserved = 1}));
    FAILS(INVALID_ARGUMENT, "`key` is null", DESCRIBE(.key_len = 1));
    FAILS(INVALID_ARGUMENT, "cannot have", DESCRIBE(.key = first_word, .key_len = SIZE_MAX));
    FAILS(INVALID_ARGUMENT, "`scratch` is null", CONVENTION(.scratch_len = 1));
    FAILS(INVALID_ARGUMENT, "both", DESCRIBE(.relink_limit = 1, .flags = PICACHE_FAMILY_NO_RELINK_LIMIT));
    FAILS(INVALID_ARGUMENT, "end of memory", picache_engine_publish(engine, 8, SIZE_MAX));
    FAILS(INVALID_ARGUMENT, "`second_key` is null", DESCRIBE(.second_key_len = 1));
    FAILS(INVALID_ARGUMENT, "needs steps", DESCRIBE(.flags = PICACHE_FAMILY_SECOND_IS_SELECTOR));
    FAILS(INVALID_ARGUMENT, "`answer->size`", picache_watch_add_case(watch, site, &(picache_case){0}));
    UNKNOWN(picache_watch_add_case(watch, site, SIZED(case, )));
    FAILS(INVALID_KEY, "first", KEY(PICACHE_KEY_MASK(1), PICACHE_KEY_ARG(1)));
    FAILS(INVALID_KEY, "below 64", KEY(PICACHE_KEY_SHIFT_RIGHT(64)));
    FAILS(INVALID_CONVENTION, "too few", CONVENTION(.scratch = (uint8_t[]){10}, .scratch_len = 1));
    FAILS(INVALID_TABLES, "no vtable", SITE(.fallback = PICACHE_FALLBACK_VTABLE));
    FAILS(OUT_OF_RANGE, "offset", KEY(PICACHE_KEY_LOAD64(1u << 31)));
    FAILS(OUT_OF_RANGE, "register", CONVENTION(.data_in = PICACHE_IN_REGISTER, .data = 256));
    FAILS(OUT_OF_RANGE, "row_stride", TABLES(.row_stride = 65536));
    FAILS(OUT_OF_RANGE, "limit", SITE(.limit = 17));
    FAILS(OUT_OF_RANGE, "relink", DESCRIBE(.relink_limit = 256));
    FAILS(OUT_OF_RANGE, "budget", ENGINE(.budget = 1));
    FAILS(OUT_OF_RANGE, "length", picache_code_new(engine, 0, &no_code));
}

static void other_engines(void) {
    picache_engine *other = new_engine(SIZED(engine_options, .budget = 1 << 16));
    FAILS(BUDGET_EXHAUSTED, "65536", picache_code_new(other, 1 << 20, &no_code));
    FAILS(WRONG_OWNER, "engine", picache_batch_invalidate(batch, FAMILY(other, .flags = 0), &all));
    FAILS(WRONG_OWNER, "engine", picache_watch_add_token(watch, FAMILY(other, .flags = 0), 0));
    OK(picache_epoch_new(other, &epoch));
    FAILS(WRONG_OWNER, "epoch", picache_engine_reclaim(engine, epoch));
    other = new_engine(SIZED(engine_options, .flags = PICACHE_ENGINE_LOOKUP_ONLY));
    FAILS(LOOKUP_ONLY, "lookup-only", picache_engine_patching(other));
}

static void muddled(void *context, const picache_question *question, picache_miss *miss) {
    sum(context, question, miss);
    FAILS(INVALID_ARGUMENT, "lookup", picache_miss_arg(miss, 0, &place));
    NEEDS(action, miss_answer(miss, NULL));
    NEEDS(code, miss_answer(miss, ACTION(CALL, )));
}

static void needy(void *context, const picache_question *question, picache_miss *miss) {
    for (int i = 0; i < PICACHE_MAX_TOKENS; i++) OK(picache_miss_depends_on(miss, i));
    FAILS(OUT_OF_RANGE, "tokens", picache_miss_depends_on(miss, 1000));
    sum(context, question, miss);
}

static void bad_resolvers(void) {
    picache_family *mute = FAMILY(engine, .resolver = silent);
    FAILS(NO_ANSWER, "no answer", picache_family_lookup(mute, 0, 1, &found));
    FAILS(NO_ANSWER, "no answer", picache_family_lookup2(mute, 0, 1, 2, NULL, NULL, &found));
    FAILS(NO_ANSWER, "no answer", picache_site_lookup2(site, 1, 2, silent, NULL, &found));
    FAILS(NO_ANSWER, "no answer", picache_site_dispatch(new_site(mute, 0, NULL), OBJECT(1), &found));
    FAILS(NO_ANSWER, "no answer", picache_site_lookup_with(site, 1, muddled, NULL, &found));
    CHECK(!picache_site_lookup_with(site, 1, needy, NULL, &found) && found.word == 101);
    CHECK(profile_of(site).cases == 0);
}

static void *fail_elsewhere(void *unused) {
    CHECK(!*picache_last_error());
    NEEDS(code, code_publish(NULL));
    return unused;
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .context = NULL);
    site = new_site(family, 100, NULL);
    OK(picache_code_new(engine, 32, &code));
    OK(picache_batch_new(engine, &batch));
    OK(picache_watch_new(engine, 0, &watch));
    null_handles();
    other_nulls();
    bad_values();
    other_engines();
    bad_resolvers();

    pthread_t thread;
    NEEDS(site, site_reorder(NULL));
    CHECK(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    CHECK(call(site, OBJECT(1)) == 101 && strstr(picache_last_error(), "`site`"));

    // A batch keeps its engine alive.
    picache_site_free(site), picache_code_free(code), picache_family_free(family);
    picache_watch_free(watch), picache_engine_free(engine);
    OK(picache_batch_finish(batch, NULL, NULL));
}
