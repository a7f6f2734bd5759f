// A generational collector, whose minor collections move each young key up by STEP_BYTES.
#include "vm.h"

enum { STEP_BYTES = 0x1000, SELECTOR = 100, USER_WORD = 9, NO_SUCH_FATE = 3 };

static picache_family *family;
// What becomes of the keys 1 to 4, wherever they have moved to.
static uint32_t fates[5];
// A bit for each of those keys that the latest collection was shown.
static unsigned keys_shown;
static uint64_t reported;

static uint32_t move(void *context, uint32_t role, uint64_t *word) {
    CHECK(context == &reported);
    if (role != PICACHE_WORD_KEY) return PICACHE_FATE_OLD;
    uint64_t key = *word % STEP_BYTES;
    CHECK(key < LEN(fates) && !(keys_shown >> key & 1));
    keys_shown |= 1u << key;
    *word += STEP_BYTES;
    return fates[key];
}

static void report(void *last, uint64_t site_id, uint64_t user_word) {
    (void)site_id;
    *(uint64_t *)last = user_word;
}

static picache_status collect(void) {
    keys_shown = 0, reported = 0;
    return picache_family_relocate_young(family, move, report, &reported);
}

// Whether the site has the first answer for `key`, now that it has moved this many times.
static bool has_followed(const picache_site *site, uint64_t key, uint64_t moves) {
    int before = questions;
    return call(site, OBJECT(key + moves * STEP_BYTES)) == SELECTOR + key && questions == before;
}

int main(void) {
    family = FAMILY(new_engine(NULL), .flags = 0);
    picache_site *site = new_site(family, SELECTOR, SIZED(site_options, .user_word = USER_WORD));
    FAILS(INVALID_ARGUMENT, "`family` is null", picache_family_relocate_young(NULL, move, NULL, NULL));
    FAILS(INVALID_ARGUMENT, "`moved` is null", picache_family_relocate_young(family, NULL, NULL, NULL));
    for (uint64_t key = 1; key <= 3; key++) CHECK(call(site, OBJECT(key)) == SELECTOR + key);

    // The first collection is shown every key.
    fates[1] = PICACHE_FATE_OLD, fates[2] = PICACHE_FATE_YOUNG, fates[3] = PICACHE_FATE_DEAD;
    OK(collect());
    CHECK(keys_shown == (1 << 1 | 1 << 2 | 1 << 3) && reported == USER_WORD && profile_of(site).cases == 2);
    CHECK(has_followed(site, 1, 1) && has_followed(site, 2, 1));

    // The next is shown the key that stayed young, and one that is new.
    CHECK(call(site, OBJECT(4)) == SELECTOR + 4);
    fates[2] = PICACHE_FATE_OLD, fates[4] = PICACHE_FATE_YOUNG;
    OK(collect());
    CHECK(keys_shown == (1 << 2 | 1 << 4) && reported == 0);
    CHECK(has_followed(site, 1, 1) && has_followed(site, 2, 2) && has_followed(site, 4, 1));

    // An unknown fate is an error, but its word has moved and is still young.
    fates[4] = NO_SUCH_FATE;
    FAILS(INVALID_ARGUMENT, "3 is not a known fate", collect());
    CHECK(keys_shown == 1 << 4 && has_followed(site, 4, 2));
    fates[4] = PICACHE_FATE_OLD;
    OK(collect());
    CHECK(keys_shown == 1 << 4 && has_followed(site, 4, 3));

    OK(collect());
    CHECK(keys_shown == 0);
}
