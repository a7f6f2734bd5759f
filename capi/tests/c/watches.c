// Watches, with and without gates, and how reports name them.
#include "emit.h"
#include "foreign.h"

// Each function returns 1 while its gate is open, and 2 once it has closed.
#ifdef __x86_64__
static const uint8_t returns[2][6] = {{0xb8, 1, 0, 0, 0, 0xc3}, {0xb8, 2, 0, 0, 0, 0xc3}}; // mov, ret
#else
static const uint32_t returns[2][2] = {{0x52800020, 0xd65f03c0}, {0x52800040, 0xd65f03c0}}; // mov, ret
#endif
__asm__(".pushsection .text\n"
        ".balign 16\n"
        "text_method:\n"
#ifdef __x86_64__
        "text_gate: .byte 0xe9, 0, 0, 0, 0\n"
        "mov $1, %eax\n"
        "ret\n"
        "text_target: mov $2, %eax\n"
#else
        "hint 34\n"
        "text_gate: b text_target\n"
        "mov w0, 1\n"
        "ret\n"
        "text_target: mov w0, 2\n"
#endif
        "ret\n"
        ".popsection");
uint64_t text_method(void) LOCAL(text_method);
void text_gate(void) LOCAL(text_gate);
void text_target(void) LOCAL(text_target);

static picache_engine *engine;
static picache_family *family;

// A watch's user word is one bit, so a sum shows one that is named twice.
typedef struct {
    uint64_t sites, watches;
} report;

static void note(void *context, uint64_t site_id, uint64_t user_word) {
    report *told = context;
    if (site_id == PICACHE_NO_SITE) told->watches += user_word;
    else CHECK(!told->watches), told->sites++;
}

static report invalidate(const picache_scope *scope) {
    report told = {0};
    OK(picache_family_invalidate(family, scope, note, &told));
    return told;
}

static picache_watch *new_watch(uint64_t user_word) {
    picache_watch *watch;
    OK(picache_watch_new(engine, user_word, &watch));
    return watch;
}

static bool has_fired(const picache_watch *watch) {
    bool fired;
    OK(picache_watch_has_fired(watch, &fired));
    return fired;
}

static picache_case warm(const picache_site *site, uint64_t key) {
    picache_action found;
    OK(picache_site_lookup(site, key, &found));
    return last_case(site);
}

static void watchpoint(void) {
    picache_site *site = new_site(family, 100, NULL);
    picache_watch *watch = new_watch(1);
    picache_case seen = warm(site, 1);
    OK(picache_watch_add_case(watch, site, &seen));

    emitter to = new_function(engine);
    size_t gate = emit_sequence(&to, PICACHE_SEQUENCE_GATE);
    emit(&to, returns, sizeof returns);
    uintptr_t target = to.start + to.at - sizeof returns[1];
    picache_watchpoint *point, *refused;
    FAILS(INVALID_GATE, "not a direct jump", picache_watch_attach(watch, to.code, target - to.start, to.start, &refused));
    OK(picache_watch_attach(watch, to.code, gate, target, &point));
    FAILS(ALREADY_ATTACHED, "attached", picache_watch_attach(watch, to.code, gate, target, &refused));
    OK(picache_code_publish(to.code));
    picache_watch_free(watch); // The watchpoint keeps it alive.

    method *optimised = (method *)to.start;
    CHECK(!invalidate(SCOPE(KEY, .key = 2)).watches && optimised(0, 0) == 1);
    report told = invalidate(SCOPE(KEY, .key = 1));
    CHECK(told.sites == 1 && told.watches == 1 && optimised(0, 0) == 2);
    CHECK(!invalidate(SCOPE(ALL, )).watches);
    picache_watchpoint_free(point);
    picache_code_free(to.code);
}

static void foreign_watchpoint(void) {
    picache_watch *watch = new_watch(2);
    picache_watchpoint *point;
    uintptr_t gate = (uintptr_t)text_gate;
    int writes = 0;
    OK(picache_watch_add_token(watch, family, 7));
    OK(picache_watch_attach_foreign(watch, gate, (uintptr_t)text_target, write_text, &writes, &point));
    OK(picache_engine_publish(engine, gate, 8));
    CHECK(text_method() == 1 && writes > 0);
    CHECK(invalidate(SCOPE(TOKEN, .token = 7)).watches == 2 && text_method() == 2);
    picache_watchpoint_free(point);
    picache_watch_free(watch);
}

static void data_only(void) {
    picache_site *site = new_site(family, 200, NULL);
    picache_watch *by_case = new_watch(4), *by_token = new_watch(8);

    // The same answer has come back, so only the stamp can tell.
    picache_case old = warm(site, 1);
    invalidate(SCOPE(KEY, .key = 1));
    picache_case fresh = warm(site, 1);
    FAILS(STALE_CASE, "invalidated", picache_watch_add_case(by_case, site, &old));
    OK(picache_watch_add_case(by_case, site, &fresh));
    OK(picache_watch_add_token(by_token, family, 9));
    OK(picache_site_reset(site, NULL, NULL));
    CHECK(!has_fired(by_case) && !has_fired(by_token));
    FAILS(STALE_CASE, "invalidated", picache_watch_add_case(by_token, site, &fresh));

    picache_batch *batch;
    report told = {0};
    OK(picache_batch_new(engine, &batch));
    OK(picache_batch_invalidate(batch, family, SCOPE(SELECTOR, .selector = 200)));
    OK(picache_batch_invalidate(batch, family, SCOPE(TOKEN, .token = 9)));
    OK(picache_batch_finish(batch, note, &told));
    CHECK(told.watches == 4 + 8 && has_fired(by_case) && has_fired(by_token));
    picache_watch_free(by_case), picache_watch_free(by_token);
}

static void megamorphic_with_no_cases(void) {
    picache_site *site = new_site(family, 300, SIZED(site_options, .limit = 1));
    picache_watch *watch = new_watch(16);
    picache_case gone = warm(site, 1), hashed;
    warm(site, 2);
    invalidate(SCOPE(KEY, .key = 1));
    CHECK(profile_of(site).state == PICACHE_STATE_HASHED && profile_of(site).cases == 0);
    FAILS(STALE_CASE, "invalidated", picache_watch_add_case(watch, site, &gone));
    OK(picache_family_visit(family, copy_case, &hashed));
    CHECK(hashed.selector == 300 && hashed.key == 2);
    OK(picache_watch_add_case(watch, site, &hashed));
    CHECK(invalidate(SCOPE(KEY, .key = 2)).watches == 16);
    picache_watch_free(watch);
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .context = NULL);
    watchpoint();
    foreign_watchpoint();
    data_only();
    megamorphic_with_no_cases();

    engine = new_engine(SIZED(engine_options, .flags = PICACHE_ENGINE_LOOKUP_ONLY));
    family = FAMILY(engine, .context = NULL);
    data_only();
}
