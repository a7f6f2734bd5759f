// Names in dumps, and the options for tools.
#include "vm.h"

// The unwinder's own search.
const void *_Unwind_Find_FDE(void *pc, void *bases);

static bool is_registered(uintptr_t pc) { return _Unwind_Find_FDE((void *)pc, (void *[3]){0}); }

static void unwind_info(uint32_t flags, bool has_entries, bool has_guards) {
    picache_engine *engine = new_engine(SIZED(engine_options, .flags = flags));
    CHECK(is_registered(entry_of(new_site(FAMILY(engine, .flags = 0), 0, NULL))) == has_entries);
    picache_code *code;
    uintptr_t start;
    OK(picache_code_new(engine, 8, &code));
    OK(picache_code_start(code, &start));
    CHECK(is_registered(start - 1) == has_guards && !is_registered(start));
}

int main(void) {
    picache_engine *engine = new_engine(NULL);
    picache_family *family = FAMILY(engine, .flags = 0);
    picache_site *site = new_site(family, 1, NULL);
    OK(picache_family_name_selector(family, 1, "two\nlines"));
    OK(picache_family_name_key(family, 2, "Point"));
    CHECK(call(site, OBJECT(2)) == 3);
    char dump[4096];
    size_t len;
    OK(picache_site_dump(site, dump, sizeof dump, &len));
    CHECK(strstr(dump, "selector 0x1 (two\\nlines)") && strstr(dump, "key 0x2 (Point)"));

    FAILS(INVALID_ARGUMENT, "`family` is null", picache_family_name_key(NULL, 2, ""));
    FAILS(INVALID_ARGUMENT, "`name` is null", picache_family_name_key(family, 2, NULL));
    FAILS(INVALID_ARGUMENT, "UTF-8", picache_family_name_selector(family, 2, "\xff"));
    FAILS(OS, "jitdump", picache_engine_new(SIZED(engine_options, .jitdump = "missing"), &engine));

    unwind_info(0, false, false);
    unwind_info(PICACHE_ENGINE_ALL_UNWIND_INFO, true, true);
}
