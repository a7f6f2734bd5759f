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

int main(void) {
    picache_engine *engine = new_engine(NULL);
    full_tables(engine);
    picache_engine_free(engine);
}
