// A lookup-only interpreter, for scripts/size to weigh. It exits with 0 if its results are right.
//
// NEW_ENGINE names the engine's constructor. Without it the program has no picache, and resolves
// every send.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { CLASSES = 12, SELECTORS = 3, LAPS = 4 };

typedef uint64_t (*code)(uint64_t data);

static uint64_t doubled(uint64_t data) { return 2 * data; }
static uint64_t squared(uint64_t data) { return data * data; }

static code methods[CLASSES][SELECTORS];
static unsigned resolutions;

static void check(int holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "interpreter.c: %s\n", otherwise);
        exit(1);
    }
}

static code resolve(uint64_t selector, uint64_t class) {
    resolutions++;
    return methods[class][selector];
}

static uint64_t data_of(uint64_t selector, uint64_t class) { return 10 + class * SELECTORS + selector; }

#ifdef NEW_ENGINE

#include <picache.h>

enum { CACHES = 1 };

static picache_engine *engine;
static picache_family *family;
static picache_site *sites[SELECTORS];

static void must(picache_status status) {
    if (status != PICACHE_OK) check(0, picache_last_error());
}

static void answer(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    picache_action action = {.kind = PICACHE_ACTION_CALL_WITH,
                             .code = (uintptr_t)resolve(question->selector, question->key),
                             .word = data_of(question->selector, question->key)};
    must(picache_miss_answer(miss, &action));
}

static void start(void) {
    must(NEW_ENGINE(NULL, &engine));
    picache_family_options options = {.size = sizeof options, .resolver = answer};
    must(picache_family_new(engine, &options, &family));
    for (size_t n = 0; n < SELECTORS; n++) must(picache_site_new(family, n, NULL, &sites[n]));
}

static uint64_t send(uint64_t selector, uint64_t class) {
    picache_action action;
    if (!picache_site_peek(sites[selector], class, &action)) {
        must(picache_site_lookup(sites[selector], class, &action));
    }
    return ((code)action.code)(action.word);
}

static void forget(uint64_t class) {
    picache_scope scope = {.size = sizeof scope, .kind = PICACHE_SCOPE_KEY, .key = class};
    must(picache_family_invalidate(family, &scope, NULL, NULL));
    picache_epoch *epoch;
    must(picache_epoch_new(engine, &epoch));
    must(picache_engine_reclaim(engine, epoch));
}

static void stop(void) {
    for (size_t n = 0; n < SELECTORS; n++) picache_site_free(sites[n]);
    picache_family_free(family);
    picache_engine_free(engine);
}

#else

enum { CACHES = 0 };

static void start(void) {}
static uint64_t send(uint64_t selector, uint64_t class) {
    return resolve(selector, class)(data_of(selector, class));
}
static void forget(uint64_t class) { (void)class; }
static void stop(void) {}

#endif

static void define(uint64_t class, code method) {
    for (size_t n = 0; n < SELECTORS; n++) methods[class][n] = method;
}

// One site is monomorphic, one polymorphic and one megamorphic.
static void run(void) {
    static const uint64_t classes_seen[SELECTORS] = {1, 3, CLASSES};
    for (unsigned lap = 0; lap < LAPS; lap++) {
        resolutions = 0;
        for (uint64_t selector = 0; selector < SELECTORS; selector++) {
            for (uint64_t class = 0; class < classes_seen[selector]; class++) {
                uint64_t expected = methods[class][selector](data_of(selector, class));
                check(send(selector, class) == expected, "a wrong method ran");
            }
        }
    }
    check(!CACHES || resolutions == 0, "a warm site asked the resolver");
}

int main(void) {
    start();
    for (uint64_t class = 0; class < CLASSES; class++) define(class, doubled);
    run();
    define(0, squared);
    forget(0);
    run();
    stop();
    return 0;
}
