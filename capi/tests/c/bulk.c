// Making all of a function's sites at once.
#include "vm.h"

enum { SITES = 3 };
static const uint64_t selectors[SITES] = {100, 200, 300};

static picache_engine *engine;
static picache_family *family;

static uint64_t count_sites(void) {
    picache_stats stats = stats_of(engine);
    uint64_t count = 0;
    for (size_t state = 0; state < LEN(stats.sites); state++) count += stats.sites[state];
    return count;
}

static void free_sites(picache_site **sites) {
    for (int i = 0; i < SITES; i++) picache_site_free(sites[i]);
}

static void each_site_has_its_selector_and_options(void) {
    picache_site *sites[SITES];
    OK(picache_family_sites(family, selectors, NULL, SITES, sites));
    for (int i = 0; i < SITES; i++) CHECK(call(sites[i], OBJECT(1)) == selectors[i] + 1 && asked.user_word == 0);
    free_sites(sites);

    picache_site_options options[SITES];
    for (int i = 0; i < SITES; i++) options[i] = *SIZED(site_options, .user_word = 40 + i);
    options[1].flags = PICACHE_SITE_BOUND;
    OK(picache_family_sites(family, selectors, options, SITES, sites));
    for (int i = 0; i < SITES; i++) {
        CHECK(call(sites[i], OBJECT(1)) == selectors[i] + 1 && asked.user_word == 40u + i);
        CHECK(profile_of(sites[i]).state == (i == 1 ? PICACHE_STATE_BOUND : PICACHE_STATE_MONOMORPHIC));
    }
    free_sites(sites);
    OK(picache_family_sites(family, NULL, NULL, 0, NULL));
    CHECK(count_sites() == 0);
}

// The call fails, makes no site, and stores null in place of each handle.
#define MAKES_NONE(error, text, family, selectors, options) \
    do { \
        picache_site *sites[SITES]; \
        memset(sites, 0xff, sizeof sites); \
        FAILS(error, text, picache_family_sites(family, selectors, options, SITES, sites)); \
        CHECK(!sites[0] && !sites[1] && !sites[2] && count_sites() == 0); \
    } while (0)

static void one_refused_site_refuses_all(void) {
    picache_site_options options[SITES];
    for (int i = 0; i < SITES; i++) options[i] = *SIZED(site_options, );
    MAKES_NONE(INVALID_ARGUMENT, "`family` is null", NULL, selectors, options);
    MAKES_NONE(INVALID_ARGUMENT, "`selectors` is null", family, NULL, options);
    FAILS(INVALID_ARGUMENT, "`out` is null", picache_family_sites(family, selectors, options, SITES, NULL));
    picache_site *site;
    FAILS(INVALID_ARGUMENT, "cannot have", picache_family_sites(family, selectors, options, SIZE_MAX, &site));

    options[2] = *SIZED(site_options, .limit = 17);
    MAKES_NONE(OUT_OF_RANGE, "limit", family, selectors, options);
    options[2] = *SIZED(site_options, .flags = 1u << 31);
    MAKES_NONE(INVALID_ARGUMENT, "options[2]: 0x80000000 is not a known", family, selectors, options);
    options[1].size = 0;
    MAKES_NONE(INVALID_ARGUMENT, "options[1]: `size` is 0", family, selectors, options);
    options[0].size = 0;
    MAKES_NONE(INVALID_ARGUMENT, "`options->size` is 0", family, selectors, options);
}

// A newer header has longer structs, so the items of its arrays are further apart.
static void a_newer_callers_options(void) {
    struct {
        picache_site_options options;
        uint64_t later;
    } newer[SITES];
    memset(newer, 0, sizeof newer);
    for (int i = 0; i < SITES; i++) newer[i].options.size = sizeof *newer, newer[i].options.user_word = 40 + i;
    picache_site *made[SITES];
    OK(picache_family_sites(family, selectors, &newer[0].options, SITES, made));
    for (int i = 0; i < SITES; i++) CHECK(call(made[i], OBJECT(1)) == selectors[i] + 1 && asked.user_word == 40u + i);
    free_sites(made);

    newer[2].later = 1;
    MAKES_NONE(NEWER_OPTION, "options[2]", family, selectors, &newer[0].options);
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .flags = 0);
    each_site_has_its_selector_and_options();
    one_refused_site_refuses_all();
    a_newer_callers_options();
}
