// Invalidation, batches, reports, events, profiles and statistics.
#include "vm.h"

static picache_engine *engine;
static picache_family *family;
static picache_site *sites[2];
static picache_event event;
static picache_case cases[8];
static size_t cases_len;

static uint64_t one(void) { return 1; }
static uint64_t two(void) { return 2; }
static uint64_t three(void) { return 3; }

static void resolve(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    answer(miss, PICACHE_ACTION_CALL, (uintptr_t)(question->key == 1 ? one : two), 0);
    OK(picache_miss_depends_on(miss, 7));
    OK(picache_miss_depends_on(miss, question->selector + question->key));
}

static void on_event(void *last, const picache_event *seen) { *(picache_event *)last = *seen; }

static void keep(void *len, const picache_case *seen) {
    CHECK(*(size_t *)len < LEN(cases) && seen->size == sizeof *seen);
    cases[(*(size_t *)len)++] = *seen;
}

static bool has_selector(void *selector, const picache_case *seen) {
    return seen->selector == (uintptr_t)selector;
}

// A site's user word is its index, and the report is a set of them.
static void note(void *set, uint64_t site_id, uint64_t user_word) {
    uint64_t id;
    OK(picache_site_id(sites[user_word], &id));
    CHECK(id == site_id);
    *(unsigned *)set += 1u << user_word;
}

static void warm(void) {
    for (int i = 0; i < 2; i++) {
        OK(picache_site_reset(sites[i], NULL, NULL));
        CHECK(call(sites[i], OBJECT(1)) == 1 && call(sites[i], OBJECT(2)) == 2);
    }
}

static void scopes(void) {
    struct {
        picache_scope *scope;
        unsigned left[2];
    } table[] = {
        {SCOPE(ALL, ), {0, 0}},
        {SCOPE(KEY, .key = 1), {1, 1}},
        {SCOPE(SELECTOR, .selector = 200), {2, 0}},
        {SCOPE(PAIR, .selector = 100, .key = 2), {1, 2}},
        {SCOPE(TARGET, .target = (uintptr_t)two), {1, 1}},
        {SCOPE(TOKEN, .token = 201), {2, 1}},
        {SCOPE(SITE, .site = sites[0]), {0, 2}},
        {SCOPE(MATCHING, .predicate = has_selector, .context = (void *)200), {2, 0}},
    };
    for (size_t i = 0; i < LEN(table); i++) {
        unsigned reported = 0, kind = table[i].scope->kind;
        warm();
        OK(picache_family_invalidate(family, table[i].scope, note, &reported));
        for (int s = 0; s < 2; s++) CHECK(profile_of(sites[s]).cases == table[i].left[s]);
        CHECK(reported == (table[i].left[0] < 2) + 2u * (table[i].left[1] < 2));
        CHECK(event.reason == PICACHE_REASON_INVALIDATED && event.scope == kind);
        CHECK(stats_of(engine).invalidations[kind] == 1);
    }
}

static void rewriting(bool batched) {
    picache_action *from = ACTION(CALL, .code = (uintptr_t)two), *to = ACTION(CONSTANT, .word = 4);
    picache_batch *batch;
    unsigned reported = 0;
    warm();
    if (batched) {
        OK(picache_batch_new(engine, &batch));
        OK(picache_batch_retarget(batch, family, (uintptr_t)one, (uintptr_t)three));
        OK(picache_batch_replace(batch, family, from, to));
        OK(picache_batch_reset(batch, sites[1]));
        OK(picache_batch_finish(batch, note, &reported));
        CHECK(reported == 3);
    } else {
        OK(picache_family_retarget(family, (uintptr_t)one, (uintptr_t)three, note, &reported));
        OK(picache_family_replace(family, from, to, note, &reported));
        CHECK(event.reason == PICACHE_REASON_RETARGET);
        OK(picache_site_reset(sites[1], note, &reported));
        CHECK(reported == 3 + 3 + 2);
    }
    CHECK(event.reason == PICACHE_REASON_RESET && event.selector == 200 && event.user_word == 1);
    CHECK(event.from == PICACHE_STATE_POLYMORPHIC && event.to == PICACHE_STATE_UNLINKED);
    CHECK(call(sites[0], OBJECT(1)) == 3 && call(sites[0], OBJECT(2)) == 4);

    OK(picache_batch_new(engine, &batch));
    OK(picache_batch_invalidate(batch, family, SCOPE(ALL, )));
    picache_batch_free(batch);
    CHECK(call(sites[0], OBJECT(1)) == 1);
    CHECK(event.reason == PICACHE_REASON_MISS && event.to == PICACHE_STATE_MONOMORPHIC);
}

static void profiles(void) {
    warm();
    OK(picache_family_visit(family, keep, &cases_len));
    CHECK(cases_len == 4 && cases[0].calls == PICACHE_NOT_COUNTED);
    CHECK(profile_of(sites[0]).other_calls == PICACHE_NOT_COUNTED);

    OK(picache_site_set_counting(sites[0], true));
    CHECK(event.reason == PICACHE_REASON_COUNTING);
    for (int i = 0; i < 4; i++) call(sites[0], OBJECT(i ? 2 : 1));
    OK(picache_site_reorder(sites[0]));
    CHECK(event.reason == PICACHE_REASON_REORDER);
    picache_profile profile = {.size = sizeof profile};
    cases_len = 0;
    OK(picache_site_profile(sites[0], keep, &cases_len, &profile));
    CHECK(profile.cases == 2 && cases_len == 2 && profile.other_calls == 0 && profile.patches > 0);
    CHECK(cases[0].key == 2 && cases[0].calls == 3 && cases[0].action.code == (uintptr_t)two);
    CHECK(cases[1].selector == 100 && cases[1].calls == 1);

    picache_stats stats = stats_of(engine);
    CHECK(stats.sites[PICACHE_STATE_POLYMORPHIC] == 2 && stats.links == 2 && stats.retargets == 4);

    size_t len;
    FAILS(BUFFER_TOO_SMALL, "needs", picache_site_dump(sites[0], NULL, 0, &len));
    char *text = malloc(len);
    OK(picache_site_dump(sites[0], text, len, &len));
    CHECK(strlen(text) + 1 == len && strstr(text, "polymorphic"));
    free(text);

    picache_site *counted = new_site(family, 0, SIZED(site_options, .flags = PICACHE_SITE_COUNTING));
    CHECK(profile_of(counted).other_calls == 0);
}

static bool storms(picache_family *stormy, int invalidations) {
    picache_site *site = new_site(stormy, 0, NULL);
    while (invalidations--) {
        call(site, OBJECT(1));
        OK(picache_family_invalidate(stormy, SCOPE(ALL, ), NULL, NULL));
    }
    return profile_of(site).state == PICACHE_STATE_HASHED;
}

int main(void) {
    engine = new_engine(SIZED(engine_options, .on_event = on_event, .event_context = &event));
    family = FAMILY(engine, .resolver = resolve);
    for (int i = 0; i < 2; i++) {
        sites[i] = new_site(family, 100 * (i + 1), SIZED(site_options, .user_word = i));
    }
    scopes();
    rewriting(false);
    rewriting(true);
    profiles();
    CHECK(storms(FAMILY(engine, .relink_limit = 2), 2) && event.reason == PICACHE_REASON_STORM);
    CHECK(storms(FAMILY(engine, .flags = 0), 20));
    CHECK(!storms(FAMILY(engine, .flags = PICACHE_FAMILY_NO_RELINK_LIMIT), 20));
}
