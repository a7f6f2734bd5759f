// The length of a slot for a warm site and for a cold one, and the count of slots that are too small.
#include "slot.h"

enum { SHAPES = 4 };

// The length of the shortest instruction.
#ifdef __x86_64__
enum { SHORTEST = 1 };
#else
enum { SHORTEST = 4 };
#endif

static picache_engine *engine;
static picache_family *family;

// Sends to each shape, and gives the number that the slot served.
static int shapes_served(const sender *it) {
    int served = 0;
    for (uint64_t key = 1; key <= SHAPES; key++) {
        uint64_t result = it->send(OBJECT(key), 0);
        CHECK(result % BY_FALLBACK == 100 + key);
        served += result < BY_FALLBACK;
    }
    return served;
}

static void warm_site(void) {
    picache_site *site = new_site(family, 100, NULL);
    CHECK(slot_len_of(site, NULL) == 0);
    CHECK(call(site, OBJECT(1)) == 101);
    size_t for_one = slot_len_of(site, NULL);
    CHECK(for_one > 0 && for_one == slot_len_of(site, SIZED(slot_options, )));
    sender small = new_sender(engine, site, for_one, NULL);
    CHECK(small.send(OBJECT(1), 0) == 101 && stats_of(engine).small_slots == 0);

    // The slot has no room for a probe, so it keeps one case. The next epoch finds that out.
    CHECK(shapes_served(&small) == 1 && stats_of(engine).small_slots == 0);
    reclaim(engine);
    CHECK(shapes_served(&small) == 1 && stats_of(engine).small_slots == 1);

    size_t for_all = slot_len_of(site, NULL);
    sender large = new_sender(engine, site, for_all, NULL);
    CHECK(for_all > for_one && shapes_served(&large) == SHAPES && stats_of(engine).small_slots == 1);
    free_sender(&small);
    CHECK(stats_of(engine).small_slots == 0);

    OK(picache_site_set_counting(site, true));
    CHECK(slot_len_of(site, NULL) == 0);
    free_sender(&large);
}

static void cold_site(void) {
    picache_site *site = new_site(family, 100, NULL);
    sender it = new_sender(engine, site, cold_slot_len(family, ACTION(CONSTANT, .word = 101), NULL), NULL);
    CHECK(shapes_served(&it) == 0);
    reclaim(engine);
    CHECK(shapes_served(&it) == SHAPES && stats_of(engine).small_slots == 0);
    free_sender(&it);
}

static void methods(void) {
    uintptr_t callee = (uintptr_t)second_argument;
    picache_action *action = ACTION(CALL, .code = callee);
    picache_family *calls = FAMILY(engine, .resolver = fixed, .context = action);
    picache_site *site = new_site(calls, 100, NULL);
    CHECK(call(site, OBJECT(1)) == 0);
    CHECK(cold_slot_len(calls, action, NULL) == 0 && slot_len_of(site, NULL) == 0);
    CHECK(slot_len_of(site, MAY_CALL) > 0 && slot_len_of(site, MAY_CALL) <= cold_slot_len(calls, action, MAY_CALL));

    // A call of code that is out of branch range takes more bytes.
    picache_slot_options *options = MAY_CALL;
    options->near_address = callee;
    size_t in_range = slot_len_of(site, options);
    options->near_address = callee + (1ull << 40);
    CHECK(in_range < slot_len_of(site, options));

    // The length has no byte to spare.
    size_t exact = slot_len_of(site, MAY_CALL);
    sender fits = new_sender(engine, site, exact, MAY_CALL);
    CHECK(fits.send(OBJECT(1), 7) == 7 && stats_of(engine).small_slots == 0);
    sender too_short = new_sender(engine, site, exact - SHORTEST, MAY_CALL);
    CHECK(too_short.send(OBJECT(1), 7) == 7 + BY_FALLBACK && stats_of(engine).small_slots == 1);
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .context = NULL);
    warm_site();
    cold_site();
    methods();
}
