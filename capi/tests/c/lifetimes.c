// What is bounded, or comes back, in a VM that runs for long.
#include "vm.h"

static void full_tables(picache_engine *engine) {
    picache_family *family = FAMILY(engine, .hashed_limit = 3);
    picache_action found;
    for (uint64_t key = 0; key < 9; key++) {
        CHECK(!picache_family_lookup(family, 100, key, &found) && found.word == 100 + key);
    }
    CHECK(stats_of(engine).hashed_answers == 3);
    picache_family_free(family);
}

static void retiring(picache_engine *engine) {
    picache_family *family = FAMILY(engine, .context = (void *)10);
    picache_site *site = new_site(family, 100, NULL);
    FAILS(INVALID_ARGUMENT, "family", picache_family_retire(NULL));
    FAILS(FAMILY_IN_USE, "sites", picache_family_retire(family));
    CHECK(call(site, OBJECT(1)) == 111 && stats_of(engine).stub_bytes > 0);
    picache_site_free(site);
    OK(picache_family_retire(family));

    picache_epoch *epoch;
    OK(picache_epoch_new(engine, &epoch));
    OK(picache_engine_reclaim(engine, epoch));
    CHECK(stats_of(engine).stub_bytes == 0 && stats_of(engine).garbage_bytes == 0);
}

int main(void) {
    picache_engine *engine = new_engine(NULL);
    full_tables(engine);
    retiring(engine);
    picache_engine_free(engine);
}
