// A family with no resolver of its own, whose lookups bring one.
#include "emit.h"
#include "foreign.h"

#define NO_RESOLVER(...) FAILS(NO_RESOLVER, "no resolver", __VA_ARGS__)

static picache_engine *engine;

static picache_family *family_without_resolver(void) {
    picache_family *family;
    OK(picache_family_new(engine, SIZED(family_options, .flags = PICACHE_FAMILY_NO_RESOLVER), &family));
    return family;
}

static void a_lookup_fails_only_if_it_misses_with_no_resolver(void) {
    picache_family *family = family_without_resolver();
    picache_site *site = new_site(family, 100, NULL);
    picache_action found;
    NO_RESOLVER(picache_site_lookup(site, 1, &found));
    NO_RESOLVER(picache_site_lookup2(site, 1, 0, NULL, NULL, &found));
    NO_RESOLVER(picache_site_dispatch(site, 1, &found));
    NO_RESOLVER(picache_site_dispatch2(site, 1, 0, &found));
    NO_RESOLVER(picache_family_lookup(family, 200, 1, &found));
    NO_RESOLVER(picache_family_lookup2(family, 200, 1, 0, NULL, NULL, &found));
    FAILS(NO_ANSWER, "no answer", picache_site_lookup_with(site, 1, silent, NULL, &found));
    CHECK(profile_of(site).cases == 0 && !picache_site_peek(site, 1, &found));

    CHECK(!picache_site_lookup_with(site, 1, sum, NULL, &found) && found.word == 101);
    CHECK(!picache_family_lookup_with(family, 200, 1, sum, NULL, &found) && found.word == 201);
    CHECK(!picache_site_lookup(site, 1, &found) && found.word == 101);
    CHECK(!picache_site_dispatch(site, 1, &found) && found.word == 101);
    CHECK(!picache_family_lookup(family, 200, 1, &found) && found.word == 201);
}

static void machine_code_cannot_call_it(void) {
    picache_family *family = family_without_resolver();
    picache_site *site = new_site(family, 100, NULL);
    // The site is refused even once the family's own handle has gone.
    picache_family_free(family);

    uintptr_t entry;
    NO_RESOLVER(picache_site_entry(site, &entry));
    emitter to = new_function(engine);
    size_t branch = emit_sequence(&to, PICACHE_SEQUENCE_CALL);
    picache_attachment *attachment;
    int writes = 0;
    NO_RESOLVER(picache_site_attach(site, to.code, branch, &attachment));
    NO_RESOLVER(picache_site_attach_foreign(site, (uintptr_t)foreign_branch, write_text, &writes, &attachment));
    CHECK(writes == 0 && stats_of(engine).links == 0);
}

// A family is likely to get the memory of one that has just been retired.
static void later_families_are_not_mistaken_for_it(void) {
    for (int i = 0; i < 30; i++) {
        bool has_resolver = i % 3 == 0;
        picache_family *family = has_resolver ? FAMILY(engine, .flags = 0) : family_without_resolver();
        picache_site *site = new_site(family, 100, NULL);
        uintptr_t entry;
        CHECK(picache_site_entry(site, &entry) == (has_resolver ? PICACHE_OK : PICACHE_ERROR_NO_RESOLVER));
        picache_site_free(site);
        OK(picache_family_retire(family));
    }
}

int main(void) {
    engine = new_engine(NULL);
    picache_family *family;
    picache_family_options *both = SIZED(family_options, .resolver = sum, .flags = PICACHE_FAMILY_NO_RESOLVER);
    FAILS(INVALID_ARGUMENT, "both", picache_family_new(engine, both, &family));

    a_lookup_fails_only_if_it_misses_with_no_resolver();
    machine_code_cannot_call_it();
    later_families_are_not_mistaken_for_it();
}
