// The header's inline search agrees with the library's, in every state. This is C99 and C++17 too.
#include <picache.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))
#define OK(call) CHECK((call) == PICACHE_OK)
#define ZEROED(name) (memset(&(name), 0, sizeof(name)), (name).size = sizeof(name))

static picache_engine *engine;
static uint32_t handler;
static int questions;

static picache_action answer_for(uint64_t key, uint64_t second_key) {
    picache_action action = {PICACHE_ACTION_CONSTANT, 0, 0, key * 3 + second_key};
    if (key % 3 == 1) action.kind = PICACHE_ACTION_CALL_WITH, action.code = 0x1000;
    if (key % 3 == 2) action.kind = handler, action.code = (uintptr_t)key + 1, action.offset = -7;
    return action;
}

static void resolve(void *context, const picache_question *question, picache_miss *miss) {
    picache_action action = answer_for(question->key, question->second_key);
    (void)context;
    questions++;
    OK(picache_miss_answer(miss, &action));
}

static picache_family *new_family(bool has_two_words, uint32_t flags) {
    picache_family_options options;
    picache_family *family;
    picache_step second = PICACHE_KEY_ARG(1);
    picache_op ops[] = {PICACHE_OFFSET(), PICACHE_RETURN(0)};
    ZEROED(options);
    options.flags = flags;
    options.resolver = resolve, options.second_key = &second, options.second_key_len = has_two_words;
    OK(picache_family_new(engine, &options, &family));
    OK(picache_family_handler(family, ops, 2, &handler));
    return family;
}

static picache_site *new_site(picache_family *family, uint32_t flags) {
    picache_site_options options;
    picache_site *site;
    ZEROED(options);
    options.flags = flags;
    OK(picache_site_new(family, 5, &options, &site));
    return site;
}

// Whether a peek finds the keys. If so, it must be right.
static bool peeks(const picache_site *site, uint64_t key, uint64_t second_key) {
    picache_action found, wanted = answer_for(key, second_key);
    if (!(second_key ? picache_site_peek2(site, key, second_key, &found) : picache_site_peek(site, key, &found)))
        return false;
    CHECK(!memcmp(&found, &wanted, sizeof found));
    return true;
}

static void look_up(const picache_site *site, uint64_t key, uint64_t second_key) {
    picache_action action;
    OK(picache_site_lookup2(site, key, second_key, NULL, NULL, &action));
}

// No key is reserved: the first is zero, and the second all ones.
static uint64_t nth(int n) { return n < 2 ? (uint64_t)-n : (uint64_t)n << (n % 57); }

#define SECOND(n) (has_two_words ? (uint64_t)(n + 1) % 3 : 0)

static void reclaim(void) {
    picache_epoch *epoch;
    OK(picache_epoch_new(engine, &epoch));
    OK(picache_engine_reclaim(engine, epoch));
}

// Recovery is off, so that only an invalidation takes a key from the site.
static void every_state(bool has_two_words) {
    picache_family *family = new_family(has_two_words, PICACHE_FAMILY_NO_RECOVERY);
    picache_site *site = new_site(family, 0);
    picache_scope scope;
    int n, known;
    for (n = 0; n < 57; n++) {
        CHECK(!peeks(site, nth(n), SECOND(n)));
        // A site that turns megamorphic asks again for the cases that it had.
        for (known = n; known >= 0; known--) look_up(site, nth(known), SECOND(known));
        for (known = 0; known <= n; known++) CHECK(peeks(site, nth(known), SECOND(known)));
        CHECK(!has_two_words || !peeks(site, nth(n), SECOND(n + 1)));
    }
    ZEROED(scope);
    scope.kind = PICACHE_SCOPE_KEY;
    for (n = 3; n < 57; n++) {
        scope.key = nth(n);
        OK(picache_family_invalidate(family, &scope, NULL, NULL));
        reclaim();
        for (known = 0; known < 57; known++)
            CHECK(peeks(site, nth(known), SECOND(known)) == (known < 3 || known > n));
    }
    picache_site_free(site);
    picache_family_free(family);
}

// A site with this many receivers goes on trial, and then meets only the first two.
static void on_trial(bool has_two_words, int receivers) {
    picache_family *family = new_family(has_two_words, 0);
    picache_site *site = new_site(family, 0);
    int n, round;
    // A site that turns megamorphic asks again for the cases that it had.
    for (n = 0; n < 2 * receivers; n++) look_up(site, nth(n % receivers), SECOND(n % receivers));
    for (round = 0; round < 5; round++) {
        for (n = 0; n < receivers; n++) CHECK(peeks(site, nth(n), SECOND(n)));
        reclaim();
    }
    // The fifth epoch has started the trial. Each receiver now misses once, but asks no question.
    questions = 0;
    for (n = 0; n < receivers; n++) CHECK(!peeks(site, nth(n), SECOND(n)));
    for (n = 0; n < 2; n++) look_up(site, nth(n), SECOND(n));
    CHECK(questions == 0);
    // These rounds include the verdict.
    for (round = 0; round < 6; round++) {
        for (n = 0; n < receivers; n++) CHECK(peeks(site, nth(n), SECOND(n)) == (n < 2));
        reclaim();
    }
    picache_site_free(site);
    picache_family_free(family);
}

static void counting_and_bound_sites(void) {
    picache_family *family = new_family(false, 0);
    picache_site *counting = new_site(family, PICACHE_SITE_COUNTING);
    picache_site *bound = new_site(family, PICACHE_SITE_BOUND);
    picache_action action;
    questions = 0;
    look_up(counting, 0, 0), look_up(bound, 0, 0);
    CHECK(!peeks(counting, 0, 0) && picache_site_peek(bound, 9, &action) && action.word == 0);
    look_up(counting, 0, 0), look_up(bound, 0, 0);
    OK(picache_site_set_counting(counting, false));
    CHECK(peeks(counting, 0, 0) && questions == 2);
    picache_site_free(counting), picache_site_free(bound);
    picache_family_free(family);
}

int main(void) {
    OK(picache_engine_new_for_lookups(NULL, &engine));
    CHECK(picache_engine_patching(engine) == PICACHE_ERROR_LOOKUP_ONLY);
    every_state(false);
    every_state(true);
    on_trial(false, 5), on_trial(true, 5);
    on_trial(false, 20), on_trial(true, 20);
    counting_and_bound_sites();
    picache_engine_free(engine);
    return 0;
}
