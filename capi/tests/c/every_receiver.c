// An answer that is right for every receiver, until its token is invalidated.
#include "slot.h"

enum { EARLIER_TOKEN = 6, NOT_OVERRIDDEN = 7, LATER_TOKEN = 8, INHERITED = 42 };

static picache_engine *engine;
static picache_family *family;
static bool is_overridden;

static void analyse(void *context, const picache_question *question, picache_miss *miss) {
    if (is_overridden) {
        sum(context, question, miss);
        return;
    }
    answer(miss, PICACHE_ACTION_CONSTANT, 0, INHERITED);
    OK(picache_miss_depends_on(miss, EARLIER_TOKEN));
    OK(picache_miss_for_every_receiver(miss, NOT_OVERRIDDEN));
    OK(picache_miss_depends_on(miss, LATER_TOKEN));
}

static void bound_until_invalidated(uint64_t token) {
    picache_site *site = new_site(family, 100, NULL);
    sender it = new_sender(engine, site, cold_slot_len(family, ACTION(CONSTANT, .word = 101), NULL), NULL);
    is_overridden = false;
    CHECK(it.send(OBJECT(1), 0) == INHERITED + BY_FALLBACK);
    CHECK(it.send(OBJECT(2), 0) == INHERITED && call(site, OBJECT(3)) == INHERITED);
    CHECK(profile_of(site).state == PICACHE_STATE_BOUND && profile_of(site).misses == 1);

    is_overridden = true;
    OK(picache_family_invalidate(family, SCOPE(TOKEN, .token = token), NULL, NULL));
    CHECK(profile_of(site).state == PICACHE_STATE_UNLINKED && !is_armed(it.slot));
    CHECK(it.send(OBJECT(1), 0) == 101 + BY_FALLBACK && it.send(OBJECT(2), 0) == 102 + BY_FALLBACK);
    CHECK(profile_of(site).state == PICACHE_STATE_POLYMORPHIC);
    reclaim(engine);
    CHECK(it.send(OBJECT(1), 0) == 101 && it.send(OBJECT(2), 0) == 102);

    // A site that has cases caches such an answer for one key.
    is_overridden = false;
    CHECK(call(site, OBJECT(3)) == INHERITED && call(site, OBJECT(1)) == 101 && profile_of(site).cases == 3);
    free_sender(&it);
    picache_site_free(site);
}

static void only_that(void *context, const picache_question *question, picache_miss *miss) {
    OK(picache_miss_for_every_receiver(miss, NOT_OVERRIDDEN));
    sum(context, question, miss);
}

static void but_once(void *context, const picache_question *question, picache_miss *miss) {
    OK(picache_miss_once(miss));
    only_that(context, question, miss);
}

static void then_refreshed(void *context, const picache_question *question, picache_miss *miss) {
    only_that(context, question, miss);
    OK(picache_miss_refresh_with(miss, question->key, 0));
    OK(picache_miss_depends_on(miss, LATER_TOKEN));
    sum(context, question, miss);
}

static void one_token_too_many(void *context, const picache_question *question, picache_miss *miss) {
    for (int i = 0; i < PICACHE_MAX_TOKENS; i++) OK(picache_miss_depends_on(miss, 100 + i));
    FAILS(OUT_OF_RANGE, "tokens", picache_miss_for_every_receiver(miss, NOT_OVERRIDDEN));
    sum(context, question, miss);
}

// The state of a new site after one lookup.
static uint32_t state_after(picache_resolver_fn resolver) {
    picache_site *site = new_site(family, 100, NULL);
    picache_action found;
    CHECK(!picache_site_lookup_with(site, 1, resolver, NULL, &found) && found.word == 101);
    return profile_of(site).state;
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .resolver = analyse);
    bound_until_invalidated(NOT_OVERRIDDEN);
    bound_until_invalidated(EARLIER_TOKEN);
    bound_until_invalidated(LATER_TOKEN);
    CHECK(state_after(only_that) == PICACHE_STATE_BOUND);
    CHECK(state_after(but_once) == PICACHE_STATE_UNLINKED);
    CHECK(state_after(then_refreshed) == PICACHE_STATE_MONOMORPHIC);
    CHECK(state_after(one_token_too_many) == PICACHE_STATE_UNLINKED);
}
