// A collector that moves every word up by STEP_BYTES, from a safepoint or from a resolver.
#include "vm.h"

enum { STEP_BYTES = 0x1000, SELECTOR = 100, USER_WORD = 9 };

static picache_family *family;
static uint64_t dead_key, reported;
static unsigned roles_seen;

static bool move(void *context, uint32_t role, uint64_t *word) {
    CHECK(context == &reported);
    roles_seen |= 1u << role;
    if (role == PICACHE_WORD_KEY && *word == dead_key) return false;
    *word += STEP_BYTES;
    return true;
}

static void report(void *last, uint64_t site_id, uint64_t user_word) {
    (void)site_id;
    *(uint64_t *)last = user_word;
}

static void collect(void) { OK(picache_family_relocate(family, move, report, &reported)); }

// Collects if the key is 3 or 4, which is a call's or a lookup's.
static void resolve(void *context, const picache_question *question, picache_miss *miss) {
    uint64_t selector = question->selector, key = question->key, *receiver;
    if (key == 3 || key == 4) {
        collect();
        if (key == 3) {
            OK(picache_miss_arg(miss, 0, &receiver));
            ((object *)*receiver)->key += STEP_BYTES;
            OK(picache_miss_refresh(miss));
        } else {
            FAILS(INVALID_ARGUMENT, "lookup", picache_miss_refresh(miss));
            OK(picache_miss_refresh_with(miss, key + STEP_BYTES, 0));
        }
        CHECK(question->key == key + STEP_BYTES && question->selector == selector + STEP_BYTES);
    }
    sum(context, question, miss);
    OK(picache_miss_depends_on(miss, 7));
}

int main(void) {
    family = FAMILY(new_engine(NULL), .resolver = resolve);
    picache_site *site = new_site(family, SELECTOR, SIZED(site_options, .user_word = USER_WORD));
    CHECK(call(site, OBJECT(1)) == 101 && call(site, OBJECT(2)) == 102 && questions == 2);
    FAILS(INVALID_ARGUMENT, "moved", picache_family_relocate(family, NULL, NULL, NULL));

    dead_key = 2;
    collect();
    CHECK(roles_seen == 0x5e && reported == USER_WORD + STEP_BYTES && profile_of(site).cases == 1);
    CHECK(call(site, OBJECT(1 + STEP_BYTES)) == 101 + STEP_BYTES && questions == 2);

    uint64_t answered = call(site, OBJECT(3));
    CHECK(call(site, OBJECT(3 + STEP_BYTES)) == answered && questions == 3);
    picache_action action;
    OK(picache_site_lookup(site, 4, &action));
    CHECK(call(site, OBJECT(4 + STEP_BYTES)) == action.word && questions == 4);
}
