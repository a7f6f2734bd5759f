// Tagged actions, through each function that takes or gives an action.
#include "vm.h"

enum {
    OWN = PICACHE_ACTION_TAGGED(0),
    INHERITED = PICACHE_ACTION_TAGGED_WITH_ROLES(1, PICACHE_ROLE_KEY, PICACHE_ROLE_REFERENCE),
    NATIVE = PICACHE_ACTION_TAGGED_WITH_ROLES(2, PICACHE_ROLE_CODE, PICACHE_ROLE_PLAIN),
};
enum { MOVED_BY = 0x1000 };

static picache_engine *engine;
static picache_family *family;
// What the family's resolver answers.
static picache_action given;

static bool same(picache_action left, picache_action right) {
    return left.kind == right.kind && left.offset == right.offset && left.code == right.code && left.word == right.word;
}

static bool peeks(const picache_site *site, uint64_t key, picache_action expected) {
    picache_action found;
    return picache_site_peek(site, key, &found) && same(found, expected);
}

// The only site of a new family, which has cached `action` for the key 1.
static picache_site *site_with(picache_action action) {
    family = FAMILY(engine, .resolver = fixed, .context = &given);
    picache_site *site = new_site(family, 100, NULL);
    picache_action found;
    given = action;
    CHECK(!picache_site_lookup(site, 1, &found) && same(found, action));
    return site;
}

static void every_tag_and_role_comes_back(void) {
    family = FAMILY(engine, .resolver = fixed, .context = &given);
    for (uint32_t tag = 0; tag < 256; tag++) {
        for (uint32_t roles = 0; roles < 16; roles++) {
            uint32_t first, second;
            picache_action found;
            given = (picache_action){PICACHE_ACTION_TAGGED_WITH_ROLES(tag, roles / 4, roles % 4), -8, 0, UINT64_MAX};
            CHECK(!picache_family_lookup(family, tag, roles, &found) && same(found, given));
            OK(picache_family_handler_roles(family, given.kind, &first, &second));
            CHECK(first == roles / 4 && second == roles % 4);
        }
    }
}

static void peeks_cases_and_visits_show_it(void) {
    picache_site *site = site_with((picache_action){OWN, 3, 4, 5});
    picache_case visited = {0};
    OK(picache_family_visit(family, copy_case, &visited));
    CHECK(peeks(site, 1, given) && same(last_case(site).action, given) && same(visited.action, given));
}

static void it_is_watched_and_replaced(void) {
    picache_site *site = site_with((picache_action){OWN, 3, 4, 5});
    picache_case seen = last_case(site);
    picache_watch *watch;
    OK(picache_watch_new(engine, 0, &watch));
    OK(picache_watch_add_case(watch, site, &seen));

    picache_action other = {INHERITED, 6, 7, 8};
    OK(picache_family_replace(family, &given, &other, NULL, NULL));
    CHECK(peeks(site, 1, other));
    bool fired;
    OK(picache_family_invalidate(family, SCOPE(KEY, .key = 1), NULL, NULL));
    CHECK(!picache_watch_has_fired(watch, &fired) && fired);
}

static bool move(void *context, uint32_t role, uint64_t *word) {
    (void)context;
    if (role == PICACHE_WORD_KEY || role == PICACHE_WORD_REFERENCE) *word += MOVED_BY;
    return true;
}

static void only_operands_with_roles_move(void) {
    picache_site *site = site_with((picache_action){INHERITED, 3, 4, 5});
    OK(picache_family_relocate(family, move, NULL, NULL));
    CHECK(peeks(site, 1 + MOVED_BY, (picache_action){INHERITED, 3, 4 + MOVED_BY, 5 + MOVED_BY}));

    site = site_with((picache_action){OWN, 3, 4, 5});
    OK(picache_family_relocate(family, move, NULL, NULL));
    CHECK(peeks(site, 1 + MOVED_BY, given));
}

static void code_is_retargeted_and_invalidated(void) {
    picache_site *site = site_with((picache_action){NATIVE, 0, 0x4000, 0x4000});
    OK(picache_family_retarget(family, 0x4000, 0x8000, NULL, NULL));
    CHECK(peeks(site, 1, (picache_action){NATIVE, 0, 0x8000, 0x4000}));
    OK(picache_family_invalidate(family, SCOPE(TARGET, .target = 0x8000), NULL, NULL));
    CHECK(profile_of(site).cases == 0);
}

static void running_it_returns_its_word(void) {
    picache_site *site = site_with((picache_action){NATIVE, 3, 4, 5});
    picache_action left;
    OK(picache_family_run(family, &given, NULL, 0, NULL, 0, &left));
    CHECK(left.kind == PICACHE_ACTION_CONSTANT && left.word == 5);
    if (picache_engine_patching(engine) == PICACHE_OK) CHECK(call(site, OBJECT(1)) == 5 && call(site, OBJECT(2)) == 5);
}

static void the_numbers_around_the_tags_are_refused(void) {
    const uint32_t kinds[] = {PICACHE_ACTION_TAGGED(-1), PICACHE_ACTION_TAGGED(256), OWN | 1u << 16};
    for (size_t i = 0; i < LEN(kinds); i++) {
        uint32_t role;
        picache_action bad = {.kind = kinds[i]};
        FAILS(INVALID_ARGUMENT, "not a known", picache_family_replace(family, &given, &bad, NULL, NULL));
        FAILS(INVALID_ARGUMENT, "not a known", picache_family_handler_roles(family, bad.kind, &role, &role));
    }
}

int main(void) {
    engine = new_engine(NULL);
    every_tag_and_role_comes_back();
    peeks_cases_and_visits_show_it();
    it_is_watched_and_replaced();
    only_operands_with_roles_move();
    code_is_retargeted_and_invalidated();
    running_it_returns_its_word();
    the_numbers_around_the_tags_are_refused();
}
