// Callers built against an older or a newer header, and the layouts that must never change.
#include "vm.h"

_Static_assert(sizeof(picache_action) == 24 && sizeof(picache_step) == 32, "these cannot grow");
_Static_assert(sizeof(picache_op) == 16 && offsetof(picache_op, n) == 8, "nor can this");
_Static_assert(sizeof(picache_cached) == 48 && offsetof(picache_table, buckets) == 24, "nor these");
_Static_assert(sizeof(picache_bytes) == 16 && sizeof(picache_return_address) == 16, "nor these");
#define STAYS(type, field, offset) _Static_assert(offsetof(picache_##type, field) == offset, #type)
STAYS(engine_options, event_context, 32);
STAYS(family_options, flags, 76);
STAYS(convention, result, 52);
STAYS(tables, flags, 64);
STAYS(site_options, bound_key, 40);
STAYS(scope, context, 64);
STAYS(question, stack_pointer, 48);
STAYS(case, calls, 48);
STAYS(event, scope, 44);
STAYS(profile, patches, 32);
STAYS(stats, storms, 360);
STAYS(family_options, second_key_len, 88);
STAYS(convention, tags_len, 72);
STAYS(question, second_key, 56);
STAYS(case, stamp, 64);
STAYS(convention, base_address, 88);
STAYS(stats, small_slots, 376);
STAYS(slot_options, near_address, 56);
STAYS(stats, trials, 400);
STAYS(slot_options, spare_bytes, 72);

// What lies past an older caller's struct is rubbish, and must not be read.
static void older(picache_engine *engine) {
    picache_family_options options = {.size = 80, .resolver = sum};
    memset((char *)&options + 80, 0xff, sizeof options - 80);
    picache_family *family;
    OK(picache_family_new(engine, &options, &family));
    picache_site *site = new_site(family, 100, NULL);
    CHECK(call(site, 1) == 101 && asked.second_key == 0);

    picache_watch *watch;
    OK(picache_watch_new(engine, 0, &watch));
    picache_case seen = last_case(site);
    seen.size = 56, seen.second_key = seen.stamp = UINT64_MAX;
    OK(picache_watch_add_case(watch, site, &seen));

    // A copy of a newer library's case has that library's size.
    struct {
        picache_case copy;
        uint64_t rubbish;
    } newer = {last_case(site), UINT64_MAX};
    newer.copy.size = sizeof newer;
    OK(picache_watch_add_case(watch, site, &newer.copy));
}

// A convention that ends before the base register, and statistics that end before `small_slots`.
static void older_convention_and_stats(picache_engine *engine) {
    picache_convention convention = {.size = 80};
    memset((char *)&convention + 80, 0xff, sizeof convention - 80);
    CHECK(call(new_site(FAMILY(engine, .convention = &convention), 100, NULL), OBJECT(1)) == 101);

    picache_stats stats = {.size = 376, .small_slots = 99};
    OK(picache_engine_stats(engine, &stats));
    CHECK(stats.misses == stats_of(engine).misses && stats.small_slots == 99);
}

static void stats_that_end_before_hashed_bytes(picache_engine *engine) {
    picache_stats stats = {.size = 384, .small_slots = 99, .hashed_bytes = 99, .evictions = 99, .trials = 99};
    OK(picache_engine_stats(engine, &stats));
    CHECK(stats.small_slots == 0 && stats.hashed_bytes == 99 && stats.evictions == 99 && stats.trials == 99);
}

int main(void) {
    picache_engine *engine = new_engine(NULL);
    picache_family *family = FAMILY(engine, .context = NULL);
    picache_site *site;
    picache_action found;
    older(engine);
    older_convention_and_stats(engine);
    stats_that_end_before_hashed_bytes(engine);

    struct {
        picache_site_options options;
        uint64_t later;
    } in;
    memset(&in, 0xff, sizeof in);

    // A newer caller's field is refused only if it is set.
    in.options = (picache_site_options){.size = sizeof in, .user_word = 43};
    FAILS(NEWER_OPTION, "`options`", picache_site_new(family, 0, &in.options, &site));
    in.later = 0;
    site = new_site(family, 0, &in.options);
    OK(picache_site_lookup(site, 1, &found));
    CHECK(asked.user_word == 43);

    struct {
        picache_profile profile;
        uint64_t later;
    } out;
    memset(&out, 0xff, sizeof out);
    out.profile.size = sizeof out;
    OK(picache_site_profile(site, NULL, NULL, &out.profile));
    CHECK(out.profile.size == sizeof out && out.profile.misses == 1 && out.later == 0);

    size_t impossible[] = {0, 4, sizeof(void *), 32, 52, 4104, SIZE_MAX};
    for (size_t i = 0; i < LEN(impossible); i++) {
        in.options.size = out.profile.size = impossible[i];
        FAILS(INVALID_ARGUMENT, "`out->size`", picache_site_profile(site, NULL, NULL, &out.profile));
        picache_site *refused = site;
        FAILS(INVALID_ARGUMENT, "`options->size`", picache_site_new(family, 0, &in.options, &refused));
        CHECK(!refused);
    }
}
