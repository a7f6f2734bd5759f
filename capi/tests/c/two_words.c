// Guards on two classes, and on a class and a selector that arrives in a register.
#include "vm.h"

static void both(void *extra, const picache_question *question, picache_miss *miss) {
    questions++;
    answer(miss, PICACHE_ACTION_CONSTANT, 0, 10 * question->key + question->second_key + (uintptr_t)extra);
}

static uint64_t call2(const picache_site *site, uint64_t receiver, uint64_t argument) {
    return ((method *)entry_of(site))(receiver, argument);
}

static uint32_t cases_after(const picache_family *family, const picache_site *site, const picache_scope *scope) {
    OK(picache_family_invalidate(family, scope, NULL, NULL));
    return profile_of(site).cases;
}

static void two_classes(picache_engine *engine) {
    picache_step other[] = {PICACHE_KEY_ARG(1), PICACHE_KEY_LOAD64(0)};
    picache_family *family = FAMILY(engine, .resolver = both, .second_key = other, .second_key_len = 2);
    picache_site *site = new_site(family, 100, NULL);
    picache_action found;
    uint64_t key;
    CHECK(!picache_family_second_key_of(family, OBJECT(7), &key) && key == 7);

    for (int i = 0; i < 2; i++) {
        CHECK(call2(site, OBJECT(1), OBJECT(2)) == 12 && call2(site, OBJECT(1), OBJECT(3)) == 13);
        CHECK(!picache_site_lookup2(site, 2, 1, NULL, NULL, &found) && found.word == 21);
        CHECK(!picache_site_dispatch2(site, OBJECT(4), OBJECT(5), &found) && found.word == 45);
    }
    CHECK(call2(site, OBJECT(2), OBJECT(1)) == 21 && questions == 4);
    CHECK(!picache_site_lookup2(site, 4, 6, both, (void *)100, &found) && found.word == 146);
    CHECK(last_case(site).key == 4 && last_case(site).second_key == 6);

    picache_watch *watch;
    picache_case seen = last_case(site);
    bool fired;
    OK(picache_watch_new(engine, 0, &watch));
    OK(picache_watch_add_case(watch, site, &seen));
    CHECK(cases_after(family, site, SCOPE(KEY, .key = 3)) == 4);
    CHECK(cases_after(family, site, SCOPE(KEY, .key = 2)) == 2);
    CHECK(!picache_watch_has_fired(watch, &fired) && !fired);
    CHECK(cases_after(family, site, SCOPE(KEY, .key = 6)) == 1);
    CHECK(!picache_watch_has_fired(watch, &fired) && fired);
    CHECK(cases_after(family, site, SCOPE(KEY, .key = 4)) == 0);
    CHECK(call2(site, OBJECT(4), OBJECT(6)) == 46);

    CHECK(!picache_family_lookup2(family, 200, 1, 2, NULL, NULL, &found) && found.word == 12);
    CHECK(!picache_family_lookup2(family, 200, 1, 2, silent, NULL, &found) && found.word == 12);
    CHECK(!picache_family_lookup2(family, 200, 1, 3, both, (void *)100, &found) && found.word == 113);
}

// Whether the status refuses a function for one word, with a message that names the one for two.
static bool is_refused_for(picache_status status, const char *instead) {
    return status == PICACHE_ERROR_INVALID_ARGUMENT && strstr(picache_last_error(), instead);
}

static void one_word_is_refused(picache_engine *engine) {
    picache_step other[] = {PICACHE_KEY_ARG(1)};
    picache_family *family = FAMILY(engine, .resolver = both, .second_key = other, .second_key_len = 1);
    picache_site *site = new_site(family, 100, NULL);
    picache_action found;
    // The second time, both the site and the table have an answer for a second word of zero.
    for (int i = 0; i < 2; i++) {
        int asked = questions;
        CHECK(is_refused_for(picache_site_lookup(site, 8, &found), "picache_site_lookup2"));
        CHECK(is_refused_for(picache_site_lookup_with(site, 8, both, NULL, &found), "picache_site_lookup2"));
        CHECK(is_refused_for(picache_site_dispatch(site, OBJECT(8), &found), "picache_site_dispatch2"));
        CHECK(is_refused_for(picache_family_lookup(family, 100, 8, &found), "picache_family_lookup2"));
        CHECK(is_refused_for(picache_family_lookup_with(family, 100, 8, both, NULL, &found), "picache_family_lookup2"));
        CHECK((int)questions == asked);
        CHECK(!picache_site_lookup2(site, 8, 0, NULL, NULL, &found) && found.word == 80);
        CHECK(!picache_family_lookup2(family, 100, 8, 0, NULL, NULL, &found) && found.word == 80);
    }
}

static void selector_in_a_register(picache_engine *engine) {
    picache_family *family = FAMILY(engine, .resolver = both, .flags = PICACHE_FAMILY_SECOND_IS_SELECTOR,
                                    .second_key = (picache_step[]){PICACHE_KEY_ARG(1)}, .second_key_len = 1);
    picache_site *site = new_site(family, 100, NULL);
    CHECK(call2(site, OBJECT(1), 2) == 12 && call2(site, OBJECT(1), 3) == 13);
    CHECK(cases_after(family, site, SCOPE(KEY, .key = 2)) == 2);
    CHECK(cases_after(family, site, SCOPE(SELECTOR, .selector = 2)) == 1);
    CHECK(cases_after(family, site, SCOPE(KEY, .key = 1)) == 0);
}

int main(void) {
    picache_engine *engine = new_engine(NULL);
    two_classes(engine);
    selector_in_a_register(engine);
    one_word_is_refused(engine);
}
