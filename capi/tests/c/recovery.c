// Caches that forget what is no longer in use, and an engine that says when to reclaim.
#include "slot.h"

// The reclaims before a site's first trial, and from its latest new receiver to the verdict.
enum { FIRST_REST = 4, QUIET_ROUNDS = 4 };
// The reclaims after which an unused answer is hidden, and after which it is then evicted.
enum { ANSWER_REST = 32 };

static picache_event latest;
static int events;

static void note_event(void *context, const picache_event *event) {
    (void)context;
    latest = *event;
    events++;
}

static void reclaim_times(picache_engine *engine, int times) {
    for (int i = 0; i < times; i++) reclaim(engine);
}

// A site meets three receivers, and from then on only the last.
static void a_site_relearns(bool recovers) {
    picache_engine *engine = new_engine(SIZED(engine_options, .on_event = note_event));
    picache_family *family = FAMILY(engine, .flags = recovers ? 0 : PICACHE_FAMILY_NO_RECOVERY);
    picache_site *site = new_site(family, 100, NULL);
    for (uint64_t key = 1; key <= 3; key++) CHECK(call(site, OBJECT(key)) == 100 + key);
    events = questions = 0;

    reclaim_times(engine, FIRST_REST);
    CHECK(stats_of(engine).trials == 0);
    reclaim(engine);
    CHECK(stats_of(engine).trials == (recovers ? 1 : 0));
    CHECK(call(site, OBJECT(3)) == 103);

    reclaim_times(engine, QUIET_ROUNDS);
    CHECK(events == 0 && profile_of(site).cases == 3);
    reclaim(engine);
    if (recovers) {
        CHECK(events == 1 && latest.reason == PICACHE_REASON_RELEARN && latest.scope == 0);
        CHECK(latest.from == PICACHE_STATE_POLYMORPHIC && latest.to == PICACHE_STATE_MONOMORPHIC);
        CHECK(profile_of(site).cases == 1 && last_case(site).key == 3);
    } else {
        CHECK(events == 0 && profile_of(site).cases == 3);
    }
    CHECK(call(site, OBJECT(3)) == 103 && questions == 0);
}

static void an_unused_answer_is_evicted(bool recovers) {
    picache_engine *engine = new_engine(NULL);
    picache_family *family = FAMILY(engine, .flags = recovers ? 0 : PICACHE_FAMILY_NO_RECOVERY);
    picache_action found;
    CHECK(stats_of(engine).hashed_bytes == 0);
    OK(picache_family_lookup(family, 100, 1, &found));
    uint64_t bytes = stats_of(engine).hashed_bytes;
    CHECK(bytes > 0);

    reclaim_times(engine, 2 * ANSWER_REST);
    picache_stats stats = stats_of(engine);
    CHECK(stats.evictions == 0 && stats.hashed_answers == 1 && stats.hashed_bytes == bytes);
    reclaim(engine);
    stats = stats_of(engine);
    if (recovers) {
        CHECK(stats.evictions == 1 && stats.hashed_answers == 0 && stats.hashed_bytes == 0);
    } else {
        CHECK(stats.evictions == 0 && stats.hashed_answers == 1 && stats.hashed_bytes == bytes);
    }
}

static bool wants_reclaim(const picache_engine *engine) {
    bool wants;
    OK(picache_engine_wants_reclaim(engine, &wants));
    return wants;
}

static void enough_garbage_is_worth_a_reclaim(void) {
    enum { BUDGET = 1 << 20, WORTHWHILE = BUDGET / 256 };
    picache_engine *engine = new_engine(SIZED(engine_options, .budget = BUDGET));
    picache_site *site = new_site(FAMILY(engine, .flags = 0), 100, NULL);
    picache_action found;
    for (uint64_t key = 0; stats_of(engine).garbage_bytes < WORTHWHILE; key++) {
        CHECK(!wants_reclaim(engine) && key < WORTHWHILE);
        OK(picache_site_lookup(site, key, &found));
        OK(picache_site_reset(site, NULL, NULL));
    }
    CHECK(wants_reclaim(engine));
    reclaim(engine);
    CHECK(!wants_reclaim(engine));
}

int main(void) {
    a_site_relearns(true);
    a_site_relearns(false);
    an_unused_answer_is_evicted(true);
    an_unused_answer_is_evicted(false);
    enough_garbage_is_worth_a_reclaim();
}
